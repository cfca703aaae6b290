"""MCP on stdio, for one client, which may use either era in any request."""

import asyncio
from contextlib import suppress
from functools import partial

from skillrack.serve import changes, gateway
from skillrack.serve.gateway import Gateway
from skillrack.serve.pipes import Pipes
from skillrack.serve.request import (
    TOO_MANY_VALUES,
    ClientCapabilities,
    ClientRequest,
    ClientSession,
    has_too_many_values,
    is_handshake,
    is_modern_request,
    is_request,
)
from skillrack.sources.mcp.protocol import jsonrpc
from skillrack.sources.mcp.protocol.errors import INTERNAL_ERROR, INVALID_REQUEST, RpcError
from skillrack.support import limits
from skillrack.support.jsondata import JsonObject
from skillrack.view import View

_TOO_LARGE = f"The message exceeds the limit of {limits.format_size(limits.MESSAGE_BYTES)}."
# Dropping a result as small as this would save nothing.
_MAX_KEPT_BYTES = 4 * limits.KIB
_DROPPED = (
    "The request has run, but its result was dropped: the client has stopped reading, and earlier responses "
    f"exceed the limit of {limits.format_size(limits.UNSENT_BYTES)}."
)


class StdioServer:
    def __init__(self, view: View, pipes: Pipes) -> None:
        self._view = view
        self._pipes = pipes
        self._gateway = Gateway()
        self._session = ClientSession()
        self._client = ClientCapabilities()
        self._tasks: set[asyncio.Task[None]] = set()
        self._notifier: asyncio.Task[None] | None = None
        self._stopping = False

    async def serve(self, stop: asyncio.Future[None], drain_seconds: float) -> None:
        """Serve until `stop` is done or the client leaves. Running calls then have `drain_seconds` to finish."""
        self._pipes.start(self._on_line)
        try:
            await asyncio.wait([stop, self._pipes.closed], return_when="FIRST_COMPLETED")
            self._stopping = True
            for request in self._session.running.values():
                if request.method == changes.LISTEN:
                    request.cancel()
            with suppress(TimeoutError):
                async with asyncio.timeout(drain_seconds):
                    while self._tasks:
                        await asyncio.wait(self._tasks)
                    await self._pipes.drain()
        finally:
            for task in filter(None, (*self._tasks, self._notifier)):
                task.cancel()

    def _on_line(self, line: bytes | None) -> None:
        self._tasks.add(asyncio.create_task(self._handle_line(line, self._stopping)))

    async def _handle_line(self, line: bytes | None, stopping: bool) -> None:
        try:
            await self._pipes.wait_for_room()
            if line is None:
                raise RpcError(INVALID_REQUEST, _TOO_LARGE)
            if has_too_many_values(line):
                raise RpcError(INVALID_REQUEST, TOO_MANY_VALUES)
            message = jsonrpc.parse_message(line)
            if isinstance(message, list):
                if responses := await gateway.run_batch(message, self._client, partial(self._handle, stopping)):
                    self._pipes.write_line(responses)
            elif response := await self._handle(stopping, message):
                self._pipes.write_line(jsonrpc.encode_message(response), more_may_follow=len(self._tasks) > 1)
        except RpcError as error:
            await self._send(jsonrpc.error_response(None, error))
        finally:
            self._tasks.discard(asyncio.current_task())

    async def _handle(self, stopping: bool, message: JsonObject) -> JsonObject | None:
        if not is_request(message):
            self._session.receive(message)
            return None
        try:
            if stopping:
                raise RpcError(INTERNAL_ERROR, "The gateway is stopping. The request was not run.")
            client = ClientCapabilities.from_envelope(message["params"]) if is_modern_request(message) else self._client
            request = ClientRequest(message, client, self._view, self._session, self._send)
        except RpcError as error:
            return jsonrpc.error_response(message["id"], error)
        response = await self._gateway.respond(request)
        if response is None or "result" not in response:
            return response
        if is_handshake(message):
            self._client = ClientCapabilities.from_handshake(message["params"])
            self._notifier = self._notifier or asyncio.create_task(self._notify_of_changes())
        # Pausing the input does not stop the calls that are already running, whose results may be large.
        if self._pipes.is_full() and len(jsonrpc.encode_message(response)) > _MAX_KEPT_BYTES:
            return jsonrpc.error_response(message["id"], RpcError(INTERNAL_ERROR, _DROPPED))
        return response

    async def _send(self, message: JsonObject) -> None:
        await self._pipes.wait_for_room()
        self._pipes.write_line(jsonrpc.encode_message(message))

    async def _notify_of_changes(self) -> None:
        """A client that has made the handshake is notified without subscribing."""
        with changes.watching(self._view, self._session.subscriptions) as notifications:
            async for notification in notifications:
                await self._send(notification)
