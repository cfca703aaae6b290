"""Finds what a command must not read, change or move in a folder.

An earlier command may have put anything there. So a link gives access to nothing, and a folder that cannot be searched
within the limits is hidden as a whole.
"""

import logging
import os
import re
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from typing import Literal

from skillrack.core.policy import paths
from skillrack.core.policy.restricting import path_test
from skillrack.model.rules import escape_glob
from skillrack.support.files import is_inside, read_bounded

log = logging.getLogger("skillrack")

# A search of this many takes a few seconds.
_MAX_ENTRIES = 1_000_000
# Each protected path, and each folder above one, takes a mount.
_MAX_PROTECTED = 1_000
_MAX_DEPTH = 64
# With one more name, a path is still shorter than the 4,096 bytes that the system takes.
_MAX_PATH_BYTES = 1_000
# This counts the names of a path and of the links that it leads through, and so also ends a loop of links.
_MAX_LOOKUPS = 200
# Looking up one name of a link takes about as long as listing this many entries.
_ENTRIES_PER_LOOKUP = 4
_MAX_GIT_FILE_BYTES = 4096
_MAX_KEPT_PATHS = 200
_ENV_FILE = re.compile(r".*\.env|\.env(?:rc)?(?:\..*)?", re.DOTALL)
_EXAMPLE_FILE = re.compile(r"(?:\A|[._-])(?:example|sample|template|dist)(?:\.env)?\Z")

Protection = Literal["writable", "immovable", "readable", "hidden"]
"""The field of `Job` that a path belongs in."""


def grant_owner(folder: str, permissions: int) -> None:
    """Give a folder's owner `permissions` back, which a command may have taken away. Raises OSError."""
    mode = os.lstat(folder).st_mode
    if stat.S_ISDIR(mode) and mode & permissions != permissions:
        os.chmod(folder, stat.S_IMODE(mode) | permissions)


def is_env_file(entry: os.DirEntry[str]) -> bool:
    """Whether `entry` is a file of variables, such as .env.local, prod.env or .envrc, and not an example of one."""
    name = entry.name.lower()
    # The first test is the quickest, and rules out nearly every entry of a large workspace.
    has_env_name = ".env" in name and _ENV_FILE.fullmatch(name) and not _EXAMPLE_FILE.search(name)
    return bool(has_env_name) and os.path.isfile(entry)


def parents(path: str) -> Iterator[str]:
    """Yield the folders above `path`, the nearest first."""
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)


