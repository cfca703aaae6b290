"""Keeps one server's instructions, prompts, skills and resource reader in the catalog.

They are listed in the background, each by itself, so that no listing can cost the server its tools.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from skillrack.model.binding import ToolBinding
from skillrack.sources.mcp import features, listing
from skillrack.sources.mcp.context import ServerContext, ServerListener
from skillrack.sources.mcp.feature_bindings import FeatureBindings
from skillrack.sources.mcp.features import Features
from skillrack.sources.mcp.pin_filter import PinFilter
from skillrack.sources.mcp.requester import Requester
from skillrack.sources.mcp.session import Session
from skillrack.sources.mcp.supervisor import Supervisor
from skillrack.sources.mcp.tool_list import ToolList
from skillrack.sources.mcp.transport_base import ConnectionLostError
from skillrack.support.errors import DiagnosticError
from skillrack.support.jsondata import JsonObject
from skillrack.support.loop import run_on
from skillrack.support.text import Masker

# The time for all pages of one list, unless the server's `timeout_seconds` is shorter.
_LISTING_SECONDS = 10.0
# How long an opening or a call waits for a list. One that takes longer is published when it arrives.
_WAIT_SECONDS = 2.0
# A listing may itself be what blocks or crashes the server, so it is not repeated at every restart.
_MAX_UNANSWERED = 2

_LISTS = ("prompts", "skills", "resources")


@dataclass(eq=False)
class FeatureList:
    """For the registry's loop only, though any thread may read `instructions`.

    Attributes:
        features: What the server has listed.
        instructions: The server's instructions as the catalog has them.
    """

    _server_id: str
    _context: ServerContext
    _tools: ToolList
    _pin_filter: PinFilter
    _requester: Requester
    _listener: ServerListener

    def __post_init__(self) -> None:
        self.features = Features()
        self.instructions: str | None = None
        self.bindings = FeatureBindings(self._server_id, self._requester, self._bind, self._list_skills_again)
        self._published: object = None
        self._resources_revision = 0
        self._problems: dict[str, list[DiagnosticError]] = {}
        self._connection: tuple[Supervisor, Session] | None = None
        self._launch: str | None = None
        self._listed_at = 0.0
        self._not_received: set[str] = set()
        """The lists that the latest session declares and has not delivered yet."""
        self._refreshers: dict[str, listing.Refresher] = {}
        """One for each list that the latest session declares."""
        self._unanswered: Counter[str] = Counter()
        self._opening: asyncio.Task[None] | None = None
        self._saved: Features | None = None
        self._saving = asyncio.Lock()

    @property
    def problems(self) -> list[DiagnosticError]:
        return [problem for group in self._problems.values() for problem in group]

    def publish(self) -> None:
        """Bring the catalog up to date with `features`, the server's tools and its entry."""
        snapshot = self._tools.snapshot
        # Nothing is published before the tools are known, because a restricted tool leaves the features out.
        current = Features() if snapshot.definitions is None else self.features
        self._requester = self.bindings.requester = self._requester.at_current_location()
        state = current, snapshot, self._requester, self._tools.specs, self._resources_revision, self._pin_filter.pins
        if state == self._published:
            return
        self._published = state
        self._requester.use(current)
        asks_for_resources = all(spec.entry.resources for spec in self._tools.specs)
        current = self._pin_filter.admit_features(current, resources_exempt=asks_for_resources)
        changed, removed = self.bindings.rebuild(current, self._tools.specs, snapshot, self._resources_revision)
        self._context.require_skill_file_reader(self, required=self.bindings.has_skill_files)
        self._context.writer.update(changed, removed)
        if current.instructions != self.instructions:
            self.instructions = current.instructions
            self._context.writer.set_instructions(self._server_id, current.instructions)

    def clear(self) -> None:
        """Take everything out of the catalog."""
        self._stop_listing()
        self._problems = {}
        self.features = Features()
        self.publish()

    def use_cached(self, launch: str, cached: Features) -> None:
        self._launch = launch
        self.features = cached

    def start(self, supervisor: Supervisor, session: Session) -> None:
        """Begin to list what the server of a new session declares."""
        self._stop_listing()
        self._connection = supervisor, session
        info = session.info
        known = self.features
        if self._launch != (launch := supervisor.spec.launch_digest):
            self._launch = launch
            self._unanswered.clear()
            known = replace(known, has_resources=False)
        instructions, self._problems["instructions"] = features.check_instructions(
            info.result.get("instructions"), supervisor.credential_masker()
        )
        self.features = Features(
            instructions,
            known.prompts if info.declares("prompts") else {},
            known.skills if info.declares("skills") else {},
            has_resources=known.has_resources and info.declares("resources"),
            completes=info.declares("completions"),
            sends_updates=info.declares("resources", "subscribe"),
        )
        for name in _LISTS:
            if info.declares(name):
                load = partial(self._list, name, supervisor, session)
                self._refreshers[name] = listing.Refresher(
                    self._context.runner, load, lambda: not session.closed.done()
                )
            else:
                self._problems.pop(name, None)
        self._not_received = set(self._refreshers)
        # A start always renews the cache, which expires with age.
        self._saved = None
        self._invalidate_all()
        self.publish()
        self._listener.on_status_changed()
        self._opening = self._context.runner.spawn(self._open())

    async def wait_opened(self) -> None:
        """Return when the latest session's lists have arrived, or have been waited for long enough."""
        if self._opening:
            await asyncio.wait([self._opening])

    async def wait_listed(self) -> list[str]:
        """Wait until each list has arrived or failed, however slow the server is. Return the names of the failed."""
        await self._wait_for(_LISTS, _LISTING_SECONDS)
        return [name for name in _LISTS if name in self._not_received]

    async def refresh(self) -> None:
        """List everything again, also what has gone unanswered too often."""
        self._unanswered.clear()
        self._invalidate_all()
        await self._wait_for_all()

    def refresh_if_old(self) -> None:
        """List again in the background, for a server that may change without announcing it."""
        if time.monotonic() - self._listed_at > listing.MAX_AGE_SECONDS:
            self._invalidate_all()

    def list_changed(self, name: str) -> None:
        """The server has announced a change to its "prompts" or "resources". Skills are resources."""
        if name == "resources":
            self._resources_revision += 1
        self._invalidate(("resources", "skills") if name == "resources" else (name,))

    def link_returned(self) -> None:
        """A result has a link, so the server has resources even if it lists none."""
        if not self.features.has_resources and self._connection and self._connection[1].info.declares("resources"):
            self.features = replace(self.features, has_resources=True)
            self.publish()
            self._context.runner.spawn(self._save())

    # Listing

    def _stop_listing(self) -> None:
        self._connection = None
        while self._refreshers:
            self._refreshers.popitem()[1].cancel()

    def _invalidate_all(self) -> None:
        self._listed_at = time.monotonic()
        self._invalidate(_LISTS)

    def _invalidate(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._refreshers and self._unanswered[name] < _MAX_UNANSWERED:
                self._refreshers[name].invalidate()

    def _is_listing(self, name: str) -> bool:
        refresher = self._refreshers.get(name)
        return refresher is not None and refresher.is_busy

    async def _open(self) -> None:
        await self._wait_for_all()
        await self._save()

    async def _wait_for_all(self) -> None:
        for name in await self._wait_for(_LISTS):
            self._problems[name] = [_not_listed(name, f"no response in {_WAIT_SECONDS:g} s so far")]
            self._listener.on_status_changed()

    async def _wait_for(self, names: Iterable[str], seconds: float = _WAIT_SECONDS) -> list[str]:
        """Wait for the listings that are running or due. Return the names of those that have not ended in time."""
        waits = {name: asyncio.create_task(self._refresh_if_listing(name)) for name in names}
        try:
            await asyncio.wait(waits.values(), timeout=seconds)
            return [name for name, wait in waits.items() if not wait.done()]
        finally:
            for wait in waits.values():
                wait.cancel()

    async def _refresh_if_listing(self, name: str) -> None:
        if self._is_listing(name):
            await self._refreshers[name].refresh()

    async def _list_skills_again(self) -> None:
        async def list_and_wait() -> None:
            self._invalidate(["skills"])
            await self._wait_for(["skills"])

        await run_on(self._context.runner.loop, list_and_wait())

    async def _list(self, name: str, supervisor: Supervisor, session: Session) -> None:
        if session.closed.done() or self._connection != (supervisor, session):
            return
        seconds = min(_LISTING_SECONDS, supervisor.spec.entry.timeout_seconds)
        try:
            async with asyncio.timeout(seconds):
                found, problems = await self._fetch(name, supervisor, session)
            self._unanswered[name] = 0
            self._not_received.discard(name)
        except listing.ERRORS as error:
            if isinstance(error, ConnectionLostError) and supervisor.is_retired:
                return
            if isinstance(error, TimeoutError | ConnectionLostError):
                self._unanswered[name] += 1
            reason = listing.failure_reason(error, supervisor.masker)
            found = {}
            problems = [_not_listed(name, reason or f"no response in {seconds:g} s")]
        self._problems[name] = problems
        if any(getattr(self.features, field) != value for field, value in found.items()):
            self._refreshers[name].reset_pause()
        self.features = replace(self.features, **found)
        self.publish()
        self._listener.on_status_changed()
        if self._opening and self._opening.done():
            self._context.runner.spawn(self._save())

    async def _fetch(
        self, name: str, supervisor: Supervisor, session: Session
    ) -> tuple[dict[str, Any], list[DiagnosticError]]:
        """Return the fields of Features that follow from one list, and its problems."""
        if name == "resources":
            entry = supervisor.spec.entry
            # The shared connection may be shown none of the resources that each user has.
            is_known = self.features.has_resources or bool(entry.user_headers and entry.resources)
            found = is_known or await listing.has_resources(session.request)
            return {"has_resources": True} if found else {}, []
        listed = await listing.fetch(session.request, f"{name}/list", name, from_tenant=supervisor.spec.from_tenant)
        if not listed.items:
            return {name: {}}, listed.problems
        check = features.check_prompts if name == "prompts" else _check_skills
        usable, problems = await self._context.compute(check, listed.items, supervisor.credential_masker())
        return {name: usable}, listed.problems + problems

    async def _save(self) -> None:
        async with self._saving:
            if self._connection and self._launch and self._saved != self.features:
                self._saved = self.features
                if self._connection[0].spec.uses_cache:
                    await self._context.compute(features.write_cache, self._launch, self.features)

    # Calls

    def _bind(self, binding: ToolBinding) -> ToolBinding:
        binding = self._tools.caller.with_server_settings(binding, self._tools.specs[0].entry, self._requester.location)
        # The resource reader waits for the list of skills, because it must know which files belong to them.
        name = "prompts" if binding.tool.kind == "prompt" else "skills"
        return binding.with_server(ensure_ready=partial(self._ensure_ready, name, binding.server.ensure_ready))

    def _ensure_ready(
        self, name: str, server_ready: Callable[[], Awaitable[None] | None] | None
    ) -> Awaitable[None] | None:
        starting = server_ready() if server_ready else None
        if starting is None and not self._is_listing(name):
            return None
        return self._wait_until_ready(name, starting)

    async def _wait_until_ready(self, name: str, starting: Awaitable[None] | None) -> None:
        if starting:
            await starting
        await run_on(self._context.runner.loop, self._wait_for([name]))


def _not_listed(name: str, reason: str) -> DiagnosticError:
    message = f"its {name} could not be listed ({reason})."
    return DiagnosticError("server_bad_listing", message, "Its tools work. registry.reload() asks again.")


def _check_skills(listed: list[Any], masker: Masker) -> tuple[dict[str, JsonObject], list[DiagnosticError]]:
    # Imported here, in a thread, because few servers have skills and they need a YAML parser.
    from skillrack.sources.mcp import skills

    return skills.check_all(listed, masker)
