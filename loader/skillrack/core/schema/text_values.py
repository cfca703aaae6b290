"""Converts arguments that arrive as text, from a command line or a prompt, to the types that a schema declares.

Nothing here validates. Text that does not convert stays text, and the checkpoint reports what the field takes.
"""

import math
import re
from collections.abc import Iterable
from typing import Any

from skillrack.core.schema.traversal import TYPE_NAMES, children, item_schema, reachable, resolve_ref
from skillrack.core.schema.validator import Validator
from skillrack.support import jsondata
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import BOOLEAN_WORDS, shorten

# Also matches what people write and JSON does not allow: 007, +5, .5
_NUMBER = re.compile(r"[-+]?([0-9]{1,99}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


class ConflictingArgumentsError(ValueError):
    """Two keys contradict each other. The message says which, and what to do."""


def parse_field(name: str, text: str, schema: JsonObject) -> Any:
    """Convert the text of one top-level argument. A dot in its name has no special meaning."""
    return _Field([schema], schema).member(name).parse_all(name, [text])


def parse_pairs(pairs: Iterable[tuple[str, str]], schema: JsonObject, base: JsonObject | None = None) -> JsonObject:
    """Build a call's arguments from keys and their texts.

    Args:
        pairs: Each key with its text. A repeated key makes a list. `outer.inner` sets a field of an object, unless
            the schema takes the dotted key as one name.
        schema: The tool's input schema.
        base: Arguments that the pairs are added to, or replace. It is not modified.

    Returns:
        The arguments.

    Raises:
        ConflictingArgumentsError: A key that is not a list is repeated, or a key is both a value and an object.
    """
    texts_by_key: dict[str, list[str]] = {}
    for key, text in pairs:
        texts_by_key.setdefault(key, []).append(text)
    arguments: JsonObject = jsondata.copy(base or {})
    for key, texts in texts_by_key.items():
        parent = arguments
        field = _Field([schema], schema)
        rest = key
        while "." in rest and not field.has_one_name(rest):
            name, _, rest = rest.partition(".")
            parent = parent.setdefault(name, {})
            field = field.member(name)
            if not isinstance(parent, dict):
                raise ConflictingArgumentsError(
                    f'"{name}" has a value, but "{key}" needs it to be an object. Give only one of them.'
                )
        parent[rest] = field.member(rest).parse_all(key, texts)
    return arguments


def describe_type(field: Any, schema: JsonObject) -> str:
    """Summarise what `field`, a part of the input schema `schema`, takes: `integer`, `string[]` or `fast|slow`."""
    words = []
    for each in _Field([field], schema).schemas:
        if choices := _choices(each, []):
            words += [choice if isinstance(choice, str) else jsondata.readable(choice) for choice in choices]
        else:
            items = "|".join(sorted(_Field([each.get("items")], schema).types))
            words += [f"{items}[]" if kind == "array" and items else kind for kind in sorted(_types(each))]
    return shorten("|".join(dict.fromkeys(words)), 40) or "any"


class _Field:
    """What the input schema `root` says about one value: `schemas`, and all that they refer to or combine."""

    def __init__(self, schemas: list[Any], root: JsonObject) -> None:
        self._root = root
        self.schemas = reachable(schemas, self._alternatives, depth_first=True)
        self.types = {kind for schema in self.schemas for kind in _types(schema)}

    def member(self, name: str) -> "_Field":
        found: list[Any] = []
        for schema in self.schemas:
            matching = [schema["properties"][name]] if name in schema.get("properties", ()) else []
            matching += [each for regex, each in schema.get("patternProperties", {}).items() if _matches(regex, name)]
            found += matching or [schema.get("additionalProperties")]
        return _Field(found, self._root)

    def has_one_name(self, key: str) -> bool:
        """Whether a key with dots names a member of this object, and not something inside one."""
        declared = {name for schema in self.schemas for name in schema.get("properties", ())}
        first = key.partition(".")[0]
        if key in declared or first in declared:
            return key in declared
        # The keys of a map of plain values, such as labels, may contain dots.
        types = self.member(first).types
        return bool(types) and "object" not in types

    def parse_all(self, key: str, texts: list[str]) -> Any:
        arrays = [schema for schema in self.schemas if "array" in _types(schema)]
        if len(texts) == 1:
            value = self._parse(texts[0])
            # Text that starts like a JSON array and does not parse is a typo, not the array's only item.
            if not arrays or self._fits(value) or texts[0].lstrip().startswith("["):
                return value
        elif self.types and not arrays:
            raise ConflictingArgumentsError(f'"{key}" is given {len(texts)} times, but it is not a list. Give it once.')
        items = (_Field([item_schema(array, index) for array in arrays], self._root) for index in range(len(texts)))
        return list(map(_Field._parse, items, texts))

    def _parse(self, text: str) -> Any:
        try:
            value = jsondata.parse(text)
        except ValueError:
            value = text
        if isinstance(value, list | dict) and (not self.types or self._fits(value)):
            return value
        # Where a string is also valid, convert only what loses nothing: 1.10 and 1e3 stay text.
        round_trips = not isinstance(value, str) and jsondata.compact(value) == text
        if not self.types:
            return value if round_trips else text
        if self._fits(text):
            return value if round_trips and value is not None and self._fits(value) else text
        if "boolean" in self.types and not self._fits(value):
            return BOOLEAN_WORDS.get(text.lower(), text)
        if isinstance(value, str) and _NUMBER.fullmatch(text) and math.isfinite(float(text)):
            value = int(text) if text.lstrip("+-").isdigit() else float(text)
        return value if not isinstance(value, str) and (self._fits(value) or "string" not in self.types) else text

    def _fits(self, value: Any) -> bool:
        """Whether one of the schemas allows the value's type and, if it lists choices, the value."""
        types = set(TYPE_NAMES[type(value)])
        return any(types & _types(schema) and value in _choices(schema, [value]) for schema in self.schemas)

    def _alternatives(self, schema: JsonObject) -> list[Any]:
        branches = [branch for _, branch in children(schema, ("anyOf", "oneOf", "allOf"))]
        return [*branches, resolve_ref(self._root, schema.get("$ref"))]


def _choices(schema: JsonObject, default: list[Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else schema.get("enum", default)


def _types(schema: JsonObject) -> set[str]:
    declared = schema.get("type") or [TYPE_NAMES.get(type(choice), ["null"])[0] for choice in _choices(schema, [])]
    return {declared} if isinstance(declared, str) else set(declared)


def _matches(pattern: str, name: str) -> bool:
    """Uses the validator's regular expressions, which differ slightly from Python's."""
    try:
        return Validator({"pattern": pattern}).passes_quick_check(name)
    except ValueError:
        return False
