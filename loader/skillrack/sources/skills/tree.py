"""The folders under one skills root, kept in step with the disk one folder at a time."""

import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field

from skillrack.runtime.threads import GilYielder
from skillrack.runtime.watcher import stamps
from skillrack.types import limits
from skillrack.types.diagnostic import DiagnosticError

SKILL_FILE = "skill.md"

_SKIPPED = frozenset(
    {"node_modules", "__pycache__", "site-packages", "__MACOSX", ".git", ".hg", ".svn", ".venv", ".tox", ".cache"}
    | {".mypy_cache", ".pytest_cache", ".ruff_cache", ".trash", ".Trash"}
)
# Codex keeps its own skills in these.
_NOT_HIDDEN = (".system", ".curated", ".experimental")
_LEFTOVER = re.compile(
    r"(~|\.(bak|orig|tmp|sw[a-p])|___jb_\w+___|^#.*#|^4913|^Thumbs\.db|^sed\w{6})$|^skill\.md\.", re.I
)
# Folders that link to each other would otherwise multiply without end.
_MOST_LINKS = 3


@dataclass(slots=True, eq=False)
class Folder:
    path: str
    parent: "Folder | None"
    depth: int
    links: int
    """How many symlinks were followed from the root to here."""
    hidden: bool
    """Inside a dot folder, and not in a `skills` folder within it. A SKILL.md here is a draft or a backup."""
    inode: tuple[int, int] | None = None
    stamp: stamps.Stamp = stamps.UNSURE
    skill_file: str | None = None
    files: tuple[str, ...] = ()
    children: dict[str, "Folder"] = field(default_factory=dict)
    dangling: tuple[str, ...] = ()
    """Symlinks to nothing, whose targets may yet appear."""
    problem: DiagnosticError | None = None

    def walk(self) -> Iterator["Folder"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def is_stale(self) -> bool:
        return stamps.current(self.path) != self.stamp or (
            bool(self.dangling) and any(map(os.path.exists, self.dangling))
        )


class Tree:
    def __init__(self, root: str) -> None:
        self.root = Folder(root, None, 0, 0, hidden=False)
        self.folders = {root: self.root}
        self.pace = GilYielder()
        self._inodes: dict[str, tuple[int, int]] | None = None

    def inodes(self) -> dict[str, tuple[int, int]]:
        if self._inodes is None:
            self._inodes = {path: folder.inode for path, folder in self.folders.items() if folder.inode}
        return self._inodes

    def scan(self, folder: Folder, touched: set[str], *, deep: bool = False) -> None:
        """List `folder` again, and whatever is new in it. Each folder that came, went or was listed joins `touched`."""
        self.pace.step()
        touched.add(folder.path)
        was = folder.inode
        entries = self._list(folder)
        if folder.inode != was:
            self._inodes, deep = None, True
        skill_files, files, dangling, children = [], [], [], {}
        for entry in entries:
            name = entry.name
            try:
                is_folder, is_file = entry.is_dir(), entry.is_file()
            except OSError:  # A symlink that leads to itself.
                is_folder = is_file = False
            if is_folder:
                if child := folder.children.get(name) or self._child(folder, entry):
                    children[name] = child
                    may_be_another = child.inode is None or entry.is_symlink() or entry.inode() != child.inode[1]
                    if deep or (may_be_another and child.is_stale()):
                        self.scan(child, touched, deep=deep)
            elif name.lower() == SKILL_FILE:
                skill_files.append(entry.path)
            elif not is_file and entry.is_symlink():
                dangling.append(entry.path)
            elif is_file and name[0] != "." and not _LEFTOVER.search(name):
                files.append(name)
        for name in folder.children.keys() - children.keys():
            self._inodes = None
            for gone in folder.children[name].walk():
                del self.folders[gone.path]
                touched.add(gone.path)
        folder.skill_file = min(skill_files) if skill_files and not folder.hidden else None
        folder.files, folder.children, folder.dangling = tuple(sorted(files)), children, tuple(dangling)

    def _list(self, folder: Folder) -> list[os.DirEntry[str]]:
        folder.problem, folder.inode, folder.stamp = None, None, stamps.ABSENT
        try:
            state = os.stat(folder.path)
            folder.stamp = stamps.to_keep(stamps.stamp(state))
            if not stat.S_ISDIR(state.st_mode):
                raise NotADirectoryError(0, "it is not a folder")
            inode = state.st_dev, state.st_ino
            if folder.links and self._loops(folder, inode):
                return []
            folder.inode = inode
            with os.scandir(folder.path) as listing:
                entries = list(listing)
        except OSError as error:
            if folder is self.root and isinstance(error, FileNotFoundError):
                hint = "Create it, or check the path. Skills go live as soon as it is there."
                folder.problem = DiagnosticError("skills_folder_missing", "the skills folder does not exist.", hint)
            elif folder is self.root or not isinstance(error, FileNotFoundError | NotADirectoryError):
                message = f"the folder cannot be read: {error.strerror}."
                folder.problem = DiagnosticError(
                    "skills_folder_unreadable", message, "Check the path and its permissions."
                )
            return []
        # A virtual environment, under any name.
        return [] if folder is not self.root and any(entry.name == "pyvenv.cfg" for entry in entries) else entries

    def _loops(self, folder: Folder, inode: tuple[int, int]) -> bool:
        above = folder.parent
        while above:
            if above.inode == inode:
                return True
            above = above.parent
        # A link to somewhere above the root leads back to it too, by way of everything else that is there.
        return os.path.islink(folder.path) and is_inside(
            os.path.realpath(self.root.path), os.path.realpath(folder.path)
        )

    def _child(self, parent: Folder, entry: os.DirEntry[str]) -> Folder | None:
        name, links = entry.name, parent.links + entry.is_symlink()
        # Kubernetes keeps the real files in folders that start with two dots, and links to them.
        if name in _SKIPPED or name.startswith("..") or _LEFTOVER.search(name) or links > _MOST_LINKS:
            return None
        if parent.depth >= limits.FOLDER_DEPTH or len(self.folders) >= limits.FOLDERS_PER_ROOT:
            deep = parent.depth >= limits.FOLDER_DEPTH
            limit = f"{limits.FOLDER_DEPTH} levels below" if deep else f"{limits.FOLDERS_PER_ROOT:,} folders under"
            message = f"the folders in it are past the limit of {limit} the skills root, and are not read."
            parent.problem = DiagnosticError(
                "skills_folder_limit", message, "Give a root that is closer to the skills."
            )
            return None
        hidden = (name[0] == "." and name not in _NOT_HIDDEN) or (parent.hidden and name != "skills")
        child = self.folders[entry.path] = Folder(entry.path, parent, parent.depth + 1, links, hidden)
        return child


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)
