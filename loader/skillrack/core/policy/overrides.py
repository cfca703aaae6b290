"""Arguments that a model neither sees nor sets. A field is matched in any letter case, and through lists."""

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

from skillrack.core.schema.fields import Field, Fields, casefold, drop_fields, is_within
from skillrack.core.schema.references import References
from skillrack.core.schema.traversal import SAME_FIELD_KEYWORDS, reachable
from skillrack.model.context import Context
from skillrack.support import jsondata
from skillrack.support.errors import ToolError
from skillrack.support.jsondata import JsonObject

log = logging.getLogger("skillrack")


class FixedArgument(NamedTuple):
    """A value that a policy sets, or a function of the context that returns it."""

    field: Field
    value: Any
    by_name: bool
    """The policy names this very tool, and does not just catch it with a broad pattern."""
    pending: bool
    """Whether the value comes from an edit that has not been approved."""


@dataclass(init=False, repr=False)
class ArgumentOverrides:
    """The hidden and fixed arguments of one tool. Of two values for a field, the outer layer's holds."""

    fields: Fields
    """The hidden and the fixed fields."""
    unset_fields: Fields
    """The hidden fields that get no value. A model cannot supply one, so the tool decides if it may be missing."""
    fixes_nested_field: bool
    _fixed: list[FixedArgument]
    """In the order in which they are set: the outer layer's last."""

    def __init__(self, schema: JsonObject, fields: list[Field], fixed: list[FixedArgument]) -> None:
        self.fields = tuple(dict.fromkeys(map(casefold, fields)))
        by_field: dict[Field, FixedArgument] = {}
        for each in fixed:
            declared = _as_declared(References(schema), each.field)
            # A broad pattern also catches tools that take no such field. Where the tool is named, the field is
            # sent regardless, so that a typo in its name stops the call and does not leave the field to the model.
            if declared or each.by_name:
                by_field.setdefault(casefold(each.field), each._replace(field=declared or each.field))
        self._fixed = list(reversed(by_field.values()))
        self.unset_fields = tuple(field for field in self.fields if not is_within(tuple(by_field), ".".join(field)))
        self.fixes_nested_field = any(len(field) > 1 for field in by_field)

    @property
    def is_pending(self) -> bool:
        """Whether a value comes from an edit that has not been approved."""
        return any(fixed.pending for fixed in self._fixed)

    def visible(self, arguments: JsonObject) -> JsonObject:
        """Return a copy of `arguments` without the hidden and fixed ones."""
        copied: JsonObject = jsondata.copy(arguments)
        drop_fields(copied, self.fields)
        return copied

    def fixed_values(self, context: Context) -> list[Any]:
        """Return the fixed values for one call. Raises `denied` if a function fails or returns None."""
        return [_value(fixed, context) for fixed in self._fixed]

    def apply(self, arguments: JsonObject, fixed_values: list[Any]) -> None:
        """Drop the hidden fields and set the fixed ones, in place."""
        drop_fields(arguments, self.fields)
        for fixed, value in zip(self._fixed, fixed_values, strict=True):
            _set_field(arguments, fixed.field, value)

    def hides(self, path: str) -> bool:
        """Return whether a dotted path, such as `items.0.force`, is within a hidden or fixed field."""
        without_indexes = ".".join(name for name in path.split(".") if not name.isdigit())
        return is_within(self.fields, path) or is_within(self.fields, without_indexes)


def _value(fixed: FixedArgument, context: Context) -> Any:
    if not callable(fixed.value):
        return jsondata.copy(fixed.value)
    try:
        value = jsondata.copy(fixed.value(context))
    except Exception:
        log.exception('The function for the fixed argument "%s" failed.', ".".join(fixed.field))
        value = None
    if value is None:
        raise ToolError("denied", "This call needs a value from the host that this caller does not have.")
    return value


def _set_field(data: Any, field: Field, value: Any) -> None:
    if isinstance(data, list):
        for item in data:
            _set_field(item, field, value)
    elif isinstance(data, dict):
        if len(field) == 1:
            data[field[0]] = jsondata.copy(value)
            return
        # Under another spelling of the parent, a lenient server would find the object without its fixed field.
        for key in {field[0], *(key for key in data if key.casefold() == field[0].casefold())}:
            if not isinstance(data.get(key), dict | list):
                data[key] = {}
            _set_field(data[key], field[1:], value)


def _as_declared(references: References, field: Field) -> Field | None:
    """Return the field in the schema's own letter case, or None where the schema rules it out."""
    declared: list[str] = []
    schemas: list[Any] = [references.root]
    for name in field:
        parts = reachable(schemas, lambda schema: references.applied(schema, SAME_FIELD_KEYWORDS))
        found = [
            (key, child)
            for part in parts
            for key, child in part.get("properties", {}).items()
            if key.casefold() == name.casefold()
        ]
        if not found and any(part.get("additionalProperties") is False for part in parts):
            return None
        keys = [key for key, _ in found]
        declared.append(keys[0] if keys and name not in keys else name)
        schemas = [child for _, child in found]
    return tuple(declared)
