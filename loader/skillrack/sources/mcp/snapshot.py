"""One server's tools as they are offered. Making the next shelf from the last costs only what has changed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from skillrack.config.schema import ServerEntry
from skillrack.config.spec import ServerSpec
from skillrack.sources.mcp import listing
from skillrack.types.binding import ToolBinding
from skillrack.types.jsondata import JsonObject
from skillrack.types.names import Identity
from skillrack.types.tool import Tool


@dataclass(frozen=True)
class ToolSnapshot:
    """Never changed, so the next one can be made in a thread."""

    definitions: dict[str, JsonObject] | None = None
    """By the server's own names, filtered ones too. None until there has been a listing."""
    offers: dict[str, ToolBinding] = field(default_factory=dict)
    terms: object = None
    """All of the config that the offers depend on."""

    def restocked(
        self,
        definitions: dict[str, JsonObject],
        versions: Sequence[ServerSpec],
        offer: Callable[[Tool, ServerEntry], ToolBinding],
    ) -> "ToolSnapshot":
        entries = [each.entry for each in versions]
        running = entries[0].timeout_seconds, bool(entries[0].user_headers)
        terms = running, [(each.tool_filter, each.annotations) for each in entries]
        if definitions is self.definitions and terms == self.terms:
            return self
        known = self.definitions or {} if terms == self.terms else {}
        offers = {}
        for name, definition in definitions.items():
            if known.get(name) is definition:
                if name in self.offers:
                    offers[name] = self.offers[name]
            elif tool := listing.tool(versions[0].id, definition, entries):
                new, old = offer(tool, entries[0]), self.offers.get(name)
                is_same = old and (old.tool, old.timeout, old.authorize) == (new.tool, new.timeout, new.authorize)
                offers[name] = old if old and is_same else new
        return ToolSnapshot(definitions, offers, terms)

    def since(self, before: "ToolSnapshot") -> tuple[list[ToolBinding], list[Identity]]:
        """What is new or changed, and what is gone."""
        changed = [offer for name, offer in self.offers.items() if before.offers.get(name) is not offer]
        return changed, [before.offers[name].identity for name in before.offers.keys() - self.offers.keys()]
