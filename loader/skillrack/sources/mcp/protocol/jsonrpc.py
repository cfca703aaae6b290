"""JSON-RPC messages: building them, and converting them to and from bytes."""

import json
import logging
import re
from contextlib import suppress
from typing import Any, NamedTuple, TypeGuard

from pydantic_core import from_json, to_json, to_jsonable_python

from skillrack.sources.mcp.protocol.errors import INTERNAL_ERROR, INVALID_REQUEST, PARSE_ERROR, RpcError
from skillrack.support import jsondata, limits
from skillrack.support.jsondata import JsonObject

log = logging.getLogger("skillrack")

RequestId = int | str

_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_LONE_SURROGATE = re.compile(r"\\u[dD](?:[89abAB]..(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]..\\u[dD])[c-fC-F]..)")
_MAX_BATCH = 1_000


def is_id(value: Any) -> TypeGuard[RequestId]:
    """Whether `value` can be a request id or a progress token."""
    return type(value) is int or type(value) is str


def request(id: RequestId, method: str, params: JsonObject) -> JsonObject:
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def notification(method: str, params: JsonObject) -> JsonObject:
    return {"jsonrpc": "2.0", "method": method, "params": params}


def response(id: RequestId, result: JsonObject | bytes) -> JsonObject:
    """A `result` in bytes is JSON that is already encoded, which `encode_message` copies as it is."""
    return {"jsonrpc": "2.0", "id": id, "result": result}


def error_response(id: RequestId | None, error: RpcError) -> JsonObject:
    return {"jsonrpc": "2.0", "id": id, "error": error.to_json()}


# Encoding


def encode(value: Any) -> bytes:
    """Return `value` as compact JSON, with the replacements of `jsondata.sanitize`.

    Raises:
        ValueError: JSON cannot represent the value.
    """
    try:
        return to_json(value, by_alias=True, exclude_none=True, inf_nan_mode="strings")
    except ValueError:
        pass  # pydantic refuses a lone surrogate, which UTF-8 cannot hold.
    try:
        plain = to_jsonable_python(jsondata.sanitize(value), by_alias=True, exclude_none=True)
    except RecursionError:
        raise ValueError(f"it {jsondata.TOO_DEEP}") from None
    return to_json(jsondata.sanitize(plain))


def encode_message(message: JsonObject) -> bytes:
    """Encode a message. One that cannot be encoded is logged, and replaced by an error response with its id."""
    if type(message.get("result")) is bytes:
        return b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (encode(message["id"]), message["result"])
    try:
        return encode(message)
    except ValueError as error:
        log.error("A response could not be encoded as JSON: %s.", error)
        failure = RpcError(INTERNAL_ERROR, "The response cannot be encoded as JSON.")
        return encode(error_response(message.get("id"), failure))


# Strict parsing, for what a client sends to the gateway


def _from_json(data: bytes | bytearray) -> Any:
    return from_json(data, allow_inf_nan=False, cache_strings="keys")


def _reject_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


_decode = json.JSONDecoder(parse_constant=_reject_constant).decode


def decode(raw: bytes) -> Any:
    """Parse strict JSON.

    Raises:
        ValueError: Its text says what is wrong.
    """
    try:
        return _from_json(raw)
    except ValueError:
        pass  # The standard decoder is slower, but accepts lone surrogates and deeper data.
    try:
        return _decode(raw.decode())
    except RecursionError:
        raise ValueError(f"it {jsondata.TOO_DEEP}") from None


def parse_message(raw: bytes) -> JsonObject | list[Any]:
    """Parse one well-formed request, notification or response, or a batch, whose items are not checked.

    Raises:
        RpcError: The error to respond with.
    """
    try:
        message = decode(raw)
    except ValueError as error:
        raise RpcError(PARSE_ERROR, f"The message is not valid JSON: {error}.") from None
    return message if type(message) is list else check_message(message)


def check_message(message: Any) -> JsonObject:
    """Return `message` if it is a well-formed request, notification or response.

    Raises:
        RpcError: The error to respond with.
    """
    if type(message) is not dict or message.get("jsonrpc") != "2.0":
        raise RpcError(INVALID_REQUEST, 'A message must be a JSON object with "jsonrpc": "2.0".')
    if "method" in message:
        if type(message["method"]) is not str or not is_id(message.get("id", 0)):
            raise RpcError(INVALID_REQUEST, '"method" must be a string, and "id" a string or an integer.')
    elif "result" not in message and "error" not in message:
        raise RpcError(INVALID_REQUEST, 'The message has no "method", "result" or "error".')
    return message


