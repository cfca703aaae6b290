"""The folders that a registry is given. The command line marks some of them with the subclasses of `str` here."""

import os
from collections.abc import Iterable

# This is not in `config.lockfile`, which a registry without a config does not import.
LOCK_NAME = "skillrack.lock"


class SecondarySkillFolder(str):
    """A folder of skills that never take a name from another tool, because nobody asked for them."""


class PluginsWithoutServers(str):
    """A plugin, or a folder of plugins, whose servers are left out."""


class LockedPlugins(str):
    """A project's folder of plugins, of which only those are loaded that the lock file beside it lists."""


class LockedPluginsWithoutServers(LockedPlugins, PluginsWithoutServers):
    """A folder with both of these marks."""


_MARKED = (SecondarySkillFolder, PluginsWithoutServers, LockedPlugins)


def absolute_folder(folder: str | os.PathLike[str]) -> str:
    """Return `folder` as an absolute path that keeps its mark."""
    path = os.path.abspath(os.path.expanduser(folder))
    return type(folder)(path) if isinstance(folder, _MARKED) else path


def absolute_folders(folders: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Return each folder once, as an absolute path."""
    return list(dict.fromkeys(map(absolute_folder, folders)))
