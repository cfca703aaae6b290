"""All servers of a registry. One server's fault never touches another."""

import asyncio
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any

from skillrack.config.spec import ServerSpec
from skillrack.sources.base import Source, SourceContext
from skillrack.sources.mcp.context import ServerContext
from skillrack.sources.mcp.questions import Ask
from skillrack.sources.mcp.server import Server
from skillrack.types.events import ServerStatus
from skillrack.types.text import did_you_mean

# A first `npx` install can take minutes. That server joins later, and the host does not wait for it.
_OPENING_SECONDS = 30.0


class ServerSource(Source):
    """Lives on the home loop; `statuses` may be read from any thread."""

    def __init__(self, context: SourceContext, ask: Ask | None, *, lazy: bool) -> None:
        self._site, self._lazy = ServerContext(context.writer, context.runner, ask), lazy
        self._servers: dict[str, Server] = {}
        self._leaving: dict[str, Server] = {}
        self._opening: set[asyncio.Task[None]] = set()

    def statuses(self) -> dict[str, ServerStatus]:
        return {id: server.status() for id, server in self._servers.items()}

    def configure(self, wanted: Mapping[str, Sequence[ServerSpec]]) -> None:
        """Each server runs the first of its versions, under the restrictions of all. Only changed ones restart."""
        before, now = self._servers, {}
        for id, versions in wanted.items():
            # One that comes back takes up where it left, so that its new process waits for the old one's end.
            server = before.get(id) or self._leaving.pop(id, None)
            server = now[id] = server or Server(versions[0], self._site)
            if server.configure(versions):
                self._track(server.open(lazy=self._lazy))
        self._servers = now
        for id in before.keys() - now.keys():
            before[id].withdraw()
            self._leaving[id] = before[id]
        self._leaving = {id: server for id, server in self._leaving.items() if server.is_leaving}

    async def wait_ready(self) -> None:
        """Returns when every server has listed its tools or failed, or has been waited for long enough."""
        if self._opening:
            await asyncio.wait(self._opening, timeout=_OPENING_SECONDS)

    async def load(self) -> None:
        for server in self._servers.values():
            self._track(server.refresh())

    async def start(self, id: str) -> ServerStatus:
        server = self._get(id)
        await server.start()
        return server.status()

    async def stop(self, id: str) -> ServerStatus:
        server = self._get(id)
        await server.stop(drain=True)
        return server.status()

    async def aclose(self) -> None:
        for task in self._opening:
            task.cancel()
        ends = []
        for server in (*self._servers.values(), *self._leaving.values()):
            ends.append(self._site.runner.spawn(server.stop(drain=False)))
            # Each process that is told to leave takes the core for a moment, so the loop turns between two.
            await asyncio.sleep(0)
        await asyncio.gather(*ends)

    def _get(self, id: str) -> Server:
        if id not in self._servers:
            raise ValueError(f'There is no server "{id}". {did_you_mean(id, self._servers) or "See servers()."}')
        return self._servers[id]

    def _track(self, opening: Coroutine[Any, Any, None]) -> None:
        task = self._site.runner.spawn(opening)
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)
