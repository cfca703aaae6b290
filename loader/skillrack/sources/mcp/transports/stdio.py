"""JSON-RPC over a child's pipes, with no task or queue between the pipe and the caller.

The SDK's stdio client costs several times the CPU a call, and importing it delays every start by a third of a second.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from itertools import chain
from typing import Any

from skillrack.sources.mcp.protocol import jsonrpc
from skillrack.sources.mcp.protocol.requests import NOT_CANCELLABLE, cancellation
from skillrack.sources.mcp.transport_base import (
    INITIALIZED,
    Dispatcher,
    MessageHandler,
    NotSentError,
    request_too_large,
    unreadable_response,
)
from skillrack.sources.mcp.transports.framing import Framer
from skillrack.support import limits, system
from skillrack.support.errors import ToolError
from skillrack.support.jsondata import JsonObject
from skillrack.support.process import ChildProcess
from skillrack.support.text import Masker, shorten

_STDERR_BYTES = 16 * limits.KIB
_STDERR_LINES = 12
# The exit status may arrive this long after a pipe has closed.
_EXIT_STATUS_SECONDS = 0.25

# A request of this size may not fit into the pipe, so its ending is held back until the rest has gone.
_LARGE_BYTES = 16 * limits.KIB
# Turns a request that is half written into a notification that no server knows, and so every server ignores.
_WITHDRAWN_ENDING = b',"method":"notifications/withdrawn"}\n'


class StdioTransport(ChildProcess):
    """The Transport for a local server. `masker` is for its stderr."""

    def __init__(self, handler: MessageHandler, masker: Masker) -> None:
        super().__init__()
        self.closed: asyncio.Future[str] = self.loop.create_future()
        self._masker = masker
        self._dispatcher = Dispatcher(handler, self._send_message)
        self._pending = self._dispatcher.pending
        self._framer = Framer(self._dispatcher.receive, self._reject_response)
        self._stderr = b""
        self._ending = False
        self._in_flight = 0
        self.drained.add_done_callback(lambda _: self._close())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._queue = _WriteQueue(self.stdin)

    async def request(self, method: str, params: JsonObject) -> JsonObject:
        if self._ending or self.stdin.is_closing():
            raise NotSentError(await asyncio.shield(self.closed))
        id, future = self._pending.add()
        self._in_flight += 1
        try:
            body = b'{"jsonrpc":"2.0","params":' + jsonrpc.encode(params)
            self._queue.put(id, body, b',"id":%d,"method":"%b"}\n' % (id, method.encode()), self._in_flight > 1)
            # A write to a dead server fails immediately.
            if self.stdin.is_closing():
                raise NotSentError(await asyncio.shield(self.closed))
            outcome: JsonObject | Exception = await future
        except BaseException as error:
            is_running = self._pending.discard(id) and not self._queue.withdraw(id)
            if is_running and isinstance(error, asyncio.CancelledError) and method not in NOT_CANCELLABLE:
                self._send_message(cancellation(id))
            raise
        finally:
            self._in_flight -= 1
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def confirm_handshake(self) -> None:
        self._send_message(INITIALIZED)

    def has_read_input(self) -> bool:
        """Whether the server has read all that was written to its stdin. True where the system cannot tell."""
        pipe = self.stdin.get_extra_info("pipe") or self.stdin.get_extra_info("socket")
        return self.stdin.is_closing() or not system.has_unread_input(pipe)

    def stderr_tail(self) -> str:
        # Masked before it is cut into lines. The first line may start in the middle of a secret, so it is dropped.
        lines = self._masker.text(self._stderr.decode(errors="replace")).splitlines()
        if len(self._stderr) >= _STDERR_BYTES:
            lines = lines[1:] or [lines[0][-200:]]
        return "\n".join([shorten(line.rstrip(), 400) for line in lines if line.strip()][-_STDERR_LINES:])

    async def stop(self, *, gently: bool = True) -> None:
        self._close("it was stopped")
        await super().stop(gently=gently)

    def _send_message(self, message: JsonObject) -> None:
        """Send a notification or a response. It is dropped if the server has stopped, or is not reading."""
        if not self._ending and not self.stdin.is_closing():
            with suppress(ToolError):
                self._queue.put(object(), jsonrpc.encode(message), b"\n")

    def pause_writing(self) -> None:
        self._queue.paused = True

    def resume_writing(self) -> None:
        self._queue.paused = False
        self._queue.flush()

    def pipe_data_received(self, fd: int, data: Any) -> None:
        if fd == 1:
            self._framer.feed(data)
        else:
            self._stderr = (self._stderr + data[-_STDERR_BYTES:])[-_STDERR_BYTES:]

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self._framer.feed(b"\n")
        if fd != 2:
            self._ending = True
            self.loop.call_later(_EXIT_STATUS_SECONDS, self._close)

    def process_exited(self) -> None:
        self._ending = True
        super().process_exited()

    def _close(self, reason: str | None = None) -> None:
        if self.closed.done():
            return
        self._ending = True
        reason = reason or self.how_it_ended()
        # `closed` completes first, so that a task which is woken by a failed call finds the connection closed.
        self.closed.set_result(reason)
        # A process that could not be spawned has no queue, and no requests either.
        self._dispatcher.close(reason, lambda id: self._queue.withdraw(id))

    def _reject_response(self, id: int, reason: str) -> None:
        self._pending.complete(id, unreadable_response(reason))


class _WriteQueue:
    """Messages on their way to a server's stdin. While the server does not read they wait here, and can be withdrawn.

    The owner sets `paused` from the pipe's flow control, and calls `flush` when that resumes.
    """

    def __init__(self, pipe: asyncio.WriteTransport) -> None:
        self._pipe = pipe
        # Pause at the first byte that the pipe does not take: what the transport holds cannot be withdrawn.
        pipe.set_write_buffer_limits(high=0)
        self._waiting: OrderedDict[Hashable, tuple[bytes, bytes]] = OrderedDict()
        """The body and the ending of each message. The body of one that is half written is empty."""
        self._size = 0
        self.paused = False

    def put(self, key: Hashable, body: bytes, ending: bytes, more_may_follow: bool = False) -> None:
        """Send a message now or later. Its `ending` holds the id and the method.

        With `more_may_follow`, the small messages of this iteration of the loop share one system call. Concurrent
        calls need that to reach four times the rate of the SDK's client.
        """
        if not (more_may_follow or self.paused or self._waiting) and len(body) < _LARGE_BYTES:
            self._pipe.write(body + ending)
            return
        if len(body) > limits.MESSAGE_BYTES:
            raise request_too_large()
        if (size := self._size + len(body)) > limits.UNSENT_BYTES:
            limit = limits.format_size(limits.UNSENT_BYTES)
            message = f"The server is not reading its input, and the limit of {limit} unsent is reached."
            raise ToolError("unavailable", message, hint="The call was not sent. Try again later.")
        self._waiting[key] = body, ending
        self._size = size
        if not more_may_follow or size >= _LARGE_BYTES:
            self.flush()
        elif len(self._waiting) == 1:
            asyncio.get_running_loop().call_soon(self.flush)

    def withdraw(self, key: Hashable) -> bool:
        """Remove a message from the queue. Return True if the server will never act on it."""
        if key not in self._waiting:
            return False
        if self._waiting[key][0]:
            self._size -= len(self._waiting.pop(key)[0])
        else:
            self._waiting[key] = b"", _WITHDRAWN_ENDING
        return True

    def flush(self) -> None:
        while self._waiting and not self.paused and not self._pipe.is_closing():
            if self._size < _LARGE_BYTES:
                self._pipe.write(b"".join(chain.from_iterable(self._waiting.values())))
                # A write to a dead server closes the pipe. The messages then stay, so `withdraw` finds them unsent.
                if not self._pipe.is_closing():
                    self._waiting.clear()
                    self._size = 0
                return
            key, (body, ending) = next(iter(self._waiting.items()))
            if body:
                self._waiting[key] = b"", ending
            else:
                del self._waiting[key]
            self._size -= len(body)
            self._pipe.write(body or ending)
