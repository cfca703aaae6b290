"""Keeps what one server lists up to date, in memory and in the cache.

Its features (prompts, skills and resources) are listed in the background, each by itself, so that no listing can cost
the server its tools.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from skillrack.sources.mcp import cache, definitions, listing
from skillrack.sources.mcp.connections import Connections, not_sent
from skillrack.sources.mcp.definitions import Definitions, Listed
from skillrack.sources.mcp.session import Session
from skillrack.sources.mcp.supervisor import Supervisor, unsent_because
from skillrack.sources.mcp.transport_base import ConnectionLostError, NotSentError, refuses_credentials
from skillrack.support.errors import DiagnosticError, ToolError, mask_error
from skillrack.support.loop import run_on

MAX_ATTEMPTS = 5
"""A call that was never sent is harmless to send again, but a server that keeps exiting must not hold it for ever."""

_FEATURES = ("prompts", "skills", "resources")
# The time for all pages of one feature's list, unless the server's `timeout_seconds` is shorter.
_LISTING_SECONDS = 10.0
# How long an opening or a call waits for a feature's list. One that takes longer is published when it arrives.
_WAIT_SECONDS = 2.0
# A listing may itself be what blocks or crashes the server, so it is not repeated at every restart.
_MAX_UNANSWERED = 2


class ServerLists:
    """Lists whenever the shared connection opens or reports a change. For the registry's loop only, unless noted.

    Args:
        connections: The server's connections.
        prepare: Called in a thread with the tools that are about to be in `listed`.
        on_listed: Called when `listed` or `problems` may have changed, with True if the tools were listed too.

    Attributes:
        listed: What the server has listed, live or in the cache.
        problems: What was wrong with the latest listings, by the name of the list.
        tools: Lists the tools again. Its `refresh` returns None on success, NotSentError if the session has ended,
            and otherwise the ToolError for a waiting call.
        resources_revision: Counts the changes to its resources that the server has announced.
    """

    def __init__(
        self, connections: Connections, prepare: Callable[[Definitions], None], on_listed: Callable[[bool], None]
    ) -> None:
        self.connections = connections
        connections.on_connected = self._on_connected
        connections.on_list_changed = self._on_list_changed
        self._context = connections.context
        self._prepare = prepare
        self._on_listed = on_listed
        self.listed = Listed()
        self.problems: dict[str, list[DiagnosticError]] = {}
        self.resources_revision = 0
        runner = self._context.runner
        self.tools = listing.Refresher(runner, self._list_tools_again, connections.is_live)
        self._features = {
            name: listing.Refresher(runner, partial(self._list_feature, name), partial(self._can_list, name))
            for name in _FEATURES
        }
        self._connection: tuple[Supervisor, Session] | None = None
        self._launch: str | None = None
        self._features_listed_at = 0.0
        self._not_received: set[str] = set()
        """The features that the latest session declares and has not delivered yet."""
        self._unanswered: Counter[str] = Counter()
        self._opening: asyncio.Task[None] | None = None
        self._is_opened = False
        self._saving = asyncio.Lock()

    def reset(self, listed: Listed | None = None) -> None:
        """Forget all that the server has listed, and take `listed` in its place."""
        self._use_connection(None)
        self.problems = {}
        self.listed = listed or Listed()
        self._on_listed(True)

    async def use_cache(self, supervisor: Supervisor) -> bool:
        """Take the lists from the cache. Return False if it has none, or if the server is no longer idle."""

        def read() -> Listed | None:
            if cached := cache.read(supervisor.spec):
                self._prepare(cached.tools or {})
            return cached

        cached = await self._context.compute(read)
        if cached is None or supervisor is not self.connections.shared or supervisor.state != "idle":
            return False
        self._launch = supervisor.spec.launch_digest
        self.reset(cached)
        return True

    async def refresh(self) -> None:
        """List everything again, also what has gone unanswered too often."""
        self.tools.invalidate()
        await self.tools.refresh()
        self._unanswered.clear()
        self._invalidate_features()
        await self._wait_for_features()

    async def refresh_skills(self) -> None:
        """List the skills again."""
        self._features["skills"].invalidate()
        await self._wait_for(["skills"])

    def link_returned(self) -> None:
        """Note that a result has a link, so that the server has resources even if it lists none."""
        if not self.listed.has_resources and self._connection and self._connection[1].info.declares("resources"):
            self.listed = replace(self.listed, has_resources=True)
            self._on_listed(False)
            self._context.runner.spawn(self._save())

    # Waiting

    def ensure_current(self, feature: str | None = None) -> Awaitable[None] | None:
        """Implements `ServerPart.ensure_ready` for the tools, and for one feature too. It works from any loop."""
        supervisor = self.connections.shared
        is_current = supervisor and supervisor.live() and time.monotonic() < self.tools.expires_at
        if is_current and not (feature and self._features[feature].is_busy):
            return None
        return run_on(self._context.runner.loop, self._wait_for_call(feature))

    async def _wait_for_call(self, feature: str | None) -> None:
        try:
            await self.wait_for_tools()
        except ToolError:
            # The server has just refused the shared credentials. The call goes on with the caller's own tools.
            if not self.connections.lists_per_user:
                raise
        if feature:
            await self._wait_for([feature])

    async def wait_for_tools(self) -> None:
        """Start the server if it is not running, and list its tools if they may have changed. Raises ToolError."""
        for _ in range(MAX_ATTEMPTS):
            if self.connections.lists_per_user:
                raise not_sent(self.connections.spec, "has just changed its tools", "Retry.")
            with suppress(NotSentError), self.connections.require_shared() as supervisor:
                if supervisor.live() is None:
                    await supervisor.acquire()
                elif time.monotonic() >= self.tools.expires_at and (error := await self.tools.refresh()):
                    raise mask_error(error, supervisor.masker) if isinstance(error, ToolError) else error
                return
        raise not_sent(self.connections.spec, "keeps stopping")

    async def wait_opened(self) -> None:
        """Return when the latest session's lists have arrived, or have been waited for long enough."""
        if self._opening:
            await asyncio.wait([self._opening])

    async def wait_listed(self) -> list[str]:
        """Wait until each list has arrived or failed, however slow the server is. Return the names of the failed."""
        await self._wait_for(_FEATURES, _LISTING_SECONDS)
        return [name for name in _FEATURES if name in self._not_received]

    async def _wait_for_features(self) -> None:
        for name in await self._wait_for(_FEATURES):
            self.problems[name] = [_not_listed(name, f"no response in {_WAIT_SECONDS:g} s so far")]
            self._on_listed(False)

    async def _wait_for(self, names: Iterable[str], seconds: float = _WAIT_SECONDS) -> list[str]:
        """Wait for the listings that are running or due. Return the names of those that have not ended in time."""
        busy = {name: self._features[name] for name in names if self._features[name].is_busy}
        try:
            async with asyncio.timeout(seconds):
                await asyncio.gather(*(each.refresh() for each in busy.values()))
        except TimeoutError:
            return [name for name, each in busy.items() if each.is_busy]
        return []

    # Events of the shared connection

    async def _on_connected(self, supervisor: Supervisor, session: Session) -> None:
        self._opening = None
        self._is_opened = False
        # Listing everything at once saves a remote server a round trip. A local server may answer its requests in
        # order, so its tools are listed first.
        is_remote = supervisor.spec.entry.url is not None
        if is_remote:
            self._start_features(supervisor, session)
        await self._list_tools(supervisor, session)
        if not is_remote:
            self._start_features(supervisor, session)
        self._opening = self._context.runner.spawn(self._finish_opening())

    async def _finish_opening(self) -> None:
        await self._wait_for_features()
        self._is_opened = True
        # A start always renews the cache, which expires with age.
        await self._save()

    def _on_list_changed(self, name: str) -> None:
        (self.tools if name == "tools" else self._features[name]).invalidate()
        if name == "resources":
            self.resources_revision += 1
            # Skills are resources too.
            self._features["skills"].invalidate()

    # Tools

    async def _list_tools(self, supervisor: Supervisor, session: Session) -> None:
        """Raises what `listing.fetch` does."""
        version = self.tools.begin_listing()
        starting = supervisor.live() is None
        spec = supervisor.spec
        fetched = await listing.fetch(session.request, "tools/list", "tools", from_tenant=spec.from_tenant)
        known = self.listed.tools or self._context.latest_definitions.get(spec.id, {})
        masker = supervisor.credential_masker

        def check() -> tuple[Definitions, list[DiagnosticError]]:
            checked = definitions.check_tools(fetched.items, known, masker, param_headers=session.uses_param_headers)
            self._prepare(checked[0])
            return checked

        tools, problems = await self._context.compute(check)
        # A list from a session that has been replaced must not overwrite that of its successor.
        if supervisor is not self.connections.shared or not (starting or session is supervisor.live()):
            return
        if spec.copy_of:
            self._context.latest_definitions[spec.id] = tools
        max_age = fetched.max_age(remote=spec.entry.command is None, hears_of_changes=session.hears_of_changes)
        self.tools.keep_for(max_age, version)
        # A server may change its features without announcing it.
        if time.monotonic() - self._features_listed_at > listing.MAX_AGE_SECONDS:
            self._invalidate_features()
        await self._record("tools", {"tools": tools}, fetched.problems + problems)

    async def _list_tools_again(self) -> Exception | None:
        supervisor = self.connections.shared
        session = supervisor.live() if supervisor else None
        if supervisor is None or session is None:
            return NotSentError("it has stopped")
        try:
            async with asyncio.timeout(supervisor.spec.entry.timeout_seconds):
                try:
                    await self._list_tools(supervisor, session)
                except ConnectionLostError:
                    # Over HTTP, one request can break while the session lasts. If the session has ended, another
                    # attempt would count as the listing for a change that its successor has announced.
                    if session is not supervisor.live():
                        raise
                    await self._list_tools(supervisor, session)
        except listing.ERRORS as error:
            if session is supervisor.live():
                return self._tools_not_listed(supervisor, error)
        # The next session lists the tools when it starts.
        return None if session is supervisor.live() else NotSentError("it has stopped")

    def _tools_not_listed(self, supervisor: Supervisor, error: Exception) -> ToolError:
        reason = listing.failure_reason(error, supervisor.masker) or "no response"
        message = f"its tools could not be listed again ({reason}). The earlier list stays, but no call is sent."
        hint = "The next call, or registry.reload(), tries again."
        self.problems["tools"] = [DiagnosticError("server_bad_listing", message, hint)]
        self.tools.expires_at = 0.0
        supervisor.was_refused = refuses_credentials(error)
        self._on_listed(False)
        subject = f'the tools of server "{supervisor.spec.id}"'
        failure = unsent_because(error, f"{subject} may have changed, and could not be listed again ({reason}).")
        if not isinstance(error, ToolError):
            failure.hint = "Retry in a moment."
        return failure

    # Features

    def _use_connection(self, connection: tuple[Supervisor, Session] | None) -> None:
        self._connection = connection
        for refresher in self._features.values():
            refresher.cancel()

    def _start_features(self, supervisor: Supervisor, session: Session) -> None:
        self._use_connection((supervisor, session))
        info = session.info
        known = self.listed
        if self._launch != (launch := supervisor.spec.launch_digest):
            self._launch = launch
            self._unanswered.clear()
            known = replace(known, has_resources=False)
        self._not_received = set(filter(info.declares, _FEATURES))
        self.problems = {name: each for name, each in self.problems.items() if name == "tools" or info.declares(name)}
        instructions, self.problems["instructions"] = definitions.check_instructions(
            info.result.get("instructions"), supervisor.credential_masker
        )
        self.listed = Listed(
            known.tools,
            instructions,
            known.prompts if info.declares("prompts") else {},
            known.skills if info.declares("skills") else {},
            has_resources=known.has_resources and info.declares("resources"),
            completes=info.declares("completions"),
            sends_updates=info.declares("resources", "subscribe"),
        )
        self._invalidate_features()
        self._on_listed(False)

    def _invalidate_features(self) -> None:
        self._features_listed_at = time.monotonic()
        for refresher in self._features.values():
            refresher.invalidate()

    def _can_list(self, name: str) -> bool:
        # The connection is read once, because `ensure_current` gets here from any thread.
        if (connection := self._connection) is None or self._unanswered[name] >= _MAX_UNANSWERED:
            return False
        session = connection[1]
        return session.info.declares(name) and not session.closed.done()

    async def _list_feature(self, name: str) -> None:
        if self._connection is None or not self._can_list(name):
            return
        supervisor, session = self._connection
        seconds = min(_LISTING_SECONDS, supervisor.spec.entry.timeout_seconds)
        try:
            async with asyncio.timeout(seconds):
                fields, problems = await self._fetch_feature(name, supervisor, session)
            self._unanswered[name] = 0
            self._not_received.discard(name)
        except listing.ERRORS as error:
            if isinstance(error, ConnectionLostError) and supervisor.is_retired:
                return
            if isinstance(error, TimeoutError | ConnectionLostError):
                self._unanswered[name] += 1
            reason = listing.failure_reason(error, supervisor.masker) or f"no response in {seconds:g} s"
            fields = {}
            problems = [_not_listed(name, reason)]
        await self._record(name, fields, problems)

    async def _fetch_feature(
        self, name: str, supervisor: Supervisor, session: Session
    ) -> tuple[dict[str, Any], list[DiagnosticError]]:
        """Return the fields of Listed that follow from one list, and its problems."""
        if name == "resources":
            entry = supervisor.spec.entry
            # The shared connection may be shown none of the resources that each user has.
            is_known = self.listed.has_resources or bool(entry.user_headers and entry.resources)
            found = is_known or await listing.has_resources(session.request)
            return {"has_resources": True} if found else {}, []
        fetched = await listing.fetch(session.request, f"{name}/list", name, from_tenant=supervisor.spec.from_tenant)
        if not fetched.items:
            return {name: {}}, fetched.problems
        check = definitions.check_prompts if name == "prompts" else definitions.check_skills
        usable, problems = await self._context.compute(check, fetched.items, supervisor.credential_masker)
        return {name: usable}, fetched.problems + problems

    # Results

    async def _record(self, name: str, fields: dict[str, Any], problems: list[DiagnosticError]) -> None:
        before = self.listed
        self.listed = replace(before, **fields)
        self.problems[name] = problems
        self._on_listed(name == "tools")
        if self.listed != before:
            self._features.get(name, self.tools).reset_pause()
            # The opening saves all lists together, so that the cache never has only some of them.
            if self._is_opened:
                await self._save()

    async def _save(self) -> None:
        async with self._saving:
            # While a start is under way, the tools may still be those of an earlier entry.
            if self._opening and self._connection and self._connection[0].spec.uses_cache:
                await self._context.compute(cache.write, self._connection[0].spec, self.listed)


def _not_listed(name: str, reason: str) -> DiagnosticError:
    message = f"its {name} could not be listed ({reason})."
    return DiagnosticError("server_bad_listing", message, "Its tools work. registry.reload() asks again.")
