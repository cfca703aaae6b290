"""The folders under one skills root, updated from the disk one folder at a time.

A skill may come from anyone, so a symlink in it never leads out of it. Other symlinks are followed within limits that
keep the work in proportion to what is on the disk.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from skillrack.sources.skills import invisible
from skillrack.support import limits, system
from skillrack.support.errors import Diagnostic
from skillrack.support.files import is_inside
from skillrack.support.text import remove_tag_characters
from skillrack.support.watcher import stamps

_IGNORED_FOLDERS = frozenset(
    {"node_modules", "__pycache__", "site-packages", "__MACOSX", ".git", ".hg", ".svn", ".venv", ".tox", ".cache"}
    | {".mypy_cache", ".pytest_cache", ".ruff_cache", ".trash", ".Trash"}
)
# Codex keeps its own skills in these folders.
_VISIBLE_DOT_FOLDERS = (".system", ".curated", ".experimental")
_BACKUP_OR_TEMPORARY = re.compile(
    r"#.*#|4913|Thumbs\.db|sed\w{6}|skill\.md\..*|.*(?:~|\.(?:bak|orig|tmp|sw[a-p])|___jb_\w+___)",
    re.IGNORECASE | re.DOTALL,
)

_Entry = os.DirEntry[str]

MAX_LINKS_IN_PATH = 3
# Folders that link to each other multiply the paths to a folder, and each path is read separately.
MAX_PATHS_TO_TARGET = 8
# A symlink to a large folder, such as a home folder, is cut short. A large collection of skills is not.
MAX_FOLDERS_BEHIND_LINK = 5_000
EXTRA_FOLDERS_PER_SKILL = 50


@dataclass(slots=True)
class _LinkUsage:
    """How much has been found behind one symlink."""

    path: str
    folders: int = 0
    skills: int = 0


@dataclass(slots=True, eq=False)
class Folder:
    """A node of a `Tree`, which keeps its fields up to date."""

    path: str
    real_path: str
    parent: "Folder | None" = None
    depth: int = 0
    links: int = 0
    """How many symlinks were followed from the root to here."""
    link_usage: _LinkUsage | None = None
    """How much has been found behind the first of those symlinks."""
    hidden: bool = False
    """Inside a dot folder, and not in a `skills` folder within it. A SKILL.md here is a draft or a backup."""
    boundary: str | None = None
    """The real path of the outermost skill that this folder is part of. Symlinks may not lead out of it."""
    inode: tuple[int, int] | None = None
    stamp: stamps.Stamp = stamps.UNSURE
    skill_file: str | None = None
    files: tuple[str, ...] = ()
    children: dict[str, "Folder"] = field(default_factory=dict)
    unfollowed: dict[str, stamps.Stamp] = field(default_factory=dict)
    """Each symlink that is broken or was refused, with its target's inode, so that a new target is noticed."""
    link_targets: list[str] = field(default_factory=list)
    """The real paths of the subfolders and the SKILL.md that are read through a symlink."""
    problems: tuple[Diagnostic, ...] = ()

    def walk(self) -> Iterator["Folder"]:
        """Yield this folder and all folders below it."""
        yield self
        for child in self.children.values():
            yield from child.walk()

    def has_changed(self) -> bool:
        """Whether `stat` shows that the folder must be listed again."""
        if stamps.current(self.path) != self.stamp:
            return True
        return bool(self.unfollowed) and any(_target_inode(path) != inode for path, inode in self.unfollowed.items())

    def hides(self, name: str) -> bool:
        """Whether the subfolder `name` is hidden."""
        return (name[0] == "." and name not in _VISIBLE_DOT_FOLDERS) or (self.hidden and name != "skills")

    def warn(self, code: str, message: str, hint: str) -> None:
        """Record a problem with this folder, unless it has one with the same code."""
        if all(problem.code != code for problem in self.problems):
            self.problems += (Diagnostic("warning", code, self.path, message, hint),)


def _target_inode(link: str) -> stamps.Stamp:
    """Return the part of a stamp that identifies what `link` leads to. It is empty for a broken link."""
    return stamps.current(link)[:1]


def is_skill_file(name: str) -> bool:
    """Whether a name is SKILL.md, in any letter case. Such a file makes its folder a skill."""
    return name.lower() == "skill.md"


def is_kubernetes_folder(name: str) -> bool:
    """Kubernetes keeps a volume's real files in folders that start with two dots, and links each file into them."""
    return name.startswith("..")


def is_dotfile(name: str) -> bool:
    """Whether a name starts with a dot, and is not that of a folder of Kubernetes."""
    return name.startswith(".") and not is_kubernetes_folder(name)


def is_ignored_folder(name: str) -> bool:
    """Whether a folder holds dependencies, caches or backups."""
    return name in _IGNORED_FOLDERS or is_kubernetes_folder(name) or bool(_BACKUP_OR_TEMPORARY.fullmatch(name))


