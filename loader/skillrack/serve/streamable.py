"""MCP on Streamable HTTP, in both eras, with no table of sessions.

A session id encodes what the handshake agreed, so any replica can serve any request. It grants nothing: each request
is authenticated, and a client can declare any capabilities in any case.
"""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Mapping
from contextlib import aclosing, suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from skillrack.core.checkpoint.parse import parse_name
from skillrack.serve import changes, guard
from skillrack.serve.gateway import Gateway, run_batch
from skillrack.serve.guard import HttpError
from skillrack.serve.request import (
    ClientCapabilities,
    ClientRequest,
    ClientSession,
    caller_key,
    is_handshake,
    is_modern_request,
    is_request,
)
from skillrack.sources.mcp.protocol import elicitation, headers, jsonrpc
from skillrack.sources.mcp.protocol.errors import HEADER_MISMATCH, INVALID_REQUEST, METHOD_NOT_FOUND, RpcError
from skillrack.sources.mcp.protocol.versions import HANDSHAKE_VERSIONS
from skillrack.support.errors import sdk_problem
from skillrack.support.jsondata import JsonObject
from skillrack.view import View, scope_of

MODERN_SDK_PROBLEM = sdk_problem("protocol 2026-07-28 on HTTP")
if not MODERN_SDK_PROBLEM:
    from mcp.shared import inbound

_VERSIONS = "|".join(HANDSHAKE_VERSIONS)
_MODES = "|".join(elicitation.MODES)
_SESSION_ID = re.compile(rf"[0-9a-f]{{32}}\.(?P<version>{_VERSIONS})(?P<modes>(?:\.(?:{_MODES})){{0,2}})")

T = TypeVar("T")

# A silent stream gets a ping this often, which is well below the idle timeouts of proxies.
PING_SECONDS = 15
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


class _Reply:
    """The response to one POST: plain JSON, or a stream if something must be sent ahead of the result."""

    def __init__(self, http: Request, send: Send) -> None:
        self.can_stream = _accepts_streams(http)
        self._http = http
        self._send = send
        self._streaming = False
        self._lock = asyncio.Lock()

    async def keep_alive(self, work: Awaitable[T], on_disconnect: Callable[[], None] | None) -> T:
        """Await `work`. Meanwhile send pings, and call `on_disconnect` if the client closes the connection."""
        watcher = asyncio.create_task(self._watch(on_disconnect))
        try:
            return await work
        finally:
            # The lock keeps the watcher from being cancelled in the middle of a ping.
            async with self._lock:
                watcher.cancel()

    async def send_ahead(self, message: JsonObject) -> None:
        await self._stream(_sse_event(jsonrpc.encode_message(message)))

    async def finish(self, body: bytes | None, status: int = 200, headers: Mapping[str, str] | None = None) -> None:
        """End the response. Without a body, as for a cancelled request, it is an empty stream."""
        if body is None or self._streaming:
            await self._stream(_sse_event(body) if body else b"", more=False)
        else:
            await Response(body, status, headers, "application/json")(self._http.scope, self._http.receive, self._send)

    async def _stream(self, data: bytes, *, more: bool = True) -> None:
        async with self._lock:
            # An ASGI server may raise this when the client has disconnected, which `_watch` handles.
            with suppress(OSError):
                if not self._streaming:
                    self._streaming = True
                    await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def _watch(self, on_disconnect: Callable[[], None] | None) -> None:
        while not await guard.wait_for_disconnect(self._http, PING_SECONDS):
            if self.can_stream:
                await self._stream(b": ping\n\n")
        if on_disconnect:
            on_disconnect()


