"""BM25 over weighted fields. The index follows the catalog, and a change costs little more than the tools it touches.

A ranking depends on the tools alone, never on the order in which they came: equal scores go by name.
"""

import threading
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from skillrack.core.catalog import Entry, Snapshot
from skillrack.core.search.scores import HEAVIEST, Postings, best_first
from skillrack.core.search.words import Words
from skillrack.model.schema import subschemas
from skillrack.model.tool import Tool

_K1, _B = 1.2, 0.75
_NAME, _SERVER, _DESCRIPTION, _PARAMETERS = 2.0, 1.0, 1.0, 0.5
# In weighted terms. BM25 takes the mean, but then each new tool would change the weights of all others.
_USUAL_LENGTH = 32
_LONGEST_QUERY = 2000
# An enum of every time zone would drown a tool's own words.
_MOST_CHOICES = 100
# Slots are dealt anew once this many changes, and one for every eight tools, have put them out of order.
_DISORDER = 64


class Ranking(NamedTuple):
    entries: tuple[Entry, ...]
    named: list[Entry]
    """The tools whose name is the query."""
    scores: bytes

    def best_first(self, mask: bytes | None = None) -> Iterator[Entry]:
        """Every tool that matches. `mask` has a byte for each entry: 0 to pass over it quickly, else 255."""
        scored = map(self.entries.__getitem__, best_first(self.scores, mask))
        return chain(self.named, (entry for entry in scored if entry not in self.named))


class Index:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._words = Words()
        self._snapshot = Snapshot({})
        self._weights: dict[str, dict[str, int]] = {}
        self._named: dict[str, set[str]] = {}
        self._postings = Postings()
        self._slots: dict[str, int] = {}
        self._slot_count = 0
        self._runs: list[slice] = []
        """The stretches of the scores that, joined, are in the order of the names."""

    def rank(self, snapshot: Snapshot, query: str) -> Ranking:
        query = query[:_LONGEST_QUERY].strip()
        with self._lock:
            if snapshot is not self._snapshot:
                self._follow(snapshot)
            scores = self._postings.scores(self._words.query(query), len(self._slots), self._slot_count)
            named = sorted(self._named.get(query.casefold(), ()), key=lambda name: (name != query, name))
            scores = b"".join(map(scores.__getitem__, self._runs))
        return Ranking(snapshot.ordered, [snapshot.entries[name] for name in named], scores)

    def _follow(self, snapshot: Snapshot) -> None:
        before, after = self._snapshot.entries, snapshot.entries
        gone = [entry for name, entry in before.items() if after.get(name) is not entry]
        # First what takes long, so that an interrupt there leaves the index whole.
        come = {entry: self._weigh(entry.tool) for entry in snapshot.ordered if before.get(entry.name) is not entry}
        removed = [(self._slots[entry.name], self._weights.pop(entry.name)) for entry in gone]
        for entry in gone:
            for key in _names(entry):
                self._named[key].remove(entry.name)
                if not self._named[key]:
                    del self._named[key]
            if entry.name not in after:
                del self._slots[entry.name]
        for entry, weights in come.items():
            self._weights[entry.name] = weights
            for key in _names(entry):
                self._named.setdefault(key, set()).add(entry.name)
            if entry.name not in self._slots:
                self._slots[entry.name] = self._slot_count
                self._slot_count += 1
        self._runs = _runs([self._slots[entry.name] for entry in snapshot.ordered])
        added = list(come)
        if len(self._runs) + self._slot_count - len(after) > _DISORDER + len(after) // 8:
            self._slots = {entry.name: slot for slot, entry in enumerate(snapshot.ordered)}
            self._slot_count, self._runs, self._postings = len(after), [slice(None)], Postings()
            removed, added = [], list(snapshot.ordered)
        documents = ((self._slots[entry.name], self._weights[entry.name]) for entry in added)
        self._postings.change(removed, documents, self._slot_count)
        self._snapshot = snapshot

    def _weigh(self, tool: Tool) -> dict[str, int]:
        parameters = " ".join(
            f"{name} {schema.get('description', '') if isinstance(schema, dict) else ''}"
            for name, schema in tool.input_schema.get("properties", {}).items()
        )
        enums = (part.get("enum") for part in subschemas(tool.input_schema))
        choices = chain.from_iterable(each for each in enums if isinstance(each, list))
        title = "" if tool.title in (tool.name, tool.original_name) else tool.title
        fields = (
            (tool.original_name, _NAME),
            (tool.server or "", _SERVER),
            (f"{title} {tool.description}", _DESCRIPTION),
            (parameters, _PARAMETERS),
            (" ".join(each for each in islice(choices, _MOST_CHOICES) if isinstance(each, str)), _PARAMETERS),
        )
        counts: dict[str, float] = {}
        for text, weight in fields:
            for term in self._words.terms(text):
                counts[term] = counts.get(term, 0.0) + weight
        damping = _K1 * (1 - _B + _B * sum(counts.values()) / _USUAL_LENGTH)
        return {term: int(HEAVIEST * count / (count + damping)) + 1 for term, count in counts.items()}


def _names(entry: Entry) -> set[str]:
    return {entry.name.casefold(), entry.tool.original_name.casefold()}


def _runs(slots: list[int]) -> list[slice]:
    starts = [i for i, slot in enumerate(slots) if not i or slot != slots[i - 1] + 1]
    ends = [*starts[1:], len(slots)]
    return [slice(2 * slots[start], 2 * slots[end - 1] + 2) for start, end in zip(starts, ends, strict=False)]
