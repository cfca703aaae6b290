"""Other people's text, made fit for a message: escaped, shortened, masked."""

import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from heapq import nlargest
from typing import Any

FLAGS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
"""The ways in which people write true and false."""

MASK = "***"
# Masking anything shorter would shred ordinary words and hide nothing.
SHORTEST_SECRET = 4
# Edit distance is slow, so only this many of the likeliest names get it.
_CANDIDATES = 50


def printable(text: str) -> str:
    """`text` with what a terminal would obey or hide (escapes, direction marks) spelt out. Newlines and tabs stay."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


def shorten(text: str, length: int = 100) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def near(word: str, names: Iterable[str], count: int = 3) -> list[str]:
    """The names that `word` may be a slip for, best first."""
    word = word[:200].casefold()
    folded = {name.casefold(): name for name in names}
    pairs = {word[i : i + 2] for i in range(len(word) - 1)}
    likely = nlargest(
        _CANDIDATES, folded, key=lambda name: sum(map(name.__contains__, pairs)) / (len(name) + len(word) + 1)
    )
    # A model often leaves off the server's prefix.
    found = [name for name in folded if name.endswith(f"__{word}")] + get_close_matches(word, likely, count)
    return [folded[name] for name in dict.fromkeys(found)][:count]


def did_you_mean(word: str, names: Iterable[str]) -> str | None:
    found = near(word, names, 1)
    return f'Did you mean "{found[0]}"?' if found else None


class Masker:
    """Replaces known secret values in text, and in the strings of JSON data."""

    def __init__(self, secrets: Iterable[str]) -> None:
        # Longest first, so that a secret which holds another goes whole.
        self._secrets = sorted({s for s in secrets if len(s) >= SHORTEST_SECRET}, key=len, reverse=True)

    def __bool__(self) -> bool:
        return bool(self._secrets)

    def plus(self, secrets: Iterable[str]) -> "Masker":
        return Masker([*self._secrets, *secrets])

    def only(self, keep: Callable[[str], object]) -> "Masker":
        return Masker(filter(keep, self._secrets))

    def text(self, text: str) -> str:
        return re.sub("|".join(map(re.escape, self._secrets)), MASK, text) if self._secrets else text

    def data(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.data(key): self.data(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.data(item) for item in value]
        return value


def strings(value: str | Iterable[str]) -> tuple[str, ...]:
    """A bare string is one item, never a row of letters."""
    return (value,) if isinstance(value, str) else tuple(value)
