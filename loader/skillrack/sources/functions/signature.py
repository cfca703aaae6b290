"""A function's parameters and return type as JSON Schemas, and checked arguments as the values that it takes."""

import functools
import inspect
import json
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from skillrack.sandbox.sandbox import Sandbox
from skillrack.sources.functions import docstrings
from skillrack.types import jsondata
from skillrack.types.context import Context
from skillrack.types.errors import invalid_arguments
from skillrack.types.result import Result

_Parameter = inspect.Parameter


class _ForModels(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        """A title that repeats its field's name only costs tokens."""
        return False

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        if self.mode == "validation" and issubclass(schema["cls"], Context):
            raise ValueError("a Context inside an argument would come from the model; make it a parameter of its own")
        return super().dataclass_schema(schema)


class Signature:
    """Raises ValueError, NameError or PydanticUserError for a function that cannot be described."""

    def __init__(self, function: Callable[..., Any], namespace: Mapping[str, Any], own_schema: bool) -> None:
        original = inspect.unwrap(function)
        bound = original.keywords if isinstance(original, functools.partial) else {}
        original = inspect.unwrap(original.func) if isinstance(original, functools.partial) else original
        if inspect.isasyncgenfunction(original):
            raise ValueError("it is an async generator; collect its items and return them")
        self.description, self._described = docstrings.read(inspect.getdoc(original) or "")
        signature = inspect.signature(function)
        # What a partial has bound is the host's choice, and not for a model to change.
        parameters = [each for each in signature.parameters.values() if each.name not in bound]
        if parameters and parameters[0].name == "self":
            raise ValueError("it is a method of a class; pass the method of an instance")
        hinted = original if inspect.isroutine(original) else type(original).__call__
        # Context and Sandbox are often imported for type checkers only.
        names = {"Context": Context, "Sandbox": Sandbox, **getattr(hinted, "__globals__", {}), **namespace}
        self._hints = {each.name: _resolve(each.annotation, names, needed=not own_schema) for each in parameters}
        self._output = _output_adapter(_resolve(signature.return_annotation, names, needed=False))
        self._positional = [each for each in parameters if each.kind is _Parameter.POSITIONAL_ONLY]
        self.injected = {
            name: kind
            for name, hint in self._hints.items()
            for kind in (Context, Sandbox)
            if any(inspect.isclass(member) and kind in member.__mro__ for member in _members(hint))
        }
        """The parameters that the registry fills in, by their type."""
        self._reserved = {*bound, *self.injected}
        self._open = any(each.kind is _Parameter.VAR_KEYWORD for each in parameters)
        named = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY)
        self._parameters = [each for each in parameters if each.kind in named and each.name not in self.injected]
        self._model = None if own_schema else self._make_model()

    def _make_model(self) -> type[pydantic.BaseModel]:
        # Fields are numbered, as a parameter may have a name that a model cannot: "json", "_id", "model_config".
        fields: dict[str, Any] = {}
        for number, parameter in enumerate(self._parameters):
            hint = self._hints[parameter.name]
            if described := self._described.get(parameter.name):
                inner, *extras = typing.get_args(hint) if typing.get_origin(hint) is Annotated else (hint,)
                hint = Annotated[(inner, pydantic.Field(description=described), *extras)]
            default = ... if parameter.default is _Parameter.empty else parameter.default
            fields[f"field{number}"] = hint if default is ... else (hint, default)
        names = {f"field{number}": parameter.name for number, parameter in enumerate(self._parameters)}
        config = pydantic.ConfigDict(extra="ignore", alias_generator=names.__getitem__)
        return pydantic.create_model("Arguments", __config__=config, **fields)

    def input_schema(self) -> dict[str, Any]:
        assert self._model
        schema = self._model.model_json_schema(schema_generator=_ForModels)
        del schema["title"]
        return schema | {"additionalProperties": self._open}

    def output_schema(self) -> dict[str, Any] | None:
        return self._output[1] if self._output else None

    def data(self, value: Any) -> Any:
        """What was returned, as JSON data. By the hint if there is one, which keeps a subclass's other fields out."""
        if self._output is None:
            return jsondata.convert(value)
        try:
            return json.loads(self._output[0].dump_json(value, by_alias=True, warnings=False), parse_constant=_null)
        except ValueError:
            return jsondata.convert(value)

    def convert(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments by parameter, as the types that are hinted."""
        given = {name: value for name, value in arguments.items() if name not in self._reserved}
        if self._model is None:
            taken = {each.name for each in self._parameters}
            if len(taken) == 1 and not self._open and taken.isdisjoint(given) and self._takes_a_dict():
                return {self._parameters[0].name: given}
            return given if self._open else {name: value for name, value in given.items() if name in taken}
        try:
            # As JSON, or a strict model takes no text for a date. By alias alone, or a hidden field has a second name.
            model = self._model.model_validate_json(jsondata.compact(given), by_alias=True, by_name=False)
        except pydantic.ValidationError as error:
            raise invalid_arguments((".".join(map(str, e["loc"])), e["msg"]) for e in error.errors()[:20]) from None
        # Where a function has a default of its own, that very object is used and not pydantic's copy.
        values = {
            each.name: value
            for each, (field, value) in zip(self._parameters, model.__dict__.items(), strict=True)
            if field in model.model_fields_set
            or each.default is _Parameter.empty
            or isinstance(each.default, FieldInfo)
        }
        return given | values if self._open else values

    def _takes_a_dict(self) -> bool:
        """A function with a JSON Schema may take all its arguments as one mapping."""
        parameter = self._parameters[0]
        hint = self._hints[parameter.name]
        return parameter.default is _Parameter.empty and (typing.get_origin(hint) or hint) in (dict, Mapping, Any)

    def bind(self, function: Callable[..., Any], values: dict[str, Any]) -> Callable[[], Any]:
        positional = [values.pop(each.name, each.default) for each in self._positional]
        return functools.partial(function, *positional, **values)


def _resolve(annotation: Any, names: dict[str, Any], *, needed: bool) -> Any:
    """One hint at a time, so that one which only a type checker can resolve does not spoil the others."""
    if annotation is _Parameter.empty:
        return Any
    try:
        holder = types.SimpleNamespace(__annotations__={"hint": annotation})
        return typing.get_type_hints(holder, names, include_extras=True)["hint"]
    except NameError:
        if needed:
            raise
        return Any


def _output_adapter(hint: Any) -> tuple[pydantic.TypeAdapter[Any], dict[str, Any]] | None:
    """With its schema. None for text, content blocks, a Result, or whatever pydantic cannot describe."""
    members = [each for member in _members(hint) for each in (member, *typing.get_args(member))]
    if any(each is Result or getattr(each, "__module__", "").startswith("mcp_types") for each in members):
        return None
    if any(member in (Any, str, object, bytes) for member in _members(hint)) or hint is type(None):
        return None
    try:
        adapter = pydantic.TypeAdapter(hint)
        return adapter, adapter.json_schema(mode="serialization", schema_generator=_ForModels)
    except pydantic.PydanticUserError:
        return None


def _null(constant: str) -> None:
    """JSON has no NaN or infinity."""


def _members(hint: Any) -> tuple[Any, ...]:
    origin = typing.get_origin(hint)
    if origin is Annotated:
        return _members(typing.get_args(hint)[0])
    if origin in (typing.Union, types.UnionType):
        return tuple(each for member in typing.get_args(hint) for each in _members(member))
    return (hint,)
