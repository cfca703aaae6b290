"""MCP on stdio, for one client. Each request says which era it is of."""

import asyncio
from collections.abc import Coroutine
from contextlib import aclosing, suppress
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_REQUEST

from skillrack.serve import changes, wire
from skillrack.serve.exchange import Exchange, Peer, Terms, has_envelope
from skillrack.serve.gateway import Gateway
from skillrack.serve.pipes import Pipes
from skillrack.serve.wire import Json
from skillrack.types import limits
from skillrack.view import View


class StdioServer:
    def __init__(self, view: View, pipes: Pipes) -> None:
        self._view, self._pipes = view, pipes
        self._gateway, self._peer = Gateway(), Peer()
        self._terms = Terms()
        self._tasks: set[asyncio.Task[None]] = set()
        self._announcer: asyncio.Task[None] | None = None
        self._stopping = False

    async def serve(self, stop: asyncio.Future[None], drain_seconds: float) -> None:
        """Until `stop` is done or the client goes. Running calls then have `drain_seconds` to finish."""
        self._pipes.deliver_to(lambda line: self._start(self._take(line)))
        try:
            await asyncio.wait([stop, self._pipes.ended], return_when="FIRST_COMPLETED")
            self._stopping = True
            for exchange in self._peer.running.values():
                if exchange.message["method"] == changes.LISTEN:
                    exchange.cancel()
            with suppress(TimeoutError):
                async with asyncio.timeout(drain_seconds):
                    while self._tasks:
                        await asyncio.wait(self._tasks)
                    await self._pipes.flush()
        finally:
            for task in filter(None, (*self._tasks, self._announcer)):
                task.cancel()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _send(self, message: Json) -> None:
        await self._pipes.send(wire.write(message) + b"\n")

    async def _take(self, line: bytes | None) -> None:
        message: Json = {}
        try:
            if line is None:
                limit = limits.format_size(limits.MESSAGE_BYTES)
                raise MCPError(INVALID_REQUEST, f"The message is larger than the limit of {limit}.")
            if line.isspace():
                return
            message = wire.read(line)
            if "method" not in message or "id" not in message:
                self._peer.hear(message)
            elif response := await self._answer(message):
                await self._send(response)
        except MCPError as error:
            await self._send(wire.failure(message.get("id"), error))

    async def _answer(self, message: Json) -> Json | None:
        if self._stopping:
            raise MCPError(INTERNAL_ERROR, "The gateway is stopping. The request was not run.")
        terms = Terms.of_envelope(message) if has_envelope(message) else self._terms
        response = await self._gateway.answer(Exchange(message, terms, self._view, self._peer, self._send))
        if agreed := Terms.of_handshake(message, response):
            self._terms = agreed
            self._announcer = self._announcer or asyncio.create_task(self._announce())
        return response

    async def _announce(self) -> None:
        """A client that has made the handshake hears of changes unasked."""
        async with aclosing(changes.notices(self._view)) as notices:
            async for notice in notices:
                await self._send(notice)
