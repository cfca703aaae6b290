"""The body of a response on its way to the SDK, which sets no limit on JSON and refuses text that is not Unicode."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, nullcontext

import httpx2

from skillrack.protocol.jsonrpc import repair_unicode
from skillrack.sources.mcp.transports.http.exchange import Exchange
from skillrack.types import limits


def guarded(response: httpx2.Response, exchange: Exchange | None, too_large: Callable[[], None]) -> httpx2.Response:
    """The same response, whose body ends early when it passes the limit or its exchange is over."""
    headers = [pair for pair in response.headers.raw if pair[0].lower() not in (b"content-encoding", b"content-length")]
    body = _Body(response, exchange, too_large)
    other = httpx2.Response(response.status_code, headers=headers, stream=body, request=response.request)
    other.next_request = response.next_request
    return other


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: httpx2.Response, exchange: Exchange | None, too_large: Callable[[], None]) -> None:
        self._response, self._exchange, self._too_large = response, exchange, too_large
        self._is_events = response.headers.get("content-type", "").lower().startswith("text/event-stream")

    async def __aiter__(self) -> AsyncIterator[bytes]:
        held, exchange = bytearray(), self._exchange
        # Counted after decompression, which is where a small body grows large.
        async with aclosing(self._response.aiter_bytes()) as chunks:
            while not (exchange and exchange.over):
                try:
                    with exchange.lasting() if exchange else nullcontext():
                        chunk = await anext(chunks, None)
                except httpx2.TransportError:
                    if exchange:
                        raise
                    # The SDK opens a standing stream again after each end, but gives up at its second break.
                    return
                if exchange and exchange.over:
                    return
                if chunk is None:
                    yield repair_unicode(held).encode()
                    return
                # No character or escape spans a line's end, so whole lines can be repair_unicode and passed on.
                end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1 if self._is_events else 0
                held += chunk[:end] if end else chunk
                if len(held) > limits.MESSAGE_BYTES:
                    self._too_large()
                    return
                if end:
                    lines, held = held, bytearray(chunk[end:])
                    yield repair_unicode(lines).encode()

    async def aclose(self) -> None:
        await self._response.aclose()
