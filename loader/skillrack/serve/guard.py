"""What every HTTP request passes first: Host, Origin, the host's `authenticate`, and the limit on its body."""

import re
from collections.abc import Awaitable, Callable, Iterable

from starlette.requests import ClientDisconnect, Request

from skillrack.runtime.threads import ThreadPool
from skillrack.types import limits
from skillrack.types.context import Context
from skillrack.types.text import as_tuple, shorten

Authenticate = Callable[[Request], Context | Awaitable[Context | None] | None]

REPEAT_HEADER = "skillrack-repeat"
"""Set by a proxy on a request that it has already sent to another replica."""

_LOOPBACK = frozenset({"localhost", "127.0.0.1", "[::1]"})
_AUTHORITY = re.compile(r"(\[[0-9a-f:.]+\]|[a-z0-9._-]+)(?::[0-9]{1,5})?")


class RefusedError(Exception):
    """Ends a request with a status, and a message that says why."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers


class Guard:
    def __init__(self, authenticate: Authenticate, hosts: str | Iterable[str], origins: str | Iterable[str]) -> None:
        if not callable(authenticate):
            raise TypeError("authenticate must be a function that gives a request's Context. For one token: bearer().")
        self._authenticate = authenticate
        self._hosts = _LOOPBACK | {host.lower() for host in as_tuple(hosts)}
        self._origins = {origin.lower().rstrip("/") for origin in as_tuple(origins)}
        self._threads = ThreadPool()

    async def admit(self, request: Request) -> Context:
        """The caller. Raises RefusedError."""
        host = request.headers.get("host", "").lower()
        if not self._is_ours(host, request):
            hint = "Allow it with --allow-host, or allowed_hosts=."
            raise RefusedError(421, f"This gateway does not answer to the host {shorten(host)!r}. {hint}")
        origin = request.headers.get("origin")
        if origin is not None and not self._is_trusted(origin.lower(), host):
            hint = "Allow it with --allow-origin, or allowed_origins=."
            raise RefusedError(403, f"Pages from {shorten(origin)!r} may not call this gateway. {hint}")
        context = await self._threads.call(self._authenticate, request)
        if context is None:
            message = "The request is not authenticated. Send the header Authorization: Bearer <token>."
            raise RefusedError(401, message, {"WWW-Authenticate": "Bearer"})
        if not isinstance(context, Context):
            raise TypeError(f"authenticate must give a Context or None, not {type(context).__name__}.")
        return context

    def _is_ours(self, host: str, request: Request) -> bool:
        """DNS rebinding needs a name of the attacker's, so the address that the request came to is always safe."""
        name = _name(host)
        if name is None:
            return False
        return name in self._hosts or host in self._hosts or name.strip("[]") == (request.scope.get("server") or "?")[0]

    def _is_trusted(self, origin: str, host: str) -> bool:
        scheme, _, authority = origin.partition("://")
        is_near = authority == host or (_name(authority) in _LOOPBACK and _name(host) in _LOOPBACK)
        return origin in self._origins or (scheme in ("http", "https") and is_near)


def _name(authority: str) -> str | None:
    found = _AUTHORITY.fullmatch(authority)
    return found[1] if found else None


async def body(request: Request) -> bytes:
    """Raises RefusedError."""
    # A browser sends this type to another origin only if that origin agrees.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise RefusedError(415, "The body must be JSON. Send the header Content-Type: application/json.")
    announced = request.headers.get("content-length", "")
    _require_room(int(announced[:20]) if announced.isdecimal() else 0)
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            _require_room(size := size + len(chunk))
            chunks.append(chunk)
    except ClientDisconnect:
        raise RefusedError(400, "The body was cut off.") from None
    return b"".join(chunks)


def _require_room(size: int) -> None:
    if size > limits.MESSAGE_BYTES:
        raise RefusedError(413, f"The body is larger than the limit of {limits.format_size(limits.MESSAGE_BYTES)}.")
