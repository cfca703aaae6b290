"""Splits a server's stdout, or its Server-Sent Events, into messages, in linear time and bounded memory."""

import json
import re
import string
from codecs import BOM_UTF8
from collections.abc import Callable
from typing import NamedTuple

from skillrack.sources.mcp.protocol import jsonrpc
from skillrack.sources.mcp.protocol.jsonrpc import HOST_LIMIT, SizeLimit
from skillrack.support import limits
from skillrack.support.jsondata import LENIENT_DECODER, JsonObject

_JSON_LINE = re.compile(rb"\s*+\[?\s*+\{")
_MESSAGE_START = r'\{\s{0,8}"(?:jsonrpc|id|result|error|method|params)"'
_MESSAGE_START_IN_BYTES = re.compile(_MESSAGE_START.encode())
_MESSAGE_START_IN_TEXT = re.compile(_MESSAGE_START, re.ASCII)
_ALLOWED_BESIDE_TEXT = (None, "notifications/tools/list_changed")
# Failing to parse takes time, and one read can bring tens of thousands of shorter lines.
_SHORTEST_MESSAGE = len(b'{"jsonrpc":"2.0","id":1}')
# This much of a log line is kept, because a message may start in its last bytes.
_KEPT_BYTES = 32
# The attempts to parse within one line are limited, because each may read to the end of the line.
_MAX_PARSE_ATTEMPTS = 8

# The id of a response that is too large to parse is looked for this close to its two ends.
_EDGE_BYTES = 200
_VERSION = rb'\s*"jsonrpc"\s*:\s*"2\.0"\s*'
_ID_FIRST = re.compile(
    rb'\{(?:%s,)?\s*"id"\s*:\s*"?(\d{1,18})"?\s*,(?:%s,)?\s*"(?:result|error)"' % (_VERSION, _VERSION)
)
_ID_LAST = re.compile(rb'"id"\s*:\s*"?(\d{1,18})"?\s*(?:,%s)?\}\s*$' % _VERSION)

# More digits than this in `retry` would be years, and int() refuses very long numbers.
_MAX_RETRY_DIGITS = 10
_MAX_EVENT_ID_BYTES = 8 * limits.KIB


def split_lines(partial: bytearray, chunk: bytes) -> list[bytes]:
    """Return the lines that `chunk` completes. The unfinished one stays in `partial`, which the caller must limit."""
    lines = chunk.split(b"\n")
    rest = lines.pop()
    if lines and partial:
        lines[0] = b"".join((partial, lines[0]))
        partial.clear()
    partial += rest
    return lines