class Tree:
    """The folders at and below `root`. A folder that cannot be listed keeps its last listing, and counts as stale."""

    def __init__(self, root: str) -> None:
        self.root = Folder(root, root)
        self.folders = {root: self.root}
        self._links = _LinkRules(self.root)
        self._inodes: dict[str, tuple[int, int]] | None = None

    def inodes(self) -> dict[str, tuple[int, int]]:
        """Return each folder's device and inode, as the same object until they change."""
        if self._inodes is None:
            self._inodes = {path: folder.inode for path, folder in self.folders.items() if folder.inode}
        return self._inodes

    def scan(self, folder: Folder, touched: set[str], *, deep: bool = False) -> None:
        """List `folder` again, with its new subfolders or, if `deep`, with all of them.

        The path of each folder that was listed or removed is added to `touched`.
        """
        # If a symlink on the way has changed, the folder that contains it decides whether it is still followed.
        while folder.parent and os.path.realpath(folder.path) != folder.real_path:
            folder = folder.parent
        if folder is self.root:
            folder.real_path = os.path.realpath(folder.path)
        self._scan(folder, touched, deep)

    def _scan(self, folder: Folder, touched: set[str], deep: bool) -> None:
        touched.add(folder.path)
        inode_before = folder.inode
        boundary_before = folder.boundary
        entries = self._list(folder)
        if entries is None:
            return
        self._links.release(folder)
        skill_entry, subfolders = _classify(folder, entries)
        folder.boundary = folder.parent.boundary if folder.parent else None
        self._set_skill_file(folder, skill_entry)
        if skill_entry and not folder.boundary:
            folder.boundary = folder.real_path
        if folder.inode != inode_before:
            self._inodes = None
        deep = deep or folder.inode != inode_before or folder.boundary != boundary_before
        if subfolders or folder.children:
            self._scan_children(folder, subfolders, touched, deep)

    def _list(self, folder: Folder) -> list[_Entry] | None:
        """Return the entries of `folder`, or None after an error that may be temporary."""
        folder.problems = ()
        folder.stamp = stamps.ABSENT
        try:
            state = os.stat(folder.path)
            folder.stamp = stamps.to_keep(stamps.stamp(state))
            with os.scandir(folder.path) as listing:
                entries = sorted(listing, key=attrgetter("name"))
        except OSError as error:
            if folder is self.root and isinstance(error, FileNotFoundError):
                hint = "Create it, or check the path. Its skills are loaded as soon as it exists."
                folder.warn("skills_folder_missing", "the skills folder does not exist.", hint)
            elif folder is self.root or stamps.is_transient(error):
                message = f"the folder cannot be read: {error.strerror}."
                folder.warn("skills_folder_unreadable", message, "Check the path and its permissions.")
            if stamps.is_transient(error):
                folder.stamp = stamps.UNSURE
                return None
            folder.inode = None
            return []
        folder.inode = state.st_dev, state.st_ino
        is_virtual_environment = folder is not self.root and any(entry.name == "pyvenv.cfg" for entry in entries)
        return [] if is_virtual_environment else entries

    def _set_skill_file(self, folder: Folder, entry: _Entry | None) -> None:
        path = entry.path if entry and not folder.hidden else None
        if entry and path and system.is_link(entry) and not self._links.follow(folder, entry, os.path.realpath(path)):
            path = None
        if folder.link_usage:
            folder.link_usage.skills += bool(path) - bool(folder.skill_file)
        folder.skill_file = path

    def _scan_children(self, folder: Folder, entries: list[_Entry], touched: set[str], deep: bool) -> None:
        real_paths = {}
        for entry in entries:
            is_link = system.is_link(entry)
            real_path = os.path.realpath(entry.path) if is_link else os.path.join(folder.real_path, entry.name)
            if not (is_link or folder.links) or self._links.follow(folder, entry, real_path):
                real_paths[entry.name] = real_path
        # Removing comes first, so that a renamed folder does not count twice towards a limit.
        kept = {}
        for name, old in folder.children.items():
            if real_paths.get(name) == old.real_path:
                kept[name] = old
            else:
                self._remove(old, touched)
        # The children go into a new dict, because calls read the old one without a lock.
        children = {}
        for entry in entries:
            if child := kept.get(entry.name):
                may_be_replaced = child.inode is None or system.is_link(entry) or entry.inode() != child.inode[1]
                if deep or (may_be_replaced and child.has_changed()):
                    self._scan(child, touched, deep)
            elif entry.name in real_paths and self._has_room(folder):
                child = self._add(folder, entry, real_paths[entry.name])
                self._scan(child, touched, deep)
            if child:
                children[entry.name] = child
        folder.children = children

    def _has_room(self, parent: Folder) -> bool:
        """Whether `parent` may have one more subfolder. A refusal is noted on it."""
        usage = parent.link_usage
        hint = "Give a root that is closer to the skills."
        if parent.depth >= limits.FOLDER_DEPTH:
            limit = f"{limits.FOLDER_DEPTH} levels below the skills root"
        elif len(self.folders) >= limits.FOLDERS_PER_ROOT:
            limit = f"{limits.FOLDERS_PER_ROOT:,} folders under the skills root"
        elif usage and usage.folders >= MAX_FOLDERS_BEHIND_LINK + EXTRA_FOLDERS_PER_SKILL * usage.skills:
            allowance = f"{MAX_FOLDERS_BEHIND_LINK:,} folders, plus {EXTRA_FOLDERS_PER_SKILL} for each skill"
            limit = f"{allowance}, behind the symlink {usage.path}"
            hint = "Link to the skills themselves, or add the target as a root."
        else:
            return True
        parent.warn("skills_folder_limit", f"some folders in it are past the limit of {limit}, and are not read.", hint)
        return False

    def _add(self, parent: Folder, entry: _Entry, real_path: str) -> Folder:
        links = parent.links + system.is_link(entry)
        usage = parent.link_usage or (_LinkUsage(entry.path) if links else None)
        if usage:
            usage.folders += 1
        child = Folder(entry.path, real_path, parent, parent.depth + 1, links, usage, parent.hides(entry.name))
        self.folders[child.path] = child
        return child

    def _remove(self, top: Folder, touched: set[str]) -> None:
        self._inodes = None
        for folder in top.walk():
            del self.folders[folder.path]
            touched.add(folder.path)
            self._links.release(folder)
            self._set_skill_file(folder, None)
            if folder.link_usage:
                folder.link_usage.folders -= 1


