"""The gateway as an ASGI app. It needs no lifespan, so it works wherever it is mounted."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from hashlib import sha256
from hmac import compare_digest

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from skillrack.serve import plain, wire
from skillrack.serve.gateway import Gateway
from skillrack.serve.guard import Authenticate, Guard, RefusedError
from skillrack.serve.listings import Listings
from skillrack.serve.reply import send_json
from skillrack.serve.streamable import Streamable
from skillrack.types.context import Context
from skillrack.types.errors import require_type
from skillrack.view import View

_Handler = Callable[[Request, View, Context, Send], Awaitable[None]]


def create_app(
    view: View,
    *,
    authenticate: Authenticate,
    allowed_hosts: str | Iterable[str] = (),
    allowed_origins: str | Iterable[str] = (),
    secret: str | None = None,
) -> Starlette:
    """Serve `view` as MCP at `/mcp`, beside `GET` and `POST /tools`, and `GET /healthz`. The host opens the registry.

    `authenticate(request)`, sync or async, gives the caller's Context, or None to refuse. `allowed_hosts` are the names
    that clients use besides localhost. Replicas that share `secret` honour the approvals that one another asked for.
    """
    require_type("view", view, View)
    guard = Guard(authenticate, allowed_hosts, allowed_origins)
    mcp = Streamable(Gateway(secret))
    routes = [
        Route("/mcp", _Guarded(view, guard, {"POST": mcp.post, "GET": mcp.get})),
        Route("/tools", _Guarded(view, guard, {"POST": plain.post, "GET": partial(plain.get, Listings())})),
        Route("/healthz", _health),
    ]
    return Starlette(routes=routes)


def bearer(token: str, context: Context | None = None) -> Callable[[Request], Awaitable[Context | None]]:
    """An `authenticate` that gives `context` to whoever sends `Authorization: Bearer <token>`."""
    if not token.strip():
        raise ValueError("The token is empty. Make one with secrets.token_urlsafe().")
    # Hashes are of one length, so the time that a comparison takes tells nothing of the token's.
    expected, caller = sha256(token.strip().encode()).digest(), context or Context()

    async def authenticate(request: Request) -> Context | None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = compare_digest(sha256(given.strip(" ").encode("latin-1")).digest(), expected)
        return caller if matches and scheme.lower() == "bearer" else None

    return authenticate


class _Guarded:
    """An endpoint whose handlers get only admitted requests, each with its caller's own view."""

    def __init__(self, view: View, guard: Guard, handlers: dict[str, _Handler]) -> None:
        self._view, self._guard, self._handlers = view, guard, handlers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            context = await self._guard.admit(request)
            if (handler := self._handlers.get(request.method)) is None:
                raise RefusedError(405, "Use GET or POST.", {"Allow": "GET, POST"})
            await handler(request, self._view.view(context=context), context, send)
        except RefusedError as refusal:
            await send_json(send, refusal.status, wire.to_bytes({"error": str(refusal)}), refusal.headers)


async def _health(request: Request) -> Response:
    return JSONResponse({"status": "ok"})
