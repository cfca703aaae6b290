"""Finds the servers in each client's config, or in a plugin's manifest. A file's keys identify the dialect."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from skillrack.sources.config.document import Document, duplicate_keys, is_comment_key, lookup, lookup_object, read_file
from skillrack.support.errors import Diagnostic
from skillrack.support.files import is_inside

CONTAINERS = ("servers", "mcpServers", "mcp.servers", "mcp_servers", "context_servers")
"""The top-level keys that hold servers and nothing else."""
POLICY_SECTIONS = ("policy", "profiles")

_ADDRESS_KEYS = ("command", "url", "serverUrl", "httpUrl", "baseUrl")
_GOOSE_BUILT_IN_TYPES = ("builtin", "platform", "frontend", "inline_python")

# Clients keep a project's config in these folders, inside the project.
_CLIENT_FOLDERS = (
    *(".vscode", ".cursor", ".gemini", ".roo", ".codex", ".zed", ".claude-plugin", ".cursor-plugin", ".codex-plugin"),
    *(".kiro", ".kiro/settings", ".kiro/agents", ".amazonq", ".amazonq/agents", ".amazonq/cli-agents"),
    *(".continue", ".continue/mcpServers"),
)

# A file with servers at its top level may have these beside them. Any other plain value shows another kind of file.
_BARE_MAP_EXTRAS = ("$schema", "version", "description", "inputs")
# In manifests these are objects with the "url" of a web page.
_METADATA_KEYS = (
    *("author", "owner", "publisher", "maintainer", "organization", "contact", "support", "provider", "source"),
    *("repository", "homepage", "website", "documentation", "externalDocs", "bugs", "funding", "license", "icon"),
)
_REMOTE_TRANSPORT = re.compile("http|sse|remote", re.I)
# The "type" of a hook, status line or task, which has a "command" too.
_HOOK_TYPES = ("command", "shell", "process")

# Each file that a plugin's manifest names is read and watched. Real plugins name one or two.
MAX_REFERENCED_FILES = 20


class RawServer(NamedTuple):
    """A server's entry, as its client wrote it."""

    id: str
    entry: Any
    container: str
    """The key that it is under, which identifies the dialect."""
    workspace: Path


def workspace(document: Document) -> Path:
    """Return the project folder of a config, which is the default working folder of its servers."""
    if document.path is None:
        return Path.cwd()
    folder = document.path.parent
    if f"{folder.parent.name}/{folder.name}" in _CLIENT_FOLDERS:
        return folder.parent.parent
    return folder.parent if folder.name in _CLIENT_FOLDERS else folder


def variable_dialect(document: Document, container: str) -> str:
    """Return the client whose own form of variables a config has, if any. Its entries' keys do not show that."""
    path = Path(document.source)
    folder = (document.path or path).parent
    if path.name == "gemini-extension.json" or folder.name in (".gemini", "gemini-cli", "GeminiCli"):
        return "gemini"
    return "librechat" if document.syntax == "yaml" and container == "mcpServers" else ""


def is_entry(value: Any) -> bool:
    """Whether a value has the shape of a server's entry."""
    return is_client(value) or (isinstance(value, Mapping) and any(key in value for key in _ADDRESS_KEYS))


def is_client(value: Any) -> bool:
    """Whether a value is an MCP client. It goes by its methods, as importing the SDK takes a third of a second."""
    return not isinstance(value, Mapping) and hasattr(value, "call_tool") and hasattr(value, "list_tools")


def servers(document: Document, folder: Path, diagnostics: list[Diagnostic]) -> Iterator[RawServer]:
    """Yield every server of the config of the project `folder`, in order of precedence. Raises ConfigError."""
    data = document.data
    projects = current_projects(document)
    groups = [
        ("mcpServers", project["mcpServers"], Path(path)) for path, project in projects if "mcpServers" in project
    ]
    groups += [(key, data[key], folder) for key in CONTAINERS if key in data]
    mcp = {} if is_entry(data.get("mcp")) else lookup_object(data, "mcp")
    if "servers" in mcp:
        groups.append(("mcp.servers", mcp["servers"], folder))
    elif mcp:
        groups.append(("mcp", mcp, folder))
    if _is_goose(data.get("extensions")):
        groups.append(("extensions", data["extensions"], folder))
    if not groups and _is_bare_map(data):
        groups.append(("", data, folder))
    others = lookup_object(data, "projects").keys() - dict(projects).keys()
    if left_out := sorted(path for path in others if lookup(data, "projects", path, "mcpServers")):
        message = f"the servers of other projects are left out: {', '.join(left_out[:5])}."
        hint = "Run from a project's folder."
        diagnostics.append(Diagnostic("info", "config_other_project", document.source, message, hint))
    for container, group, root in groups:
        for key in duplicate_keys(group):
            message = f'the server "{key}" is defined twice; the last definition is used.'
            diagnostics.append(document.warning("config_repeated_key", message, "Rename or remove one."))
        for name, entry in _named_entries(document, container, group):
            if _is_server(container, name, entry):
                yield RawServer(name, entry, container, root)


def input_defaults(document: Document) -> dict[str, str]:
    """Return the default of each of VS Code's inputs that has one, by id."""
    data = document.data
    lists = (data.get("inputs"), data.get("mcp.inputs"), lookup(data, "mcp", "inputs"))
    return {
        str(each.get("id")): str(boolean_as_text(default))
        for each in chain.from_iterable(inputs for inputs in lists if isinstance(inputs, list))
        if isinstance(default := lookup(each, "default"), str | int | float) and default != ""
    }


def boolean_as_text(value: Any) -> Any:
    """Return a boolean as JSON spells it, and any other value as it is."""
    return str(value).lower() if isinstance(value, bool) else value


