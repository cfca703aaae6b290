"""JSON-RPC over Streamable HTTP or SSE, on the SDK's transports and its dispatcher."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from contextvars import Context
from itertools import count
from typing import Any

import httpx2
from mcp.client.oauth import OAuthError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from mcp_types import HEADER_MISMATCH, INTERNAL_ERROR, PARSE_ERROR

from skillrack.protocol.errors import RpcError
from skillrack.protocol.requests import NOT_CANCELLABLE, cancellation
from skillrack.sources.mcp.connection import ConnectionLostError, NotSentError
from skillrack.sources.mcp.session import Session
from skillrack.sources.mcp.transports.dispatcher import MAX_SERVER_REQUESTS
from skillrack.sources.mcp.transports.http import logs
from skillrack.sources.mcp.transports.http.exchange import CURRENT, Exchange
from skillrack.sources.mcp.transports.http.wire import Wire, network_fault
from skillrack.sources.mcp.transports.sdk_connection import SdkConnection
from skillrack.types import limits
from skillrack.types.errors import ToolError
from skillrack.types.jsondata import JsonObject

# Each takes a socket. More wait their turn, within their timeout.
_CALLS_AT_ONCE = 100
# When one call finds the session gone, the others soon learn for themselves that they were not acted on.
_LAST_ANSWERS_SECONDS = 3.0


class HttpChannel(SdkConnection):
    _dispatcher: JSONRPCDispatcher

    def __init__(self, session: Session, url: str, wire: Wire) -> None:
        super().__init__()
        self._session, self._url, self._wire = session, url, wire
        wire.channel, wire.stream_opened = self, session.stream_opened
        self._ids = count(1)
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._exchanges: set[Exchange] = set()
        self._one_ended = asyncio.Event()
        self._farewells: set[asyncio.Task[None]] = set()
        self._answering = 0

    async def _run(self) -> None:
        url, wire, size = self._url, self._wire, limits.MESSAGE_BYTES
        async with AsyncExitStack() as stack:
            stack.enter_context(logs.silenced())
            if wire.over_sse:
                transport = sse_client(url, httpx_client_factory=lambda *_, **__: wire, max_sse_event_size=size)
            else:
                await stack.enter_async_context(wire)
                transport = streamable_http_client(
                    url, http_client=wire, max_sse_event_size=size, keep_open_on_network_error=True
                )
            self._dispatcher = JSONRPCDispatcher(*await stack.enter_async_context(transport))
            await self._dispatcher.run(self._requested, _ignore, self._notified, task_status=self)
            self.lose(ConnectionLostError("it closed the connection"))

    def _explain(self, error: Exception) -> Exception:
        if isinstance(error, OAuthError):
            return self._wire.unauthorized(error)
        if isinstance(error, httpx2.SSEError):
            return ConnectionLostError(f"its stream of events cannot be read ({str(error).rstrip('.')})")
        return ConnectionLostError(network_fault(error))

    async def last_answers(self) -> None:
        """Where the connection is lost, give the calls that are on their way the time to learn their own fate."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_ANSWERS_SECONDS):
                # Over SSE every answer comes on the one stream.
                while self._exchanges and self.closed.done() and not self._wire.over_sse:
                    self._one_ended.clear()
                    await self._one_ended.wait()

    async def request(self, method: str, params: JsonObject) -> JsonObject:
        async with self._turns:
            if self.closed.done():
                raise NotSentError(self.closed.result())
            id, exchange = next(self._ids), Exchange(params)
            # The SDK's own word of a cancellation is sent before the caller may go on, which can take seconds.
            options = CallOptions(
                request_id=id, cancel_on_abandon=False, headers=self._session.http_headers(method, params)
            )
            self._exchanges.add(exchange)
            outer = CURRENT.set(exchange)
            try:
                with logs.silenced(), exchange.lasting():
                    return await self._dispatcher.send_raw_request(method, params, options)
            except MCPError as error:
                exchange.end(self._failure(error, exchange))
            except asyncio.CancelledError:
                exchange.end()
                if exchange.sent and method not in NOT_CANCELLABLE:
                    self._say_farewell(id)
                raise
            finally:
                CURRENT.reset(outer)
                self._exchanges.discard(exchange)
                self._one_ended.set()
        assert exchange.failure
        if isinstance(exchange.failure, RpcError) and exchange.failure.code == HEADER_MISMATCH:
            # Which arguments go into headers is part of the tool's schema, so ours is out of date.
            self._session.outdated()
        raise exchange.failure

    async def notify(self, method: str, params: JsonObject) -> None:
        with logs.silenced():
            await self._dispatcher.notify(
                method, params or None, {"headers": self._session.http_headers(method, params)}
            )

    def _say_farewell(self, id: int) -> None:
        """For a new server the end of the request's stream has said it, and the SDK sends nothing."""
        task = self._loop.create_task(
            self.notify("notifications/cancelled", cancellation(id)["params"]), context=Context()
        )
        self._farewells.add(task)
        task.add_done_callback(self._farewells.discard)

    def _failure(self, error: MCPError, exchange: Exchange) -> Exception:
        if isinstance(error, ConnectionClosedError):
            if not exchange.sent:
                self.lose(ConnectionLostError("it closed the connection"))
            return exchange.lost(self.closed.result() if self.closed.done() else "the connection broke")
        if error.code == PARSE_ERROR:
            return ToolError("invalid_output", "The server's answer is not a JSON-RPC message that can be read.")
        return RpcError(error.code, error.message, error.data)

    async def _requested(self, context: Any, method: str, params: Mapping[str, Any] | None) -> JsonObject:
        # This task goes on to send the answer, which is no part of the call that caused the question.
        related = exchange.params if (exchange := CURRENT.get()) else None
        CURRENT.set(None)
        if self._answering >= MAX_SERVER_REQUESTS:
            raise MCPError(INTERNAL_ERROR, "Too many requests at once.")
        self._answering += 1
        try:
            return await self._session.handle_request(method, dict(params or {}), related)
        except RpcError as error:
            raise MCPError(error.code, str(error)) from None
        finally:
            self._answering -= 1

    def _notified(self, method: str, params: Mapping[str, Any] | None) -> bool:
        self._session.handle_notification(method, dict(params or {}))
        return True


async def _ignore(*notification: Any) -> None:
    """Never called: `_notified` takes each notification, in the order of arrival."""