class ProtectedPathSearch:
    """One search of the real path `top`. Its methods block.

    Args:
        top: A workspace, or a path that is only readable.
        lifted: The paths whose protection the host has lifted.
    """

    def __init__(self, top: str, lifted: Sequence[str] = ()) -> None:
        self._top = top
        self._lifted = lifted
        self._found: dict[str, Protection] = {}
        self._remaining = _MAX_ENTRIES
        self._is_workspace = False
        self._top_entries: list[os.DirEntry[str]] = []
        self._read_only_paths: tuple[str, ...] = ()
        self._own_folders: tuple[str, ...] = ()
        self._holds_skills = False

    def hide(self, path: str) -> None:
        """Hide `path`, which is then not searched."""
        self._found[path] = "hidden"

    def protect(self, own_files: Sequence[str], other_paths: Iterable[str]) -> None:
        """Treat `top` as a workspace: make its repository, the registry's own files and `other_paths` read-only."""
        self._is_workspace = True
        git = os.path.join(self._top, ".git")
        self._read_only_paths = (git, *own_files, *other_paths)
        for path in self._read_only_paths:
            self._make_read_only(path)
        # In a worktree or a submodule, .git is a file that names the repository.
        with suppress(OSError, ValueError):
            text = os.fsdecode(read_bounded(git, _MAX_GIT_FILE_BYTES)[0])
            if text.startswith("gitdir: ") and not self._is_lifted(git):
                self._make_read_only(os.path.join(self._top, text.removeprefix("gitdir: ").rstrip()))
        self._own_folders = tuple(path + os.sep for path in own_files if self._found.get(path) == "readable")
        self._holds_skills = any(is_inside(self._top, path) for path in own_files)

    def run(self, globs: Sequence[str]) -> dict[str, Protection]:
        """Hide the .env files and what `globs` match, and return the protection of each path."""
        matches = path_test([each for glob in globs for each in self._spellings(glob)]) if globs else None
        if matches and matches(self._top):
            return {self._top: "hidden"}
        self._walk(matches)
        for path in self._lifted:
            if any(self._found.get(each) == "readable" for each in parents(path)) and os.path.realpath(path) == path:
                self._found.setdefault(path, "writable")
        children: dict[str, set[str]] = {}
        for path in self._found:
            while path != self._top and path not in (siblings := children.setdefault(os.path.dirname(path), set())):
                siblings.add(path)
                path = os.path.dirname(path)
        return self._within_limit(self._top, children)

    def _is_lifted(self, path: str) -> bool:
        return any(is_inside(path, each) for each in self._lifted)

    def _make_read_only(self, path: str) -> None:
        if not self._is_lifted(path) and (real := self._follow(path)) and not self._is_lifted(real):
            self._found.setdefault(real, "readable")

    def _follow(self, path: str) -> str | None:
        """Make the links that `path` leads through immovable. Return its end, if that is a file or folder in `top`."""
        names = list(reversed(PurePath(path).parts))
        real = ""
        lookups = 0
        while names and (lookups := lookups + 1) <= _MAX_LOOKUPS:
            self._remaining -= _ENTRIES_PER_LOOKUP
            real = os.path.normpath(os.path.join(real, names.pop()))
            with suppress(OSError):
                names += reversed(PurePath(os.readlink(real)).parts)
                if is_inside(real, self._top):
                    self._found[real] = "immovable"
                real = os.path.dirname(real)
        is_below = real != self._top and is_inside(real, self._top)
        return real if is_below and not names and (os.path.isfile(real) or os.path.isdir(real)) else None

    def _spellings(self, glob: str) -> Iterator[str]:
        glob = paths.expand_home(glob)
        # A relative glob such as `tmp/**` is not about the folders above the workspace.
        is_about_parent = not os.path.isabs(glob) and path_test([glob])(self._top)
        yield f"{escape_glob(self._top)}/**/{glob}" if is_about_parent else glob
        if fixed := paths.fixed_part(glob):
            target = self._follow(os.path.join(self._top, fixed))
            if real := os.path.realpath(fixed) if os.path.isabs(fixed) else target:
                yield f"{escape_glob(real)}/{glob[len(fixed) :]}"

    def _walk(self, matches: Callable[[str], bool] | None) -> None:
        """The search goes breadth first, so that what is left at the limit is deep in the workspace."""
        waiting = deque([(self._top, 0)])
        while waiting:
            folder, depth = waiting.popleft()
            if self._found.get(folder) == "hidden":
                continue
            is_too_deep = depth >= _MAX_DEPTH or len(os.fsencode(folder)) >= _MAX_PATH_BYTES
            entries = None if is_too_deep or self._remaining <= 0 else self._entries(folder)
            self._top_entries = self._top_entries or entries or []
            for entry in entries or ():
                self._remaining -= 1
                if self._remaining <= 0:
                    break
                if (is_env_file(entry) or (matches and matches(entry.path))) and entry.path not in self._lifted:
                    self._hide_entry(entry)
                elif entry.is_dir(follow_symlinks=False):
                    waiting.append((entry.path, depth + 1))
                elif entry.is_symlink() and entry.path.startswith(self._own_folders):
                    self._make_read_only(entry.path)
                elif self._holds_skills and entry.name == "SKILL.md":
                    # The workspace is itself in a folder of skills, and cannot be read-only as a whole.
                    self._make_read_only(folder if depth else entry.path)
            if entries is None or self._remaining <= 0:
                self.hide(folder)
        if self._remaining <= 0:
            log.warning("The sandbox hides parts of %r, which has more than %d entries.", self._top, _MAX_ENTRIES)

    def _entries(self, folder: str) -> list[os.DirEntry[str]] | None:
        """Return a folder's entries up to the limit, or None if it cannot be searched."""
        try:
            if self._is_workspace and not os.access(folder, os.R_OK | os.X_OK):
                grant_owner(folder, stat.S_IRUSR | stat.S_IXUSR)
            with os.scandir(folder) as listing:
                return list(islice(listing, self._remaining))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError:
            return None

    def _hide_entry(self, entry: os.DirEntry[str]) -> None:
        if _is_plain(entry):
            self.hide(entry.path)
        elif entry.is_symlink() and (real := self._follow(entry.path)) and real not in self._lifted:
            # A command's own link must not take a skill or the repository away from later commands.
            around_target = [path for path in self._read_only_paths if is_inside(real, path)]
            if all(is_inside(entry.path, path) for path in around_target):
                self.hide(real)

    def _within_limit(self, path: str, children: dict[str, set[str]]) -> dict[str, Protection]:
        """Return the protections of `path` and below. Where there are too many, the fullest folders are hidden."""
        protection = self._found.get(path, "writable" if path == self._top else "immovable")
        if protection == "hidden":
            return {path: protection}
        groups = {child: self._within_limit(child, children) for child in children.get(path, ())}
        if len(groups) > _MAX_PROTECTED:
            return _hide_folder(path) | (self._kept_entries(groups) if path == self._top and self._is_workspace else {})
        count = sum(map(len, groups.values()))
        for child in sorted(groups, key=lambda child: (-len(groups[child]), child)):
            if count > _MAX_PROTECTED:
                count -= len(groups[child]) - 1
                groups[child] = _hide_folder(child)
        return {path: protection} | {each: kind for group in groups.values() for each, kind in group.items()}

    def _kept_entries(self, groups: dict[str, dict[str, Protection]]) -> dict[str, Protection]:
        """When the workspace itself is hidden, commands keep the use of some of its entries, the folders first."""
        kept: dict[str, Protection] = {}
        for entry in sorted(filter(_is_plain, self._top_entries), key=lambda entry: (not entry.is_dir(), entry.name)):
            group = groups.get(entry.path, {})
            protection = group.get(entry.path, "immovable")
            if protection != "hidden" and len(kept) + len(group) < _MAX_KEPT_PATHS:
                kept |= group | {entry.path: "writable" if protection == "immovable" else protection}
        return kept


def _is_plain(entry: os.DirEntry[str]) -> bool:
    """Whether `entry` is a file or a folder, and not a link, a pipe or the like."""
    return entry.is_file(follow_symlinks=False) or entry.is_dir(follow_symlinks=False)


def _hide_folder(folder: str) -> dict[str, Protection]:
    log.warning("The sandbox hides %r, to stay within its limit of %d protected paths.", folder, _MAX_PROTECTED)
    return {folder: "hidden"}
