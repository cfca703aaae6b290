"""The way to each kind of server. The SDK is imported only for one that needs it, and never on the loop."""

from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from skillrack.config.spec import ServerSpec
from skillrack.runtime.threads import ThreadPool
from skillrack.sources.mcp.connection import Connection, Connector
from skillrack.sources.mcp.launch import Launcher
from skillrack.sources.mcp.session import Session
from skillrack.sources.mcp.site import Site

Connect = Callable[[], AbstractAsyncContextManager[Connection]]

# A slow call may still quote the token before the last.
_REMEMBERED_TOKENS = 4


def connector(spec: ServerSpec, new_session: Callable[[], Session], site: Site, *, personal: bool = False) -> Connector:
    """A `personal` one carries one user's own headers."""
    if spec.entry.command is not None:
        return Launcher(spec, new_session, site.spawning)
    return _OnTheSdk(spec, new_session, site.runner.threads, personal)


class _OnTheSdk:
    def __init__(
        self, spec: ServerSpec, new_session: Callable[[], Session], threads: ThreadPool, personal: bool
    ) -> None:
        self._spec, self._new_session, self._threads, self._personal = spec, new_session, threads, personal
        self._loaded: Connect | None = None
        self.secrets: deque[str] = deque(maxlen=_REMEMBERED_TOKENS)

    def last_words(self) -> str:
        return ""

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Connection]:
        self._loaded = self._loaded or await self._threads.run(self._load)
        async with self._loaded() as connection:
            yield connection

    def _load(self) -> Connect:
        from skillrack.sources.mcp.remote import borrowed, dial

        if self._spec.client is not None:
            return borrowed.HostClient(self._spec.client, self._new_session).connect
        return dial.Dialer(self._spec, self._new_session, self._threads, self.secrets, self._personal).connect
