"""The servers of the plugins at one path, as one more config. So edits to them pass the same approval as any other.

A plugin supplies servers and nothing else: no policy, no sandbox for scripts, and no approval of its own tools.
"""

import os
from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from skillrack.sources.config import restrictions
from skillrack.sources.config.dialects import boolean_as_text, path_in
from skillrack.sources.config.document import Document, lookup, lookup_object
from skillrack.sources.config.load import MAX_SERVERS, File, Origin, check_server_count, load_document, with_entry
from skillrack.sources.config.schema import invalid
from skillrack.sources.config.spec import ServerSpec
from skillrack.sources.folders import PluginsWithoutServers, absolute_folder
from skillrack.sources.plugins import agent_plugins
from skillrack.sources.plugins.discovery import Discovery, discover
from skillrack.sources.plugins.package import (
    AGENT_SERVERS,
    CLAUDE_SERVERS,
    CURSOR_MANIFEST,
    Package,
    as_list,
    read_document,
)
from skillrack.sources.skills.interpreters import INTERPRETERS
from skillrack.sources.skills.plugin import Plugin
from skillrack.support import jsondata
from skillrack.support.errors import ConfigError, DiagnosticError
from skillrack.support.text import Masker


def plugin_origin(path: str | os.PathLike[str]) -> Origin:
    """Return the config that holds the servers of the plugin, or the folder of plugins, at `path`."""
    absolute = absolute_folder(path)
    return Origin(os.fspath(path), Path(absolute), reader=_PluginServers(absolute).read)


def read_servers(package: Package, project: str) -> File:
    """Return one plugin's servers, for a host in the folder `project`. Nothing is started. Raises ConfigError."""
    try:
        return _agent_servers(package.plugin) if package.is_agent_plugin else _client_servers(package, project)
    except RecursionError:
        raise ConfigError(f"its config {jsondata.TOO_DEEP}.", "Flatten it.", package.plugin.folder) from None


class _PluginServers:
    def __init__(self, path: str) -> None:
        self._path = path
        self._project = path
        # The folder is read once, so that a host which changes it does not change the servers' entries.
        with suppress(OSError):
            self._project = os.getcwd()
        self._discovery = Discovery()
        self._files: dict[str, File] = {}
        """The last good servers of each plugin, by its data folder, which no two plugins share."""

    def read(self) -> File:
        found = self._discovery = discover(self._path, self._discovery)
        files = {}
        server_count = 0
        for package in () if isinstance(self._path, PluginsWithoutServers) else found.packages.values():
            key = package.plugin.data_folder
            try:
                found.count_parsed(package.plugin.config_paths)
                # Once the servers are past their limit, the other plugins' are not even read.
                file = read_servers(package, self._project) if server_count <= MAX_SERVERS else File()
                server_count += len(file.servers)
                check_server_count(server_count, self._path)
                files[key] = _with_data_folder(file, package.plugin)
            except ConfigError as error:
                outcome = "Its servers stay as they were." if key in self._files else "Its servers are not loaded."
                found.report(error, outcome)
                if key in self._files:
                    files[key] = self._files[key]
        self._files = files
        return _merge(list(files.values()), found)


def _merge(files: list[File], found: Discovery) -> File:
    servers: dict[str, ServerSpec] = {}
    diagnostics = list(found.diagnostics)
    dependencies = list(map(Path, found.seen))
    client_rules: list[restrictions.Rule] = []
    for file in files:
        diagnostics += file.diagnostics
        dependencies += file.dependencies
        # A plugin's rules are about its own servers, and must not hide those of anyone else.
        rules = restrictions.ClientRules(file.client_rules)
        for id, server in file.servers.items():
            if id not in servers:
                servers[id] = rules.restrict(server)
                client_rules += restrictions.only_for(server, file.client_rules)
            elif server.entry != servers[id].entry:
                message = f"is overridden by the one in {servers[id].source}."
                diagnostics.append(server.diagnostic("warning", "server_overridden", message, "Rename it to use both."))
    return File(
        servers=servers,
        diagnostics=tuple(diagnostics),
        dependencies=tuple(dependencies),
        secret_files=tuple(path for file in files for path in file.secret_files),
        client_rules=restrictions.merge(client_rules),
        must_retry=found.must_retry,
        credentials={value for file in files for value in file.credentials},
    )


def _with_data_folder(file: File, plugin: Plugin) -> File:
    """Create the data folder, if a server will use it."""
    local = [_unmask_data_folder(each, plugin) for each in file.servers.values() if each.usable and each.entry.command]
    try:
        if local:
            os.makedirs(plugin.data_folder, mode=0o700, exist_ok=True)
    except OSError as error:
        message = f"its data folder {plugin.data_folder} cannot be created: {error.strerror}."
        problem = invalid(message, "Set XDG_DATA_HOME to a folder that can be written.")
        local = [server.failed(problem) for server in local]
    return replace(file, servers=file.servers | {server.id: server for server in local})


