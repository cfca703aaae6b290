"""Who is calling, and which tools exist for them. Listing, search and calls all look tools up here."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

from skillrack.catalog.cache import SnapshotCache
from skillrack.catalog.snapshot import Entry, Snapshot
from skillrack.policy.compiled import CompiledPolicy, PolicyStack
from skillrack.policy.patterns import matcher
from skillrack.policy.tool_policy import ToolPolicy
from skillrack.search import compact
from skillrack.state import RegistryState, TenantState
from skillrack.store import invoked_skills
from skillrack.types.binding import Invoker, ToolBinding
from skillrack.types.call import Approver, Elicit
from skillrack.types.context import Context
from skillrack.types.events import Event
from skillrack.types.names import Identity
from skillrack.types.tool import Tool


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
    tenant: TenantState | None = None
    code: bool = False
    """Whether a compact view also has run_code."""
    in_program: bool = False
    """Whether the calls are those of a program, which has no run_code itself."""

    @property
    def policy(self) -> CompiledPolicy:
        return self.stack.compile(self.state.config_policies)

    @property
    def snapshot(self) -> Snapshot:
        """The registry's own tools."""
        self.state.require_opened()
        return self.state.catalog.snapshot

    @property
    def tenant_snapshot(self) -> Snapshot | None:
        """The tenant's tools, if there are any."""
        snapshot = self.tenant.catalog.snapshot if self.tenant else None
        return snapshot if snapshot and snapshot.entries else None

    @property
    def cache(self) -> SnapshotCache:
        """It is dropped when the tools or the policy change."""
        return self._cache(self.policy, self.tenant_snapshot)

    def subscribe(self, callback: Callable[[Event], Any]) -> Callable[[], None]:
        """Receive the registry's CatalogChanged, and the tenant's events. They may name hidden tools."""
        unsubscribe = ExitStack()
        unsubscribe.callback(self.state.catalog_subscribers.add(callback))
        if self.tenant:
            unsubscribe.callback(self.tenant.subscribers.add(callback))
        return unsubscribe.close

    def is_reserved(self, name: str) -> bool:
        """Whether a tenant's tool of this name is left out. The host's rules for the name mean its own tool."""
        return name in self.snapshot.entries or name.startswith(self.state.reserved_prefixes)

    def elicit_for(self, entry: Entry) -> Elicit | None:
        """A tenant's view has no `elicit` until it is given one, and only the host's servers may ask the host's."""
        return self.elicit or (self.state.elicit if entry.trusted else None)

    def find(self, name: str) -> ToolPolicy | None:
        entry = self._entry(name)
        policy = self.stack.compile(self.state.config_policies)
        return policy.for_tool(entry) if entry and self._is_for_caller(policy, entry) else None

    def get(self, name: str) -> Tool | None:
        found = self.find(name)
        if found and found.entry.identity == compact.SEARCH_TOOLS:
            # Its description depends on the other tools.
            return next(tool for tool in self.listed_tools() if tool.name == name)
        return found.tool if found else None

    def binding_of(self, name: str) -> ToolBinding | None:
        found = self.find(name)
        return found.entry.binding if found else None

    def instructions(self) -> dict[str, str]:
        """By server id, the instructions of each server that has a tool for this caller."""
        self.state.require_opened()
        shared = self.state.catalog.instructions
        own = self.tenant.catalog.instructions if self.tenant else {}
        found: dict[str, str] = {}
        for tool in self.callable_tools() if shared or own else ():
            if tool.server and tool.server not in found and (tool.server in shared or tool.server in own):
                entry = self._entry(tool.name)
                if entry and (text := (shared if entry.trusted else own).get(tool.server)):
                    found[tool.server] = text
        return found

    def name_of(self, identity: Identity) -> str | None:
        found = self._find_identity(identity)
        return found.entry.name if found else None

    def has(self, identity: Identity, *, without_approval: bool = False) -> bool:
        found = self._find_identity(identity)
        return found is not None and not (without_approval and found.approval_reason)

    def may_read_result_of(self, identity: Identity) -> bool:
        return self.has(identity) or (self.in_program and identity == compact.RUN_CODE)

    def as_user(self) -> "Scope":
        return replace(self, invoker="user")

    async def was_invoked(self, identity: Identity) -> bool:
        return self.as_user().has(identity) and await invoked_skills.is_recorded(
            self.state.store, self.context, identity
        )

    def would_have(self, entry: Entry) -> bool:
        """Whether an entry that is not in the catalog would exist for this caller."""
        policy = self.policy
        return self._is_for_caller(policy, entry) and policy.permits(entry)

    def callable_tools(self) -> tuple[Tool, ...]:
        """What a full view lists, even if this one is compact."""
        return self._listing(None)

    def listed_tools(self) -> tuple[Tool, ...]:
        return self._listing(self.compact)

    def search(self, query: str, limit: int) -> list[Tool]:
        snapshot = self.snapshot
        policy = self.policy
        index = self.state.search_index(policy.hidden_fields)
        masks = policy.caches.of(snapshot).search_masks
        mask_key = self.context.roles, self.invoker
        found = index.search(
            snapshot, policy.visible_tool, partial(self._is_searchable, policy), query, limit, masks, mask_key
        )
        if self.tenant and (own := self.tenant_snapshot):
            found = self.state.tenant_search.merge(self.tenant.id, found, self._tenant_tools(policy, own), query, limit)
        return found

    def restricted_tool(self, entry: Entry) -> str | None:
        """The name of a tool of the entry's server that is restricted for this caller, if there is any."""
        policy = self.policy
        own = None if entry.trusted else self.tenant_snapshot
        known = self._cache(policy, own).restricted_tools
        key = self.context.roles, entry.identity.server
        if key not in known:
            tools = [*(own or self.snapshot).server_tools.get(entry.identity.server, ())]
            for tool in entry.binding.left_out_tools:
                binding = ToolBinding(tool, entry.binding.run)
                tools.append(Entry(tool.name, binding.identity, binding, trusted=entry.trusted))
            known[key] = next((e.name for e in tools if policy.restricts(e) or self._lacks_role(policy, e)), None)
        return known[key]

    def _entry(self, name: str) -> Entry | None:
        self.state.require_opened()
        entry = self.state.catalog.snapshot.entries.get(name)
        if entry is None and self.tenant and not self.is_reserved(name):
            return self.tenant.catalog.snapshot.entries.get(name)
        return entry

    def _find_identity(self, identity: Identity) -> ToolPolicy | None:
        entry = self.state.catalog.find(identity) or (self.tenant.catalog.find(identity) if self.tenant else None)
        found = self.find(entry.name) if entry else None
        return found if found and found.entry.identity == identity else None

    def _lacks_role(self, policy: CompiledPolicy, entry: Entry) -> bool:
        held = self.context.roles
        if entry.binding.roles and entry.binding.roles.isdisjoint(held):
            return True
        return any(roles.isdisjoint(held) and tools.matches_any_name(entry) for tools, roles in policy.required_roles)

    def _is_for_caller(self, policy: CompiledPolicy, entry: Entry) -> bool:
        binding = entry.binding
        if self.invoker in binding.hidden_from:
            return False
        if (binding.roles or policy.required_roles) and self._lacks_role(policy, entry):
            return False
        if binding.needs_unrestricted_server and self.restricted_tool(entry):
            return False
        if not binding.is_meta_tool:
            return True
        if entry.identity == compact.RUN_CODE:
            return self.code
        return self.compact is not None or entry.identity not in compact.IDENTITIES

    def _is_searchable(self, policy: CompiledPolicy, entry: Entry) -> bool:
        return not entry.binding.is_meta_tool and self._is_for_caller(policy, entry) and policy.permits(entry)

    def _visible(self, policy: CompiledPolicy, entries: Iterable[Entry]) -> tuple[Tool, ...]:
        visible = [e for e in entries if e.binding.listed and self._is_for_caller(policy, e) and policy.permits(e)]
        return tuple(map(policy.visible_tool, visible))

    def _tenant_tools(self, policy: CompiledPolicy, own: Snapshot) -> tuple[Tool, ...]:
        return self._visible(policy, (entry for entry in own.ordered if not self.is_reserved(entry.name)))

    def _cache(self, policy: CompiledPolicy, own: Snapshot | None) -> SnapshotCache:
        return policy.caches.of(own, self.snapshot) if own else policy.caches.of(self.snapshot)

    def _listing(self, patterns: tuple[str, ...] | None) -> tuple[Tool, ...]:
        policy = self.policy
        own = self.tenant_snapshot
        if self.tenant and own is None:
            # Without the tenant, or a tool that it adds at this moment could get into a cache that others share.
            return replace(self, tenant=None)._listing(patterns)
        # Taken before the tools are read, so that a change in between leaves the listing in an outdated cache.
        listings = self._cache(policy, own).listings
        key = (
            self.context.roles,
            self.invoker,
            self.compact is None,
            self.code,
            patterns,
            own and self.state.reserved_prefixes,
        )
        tools = listings.get(key)
        if tools is None:
            if patterns is not None:
                tools = tuple(self._compact_listing(patterns))
            elif own:
                shared = replace(self, tenant=None).callable_tools()
                tools = tuple(sorted((*shared, *self._tenant_tools(policy, own)), key=attrgetter("name")))
            else:
                tools = self._visible(policy, self.snapshot.ordered)
            listings[key] = tools
        return tools

    def _compact_listing(self, patterns: tuple[str, ...]) -> Iterator[Tool]:
        tools = self.callable_tools()
        also_listed = matcher(patterns)
        for tool in tools:
            if tool.name == compact.SEARCH_TOOLS.name:
                yield replace(tool, description=compact.search_description(tools))
            elif tool.kind == "builtin" or (
                patterns and (entry := self._entry(tool.name)) and also_listed.matches_final_name(entry)
            ):
                yield tool
