"""Results that are too long for a model: stored in full, shown as a preview, and read with `read_result`.

A result's key in the store includes the user and the tenant, so nobody else can find it. Its value is the text, after
a line of JSON with the tools that a view needs to read it, the model's name for `read_result`, and the size of a page.
"""

import json
import os
import threading
from contextlib import suppress
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from skillrack.core.scope import Scope
from skillrack.core.search.compact import INNER_TOOLS_KEY, RUN_CODE
from skillrack.model.binding import BuiltinPart, Invocation, ToolBinding
from skillrack.model.context import Context, UserKey, user_key
from skillrack.model.result import Result
from skillrack.model.store import MAX_STORED_BYTES, Store
from skillrack.model.tool import COMMAND_KINDS, READ_RESULT, Identity, builtin_tool
from skillrack.support import jsondata
from skillrack.support.cache import LruCache
from skillrack.support.errors import ToolError
from skillrack.support.text import json_forms, replace_surrogates, shorten

_KEPT_SECONDS = 3600
_FORMAT_VERSION = 1
# Past this, a user's new result replaces that user's oldest ones, and not those of others.
_MAX_USER_BYTES = MAX_STORED_BYTES // 4
_MAX_USER_RESULTS = 500
_MAX_TRACKED_USERS = 1000

# A tiny `max_chars` would otherwise make a stored result take too many calls to read.
_MIN_PAGE_CHARS = 200
# Of a longer line, such as minified JSON, this much is shown on each side of a match.
_CONTEXT_CHARS = 300
_MAX_PATTERN_CHARS = 1000
# Other threads, the loop's among them, can run between two pieces of this length.
_FOLDED_PIECE_CHARS = 1_000_000

# A longer preview would spend the context that storing the result is meant to save.
_STORED_PREVIEW_CHARS = 4000
# Parsing more than this only for an outline, or to remove escapes, is not worth the time and the memory.
_MAX_PARSED_CHARS = 16_000_000
_MAX_OUTLINED_ITEMS = 500_000
_OUTLINE_CHARS = 600
_OUTLINE_DEPTH = 4
_OUTLINE_KEYS = 20

_TYPE_NAMES = {str: "string", int: "number", float: "number", bool: "boolean", type(None): "null"}

# For each store and user, the sizes of the results that this process has stored, by key and oldest first.
_USAGE: WeakKeyDictionary[Store, LruCache[UserKey, dict[str, int]]] = WeakKeyDictionary()
_USAGE_LOCK = threading.Lock()
# Each read holds a copy of its whole result, and a reply may have many reads.
_READERS = threading.Semaphore(2)


async def store_and_preview(
    scope: Scope, name: str, result: Result, text: str, max_chars: int, reader_name: str | None
) -> str | None:
    """Store `text`, which the tool `name` gave, and return its preview. Return None if the model must get all of it.

    `reader_name` is the name under which the model knows `read_result`, if that is not the view's name for it.
    """
    found = scope.find(name)
    tool = found.entry.identity if found else None
    # A model would follow half of a skill's instructions as if they were complete. The reader limits its own pages.
    if tool and not result.is_error and (tool.kind in COMMAND_KINDS or tool == READ_RESULT):
        return None
    # An escape takes six characters for each letter of most scripts, and hides the letter from a search.
    if len(text) <= _MAX_PARSED_CHARS and jsondata.CONTAINER_START.match(text) and "\\u" in text:
        text = await scope.state.runner.threads.run(jsondata.unescape, text)
        if len(text) <= max_chars:
            return text
    read_call = None
    if tool and tool != READ_RESULT and (own_name := scope.name_of(READ_RESULT)):
        reader_name = reader_name or own_name
        header = jsondata.compact([_source_tools(scope, tool, result), reader_name, max(max_chars, _MIN_PAGE_CHARS)])
        if id := await _save(scope.state.store, scope.context, f"{header}\n{text}".encode(errors="replace")):
            read_call = f'{reader_name}(id="{id}")'
    data = None if result.is_error else result.structured
    return await scope.state.runner.threads.run(_preview, text, data, max(max_chars, 0), read_call)


def _source_tools(scope: Scope, tool: Identity, result: Result) -> list[Identity]:
    """The tools whose data the result may hold."""
    if tool != RUN_CODE:
        return [tool]
    inner_names = (result.meta or {}).get(INNER_TOOLS_KEY)
    # If middleware has dropped the names, or the program has read a stored result, the data may be any tool's.
    if inner_names is None or scope.name_of(READ_RESULT) in inner_names:
        inner_names = [each.name for each in scope.callable_tools()]
    return [tool, *(found.entry.identity for found in map(scope.find, inner_names) if found)]


async def _save(store: Store, context: Context, value: bytes) -> str | None:
    """Return the result's id, or None if it cannot be stored."""
    user = user_key(context)
    if len(value) > (_MAX_USER_BYTES if any(user) else MAX_STORED_BYTES):
        return None
    id = os.urandom(12).hex()
    key = _key(id, context)
    try:
        # A Store cannot delete, so an empty value stands for a result that is gone.
        for replaced in _make_room(store, user, key, len(value)) if any(user) else ():
            await store.put(replaced, b"", _KEPT_SECONDS)
        await store.put(key, value, _KEPT_SECONDS)
    except ToolError:
        return None
    return id


