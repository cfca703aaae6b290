"""The SDK's server, which answers the handshake, prompts and the Skills extension, one request at a time."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import anyio
from mcp.server import NotificationOptions, Server, ServerRequestContext, apply_extensions
from mcp.server.connection import Connection
from mcp.server.runner import ServerRunner
from mcp.shared.exceptions import NoBackChannelError
from mcp.shared.transport_context import TransportContext
from mcp_types import (
    DiscoverResult,
    GetPromptRequestParams,
    ListResourceTemplatesResult,
    RequestParams,
    ToolsCapability,
)
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from skillrack.serve import prompts, skills
from skillrack.serve.calls import Calls
from skillrack.serve.exchange import Exchange
from skillrack.serve.wire import Json
from skillrack.types.version import __version__


class Sdk:
    def __init__(self, calls: Calls) -> None:
        self._server: Server[Any] = Server(
            "skillrack",
            version=__version__,
            on_list_prompts=prompts.listing,
            on_completion=prompts.complete,
            on_list_resources=skills.resources,
            on_list_resource_templates=_no_templates,
            on_read_resource=skills.read,
        )
        self._server.add_request_handler("prompts/get", GetPromptRequestParams, partial(prompts.get, calls))
        self._server.add_request_handler("server/discover", RequestParams, self._discover)
        apply_extensions(self._server, [skills.extension()])
        changing = NotificationOptions(prompts_changed=True, resources_changed=True)
        self._greeting = self._server.create_initialization_options(changing)
        self._greeting.capabilities.tools = ToolsCapability(list_changed=True)
        self.identity = self._server.server_info_stamp

    async def answer(self, exchange: Exchange) -> Json:
        """Handlers find `exchange` as their lifespan context."""
        connection = Connection.from_envelope(exchange.terms.version, None, None)
        runner = ServerRunner(self._server, connection, exchange, init_options=self._greeting)
        return await runner.on_request(_Dispatch(exchange), exchange.message["method"], exchange.params)

    async def _discover(self, context: ServerRequestContext[Exchange], _: object) -> DiscoverResult:
        return DiscoverResult(
            supported_versions=list(MODERN_PROTOCOL_VERSIONS), capabilities=self._greeting.capabilities
        )


async def _no_templates(context: ServerRequestContext[Exchange], _: object) -> ListResourceTemplatesResult:
    return ListResourceTemplatesResult(resource_templates=[])


class _Dispatch:
    """An exchange as the SDK's DispatchContext."""

    transport = TransportContext(kind="skillrack", can_send_request=False)
    can_send_request = False
    message_metadata = None

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self.request_id = exchange.id
        self.cancel_requested = anyio.Event()

    async def send_raw_request(self, method: str, params: Mapping[str, Any] | None, opts: object = None) -> Json:
        raise NoBackChannelError(method)

    async def notify(self, method: str, params: Mapping[str, Any] | None, opts: object = None) -> None:
        await self._exchange.notify(method, dict(params or {}))

    async def progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        await self._exchange.progress(progress, total, message)
