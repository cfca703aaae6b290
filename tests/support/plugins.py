"""Writes plugins in both layouts."""

import json
from pathlib import Path

from support import write_skill

SCHEMAS = "https://agent-plugins.org/schemas/1.0.0"


def write_files(folder, files):
    """Each value is a file's text, or data to write as JSON."""
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return Path(folder)


def claude_plugin(folder, files=None, skills=("greet",), **manifest):
    write_files(folder, {".claude-plugin/plugin.json": {"name": "kit"} | manifest} | (files or {}))
    for name in skills:
        write_skill(folder / "skills", name)
    return folder


def agent_plugin(folder, servers=None, **manifest):
    write_files(folder, {"plugin.json": {"$schema": f"{SCHEMAS}/plugin.schema.json", "name": "kit"} | manifest})
    if servers is not None:
        write_files(folder, {"mcp.json": {"$schema": f"{SCHEMAS}/mcp.schema.json", "mcpServers": servers}})
    write_skill(folder / "skills", "greet")
    return folder


def user_names(registry):
    return [tool.name for tool in registry.view(invoker="user").tools() if tool.kind != "builtin"]
