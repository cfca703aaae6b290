"""The process's stdin and stdout, taken for the protocol alone.

Each has a daemon thread, as an event loop can wait on neither a file nor the null device, and would have to make a
terminal non-blocking for everything else that uses it.
"""

import asyncio
import io
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from skillrack.runtime.threads import resolve_future
from skillrack.types import limits

# Past this many unsent bytes, senders wait for the client to read.
_UNSENT_BYTES = limits.MIB
# Lines that are read ahead of the gateway, so that a client cannot fill memory faster than it is served.
_LINES_AHEAD = 64


class Pipes:
    def __init__(self) -> None:
        """From here on, the rest of the process and its children read nothing from stdin, and print to stderr."""
        self._input = open(os.dup(0), "rb")  # noqa: SIM115 - open for as long as the process
        self._output = os.dup(1)
        os.set_blocking(0, True)
        os.set_blocking(1, True)
        null = os.open(os.devnull, os.O_RDONLY)
        os.dup2(null, 0)
        os.close(null)
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        """Done when the client has closed either pipe."""
        self._early: list[bytes | None] = []
        self._take: Callable[[bytes | None], None] | None = None
        self._room = threading.Semaphore(_LINES_AHEAD)
        self._unsent: SimpleQueue[tuple[bytes, asyncio.Future[None] | None]] = SimpleQueue()
        self._queued = self._written = 0
        for work in (self._read, self._write):
            threading.Thread(target=work, name="skillrack-stdio", daemon=True).start()

    def deliver_to(self, take: Callable[[bytes | None], None]) -> None:
        """`take` gets each line, and None in place of one that is past the limit."""
        self._take = take
        while self._early:
            self._deliver(self._early.pop(0))

    async def send(self, line: bytes) -> None:
        self._queued += len(line)
        if self._queued - self._written > _UNSENT_BYTES:
            await self.flush(line)
        else:
            self._unsent.put((line, None))

    async def flush(self, line: bytes = b"") -> None:
        written: asyncio.Future[None] = self._loop.create_future()
        self._unsent.put((line, written))
        await written

    def _deliver(self, line: bytes | None) -> None:
        if self._take is None:
            self._early.append(line)
        else:
            self._room.release()
            self._take(line)

    def _post(self, function: Callable[..., None], *args: Any) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(function, *args)

    def _read(self) -> None:
        with suppress(OSError):
            while line := self._input.readline(limits.MESSAGE_BYTES + 1):
                whole = len(line) <= limits.MESSAGE_BYTES
                self._room.acquire()
                self._post(self._deliver, line if whole else None)
                while not whole and line and not line.endswith(b"\n"):
                    line = self._input.readline(io.DEFAULT_BUFFER_SIZE)
        self._post(resolve_future, self.ended, None)

    def _write(self) -> None:
        while True:
            line, written = self._unsent.get()
            rest = memoryview(line)
            try:
                while rest:
                    rest = rest[os.write(self._output, rest) :]
            except OSError:
                self._post(resolve_future, self.ended, None)
            self._written += len(line)
            if written:
                self._post(resolve_future, written, None)
