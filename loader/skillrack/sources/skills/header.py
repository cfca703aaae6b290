"""A SKILL.md's frontmatter, read as its author meant it, and always fit for JSON.

YAML's own types would turn `version: 1.10` into 1.1, `no` into false and dates into objects. So a value is built
straight from the parser's events, which also lets the limits hold before an alias or a nest can grow.
"""

import json
import re
from typing import Any

import frontmatter
import yaml
from frontmatter.default_handlers import SafeLoader, YAMLHandler

from skillrack.types import limits
from skillrack.types.diagnostic import DiagnosticError

_CLOSING = re.compile(r"\n---+(?:[ \t\xa0]*$|(?=# ))", re.MULTILINE)
_CONSTANTS = {"true": True, "false": False, "null": None, "~": None, "": None}
_NUMBER = re.compile(r"-?\d{1,18}(\.\d{1,15})?")
# People type these as prose, so `[file]` is not a list, `#12` is not a comment and `!important` is not a tag.
_PROSE = ("description", "argument-hint", "when_to_use")
_SWALLOWED = r"(?:[^\n]* #\S| *![^!])"
_PROSE_SWALLOWED = re.compile(rf"^(?:{'|'.join(_PROSE)}):{_SWALLOWED}", re.MULTILINE)
# A slip in one of these changes what the skill is or who may call it, so it is reported and not guessed at.
_EXACT = ("name", "arguments", "template", "disable-model-invocation", "user-invocable")
_FIELD = re.compile(r"(?P<indent> *)(?P<key>[\w.-]+):(?:[ \t]+|(?<=^description:)|(?<=^name:))(?P<value>\S.*)")
_SURROGATE_PAIR = re.compile(r"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}", re.IGNORECASE)
_KEY = re.compile(r"#|[^\s:]+(?: [^\s:]+)?:")
_KEEPS_ITS_MEANING = re.compile(r"[|>][-+\d]*\s*(#.*)?$|[*&][\w-]+\s*$|#")


def split(text: str) -> tuple[dict[str, Any], str]:
    """The frontmatter and the body."""
    if not _HANDLER.detect(text):
        hint = "Start the file with a line of ---, then name: and description:, then another line of ---."
        raise DiagnosticError("skill_no_header", "the skill has no frontmatter header.", hint, 1)
    end = _CLOSING.search(text)
    if end is None:
        raise DiagnosticError("skill_no_header", "the frontmatter is never closed.", "End it with a line of ---.", 1)
    # Through parse(), as loads() fails on the keys "content", "handler" and "on". Given the body, it copies it thrice.
    return frontmatter.parse(text[: end.end()], handler=_HANDLER)[0], text[end.end() :].strip()


class _Handler(YAMLHandler):
    FM_BOUNDARY = re.compile(r"^-{3,}[ \t\xa0]*$", re.MULTILINE)

    def load(self, fm: str, **kwargs: object) -> dict[str, Any]:
        if len(fm) > limits.FRONTMATTER_BYTES // 4 and len(fm.encode()) > limits.FRONTMATTER_BYTES:
            raise _too_large()
        try:
            data = _parse(fm)
            if isinstance(data, dict) and not _is_misread(fm, data):
                return data
        except yaml.YAMLError:
            pass
        try:
            data = _parse(_quote_prose(fm))
        except yaml.YAMLError as error:
            mark = getattr(error, "context_mark", None) or getattr(error, "problem_mark", None)
            message = (
                f"the frontmatter is not valid YAML: {getattr(error, 'problem', None) or getattr(error, 'reason', '')}."
            )
            hint = "Put the value in double quotes, and check the indentation."
            raise DiagnosticError("skill_bad_header", message, hint, mark.line + 1 if mark else None) from None
        if data is not None and not isinstance(data, dict):
            raise DiagnosticError(
                "skill_bad_header", "the frontmatter is not a list of keys.", "Write one key: value a line.", 2
            )
        return data or {}


_HANDLER = _Handler()


def _is_misread(header: str, data: dict[str, Any]) -> bool:
    """Whether YAML took the header without complaint, but not as it was meant."""
    if (
        any(isinstance(data.get(key), list | dict) for key in _PROSE)
        or "\n\xa0" in header
        or not data.get("description")
    ):
        return True
    return (" #" in header or " !" in header) and _PROSE_SWALLOWED.search(header) is not None


def _too_large() -> DiagnosticError:
    message = f"the frontmatter, with its aliases expanded, is past the limit of {limits.format_size(limits.FRONTMATTER_BYTES)}."
    return DiagnosticError("skill_limit", message, "Move long text into the body.")


def _parse(text: str) -> Any:
    loader: Any = SafeLoader(text)
    try:
        loader.get_event()
        if isinstance(loader.get_event(), yaml.StreamEndEvent):
            return None
        value = _Builder(loader.get_event).build(loader.get_event(), 0)
        # Stray text after the value is only noticed on reading on.
        loader.get_event()
        loader.get_event()
        return value
    finally:
        loader.dispose()


class _UnknownAliasError(yaml.MarkedYAMLError):
    pass