def current_projects(document: Document) -> list[tuple[str, Mapping[str, Any]]]:
    """Return the path and settings of each project in Claude Code's file that we run in, innermost first."""
    projects = lookup_object(document.data, "projects")
    if not projects or document.syntax == "toml":
        return []
    here = Path.cwd()
    current = {here, *here.parents, workspace(document)}
    return [
        (path, lookup_object(projects, path))
        for path in sorted(projects, reverse=True)
        if Path(path) in current or (os.path.isdir(path) and Path(path).resolve() in current)
    ]


def _is_goose(extensions: Any) -> bool:
    """Other files have "extensions" too, but only Goose's have a "cmd" or a "uri" beside a "type"."""
    entries = list(extensions.values()) if isinstance(extensions, Mapping) else extensions
    return isinstance(entries, list) and any(
        lookup(entry, "type") and (lookup(entry, "cmd") or lookup(entry, "uri")) for entry in entries
    )


def _is_bare_map(data: Mapping[str, Any]) -> bool:
    return all(
        isinstance(value, Mapping) or is_client(value) or key in _BARE_MAP_EXTRAS or is_comment_key(key)
        for key, value in data.items()
    )


def _is_server(container: str, name: str, entry: Any) -> bool:
    """Some containers hold other things beside servers."""
    if container == "":
        kind = lookup(entry, "type") or lookup(entry, "transport")
        if name in _METADATA_KEYS and not (lookup(entry, "command") or _REMOTE_TRANSPORT.search(str(kind))):
            return False
        return is_entry(entry) and kind not in _HOOK_TYPES
    if container == "mcp":
        return isinstance(entry, Mapping) and (is_entry(entry) or name not in ("timeout", "discovery"))
    if container == "extensions":
        return lookup(entry, "type") not in _GOOSE_BUILT_IN_TYPES
    return is_entry(entry) or not is_comment_key(name)


def _named_entries(document: Document, container: str, group: Any) -> list[tuple[str, Any]]:
    if group is None:
        return []
    if isinstance(group, Mapping):
        return [(str(name), entry) for name, entry in group.items()]
    if isinstance(group, list):
        names = [lookup(entry, "id") or lookup(entry, "name") or lookup(entry, "uses") for entry in group]
        if all(names):
            return list(zip(map(str, names), group, strict=True))
    hint = f'Write "{container}": {{"name": {{"command": "..."}}}}.'
    raise document.error(f'"{container}" does not map names to servers.', hint)


def refuse_other_formats(config: Document) -> None:
    """Raise ConfigError, saying what the file is, if it is easily mistaken for a config."""
    data = config.data
    if any(isinstance(data.get(key), str | float) for key in ("openapi", "swagger", "asyncapi")):
        message = "this is an OpenAPI or AsyncAPI description of a web API, not an MCP config."
        raise config.error(message, "Give a config that lists MCP servers.")
    if any(key in data for key in CONTAINERS):
        return
    if "server" in data and any(key in data for key in ("manifest_version", "mcpb_version", "dxt_version")):
        message = "this is the manifest of an MCP bundle (.mcpb or .dxt), not a config."
        hint = 'Copy its "server.mcp_config" into a config, by name under "mcpServers", and fill in its variables.'
        raise config.error(message, hint)
    has_packages = "name" in data and any(isinstance(data.get(key), list) for key in ("packages", "remotes"))
    if has_packages or str(data.get("$schema")).endswith("/server.schema.json"):
        message = "this is a server.json, which describes a server for the MCP registry, not a config."
        hint = 'Write a config with the "command" for one of its "packages", or the "url" of one of its "remotes".'
        raise config.error(message, hint)


def with_referenced_files(config: Document, root: Path) -> Iterator[Document]:
    """Yield the config, and the files inside `root` that a plugin's "mcpServers" names by path. Raises ConfigError."""
    value = config.data.get("mcpServers")
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not any(isinstance(item, str) for item in items):
        yield config
        return
    if len(items) > MAX_REFERENCED_FILES:
        message = f'"mcpServers" lists more than the limit of {MAX_REFERENCED_FILES} files.'
        raise config.error(message, "Merge some of them.")
    yield replace(config, data={**config.data, "mcpServers": {}})
    for item in items:
        is_path = isinstance(item, str)
        yield _read_referenced(item, config, root) if is_path else replace(config, data={"mcpServers": item})


def path_in(folder: str, relative: str) -> str | None:
    """Return the absolute form of a path that a manifest gives, or None if it leads out of `folder`."""
    path = os.path.normpath(os.path.join(folder, relative.removeprefix("${CLAUDE_PLUGIN_ROOT}/")))
    try:
        return path if is_inside(path, folder) and is_inside(os.path.realpath(path), os.path.realpath(folder)) else None
    except ValueError:
        return None


def _read_referenced(reference: str, config: Document, root: Path) -> Document:
    if "://" in reference or reference.endswith((".mcpb", ".dxt")):
        message = '"mcpServers" names an MCP bundle or a URL, which is not downloaded or unpacked.'
        raise config.error(message, "Install the server, and give its command in a config.")
    path = path_in(str(root), reference)
    if path is None:
        message = f'"mcpServers" names {reference}, which is outside the plugin\'s folder.'
        raise config.error(message, "Give that file as a config of its own.")
    referenced = read_file(Path(path), path)
    refuse_other_formats(referenced)
    for key in POLICY_SECTIONS:
        if isinstance(referenced.data.get(key), Mapping):
            message = f'"{key}" has no effect in a file that "mcpServers" names.'
            raise referenced.error(message, "Give this file as a config of its own.")
    return referenced
