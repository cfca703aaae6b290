"""JSON as this project handles it: bounded in depth, valid Unicode, finite numbers."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Any

from skillrack.types import limits

JsonObject = dict[str, Any]

_SURROGATE = re.compile("[\ud800-\udfff]")
TOO_DEEP = f"is nested past the limit of {limits.DATA_DEPTH} levels"

compact = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, check_circular=False).encode
readable = json.JSONEncoder(ensure_ascii=False).encode


class NotJsonError(ValueError):
    """A value that JSON cannot carry. `path` leads to it."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason
        self.path: list[str] = []


def copy(value: Any, depth: int = 0) -> Any:
    """A private copy made of plain JSON types. Dates, paths, models and the like become their JSON form."""
    kind = type(value)
    if kind is str:
        if not value.isascii() and _SURROGATE.search(value):
            raise NotJsonError("holds half of a Unicode surrogate pair")
        return value
    if kind is int or kind is bool or value is None:
        return value
    if kind is float:
        if not math.isfinite(value):
            raise NotJsonError("is not a finite number")
        return value
    if depth >= limits.DATA_DEPTH:
        raise NotJsonError(TOO_DEEP)
    if kind is list or kind is tuple:
        return [copy(item, depth + 1) for item in value]
    if kind is dict or isinstance(value, Mapping):
        copied = {}
        for key, item in value.items():
            if not isinstance(key, str):
                raise NotJsonError("has a key that is not a string")
            if not key.isascii():
                copy(key)
            try:
                copied[key] = copy(item, depth + 1)
            except NotJsonError as error:
                error.path.insert(0, key)
                raise
        return copied
    return copy(convert(value), depth + 1)


def convert(value: Any) -> Any:
    """Any value that pydantic can serialise, as JSON data."""
    from pydantic_core import to_jsonable_python

    try:
        return to_jsonable_python(value, inf_nan_mode="null", by_alias=True)
    except ValueError as error:
        raise NotJsonError(f"is a {type(value).__name__}, which cannot be written as JSON") from error


def too_deep(value: Any, allowance: int = 0) -> bool:
    """Whether parsed JSON nests past the limit. `allowance` is for levels that only wrap it."""
    level: Iterable[Any] = (value,)
    for _ in range(limits.DATA_DEPTH + allowance + 1):
        nested = [item for item in level if type(item) is dict or type(item) is list]
        if not nested:
            return False
        level = [child for item in nested for child in (item.values() if type(item) is dict else item)]
    return True


def digest(value: Any) -> str:
    """A hash of JSON data that is equal in every process."""
    return sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
