"""Keeps one server's tools in the catalog, and lists them again when they may have changed."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from skillrack.sources.config.spec import ServerSpec
from skillrack.sources.mcp import cache, definitions, listing
from skillrack.sources.mcp.connections import Connections
from skillrack.sources.mcp.context import ServerContext, ServerListener
from skillrack.sources.mcp.definitions import ToolSnapshot
from skillrack.sources.mcp.hints import HintHistory
from skillrack.sources.mcp.pin_filter import PinFilter
from skillrack.sources.mcp.requester import Requester
from skillrack.sources.mcp.session import Session
from skillrack.sources.mcp.supervisor import Supervisor, unsent_because
from skillrack.sources.mcp.tool_calls import ToolCaller
from skillrack.sources.mcp.transport_base import ConnectionLostError, NotSentError, refuses_credentials
from skillrack.support.errors import DiagnosticError, ToolError


@dataclass(eq=False)
class ToolList:
    """For the registry's loop only, though any thread may read the attributes.

    Attributes:
        specs: The versions of the server's entry whose restrictions apply.
        snapshot: What the catalog has.
        problems: What was wrong with the latest listing.
        refresher: Lists the tools again. Its `refresh` returns None on success, NotSentError if the session has ended,
            and otherwise the ToolError for a waiting call.
        caller: Makes the bindings.
    """

    _context: ServerContext
    _connections: Connections
    _pin_filter: PinFilter
    _requester: Requester
    _listener: ServerListener

    def __post_init__(self) -> None:
        self.specs: Sequence[ServerSpec] = ()
        self.snapshot = ToolSnapshot()
        self.problems: list[DiagnosticError] = []
        self.refresher = listing.Refresher(self._context.runner, self._load_again, self._connections.is_live)
        self.caller = ToolCaller(self._connections, self._context.runner, self.refresher, self._requester)
        server_id = self._connections.spec.id
        history = HintHistory(server_id, listing.max_items(from_tenant=self._connections.spec.from_tenant))
        self._hint_history = self._context.hint_histories.setdefault(server_id, history)

    def publish(self, snapshot: ToolSnapshot, problems: list[DiagnosticError]) -> None:
        admitted = self._pin_filter.admit("tools", snapshot.definitions or {})
        if snapshot.definitions is not None:
            left_out = snapshot.definitions.keys() - admitted.keys()
            overrides = dict.fromkeys(left_out) | self._hint_history.record(admitted)
            # The config, too, may have changed since the snapshot was built.
            snapshot = snapshot.rebuild(snapshot.definitions, self.specs, self.caller.bind, overrides)
        before = self.snapshot
        self.snapshot = snapshot
        self.caller.tools = snapshot.tools
        self.problems = problems
        changed, removed = snapshot.changes_since(before)
        if changed or removed:
            self.refresher.reset_pause()
            self._context.writer.update(changed, removed)
        self._listener.on_tools_published()

    def republish(self) -> None:
        """Apply the current pins and history of hints to the tools that are known."""
        if self.snapshot.definitions is not None:
            self.publish(self.snapshot, self.problems)

    async def read_cache(self) -> ToolSnapshot | None:
        specs = self.specs

        def read() -> ToolSnapshot | None:
            cached = cache.read(specs[0].launch_digest)
            if cached is None:
                return None
            return self.snapshot.rebuild({each["name"]: each for each in cached}, specs, self.caller.bind)

        return await self._context.compute(read)

    async def load(self, supervisor: Supervisor, session: Session) -> None:
        """List the tools and publish them. Raises what `listing.fetch` does."""
        version = self.refresher.begin_listing()
        starting = supervisor.live() is None
        listed = await listing.fetch(session.request, "tools/list", "tools", from_tenant=supervisor.spec.from_tenant)
        before = self.snapshot
        spec = supervisor.spec
        specs = self.specs or (spec,)
        masker = supervisor.credential_masker()

        def build() -> tuple[ToolSnapshot, list[DiagnosticError]]:
            known = (
                self._context.latest_definitions.get(spec.id, {}) if before.definitions is None else before.definitions
            )
            usable, problems = definitions.check_tools(
                listed.items, known, masker, param_headers=session.uses_param_headers
            )
            unchanged = usable == before.definitions
            if spec.copy_of:
                self._context.latest_definitions[spec.id] = usable
            # A start always renews the cache, which expires with age.
            if spec.uses_cache and (starting or not unchanged):
                cache.write(spec.launch_digest, list(usable.values()))
            return before.rebuild(known if unchanged else usable, specs, self.caller.bind), problems

        snapshot, problems = await self._context.compute(build)
        # A list from a session that has been replaced must not overwrite that of its successor.
        if supervisor is self._connections.shared and (starting or session is supervisor.live()):
            self.publish(snapshot, listed.problems + problems)
            max_age = listed.max_age(remote=spec.entry.command is None, hears_of_changes=session.hears_of_changes)
            self.refresher.keep_for(max_age, version)

    async def _load_again(self) -> Exception | None:
        supervisor = self._connections.shared
        session = supervisor.live() if supervisor else None
        if supervisor is None or session is None:
            return NotSentError("it has stopped")
        try:
            async with asyncio.timeout(supervisor.spec.entry.timeout_seconds):
                try:
                    await self.load(supervisor, session)
                except ConnectionLostError:
                    # Over HTTP, one request can break while the session lasts.
                    if session is not supervisor.live():
                        raise
                    await self.load(supervisor, session)
        except listing.ERRORS as error:
            if session is supervisor.live():
                return self._listing_failed(supervisor, error)
        # The next session lists the tools when it starts.
        return None if session is supervisor.live() else NotSentError("it has stopped")

    def _listing_failed(self, supervisor: Supervisor, error: Exception) -> ToolError:
        reason = listing.failure_reason(error, supervisor.masker) or "no response"
        message = f"its tools could not be listed again ({reason}). The earlier list stays, but no call is sent."
        hint = "The next call, or registry.reload(), tries again."
        self.problems = [DiagnosticError("server_bad_listing", message, hint)]
        self.refresher.expires_at = 0.0
        supervisor.was_refused = refuses_credentials(error)
        self._listener.on_status_changed()
        subject = f'the tools of server "{supervisor.spec.id}"'
        failure = unsent_because(error, f"{subject} may have changed, and could not be listed again ({reason}).")
        if not isinstance(error, ToolError):
            failure.hint = "Retry in a moment."
        return failure