class Framer:
    """Finds the messages in a server's stdout, whatever else the server prints there.

    A log line may quote a caller's arguments, so nothing inside one is trusted. A server that prints text without a
    line break does put its next message behind that text. Such a message counts only if it starts or ends the line,
    and only if it is a response, whose id cannot be guessed, or an announcement of changed tools, which is harmless.

    `on_rejected` takes the id of a response that is past a limit, and the reason.
    """

    def __init__(self, on_message: Callable[[JsonObject], None], on_rejected: Callable[[int, str], None]) -> None:
        self._on_message = on_message
        self._on_rejected = on_rejected
        self._partial = bytearray()
        self._in_message = False
        self._after_text = False
        self._too_large = False

    def feed(self, data: bytes) -> None:
        for line in split_lines(self._partial, data):
            size = len(line)
            if self._too_large or size > limits.MESSAGE_BYTES:
                id = _ID_LAST.search(line[-_EDGE_BYTES:]) if self._too_large else _find_id(line)
                self._reject(id, HOST_LIMIT.too_large)
            elif self._after_text:
                self._search(line, after_text=True)
            elif size >= _SHORTEST_MESSAGE:
                self._parse(line)
            self._in_message = self._after_text = self._too_large = False
        if self._partial:
            self._trim(self._partial)

    def _trim(self, buffer: bytearray) -> None:
        """Drop the part of an unfinished line that cannot belong to a message within the limit."""
        if self._too_large:
            del buffer[:-_EDGE_BYTES]
        elif self._in_message:
            if len(buffer) > limits.MESSAGE_BYTES:
                self._reject(_ID_FIRST.search(buffer[:_EDGE_BYTES]), HOST_LIMIT.too_large)
                self._too_large = True
                del buffer[:-_EDGE_BYTES]
        elif not self._after_text and _JSON_LINE.match(buffer):
            self._in_message = True
        else:
            start = _MESSAGE_START_IN_BYTES.search(buffer)
            self._in_message = start is not None
            if (text_length := start.start() if start else len(buffer) - _KEPT_BYTES) > 0:
                self._after_text = True
                del buffer[:text_length]

    def _parse(self, line: bytes) -> None:
        try:
            messages = jsonrpc.parse_server_messages(line)
        except ValueError:
            self._search(line, after_text=False)
            return
        for message in messages:
            self._on_message(message)

    def _search(self, line: bytes, *, after_text: bool) -> None:
        """Find the messages in a line that is not one JSON document."""
        # Log text may have unpaired quotation marks, so the separators inside strings count too.
        if jsonrpc.count_separators(line) > HOST_LIMIT.values:
            self._reject(_find_id(line), HOST_LIMIT.too_many_values)
            return
        text = jsonrpc.repair_unicode(line).strip(string.whitespace)
        position = 0
        for _ in range(_MAX_PARSE_ATTEMPTS):
            if not (start := _MESSAGE_START_IN_TEXT.search(text, position)):
                return
            try:
                message, position = LENIENT_DECODER.raw_decode(text, start.start())
            except json.JSONDecodeError:
                position = start.end()
                continue
            except (RecursionError, ValueError) as error:
                self._reject(_find_id(line), jsonrpc.describe_limit(error))
                return
            is_at_edge = position == len(text) or (start.start() == 0 and not after_text)
            if is_at_edge and "jsonrpc" in message and message.get("method") in _ALLOWED_BESIDE_TEXT:
                self._on_message(message)

    def _reject(self, id: re.Match[bytes] | None, reason: str) -> None:
        if id:
            self._on_rejected(int(id[1]), reason)


def _find_id(line: bytes) -> re.Match[bytes] | None:
    return _ID_FIRST.search(line[: 2 * _EDGE_BYTES]) or _ID_LAST.search(line[-_EDGE_BYTES:])


class Event(NamedTuple):
    type: bytes
    data: bytes


class EventParser:
    """Turns the chunks of a `text/event-stream` body into events, and remembers how to resume the stream."""

    def __init__(self, limit: SizeLimit = HOST_LIMIT) -> None:
        self._limit = limit
        self.last_id: str | None = None
        """The id of the last complete event, for the `Last-Event-ID` header."""
        self.retry_seconds: float | None = None
        """How long the server asked us to wait before we reconnect."""
        self.restart()

    def restart(self) -> None:
        """Drop any incomplete event, before reading a new response that continues this stream."""
        self._partial = bytearray()
        self._is_first_line = True
        self._ended_with_cr = False
        self._id = self.last_id
        self._type = b""
        self._data = bytearray()

    def feed(self, chunk: bytes) -> list[Event]:
        """Return the events that `chunk` completes, except those without data.

        Raises:
            ValueError: An event has passed the limit on a message's size.
        """
        if self._ended_with_cr:
            chunk = chunk.removeprefix(b"\n")
        self._ended_with_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = split_lines(self._partial, chunk)
        if lines and self._is_first_line:
            lines[0] = lines[0].removeprefix(BOM_UTF8)
            self._is_first_line = False

        events = []
        for line in lines:
            if line:
                self._read_field(line)
                continue
            self.last_id = self._id
            if data := bytes(self._data[:-1]):
                events.append(Event(self._type or b"message", data))
            self._type = b""
            self._data.clear()
        self._check_size()
        return events

    def _read_field(self, line: bytes) -> None:
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            self._data += value
            self._check_size()
            self._data += b"\n"
        elif name == b"event":
            self._type = value
        elif name == b"id":
            # The id is sent back in a header, which cannot hold control characters or be of any length.
            text = value.decode(errors="replace") if len(value) <= _MAX_EVENT_ID_BYTES else ""
            self._id = text if text and text.isprintable() else None
        elif name == b"retry" and value.isdigit() and len(value) <= _MAX_RETRY_DIGITS:
            self.retry_seconds = int(value) / 1000

    def _check_size(self) -> None:
        if len(self._data) + len(self._partial) > self._limit.size + len(b"data: "):
            raise ValueError(self._limit.too_large)
