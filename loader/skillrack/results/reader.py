"""The built-in `read_result`, which pages through a stored result or finds lines in it."""

import re
from functools import partial

from skillrack.results import stored
from skillrack.store.base import Store
from skillrack.types import jsondata
from skillrack.types.binding import Invocation, ToolBinding
from skillrack.types.errors import ToolError
from skillrack.types.names import Identity
from skillrack.types.result import Result
from skillrack.types.text import shorten
from skillrack.types.tool import builtin_tool

READ_RESULT = Identity("builtin", "", "read_result")

# Of a longer line, such as minified JSON, this much is shown on each side of a match.
_CONTEXT_CHARS = 300


def binding(store: Store) -> ToolBinding:
    parameters = {
        "id": {"type": "string"},
        "offset": {"type": "integer", "minimum": 0, "default": 0, "description": "The character to start at."},
        "pattern": {"type": ["string", "null"], "description": "Return only the lines that contain this plain text."},
    }
    description = "Read more of a result that was too long to show in full."
    tool = builtin_tool(READ_RESULT.name, description, parameters, ["id"], readOnlyHint=True)
    return ToolBinding(tool, partial(_read, store), is_meta_tool=True, listed=False, yields_name=True)


async def _read(store: Store, invocation: Invocation) -> Result:
    arguments = invocation.arguments
    id = arguments["id"]
    result = await stored.load(store, invocation.context, id)
    if result is None or not all(map(invocation.view.may_read_result_of, result.tools)):
        message = f"There is no result {shorten(id)!r}. It has expired, or the id is wrong."
        raise ToolError(
            "not_found", message, hint="A result is kept for up to an hour. Call the tool again if that is safe."
        )
    offset = int(arguments.get("offset", 0))
    call = f"{result.reader_name}(id={jsondata.readable(id)}"
    if pattern := arguments.get("pattern"):
        return Result(await invocation.in_thread(_matching_lines, result, offset, pattern, call))
    end = offset + result.page_chars
    if end >= len(result.text):
        return Result(f"{result.text[offset:]}\n[End of the result, at offset {len(result.text)}.]")
    return Result(f"{result.text[offset:end]}\n[{len(result.text) - end:,} more characters: {call}, offset={end})]")


def _matching_lines(result: stored.StoredResult, offset: int, pattern: str, call: str) -> str:
    text = result.text
    # Letter case counts only if the text has the pattern as it was typed.
    search = re.compile(re.escape(pattern), re.NOFLAG if pattern in text else re.IGNORECASE).search
    lines: list[str] = []
    room = result.page_chars
    while match := search(text, offset):
        earliest = max(match.start() - _CONTEXT_CHARS, offset)
        latest = min(match.end() + _CONTEXT_CHARS, len(text))
        start = text.rfind("\n", earliest, match.start()) + 1 or earliest
        end = text.find("\n", match.end(), latest)
        end = latest if end < 0 else end
        line = f"[offset {start}] {text[start:end]}"
        room -= len(line) + 1
        if lines and room < 0:
            lines.append(f"[More matches: {call}, offset={start}, pattern={jsondata.readable(pattern)})]")
            break
        lines.append(line)
        offset = end
    return (
        "\n".join(lines)
        or f"No line contains {shorten(pattern)!r}. The pattern is plain text, not a regular expression."
    )
