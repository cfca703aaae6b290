"""The gateway as an ASGI app, with its routes. It needs no lifespan, so it works wherever it is mounted."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from hmac import compare_digest

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from skillrack.core.policy.approval import ask_approver
from skillrack.model.call import Approval, ApprovalRequest, Approver
from skillrack.model.context import Context
from skillrack.model.tool import Tool
from skillrack.serve import calls, guard, readiness
from skillrack.serve.gateway import Gateway
from skillrack.serve.guard import METADATA_PATH, Authenticate, Guard, HttpError, bearer_token
from skillrack.serve.questions import ApprovalTokens
from skillrack.serve.streamable import MODERN_SDK_PROBLEM, StreamableHttp
from skillrack.serve.tools import encode_listing
from skillrack.sources.mcp.protocol import jsonrpc
from skillrack.support.errors import ConfigError, ToolError, require_type, requires_extra
from skillrack.support.jsondata import JsonObject
from skillrack.view import View, scope_of

_Handler = Callable[[Request, View, Send], Awaitable[None]]

_TOOLS_USAGE = 'Send {"toolIdentifier": "<name>", "input": {...}}.'


def create_app(
    view: View,
    *,
    authenticate: Authenticate,
    allowed_hosts: str | Iterable[str] = (),
    allowed_origins: str | Iterable[str] = (),
    secret: str | None = None,
) -> Starlette:
    """Make an ASGI app that serves MCP at `/mcp`, beside `/tools`, `/metrics`, `/healthz` and `/readyz`.

    Args:
        view: The registry or view to serve. The host opens and closes the registry. While it is opening,
            requests wait.
        authenticate: A sync or async function that takes each Starlette request, and returns the caller's Context, or
            None to refuse. It may also return a view, which then serves the request in place of `view`. `bearer` and
            `oidc` make such a function.
        allowed_hosts: The hostnames by which clients reach the app, besides localhost and its IP address. A request
            with another `Host` header gets 421, which stops DNS rebinding.
        allowed_origins: The origins whose web pages may call the app, besides its own, such as "https://example.com".
            No CORS headers are sent, so add Starlette's `CORSMiddleware` for them.
        secret: At least 32 characters that sign requests for approval. Replicas that share it accept the answers to one
            another's requests. The default is the registry's `secret`, or else a random one. Never give it to a
            client.

    Returns:
        The app, to run or to mount in another.

    Raises:
        TypeError: `view` is not a View, or `authenticate` is not callable.
        ValueError: `secret` has fewer than 32 characters.
    """
    require_type("view", view, View)
    guard = Guard(authenticate, allowed_hosts, allowed_origins)
    secret = (scope_of(view).state.secret or None) if secret is None else secret
    mcp = StreamableHttp(Gateway(None if MODERN_SDK_PROBLEM else ApprovalTokens(secret)))
    routes = [
        Route("/mcp", _GuardedEndpoint(view, guard, {"POST": mcp.post, "GET": mcp.get})),
        Route("/tools", _GuardedEndpoint(view, guard, {"POST": _call_tool, "GET": _list_tools})),
        Route("/metrics", _GuardedEndpoint(view, guard, {"GET": _metrics_handler(view, guard)}, waits=False)),
        Route("/healthz", _report_health),
        Route("/readyz", partial(_report_readiness, view)),
        *(Route(path, partial(_resource_metadata, guard)) for path in (METADATA_PATH, f"{METADATA_PATH}/mcp")),
    ]
    return Starlette(routes=routes, exception_handlers={HttpError: _error_response})


def bearer(token: str, context: Context | None = None) -> Callable[[Request], Awaitable[Context | None]]:
    """Make an `authenticate` function that accepts the header `Authorization: Bearer <token>`.

    Args:
        token: The one token that all clients send. It is compared in constant time.
        context: The caller for those requests. By default it has no user and no roles.

    Returns:
        The function, for `create_app`.

    Raises:
        ValueError: The token is empty.
    """
    if not token.strip():
        raise ValueError("The token is empty. Make one with secrets.token_urlsafe().")
    # Comparing hashes hides the token's length too.
    expected = sha256(token.strip().encode()).digest()
    caller = context or Context()

    async def authenticate(request: Request) -> Context | None:
        given = sha256(bearer_token(request).encode("latin-1")).digest()
        return caller if compare_digest(given, expected) else None

    return authenticate


@dataclass
class _GuardedEndpoint:
    """An endpoint whose handlers get only requests that pass the guard, each with its caller's own view."""

    view: View
    guard: Guard
    handlers: dict[str, _Handler]
    waits: bool = True
    """Whether a request that arrives while the registry is opening is served only once it is open."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        caller = await self.guard.check(request)
        if (handler := self.handlers.get(request.method)) is None:
            methods = sorted(self.handlers)
            raise HttpError(405, f"Use {' or '.join(methods)}.", {"Allow": ", ".join(methods)})
        view = caller if isinstance(caller, View) else self.view.view(context=caller)
        if self.waits and scope_of(view).state.is_opening:
            await readiness.wait_for_opening(view)
            if scope_of(view).state.closed:
                raise HttpError(503, "The registry did not open. The gateway's log says why.")
        await handler(request, view, send)


def _metrics_handler(view: View, guard: Guard) -> _Handler:
    try:
        with requires_extra("metrics", "/metrics"):
            from skillrack.serve.metrics import Metrics
    except ConfigError as error:
        message = f"{error.message} {error.hint}"

        async def refuse(request: Request, view: View, send: Send) -> None:
            raise HttpError(501, message)

        return refuse
    return Metrics(view, guard).get


async def _error_response(request: Request, error: Exception) -> Response:
    assert isinstance(error, HttpError)
    return Response(jsonrpc.encode({"error": str(error)}), error.status, error.headers, "application/json")


async def _resource_metadata(guard: Guard, request: Request) -> Response:
    return JSONResponse(await guard.resource_metadata(request), headers={"Cache-Control": "no-store"})


async def _report_health(request: Request) -> Response:
    return JSONResponse({"status": "ok"})


async def _report_readiness(view: View, request: Request) -> Response:
    status = await readiness.status(view)
    return JSONResponse({"status": status}, 200 if status == "ready" else 503)


async def _list_tools(request: Request, view: View, send: Send) -> None:
    """Answer `GET /tools`, for clients that do not speak MCP."""
    body = encode_listing(view, "plain", lambda tools: list(map(_definition, tools)))
    await Response(body, media_type="application/json")(request.scope, request.receive, send)


async def _call_tool(request: Request, view: View, send: Send) -> None:
    """Answer `POST /tools`."""
    name, arguments = _parse_call(await guard.read_body(request))
    scope = scope_of(view)
    if scope.approve:
        view = view.view(approve=partial(_approve_while_connected, scope.approve, view, request))
    result = await calls.call_unattended(view, name, arguments, repeated=guard.REPEAT_HEADER in request.headers)
    answer = {"result": calls.plain_value(result)}
    if result.error:
        answer |= {"error": result.text, "code": result.error.code}
    await Response(jsonrpc.encode(answer), media_type="application/json")(request.scope, request.receive, send)


async def _approve_while_connected(approve: Approver, view: View, http: Request, approval: ApprovalRequest) -> Approval:
    """A caller who has given up may retry, so a late approval must not run the first call as well."""
    disconnected = asyncio.create_task(guard.wait_for_disconnect(http))
    asking = asyncio.create_task(ask_approver(approve, approval, scope_of(view).state.runner.threads))
    try:
        await asyncio.wait([disconnected, asking], return_when="FIRST_COMPLETED")
        if disconnected.done():
            raise ToolError("denied", f"{approval.tool.name} was not run: its caller left before it was approved.")
        return asking.result()
    finally:
        disconnected.cancel()
        asking.cancel()


def _definition(tool: Tool) -> JsonObject:
    wire = {"identifier": tool.name, "name": tool.title, "description": tool.description, "params": tool.input_schema}
    return wire | {"component": component} if (component := tool.meta.get("component")) else wire


def _parse_call(raw: bytes) -> tuple[str, JsonObject | None]:
    try:
        body = jsonrpc.decode(raw)
    except ValueError as error:
        raise HttpError(400, f"The body is not valid JSON: {error}. {_TOOLS_USAGE}") from None
    match body:
        case {"toolIdentifier": str(name)} if isinstance(body.get("input"), dict | None):
            return name, body.get("input")
    problem = 'The body is not a JSON object, "toolIdentifier" is not a string, or "input" is not an object.'
    raise HttpError(400, f"{problem} {_TOOLS_USAGE}")
