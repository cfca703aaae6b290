"""Messages out of a server's stdout, whatever else it prints there, in linear time and bounded memory."""

import json
import re
from collections.abc import Callable
from typing import Any

from pydantic_core import from_json

from skillrack.protocol.jsonrpc import lenient_decoder, repair_unicode
from skillrack.sources.mcp.connection import TOO_LARGE
from skillrack.types import jsondata, limits
from skillrack.types.jsondata import JsonObject

_START = r'\{\s{0,8}"(?:jsonrpc|id|result|error|method|params)"'
_START_IN_BYTES, _START_IN_TEXT = re.compile(_START.encode()), re.compile(_START)
# Of noise, this much is kept, in case a message starts at its very end.
_KEPT = 32
# Each try may read to the end of the line.
_MOST_TRIES = 8

_VERSION = rb'\s*"jsonrpc"\s*:\s*"2\.0"\s*'
_ID_FIRST = re.compile(
    rb'\{(?:%s,)?\s*"id"\s*:\s*"?(\d{1,18})"?\s*,(?:%s,)?\s*"(?:result|error)"' % (_VERSION, _VERSION)
)
_ID_LAST = re.compile(rb'"id"\s*:\s*"?(\d{1,18})"?\s*(?:,%s)?\}\s*$' % _VERSION)
_ENDS = 200


class Framer:
    def __init__(self, received: Callable[[JsonObject], None], refused: Callable[[int, str], None]) -> None:
        """`refused` takes the id of a response that is past a limit, and the reason."""
        self._received = received
        self._refused = refused
        self._buffer = bytearray()
        self._in_message = False
        self._skipping = False

    def feed(self, data: bytes) -> None:
        *lines, rest = data.split(b"\n")
        for line in lines:
            if self._buffer:
                self._hold(line)
                self._end_held_line()
            else:
                self._read(line)
        if rest:
            self._hold(rest)

    def _hold(self, part: bytes) -> None:
        buffer = self._buffer
        buffer += part
        if self._skipping:
            del buffer[:-_ENDS]
        elif not self._in_message:
            start = _START_IN_BYTES.search(buffer)
            self._in_message = start is not None
            del buffer[: start.start() if start else -_KEPT]
        elif len(buffer) > limits.MESSAGE_BYTES:
            self._refuse(_ID_FIRST.match(buffer[:_ENDS]), TOO_LARGE)
            self._skipping = True
            self._buffer = buffer[-_ENDS:]

    def _end_held_line(self) -> None:
        line, skipped = self._buffer, self._skipping
        self._buffer, self._in_message, self._skipping = bytearray(), False, False
        if skipped:
            self._refuse(_ID_LAST.search(line), TOO_LARGE)
        else:
            self._read(line)

    def _read(self, line: bytes | bytearray) -> None:
        try:
            message = from_json(line, allow_inf_nan=False, cache_strings="keys")
        except ValueError:
            self._salvage(line)
            return
        # A log line in JSON may have an "id" and an "error" too.
        if type(message) is dict and "jsonrpc" in message:
            self._received(message)

    def _salvage(self, line: bytes | bytearray) -> None:
        """Find the messages in a line that is more, or less, than one piece of strict JSON."""
        text, position = repair_unicode(line), 0
        for _ in range(_MOST_TRIES):
            start = _START_IN_TEXT.search(text, position)
            if start is None:
                return
            message: Any
            try:
                message, position = lenient_decoder.raw_decode(text, start.start())
            except json.JSONDecodeError:
                position = start.end()
                continue
            except (RecursionError, ValueError) as error:
                why = jsondata.TOO_DEEP if isinstance(error, RecursionError) else "holds a number with too many digits"
                self._refuse(_ID_FIRST.search(line[: 2 * _ENDS]) or _ID_LAST.search(line[-_ENDS:]), why)
                return
            if "jsonrpc" in message:
                self._received(message)
            if position == len(text):
                return

    def _refuse(self, found: re.Match[bytes] | None, why: str) -> None:
        if found:
            self._refused(int(found[1]), why)
