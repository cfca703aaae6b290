"""The way to each kind of server. The SDK is imported only for one that needs it, and never on the loop."""

from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from skillrack.config.spec import ServerSpec
from skillrack.runtime.threads import Workers
from skillrack.sources.servers.connection import Connection, Connector
from skillrack.sources.servers.launch import Launcher
from skillrack.sources.servers.session import Session
from skillrack.sources.servers.site import Site

Connect = Callable[[], AbstractAsyncContextManager[Connection]]

# A slow call may still quote the token before the last.
_REMEMBERED_TOKENS = 4


def connector(spec: ServerSpec, new_session: Callable[[], Session], site: Site, *, personal: bool = False) -> Connector:
    """A `personal` one carries one user's own headers."""
    if spec.entry.command is not None:
        return Launcher(spec, new_session, site.spawning)
    return _OnTheSdk(spec, new_session, site.home.workers, personal)


class _OnTheSdk:
    def __init__(self, spec: ServerSpec, new_session: Callable[[], Session], workers: Workers, personal: bool) -> None:
        self._spec, self._new_session, self._workers, self._personal = spec, new_session, workers, personal
        self._loaded: Connect | None = None
        self.secrets: deque[str] = deque(maxlen=_REMEMBERED_TOKENS)

    def last_words(self) -> str:
        return ""

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Connection]:
        self._loaded = self._loaded or await self._workers.run(self._load)
        async with self._loaded() as connection:
            yield connection

    def _load(self) -> Connect:
        from skillrack.sources.servers.remote import borrowed, dial

        if self._spec.client is not None:
            return borrowed.HostClient(self._spec.client, self._new_session).connect
        return dial.Dialer(self._spec, self._new_session, self._workers, self.secrets, self._personal).connect
