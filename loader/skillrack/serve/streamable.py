"""MCP on Streamable HTTP, in both eras, with no table of sessions.

A session id spells out what the handshake agreed, so any replica can serve any request. It grants nothing: each request
is authenticated, and a client may claim what it likes of itself in any case.
"""

import re
import secrets
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import lru_cache
from weakref import WeakValueDictionary

from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import (
    ERROR_CODE_HTTP_STATUS,
    MCP_PROTOCOL_VERSION_HEADER,
    find_duplicated_routing_header,
    validate_mcp_param_headers,
    x_mcp_header_map,
)
from mcp_types import HEADER_MISMATCH, METHOD_NOT_FOUND
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from skillrack.serve import changes, guard, reply, wire
from skillrack.serve.exchange import MODES, Exchange, Peer, Terms, has_envelope
from skillrack.serve.gateway import Gateway
from skillrack.serve.guard import RefusedError
from skillrack.serve.reply import Reply
from skillrack.serve.wire import Json
from skillrack.types.context import Context
from skillrack.types.tool import Tool
from skillrack.view import View

_SESSION_HEADER = "mcp-session-id"
_SESSION = re.compile(rf"[0-9a-f]{{32}}\.({'|'.join(HANDSHAKE_PROTOCOL_VERSIONS)})((?:\.(?:{'|'.join(MODES)})){{0,2}})")


class Streamable:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        # A session's entry lasts only while one of its requests runs.
        self._peers: WeakValueDictionary[tuple[str, str | None], Peer] = WeakValueDictionary()

    async def get(self, request: Request, view: View, context: Context, send: Send) -> None:
        if _is_stateless(request):
            raise RefusedError(405, f"To hear of changes, POST {changes.LISTEN}.", {"Allow": "POST"})
        _session_terms(request)
        await _standing_stream(request, changes.notices(view), send)

    async def post(self, request: Request, view: View, context: Context, send: Send) -> None:
        raw = await guard.body(request)
        message: Json = {}
        try:
            message = wire.read(raw)
            if "method" not in message or "id" not in message:
                self._peer(request, context).hear(message)
                await Response(status_code=202)(request.scope, request.receive, send)
                return
            terms = _terms(request, message, view)
            repeated = guard.REPEAT_HEADER in request.headers
            exchange = Exchange(message, terms, view, self._peer(request, context), None, context, repeated)
            notices = changes.listen(exchange) if message["method"] == changes.LISTEN and terms.stateless else None
        except MCPError as error:
            failure = wire.write(wire.failure(message.get("id"), error))
            await reply.send_json(send, ERROR_CODE_HTTP_STATUS.get(error.error.code, 400), failure)
        else:
            await (_standing_stream(request, notices, send) if notices else self._answer(request, exchange, send))

    def _peer(self, request: Request, context: Context) -> Peer:
        session = request.headers.get(_SESSION_HEADER)
        return self._peers.setdefault((session, context.user_id), Peer()) if session else Peer()

    async def _answer(self, request: Request, exchange: Exchange, send: Send) -> None:
        stateless, may_stream = exchange.terms.stateless, _takes_streams(request)
        answer = Reply(request.receive, send, may_stream=may_stream)
        if may_stream:
            exchange.send = answer.ahead
        elif not stateless:
            exchange.terms = Terms(exchange.terms.version)
        # From 2026 on, closing the connection is how a client cancels. Before, it must not be read so.
        answer.watch(exchange.cancel if stateless else lambda: None)
        try:
            response = await self._gateway.answer(exchange)
        finally:
            await answer.stop_watching()
        unknown = stateless and response and response.get("error", {}).get("code") == METHOD_NOT_FOUND
        agreed = Terms.of_handshake(exchange.message, response)
        session = agreed and {_SESSION_HEADER: ".".join((secrets.token_hex(16), agreed.version, *agreed.modes))}
        await answer.finish(response, 404 if unknown else 200, session or None)


def _is_stateless(request: Request) -> bool:
    """A version that is not known counts, so that the client is told which ones are."""
    version = request.headers.get(MCP_PROTOCOL_VERSION_HEADER)
    return version is not None and version not in HANDSHAKE_PROTOCOL_VERSIONS


def _takes_streams(request: Request) -> bool:
    return "text/event-stream" in request.headers.get("accept", "")


def _terms(request: Request, message: Json, view: View) -> Terms:
    """Raises MCPError or RefusedError."""
    if message["method"] == "initialize":
        return Terms()
    if not _is_stateless(request) and not has_envelope(message):
        return _session_terms(request)
    # A proxy may have routed or authorised by these headers, so they must agree with the body.
    if repeated := find_duplicated_routing_header(request.headers.items()):
        raise MCPError(HEADER_MISMATCH, f"The header {repeated} stands more than once.")
    terms = Terms.of_envelope(message, request.headers)
    match message:
        case {"method": "tools/call", "params": {"name": str(name), "arguments": dict(arguments)}}:
            tool = view.get(name)
            if (
                tool
                and _has_header_fields(tool)
                and (fault := validate_mcp_param_headers(tool.input_schema, arguments, request.headers))
            ):
                raise MCPError(fault.code, fault.message)
    return terms


@lru_cache(maxsize=1024)
def _has_header_fields(tool: Tool) -> bool:
    """Hardly any tool has, and finding out walks its whole schema."""
    return bool(x_mcp_header_map(tool.input_schema))


def _session_terms(request: Request) -> Terms:
    session = request.headers.get(_SESSION_HEADER)
    if session is None:
        version = request.headers.get(MCP_PROTOCOL_VERSION_HEADER)
        return Terms(version) if version else Terms()
    if (found := _SESSION.fullmatch(session)) is None:
        raise RefusedError(404, "This session is not known. Initialize a new one.")
    return Terms(found[1], tuple(found[2].split(".")[1:]))


async def _standing_stream(request: Request, notices: AsyncGenerator[Json], send: Send) -> None:
    """This kind of response ends when uvicorn is told to stop, even a host's own, which would else wait for ever."""
    if not _takes_streams(request):
        raise RefusedError(406, "The answer is a stream. Send the header Accept: text/event-stream.")

    async def events() -> AsyncIterator[bytes]:
        async for notice in notices:
            yield reply.event(notice)

    async with aclosing(notices):
        await EventSourceResponse(events(), ping=reply.PING_SECONDS)(request.scope, request.receive, send)
