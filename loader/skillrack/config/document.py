"""From a config file to plain data: JSON with comments and trailing commas, or TOML."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from skillrack.runtime.files import read_bounded
from skillrack.types import jsondata, limits
from skillrack.types.errors import ConfigError

_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_COMMENTS = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMAS = re.compile(rf"({_STRING})|,(?=\s*+[}}\]])")
_OBJECT_KEYS = re.compile(r'"([^"\n]*+)"\s*+:\s*+\{|^\[mcp_servers\."?([^\]"\n]*+)', re.MULTILINE)
_LOOKS_LIKE_TOML = re.compile(r"""(?:\s*+#[^\n]*+)*+\s*+(?:\[[A-Za-z_][\w."' -]*\]|[\w.-]+\s*=)""")

# What comes along when a config is copied from a web page or a document.
_PASTED = {
    **dict.fromkeys("'\u201c\u201d\u2018\u2019", 'Use straight double quotes (").'),
    "\xa0": "That is a non-breaking space, as web pages have. Type an ordinary one.",
    "`": "Remove the Markdown code fence around it.",
}


class Object(dict[str, Any]):
    """A JSON object that remembers which keys stood in it twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        counts = Counter(key for key, _ in pairs) if len(self) < len(pairs) else {}
        self.repeated = [key for key, count in counts.items() if count > 1]


@dataclass(frozen=True)
class Document:
    data: dict[str, Any]
    source: str
    """The file, as messages name it."""
    path: Path | None = None
    is_toml: bool = False
    lines: dict[str, int] = field(default_factory=dict)
    """The line of each key that holds an object."""


def repeated(value: Any) -> list[str]:
    return value.repeated if isinstance(value, Object) else []


def read(path: Path, source: str) -> Document:
    try:
        raw, _ = read_bounded(path, limits.CONFIG_BYTES)
        text = raw.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except FileNotFoundError:
        raise ConfigError(
            "the config file does not exist.", "Check the path, or run `skillrack init`.", source
        ) from None
    except OSError as error:
        raise ConfigError(f"the config cannot be read: {error.strerror}.", "Check the path.", source) from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError("the config is not UTF-8 text.", "Save it as UTF-8.", source, line) from None
    if "\0" in text:
        raise ConfigError("the config is not UTF-8 text; it may be UTF-16.", "Save it as UTF-8.", source)
    is_toml = bool(_LOOKS_LIKE_TOML.match(text))
    if not is_toml:
        # Blanked in place, so that an error keeps its line and column.
        text = _TRAILING_COMMAS.sub(_blank, _COMMENTS.sub(_blank, text))
    try:
        data = _toml(text, source) if is_toml else _json(text, source)
    except RecursionError:
        raise ConfigError(f"the config {jsondata.TOO_DEEP}.", "Flatten it.", source) from None
    if not isinstance(data, dict):
        raise ConfigError("the config is not a JSON object.", 'Start it with {"mcpServers": {', source, 1)
    return Document(data, source, path, is_toml, _lines(text))


def _blank(match: re.Match[str]) -> str:
    return match[1] or re.sub(r"[^\n]", " ", match[0])


def _json(text: str, source: str) -> Any:
    if not text.strip():
        raise ConfigError("the config is empty.", 'For no servers, write {"servers": {}}.', source)
    try:
        return json.loads(text, object_pairs_hook=Object)
    except json.JSONDecodeError as error:
        message = f"the config is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}."
        raise ConfigError(message, _cure(text, error), source, error.lineno) from None
    except ValueError as error:
        raise ConfigError(f"the config is not valid JSON: {error}.", None, source) from None


def _cure(text: str, error: json.JSONDecodeError) -> str:
    if pasted := _PASTED.get(text[error.pos : error.pos + 1]):
        return pasted
    if not text[error.pos :].strip():
        return "The file ends too early: a closing brace or bracket is missing."
    if "escape" in error.msg:
        return r"Write each backslash twice (C:\\tools), or use forward slashes."
    if error.msg == "Extra data":
        return "Put everything inside one pair of braces."
    return "Look for a missing comma, quote or brace just before that place."


def _toml(text: str, source: str) -> Any:
    import tomllib

    try:
        return tomllib.loads(text)
    except ValueError as error:
        place = re.search(r"at line (\d+), column (\d+)", str(error))
        line = int(place[1]) if place else None
        found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
        hint = _PASTED.get(found, "Look for a missing quote or bracket there.")
        raise ConfigError(f"the config is not valid TOML: {error}.", hint, source, line) from None


def _lines(text: str) -> dict[str, int]:
    lines: dict[str, int] = {}
    line, counted = 1, 0
    for match in _OBJECT_KEYS.finditer(text):
        line += text.count("\n", counted, match.start())
        counted = match.start()
        lines.setdefault(match[1] or match[2] or "", line)
    return lines
