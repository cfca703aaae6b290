"""Tells a client when its own lists change. A change that its view cannot see makes no notice."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress

from mcp.shared.exceptions import MCPError
from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY
from mcp_types import INVALID_PARAMS

from skillrack.serve import prompts, wire
from skillrack.serve.exchange import Exchange
from skillrack.serve.wire import Json
from skillrack.types.events import CatalogChanged, Event
from skillrack.types.tool import Tool
from skillrack.view import View, scope_of

LISTEN = "subscriptions/listen"
_LISTS = ("tools", "prompts", "resources")


def listen(exchange: Exchange) -> AsyncGenerator[Json]:
    """The stream that answers `subscriptions/listen`. Raises MCPError."""
    wanted = exchange.params.get("notifications")
    if not isinstance(wanted, dict):
        raise MCPError(INVALID_PARAMS, '"notifications" must be an object, such as {"toolsListChanged": true}.')
    lists = [each for each in _LISTS if wanted.get(f"{each}ListChanged") is True]
    label = {"_meta": {SUBSCRIPTION_ID_META_KEY: exchange.id}}
    honoured = {"notifications": {f"{each}ListChanged": True for each in lists}}
    first = wire.notification("notifications/subscriptions/acknowledged", honoured | label)
    return notices(exchange.view, lists, label, first)


async def notices(
    view: View, lists: Iterable[str] = _LISTS, params: Json | None = None, first: Json | None = None
) -> AsyncGenerator[Json]:
    """Never ends by itself. `first` is given once no change can be missed."""
    loop, stirred = asyncio.get_running_loop(), asyncio.Event()
    edited: set[str] = set()

    def note(event: CatalogChanged) -> None:
        edited.update(event.changed)
        stirred.set()

    def hear(event: Event) -> None:
        # Events come on the registry's loop, which may be another.
        if isinstance(event, CatalogChanged):
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(note, event)

    unsubscribe = scope_of(view).state.subscribers.add(hear)
    try:
        known = {each: _listed(view, each) for each in lists}
        if first:
            yield first
        while await stirred.wait():
            stirred.clear()
            names = edited.copy()
            edited.clear()
            for each, before in known.items():
                now = known[each] = _listed(view, each)
                # An edit to a skill's body leaves its definition as it was.
                if now != before or any(tool.name in names for tool in now):
                    yield wire.notification(f"notifications/{each}/list_changed", params or {})
    finally:
        unsubscribe()


def _listed(view: View, which: str) -> tuple[Tool, ...]:
    if which == "tools":
        return view.tools()
    return tuple(prompts.skills(prompts.for_user(view) if which == "prompts" else view.view(compact=False)))
