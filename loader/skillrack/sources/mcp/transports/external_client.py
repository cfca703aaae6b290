"""An `mcp.Client` that the host built, as a server. It keeps its own transport, auth, callbacks and middleware."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from mcp_types import ElicitRequestParams, ElicitResult, Request
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.alias_generators import to_snake

from skillrack.model.result import model_json
from skillrack.sources.mcp.handshake import ServerInfo
from skillrack.sources.mcp.protocol import elicitation, requests, trace
from skillrack.sources.mcp.protocol.errors import RpcError
from skillrack.sources.mcp.protocol.versions import MODERN_VERSION
from skillrack.sources.mcp.session import Session
from skillrack.sources.mcp.supervisor import Connect
from skillrack.sources.mcp.transport_base import ConnectionLostError, MessageHandler, NotSentError, Transport
from skillrack.support.errors import DiagnosticError, ToolError, sdk_problem
from skillrack.support.jsondata import JsonObject
from skillrack.support.threads import resolve_future

if problem := sdk_problem("mcp.Client"):
    raise DiagnosticError("server_sdk_too_old", *problem)

import anyio
from mcp import Client
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError
from mcp.shared.subscriptions import event_to_notification

# The time that a client gets to end its session, or its server's process.
_STOP_SECONDS = 5.0
_CLOSED_BY_HOST = "the host has closed its client"
_CHANGES = ("notifications/tools/", "notifications/prompts/", "notifications/resources/")
_JSON_OBJECT: TypeAdapter[Any] = TypeAdapter(JsonObject)

# The SDK calls back with the context variables of the request on whose stream a question arrived.
_CURRENT_PARAMS: ContextVar[JsonObject | None] = ContextVar("skillrack_request_params", default=None)


def connector(client: object, new_session: Callable[[], Session]) -> Connect:
    """A client that is already entered stays the host's to close. For any other, each connection enters a copy.

    Raises:
        DiagnosticError: `client` is not an `mcp.Client`.
    """
    if not isinstance(client, Client):
        message = f"its entry is a {type(client).__module__}.{type(client).__name__}."
        raise DiagnosticError("server_invalid", message, "Give an mcp.Client, or a command or a url.")
    return partial(_connect, client, _is_entered(client), new_session)


async def _connect(client: Client, entered: bool, new_session: Callable[[], Session], stack: AsyncExitStack) -> Session:
    session = new_session()
    transport = _ClientTransport(client, session)
    stack.push_async_callback(transport.stop)
    if not entered:
        await transport.enter_copy()
    client = transport.client
    if not _is_entered(client):
        raise ConnectionLostError(_CLOSED_BY_HOST)
    result = {"capabilities": model_json(client.server_capabilities), "instructions": client.instructions}
    version = client.protocol_version
    await session.attach(transport, ServerInfo(version, result, modern=version == MODERN_VERSION))
    return session


def _is_entered(client: Client) -> bool:
    with suppress(RuntimeError):
        return client.session is not None
    return False


class _ClientTransport(Transport):
    def __init__(self, client: Client, handler: MessageHandler) -> None:
        self.client = client
        self.closed = asyncio.Future()
        self._handler = handler
        self._host_message_handler = client.message_handler
        self._scope = anyio.CancelScope()
        self._holder: asyncio.Task[None] | None = None

    async def enter_copy(self) -> None:
        """Replace `client` with a copy that stays entered until `stop`."""
        opened: asyncio.Future[Exception | None] = asyncio.Future()
        # The client gets a task of its own, because it cancels the task that entered it when it fails.
        self._holder = asyncio.create_task(self._hold_open(opened))
        if error := await opened:
            raise error

    async def stop(self) -> None:
        self._close("it was stopped")
        if self._holder:
            self._scope.cancel()
            await asyncio.wait([self._holder], timeout=_STOP_SECONDS)

    async def _hold_open(self, opened: asyncio.Future[Exception | None]) -> None:
        failure: Exception = ConnectionLostError("it closed the connection")
        try:
            self.client = replace(
                self.client,
                message_handler=self._on_message,
                elicitation_callback=self.client.elicitation_callback or self._on_question,
                # The checkpoint checks results itself, and faster.
                validate_tool_results=False,
            )
            with self._scope:
                async with self.client:
                    resolve_future(opened, None)
                    await anyio.sleep_forever()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            # No masker knows this client's secrets, so the text of an unknown error is not repeated.
            failure = ConnectionLostError(f"its client failed with {type(error).__name__}")
            if isinstance(error, MCPError):
                failure = RpcError(error.code, error.message, error.data)
        finally:
            resolve_future(opened, failure)
            self._close(str(failure).rstrip("."))

    def _close(self, reason: str) -> ConnectionLostError:
        resolve_future(self.closed, reason)
        return ConnectionLostError(self.closed.result())

    async def request(self, method: str, params: JsonObject) -> JsonObject:
        if not _is_entered(self.client):
            self._close(_CLOSED_BY_HOST)
        if self.closed.done():
            raise NotSentError(self.closed.result())
        token = _CURRENT_PARAMS.set(params)
        try:
            return await self._send(method, params)
        except SessionNotFoundError:
            # This is no NotSentError, because the client may have made several round trips for this request.
            raise self._close("it has forgotten our session") from None
        except ConnectionClosedError:
            raise self._close("it closed the connection") from None
        except RequestTimeoutError:
            raise ToolError("timeout", "The host's client timed out. The outcome is unknown.") from None
        except MCPError as error:
            raise RpcError(error.code, error.message, error.data) from None
        except ValidationError as error:
            raise ToolError("invalid_output", "The server's response does not fit the protocol.") from error
        finally:
            _CURRENT_PARAMS.reset(token)

    async def _send(self, method: str, params: JsonObject) -> JsonObject:
        """Uses the client's own method where that does more than send the request."""
        progress_token = requests.progress_token(params)

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            if progress_token is not None:
                report = requests.progress_params(progress_token, progress, total, message)
                self._handler.handle_notification(requests.PROGRESS, report)

        if method == "subscriptions/listen":
            return await self._listen(params["notifications"])
        if method == "tools/list":
            return model_json(await self.client.list_tools(cursor=params.get("cursor"), cache_mode="refresh"))
        # The client writes its own envelope and progress token.
        meta: Any = trace.extract(params.get("_meta")) or None
        if method == "tools/call":
            result = await self.client.call_tool(params["name"], params["arguments"], None, on_progress, meta=meta)
            return model_json(result)
        if method == "prompts/get":
            return model_json(await self.client.get_prompt(params["name"], params["arguments"], meta=meta))
        if method == "resources/read":
            return model_json(await self.client.read_resource(params["uri"], meta=meta, cache_mode="refresh"))
        request = Request[Any, str](method=method, params=params | {"_meta": meta or {}})
        raw: JsonObject = await self.client.session.send_request(request, _JSON_OBJECT, progress_callback=on_progress)
        return raw

    async def _listen(self, wanted: JsonObject) -> JsonObject:
        with suppress(SubscriptionLost, TimeoutError):
            async with self.client.listen(**{to_snake(key): value for key, value in wanted.items()}) as changes:
                acknowledgement = {"notifications": model_json(changes.honored)}
                self._handler.handle_notification("notifications/subscriptions/acknowledged", acknowledgement)
                async for event in changes:
                    self._pass_on(event_to_notification(event, {}))
        return {}

    def _pass_on(self, notification: BaseModel) -> None:
        message = model_json(notification)
        self._handler.handle_notification(message["method"], message.get("params", {}))

    async def _on_message(self, message: Any) -> None:
        if getattr(message, "method", "").startswith(_CHANGES):
            self._pass_on(message)
        if self._host_message_handler:
            await self._host_message_handler(message)

    async def _on_question(self, context: Any, params: ElicitRequestParams) -> ElicitResult:
        result = await self._handler.handle_request(elicitation.METHOD, model_json(params), _CURRENT_PARAMS.get())
        return ElicitResult.model_validate(result)
