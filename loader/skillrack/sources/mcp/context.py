"""What the servers of one registry share."""

import asyncio
from collections.abc import Callable
from copy import copy
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from skillrack.core.catalog import Catalog
from skillrack.sources import skill_files
from skillrack.sources.base import SourceContext
from skillrack.sources.config.spec import ServerSpec
from skillrack.sources.mcp.call import Ask
from skillrack.sources.mcp.hints import HintHistory
from skillrack.support.jsondata import JsonObject

if TYPE_CHECKING:
    from skillrack.sources.mcp.transports.http.network import ConnectionPool
    from skillrack.sources.mcp.transports.http.oauth import OAuth

T = TypeVar("T")

# More threads would only compete with the loop for the interpreter. With a single thread, one server's huge list
# would delay the lists of all other servers.
_MAX_COMPUTE_THREADS = 2


class ServerContext:
    """The catalog, the loop, the sandbox and the registry's `elicit`.

    Attributes:
        spawning: Held while a process is spawned. That blocks the loop for milliseconds, and the lock lets the loop
            run between two spawns.
        hint_histories: By server id. A history outlasts its server, so removing and adding an entry keeps it.
        oauth: In a copy for one user, that user's login.
        latest_definitions: By server id, what a user was last listed. Users share the definitions that are equal.
    """

    def __init__(self, source: SourceContext, ask: Ask | None) -> None:
        self.writer = source.writer
        self.runner = source.runner
        self.sandbox = source.sandbox
        self.state = source.state
        self.ask = ask
        self.oauth: OAuth | None = None
        self.hint_histories: dict[str, HintHistory] = {}
        self.latest_definitions: dict[str, dict[str, JsonObject]] = {}
        self.spawning = asyncio.Lock()
        self._pools: WeakValueDictionary[str, ConnectionPool] = WeakValueDictionary()
        self._computing = asyncio.Semaphore(_MAX_COMPUTE_THREADS)
        self._need_skill_file_reader: set[object] = set()

    def for_user(self, catalog: Catalog, oauth: "OAuth | None") -> "ServerContext":
        """Return a copy for a server that publishes to one user's `catalog`, and puts no question to the host."""
        own = copy(self)
        own.writer = catalog
        own.oauth = oauth
        own.ask = None
        own.hint_histories = {}
        own._need_skill_file_reader = set()
        return own

    def pool(self, spec: ServerSpec) -> "ConnectionPool":
        """Return the sockets that all connections to a remote server share. The first call imports aiohttp."""
        from skillrack.sources.mcp.transports.http.network import ConnectionPool

        return self._pools.setdefault(spec.id, ConnectionPool(self.runner.threads, spec.guard))

    def require_skill_file_reader(self, owner: object, *, required: bool) -> None:
        """Keep `read_skill_file` in the catalog while any owner requires it, even if no local skill does."""
        owners = self._need_skill_file_reader
        was_required = bool(owners)
        (owners.add if required else owners.discard)(owner)
        if bool(owners) != was_required:
            self.writer.set_fallback(skill_files.READER, skill_files.reader() if owners else None)

    async def compute(self, function: Callable[..., T], *args: Any) -> T:
        """Run CPU-bound work in a thread."""
        async with self._computing:
            return await self.runner.threads.run(function, *args)
