"""The response to one POST: plain JSON, unless something must go ahead of the result, which makes it a stream."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress

from starlette.types import Receive, Send

from skillrack.serve import wire
from skillrack.serve.wire import Json

# Well below the idle timeouts of proxies.
PING_SECONDS = 15
# Most calls end sooner, and so never pay for a task that watches the connection.
_UNWATCHED_SECONDS = 0.02
_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store"), (b"x-accel-buffering", b"no")]


def event(message: Json) -> bytes:
    return b"event: message\ndata: %b\n\n" % wire.write(message)


async def send_json(send: Send, status: int, body: bytes, headers: Mapping[str, str] | None = None) -> None:
    fields = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    if headers:
        fields += [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": status, "headers": fields})
    await send({"type": "http.response.body", "body": body})


class Reply:
    def __init__(self, receive: Receive, send: Send, *, may_stream: bool) -> None:
        self._receive, self._send = receive, send
        self._may_stream = may_stream
        self._streaming = False
        self._lock = asyncio.Lock()
        self._watcher: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def watch(self, gone: Callable[[], None]) -> None:
        """Until `stop_watching`, keep the connection alive, and call `gone` if the client closes it."""

        def begin() -> None:
            self._watcher = asyncio.create_task(self._watch(gone))

        self._watcher = asyncio.get_running_loop().call_later(_UNWATCHED_SECONDS, begin)

    async def stop_watching(self) -> None:
        # Not in the middle of a ping.
        async with self._lock:
            if self._watcher:
                self._watcher.cancel()

    async def ahead(self, message: Json) -> None:
        await self._stream(event(message))

    async def finish(self, message: Json | None, status: int, headers: Mapping[str, str] | None) -> None:
        """With no message, the response is a stream that ends."""
        if message is None or self._streaming:
            await self._stream(event(message) if message else b"", more=False)
        else:
            await send_json(self._send, status, wire.write(message), headers)

    async def _stream(self, data: bytes, *, more: bool = True) -> None:
        async with self._lock:
            # A server may say so when the client has gone; the watcher deals with that.
            with suppress(OSError):
                if not self._streaming:
                    self._streaming = True
                    await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM})
                await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def _watch(self, gone: Callable[[], None]) -> None:
        while True:
            try:
                async with asyncio.timeout(PING_SECONDS):
                    if (await self._receive())["type"] == "http.disconnect":
                        return gone()
            except TimeoutError:
                if self._may_stream:
                    await self._stream(b": ping\n\n")
