"""The two built-ins that let a compact view reach any number of tools."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from skillrack.core.search.signatures import signature
from skillrack.model.binding import BuiltinPart, Invocation, ToolBinding
from skillrack.model.result import Result
from skillrack.model.tool import SEARCH_KINDS, Identity, Tool, builtin_tool, listed_server
from skillrack.support import jsondata
from skillrack.support.errors import ToolError, invalid_arguments
from skillrack.support.text import join_first, shorten

SEARCH_TOOLS = Identity("builtin", "", "search_tools")
CALL_TOOL = Identity("builtin", "", "call_tool")
RUN_CODE = Identity("builtin", "", "run_code")
INNER_TOOLS_KEY = "skillrack/tools"
"""In the `meta` of a result of run_code: the names of the tools that the program called."""


_SEARCH = "Find tools and skills by what they do, and get their argument schemas. Then run one with call_tool."
_DEFERRED_SEARCH = "Find tools and skills by what they do, and load them. Then call one by its own name."
_SEARCH_PARAMETERS = {
    "query": {"type": "string", "description": "What you want to do, in a few words, or a tool's or server's name."},
    "queries": {
        "type": "array",
        "items": {"type": "string"},
        "maxItems": 20,
        "description": "Instead of query: one for each step of a task.",
    },
    "kind": {"type": "string", "enum": list(SEARCH_KINDS), "description": "Only this kind. Leave it out for all."},
    "server": {"type": "string", "description": "Only this server's tools."},
    "limit": {"type": "integer", "minimum": 1, "maximum": 20, "description": "How many for each query; 5 if left out."},
}

# The description of search_tools lists the view's tools in this many characters, unless its servers alone need more.
_BUDGET = 3000
# The names of functions may take this much before skills take what they need.
_RESERVED = _BUDGET // 6
# A shorter part of a description says too little, so past that only the first skills get one.
_MIN_DESCRIPTION_CHARS = 40
# The room that a description takes besides its text: " ()".
_PARENTHESES_CHARS = 3


def bindings() -> list[ToolBinding]:
    name = {"type": "string", "description": "The tool's exact name."}
    arguments = {"type": "object", "additionalProperties": True, "description": "Arguments that fit the tool's schema."}
    search = builtin_tool(SEARCH_TOOLS.name, _SEARCH, _SEARCH_PARAMETERS, [], readOnlyHint=True)
    call = builtin_tool(
        CALL_TOOL.name, "Run a tool or skill that search_tools names.", {"name": name, "arguments": arguments}, ["name"]
    )
    part = BuiltinPart(is_meta_tool=True, only_in="compact")
    return [
        ToolBinding(search, _search, builtin=replace(part, describe=_search_description)),
        ToolBinding(call, _reject_nested_call, builtin=part),
    ]


def inner_call(arguments: dict[str, Any]) -> tuple[str, Any]:
    """Return the name and arguments that a call of call_tool stands for."""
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
    # Building the index at the first search, and describing large schemas, must not block the loop.
    return await invocation.in_thread(_search_result, invocation)


def _search_result(invocation: Invocation) -> Result:
    """Each query adds its best matches that no earlier one has found."""
    arguments = invocation.arguments
    queries = list(dict.fromkeys(filter(None, [arguments.get("query"), *arguments.get("queries", ())])))
    if not arguments.keys() & {"query", "queries", "server"}:
        raise invalid_arguments([("query", "it is required, unless queries or server is given")])
    limit = int(arguments.get("limit", 5))
    found: list[Tool] = []
    for query in queries or [""]:
        matches = invocation.view.search(query, limit + len(found), arguments.get("kind"), arguments.get("server"))
        earlier = {tool.name for tool in found}
        found += [tool for tool in matches if tool.name not in earlier][:limit]
    if not found:
        filters = " or ".join(name for name in ("kind", "server") if arguments.get(name))
        return Result(f"No tool matches. Try other words{filters and f', or leave out {filters}'}.")
    if invocation.view.has(RUN_CODE):
        return Result("\n\n".join(map(signature, found)))
    # The result is text alone, because Gemini rejects a structured response with a $ref anywhere in it.
    described = [{"name": t.name, "description": t.description, "input_schema": t.input_schema} for t in found]
    return Result(jsondata.compact(described))


async def _reject_nested_call(invocation: Invocation) -> Result:
    """The checkpoint unwraps call_tool before middleware, so only middleware that renames a call gets here."""
    raise ToolError("invalid_arguments", "call_tool cannot call itself.", hint="Name the tool to run.")


def _search_description(tools: Sequence[Tool]) -> str:
    """List the servers, skills and functions, because a model searches only for what it has reason to expect."""
    counts = Counter(listed_server(tool.server) for tool in tools if tool.server)
    servers = ", ".join(f"{server} ({count})" for server, count in counts.items())
    functions = [tool.name for tool in tools if tool.kind == "python"]
    skills = [tool for tool in tools if tool.kind == "skill"]

    room = _BUDGET - len(servers) - min(_length(functions), _RESERVED)
    # A model would take the first few of many skills for all that there are.
    fits = _length([skill.name for skill in skills]) <= room or not skills
    skills_line = ", ".join(_describe(skills, room)) if fits else "too many to list, so search for one that fits"
    functions_line = _join_within(functions, max(_BUDGET - len(servers) - len(skills_line), _RESERVED))
    lines = {"Servers": servers, f"Skills ({len(skills)})": skills_line, "Functions": functions_line}
    return "\n".join([_SEARCH, *(f"{label}: {line}." for label, line in lines.items() if line)])


def for_deferred_loading(search_description: str) -> str:
    return search_description.replace(_SEARCH, _DEFERRED_SEARCH, 1)


def _describe(skills: list[Tool], room: int) -> list[str]:
    """Return each skill's name, with as much of its description as an equal share of the remaining room allows."""
    items = [skill.name for skill in skills]
    room -= _length(items)
    count = min(len(skills), max(room, 0) // (_MIN_DESCRIPTION_CHARS + _PARENTHESES_CHARS))
    descriptions = [" ".join(skill.description[:_BUDGET].split()) for skill in skills[:count]]
    # The shortest come first, so that what one leaves of its share goes to the others.
    for done, index in enumerate(sorted(range(count), key=lambda index: len(descriptions[index]))):
        text = shorten(descriptions[index], room // (count - done) - _PARENTHESES_CHARS)
        items[index] += f" ({text})"
        room -= len(text) + _PARENTHESES_CHARS
    return items


def _length(items: list[str]) -> int:
    return sum(len(item) + len(", ") for item in items)


def _join_within(items: list[str], room: int) -> str:
    length = 0
    for count, item in enumerate(items):
        length += len(item) + len(", ")
        if length > room:
            return join_first(items, count)
    return ", ".join(items)
