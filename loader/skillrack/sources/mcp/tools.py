"""Makes a Tool of a server's definition, under the filter and the annotations of the server's entry."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from skillrack.model.tool import Identity, Tool, annotation_fields, strip_server_prefix
from skillrack.sources.config.schema import ServerEntry
from skillrack.support.jsondata import JsonObject

_DESTRUCTIVE_HINTS = ("destructiveHint", "requires_approval")


def to_tool(id: str, definition: JsonObject, entries: Sequence[ServerEntry]) -> Tool | None:
    """Return the tool of server `id` under the strictest of its `entries`, or None if one filters it out."""
    name = definition["name"]
    names = (name, strip_server_prefix(id, name))
    if not all(passes_filter(id, name, entry) for entry in entries):
        return None
    annotations, *others = (_annotations(definition.get("annotations", {}), names, entry) for entry in entries)
    for other in others:
        annotations = _stricter(annotations, other)
    title = definition.get("title") or annotations.get("title")
    version = definition.get("_meta", {}).get("version")
    return Tool(
        name=Identity("mcp", id, name).preferred_name,
        title=title if isinstance(title, str) else names[1],
        kind="mcp",
        description=definition.get("description", ""),
        input_schema=definition["inputSchema"],
        output_schema=definition.get("outputSchema"),
        version=version if isinstance(version, str) else None,
        server=id,
        original_name=name,
        meta=definition.get("_meta", {}),
        icons=tuple(definition.get("icons", ())),
        **annotation_fields(annotations),
    )


def read_only_tool(identity: Identity, title: str, description: str, schema: JsonObject, **hints: bool) -> Tool:
    """Return the Tool for a server's prompt, skill or resource reader."""
    return Tool(
        name=identity.preferred_name,
        title=title,
        kind="mcp" if identity.kind == "resources" else identity.kind,
        description=description,
        input_schema=schema,
        server=identity.server,
        original_name=identity.name,
        **annotation_fields({"readOnlyHint": True} | hints),
    )


def passes_filter(server_id: str, name: str, entry: ServerEntry) -> bool:
    """Whether the entry's `tool_filter` leaves what the server calls `name`."""
    allow = entry.tool_filter.allow
    deny = entry.tool_filter.deny
    if not allow and not deny:
        return True
    names = (name, strip_server_prefix(server_id, name))
    return not _matches(names, deny) and (not allow or _matches(names, allow))


def _matches(names: tuple[str, str], globs: tuple[str, ...]) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for glob in globs for name in names)


def _annotations(from_server: JsonObject, names: tuple[str, str], entry: ServerEntry) -> JsonObject:
    configured = entry.annotations.get(names[0]) or entry.annotations.get(names[1])
    if configured is None:
        return from_server
    # The config overrides the server, so the server's own hints must not make the tool destructive again.
    if configured.readOnlyHint or configured.destructiveHint is False:
        from_server = {key: value for key, value in from_server.items() if key not in _DESTRUCTIVE_HINTS}
    return from_server | configured.model_dump(exclude_none=True)


def _stricter(one: JsonObject, other: JsonObject) -> JsonObject:
    both = {key: value for key, value in one.items() if other.get(key) == value}
    return both | {key: True for key in _DESTRUCTIVE_HINTS if one.get(key) or other.get(key)}
