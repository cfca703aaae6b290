"""The app on a socket of its own, under uvicorn."""

import asyncio
import socket

import uvicorn
from starlette.types import ASGIApp

# Longer than clients and proxies keep an idle connection, so that it is never closed under a request on its way.
_KEEP_ALIVE_SECONDS = 120
_BACKLOG = 2048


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
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds,
    )
    server = uvicorn.Server(config)
    stop.add_done_callback(lambda _: setattr(server, "should_exit", True))
    await server.serve([listening])
