"""The way to each kind of server. The SDK is imported only for one that needs it, and never on the loop."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Protocol

from skillrack.config.spec import ServerSpec
from skillrack.runtime.threads import ThreadPool
from skillrack.sources.mcp.context import ServerContext
from skillrack.sources.mcp.launch import StdioConnector
from skillrack.sources.mcp.session import Session


class Connector(Protocol):
    """Connects to one server, as often as it is asked to."""

    @property
    def secrets(self) -> Iterable[str]:
        """The credentials that are not in the config: the latest OAuth tokens."""

    def connect(self) -> AbstractAsyncContextManager[Session]:
        """Open a session. Raises DiagnosticError, ConnectionLostError, RpcError or ToolError."""

    def stderr_tail(self) -> str:
        """Return the last lines of the latest process's stderr, masked. A remote server has none."""


Connect = Callable[[], AbstractAsyncContextManager[Session]]

# A slow call may still quote the token before the last.
_REMEMBERED_TOKENS = 4


def connector(
    spec: ServerSpec, new_session: Callable[[], Session], site: ServerContext, *, personal: bool = False
) -> Connector:
    """A `personal` one carries one user's own headers."""
    if spec.entry.command is not None:
        return StdioConnector(spec, new_session, site.spawning)
    return _OnTheSdk(spec, new_session, site.runner.threads, personal)


class _OnTheSdk:
    def __init__(
        self, spec: ServerSpec, new_session: Callable[[], Session], threads: ThreadPool, personal: bool
    ) -> None:
        self._spec, self._new_session, self._threads, self._personal = spec, new_session, threads, personal
        self._loaded: Connect | None = None
        self.secrets: deque[str] = deque(maxlen=_REMEMBERED_TOKENS)

    def stderr_tail(self) -> str:
        return ""

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Session]:
        self._loaded = self._loaded or await self._threads.run(self._load)
        async with self._loaded() as connection:
            yield connection

    def _load(self) -> Connect:
        from skillrack.sources.mcp.transports import external_client
        from skillrack.sources.mcp.transports.http import dial

        if self._spec.client is not None:
            return external_client.ExternalClientConnector(self._spec.client, self._new_session).connect
        return dial.Dialer(self._spec, self._new_session, self._threads, self.secrets, self._personal).connect
