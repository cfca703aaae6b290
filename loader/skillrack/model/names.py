"""The only source of tool names: distinct, valid for providers, and the same in whatever order tools arrive."""

import re
from collections.abc import Container, Iterable, Iterator
from itertools import count
from typing import NamedTuple, get_args

from skillrack.model.jsondata import digest
from skillrack.model.tool import Kind

LONGEST = 64
_HASH_LENGTH = 8
_INVALID = re.compile(r"[^A-Za-z0-9_-]")
_RANK = {kind: rank for rank, kind in enumerate(get_args(Kind))}


class Identity(NamedTuple):
    """What a tool is, whatever it comes to be called. `server` is empty for a tool that has none."""

    kind: Kind
    server: str
    name: str

    @property
    def spelt(self) -> str:
        return f"{self.server}__{self.name}" if self.server else self.name

    @property
    def joined(self) -> str:
        return f"{self.server}__{bare(self.server, self.name)}" if self.server else self.name

    @property
    def wanted(self) -> str:
        """The name that it gets unless another tool wants it too."""
        return sanitise(self.joined)[:LONGEST] or "_"


def bare(server: str, name: str) -> str:
    return name.removeprefix(f"{server}:")


def sanitise(name: str) -> str:
    return _INVALID.sub("_", name)


def settle(contests: Iterable[tuple[str, list[Identity]]], wanted: Container[str]) -> Iterator[tuple[Identity, str]]:
    """Name the tools that want the same name. `wanted` holds every name that any tool wants."""
    given: set[str] = set()
    for name, rivals in sorted(contests):
        unchanged = [rival for rival in rivals if rival.spelt == name]
        best = min((_RANK[rival.kind] for rival in unchanged), default=None)
        first = [rival for rival in unchanged if _RANK[rival.kind] == best]
        for rival in sorted(rivals):
            if first == [rival]:
                yield rival, name
                continue
            hashed = (f"{name[: LONGEST - _HASH_LENGTH - 1]}_{digest([rival, n])[:_HASH_LENGTH]}" for n in count())
            free = next(other for other in hashed if other not in wanted and other not in given)
            given.add(free)
            yield rival, free
