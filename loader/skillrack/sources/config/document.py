"""Reads a config file as plain data: JSON with comments and trailing commas, TOML, or YAML."""

import errno
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from skillrack.support import jsondata, limits
from skillrack.support.errors import ConfigError, Diagnostic
from skillrack.support.files import read_bounded
from skillrack.support.jsondata import JsonObject
from skillrack.support.watcher import stamps

if TYPE_CHECKING:
    from skillrack.support.yaml import Node

Syntax = Literal["json", "toml", "yaml"]

_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_COMMENTS = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMAS = re.compile(rf"({_STRING})|,(?=\s*+[}}\]])")
_OBJECT_KEYS = re.compile(r'"([^"\n]*+)"\s*+:\s*+\{|^\[mcp_servers\."?([^\]"\n]*+)', re.MULTILINE)

_HASH_COMMENTS = r"(?:\s*+#[^\n]*+)*+\s*+"
_LOOKS_LIKE_TOML = re.compile(_HASH_COMMENTS + r"""(?:\[\[?[A-Za-z_][\w."' -]*+\]|[\w.-]++\s*+=)""")
_LOOKS_LIKE_YAML = re.compile(_HASH_COMMENTS + r"(?:---|%YAML|[\w.$-]++:\s)")
_LOOKS_LIKE_JSON = re.compile(r"\s*+(?:[{/]|\Z)")

# Values under these keys are passed on as text, so a version such as 1.10 must not become the number 1.1.
_TEXT_KEYS = ("args", "env", "envs", "environment", "headers", "oauth", "auth")

# Characters that come along when a config is copied from a web page or a document.
_PASTED_CHARACTER_HINTS = {
    **dict.fromkeys("'\u201c\u201d\u2018\u2019", 'Use straight double quotes (").'),
    "\xa0": "That is a non-breaking space, probably copied from a web page. Type an ordinary space.",
    "`": "Remove the Markdown code fence around it.",
}
BACKSLASH_HINT = r"Write each backslash twice (C:\\tools), or use forward slashes."


