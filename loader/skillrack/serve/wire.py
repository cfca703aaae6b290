"""JSON-RPC messages, to and from bytes."""

import json
import logging
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_REQUEST, PARSE_ERROR, RequestId
from pydantic import BaseModel

from skillrack.types import jsondata

log = logging.getLogger("skillrack")

Json = dict[str, Any]


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True, exclude_none=True)
    return jsondata.convert(value)


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


_encode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, allow_nan=False, default=_plain).encode
_encode_loosely = json.JSONEncoder(default=_plain).encode
_decode = json.JSONDecoder(parse_constant=_refuse_constant).decode


def to_bytes(value: Any) -> bytes:
    """Raises ValueError for what JSON cannot carry."""
    try:
        try:
            text = _encode(value)
        except ValueError:
            # A server's 1e999 is read as infinity, for which JavaScript writes null.
            text = _encode(json.loads(_encode_loosely(value), parse_constant=lambda _: None))
        return text.encode(errors="replace")
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from error


def from_bytes(raw: bytes) -> Any:
    """Raises ValueError, whose text says what is wrong."""
    try:
        return _decode(raw.decode())
    except RecursionError:
        raise ValueError(f"it {jsondata.TOO_DEEP}") from None


def is_id(value: Any) -> bool:
    return type(value) is int or type(value) is str


def read(raw: bytes) -> Json:
    """A request, a notification or a response. Raises MCPError."""
    try:
        message = from_bytes(raw)
    except ValueError as error:
        raise MCPError(PARSE_ERROR, f"The message is not valid JSON: {error}.") from None
    if type(message) is not dict or message.get("jsonrpc") != "2.0":
        raise MCPError(INVALID_REQUEST, 'Send one JSON object with "jsonrpc": "2.0". Batches are not served.')
    if "method" in message:
        if type(message["method"]) is not str or not is_id(message.get("id", 0)):
            raise MCPError(INVALID_REQUEST, '"method" must be a string, and "id" a string or an integer.')
    elif "result" not in message and "error" not in message:
        raise MCPError(INVALID_REQUEST, 'The message has no "method", "result" or "error".')
    return message


def write(message: Json) -> bytes:
    """A result in bytes is JSON already."""
    if type(message.get("result")) is bytes:
        return b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (to_bytes(message["id"]), message["result"])
    try:
        return to_bytes(message)
    except ValueError as error:
        log.error("An answer could not be written as JSON: %s.", error)
        return to_bytes(failure(message.get("id"), MCPError(INTERNAL_ERROR, "The answer cannot be written as JSON.")))


def notification(method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "method": method, "params": params}


def failure(id: RequestId | None, error: MCPError) -> Json:
    return {"jsonrpc": "2.0", "id": id, "error": error.error.model_dump(exclude_none=True)}
