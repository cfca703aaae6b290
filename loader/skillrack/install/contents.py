"""Says what an installed skill or plugin brings besides instructions."""

import posixpath
from pathlib import Path

from skillrack.config.lockfile import Section
from skillrack.install.hashes import FileHashes
from skillrack.sources.skills.builtins import INTERPRETERS

_DEPENDENCY_FILES = ("requirements.txt", "package.json")


def describe_contents(section: Section, folder: Path, files: FileHashes) -> dict[str, list[str]]:
    """Return the names of each kind of thing in `folder`, for the kinds that it has."""
    contents = {
        "scripts": [path for path in sorted(files) if _is_script(path, files[path])],
        "dependencies": [name for name in _DEPENDENCY_FILES if name in files],
    }
    return {kind: items for kind, items in contents.items() if items}


def _is_script(path: str, file_hash: str) -> bool:
    return file_hash.startswith("executable") or posixpath.splitext(path)[1].lower() in INTERPRETERS
