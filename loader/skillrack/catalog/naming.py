"""Names for tools that prefer the same name. The outcome does not depend on the order in which tools arrive."""

from collections.abc import Container, Iterable, Iterator
from itertools import count
from typing import get_args

from skillrack.types.jsondata import digest
from skillrack.types.names import MAX_NAME_LENGTH, Identity
from skillrack.types.tool import Kind

_HASH_LENGTH = 8
_PRECEDENCE = {kind: rank for rank, kind in enumerate(get_args(Kind))}


def resolve_collisions(
    collisions: Iterable[tuple[str, list[Identity]]], reserved: Container[str]
) -> Iterator[tuple[Identity, str]]:
    """Name the tools of each collision. `reserved` holds every tool's preferred name."""
    assigned: set[str] = set()
    for name, identities in sorted(collisions):
        winner = _winner(name, identities)
        for identity in sorted(identities):
            if identity == winner:
                yield identity, name
                continue
            hashed = next(
                each for each in _hashed_names(name, identity) if each not in reserved and each not in assigned
            )
            assigned.add(hashed)
            yield identity, hashed


def _winner(name: str, identities: list[Identity]) -> Identity | None:
    """Of the tools whose name needed no change, the one of the first kind. In a tie, none."""
    unchanged = [identity for identity in identities if identity.qualified_name == name]
    best = min((_PRECEDENCE[identity.kind] for identity in unchanged), default=None)
    first = [identity for identity in unchanged if _PRECEDENCE[identity.kind] == best]
    return first[0] if len(first) == 1 else None


def _hashed_names(name: str, identity: Identity) -> Iterator[str]:
    prefix = name[: MAX_NAME_LENGTH - _HASH_LENGTH - 1]
    return (f"{prefix}_{digest([identity, attempt])[:_HASH_LENGTH]}" for attempt in count())
