"""What a lock file pins of each server, and the difference between two such sets."""

import json
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from skillrack.support import jsondata
from skillrack.support.jsondata import JsonObject, canonical
from skillrack.support.text import shorten

PinKind = Literal["tools", "prompts", "skills", "instructions", "resources"]
_NAMED_KINDS: tuple[PinKind, ...] = ("tools", "prompts", "skills")
# A server has at most one of each. Of its resources, only the fact that it has some is pinned.
UNNAMED_KINDS: tuple[PinKind, ...] = ("instructions", "resources")


class Item(NamedTuple):
    """One thing that a server offers. The name is empty for the `UNNAMED_KINDS`."""

    kind: PinKind
    name: str

    def __str__(self) -> str:
        if self.kind in UNNAMED_KINDS:
            return self.kind
        return f"{self.kind.removesuffix('s')} {jsondata.readable(shorten(self.name))}"


ServerPins = Mapping[Item, str]
"""Each definition as `canonical` text. Python's own comparison of JSON data would take 1 for true."""
Pins = Mapping[str, ServerPins]
"""By server id. A server that is not in it is not pinned."""


class ListedPins(NamedTuple):
    """The pins for what a server lists now."""

    pins: ServerPins
    failed_lists: list[str]
    """The kinds that it could not list."""

    def completed_from(self, earlier: ServerPins) -> ServerPins:
        """Return the pins, with the `earlier` ones for each kind that could not be listed."""
        return {item: text for item, text in earlier.items() if item.kind in self.failed_lists} | dict(self.pins)


def from_json(id: str, server: JsonObject) -> ServerPins:
    """Read a server's entry of the lock file. Raises ValueError, whose text is a clause."""
    if jsondata.too_deep(server, allowance=3):
        raise ValueError(f"the server {jsondata.readable(id)} {jsondata.TOO_DEEP}")
    pins = {Item(kind, ""): canonical(server[kind]) for kind in UNNAMED_KINDS if kind in server}
    for kind in _NAMED_KINDS:
        definitions = server.get(kind, {})
        if not isinstance(definitions, dict):
            raise ValueError(f'the server {jsondata.readable(id)} has "{kind}" that are not an object')
        pins |= {Item(kind, name): canonical(definition) for name, definition in definitions.items()}
    return pins


def to_json(pins: ServerPins) -> JsonObject:
    """Return a server's entry of the lock file."""
    server: JsonObject = {}
    for item, text in pins.items():
        if item.kind in UNNAMED_KINDS:
            server[item.kind] = json.loads(text)
        else:
            server.setdefault(item.kind, {})[item.name] = json.loads(text)
    return server


class Change(NamedTuple):
    """An item's definition before and after. None stands for an item that is not there."""

    item: Item
    old: str | None
    new: str | None

    @property
    def status(self) -> Literal["added", "changed", "removed"]:
        """What has happened to the item."""
        return "added" if self.old is None else "removed" if self.new is None else "changed"

    def diff(self) -> list[str]:
        """The lines of the definition that differ, each after "- " or "+ ". A removed item and resources have none."""
        if self.new is None or self.item.kind == "resources":
            return []
        old = () if self.old is None else _lines("", json.loads(self.old))
        return list(_diff(deque(old), deque(_lines("", json.loads(self.new)))))


def compare(old: ServerPins, new: ServerPins) -> list[Change]:
    """Return the items that differ, in a stable order."""
    items = sorted(old.keys() | new.keys())
    return [Change(item, old.get(item), new.get(item)) for item in items if old.get(item) != new.get(item)]


def _diff(old: deque[str], new: deque[str]) -> Iterator[str]:
    """This takes linear time. A server writes the lines, and could keep difflib busy for minutes."""
    left_in_old, left_in_new = Counter(old), Counter(new)
    while old or new:
        if old and new and old[0] == new[0]:
            left_in_old[old.popleft()] -= 1
            left_in_new[new.popleft()] -= 1
        elif old and (not left_in_new[old[0]] or left_in_old[new[0]]):
            left_in_old[old[0]] -= 1
            yield f"- {old.popleft()}"
        else:
            left_in_new[new[0]] -= 1
            yield f"+ {new.popleft()}"


def _lines(path: str, value: Any) -> Iterator[str]:
    """One line for each value. Each line of a longer text follows a bar, so that it cannot pass for another field."""
    if isinstance(value, dict) and value:
        for key, child in value.items():
            name = key if key.replace("$", "_").isidentifier() else jsondata.readable(key)
            yield from _lines(f"{path}.{name}" if path else name, child)
    elif isinstance(value, list) and any(isinstance(child, dict | list) for child in value):
        for index, child in enumerate(value):
            yield from _lines(f"{path}[{index}]", child)
    elif isinstance(value, str) and "\n" in value:
        yield from (f"{path} | {line}".lstrip(" ") for line in value.split("\n"))
    else:
        yield f"{path}: {jsondata.readable(value)}" if path else jsondata.readable(value)
