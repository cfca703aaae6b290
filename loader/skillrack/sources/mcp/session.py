"""MCP over a channel, in both eras: the `initialize` handshake up to 2025, and the stateless envelope from 2026 on."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from skillrack.runtime.threads import resolve_future
from skillrack.sources.mcp import questions
from skillrack.sources.mcp.connection import (
    METHOD_NOT_FOUND,
    Channel,
    ConnectionLostError,
    Handshaking,
    Json,
    NotSentError,
    RpcError,
)
from skillrack.types.binding import Invocation
from skillrack.types.diagnostic import DiagnosticError
from skillrack.types.errors import ToolError
from skillrack.types.tool import Tool
from skillrack.types.version import __version__

# As in mcp_types.version, whose import would cost every start 70 ms. A test holds the two equal.
MODERN_VERSION = "2026-07-28"
HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")

_CLIENT = {"name": "skillrack", "version": __version__}
_CAPABILITIES: Json = {"elicitation": {"form": {}, "url": {}}}
_ENVELOPE = {
    "io.modelcontextprotocol/protocolVersion": MODERN_VERSION,
    "io.modelcontextprotocol/clientInfo": _CLIENT,
    "io.modelcontextprotocol/clientCapabilities": _CAPABILITIES,
}

_LISTEN_SECONDS = 1.0
_LONGEST_RELISTEN_SECONDS = 60.0
# As in the SDKs: rounds of questions for one call, and the pause when a server only asks to be called again.
_MOST_ROUNDS = 10
_POLL_SECONDS = 0.25
# A server may work on at a call that was given up, and never says when it has stopped.
_LINGER_SECONDS = 60.0

# The SDK handles what arrives on a call's own HTTP stream with that call's context variables.
_CALL: ContextVar[Invocation | None] = ContextVar("skillrack_server_call", default=None)


class Session:
    """The Connection for a channel, and that channel's Peer."""

    channel: Channel

    def __init__(self, server: str, tools_changed: Callable[[], None] | None, ask: questions.Ask | None) -> None:
        """`ask` takes the questions that belong to no one call. A user's own session has neither of the two."""
        self.schema_fault: Callable[[Json], str | None] | None = None
        self.protocol_version: str | None = None
        self.pid: int | None = None
        self.probe_was_answered = False
        self._server = server
        self._tools_changed = tools_changed
        self._ask = ask
        self._envelope: Json = {}
        self._calls: set[Invocation] = set()
        self._given_up: list[tuple[Invocation, float]] = []
        self._listening: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._listener: asyncio.Task[None] | None = None

    @property
    def closed(self) -> asyncio.Future[str]:
        return self.channel.closed

    async def open(self, channel: Handshaking, *, probe_seconds: float | None) -> None:
        """Discovery comes first: a new server that is greeted the old way sends no word of changed tools."""
        self.channel = channel
        discovery = asyncio.ensure_future(self._discover()) if probe_seconds else None
        try:
            if discovery:
                await asyncio.wait([discovery], timeout=probe_seconds)
            found = discovery.result() if discovery and discovery.done() else None
            if found is None:
                try:
                    await self._initialize(channel)
                    return
                except RpcError:
                    # A new server that was slow to start has taken the probe first, and refuses the handshake.
                    found = discovery.result() if discovery and discovery.done() else None
                    if found is None and (found := await self._discover()) is None:
                        raise
        finally:
            if discovery and not discovery.cancel() and not discovery.cancelled():
                discovery.exception()
        self.protocol_version, self._envelope = MODERN_VERSION, {"_meta": _ENVELOPE}
        if self._tools_changed and _announces_changes(found):
            await self.follow_changes()

    async def follow_changes(self) -> None:
        """A new server tells of changed tools only those who listen."""
        self._listener = asyncio.create_task(self._listen())
        await asyncio.wait([self._listening, self._listener], timeout=_LISTEN_SECONDS, return_when="FIRST_COMPLETED")
        resolve_future(self._listening, None)

    def close(self) -> None:
        if self._listener:
            self._listener.cancel()

    async def _discover(self) -> Json | None:
        try:
            found = await self.channel.request("server/discover", {"_meta": _ENVELOPE})
        except (RpcError, ToolError, ConnectionLostError) as error:
            # Over HTTP an old server may fail this one request in any way, and still be there.
            if isinstance(error, NotSentError) or self.closed.done():
                raise
            found = {}
        self.probe_was_answered = True
        versions = found.get("supportedVersions")
        return found if isinstance(versions, list) and MODERN_VERSION in versions else None

    async def _initialize(self, channel: Handshaking) -> None:
        offer = {"protocolVersion": HANDSHAKE_VERSIONS[-1], "capabilities": _CAPABILITIES, "clientInfo": _CLIENT}
        greeting = await channel.request("initialize", offer)
        version = greeting.get("protocolVersion")
        # Tools have worked alike in every revision, and early servers name one from before the first.
        if not isinstance(version, str):
            raise DiagnosticError("server_start_failed", "its answer to the handshake names no protocol version.")
        self.protocol_version = version
        # Over HTTP such a server's stream opens beside the first listing, and so may miss a change just after it.
        if _announces_changes(greeting):
            resolve_future(self._listening, None)
        await channel.notify("notifications/initialized", {})

    async def _listen(self) -> None:
        loop, pause = asyncio.get_running_loop(), _LISTEN_SECONDS
        while not self.closed.done():
            began = loop.time()
            with suppress(RpcError, ToolError, ConnectionLostError):
                wanted = {"notifications": {"toolsListChanged": True}}
                await self.channel.request("subscriptions/listen", wanted | self._envelope)
            resolve_future(self._listening, None)
            pause = _LISTEN_SECONDS if loop.time() - began > pause else min(pause * 2, _LONGEST_RELISTEN_SECONDS)
            await asyncio.sleep(pause)

    def notified(self, method: str, params: Json) -> None:
        if method == "notifications/tools/list_changed":
            self.outdated()
        elif method == "notifications/subscriptions/acknowledged":
            self.stream_opened()

    def outdated(self) -> None:
        if self._tools_changed:
            self._tools_changed()

    def stream_opened(self) -> None:
        """Nothing is replayed, so a stream that begins after the listing may have missed a change."""
        if self._listening.done():
            self.outdated()
        resolve_future(self._listening, None)

    async def requested(self, method: str, params: Json) -> Json:
        if method == "ping":
            return {}
        if (call := _CALL.get()) and call in self._calls:
            return await self._answer(method, params, call.ask)
        # An old server does not say which call a question is about, and one user must not get another's.
        call, now = next(iter(self._calls), None), time.monotonic()
        possible = [*self._calls, *(each for each, until in self._given_up if now < until)]
        if call and all(map(call.same_caller, possible)):
            return await self._answer(method, params, call.ask)
        return await self._answer(method, params, None if possible else self._ask)

    def _give_up(self, call: Invocation) -> None:
        """The latest two callers are enough to keep: anybody differs from one of them."""
        others = [each for each in self._given_up if not call.same_caller(each[0])]
        self._given_up = [*others[-1:], (call, time.monotonic() + _LINGER_SECONDS)]

    async def _answer(self, method: Any, params: Any, ask: questions.Ask | None) -> Json:
        if method != "elicitation/create":
            raise RpcError(METHOD_NOT_FOUND, f"This client does not offer {method}.")
        return await questions.answer(self._server, params if isinstance(params, dict) else {}, ask)

    async def list_page(self, cursor: str | None) -> Mapping[str, Any]:
        return await self.channel.request("tools/list", ({} if cursor is None else {"cursor": cursor}) | self._envelope)

    async def call_tool(self, tool: Tool, invocation: Invocation) -> Json:
        params = first = {"name": tool.original_name, "arguments": invocation.arguments, **self._envelope}
        self._calls.add(invocation)
        outer = _CALL.set(invocation)
        try:
            for _ in range(_MOST_ROUNDS + 1):
                result = await self.channel.request("tools/call", params, invocation.progress, tool)
                if result.get("resultType") != "input_required":
                    return result
                params = first | await self._inputs(result, invocation)
        except asyncio.CancelledError:
            self._give_up(invocation)
            raise
        except ConnectionLostError as error:
            # Over HTTP one request may break while the session lasts.
            self._give_up(invocation)
            # After a first round the server has seen the call, even if this one was never sent.
            raise error if params is first else ConnectionLostError(str(error)) from None
        finally:
            self._calls.discard(invocation)
            _CALL.reset(outer)
        raise ToolError("execution", f"The server still wanted more input after {_MOST_ROUNDS} rounds.")

    async def _inputs(self, result: Json, invocation: Invocation) -> Json:
        inputs = {"requestState": result["requestState"]} if result.get("requestState") is not None else {}
        requests = result.get("inputRequests")
        if (
            not isinstance(requests, dict)
            or not all(isinstance(each, dict) for each in requests.values())
            or not requests
        ):
            await asyncio.sleep(_POLL_SECONDS)
            return inputs
        answers = {
            key: await self._answer(each.get("method"), each.get("params"), invocation.ask)
            for key, each in requests.items()
        }
        return inputs | {"inputResponses": answers}


def _announces_changes(greeting: Json) -> bool:
    match greeting:
        case {"capabilities": {"tools": {"listChanged": True}}}:
            return True
    return False