def _make_room(store: Store, user: UserKey, key: str, size: int) -> list[str]:
    """Count a new result towards the user's share of the store, and return the keys of those that it replaces."""
    with _USAGE_LOCK:
        sizes = _USAGE.setdefault(store, LruCache(_MAX_TRACKED_USERS)).get_or_build(user, dict)
        sizes[key] = size
        replaced = []
        while len(sizes) > _MAX_USER_RESULTS or sum(sizes.values()) > _MAX_USER_BYTES:
            replaced.append(next(iter(sizes)))
            del sizes[replaced[-1]]
        return replaced


def _key(id: str, context: Context) -> str:
    return jsondata.digest(["result", _FORMAT_VERSION, id, *user_key(context)])


def binding() -> ToolBinding:
    parameters = {
        "id": {"type": "string"},
        "offset": {"type": "integer", "minimum": 0, "default": 0, "description": "The character to start at."},
        "pattern": {
            "type": ["string", "null"],
            "maxLength": _MAX_PATTERN_CHARS,
            "description": "Return only the lines that contain this plain text.",
        },
    }
    description = "Read more of a result that was too long to show in full."
    tool = builtin_tool(READ_RESULT.name, description, parameters, ["id"], readOnlyHint=True)
    return ToolBinding(tool, _read, yields_name=True, builtin=BuiltinPart(is_meta_tool=True, listed=False))


async def _read(invocation: Invocation) -> Result:
    value = await invocation.store.get(_key(invocation.arguments["id"], invocation.context))
    return await invocation.in_thread(_read_value, invocation, value)


def _read_value(invocation: Invocation, value: bytes | None) -> Result:
    with _READERS:
        if value:
            header, _, text = value.decode().partition("\n")
            tools, reader_name, page_chars = json.loads(header)
            if all(invocation.view.may_read_result_of(Identity(*tool)) for tool in tools):
                return Result(_page(text, page_chars, reader_name, **invocation.arguments))
    message = f"There is no result {shorten(invocation.arguments['id'])!r}. It has expired, or the id is wrong."
    raise ToolError(
        "not_found", message, hint="A result is kept for up to an hour. Call the tool again if that is safe."
    )


def _page(text: str, page_chars: int, reader_name: str, id: str, offset: int = 0, pattern: str | None = None) -> str:
    offset = int(offset)  # A schema's integer may be written as 5.0.
    call = f"{reader_name}(id={jsondata.readable(id)}"
    if pattern:
        return _matching_lines(text, page_chars, offset, pattern, call)
    end = offset + page_chars
    if end >= len(text):
        return f"{text[offset:]}\n[End of the result, at offset {len(text)}.]"
    return f"{text[offset:end]}\n[{len(text) - end:,} more characters: {call}, offset={end})]"


def _matching_lines(text: str, room: int, offset: int, pattern: str, call: str) -> str:
    searched, wanted = _search_terms(text, pattern)
    lines: list[str] = []
    while (match_start := searched.find(wanted, offset)) >= 0:
        match_end = match_start + len(wanted)
        earliest = max(match_start - _CONTEXT_CHARS, offset)
        latest = min(match_end + _CONTEXT_CHARS, len(text))
        start = text.rfind("\n", earliest, match_start) + 1 or earliest
        end = text.find("\n", match_end, latest)
        end = latest if end < 0 else end
        line = f"[offset {start}] {text[start:end]}"
        room -= len(line) + 1
        if lines and room < 0:
            lines.append(f"[More matches: {call}, offset={start}, pattern={jsondata.readable(pattern)})]")
            break
        lines.append(line)
        offset = end
    if not lines:
        return f"No line contains {shorten(pattern)!r}. The pattern is plain text, not a regular expression."
    return "\n".join(lines)


def _search_terms(text: str, pattern: str) -> tuple[str, str]:
    """Return what to search, and for what. Escapes and letter case are ignored if the pattern is not there as typed."""
    if pattern in text:
        return text, pattern
    folded = _fold(text)
    forms = dict.fromkeys(map(_fold, [pattern, jsondata.unescape(pattern), *json_forms(pattern)]))
    return folded, next((form for form in forms if form in folded), pattern)


def _fold(text: str) -> str:
    """Return `text` in lower case, with every character at its offset. A regular expression could take minutes."""
    pieces = (text[start : start + _FOLDED_PIECE_CHARS] for start in range(0, len(text), _FOLDED_PIECE_CHARS))
    # The dotted capital I would become two characters, and a sigma's form would depend on its place in a word.
    return "".join(piece.replace("\u0130", "i").lower().replace("\u03c2", "\u03c3") for piece in pieces)


def _preview(text: str, data: Any, max_chars: int, read_call: str | None) -> str:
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
    if data is None and len(text) <= _MAX_PARSED_CHARS and not jsondata.has_more_items(text, _MAX_OUTLINED_ITEMS):
        with suppress(ValueError, RecursionError):
            data = json.loads(text)
    if not isinstance(data, dict | list):
        return None
    return replace_surrogates(shorten(_outline(data, _OUTLINE_DEPTH), _OUTLINE_CHARS))


def _outline(value: Any, depth: int) -> str:
    if isinstance(value, list):
        example = f" like {_outline(value[0], depth - 1)}" if value and depth else ""
        return f"[{len(value):,} items{example}]"
    if not isinstance(value, dict):
        return _TYPE_NAMES.get(type(value), "any")
    fields: list[str] = []
    for key, item in islice(value.items(), _OUTLINE_KEYS if depth else 0):
        if sum(map(len, fields)) < _OUTLINE_CHARS:
            fields.append(f"{jsondata.readable(shorten(str(key), 40))}: {_outline(item, depth - 1)}")
    if len(value) > len(fields):
        fields.append(f"{len(value) - len(fields):,} more keys")
    return f"{{{', '.join(fields)}}}"
