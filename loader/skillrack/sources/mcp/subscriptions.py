"""Notifications that a client must subscribe to: changes to a server's lists, and updates of its resources."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from skillrack.sources.mcp.transport_base import REQUEST_ERRORS, SendRequest
from skillrack.support.backoff import Backoff
from skillrack.support.errors import ToolError
from skillrack.support.jsondata import JsonObject
from skillrack.support.loop import LoopRunner

_ACKNOWLEDGE_SECONDS = 1.0
_MIN_REOPEN_SECONDS = 1.0
_MAX_REOPEN_SECONDS = 60.0
_UNSUBSCRIBE_SECONDS = 10.0
_MAX_PARENT_CHARS = 2_000

MAX_SUBSCRIBED_URIS = 10_000
"""The limit for one connection. From 2026 on, one request names all subscribed URIs."""

_Callback = Callable[[str], None]


class Subscription:
    """The stream on which a server announces changes.

    Nothing is replayed, so `on_gap` is called whenever a change may have been missed.

    Attributes:
        is_relied_on: Set once the owner has begun to use what the stream is about. A stream that opens after that
            may have missed a change.
    """

    def __init__(self, on_gap: Callable[[], None]) -> None:
        self.is_open = False
        self.is_relied_on = asyncio.Event()
        self._on_gap = on_gap
        self._listener: asyncio.Task[None] | None = None

    async def listen(self, send: SendRequest, wanted: JsonObject) -> None:
        """Keep a `subscriptions/listen` request open until `stop`. Return when it is acknowledged, refused or slow."""
        self._listener = asyncio.create_task(self._keep_listening(send, wanted))
        with suppress(TimeoutError):
            async with asyncio.timeout(_ACKNOWLEDGE_SECONDS):
                await self.is_relied_on.wait()
        self.is_relied_on.set()

    def set_open(self, is_open: bool) -> None:
        """Note that the stream has opened, or that it has ended or was refused."""
        has_gap = is_open != self.is_open and self.is_relied_on.is_set()
        self.is_open = is_open
        self.is_relied_on.set()
        if has_gap:
            self._on_gap()

    def stop(self) -> None:
        if self._listener:
            self._listener.cancel()

    async def _keep_listening(self, send: SendRequest, wanted: JsonObject) -> None:
        backoff = Backoff(_MIN_REOPEN_SECONDS, _MAX_REOPEN_SECONDS)
        pause = 0.0
        while True:
            began = time.monotonic()
            with suppress(*REQUEST_ERRORS):
                await send("subscriptions/listen", {"notifications": wanted})
            self.set_open(False)
            if time.monotonic() - began > pause:
                backoff.reset()
            pause = backoff.next_delay()
            await asyncio.sleep(pause)


class ResourceUpdates:
    """One session's subscriptions to resources. Each URI has one at the server, however many callers want it.

    Attributes:
        modern: Whether one stream carries all subscriptions. The session sets this after its handshake.
    """

    def __init__(self, send: SendRequest, runner: LoopRunner) -> None:
        self.modern = False
        self._send = send
        self._runner = runner
        self._callbacks: dict[str, list[_Callback]] = {}
        self._stream: Subscription | None = None
        self._streamed_uris: frozenset[str] = frozenset()
        self._changing = asyncio.Lock()
        self._is_closed = False

    @asynccontextmanager
    async def subscribed(self, uri: str, callback: _Callback) -> AsyncIterator[None]:
        """Call `callback` with the URI of each update. Raises what `Transport.request` does."""
        if uri not in self._callbacks and len(self._callbacks) >= MAX_SUBSCRIBED_URIS:
            raise ToolError("unavailable", f"The server is at the limit of {MAX_SUBSCRIBED_URIS:,} subscriptions.")
        callbacks = self._callbacks.setdefault(uri, [])
        callbacks.append(callback)
        try:
            await (self._reopen_stream() if self.modern else self._send("resources/subscribe", {"uri": uri}))
            yield
        finally:
            callbacks.remove(callback)
            if not callbacks:
                del self._callbacks[uri]
                self._runner.spawn(self._unsubscribe(uri))

    def updated(self, uri: str) -> None:
        """Pass on a notification, which may be about something below the URI that was subscribed to."""
        # The parents are looked up, because comparing with each subscription would make a flood of updates slow.
        ends = [slash.start() + extra for slash in re.finditer("/", uri[:_MAX_PARENT_CHARS]) for extra in (0, 1)]
        for subscribed in {uri, *(uri[:end] for end in ends)}:
            for callback in self._callbacks.get(subscribed, ()):
                callback(uri)

    def acknowledged(self) -> None:
        """The server has acknowledged the stream."""
        if self._stream:
            self._stream.set_open(True)

    def report_gap(self) -> None:
        """Updates may have been missed, so report one for each URI."""
        for uri, callbacks in self._callbacks.items():
            for callback in callbacks:
                callback(uri)

    def close(self) -> None:
        self._is_closed = True
        if self._stream:
            self._stream.stop()

    async def _unsubscribe(self, uri: str) -> None:
        with suppress(*REQUEST_ERRORS, TimeoutError):
            if self.modern:
                await self._reopen_stream()
            elif uri not in self._callbacks:
                await asyncio.wait_for(self._send("resources/unsubscribe", {"uri": uri}), _UNSUBSCRIBE_SECONDS)

    async def _reopen_stream(self) -> None:
        """A stream's filter cannot be amended. The new stream opens before the old one ends, so nothing is missed."""
        async with self._changing:
            uris = frozenset(self._callbacks)
            if uris == self._streamed_uris or self._is_closed:
                return
            previous = self._stream
            self._stream = Subscription(self.report_gap) if uris else None
            self._streamed_uris = uris
            try:
                if self._stream:
                    await self._stream.listen(self._send, {"resourceSubscriptions": sorted(uris)})
            finally:
                if previous:
                    previous.stop()
