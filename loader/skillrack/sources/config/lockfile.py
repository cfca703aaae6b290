"""Reads and writes `skillrack.lock`: the installed skills and plugins, and the pinned definitions of servers.

A lock file arrives with a cloned project, so it is not trusted: `read_lock` accepts no name that leaves its folder.
"""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from skillrack.sources.config import pins
from skillrack.sources.config.document import ParsedObject, read_text
from skillrack.sources.folders import LOCK_NAME
from skillrack.support import jsondata, limits
from skillrack.support.errors import ConfigError
from skillrack.support.files import locked, write_atomic
from skillrack.support.jsondata import JsonObject

# Version 2 has another hash for installed folders. A file that lists none is still written as version 1.
FORMAT_VERSION = 2
# Room for the pinned definitions of tens of thousands of tools.
MAX_LOCK_BYTES = 64 * limits.MIB

Section = Literal["skills", "plugins"]
"""A section of the lock file, and also the folder beside it where that section's entries are installed."""
SECTIONS: tuple[Section, ...] = ("skills", "plugins")

FOLDER_NAME = re.compile(r"\w[\w.-]{0,63}")
"""The name of an installed skill or plugin, which is also its folder's."""

_FIELD_PATTERNS = {
    "source": re.compile(r".+"),
    "commit": re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}"),
    "hash": re.compile(r"sha256:[0-9a-f]{64}"),
    "path": re.compile(r"(?!/|(?:.*/)?\.\.(?:/|\Z)).*"),
    **dict.fromkeys(("ref", "marketplace", "marketplace_path", "marketplace_ref"), re.compile(r".*")),
}
_CONFLICT_MARKER = re.compile(r"^(?:<{7}|={7}|>{7})", re.MULTILINE)
_RESTORE_HINT = f"Fix it, or restore it from version control: git checkout -- {LOCK_NAME}"


@dataclass(frozen=True)
class Installed:
    """Where an installed skill or plugin came from, and what its files were."""

    source: str
    """The repository's address, without credentials."""
    commit: str
    hash: str
    """Covers the paths and contents of the files."""
    path: str = ""
    """The folder in the repository. Empty for its root."""
    ref: str = ""
    """The branch, tag or commit that an update follows. Empty for the default branch."""
    marketplace: str = ""
    """The repository of the marketplace that lists it, if any. An update asks that for the source, path and ref."""
    marketplace_path: str = ""
    marketplace_ref: str = ""
    marketplace_entry: JsonObject = field(default_factory=dict)
    """The name and the components that the marketplace gives."""


@dataclass
class Lock:
    """The contents of a lock file."""

    installed: dict[Section, dict[str, Installed]] = field(default_factory=lambda: {each: {} for each in SECTIONS})
    servers: dict[str, JsonObject] = field(default_factory=dict)
    """Pinned definitions by server id. `read_lock` does not look inside them."""
    other: JsonObject = field(default_factory=dict)
    """Top-level keys that this version does not know, which are written back unchanged."""


def read_lock(path: Path, *, required: bool = False) -> Lock:
    """Return the contents of a lock file, which are empty if there is no such file.

    Raises:
        ConfigError: The file cannot be read, is damaged, has another version, or is `required` and missing.
    """
    try:
        text = read_text(path, MAX_LOCK_BYTES)
    except FileNotFoundError:
        if required:
            raise ConfigError("the lock file is missing.", "Restore it, or run: skillrack lock", str(path)) from None
        return Lock()
    except OSError as error:
        raise ConfigError(f"the lock file cannot be read: {error.strerror}.", None, str(path)) from None
    except UnicodeDecodeError:
        raise ConfigError("the lock file is not UTF-8.", "Save it as UTF-8.", str(path)) from None
    if marker := _CONFLICT_MARKER.search(text):
        hint = "Keep the entries that you want, delete the marker lines, and run: skillrack sync"
        line = text.count("\n", 0, marker.start()) + 1
        raise ConfigError("the lock file has an unresolved merge conflict.", hint, str(path), line)
    try:
        return _parse(json.loads(text, object_pairs_hook=_reject_duplicates), path)
    except ConfigError:
        raise
    except json.JSONDecodeError as error:
        raise ConfigError(f"the lock file is not JSON: {error.msg}.", _RESTORE_HINT, str(path), error.lineno) from None
    except (ValueError, RecursionError) as error:
        problem = jsondata.TOO_DEEP if isinstance(error, RecursionError) else f"is damaged: {error}"
        raise ConfigError(f"the lock file {problem}.", _RESTORE_HINT, str(path)) from None


