"""The folders that a registry is given. The command line marks some of them with the subclasses of `str` here."""

import os
from collections.abc import Iterable


class SecondarySkillFolder(str):
    """A folder of skills that never take a name from another tool, because nobody asked for them."""


class PluginsWithoutServers(str):
    """A plugin, or a folder of plugins, whose servers are left out."""


def absolute_folders(folders: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Return each folder once, as an absolute path that keeps its mark."""
    paths = []
    for folder in folders:
        path = os.path.abspath(os.path.expanduser(folder))
        paths.append(type(folder)(path) if isinstance(folder, SecondarySkillFolder | PluginsWithoutServers) else path)
    return list(dict.fromkeys(paths))
