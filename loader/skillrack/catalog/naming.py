"""Names for tools that prefer the same name. The outcome does not depend on the order in which tools arrive."""

from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import count
from operator import itemgetter
from typing import get_args

from skillrack.types.binding import ToolBinding
from skillrack.types.jsondata import digest
from skillrack.types.names import MAX_NAME_LENGTH, Identity
from skillrack.types.tool import Kind

_HASH_LENGTH = 8
_PRECEDENCE = {kind: rank for rank, kind in enumerate(get_args(Kind))}


def resolve_collisions(
    collisions: Iterable[tuple[str, Mapping[Identity, ToolBinding]]], reserved: Container[str]
) -> Iterator[tuple[Identity, str]]:
    """Name the tools of each collision. `reserved` holds every tool's preferred name."""
    assigned: set[str] = set()
    for name, bindings in sorted(collisions, key=itemgetter(0)):
        winner = _winner(name, bindings)
        for identity in sorted(bindings):
            if identity == winner:
                yield identity, name
                continue
            hashed = next(
                each for each in _hashed_names(name, identity) if each not in reserved and each not in assigned
            )
            assigned.add(hashed)
            yield identity, hashed


def _winner(name: str, bindings: Mapping[Identity, ToolBinding]) -> Identity | None:
    """Of the tools whose name needed no change, the one of the first kind. In a tie, none."""
    identities = [identity for identity, binding in bindings.items() if not binding.yields_name] or list(bindings)
    if len(identities) == 1:
        return identities[0]
    unchanged = [identity for identity in identities if identity.qualified_name == name]
    best = min((_PRECEDENCE[bindings[identity].tool.kind] for identity in unchanged), default=None)
    first = [identity for identity in unchanged if _PRECEDENCE[bindings[identity].tool.kind] == best]
    return first[0] if len(first) == 1 else None


def _hashed_names(name: str, identity: Identity) -> Iterator[str]:
    prefix = name[: MAX_NAME_LENGTH - _HASH_LENGTH - 1]
    return (f"{prefix}_{digest([identity, attempt])[:_HASH_LENGTH]}" for attempt in count())
