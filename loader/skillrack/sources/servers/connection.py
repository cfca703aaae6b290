"""What the supervisor needs of a connection, whatever carries it, and the ways in which one fails."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from skillrack.model.source import Invocation

Json = dict[str, Any]
Progress = Callable[[float, float | None, str | None], None]


class RpcError(Exception):
    """The server answered with a JSON-RPC error."""

    def __init__(self, code: Any, message: Any, data: Any = None) -> None:
        super().__init__(str(message))
        self.code = code
        self.data = data


class ConnectionLostError(Exception):
    """The connection ended, and the request may have reached the server."""


class NotSentError(ConnectionLostError):
    """The connection ended, and the request is known not to have been acted on. Any call may be sent again."""


class Peer(Protocol):
    """Takes what a server sends of its own accord."""

    async def requested(self, method: str, params: Json) -> Json:
        """May raise RpcError."""

    def notified(self, method: str, params: Json) -> None: ...


class Channel(Protocol):
    """JSON-RPC to one server. Cancelling a request tells the server, where the protocol allows that."""

    closed: asyncio.Future[str]
    """Gives the reason, as a clause: "it exited with status 1"."""

    async def request(self, method: str, params: Json, progress: Progress | None = None) -> Json:
        """Raises RpcError, ConnectionLostError or ToolError."""

    async def notify(self, method: str, params: Json) -> None: ...


class Connection(Protocol):
    """A server that has answered the handshake."""

    @property
    def closed(self) -> asyncio.Future[str]: ...

    @property
    def protocol_version(self) -> str | None: ...

    @property
    def pid(self) -> int | None: ...

    async def list_page(self, cursor: str | None) -> Mapping[str, Any]:
        """One page of `tools/list`, as it came."""

    async def call_tool(self, name: str, invocation: Invocation) -> Json:
        """The final result of `tools/call`, as it came."""
