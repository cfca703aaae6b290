"""The skills under one root. A skill that breaks keeps its last good version, and never delays another."""

import os
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from threading import Lock

from skillrack.model.binding import CatalogWriter
from skillrack.sources.folders import SecondarySkillFolder
from skillrack.sources.skills.folder import Folder, Tree, is_skill_file
from skillrack.sources.skills.plugin import Plugin
from skillrack.sources.skills.skill import Skill, read
from skillrack.support import limits
from skillrack.support.errors import Diagnostic, DiagnosticError
from skillrack.support.files import read_bounded
from skillrack.support.text import shorten
from skillrack.support.watcher import stamps
from skillrack.support.watcher.watcher import NEW_QUIET_SECONDS, QUIET_SECONDS

# A folder that is written to without a pause must not hold back the others' changes for longer.
_MAX_BATCH_SECONDS = 3.0


class Layout:
    """An ordinary skills folder, in which every SKILL.md is a skill. Plugins have a subclass."""

    reloads_together = False
    """Whether changes that follow one another closely, such as those of a copy, are published as one."""

    def __init__(self, path: str) -> None:
        self.tree = Tree(str(path))
        self.yields_names = isinstance(path, SecondarySkillFolder)
        """Whether its skills are renamed when another tool prefers the same name."""
        self.plugins: set[Plugin] = set()

    def is_content(self, name: str) -> bool:
        """Whether a file of this name is read, and not only listed."""
        return is_skill_file(name)

    def is_stale(self, folder: Folder) -> bool:
        """Whether a file in `folder` has changed that is not a skill, but that `update` reads."""
        return False

    def update(self) -> Iterable[str]:
        """Follow a change to the tree. Return the folders whose skills must be parsed again, even if unchanged."""
        return ()

    def skill_files(self, folder: Folder) -> tuple[str, ...]:
        """Return the paths of the files in `folder` that are skills."""
        return (folder.skill_file,) if folder.skill_file else ()

    def problems(self, folder: Folder) -> Sequence[Diagnostic]:
        """Return what is wrong with `folder` itself."""
        return folder.problems

    def parse(self, raw: bytes, path: str) -> Skill:
        """Parse one of those files. Raises DiagnosticError."""
        return read(raw, path)

    def excluded(self, skill: Skill) -> Iterable[str]:
        """Return the files and folders of a skill's plugin that the skill may not read."""
        return ()


