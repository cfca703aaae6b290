"""The HTTP client under the SDK's transports.

The rule for sending a call again needs to know whether the server may have acted on it, and a message for the user
needs the status. The transports keep both to themselves, and one of them dies of any error. So faults are judged here,
and go straight to the request's caller; the SDK is told that all went well.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any

import anyio
import httpx2
from mcp.client.oauth import OAuthError
from mcp.client.streamable_http import MCP_SESSION_ID
from mcp.shared.exceptions import SessionNotFoundError

from skillrack.protocol.errors import INVALID_PARAMS, RpcError
from skillrack.sources.mcp.connection import (
    TOO_LARGE,
    ConnectionLostError,
    NotSentError,
    request_too_large,
    unreadable_response,
)
from skillrack.sources.mcp.transports.http import body
from skillrack.sources.mcp.transports.http.exchange import CURRENT, Exchange
from skillrack.sources.mcp.transports.sdk_connection import SdkConnection
from skillrack.types import limits
from skillrack.types.errors import ToolError
from skillrack.types.version import __version__

# Calls have a timeout of their own, and a stream may rightly be silent for hours.
_TIMEOUT = httpx2.Timeout(None, connect=15)
# The SDK sends a notification or an answer before anything else, so one that hangs would hold up every call.
_NOTICE_SECONDS = 10.0
_GOODBYE_SECONDS = 1.0
_ERROR_BYTES = 64 * limits.KIB
# A server that has forgotten a session should answer 404. Those on the TypeScript SDK mostly answer 400, with this.
_NO_SESSION = re.compile(rb"session[ _-]?id|server not initialized", re.I)
_UNREACHED = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)
_FORGOTTEN = "it has forgotten our session"


class StatusError(ToolError):
    """The server refused a request, with an HTTP status and nothing more."""

    def __init__(self, status: int) -> None:
        code, hint = "unavailable", None
        if status == httpx2.codes.FORBIDDEN:
            code, hint = "denied", "Check what its credentials permit."
        elif status == httpx2.codes.TOO_MANY_REQUESTS:
            hint = "Try again later."
        super().__init__(code, f"The server answered {_named(status)}.", {"status": status}, hint)


def _named(status: int) -> str:
    return f"HTTP {status} {httpx2.codes.get_reason_phrase(status)}".strip()


def network_fault(error: Exception) -> str:
    # The text of any other error may quote a header.
    if isinstance(error, _UNREACHED):
        return f"it could not be reached ({str(error) or 'no answer'})"
    return f"the connection broke ({type(error).__name__})"


class Wire(httpx2.AsyncClient):
    """Made in a thread, as that loads the certificates."""

    channel: SdkConnection
    """Told when the connection as a whole is gone."""
    stream_opened: Callable[[], None]

    def __init__(
        self,
        headers: Mapping[str, str],
        auth: httpx2.Auth | None,
        unauthorized: Callable[[OAuthError | None], Exception],
        *,
        sse: bool,
    ) -> None:
        # No cap on connections here: an answer to a server's question must not wait behind the calls that wait for it.
        pool = httpx2.Limits(max_connections=None, max_keepalive_connections=20)
        super().__init__(headers={"user-agent": f"skillrack/{__version__}"}, auth=auth, timeout=_TIMEOUT, limits=pool)
        self.headers.update(headers)
        self.over_sse = sse
        self.last_status = 0
        self.unauthorized = unauthorized
        self._had_stream = False

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        response = None
        if exchange := CURRENT.get():
            if self.channel.closed.done():
                exchange.end(exchange.lost(self.channel.closed.result()))
            if not exchange.over:
                with exchange.lasting():
                    response = await self._for_a_caller(exchange, request, options)
        elif request.method == "GET":
            return await self._stream(request, options)
        else:
            response = await self._notice(request, options)
        return response or httpx2.Response(httpx2.codes.ACCEPTED, request=request)

    async def _for_a_caller(self, exchange: Exchange, request: httpx2.Request, options: Any) -> httpx2.Response | None:
        """The request itself, or a GET that takes up its answer's stream where that broke off."""
        if is_post := request.method == "POST":
            if int(request.headers["content-length"]) > limits.MESSAGE_BYTES:
                exchange.end(request_too_large())
                return None
            request.extensions["trace"] = exchange.trace
        try:
            response = await super().send(request, **options)
            self.last_status = response.status_code
            if response.is_success or response.next_request:
                # The SDK follows a redirect that keeps the method and the origin, and refuses any other.
                exchange.sent = response.is_success or not is_post
                return body.guarded(response, exchange, partial(exchange.end, unreadable_response(TOO_LARGE)))
            text = await _start_of(response)
        except OAuthError as error:
            exchange.end(self.unauthorized(error) if is_post else exchange.lost("its login has run out"))
        except SessionNotFoundError:
            self.channel.lose(ConnectionLostError(_FORGOTTEN))
            exchange.end(NotSentError(_FORGOTTEN))
        except (httpx2.RequestError, OSError) as error:
            self._broke(error)
            exchange.end(exchange.lost(network_fault(error)))
        else:
            failure = self._judge(request, response.status_code, text)
            exchange.end(failure if is_post else exchange.lost(f"it answered {_named(response.status_code)}"))
        return None

    def _judge(self, request: httpx2.Request, status: int, text: bytes) -> Exception:
        if status == httpx2.codes.UNAUTHORIZED:
            return self.unauthorized(None)
        if self._forgot(request, status, text):
            self.channel.lose(ConnectionLostError(_FORGOTTEN))
            if not _is_the_calls_own(text):
                return NotSentError(_FORGOTTEN)
        if status not in (403, 429) and (error := _rpc_error(text)):
            return error
        # A proxy answers so both for a server that is down, and for one that died or stalled during the call.
        return ConnectionLostError(f"it answered {_named(status)}") if status >= 500 else StatusError(status)

    def _forgot(self, request: httpx2.Request, status: int, text: bytes) -> bool:
        has_session = MCP_SESSION_ID in request.headers or (self.over_sse and request.method == "POST")
        says_so = status == 400 and bool(_NO_SESSION.search(text)) and not _is_the_calls_own(text)
        return has_session and (status == 404 or says_so)

    def _broke(self, error: Exception) -> None:
        # Any other fault may be one socket's alone, and calls on the others go on.
        if isinstance(error, _UNREACHED):
            self.channel.lose(ConnectionLostError(network_fault(error)))

    async def _stream(self, request: httpx2.Request, options: Any) -> httpx2.Response:
        """The stream on which an old server speaks of its own accord. The SDK opens it again when it ends."""
        try:
            response = await super().send(request, **options)
        except httpx2.RequestError as error:
            self._broke(error)
            raise
        if response.is_error:
            status, text = response.status_code, await _start_of(response)
            if self.over_sse:
                self.channel.lose(self._judge(request, status, text))
            # A server that offers no such stream may answer 404 as well.
            elif self._had_stream and self._forgot(request, status, text):
                self.channel.lose(ConnectionLostError(_FORGOTTEN))
            return httpx2.Response(status, request=request)
        if response.is_success:
            self._had_stream = True
            self.stream_opened()
        return body.guarded(
            response, None, partial(self.channel.lose, ConnectionLostError(f"a message of its {TOO_LARGE}"))
        )

    async def _notice(self, request: httpx2.Request, options: Any) -> httpx2.Response | None:
        """A notification, an answer to the server, or the end of the session. Nobody waits to hear how it went."""
        with anyio.move_on_after(_GOODBYE_SECONDS if request.method == "DELETE" else _NOTICE_SECONDS):
            try:
                response = await super().send(request, **options)
                if response.next_request:
                    return body.guarded(response, None, lambda: None)
                await _start_of(response)
            except Exception as error:
                self._broke(error)
        return None


async def _start_of(response: httpx2.Response) -> bytes:
    text = b""
    async with aclosing(response.aiter_bytes()) as chunks:
        async for chunk in chunks:
            text += chunk
            if len(text) > _ERROR_BYTES:
                break
    return text


def _parsed(text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _rpc_error(text: bytes) -> RpcError | None:
    match _parsed(text):
        case {"jsonrpc": "2.0", "error": dict(error)}:
            return RpcError(error.get("code"), error.get("message"), error.get("data"))
    return None


def _is_the_calls_own(text: bytes) -> bool:
    """Some servers give a tool's error a status to match. That call may have run, and must not be sent again."""
    match _parsed(text):
        case {"jsonrpc": "2.0", "id": int(), "error": dict(error)}:
            return error.get("code") == INVALID_PARAMS or not (b"session" in text.lower() or _NO_SESSION.search(text))
    return False
