"""A server's list of tools: fetched page by page, and checked tool by tool, so that only a bad one is left out."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from skillrack.config.schema import ServerEntry
from skillrack.protocol.errors import METHOD_NOT_FOUND, RpcError
from skillrack.schema.validator import repair_schema
from skillrack.sources.mcp.session import Session
from skillrack.types import jsondata, limits
from skillrack.types.diagnostic import DiagnosticError
from skillrack.types.jsondata import JsonObject
from skillrack.types.names import Identity, strip_server_prefix
from skillrack.types.text import shorten
from skillrack.types.tool import Tool, annotation_fields

_TELL_AUTHOR = "This is a fault in the server. Tell its author."
_MOST_PROBLEMS = 20
_FIELDS = {"name": str, "title": str, "description": str, "annotations": dict, "_meta": dict}


async def fetch(connection: Session) -> tuple[list[Any], list[DiagnosticError]]:
    tools: list[Any] = []
    cursors: set[str] = set()
    cursor = None
    while True:
        try:
            page = await connection.list_page(cursor)
        except RpcError as error:
            # A server may offer only prompts or resources.
            if error.code == METHOD_NOT_FOUND and cursor is None:
                return [], []
            raise
        if not isinstance(page.get("tools"), list):
            raise DiagnosticError(
                "server_bad_listing", 'its answer to tools/list has no list of "tools".', _TELL_AUTHOR
            )
        tools += page["tools"]
        cursor = page.get("nextCursor")
        if len(tools) > limits.SERVER_TOOLS:
            why = f"it is past the limit of {limits.SERVER_TOOLS:,} tools"
        elif not cursor or not isinstance(cursor, str):
            return tools, []
        elif cursor in cursors:
            why = "it repeats a cursor"
        elif len(cursors) + 1 >= limits.SERVER_PAGES:
            why = f"it is past the limit of {limits.SERVER_PAGES:,} pages"
        else:
            cursors.add(cursor)
            continue
        problem = DiagnosticError("server_bad_listing", f"its list of tools is cut short: {why}.", _TELL_AUTHOR)
        return tools[: limits.SERVER_TOOLS], [problem]


def check(
    raw: list[Any], known: Mapping[str, JsonObject], check_schema: Callable[[JsonObject], str | None] | None
) -> tuple[dict[str, JsonObject], list[DiagnosticError]]:
    """The sound definitions by name, and what is wrong with the others. One that is `known` stays the same object."""
    sound: dict[str, JsonObject] = {}
    problems = []
    for each in raw:
        name = each.get("name") if isinstance(each, dict) else None
        try:
            if not isinstance(name, str) or not name:
                raise ValueError("it has no name")
            definition = _definition(each, known.get(name))
            if check_schema and (fault := check_schema(definition["inputSchema"])):
                raise ValueError(shorten(fault, 200))
            if sound.setdefault(name, definition) != definition:
                raise ValueError("an earlier tool has the same name")
        except ValueError as error:
            label = f'the tool "{shorten(name)}"' if isinstance(name, str) else "a tool"
            problems.append(DiagnosticError("server_bad_tool", f"{label} is left out: {error}.", _TELL_AUTHOR))
    if len(problems) > _MOST_PROBLEMS:
        more = len(problems) - _MOST_PROBLEMS
        problems[_MOST_PROBLEMS:] = [
            DiagnosticError("server_bad_tool", f"{more} more tools are left out.", _TELL_AUTHOR)
        ]
    return sound, problems


def _definition(raw: JsonObject, known: JsonObject | None) -> JsonObject:
    schema = raw.get("inputSchema")
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise ValueError("its inputSchema does not describe an object")
    definition = {key: raw[key] for key, kind in _FIELDS.items() if isinstance(raw.get(key), kind)}
    # Servers written in Go send null for what is empty.
    definition["inputSchema"] = {"type": "object"} | {k: v for k, v in schema.items() if v is not None}
    if raw.get("outputSchema") is not None:
        definition["outputSchema"] = raw["outputSchema"]
    if known is not None and definition == known:
        return known
    if jsondata.too_deep(definition, allowance=1):
        raise ValueError(f"its definition {jsondata.TOO_DEEP}")
    if len(jsondata.compact(definition)) > limits.DEFINITION_BYTES:
        raise ValueError(f"its definition is larger than the limit of {limits.format_size(limits.DEFINITION_BYTES)}")
    for key in filter(definition.__contains__, ("inputSchema", "outputSchema")):
        try:
            if not isinstance(definition[key], dict):
                raise ValueError("it is not an object")
            definition[key] = repair_schema(definition[key])
        except ValueError as error:
            raise ValueError(f"its {key} is not valid: {error}") from None
    return definition


def tool(server: str, definition: JsonObject, entries: Sequence[ServerEntry]) -> Tool | None:
    """The tool as the config has it, or None where it is filtered out. Of several versions the strictest holds."""
    name = definition["name"]
    spellings = (name, strip_server_prefix(server, name))
    for entry in entries:
        allow, deny = entry.tool_filter.allow, entry.tool_filter.deny
        if _matches(spellings, deny) or (allow and not _matches(spellings, allow)):
            return None
    annotations, *others = (_annotations(definition, spellings, entry) for entry in entries)
    for other in others:
        annotations = _stricter(annotations, other)
    title = definition.get("title") or annotations.get("title")
    version = definition.get("_meta", {}).get("version")
    return Tool(
        name=Identity("mcp", server, name).preferred_name,
        title=title if isinstance(title, str) else spellings[1],
        kind="mcp",
        description=definition.get("description", ""),
        input_schema=definition["inputSchema"],
        output_schema=definition.get("outputSchema"),
        version=version if isinstance(version, str) else None,
        server=server,
        original_name=name,
        meta=definition.get("_meta", {}),
        **annotation_fields(annotations),
    )


def _matches(spellings: tuple[str, str], globs: tuple[str, ...]) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for glob in globs for name in spellings)


def _annotations(definition: JsonObject, spellings: tuple[str, str], entry: ServerEntry) -> JsonObject:
    theirs: JsonObject = definition.get("annotations", {})
    stated = entry.annotations.get(spellings[0]) or entry.annotations.get(spellings[1])
    if stated is None:
        return theirs
    ours = stated.model_dump(exclude_none=True)
    # The entry outranks the server, so the server's word on harm must not outweigh it.
    if stated.readOnlyHint or stated.destructiveHint is False:
        theirs = {key: value for key, value in theirs.items() if key not in ("destructiveHint", "requires_approval")}
    return theirs | ours


def _stricter(one: JsonObject, other: JsonObject) -> JsonObject:
    both = {key: value for key, value in one.items() if other.get(key) == value}
    return both | {key: True for key in ("destructiveHint", "requires_approval") if one.get(key) or other.get(key)}
