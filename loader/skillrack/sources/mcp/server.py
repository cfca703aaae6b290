"""One configured server: its tools, which stay listed while it is down, and the rule for when a call is sent again."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from skillrack.config.schema import ServerEntry
from skillrack.config.spec import ServerSpec
from skillrack.protocol.errors import RpcError
from skillrack.runtime.loop import run_on
from skillrack.sources.mcp import cache, listing, results, users
from skillrack.sources.mcp.connection import ConnectionLostError, NotSentError
from skillrack.sources.mcp.connectors import connector
from skillrack.sources.mcp.context import ServerContext
from skillrack.sources.mcp.session import Session
from skillrack.sources.mcp.snapshot import ToolSnapshot
from skillrack.sources.mcp.supervisor import Supervisor
from skillrack.types.binding import Invocation, ToolBinding
from skillrack.types.context import Context
from skillrack.types.diagnostic import Diagnostic, DiagnosticError
from skillrack.types.errors import ToolError
from skillrack.types.events import ServerState, ServerStateChanged, ServerStatus
from skillrack.types.result import Result, mask_failure
from skillrack.types.tool import Tool

# Some servers announce a change after every listing. While nothing does change, the pause grows between these.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
# A call that never left is harmless to send again, but a server that dies on sight must not hold it for ever.
_MOST_SENDS = 5


class Server:
    """Lives on the home loop."""

    def __init__(self, spec: ServerSpec, site: ServerContext) -> None:
        self.spec = spec
        self._site, self._runner = site, site.runner
        self._versions: Sequence[ServerSpec] = ()
        self._link: Supervisor | None = None
        self._users = users.Users(self._user_link, self._see_off)
        self._retiring: set[Supervisor] = set()
        self._predecessor: asyncio.Task[None] | None = None
        self._shelf = ToolSnapshot()
        self._problems: list[DiagnosticError] = []
        self._outdated = False
        self._listings_begun = self._listing_shown = 0
        self._relisting: asyncio.Task[None] | None = None
        self._announced: ServerState | None = None

    def status(self) -> ServerStatus:
        spec, link = self.spec, self._link
        name = spec.entry.name or spec.id
        if link is None:
            state: ServerState = "disabled" if spec.disabled else "failed" if spec.problem else "stopped"
            return ServerStatus(spec.id, name, state, len(self._shelf.offers), error=spec.problem)
        live, failure = link.live(), link.failure
        pid, version = (live.pid, live.protocol_version) if live else (None, None)
        error = failure.message if failure else None
        return ServerStatus(
            spec.id, name, link.state, len(self._shelf.offers), pid, version, link.startup_seconds, error
        )

    @property
    def is_leaving(self) -> bool:
        return bool(self._retiring)

    # Lifetime

    def configure(self, versions: Sequence[ServerSpec]) -> bool:
        """Run the first of `versions`, under the restrictions of all. True if the server must be opened anew."""
        old, known, self.spec, self._versions = self.spec, bool(self._versions), versions[0], versions
        replaced = not known or (old.usable, old.launch) != (self.spec.usable, self.spec.launch)
        if replaced:
            self._retire()
            if self.spec.usable:
                self._new_link()
        elif self._link:
            self._link.reconfigure(self.spec)
        if known and (not self.spec.usable or (replaced and not self.spec.entry.auto_start)):
            self._publish(ToolSnapshot(), [])
        elif known:
            self._publish(self._shelf, self._problems)
        return replaced or (self.spec.entry.auto_start and not old.entry.auto_start)

    async def open(self, *, lazy: bool) -> None:
        """Returns when the tools are listed, from the cache or live, or the first try has failed."""
        link = self._link
        if link and link.state == "idle" and (lazy or not self.spec.entry.auto_start) and self.spec.client is None:
            cached = await self._site.compute(self._from_cache, self._versions)
            if cached is not None and link is self._link and link.state == "idle":
                self._publish(cached, [])
                return
        if link and link is self._link and self.spec.entry.auto_start:
            await self.start()
        else:
            self._changed()

    async def start(self) -> None:
        """Returns when the server is ready or the try has failed."""
        if self._versions and self.spec.usable:
            with suppress(ToolError, NotSentError):
                await (self._link or self._new_link()).acquire()

    async def stop(self, *, drain: bool) -> None:
        self._retire()
        self._changed()
        if self._retiring:
            await asyncio.wait([link.retire(drain=drain) for link in self._retiring])

    def withdraw(self) -> None:
        """The config no longer has this server."""
        self._versions = ()
        self._retire()
        self._publish(ToolSnapshot(), [])

    async def refresh(self) -> None:
        """List a running server's tools again, and give a failed one another try."""
        if (link := self._link) and (connection := link.live()):
            await self._list_again(link, connection)
        elif link and link.failure:
            await self.start()

    def _new_link(self) -> Supervisor:
        way = connector(self.spec, partial(Session, self.spec.id, self._tools_changed, self._site.ask), self._site)
        # The old process may hold a port or a lock that the new one needs.
        self._link = Supervisor(self.spec, way, self._runner, self._list, lambda _: self._changed(), self._predecessor)
        return self._link

    def _user_link(self, spec: ServerSpec, changed: Callable[[Supervisor], None]) -> Supervisor:
        way = connector(spec, partial(Session, spec.id, None, None), self._site, personal=True)
        return Supervisor(spec, way, self._runner, None, changed)

    def _retire(self) -> None:
        self._users.retire()
        if link := self._link:
            self._link, self._predecessor = None, self._see_off(link)

    def _see_off(self, link: Supervisor) -> "asyncio.Task[None]":
        self._retiring.add(link)
        end = link.retire(drain=True)
        end.add_done_callback(lambda _: self._retiring.discard(link))
        return end

    # Tools

    async def _list(self, link: Supervisor, connection: Session) -> None:
        self._outdated = False
        self._listings_begun = number = self._listings_begun + 1
        raw, problems = await listing.fetch(connection)
        # A start always renews the cache, which goes stale with age.
        is_start, before, versions = link.live() is None, self._shelf, self._versions or (link.spec,)

        def stock() -> ToolSnapshot:
            definitions, faults = listing.check(raw, before.definitions or {}, connection.check_schema)
            problems.extend(faults)
            if link.spec.client is None and (is_start or definitions != before.definitions):
                cache.write(link.spec.launch, list(definitions.values()))
            return before.restocked(definitions, versions, self._offer)

        shelf = await self._site.compute(stock)
        # Listings may overlap, and end in any order.
        if link is self._link and number > self._listing_shown:
            self._listing_shown = number
            self._publish(shelf, problems)

    def _from_cache(self, versions: Sequence[ServerSpec]) -> ToolSnapshot | None:
        if (cached := cache.read(versions[0].launch)) is None:
            return None
        return self._shelf.restocked({each["name"]: each for each in cached}, versions, self._offer)

    def _tools_changed(self) -> None:
        self._outdated = True
        if self._link and self._link.live() and (self._relisting is None or self._relisting.done()):
            self._relisting = self._runner.spawn(self._follow_changes())

    async def _follow_changes(self) -> None:
        pause = _SHORTEST_PAUSE
        while self._outdated and (link := self._link) and (connection := link.live()):
            before = self._shelf.definitions
            await self._list_again(link, connection)
            pause = min(pause * 2, _LONGEST_PAUSE) if self._shelf.definitions == before else _SHORTEST_PAUSE
            await asyncio.sleep(pause)

    async def _list_again(self, link: Supervisor, connection: Session) -> None:
        try:
            async with asyncio.timeout(self.spec.entry.timeout_seconds):
                await self._list(link, connection)
        except (RpcError, ToolError, DiagnosticError, TimeoutError, ConnectionLostError) as error:
            # A connection that is lost is followed by a new one, which lists anyway.
            if connection is link.live():
                why = link.masker.text(getattr(error, "message", str(error))) or "no answer"
                message = f"its changed tools could not be listed ({why.rstrip('.')}), so the earlier list stays."
                self._problems = [
                    DiagnosticError("server_bad_listing", message, "Call registry.reload() to try again.")
                ]
                self._changed()

    def _offer(self, tool: Tool, entry: ServerEntry) -> ToolBinding:
        admit = self._admit if entry.user_headers else None
        return ToolBinding(
            tool, partial(self._run, tool), timeout=entry.timeout_seconds, ensure_ready=self._starting, authorize=admit
        )

    def _publish(self, shelf: ToolSnapshot, problems: list[DiagnosticError]) -> None:
        if shelf.definitions is not None:
            # The config may have changed since the shelf was made.
            shelf = shelf.restocked(shelf.definitions, self._versions, self._offer)
        before, self._shelf, self._problems = self._shelf, shelf, problems
        if shelf is not before:
            self._site.writer.update(*shelf.since(before))
        self._changed()

    def _changed(self) -> None:
        link, status = self._link, self.status()
        found: list[Diagnostic] = [
            self.spec.diagnostic("warning", each.code, f": {each.message}", each.hint) for each in self._problems
        ]
        if link and link.failure:
            found.append(link.failure)
        elif status.state == "idle" and self._shelf.definitions is None and not self.spec.entry.auto_start:
            message = "has auto_start false and no cached tools, so none are listed."
            hint = f'Start it once with registry.start_server("{self.spec.id}").'
            found.append(self.spec.diagnostic("info", "server_not_started", message, hint))
        self._site.writer.report(self, found)
        if status.state != self._announced:
            self._announced = status.state
            self._site.writer.emit(ServerStateChanged(status.id, status.state, status.error))
        # A change that was announced while the server was still starting.
        if self._outdated and status.state == "ready":
            self._tools_changed()

    # Calls

    def _admit(self, context: Context) -> None:
        users.values(self.spec, context)

    def _starting(self) -> Coroutine[Any, Any, None] | None:
        link = self._link
        return None if link and link.live() else self._wait_until_live()

    async def _wait_until_live(self) -> None:
        await run_on(self._runner.loop, self._start_for_a_call())

    async def _start_for_a_call(self) -> None:
        for _ in range(_MOST_SENDS):
            link = self._current_link()
            with suppress(NotSentError), link:
                await link.acquire()
                return
        raise self._not_sent("keeps stopping")

    def _current_link(self) -> Supervisor:
        if self._link is None:
            raise self._not_sent("is stopped", f'The host can start it with start_server("{self.spec.id}").')
        return self._link

    def _not_sent(self, why: str, hint: str | None = None) -> ToolError:
        return ToolError("unavailable", f'The call was not sent: server "{self.spec.id}" {why}.', hint=hint)

    def _run(self, tool: Tool, invocation: Invocation) -> Awaitable[Result]:
        calling = self._call(tool, invocation)
        return calling if self._runner.on_loop_thread else run_on(self._runner.loop, calling)

    async def _call(self, tool: Tool, invocation: Invocation) -> Result:
        retries = int(tool.read_only)
        for _ in range(_MOST_SENDS):
            link = self._link or self._current_link()
            if link.spec.entry.user_headers:
                link = self._users.link(link.spec, invocation.context)
            try:
                with link:
                    connection = link.live() or await link.acquire()
                    offered = self._shelf.offers.get(tool.original_name)
                    if offered is None or (offered.tool is not tool and offered.tool != tool):
                        raise self._not_sent("has just changed this tool", "Look at it again, then repeat the call.")
                    result = results.from_answer(await connection.call_tool(tool, invocation))
                link.answered = True
            except NotSentError:
                continue
            except ConnectionLostError as error:
                if retries and self._link:
                    retries -= 1
                    continue
                message = f'Server "{self.spec.id}" was lost during the call ({error}). The outcome is unknown.'
                hint = "Try again." if tool.read_only else "Check whether it took effect before you repeat it."
                result = Result(error=ToolError("transport", message, hint=hint))
            except RpcError as error:
                result = Result(error=results.from_error(error))
            except ToolError as error:
                result = Result(error=error)
            return mask_failure(result, link.masker) if result.error else result
        raise self._not_sent("keeps stopping")
