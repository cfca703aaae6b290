"""Notifies a client when its own lists, or resources that it has subscribed to, change.

A change that its view cannot see causes no notification.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Sequence
from contextlib import ExitStack, aclosing, closing, contextmanager, suppress

from skillrack.model.events import CatalogChanged, Event
from skillrack.model.tool import Tool
from skillrack.serve import prompts, resources, skills, upstream
from skillrack.serve.request import MAX_PARAM_CHARS, ClientRequest, gather_gradually
from skillrack.serve.upstream import MAX_SUBSCRIPTIONS, ResourceSubscriptions
from skillrack.sources.mcp.protocol import jsonrpc
from skillrack.support.jsondata import JsonObject
from skillrack.view import View, scope_of

LISTEN = "subscriptions/listen"
_LISTS = ("tools", "prompts", "resources")


async def listen(request: ClientRequest) -> JsonObject:
    """Send the notifications of a subscription until the request is cancelled."""
    async with aclosing(subscription(request)) as stream:
        async for notification in stream:
            await request.notify(notification)
    return {}


def subscription(request: ClientRequest) -> AsyncGenerator[JsonObject]:
    """Return the notifications that answer `subscriptions/listen`. Raises RpcError."""
    wanted = request.param("notifications", dict)
    lists = [each for each in _LISTS if wanted.get(f"{each}ListChanged") is True]
    uris = wanted.get("resourceSubscriptions")
    uris = [uri for uri in uris if isinstance(uri, str) and len(uri) <= MAX_PARAM_CHARS] if type(uris) is list else []
    return _subscription(request, lists, list(dict.fromkeys(uris))[:MAX_SUBSCRIPTIONS])


async def _subscription(request: ClientRequest, lists: list[str], uris: list[str]) -> AsyncGenerator[JsonObject]:
    view = request.view
    found = await resources.find(view, *uris)
    granted: JsonObject = {f"{each}ListChanged": True for each in lists}
    params = {"_meta": {"io.modelcontextprotocol/subscriptionId": request.id}}
    with closing(ResourceSubscriptions()) as subscriptions:
        results = await gather_gradually(lambda uri: subscriptions.add(view, uri, *found[uri]), found)
        if subscribed := [uri for uri, result in zip(found, results, strict=True) if not result.error]:
            granted["resourceSubscriptions"] = subscribed
        with watching(view, subscriptions, lists, params) as notifications:
            yield jsonrpc.notification("notifications/subscriptions/acknowledged", {"notifications": granted} | params)
            async for notification in notifications:
                yield notification


@contextmanager
def watching(
    view: View, subscriptions: ResourceSubscriptions, lists: Iterable[str] = _LISTS, params: JsonObject | None = None
) -> Iterator[AsyncIterator[JsonObject]]:
    """Yield an endless stream, which has a notification with `params` for each change since the block began."""
    loop = asyncio.get_running_loop()
    wakeup = asyncio.Event()
    edited_names: set[str] = set()

    def on_event(event: Event) -> None:
        # Events arrive on the registry's loop, which may not be this one.
        if isinstance(event, CatalogChanged):
            with suppress(RuntimeError):  # This loop has closed.
                loop.call_soon_threadsafe(edited_names.update, event.changed)
                loop.call_soon_threadsafe(wakeup.set)

    async def notifications(known: dict[str, Sequence[Tool]]) -> AsyncIterator[JsonObject]:
        while await wakeup.wait():
            wakeup.clear()
            for uri in subscriptions.take_updates():
                yield jsonrpc.notification("notifications/resources/updated", {"uri": uri} | (params or {}))
            edited = edited_names.copy()
            edited_names.clear()
            for each, before in known.items():
                now = known[each] = _listed(view, each)
                if now != before or (edited and any(_is_edited(view, each, tool, edited) for tool in now)):
                    yield jsonrpc.notification(f"notifications/{each}/list_changed", params or {})

    with ExitStack() as stack:
        stack.callback(scope_of(view).subscribe(on_event))
        stack.enter_context(subscriptions.streaming(wakeup))
        yield notifications({each: _listed(view, each) for each in lists})


def _listed(view: View, list_name: str) -> Sequence[Tool]:
    if list_name == "resources":
        return [*skills.skills_in(view), *(reader.tool for reader in upstream.readers(view).values())]
    return view.tools() if list_name == "tools" else prompts.prompts_in(view)


def _is_edited(view: View, list_name: str, tool: Tool, edited: set[str]) -> bool:
    """A skill's body, or the resources behind a reader, can change while the definition stays the same."""
    binding = scope_of(view).binding_of(tool.name) if tool.name in edited else None
    return binding is not None and (list_name == "resources" or not binding.server.is_resource_reader)
