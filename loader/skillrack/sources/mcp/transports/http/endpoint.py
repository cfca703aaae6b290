"""HTTP requests to one server: its headers and credentials, redirects and `Retry-After`."""

import os
import time
from base64 import b64encode
from contextlib import AsyncExitStack
from importlib import import_module
from math import ceil
from typing import TYPE_CHECKING
from urllib.parse import unquote_to_bytes, urlsplit

from aiohttp import ClientResponse
from yarl import URL

from skillrack.sources.mcp.supervisor import Supervisor
from skillrack.sources.mcp.transports.http.logins import has_static_credentials, login_folder, unauthorized
from skillrack.sources.mcp.transports.http.network import USER_AGENT, ConnectionPool, is_same_origin, parse_url
from skillrack.sources.mcp.transports.http.refusal import Refusal
from skillrack.support.errors import DiagnosticError, ToolError

if TYPE_CHECKING:
    from skillrack.sources.mcp.transports.http.oauth import OAuth

_MAX_REDIRECTS = 20
_REDIRECTS = (301, 302, 303, 307, 308)
# The other redirects would turn a POST into a GET, and lose the message.
_REDIRECTS_THAT_KEEP_THE_METHOD = (307, 308)


class Endpoint:
    """Sends the requests of a supervisor's connections. `oauth` is given for one user's own login."""

    def __init__(self, supervisor: Supervisor, pool: ConnectionPool, oauth: "OAuth | None") -> None:
        spec = self.spec = supervisor.spec
        try:
            self.url = parse_url(spec.entry.url or "")
        except ValueError:
            raise DiagnosticError("server_invalid", 'its "url" is not a valid address.') from None
        self.from_tenant = spec.from_tenant
        self._pool = pool
        self._supervisor = supervisor
        self._oauth = oauth
        # The host's login never stands in for a user, unless "auth" says so.
        may_use_login = not spec.from_tenant and not spec.copy_of and not has_static_credentials(spec)
        self._logins = str(login_folder(spec)) if may_use_login else None
        self._throttled_by: Refusal | None = None
        self._throttled_until = 0.0

    async def open(self, stack: AsyncExitStack) -> None:
        """Begin a connection with no cookies, which closing `stack` ends."""
        self._headers = {"user-agent": USER_AGENT}
        if userinfo := urlsplit(self.spec.entry.url or "").netloc.rpartition("@")[0]:
            name, _, password = userinfo.partition(":")
            self._headers["authorization"] = f"Basic {b64encode(unquote_to_bytes(f'{name}:{password}')).decode()}"
            self._supervisor.mask_token(self._headers["authorization"])
        self._headers |= {name.lower(): value for name, value in self.spec.entry.headers.items()}
        self._client = await stack.enter_async_context(self._pool.client(self.spec.entry))

    def check_retry_after(self) -> None:
        """Raise ToolError if the server has asked us to wait, and that time has not passed."""
        if self._throttled_by and (remaining := self._throttled_until - time.monotonic()) > 0:
            opening = "The request was not sent, because the server asked us to wait with"
            raise self._throttled_by.tool_error(opening, ceil(remaining))

    async def send(
        self, method: str, url: URL, headers: dict[str, str], body: bytes | None = None
    ) -> ClientResponse | Refusal:
        """Return a successful response, which the caller must release, or the refusal.

        `headers` are added to those of the config. Their names must be in lower case.

        Raises:
            UnreachableError: Nothing was sent.
            ConnectionLostError: The request may have been sent.
            ToolError: Authorization failed, or a redirect was not followed.
            DiagnosticError: The server's "auth" is not valid.
        """
        headers = self._headers | headers

        async def send_with_token(authorization: str | None) -> ClientResponse | Refusal:
            headers.pop("authorization", None)
            if authorization:
                headers["authorization"] = authorization
                self._supervisor.mask_token(authorization)
            return await self._follow_redirects(method, url, headers, body)

        # Configs written for other MCP clients do not say that a server uses OAuth, and a login may appear at any time.
        if not self._oauth and (self.spec.entry.auth or (self._logins and os.access(self._logins, os.F_OK))):
            module = await self._pool.threads.run(import_module, f"{__package__}.oauth")
            self._oauth = self._oauth or module.OAuth(module.OAuthClient(self.spec, self._pool))
        if self._oauth:
            response = await self._oauth.send(send_with_token)
        else:
            response = await self._follow_redirects(method, url, headers, body)
        if not isinstance(response, Refusal):
            return response
        if response.status == 401:
            raise unauthorized(self.spec, response.reason)
        # A server may limit only its streams, and that must not stop the calls.
        if response.retry_after and method == "POST":
            self._throttled_by = response
            self._throttled_until = max(self._throttled_until, time.monotonic() + response.retry_after)
        return response

    async def read_refusal(self, response: ClientResponse) -> Refusal:
        return await Refusal.read(response, self._supervisor.masker)

    async def _follow_redirects(
        self, method: str, url: URL, headers: dict[str, str], body: bytes | None
    ) -> ClientResponse | Refusal:
        for _ in range(_MAX_REDIRECTS + 1):
            response = await self._client.send(method, url, headers, body)
            if 200 <= response.status < 300:
                return response
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                return await self.read_refusal(response)
            response.release()
            url = _redirect_target(method, url, response)
        raise _not_followed(response, f"more than {_MAX_REDIRECTS} times")


def _redirect_target(method: str, url: URL, response: ClientResponse) -> URL:
    try:
        target = parse_url(response.headers["Location"], base=url)
    except ValueError:
        raise _not_followed(response, "to an address that is not valid") from None
    if is_same_origin(url, target) and (method == "GET" or response.status in _REDIRECTS_THAT_KEEP_THE_METHOD):
        return target
    # The query is left out, because it may hold a key.
    where = f"to {target.with_query(None)}"
    if url.scheme == "https" and target.scheme == "http":
        raise _not_followed(response, where, 'That address is not encrypted. Try it as its "url" with https.')
    raise _not_followed(response, where, 'If that is the right server, make that address its "url".')


def _not_followed(response: ClientResponse, where: str, hint: str = 'Check its "url".') -> ToolError:
    message = f"The server redirected the request {where} (HTTP {response.status}), which was not followed."
    return ToolError("unavailable", message, {"status": response.status}, developer_hint=hint)
