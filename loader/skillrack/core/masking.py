"""Masks the credentials that a registry knows in the result of every tool, whichever server they belong to."""

import base64
import json
import re
import threading
from collections import deque
from collections.abc import Hashable, Iterable
from itertools import chain, islice
from typing import TYPE_CHECKING

from skillrack.model.binding import Caller
from skillrack.model.result import Result, model_json, raw_content, replace_result
from skillrack.support import limits
from skillrack.support.errors import mask_error
from skillrack.support.media import blob_text
from skillrack.support.text import Masker

if TYPE_CHECKING:
    from mcp_types import ContentBlock

# A mask in a result confirms a guess, so only values that nobody can guess are masked for every tool.
MIN_LENGTH = 16
# A credential that was rotated may still be valid, so earlier ones stay masked, up to this many.
_MAX_EARLIER_CREDENTIALS = 100
# Searching this many characters, counted once for each credential, takes some milliseconds.
_MAX_SEARCH_ON_LOOP = limits.MIB

# A host's own error may have anything in its details.
_ENCODER = json.JSONEncoder(ensure_ascii=False, skipkeys=True, default=str)

_LETTERS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_NUMBER = re.compile(r"[0-9]+")
_PRONOUNCEABLE = re.compile(r"..|(?=.*[aeiouy])(?!.*[^aeiouy]{5}).{3,}", re.IGNORECASE)


class Credentials:
    """The credentials of a registry or of one tenant. Any thread may change them."""

    def __init__(self) -> None:
        self.masker = Masker(())
        self._by_owner: dict[Hashable, set[str]] = {}
        self._earlier: deque[str] = deque(maxlen=_MAX_EARLIER_CREDENTIALS)
        self._lock = threading.Lock()

    def replace(self, owner: Hashable, values: Iterable[str]) -> None:
        """Replace the values that `owner` has given before."""
        current = set(filter(is_unguessable, values))
        with self._lock:
            replaced = self._by_owner.pop(owner, set()) - current
            if current:
                self._by_owner[owner] = current
            if replaced:
                self._earlier.extend(replaced)
                self.masker = Masker(chain(self._earlier, *self._by_owner.values()))
            elif not current <= self.masker.values:
                self.masker = self.masker.plus(current)


def is_unguessable(value: str) -> bool:
    """Whether `value` is long, and not made of words with at most two short numbers, as in "my-database-2024"."""
    if len(value) < MIN_LENGTH:
        return False
    # Each call tests its caller's token, which may be long, so both searches stop as soon as the answer is known.
    numbers = [match[0] for match in islice(_NUMBER.finditer(value), 3)]
    if len(numbers) > 2 or any(len(number) > 4 for number in numbers):
        return True
    runs = (match[0] for match in _LETTERS.finditer(value))
    return not all(_PRONOUNCEABLE.fullmatch(run) and not (run.isupper() and len(run) > 10) for run in runs)


def token_masker(token: str) -> Masker:
    """Return the masker for a caller's own token, which may start with a scheme such as "Bearer"."""
    return Masker(filter(is_unguessable, [str(token).rpartition(" ")[2]]))


def mask_text(text: str, maskers: list[Masker]) -> str:
    """Return `text` without the values of `maskers`."""
    for masker in maskers:
        text = masker.text(text)
    return text


async def mask_result(result: Result, maskers: list[Masker], caller: Caller) -> Result:
    """Return `result` without the values of `maskers`. Images and audio stay as they are."""
    error = result.error
    data = [result.structured, result.meta, error and [str(error), error.details, error.developer_hint]]
    parts = raw_content(result)
    texts = [*map(_searched_text, parts), _ENCODER.encode(data)]

    def search() -> list[Masker]:
        searched = [*texts, *(blob_text(_blob(part)) for part in parts)]
        return [masker for masker in maskers if any(map(masker.occurs_in_json, searched))]

    def mask() -> Result:
        masker = Masker(value for each in found for value in each.values)
        content = [_mask_block(part, masker) for part in parts]
        # Servers repeat a file in their structured data.
        changed = {*map(_blob, parts)} - {*map(_blob, content)}
        return replace_result(
            result,
            content=content,
            structured=masker.plus(changed).data(result.structured),
            meta=masker.data(result.meta),
            error=error and mask_error(error, masker),
        )

    is_quick = sum(map(len, texts)) * sum(map(len, maskers)) <= _MAX_SEARCH_ON_LOOP
    found = search() if is_quick else await caller.in_thread(search)
    return await caller.in_thread(mask) if found else result


def _searched_text(part: "ContentBlock | str") -> str:
    if isinstance(part, str):
        return part
    return "" if part.type in ("image", "audio") else part.model_dump_json()


def _mask_block(part: "ContentBlock | str", masker: Masker) -> "ContentBlock | str":
    if isinstance(part, str):
        return masker.text(part)
    if part.type in ("image", "audio"):
        return part
    masked = masker.data(model_json(part))
    if blob := mask_blob(_blob(part), masker):
        masked["resource"]["blob"] = blob
    return type(part).model_validate(masked)


def _blob(part: "ContentBlock | str") -> str:
    return getattr(getattr(part, "resource", None), "blob", "")


def mask_blob(blob: str, masker: Masker) -> str | None:
    """Return a text file in base64 without the values of `masker`, or None if it has none."""
    text = blob_text(blob)
    masked = masker.text(text)
    return None if masked == text else base64.b64encode(masked.encode()).decode()
