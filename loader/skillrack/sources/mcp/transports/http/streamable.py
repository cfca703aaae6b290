"""The Streamable HTTP transport, with sessions and resumable streams up to 2025, and without them from 2026 on."""

import asyncio
from contextlib import suppress
from json import JSONDecodeError

from aiohttp import ClientResponse

from skillrack.sources.mcp.protocol import jsonrpc, versions
from skillrack.sources.mcp.protocol.headers import SESSION_ID, VERSION, routing_headers
from skillrack.sources.mcp.session import Session
from skillrack.sources.mcp.transport_base import ConnectionLostError, unreadable_response
from skillrack.sources.mcp.transports.framing import Event, EventParser
from skillrack.sources.mcp.transports.http.endpoint import Endpoint
from skillrack.sources.mcp.transports.http.network import EVENT_STREAM, is_event_stream, read_start
from skillrack.sources.mcp.transports.http.refusal import Refusal
from skillrack.sources.mcp.transports.http.transport import SEND_ERRORS, SESSION_EXPIRED, HttpTransport
from skillrack.support.backoff import Backoff
from skillrack.support.errors import ToolError
from skillrack.support.jsondata import JsonObject

_POST_HEADERS = {"accept": f"application/json, {EVENT_STREAM}", "content-type": "application/json"}
# The delay before a stream is opened again, unless the server names one. The minimum prevents a busy loop.
_RECONNECT_SECONDS = 1.0
_MIN_RECONNECT_SECONDS = 0.05
_MAX_RECONNECT_SECONDS = 60.0
# As in the SDKs, a call whose stream cannot be resumed this many times in a row is lost.
_MAX_RESUME_FAILURES = 2
# No call waits for the stream of notifications, so no call's timeout would end a request for it that hangs.
_OPEN_STREAM_SECONDS = 30.0
# Ending the session is a courtesy, which must not hold up the host's exit.
_DELETE_SECONDS = 1.0
# What a server that has no stream for notifications answers to a GET. The specification says 405.
_NO_STREAM = (400, 404, 405, 406, 501)


class StreamableHttpTransport(HttpTransport):
    def __init__(self, session: Session, endpoint: Endpoint) -> None:
        super().__init__(session, endpoint)
        self.last_status = 0
        """The status of the latest POST, which tells whether to try the older transport."""
        self._session_id: str | None = None

    async def confirm_handshake(self) -> None:
        await super().confirm_handshake()
        if self._session_id:
            self._spawn(self._listen(), self._background_tasks)

    async def close(self) -> None:
        has_session = self._session_id and not self.closed.done()
        await super().close()
        if has_session:
            with suppress(*SEND_ERRORS):
                async with asyncio.timeout(_DELETE_SECONDS):
                    response = await self._send("DELETE", self._endpoint.url, self._headers())
                    if not isinstance(response, Refusal):
                        response.release()

    def _headers(self) -> dict[str, str]:
        """Return the headers that name the session and its version, once they are known."""
        headers = {VERSION: self._session.protocol_version} if self._session.protocol_version else {}
        return headers | {SESSION_ID: self._session_id} if self._session_id else headers

    # Requests

    async def _post(self, method: str, params: JsonObject, body: bytes) -> ClientResponse:
        headers = self._headers() | _POST_HEADERS
        if versions.has_envelope(params):
            call = self._session.call_of(params)
            headers |= routing_headers(method, params, call.param_headers if call else None)
            headers[VERSION] = versions.MODERN_VERSION
        response = await self._send("POST", self._endpoint.url, headers, body)
        self.last_status = response.status
        if isinstance(response, Refusal):
            raise self._refused(response, has_session=SESSION_ID in headers)
        if method == "initialize":
            self._session_id = response.headers.get(SESSION_ID)
        return response

    async def _read_response(self, response: ClientResponse, id: int, params: JsonObject) -> None:
        try:
            if is_event_stream(response):
                await self._read_stream(response, id, params)
                return
            body = await read_start(response, self._size_limit.size + 1)
            if len(body) > self._size_limit.size:
                raise unreadable_response(self._size_limit.too_large)
            self._receive(id, params, body)
        except JSONDecodeError:
            pass
        except ValueError as error:
            raise unreadable_response(str(error)) from None
        if id in self._pending:
            raise ToolError("invalid_output", "The server's response is not a JSON-RPC response to the request.")

    def _receive(self, id: int, params: JsonObject, data: bytes) -> None:
        for message in jsonrpc.parse_server_messages(data, self._size_limit):
            # A server that could not read a request answers with a null id.
            if "method" not in message and message.get("id") is None:
                message["id"] = id
            self._dispatcher.receive(message, params)

    async def _read_stream(self, response: ClientResponse, id: int, params: JsonObject) -> None:
        """Read a request's stream, and resume it for as long as the response is missing."""

        def handle(event: Event) -> None:
            if event.type == b"message":
                self._receive(id, params, event.data)

        parser = EventParser(self._size_limit)
        while True:
            reason = "it ended the stream without a response"
            try:
                await self._read_events(response, parser, handle)
            except ConnectionLostError as error:
                reason = str(error)
            if id not in self._pending:
                return
            if parser.last_id is None or versions.has_envelope(params):
                raise ConnectionLostError(reason)
            response = await self._resume(parser)

    async def _resume(self, parser: EventParser) -> ClientResponse:
        """Reopen a request's stream. The server has the request by now, so this never raises NotSentError."""
        for _ in range(_MAX_RESUME_FAILURES):
            await asyncio.sleep(_reconnect_delay(parser))
            with suppress(*SEND_ERRORS):
                response = await self._open_stream(self._headers(), parser.last_id)
                if not isinstance(response, Refusal):
                    return response
        raise ConnectionLostError("its response stream broke and could not be resumed")

    # The stream for messages that belong to no request

    async def _listen(self) -> None:
        parser = EventParser(self._size_limit)
        was_open = False
        backoff = Backoff(_RECONNECT_SECONDS, _MAX_RECONNECT_SECONDS)
        while not self.closed.done():
            delay = backoff.next_delay()
            try:
                async with asyncio.timeout(_OPEN_STREAM_SECONDS):
                    response = await self._open_stream(self._headers(), parser.last_id)
                if not isinstance(response, Refusal):
                    was_open = True
                    backoff.reset()
                    delay = 0
                    await self._read_shared_stream(response, parser)
                elif not was_open and (response.status in _NO_STREAM or response.status < 300):
                    return
                elif response.is_unknown_session:
                    self._disconnect(SESSION_EXPIRED)
                elif response.retry_after:
                    delay = response.retry_after
                else:
                    # The server may no longer have the events after that id. Opening the stream lists the tools again.
                    parser.last_id = None
            except SEND_ERRORS:
                pass
            except ValueError as error:
                self._disconnect(f"a message from it {error}")
            await asyncio.sleep(max(delay, _reconnect_delay(parser)))

    async def _read_shared_stream(self, response: ClientResponse, parser: EventParser) -> None:
        self._session.stream_changed(is_open=True)
        try:
            await self._read_events(response, parser, self._receive_shared)
        finally:
            self._session.stream_changed(is_open=False)


def _reconnect_delay(parser: EventParser) -> float:
    return _RECONNECT_SECONDS if parser.retry_seconds is None else max(parser.retry_seconds, _MIN_RECONNECT_SECONDS)
