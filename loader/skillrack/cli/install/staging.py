"""Copies a folder of a commit to the disk, in a form that every system can hold."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, islice
from pathlib import Path

from skillrack.cli.install.git import EXECUTABLE, FOLDER, SUBMODULE, SYMLINK, Commit, TreeEntry
from skillrack.cli.install.hashes import GENERATED_NAMES, MAX_INSTALLED_BYTES, FileHash, FileHashes
from skillrack.support import limits
from skillrack.support.errors import UserError
from skillrack.support.text import shorten

# The largest published skills and plugins have a few hundred files.
MAX_INSTALLED_FILES = 10_000
# Creating and deleting folders recurses once for each level.
MAX_INSTALLED_DEPTH = 100

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
# Windows takes these for a separator, a drive, a stream or a device, drops them, or refuses them.
_NOT_PORTABLE = re.compile(
    r'[\x00-\x1f\\:<>"|?*\ud800-\udfff]|[. ]\Z|\A(?:con(?:in\$|out\$)?|prn|aux|nul|(?:com|lpt)[0-9¹²³]) *(?:\.|\Z)',
    re.IGNORECASE,
)
# The configuration in a ".git" folder can run commands, and Windows also knows that folder by a short name.
_GIT_FOLDER = re.compile(r"\.git|git~\d+")


def export(commit: Commit, folder: str, target: Path) -> list[str]:
    """Copy `folder` into the empty folder `target`, and return a sentence for each entry that is left out.

    A symlink becomes a copy of what it leads to in the repository.

    Raises:
        UserError: The folder is past a limit, or has a path that is not safe on every system.
        OSError: A file cannot be written.
    """
    entries = list(islice(_walk(commit, commit.resolve(folder) or "", "", ()), MAX_INSTALLED_FILES + 1))
    _check(entries)
    left_out = []
    for path, entry in entries:
        if entry.mode == SUBMODULE:
            left_out.append(f"{path} is left out: it is a submodule.")
        elif entry.mode == SYMLINK:
            left_out.append(f"{path} is left out: it is a symlink to nothing in the repository, or to its own folder.")
        elif entry.mode == FOLDER:
            continue
        elif (data := commit.read_blob(entry.id)).startswith(_LFS_POINTER):
            left_out.append(f"{path} is left out: it is stored in Git LFS.")
        else:
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            opener = partial(os.open, mode=0o777 if entry.mode == EXECUTABLE else 0o666)
            with open(target / path, "xb", opener=opener) as file:
                file.write(data)
    return left_out


def hash_with_links(commit: Commit, folder: str) -> FileHashes:
    """Hash `folder` as version 1 of the lock file did, which kept the symlinks that stay inside it.

    This reads every file, so call it only after `export` has checked the limits.
    """
    inside = Commit(commit.id, commit.below(folder), commit.read_blob)
    files = {}
    for path, entry in inside.entries.items():
        if entry.mode == FOLDER or not GENERATED_NAMES.isdisjoint(path.split("/")):
            continue
        end = inside.get(path)
        if end and end.mode != SUBMODULE and not (end.is_file and commit.read_blob(end.id).startswith(_LFS_POINTER)):
            data = commit.read_blob(entry.id)
            is_link = entry.mode == SYMLINK
            files[path] = FileHash.of(
                "symlink" if is_link else "executable" if end.mode == EXECUTABLE else "file", data
            )
    return files


def is_portable(name: str) -> bool:
    """Whether every system takes `name` for that of an ordinary file or folder."""
    folded = fold_name(name)
    return folded not in ("", ".", "..") and not _NOT_PORTABLE.search(name) and not _GIT_FOLDER.fullmatch(folded)


def fold_name(name: str) -> str:
    """Return the same text for all names that some file system takes for one."""
    return unicodedata.normalize("NFD", "".join(filter(str.isprintable, name))).upper().casefold()


def _walk(commit: Commit, folder: str, prefix: str, links: tuple[str, ...]) -> Iterator[tuple[str, TreeEntry]]:
    """Yield the files in `folder`, which `links` have led to. A symlink is yielded only if it cannot be followed."""
    for path, entry in commit.below(folder).items():
        if entry.mode == FOLDER or not GENERATED_NAMES.isdisjoint(path.split("/")):
            continue
        link = posixpath.join(folder, path)
        real = commit.resolve(link) if entry.mode == SYMLINK else None
        if not real or any(each.startswith(f"{real}/") for each in (*links, link)) or len(links) > MAX_INSTALLED_DEPTH:
            yield prefix + path, entry
            continue
        # A symlink to a folder is yielded too, so that such symlinks count towards the limit as they multiply.
        yield prefix + path, commit.entries[real]
        yield from _walk(commit, real, f"{prefix}{path}/", (*links, link))


def _check(entries: list[tuple[str, TreeEntry]]) -> None:
    if len(entries) > MAX_INSTALLED_FILES:
        raise UserError(f"its files are past the limit of {MAX_INSTALLED_FILES:,}.")
    if sum(entry.size for _, entry in entries) > MAX_INSTALLED_BYTES:
        raise UserError(f"its files are past the limit of {limits.format_size(MAX_INSTALLED_BYTES)}.")
    hint = "Ask the repository's owner to rename it: it cannot be installed on every system."
    spellings: dict[str, str] = {}
    for path, _ in entries:
        parts = path.split("/")
        if len(parts) > MAX_INSTALLED_DEPTH:
            raise UserError(f"its folders are nested past the limit of {MAX_INSTALLED_DEPTH} levels.")
        if not all(map(is_portable, parts)):
            raise UserError(f"it has the unsafe path {shorten(path)}.", hint)
        for each in accumulate(parts, posixpath.join):
            if (other := spellings.setdefault(fold_name(each), each)) != each:
                raise UserError(f"{shorten(other)} and {shorten(each)} differ only in case or Unicode form.", hint)
