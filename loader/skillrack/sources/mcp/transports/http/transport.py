"""What both HTTP transports share: each message is a POST, and each of our requests is sent by a task of its own."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable
from contextlib import suppress
from json import JSONDecodeError
from typing import Any
from weakref import WeakValueDictionary

from aiohttp import ClientResponse
from yarl import URL

from skillrack.model.context import user_key
from skillrack.sources.mcp.protocol import jsonrpc, requests, versions
from skillrack.sources.mcp.session import Session
from skillrack.sources.mcp.transport_base import (
    INITIALIZED,
    REQUEST_ERRORS,
    Dispatcher,
    NotSentError,
    request_too_large,
)
from skillrack.sources.mcp.transports.framing import Event, EventParser
from skillrack.sources.mcp.transports.http.endpoint import Endpoint
from skillrack.sources.mcp.transports.http.network import (
    EVENT_STREAM,
    NETWORK_ERRORS,
    UnreachableError,
    connection_broke,
    is_event_stream,
    read_chunk,
)
from skillrack.sources.mcp.transports.http.refusal import Refusal
from skillrack.support import limits
from skillrack.support.errors import DiagnosticError
from skillrack.support.jsondata import JsonObject
from skillrack.support.threads import resolve_future

SESSION_EXPIRED = "it no longer knows our session"
SEND_ERRORS = (*REQUEST_ERRORS, DiagnosticError, TimeoutError)
"""What sending a message under a timeout raises."""

# The handshake waits for a notification to be accepted, and one that hangs must not stop it.
_NOTIFICATION_SECONDS = 10.0
# A socket can be reused only after the end of the body, which usually follows the response at once.
_END_OF_BODY_SECONDS = 0.1
# When one request finds the session gone, the others soon learn for themselves whether they can be sent again.
_DRAIN_SECONDS = 3.0
_TENANT_TIME_SHARE = 0.2

MAX_REQUESTS = 100
"""Each request holds a socket, and a process is commonly allowed 1,024 descriptors. More wait, within their timeout."""
RESERVED_REQUESTS = 10
"""Each caller may have this many in flight even while the connection is at its limit."""


class HttpTransport(ABC):
    """Implements `Transport`. Its owner must call `close`."""

    def __init__(self, session: Session, endpoint: Endpoint) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[str] = self._loop.create_future()
        self._session = session
        self._endpoint = endpoint
        self._dispatcher = Dispatcher(session, self._post_in_background)
        self._pending = self._dispatcher.pending
        self._size_limit = jsonrpc.TENANT_LIMIT if endpoint.from_tenant else jsonrpc.HOST_LIMIT
        self._next_chunk_at = 0.0
        self._limiter = _RequestLimiter()
        self._request_tasks: set[asyncio.Task[None]] = set()
        self._background_tasks: set[asyncio.Task[None]] = set()

    @abstractmethod
    async def _post(self, method: str, params: JsonObject, body: bytes) -> ClientResponse:
        """POST one message, and return the successful response. Raises what `Transport.request` does."""

    @abstractmethod
    async def _read_response(self, response: ClientResponse, id: int, params: JsonObject) -> None:
        """Read and release the response to the POST of our request `id`. Raises what `Transport.request` does."""

    async def request(self, method: str, params: JsonObject) -> JsonObject:
        call = self._session.call_of(params)
        # The method is part of the limiter's key, so that slow calls cannot hold up a listing.
        caller = method, call and user_key(call.invocation.context)
        await self._limiter.acquire(caller)
        try:
            return await self._request(method, params)
        finally:
            self._limiter.release(caller)

    async def confirm_handshake(self) -> None:
        await self._post_quietly(INITIALIZED)

    async def close(self) -> None:
        """End the requests in flight and close the streams."""
        try:
            if self.closed.done() and self._request_tasks:
                await asyncio.wait(self._request_tasks, timeout=_DRAIN_SECONDS)
        finally:
            self._disconnect("it was stopped")
            self._dispatcher.close(self.closed.result())
            tasks = self._request_tasks | self._background_tasks
            for task in tasks:
                task.cancel()
        if tasks:
            # The wait is limited, because the SDK finishes a token refresh even when it is cancelled.
            await asyncio.wait(tasks, timeout=_DRAIN_SECONDS)

    def _disconnect(self, reason: str) -> None:
        resolve_future(self.closed, reason)

    # Sending

    async def _request(self, method: str, params: JsonObject) -> JsonObject:
        if self.closed.done():
            raise NotSentError(self.closed.result())
        self._endpoint.check_retry_after()
        id, future = self._pending.add()
        task = self._spawn(self._send_request(id, method, params), self._request_tasks)
        try:
            outcome: JsonObject | Exception = await future
            if isinstance(outcome, Exception):
                raise outcome
            return outcome
        finally:
            if self._pending.discard(id):
                task.cancel()
                # From 2026 on, closing the request's socket is the cancellation.
                if method not in requests.NOT_CANCELLABLE and not versions.has_envelope(params):
                    self._post_in_background(requests.cancellation(id))
            elif not task.done():
                self._loop.call_later(_END_OF_BODY_SECONDS, task.cancel)

    async def _send_request(self, id: int, method: str, params: JsonObject) -> None:
        try:
            body = jsonrpc.encode(jsonrpc.request(id, method, params))
            if len(body) > limits.MESSAGE_BYTES:
                raise request_too_large()
            await self._read_response(await self._post(method, params, body), id, params)
        except Exception as error:
            self._pending.complete(id, error)

    def _post_in_background(self, message: JsonObject) -> None:
        # Each response takes a socket, and a server can send requests far faster than it accepts the responses.
        if not self.closed.done() and ("method" in message or len(self._background_tasks) < MAX_REQUESTS):
            self._spawn(self._post_quietly(message), self._background_tasks)

    async def _post_quietly(self, message: JsonObject) -> None:
        """Send a notification or a response. Nobody is waiting to hear that it failed."""
        with suppress(*SEND_ERRORS):
            async with asyncio.timeout(_NOTIFICATION_SECONDS):
                body = jsonrpc.encode_message(message)
                response = await self._post(message.get("method", ""), message.get("params", {}), body)
                response.release()

    async def _send(
        self, method: str, url: URL, headers: dict[str, str], body: bytes | None = None
    ) -> ClientResponse | Refusal:
        try:
            return await self._endpoint.send(method, url, headers, body)
        except UnreachableError as error:
            # Any other error may concern one socket only, so the requests on the others go on.
            self._disconnect(str(error))
            raise

    async def _open_stream(self, headers: dict[str, str], last_id: str | None = None) -> ClientResponse | Refusal:
        headers = headers | {"accept": EVENT_STREAM, "cache-control": "no-store"}
        if last_id:
            headers["last-event-id"] = last_id
        response = await self._send("GET", self._endpoint.url, headers)
        if isinstance(response, Refusal) or is_event_stream(response):
            return response
        return await self._endpoint.read_refusal(response)

    def _refused(self, refusal: Refusal, *, has_session: bool) -> Exception:
        """Return the error for a refused POST, and disconnect if the session is gone."""
        if has_session and refusal.is_unknown_session:
            self._disconnect(SESSION_EXPIRED)
            if not refusal.is_error_of_the_call:
                return NotSentError(SESSION_EXPIRED)
        return refusal.error()

    def _spawn(self, coroutine: Coroutine[Any, Any, None], group: set[asyncio.Task[None]]) -> asyncio.Task[None]:
        task = self._loop.create_task(coroutine)
        group.add(task)
        task.add_done_callback(group.discard)
        return task

    # Receiving

    def _receive_shared(self, event: Event) -> None:
        """Handle an event on a stream that belongs to no single request. Text that is not JSON is ignored."""
        if event.type == b"message":
            with suppress(JSONDecodeError):
                for message in jsonrpc.parse_server_messages(event.data, self._size_limit):
                    self._dispatcher.receive(message)

    async def _read_events(
        self, response: ClientResponse, parser: EventParser, handle: Callable[[Event], None]
    ) -> None:
        """Pass each event of a response to `handle` until the stream ends, and release the response.

        Raises:
            ConnectionLostError: The connection broke.
            ValueError: A message is past a limit. The text completes the sentence "The response ...".
        """
        parser.restart()
        try:
            while not response.content.at_eof():
                await self._handle_chunk(await read_chunk(response), parser, handle)
        except NETWORK_ERRORS as error:
            raise connection_broke(error) from None
        finally:
            # The stream has not ended. A graceful TLS close would keep the socket until the server answers it.
            if response.connection and response.connection.transport:
                response.connection.transport.abort()
            response.release()

    async def _handle_chunk(self, chunk: bytes, parser: EventParser, handle: Callable[[Event], None]) -> None:
        # A stream may never end, so all streams of a tenant's server together get only a share of the loop's time.
        while (wait := self._next_chunk_at - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        began = time.monotonic()
        for event in parser.feed(chunk):
            handle(event)
        if self._endpoint.from_tenant:
            self._next_chunk_at = began + (time.monotonic() - began) / _TENANT_TIME_SHARE


class _RequestLimiter:
    """Limits the requests in flight on one connection, so that one caller's slow requests block no other's."""

    def __init__(self) -> None:
        self._total = 0
        self._running: Counter[Hashable] = Counter()
        self._released = asyncio.Event()
        self._queues: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        """A caller's waiting requests hold this lock in turn, so that a release wakes only the first of them."""

    async def acquire(self, caller: Hashable) -> None:
        """Wait until `caller` may send a request. Call `release` when that has ended."""
        if not self._has_room(caller) or (self._queues and caller in self._queues):
            async with self._queues.setdefault(caller, asyncio.Lock()):
                while not self._has_room(caller):
                    self._released.clear()
                    await self._released.wait()
        self._total += 1
        self._running[caller] += 1

    def release(self, caller: Hashable) -> None:
        self._total -= 1
        if running := self._running.pop(caller) - 1:
            self._running[caller] = running
        self._released.set()

    def _has_room(self, caller: Hashable) -> bool:
        return self._total < MAX_REQUESTS or self._running[caller] < RESERVED_REQUESTS
