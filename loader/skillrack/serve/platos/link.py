"""The connection to the platform: it registers the view's tools, and is made again when it is lost or they change."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import aclosing, suppress
from typing import Any
from urllib.request import getproxies

import aiohttp
from aiohttp import ClientWebSocketResponse, WSCloseCode, WSMsgType
from yarl import URL

from skillrack.protocol import jsonrpc
from skillrack.serve import changes
from skillrack.serve.platos import messages
from skillrack.serve.platos.calls import PlatformCalls
from skillrack.serve.platos.outbox import Outbox
from skillrack.sources.mcp.transports.http.proxies import proxy_for
from skillrack.types import limits
from skillrack.types.errors import require_type
from skillrack.view import View

log = logging.getLogger("skillrack")

# These three are the protocol's.
_HEARTBEAT_SECONDS = 30
_FIRST_BACKOFF_SECONDS = 1
_MAX_BACKOFF_SECONDS = 60
_CONNECT_SECONDS = 15
# After a connection that lasted this long, the backoff starts anew.
_STABLE_SECONDS = 10
# A link that is never idle must still register changed tools.
_IDLE_WAIT_SECONDS = 60
_CLOSE_SECONDS = 2

_HTTP_SCHEMES = {"ws": "http", "wss": "https", "http": "http", "https": "https"}


async def connect(view: View, url: str, secret: str) -> None:
    """Offer a view's tools to the Platos platform, until the task is cancelled. It reconnects by itself.

    Args:
        view: The registry or view, which must be open. Each call has its roles, and the user that the platform names.
        url: The platform's address, with http, https, ws or wss.
        secret: The secret that the platform issued for this connection.

    Raises:
        ValueError: The address or the secret is malformed.
        RuntimeError: The registry is not open.
    """
    require_type("view", view, View)
    await PlatosLink(view, url, secret).run(asyncio.get_running_loop().create_future(), 0)


class PlatosLink:
    def __init__(self, view: View, url: str, secret: str) -> None:
        """Raises ValueError, which quotes neither the address nor the secret."""
        secret = secret.strip()
        if not (secret and secret.isascii() and secret.isprintable()):
            raise ValueError("The secret is empty, or has a character that a header cannot carry.")
        self._view = view
        self._url = _socket_url(url)
        self._proxy = proxy_for(self._url, getproxies())
        self._headers = {"Authorization": f"Bearer {secret}"}
        self._outbox = Outbox()
        self._calls = PlatformCalls(view, self._outbox)

    async def run(self, stop: asyncio.Future[None], drain_seconds: float) -> None:
        """Serve until `stop` is done. Running calls then have `drain_seconds` to finish and be answered."""
        # So that a registry which is not open raises now, and not at the first connection.
        self._view.tools()
        connecting = asyncio.create_task(self._stay_connected())
        try:
            await asyncio.wait([stop, connecting], return_when="FIRST_COMPLETED")
            if connecting.done():
                connecting.result()
            self._calls.refuse_new_calls()
            await self._wait_until_answered(drain_seconds)
        finally:
            self._calls.refuse_new_calls()
            self._calls.cancel()
            try:
                await self._wait_until_answered(_CLOSE_SECONDS)
            finally:
                connecting.cancel()
                self._outbox.log_undelivered()
                await asyncio.wait([connecting])

    async def _wait_until_answered(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (self._calls.is_idle and self._outbox.emptied.is_set()):
                    await self._calls.wait_until_idle()
                    await self._outbox.emptied.wait()

    async def _stay_connected(self) -> None:
        delay = _FIRST_BACKOFF_SECONDS
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_CONNECT_SECONDS)) as session:
            while True:
                connected_at = None
                try:
                    async with self._open_socket(session) as socket:
                        connected_at = time.monotonic()
                        if await self._serve(socket):
                            delay = _FIRST_BACKOFF_SECONDS
                            continue
                    reason = f"the connection was closed with code {socket.close_code}"
                except (aiohttp.ClientError, OSError) as error:
                    reason = _describe(error)
                if connected_at is not None and time.monotonic() - connected_at > _STABLE_SECONDS:
                    delay = _FIRST_BACKOFF_SECONDS
                log.warning("Not connected to Platos at %s: %s. Retrying in %d s.", self._url.origin(), reason, delay)
                await asyncio.sleep(delay)
                delay = min(delay * 2, _MAX_BACKOFF_SECONDS)

    def _open_socket(self, session: aiohttp.ClientSession) -> Any:
        return session.ws_connect(
            self._url,
            headers=self._headers,
            proxy=self._proxy,
            timeout=aiohttp.ClientWSTimeout(ws_close=_CLOSE_SECONDS),
            max_msg_size=limits.MESSAGE_BYTES,
            # aiohttp's pings find a dead connection. The outbox needs to see the pongs to its own.
            heartbeat=_HEARTBEAT_SECONDS,
            autoping=False,
        )

    async def _serve(self, socket: ClientWebSocketResponse) -> bool:
        """Return True if the tools have changed, and False if the connection was lost."""
        registration = messages.registration(self._view)
        await socket.send_frame(registration, WSMsgType.TEXT)
        log.info("Connected to Platos at %s.", self._url.origin())
        reading = asyncio.create_task(self._read(socket))
        outdated = asyncio.create_task(self._wait_for_change(registration))
        writers: list[Coroutine[Any, Any, None]] = [self._outbox.send_to(socket), _send_heartbeats(socket)]
        tasks = [reading, outdated, *map(asyncio.create_task, writers)]
        try:
            done, _ = await asyncio.wait(tasks, return_when="FIRST_COMPLETED")
            for task in tasks[1:]:
                task.cancel()
            if outdated in done:
                # `socket.close` would discard the calls that are already on their way to us.
                await socket.send_frame(WSCloseCode.OK.to_bytes(2), WSMsgType.CLOSE)
            await asyncio.wait([reading], timeout=_CLOSE_SECONDS)
            for task in done:
                task.result()
            return outdated in done
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _read(self, socket: ClientWebSocketResponse) -> None:
        async for frame in socket:
            if frame.type is WSMsgType.PING:
                await socket.pong(frame.data)
            elif frame.type is WSMsgType.PONG:
                self._outbox.confirm(bytes(frame.data))
            elif frame.type is WSMsgType.TEXT:
                await self._on_message(frame.data)

    async def _on_message(self, text: str) -> None:
        try:
            message = jsonrpc.decode(text.encode())
        except ValueError as error:
            log.warning("A message from Platos was ignored, as it is not valid JSON: %s.", error)
            return
        match message:
            case {"type": "tool_call", "call_id": str(call_id)}:
                await self._calls.receive(call_id, message.get("tool_name"), message.get("params", {}))
            case {"type": "tool_call"}:
                log.warning('A call from Platos was ignored, as it has no "call_id" to answer to.')

    async def _wait_for_change(self, registration: bytes) -> None:
        """The platform may not accept a second registration on one connection, so a change needs a new one."""
        # The first item arrives at once, and covers a change since `registration` was made.
        async with aclosing(changes.notifications(self._view, ["tools"], first={"subscribed": True})) as stream:
            async for _ in stream:
                if messages.registration(self._view) != registration:
                    break
        await self._wait_until_answered(_IDLE_WAIT_SECONDS)


async def _send_heartbeats(socket: ClientWebSocketResponse) -> None:
    while True:
        await asyncio.sleep(_HEARTBEAT_SECONDS)
        await socket.send_frame(messages.HEARTBEAT, WSMsgType.TEXT)


def _socket_url(text: str) -> URL:
    try:
        url = URL(text.strip())
    except ValueError:
        url = URL()
    if url.scheme not in _HTTP_SCHEMES or not url.host or url.user or url.password:
        raise ValueError("The platform's address is not valid. Write https://HOST, without a user name.")
    path = f"{url.raw_path.rstrip('/')}/ws/sdk"
    return url.with_scheme(_HTTP_SCHEMES[url.scheme]).with_path(path, encoded=True, keep_query=True)


def _describe(error: Exception) -> str:
    # aiohttp's own text may quote the address, whose query may hold a key.
    match error:
        case aiohttp.ClientResponseError(status=401 | 403):
            return f"it refused the secret (HTTP {error.status})"
        case aiohttp.ClientResponseError():
            return f"it answered HTTP {error.status} instead of opening a WebSocket"
        case aiohttp.ClientConnectorError():
            return f"it could not be reached ({error.os_error})"
    return f"the connection failed ({type(error).__name__})"