class StreamableHttp:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        # A session exists only while it has a running request, a stream or a subscription.
        self._sessions: WeakValueDictionary[tuple[str, Hashable], ClientSession] = WeakValueDictionary()

    async def get(self, http: Request, view: View, send: Send) -> None:
        if _has_modern_header(http):
            raise HttpError(405, f"To be notified of changes, POST {changes.LISTEN}.", {"Allow": "POST"})
        _session_capabilities(http)  # This refuses a malformed session id.
        with changes.watching(view, self._session(http, view).subscriptions) as notifications:
            await _stream_notifications(http, notifications, send)

    async def post(self, http: Request, view: View, send: Send) -> None:
        body = await guard.read_body(http)
        id = None
        try:
            message = jsonrpc.parse_message(body)
            if isinstance(message, list):
                await self._post_batch(http, message, view, send)
            elif is_request(message):
                id = message["id"]
                await self._post_request(http, message, view, send)
            else:
                self._session(http, view).receive(message)
                await Response(status_code=202)(http.scope, http.receive, send)
        except RpcError as error:
            await _Reply(http, send).finish(jsonrpc.encode_message(jsonrpc.error_response(id, error)), 400)

    async def _post_request(self, http: Request, message: JsonObject, view: View, send: Send) -> None:
        client = _capabilities(http, message, view)
        reply = _Reply(http, send)
        request = _client_request(http, message, client, view, self._session(http, view), reply)
        if client.modern and request.method == changes.LISTEN:
            async with aclosing(changes.subscription(request)) as notifications:
                await _stream_notifications(http, notifications, send)
            return
        # From 2026 on, a client cancels by closing the connection. In earlier versions, that does not cancel.
        on_disconnect = request.cancel if client.modern else request.end_questions
        response = await reply.keep_alive(self._gateway.respond(request), on_disconnect)
        if response and is_handshake(message) and "result" in response:
            agreed = ClientCapabilities.from_handshake(request.params)
            session_id = ".".join((secrets.token_hex(16), agreed.version, *agreed.elicitation_modes))
            await reply.finish(jsonrpc.encode_message(response), headers={headers.SESSION_ID: session_id})
        else:
            is_unknown = client.modern and response and response.get("error", {}).get("code") == METHOD_NOT_FOUND
            await reply.finish(jsonrpc.encode_message(response) if response else None, 404 if is_unknown else 200)

    async def _post_batch(self, http: Request, batch: list[Any], view: View, send: Send) -> None:
        client = _session_capabilities(http)
        session = self._session(http, view)
        reply = _Reply(http, send)

        async def handle(message: JsonObject) -> JsonObject | None:
            if not is_request(message):
                session.receive(message)
                return None
            return await self._gateway.respond(_client_request(http, message, client, view, session, reply))

        responses = await reply.keep_alive(run_batch(batch, client, handle), None)
        if responses or any(map(is_request, batch)):
            await reply.finish(responses)
        else:
            await Response(status_code=202)(http.scope, http.receive, send)

    def _session(self, http: Request, view: View) -> ClientSession:
        session_id = http.headers.get(headers.SESSION_ID)
        if not session_id:
            return ClientSession()
        return self._sessions.setdefault((session_id, caller_key(view)), ClientSession())


def _client_request(
    http: Request, message: JsonObject, client: ClientCapabilities, view: View, session: ClientSession, reply: _Reply
) -> ClientRequest:
    send = reply.send_ahead if reply.can_stream else None
    if send is None and not client.modern:
        # Before 2026, a question needs a stream.
        client = ClientCapabilities(client.version)
    return ClientRequest(message, client, view, session, send, guard.REPEAT_HEADER in http.headers)


def _has_modern_header(http: Request) -> bool:
    """An unknown version counts as modern, so that the client is told which versions are supported."""
    version = http.headers.get(headers.VERSION)
    return version is not None and version not in HANDSHAKE_VERSIONS


def _capabilities(http: Request, message: JsonObject, view: View) -> ClientCapabilities:
    """Return what the client of this request has declared. Raises RpcError or HttpError."""
    if is_handshake(message):
        return ClientCapabilities()
    if not _has_modern_header(http) and not is_modern_request(message):
        return _session_capabilities(http)
    if MODERN_SDK_PROBLEM:
        # A server from before 2026 responds in this way too, so a client falls back to the handshake.
        raise RpcError(INVALID_REQUEST, " ".join(MODERN_SDK_PROBLEM))
    _check_routing_headers(http, message, view)
    return ClientCapabilities.from_envelope(message["params"])


def _session_capabilities(http: Request) -> ClientCapabilities:
    session_id = http.headers.get(headers.SESSION_ID)
    if session_id is None:
        version = http.headers.get(headers.VERSION)
        return ClientCapabilities(version) if version else ClientCapabilities()
    match = _SESSION_ID.fullmatch(session_id)
    if match is None:
        raise HttpError(404, "This session is not known. Initialize a new one.")
    return ClientCapabilities(match["version"], tuple(match["modes"].split(".")[1:]))


async def _stream_notifications(http: Request, notifications: AsyncIterator[JsonObject], send: Send) -> None:
    """EventSourceResponse ends the stream when uvicorn stops. A host's own uvicorn would otherwise wait for ever."""
    if not _accepts_streams(http):
        raise HttpError(406, "The response is a stream. Send the header Accept: text/event-stream.")
    events = (_sse_event(jsonrpc.encode_message(notification)) async for notification in notifications)
    await EventSourceResponse(events, ping=PING_SECONDS)(http.scope, http.receive, send)


def _check_routing_headers(http: Request, message: JsonObject, view: View) -> None:
    """Raise RpcError unless the request has an envelope, and the headers that repeat parts of its body agree with it.

    A proxy may have routed or authorized the request by those headers.
    """
    if duplicate := inbound.find_duplicated_routing_header(http.headers.items()):
        raise RpcError(HEADER_MISMATCH, f"The header {duplicate} appears more than once.")
    _raise_if_rejected(inbound.classify_inbound_request(message, headers=http.headers))
    match message:
        case {"method": "tools/call", "params": {"name": str(name)} as params}:
            if tool := view.get(parse_name(scope_of(view), name)):
                arguments = params.get("arguments") or {}
                _raise_if_rejected(inbound.validate_mcp_param_headers(tool.input_schema, arguments, http.headers))


def _raise_if_rejected(outcome: object) -> None:
    if isinstance(outcome, inbound.InboundLadderRejection):
        raise RpcError(outcome.code, outcome.message, outcome.data)


def _accepts_streams(http: Request) -> bool:
    return "text/event-stream" in http.headers.get("accept", "")


def _sse_event(data: bytes) -> bytes:
    return b"event: message\ndata: %b\n\n" % data
