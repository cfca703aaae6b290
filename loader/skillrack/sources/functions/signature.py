"""A function's parameters as a JSON Schema, and valid arguments as the values that the function takes."""

import functools
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Annotated, Any

import docstring_parser
import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from skillrack.backends.sandbox.sandbox import Sandbox
from skillrack.core.schema.problems import MAX_PROBLEMS
from skillrack.model.context import Context
from skillrack.sources.functions import wrappers
from skillrack.support import jsondata
from skillrack.support.errors import invalid_arguments
from skillrack.support.jsondata import JsonObject

# The default of a key that a TypedDict does not require.
_ABSENT = object()

_TITLES = "Args|Arguments|Parameters|Params|Returns|Yields|Raises"
# The sections that the schemas replace, in the Google, NumPy and Sphinx styles. Any other, such as a warning, stays.
_SCHEMA_SECTIONS = re.compile(
    rf"^(?:(?:{_TITLES}):[ \t]*|:(?:param|type|returns?|rtype|raises)\b.*)\n(?:[ \t].*\n|\n)*+"
    rf"|^(?:{_TITLES})\n-{{3,}}\n(?:(?!.+\n-{{3,}}\n).*\n)*+",
    re.MULTILINE,
)


class Signature:
    """What a function takes and returns, read from its type hints and its docstring.

    Args:
        function: Any callable.
        namespace: The local names that hints written as strings may refer to.
        own_schema: A JSON Schema to use instead of the hints. Arguments are then passed on unconverted.

    Raises:
        ValueError, NameError, PydanticUserError: The function cannot be described.
    """

    def __init__(
        self, function: Callable[..., Any], namespace: Mapping[str, Any], own_schema: Mapping[str, Any] | None
    ) -> None:
        innermost = wrappers.layers(function)[-1]
        if inspect.isasyncgenfunction(innermost):
            raise ValueError("it is an async generator; collect its items and return them")
        # What a partial has bound is the host's choice, and a model must not change it.
        signature, bound = wrappers.free_parameters(function)
        if next(iter(signature.parameters), None) == "self":
            raise ValueError("it is a method of a class; pass the method of an instance")
        self.description, self._descriptions = _read_docstring(wrappers.docstring(function))

        names = _visible_names(innermost, namespace)
        self.return_hint = _resolve_hint(signature.return_annotation, names, required=False)
        declared = [
            each.replace(annotation=_resolve_hint(each.annotation, names, required=own_schema is None))
            for each in signature.parameters.values()
        ]
        self.injected = {each.name: kind for each in declared if (kind := _injected_type(each.annotation))}
        """The parameters that the registry fills in, with their types."""
        self._reserved = {*bound, *self.injected}

        arguments = [each for each in declared if each.name not in self.injected]
        named, self._extra_hint = _named_parameters(arguments, use_hints=own_schema is None)
        self._parameters = [each for each in named if each.name not in self._reserved]
        self._varargs = next((each.name for each in self._parameters if each.kind is each.VAR_POSITIONAL), None)
        self._positional = [
            each
            for each in declared
            if each.kind is each.POSITIONAL_ONLY or (self._varargs and each.kind is each.POSITIONAL_OR_KEYWORD)
        ]

        self.defaults = {each.name: each.default for each in self._parameters if _has_python_default(each)}
        self.fields: dict[str, FieldInfo] = {}
        """What pydantic knows about each parameter, by its name."""
        self.model: type[pydantic.BaseModel] | None = None
        """Converts the arguments. A function with its own schema has none."""
        if own_schema is None:
            self.model = self._make_model()
            parameters = (each.name for each in self._parameters)
            self.fields = dict(zip(parameters, self.model.model_fields.values(), strict=True))
            self._extra_adapter = _extra_adapter(self._extra_hint)
            self.input_schema = self.model.model_json_schema(schema_generator=SchemaGenerator)
            del self.input_schema["title"]
            self.input_schema["additionalProperties"] = self._extra_hint is not None
        else:
            self.input_schema = {"type": "object", **own_schema}

    def _make_model(self) -> type[pydantic.BaseModel]:
        # Fields are numbered, as a parameter may have a name that a model's field cannot: "json", "_id".
        fields: dict[str, Any] = {}
        for number, parameter in enumerate(self._parameters):
            hint = parameter.annotation
            inner, *metadata = typing.get_args(hint) if typing.get_origin(hint) is Annotated else (hint,)
            # Our fields come first, so that the function's own Field overrides them.
            ours = [pydantic.Field(validation_alias=parameter.name)]
            if description := self._descriptions.get(parameter.name):
                ours.append(pydantic.Field(description=description))
            hint = Annotated[(_without_qualifier(inner), *ours, *metadata)]
            default = () if parameter.kind is Parameter.VAR_POSITIONAL else parameter.default
            # Without a default here, one in the hint's own Field applies.
            fields[f"field{number}"] = hint if default is Parameter.empty or default is ... else (hint, default)
        return pydantic.create_model("Arguments", **fields)

    def convert(self, arguments: JsonObject) -> dict[str, Any]:
        """Return the arguments by parameter name, as the hinted types. Raises `invalid_arguments`."""
        given = {name: value for name, value in arguments.items() if name not in self._reserved}
        if self.model is None:
            return self._select(given)
        try:
            # A strict model takes text for a date only from JSON. Accepting names as well as aliases would give a
            # hidden field a second name.
            model = self.model.model_validate_json(jsondata.compact(given), by_alias=True, by_name=False)
            values = self._convert_extra(given)
        except pydantic.ValidationError as error:
            problems = error.errors()[:MAX_PROBLEMS]
            raise invalid_arguments((".".join(map(str, each["loc"])), each["msg"]) for each in problems) from None
        for parameter, (field, value) in zip(self._parameters, vars(model).items(), strict=True):
            # Where Python has a default, the function gets that very object and not pydantic's copy.
            if field in model.model_fields_set or not (parameter.name in self.defaults or parameter.default is _ABSENT):
                values[parameter.name] = value
        return values

    def _convert_extra(self, given: JsonObject) -> dict[str, Any]:
        """The arguments for `**kwargs`."""
        if self._extra_hint is None:
            return {}
        named = {*self.input_schema["properties"], *(each.name for each in self._parameters)}
        extra = {name: value for name, value in given.items() if name not in named}
        return self._extra_adapter.validate_json(jsondata.compact(extra)) if self._extra_adapter else extra

    def _select(self, given: JsonObject) -> dict[str, Any]:
        """The arguments of a function with its own schema, which may take all of them as one mapping."""
        if self._extra_hint is not None:
            return given
        if len(self._parameters) == 1 and (only := self._parameters[0]).name not in given:
            hint = typing.get_origin(only.annotation) or only.annotation
            if only.default is Parameter.empty and hint in (dict, Mapping, Any):
                return {only.name: given}
        names = {each.name for each in self._parameters}
        return {name: value for name, value in given.items() if name in names}

    def bind(self, function: Callable[..., Any], values: dict[str, Any]) -> Callable[[], Any]:
        """Return `function` with `values` applied, each by position or by keyword as it needs."""
        positional = [values.pop(each.name, each.default) for each in self._positional]
        if self._varargs:
            positional += values.pop(self._varargs)
        return functools.partial(function, *positional, **values)


