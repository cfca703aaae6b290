"""One configured server: its tools, which stay listed while it is down, and the rule for when a call is sent again."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from functools import partial

from skillrack.config.spec import ServerSpec
from skillrack.model.diagnostic import Diagnostic, Problem
from skillrack.model.errors import ToolError
from skillrack.model.events import ServerState, ServerStateChanged, ServerStatus
from skillrack.model.names import Identity
from skillrack.model.result import Result, masked
from skillrack.model.source import Invocation, Offer, Sink
from skillrack.model.tool import Tool
from skillrack.runtime.home import Home, run_on
from skillrack.sources.servers import cache, listing, results
from skillrack.sources.servers.connection import Connection, ConnectionLostError, Json, NotSentError, RpcError
from skillrack.sources.servers.launch import Launcher
from skillrack.sources.servers.link import Connector, Link
from skillrack.sources.servers.questions import Ask
from skillrack.sources.servers.session import Session

# A server that announces changes without end gets no more listings than this allows.
_BETWEEN_LISTINGS = 0.05
# A call that never left is harmless to send again, but a server that dies on sight must not hold it for ever.
_MOST_SENDS = 5


class Server:
    """Lives on the home loop."""

    def __init__(self, spec: ServerSpec, sink: Sink, home: Home, ask: Ask | None) -> None:
        self.spec = spec
        self._sink, self._home, self._ask = sink, home, ask
        self._versions: Sequence[ServerSpec] = (spec,)
        self._link: Link | None = None
        self._retiring: dict[Link, asyncio.Task[None]] = {}
        self._definitions: dict[str, Json] | None = None
        self._offered: dict[Identity, Offer] = {}
        self._problems: list[Problem] = []
        self._outdated = False
        self._relisting: asyncio.Task[None] | None = None
        self._announced: ServerState | None = None

    def status(self) -> ServerStatus:
        spec, link = self.spec, self._link
        name = spec.entry.name or spec.id
        if link is None:
            state: ServerState = "disabled" if spec.disabled else "failed" if spec.problem else "stopped"
            return ServerStatus(spec.id, name, state, len(self._offered), error=spec.problem)
        live, failure = link.live(), link.failure
        pid, version = (live.pid, live.protocol_version) if live else (None, None)
        error = failure.message if failure else None
        return ServerStatus(spec.id, name, link.state, len(self._offered), pid, version, link.startup_seconds, error)

    async def open(self, *, lazy: bool) -> None:
        """Returns when the tools are listed, from the cache or live, or the first try has failed."""
        if not self.spec.usable:
            self._changed()
            return
        link = self._link or self._new_link()
        deferred = lazy or not self.spec.entry.auto_start
        if deferred and self.spec.client is None:
            cached = await self._home.workers.run(_read_cache, self.spec.launch)
            if link is not self._link:
                return
            if cached is not None and link.state == "idle":
                self._publish(cached, [])
                return
        if self.spec.entry.auto_start:
            await self.start()
        else:
            self._changed()

    async def start(self) -> None:
        """Returns when the server is ready or the try has failed."""
        if self.spec.usable:
            with suppress(ToolError, NotSentError):
                await (self._link or self._new_link()).acquire()

    async def stop(self, *, drain: bool) -> None:
        self._retire()
        self._changed()
        await asyncio.gather(*(link.retire(drain=drain) for link in tuple(self._retiring)))

    def configure(self, versions: Sequence[ServerSpec]) -> bool:
        """Run the first of `versions`, under the restrictions of all. True if the server must be opened anew."""
        old, self.spec, self._versions = self.spec, versions[0], versions
        replaced = (old.usable, old.launch) != (self.spec.usable, self.spec.launch)
        if replaced:
            self._retire()
        elif self._link:
            self._link.reconfigure(self.spec)
        if not self.spec.usable or (replaced and not self.spec.entry.auto_start):
            self._publish(None, [])
        elif self._definitions is not None:
            self._publish(self._definitions, self._problems)
        anew = replaced or (self.spec.entry.auto_start and not old.entry.auto_start)
        if replaced and self.spec.usable:
            self._new_link()
        return anew

    def withdraw(self) -> None:
        """The config no longer has this server."""
        self._retire()
        self._publish(None, [])

    async def refresh(self) -> None:
        """List a running server's tools again, and give a failed one another try."""
        if self._link and self._link.live():
            self._tools_changed()
            if self._relisting:
                await asyncio.wait([self._relisting])
        elif self._link and self._link.failure:
            await self.start()

    def _new_link(self) -> Link:
        # The old process may hold a port or a lock that the new one needs.
        after = next(reversed(self._retiring.values()), None)
        self._link = Link(self.spec, self._connector(), self._home, self._connected, self._changed, after)
        return self._link

    def _connector(self) -> Connector:
        return Launcher(self.spec, partial(Session, self.spec.id, self._tools_changed, self._ask))

    def _retire(self) -> None:
        if link := self._link:
            self._link = None
            self._retiring[link] = self._home.spawn(link.retire(drain=True))
            self._retiring[link].add_done_callback(lambda _: self._retiring.pop(link))

    async def _connected(self, connection: Connection) -> None:
        link, key, self._outdated = self._link, self.spec.launch, False
        raw, problems = await listing.fetch(connection)
        definitions, more = await self._home.workers.run(listing.check, raw)
        if self.spec.client is None and link is self._link:
            await self._home.workers.run(cache.write, key, list(definitions.values()))
        if link is self._link:
            self._publish(definitions, problems + more)

    def _tools_changed(self) -> None:
        self._outdated = True
        if self._link and self._link.live() and (self._relisting is None or self._relisting.done()):
            self._relisting = self._home.spawn(self._relist())

    async def _relist(self) -> None:
        while self._outdated and self._link and (connection := self._link.live()):
            try:
                async with asyncio.timeout(self.spec.entry.timeout_seconds):
                    await self._connected(connection)
            except ConnectionLostError:
                return
            except (RpcError, ToolError, Problem, TimeoutError) as error:
                message = f"its changed tools could not be listed ({error or 'no answer'}), so the earlier list stays."
                self._problems = [Problem("server_bad_listing", message, "Call registry.reload() to try again.")]
                self._changed()
            await asyncio.sleep(_BETWEEN_LISTINGS)

    def _publish(self, definitions: dict[str, Json] | None, problems: list[Problem]) -> None:
        self._definitions, self._problems = definitions, problems
        entries, timeout = [each.entry for each in self._versions], self.spec.entry.timeout_seconds
        before, self._offered = self._offered, {}
        for definition in (definitions or {}).values():
            if tool := listing.tool(self.spec.id, definition, entries):
                offer = Offer(tool, partial(self._run, tool), timeout=timeout, start=self._starting)
                old = before.get(identity := offer.identity)
                self._offered[identity] = old if old and (old.tool, old.timeout) == (tool, timeout) else offer
        changed = [offer for identity, offer in self._offered.items() if before.get(identity) is not offer]
        self._sink.update(changed, before.keys() - self._offered.keys())
        self._changed()

    def _changed(self) -> None:
        link, status = self._link, self.status()
        found: list[Diagnostic] = [
            self.spec.diagnostic("warning", each.code, f": {each.message}", each.hint) for each in self._problems
        ]
        if link and link.failure:
            found.append(link.failure)
        elif status.state == "idle" and self._definitions is None and not self.spec.entry.auto_start:
            message = "has auto_start false and no cached tools, so none are listed."
            hint = f'Start it once with registry.start_server("{self.spec.id}").'
            found.append(self.spec.diagnostic("info", "server_not_started", message, hint))
        self._sink.report(self, found)
        if status.state != self._announced:
            self._announced = status.state
            self._sink.emit(ServerStateChanged(status.id, status.state, status.error))
        # A change that was announced while the server was still starting.
        if self._outdated and status.state == "ready":
            self._tools_changed()

    def _starting(self) -> Awaitable[None] | None:
        link = self._link
        return None if link and link.live() else self._wait_until_live()

    async def _wait_until_live(self) -> None:
        await run_on(self._home.loop, self._acquire())

    async def _acquire(self) -> tuple[Link, Connection]:
        while link := self._link:
            with suppress(NotSentError):
                return link, await link.acquire()
        hint = f'The host can start it with start_server("{self.spec.id}").'
        raise ToolError("unavailable", f'The call was not sent: server "{self.spec.id}" is stopped.', hint=hint)

    def _run(self, tool: Tool, invocation: Invocation) -> Awaitable[Result]:
        calling = self._call(tool, invocation)
        return calling if self._home.here else run_on(self._home.loop, calling)

    async def _call(self, tool: Tool, invocation: Invocation) -> Result:
        masker = self.spec.masker
        try:
            result = results.from_answer(await self._send(tool, invocation))
        except RpcError as error:
            result = Result(error=results.from_error(error))
        except ToolError as error:
            result = Result(error=error)
        return masked(result, masker) if result.error else result

    async def _send(self, tool: Tool, invocation: Invocation) -> Json:
        retries = int(tool.read_only)
        for _ in range(_MOST_SENDS):
            link = self._link
            connection = link.live() if link else None
            if link is None or connection is None:
                link, connection = await self._acquire()
            offered = self._offered.get(Identity("mcp", self.spec.id, tool.original_name))
            if offered is None or (offered.tool is not tool and offered.tool != tool):
                message = f'The call was not sent: server "{self.spec.id}" has just changed this tool.'
                raise ToolError("unavailable", message, hint="Look at the tool again, then repeat the call.")
            try:
                with link:
                    answer = await connection.call_tool(tool.original_name, invocation)
            except NotSentError:
                continue
            except ConnectionLostError as error:
                if retries and self._link:
                    retries -= 1
                    continue
                message = f'Server "{self.spec.id}" was lost during the call ({error}). The outcome is unknown.'
                hint = "Try again." if tool.read_only else "Check whether it took effect before you repeat it."
                raise ToolError("transport", message, hint=hint) from None
            link.answered = True
            return answer
        raise ToolError("unavailable", f'The call was not sent: server "{self.spec.id}" keeps stopping.')


def _read_cache(key: str) -> dict[str, Json] | None:
    raw = cache.read(key)
    return None if raw is None else listing.check(raw)[0]
