"""The app on a socket of its own, under uvicorn."""

import asyncio
import socket

import uvicorn
from starlette.types import ASGIApp

# Longer than clients and proxies keep an idle connection, so that it is never closed under a request on its way.
_KEEP_ALIVE_SECONDS = 120
# After it stops listening, open connections are still served for this long, and each is closed after its answer.
# Closing them at once would cut off requests that a proxy is just sending.
_LAME_DUCK_SECONDS = 1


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
