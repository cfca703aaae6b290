"""The app on a socket of its own, under uvicorn."""

import asyncio
import socket
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# Longer than clients and proxies keep an idle connection, so that it is never closed under a request on its way.
_KEEP_ALIVE_SECONDS = 120
# After it stops listening, open connections are still served for this long, and each is closed after its answer.
# Closing them at once would cut off requests that a proxy is just sending.
_LAME_DUCK_SECONDS = 1


class _WholeResponses:
    """A transport that sends a response's head together with its body, where that follows at once.

    uvicorn writes them apart. A proxy that has passed on a head cannot turn to another replica if this one then dies.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head = b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if self._head or not data.startswith(b"HTTP/1.1 200 "):
            self._flush(data)
        else:
            self._head = data
            asyncio.get_running_loop().call_soon(self._flush)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self, body: bytes = b"") -> None:
        data, self._head = self._head + body, b""
        if data:
            self._transport.write(data)


class _Protocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _WholeResponses(transport)))


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn stops listening last, and then waits in vain for a connection that it took at that very moment.
        for server in self.servers:
            server.close()
        await super().shutdown(sockets)


async def serve(app: ASGIApp, listening: socket.socket, stop: asyncio.Future[None], drain_seconds: int) -> None:
    """Until `stop`, SIGTERM or SIGINT. Running calls then have `drain_seconds` to finish."""
    config = uvicorn.Config(
        app,
        http=_Protocol,
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_lame_duck=_LAME_DUCK_SECONDS,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds,
    )
    server = _Server(config)
    stop.add_done_callback(lambda _: setattr(server, "should_exit", True))
    await server.serve([listening])