class Root:
    """The `WatchTarget` for one skills folder.

    Args:
        layout: The folder, and which of its files are skills.
        writer: Receives the diagnostics.
        lock: Shared by all roots of a source, and held while one of them changes.
        publish: Gets the names of the changed skills after each read, even if there are none. The lock is held.
    """

    def __init__(self, layout: Layout, writer: CatalogWriter, lock: Lock, publish: Callable[[set[str]], None]) -> None:
        self.layout = layout
        self.tree = layout.tree
        self.skills: dict[str, Skill] = {}
        """By the path of their file."""
        self.errors: dict[str, str] = {}
        """By the path of its file, why a skill's latest version did not load."""
        self._files: dict[str, tuple[str, ...]] = {}
        """By folder, the files that are skills, also those that could not be loaded."""
        self._writer = writer
        self._lock = lock
        self._publish = publish
        self._stamps: dict[str, stamps.Stamp] = {}
        """The stamp of each of those files when it was last read."""
        self._batch: dict[str, float] = {}
        """The folders that were scanned, and whose skills are not yet up to date."""
        self._batch_deadline = 0.0

    def folders(self) -> Mapping[str, Hashable]:
        """Return each folder of the tree, with its inode."""
        with self._lock:
            return self.tree.inodes()

    def is_content(self, name: str) -> bool:
        """Whether a file of this name is read, and not only listed."""
        return self.layout.is_content(name)

    def stale(self, among: Iterable[str] | None = None) -> list[str]:
        """Return the folders, of all or of those `among`, that must be read again."""
        with self._lock:
            folders = self.tree.folders
            chosen = folders.values() if among is None else filter(None, map(folders.get, among))
            return [folder.path for folder in chosen if self._is_stale(folder)]

    def refresh(self, folders: Mapping[str, float]) -> Mapping[str, float]:
        """Read `folders` again, and return those that were postponed because a file is still being written."""
        with self._lock:
            touched = self._scan(folders)
            if not self.layout.reloads_together:
                return self._update(touched, may_postpone=True)
            if not self._batch:
                self._batch_deadline = time.monotonic() + _MAX_BATCH_SECONDS
            self._batch |= touched
            if not self._is_batch_open():
                # The events of some changes, such as a removal, are acted on later than others.
                stale = [folder.path for folder in self.tree.folders.values() if self._is_stale(folder)]
                self._batch = self._scan(dict.fromkeys(stale, QUIET_SECONDS)) | self._batch
            if self._is_batch_open():
                return folders
            batch = self._batch
            self._batch = {}
            return self._update(batch, may_postpone=True)

    def load(self) -> None:
        """Read everything now, without waiting for files that are still being written. Blocks."""
        with self._lock:
            touched: set[str] = set()
            self.tree.scan(self.tree.root, touched, deep=True)
            self._stamps.clear()
            self._update(dict.fromkeys(touched.union(self._batch), 0), may_postpone=False)
            self._batch = {}

    def skill_at(self, folder: str) -> Skill | None:
        """Return the skill whose SKILL.md is in `folder`."""
        skills = (self.skills.get(path) for path in self._files.get(folder, ()))
        return next((skill for skill in skills if skill and not skill.is_command), None)

    def bundled(self, folder: Folder, prefix: str = "") -> Iterator[str]:
        """Yield the relative paths of the files in a skill's `folder`, without those of skills nested in it."""
        yield from (prefix + name for name in folder.files)
        for name, child in folder.children.items():
            if name[0] != "." and not self.skill_at(child.path):
                if child.skill_file:
                    yield f"{prefix}{name}/{os.path.basename(child.skill_file)}"
                yield from self.bundled(child, f"{prefix}{name}/")

    def _scan(self, folders: Mapping[str, float]) -> dict[str, float]:
        """List `folders` again. Return each folder that was listed or removed, with its quiet time."""
        touched: set[str] = set()
        for path in sorted(folders):
            if path not in touched and (folder := self.tree.folders.get(path)):
                self.tree.scan(folder, touched)
        # Scanning the parent of a missing folder removes it, and finds its new name in the same change.
        for path in sorted(folders):
            folder = self.tree.folders.get(path)
            if folder and folder.inode is None and folder.parent and folder.parent.path not in touched:
                self.tree.scan(folder.parent, touched)
        return {path: folders.get(path, NEW_QUIET_SECONDS) for path in touched}

    def _is_batch_open(self) -> bool:
        """Whether something in the batch has only just changed, so that more is likely to follow."""
        if time.monotonic() >= self._batch_deadline:
            return False
        for folder, quiet_seconds in self._batch.items():
            seconds = max(quiet_seconds, NEW_QUIET_SECONDS)
            if stamps.is_younger(stamps.current(folder), NEW_QUIET_SECONDS):
                return True
            if any(stamps.is_younger(stamps.current(path), seconds) for path in self._files.get(folder, ())):
                return True
        return False

    def _is_stale(self, folder: Folder) -> bool:
        if folder.has_changed() or self.layout.is_stale(folder):
            return True
        return any(stamps.current(path) != self._stamps.get(path) for path in self._files.get(folder.path, ()))

    def _update(self, touched: dict[str, float], *, may_postpone: bool) -> dict[str, float]:
        """Bring the skills of these folders up to date, and return the folders that were postponed."""
        postponed = {}
        changed: list[Skill | None] = []
        outdated = dict.fromkeys(self.layout.update(), 0.0)
        for path, quiet_seconds in (outdated | touched).items():
            folder = self.tree.folders.get(path)
            self._writer.report((self, "folder", path), self.layout.problems(folder) if folder else ())
            files = self.layout.skill_files(folder) if folder else ()
            for file in self._files.get(path, ()):
                # A skill that was parsed under another layout must not be kept as a last good version.
                if path in outdated or file not in files:
                    changed.append(self._remove(file))
            if files:
                self._files[path] = files
            else:
                self._files.pop(path, None)
            for file in files:
                old = self.skills.get(file)
                if wait := self._update_skill(file, 0 if path in outdated else quiet_seconds, may_postpone):
                    postponed[path] = wait
                if (new := self.skills.get(file)) is not old:
                    changed += (old, new)
        self._publish({skill.tool.original_name for skill in changed if skill})
        return postponed

    def _remove(self, path: str) -> Skill | None:
        self._stamps.pop(path, None)
        self.errors.pop(path, None)
        self._writer.report((self, path))
        return self.skills.pop(path, None)

    def _update_skill(self, path: str, quiet_seconds: float, may_postpone: bool) -> float | None:
        """Read the file at `path` if it has changed, or return how long it must be unchanged before it is read."""
        if quiet_seconds or path in self._stamps:
            stamp = stamps.current(path)
            if stamp == self._stamps.get(path):
                return None
            if stamps.is_younger(stamp, quiet_seconds):
                return quiet_seconds
        try:
            new = self._read(path)
        except DiagnosticError as error:
            # The next save may have begun just after the event for the last one.
            if may_postpone and stamps.is_younger(stamps.current(path), NEW_QUIET_SECONDS):
                self._stamps[path] = stamps.UNSURE
                return NEW_QUIET_SECONDS
            if path in self.skills:
                error.message += " Its last good version stays in use."
            self.errors[path] = str(error)
            self._writer.report((self, path), [error.diagnostic(path, "error")])
        else:
            self.errors.pop(path, None)
            self.skills[path] = new
            self._writer.report((self, path), [warning.diagnostic(path) for warning in new.warnings])
        return None

    def _read(self, path: str) -> Skill:
        try:
            raw, state = read_bounded(path, limits.SKILL_BYTES)
            self._stamps[path] = stamps.to_keep(stamps.stamp(state))
            old = self.skills.get(path)
            if old and old.file_hash == hash(raw):
                return old
            # This can raise OSError too, when it imports Jinja or the Markdown parser.
            return self.layout.parse(raw, path)
        except OSError as error:
            self._stamps[path] = stamps.UNSURE if stamps.is_transient(error) else stamps.current(path)
            hint = "Check the file and its permissions. Move long text into files beside it."
            raise DiagnosticError("skill_unreadable", f"the skill cannot be read: {error.strerror}.", hint) from None
        except DiagnosticError:
            raise
        except Exception as error:
            # Whatever a parser raises for one skill must not stop the others from loading.
            if isinstance(error, MemoryError):
                self._stamps[path] = stamps.UNSURE
            message = f"the skill cannot be parsed: {shorten(repr(error))}."
            raise DiagnosticError("skill_unreadable", message, "Simplify its frontmatter or its template.") from None
