"""The connection to the platform: it registers the view's tools, and is made again when it is lost or they change."""

import asyncio
import logging
import time
from collections.abc import Callable

import aiohttp
from aiohttp import ClientWebSocketResponse, WSCloseCode, WSMsgType

from skillrack.serve import changes
from skillrack.serve.platos.calls import Outbox, PlatformCalls
from skillrack.serve.platos.platform import CLOSE_SECONDS, HEARTBEAT, Platform, describe_error, encode_registration
from skillrack.serve.readiness import wait_for_opening
from skillrack.serve.request import MAX_ID_CHARS, TOO_MANY_VALUES, has_too_many_values
from skillrack.serve.upstream import ResourceSubscriptions
from skillrack.sources.mcp.protocol import jsonrpc
from skillrack.support.backoff import Backoff
from skillrack.support.errors import require_type
from skillrack.view import View, scope_of

log = logging.getLogger("skillrack")

# The Platos protocol sets these three times.
_HEARTBEAT_SECONDS = 30
_FIRST_BACKOFF_SECONDS = 1
_MAX_BACKOFF_SECONDS = 60
# A connection is given up if no pong follows a heartbeat within this time.
_PONG_SECONDS = 30
# After a connection that lasted this long, the backoff starts again.
_STABLE_SECONDS = 10
# A link that is never idle must still register changed tools.
_IDLE_WAIT_SECONDS = 60


async def connect(view: View, url: str, secret: str) -> None:
    """Offer a view's tools to the Platos platform, until the task is cancelled.

    It reconnects by itself, as long as the registry is open.

    Args:
        view: The open registry or view to offer. A call has the view's roles, and the user that the platform names.
        url: The platform's address. Use https or wss, since with http or ws the secret travels unencrypted.
        secret: The secret that the platform issued for this connection.

    Raises:
        ValueError: The address or the secret is malformed.
        RuntimeError: The registry is not open.
    """
    require_type("view", view, View)
    platform = Platform(url, secret)
    link = PlatosLink(view, platform, lambda: log.info("Connected to Platos at %s.", platform))
    await link.run(asyncio.get_running_loop().create_future(), 0)


class PlatosLink:
    def __init__(self, view: View, platform: Platform, on_connected: Callable[[], None]) -> None:
        self._view = view
        self._platform = platform
        self._on_connected = on_connected
        self._is_alive = asyncio.Event()
        self._outbox = Outbox()
        self._calls = PlatformCalls(view, self._outbox)

    async def run(self, stop: asyncio.Future[None], drain_seconds: float) -> None:
        """Serve until `stop` is done. Running calls then have `drain_seconds` to finish and be answered."""
        connecting = asyncio.create_task(self._stay_connected())
        try:
            await asyncio.wait([stop, connecting], return_when="FIRST_COMPLETED")
            if connecting.done():
                connecting.result()
        finally:
            try:
                await self._calls.stop(drain_seconds if stop.done() else 0)
            finally:
                connecting.cancel()
                self._outbox.log_undelivered()
                await asyncio.wait([connecting])

    async def _stay_connected(self) -> None:
        state = scope_of(self._view).state
        state.require_opened()
        await wait_for_opening(self._view)
        backoff = Backoff(_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
        while not state.closed:
            connected_at = None
            try:
                async with self._platform.open_socket() as socket:
                    connected_at = time.monotonic()
                    if await self._serve(socket):
                        backoff.reset()
                        continue
                reason = f"the connection was closed with code {socket.close_code}"
            except (aiohttp.ClientError, OSError) as error:
                reason = describe_error(error)
            if connected_at is not None and time.monotonic() - connected_at > _STABLE_SECONDS:
                backoff.reset()
            delay = backoff.next_delay()
            log.warning("Not connected to Platos at %s: %s. Retrying in %d s.", self._platform, reason, delay)
            await asyncio.sleep(delay)

    async def _serve(self, socket: ClientWebSocketResponse) -> bool:
        """Return True if the tools have changed, and False if the connection was lost."""
        registration = encode_registration(self._view)
        async with asyncio.timeout(_PONG_SECONDS):
            await socket.send_frame(registration, WSMsgType.TEXT)
        self._on_connected()
        reading = asyncio.create_task(self._read(socket))
        outdated = asyncio.create_task(self._wait_for_change(registration))
        writers = asyncio.create_task(self._outbox.send_to(socket)), asyncio.create_task(self._send_heartbeats(socket))
        tasks = [reading, outdated, *writers]
        try:
            done, _ = await asyncio.wait(tasks, return_when="FIRST_COMPLETED")
            for task in tasks[1:]:
                task.cancel()
            if outdated in done:
                # `socket.close` would discard the calls that are already on their way to us.
                tasks.append(asyncio.create_task(socket.send_frame(WSCloseCode.OK.to_bytes(2), WSMsgType.CLOSE)))
            await asyncio.wait([reading], timeout=CLOSE_SECONDS)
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
                self._is_alive.set()
                self._outbox.remove(bytes(frame.data))
            elif frame.type is WSMsgType.TEXT:
                await self._on_message(frame.data.encode())
                # Frames that have already arrived are read without a pause, and would hold the loop.
                await asyncio.sleep(0)

    async def _on_message(self, raw: bytes) -> None:
        if has_too_many_values(raw):
            log.warning("A message from Platos was ignored. %s", TOO_MANY_VALUES)
            return
        try:
            message = jsonrpc.decode(raw)
        except ValueError as error:
            log.warning("A message from Platos was ignored, as it is not valid JSON: %s.", error)
            return
        match message:
            case {"type": "tool_call", "call_id": str(call_id)} if len(call_id) <= MAX_ID_CHARS:
                await self._calls.receive(call_id, message.get("tool_name"), message.get("params", {}))
            case {"type": "tool_call"}:
                log.warning('A call from Platos was ignored, as its "call_id" is missing or too long.')

    async def _wait_for_change(self, registration: bytes) -> None:
        """The platform may not accept a second registration on one connection, so a change needs a new one."""
        with changes.watching(self._view, ResourceSubscriptions(), ["tools"]) as notifications:
            while encode_registration(self._view) == registration:
                await anext(notifications)
        await self._calls.wait_until_answered(_IDLE_WAIT_SECONDS)

    async def _send_heartbeats(self, socket: ClientWebSocketResponse) -> None:
        """Raises TimeoutError. aiohttp's own pings would not do, since any byte that arrives postpones them."""
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            self._is_alive.clear()
            async with asyncio.timeout(_PONG_SECONDS):
                await socket.send_frame(HEARTBEAT, WSMsgType.TEXT)
                await socket.ping()
                await self._is_alive.wait()
