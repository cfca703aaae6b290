"""One login to one server. The MCP SDK runs the flows and stores the tokens. Only `login` opens a browser."""

import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from contextvars import ContextVar
from typing import Literal

import aiohttp
import httpx2
from yarl import URL

from skillrack.model.context import UserKey
from skillrack.sources.config.schema import ClientCredentials
from skillrack.sources.config.spec import ServerSpec
from skillrack.sources.mcp.transport_base import ConnectionLostError
from skillrack.sources.mcp.transports.http.logins import has_static_credentials, login_required
from skillrack.sources.mcp.transports.http.network import parse_url
from skillrack.sources.mcp.transports.http.oauth_client import LOGIN_ID, OAuthClient
from skillrack.sources.mcp.transports.http.proxies import proxy_hint
from skillrack.sources.mcp.transports.http.refusal import Refusal, quoted, reason_in
from skillrack.support.errors import DiagnosticError, ToolError
from skillrack.support.text import printable, replace_surrogates, shorten

# isort: split
# This import comes last, because `oauth_client` explains an SDK that is too old.
from mcp.client import oauth as sdk

_MAX_SCOPES_SHOWN = 50
# The SDK reads its store for each request, which costs several times as much as the request. So a token that was
# accepted is reused for this long, which is also how late we notice a new login or a logout.
_REUSE_SECONDS = 1.0

_Attempt = Callable[[str | None], Awaitable[aiohttp.ClientResponse | Refusal]]

_RESOURCE_HINT = 'In "auth", set "resource" to the provider\'s name for the server, or to false to send none.'
_REFUSED_BY_THE_SERVER = ("no_tokens", "no_refresh_token", "token_rejected", "new_token_rejected", "insufficient_scope")
# The keys are the SDK's reasons and OAuth's error codes.
_HINTS = {
    "pkce_not_advertised": 'If it supports S256, as most providers do, set "assume_pkce_support": true in "auth".',
    "issuer_mismatch": 'If you trust the first of these, name it as "issuer" in "auth".',
    "resource_mismatch": _RESOURCE_HINT,
    "invalid_target": _RESOURCE_HINT,
    "invalid_scope": 'Set "scope" in "auth" to scopes that the provider allows this client.',
}

_flow_of: ContextVar[Literal["host", "user"] | None] = ContextVar("skillrack_oauth_flow", default=None)
# The SDK logs why a refresh or a revocation has failed, and a user's errors are for that user alone.
logging.getLogger("mcp.client.oauth").addFilter(lambda record: _flow_of.get() != "user")
# httpx2 logs the URL of each request, and a server's URL may hold a key. The host's own requests are still logged.
logging.getLogger("httpx2").addFilter(lambda record: _flow_of.get() is None)


