"""Who is calling, and which tools exist for them. Listing, search and calls all look tools up here."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice
from operator import attrgetter
from typing import Any, TypeVar
from weakref import ref

from skillrack.core import instructions
from skillrack.core.catalog import Catalog, Entry, Snapshot, UserSource, server_prefix
from skillrack.core.conversation import ConversationState, Listing
from skillrack.core.masking import token_masker
from skillrack.core.policy.compiled import CompiledPolicy, PolicyStack
from skillrack.core.policy.patterns import matcher
from skillrack.core.policy.remembered import ANSWER_FILES
from skillrack.core.policy.tool_policy import ToolPolicy
from skillrack.core.search.ranker import discount_skills, passes_filters
from skillrack.core.state import RegistryState, TenantState
from skillrack.core.subscribers import Subscribers
from skillrack.model.binding import Invoker, ToolBinding, Workspace
from skillrack.model.call import Approver, Elicit
from skillrack.model.context import Context, user_key
from skillrack.model.events import Event
from skillrack.model.policy import Policy
from skillrack.model.tool import READ_RESULT, Identity, SearchKind, Tool
from skillrack.support import jsondata
from skillrack.support.loop import run_on
from skillrack.support.text import Masker

T = TypeVar("T")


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
    conversation: ConversationState | None = None
    """None for a plain view."""
    has_children: bool = True
    """If false, only the registry's own catalog is used."""

    @property
    def policy(self) -> CompiledPolicy:
        return self.stack.compile(self.state.config_policies)

    @property
    def snapshot(self) -> Snapshot:
        """The registry's own tools."""
        self.state.require_opened()
        return self.state.catalog.snapshot

    @property
    def user_sources(self) -> Mapping[str, UserSource]:
        """The servers that list their tools for each user, by id. A tenant's never replaces the host's."""
        shared = self.state.catalog.user_sources
        own = self.tenant.catalog.user_sources if self.tenant else None
        return {**own, **shared} if own else shared

    async def update_user_tools(self, name: str) -> None:
        """List the caller's tools of the server that may have the unknown tool `name`. Raises ToolError."""
        for id, source in self.user_sources.items():
            prefix = server_prefix(id)
            if not name.startswith(prefix):
                continue
            # A caller who could not have such a tool must not learn of the server from an error.
            from_tenant = id not in self.state.catalog.user_sources
            is_visible = self.would_have(name, id, name.removeprefix(prefix), from_tenant=from_tenant)
            if is_visible and not (from_tenant and self.is_reserved(name)):
                await run_on(self.state.runner.loop, source.update(self.context))

    @property
    def own_files(self) -> tuple[str, ...]:
        """The registry's configs, locks, skills and plugins, and the files of remembered answers."""
        return (*self.state.own_files, *ANSWER_FILES)

    def maskers(self) -> list[Masker]:
        """Return what masks the credentials of the registry, the tenant and the caller."""
        maskers = [self.state.catalog.credentials.masker]
        if self.tenant:
            maskers.append(self.tenant.catalog.credentials.masker)
        if self.context.token:
            maskers.append(token_masker(self.context.token))
        return [masker for masker in maskers if masker.values]

    @property
    def denied_paths(self) -> tuple[str, ...]:
        return (*self.policy.denied_paths, *self.state.secret_globs)

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """Return what `build` computes from this view's tools, which is kept until those or the policy change.

        Views that have the same tools share the value, so `key` must hold all else that `build` depends on.
        """
        # The snapshots are taken before `build` reads the tools, so a change in between only outdates the value.
        snapshot = self.snapshot
        children = self._children()
        versions = [ref(catalog.snapshot) for catalog in children]
        owners = (*map(ref, children), self.state.reserved_prefixes) if versions else None
        key = key, self.policy, self.context.roles, self.invoker, self.compact, self.code, self.in_program, owners
        found: tuple[object, T] | None = snapshot.derived.get(key)
        if found is None or found[0] != versions:
            found = versions, build()
            # If a child catalog has just gained its first tool, the value may have it, and other views share this key.
            if versions == [ref(catalog.snapshot) for catalog in self._children()]:
                snapshot.derived.put(key, found)
        return found[1]

    def subscribe(self, callback: Callable[[Event], Any]) -> Callable[[], None]:
        """Receive the registry's and user's CatalogChanged, and the tenant's events. They may name hidden tools."""
        unsubscribe = ExitStack()
        unsubscribe.callback(self.state.catalog_subscribers.add(callback))
        if self.tenant:
            unsubscribe.callback(self.tenant.subscribers.add(callback))
        unsubscribe.callback(
            self.state.user_subscribers.setdefault(user_key(self.context), Subscribers()).add(callback)
        )
        return unsubscribe.close

    def is_reserved(self, name: str) -> bool:
        """Whether the name is the host's. A tenant's tool of that name is left out, as rules mean the host's tool."""
        return name in self.snapshot.entries or name.startswith(self.state.reserved_prefixes)

    def elicit_for(self, entry: Entry) -> Elicit | None:
        """Return the handler of this tool's questions. A tenant's server never reaches the registry's own handler."""
        return self.elicit or (None if entry.from_tenant else self.state.elicit)

    def find(self, name: str) -> ToolPolicy | None:
        entry = self._entry(name)
        policy = self.policy
        return policy.for_tool(entry) if entry and self._is_for_caller(policy, entry) else None

    def get(self, name: str) -> Tool | None:
        found = self.find(name)
        if found and found.entry.binding.builtin.describe:
            return next(tool for tool in self.listed_tools() if tool.name == name)
        return found.tool if found else None

    def binding_of(self, name: str) -> ToolBinding | None:
        found = self.find(name)
        return found.entry.binding if found else None

    def instructions(self) -> str:
        """Return the text about the sandbox, and the instructions of each server, if they have a tool here."""
        self.state.require_opened()
        has_any = any(catalog.instructions for catalog in (self.state.catalog, *self._children()))
        found: dict[str, str] = {}
        for tool in self.callable_tools() if has_any else ():
            if tool.server and (text := self._catalog_of(tool.name).instructions.get(tool.server)):
                found.setdefault(tool.server, text)
        about_sandbox = workspace.instructions(self.context) if (workspace := self.workspace()) else ""
        return "\n\n".join(filter(None, (about_sandbox, instructions.combine(found))))

    def workspace(self) -> Workspace | None:
        """None unless this caller has a tool that works in the sandbox."""
        builtins = (self._entry(tool.name) for tool in self.callable_tools() if tool.kind == "builtin")
        return next(filter(None, (entry.binding.builtin.workspace for entry in builtins if entry)), None)

    def reader(self) -> Tool | None:
        """Return `read_result`, under the name that it has in this view. None if the policy denies it."""
        found = self._find_identity(READ_RESULT)
        return found.tool if found else None

    def kept_listing(self) -> Listing | None:
        """Return what a compact view of a conversation listed first. None for any other view."""
        if self.conversation is None or self.compact is None:
            return None
        return self.conversation.listing(
            self.listing_key(), lambda: Listing(self.listed_tools(), self.reader(), self.instructions())
        )

    def listing_key(self) -> str:
        """Return a hash of the settings that decide what this view lists. It is the same in every process."""
        layers = [each for each in map(_listing_rules, self.stack.policies) if each]
        patterns = None if self.compact is None else sorted(self.compact)
        return jsondata.digest([layers, sorted(self.context.roles), self.invoker, patterns, self.code, not self.tenant])

    def name_of(self, identity: Identity) -> str | None:
        found = self._find_identity(identity)
        return found.entry.name if found else None

    def has(self, identity: Identity, *, without_approval: bool = False) -> bool:
        found = self._find_identity(identity)
        return found is not None and not (without_approval and found.verdict.approval_reason)

    def may_read_result_of(self, identity: Identity) -> bool:
        return replace(self, in_program=False).has(identity)

    def as_user(self) -> "Scope":
        return replace(self, invoker="user")

    def would_have(self, name: str, server: str, original_name: str, *, from_tenant: bool = False) -> bool:
        """Whether this caller would have a read-only tool of this name, if the server listed one."""
        tool = Tool(
            name=name,
            title=original_name,
            kind="mcp",
            description="",
            input_schema={},
            server=server,
            original_name=original_name,
            read_only=True,
        )
        entry = Entry.stand_in(tool, from_tenant=from_tenant)
        return self._is_for_caller(self.policy, entry) and self.policy.permits(entry)

    def callable_tools(self) -> tuple[Tool, ...]:
        """Return what a full view lists, even if this one is compact."""
        return self.cached("callable", self._list_callable)

    def listed_tools(self) -> tuple[Tool, ...]:
        return self.callable_tools() if self.compact is None else self.cached("compact", self._list_compact)

    def search(self, query: str, limit: int, kind: SearchKind | None, server: str | None) -> list[Tool]:
        query = query.strip() or server or ""
        snapshot = self.snapshot
        policy = self.policy
        # Views that hide the same arguments share one index, which has the tools that they cannot see too.
        tools: dict[str, Tool] = snapshot.derived.get_or_build(
            ("indexed tools", policy.hidden_fields), lambda: {e.name: policy.visible_tool(e) for e in snapshot.ordered}
        )
        ranked = self.state.search.ranker(policy.hidden_fields).rank(tools, query)
        wanted = ((tools[name], score) for name, score in ranked if passes_filters(tools[name], kind, server))
        visible = (match for match in wanted if self._is_searchable(policy, snapshot.entries[match[0].name]))
        limit = max(limit, 0)
        found = list(islice(discount_skills(visible), min(limit, len(tools))))
        if children := self._children():
            own_tools = (tool for tool in self._own_tools(policy) if passes_filters(tool, kind, server))
            found = self.state.search.with_own_tools(tuple(map(ref, children)), found, own_tools, query)
        return found[:limit]

    def restricted_tool(self, entry: Entry) -> str | None:
        """Return the name of a tool of the entry's server that is restricted for this caller, if there is any."""
        policy = self.policy
        known: dict[Hashable, str | None] = self.cached("restricted tools", dict)
        key = from_tenant, server = entry.from_tenant, entry.identity.server
        if key not in known:
            listed = (each.snapshot.server_tools.get(server, ()) for each in (self.state.catalog, *self._children()))
            tools = [each for entries in listed for each in entries if each.from_tenant == from_tenant]
            tools += (Entry.stand_in(tool, from_tenant=from_tenant) for tool in entry.binding.server.left_out_tools)
            known[key] = next((e.name for e in tools if policy.restricts(e) or self._lacks_role(policy, e)), None)
        return known[key]

    def _children(self) -> list[Catalog]:
        """Return the tenant's and the user's catalogs that have tools. The first one that has a name keeps it."""
        self.state.require_opened()
        if not self.has_children:
            return []
        if not (self.state.catalog.user_sources or (self.tenant and self.tenant.catalog.user_sources)):
            return [self.tenant.catalog] if self.tenant and self.tenant.catalog.snapshot.entries else []
        users = (source.catalog_for(self.context) for source in self.user_sources.values())
        return [each for each in (self.tenant and self.tenant.catalog, *users) if each and each.snapshot.entries]

    def _catalog_of(self, name: str) -> Catalog:
        """Return the catalog whose tool this name means for the caller. Without any, it is the registry's."""
        for catalog in self._children() if name not in self.snapshot.entries else ():
            entry = catalog.snapshot.entries.get(name)
            if entry and not (entry.from_tenant and self.is_reserved(name)):
                return catalog
        return self.state.catalog

    def _entry(self, name: str) -> Entry | None:
        self.state.require_opened()
        return self.state.catalog.snapshot.entries.get(name) or self._catalog_of(name).snapshot.entries.get(name)

    def _find_identity(self, identity: Identity) -> ToolPolicy | None:
        in_children = (catalog.find(identity) for catalog in self._children())
        entry = self.state.catalog.find(identity) or next(filter(None, in_children), None)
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
        if binding.server.needs_unrestricted_tools and self.restricted_tool(entry):
            return False
        if binding.builtin.only_in == "code":
            return self.code and not self.in_program
        return binding.builtin.only_in is None or self.compact is not None

    def _is_searchable(self, policy: CompiledPolicy, entry: Entry) -> bool:
        return not entry.binding.builtin.is_meta_tool and self._is_for_caller(policy, entry) and policy.permits(entry)

    def _visible(self, policy: CompiledPolicy, entries: Iterable[Entry]) -> tuple[Tool, ...]:
        visible = [
            e for e in entries if e.binding.builtin.listed and self._is_for_caller(policy, e) and policy.permits(e)
        ]
        return tuple(map(policy.visible_tool, visible))

    def _own_tools(self, policy: CompiledPolicy) -> tuple[Tool, ...]:
        entries = (entry for catalog in self._children() for entry in catalog.snapshot.ordered)
        return self._visible(policy, (entry for entry in entries if self._entry(entry.name) is entry))

    def _list_callable(self) -> tuple[Tool, ...]:
        if not self._children():
            return self._visible(self.policy, self.snapshot.ordered)
        shared = replace(self, has_children=False).callable_tools()
        return tuple(sorted((*shared, *self._own_tools(self.policy)), key=attrgetter("name")))

    def _list_compact(self) -> tuple[Tool, ...]:
        tools = self.callable_tools()
        also_listed = matcher(self.compact or ())
        listed = []
        for tool in tools:
            entry = self._entry(tool.name) if self.compact or tool.kind == "builtin" else None
            if entry and (describe := entry.binding.builtin.describe):
                listed.append(replace(tool, description=describe(tools)))
            elif entry and (tool.kind == "builtin" or also_listed.matches_final_name(entry)):
                listed.append(tool)
        return tuple(listed)


def _listing_rules(policy: Policy | str) -> object:
    """A profile's name, or the parts of a policy that can hide a tool or an argument. None if it has no such part."""
    if isinstance(policy, str):
        return policy
    by_pattern = policy.hidden_arguments, policy.fixed_arguments, policy.roles
    rules = [policy.read_only, policy.allow is not None, *map(sorted, (policy.allow or (), policy.deny, policy.ask))]
    rules += [{pattern: sorted(names) for pattern, names in each.items()} for each in by_pattern]
    return rules if any(rules) else None
