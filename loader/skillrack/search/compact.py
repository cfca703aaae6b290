"""The two built-ins that let a compact view reach any number of tools."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from skillrack.types import jsondata
from skillrack.types.binding import Invocation, ToolBinding
from skillrack.types.errors import ToolError, invalid_arguments
from skillrack.types.names import MAX_NAME_LENGTH, Identity, sanitize
from skillrack.types.result import Result
from skillrack.types.tool import Tool, builtin_tool

SEARCH_TOOLS = Identity("builtin", "", "search_tools")
CALL_TOOL = Identity("builtin", "", "call_tool")
IDENTITIES = frozenset({SEARCH_TOOLS, CALL_TOOL})

# Characters of names in the overview: about 750 tokens.
_BUDGET = 3000

_SEARCH = "Find tools and skills by what they do, and get their argument schemas. Then run one with call_tool."


def bindings() -> list[ToolBinding]:
    query = {"type": "string", "description": "What you want to do, in a few words, or a tool's name."}
    limit = {"type": "integer", "minimum": 1, "maximum": 20, "description": "How many to return; 5 if left out."}
    name = {"type": "string", "description": "The tool's exact name."}
    arguments = {"type": "object", "additionalProperties": True, "description": "Arguments that fit the tool's schema."}
    search = builtin_tool(SEARCH_TOOLS.name, _SEARCH, {"query": query, "limit": limit}, ["query"], readOnlyHint=True)
    call = builtin_tool(
        CALL_TOOL.name, "Run a tool or skill that search_tools names.", {"name": name, "arguments": arguments}, ["name"]
    )
    return [ToolBinding(search, _search, is_meta_tool=True), ToolBinding(call, _reject_nested_call, is_meta_tool=True)]


def overview(tools: Sequence[Tool]) -> str:
    """The description of search_tools: a model searches only for what it has reason to think is there."""
    servers = Counter(sanitize(tool.server) for tool in tools if tool.server)
    groups = {
        "Servers": [f"{server[:MAX_NAME_LENGTH]} ({count})" for server, count in servers.items()],
        "Skills": [tool.name for tool in tools if tool.kind == "skill"],
        "Functions": [tool.name for tool in tools if tool.kind == "python"],
    }
    lines = {}
    room = _BUDGET
    # Shortest first, so that what one kind leaves of its share goes to the others.
    for left, label in zip((3, 2, 1), sorted(groups, key=lambda label: sum(map(len, groups[label]))), strict=True):
        lines[label] = _join_within(groups[label], room // left)
        room -= len(lines[label])
    return "\n".join([_SEARCH, *(f"{label}: {lines[label]}." for label in groups if lines[label])])


def _join_within(names: list[str], room: int) -> str:
    length = 0
    for count, name in enumerate(names):
        length += len(name) + 2
        if length > room:
            return f"{', '.join(names[:count])} and {len(names) - count} more"
    return ", ".join(names)


def inner_call(arguments: dict[str, Any]) -> tuple[str, Any]:
    """The name and arguments that a call of call_tool stands for."""
    name = arguments.get("name")
    errors = [
        (key, 'there is no such field; put it inside "arguments"') for key in arguments.keys() - {"name", "arguments"}
    ]
    if not isinstance(name, str) or name == CALL_TOOL.name:
        errors.append(("name", "it must be the name of another tool"))
    if errors:
        raise invalid_arguments(sorted(errors)[:20])
    return str(name), arguments.get("arguments")


async def _search(invocation: Invocation) -> Result:
    # The first search builds the index, which must not block the loop.
    arguments = invocation.arguments
    found = await invocation.in_thread(invocation.view.search, arguments["query"], int(arguments.get("limit", 5)))
    if not found:
        return Result("No tool matches. Try other words.")
    # As text alone: Gemini rejects a structured response with a $ref anywhere in it.
    described = [{"name": t.name, "description": t.description, "input_schema": t.input_schema} for t in found]
    return Result(jsondata.compact(described))


async def _reject_nested_call(invocation: Invocation) -> Result:
    """The checkpoint unwraps call_tool before middleware, so only middleware that renames a call gets here."""
    raise ToolError("invalid_arguments", "call_tool cannot call itself.", hint="Name the tool to run.")
