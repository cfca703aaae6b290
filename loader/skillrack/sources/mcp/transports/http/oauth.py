"""OAuth, which the SDK carries out. Only `login` ever opens a browser."""

import os
import shlex
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
from mcp.client import oauth as sdk
from mcp.client.auth.extensions.client_credentials import SignedJWTParameters
from platformdirs import user_state_path

from skillrack.config.schema import ClientCredentials
from skillrack.config.spec import ServerSpec
from skillrack.runtime.files import read_bounded, write_private
from skillrack.runtime.threads import ThreadPool
from skillrack.sources.mcp.connection import LoginRequiredError
from skillrack.sources.mcp.transports.http import logs
from skillrack.types import jsondata, limits
from skillrack.types.diagnostic import DiagnosticError
from skillrack.types.errors import ToolError
from skillrack.types.text import printable, shorten

# The version of what is stored. A later one gets a folder of its own, and so never misreads this one.
_FORMAT = "v1"
_CLIENT_NAME, _USER = "skillrack", "local"


def _folder(spec: ServerSpec) -> Path:
    """A login belongs to the address: every config that names it shares the login, and no other server gets it."""
    return user_state_path("skillrack", appauthor=False) / f"logins-{_FORMAT}" / jsondata.digest(spec.entry.url)[:32]


def _stored(spec: ServerSpec) -> sdk.OAuthStore:
    return sdk.FileOAuthStore(_folder(spec), encryption_key=None)


def _plain(spec: ServerSpec, store: sdk.OAuthStore) -> sdk.UserAuth:
    return sdk.OAuthApp(_CLIENT_NAME, store=store).auth(spec.entry.url or "", user_id=_USER)


class _OnceLoggedIn(httpx2.Auth):
    """Other hosts' entries do not say that they use OAuth. It begins with the first login, also while we run."""

    def __init__(self, spec: ServerSpec) -> None:
        self._spec, self._folder = spec, _folder(spec)
        self._login: sdk.UserAuth | None = None

    def async_auth_flow(self, request: httpx2.Request) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        if self._login is None and os.path.isdir(self._folder):
            self._login = _plain(self._spec, _stored(self._spec))
        return self._login.async_auth_flow(request) if self._login else super().async_auth_flow(request)


async def auth(spec: ServerSpec, threads: ThreadPool, *, personal: bool) -> httpx2.Auth | None:
    """What adds a token to each request. The host's login never stands in for a user, unless "auth" says so."""
    if spec.entry.auth is None:
        return None if personal or _has_own_token(spec) else _OnceLoggedIn(spec)
    try:
        with logs.silenced():
            return await _user_auth(spec, threads)
    except sdk.OAuthError as error:
        raise explain(spec, error) from None


async def login(spec: ServerSpec, threads: ThreadPool, scopes: Sequence[str]) -> None:
    """Have the person at this machine authorize us in a browser, and store the tokens. Raises Problem or ToolError."""
    url, client = spec.entry.url or "", spec.entry.auth
    if isinstance(client, ClientCredentials) and client.grant == "client_credentials":
        raise DiagnosticError("server_invalid", "it has client credentials, and needs no login.")
    if client is None and _has_own_token(spec):
        raise DiagnosticError(
            "server_invalid", "it sends an Authorization header.", 'Replace that with "auth": "oauth".'
        )
    # In the form in which a server asks for more, so that the scopes granted so far are kept.
    more = sdk.Challenge(server_url=url, params={"error": "insufficient_scope", "scope": " ".join(scopes)})
    try:
        await sdk.authorize_in_browser(await _user_auth(spec, threads), more if scopes else None)
    except sdk.OAuthError as error:
        raise explain(spec, error) from None


async def logout(spec: ServerSpec, threads: ThreadPool) -> None:
    """Delete the stored tokens, and have the authorization server revoke them."""
    try:
        await (await _user_auth(spec, threads)).delete_tokens()
    except sdk.OAuthError as error:
        raise explain(spec, error) from None