@contextmanager
def edit_lock(path: Path) -> Iterator[Lock]:
    """Yield the current contents to change in place, and write them atomically if the block ends without an error.

    Other writers wait until the block ends, so keep slow work outside it. An unchanged file is not written.

    Raises:
        ConfigError: As `read_lock`, or the file cannot be written, or the new contents could not be read back.
    """
    with ExitStack() as stack:
        with _reporting_write_errors(path):
            stack.enter_context(locked(path))
        lock = read_lock(path)
        before = _serialize(lock)
        yield lock
        if (after := _checked_text(lock, path)) != before:
            with _reporting_write_errors(path):
                write_atomic(path, after)


def read_pins(path: Path, *, required: bool = False) -> pins.Pins:
    """Return the pins of a lock file. Raises ConfigError as `read_lock` does."""
    lock = read_lock(path, required=required)
    try:
        return _parse_pins(lock)
    except ValueError as error:
        raise ConfigError(f"the lock file is damaged: {error}.", _RESTORE_HINT, str(path)) from None


def installed_folder(lock_path: Path, section: Section, name: str) -> Path:
    """Return the folder where an entry of the lock file at `lock_path` is installed."""
    return lock_path.parent / section / name


def _reject_duplicates(pairs: list[tuple[str, Any]]) -> JsonObject:
    parsed = ParsedObject(pairs)
    if parsed.duplicates:
        raise ValueError(f"the key {json.dumps(parsed.duplicates[0])} appears twice")
    return dict(parsed)


def _parse(data: Any, path: Path) -> Lock:
    if not isinstance(data, dict) or type(data.get("version")) is not int:
        raise ValueError('it is not an object with a "version"')
    if not 1 <= (version := data.pop("version")) <= FORMAT_VERSION:
        message = f"the lock file has version {version}, and this skillrack reads version {FORMAT_VERSION}."
        raise ConfigError(message, "Upgrade skillrack.", str(path))
    installed = {
        section: {name: _parse_entry(section, name, entry) for name, entry in _pop_section(data, section).items()}
        for section in SECTIONS
    }
    return Lock(installed, _pop_section(data, "servers"), data)


def _pop_section(data: JsonObject, key: str) -> dict[str, JsonObject]:
    section = data.pop(key, {})
    if not isinstance(section, dict) or not all(isinstance(entry, dict) for entry in section.values()):
        raise ValueError(f'"{key}" is not an object with an object for each name')
    return section


def _parse_entry(section: Section, name: str, entry: JsonObject) -> Installed:
    where = f'{json.dumps(name)} in "{section}"'
    if not FOLDER_NAME.fullmatch(name):
        raise ValueError(f"{where} is not a plain folder name")
    if unknown := entry.keys() - _FIELD_PATTERNS.keys() - {"marketplace_entry"}:
        raise ValueError(f"{where} has the unknown key {json.dumps(min(unknown))}")
    for key, pattern in _FIELD_PATTERNS.items():
        value = entry.get(key, "")
        if not isinstance(value, str) or not value.isprintable() or not pattern.fullmatch(value):
            raise ValueError(f'{where} has no valid "{key}"')
    if not isinstance(entry.get("marketplace_entry", {}), dict):
        raise ValueError(f'{where} has no valid "marketplace_entry"')
    return Installed(**entry)


def _parse_pins(lock: Lock) -> pins.Pins:
    return {id: pins.from_json(id, server) for id, server in lock.servers.items()}


def _checked_text(lock: Lock, path: Path) -> str:
    """Return the text of a lock file, after reading it as `read_lock` and a registry would."""
    try:
        _parse_pins(lock)
        text = _serialize(lock)
        if len(text) > MAX_LOCK_BYTES:
            raise ValueError(f"it would be larger than the limit of {limits.format_size(MAX_LOCK_BYTES)}")
        _parse(json.loads(text, object_pairs_hook=_reject_duplicates), path)
    except ValueError as error:
        hint = 'Leave out what causes this. For a server, use its "tool_filter", or disable it.'
        raise ConfigError(f"the lock file was not changed: {error}.", hint, str(path)) from None
    return text


def _serialize(lock: Lock) -> str:
    sections: JsonObject = {
        section: {name: {key: text for key, text in asdict(entry).items() if text} for name, entry in entries.items()}
        for section, entries in lock.installed.items()
    }
    sections["servers"] = lock.servers
    version = FORMAT_VERSION if any(lock.installed.values()) else 1
    data = {**lock.other, **{key: section for key, section in sections.items() if section}, "version": version}
    # ASCII escapes make invisible characters in a pinned description visible to whoever reviews the diff.
    return json.dumps(data, indent=2, sort_keys=True) + "\n"


@contextmanager
def _reporting_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"the lock file cannot be written: {error.strerror}.", None, str(path)) from None
