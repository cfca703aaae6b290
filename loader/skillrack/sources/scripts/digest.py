"""The hash of a skill's files, to which an approval of one of its scripts is bound."""

import hashlib
import os
import re
import stat
from functools import lru_cache

from skillrack.sources.skills.access import Access
from skillrack.sources.skills.folder import is_dotfile
from skillrack.support import limits, system
from skillrack.support.errors import ToolError
from skillrack.support.watcher import stamps

MAX_FILES = 50_000
MAX_BYTES = 1024 * limits.MIB

# Kubernetes names the folder with the real files after the time at which it was mounted, which differs by replica.
_MOUNT_TIME = re.compile(r"\.\.\d{4}_[\d_.]+")


def files_digest(access: Access) -> str:
    """Hash the names and contents of all that a script can read of its skill, wherever that skill is. Blocks.

    Approvals depend on this hash, so a change to its format invalidates the saved ones.

    Raises:
        ToolError: `unavailable` if the files are past a limit or cannot be read.
    """
    try:
        entries = [
            (os.path.relpath(path, access.root).replace(os.sep, "/"), _content(path, status))
            for path, status in _walk(access)
            if not stat.S_ISDIR(status.st_mode)
        ]
    except OSError as error:
        message = f"The script was not run: the files of its skill cannot be read: {error.strerror}."
        raise ToolError("unavailable", message, hint="Try again.") from None
    lines = sorted(_MOUNT_TIME.sub("..", f"{name}\0{content}\0") for name, content in entries)
    return hashlib.sha256(os.fsencode("".join(lines))).hexdigest()


def _walk(access: Access) -> list[tuple[str, os.stat_result]]:
    """List what the sandbox shows: no dotfiles, except for those of Kubernetes and of installed packages."""
    found = []
    size = 0
    waiting = [(path, False) for path in access.readable()]
    while waiting:
        path, in_package = waiting.pop()
        status = os.lstat(path)
        found.append((path, status))
        size += status.st_size
        if len(found) > MAX_FILES or size > MAX_BYTES:
            limit = f"{MAX_FILES:,} files and {limits.format_size(MAX_BYTES)}"
            message = f"The script was not run: its skill is past the limit of {limit} that an approval can cover."
            advice = f"Move large data out of {access.root}, or list the script under auto_approve."
            raise ToolError("unavailable", message, developer_hint=advice)
        if stat.S_ISDIR(status.st_mode) and os.access(path, os.X_OK):
            in_package = in_package or os.path.basename(path) == "node_modules"
            names = (name for name in os.listdir(path) if in_package or not is_dotfile(name))
            waiting += [(os.path.join(path, name), in_package) for name in names]
    return found


def _content(path: str, status: os.stat_result) -> str:
    if stat.S_ISLNK(status.st_mode):
        return f"link to {os.readlink(path)}"
    if not stat.S_ISREG(status.st_mode) or not os.access(path, os.R_OK):
        return "unreadable"
    stamp = stamps.to_keep(stamps.stamp(status))
    return _hash_file(path) if stamp == stamps.UNSURE else _hash_unchanged_file(path, stamp)


@lru_cache(MAX_FILES)
def _hash_unchanged_file(path: str, stamp: stamps.Stamp) -> str:
    return _hash_file(path)


def _hash_file(path: str) -> str:
    with open(os.open(path, system.OPEN_FLAGS), "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
