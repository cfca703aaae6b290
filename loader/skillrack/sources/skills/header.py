"""A SKILL.md's frontmatter, read as its author meant it, as JSON data."""

import json
import re
from typing import Any, get_args

import frontmatter
from frontmatter.default_handlers import YAMLHandler

from skillrack.parsing import yaml
from skillrack.types import limits
from skillrack.types.diagnostic import DiagnosticError

_ALLOWED = get_args(yaml.Irregularity)
_CLOSING = re.compile(r"\n---+(?:[ \t\xa0]*$|(?=# ))", re.MULTILINE)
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
            message = f"the frontmatter is past the limit of {limits.format_size(limits.FRONTMATTER_BYTES)}."
            raise DiagnosticError("skill_limit", message, "Move long text into the body.")
        try:
            data = _parse(fm)
            if isinstance(data, dict) and not _is_misread(fm, data):
                return data
        except yaml.YamlError:
            pass
        try:
            data = _parse(_quote_prose(fm))
        except yaml.YamlError as error:
            message = f"the frontmatter is not valid YAML: {error.reason}."
            hint = "Put the value in double quotes, and check the indentation."
            raise DiagnosticError("skill_bad_header", message, hint, error.start_line) from None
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


def _parse(text: str) -> Any:
    try:
        root = yaml.parse(text, max_size=limits.FRONTMATTER_BYTES, max_depth=limits.FRONTMATTER_DEPTH, allow=_ALLOWED)
    except yaml.YamlError as error:
        if error.kind not in ("too_large", "too_deep"):
            raise
        raise DiagnosticError("skill_limit", f"the frontmatter cannot be used: {error.reason}.", error.hint) from None
    return root.data(_scalar) if root else None


def _scalar(text: str) -> Any:
    """A number only if it prints as it was written, so that `version: 1.10` stays text."""
    value = yaml.json_scalar(text)
    if type(value) in (int, float) and not (_NUMBER.fullmatch(text) and str(value) == text):
        return text
    return value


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
    except yaml.YamlError as error:
        if error.kind == "unknown_alias":
            return key in _PROSE  # The anchor may be under another key.
        unclosed = value[0] in "[{" and value.count("[") + value.count("{") > value.count("]") + value.count("}")
        is_name = key == "name" and value[0].isalnum()
        return not unclosed and (top not in _EXACT or key in _PROSE or is_name)
    if key not in _PROSE:
        return False
    is_quoted_list = isinstance(parsed, list) and value[1:].lstrip()[:1] in "\"'"
    return (isinstance(parsed, list | dict) and not is_quoted_list) or (
        value[0] not in "\"'[{" and bool(re.match(_SWALLOWED, first_line))
    )
