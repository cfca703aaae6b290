"""Keeps a registry's config files in step with the disk. A file that cannot be loaded keeps its last good version."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from skillrack.model.binding import CatalogWriter
from skillrack.sources.config.document import TransientReadError
from skillrack.sources.config.load import Config, File, Origin, join, load
from skillrack.support.errors import ConfigError
from skillrack.support.watcher import stamps


class ConfigFiles:
    """The config files, and the files that they depend on, as a `WatchTarget`."""

    def __init__(self, origins: Sequence[Origin], writer: CatalogWriter, on_edit: Callable[[], None]) -> None:
        """Load the files. `on_edit` is called on the watcher's thread after a change. Raises ConfigError."""
        self._origins = origins
        self._writer = writer
        self._on_edit = on_edit
        self._lock = threading.Lock()
        self._stamps: dict[str, stamps.Stamp] = {}
        self._files: dict[int, File] = {}
        self.accepted: tuple[File, ...] = ()
        """The versions that are in force."""
        self.named_files: list[str] = []
        """The other files that the configs were loaded from, both as given and with links resolved."""
        self._load(strict=True)

    def reload(self) -> Config | None:
        """Load the files again. Return None if one fails whose last good version has not been accepted."""
        with self._lock:
            failed = self._load(strict=False)
            return None if any(self._files[index] != self.accepted[index] for index in failed) else self.config

    def folders(self) -> Mapping[str, Hashable]:
        # The first item of a stamp is the inode, which changes when the folder is replaced.
        return {folder: stamps.current(folder)[:1] for folder in set(map(os.path.dirname, self._stamps))}

    def is_content(self, name: str) -> bool:
        return name in self._names

    def stale(self, among: Iterable[str] | None = None) -> list[str]:
        return list(map(os.path.dirname, self._changed_paths()))

    def refresh(self, folders: Mapping[str, float]) -> Mapping[str, float]:
        with self._lock:
            changed = self._changed_paths()
            quiet_seconds = max(folders.values())
            if any(stamps.is_younger(stamps.current(path), quiet_seconds) for path in changed):
                return folders
            if changed:
                self._load(strict=False)
                self._on_edit()
        return {}

    def _changed_paths(self) -> list[str]:
        return [path for path, stamp in self._stamps.items() if stamps.current(path) != stamp]

    def _load(self, *, strict: bool) -> list[int]:
        """Return the indexes of the files that could not be loaded."""
        failed = []
        paths = [str(origin.path) for origin in self._origins if origin.path]
        # Stamps are taken before the read, so that a write during it is seen as a change.
        before = {path: stamps.to_keep(stamps.current(path)) for path in {*self._stamps, *paths}}
        for index, origin in enumerate(self._origins):
            try:
                file = load(origin)
            except ConfigError as error:
                if strict:
                    raise
                error.message += " The last good version stays in use."
                self._writer.report((self, index), [error.diagnostic()])
                failed.append(index)
                if isinstance(error, TransientReadError) and origin.path:
                    # The file will not change again, so only this makes the watcher's next sweep retry it.
                    before[str(origin.path)] = stamps.UNSURE
                elif error.source != origin.source:
                    # The error is in a file that the config refers to, and fixing it there must be noticed.
                    paths.append(error.source)
                continue
            self._writer.report((self, index))
            if file.must_retry:
                before[str(origin.path)] = stamps.UNSURE
            # Views may still use a profile that the file has dropped, and must not lose its restrictions.
            old_profiles = self.accepted[index].profiles if self.accepted else {}
            self._files[index] = replace(file, profiles=old_profiles | file.profiles)
        paths += [str(path) for file in self._files.values() for path in file.dependencies]
        paths = list(filter(_is_valid_path, paths))
        self._stamps = {
            path: before[path] if path in before else stamps.to_keep(stamps.current(path)) for path in paths
        }
        self._names = set(map(os.path.basename, paths))
        for index, file in self._files.items():
            in_use = (value for server in file.servers.values() for value in server.credential_masker.values)
            self._writer.set_credentials((self, index), [*file.credentials, *in_use])
        named = [path for file in self._files.values() if file.is_config for path in file.dependencies]
        self.named_files = [os.path.abspath(path) for path in named if os.path.isfile(path)]
        self.named_files += list(map(os.path.realpath, self.named_files))
        self.config = join(list(self._files.values()))
        return failed


def lock_origins(beside_configs: Iterable[str], named: str | os.PathLike[str] | None) -> list[Origin]:
    """Return the origins of the locks that may be beside the configs, and of one that must exist."""
    beside = {origin.path: origin for origin in map(Origin.of, beside_configs)}
    required = {origin.path: origin for origin in map(Origin.of, [] if named is None else [named])}
    return [
        replace(origin, reader=_LockReader(path, path in beside, path in required).read)
        for path, origin in (beside | required).items()
        if path
    ]


@dataclass
class _LockReader:
    """Reads a lock file as a config with only pins, so that it is watched and its edits are approved like any other."""

    path: Path
    is_beside_config: bool
    is_named: bool
    has_pins: bool = False

    def read(self) -> File:
        # A lock that has had pins must go on existing, so that deleting it unpins nothing.
        if not (self.is_named or self.has_pins or os.path.lexists(self.path)):
            return File()
        # The reader is imported only now, because most configs have no lock.
        from skillrack.sources.config.lockfile import read_pins

        pins = read_pins(self.path, required=True)
        self.has_pins = bool(pins)
        return File(pins=pins, folder=self.path.parent if self.is_beside_config else None)


def _is_valid_path(path: str) -> bool:
    """`stat` raises ValueError for a path with a null or an unpaired surrogate, which an entry can name."""
    try:
        return b"\0" not in os.fsencode(path)
    except UnicodeError:
        return False
