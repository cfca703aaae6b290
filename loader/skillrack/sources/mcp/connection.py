"""What the supervisor needs of a connection, whatever carries it, and the ways in which one fails."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from skillrack.types import limits
from skillrack.types.binding import Invocation
from skillrack.types.errors import ToolError
from skillrack.types.tool import Tool

Json = dict[str, Any]
Progress = Callable[[float, float | None, str | None], None]

METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602

NEVER_CANCELLED = ("initialize", "server/discover")
MOST_SERVER_REQUESTS = 100
"""Of a server's own requests, those beyond this many at once get no answer."""
TOO_LARGE = f"is larger than the limit of {limits.format_size(limits.MESSAGE_BYTES)}"


class RpcError(Exception):
    """The server answered with a JSON-RPC error."""

    def __init__(self, code: Any, message: Any, data: Any = None) -> None:
        super().__init__(message if isinstance(message, str) and message else "no reason given")
        self.code = code
        self.data = data


class ConnectionLostError(Exception):
    """The connection ended, and the request may have reached the server."""


class NotSentError(ConnectionLostError):
    """The connection ended, and the request is known not to have been acted on. Any call may be sent again."""


class LoginRequiredError(ToolError):
    """The server wants a login that only a person can give."""


def request_too_large() -> ToolError:
    return ToolError("invalid_arguments", f"The request {TOO_LARGE}.", hint="Send less at a time.")


def unreadable_answer(why: str) -> ToolError:
    return ToolError("invalid_output", f"The server's answer {why}.", hint="Ask for less at a time.")


def cancellation(id: int) -> tuple[str, Json]:
    return "notifications/cancelled", {"requestId": id, "reason": "The caller gave up."}


class Peer(Protocol):
    """Takes what a server sends of its own accord."""

    async def requested(self, method: str, params: Json) -> Json:
        """May raise RpcError."""

    def notified(self, method: str, params: Json) -> None: ...


class Channel(Protocol):
    """JSON-RPC to one server. Cancelling a request tells the server, where the protocol allows that."""

    closed: asyncio.Future[str]
    """Gives the reason, as a clause: "it exited with status 1"."""

    async def request(
        self, method: str, params: Json, progress: Progress | None = None, tool: Tool | None = None
    ) -> Json:
        """`tool` is the one that is called. Raises RpcError, ConnectionLostError or ToolError."""


class Handshaking(Channel, Protocol):
    """A channel on which the handshake is still ours to make."""

    async def notify(self, method: str, params: Json) -> None: ...


class Connection(Protocol):
    """A server that has answered the handshake."""

    @property
    def closed(self) -> asyncio.Future[str]: ...

    @property
    def protocol_version(self) -> str | None: ...

    @property
    def pid(self) -> int | None: ...

    @property
    def schema_fault(self) -> Callable[[Json], str | None] | None:
        """Says why a tool with this input schema cannot be called over this connection."""

    async def list_page(self, cursor: str | None) -> Mapping[str, Any]:
        """One page of `tools/list`, as it came."""

    async def call_tool(self, tool: Tool, invocation: Invocation) -> Json:
        """The final result of `tools/call`, as it came."""


class Connector(Protocol):
    @property
    def secrets(self) -> Iterable[str]:
        """Those that the config does not know of: the latest tokens from OAuth."""

    def connect(self) -> AbstractAsyncContextManager[Connection]:
        """Raises Problem, ConnectionLostError, RpcError or ToolError."""

    def last_words(self) -> str:
        """What the server wrote to stderr, masked; empty for a remote one."""
