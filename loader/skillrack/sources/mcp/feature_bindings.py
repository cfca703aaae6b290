"""The bindings for a server's prompts, skills and resource reader."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from skillrack.model.binding import Invocation, ToolBinding
from skillrack.model.result import Result, block_json
from skillrack.model.tool import Identity, object_schema
from skillrack.sources.mcp import listing
from skillrack.sources.mcp.protocol import metadata
from skillrack.sources.mcp.requester import Requester, name_reader_in_links
from skillrack.sources.mcp.results import parse_blocks, result_meta
from skillrack.sources.mcp.tools import read_only_tool
from skillrack.support.errors import DiagnosticError, ToolError
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import remove_tag_characters

_READER_PARAMETERS = {
    "uri": {"type": "string", "description": "From the list, a link or a filled-in template. Leave it out to list."},
    "cursor": {"type": "string", "description": "The nextCursor of a list, for its next page."},
}


def bind(identity: Identity, definition: Any, requester: Requester) -> ToolBinding:
    """Return the binding for a checked prompt or skill, or for the reader, whose `definition` is a revision."""
    if identity.kind == "skill":
        # Imported here because few servers have skills, and they need a YAML parser.
        from skillrack.sources.mcp.skills import RemoteSkill

        return RemoteSkill(identity, definition, requester).binding()
    return (_prompt_binding if identity.kind == "prompt" else _reader_binding)(identity, definition, requester)


def _prompt_binding(identity: Identity, definition: JsonObject, requester: Requester) -> ToolBinding:
    """Return the binding for a prompt, which only a user can call."""
    arguments = definition["arguments"]
    parameters = {
        each["name"]: {"type": "string"} | metadata.typed_fields(each, {"title": str, "description": str})
        for each in arguments
    }
    required = dict.fromkeys(each["name"] for each in arguments if each.get("required"))
    schema = object_schema(parameters, list(required))
    tool = read_only_tool(identity, definition.get("title") or identity.name, definition.get("description", ""), schema)
    tool = replace(tool, meta=definition.get("_meta", {}), icons=tuple(definition["icons"]))
    return ToolBinding(tool, partial(_get_prompt, requester, identity.name), hidden_from=frozenset({"model"}))


async def _get_prompt(requester: Requester, name: str, invocation: Invocation) -> Result:
    response = await requester.request(invocation, "prompts/get", {"name": name, "arguments": invocation.arguments})
    response = remove_tag_characters(response)
    roles = []
    contents = []
    for message in _objects_under("messages", response):
        content = message.get("content")
        # A message has one block, but some servers send a list, as model providers' APIs take it.
        for each in content if isinstance(content, list) else [content]:
            roles.append("assistant" if message.get("role") == "assistant" else "user")
            contents.append(each)
    blocks = parse_blocks(contents)
    messages = [{"role": role, "content": block_json(block)} for role, block in zip(roles, blocks, strict=True)]
    structured = metadata.typed_fields(response, {"description": str}) | {"messages": messages}
    return name_reader_in_links(Result(blocks, structured, meta=result_meta(response)), invocation, requester.lists)


def _reader_binding(identity: Identity, revision: int, requester: Requester) -> ToolBinding:
    """Return `<server>__read_resource`, the tool that lists and reads a server's resources."""
    description = f'List or read the resources (files, documents and data) of the server "{identity.server}".'
    tool = read_only_tool(identity, "Read resource", description, object_schema(_READER_PARAMETERS, []))
    # A new revision makes the catalog report a change, which is how a host hears that the list has changed.
    return ToolBinding(tool, partial(_read_resource, requester), revision)


async def _read_resource(requester: Requester, invocation: Invocation) -> Result:
    uri = invocation.arguments.get("uri")
    if not uri:
        return Result(structured=remove_tag_characters(await _list_resources(requester, invocation)))
    response = await requester.request(invocation, "resources/read", {"uri": uri})
    contents = _objects_under("contents", response)
    blocks = parse_blocks([{"type": "resource", "resource": {"uri": uri} | each} for each in contents])
    return Result(blocks, meta=result_meta(response))


async def _list_resources(requester: Requester, invocation: Invocation) -> JsonObject:
    """Return one page of resources. The first also has all templates."""
    cursor = invocation.arguments.get("cursor")
    request = partial(requester.request, invocation)
    page = await request("resources/list", {"cursor": cursor} if cursor else {})
    found: JsonObject = {"resources": metadata.resource_summaries(page.get("resources"), "uri")}
    if not cursor:
        method, key = "resources/templates/list", "resourceTemplates"
        found[key] = []
        with suppress(DiagnosticError):
            templates = await listing.fetch(request, method, key, from_tenant=requester.from_tenant)
            found[key] = metadata.resource_summaries(templates.items, "uriTemplate")
    if isinstance(next_cursor := page.get("nextCursor"), str) and next_cursor:
        found["nextCursor"] = next_cursor
    return found


def _objects_under(key: str, response: JsonObject) -> list[JsonObject]:
    if not isinstance(response.get(key), list):
        raise ToolError("invalid_output", f'The server responded, but its "{key}" is not a list.')
    return metadata.objects(response[key])