class ParsedObject(dict[str, Any]):
    """An object that remembers its duplicate keys."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.duplicates: Sequence[str] = ()
        if len(self) < len(pairs):
            self.duplicates = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]


@dataclass(frozen=True)
class Document:
    """A parsed config."""

    data: JsonObject
    source: str
    """The file, as messages name it."""
    path: Path | None = None
    syntax: Syntax = "json"
    lines: dict[str, int] = field(default_factory=dict)
    """The first line of each key whose value is an object."""

    def warning(self, code: str, message: str, hint: str, key: str | None = None) -> Diagnostic:
        """Return a warning about this file, at the line of `key`."""
        return Diagnostic("warning", code, self.source, message, hint, self.lines.get(key) if key else None)

    def error(self, message: str, hint: str | None, key: str | None = None) -> ConfigError:
        """Return an error about this file, at the line of `key`."""
        return ConfigError(message, hint, self.source, self.lines.get(key) if key else None)


def duplicate_keys(value: Any) -> Sequence[str]:
    """Return the keys that a parsed object had more than once in its file."""
    return value.duplicates if isinstance(value, ParsedObject) else ()


def is_comment_key(key: object) -> bool:
    """Whether a key is of the kind that people add to JSON in place of a comment."""
    return str(key).startswith(("_", "//", "#", "$comment", "x-")) or key == "comment"


def lookup(value: Any, *keys: str) -> Any:
    """Return the value at a path of keys, or None if there is none."""
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def lookup_object(value: Any, *keys: str) -> Mapping[str, Any]:
    """Return the object at a path of keys, or an empty one if there is none."""
    found = lookup(value, *keys)
    return found if isinstance(found, Mapping) else {}


def read_file(path: Path, source: str) -> Document:
    """Read and parse a file, which messages call `source`. Raises ConfigError."""
    try:
        text = read_text(path)
    except FileNotFoundError:
        hint = "Check the path, or run `skillrack init`."
        raise ConfigError("the config file does not exist.", hint, source) from None
    except OSError as error:
        raise ConfigError(f"the config cannot be read: {error.strerror}.", "Check the path.", source) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError("the config is not UTF-8 text.", "Save it as UTF-8.", source, line) from None
    if "\0" in text:
        raise ConfigError("the config is not UTF-8 text; it may be UTF-16.", "Save it as UTF-8.", source)
    syntax = _syntax(path, text)
    parse = {"json": _parse_json, "toml": _parse_toml, "yaml": _parse_yaml}[syntax]
    try:
        data, lines = parse(text, source)
    except RecursionError:
        raise ConfigError(f"the config {jsondata.TOO_DEEP}.", "Flatten it.", source) from None
    if not isinstance(data, dict):
        kind = "YAML mapping" if syntax == "yaml" else "JSON object"
        raise ConfigError(f"the config is not a {kind}.", 'Put its servers under the key "mcpServers".', source, 1)
    return Document(data, source, path, syntax, lines)


def _syntax(path: Path, text: str) -> Syntax:
    if _LOOKS_LIKE_JSON.match(text):
        return "json"
    suffix = path.suffix.lower()
    if suffix == ".toml" or _LOOKS_LIKE_TOML.match(text):
        return "toml"
    if suffix in (".yaml", ".yml") or (suffix not in (".json", ".jsonc") and _LOOKS_LIKE_YAML.match(text)):
        return "yaml"
    return "json"


def _parse_json(text: str, source: str) -> tuple[Any, dict[str, int]]:
    # Comments and trailing commas become spaces, so that an error keeps its line and column.
    text = _TRAILING_COMMAS.sub(_blank, _COMMENTS.sub(_blank, text))
    if not text.strip():
        raise ConfigError("the config is empty.", 'For no servers, write {"servers": {}}.', source)
    try:
        return json.loads(text, object_pairs_hook=ParsedObject), _key_lines(text)
    except json.JSONDecodeError as error:
        message = f"the config is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}."
        raise ConfigError(message, _json_hint(text, error), source, error.lineno) from None
    except ValueError as error:
        raise ConfigError(f"the config is not valid JSON: {error}.", None, source) from None


def _blank(match: re.Match[str]) -> str:
    return match[1] or re.sub(r"[^\n]", " ", match[0])


def _json_hint(text: str, error: json.JSONDecodeError) -> str:
    if hint := _PASTED_CHARACTER_HINTS.get(text[error.pos : error.pos + 1]):
        return hint
    if not text[error.pos :].strip():
        return "The file ends too early: a closing brace or bracket is missing."
    if "escape" in error.msg:
        return BACKSLASH_HINT
    if error.msg == "Extra data":
        return "Put everything inside one pair of braces."
    return "Look for a missing comma, quote or brace just before that place."


def _parse_toml(text: str, source: str) -> tuple[Any, dict[str, int]]:
    import tomllib

    try:
        return tomllib.loads(text), _key_lines(text)
    except ValueError as error:
        line = None
        character = ""
        if place := re.search(r"at line (\d+), column (\d+)\)$", str(error)):
            line, column = map(int, place.groups())
            character = text.split("\n")[line - 1][column - 1 : column]
        hint = _PASTED_CHARACTER_HINTS.get(character, "Look for a missing quote or bracket there.")
        raise ConfigError(f"the config is not valid TOML: {error}.", hint, source, line) from None


def _key_lines(text: str) -> dict[str, int]:
    lines: dict[str, int] = {}
    line = 1
    position = 0
    for match in _OBJECT_KEYS.finditer(text):
        line += text.count("\n", position, match.start())
        position = match.start()
        lines.setdefault(match[1] or match[2] or "", line)
    return lines


def _parse_yaml(text: str, source: str) -> tuple[Any, dict[str, int]]:
    # PyYAML takes about 15 ms to import, which a host with a JSON config should not pay.
    from skillrack.support import yaml

    lines: dict[str, int] = {}

    def convert(node: "Node", path: tuple[str, ...]) -> Any:
        if isinstance(node.value, list):
            return [convert(item, path) for item in node.value]
        if isinstance(node.value, dict):
            data = ParsedObject([(key, convert(item, (*path, key))) for key, item in node.value.items()])
            data.duplicates = node.duplicate_keys
            for name in (*path[-1:], data.get("name")):
                if isinstance(name, str):
                    lines.setdefault(name, node.line)
            return data
        value = node.data()
        if isinstance(value, float) or node.value == "~":
            is_text = any(key in _TEXT_KEYS for key in path[-2:]) and "fixed_arguments" not in path
            return node.value if is_text else value
        return value

    try:
        root = yaml.parse(text, max_size=limits.CONFIG_BYTES, allow=["duplicate_key"])
    except yaml.YamlError as error:
        raise ConfigError(f"the config is not valid YAML: {error.message}.", error.hint, source, error.line) from None
    if root is None:
        raise ConfigError("the config is empty.", "For no servers, write servers: {}", source)
    return convert(root, ()), lines


class TransientReadError(ConfigError):
    """A read that may succeed later although the file is unchanged, as when the host is out of file descriptors."""

    def __init__(self, error: OSError, source: str) -> None:
        super().__init__(f"the file cannot be read now: {error.strerror}.", "Check the host's resources.", source)


def read_text(path: Path, limit: int = limits.CONFIG_BYTES) -> str:
    """Return the text of a UTF-8 file, with Unix line endings.

    Raises:
        TransientReadError: The read failed for a reason that may pass.
        OSError: The file is missing, too large or not readable.
        UnicodeDecodeError: It is not UTF-8.
    """
    try:
        raw, _ = read_bounded(path, limit)
    except ValueError:
        raise OSError(errno.EINVAL, "its path has a character that no file name can have") from None
    except OSError as error:
        if not stamps.is_transient(error):
            raise
        raise TransientReadError(error, str(path)) from None
    return raw.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
