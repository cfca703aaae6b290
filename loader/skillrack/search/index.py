"""Keeps a Ranker supplied with the catalog's current tools."""

from collections.abc import Callable

from skillrack.catalog.snapshot import Entry, Snapshot
from skillrack.search.ranker import Ranker, Ranking
from skillrack.types.tool import Tool


class SearchIndex:
    def __init__(self, ranker: Ranker) -> None:
        self._ranker = ranker
        self._indexed: tuple[Snapshot | None, tuple[Tool, ...]] = None, ()

    def rank(self, snapshot: Snapshot, visible_tool: Callable[[Entry], Tool], query: str) -> Ranking:
        """Positions are those in `snapshot.ordered`. All users of one index must hide the same arguments."""
        indexed = self._indexed
        if indexed[0] is not snapshot:
            indexed = self._indexed = snapshot, tuple(map(visible_tool, snapshot.ordered))
        return self._ranker.rank(indexed[1], query)
