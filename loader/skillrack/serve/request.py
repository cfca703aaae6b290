"""An MCP client on any transport: what it has declared, its session and requests, and the keys that identify it."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import InitVar, dataclass, fields
from functools import cached_property, lru_cache
from hashlib import sha256
from typing import Any, NamedTuple, TypeVar

from skillrack.core.policy.layers import ViewPolicies
from skillrack.model.call import Question
from skillrack.model.context import user_key
from skillrack.model.policy import Policy
from skillrack.serve.upstream import ResourceSubscriptions
from skillrack.sources.mcp.protocol import elicitation, jsonrpc, requests, versions
from skillrack.sources.mcp.protocol.errors import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    RESOURCE_NOT_FOUND,
    UNSUPPORTED_VERSION,
    RpcError,
)
from skillrack.sources.mcp.protocol.jsonrpc import RequestId
from skillrack.support import jsondata
from skillrack.support.cancel_scope import CancelScope
from skillrack.support.errors import ToolError
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import shorten
from skillrack.support.version import __version__
from skillrack.view import View, scope_of

SERVER_INFO = {"name": "skillrack", "version": __version__}

T = TypeVar("T")
SendMessage = Callable[[JsonObject], Awaitable[None]]

CURRENT_ELICIT: ContextVar[Callable[[Question], Awaitable[Any]]] = ContextVar("skillrack_elicit")
"""Passes a server's question on to the request whose call is running."""

_TYPE_NAMES: dict[type, str] = {str: "a string", dict: "an object"}

_MAX_POLICY_DIGESTS = 256

# It is the number of values, and not the size, that decides the time and memory which a message takes.
MAX_MESSAGE_VALUES = 100_000
TOO_MANY_VALUES = f"The message exceeds the limit of {MAX_MESSAGE_VALUES:,} JSON values. Send large data as text."
# An id is repeated in every notification about its request.
MAX_ID_CHARS = 1000
# Names, URIs and cursors are compared, kept, and quoted in errors.
MAX_PARAM_CHARS = 16 * 1024


class ClientCapabilities(NamedTuple):
    """What a client has declared: in the handshake, or from 2026 on in each request."""

    version: str = versions.DEFAULT_VERSION
    elicitation_modes: tuple[str, ...] = ()

    @classmethod
    def from_handshake(cls, params: JsonObject) -> "ClientCapabilities":
        """Read the params of `initialize`. A version that we do not know is answered with our latest."""
        version = params.get("protocolVersion")
        if version not in versions.HANDSHAKE_VERSIONS:
            version = versions.HANDSHAKE_VERSIONS[-1]
        return cls(version, elicitation.supported_modes(params.get("capabilities")))

    @classmethod
    def from_envelope(cls, params: JsonObject) -> "ClientCapabilities":
        """Read the params of a request for which `is_modern_request` holds. Raises RpcError."""
        version = params["_meta"][versions.VERSION_KEY]
        capabilities = params["_meta"].get(versions.CLIENT_CAPABILITIES_KEY)
        if type(version) is not str or type(capabilities) is not dict:
            needed = f'"{versions.VERSION_KEY}", a string, and "{versions.CLIENT_CAPABILITIES_KEY}", an object'
            raise RpcError(INVALID_PARAMS, f'"_meta" must have {needed}.')
        if version != versions.MODERN_VERSION:
            message = f"Protocol version {shorten(version)!r} is not supported. Use {versions.MODERN_VERSION}."
            raise RpcError(UNSUPPORTED_VERSION, message, {"supported": [versions.MODERN_VERSION], "requested": version})
        return cls(version, elicitation.supported_modes(capabilities))

    @property
    def modern(self) -> bool:
        return self.version == versions.MODERN_VERSION


def has_too_many_values(raw: bytes) -> bool:
    return jsonrpc.has_more_values(raw, MAX_MESSAGE_VALUES)


def is_handshake(message: JsonObject) -> bool:
    """Whether a request opens a session. A modern request for `initialize` names a method that no longer exists."""
    if message["method"] != "initialize":
        return False
    return not versions.has_envelope(message.get("params")) or "protocolVersion" in message["params"]


def is_modern_request(message: JsonObject) -> bool:
    return versions.has_envelope(message.get("params")) and not is_handshake(message)


def add_modern_fields(result: JsonObject, *, cacheable: bool) -> JsonObject:
    """Add what a result must have from 2026 on, in place."""
    result.setdefault("resultType", "complete")
    result.setdefault("_meta", {})["io.modelcontextprotocol/serverInfo"] = SERVER_INFO
    if cacheable:
        # What the gateway lists depends on who asks, and may change at any time.
        result.update(ttlMs=0, cacheScope="private")
    return result


@dataclass(frozen=True)
class _ElicitHook:
    """The `elicit` of one session.

    The checkpoint tells concurrent clients apart by the identity of their hooks, so each session has its own. All hooks
    compare equal, so that users differ only by the contexts that `authenticate` returns.
    """

    async def __call__(self, question: Question) -> Any:
        return await CURRENT_ELICIT.get()(question)


