"""All servers of a registry. A problem with one never affects another."""

import asyncio
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any

from skillrack.model.binding import Source
from skillrack.model.events import ServerStatus
from skillrack.sources.base import SourceContext
from skillrack.sources.config.pins import ListedPins, Pins
from skillrack.sources.config.spec import ServerSpec
from skillrack.sources.mcp.call import Ask
from skillrack.sources.mcp.context import ServerContext
from skillrack.sources.mcp.per_user import MultiUserServer
from skillrack.sources.mcp.server import Server
from skillrack.support.text import did_you_mean

# A first `npx` install can take minutes. That server joins later, and the host does not wait for it.
_OPENING_SECONDS = 30.0


class ServerSource(Source):
    """For the registry's loop only, except that any thread may call `statuses`."""

    def __init__(self, context: SourceContext, ask: Ask | None, *, lazy: bool) -> None:
        self._context = ServerContext(context, ask)
        self._lazy = lazy
        self._servers: dict[str, Server] = {}
        self._pins: Sequence[Pins] = ()
        self._stopping: dict[str, Server] = {}
        self._opening: set[asyncio.Task[None]] = set()

    def statuses(self) -> dict[str, ServerStatus]:
        return {id: server.status() for id, server in self._servers.items()}

    async def current_pins(self) -> dict[str, ListedPins | None]:
        """Start each server that is not disabled, and return the pins for what it lists, or None if it fails."""
        enabled = {id: server for id, server in self._servers.items() if not server.spec.disabled}
        found = await asyncio.gather(*(server.current_pins() for server in enabled.values()))
        return dict(zip(enabled, found, strict=True))

    def pin(self, pins: Sequence[Pins]) -> None:
        """Restrict each server to the definitions that are in all of the `pins` which name that server."""
        if pins != self._pins:
            self._pins = pins
            for server in self._servers.values():
                server.pin(pins)

    def features_left_out(self, id: str) -> str | None:
        """Why a server's entry leaves out its resources, prompts and skills, as a clause, if it does."""
        return self._servers[id].publisher.features_left_out if id in self._servers else None

    def configure(self, wanted: Mapping[str, Sequence[ServerSpec]]) -> None:
        """Have exactly these servers, in this order."""
        self.update({id: () for id in self._servers if id not in wanted} | dict(wanted))
        self._servers = {id: self._servers[id] for id in wanted}

    def update(self, changes: Mapping[str, Sequence[ServerSpec]]) -> None:
        """Run the first of each server's specs under the restrictions of all, or remove a server that has none."""
        # Other threads read `_servers`, so it is replaced and never changed.
        servers = dict(self._servers)
        for id, specs in changes.items():
            if not specs:
                self._stopping[id] = servers.pop(id)
                self._stopping[id].remove()
                continue
            if id not in servers:
                # A server that is added again is reused, so that its new process waits for the old one to exit.
                stopping = self._stopping.pop(id, None)
                servers[id] = stopping or MultiUserServer(specs[0], self._context)
                servers[id].pin(self._pins)
            if not servers[id].has_specs(specs) and servers[id].configure(specs):
                self._track(servers[id].open(lazy=self._lazy))
        self._servers = servers
        self._stopping = {id: server for id, server in self._stopping.items() if server.connections.retiring}

    async def wait_ready(self) -> None:
        """Returns when every server has listed its tools or failed, or has been waited for long enough."""
        if self._opening:
            await asyncio.wait(self._opening, timeout=_OPENING_SECONDS)

    async def wait_opened(self, id: str) -> ServerStatus:
        """Return the status of a server that has just been configured, once it has listed its tools or failed."""
        server = self._get(id)
        await server.open(lazy=self._lazy)
        return server.status()

    async def wait_stopped(self, id: str) -> None:
        """Return when a server that has just been left out of `configure` has stopped, and forget its hints."""
        self._context.hint_histories.pop(id, None)
        if server := self._stopping.get(id):
            await server.stop(drain=True)
            if self._stopping.get(id) is server:
                del self._stopping[id]

    async def load(self) -> None:
        for history in self._context.hint_histories.values():
            history.clear()
        for server in self._servers.values():
            self._track(server.refresh())

    async def start(self, id: str) -> ServerStatus:
        """Start a server, and return its status once it is ready or has failed. Raises ValueError for an unknown id."""
        server = self._get(id)
        await server.start()
        return server.status()

    async def stop(self, id: str) -> ServerStatus:
        """Stop a server after its running calls, and return its status. Raises ValueError for an unknown id."""
        server = self._get(id)
        await server.stop(drain=True)
        return server.status()

    async def aclose(self) -> None:
        for task in self._opening:
            task.cancel()
        servers = (*self._servers.values(), *self._stopping.values())
        await asyncio.gather(*(self._context.runner.spawn(server.stop(drain=False)) for server in servers))

    def _get(self, id: str) -> Server:
        if id not in self._servers:
            raise ValueError(f'There is no server "{id}". {did_you_mean(id, self._servers) or "See servers()."}')
        return self._servers[id]

    def _track(self, opening: Coroutine[Any, Any, None]) -> None:
        task = self._context.runner.spawn(opening)
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)