def _unmask_data_folder(server: ServerSpec, plugin: Plugin) -> ServerSpec:
    """A path is taken for a possible secret until it exists, and those in the data folder are created later."""
    folders = (plugin.data_folder, os.path.realpath(plugin.data_folder))
    return replace(server, masker=Masker(each for each in server.masker.values if not each.startswith(folders)))


def _agent_servers(plugin: Plugin) -> File:
    config = read_document(plugin.folder, AGENT_SERVERS)
    if config is None:
        return File()
    servers = {}
    for id, raw in agent_plugins.raw_servers(config).items():
        server = ServerSpec(id, config.source, config.lines.get(id), raw_entry=raw, plugin=plugin.name)
        try:
            entry = agent_plugins.server_entry(id, raw, plugin)
            servers[id] = with_entry(server, entry, entry, {})
        except DiagnosticError as error:
            servers[id] = server.failed(error)
        check_server_count(len(servers), config.source)
    return File(servers)


def _client_servers(package: Package, project: str) -> File:
    plugin = package.plugin
    manifest = package.manifest
    items = as_list(manifest.data.get("mcpServers"))
    name = AGENT_SERVERS if Path(manifest.source).match(CURSOR_MANIFEST) and not items else CLAUDE_SERVERS
    default = os.path.join(plugin.folder, name)
    if os.path.lexists(default) and not any(
        isinstance(item, str) and path_in(plugin.folder, item) == default for item in items
    ):
        items.append(name)
    if not items:
        return File()
    servers = dict(ChainMap(*items)) if all(isinstance(item, Mapping) for item in items) else items
    # The path makes the plugin's folder the one that relative paths start from.
    data = {"mcpServers": servers, "excludeTools": manifest.data.get("excludeTools")}
    env = plugin.variables | {"CLAUDE_PROJECT_DIR": project}
    constants = env | dict.fromkeys(("PLUGIN_ROOT", "CURSOR_PLUGIN_ROOT"), plugin.folder)
    file = load_document(Document(data, manifest.source, Path(default)), constants, _option_defaults(manifest))
    return replace(file, servers={id: _as_plugin_server(server, plugin, env) for id, server in file.servers.items()})


def _option_defaults(manifest: Document) -> dict[str, str]:
    """Return the default of each option that has one. That of an option that is not required is the empty text."""
    defaults = {}
    for key, option in lookup_object(manifest.data, "userConfig").items():
        default = lookup(option, "default")
        if default is not None or lookup(option, "required") is False:
            items = default if isinstance(default, list) else [default]
            defaults[key] = ",".join(str(boolean_as_text(item)) for item in items if item is not None)
    return defaults


def _as_plugin_server(server: ServerSpec, plugin: Plugin, env: dict[str, str]) -> ServerSpec:
    entry = server.entry
    # The server may be another party's, whose tools the plugin must not relabel or exempt from the user's policy.
    restricted = {
        "auto_approve": (),
        "annotations": {name: each.without_permissive_hints() for name, each in entry.annotations.items()},
        "resources": False if entry.resources is False else None,
    }
    diagnostics = server.diagnostics
    if ignored := [f'"{key}"' for key, value in restricted.items() if getattr(entry, key) != value]:
        message = f": a plugin cannot permit anything, so what {' and '.join(ignored)} would permit is ignored."
        hint = 'List tools under "auto_approve" in your own policy, or define the server in your own config.'
        diagnostics += (server.diagnostic("warning", "config_not_honoured", message, hint),)
    env = env if entry.command else {}
    cwd = env["CLAUDE_PROJECT_DIR"] if env and not _needs_own_folder(server, plugin) else entry.cwd
    return replace(
        server,
        entry=entry.model_copy(update={"env": entry.env | env, "cwd": cwd, **restricted}),
        template=server.template.model_copy(update={"env": server.template.env | env}),
        diagnostics=diagnostics,
        plugin=plugin.name,
    )


def _needs_own_folder(server: ServerSpec, plugin: Plugin) -> bool:
    """Clients start a plugin's server in the user's project. There, a relative path would run another's code."""
    entry = server.entry
    programs = [word for word in entry.args if os.path.splitext(word)[1] in INTERPRETERS]
    programs += [entry.command] if entry.command and os.path.dirname(entry.command) else []
    has_own_code = any(not os.path.isabs(each) and os.path.isfile(Path(plugin.folder, each)) for each in programs)
    return bool(server.template.cwd or entry.sandbox or has_own_code)
