"""Who is calling, and which tools exist for them. Listing, search and calls all look tools up here."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from skillrack.catalog.snapshot import Entry, Snapshot
from skillrack.policy.compiled import CompiledPolicy, PolicyStack
from skillrack.policy.patterns import matcher
from skillrack.policy.tool_policy import ToolPolicy
from skillrack.search import compact
from skillrack.state import RegistryState
from skillrack.types.binding import Invoker
from skillrack.types.call import Approver, Elicit
from skillrack.types.context import Context
from skillrack.types.names import Identity
from skillrack.types.tool import Tool

# A search skips this many matches that the caller cannot see one by one, before it builds a mask of them.
_MAX_SKIPPED_MATCHES = 50


@dataclass(slots=True)
class Scope:
    """The settings of one View. It is kept apart so that the public class has no method that hosts should not use."""

    state: RegistryState
    stack: PolicyStack
    context: Context
    approve: Approver | None
    elicit: Elicit | None
    compact: tuple[str, ...] | None = None
    """The patterns that a compact view lists besides the built-ins; None for a full view."""
    invoker: Invoker = "model"

    @property
    def policy(self) -> CompiledPolicy:
        return self.stack.compile(self.state.config_policies)

    @property
    def snapshot(self) -> Snapshot:
        self.state.require_opened()
        return self.state.catalog.snapshot

    def find(self, name: str) -> ToolPolicy | None:
        entry = self.snapshot.entries.get(name)
        if entry is None or not self._is_for_caller(entry):
            return None
        return self.policy.for_tool(entry)

    def get(self, name: str) -> Tool | None:
        found = self.find(name)
        if found and found.entry.identity == compact.SEARCH_TOOLS:
            # Its description depends on the other tools.
            return next(tool for tool in self.listed_tools() if tool.name == name)
        return found.tool if found else None

    def has(self, identity: Identity, *, without_approval: bool = False) -> bool:
        entry = self.state.catalog.find(identity)
        found = self.find(entry.name) if entry else None
        return found is not None and not (without_approval and found.approval_reason)

    def callable_tools(self) -> tuple[Tool, ...]:
        """All that can be called, whether or not a compact view lists it."""
        return self._listing(None)

    def listed_tools(self) -> tuple[Tool, ...]:
        return self._listing(self.compact)

    def search(self, query: str, limit: int) -> list[Tool]:
        snapshot = self.snapshot
        policy = self.policy
        limit = min(max(limit, 0), len(snapshot.entries))
        ranking = self.state.search_index(policy.hidden_fields).rank(snapshot, policy.visible_tool, query)

        def first_visible(positions: Iterable[int]) -> list[Tool]:
            entries = (snapshot.ordered[position] for position in positions)
            return list(islice(self._visible(policy, (e for e in entries if not e.binding.is_meta_tool)), limit))

        masks = policy.cache(snapshot).search_masks
        key = self.context.roles, self.invoker
        mask = masks.get(key)
        if mask is None:
            # A mask costs a pass over all tools, which pays off only for a view that hides many of them.
            positions = ranking.best_first()
            found = first_visible(islice(positions, limit + _MAX_SKIPPED_MATCHES))
            if len(found) == limit or next(positions, None) is None:
                return found
            mask = bytes(255 if self._is_for_caller(e) and policy.permits(e) else 0 for e in snapshot.ordered)
            masks[key] = mask
        return first_visible(ranking.best_first(mask))

    def restricted_tool(self, server: str) -> str | None:
        """The name of one of the server's tools that is restricted for this caller, if there is any."""
        snapshot = self.snapshot
        policy = self.policy
        known = policy.cache(snapshot).restricted_tools
        key = self.context.roles, server
        if key not in known:
            entries = snapshot.server_tools.get(server, ())
            known[key] = next((e.name for e in entries if policy.restricts(e) or self._lacks_role(e)), None)
        return known[key]

    def _lacks_role(self, entry: Entry) -> bool:
        return bool(entry.binding.roles) and entry.binding.roles.isdisjoint(self.context.roles)

    def _is_for_caller(self, entry: Entry) -> bool:
        binding = entry.binding
        if self.invoker in binding.hidden_from or (binding.roles and self._lacks_role(entry)):
            return False
        if binding.needs_unrestricted_server and self.restricted_tool(entry.identity.server):
            return False
        return not binding.is_meta_tool or self.compact is not None or entry.identity not in compact.IDENTITIES

    def _visible(self, policy: CompiledPolicy, entries: Iterable[Entry]) -> Iterator[Tool]:
        return map(policy.visible_tool, filter(policy.permits, filter(self._is_for_caller, entries)))

    def _listing(self, patterns: tuple[str, ...] | None) -> tuple[Tool, ...]:
        snapshot = self.snapshot
        policy = self.policy
        listings = policy.cache(snapshot).listings
        key = self.context.roles, self.invoker, self.compact is None, patterns
        tools = listings.get(key)
        if tools is None:
            tools = tuple(self._visible(policy, snapshot.ordered))
            if patterns is not None:
                tools = tuple(_compact_listing(tools, patterns, snapshot))
            listings[key] = tools
        return tools


def _compact_listing(tools: tuple[Tool, ...], patterns: tuple[str, ...], snapshot: Snapshot) -> Iterator[Tool]:
    also_listed = matcher(patterns)
    for tool in tools:
        if tool.name == compact.SEARCH_TOOLS.name:
            yield replace(tool, description=compact.overview(tools))
        elif tool.kind == "builtin" or (patterns and also_listed.matches_final_name(snapshot.entries[tool.name])):
            yield tool