def _read_docstring(docstring: str) -> tuple[str, dict[str, str | None]]:
    """Return the tool's description, and the description of each parameter."""
    parameters = {each.arg_name.lstrip("*"): each.description for each in docstring_parser.parse(docstring).params}
    return _SCHEMA_SECTIONS.sub("", docstring + "\n").strip(), parameters


def _has_python_default(parameter: Parameter) -> bool:
    default = parameter.default
    return default is not Parameter.empty and default is not _ABSENT and not isinstance(default, FieldInfo)


def _visible_names(function: Callable[..., Any], namespace: Mapping[str, Any]) -> dict[str, Any]:
    """What a hint that is written as a string may refer to."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    global_names = getattr(function, "__globals__", None) or (vars(module) if module else {})
    type_parameters = {each.__name__: each for each in getattr(function, "__type_params__", ())}
    # Context and Sandbox are often imported only for type checkers.
    return {"Context": Context, "Sandbox": Sandbox, **global_names, **namespace, **type_parameters}


def _injected_type(hint: Any) -> type | None:
    classes = [member for member in union_members(hint) if inspect.isclass(member)]
    return next((kind for kind in (Context, Sandbox) if any(kind in each.__mro__ for each in classes)), None)


def _named_parameters(declared: list[Parameter], *, use_hints: bool) -> tuple[list[Parameter], Any]:
    """Return the parameters that a model can name, and the hint for any other argument (None if there can be none)."""
    named = []
    extra_hint = None
    for parameter in declared:
        hint = parameter.annotation
        is_unpacked = _special_form(hint) == "Unpack"
        if parameter.kind is Parameter.VAR_KEYWORD:
            if is_unpacked and use_hints:
                named += _keys_as_parameters(typing.get_args(hint)[0])
            else:
                extra_hint = hint
        elif parameter.kind is not Parameter.VAR_POSITIONAL:
            named.append(parameter)
        # Without a type, `*args` is only there to pass arguments on.
        elif use_hints and hint not in (Any, object) and not isinstance(hint, typing.ParamSpecArgs):
            as_tuple = typing.get_args(hint)[0] if is_unpacked else tuple[hint, ...]  # type: ignore[valid-type]
            named.append(parameter.replace(annotation=as_tuple))
    return named, extra_hint


def _keys_as_parameters(typed_dict: Any) -> list[Parameter]:
    """For `**kwargs: Unpack[SomeTypedDict]`."""
    parameters = []
    for name, hint in typing.get_type_hints(typed_dict, include_extras=True).items():
        is_required = name in typed_dict.__required_keys__
        # `__required_keys__` misses these qualifiers in hints that are written as strings.
        while (qualifier := _special_form(hint)) in ("Required", "NotRequired", "ReadOnly"):
            is_required = is_required if qualifier == "ReadOnly" else qualifier == "Required"
            (hint,) = typing.get_args(hint)
        default = Parameter.empty if is_required else _ABSENT
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=hint))
    return parameters


def _extra_adapter(hint: Any) -> pydantic.TypeAdapter[dict[str, Any]] | None:
    """None where there is nothing to convert, or pydantic does not know the type."""
    if hint in (None, Any, object) or isinstance(hint, typing.ParamSpecKwargs):
        return None
    try:
        adapter: pydantic.TypeAdapter[dict[str, Any]] = pydantic.TypeAdapter(dict[str, hint])
        # Generating the schema refuses a Context, which would come from the model.
        adapter.json_schema(schema_generator=SchemaGenerator)
    except pydantic.PydanticUserError:
        return None
    return adapter


class SchemaGenerator(GenerateJsonSchema):
    """pydantic's JSON Schema, adjusted so that it describes what a model can really send."""

    ignored_warning_kinds = GenerateJsonSchema.ignored_warning_kinds | {"non-serializable-default"}

    def field_title_should_be_set(self, schema: Any) -> bool:
        """A title that repeats its field's name only costs tokens."""
        return False

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        if self.mode == "validation" and issubclass(schema["cls"], Context):
            raise ValueError("a Context inside an argument would come from the model; make it a parameter of its own")
        return super().dataclass_schema(schema)

    def model_fields_schema(self, schema: Any) -> dict[str, Any]:
        return self._follow_alias_paths(super().model_fields_schema(schema), schema["fields"])

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return self._follow_alias_paths(super().typed_dict_schema(schema), schema["fields"])

    def dataclass_args_schema(self, schema: Any) -> dict[str, Any]:
        fields = {field["name"]: field for field in schema["fields"]}
        return self._follow_alias_paths(super().dataclass_args_schema(schema), fields)

    def _follow_alias_paths(self, described: JsonObject, fields: dict[str, Any]) -> JsonObject:
        """pydantic describes a field that has an `AliasPath` under its own name, and then does not accept that name."""
        for name, field in fields.items() if self.mode == "validation" else ():
            alias = field.get("validation_alias")
            if not isinstance(alias, list) or name not in described["properties"]:
                continue
            paths = alias if isinstance(alias[0], list) else [alias]
            if [name] not in paths:
                is_required = name in described.get("required", ())
                if is_required:
                    described["required"].remove(name)
                _place(described["properties"].pop(name), described, paths[0], is_required=is_required)
        return described

    def default_schema(self, schema: Any) -> dict[str, Any]:
        """Leave out a default that JSON lacks, such as infinity. The function still gets it."""
        described = super().default_schema(schema)
        try:
            jsondata.copy(described.get("default"))
        except jsondata.NotJsonError:
            del described["default"]
        return described


