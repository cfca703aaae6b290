"""Tools and servers, as tables and as JSON."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import fields

from skillrack.cli.output import Line, Span, Style, plural
from skillrack.cli.table import table
from skillrack.types.events import ServerStatus
from skillrack.types.jsondata import JsonObject
from skillrack.types.tool import Kind, Tool
from skillrack.view import View, scope_of

_FIELDS = [field.name for field in fields(Tool)]
_KIND_STYLES: dict[Kind, Style] = {"skill": "magenta", "mcp": "cyan", "python": "blue", "builtin": "dim"}
_KIND_NOUNS: dict[Kind, str] = {"skill": "skill", "mcp": "server tool", "python": "function", "builtin": "built-in"}
_STATE_STYLES: dict[str, Style] = {"ready": "green", "failed": "red", "starting": "yellow", "restarting": "yellow"}


def approval_reason(view: View, name: str) -> str | None:
    """Why a call of the tool would need approval, or None if it would not."""
    policy = scope_of(view).find(name)
    return policy.approval_reason if policy else None


def tool_json(view: View, tool: Tool) -> JsonObject:
    """The tool's fields, and `needs_approval`."""
    data = {name: getattr(tool, name) for name in _FIELDS}
    return data | {"needs_approval": approval_reason(view, tool.name) is not None}


def tool_table(view: View, tools: Iterable[Tool], width: int | None) -> list[Line]:
    rows: list[list[Span]] = [
        [
            (tool.name, "bold"),
            (tool.kind, _KIND_STYLES[tool.kind]),
            ("asks", "yellow") if approval_reason(view, tool.name) else ("runs", "green"),
            tool.description,
        ]
        for tool in tools
    ]
    return table(rows, width, ("NAME", "KIND", "CALL", "DESCRIPTION"))


def server_table(servers: Iterable[ServerStatus], width: int | None) -> list[Line]:
    rows: list[list[Span]] = [
        [
            (server.id, "bold"),
            (server.state, _STATE_STYLES.get(server.state, "dim")),
            str(server.tools),
            "" if server.startup_seconds is None else f"{server.startup_seconds:.2f} s",
        ]
        for server in servers
    ]
    return table(rows, width, ("SERVER", "STATE", "TOOLS", "STARTED IN"))


def summarize_tools(tools: Sequence[Tool]) -> str:
    """The number of tools of each kind, such as "3 tools: 1 skill, 2 server tools"."""
    counts = Counter(tool.kind for tool in tools)
    kinds = ", ".join(plural(counts[kind], noun) for kind, noun in _KIND_NOUNS.items() if kind in counts)
    return f"{plural(len(tools), 'tool')}: {kinds}" if len(counts) > 1 else kinds or "No tools"
