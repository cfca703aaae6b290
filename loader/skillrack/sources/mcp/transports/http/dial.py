"""Connecting to a server at a URL: which transport, which era, and as whom."""

from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import httpx2
from mcp.client.oauth import OAuthError
from mcp.shared.inbound import find_invalid_x_mcp_header

from skillrack.config.spec import ServerSpec
from skillrack.protocol.errors import RpcError
from skillrack.protocol.versions import MODERN_VERSION
from skillrack.runtime.threads import ThreadPool
from skillrack.sources.mcp.connection import ConnectionLostError, LoginRequiredError
from skillrack.sources.mcp.session import Session
from skillrack.sources.mcp.transports.http import oauth
from skillrack.sources.mcp.transports.http.channel import HttpChannel
from skillrack.sources.mcp.transports.http.wire import Wire
from skillrack.types.errors import ToolError

# Every HTTP request gets some answer, so this is waited out only for a server that is slow or stuck.
_PROBE_SECONDS = 10.0
# What a server that speaks only SSE answers to a POST at its address.
_NOT_STREAMABLE = (400, 404, 405)


class Dialer:
    """Connects to one server, as often as it is asked to."""

    def __init__(
        self,
        spec: ServerSpec,
        new_session: Callable[[], Session],
        threads: ThreadPool,
        tokens: deque[str],
        personal: bool,
    ) -> None:
        """Each token that is sent is put in `tokens`. A `personal` connection carries one user's own headers."""
        self._spec, self._new_session, self._threads, self._personal = spec, new_session, threads, personal
        self._tokens = tokens
        self._auth: httpx2.Auth | None = None

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Session]:
        transport = self._spec.entry.transport
        self._auth = self._auth or await oauth.auth(self._spec, self._threads, personal=self._personal)
        wire = await self._wire(sse=transport == "sse")
        async with AsyncExitStack() as stack:
            try:
                session = await stack.enter_async_context(self._session(wire))
            except (RpcError, ToolError) as refusal:
                if transport is not None or wire.last_status not in _NOT_STREAMABLE:
                    raise
                try:
                    session = await stack.enter_async_context(self._session(await self._wire(sse=True)))
                except (RpcError, ToolError, ConnectionLostError) as error:
                    raise error if isinstance(error, LoginRequiredError) else refusal from None
            yield session

    async def _wire(self, *, sse: bool) -> Wire:
        wire = await self._threads.run(partial(Wire, self._spec.entry.headers, self._auth, self._unauthorized, sse=sse))
        wire.event_hooks["request"].append(self._note_token)
        return wire

    async def _note_token(self, request: httpx2.Request) -> None:
        token = request.headers.get("authorization", "").rpartition(" ")[2]
        if token and token not in self._tokens:
            self._tokens.append(token)

    @asynccontextmanager
    async def _session(self, wire: Wire) -> AsyncIterator[Session]:
        session = self._new_session()
        channel = HttpChannel(session, self._spec.entry.url or "", wire)
        async with channel.running():
            try:
                await session.open(channel, probe_seconds=None if wire.over_sse else _PROBE_SECONDS)
                if session.protocol_version == MODERN_VERSION:
                    session.check_schema = find_invalid_x_mcp_header
                yield session
            finally:
                session.close()
                await channel.last_answers()

    def _unauthorized(self, error: OAuthError | None) -> ToolError:
        if error is None and self._personal:
            message = "The server did not accept this user's credentials (HTTP 401)."
            return ToolError("denied", message, {"status": 401}, "Ask the user to sign in again.")
        return oauth.explain(self._spec, error)
