"""Reads a plugin's manifest or its entry in a marketplace, and finds where its components are."""

import os
import posixpath
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skillrack.model.tool import MAX_NAME_LENGTH, sanitize
from skillrack.sources.config.dialects import path_in
from skillrack.sources.config.document import Document, lookup, read_file
from skillrack.sources.plugins import agent_plugins
from skillrack.sources.skills.plugin import Plugin
from skillrack.support import jsondata
from skillrack.support.errors import ConfigError, Diagnostic
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import remove_tag_characters, replace_surrogates, shorten
from skillrack.support.user_folders import user_data_folder

AGENT_MANIFEST = "plugin.json"
AGENT_SERVERS = "mcp.json"
CLAUDE_MANIFEST = ".claude-plugin/plugin.json"
CLAUDE_SERVERS = ".mcp.json"
CURSOR_MANIFEST = ".cursor-plugin/plugin.json"
GEMINI_MANIFEST = "gemini-extension.json"
CLIENT_MANIFESTS = (
    *(CLAUDE_MANIFEST, ".codex-plugin/plugin.json", ".github/plugin/plugin.json", ".plugin/plugin.json"),
    *(CURSOR_MANIFEST, GEMINI_MANIFEST),
)
"""Codex, Copilot, Cursor and Gemini CLI use the keys of Claude Code's manifest. The first that exists is read."""
ENTRY_FILE = ".marketplace-entry.json"
"""`skillrack add` keeps a plugin's entry here, because it does not install the marketplace."""

# For each component that skillrack does not run: its key in a manifest, and its default location.
_UNSUPPORTED = {
    "hooks": ("hooks", os.path.join("hooks", "hooks.json")),
    "agents": ("agents", "agents"),
    "language servers": ("lspServers", ".lsp.json"),
    "output styles": ("outputStyles", "output-styles"),
    "apps": ("apps", ".app.json"),
}
_LOADED_KEYS = ("skills", "commands", "mcpServers")
COMPONENT_KEYS = (*_LOADED_KEYS, "userConfig", *(key for key, _ in _UNSUPPORTED.values()))
MANIFESTS = (AGENT_MANIFEST, *CLIENT_MANIFESTS, ENTRY_FILE)
COMPONENTS = ("skills", "commands", CLAUDE_SERVERS, *(path for _, path in _UNSUPPORTED.values()))
"""With one of these, a folder without a manifest is a Claude Code plugin."""

# Each path is resolved and watched.
MAX_MANIFEST_PATHS = 1_000

MARKETPLACE_FILES = tuple(
    f"{folder}/marketplace.json" for folder in (".claude-plugin", ".agents/plugins", ".github/plugin", ".cursor-plugin")
)


@dataclass(frozen=True)
class Package:
    """A plugin as it was read from disk."""

    plugin: Plugin
    manifest: Document
    """Empty if the plugin has none."""
    is_agent_plugin: bool
    unsupported: tuple[str, ...]
    """The kinds of component that it has and that are not loaded, such as "hooks"."""
    diagnostics: tuple[Diagnostic, ...]


def read_package(folder: str, listing: Document | None = None) -> Package:
    """Read the plugin at the absolute path `folder`. Raises ConfigError.

    `listing` is its entry in a marketplace, which gives the keys that its own manifest lacks.
    """
    listing = listing or read_document(folder, ENTRY_FILE)
    manifest, is_agent_plugin = _read_manifest(folder, listing)
    diagnostics = list(agent_plugins.check_manifest(manifest)) if is_agent_plugin else []
    name = manifest.data.get("name", os.path.basename(folder))
    if not isinstance(name, str) or not name.strip():
        raise manifest.error('its "name" is empty, or is not text.', 'Write "name": "my-plugin".')
    name = remove_tag_characters(replace_surrogates(name.strip()))
    # An Agent Plugin's components have fixed locations.
    declared = Document({}, manifest.source) if is_agent_plugin else manifest
    for key in ("skills", "commands", "mcpServers", "hooks", "lspServers"):
        if len(_texts(declared, key)) > MAX_MANIFEST_PATHS:
            message = f'"{key}" lists more than the limit of {MAX_MANIFEST_PATHS:,} paths.'
            raise manifest.error(message, "Name their folder instead.")
    skill_paths = _component_paths(declared, "skills", folder, diagnostics)
    # Several plugins of a marketplace may share one folder, each with its own list of skills.
    if not (listing and "skills" in listing.data and any(map(os.path.exists, skill_paths))):
        skill_paths.append(os.path.join(folder, "skills"))
    if not is_agent_plugin and not any(map(os.path.lexists, skill_paths)):
        skill_paths.append(folder)
    configs = [*MANIFESTS, AGENT_SERVERS, CLAUDE_SERVERS, _UNSUPPORTED["hooks"][1]]
    configs += [path for key in ("mcpServers", "hooks", "lspServers") for path in _texts(declared, key)]
    plugin = Plugin(
        name=name,
        folder=folder,
        data_folder=_data_folder(name, folder),
        skill_paths=tuple(skill_paths),
        command_paths=(*_component_paths(declared, "commands", folder, diagnostics), os.path.join(folder, "commands")),
        config_paths=tuple(dict.fromkeys(filter(None, (path_in(folder, path) for path in configs)))),
    )
    unsupported = tuple(
        kind
        for kind, (key, path) in _UNSUPPORTED.items()
        if declared.data.get(key) or os.path.lexists(os.path.join(folder, path))
    )
    if manifest.source.endswith(GEMINI_MANIFEST) and any(Path(folder, "commands").rglob("*.toml")):
        unsupported += ("commands in TOML",)
    if unsupported:
        message = f'the plugin "{name}" has components that are not supported: {", ".join(unsupported)}.'
        hint = "They are ignored. Its skills, commands and servers are loaded without them."
        diagnostics.append(Diagnostic("warning", "plugin_not_supported", folder, message, hint))
    return Package(plugin, manifest, is_agent_plugin, unsupported, tuple(diagnostics))


