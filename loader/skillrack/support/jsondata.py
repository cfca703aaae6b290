"""JSON as this project handles it: bounded in depth, valid Unicode, finite numbers."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Any

from skillrack.support import limits
from skillrack.support.text import replace_surrogates

JsonObject = dict[str, Any]

_SURROGATE = re.compile("[\ud800-\udfff]")
STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
"""A string in JSON text. The closing quote is optional, so that a search of any text takes linear time."""
CONTAINER_START = re.compile(r"\s*+[\[{]")
_ESCAPES = re.compile(r"\\\\|(?:\\u[0-9a-fA-F]{4})++")
_PYTHON_STRING = rf"""{STRING.pattern}|'(?:[^'\\]++|\\.)*+'?"""
# One value in parentheses, with no comma, may or may not mean a tuple. It is one token, which is not respelled.
_PYTHON_TOKEN = re.compile(
    rf"{_PYTHON_STRING}|\(\s*+(?>{_PYTHON_STRING}|[\w.+-]+)\s*+\)|True|False|None|[()]|,(?=\s*+[\])}}])"
)
_PYTHON_ESCAPE = re.compile(r'\\.|"')
_JSON_SPELLINGS = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]", ",": ""}
_JSON_ESCAPES = {"\\'": "'", '"': '\\"'}
MAX_PYTHON_CHARS = 200_000
"""How much text of one call may go through `from_python`, which runs on the loop."""
_SCALARS = frozenset({str, int, float, bool, type(None)})
TOO_DEEP = f"is nested past the limit of {limits.DATA_DEPTH} levels"
TOO_MANY_DIGITS = "holds a number with too many digits"

LENIENT_DECODER = json.JSONDecoder(strict=False)
"""Accepts raw control characters, NaN and Infinity."""
_COMPACT = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, check_circular=False, allow_nan=False)
_READABLE = json.JSONEncoder(ensure_ascii=False, allow_nan=False)


class NotJsonError(ValueError):
    """A value that JSON cannot carry. `path` leads to it."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason
        self.path: list[str] = []


def compact(value: Any, encoder: json.JSONEncoder = _COMPACT) -> str:
    """Return JSON text without spaces. NaN and infinity are written as by `sanitize_result`."""
    try:
        return encoder.encode(value)
    except ValueError:
        return encoder.encode(sanitize_result(value))


def readable(value: Any) -> str:
    """Like `compact`, with a space after each comma and colon."""
    return compact(value, _READABLE)


def parse(text: str, *, strict: bool = True) -> Any:
    """Return the value of JSON text, within the same bounds as `copy`. Unless `strict`, a string may hold line breaks.

    Raises:
        ValueError: `json.JSONDecodeError` for text that is not JSON, and NotJsonError for a value out of bounds.
    """
    try:
        value = json.loads(text) if strict else LENIENT_DECODER.decode(text)
    except RecursionError:
        raise NotJsonError(TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise NotJsonError(TOO_MANY_DIGITS) from None
    return copy(value)


def from_python(text: str) -> str:
    """Respell Python's constants, quotes, tuples and trailing commas as JSON. Nothing is evaluated or completed."""

    def respell(match: re.Match[str]) -> str:
        token = match[0]
        if len(token) < 2 or token[0] != token[-1]:
            return _JSON_SPELLINGS.get(token, token)
        return '"' + _PYTHON_ESCAPE.sub(lambda escape: _JSON_ESCAPES.get(escape[0], escape[0]), token[1:-1]) + '"'

    return _PYTHON_TOKEN.sub(respell, text)


def unescape(text: str) -> str:
    """Return equivalent JSON text, in which printable characters are written as themselves."""

    def decode(match: re.Match[str]) -> str:
        characters = json.loads(f'"{match[0]}"')
        return "".join(
            each if each.isprintable() and each not in '"\\' else json.dumps(each)[1:-1] for each in characters
        )

    return _ESCAPES.sub(decode, text)


def has_more_items(text: str, limit: int) -> bool:
    """Return whether JSON text has more than about `limit` items, which take up to 30 times its memory when parsed."""
    # Removing the strings is the slow part, and each item has at most a key and a value.
    return count_items(text) > limit and count_items(STRING.sub("", text, count=2 * limit)) > limit


def count_items(text: str) -> int:
    """Return an upper bound on the items in JSON text."""
    return sum(map(text.count, ",[{"))


