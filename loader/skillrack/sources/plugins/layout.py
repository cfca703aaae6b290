"""Which files of the plugins at one path are skills and commands, and which are shared."""

import os
from collections.abc import Iterable, Iterator, Sequence

from skillrack.sources.plugins.discovery import Discovery, discover
from skillrack.sources.plugins.package import CLIENT_MANIFESTS, MANIFESTS, MARKETPLACE_FILES
from skillrack.sources.skills.folder import Folder
from skillrack.sources.skills.plugin import Plugin
from skillrack.sources.skills.root import Layout
from skillrack.sources.skills.skill import Skill, read
from skillrack.support.errors import Diagnostic
from skillrack.support.files import is_inside

_MANIFEST_NAMES = {os.path.basename(path) for path in (*MANIFESTS, *MARKETPLACE_FILES)}
_MANIFEST_FOLDERS = {os.path.dirname(path) for path in CLIENT_MANIFESTS}


class PluginLayout(Layout):
    """The skills and commands of plugins. `plugins.servers` reports the problems with their manifests."""

    reloads_together = True

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.yields_names = True
        self._path = path
        self._discovery = Discovery(must_retry=True)
        self._skill_paths: dict[str, Plugin] = {}
        self._command_paths: dict[str, Plugin] = {}

    def is_content(self, name: str) -> bool:
        return name.lower().endswith(".md") or name in _MANIFEST_NAMES

    def is_stale(self, folder: Folder) -> bool:
        return folder is self.tree.root and self._discovery.is_stale()

    def update(self) -> Iterable[str]:
        if not self._discovery.is_stale():
            return ()
        self._discovery = discover(self._path, self._discovery)
        plugins = [package.plugin for package in self._discovery.packages.values()]
        changed = {plugin.folder for plugin in self.plugins.symmetric_difference(plugins)}
        self.plugins = set(plugins)
        # The plugins are reversed, so that a path which several of them name belongs to the first.
        self._skill_paths = {path: plugin for plugin in reversed(plugins) for path in plugin.skill_paths}
        self._command_paths = {path: plugin for plugin in reversed(plugins) for path in plugin.command_paths}
        return [folder.path for top in filter(None, map(self.tree.folders.get, changed)) for folder in top.walk()]

    def skill_files(self, folder: Folder) -> tuple[str, ...]:
        return tuple(path for path, plugin in self._files(folder) if _is_contained(path, plugin))

    def problems(self, folder: Folder) -> Sequence[Diagnostic]:
        problems = [problem for problem in folder.problems if problem.code != "skills_folder_missing"]
        for path, plugin in self._files(folder):
            if not _is_contained(path, plugin):
                message = f'a symlink leads out of the plugin "{plugin.name}", so this file is not loaded.'
                problems.append(Diagnostic("warning", "plugin_bad_path", path, message, "Copy it into the plugin."))
        return problems

    def parse(self, raw: bytes, path: str) -> Skill:
        folder = self.tree.folders[os.path.dirname(path)]
        if path == folder.skill_file:
            return read(raw, path, self._skill_owner(folder))
        start = self._command_start(path, folder) or path
        relative = os.path.basename(path) if start == path else os.path.relpath(path, start)
        return read(raw, path, self._command_paths[start], os.path.splitext(relative)[0].replace(os.sep, "__"))

    def excluded(self, skill: Skill) -> Iterator[str]:
        """Yield the plugin's configs, and the commands, other skills and other plugins in its folder, loaded or not."""
        plugin = skill.plugin
        assert plugin
        yield from plugin.config_paths
        top = self.tree.folders.get(plugin.folder)
        plugin_folders = {each.folder for each in self.plugins}
        for folder in top.walk() if top else ():
            if folder.path in self._command_paths and not is_inside(skill.folder, folder.path):
                yield folder.path
            yield from (path for path, _ in self._files(folder) if path != skill.path or skill.is_command)
            if is_inside(skill.folder, folder.path) or os.path.basename(folder.path) == "skills":
                continue
            is_own = skill.folder != plugin.folder and is_inside(folder.path, skill.folder)
            is_plugin = folder.path in plugin_folders or not _MANIFEST_FOLDERS.isdisjoint(folder.children)
            if not is_own and (folder.skill_file or is_plugin):
                yield folder.path

    def _files(self, folder: Folder) -> Iterator[tuple[str, Plugin]]:
        """Yield the skill and the commands in `folder`, each with its plugin."""
        if folder.skill_file and (plugin := self._skill_owner(folder)):
            yield folder.skill_file, plugin
        for name in folder.files:
            if name.lower().endswith(".md") and name.lower() != "readme.md":
                path = os.path.join(folder.path, name)
                if start := self._command_start(path, folder):
                    yield path, self._command_paths[start]

    def _skill_owner(self, folder: Folder) -> Plugin | None:
        if self._is_named_skill(folder):
            return self._skill_paths[folder.path]
        parent = folder.parent
        return self._skill_paths.get(parent.path) if parent and not self._is_named_skill(parent) else None

    def _is_named_skill(self, folder: Folder) -> bool:
        """Whether a plugin names this folder as one skill, and not as a folder of skills."""
        plugin = self._skill_paths.get(folder.path)
        return bool(plugin and folder.skill_file and folder.path != os.path.join(plugin.folder, "skills"))

    def _command_start(self, path: str, folder: Folder) -> str | None:
        """Return the nearest of the plugins' command paths that leads to the file at `path`."""
        if path in self._command_paths:
            return path
        ancestor: Folder | None = folder
        while ancestor and ancestor.path not in self._command_paths:
            ancestor = None if os.path.basename(ancestor.path)[:1] == "." else ancestor.parent
        return ancestor.path if ancestor else None


def _is_contained(path: str, plugin: Plugin) -> bool:
    real_folder = os.path.realpath(plugin.folder)
    return all(is_inside(os.path.realpath(each), real_folder) for each in (path, os.path.dirname(path)))