def _place(field: JsonObject, parent: JsonObject, path: list[str | int], *, is_required: bool) -> None:
    """Describe `field` at `path` below the schema `parent`."""
    for step in path:
        if isinstance(step, str):
            parent.setdefault("type", "object")
            if is_required and step not in parent.setdefault("required", []):
                parent["required"].append(step)
            parent = parent.setdefault("properties", {}).setdefault(step, {})
            continue
        parent.setdefault("type", "array")
        if step < 0:
            # JSON Schema cannot count from the end.
            parent = parent.setdefault("contains", {})
            continue
        items = parent.setdefault("prefixItems", [])
        items += [{} for _ in range(len(items), step + 1)]
        if is_required:
            parent["minItems"] = max(parent.get("minItems", 0), step + 1)
        parent = items[step]
    parent.update(field)


def _without_qualifier(hint: Any) -> Any:
    """The type inside `Final`, which would make pydantic take a parameter with a default for a class variable."""
    if hint is typing.Final:
        return Any
    return typing.get_args(hint)[0] if typing.get_origin(hint) is typing.Final else hint


def _resolve_hint(annotation: Any, names: dict[str, Any], *, required: bool) -> Any:
    """Resolve one hint at a time, so that one which only a type checker can resolve does not affect the others."""
    if annotation is inspect.Parameter.empty:
        return Any
    try:
        holder = types.SimpleNamespace(__annotations__={"hint": annotation})
        return typing.get_type_hints(holder, names, include_extras=True)["hint"]
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        if required:
            raise NameError(f"the hint {annotation!r} cannot be resolved ({error})") from error
        return Any


def union_members(hint: Any) -> tuple[Any, ...]:
    """The types of a union, or else the type itself, without `Annotated`."""
    origin = typing.get_origin(hint)
    if origin is Annotated:
        return union_members(typing.get_args(hint)[0])
    if origin in (typing.Union, types.UnionType):
        return tuple(each for member in typing.get_args(hint) for each in union_members(member))
    return (hint,)


def _special_form(hint: Any) -> str | None:
    """The name of a hint's origin, such as "Unpack". By name, because typing_extensions has its own copies of these."""
    return getattr(typing.get_origin(hint), "__name__", None)
