"""What a model reads in place of a long text: its start, its end, its size, and how to get the rest."""

import json
from contextlib import suppress
from itertools import islice
from typing import Any

from skillrack.types import jsondata
from skillrack.types.text import replace_surrogates, shorten

# Enough to see what the text is. More would spend the context that storing it is meant to save.
_STORED_PREVIEW_CHARS = 4000
# Parsing more than this only for an outline is not worth the time and the memory.
_MAX_OUTLINED_CHARS = 16_000_000
_OUTLINE_CHARS = 600
_OUTLINE_DEPTH = 4
_OUTLINE_KEYS = 20

_TYPE_NAMES = {str: "string", int: "number", float: "number", bool: "boolean", type(None): "null"}


def preview(text: str, data: Any, max_chars: int, read_call: str | None) -> str:
    """At most `max_chars` of `text`, around a notice.

    `data` is the result's structured data, if it has any. `read_call` reads the stored text; None if it is not stored.
    """
    if read_call is None:
        advice = "Ask for less to see the rest."
        room = max_chars
    else:
        advice = f'Read it with {read_call}, adding offset=N to page or pattern="text" to find lines.'
        room = min(max_chars, _STORED_PREVIEW_CHARS)
    if outline := _json_outline(text, data):
        advice += f" Its JSON has this shape: {outline}"
    head = room // 2
    tail = len(text) - (room - head)
    notice = f"[Cut from offset {head} to {tail}. The result has {len(text):,} characters. {advice}]"
    return f"{text[:head]}\n{notice}\n{text[tail:]}"


def _json_outline(text: str, data: Any) -> str | None:
    # Servers wrap plain text as {"result": text}, which says nothing about the text.
    if isinstance(data, str) or (isinstance(data, dict) and [*map(type, data.values())] == [str]):
        data = None
    if data is None and len(text) <= _MAX_OUTLINED_CHARS:
        with suppress(ValueError, RecursionError):
            data = json.loads(text)
    if not isinstance(data, dict | list):
        return None
    return replace_surrogates(shorten(_outline(data, _OUTLINE_DEPTH), _OUTLINE_CHARS))


def _outline(value: Any, depth: int) -> str:
    if isinstance(value, list):
        return (
            f"[{len(value):,} items like {_outline(value[0], depth - 1)}]"
            if value and depth
            else f"[{len(value):,} items]"
        )
    if not isinstance(value, dict):
        return _TYPE_NAMES.get(type(value), "any")
    shown = islice(value.items(), _OUTLINE_KEYS if depth else 0)
    fields = [f"{jsondata.readable(shorten(str(key), 40))}: {_outline(item, depth - 1)}" for key, item in shown]
    if len(value) > len(fields):
        fields.append(f"{len(value) - len(fields):,} more keys")
    return f"{{{', '.join(fields)}}}"
