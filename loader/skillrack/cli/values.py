"""From `key=value` to JSON, typed by the tool's schema. Judging the values is left to the checkpoint."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from skillrack.cli.status import Misuse
from skillrack.schema.validator import Validator, resolve_ref
from skillrack.types import jsondata
from skillrack.types.text import BOOLEAN_WORDS, shorten

Schema = dict[str, Any]
Pairs = dict[str, list[str]]

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
# As people write them, and JSON does not: 007, +5, .5
_NUMBER = re.compile(r"[-+]?([0-9]{1,99}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


def pairs(words: Iterable[str]) -> Pairs:
    found: Pairs = {}
    for number, word in enumerate(words, 1):
        key, equals, text = word.partition("=")
        if not equals or not key:
            hint = 'Write key=value, with quotes around a value that has spaces: text="two words".'
            raise Misuse(f"Argument {number}, {shorten(word, 40)!r}, is not key=value.", hint)
        found.setdefault(key, []).append(text)
    return found


def assign(arguments: dict[str, Any], given: Pairs, schema: Schema) -> None:
    """Set each key in `arguments`. A key with dots leads into objects, unless the schema takes it as one name."""
    for key, texts in given.items():
        holder, shapes, rest = arguments, list(_shapes(schema, schema)), key
        while "." in rest and not _is_one_name(shapes, rest, schema):
            name, _, rest = rest.partition(".")
            holder, shapes = holder.setdefault(name, {}), _field(shapes, name, schema)
            if not isinstance(holder, dict):
                raise Misuse(f'"{name}" is given a value, and "{key}" needs it to be an object.', "Give only one.")
        holder[rest] = _value(key, texts, _field(shapes, rest, schema), schema)


def _is_one_name(shapes: list[Schema], key: str, root: Schema) -> bool:
    declared = {name for shape in shapes for name in shape.get("properties", ())}
    first = key.partition(".")[0]
    if key in declared or first in declared:
        return key in declared
    # A map of plain values, such as labels: its keys may hold dots.
    types = {kind for shape in _field(shapes, first, root) for kind in _types(shape)}
    return bool(types) and "object" not in types


def _value(key: str, texts: list[str], shapes: list[Schema], root: Schema) -> Any:
    lists = [shape for shape in shapes if "array" in _types(shape)]
    if len(texts) == 1:
        value = _typed(texts[0], shapes)
        # What starts like a JSON list and is not one is a slip, and no item.
        if not lists or _fits(value, shapes) or texts[0].lstrip().startswith("["):
            return value
    elif not lists and any(map(_types, shapes)):
        raise Misuse(f'"{key}" is given {len(texts)} times, and is not a list.', "Give it once.")
    return [
        _typed(text, [item for shape in lists for item in _shapes(_item(shape, place), root)])
        for place, text in enumerate(texts)
    ]


def _item(shape: Schema, place: int) -> Any:
    first, rest = shape.get("prefixItems", []), shape.get("items")
    if isinstance(rest, list):  # A tuple, as older drafts write it.
        first, rest = rest, shape.get("additionalItems")
    return first[place] if isinstance(first, list) and place < len(first) else rest


def _typed(text: str, shapes: list[Schema]) -> Any:
    types = {kind for shape in shapes for kind in _types(shape)}
    takes_text = _fits(text, shapes)
    try:
        value = jsondata.copy(json.loads(text))
    except (ValueError, RecursionError):
        value = text
    if isinstance(value, list | dict) and (not types or _fits(value, shapes)):
        return value
    # Where text would do as well, only what reads back the same is taken for something else: 1.10 and 1e3 stay text.
    is_plain = not isinstance(value, str) and jsondata.compact(value) == text
    if not types:
        return value if is_plain else text
    if takes_text:
        return value if is_plain and value is not None and _fits(value, shapes) else text
    if "boolean" in types and not _fits(value, shapes):
        return BOOLEAN_WORDS.get(text.lower(), text)
    if isinstance(value, str) and _NUMBER.fullmatch(text) and math.isfinite(float(text)):
        value = int(text) if text.lstrip("+-").isdigit() else float(text)
    return value if not isinstance(value, str) and (_fits(value, shapes) or "string" not in types) else text


def _fits(value: Any, shapes: list[Schema]) -> bool:
    kinds = {_TYPES.get(type(value), "null")} | ({"number"} if type(value) is int else set())
    return any(kinds & _types(shape) and value in _options(shape, [value]) for shape in shapes)


def _options(shape: Schema, otherwise: list[Any]) -> list[Any]:
    return [shape["const"]] if "const" in shape else shape.get("enum", otherwise)


def _types(shape: Schema) -> set[str]:
    stated = shape.get("type") or [_TYPES.get(type(option), "null") for option in _options(shape, [])]
    return {stated} if isinstance(stated, str) else set(stated)


def _field(shapes: list[Schema], name: str, root: Schema) -> list[Schema]:
    found: list[Any] = []
    for shape in shapes:
        own = [shape["properties"][name]] if name in shape.get("properties", ()) else []
        own += [each for pattern, each in shape.get("patternProperties", {}).items() if _matches(pattern, name)]
        found += own or [shape.get("additionalProperties")]
    return [shape for each in found for shape in _shapes(each, root)]


def _matches(pattern: str, name: str) -> bool:
    """As the checkpoint reads a pattern, which is not quite as Python does."""
    try:
        return bool(Validator({"pattern": pattern}).is_valid(name))
    except ValueError:
        return False


def _shapes(schema: Any, root: Schema) -> Iterator[Schema]:
    """`schema`, and each that it refers to or offers as a choice."""
    seen: set[int] = set()
    waiting = [schema]
    while waiting:
        each = waiting.pop()
        if isinstance(each, dict) and id(each) not in seen:
            seen.add(id(each))
            yield each
            choices = [*each.get("anyOf", ()), *each.get("oneOf", ()), *each.get("allOf", ())]
            waiting += [resolve_ref(root, each.get("$ref")), *reversed(choices)]


def summary(schema: Any, root: Schema) -> str:
    """What a field takes, in a few words."""
    words = []
    for shape in _shapes(schema, root):
        if options := _options(shape, []):
            words += [option if isinstance(option, str) else jsondata.readable(option) for option in options]
        else:
            items = sorted({kind for item in _shapes(shape.get("items"), root) for kind in _types(item)})
            words += [f"{'|'.join(items)}[]" if kind == "array" and items else kind for kind in sorted(_types(shape))]
    return shorten("|".join(dict.fromkeys(words)), 40) or "any"
