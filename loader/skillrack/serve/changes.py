"""Notifies a client when its own lists change. A change that its view cannot see causes no notification."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress

from skillrack.protocol import jsonrpc
from skillrack.serve import prompts
from skillrack.serve.request import ClientRequest
from skillrack.types.events import CatalogChanged, Event
from skillrack.types.jsondata import JsonObject
from skillrack.types.tool import Tool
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
    params = {"_meta": {"io.modelcontextprotocol/subscriptionId": request.id}}
    granted = {"notifications": {f"{each}ListChanged": True for each in lists}}
    acknowledgement = jsonrpc.notification("notifications/subscriptions/acknowledged", granted | params)
    return notifications(request.view, lists, params, acknowledgement)


async def notifications(
    view: View, lists: Iterable[str] = _LISTS, params: JsonObject | None = None, first: JsonObject | None = None
) -> AsyncGenerator[JsonObject]:
    """Yield a notification for each change, without end. `first` is yielded once no change can be missed."""
    loop = asyncio.get_running_loop()
    catalog_changed = asyncio.Event()
    edited_names: set[str] = set()

    def record(event: CatalogChanged) -> None:
        edited_names.update(event.changed)
        catalog_changed.set()

    def on_event(event: Event) -> None:
        # Events arrive on the registry's loop, which may not be this one.
        if isinstance(event, CatalogChanged):
            with suppress(RuntimeError):  # This loop has closed.
                loop.call_soon_threadsafe(record, event)

    unsubscribe = scope_of(view).subscribe(on_event)
    try:
        known = {each: _listed(view, each) for each in lists}
        if first:
            yield first
        while await catalog_changed.wait():
            catalog_changed.clear()
            edited = edited_names.copy()
            edited_names.clear()
            for each, before in known.items():
                now = known[each] = _listed(view, each)
                # An edit to a skill's body leaves its definition unchanged.
                if now != before or any(tool.name in edited for tool in now):
                    yield jsonrpc.notification(f"notifications/{each}/list_changed", params or {})
    finally:
        unsubscribe()


def _listed(view: View, list_name: str) -> tuple[Tool, ...]:
    if list_name == "tools":
        return view.tools()
    return tuple(prompts.skills_in(prompts.user_view(view) if list_name == "prompts" else view))
