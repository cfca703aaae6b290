"""What a model reads in place of a long text: its start, its end, its size, and how to get the rest."""

import json
from itertools import islice
from typing import Any

from skillrack.types import jsondata
from skillrack.types.text import shorten

# Enough to see what the text is. More would spend the context that storing it is meant to save.
_STORED_PREVIEW_CHARS = 4000
# Parsing more than this only for an outline is not worth the time and the memory.
_MAX_OUTLINED_CHARS = 16_000_000
_OUTLINE_CHARS = 600
_OUTLINE_DEPTH = 4
_OUTLINE_KEYS = 20

_TYPE_NAMES = {str: "string", int: "number", float: "number", bool: "boolean", type(None): "null"}


def preview(text: str, max_chars: int, read_call: str | None) -> str:
    """At most `max_chars` of `text`, around a notice. `read_call` reads the stored text; None if it is not stored."""
    if read_call is None:
        advice = "Ask for less to see the rest."
        room = max_chars
    else:
        advice = f'Read it with {read_call}, adding offset=N to page or pattern="text" to find lines.'
        room = min(max_chars, _STORED_PREVIEW_CHARS)
    if outline := _json_outline(text):
        advice += f" It is JSON of this shape: {outline}"
    head = room // 2
    tail = len(text) - (room - head)
    notice = f"[Cut from offset {head} to {tail}. The result has {len(text):,} characters. {advice}]"
    return f"{text[:head]}\n{notice}\n{text[tail:]}"


def _json_outline(text: str) -> str | None:
    if len(text) > _MAX_OUTLINED_CHARS or not text[:100].lstrip().startswith(("{", "[")):
        return None
    try:
        return shorten(_outline(json.loads(text), _OUTLINE_DEPTH), _OUTLINE_CHARS)
    except (ValueError, RecursionError):
        return None


def _outline(value: Any, depth: int) -> str:
    if isinstance(value, list):
        return (
            f"[{len(value):,} items like {_outline(value[0], depth - 1)}]"
            if value and depth
            else f"[{len(value):,} items]"
        )
    if not isinstance(value, dict):
        return _TYPE_NAMES[type(value)]
    shown = islice(value.items(), _OUTLINE_KEYS if depth else 0)
    fields = [f"{jsondata.readable(shorten(key, 40))}: {_outline(item, depth - 1)}" for key, item in shown]
    if len(value) > len(fields):
        fields.append(f"{len(value) - len(fields):,} more keys")
    return f"{{{', '.join(fields)}}}"
