"""A server's response to a call, as a Result.

A malformed content block keeps what can be read of it, and never costs the other blocks.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from skillrack.core.masking import mask_blob
from skillrack.model.result import Result, replace_result
from skillrack.sources.mcp.protocol.errors import INVALID_PARAMS, RpcError
from skillrack.sources.mcp.protocol.jsonrpc import replace_infinity
from skillrack.sources.mcp.transport_base import unreadable_response
from skillrack.support import jsondata
from skillrack.support.errors import ToolError
from skillrack.support.jsondata import JsonObject
from skillrack.support.media import detect_media_type
from skillrack.support.text import Masker

if TYPE_CHECKING:
    from mcp_types import ContentBlock
    from pydantic import TypeAdapter

MAX_BLOCKS = 2_000
"""Plain text does not count: it is cheap, and the SDK's servers send a block for each item of a list."""
_MAX_DETAILS_CHARS = 100_000
# A shorter string is no media, and harmless as text.
_MIN_MEDIA_CHARS = 32

_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+)?[^,]{0,100};base64,")
# No sentence or identifier is this long without a space.
_BASE64_START = re.compile(r"[A-Za-z0-9+/\r\n]{200}")

_BLOB = re.compile(f'"blob":({jsondata.STRING.pattern})')

_RESULT_FIELDS = ("content", "structuredContent", "isError", "resultType", "_meta")


def bounded(value: Any) -> Any:
    """Return a part of a response with only finite numbers. Raises ToolError if it is nested too deeply."""
    if jsondata.too_deep(value):
        raise unreadable_response(jsondata.TOO_DEEP)
    return replace_infinity(value)


def parse_blocks(raw_blocks: list[Any]) -> "list[ContentBlock | str]":
    """Return the blocks, with a string for plain text.

    Raises:
        ToolError: `invalid_output`, for too many blocks, or one that is nested too deeply.
    """
    blocks: list[ContentBlock | str] = []
    others = 0
    for raw in raw_blocks:
        if type(raw) is dict and len(raw) == 2 and raw.get("type") == "text" and type(text := raw.get("text")) is str:
            blocks.append(text)
        elif (others := others + 1) > MAX_BLOCKS:
            raise unreadable_response(f"has more than the limit of {MAX_BLOCKS:,} blocks")
        else:
            blocks.append(_parse_block(raw))
    return blocks


def _parse_block(raw: Any) -> "ContentBlock | str":
    raw = bounded(raw)
    if isinstance(raw, dict):
        for candidate in _repaired_blocks(raw):
            with suppress(ValueError):
                return _block_adapter().validate_python(candidate)
    return _as_text(raw)


def _repaired_blocks(raw: JsonObject) -> Iterator[JsonObject]:
    """Yields the block with its required fields repaired, and then those fields alone."""
    required: JsonObject
    match raw:
        case {"type": "text", "text": str()}:
            required = {"text": raw["text"]}
        case {"type": "image" | "audio", "data": str(data)}:
            required = _media(data, raw)
        case {"type": "image" | "audio", "source": {"data": str(data)}}:
            required = _media(data, raw["source"])
        case {"type": "resource_link", "uri": str(uri)}:
            required = {"uri": uri, "name": raw["name"] if isinstance(raw.get("name"), str) else uri}
        case {"type": "resource", "resource": {"blob": str(data)} as resource}:
            media = _media(data, resource, correct_label=str(resource.get("mimeType")).startswith("image/"))
            repaired = {"uri": resource.get("uri") or "", "blob": media["data"], "mimeType": media["mimeType"]}
            required = {"resource": resource | repaired}
        case {"type": "resource", "resource": dict(resource)}:
            required = {"resource": resource}
        case _:
            return
    yield raw | required
    yield {"type": raw["type"]} | required


def _media(data: str, labelled: JsonObject, *, correct_label: bool = True) -> JsonObject:
    label = labelled.get("mimeType") or labelled.get("mime_type") or labelled.get("media_type")
    if data_url := _DATA_URL.match(data):
        data = data[data_url.end() :]
        label = label or data_url[1]
    if correct_label or not isinstance(label, str):
        label = detect_media_type(data) or label
    return {"data": data, "mimeType": label if isinstance(label, str) else "application/octet-stream"}


