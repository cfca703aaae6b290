"""One configured server: its parts, its lifetime and its status."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from operator import is_

from skillrack.model.events import ServerState, ServerStateChanged, ServerStatus
from skillrack.sources.config.pins import ListedPins, Pins
from skillrack.sources.config.spec import ServerSpec
from skillrack.sources.mcp.connections import Connections
from skillrack.sources.mcp.context import ServerContext
from skillrack.sources.mcp.lists import ServerLists
from skillrack.sources.mcp.publisher import Publisher
from skillrack.sources.mcp.transport_base import NotSentError
from skillrack.support.errors import Diagnostic, ToolError


class Server:
    """For the registry's loop only, except that any thread may call `status`."""

    def __init__(self, spec: ServerSpec, context: ServerContext) -> None:
        self.specs: Sequence[ServerSpec] = ()
        """The versions of its entry whose restrictions apply. Empty before `configure`, and after `remove`."""
        self._context = context
        self.connections = Connections(spec, context, self._report)
        self.lists = ServerLists(self.connections, lambda tools: self.publisher.prepare(tools), self._publish)
        self.publisher: Publisher = Publisher(self.lists)
        self._reported_state: ServerState | None = None

    @property
    def spec(self) -> ServerSpec:
        return self.connections.spec

    def status(self) -> ServerStatus:
        spec = self.spec
        supervisor = self.connections.shared
        session = supervisor and supervisor.live()
        state: ServerState = "disabled" if spec.disabled else "failed" if spec.problem else "stopped"
        return ServerStatus(
            spec.id,
            spec.entry.name or spec.id,
            supervisor.state if supervisor else state,
            len(self.publisher.caller.tools),
            pid=session.pid if session else None,
            protocol_version=session.protocol_version if session else None,
            startup_seconds=supervisor.startup_seconds if supervisor else None,
            error=supervisor.diagnostic.message if supervisor and supervisor.diagnostic else spec.problem,
            required=spec.required,
            instructions=self.publisher.instructions,
        )

    # Lifetime

    def has_specs(self, specs: Sequence[ServerSpec]) -> bool:
        """Whether `configure` was last given these very objects."""
        return len(specs) == len(self.specs) and all(map(is_, specs, self.specs))

    def configure(self, specs: Sequence[ServerSpec]) -> bool:
        """Run the first of `specs`, under the restrictions of all. Return True if `open` must be called."""
        previous = self.spec
        spec = specs[0]
        was_configured = bool(self.specs)
        self.specs = specs
        is_same_launch = previous.launch_digest == spec.launch_digest and previous.client is spec.client
        replaced = not was_configured or previous.usable != spec.usable or not is_same_launch
        self.connections.configure(spec, restart=replaced)
        self.publisher.configure(specs)
        if was_configured and (not spec.usable or (replaced and not spec.entry.auto_start)):
            self.lists.reset()
        elif was_configured:
            self._publish()
        return replaced or (spec.entry.auto_start and not previous.entry.auto_start)

    def pin(self, pins: Sequence[Pins]) -> None:
        """Use only what is in each of `pins` that has this server."""
        own = tuple(each[self.spec.id] for each in pins if self.spec.id in each)
        if own != self.publisher.pin_filter.pins:
            self.publisher.pin_filter.pins = own
            self._republish()

    async def current_pins(self) -> ListedPins | None:
        """Return the pins for all that the server lists live, or None if it does not start."""
        await self.start()
        if self.status().state != "ready":
            return None
        failed_lists = await self.lists.wait_listed()
        return ListedPins(self.publisher.pin_filter.current(), failed_lists)

    async def open(self, *, lazy: bool) -> None:
        """Return when the tools are listed, from the cache or live, or the first attempt has failed."""
        supervisor = self.connections.shared
        # A required server starts at once, or the host would report that it is ready without having tried it.
        lazy = lazy and not self.spec.required
        may_use_cache = (lazy or not self.spec.entry.auto_start) and self.spec.uses_cache
        if supervisor and supervisor.state == "idle" and may_use_cache and await self.lists.use_cache(supervisor):
            return
        if supervisor and supervisor is self.connections.shared and self.spec.entry.auto_start:
            await self.start()
        else:
            self._report()

    async def start(self) -> None:
        """Return when the server is ready or the attempt has failed."""
        if self.specs and self.spec.usable:
            with suppress(ToolError, NotSentError):
                await self.connections.ensure_shared().acquire()
                await self.lists.wait_opened()

    async def stop(self, *, drain: bool) -> None:
        """Return when all its connections have closed. With `drain`, running calls finish first."""
        self.connections.retire_all()
        self._report()
        await self.connections.wait_stopped(drain=drain)

    def remove(self) -> None:
        """Stop the server in the background, and take its tools out of the catalog."""
        self.specs = ()
        self.connections.retire_all()
        self.lists.reset()

    async def refresh(self) -> None:
        """List a running server's tools again, or give a failed one another attempt."""
        supervisor = self.connections.shared
        if supervisor and supervisor.live():
            await self.lists.refresh()
        elif supervisor and (supervisor.diagnostic or supervisor.state == "starting"):
            await self.start()
        # A reload clears the history of hints. Publishing refills it, also if the server was not listed again.
        self._republish()

    # Publishing

    def _republish(self) -> None:
        """Apply the current pins and history of hints to the tools, if those are known."""
        if self.lists.listed.tools is not None:
            self._publish()

    def _publish(self, with_tools: bool = True) -> None:
        self.publisher.publish(with_tools)
        self._report()

    def _report(self) -> None:
        """Publish the server's diagnostics, and an event if its state has changed."""
        status = self.status()
        self._context.writer.report(self, self._diagnostics(status.state))
        if status.state != self._reported_state:
            self._reported_state = status.state
            self._context.writer.emit(ServerStateChanged(status.id, status.state, status.error))
            # A change may have been announced while the server was still starting.
            self.lists.tools.resume()

    def _diagnostics(self, state: ServerState) -> Iterator[Diagnostic]:
        spec = self.spec
        # For a server that is down, the failed listings of its features would only repeat its own diagnostic.
        groups = (group for name, group in self.lists.problems.items() if name == "tools" or state != "failed")
        for each in chain(*groups, self.publisher.problems()):
            yield spec.diagnostic("warning", each.code, f": {each.message}", each.hint)
        supervisor = self.connections.shared
        if supervisor and supervisor.diagnostic:
            yield supervisor.diagnostic
        elif state == "idle" and self.lists.listed.tools is None and not spec.entry.auto_start:
            message = "has auto_start false and no cached tools, so none are listed."
            hint = f'Start it once with registry.start_server("{spec.id}").'
            yield spec.diagnostic("info", "server_not_started", message, hint)