def explain(spec: ServerSpec, error: sdk.OAuthError | None) -> ToolError:
    """`error` is None for a 401 to a request that OAuth had no part in."""
    command = f"skillrack login {shlex.quote(spec.id)}"
    if error is None and _has_own_token(spec):
        message = "The server did not accept the Authorization header (HTTP 401)."
        return ToolError("unavailable", message, {"status": 401}, 'Renew the token in its "headers".')
    if error is None or isinstance(error, sdk.AuthorizationRequiredError):
        challenge = error and error.challenge
        scopes = [printable(shorten(each)) for each in challenge.scopes[:50]] if challenge else []
        wants_more = bool(challenge and challenge.insufficient_scope and scopes)
        command += f" --scope {shlex.quote(' '.join(scopes))}" if wants_more else ""
        message = f"The server wants a login{' that permits more' if wants_more else ''}."
        details = {"login": spec.id, "scopes": scopes if wants_more else []}
        return LoginRequiredError("unavailable", message, details, f"Run `{command}`.")
    hint = "Try again later." if isinstance(error, sdk.OAuthUnavailableError) else 'Check its "url" and "auth".'
    if isinstance(error, sdk.PreRegistrationRequiredError):
        reason = f"{error.issuer} does not register clients by itself"
        hint = f'Register one there with the redirect URI {error.redirect_uri}, and name it in "auth".'
    else:
        # What follows the SDK's first sentence is advice on its own API.
        reason = str(error).partition(". ")[0]
    return ToolError("unavailable", f"The authorization failed: {reason.rstrip('.')}.", {"reason": error.reason}, hint)


def _has_own_token(spec: ServerSpec) -> bool:
    return "authorization" in map(str.lower, spec.entry.headers) or "@" in urlsplit(spec.entry.url or "").netloc


async def _user_auth(spec: ServerSpec, threads: ThreadPool) -> sdk.UserAuth:
    url, client = spec.entry.url or "", spec.entry.auth
    store = _stored(spec)
    if not isinstance(client, ClientCredentials):
        return _plain(spec, store)
    scopes = client.scope.split() if client.scope else None
    document = None
    try:
        if client.grant == "client_credentials":
            # Such a token can be had again at any time, so it is never written down.
            registered, store = await _registered(spec, client, threads), sdk.InMemoryOAuthStore()
            settings = sdk.ServerSettings(
                client=registered, issuer=registered.issuer, grant=sdk.client_credentials, scopes=scopes or ()
            )
        else:
            document = client.client_id if client.client_id.startswith("https://") else None
            settings = sdk.ServerSettings(
                client=None if document else await _registered(spec, client, threads),
                issuer=client.issuer,
                scopes=scopes,
                redirect_uri=client.redirect_uri,
                allow_fixed_redirect_uri=client.redirect_uri is not None,
            )
        app = sdk.OAuthApp(_CLIENT_NAME, store=store, client_metadata_url=document, server_settings={url: settings})
    except ValueError as error:
        raise DiagnosticError("server_invalid", f'its "auth" is not valid: {error}.') from None
    return app.auth(url, user_id=_USER)


async def _registered(spec: ServerSpec, client: ClientCredentials, threads: ThreadPool) -> sdk.RegisteredClient:
    if client.grant == "client_credentials" and bool(client.client_secret) == bool(client.private_key):
        raise DiagnosticError(
            "server_invalid", 'its "auth" needs either "client_secret" or "private_key".', "Give one."
        )
    signer = None
    if client.private_key:
        id = client.client_id
        signed = SignedJWTParameters(
            issuer=id, subject=id, signing_key=client.private_key, signing_algorithm=client.algorithm
        )
        signer = signed.create_assertion_provider()
    issuer = client.issuer or await _first_issuer(spec, client, threads)
    return sdk.RegisteredClient(
        issuer=issuer, client_id=client.client_id, client_secret=client.client_secret, assertion_provider=signer
    )


async def _first_issuer(spec: ServerSpec, client: ClientCredentials, threads: ThreadPool) -> str:
    """Whoever is named here gets the secret. So the server is believed once, and cannot name another later."""
    path = _folder(spec).parent / f"issuer-{jsondata.digest([spec.entry.url, client.client_id])[:32]}"
    try:
        return (await threads.run(read_bounded, path, limits.KIB * 16))[0].decode()
    except FileNotFoundError:
        issuer = (await _plain(spec, sdk.InMemoryOAuthStore()).discover()).authorization_server.issuer
        await threads.run(write_private, path, issuer)
        return issuer