def _as_text(raw: Any) -> str:
    match raw:
        case str(text) | {"text": str(text)} | {"resource": {"text": str(text)}}:
            return str(text)
        case {"type": "text", "text": value} if value is not None:
            return jsondata.readable(_without_media(value))
    return jsondata.readable(_without_media(raw))


def _without_media(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_media(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_media(item) for item in value]
    if not isinstance(value, str) or len(value) < _MIN_MEDIA_CHARS:
        return value
    if _DATA_URL.match(value) or _BASE64_START.match(value) or detect_media_type(value):
        return f"[{len(value):,} characters of binary data]"
    return value


@cache
def _block_adapter() -> "TypeAdapter[ContentBlock]":
    from mcp_types import ContentBlock
    from pydantic import TypeAdapter

    return TypeAdapter(ContentBlock)


def from_response(response: JsonObject, credentials: Masker) -> Result:
    """Convert the result of `tools/call`, with the server's own credentials masked.

    Raises:
        ToolError: `invalid_output`, if nothing in it can be read.
    """
    if credentials:
        response = mask(response, credentials)
    content = response.get("content")
    structured = response.get("structuredContent")
    if type(content) is not list:
        if content is None and structured is None:
            # A hand-written server may return its data as the result itself, or under "toolResult" as in early drafts.
            structured = {key: value for key, value in response.items() if key not in _RESULT_FIELDS} or None
        if not isinstance(content, str | dict | None):
            raise ToolError("invalid_output", 'The server responded, but its "content" is not a list.')
        content = [] if content is None else [content]
    meta = result_meta(response) if "_meta" in response else None
    usage = meta["usage"] if meta and type(meta.get("usage")) is dict else None
    result = Result(parse_blocks(content), structured, usage=usage, meta=meta)
    if not (is_error := response.get("isError")) or is_error in ("false", "False"):
        return result
    # The checkpoint replaces infinite numbers only in a successful result, so a failed one needs it here.
    structured = bounded(structured)
    result = replace_result(result, structured=structured)
    text = result.text
    error = ToolError("execution", text or "The tool failed, and gave no reason.", _details(structured, text))
    return replace_result(result, error=error)


def result_meta(response: JsonObject) -> JsonObject | None:
    meta = response.get("_meta")
    return replace_infinity(meta) if type(meta) is dict and not jsondata.too_deep(meta) else None


def from_error(error: RpcError) -> ToolError:
    """Convert a JSON-RPC error in response to a call."""
    code = "invalid_arguments" if error.code == INVALID_PARAMS else "execution"
    data = None if jsondata.too_deep(error.data) else replace_infinity(error.data)
    return ToolError(code, error.message, _details(data, error.message) or {"code": replace_infinity(error.code)})


def mask(response: JsonObject, credentials: Masker) -> JsonObject:
    """Return a response without the server's credentials. Raises ToolError if it is nested too deeply."""
    try:
        # Searching the encoded response is far cheaper than visiting each of its strings.
        encoded = to_json(response).decode()
    except ValueError:
        raise unreadable_response(jsondata.TOO_DEEP) from None
    # A model can read a text file that comes as a blob, and servers repeat a blob in their structured data.
    blobs = {blob: f'"{new}"' for blob in _BLOB.findall(encoded) if (new := mask_blob(json.loads(blob), credentials))}
    if blobs:
        response = json.loads(jsondata.STRING.sub(lambda match: blobs.get(match[0], match[0]), encoded))
    if not credentials.occurs_in_json(encoded):
        return response
    return {key: credentials.data(value) for key, value in response.items()}


def _details(structured: Any, text: str) -> JsonObject:
    if structured is not None:
        return structured if isinstance(structured, dict) else {"data": structured}
    try:
        # The SDK's servers put a few words before a tool's own error text.
        found, end = json.JSONDecoder().raw_decode(text[:_MAX_DETAILS_CHARS], text.index("{"))
        return jsondata.copy(found) if not text[end:].strip() else {}
    except (ValueError, RecursionError):
        return {}
