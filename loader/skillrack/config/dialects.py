"""Where other hosts keep their servers. A file's name does not tell its dialect, so its keys do."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from skillrack.config.document import Document, repeated
from skillrack.types.diagnostic import Diagnostic
from skillrack.types.errors import ConfigError

CONTAINERS = ("servers", "mcpServers", "mcp.servers", "mcp_servers", "context_servers")
_ADDRESSES = ("command", "url", "serverUrl", "httpUrl", "baseUrl")
# These hosts keep their file in a folder of their own, inside the project.
_HOST_FOLDERS = (".vscode", ".cursor", ".gemini", ".roo", ".codex", ".zed")


class Found(NamedTuple):
    id: str
    entry: Any
    container: str
    """The key that it stood under, which tells the dialect."""
    folder: Path
    switched_off: bool = False
    """By a list elsewhere in the file."""


def workspace(document: Document) -> Path:
    if document.path is None:
        return Path.cwd()
    folder = document.path.parent
    return folder.parent if folder.name in _HOST_FOLDERS else folder


def is_entry(value: Any) -> bool:
    return is_client(value) or (isinstance(value, Mapping) and any(key in value for key in _ADDRESSES))


def is_client(value: Any) -> bool:
    """Told by shape, as importing the SDK to ask it takes a third of a second."""
    return not isinstance(value, Mapping) and hasattr(value, "call_tool") and hasattr(value, "list_tools")


def servers(document: Document, notes: list[Diagnostic]) -> Iterator[Found]:
    """Every server entry, the one that wins first."""
    data, folder = document.data, workspace(document)
    mcp = data["mcp"] if isinstance(data.get("mcp"), Mapping) and not is_entry(data["mcp"]) else {}
    projects = list(_projects(document, notes))
    groups = [("mcpServers", project.get("mcpServers"), root) for root, project in projects]
    groups += [(key, data[key], folder) for key in CONTAINERS if key in data]
    if "servers" in mcp:
        groups.append(("mcp.servers", mcp["servers"], folder))
    elif mcp:
        groups.append(("mcp", {key: value for key, value in mcp.items() if isinstance(value, Mapping)}, folder))
    if not groups:
        groups.append(("", {key: value for key, value in data.items() if is_entry(value)}, folder))
    off = _names(document, mcp, "excluded") or []
    for _, project in projects:
        off += _names(document, project, "disabledMcpServers") or []
    only = _names(document, mcp, "allowed")
    for container, group, root in groups:
        for key in repeated(group if container else data):
            message = f'"{key}" stands twice under the servers; the last one is used.'
            notes.append(
                Diagnostic("warning", "config_repeated_key", document.source, message, "Rename or remove one.")
            )
        for name, entry in _entries(document, container, group):
            yield Found(name, entry, container, root, name in off or (only is not None and name not in only))


def _entries(document: Document, container: str, group: Any) -> list[tuple[str, Any]]:
    if group is None:
        return []
    if isinstance(group, Mapping):
        return [(str(name), entry) for name, entry in group.items()]
    if isinstance(group, list) and all(isinstance(e, Mapping) and (e.get("id") or e.get("name")) for e in group):
        return [(str(entry.get("id") or entry["name"]), entry) for entry in group]
    hint = f'Write "{container}": {{"name": {{"command": "..."}}}}.'
    raise ConfigError(f'"{container}" does not map names to servers.', hint, document.source)


def _names(document: Document, holder: Mapping[str, Any], key: str) -> list[str] | None:
    names = holder.get(key)
    if names is None or isinstance(names, Mapping):
        return None
    if not isinstance(names, list):
        raise ConfigError(f'"{key}" is not a list.', "List the servers by name.", document.source)
    return list(names)


def _projects(document: Document, notes: list[Diagnostic]) -> Iterator[tuple[Path, Mapping[str, Any]]]:
    """Claude Code keeps every project's servers in one file. Only those of the project at hand are wanted."""
    projects = document.data.get("projects")
    if not isinstance(projects, Mapping):
        return
    here = Path.cwd()
    at_hand = {here, *here.parents, workspace(document)}
    others = []
    for name, project in sorted(projects.items(), reverse=True):
        if not isinstance(project, Mapping) or document.is_toml:
            continue
        if Path(name) in at_hand or Path(name).resolve() in at_hand:
            yield Path(name), project
        elif project.get("mcpServers"):
            others.append(name)
    if others:
        message = f"the servers of other projects are left out: {', '.join(others[:5])}."
        notes.append(
            Diagnostic("info", "config_other_project", document.source, message, "Run from a project's folder.")
        )


def restrictions(document: Document) -> tuple[list[str], list[str]]:
    """What opencode and Codex say of tools outside our keys, as patterns to deny and patterns to ask about."""
    data = document.data
    said: list[tuple[str, Any]] = []
    for server in _mapping(data, "mcp"):
        for pattern, rule in (*_mapping(data, "tools").items(), *_mapping(data, "permission").items()):
            # opencode names a tool server_tool.
            if pattern.startswith(f"{server}_"):
                said.append((f"{server}__{pattern[len(server) + 1 :]}", rule))
            elif pattern.endswith("*") and fnmatchcase(f"{server}_", pattern):
                said.append((f"server:{server}", rule))
    for server in _mapping(data, "mcp_servers"):
        entry = _mapping(data["mcp_servers"], server)
        said.append((f"server:{server}", entry.get("default_tools_approval_mode")))
        tools = _mapping(entry, "tools")
        said += [(f"{server}__{name}", _mapping(tools, name).get("approval_mode")) for name in tools]
    deny = [pattern for pattern, rule in said if rule is False or rule == "deny"]
    return deny, [pattern for pattern, rule in said if rule in ("ask", "prompt")]


def _mapping(holder: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    value = holder.get(key)
    return value if isinstance(value, Mapping) else {}
