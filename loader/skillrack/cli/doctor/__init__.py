"""The checks of `skillrack doctor`: what the registry lets pass, and an author would still want to know."""

from collections.abc import Iterable
from itertools import islice

from skillrack.types.text import shorten

_MOST_NAMED = 8


def some(names: Iterable[str]) -> str:
    """Names for a message, which stays short however many there are."""
    listed = list(names)
    named = ", ".join(f'"{shorten(name, 64)}"' for name in islice(listed, _MOST_NAMED))
    return named if len(listed) <= _MOST_NAMED else f"{named} and {len(listed) - _MOST_NAMED:,} more"
