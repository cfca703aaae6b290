"""The checks of `skillrack doctor`: problems that the registry tolerates, but that an author wants to know about."""

from collections.abc import Iterable

from skillrack.support.text import join_first, shorten

_MAX_LISTED = 8


def quote_names(names: Iterable[str]) -> str:
    """A list of quoted names for a message, shortened if there are many."""
    return join_first(list(names), _MAX_LISTED, lambda name: f'"{shorten(name, 64)}"')
