"""An `mcp.Client` that the host built, as a server. It keeps its own transport, auth, callbacks and middleware."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import anyio
from mcp import Client
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError
from mcp_types import ElicitRequestParams, ElicitResult, ToolListChangedNotification
from pydantic import BaseModel, ValidationError

from skillrack.protocol import requests
from skillrack.protocol.errors import RpcError
from skillrack.protocol.versions import MODERN_VERSION
from skillrack.sources.mcp.connection import ConnectionLostError, NotSentError
from skillrack.sources.mcp.session import Session
from skillrack.sources.mcp.transports.sdk_connection import SdkConnection
from skillrack.types.diagnostic import DiagnosticError
from skillrack.types.errors import ToolError
from skillrack.types.jsondata import JsonObject

# The SDK calls back with the context variables of the request on whose stream a question arrived.
_CURRENT_PARAMS: ContextVar[JsonObject | None] = ContextVar("skillrack_request_params", default=None)


class ExternalClientConnector:
    """One that is entered already stays the host's to close. Of any other, each connection enters a copy."""

    def __init__(self, client: object, new_session: Callable[[], Session]) -> None:
        if not isinstance(client, Client):
            message = f"its entry is a {type(client).__module__}.{type(client).__name__}."
            raise DiagnosticError("server_invalid", message, "Give an mcp.Client, or a command or a url.")
        self._client, self._new_session, self._entered = client, new_session, _is_entered(client)

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Session]:
        session = self._new_session()
        channel = session.transport = _ClientChannel(self._client, session, entered=self._entered)
        async with channel.running():
            try:
                session.protocol_version = channel.client.protocol_version
                tools = channel.client.server_capabilities.tools
                if session.protocol_version == MODERN_VERSION and tools and tools.list_changed:
                    await session.follow_changes()
                yield session
            finally:
                session.close()


def _is_entered(client: Client) -> bool:
    with suppress(RuntimeError):
        return client.session is not None
    return False


class _ClientChannel(SdkConnection):
    def __init__(self, client: Client, session: Session, *, entered: bool) -> None:
        super().__init__()
        self.client, self._session, self._entered = client, session, entered
        self._their_handler = client.message_handler

    async def _run(self) -> None:
        if self._entered:
            if _is_entered(self.client):
                self.started()
                await anyio.sleep_forever()
            raise ConnectionLostError("the host has closed its client")
        answerer = self.client.elicitation_callback or self._answer
        # The checkpoint checks results itself, and faster.
        self.client = replace(
            self.client, message_handler=self._heard, elicitation_callback=answerer, validate_tool_results=False
        )
        async with self.client:
            self.started()
            await anyio.sleep_forever()

    def _explain(self, error: Exception) -> Exception:
        # No masker knows this client's secrets, so the text of an unknown error is not repeated.
        if isinstance(error, MCPError):
            return RpcError(error.code, error.message, error.data)
        if isinstance(error, ConnectionLostError):
            return error
        return ConnectionLostError(f"its client failed with {type(error).__name__}")

    async def _heard(self, message: Any) -> None:
        if isinstance(message, ToolListChangedNotification):
            self._session.outdated()
        if self._their_handler:
            await self._their_handler(message)

    async def _answer(self, context: Any, params: ElicitRequestParams) -> ElicitResult:
        return ElicitResult.model_validate(
            await self._session.handle_request("elicitation/create", _raw(params), _CURRENT_PARAMS.get())
        )

    async def request(self, method: str, params: JsonObject) -> JsonObject:
        if not _is_entered(self.client):
            self.lose(ConnectionLostError("the host has closed its client"))
        if self.closed.done():
            raise NotSentError(self.closed.result())
        try:
            if method == "tools/call":
                return await self._call_tool(params)
            if method == "tools/list":
                return _raw(await self.client.list_tools(cursor=params.get("cursor"), cache_mode="refresh"))
            return await self._listen()
        except SessionNotFoundError:
            self.lose(ConnectionLostError("it has forgotten our session"))
            # The client may have made several rounds of it already.
            raise ConnectionLostError(self.closed.result()) from None
        except ConnectionClosedError:
            self.lose(ConnectionLostError("it closed the connection"))
            raise ConnectionLostError(self.closed.result()) from None
        except RequestTimeoutError:
            raise ToolError("timeout", "The host's client timed out. The outcome is unknown.") from None
        except MCPError as error:
            raise self._explain(error) from None
        except ValidationError as error:
            raise ToolError("invalid_output", "The server's answer does not fit the protocol.") from error

    async def notify(self, method: str, params: JsonObject) -> None:
        """The client has made the handshake itself, and the session sends no other notification."""

    async def _call_tool(self, params: JsonObject) -> JsonObject:
        token = params["_meta"]["progressToken"]

        async def report(progress: float, total: float | None, message: str | None) -> None:
            report = requests.progress_params(token, progress, total, message)
            self._session.handle_notification(requests.PROGRESS, report)

        outer = _CURRENT_PARAMS.set(params)
        try:
            return _raw(await self.client.call_tool(params["name"], params["arguments"], None, report))
        finally:
            _CURRENT_PARAMS.reset(outer)

    async def _listen(self) -> JsonObject:
        with suppress(SubscriptionLost, TimeoutError):
            async with self.client.listen(tools_list_changed=True) as changes:
                self._session.stream_opened()
                async for _ in changes:
                    self._session.outdated()
        return {}


def _raw(model: BaseModel) -> JsonObject:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)
