"""Finding tools by what they do: BM25 over weighted fields. The index follows the catalog, change by change."""

import math
import re
import threading
from collections import Counter
from collections.abc import Iterator
from heapq import heapify, heappop

import Stemmer

from skillrack.core.catalog import Entry, Snapshot

_K1, _B = 1.2, 0.75
_NAME, _SERVER, _DESCRIPTION, _PARAMETERS = 2.0, 1.0, 1.0, 0.5
_LONGEST_QUERY = 2000

_CJK = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = re.compile(rf"[{_CJK}]+|[^\W_{_CJK}]+")
_IS_CJK = re.compile(f"[{_CJK}]")
_CAMEL = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
# Up, down, on and off are not here: they tell tools apart.
_STOP = frozenset(
    """a about also am an and any are as at be been but by can could did do does for from had has have he her his how i
    if in into is it its me my of or our please s she should so some such t than that the their them then there these
    they this those to us was we were what when where which who why will with would you your""".split()  # noqa: SIM905
)


class Index:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stemmer = Stemmer.Stemmer("english")
        self._snapshot: Snapshot | None = None
        self._documents: dict[str, tuple[Entry, Counter[str], float]] = {}
        self._postings: dict[str, dict[str, float]] = {}

    def ranked(self, snapshot: Snapshot, query: str) -> Iterator[Entry]:
        """Every tool that matches, best first."""
        scores: dict[str, float] = {}
        with self._lock:
            self._follow(snapshot)
            total = len(self._documents)
            mean = sum(length for _, _, length in self._documents.values()) / max(total, 1)
            for term in set(self._terms(query[:_LONGEST_QUERY])):
                posting = self._postings.get(term, {})
                rarity = math.log(1 + (total - len(posting) + 0.5) / (len(posting) + 0.5))
                for name, weight in posting.items():
                    damping = _K1 * (1 - _B + _B * self._documents[name][2] / mean)
                    scores[name] = scores.get(name, 0.0) + rarity * weight / (weight + damping)
        heap = [(-score, name) for name, score in scores.items()]
        heapify(heap)
        while heap:
            yield snapshot.entries[heappop(heap)[1]]

    def _follow(self, snapshot: Snapshot) -> None:
        if snapshot is self._snapshot:
            return
        for name in [
            name for name, (entry, _, _) in self._documents.items() if snapshot.entries.get(name) is not entry
        ]:
            for term in self._documents.pop(name)[1]:
                del self._postings[term][name]
                if not self._postings[term]:
                    del self._postings[term]
        for name in snapshot.entries.keys() - self._documents.keys():
            entry = snapshot.entries[name]
            weights = self._weights(entry)
            self._documents[name] = entry, weights, sum(weights.values())
            for term, weight in weights.items():
                self._postings.setdefault(term, {})[name] = weight
        self._snapshot = snapshot

    def _weights(self, entry: Entry) -> Counter[str]:
        tool = entry.tool
        fields = [(tool.original_name, _NAME), (tool.server or "", _SERVER), (tool.description, _DESCRIPTION)]
        for name, schema in tool.input_schema.get("properties", {}).items():
            fields.append((f"{name} {schema.get('description', '') if isinstance(schema, dict) else ''}", _PARAMETERS))
        weights: Counter[str] = Counter()
        for text, weight in fields:
            for term in self._terms(text):
                weights[term] += weight  # type: ignore[assignment]
        return weights

    def _terms(self, text: str) -> Iterator[str]:
        for word in _WORD.findall(_CAMEL.sub(" ", text).casefold()):
            if _IS_CJK.match(word):
                yield from (word[i : i + 2] for i in range(max(len(word) - 1, 1)))
            elif word not in _STOP:
                yield self._stemmer.stemWord(word)
