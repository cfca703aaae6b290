"""The process's stdin and stdout, reserved for the protocol. What waits to be handled or written is bounded.

The loop reads and writes a pipe or a socket itself, because with threads the gateway serves half as many calls. Any
other file, and a pipe on Windows, needs a thread.
"""

import asyncio
import os
import sys
import time
from collections.abc import Callable

from skillrack.sources.mcp.transports.framing import split_lines
from skillrack.support import limits, system
from skillrack.support.threads import ThreadPool, resolve_future

# While more than this waits for the client to read it, no further request is read or started. It is enough for a
# client that writes thousands of requests before it reads the first response.
MAX_BACKLOG_BYTES = 16 * limits.MIB
# A client that has read nothing for this long has stopped reading, and is not merely slower than the gateway.
_STALLED_SECONDS = 1
_CHUNK_BYTES = 64 * limits.KIB
# At most this much is read while the registry opens.
_MAX_EARLY_BYTES = limits.MIB


class Pipes:
    """Once this is created, the rest of the process and its children read nothing from stdin and print to stderr."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPool()
        self._input, self._output = os.dup(0), os.dup(1)
        self._polls_input, self._polls_output = system.can_poll(0), system.can_poll(1)
        if self._polls_output:
            os.set_blocking(self._output, False)  # type: ignore[attr-defined, unused-ignore]
        null = os.open(os.devnull, os.O_RDONLY)
        os.dup2(null, 0)
        os.close(null)
        os.dup2(2, 1)
        sys.stdout = sys.stderr

        self.closed: asyncio.Future[None] = self._loop.create_future()
        """Done when the client has closed either pipe."""
        self._on_line: Callable[[bytes | None], None] | None = None
        self._partial_line = bytearray()
        self._skipping_line = False
        self._early_input = bytearray()
        self._may_read = asyncio.Event()
        self._reader = None if self._polls_input else asyncio.create_task(self._read_on_thread())
        self._unsent = bytearray()
        self._writer: asyncio.Task[None] | None = None
        self._waiting_since: float | None = None
        """When the write began that the client has not yet accepted."""
        self._drained = asyncio.Event()
        self._drained.set()
        # Reading begins before `start`, so that a client that leaves while the registry opens is noticed.
        self._update_reading()

    def start(self, on_line: Callable[[bytes | None], None]) -> None:
        """Pass each line to `on_line`, also those that have arrived already. A line that is too long becomes None."""
        self._on_line = on_line
        self._split_lines(bytes(self._early_input), on_line)
        self._early_input.clear()
        self._update_reading()

    def write_line(self, line: bytes, *, more_may_follow: bool = False) -> None:
        """Write a line now, or as soon as the client reads.

        With `more_may_follow`, the lines of this iteration of the loop share one system call.
        """
        self._unsent += line
        self._unsent += b"\n"
        if not self._drained.is_set():
            self._update_reading()
        elif more_may_follow:
            self._drained.clear()
            self._loop.call_soon(self._flush)
        else:
            self._flush()

    async def drain(self) -> None:
        """Wait until everything has been written."""
        await self._drained.wait()

    async def wait_for_room(self) -> None:
        """Wait while the backlog is past its limit."""
        while len(self._unsent) > MAX_BACKLOG_BYTES:
            await self.drain()

    def is_full(self) -> bool:
        """Whether the client has stopped reading, and no more can be kept for it."""
        if len(self._unsent) <= limits.UNSENT_BYTES:
            return False
        # The delay may be ours, if the loop was busy.
        self._write_without_waiting()
        now = time.monotonic()
        return now - (self._waiting_since or now) > _STALLED_SECONDS

    def _update_reading(self) -> None:
        has_room = len(self._unsent) <= MAX_BACKLOG_BYTES and len(self._early_input) <= _MAX_EARLY_BYTES
        if not has_room or self.closed.done():
            self._may_read.clear()
            if self._polls_input:
                self._loop.remove_reader(self._input)
        elif not self._may_read.is_set():
            self._may_read.set()
            if self._polls_input:
                self._loop.add_reader(self._input, lambda: self._receive(self._read()))

    async def _read_on_thread(self) -> None:
        while await self._may_read.wait():
            self._receive(await self._threads.run(self._read))

    def _read(self) -> bytes | None:
        """Return no bytes at the end of the input, and None if there is nothing to read yet."""
        try:
            return os.read(self._input, _CHUNK_BYTES)
        except BlockingIOError:
            return None
        except OSError:
            return b""

    def _receive(self, data: bytes | None) -> None:
        if data is None:
            return
        if not data:
            # The last line may lack its line break.
            data = b"\n"
            self._close()
        if self._on_line:
            self._split_lines(data, self._on_line)
        else:
            self._early_input += data
            self._update_reading()

    def _split_lines(self, data: bytes, on_line: Callable[[bytes | None], None]) -> None:
        for line in split_lines(self._partial_line, data):
            if self._skipping_line or len(line) > limits.MESSAGE_BYTES:
                on_line(None)
            elif line and not line.isspace():
                on_line(line)
            self._skipping_line = False
        if self._skipping_line or len(self._partial_line) > limits.MESSAGE_BYTES:
            self._partial_line.clear()
            self._skipping_line = True

    def _flush(self) -> None:
        """Write what the client takes at once, and leave the rest to a task."""
        self._write_without_waiting()
        if self._unsent:
            self._drained.clear()
            self._writer = asyncio.create_task(self._write_backlog())
        else:
            self._drained.set()

    async def _write_backlog(self) -> None:
        while self._unsent:
            if self._polls_output:
                writable = self._loop.create_future()
                self._loop.add_writer(self._output, resolve_future, writable, None)
                await writable
                self._loop.remove_writer(self._output)
            else:
                del self._unsent[: await self._threads.run(self._write, self._unsent[:_CHUNK_BYTES])]
            self._write_without_waiting()
        self._drained.set()

    def _write_without_waiting(self) -> None:
        while self._polls_output and self._unsent and (count := self._write(self._unsent)):
            del self._unsent[:count]
        self._update_reading()

    def _write(self, data: bytearray) -> int:
        """Return how many bytes were written. If the client has closed the pipe, all count as written."""
        self._waiting_since = self._waiting_since or time.monotonic()
        try:
            count = os.write(self._output, data)
        except BlockingIOError:
            return 0
        except OSError:
            count = len(data)
            self._loop.call_soon_threadsafe(self._close)
        self._waiting_since = None
        return count

    def _close(self) -> None:
        resolve_future(self.closed, None)
        self._update_reading()
