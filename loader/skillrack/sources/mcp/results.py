"""What a server answered to a call, as a Result."""

import json
from functools import cache
from typing import TYPE_CHECKING, Any

from skillrack.protocol.errors import INVALID_PARAMS, RpcError
from skillrack.types import jsondata
from skillrack.types.errors import ToolError
from skillrack.types.jsondata import JsonObject
from skillrack.types.result import Result

if TYPE_CHECKING:
    from mcp_types import ContentBlock
    from pydantic import TypeAdapter


def from_answer(answer: JsonObject) -> Result:
    content, structured, meta = answer.get("content"), answer.get("structuredContent"), answer.get("_meta")
    if content is not None and not isinstance(content, list):
        raise ToolError("invalid_output", 'The server answered, but its "content" is not a list.')
    usage = meta.get("usage") if isinstance(meta, dict) else None
    result = Result(map(_block, content or ()), structured, usage=usage if isinstance(usage, dict) else None)
    if not answer.get("isError"):
        return result
    if jsondata.too_deep(structured):
        raise ToolError("invalid_output", f"The tool failed, and its error {jsondata.TOO_DEEP}.")
    text = result.text
    error = ToolError("execution", text or "The tool failed, and gave no reason.", _details(structured, text))
    return Result(map(_block, content or ()), structured, error, usage=result.usage)


def from_error(error: RpcError) -> ToolError:
    code = "invalid_arguments" if error.code == INVALID_PARAMS else "execution"
    data = None if jsondata.too_deep(error.data) else error.data
    return ToolError(code, str(error), _details(data, str(error)) or {"code": error.code})


def _details(structured: Any, text: str) -> JsonObject:
    if structured is not None:
        return structured if isinstance(structured, dict) else {"data": structured}
    try:
        # The SDK's servers put a few words before a tool's own error text.
        found, end = json.JSONDecoder().raw_decode(text, text.index("{"))
        return jsondata.copy(found) if not text[end:].strip() else {}
    except (ValueError, RecursionError):
        return {}


def _block(raw: Any) -> "ContentBlock | str":
    if type(raw) is dict and len(raw) == 2 and raw.get("type") == "text" and type(text := raw.get("text")) is str:
        return text
    if jsondata.too_deep(raw):
        raise ToolError("invalid_output", f"The server's answer {jsondata.TOO_DEEP}.")
    try:
        return _blocks().validate_python(raw)
    except ValueError:
        # A kind from a later revision, or a malformed one, must not cost the caller the other blocks.
        kind = raw.get("type") if isinstance(raw, dict) else None
        return f"[content that cannot be read, of type {kind!s:.40}]"


@cache
def _blocks() -> "TypeAdapter[ContentBlock]":
    from mcp_types import ContentBlock
    from pydantic import TypeAdapter

    return TypeAdapter(ContentBlock)