class OAuth:
    """Each method raises DiagnosticError for an `auth` that is not valid, and ToolError if authorization fails."""

    def __init__(self, client: OAuthClient, user: UserKey | None = None) -> None:
        self.client = client
        self.login_id: str | None = None
        """Names the login that `is_logged_in` has found."""
        self._user = user
        self._spec = client.spec
        self._authorization: str | None = None
        self._reuse_until = 0.0
        self._last_error: sdk.OAuthError | None = None

    async def send(self, attempt: _Attempt) -> aiohttp.ClientResponse | Refusal:
        """Call `attempt` with the Authorization header, and again with a new token if the server rejects that one."""
        if self._authorization and time.monotonic() < self._reuse_until:
            response = await attempt(self._authorization)
            if response.status < 400 or not sdk.Challenge.from_response(_for_sdk(response), self.client.url):
                return response
            self._authorization = None
        return await self._run_flow(attempt)

    async def login(self, scopes: Sequence[str]) -> None:
        """Have the person at this machine authorize us in a browser, and store the tokens."""
        client = self._spec.entry.auth
        if isinstance(client, ClientCredentials) and client.grant == "client_credentials":
            hint = 'To log in with this client, add "grant": "authorization_code" to its "auth".'
            raise DiagnosticError("server_invalid", "it has client credentials, and needs no login.", hint)
        if client is None and has_static_credentials(self._spec):
            hint = 'Replace that with "auth": "oauth".'
            raise DiagnosticError("server_invalid", "it sends an Authorization header.", hint)
        # Asking in the form of a server's challenge makes the SDK keep the scopes that were granted earlier.
        params = {"error": "insufficient_scope", "scope": " ".join(scopes)}
        challenge = sdk.Challenge(server_url=self.client.url, params=params) if scopes else None
        async with self._sdk_auth() as auth:
            await sdk.authorize_in_browser(auth, challenge)

    async def begin_login(self, redirect_uri: str) -> str:
        """Return the address at which the user authorizes us."""
        if not _is_https_or_loopback(redirect_uri):
            raise ValueError("redirect_uri must be an https address, or an http address on loopback.")
        async with self._sdk_auth() as auth:
            # The SDK lets only the same session finish a login, which tells `finish_login` the login's server.
            request = await auth.start_authorization(session_id=self._spec.id, redirect_uri=redirect_uri)
        if not _is_https_or_loopback(request.url):
            raise ToolError("unavailable", "The server's login address is neither https nor loopback.")
        return request.url

    async def finish_login(self, callback_url: str) -> bool:
        """Store the user's tokens. Return False if that login was begun for another server."""
        async with self._sdk_auth() as auth:
            try:
                result = await auth.finish_authorization(callback_url, session_id=self._spec.id)
            except sdk.AuthorizationFailedError as error:
                if error.reason in ("wrong_session", "wrong_server"):
                    return False
                message = _translate(error, self._spec).message
                raise ToolError("denied", message, {"reason": error.reason}, "Begin the login again.") from None
        if result.repeated:
            raise ToolError("denied", "This login has been finished already.", {"reason": "repeated"})
        return True

    async def is_logged_in(self) -> bool:
        """Whether the stored tokens are valid or can be refreshed, as far as is known without a request."""
        async with self._sdk_auth() as auth:
            tokens = await auth.get_tokens()
            self.login_id = tokens.extra.get(LOGIN_ID) if tokens else None
            return tokens is not None and (await auth.status()).state == "authorized"

    async def logout(self) -> None:
        """Delete the stored tokens, and ask the authorization server to revoke them."""
        async with self._sdk_auth() as auth:
            await auth.delete_tokens()

    async def _run_flow(self, attempt: _Attempt) -> aiohttp.ClientResponse | Refusal:
        # The SDK's flow only sets the header and reads the challenge, so it needs neither body.
        request = httpx2.Request("POST", self.client.url)
        async with self._sdk_auth() as auth, aclosing(auth.async_auth_flow(request)) as flow:
            request = await anext(flow)
            while True:
                authorization = request.headers.get("Authorization")
                # A server that also serves anonymous callers must not get the calls of a user who has logged out.
                if self._user and authorization is None:
                    raise login_required(self._spec, "")
                reuse_until = time.monotonic() + _REUSE_SECONDS
                response = await attempt(authorization)
                try:
                    request = await flow.asend(_for_sdk(response))
                except StopAsyncIteration:
                    self._authorization = authorization
                    self._reuse_until = reuse_until
                    return response
                except sdk.OAuthError as error:
                    # If the provider has refused nothing, the server's own reason is the best one.
                    if isinstance(response, Refusal) and error.reason in _REFUSED_BY_THE_SERVER:
                        error.description = response.reason.removeprefix(": ")
                    raise

    @asynccontextmanager
    async def _sdk_auth(self) -> AsyncIterator[sdk.UserAuth]:
        """Give the SDK's object for this login. Inside the block, its logs are filtered and its errors become ours."""
        token = _flow_of.set("user" if self._user else "host")
        try:
            yield await self.client.auth(self._user)
        except sdk.OAuthError as error:
            # Until the SDK tries again, it repeats its last error without the details.
            is_repeat = not (error.description or error.response or error.__cause__)
            if not (is_repeat and self._last_error and str(self._last_error) == str(error)):
                self._last_error = error
            raise _translate(self._last_error, self._spec) from None
        finally:
            _flow_of.reset(token)


def _is_https_or_loopback(address: str) -> bool:
    url = URL(address)
    return url.scheme == "https" or (url.scheme == "http" and url.host in ("localhost", "127.0.0.1", "::1"))


def _for_sdk(response: aiohttp.ClientResponse | Refusal) -> httpx2.Response:
    """The SDK only looks for a challenge, so it gets no other refusal."""
    if isinstance(response, Refusal) and response.status in (401, 403):
        return httpx2.Response(response.status, headers={"WWW-Authenticate": replace_surrogates(response.challenge)})
    return httpx2.Response(200)


def _translate(error: sdk.OAuthError, spec: ServerSpec) -> ToolError:
    """Return our error, with the reason that the provider, the server or the network gave."""
    cause = _network_cause(error)
    body = error.response.text if error.response else ""
    url = parse_url(spec.entry.url or "")
    detail = quoted(error.description or reason_in(body) or str(cause or ""), spec.masker, url)
    if isinstance(error, sdk.AuthorizationRequiredError):
        scopes = error.challenge.scopes if error.challenge and error.challenge.insufficient_scope else ()
        return login_required(spec, detail, [printable(shorten(scope)) for scope in scopes[:_MAX_SCOPES_SHOWN]])
    # What follows the SDK's first sentence is advice about its own API.
    reason = str(error).partition(". ")[0].rstrip(".")
    hint = _HINTS.get(error.reason) or _HINTS.get(error.error_code or "") or 'Check its "url" and "auth".'
    if isinstance(error, sdk.PreRegistrationRequiredError):
        reason = f"{error.issuer} does not allow dynamic client registration"
        hint = 'Register one, and put its "client_id", "redirect_uri" and "grant": "authorization_code" in "auth".'
    message = f"The authorization failed: {reason}{detail}."
    details = {"reason": error.reason}
    if isinstance(error, sdk.OAuthUnavailableError):
        advice = cause.hint if cause else proxy_hint(url)
        return ToolError("unavailable", message, details, "Try again later.", developer_hint=advice)
    return ToolError("unavailable", message, details, developer_hint=hint)


def _network_cause(error: BaseException | None) -> ConnectionLostError | None:
    while error is not None and not isinstance(error, ConnectionLostError):
        error = error.__cause__
    return error