def read_document(folder: str, name: str) -> Document | None:
    """Parse the file `name` of the plugin in `folder`, or return None if there is none. Raises ConfigError."""
    path = os.path.join(folder, name)
    if not os.path.lexists(path):
        return None
    if path_in(folder, name) is None:
        raise ConfigError("it is a symlink that leads out of the plugin.", "Copy the file into the plugin.", path)
    return read_file(Path(path), path)


def is_agent_manifest(data: Any) -> bool:
    """Whether a `plugin.json` at the top of a folder is that of an Agent Plugin."""
    return str(lookup(data, "$schema")).startswith(agent_plugins.SCHEMA_SITE)


def is_copilot_manifest(data: Any) -> bool:
    """Whether such a file is Copilot's. Many other programs have a `plugin.json` too."""
    return any(lookup(data, key) for key in _LOADED_KEYS)


def _read_manifest(folder: str, listing: Document | None) -> tuple[Document, bool]:
    """Return the manifest, and whether it is that of an Agent Plugin."""
    top = read_document(folder, AGENT_MANIFEST)
    if top and is_agent_manifest(top.data):
        return top, True
    copilot = top if top and is_copilot_manifest(top.data) else None
    own = next(filter(None, (read_document(folder, name) for name in CLIENT_MANIFESTS)), copilot) or listing
    if own is None:
        return (top, True) if top else (Document({}, folder), False)
    listed = listing.data if listing else {}
    data = listed | own.data
    for key in _LOADED_KEYS:
        if listed.get(key) and listed[key] != data[key]:
            data[key] = as_list(data[key]) + as_list(listed[key])
    return Document(data, own.source), False


def _component_paths(manifest: Document, key: str, folder: str, diagnostics: list[Diagnostic]) -> list[str]:
    def warn(problem: str) -> None:
        hint = "Give paths inside the plugin, each starting with ./"
        diagnostics.append(manifest.warning("plugin_bad_path", f'"{key}" {problem}.', hint))

    if _texts(manifest, key) != as_list(manifest.data.get(key)):
        warn("has a value that is not a path, which is ignored")
    paths = []
    for relative in _texts(manifest, key):
        path = path_in(folder, relative)
        if path is None or not os.path.exists(path):
            warn(f"names {shorten(relative)!r}, which {'does not exist' if path else 'is outside the plugin'}")
        if path:
            paths.append(os.path.dirname(path) if os.path.basename(path) == "SKILL.md" else path)
    return paths


def as_list(value: Any) -> list[Any]:
    """Return the items under a manifest's key, which may also have one item or none."""
    return list(value) if isinstance(value, list) else [value] if value else []


def _texts(manifest: Document, key: str) -> list[str]:
    return [item for item in as_list(manifest.data.get(key)) if isinstance(item, str)]


def _data_folder(name: str, folder: str) -> str:
    # The name includes a hash of the folder, so that another plugin cannot read this one's data by taking its name.
    suffix = jsondata.digest(os.fsencode(folder).hex())[:12]
    plugins = user_data_folder() / "plugins"
    return str(plugins / f"{sanitize(name)[:MAX_NAME_LENGTH]}-{suffix}")


def source_paths(marketplace: JsonObject, source: Any) -> list[str]:
    """Return the folders that an entry's "source" may mean, relative to the marketplace, the most likely first."""
    if lookup(source, "source") == "local":
        source = source.get("path")
    if not isinstance(source, str):
        return []
    below_root = posixpath.join(str(lookup(marketplace, "metadata", "pluginRoot") or ""), source)
    # Marketplaces disagree on whether a source that starts with ./ is below "pluginRoot".
    return [source, below_root] if source.startswith(".") else [below_root, source]
