"""A score for every tool at once, with no Python loop over tools.

Each tool has a slot. A common term's weights are one big integer with 16 bits for each slot, so adding the term to all
scores is one multiplication and one addition. The best are then found by searching the scores as bytes.
"""

import math
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

MAX_WEIGHT = 63
"""The largest weight that a term may have in a tool."""

Document = tuple[int, Mapping[str, int]]
"""A slot, and the weights of its terms."""

# A query's terms share this, so that no score overflows into the next slot.
_RARITY_SUM = 0xFFFF // MAX_WEIGHT
_MOST_TERMS = 64
# A term in more than one tool of this many is quicker as an integer than as a loop.
_COMMON = 64
# Up to this many scores are quicker to sort than to search.
_FEW = 48
_AT_LEAST_ONE = bytes([1, *range(1, 256)])


class Postings:
    def __init__(self) -> None:
        self._weights: defaultdict[str, dict[int, int]] = defaultdict(dict)
        self._packed: dict[str, int] = {}

    def update(self, removed: Iterable[Document], added: Iterable[Document], slots: int) -> None:
        touched: set[str] = set()
        weights, packed = self._weights, self._packed
        for documents, sign in ((removed, -1), (added, 1)):
            changes: defaultdict[str, dict[int, int]] = defaultdict(dict)
            for slot, terms in documents:
                for term, weight in terms.items():
                    changes[term][slot] = weight
            touched.update(changes)
            for term, changed in changes.items():
                if term in packed:
                    packed[term] += sign * _pack(changed)
                if sign > 0:
                    weights[term].update(changed)
                else:
                    for slot in changed:
                        del weights[term][slot]
        for term in touched:
            if len(weights[term]) * _COMMON <= slots:
                packed.pop(term, None)
                if not weights[term]:
                    del weights[term]
            elif term not in packed:
                packed[term] = _pack(weights[term])

    def scores(self, query: Mapping[str, float], tools: int, slots: int) -> bytes:
        """Two bytes for each slot: the sum of its weights for the query's terms, each times the term's rarity."""
        counts = sorted((len(self._weights[term]), term) for term in query if term in self._weights)[:_MOST_TERMS]
        rarities = {term: query[term] * math.log((tools + 1) / (count + 0.5)) for count, term in counts}
        scale = (_RARITY_SUM - len(rarities)) / (sum(rarities.values()) or 1)
        factors = [(term, int(rarity * scale) + 1) for term, rarity in rarities.items()]
        total = sum(self._packed[term] * factor for term, factor in factors if term in self._packed)
        scores = array("H", total.to_bytes(2 * slots, "little") if total else bytes(2 * slots))
        _little_endian(scores)
        for term, factor in factors:
            if term not in self._packed:
                for slot, weight in self._weights[term].items():
                    scores[slot] += weight * factor
        return _little_endian(scores).tobytes()


def _pack(weights: Mapping[int, int]) -> int:
    first = min(weights)
    lanes = bytearray(2 * (max(weights) - first) + 1)
    for slot, weight in weights.items():
        lanes[2 * (slot - first)] = weight
    return int.from_bytes(lanes, "little") << 16 * first


def _little_endian(scores: "array[int]") -> "array[int]":
    """Converts either way."""
    if sys.byteorder == "big":
        scores.byteswap()
    return scores


def best_first(scores: bytes, mask: bytes | None) -> Iterator[int]:
    """The positions of the scores above zero, highest first and equal ones in order. `mask` has 0 for those to skip."""
    low, high = scores[0::2], scores[1::2]
    if mask:
        high = _both(high, mask)
    lifted = low.translate(_AT_LEAST_ONE)
    for level in _levels(high):
        if len(few := list(islice(_positions(high, level), _FEW))) < _FEW:
            yield from sorted(few, key=lifted.__getitem__, reverse=True)
        else:
            yield from _descending(_both(lifted, _where(high, level)))
    rest = _both(low, _where(high, 0))
    yield from _descending(_both(rest, mask) if mask else rest)


def _descending(values: bytes) -> Iterator[int]:
    for level in _levels(values):
        yield from _positions(values, level)


def _levels(values: bytes) -> Iterator[int]:
    return filter(values.__contains__, range(255, 0, -1))


def _positions(values: bytes, level: int) -> Iterator[int]:
    position = -1
    while (position := values.find(level, position + 1)) >= 0:
        yield position


def _where(values: bytes, level: int) -> bytes:
    return values.translate(bytes(level) + b"\xff" + bytes(255 - level))


def _both(values: bytes, mask: bytes) -> bytes:
    return (int.from_bytes(values) & int.from_bytes(mask)).to_bytes(len(values))
