"""Hashes an installed folder, and remembers which files were installed, to tell them from local edits."""

import hashlib
import os
import stat
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from skillrack.support import jsondata, limits
from skillrack.support.user_folders import user_state_folder

GENERATED_NAMES = frozenset({"__pycache__", ".DS_Store"})
"""These files appear when a skill is merely run or browsed, so they are neither installed nor counted as edits."""

# This limit is for one skill or plugin. The largest published ones have a few MiB.
MAX_INSTALLED_BYTES = 100 * limits.MIB


@dataclass(frozen=True)
class FileHash:
    """The hashes of one file."""

    content: str
    """The same in every clone, whatever git or the system did to line endings, executable bits and symlinks."""
    is_executable: bool
    exact: str = field(compare=False)
    """Its type and its exact bytes, which is what version 1 of the lock file hashed."""

    @classmethod
    def of(cls, kind: Literal["file", "executable", "symlink", "special"], data: bytes) -> "FileHash":
        """Hash a file's bytes, or a symlink's target."""
        content = hashlib.sha256(data if b"\0" in data else data.replace(b"\r\n", b"\n")).hexdigest()
        exact = data.decode(errors="surrogateescape") if kind == "symlink" else hashlib.sha256(data).hexdigest()
        return cls(kind if kind == "special" else f"file {content}", kind == "executable", f"{kind} {exact}")


FileHashes = dict[str, FileHash]
"""By each file's relative path, with forward slashes."""


def hash_files(folder: Path) -> FileHashes | None:
    """Return the hashes of the files in `folder`, or None if it is missing. Follows no symlink. Raises OSError."""
    if not os.path.lexists(folder):
        return None
    hashes = {}
    pending = [folder]
    while pending:
        path = pending.pop()
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode):
            pending += (child for child in path.iterdir() if child.name not in GENERATED_NAMES)
        else:
            hashes[path.relative_to(folder).as_posix()] = _hash_file(path, status)
    return hashes


def combine_hashes(files: FileHashes) -> str:
    """Return the one hash that the lock file records. A change to it needs a new version of that file."""
    return f"sha256:{jsondata.digest(_contents(files))}"


def has_hash(files: FileHashes | None, locked_hash: str) -> bool:
    """Whether `files` have the hash of an entry, which either version of the lock file may have written."""
    if files is None:
        return False
    exact = {path: file.exact for path, file in files.items()}
    return locked_hash in (combine_hashes(files), f"sha256:{jsondata.digest(exact)}")


def file_ids(files: FileHashes | None) -> set[str]:
    """Return an id for each file's path and content."""
    return {jsondata.digest([path, content]) for path, content in _contents(files or {}).items()}


def installed_ids(folder: Path) -> set[str]:
    """Return the ids of all files that skillrack has ever installed in `folder` for this user."""
    with suppress(OSError):
        return set(_record_path(folder).read_text("ascii", "replace").split())
    return set()


def record_installed(folder: Path, files: FileHashes | None) -> None:
    """Add to `installed_ids`, if the user's state folder can be written.

    After a pull or a killed command, the lock file may list another version, and the folder would look edited.
    """
    if new := file_ids(files) - installed_ids(folder):
        with suppress(OSError):
            _record_path(folder).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with _record_path(folder).open("a", encoding="ascii") as record:
                record.writelines(f"\n{each}" for each in new)


def _record_path(folder: Path) -> Path:
    name = hashlib.sha256(bytes(folder)).hexdigest()[:32]
    return user_state_folder() / "installed-v1" / name


def _contents(files: FileHashes) -> dict[str, str]:
    # On macOS, git and the file system may each change the Unicode form of a name.
    return {unicodedata.normalize("NFC", path): file.content for path, file in files.items()}


def _hash_file(path: Path, status: os.stat_result) -> FileHash:
    if stat.S_ISLNK(status.st_mode):
        return FileHash.of("symlink", os.fsencode(os.readlink(path)))
    if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_INSTALLED_BYTES:
        return FileHash.of("special", b"")
    return FileHash.of("executable" if status.st_mode & stat.S_IXUSR else "file", path.read_bytes())
