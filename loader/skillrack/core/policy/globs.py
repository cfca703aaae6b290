"""The globs in rules' conditions, as tests that take linear time."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

import jsonschema_rs

from skillrack.model.rules import LITERAL_STAR

MAX_VALUE_LENGTH = 1_000_000
"""A longer value matches every restricting rule and no approving one."""

_REGEX_BYTES = 256 * 1024 * 1024
# A token is a wildcard, or an ASCII sign that must be escaped.
_TOKEN = re.compile(
    rf"{re.escape(LITERAL_STAR)}|(?P<folders>(?<![^/])\*\*+/)|(?P<contents>/\*\*+\Z)|(?P<stars>\*+)|[\0-/:-@[-`{{-\x7f]"
)


def compile_globs(globs: Iterable[str], *, star: str, double_star: str, contents: str) -> Callable[[str], bool]:
    """Return a test of whether any of the globs matches all of a text.

    The other arguments are the regular expressions for `*`, for `**` and for a final `/**`.
    """

    def translate(token: re.Match[str]) -> str:
        if token["contents"]:
            return contents
        if token["folders"]:
            return f"(?:{double_star}/)?"
        if token["stars"]:
            return star if token[0] == "*" else double_star
        return rf"\x{ord('*' if token[0] == LITERAL_STAR else token[0]):02x}"

    regex = "|".join(_TOKEN.sub(translate, glob) for glob in sorted(set(globs)))
    # A model chooses the text, and `re` would backtrack on it. jsonschema-rs has Rust's engine, which does not.
    options = jsonschema_rs.RegexOptions(size_limit=_REGEX_BYTES)
    return jsonschema_rs.validator_for({"pattern": f"^(?:{regex})$"}, pattern_options=options).is_valid


def json_text(value: Any) -> str:
    """Return one text for all values that are equal as JSON."""
    if type(value) is int or (type(value) is float and value.is_integer()):
        return str(int(value))
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def json_form(glob: str) -> str | None:
    """Return the `json_text` of a glob that is a JSON number, boolean, null, list or object."""
    try:
        value = json.loads(glob)
    except (ValueError, RecursionError):
        return None
    return None if isinstance(value, str) else json_text(value)
