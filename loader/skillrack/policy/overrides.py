"""Arguments that a model neither sees nor sets. A field is matched in any letter case, and through lists."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from skillrack.schema.validator import BRANCH_KEYWORDS, Path, resolve_ref, split_pointer, subschemas
from skillrack.types import jsondata, limits
from skillrack.types.context import Context
from skillrack.types.errors import ToolError

log = logging.getLogger("skillrack")

Field = tuple[str, ...]
_SAME_FIELD = (*BRANCH_KEYWORDS, "items", "prefixItems")
_DEEPEST_COPY = 40
_LEAST_COST = 1024


class FixedArgument(NamedTuple):
    field: Field
    value: Any
    by_name: bool
    """The policy names this very tool, and does not just catch it with a broad pattern."""
    pending: bool
    """It comes from an edit that has not been approved."""


@dataclass(init=False, repr=False)
class ArgumentOverrides:
    """The hidden and fixed arguments of one tool. Of two values for a field, the outer layer's holds."""

    _fields: list[Field]
    _fixed: dict[Field, FixedArgument]

    def __init__(self, schema: dict[str, Any], hidden: list[Field], fixed: list[FixedArgument]) -> None:
        self._fields = list(dict.fromkeys(_folded(field) for field in (*hidden, *(each.field for each in fixed))))
        self._fixed = {}
        for each in fixed:
            spelt = _as_spelt(schema, each.field)
            # A broad pattern also catches tools that take no such field. Where the tool is named, the field is
            # sent regardless, so that a slip in its name stops the call and does not leave it to the model.
            if spelt or each.by_name:
                self._fixed.setdefault(_folded(each.field), each._replace(field=spelt or each.field))

    @property
    def is_pending(self) -> bool:
        return any(fixed.pending for fixed in self._fixed.values())

    def visible(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A copy of `arguments` without the hidden and fixed ones."""
        copied: dict[str, Any] = jsondata.copy(arguments)
        for field in self._fields:
            _drop(copied, field)
        return copied

    def apply(self, arguments: dict[str, Any], context: Context) -> list[Any]:
        """Drop and set fields in place. Gives the values that were set."""
        for field in self._fields:
            _drop(arguments, field)
        values = []
        for fixed in reversed(self._fixed.values()):
            values.append(_value(fixed, context))
            _put(arguments, fixed.field, values[-1])
        return values

    def hides(self, path: Path) -> bool:
        return any(_within(path, field) for field in self._fields)

    def fixes(self, path: Path) -> bool:
        return any(_within(path, field) for field in self._fixed)


def hide_fields(schema: dict[str, Any], fields: Iterable[Field]) -> dict[str, Any]:
    """A copy of `schema` without these fields."""
    shown: dict[str, Any] = jsondata.copy(schema)
    hider = _Hider(schema)
    for field in dict.fromkeys(map(_folded, fields)):
        hider.hide(shown, field)
    _drop_unused_definitions(shown)
    return shown


def _folded(field: Field) -> Field:
    return tuple(part.casefold() for part in field)


def _within(path: Path, field: Field) -> bool:
    return _folded(tuple(part for part in path if isinstance(part, str)))[: len(field)] == field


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


def _drop(data: Any, field: Field) -> None:
    if isinstance(data, list):
        for item in data:
            _drop(item, field)
    elif isinstance(data, dict):
        for key in list(data):
            # A key may itself hold dots, and some servers read "options.force" as a path.
            parts = _folded(tuple(key.split(".")))
            if parts[: len(field)] == field:
                del data[key]
            elif parts == field[: len(parts)]:
                _drop(data[key], field[len(parts) :])


def _put(data: Any, field: Field, value: Any) -> None:
    if isinstance(data, list):
        for item in data:
            _put(item, field, value)
    elif isinstance(data, dict):
        if len(field) == 1:
            data[field[0]] = jsondata.copy(value)
            return
        # Under another spelling of the parent, a lenient server would find the object without its fixed field.
        for key in {field[0], *(key for key in data if key.casefold() == field[0].casefold())}:
            if not isinstance(data.get(key), dict | list):
                data[key] = {}
            _put(data[key], field[1:], value)


def _parts(schemas: list[Any], root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Every schema that speaks of the same field as `schemas`."""
    waiting, seen = list(schemas), set()
    while waiting:
        schema = waiting.pop()
        if isinstance(schema, list):
            waiting += reversed(schema)
        elif isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            waiting += [resolve_ref(root, schema.get("$ref")), *map(schema.get, _SAME_FIELD)]


def _as_spelt(root: dict[str, Any], field: Field) -> Field | None:
    """The field in the schema's own letter case, or None where the schema rules it out."""
    spelt: list[str] = []
    schemas: list[Any] = [root]
    for name in field:
        parts = list(_parts(schemas, root))
        found = [
            (key, child)
            for part in parts
            for key, child in part.get("properties", {}).items()
            if key.casefold() == name.casefold()
        ]
        if not found and any(part.get("additionalProperties") is False for part in parts):
            return None
        keys = [key for key, _ in found]
        spelt.append(keys[0] if keys and name not in keys else name)
        schemas = [child for _, child in found]
    return tuple(spelt)


class _Hider:
    """Takes fields out of a copy of `root`."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._budget = limits.DEFINITION_BYTES

    def hide(self, schema: Any, field: Field, followed: tuple[Any, ...] = (), depth: int = 0) -> None:
        if isinstance(schema, list):
            for item in schema:
                self.hide(item, field, followed, depth + 1)
        if not isinstance(schema, dict):
            return
        reference = schema.get("$ref")
        if isinstance(target := resolve_ref(self._root, reference), dict) and reference not in followed:
            self._inline(schema, target, depth)
            self.hide(schema, field, (*followed, reference), depth + 1)
            return
        for key in _SAME_FIELD:
            self.hide(schema.get(key), field, followed, depth + 1)
        _drop([schema.get("default"), schema.get("examples")], field)
        properties = schema.get("properties", {})
        for key in list(properties):
            if key.casefold() == ".".join(field):
                del properties[key]
            elif key.casefold() == field[0]:
                self.hide(properties[key], field[1:], (), depth + 1)
        if isinstance(schema.get("required"), list):
            schema["required"] = [key for key in schema["required"] if key.casefold() != ".".join(field)]

    def _inline(self, schema: dict[str, Any], target: dict[str, Any], depth: int) -> None:
        """Other fields may share a definition, so this one gets a copy of its own."""
        del schema["$ref"]
        # References can multiply without end. Past the budget the model sees "anything"; calls are checked in full.
        if self._budget < 0 or depth > _DEEPEST_COPY:
            return
        own = {key: jsondata.copy(value) for key, value in target.items() if key not in ("$defs", "definitions")}
        self._budget -= max(len(jsondata.compact(own)), _LEAST_COST)
        if own.keys() & schema.keys() <= {"title", "description", "default"}:
            schema.update(own | schema)
        else:
            schema.setdefault("allOf", []).append(own)


def _drop_unused_definitions(schema: dict[str, Any]) -> None:
    """A definition that nothing refers to any more would still show the hidden field."""
    books = {key: schema.pop(key) for key in ("$defs", "definitions") if isinstance(schema.get(key), dict)}
    used: set[tuple[str, str]] = set()
    waiting: list[Any] = [schema]
    while waiting:
        for part in subschemas(waiting.pop()):
            reference = part.get("$ref") or part.get("$dynamicRef")
            if not isinstance(reference, str):
                continue
            if not reference.startswith("#/") and reference != "#":
                # An anchor or an id may lead to any of them.
                schema.update(books)
                return
            book, name, *_ = (*split_pointer(reference), "", "")
            if name in books.get(book, ()) and (book, name) not in used:
                used.add((book, name))
                waiting.append(books[book][name])
    for book, definitions in books.items():
        if kept := {name: each for name, each in definitions.items() if (book, name) in used}:
            schema[book] = kept
