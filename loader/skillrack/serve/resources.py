"""`resources/*`: the resources of all servers in a view, beside the files of its skills."""

import asyncio
import base64
import mimetypes
from collections.abc import Mapping

from skillrack.core.policy.tool_policy import ToolPolicy
from skillrack.model.result import Result, block_text, model_json, raw_content
from skillrack.serve import skills, upstream
from skillrack.serve.calls import Calls
from skillrack.serve.content import qualify_uri, split_server_uri, with_meta
from skillrack.serve.request import ClientRequest
from skillrack.sources.mcp.protocol import jsonrpc, metadata
from skillrack.sources.mcp.protocol.errors import INVALID_PARAMS, RpcError
from skillrack.support.errors import ToolError
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import remove_tag_characters, shorten
from skillrack.view import View

_Cursors = Mapping[str, str | None]
"""By server id, the cursor of its next page, or None for its first."""


async def list_page(request: ClientRequest) -> JsonObject:
    """Answer `resources/list` or `resources/templates/list`, with one page of each server that has any left."""
    key, address_key = metadata.LISTS[request.method]
    cursor = request.param("cursor", str, "")
    pages = await _pages(request.view, request.method, _decode_cursor(cursor) if cursor else None)
    items = skills.resources(request.view) if key == "resources" and not cursor else []
    for server, page in pages.items():
        for raw in metadata.objects(remove_tag_characters(page.get(key))):
            if isinstance(raw.get(address_key), str):
                items.append(metadata.resource(raw, address_key) | {address_key: qualify_uri(server, raw[address_key])})
    cursors = {server: page.get("nextCursor") for server, page in pages.items()}
    cursors = {server: each for server, each in cursors.items() if each and isinstance(each, str)}
    next_cursor = {"nextCursor": base64.urlsafe_b64encode(jsonrpc.encode(cursors)).decode()} if cursors else {}
    return {key: items, **next_cursor}


async def read(calls: Calls, request: ClientRequest) -> JsonObject:
    uri = request.param("uri", str)
    if skills.is_skill_uri(uri):
        mime_type = skills.MARKDOWN if uri.endswith(".md") else mimetypes.guess_type(uri)[0]
        fields = {"uri": uri, "mimeType": mime_type} if mime_type else {"uri": uri}
        contents = _contents(await skills.read_file(request, uri), uri, None) or [{"text": ""}]
        return {"contents": [each | fields for each in contents]}
    reader, own_uri = await _locate(request, uri)
    outcome = await calls.run(request, request.view, reader.entry.name, {"uri": own_uri})
    if not isinstance(outcome, Result):
        return outcome
    if outcome.error:
        raise request.resource_error(uri, outcome.error)
    server = None if uri == own_uri else reader.entry.identity.server
    return with_meta({"contents": _contents(outcome, uri, server)}, outcome.meta)


async def subscribe(request: ClientRequest) -> JsonObject:
    uri = request.param("uri", str)
    reader, own_uri = await _locate(request, uri)
    result = await request.session.subscriptions.add(request.view, uri, reader, own_uri)
    if result.error:
        raise request.resource_error(uri, result.error)
    return {}


async def unsubscribe(request: ClientRequest) -> JsonObject:
    request.session.subscriptions.remove(request.param("uri", str))
    return {}


async def find(view: View, *uris: str) -> dict[str, tuple[ToolPolicy, str]]:
    """Return the reader for each URI or template that has one, with the server's own form of it.

    Texts name a server's own URIs, so one of those is accepted if only one server can be meant.
    """
    parts = {uri: split_server_uri(uri) for uri in uris if uri and not skills.is_skill_uri(uri)}
    candidates = list(upstream.readers(view)) if any(server is None for server, _ in parts.values()) else []
    # The URI itself is sent to no server, as it may be another's secret.
    listed = await _listed_uris(view) if len(candidates) > 1 else {}
    found = {}
    for uri, (server, own_uri) in parts.items():
        servers = candidates if server is None else [server]
        if len(servers) > 1:
            servers = [each for each, (known, starts) in listed.items() if uri in known or uri.startswith(starts)]
        if own_uri and len(servers) == 1 and (reader := upstream.reader(view, servers[0])):
            found[uri] = reader, own_uri
    return found


async def _listed_uris(view: View) -> dict[str, tuple[set[str], tuple[str, ...]]]:
    """Return, by server id, the URIs on its first page of resources and the starts of its first templates."""
    resources, templates = await asyncio.gather(*(_pages(view, method, None) for method in metadata.LISTS))
    listed = {}
    for server, page in resources.items():
        uris = {str(each.get("uri")) for each in metadata.objects(page.get("resources"))}
        summaries = metadata.resource_summaries(templates.get(server, {}).get("resourceTemplates"), "uriTemplate")
        # A template that starts with a variable would claim every URI.
        listed[server] = uris, tuple(filter(None, (each["uriTemplate"].partition("{")[0] for each in summaries)))
    return listed


async def _locate(request: ClientRequest, uri: str) -> tuple[ToolPolicy, str]:
    if found := await find(request.view, uri):
        return found[uri]
    message = f"No server has the resource {shorten(uri)!r}. Use a URI as it is listed or linked."
    raise request.resource_error(uri, ToolError("not_found", message))


async def _pages(view: View, method: str, cursors: _Cursors | None) -> dict[str, JsonObject]:
    """Return a page from each server in `cursors`, or the first from every server. One that fails gives no entries."""
    readers = upstream.readers(view)
    if cursors is None:
        cursors = dict.fromkeys(readers)
    wanted = {server: cursors[server] for server in readers if server in cursors}
    requests = (
        upstream.request(view, readers[server], method, {"cursor": cursor} if cursor else {})
        for server, cursor in wanted.items()
    )
    return dict(zip(wanted, await asyncio.gather(*requests), strict=True))


def _decode_cursor(cursor: str) -> _Cursors:
    try:
        cursors = jsonrpc.decode(base64.urlsafe_b64decode(cursor))
    except ValueError:
        cursors = None
    if not isinstance(cursors, dict) or not all(isinstance(each, str) for each in cursors.values()):
        raise RpcError(INVALID_PARAMS, "The cursor is not one that the gateway gave. List again from the start.")
    return cursors


def _contents(result: Result, uri: str, server: str | None) -> list[JsonObject]:
    """With `server`, each URI is qualified. Middleware may have replaced the blocks with any others."""
    contents = []
    for block in raw_content(result):
        if isinstance(block, str) or block.type != "resource":
            contents.append({"uri": uri, "text": block_text(block)})
        else:
            content = model_json(block.resource)
            contents.append(content | {"uri": qualify_uri(server, content["uri"])})
    return contents