def sanitize(value: Any, replace_number: Callable[[float], Any] = lambda _: None) -> Any:
    """Return a copy of parsed JSON, with "?" for a lone surrogate, and by default null for NaN and infinity."""
    if isinstance(value, dict):
        return {sanitize_result(key): sanitize(item, replace_number) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [sanitize(item, replace_number) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return replace_number(value)
    return replace_surrogates(value) if isinstance(value, str) else value


def sanitize_result(value: Any) -> Any:
    """Like `sanitize`, with the texts "Infinity", "-Infinity" and "NaN", since a model reads null as "no value"."""
    return sanitize(value, json.dumps)


def is_strict(value: Any) -> bool:
    """Return whether parsed JSON is within the depth limit and has nothing that `sanitize` would replace."""
    level: list[Any] = [value]
    for _ in range(limits.DATA_DEPTH + 1):
        below: list[Any] = []
        keys: set[Any] = set()  # Records repeat their keys, and a set checks each only once.
        is_nested = False
        for item in level:
            kind = type(item)
            if kind is str:
                if not item.isascii() and _SURROGATE.search(item):
                    return False
            elif kind is dict:
                is_nested = True
                keys.update(item)
                below += item.values()
            elif kind is list:
                is_nested = True
                below += item
            elif kind is float and not math.isfinite(item):
                return False
        if not is_nested:
            return True
        below += keys
        level = below
    return False


def copy(value: Any, depth: int = 0) -> Any:
    """Return a private copy made of plain JSON types. Dates, paths, models and the like become their JSON form.

    Raises:
        NotJsonError: The value is too deep, or holds something that JSON cannot carry.
    """
    kind = type(value)
    if kind is str and not value.isascii() and _SURROGATE.search(value):
        raise NotJsonError("holds half of a Unicode surrogate pair")
    if kind is float and not math.isfinite(value):
        raise NotJsonError("is not a finite number")
    if kind in _SCALARS:
        return value
    if depth >= limits.DATA_DEPTH:
        raise NotJsonError(TOO_DEEP)
    is_array = kind is list or kind is tuple
    if not is_array and kind is not dict and not isinstance(value, Mapping):
        return copy(convert(value), depth + 1)
    copied: Any = list(value) if is_array else dict(value)
    try:
        if not is_array and not (keys := "".join(copied)).isascii():
            copy(keys)
    except TypeError:
        raise NotJsonError("has a key that is not a string") from None
    for key, item in enumerate(copied) if is_array else copied.items():
        # Most items can stay as they are. A call for each would double the time for a list of records.
        kind = type(item)
        if item.isascii() if kind is str else kind in _SCALARS and (kind is not float or math.isfinite(item)):
            continue
        try:
            copied[key] = copy(item, depth + 1)
        except NotJsonError as error:
            if isinstance(key, str):
                error.path.insert(0, key)
            raise
    return copied


def convert(value: Any, fallback: Callable[[Any], str] | None = None) -> Any:
    """Return any value that pydantic can serialise as JSON data, in which NaN and infinity are still floats.

    Any other value goes to `fallback`, or raises NotJsonError.
    """
    from pydantic_core import SchemaSerializer, to_jsonable_python

    try:
        data = to_jsonable_python(value, by_alias=True, fallback=fallback)
        return restore_numbers(data, lambda: SchemaSerializer({"type": "any"}).to_python(value, by_alias=True))
    except ValueError as error:
        raise NotJsonError(f"is a {type(value).__name__}, which cannot be written as JSON") from error


def restore_numbers(data: Any, dump_python: Callable[[], Any]) -> Any:
    """Put back each NaN and infinity that pydantic's JSON mode has made None, as it does in a model's untyped fields.

    `dump_python` serialises the same value in Python mode, which keeps them.
    """
    from pydantic_core import to_json

    def restore(item: Any, exact: Any) -> Any:
        if isinstance(item, dict) and isinstance(exact, dict) and len(item) == len(exact):
            return dict(zip(item, map(restore, item.values(), exact.values()), strict=True))
        if isinstance(item, list) and isinstance(exact, Collection) and len(item) == len(exact):
            return list(map(restore, item, exact))
        return exact if item is None and isinstance(exact, float) and not math.isfinite(exact) else item

    # Searching the encoded data is far cheaper than visiting each item. Only odd data, such as a surrogate, fails it.
    with suppress(ValueError):
        if b"null" not in to_json(data):
            return data
    exact = dump_python()
    with suppress(ValueError):
        if b"Infinity" not in (encoded := to_json(exact, serialize_unknown=True)) and b"NaN" not in encoded:
            return data
    return restore(data, exact)


def too_deep(value: Any, allowance: int = 0) -> bool:
    """Return whether parsed JSON nests past the limit. `allowance` is for levels that only wrap it."""
    level: Iterable[Any] = (value,)
    for _ in range(limits.DATA_DEPTH + allowance + 1):
        nested = [item for item in level if type(item) is dict or type(item) is list]
        if not nested:
            return False
        level = [child for item in nested for child in (item.values() if type(item) is dict else item)]
    return True


def canonical(value: Any) -> str:
    """Return one text for all JSON data that differs only in the order of its keys."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def digest(value: Any) -> str:
    """Return a hash of JSON data that is equal in every process."""
    return sha256(canonical(value).encode()).hexdigest()