class ClientSession:
    """One client's running requests, and our requests that it has not answered yet."""

    def __init__(self) -> None:
        self.running: dict[RequestId, ClientRequest] = {}
        self.pending = requests.PendingRequests(requests.MAX_ID_BITS)
        self.elicit = _ElicitHook()

    @cached_property
    def subscriptions(self) -> ResourceSubscriptions:
        """Before 2026, subscriptions to resources belong to the session, and keep it alive."""
        return ResourceSubscriptions(owner=self)

    def receive(self, message: JsonObject) -> None:
        """Handle a notification or a response."""
        if "method" not in message:
            self.pending.complete(message.get("id"), message.get("result") if message.get("error") is None else None)
        elif message["method"] == requests.CANCELLED:
            id = requests.cancelled_id(message.get("params"))
            if id is not None and id in self.running:
                self.running[id].cancel()


def is_request(message: JsonObject) -> bool:
    return "method" in message and "id" in message


@dataclass(eq=False)
class ClientRequest:
    """A request, with all that its handler needs. Raises RpcError if its id is too long.

    Attributes:
        view: The caller's own view.
        send: Sends a message ahead of the response. None if the client cannot receive that, or has its response.
        repeated: A proxy has sent the request before, to a replica that may have acted on it.
        cancellation: The scope around the running handler, which `cancel` ends. The gateway sets it.
    """

    message: InitVar[JsonObject]
    client: ClientCapabilities
    view: View
    session: ClientSession
    send: SendMessage | None
    repeated: bool = False
    cancellation: CancelScope | None = None

    def __post_init__(self, message: JsonObject) -> None:
        self.id: RequestId = message["id"]
        self.method: str = message["method"]
        self.params: JsonObject = message.get("params") or {}
        self.question_timeouts: set[asyncio.Timeout] = set()
        token = requests.progress_token(self.params) if type(self.params) is dict else None
        if len(str(self.id)) > MAX_ID_CHARS or (token and len(str(token)) > MAX_ID_CHARS):
            raise RpcError(INVALID_REQUEST, f"The id or the progress token exceeds {MAX_ID_CHARS:,} characters.")

    def param(self, path: str, kind: type[T], default: T | None = None) -> T:
        """Return the parameter at a dotted path. It is required unless it has a default. Raises RpcError."""
        value: Any = self.params
        for key in path.split("."):
            value = value.get(key) if type(value) is dict else None
        if value is None:
            value = default
        if not isinstance(value, kind):
            raise RpcError(INVALID_PARAMS, f'"{path}" of {self.method} must be {_TYPE_NAMES[kind]}.')
        if isinstance(value, str) and len(value) > MAX_PARAM_CHARS:
            raise RpcError(INVALID_PARAMS, f'"{path}" exceeds the limit of {MAX_PARAM_CHARS:,} characters.')
        return value

    @property
    def user(self) -> Hashable:
        return user_key(scope_of(self.view).context)

    def resource_error(self, uri: str, error: ToolError) -> RpcError:
        """Return the JSON-RPC error for a failed call about a resource."""
        if error.code not in ("not_found", "invalid_arguments"):
            return RpcError(INTERNAL_ERROR, str(error), {"code": error.code, "uri": uri})
        has_own_code = self.method.startswith("resources/") and not self.client.modern
        return RpcError(RESOURCE_NOT_FOUND if has_own_code else INVALID_PARAMS, error.message, {"uri": uri})

    def cancel(self) -> None:
        if self.cancellation:
            self.cancellation.cancel_at(0)

    def end_questions(self) -> None:
        """Wait for no answer from now on, as the client has left. The request itself goes on."""
        self.send = None
        for timeout in self.question_timeouts:
            if not timeout.expired():
                timeout.reschedule(0)

    async def notify(self, notification: JsonObject) -> None:
        if self.send:
            await self.send(notification)

    async def report_progress(self, progress: float, total: float | None, message: str | None) -> None:
        if (token := requests.progress_token(self.params)) is not None:
            params = requests.progress_params(token, progress, total, message)
            await self.notify(jsonrpc.notification(requests.PROGRESS, params))


async def gather_gradually(function: Callable[[Any], Coroutine[Any, Any, T]], items: Iterable[Any]) -> list[T]:
    """Run `function` on all items concurrently. They start one at a time, as they would hold the loop together."""
    tasks = []
    async with asyncio.TaskGroup() as group:
        for item in items:
            tasks.append(group.create_task(function(item)))
            await asyncio.sleep(0)
    return [task.result() for task in tasks]


def caller_key(view: View) -> Hashable:
    """Return the key for what is kept between requests, so that none of it crosses users, tenants or views.

    `authenticate` may make a new view for each request, so the key compares views by value.
    """
    scope = scope_of(view)
    access = scope.context.roles, _policies_digest(scope.stack.policies)
    return scope.state, scope.tenant, scope.compact, scope.code, access, user_key(scope.context)


def view_digest(view: View) -> str:
    """The view's roles and policies, equal on every replica. A call's own digest covers its user and tenant."""
    scope = scope_of(view)
    return jsondata.digest([sorted(scope.context.roles), _policies_digest(scope.stack.policies)])


@lru_cache(_MAX_POLICY_DIGESTS)
def _policies_digest(policies: ViewPolicies) -> str:
    return sha256(json.dumps(policies, default=_to_json).encode()).hexdigest()


def _to_json(value: Any) -> Any:
    if isinstance(value, Policy):
        return [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, frozenset):
        return sorted(map(str, value))
    if isinstance(value, Mapping):
        return dict(value)
    # A function for a fixed argument is another object in each process, and perhaps in each request.
    return getattr(value, "__qualname__", type(value).__qualname__)
