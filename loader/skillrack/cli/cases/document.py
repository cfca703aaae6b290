"""A YAML file as JSON data that remembers its lines.

YAML's own types would turn `no` into false, `010` into 8 and dates into objects. Here an unquoted value is text unless
JSON would read it as something else.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

import yaml
from frontmatter.default_handlers import SafeLoader

from skillrack.runtime.files import read_bounded
from skillrack.types import jsondata, limits
from skillrack.types.diagnostic import DiagnosticError
from skillrack.types.text import shorten

CODE = "tests_invalid"

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_CONSTANTS = {"true": True, "false": False, "null": None, "~": None, "": None}
NO_BREAK_SPACE = "There is a non-breaking space, as web pages have. Type an ordinary one."
_SLIPS = {r"^ *\t": "Indent with spaces, not tabs.", "\xa0": NO_BREAK_SPACE, "^```": "Remove the lines of ```."}


@dataclass(frozen=True, slots=True)
class Node:
    line: int
    value: "str | list[Node] | dict[str, Node]"
    is_quoted: bool = False
    size: int = 1
    """Characters and items, with aliases expanded."""
    height: int = 0

    def data(self) -> Any:
        if isinstance(self.value, list):
            return [item.data() for item in self.value]
        if isinstance(self.value, dict):
            return {key: item.data() for key, item in self.value.items()}
        if self.is_quoted:
            return self.value
        return (
            json.loads(self.value) if _NUMBER.fullmatch(self.value) else _CONSTANTS.get(self.value.lower(), self.value)
        )


def read(path: str) -> Node:
    """Raises Problem."""
    try:
        raw, _ = read_bounded(path, limits.CONFIG_BYTES)
        text = raw.decode("utf-8-sig")
    except OSError as error:
        hint = "Check the path. `skillrack init` writes a first one."
        raise DiagnosticError(CODE, f"the test file cannot be read: {error.strerror}.", hint) from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise DiagnosticError(CODE, "the test file is not UTF-8 text.", "Save it as UTF-8.", line) from None
    if "\0" in text:
        raise DiagnosticError(CODE, "the test file is not UTF-8 text; it may be UTF-16.", "Save it as UTF-8.")
    try:
        return _Reader(text).document()
    except yaml.YAMLError as error:
        raise _not_yaml(error, text) from None


def _not_yaml(error: yaml.YAMLError, text: str) -> DiagnosticError:
    mark = getattr(error, "problem_mark", None)
    # The parser often stumbles a line after the slip.
    near = "\n".join(text.splitlines()[max(mark.line - 1, 0) : mark.line + 1]) if mark else ""
    usual = "Check the indentation, and put text that holds a colon or starts with a sign in double quotes."
    hint = next((cure for sign, cure in _SLIPS.items() if re.search(sign, near, re.MULTILINE)), usual)
    reason = getattr(error, "problem", None) or getattr(error, "reason", "")
    if "nesting depth" in str(reason):  # The parser looks ahead, and may meet its own limit before ours.
        return _too_deep(mark.line + 1 if mark else None)
    return DiagnosticError(CODE, f"the test file is not valid YAML: {reason}.", hint, mark.line + 1 if mark else None)


def _too_deep(line: int | None) -> DiagnosticError:
    return DiagnosticError(CODE, f"the test file {jsondata.TOO_DEEP}.", "Flatten it.", line)


class _Reader:
    """From the parser's events, so that the limits hold before a nest or an alias can grow."""

    def __init__(self, text: str) -> None:
        self._events = yaml.parse(text, SafeLoader)
        self._anchors: dict[str, Node] = {}

    def document(self) -> Node:
        roots = [self._node(event, 0) for event in self._events if isinstance(event, yaml.NodeEvent)]
        roots = [root for root in roots if root.value != ""]
        if len(roots) > 1:
            raise DiagnosticError(CODE, "a second document starts here.", "Remove the line of ---.", roots[1].line)
        return roots[0] if roots else Node(1, {})

    def _node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise DiagnosticError(
                    CODE, f"*{event.anchor} names no anchor.", "Put text that starts with * in quotes.", line
                )
            return self._anchors[event.anchor]
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise DiagnosticError(CODE, "a value starts with !, as a YAML tag does.", "Put it in double quotes.", line)
        if isinstance(event, yaml.ScalarEvent):
            node = Node(line, event.value, bool(event.style or event.tag), len(event.value) + 1)
        else:
            items = []
            while depth <= limits.DATA_DEPTH and not isinstance(item := next(self._events), yaml.CollectionEndEvent):
                items.append(self._node(item, depth + 1))
            size, height = 1 + sum(item.size for item in items), 1 + max((item.height for item in items), default=0)
            if depth + height > limits.DATA_DEPTH:
                raise _too_deep(line)
            if size > limits.CONFIG_BYTES:
                message = f"with its aliases expanded, the file is past the limit of {limits.format_size(limits.CONFIG_BYTES)}."
                raise DiagnosticError(CODE, message, "Split it.", line)
            node = Node(
                line, items if isinstance(event, yaml.SequenceStartEvent) else _mapping(items), False, size, height
            )
        if event.anchor:
            self._anchors[event.anchor] = node
        return node


def _mapping(items: list[Node]) -> dict[str, Node]:
    mapping: dict[str, Node] = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key.value, str):
            raise DiagnosticError(
                CODE, "a key is not text.", "Put text that starts with { or [ in double quotes.", key.line
            )
        if key.value in mapping:
            hint = "Write it once. Each case starts with a dash, and contains: takes a list."
            raise DiagnosticError(CODE, f'the key "{shorten(key.value)}" stands twice.', hint, key.line)
        # A message about a field points at its key, wherever its value begins.
        mapping[key.value] = Node(key.line, value.value, value.is_quoted, value.size, value.height)
    if merged := mapping.pop("<<", None):
        for other in merged.value if isinstance(merged.value, list) else [merged]:
            if not isinstance(other.value, dict):
                raise DiagnosticError(CODE, "<< is not given a mapping.", "Write <<: *anchor.", merged.line)
            mapping = other.value | mapping
    return mapping
