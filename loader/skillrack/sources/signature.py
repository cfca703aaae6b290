"""A function's parameters and return type as JSON Schemas, and checked arguments as the values that it takes."""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import docstring_parser
import pydantic
from pydantic.json_schema import GenerateJsonSchema

from skillrack.model import jsondata
from skillrack.model.context import Context
from skillrack.model.errors import invalid_arguments
from skillrack.model.result import Result
from skillrack.sources.sandbox import Sandbox

_Parameter = inspect.Parameter


class _WithoutTitles(GenerateJsonSchema):
    """A title that repeats its field's name only costs tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Signature:
    def __init__(self, function: Callable[..., Any], namespace: Mapping[str, Any], own_schema: bool) -> None:
        original = inspect.unwrap(function)
        bound = original.keywords if isinstance(original, functools.partial) else {}
        original = original.func if isinstance(original, functools.partial) else original
        hinted = original if inspect.isroutine(original) else type(original).__call__
        self._hints = typing.get_type_hints(hinted, localns=dict(namespace), include_extras=True)
        docstring = docstring_parser.parse(inspect.getdoc(original) or "")
        self.description = (docstring.description or "").strip()
        self._described = {each.arg_name: each.description for each in docstring.params}
        # What a partial has bound is the host's choice, and not for a model to change.
        parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in bound]
        self._positional = [each for each in parameters if each.kind is _Parameter.POSITIONAL_ONLY]
        self.injected = {
            each.name: kind
            for each in parameters
            for kind in (Context, Sandbox)
            if kind in _members(self._hints.get(each.name))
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
            hint = self._hints.get(parameter.name, Any)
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
        schema = self._model.model_json_schema(schema_generator=_WithoutTitles)
        del schema["title"]
        return schema | {"additionalProperties": self._open}

    def output_schema(self) -> dict[str, Any] | None:
        """None for text, content blocks, a Result, or whatever pydantic cannot describe."""
        hint = self._hints.get("return", Any)
        members = [each for member in _members(hint) for each in (member, *typing.get_args(member))]
        if any(each is Result or getattr(each, "__module__", "").startswith("mcp_types") for each in members):
            return None
        if any(member in (Any, str, object, bytes) for member in _members(hint)) or hint is type(None):
            return None
        try:
            return pydantic.TypeAdapter(hint).json_schema(mode="serialization", schema_generator=_WithoutTitles)
        except pydantic.PydanticUserError:
            return None

    def convert(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments by parameter, as the types that are hinted."""
        given = {name: value for name, value in arguments.items() if name not in self._reserved}
        if self._model is None:
            taken = {each.name for each in self._parameters}
            if len(taken) == 1 and not self._open and taken.isdisjoint(given) and self._takes_a_dict():
                return {self._parameters[0].name: given}
            return given if self._open else {name: value for name, value in given.items() if name in taken}
        try:
            # As JSON, since that is what they were: a strict model takes no text for a date otherwise.
            model = self._model.model_validate_json(jsondata.compact(given))
        except pydantic.ValidationError as error:
            raise invalid_arguments((".".join(map(str, e["loc"])), e["msg"]) for e in error.errors()[:20]) from None
        values = dict(zip((each.name for each in self._parameters), model.__dict__.values(), strict=True))
        return given | values if self._open else values

    def _takes_a_dict(self) -> bool:
        """A function with a JSON Schema may take all its arguments as one mapping."""
        parameter = self._parameters[0]
        hint = self._hints.get(parameter.name, dict)
        return parameter.default is _Parameter.empty and (typing.get_origin(hint) or hint) in (dict, Mapping)

    def bind(self, function: Callable[..., Any], values: dict[str, Any]) -> Callable[[], Any]:
        positional = [values.pop(each.name, each.default) for each in self._positional]
        return functools.partial(function, *positional, **values)


def _members(hint: Any) -> tuple[Any, ...]:
    origin = typing.get_origin(hint)
    if origin is Annotated:
        return _members(typing.get_args(hint)[0])
    if origin in (typing.Union, types.UnionType):
        return tuple(each for member in typing.get_args(hint) for each in _members(member))
    return (hint,)