class _Builder:
    def __init__(self, next_event: Any) -> None:
        self._next = next_event
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._size = 0
        self._deepest = 0

    def build(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.ScalarEvent):
            # Only an alias can take the size past the limit, as the header's own length is within it.
            self._size += len(event.value) + 1
            value = _scalar(event.value) if event.implicit[0] else event.value
            if event.anchor:
                self._anchors[event.anchor] = value, len(event.value) + 1, 0
            return value
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                mark: Any = event.start_mark
                raise _UnknownAliasError(problem=f"*{event.anchor} names no anchor", problem_mark=mark)
            value, size, height = self._anchors[event.anchor]
            self._count(size, depth + height)
            return value
        before, deepest, self._deepest = self._size, self._deepest, depth
        self._count(1, depth + 1)
        items = []
        while not isinstance(item := self._next(), yaml.CollectionEndEvent):
            items.append(self.build(item, depth + 1))
        value = items if isinstance(event, yaml.SequenceStartEvent) else _mapping(items)
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - before, self._deepest - depth
        self._deepest = max(deepest, self._deepest)
        return value

    def _count(self, size: int, depth: int) -> None:
        self._size += size
        if self._size > limits.FRONTMATTER_BYTES:
            raise _too_large()
        if depth > self._deepest:
            self._deepest = depth
            if depth > limits.FRONTMATTER_DEPTH:
                message = f"the frontmatter is nested past the limit of {limits.FRONTMATTER_DEPTH} levels."
                raise DiagnosticError("skill_limit", message, "Flatten it.")


def _scalar(text: str) -> Any:
    """A number only where it reads back the same."""
    if len(text) > 34:
        return text
    if text[-1:].isdigit() and _NUMBER.fullmatch(text):
        number = float(text) if "." in text else int(text)
        return number if str(number) == text else text
    return _CONSTANTS.get(text.lower(), text)


def _mapping(items: list[Any]) -> dict[str, Any]:
    mapping = {k if isinstance(k, str) else json.dumps(k): v for k, v in zip(items[::2], items[1::2], strict=True)}
    if "<<" in mapping:
        merged = mapping.pop("<<")
        for other in merged if isinstance(merged, list) else [merged]:
            mapping = other | mapping if isinstance(other, dict) else mapping
    return mapping


def _quote_prose(header: str) -> str:
    """Quote each value that was typed as plain text but is not YAML's idea of it. Lines keep their numbers."""
    # Non-breaking spaces come from web pages, and tabs as indentation from editors.
    header = re.sub(r"(?m)^[ \t\xa0]+", lambda indent: indent[0].expandtabs(2).replace("\xa0", " "), header)
    # JSON writes an emoji as two escapes, which YAML does not take.
    header = _SURROGATE_PAIR.sub(lambda pair: json.loads(f'"{pair[0]}"'), header)
    lines = re.sub(r"(?m)^( *[\w-]+:)\xa0", r"\1 ", header).split("\n")
    start, top = 0, ""
    while start < len(lines):
        end = start + 1
        if lines[start][:1].isalnum():
            top = lines[start].partition(":")[0]
        if field := _FIELD.fullmatch(lines[start]):
            deeper = field["indent"] + " "
            while end < len(lines) and _goes_on(lines[end - 1], lines[end], deeper, field["key"]):
                end += 1
            key, value = field["key"], "\n".join([field["value"], *lines[start + 1 : end]]).rstrip()
            if _is_text(top, key, field["value"], value):
                quoted = json.dumps(" ".join(map(str.strip, value.split("\n"))), ensure_ascii=False)
                lines[start:end] = [f"{field['indent']}{key}: {quoted}", *[""] * (end - start - 1)]
            else:
                lines[start] = f"{field['indent']}{key}: {field['value']}"
        start = end
    return "\n".join(lines)


def _goes_on(above: str, line: str, deeper: str, key: str) -> bool:
    if line.startswith(deeper) or not line.strip():
        return True
    # Prose is often wrapped without indenting it. After a blank line it is a body, below a header left open.
    return deeper == " " and key in _PROSE and bool(above.strip()) and not _KEY.match(line)


def _is_text(top: str, key: str, first_line: str, value: str) -> bool:
    if _KEEPS_ITS_MEANING.match(first_line):
        return key == "description" and value[0] == "#" and value == first_line.rstrip()
    try:
        parsed = _parse(f"key: {value}")["key"]
    except _UnknownAliasError:
        return key in _PROSE  # Its anchor may stand under another key.
    except yaml.YAMLError:
        unclosed = value[0] in "[{" and value.count("[") + value.count("{") > value.count("]") + value.count("}")
        is_name = key == "name" and value[0].isalnum()
        return not unclosed and (top not in _EXACT or key in _PROSE or is_name)
    if key not in _PROSE:
        return False
    is_quoted_list = isinstance(parsed, list) and value[1:].lstrip()[:1] in "\"'"
    return (isinstance(parsed, list | dict) and not is_quoted_list) or (
        value[0] not in "\"'[{" and bool(re.match(_SWALLOWED, first_line))
    )
