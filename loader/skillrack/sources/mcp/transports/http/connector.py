"""Opens a session with a server at a URL, on the transport that it speaks."""

from collections.abc import Callable
from contextlib import AsyncExitStack

from skillrack.sources.mcp.session import Session
from skillrack.sources.mcp.transport_base import REQUEST_ERRORS, asks_to_wait, refuses_credentials
from skillrack.sources.mcp.transports.http.endpoint import Endpoint
from skillrack.sources.mcp.transports.http.sse import SseTransport
from skillrack.sources.mcp.transports.http.streamable import StreamableHttpTransport

# Every HTTP request gets some response, so only a slow or stuck server makes us wait this long.
_PROBE_SECONDS = 10.0
# What a server that speaks only HTTP+SSE answers to a POST at its address.
_NOT_STREAMABLE = (400, 404, 405)


async def connect(endpoint: Endpoint, new_session: Callable[[], Session], stack: AsyncExitStack) -> Session:
    """With the first two arguments, this implements `Connect`."""
    await endpoint.open(stack)
    stated = endpoint.spec.entry.transport
    if stated == "sse":
        return await _connect_sse(endpoint, new_session, stack)
    session = new_session()
    transport = StreamableHttpTransport(session, endpoint)
    stack.push_async_callback(transport.close)
    try:
        await session.open(transport, probe_seconds=_PROBE_SECONDS)
    except REQUEST_ERRORS as refusal:
        if stated or transport.last_status not in _NOT_STREAMABLE:
            raise
        try:
            return await _connect_sse(endpoint, new_session, stack)
        except REQUEST_ERRORS as error:
            # The first error is the better explanation, unless the second one is about credentials or a delay.
            raise error if refuses_credentials(error) or asks_to_wait(error) else refusal from None
    return session


async def _connect_sse(endpoint: Endpoint, new_session: Callable[[], Session], stack: AsyncExitStack) -> Session:
    session = new_session()
    transport = SseTransport(session, endpoint)
    stack.push_async_callback(transport.close)
    await transport.start()
    await session.open(transport, probe_seconds=None)
    return session
