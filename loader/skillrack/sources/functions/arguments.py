"""A function's converted arguments as JSON again, so that rules and approvers see the values that it will get."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

import pydantic
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from skillrack.model.binding import ToolArguments
from skillrack.sources.functions.signature import Signature
from skillrack.support import jsondata, limits
from skillrack.support.jsondata import JsonObject


class FunctionArguments(ToolArguments):
    """Raises `invalid_arguments` if `sent` cannot be converted."""

    def __init__(self, sent: JsonObject, signature: Signature) -> None:
        super().__init__(sent, signature.convert(sent))
        self._signature = signature

    def canonical(self) -> JsonObject:
        # A validator can do anything, so the converted spelling is used only if it leads to the same values.
        with suppress(Exception):
            given = {name: value for name, value in self._by_schema_name(self.values).items() if name in self.sent}
            spelling: JsonObject = jsondata.copy(_as_json(given, with_defaults=False))
            if spelling != self.sent and self._given_values(spelling) == self._given_values(self.sent):
                return spelling
        return self.sent

    def effective(self) -> JsonObject:
        values = self._by_schema_name(self._signature.defaults | self.values)
        # A function with its own schema may take all arguments as one mapping.
        base = self.sent
        if self._signature.model:
            # pydantic converts the items of an `Iterable` only while the function reads them.
            base = {name: value for name, value in base.items() if isinstance(values.get(name), Iterator)}
        effective: JsonObject = _as_json(values | base, with_defaults=True)
        return effective

    def _by_schema_name(self, values: dict[str, Any]) -> dict[str, Any]:
        fields = self._signature.fields
        return {_schema_name(name, fields.get(name)): value for name, value in values.items()}

    def _given_values(self, arguments: JsonObject) -> list[Any]:
        values = self._by_schema_name(self._signature.convert(arguments))
        return [values.get(name) for name in self.sent]


def _schema_name(name: str, field: FieldInfo | None) -> str:
    """Return the name under which the schema lists a field: its first alias that is no path, or else its own."""
    alias = field and field.validation_alias
    choices = alias.choices if isinstance(alias, pydantic.AliasChoices) else [alias]
    return next((each for each in choices if isinstance(each, str)), name)


def _as_json(value: Any, *, with_defaults: bool, parents: tuple[int, ...] = ()) -> Any:
    """Return what `value` holds. A model's own serializers would not do, as they may hide, rename or mask a field."""
    if type(value) in (str, int, float, bool):
        return value
    # Reading an iterator would leave nothing for the function, and a default may contain itself.
    if value is None or isinstance(value, Iterator) or id(value) in parents or len(parents) > limits.DATA_DEPTH:
        return None
    parents = (*parents, id(value))

    def below(item: Any) -> Any:
        return _as_json(item, with_defaults=with_defaults, parents=parents)

    if isinstance(value, pydantic.RootModel):
        return below(value.root)
    if isinstance(value, pydantic.BaseModel) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        return {name: below(item) for name, item in _fields(value, with_defaults).items()}
    if isinstance(value, Mapping):
        return {key if type(key) is str else str(below(key)): below(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [below(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(below, value), key=jsondata.compact)
    if isinstance(value, Enum):
        return below(value.value)
    if isinstance(value, pydantic.Secret | pydantic.SecretStr | pydantic.SecretBytes):
        return below(value.get_secret_value())
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return to_jsonable_python(value, fallback=str)


def _fields(instance: Any, with_defaults: bool) -> dict[str, Any]:
    """Return the fields of a model or a dataclass, under their names in the schema."""
    if isinstance(instance, pydantic.BaseModel):
        extra = instance.model_extra or {}
        given = instance.model_fields_set
        values = {name: item for name, item in vars(instance).items() if with_defaults or name in given}
    else:
        extra = {}
        values = {
            field.name: getattr(instance, field.name, None)
            for field in dataclasses.fields(instance)
            if with_defaults or field.default_factory is dataclasses.MISSING
        }
    described = getattr(type(instance), "__pydantic_fields__", {})
    # An extra key may have the Python name of a field that has an alias, and must not pass for that field.
    return extra | {_schema_name(name, described.get(name)): item for name, item in values.items()}
