"""All tools by name, and the sources' diagnostics. An update replaces the snapshot and emits one event."""

import logging
import threading
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any, NoReturn, Protocol, get_args

from skillrack.core.masking import Credentials
from skillrack.core.schema.traversal import property_names, subschemas
from skillrack.core.schema.validator import Validator
from skillrack.model.binding import ToolBinding
from skillrack.model.context import Context
from skillrack.model.events import CatalogChanged, Event
from skillrack.model.tool import MAX_NAME_LENGTH, Identity, Kind, Tool, sanitize
from skillrack.support.cache import LruCache
from skillrack.support.errors import Diagnostic
from skillrack.support.jsondata import digest

log = logging.getLogger("skillrack")

# A tenant's listing has the registry's tools too, so this limit also bounds the memory of many active tenants.
_MAX_DERIVED_VALUES = 1_000
_MAX_VARIANTS = 8
_HASH_LENGTH = 8
_PRECEDENCE = {kind: rank for rank, kind in enumerate(get_args(Kind))}
_LOG_LEVELS = {"error": logging.ERROR, "warning": logging.WARNING, "info": logging.INFO}


class Entry:
    """A binding under its final name, with what is derived from it on demand."""

    def __init__(self, name: str, identity: Identity, binding: ToolBinding, *, from_tenant: bool = False) -> None:
        self.name = name
        self.identity = identity
        self.binding = binding
        self.from_tenant = from_tenant
        self.tool = binding.tool if binding.tool.name == name else replace(binding.tool, name=name)

    @classmethod
    def stand_in(cls, tool: Tool, *, from_tenant: bool = False) -> "Entry":
        """Return an entry for a tool that cannot be called, so that a policy or an approver can judge it."""

        def never_run(_: object) -> NoReturn:
            raise AssertionError(f"{tool.name} is in no catalog.")

        binding = ToolBinding(tool, never_run)
        return cls(tool.name, binding.identity, binding, from_tenant=from_tenant)

    @cached_property
    def aliases(self) -> tuple[str, ...]:
        """Every name by which a restriction matches, the final one first, so that renaming never evades one."""
        unsanitized = self.identity.unsanitized_name
        return tuple(dict.fromkeys((self.name, self.identity.qualified_name, unsanitized, sanitize(unsanitized))))

    @cached_property
    def variants(self) -> LruCache[Hashable, Tool]:
        """The tool with arguments hidden, by the hidden fields. All policies share this cache."""
        return LruCache(_MAX_VARIANTS)

    @cached_property
    def nested_names(self) -> frozenset[str]:
        """The names of the properties that the input schema declares below its top level."""
        _, *nested = subschemas(self.tool.input_schema)
        return property_names(nested)

    @cached_property
    def input_validator(self) -> Validator:
        return Validator(self.tool.input_schema)

    @cached_property
    def output_validator(self) -> Validator | None:
        return None if self.tool.output_schema is None else Validator(self.tool.output_schema)


class Snapshot:
    """The catalog at one moment. A snapshot never changes, so readers need no lock."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.entries = entries

    @cached_property
    def derived(self) -> LruCache[Hashable, Any]:
        """What views have computed from this snapshot, such as their listings. It is dropped with the snapshot."""
        return LruCache(_MAX_DERIVED_VALUES)

    @cached_property
    def ordered(self) -> tuple[Entry, ...]:
        """Sorted by name."""
        return tuple(map(self.entries.__getitem__, sorted(self.entries)))

    @cached_property
    def server_tools(self) -> Mapping[str, list[Entry]]:
        """The tools that each server itself lists, by server id."""
        by_server: dict[str, list[Entry]] = {}
        for entry in self.entries.values():
            if entry.identity.kind == "mcp":
                by_server.setdefault(entry.identity.server, []).append(entry)
        return by_server


class UserSource(Protocol):
    """A server that lists its tools for each user. Its async methods run on the registry's loop."""

    @property
    def has_logins(self) -> bool:
        """Whether users log in to it. Otherwise it has `user_headers`."""

    def is_for(self, context: Context) -> bool:
        """Whether the caller has one of the roles that its entry asks for."""

    def catalog_for(self, context: Context) -> "Catalog | None":
        """Return the caller's tools, if they have been listed. Any thread may call this."""

    async def update(self, context: Context) -> None:
        """Bring the caller's tools up to date."""

    async def is_logged_in(self, context: Context) -> bool:
        """Like `update`, but a listing that fails is left for a call to report."""

    async def begin_login(self, context: Context, redirect_uri: str) -> str: ...

    async def finish_login(self, context: Context, callback_url: str) -> bool:
        """Return False if that login was begun for another server."""

    async def logout(self, context: Context) -> None: ...


