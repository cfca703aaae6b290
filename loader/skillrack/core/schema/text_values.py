"""Converts arguments that arrive as text, from a command line or a prompt, to the types that a schema declares.

Nothing here validates. Text that does not convert stays text, and the checkpoint reports what the field takes.
"""

import json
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
    """Convert the text of one top-level argument.

    Args:
        name: The argument's name. A dot in it has no special meaning.
        text: What the user typed.
        schema: The tool's input schema.

    Returns:
        A JSON value of the argument's type, or `text` if it does not convert.
    """
    return _parse_values(name, [text], _field_schemas(_alternatives(schema, schema), name, schema), schema)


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
        schemas = _alternatives(schema, schema)
        rest = key
        while "." in rest and not _is_one_name(schemas, rest, schema):
            name, _, rest = rest.partition(".")
            parent = parent.setdefault(name, {})
            schemas = _field_schemas(schemas, name, schema)
            if not isinstance(parent, dict):
                raise ConflictingArgumentsError(
                    f'"{name}" has a value, but "{key}" needs it to be an object. Give only one of them.'
                )
        parent[rest] = _parse_values(key, texts, _field_schemas(schemas, rest, schema), schema)
    return arguments


def describe_type(field: Any, schema: JsonObject) -> str:
    """Summarise what `field`, a part of the input schema `schema`, takes: `integer`, `string[]` or `fast|slow`."""
    words = []
    for each in _alternatives(field, schema):
        if choices := _choices(each, []):
            words += [choice if isinstance(choice, str) else jsondata.readable(choice) for choice in choices]
        else:
            items = "|".join(sorted(_all_types(_alternatives(each.get("items"), schema))))
            words += [f"{items}[]" if kind == "array" and items else kind for kind in sorted(_types(each))]
    return shorten("|".join(dict.fromkeys(words)), 40) or "any"


def _is_one_name(schemas: list[JsonObject], key: str, root: JsonObject) -> bool:
    declared = {name for schema in schemas for name in schema.get("properties", ())}
    first = key.partition(".")[0]
    if key in declared or first in declared:
        return key in declared
    # The keys of a map of plain values, such as labels, may contain dots.
    types = _all_types(_field_schemas(schemas, first, root))
    return bool(types) and "object" not in types


def _parse_values(key: str, texts: list[str], schemas: list[JsonObject], root: JsonObject) -> Any:
    arrays = [schema for schema in schemas if "array" in _types(schema)]
    if len(texts) == 1:
        value = _parse_value(texts[0], schemas)
        # Text that starts like a JSON array and does not parse is a typo, not the array's only item.
        if not arrays or _fits(value, schemas) or texts[0].lstrip().startswith("["):
            return value
    elif not arrays and _all_types(schemas):
        raise ConflictingArgumentsError(f'"{key}" is given {len(texts)} times, but it is not a list. Give it once.')
    return [
        _parse_value(text, [item for array in arrays for item in _alternatives(item_schema(array, index), root)])
        for index, text in enumerate(texts)
    ]


def _parse_value(text: str, schemas: list[JsonObject]) -> Any:
    types = _all_types(schemas)
    try:
        value = jsondata.copy(json.loads(text))
    except (ValueError, RecursionError):
        value = text
    if isinstance(value, list | dict) and (not types or _fits(value, schemas)):
        return value
    # Where a string is also valid, convert only what loses nothing: 1.10 and 1e3 stay text.
    round_trips = not isinstance(value, str) and jsondata.compact(value) == text
    if not types:
        return value if round_trips else text
    if _fits(text, schemas):
        return value if round_trips and value is not None and _fits(value, schemas) else text
    if "boolean" in types and not _fits(value, schemas):
        return BOOLEAN_WORDS.get(text.lower(), text)
    if isinstance(value, str) and _NUMBER.fullmatch(text) and math.isfinite(float(text)):
        value = int(text) if text.lstrip("+-").isdigit() else float(text)
    return value if not isinstance(value, str) and (_fits(value, schemas) or "string" not in types) else text


def _fits(value: Any, schemas: list[JsonObject]) -> bool:
    """Whether one of `schemas` allows the value's type and, if it lists choices, the value."""
    types = set(TYPE_NAMES[type(value)])
    return any(types & _types(schema) and value in _choices(schema, [value]) for schema in schemas)


def _choices(schema: JsonObject, default: list[Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else schema.get("enum", default)


def _types(schema: JsonObject) -> set[str]:
    declared = schema.get("type") or [TYPE_NAMES.get(type(choice), ["null"])[0] for choice in _choices(schema, [])]
    return {declared} if isinstance(declared, str) else set(declared)


def _all_types(schemas: Iterable[JsonObject]) -> set[str]:
    return {kind for schema in schemas for kind in _types(schema)}


def _field_schemas(schemas: list[JsonObject], name: str, root: JsonObject) -> list[JsonObject]:
    """Every schema that may describe the field `name` of an object that `schemas` describe."""
    found: list[Any] = []
    for schema in schemas:
        matching = [schema["properties"][name]] if name in schema.get("properties", ()) else []
        matching += [each for pattern, each in schema.get("patternProperties", {}).items() if _matches(pattern, name)]
        found += matching or [schema.get("additionalProperties")]
    return [schema for each in found for schema in _alternatives(each, root)]


def _matches(pattern: str, name: str) -> bool:
    """Uses the validator's regular expressions, which differ slightly from Python's."""
    try:
        return Validator({"pattern": pattern}).passes_quick_check(name)
    except ValueError:
        return False


def _alternatives(schema: Any, root: JsonObject) -> list[JsonObject]:
    """`schema` and every schema that it reaches through `$ref`, `anyOf`, `oneOf` and `allOf`."""

    def successors(each: JsonObject) -> list[Any]:
        branches = [branch for _, branch in children(each, ("anyOf", "oneOf", "allOf"))]
        return [*branches, resolve_ref(root, each.get("$ref"))]

    return reachable([schema], successors)
