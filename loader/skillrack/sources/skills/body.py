"""A skill's instructions, cut once into text and slots. Filling the slots is one pass, so an argument stays text."""

import os
import re
from collections.abc import Collection, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from skillrack.types import jsondata, limits
from skillrack.types.errors import ToolError

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

FOLDER = "${CLAUDE_SKILL_DIR}"
FREE_TEXT = "arguments"
WORD = "$ARGUMENTS[n]"
"""Never filled in, but it shows that the skill takes free text."""

_UNDECLARED = re.compile(r"\{\{(?<![${\\]\{\{)([a-z][a-z0-9_]*)\}\}")
_BASE_DIR = re.compile(r"\{\{baseDir\}\}|\$?\{baseDir\}")
# With this in the body, ${baseDir} is a variable of a script's own.
_OWN_BASE_DIR = re.compile(r"\bbaseDir ?=")
_DOLLAR = re.compile(r"\$(?:\{CLAUDE_SKILL_DIR\}|(?<!\\\$)ARGUMENTS\b\[?)")
# In a Go or Handlebars template these close a block, and are no argument.
_BLOCK_WORDS = ("end", "else")
_BLOCK = re.compile(r"\{\{-? ?(?:#|if |range |with |define |block )")
_HTML_CODE = re.compile(r"\s*<(?:pre|code|script|style)\b", re.IGNORECASE)


class Slot(NamedTuple):
    start: int
    end: int
    name: str


def common_slots(text: str) -> list[Slot]:
    """The folder and the free text, which every kind of body has."""
    slots = []
    # Looking for one character is many times faster than any search, and rules out a good part of all bodies.
    if "{" in text and "{baseDir}" in text:
        is_own = _OWN_BASE_DIR.search(text)
        slots += [Slot(*m.span(), FOLDER) for m in _BASE_DIR.finditer(text) if not (is_own and m[0][0] == "$")]
    if "$" in text:
        slots += [Slot(*m.span(), {"}": FOLDER, "[": WORD}.get(m[0][-1], FREE_TEXT)) for m in _DOLLAR.finditer(text)]
    return slots


def declared_slots(text: str, names: Collection[str]) -> list[Slot]:
    if not names:
        return []
    choice = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![$\\])\{{\{{ *({choice}) *\}}\}}|(?<!\\)\$({choice})(?!\w)")
    return [Slot(*match.span(), match[1] or match[2]) for match in pattern.finditer(text)]


def undeclared_slots(text: str) -> list[Slot]:
    slots = [Slot(*match.span(), match[1]) for match in _UNDECLARED.finditer(text)] if "{" in text else []
    if not slots:
        return slots
    if any(slot.name in _BLOCK_WORDS for slot in slots) and _BLOCK.search(text):
        slots = [slot for slot in slots if slot.name not in _BLOCK_WORDS]
    might_be_code = any(mark in text for mark in ("`", "~~~", "    ", "\t", "<"))
    return _outside_code(text, slots) if might_be_code else slots


def _outside_code(text: str, slots: list[Slot]) -> list[Slot]:
    """Numbers each slot, and lets a real Markdown parser say which numbers end up in code."""
    mark = f"slot{os.urandom(6).hex()}n"
    marked = [slot._replace(name=f"{mark}{number}n") for number, slot in enumerate(slots)]
    numbered = fill(text, marked, {slot.name: slot.name for slot in marked})
    parser, spans = _parsers()
    code = []
    for token in parser.parse(numbered):
        if token.type in ("fence", "code_block") or (token.type == "html_block" and _HTML_CODE.match(token.content)):
            code.append(token.content)
        elif mark in token.content and "`" in token.content:
            children = spans.parseInline(token.content)[0].children or ()
            code += [child.content for child in children if child.type == "code_inline"]
    in_code = set(map(int, re.findall(rf"{mark}(\d+)n", "\n".join(code))))
    return [slot for number, slot in enumerate(slots) if number not in in_code]


@cache
def _parsers() -> tuple["MarkdownIt", "MarkdownIt"]:
    """One for blocks and one for code spans. Inline markup is most of the work, and only matters where a slot is."""
    from markdown_it import MarkdownIt

    blocks = MarkdownIt("zero", {"html": True}).disable("inline")
    blocks.enable(["code", "fence", "blockquote", "hr", "list", "heading", "html_block"])
    return blocks, MarkdownIt("zero").enable(["backticks", "escape"])


def fill(text: str, slots: Collection[Slot], values: Mapping[str, Any], limit: int = limits.MESSAGE_BYTES) -> str:
    """`slots` are in order. One that has no value stays as it was written. Raises `invalid_output` past `limit`."""
    texts = {name: value if isinstance(value, str) else jsondata.readable(value) for name, value in values.items()}
    parts: list[str] = []
    done = 0
    for start, end, name in slots:
        if name in texts and start >= done:
            parts += (text[done:start], texts[name])
            done = end
    parts.append(text[done:])
    if sum(map(len, parts)) > limit:
        message = f"With its arguments filled in, the skill is past the limit of {limits.format_size(limit)}."
        raise ToolError("invalid_output", message, hint="Send shorter arguments.")
    return "".join(parts)
