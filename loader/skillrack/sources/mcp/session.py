"""One MCP session over a transport, in either era of the protocol."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from skillrack.protocol import headers, requests, versions
from skillrack.protocol.errors import METHOD_NOT_FOUND, RpcError
from skillrack.protocol.versions import HANDSHAKE_VERSIONS, MODERN_VERSION
from skillrack.runtime.threads import resolve_future
from skillrack.sources.mcp import questions
from skillrack.sources.mcp.connection import ConnectionLostError, NotSentError, Transport
from skillrack.types.binding import Invocation
from skillrack.types.diagnostic import DiagnosticError
from skillrack.types.errors import ToolError
from skillrack.types.jsondata import JsonObject
from skillrack.types.tool import Tool
from skillrack.types.version import __version__

_CLIENT = {"name": "skillrack", "version": __version__}
_CAPABILITIES: JsonObject = {"elicitation": {"form": {}, "url": {}}}
_ENVELOPE = versions.envelope(_CLIENT, _CAPABILITIES)

_LISTEN_SECONDS = 1.0
_LONGEST_RELISTEN_SECONDS = 60.0
# As in the SDKs: rounds of questions for one call, and the pause when a server only asks to be called again.
_MOST_ROUNDS = 10
_POLL_SECONDS = 0.25
# A server may work on at a call that was given up, and never says when it has stopped.
_LINGER_SECONDS = 60.0


class Session:
    """The Session for a transport, and that transport's Peer."""

    transport: Transport

    def __init__(self, server: str, tools_changed: Callable[[], None] | None, ask: questions.Ask | None) -> None:
        """`ask` takes the questions that belong to no one call. A user's own session has neither of the two."""
        self.check_schema: Callable[[JsonObject], str | None] | None = None
        self.protocol_version: str | None = None
        self.pid: int | None = None
        self.probe_was_answered = False
        self._server = server
        self._tools_changed = tools_changed
        self._ask = ask
        self._envelope: JsonObject = {}
        self._calls: dict[int | None, tuple[Invocation, Tool]] = {}
        self._tokens = requests.random_ids()
        self._given_up: list[tuple[Invocation, float]] = []
        self._listening: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._listener: asyncio.Task[None] | None = None

    @property
    def closed(self) -> asyncio.Future[str]:
        return self.transport.closed

    async def open(self, transport: Transport, *, probe_seconds: float | None) -> None:
        """Discovery comes first: a new server that is greeted the old way sends no word of changed tools."""
        self.transport = transport
        discovery = asyncio.ensure_future(self._discover()) if probe_seconds else None
        try:
            if discovery:
                await asyncio.wait([discovery], timeout=probe_seconds)
            found = discovery.result() if discovery and discovery.done() else None
            if found is None:
                try:
                    await self._initialize(transport)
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

    async def _discover(self) -> JsonObject | None:
        try:
            found = await self.transport.request("server/discover", {"_meta": _ENVELOPE})
        except (RpcError, ToolError, ConnectionLostError) as error:
            # Over HTTP an old server may fail this one request in any way, and still be there.
            if isinstance(error, NotSentError) or self.closed.done():
                raise
            found = {}
        self.probe_was_answered = True
        versions = found.get("supportedVersions")
        return found if isinstance(versions, list) and MODERN_VERSION in versions else None

    async def _initialize(self, transport: Transport) -> None:
        offer = {"protocolVersion": HANDSHAKE_VERSIONS[-1], "capabilities": _CAPABILITIES, "clientInfo": _CLIENT}
        greeting = await transport.request("initialize", offer)
        version = greeting.get("protocolVersion")
        # Tools have worked alike in every revision, and early servers name one from before the first.
        if not isinstance(version, str):
            raise DiagnosticError("server_start_failed", "its answer to the handshake names no protocol version.")
        self.protocol_version = version
        # Over HTTP such a server's stream opens beside the first listing, and so may miss a change just after it.
        if _announces_changes(greeting):
            resolve_future(self._listening, None)
        await transport.notify("notifications/initialized", {})

    async def _listen(self) -> None:
        loop, pause = asyncio.get_running_loop(), _LISTEN_SECONDS
        while not self.closed.done():
            began = loop.time()
            with suppress(RpcError, ToolError, ConnectionLostError):
                wanted = {"notifications": {"toolsListChanged": True}}
                await self.transport.request("subscriptions/listen", wanted | self._envelope)
            resolve_future(self._listening, None)
            pause = _LISTEN_SECONDS if loop.time() - began > pause else min(pause * 2, _LONGEST_RELISTEN_SECONDS)
            await asyncio.sleep(pause)

    def http_headers(self, method: str, params: JsonObject) -> dict[str, str]:
        if not versions.has_envelope(params):
            return {headers.VERSION: self.protocol_version} if self.protocol_version else {}
        call = self._calls.get(params["_meta"].get("progressToken"))
        param_headers = headers.find_param_headers(call[1].input_schema) if call else None
        return {headers.VERSION: MODERN_VERSION} | headers.routing_headers(method, params, param_headers)

    def user_id(self, params: JsonObject) -> str | None:
        call = self._calls.get(requests.normalize_id(requests.progress_token(params)))
        return call[0].context.user_id if call else None

    def connection_interrupted(self) -> None:
        self.outdated()

    def handle_notification(self, method: str, params: JsonObject) -> None:
        if method == requests.PROGRESS:
            call = self._calls.get(requests.normalize_id(params.get("progressToken")))
            if call and (progress := requests.parse_progress(params)):
                call[0].progress(*progress)
        elif method == "notifications/tools/list_changed":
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

    async def handle_request(self, method: str, params: JsonObject, related: JsonObject | None = None) -> JsonObject:
        if method == "ping":
            return {}
        if related and (known := self._calls.get(requests.normalize_id(requests.progress_token(related)))):
            return await self._answer(method, params, known[0].ask)
        running = [each for each, _ in self._calls.values()]
        # An old server does not say which call a question is about, and one user must not get another's.
        call, now = next(iter(running), None), time.monotonic()
        possible = [*running, *(each for each, until in self._given_up if now < until)]
        if call and all(map(call.same_caller, possible)):
            return await self._answer(method, params, call.ask)
        return await self._answer(method, params, None if possible else self._ask)

    def _give_up(self, call: Invocation) -> None:
        """The latest two callers are enough to keep: anybody differs from one of them."""
        others = [each for each in self._given_up if not call.same_caller(each[0])]
        self._given_up = [*others[-1:], (call, time.monotonic() + _LINGER_SECONDS)]

    async def _answer(self, method: Any, params: Any, ask: questions.Ask | None) -> JsonObject:
        if method != "elicitation/create":
            raise RpcError(METHOD_NOT_FOUND, f"This client does not offer {method}.")
        return await questions.answer(self._server, params if isinstance(params, dict) else {}, ask)

    async def list_page(self, cursor: str | None) -> Mapping[str, Any]:
        return await self.transport.request(
            "tools/list", ({} if cursor is None else {"cursor": cursor}) | self._envelope
        )

    async def call_tool(self, tool: Tool, invocation: Invocation) -> JsonObject:
        token = next(self._tokens)
        meta = self._envelope.get("_meta", {}) | {"progressToken": token}
        params = first = {"name": tool.original_name, "arguments": invocation.arguments, "_meta": meta}
        self._calls[token] = invocation, tool
        try:
            for _ in range(_MOST_ROUNDS + 1):
                result = await self.transport.request("tools/call", params)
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
            del self._calls[token]
        raise ToolError("execution", f"The server still wanted more input after {_MOST_ROUNDS} rounds.")

    async def _inputs(self, result: JsonObject, invocation: Invocation) -> JsonObject:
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


def _announces_changes(greeting: JsonObject) -> bool:
    match greeting:
        case {"capabilities": {"tools": {"listChanged": True}}}:
            return True
    return False
