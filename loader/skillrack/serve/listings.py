"""Lists of tools, kept as bytes. After a change every client asks at once, and a long list is slow to write."""

from collections.abc import Callable, Hashable
from typing import Any

from skillrack.serve import wire
from skillrack.types.tool import Tool
from skillrack.view import View

# One for each set of roles and protocol era in use.
_MOST_KEPT = 32


class Listings:
    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[tuple[Tool, ...], bytes]] = {}

    def of(self, view: View, roles: frozenset[str], form: Hashable, shape: Callable[[tuple[Tool, ...]], Any]) -> bytes:
        """The JSON of `shape(view.tools())`. A view gives the very same tuple until something changes."""
        tools, key = view.tools(), (roles, form)
        kept = self._kept.get(key)
        if kept is None or kept[0] is not tools:
            if len(self._kept) >= _MOST_KEPT:
                self._kept.clear()
            kept = self._kept[key] = tools, wire.to_bytes(shape(tools))
        return kept[1]
