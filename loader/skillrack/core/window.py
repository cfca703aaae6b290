"""What one view can see. Listing, search and calls all look tools up here, so they cannot disagree."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from skillrack.core import compact
from skillrack.core.catalog import Entry
from skillrack.core.hub import Hub, Subscribers
from skillrack.core.patterns import matcher
from skillrack.core.rules import Rules, Ruling, Scope
from skillrack.model.call import Approver, Elicit
from skillrack.model.context import Context
from skillrack.model.source import Invoker
from skillrack.model.tool import Tool

# How many matches a search passes over one by one.
_HIDDEN_MATCHES = 50


class Socket:
    """Where a registry plugs in its hub when it opens, so that views can be made before that."""

    def __init__(self) -> None:
        self.hub: Hub | None = None
        self.subscribers = Subscribers()


@dataclass(slots=True)
class Window:
    socket: Socket
    scope: Scope
    context: Context
    approve: Approver | None
    elicit: Elicit | None
    compact: tuple[str, ...] | None
    """The patterns that a compact view lists besides the built-ins; None for a full view."""
    invoker: Invoker

    @property
    def hub(self) -> Hub:
        hub = self.socket.hub
        if hub is None:
            raise RuntimeError("The registry is not open. Use `async with Registry(...)` or `with Registry(...)`.")
        return hub

    def find(self, name: str) -> Ruling | None:
        hub = self.hub
        entry = hub.catalog.snapshot.entries.get(name)
        if entry is None or not self._is_for_caller(entry):
            return None
        return self.scope.rules(hub.rulebooks).ruling(entry)

    def get(self, name: str) -> Tool | None:
        ruling = self.find(name)
        if ruling and ruling.entry.identity == compact.SEARCH_TOOLS:
            return next(tool for tool in self.listed() if tool.name == name)
        return ruling.tool if ruling else None

    def visible(self) -> tuple[Tool, ...]:
        """All that can be called, whether or not a compact view lists it."""
        return self._listing(None)

    def listed(self) -> tuple[Tool, ...]:
        return self._listing(self.compact)

    def search(self, query: str, limit: int) -> list[Tool]:
        hub = self.hub
        snapshot, rules = hub.catalog.snapshot, self.scope.rules(hub.rulebooks)
        ranking, limit = hub.index.rank(snapshot, query), min(max(limit, 0), len(snapshot.entries))
        kept: dict[Any, Any] = rules.listings(snapshot)
        key = "mask", self.context.roles, self.invoker
        if key not in kept:
            # A mask costs a pass over all tools, which only a view that hides many of them gets back.
            ranked = ranking.best_first()
            found = self._found(rules, islice(ranked, limit + _HIDDEN_MATCHES), limit)
            if len(found) == limit or next(ranked, None) is None:
                return found
            kept[key] = bytes(255 if self._is_for_caller(e) and rules.shows(e) else 0 for e in snapshot.ordered)
        return self._found(rules, ranking.best_first(kept[key]), limit)

    def _found(self, rules: Rules, ranked: Iterator[Entry], limit: int) -> list[Tool]:
        return list(islice(self._shown(rules, (entry for entry in ranked if not entry.offer.conduit)), limit))

    def _is_for_caller(self, entry: Entry) -> bool:
        offer = entry.offer
        if self.invoker in offer.closed_to or (offer.roles and offer.roles.isdisjoint(self.context.roles)):
            return False
        return not offer.conduit or self.compact is not None or entry.identity not in compact.IDENTITIES

    def _shown(self, rules: Rules, entries: Iterator[Entry]) -> Iterator[Tool]:
        return filter(None, map(rules.shown, filter(self._is_for_caller, entries)))

    def _listing(self, patterns: tuple[str, ...] | None) -> tuple[Tool, ...]:
        hub = self.hub
        snapshot, rules = hub.catalog.snapshot, self.scope.rules(hub.rulebooks)
        listings = rules.listings(snapshot)
        key = self.context.roles, self.invoker, self.compact is None, patterns
        tools = listings.get(key)
        if tools is None:
            tools = tuple(self._shown(rules, iter(snapshot.ordered)))
            if patterns is not None:
                pinned = matcher(patterns)
                tools = tuple(
                    replace(tool, description=compact.overview(tools))
                    if tool.name == compact.SEARCH_TOOLS.name
                    else tool
                    for tool in tools
                    if tool.kind == "builtin" or (patterns and pinned.admits(snapshot.entries[tool.name]))
                )
            listings[key] = tools
        return tools
