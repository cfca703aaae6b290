"""Type hints: resolving them, and describing them to a model as JSON Schema."""

import inspect
import types
import typing
from typing import Annotated, Any

from pydantic.json_schema import GenerateJsonSchema

from skillrack.types import jsondata
from skillrack.types.context import Context


class SchemaGenerator(GenerateJsonSchema):
    ignored_warning_kinds = GenerateJsonSchema.ignored_warning_kinds | {"non-serializable-default"}

    def field_title_should_be_set(self, schema: Any) -> bool:
        """A title that repeats its field's name only costs tokens."""
        return False

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        if self.mode == "validation" and issubclass(schema["cls"], Context):
            raise ValueError("a Context inside an argument would come from the model; make it a parameter of its own")
        return super().dataclass_schema(schema)

    def default_schema(self, schema: Any) -> dict[str, Any]:
        """Leave out a default that JSON lacks, such as infinity. The function still gets it."""
        described = super().default_schema(schema)
        try:
            jsondata.copy(described.get("default"))
        except jsondata.NotJsonError:
            del described["default"]
        return described


def resolve(annotation: Any, names: dict[str, Any], *, required: bool) -> Any:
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


def members(hint: Any) -> tuple[Any, ...]:
    """The types of a union, or else the type itself, without `Annotated`."""
    origin = typing.get_origin(hint)
    if origin is Annotated:
        return members(typing.get_args(hint)[0])
    if origin in (typing.Union, types.UnionType):
        return tuple(each for member in typing.get_args(hint) for each in members(member))
    return (hint,)


def special_form(hint: Any) -> str | None:
    """The name of a hint's origin, such as "Unpack". By name, because typing_extensions has its own copies of these."""
    return getattr(typing.get_origin(hint), "__name__", None)
