"""Tools and their results, in the wire form of each protocol version."""

from typing import Any

from mcp_types import ContentBlock

from skillrack.schema.validator import subschemas
from skillrack.serve.exchange import Terms
from skillrack.serve.wire import Json
from skillrack.types import jsondata
from skillrack.types.result import Result, block_text, media_blocks, raw_content
from skillrack.types.tool import Tool

# Up to 2025, structured data must be an object. The SDKs put any other value under this key.
_WRAPPER = "result"
_ANNOTATIONS = {"title": str} | dict.fromkeys(
    ("readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint"), bool
)
_FIRST_KNOWN_IN = {"audio": "2025-03-26", "resource_link": "2025-06-18"}


def definition(tool: Tool, terms: Terms) -> Json:
    shown: Json = {"name": tool.name, "title": tool.title, "description": tool.description}
    shown["inputSchema"] = tool.input_schema if terms.stateless else _without_boolean_fields(tool.input_schema)
    if (schema := tool.output_schema) is not None:
        if not terms.stateless:
            schema = _without_boolean_fields(schema) if _is_object(schema) else _wrapped(schema)
        shown["outputSchema"] = schema
    if tool.annotations:
        shown["annotations"] = _annotations(tool)
    if tool.meta and tool.kind != "skill":
        shown["_meta"] = tool.meta
    return shown


def outcome(result: Result, tool: Tool | None, terms: Terms) -> Json:
    """A `tools/call` result. `tool` is the one that the client named."""
    data, error, schema = result.structured, result.error, tool.output_schema if tool else None
    shown: Json = {"content": blocks(result, terms), "isError": error is not None}
    # Some clients hold even a failure's data against the output schema.
    if data is not None if schema is None else error is None:
        fits = terms.stateless or (isinstance(data, dict) if schema is None else _is_object(schema))
        shown["structuredContent"] = data if fits else {_WRAPPER: data}
    if error:
        shown["_meta"] = {"skillrack/error": {"code": error.code, "details": _carried(error.details)}}
    if result.usage:
        shown.setdefault("_meta", {})["usage"] = dict(result.usage)
    return shown


def _carried(details: Any) -> Any:
    """A Python tool may put anything into its error, which must still reach the client."""
    try:
        return jsondata.copy(details)
    except ValueError:
        return {}


def blocks(result: Result, terms: Terms) -> list[Any]:
    content = raw_content(result)
    if result.error is None and (content or result.structured is None):
        return [_block(block, terms) for block in content]
    return [_text(result.text), *(_block(block, terms) for block in media_blocks(result))]


def _block(block: ContentBlock | str, terms: Terms) -> Any:
    if isinstance(block, str):
        return _text(block)
    return block if terms.version >= _FIRST_KNOWN_IN.get(block.type, "") else _text(block_text(block))


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _annotations(tool: Tool) -> Json:
    """One value of the wrong type would make a strict client reject the whole listing."""
    sound = {key: value for key, value in tool.annotations.items() if isinstance(value, _ANNOTATIONS.get(key, object))}
    if tool.destructive:
        sound["destructiveHint"] = True
        if sound.get("readOnlyHint"):
            sound["readOnlyHint"] = False
    return sound


def _is_object(schema: Json) -> bool:
    return schema.get("type") == "object"


def _without_boolean_fields(schema: Json) -> Json:
    """Older clients reject a listing in which a field's schema is `true` or `false`."""
    fields = schema.get("properties", {})
    if bool not in map(type, fields.values()):
        return schema
    spelt: Json = {
        name: {} if each is True else {"not": {}} if each is False else each for name, each in fields.items()
    }
    return schema | {"properties": spelt}


def _wrapped(schema: Json) -> Json:
    inner = jsondata.copy(schema)
    top = {key: inner.pop(key) for key in ("$schema", "$id") if key in inner}
    for part in subschemas(inner):
        reference = part.get("$ref")
        if reference == "#" or (isinstance(reference, str) and reference.startswith("#/")):
            part["$ref"] = f"#/properties/{_WRAPPER}{reference[1:]}"
    return top | {"type": "object", "properties": {_WRAPPER: inner}, "required": [_WRAPPER]}
