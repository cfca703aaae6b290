"""One request of an MCP client, and what its requests share. Both are the same on every transport."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import InboundLadderRejection, classify_inbound_request
from mcp_types import DEFAULT_NEGOTIATED_VERSION, INVALID_PARAMS, PROTOCOL_VERSION_META_KEY, RequestId
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from skillrack.runtime.threads import resolve_future
from skillrack.serve import wire
from skillrack.serve.wire import Json
from skillrack.types.call import Question
from skillrack.types.context import Context
from skillrack.view import View

Send = Callable[[Json], Awaitable[None]]
ASKER: ContextVar[Callable[[Question], Awaitable[Any]]] = ContextVar("skillrack_asker")
"""Puts a question to the client whose call is running."""

MODES = ("form", "url")


class Terms(NamedTuple):
    """What a client has said of itself: in the handshake, or from 2026 on in each request."""

    version: str = DEFAULT_NEGOTIATED_VERSION
    modes: tuple[str, ...] = ()
    """The kinds of question that it can put to its user."""

    @classmethod
    def of(cls, version: str, capabilities: Any) -> "Terms":
        elicitation = capabilities.get("elicitation") if isinstance(capabilities, dict) else None
        if not isinstance(elicitation, dict):
            return cls(version)
        # Before there were modes, every question was a form.
        return cls(version, tuple(mode for mode in MODES if mode in elicitation) or ("form",))

    @classmethod
    def of_envelope(cls, message: Json, headers: Mapping[str, str] | None = None) -> "Terms":
        """Raises MCPError."""
        route = classify_inbound_request(message, headers=headers)
        if isinstance(route, InboundLadderRejection):
            raise MCPError(route.code, route.message, route.data)
        return cls.of(route.protocol_version, route.client_capabilities)

    @classmethod
    def of_handshake(cls, request: Json, response: Json | None) -> "Terms | None":
        """None unless this is a handshake that has succeeded."""
        if request["method"] != "initialize" or not response or "result" not in response:
            return None
        return cls.of(response["result"]["protocolVersion"], request["params"]["capabilities"])

    @property
    def stateless(self) -> bool:
        return self.version in MODERN_PROTOCOL_VERSIONS


def has_envelope(message: Json) -> bool:
    match message:
        case {"params": {"_meta": dict(meta)}}:
            return PROTOCOL_VERSION_META_KEY in meta and message["method"] != "initialize"
    return False


class Peer:
    """One client: its running requests, and our requests that it has yet to answer."""

    def __init__(self) -> None:
        self.running: dict[RequestId, Exchange] = {}
        self._awaited: dict[RequestId, asyncio.Future[Any]] = {}
        # One object for each client: by that the core knows whose calls may be given one another's questions.
        self.elicit = partial(_ask)

    def hear(self, message: Json) -> None:
        """Take a notification or a response."""
        match message:
            case {"method": "notifications/cancelled", "params": {"requestId": int(id) | str(id)}}:
                if exchange := self.running.get(id):
                    exchange.cancel()
            case {"id": str(id)} if id in self._awaited:
                resolve_future(self._awaited[id], message.get("result"))

    async def request(self, exchange: "Exchange", method: str, params: Json) -> Any:
        """The client's result, or None if it answers with an error."""
        if exchange.send is None:
            return None
        # Random, so that an answer which strays to another replica or request finds nobody.
        id = secrets.token_hex(12)
        answer = self._awaited[id] = asyncio.get_running_loop().create_future()
        try:
            await exchange.send({"id": id} | wire.notification(method, params))
            return await answer
        finally:
            del self._awaited[id]
            if answer.cancelled():
                await exchange.notify("notifications/cancelled", {"requestId": id})


async def _ask(question: Question) -> Any:
    return await ASKER.get()(question)


@dataclass(slots=True)
class Exchange:
    message: Json
    terms: Terms
    view: View
    peer: Peer
    send: Send | None
    """For what goes ahead of the response. None if the client cannot take that, or has its response."""
    context: Context = field(default_factory=Context)
    repeated: bool = False
    """A proxy has sent it before, to a replica that may have acted on it."""
    scope: asyncio.Timeout | None = None

    @property
    def id(self) -> RequestId:
        id: RequestId = self.message["id"]
        return id

    @property
    def params(self) -> Json:
        params = self.message.get("params")
        if params is not None and type(params) is not dict:
            raise MCPError(INVALID_PARAMS, '"params" must be an object.')
        return params or {}

    @property
    def progress_token(self) -> RequestId | None:
        meta = self.params.get("_meta")
        token = meta.get("progressToken") if type(meta) is dict else None
        return token if wire.is_id(token) else None

    def cancel(self) -> None:
        if self.scope and not self.scope.expired():
            self.scope.reschedule(0)

    async def notify(self, method: str, params: Json) -> None:
        if self.send:
            await self.send(wire.notification(method, params))

    async def progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        if (token := self.progress_token) is not None:
            report = {"progressToken": token, "progress": progress, "total": total, "message": message}
            await self.notify("notifications/progress", {key: v for key, v in report.items() if v is not None})
