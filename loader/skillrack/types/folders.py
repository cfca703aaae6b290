"""Paths that tell a registry more than where a folder is. Only the command line uses them."""


class SecondarySkillFolder(str):
    """A folder of skills that never take a name from another tool, because nobody asked for them by name."""


class PluginsWithoutServers(str):
    """A plugin, or a folder of plugins, whose servers are left out."""
