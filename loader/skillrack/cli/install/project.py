"""Changes a project's installed folders and its lock file together.

A folder is prepared in a scratch folder and moved into place with one rename, so neither a running host nor a killed
command sees part of it.
"""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from skillrack.cli.install.hashes import FileHashes, hash_files, record_installed
from skillrack.sources.config.lockfile import Installed, Lock, Section, edit_lock, installed_folder
from skillrack.sources.folders import LOCK_NAME
from skillrack.support.errors import UserError
from skillrack.support.files import locked

_SCRATCH_PREFIX = ".skillrack-"
# The skills loader ignores folders with this ending.
_SCRATCH_SUFFIX = ".tmp"
# A running command locks this name inside its scratch folder.
_IN_USE = "in-use"
# These are the arguments of Linux's renameat2 for swapping two paths.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2

Contents = dict[str, list[str]]
"""The names of each kind of thing, such as "scripts"."""


@dataclass
class FolderChange:
    """What a command does to one skill or plugin, and how that ended."""

    section: Section
    name: str
    old: Installed | None
    """Its entry in the lock file when the command started."""
    new: Installed | None = None
    """Its entry afterwards, or None to remove it."""
    staged: Path | None = None
    """The files to install. Without them, the folder of an entry that stays is not touched."""
    new_files: FileHashes | None = None
    old_files: FileHashes | None = None
    """What was in the folder before."""
    contents: Contents = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """What it lacks, although the rest is installed."""
    error: UserError | None = None

    @property
    def label(self) -> str:
        """Its folder, from the project's root."""
        return f"{self.section}/{self.name}"

    @contextmanager
    def recording_errors(self) -> Iterator[None]:
        """Keep an error of the block in `error`, so that it fails this change alone."""
        try:
            with _reporting_os_errors("its files cannot be read or written"):
                yield
        except UserError as error:
            self.error = error
            # A copy that has filled the disk must not fail the other changes.
            if self.staged:
                shutil.rmtree(self.staged, ignore_errors=True)


@dataclass(frozen=True)
class Project:
    """The real folder `root`, which has the lock file, `skills` and `plugins`. `force` discards local edits."""

    root: Path
    scratch: Path
    force: bool

    def folder(self, change: FolderChange) -> Path:
        """Return where `change` is installed. Raises UserError if that is outside the project."""
        folder = installed_folder(self.root / LOCK_NAME, change.section, change.name)
        parent = Path(os.path.realpath(folder.parent))
        if not parent.is_relative_to(self.root) or ".git" in map(str.lower, parent.relative_to(self.root).parts):
            message = f"./{change.section} is a symlink that leads outside the project's files."
            raise UserError(message, "Make it a folder, or run the command in the project that it leads to.")
        return folder

    def apply(self, changes: list[FolderChange]) -> list[FolderChange]:
        """Make each change that has no error yet, or set its `error`, and return them.

        Raises:
            ConfigError: The lock file cannot be read or written. The folders are then as they were.
        """
        with ExitStack() as undo:
            with edit_lock(self.root / LOCK_NAME) as lock:
                for change in changes:
                    if not change.error:
                        with change.recording_errors():
                            self._apply(change, lock, undo)
            undo.pop_all()
        return changes

    def _apply(self, change: FolderChange, lock: Lock, undo: ExitStack) -> None:
        entries = lock.installed[change.section]
        meanwhile = UserError("another command changed it meanwhile.", "Run this one again.")
        if entries.get(change.name) not in (change.old, change.new):
            raise meanwhile
        folder = self.folder(change)
        record_installed(folder, change.new_files)
        if change.staged or not change.new:
            checked, change.old_files = change.old_files, hash_files(folder)
            if change.old_files != change.new_files:
                if change.old_files != checked and not self.force:
                    raise meanwhile
                self._move(change, folder, undo)
        if change.new:
            entries[change.name] = change.new
        else:
            entries.pop(change.name, None)

    def _move(self, change: FolderChange, folder: Path, undo: ExitStack) -> None:
        if change.staged is None:
            removed = self.scratch / f"removed-{change.section}-{change.name}"
            folder.rename(removed)
            undo.callback(removed.rename, folder)
        elif change.old_files is None:
            folder.parent.mkdir(exist_ok=True)
            change.staged.rename(folder)
            undo.callback(folder.rename, change.staged)
        else:
            _exchange(change.staged, folder)
            undo.callback(_exchange, change.staged, folder)


@contextmanager
def scratch_folder(root: Path) -> Iterator[Path]:
    """Yield a temporary folder in the project, and delete those that killed commands left. Raises UserError."""
    with ExitStack() as stack:
        # The lock keeps another command from taking the new folder for an abandoned one before it is claimed.
        with _reporting_os_errors(f"{root} cannot be written"), edit_lock(root / LOCK_NAME):
            for other in root.glob(f"{_SCRATCH_PREFIX}*{_SCRATCH_SUFFIX}"):
                _delete_if_abandoned(other)
            folder = Path(tempfile.mkdtemp(_SCRATCH_SUFFIX, _SCRATCH_PREFIX, root))
            stack.callback(_delete_scratch, folder)
            stack.enter_context(locked(folder / _IN_USE))
            (folder / ".gitignore").write_text("*\n")
        yield folder


@contextmanager
def _reporting_os_errors(what_failed: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{what_failed}: {error.strerror}.", "Check the permissions and the free space.") from None


def _delete_if_abandoned(scratch: Path) -> None:
    # Locking through a symlink, which a cloned project may contain, would create a file outside the project.
    if scratch.is_symlink():
        return
    with suppress(OSError):
        # The lock is released before the deletion, because Windows cannot delete an open file.
        with locked(scratch / _IN_USE, timeout=0):
            pass
        _delete_scratch(scratch)


def _delete_scratch(scratch: Path) -> None:
    if sys.platform == "win32":
        # Git makes its packs read-only, and Windows deletes no such file.
        with suppress(OSError):
            for pack in scratch.glob("*/objects/pack/*"):
                pack.chmod(stat.S_IWRITE)
    shutil.rmtree(scratch, ignore_errors=True)


def _exchange(staged: Path, folder: Path) -> None:
    """Swap two paths: atomically where the system can, and otherwise with `folder` missing for a moment."""
    if sys.platform == "linux":
        import ctypes

        renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
        if renameat2 and renameat2(_AT_FDCWD, bytes(staged), _AT_FDCWD, bytes(folder), _RENAME_EXCHANGE) == 0:
            return
    aside = staged.with_name(".old")
    folder.rename(aside)
    try:
        staged.rename(folder)
    except BaseException:
        aside.rename(folder)
        raise
    aside.rename(staged)
