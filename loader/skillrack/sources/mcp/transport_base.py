"""What all transports share: their interface to a session, the ways a request can fail, and routing of messages."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

from skillrack.sources.mcp.protocol import jsonrpc, requests
from skillrack.sources.mcp.protocol.errors import INTERNAL_ERROR, RpcError
from skillrack.sources.mcp.protocol.jsonrpc import RequestId
from skillrack.support.errors import ToolError
from skillrack.support.jsondata import JsonObject

MAX_REASON_CHARS = 2_000
"""A diagnostic is kept and printed, so it quotes no more than this of a server's error."""
MAX_SERVER_REQUESTS = 100
"""A server's requests beyond this many at once get no response, since each one holds a task."""
MAX_UNKNOWN_IDS = 10_000
"""A request fails once this many responses with unknown ids have passed it, so that its id cannot be found by trial."""

INITIALIZED = jsonrpc.notification("notifications/initialized", {})

SendRequest = Callable[[str, JsonObject], Awaitable[JsonObject]]
"""Takes a method and its params, and raises what `Transport.request` does."""


class ConnectionLostError(Exception):
    """The connection ended, and the server may have acted on the request. The text is a clause: "it exited"."""

    def __init__(self, reason: str, hint: str | None = None) -> None:
        super().__init__(reason)
        self.hint = hint
        """What the developer can do about it."""


class NotSentError(ConnectionLostError):
    """The connection ended, and the server is known not to have acted on the request. It can be sent again."""


class LoginRequiredError(ToolError):
    """The server requires a login that only a person can complete."""


REQUEST_ERRORS = (RpcError, ToolError, ConnectionLostError)
"""What `Transport.request` raises."""


def refuses_credentials(error: BaseException) -> bool:
    """Whether the error stands for HTTP 401 or 403."""
    status = error.details.get("status") if isinstance(error, ToolError) else None
    return isinstance(error, LoginRequiredError) or status in (401, 403)


def asks_to_wait(error: BaseException) -> bool:
    """Whether the error stands for HTTP 429, or for a response with `Retry-After`."""
    return isinstance(error, ToolError) and (error.details.get("status") == 429 or "retry_after" in error.details)


def request_too_large() -> ToolError:
    return ToolError("invalid_arguments", f"The request {jsonrpc.HOST_LIMIT.too_large}.", hint="Send less at a time.")


def unreadable_response(reason: str) -> ToolError:
    return ToolError("invalid_output", f"The server's response {reason}.", hint="Ask for less at a time.")


class Transport(Protocol):
    """JSON-RPC with one server."""

    closed: asyncio.Future[str]
    """Completes when the connection has ended, with the reason as a clause: "it exited with status 1"."""

    async def request(self, method: str, params: JsonObject) -> JsonObject:
        """Send a request and return its result. If the caller is cancelled, tell the server.

        Raises:
            RpcError: The server responded with an error.
            ConnectionLostError: There will be no response. NotSentError if the server cannot have acted.
            ToolError: A limit was passed, or the server refused the request over HTTP. A refusal has
                `details["status"]`, and `details["retry_after"]` in seconds if the server named a delay.
        """

    async def confirm_handshake(self) -> None:
        """Send `notifications/initialized` ahead of all later requests, unless the transport has done so itself."""
        return


class MessageHandler(Protocol):
    """Takes the messages that a server sends on its own."""

    async def handle_request(self, method: str, params: JsonObject, related: JsonObject | None) -> JsonObject:
        """Return the result for a request from the server, or raise the RpcError to respond with.

        `related` is the params of our own request, if this one arrived on that request's response stream.
        """

    def handle_notification(self, method: str, params: JsonObject) -> None:
        """Handle a notification from the server, progress included."""


class Dispatcher:
    """Routes each message from a server: a response to its request, and anything else to the session.

    `send` takes our response to a server's request. It must neither block nor raise.
    """

    def __init__(self, handler: MessageHandler, send: Callable[[JsonObject], None]) -> None:
        self.pending = requests.PendingRequests()
        """Our requests. An outcome is a JSON object or an exception."""
        self._handler = handler
        self._send = send
        self._handling: dict[RequestId, asyncio.Task[None]] = {}
        self._closed = False
        self._unknown_ids = 0
        self._pending_at_last_count: list[int] = []

    def receive(self, message: JsonObject, related: JsonObject | None = None) -> None:
        """Handle one message. `related` is as in `MessageHandler.handle_request`."""
        method = message.get("method")
        if method is None:
            outcome = _outcome(message)
            if outcome is not None and not self.pending.complete(message.get("id"), outcome):
                self._count_unknown_id()
            return
        if not isinstance(method, str) or self._closed:
            return
        params = message.get("params")
        if not isinstance(params, dict):
            params = {}
        if jsonrpc.is_id(id := message.get("id")):
            # A request with one of our own ids is our request, which the server has echoed.
            if id not in self.pending and id not in self._handling and len(self._handling) < MAX_SERVER_REQUESTS:
                task = self._handling[id] = asyncio.create_task(self._respond(id, method, params, related))
                task.add_done_callback(lambda _: self._handling.pop(id))
        elif method == requests.CANCELLED:
            if (cancelled := requests.cancelled_id(params)) in self._handling:
                self._handling[cancelled].cancel()
            else:
                # This is one of the two ways in which a server ends a subscription.
                self.pending.complete(cancelled, RpcError(INTERNAL_ERROR, "The server cancelled the request."))
        else:
            self._handler.handle_notification(method, params)

    def close(self, reason: str, was_unsent: Callable[[int], bool] = lambda _: False) -> None:
        """Fail our requests, and stop handling the server's. `was_unsent` says if the server never saw a request."""
        self._closed = True
        for id in self.pending.ids():
            self.pending.complete(id, NotSentError(reason) if was_unsent(id) else ConnectionLostError(reason))
        for task in self._handling.values():
            task.cancel()

    def _count_unknown_id(self) -> None:
        self._unknown_ids += 1
        if self._unknown_ids % MAX_UNKNOWN_IDS == 0:
            for id in self._pending_at_last_count:
                self.pending.complete(id, unreadable_response(f"is among over {MAX_UNKNOWN_IDS:,} with unknown ids"))
            self._pending_at_last_count = self.pending.ids()
            # More unknown ids than abandoned requests means guessing, which would hit a short id in the end.
            if self._unknown_ids - self.pending.abandoned >= MAX_UNKNOWN_IDS:
                self.pending.widen_ids()

    async def _respond(self, id: RequestId, method: str, params: JsonObject, related: JsonObject | None) -> None:
        try:
            response = jsonrpc.response(id, await self._handler.handle_request(method, params, related))
        except RpcError as error:
            response = jsonrpc.error_response(id, error)
        self._send(response)


def _outcome(response: JsonObject) -> JsonObject | Exception | None:
    """Return the result or the error, or None for a message that is not a response at all."""
    if response.get("error") is not None:
        return RpcError.from_json(response["error"])
    result = response.get("result")
    if type(result) is dict:
        return result
    if "result" in response or "error" in response:
        return ToolError("invalid_output", "The server's result is not a JSON object.")
    return None