class Catalog:
    """The CatalogWriter that sources are given. Safe to use from any thread.

    A child catalog holds one tenant's tools, or what one server lists for one user. A view looks in it after the
    parent, so it cannot shadow a tool there, and a change to either costs the other nothing. A user's is not logged.
    """

    def __init__(self, emit: Callable[[Event], None], *, from_tenant: bool = False, logs: bool = True) -> None:
        self._from_tenant = from_tenant
        self._logs = logs
        self.snapshot = Snapshot({})
        self.instructions: Mapping[str, str] = {}
        """The instructions of each server, by id. It is replaced and never changed, so readers need no lock."""
        self.user_sources: Mapping[str, UserSource] = {}
        """By server id. It too is replaced and never changed."""
        self.credentials = Credentials()
        self._emit = emit
        self._fallbacks: dict[Identity, ToolBinding] = {}
        self._lock = threading.Lock()
        self._by_preferred_name: dict[str, dict[Identity, ToolBinding]] = {}
        self._colliding_names: set[str] = set()
        self._names: dict[Identity, str] = {}
        self._diagnostics: dict[Hashable, tuple[Diagnostic, ...]] = {}
        self._diagnostics_lock = threading.Lock()

    def find(self, identity: Identity) -> Entry | None:
        entry = self.snapshot.entries.get(self._names.get(identity, ""))
        return entry if entry and entry.identity == identity else None

    def update(self, bindings: Iterable[ToolBinding] = (), removed: Iterable[Identity] = ()) -> None:
        changes: dict[Identity, ToolBinding | None] = dict.fromkeys(removed)
        changes.update((binding.identity, binding) for binding in bindings)
        if not changes:
            return
        with self._lock:
            self._apply({identity: binding or self._fallbacks.get(identity) for identity, binding in changes.items()})

    def set_fallback(self, identity: Identity, binding: ToolBinding | None) -> None:
        with self._lock:
            previous = self._fallbacks.pop(identity, None)
            if binding:
                self._fallbacks[identity] = binding
            current = self.find(identity)
            if current is None or current.binding is previous:
                self._apply({identity: binding})

    def set_instructions(self, server: str, text: str | None) -> None:
        with self._lock:
            others = {id: each for id, each in self.instructions.items() if id != server}
            self.instructions = others | {server: text} if text else others

    def set_user_source(self, server: str, source: UserSource | None) -> None:
        with self._lock:
            others = {id: each for id, each in self.user_sources.items() if id != server}
            self.user_sources = others | {server: source} if source else others

    def set_credentials(self, owner: Hashable, values: Iterable[str]) -> None:
        self.credentials.replace(owner, values)

    def emit(self, event: Event) -> None:
        self._emit(event)

    def report(self, owner: Hashable, diagnostics: Iterable[Diagnostic] = ()) -> None:
        current = tuple(diagnostics)
        with self._diagnostics_lock:
            already_logged = set(self._diagnostics.pop(owner, ()))
            if current:
                self._diagnostics[owner] = current
        for diagnostic in current:
            if self._logs and diagnostic not in already_logged:
                log.log(_LOG_LEVELS[diagnostic.severity], "%s", diagnostic)

    def diagnostics(self) -> list[Diagnostic]:
        """The most severe first."""
        with self._diagnostics_lock:
            found = [diagnostic for group in self._diagnostics.values() for diagnostic in group]
        return sorted(found, key=lambda each: (-_LOG_LEVELS[each.severity], each.source, each.line or 0, each.message))

    def _apply(self, changes: dict[Identity, ToolBinding | None]) -> None:
        """The caller holds the lock, so that events keep the order of the changes."""
        assigned = self._assign_names(changes)
        before = self.snapshot.entries
        after = dict(before)
        names = {entry.identity: name for name, entry in assigned.items()}
        freed = {self._names[identity] for identity in changes.keys() | names.keys() if identity in self._names}
        for name in freed:
            del after[name]
        for identity in changes.keys() - names.keys():
            self._names.pop(identity, None)
        self._names |= names
        after |= assigned
        self.snapshot = Snapshot(after)
        replaced = (name for name in sorted(freed & assigned.keys()) if before[name] is not assigned[name])
        event = CatalogChanged(
            added=tuple(sorted(assigned.keys() - freed)),
            changed=tuple(name for name in replaced if not before[name].binding.behaves_like(assigned[name].binding)),
            removed=tuple(sorted(freed - assigned.keys())),
        )
        if event.added or event.changed or event.removed:
            self._emit(event)

    def _assign_names(self, changes: dict[Identity, ToolBinding | None]) -> dict[str, Entry]:
        """Return the entry of each tool whose name the changes may affect. No name depends on the order of arrival."""
        groups = self._by_preferred_name
        # A hashed name must avoid every preferred name, so any change can move one.
        affected = set(self._colliding_names)
        for identity, binding in changes.items():
            name = identity.preferred_name
            affected.add(name)
            if binding:
                groups.setdefault(name, {})[identity] = binding
            elif groups.get(name, {}).pop(identity, None) and not groups[name]:
                del groups[name]
        self._colliding_names = {name for name in affected if len(groups.get(name, ())) > 1}
        assigned: dict[str, Entry] = {}
        for preferred in sorted(affected & groups.keys()):
            winner = _winner(preferred, groups[preferred])
            for identity, binding in sorted(groups[preferred].items()):
                name = preferred if identity == winner else _hashed_name(identity, groups, assigned)
                entry = self.snapshot.entries.get(name)
                if entry is None or entry.binding is not binding:
                    entry = Entry(name, identity, binding, from_tenant=self._from_tenant)
                assigned[name] = entry
        return assigned


def server_prefix(server_id: str) -> str:
    """Return what the preferred name of each of the server's tools starts with."""
    return Identity("mcp", server_id, "").preferred_name


def _winner(name: str, bindings: Mapping[Identity, ToolBinding]) -> Identity | None:
    """Of the tools whose name needed no change, the one of the first kind. In a tie, none."""
    identities = [identity for identity, binding in bindings.items() if not binding.yields_name] or list(bindings)
    if len(identities) == 1:
        return identities[0]
    unchanged = [identity for identity in identities if identity.qualified_name == name]
    best = min((_PRECEDENCE[bindings[identity].tool.kind] for identity in unchanged), default=None)
    first = [identity for identity in unchanged if _PRECEDENCE[bindings[identity].tool.kind] == best]
    return first[0] if len(first) == 1 else None


def _hashed_name(identity: Identity, *taken: Container[str]) -> str:
    prefix = identity.preferred_name[: MAX_NAME_LENGTH - _HASH_LENGTH - 1]
    names = (f"{prefix}_{digest([identity, attempt])[:_HASH_LENGTH]}" for attempt in count())
    return next(name for name in names if not any(name in each for each in taken))
