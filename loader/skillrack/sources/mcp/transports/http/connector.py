"""Opens a session with a server at a URL, on the transport that it speaks."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass

from skillrack.sources.mcp.session import Session
from skillrack.sources.mcp.supervisor import Connector
from skillrack.sources.mcp.transport_base import REQUEST_ERRORS, asks_to_wait, refuses_credentials
from skillrack.sources.mcp.transports.http.endpoint import Endpoint
from skillrack.sources.mcp.transports.http.sse import SseTransport
from skillrack.sources.mcp.transports.http.streamable import StreamableHttpTransport

# Every HTTP request gets some response, so only a slow or stuck server makes us wait this long.
_PROBE_SECONDS = 10.0
# What a server that speaks only HTTP+SSE answers to a POST at its address.
_NOT_STREAMABLE = (400, 404, 405)


@dataclass
class HttpConnector(Connector):
    """The Connector for a URL."""

    _endpoint: Endpoint
    _new_session: Callable[[], Session]

    async def connect(self, stack: AsyncExitStack) -> Session:
        await self._endpoint.open(stack)
        stated = self._endpoint.spec.entry.transport
        if stated == "sse":
            return await self._open_sse(stack)
        session = self._new_session()
        transport = StreamableHttpTransport(session, self._endpoint)
        stack.push_async_callback(transport.close)
        try:
            await session.open(transport, probe_seconds=_PROBE_SECONDS)
        except REQUEST_ERRORS as refusal:
            if stated or transport.last_status not in _NOT_STREAMABLE:
                raise
            try:
                return await self._open_sse(stack)
            except REQUEST_ERRORS as error:
                # The first error is the better explanation, unless the second one is about credentials or a delay.
                raise error if refuses_credentials(error) or asks_to_wait(error) else refusal from None
        return session

    async def _open_sse(self, stack: AsyncExitStack) -> Session:
        session = self._new_session()
        transport = SseTransport(session, self._endpoint)
        stack.push_async_callback(transport.close)
        await transport.start()
        await session.open(transport, probe_seconds=None)
        return session
