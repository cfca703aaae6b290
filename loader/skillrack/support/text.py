"""Untrusted text in messages: escaping, shortening, suggestions and masking."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from functools import cached_property
from heapq import nlargest
from typing import Any
from urllib.parse import quote, quote_plus

BOOLEAN_WORDS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
"""The ways in which people write true and false."""

MASK = "***"
# Masking anything shorter would damage ordinary words and hide nothing.
MIN_SECRET_LENGTH = 4
# Edit distance is slow, so only this many of the likeliest names get it.
_CANDIDATES = 50
# What the JSON encoders of PHP, Go and .NET also escape by default.
_OPTIONAL_JSON_ESCAPES = (
    {ord("/"): "\\/"},
    {ord(character): f"\\u{ord(character):04x}" for character in "<>&"},
    {ord(character): f"\\u{ord(character):04X}" for character in "<>&'+`"},
)
_NEVER_ESCAPED = re.compile(r"[A-Za-z0-9._-]+")
_INTEGRAL_FLOAT = re.compile(r"-?[0-9]+\.0")


def printable(text: str) -> str:
    """`text` with what a terminal would obey or hide (escapes, direction marks) escaped. Newlines and tabs stay."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


def shorten(text: str, length: int = 100) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def join_first(items: Sequence[str], limit: int = 20, show: Callable[[str], str] = str) -> str:
    """Return the first items for a message, each as `show` writes it, and the number of the others."""
    shown = ", ".join(map(show, items[:limit]))
    return f"{shown} and {len(items) - limit:,} more" if len(items) > limit else shown


def similar_names(word: str, names: Iterable[str], count: int = 3) -> list[str]:
    """The names that `word` may be a typo of, best first."""
    word = word[:200].casefold()
    folded = {name.casefold(): name for name in names}
    pairs = {word[i : i + 2] for i in range(len(word) - 1)}
    shared_pairs = Counter([name for pair in pairs for name in folded if pair in name])
    likely = nlargest(_CANDIDATES, folded, key=lambda name: shared_pairs.get(name, 0) / (len(name) + len(word) + 1))
    suffix = f"__{word}"
    # A model often leaves off the server's prefix.
    found = [name for name in folded if name.endswith(suffix)] + get_close_matches(word, likely, count)
    return [folded[name] for name in dict.fromkeys(found)][:count]


def did_you_mean(word: str, names: Iterable[str]) -> str | None:
    found = similar_names(word, names, 1)
    return f'Did you mean "{found[0]}"?' if found else None


def is_typo(word: str, names: Iterable[str]) -> bool:
    """Whether `word` is one of `names` but for its case or a letter or two. Stricter than `similar_names`."""
    return bool(get_close_matches(word[:50].strip().lower(), [name.lower() for name in names], 1, cutoff=0.8))


class Masker:
    """Replaces known secret values in text and in JSON data."""

    def __init__(self, secrets: Iterable[str], *, shortest: int = MIN_SECRET_LENGTH) -> None:
        self.values = frozenset(secret for secret in secrets if len(secret) >= shortest)
        self._forms = {form for secret in self.values for form in _forms(secret)}

    def __len__(self) -> int:
        return len(self._forms)

    def plus(self, secrets: Iterable[str]) -> "Masker":
        more = Masker(secrets)
        more.values |= self.values
        more._forms |= self._forms
        return more

    def occurs_in_json(self, encoded: str) -> bool:
        """Whether a secret may be in `encoded`, which is plain text or JSON without needless escapes."""
        return any(secret in encoded for secret in self._forms_in_json)

    @cached_property
    def _forms_in_json(self) -> set[str]:
        return self._forms | {json.dumps(secret, ensure_ascii=False)[1:-1] for secret in self._forms}

    def text(self, text: str) -> str:
        # The longest comes first, so that a secret which contains another is masked entirely.
        for secret in sorted((secret for secret in self._forms if secret in text), key=len, reverse=True):
            if len(secret) >= MIN_SECRET_LENGTH:
                text = text.replace(secret, MASK)
            else:
                text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", MASK, text)
        return text

    def data(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.data(key): self.data(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.data(item) for item in value]
        if isinstance(value, int | float) and not isinstance(value, bool):
            return MASK if self._forms.intersection(_number_forms(str(value))) else value
        return value


def _forms(secret: str) -> tuple[str, ...]:
    """The ways in which a server or a library may repeat a value: as it is, in a URL, JSON, HTML or a repr."""
    if _NEVER_ESCAPED.fullmatch(secret):
        return _number_forms(secret)
    import html  # Only here, because its table of entities would delay every start.

    in_url = (encode(secret, safe, errors="replace") for encode in (quote, quote_plus) for safe in ("", "/"))
    return *_number_forms(secret), *in_url, *json_forms(secret), html.escape(secret), repr(secret)[1:-1]


def json_forms(text: str) -> list[str]:
    """The ways in which JSON encoders write `text` inside a string."""
    forms = [json.dumps(text, ensure_ascii=escaped)[1:-1] for escaped in (False, True)]
    return forms + [form.translate(escapes) for form in forms for escapes in _OPTIONAL_JSON_ESCAPES]


def _number_forms(text: str) -> tuple[str, ...]:
    """JavaScript writes 5.0 as 5."""
    return (text, text[:-2]) if _INTEGRAL_FLOAT.fullmatch(text) else (text,)


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which come with file names that are not UTF-8, and which no provider accepts."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def as_tuple(value: str | Iterable[str]) -> tuple[str, ...]:
    """A bare string is one item, never a sequence of letters."""
    return (value,) if isinstance(value, str) else tuple(value)


_TAG = re.compile("[\U000e0000-\U000e007f]")
# The flags of England, Scotland and Wales are the only standard use of tags, so they stay.
_FLAGS = "|".join("".join(chr(0xE0000 + ord(letter)) for letter in code) for code in ("gbeng", "gbsct", "gbwls"))
_FLAG_OR_TAGS = re.compile(f"(\U0001f3f4(?:{_FLAGS})\U000e007f)|{_TAG.pattern}+")


def remove_tag_characters(value: Any) -> Any:
    """Remove invisible Unicode tag characters from text or JSON data. A value that has none stays the same object."""
    if isinstance(value, str):
        if value.isascii() or not _TAG.search(value):
            return value
        cleaned = _FLAG_OR_TAGS.sub(r"\1", value)
        return value if cleaned == value else cleaned
    if isinstance(value, dict):
        cleaned_dict = {remove_tag_characters(key): remove_tag_characters(item) for key, item in value.items()}
        return value if cleaned_dict == value else cleaned_dict
    if isinstance(value, list):
        cleaned_list = [remove_tag_characters(item) for item in value]
        return value if cleaned_list == value else cleaned_list
    return value
