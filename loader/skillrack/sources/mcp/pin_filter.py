"""Leaves out what a pinned server lists, live or in the cache, if the lock file does not have it."""

from dataclasses import replace
from typing import Any, TypeVar

from skillrack.sources.config.pins import Item, PinKind, ServerPins
from skillrack.sources.mcp.connections import Connections
from skillrack.sources.mcp.definitions import Listed
from skillrack.support.errors import DiagnosticError
from skillrack.support.jsondata import canonical
from skillrack.support.text import join_first

T = TypeVar("T")


class PinFilter:
    """For one server, on the registry's loop.

    Attributes:
        pins: The server's accepted pins and those of an edit that waits for approval. A definition must be in each.
        left_out: The names that the latest `admit` of each kind has left out.
    """

    def __init__(self, connections: Connections) -> None:
        self.pins: tuple[ServerPins, ...] = ()
        self._connections = connections
        self._listed: dict[PinKind, dict[str, Any]] = {}
        self.left_out: dict[PinKind, list[str]] = {}

    def admit(self, kind: PinKind, definitions: dict[str, T]) -> dict[str, T]:
        """Return those of `definitions` that may be used. They replace the earlier ones of that kind."""
        self._listed[kind] = definitions
        pinned = definitions
        if self.pins:
            pinned = {name: each for name, each in definitions.items() if self._is_pinned(Item(kind, name), each)}
        self.left_out[kind] = [name for name in definitions if name not in pinned]
        return pinned

    def admit_features(self, listed: Listed, *, resources_exempt: bool) -> Listed:
        """Return the features that may be used. With `resources_exempt`, the resource reader needs no pin."""
        self.admit("resources", {"": True} if listed.has_resources else {})
        if resources_exempt:
            self.left_out["resources"] = []
        return replace(
            listed,
            instructions=self.admit("instructions", {"": listed.instructions} if listed.instructions else {}).get(""),
            prompts=self.admit("prompts", listed.prompts),
            skills=self.admit("skills", listed.skills),
            has_resources=listed.has_resources and not self.left_out["resources"],
        )

    def current(self) -> ServerPins:
        """Return the pins for all that the server lists now."""
        listed = ((Item(kind, name), each) for kind, named in self._listed.items() for name, each in named.items())
        return dict(self._masked(item, definition) for item, definition in listed)

    def problems(self) -> list[DiagnosticError]:
        items = [Item(kind, name) for kind, names in self.left_out.items() for name in names]
        if not items:
            return []
        named = [f"{item} ({'changed' if any(item in pins for pins in self.pins) else 'new'})" for item in items]
        message = f"left out, as the lock file pins something else: {join_first(named)}."
        hint = "Run `skillrack lock` to see the difference and accept it."
        if self.left_out.get("resources"):
            hint += ' If the server lists no resources and only links to them, give its entry "resources": true.'
        return [DiagnosticError("tool_changed", message, hint)]

    def _is_pinned(self, item: Item, definition: Any) -> bool:
        # The unmasked definition is tried first, because a value that counts as a secret here may not have been
        # one where the lock was made.
        text = canonical(definition)
        others = [pins for pins in self.pins if pins.get(item) != text]
        if others:
            item, text = self._masked(item, definition)
        return all(pins.get(item) == text for pins in others)

    def _masked(self, item: Item, definition: Any) -> tuple[Item, str]:
        # A lock file never has a secret.
        masker = self._connections.masker
        return Item(item.kind, masker.text(item.name)), canonical(masker.data(definition))
