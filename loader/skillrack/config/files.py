"""The config files of a registry, kept in step with the disk. One that no longer parses keeps its last good reading."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from skillrack.config.load import Config, File, Origin, join, load
from skillrack.runtime.watcher import stamps
from skillrack.types.binding import CatalogWriter
from skillrack.types.errors import ConfigError


class ConfigFiles:
    """A subject for the watcher."""

    def __init__(self, origins: Sequence[Origin], writer: CatalogWriter, edited: Callable[[], None]) -> None:
        """Raises ConfigError."""
        self._origins, self._writer, self._edited = origins, writer, edited
        self._lock = threading.Lock()
        self._stamps: dict[str, stamps.Stamp] = {}
        self._files: dict[int, File] = {}
        self.accepted: tuple[File, ...] = ()
        """The readings that are in force."""
        self._read(strict=True)

    def reload(self) -> Config | None:
        """None if a file that cannot be read now was last seen with an edit that has not been accepted."""
        with self._lock:
            broken = self._read(strict=False)
            return None if any(self._files[number] != self.accepted[number] for number in broken) else self.config

    def folders(self) -> Mapping[str, Hashable]:
        return {folder: stamps.current(folder)[:1] for folder in set(map(os.path.dirname, self._stamps))}

    def is_content(self, name: str) -> bool:
        return name in self._names

    def stale(self, among: Iterable[str] | None = None) -> list[str]:
        return [os.path.dirname(path) for path, stamp in self._stamps.items() if stamps.current(path) != stamp]

    def refresh(self, folders: Mapping[str, float]) -> Mapping[str, float]:
        with self._lock:
            changed = [path for path, stamp in self._stamps.items() if stamps.current(path) != stamp]
            quiet = max(folders.values())
            if any(stamps.is_younger(stamps.current(path), quiet) for path in changed):
                return folders
            if changed:
                self._read(strict=False)
                self._edited()
        return {}

    def _read(self, *, strict: bool) -> list[int]:
        """Gives the numbers of the files that could not be read."""
        broken = []
        # Stamped before they are read, so that a write during the reading is seen as a change.
        paths = [origin.path for origin in self._origins if origin.path]
        before = {path: stamps.to_keep(stamps.current(path)) for path in {*self._stamps, *map(str, paths)}}
        for number, origin in enumerate(self._origins):
            try:
                file = load(origin)
            except ConfigError as error:
                if strict:
                    raise
                error.message += " The last good version stays in use."
                self._writer.report((self, number), [error.diagnostic()])
                broken.append(number)
                continue
            self._writer.report((self, number))
            # Views may still use a profile that the file has dropped, and must not lose its restrictions.
            kept = self.accepted[number].profiles if self.accepted else {}
            self._files[number] = replace(file, profiles=kept | file.profiles)
        inputs: list[Path] = [*paths, *(path for file in self._files.values() for path in file.inputs)]
        self._stamps = {
            path: before[path] if path in before else stamps.to_keep(stamps.current(path)) for path in map(str, inputs)
        }
        self._names = {path.name for path in inputs}
        self.config = join(list(self._files.values()))
        return broken
