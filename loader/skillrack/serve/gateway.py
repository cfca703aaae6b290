"""Answers one MCP request, whatever carried it."""

import asyncio
import logging
from contextlib import aclosing
from functools import partial

from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS, INVALID_REQUEST, SERVER_INFO_META_KEY
from pydantic import ValidationError

from skillrack.serve import changes, tools, wire
from skillrack.serve.calls import Calls
from skillrack.serve.exchange import Exchange, Terms
from skillrack.serve.listings import Listings
from skillrack.serve.sdk import Sdk
from skillrack.serve.wire import Json
from skillrack.types.result import Result
from skillrack.types.tool import Tool

log = logging.getLogger("skillrack")

_MOST_REQUESTS = 10_000
# A listing depends on who asks, and may change at any time.
_UNCACHED = {"ttlMs": 0, "cacheScope": "private"}


class Gateway:
    def __init__(self, secret: str | None = None) -> None:
        self._calls = Calls(secret)
        self._sdk = Sdk(self._calls)
        self._listings = Listings()

    async def answer(self, exchange: Exchange) -> Json | None:
        """The response, or None for a request that was cancelled."""
        id, running = exchange.id, exchange.peer.running
        if id in running:
            return wire.failure(id, MCPError(INVALID_REQUEST, "A request with this id is still running."))
        if len(running) >= _MOST_REQUESTS:
            return wire.failure(id, MCPError(INTERNAL_ERROR, f"The limit of {_MOST_REQUESTS:,} requests is reached."))
        running[id] = exchange
        # A timeout with no deadline: moving it cancels this block, and not the host's task around it.
        scope = exchange.scope = asyncio.Timeout(None)
        try:
            async with scope:
                return {"jsonrpc": "2.0", "id": id, "result": await self._result(exchange)}
        except Exception as error:
            return None if scope.expired() else wire.failure(id, _explained(error))
        finally:
            exchange.scope = exchange.send = None
            del running[id]

    async def _result(self, exchange: Exchange) -> Json | bytes:
        method, terms = exchange.message["method"], exchange.terms
        if method == "tools/call":
            return self._stamped(await self._call(exchange), terms)
        if method == "tools/list":
            return self._listings.of(exchange.view, exchange.context.roles, terms.stateless, partial(self._list, terms))
        if method == changes.LISTEN and terms.stateless:
            return await _listen(exchange)
        return await self._sdk.answer(exchange)

    def _stamped(self, result: Json, terms: Terms) -> Json:
        if terms.stateless:
            result.setdefault("resultType", "complete")
            result.setdefault("_meta", {})[SERVER_INFO_META_KEY] = self._sdk.identity
        return result

    def _list(self, terms: Terms, listed: tuple[Tool, ...]) -> Json:
        result: Json = {"tools": [tools.definition(tool, terms) for tool in listed]}
        return self._stamped(result | _UNCACHED, terms) if terms.stateless else result

    async def _call(self, exchange: Exchange) -> Json:
        params, view = exchange.params, exchange.view
        name, arguments = params.get("name"), params.get("arguments")
        if type(name) is not str or not (arguments is None or type(arguments) is dict):
            raise MCPError(INVALID_PARAMS, 'tools/call takes "name", a string, and "arguments", an object.')
        tool = view.get(name)
        result = await self._calls.run(exchange, view, name, arguments)
        return tools.outcome(result, tool, exchange.terms) if isinstance(result, Result) else result


async def _listen(exchange: Exchange) -> Json:
    """Runs until it is cancelled."""
    async with aclosing(changes.listen(exchange)) as notices:
        async for notice in notices:
            await exchange.notify(notice["method"], notice["params"])
    return {}


def _explained(error: Exception) -> MCPError:
    if isinstance(error, MCPError):
        return error
    if isinstance(error, ValidationError):
        faults = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:10])
        return MCPError(INVALID_PARAMS, f"The request is not valid: {faults}.")
    log.error("A request failed.", exc_info=error)
    return MCPError(INTERNAL_ERROR, f"The gateway failed with {type(error).__name__}. Its log says more.")