# Lenient parsing, for what a server sends


class SizeLimit(NamedTuple):
    """How large a server's JSON may be. It is the number of values that decides the time and memory for parsing."""

    size: int
    values: int

    @property
    def too_large(self) -> str:
        return f"is larger than the limit of {limits.format_size(self.size)}"

    @property
    def too_many_values(self) -> str:
        return f"has more than the limit of {self.values:,} values"


HOST_LIMIT = SizeLimit(limits.MESSAGE_BYTES, 2_000_000)
"""For a message from one of the host's own servers."""
TENANT_LIMIT = SizeLimit(8 * limits.MIB, 100_000)
"""A tenant's server gets less, because all tenants share the loop and the memory."""


def count_separators(data: bytes | bytearray) -> int:
    """Return an upper bound for the number of values in JSON text."""
    return data.count(b",") + data.count(b"[") + data.count(b"{")


def has_more_values(data: bytes | bytearray, limit: int) -> bool:
    """Return whether JSON text has more than about `limit` values, without parsing it."""
    if len(data) <= limit or count_separators(data) <= limit:
        return False
    # Separators inside strings do not count. A value has at most two strings, its key and itself.
    parts = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 4 * limit)
    return len(parts) > 4 * limit or count_separators(b"".join(parts[::2])) > limit


def repair_unicode(data: bytes | bytearray) -> str:
    """Return JSON text with invalid UTF-8 and lone surrogates, which real servers send, replaced by U+FFFD."""
    text = data.decode(errors="replace")
    if b"\\" in data and _ESCAPED_SURROGATE.search(text):
        # An escaped backslash starts no escape, so a character that decoded text cannot have stands in for it.
        return _LONE_SURROGATE.sub("\ufffd", text.replace("\\\\", "\ud800")).replace("\ud800", "\\\\")
    return text


def parse_server_messages(data: bytes | bytearray, limit: SizeLimit = HOST_LIMIT) -> list[JsonObject]:
    """Return the messages in one JSON document from a server: one, a batch, or none if it is not JSON-RPC.

    Raises:
        json.JSONDecodeError: `data` is not JSON.
        ValueError: It is JSON past a limit. The text completes the sentence "The response ...".
    """
    if has_more_values(data, limit.values):
        raise ValueError(limit.too_many_values)
    try:
        parsed = _from_json(data)
    except ValueError:
        try:
            parsed = jsondata.LENIENT_DECODER.decode(repair_unicode(data))
        except json.JSONDecodeError:
            raise
        except (RecursionError, ValueError) as error:
            raise ValueError(describe_limit(error)) from None
    # A log line in JSON may also have an "id" and an "error", so "jsonrpc" is required.
    if type(parsed) is dict:
        return [parsed] if "jsonrpc" in parsed else []
    batch = [each for each in parsed if type(each) is dict and "jsonrpc" in each] if type(parsed) is list else []
    if len(batch) > _MAX_BATCH:
        raise ValueError(f"is a batch past the limit of {_MAX_BATCH:,} messages")
    return batch


def replace_infinity(value: Any, *, in_definition: bool = False) -> Any:
    """Return data from `parse_server_messages` with the text "Infinity", "-Infinity" or "NaN" for such a number.

    A definition gets null instead, since text is no valid bound in a schema. This is a separate step so that a result
    which holds only text does not pay for it.
    """
    # Data that is too deep to encode is refused wherever it would be used.
    with suppress(ValueError):
        encoded = to_json(value)
        if b"Infinity" in encoded or b"NaN" in encoded:
            return json.loads(encoded, parse_constant=(lambda _: None) if in_definition else str)
    return value


def describe_limit(error: RecursionError | ValueError) -> str:
    """Say which limit made `jsondata.LENIENT_DECODER` fail on well-formed JSON."""
    return jsondata.TOO_DEEP if isinstance(error, RecursionError) else jsondata.TOO_MANY_DIGITS