def _classify(folder: Folder, entries: list[_Entry]) -> tuple[_Entry | None, list[_Entry]]:
    """Record the files and broken symlinks on `folder`, and return its SKILL.md and its subfolders."""
    skill_entry = None
    subfolders = []
    files = []
    for entry in entries:
        name = entry.name
        if not name.isascii() and remove_tag_characters(name) != name:
            message = f'the name "{name}" has invisible Unicode tag characters, so it is left out.'
            folder.warn(invisible.CODE, message, "Rename it.")
            continue
        try:
            is_folder = entry.is_dir()
            is_file = entry.is_file()
        except OSError as error:
            # Only a symlink's target needs a `stat`. If that may work later, the entry stays what it was.
            is_folder = stamps.is_transient(error) and name in folder.children
            is_file = False
        if is_folder:
            if not is_ignored_folder(name):
                subfolders.append(entry)
        elif is_skill_file(name):
            skill_entry = skill_entry or entry
        elif not is_file and system.is_link(entry):
            folder.unfollowed[entry.path] = stamps.ABSENT if os.path.isdir(entry.path) else _target_inode(entry.path)
        elif is_file and name[0] != "." and not _BACKUP_OR_TEMPORARY.fullmatch(name):
            files.append(name)
    folder.files = tuple(files)
    return skill_entry, subfolders


class _LinkRules:
    """Decides about the symlinks of one tree, and counts the paths that lead to each target."""

    def __init__(self, root: Folder) -> None:
        self._root = root
        self._paths_to: Counter[str] = Counter()

    def follow(self, folder: Folder, entry: _Entry, real_path: str) -> bool:
        """Whether to read `entry` of `folder`, which is a symlink or is behind one. A refusal is noted on `folder`."""
        if self._is_allowed(folder, entry, real_path):
            self._paths_to[real_path] += 1
            folder.link_targets.append(real_path)
            return True
        if system.is_link(entry):
            folder.unfollowed[entry.path] = _target_inode(entry.path)
        return False

    def release(self, folder: Folder) -> None:
        """Forget the decisions about `folder`, before it is listed again or removed."""
        for real_path in folder.link_targets:
            self._paths_to[real_path] -= 1
            if not self._paths_to[real_path]:
                del self._paths_to[real_path]
        folder.link_targets.clear()
        folder.unfollowed.clear()

    def _is_allowed(self, folder: Folder, entry: _Entry, real_path: str) -> bool:
        if folder.boundary and not is_inside(real_path, folder.boundary):
            message = f'the symlink "{entry.name}" leads out of its skill, and is not followed.'
            hint = "Copy the files into the skill. To load other skills, put the symlink beside this skill."
            folder.warn("skill_link_outside", message, hint)
            return False
        if self._is_cycle(folder, entry, real_path):
            return False
        if folder.links + system.is_link(entry) > MAX_LINKS_IN_PATH and os.path.isdir(real_path):
            limit = f"{MAX_LINKS_IN_PATH} symlinks in one path"
        elif self._paths_to[real_path] >= MAX_PATHS_TO_TARGET:
            limit = f"{MAX_PATHS_TO_TARGET} paths through symlinks to one target"
        else:
            return True
        message = f'"{entry.name}" is not read: it is past the limit of {limit}.'
        folder.warn("skills_folder_limit", message, "Link to each skill once, directly.")
        return False

    def _is_cycle(self, folder: Folder, entry: _Entry, real_path: str) -> bool:
        ancestor: Folder | None = folder
        while ancestor:
            if ancestor.real_path == real_path:
                return True
            ancestor = ancestor.parent
        # A symlink to a folder above the root also leads back to it, along with everything else that is there.
        return system.is_link(entry) and is_inside(self._root.real_path, real_path)
