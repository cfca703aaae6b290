"""The HTTP+SSE transport of 2024: one stream carries all of the server's messages, and names the URL for ours."""

import asyncio
from contextlib import suppress
from typing import Any

from aiohttp import ClientResponse
from yarl import URL

from skillrack.sources.mcp.session import Session
from skillrack.sources.mcp.transport_base import ConnectionLostError
from skillrack.sources.mcp.transports.framing import Event, EventParser
from skillrack.sources.mcp.transports.http.endpoint import Endpoint
from skillrack.sources.mcp.transports.http.network import is_same_origin, parse_url, read_start
from skillrack.sources.mcp.transports.http.refusal import Refusal
from skillrack.sources.mcp.transports.http.transport import HttpTransport
from skillrack.support.jsondata import JsonObject
from skillrack.support.threads import resolve_future

_MAX_ACKNOWLEDGEMENT_BYTES = 1024


class SseTransport(HttpTransport):
    def __init__(self, session: Session, endpoint: Endpoint) -> None:
        super().__init__(session, endpoint)
        self._post_url: asyncio.Future[URL] = self._loop.create_future()

    async def start(self) -> None:
        """Open the stream, and wait for the URL to send to. Raises what `Transport.request` does."""
        response = await self._open_stream({})
        if isinstance(response, Refusal):
            if response.status < 300:
                raise ConnectionLostError("its response is not an event stream")
            raise response.error()
        self._spawn(self._listen(response), self._background_tasks)
        outcomes: list[asyncio.Future[Any]] = [self._post_url, self.closed]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if self.closed.done():
            raise ConnectionLostError(self.closed.result())

    async def _post(self, method: str, params: JsonObject, body: bytes) -> ClientResponse:
        # Our reply to a server's request may be ready before the server has named the URL.
        url = await asyncio.shield(self._post_url)
        response = await self._send("POST", url, {"content-type": "application/json"}, body)
        if isinstance(response, Refusal):
            raise self._refused(response, has_session=True)
        return response

    async def _read_response(self, response: ClientResponse, id: int, params: JsonObject) -> None:
        # The body only acknowledges the POST. Reading it to its end lets the socket be reused.
        with suppress(ConnectionLostError):
            await read_start(response, _MAX_ACKNOWLEDGEMENT_BYTES)

    async def _listen(self, response: ClientResponse) -> None:
        try:
            await self._read_events(response, EventParser(self._size_limit), self._handle_event)
        except ConnectionLostError as error:
            self._disconnect(str(error))
        except ValueError as error:
            self._disconnect(f"a message from it {error}")
        else:
            self._disconnect("it closed the connection")

    def _handle_event(self, event: Event) -> None:
        if event.type != b"endpoint":
            self._receive_shared(event)
            return
        try:
            url = parse_url(event.data.decode(), base=self._endpoint.url)
        except ValueError:
            raise ConnectionLostError("it named an address for our messages that is not valid") from None
        if not is_same_origin(self._endpoint.url, url):
            raise ConnectionLostError(f"it named another origin for our messages ({url.origin()})")
        resolve_future(self._post_url, url)
