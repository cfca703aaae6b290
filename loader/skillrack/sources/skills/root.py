"""The skills under one root. A skill that breaks keeps its last good version, and never holds back another."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

from skillrack.runtime.files import read_bounded
from skillrack.runtime.watcher import stamps
from skillrack.runtime.watcher.watcher import NEW_QUIET_SECONDS
from skillrack.sources.skills import skill
from skillrack.sources.skills.skill import Skill
from skillrack.sources.skills.tree import SKILL_FILE, Folder, Tree
from skillrack.types import limits
from skillrack.types.binding import CatalogWriter
from skillrack.types.diagnostic import Diagnostic, DiagnosticError, Severity

Changes = list[tuple[Skill | None, Skill | None]]
"""Each skill before and after."""


class Root:
    """A subject for the watcher."""

    def __init__(
        self, path: str, writer: CatalogWriter, lock: threading.Lock, changed: Callable[["Root", Changes], None]
    ) -> None:
        self.tree = Tree(path)
        self.skills: dict[str, Skill] = {}
        """By folder."""
        self._writer = writer
        self._lock = lock
        self._changed = changed
        self._stamps: dict[str, stamps.Stamp] = {}
        self._troubled: set[str] = set()

    def folders(self) -> Mapping[str, Hashable]:
        with self._lock:
            return self.tree.inodes()

    def is_content(self, name: str) -> bool:
        return name.lower() == SKILL_FILE

    def stale(self, among: Iterable[str] | None = None) -> list[str]:
        with self._lock:
            folders = self.tree.folders
            chosen = folders.values() if among is None else filter(None, map(folders.get, among))
            return [folder.path for folder in chosen if self._is_stale(folder)]

    def refresh(self, folders: Mapping[str, float]) -> Mapping[str, float]:
        with self._lock:
            touched: set[str] = set()
            for path in sorted(folders):
                if path not in touched and (folder := self.tree.folders.get(path)):
                    self.tree.scan(folder, touched)
            # A folder that has gone is dropped by its parent, together with whatever it was renamed to.
            for path in sorted(folders):
                folder = self.tree.folders.get(path)
                if folder and folder.inode is None and folder.parent and folder.parent.path not in touched:
                    self.tree.scan(folder.parent, touched)
            return self._read({path: folders.get(path, NEW_QUIET_SECONDS) for path in touched}, patient=True)

    def load(self) -> None:
        """Read everything, at once."""
        with self._lock:
            touched: set[str] = set()
            self.tree.scan(self.tree.root, touched, deep=True)
            self._stamps.clear()
            self._read(dict.fromkeys(touched, 0), patient=False)

    def bundled(self, folder: Folder, prefix: str = "") -> Iterator[str]:
        """The files that come with a skill, without those of skills nested in it."""
        yield from (prefix + name for name in folder.files)
        for name, child in sorted(folder.children.items()):
            if name[0] != "." and child.path not in self.skills:
                if child.skill_file:
                    yield f"{prefix}{name}/{os.path.basename(child.skill_file)}"
                yield from self.bundled(child, f"{prefix}{name}/")

    def _is_stale(self, folder: Folder) -> bool:
        self.tree.pace.step()
        if folder.is_stale():
            return True
        return folder.skill_file is not None and stamps.current(folder.skill_file) != self._stamps.get(folder.path)

    def _read(self, touched: dict[str, float], *, patient: bool) -> dict[str, float]:
        changes: Changes = []
        put_off = {}
        for path, quiet in touched.items():
            self.tree.pace.step()
            folder, old = self.tree.folders.get(path), self.skills.get(path)
            new, problems = None, [_noted("warning", path, folder.problem)] if folder and folder.problem else []
            if folder and folder.skill_file:
                if quiet or path in self._stamps:
                    seen = stamps.current(folder.skill_file)
                    if seen == self._stamps.get(path) and (old is None or old.path == folder.skill_file):
                        continue
                    if stamps.is_younger(seen, quiet):
                        put_off[path] = quiet
                        continue
                try:
                    new = self._parse(path, folder.skill_file)
                    problems += [_noted("warning", new.path, warning) for warning in new.warnings]
                except DiagnosticError as problem:
                    # The next save may have begun just after the close that was heard.
                    if patient and stamps.is_younger(stamps.current(folder.skill_file), NEW_QUIET_SECONDS):
                        self._stamps[path], put_off[path] = stamps.UNSURE, NEW_QUIET_SECONDS
                        continue
                    new = old
                    problem.message += " Its last good version stays in use." if old else ""
                    problems.append(_noted("error", folder.skill_file, problem))
            else:
                self._stamps.pop(path, None)
            self._report(path, problems)
            if new != old:
                changes.append((old, new))
                if new:
                    self.skills[path] = new
                else:
                    del self.skills[path]
        self._changed(self, changes)
        return put_off

    def _parse(self, folder: str, path: str) -> Skill:
        try:
            raw, state = read_bounded(path, limits.SKILL_BYTES)
        except OSError as error:
            self._stamps[folder] = stamps.current(path)
            hint = "Check the file. Long text belongs in files beside it."
            raise DiagnosticError("skill_unreadable", f"the skill cannot be read: {error.strerror}.", hint) from None
        self._stamps[folder] = stamps.to_keep(stamps.stamp(state))
        old = self.skills.get(folder)
        return old if old and (old.path, old.file_hash) == (path, hash(raw)) else skill.read(raw, path)

    def _report(self, folder: str, problems: list[Diagnostic]) -> None:
        if problems or folder in self._troubled:
            (self._troubled.add if problems else self._troubled.discard)(folder)
            self._writer.report((self, folder), problems)


def _noted(severity: Severity, path: str, problem: DiagnosticError) -> Diagnostic:
    return Diagnostic(severity, problem.code, path, problem.message, problem.hint, problem.line)
