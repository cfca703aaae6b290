"""Sets up the MCP SDK's OAuth client for one server: its settings, its store and its requests."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from urllib.parse import parse_qsl

import httpx2
from yarl import URL

from skillrack.model.context import UserKey
from skillrack.sources.config.schema import ClientCredentials, ServerEntry
from skillrack.sources.config.spec import ServerSpec
from skillrack.sources.mcp.transport_base import ConnectionLostError
from skillrack.sources.mcp.transports.http.logins import login_folder, logins_root
from skillrack.sources.mcp.transports.http.network import (
    USER_AGENT,
    ConnectionPool,
    is_event_stream,
    parse_url,
    read_start,
)
from skillrack.support import jsondata, limits
from skillrack.support.errors import DiagnosticError, sdk_problem
from skillrack.support.files import read_bounded, write_private
from skillrack.support.text import Masker

if problem := sdk_problem("OAuth"):
    raise DiagnosticError("server_sdk_too_old", *problem)

from mcp.client import oauth as sdk
from mcp.client.auth.extensions.client_credentials import SignedJWTParameters

LOGIN_SECONDS = 600
"""The time that a host's user has to finish a login."""
LOGIN_ID = "skillrack_login_id"
"""This key of `Tokens.extra` tells one login from the next. A refresh keeps its value."""

# The client name and the user id are part of the key of a stored login, so they must never change.
_CLIENT_NAME = "skillrack"
_USER_ID = "local"
_MAX_ISSUER_BYTES = 16 * limits.KIB
# These parameters of a token request are secret, and some providers repeat them in an error.
_SECRET_PARAMETERS = ("code", "code_verifier", "refresh_token", "client_assertion")
# The SDK reads no more of an OAuth response than this.
_MAX_BODY_BYTES = 256 * limits.KIB


@dataclass(eq=False)
class OAuthClient:
    """All logins to one server share it."""

    spec: ServerSpec
    _pool: ConnectionPool
    _store: sdk.OAuthStore | None = None
    """Keeps the logins of a host's users."""
    _app: sdk.OAuthApp | None = None

    @property
    def url(self) -> str:
        return self.spec.entry.url or ""

    async def auth(self, user: UserKey | None) -> sdk.UserAuth:
        """Return the SDK's object for a user's login, or for the host's. Raises DiagnosticError or sdk.OAuthError."""
        if self._app is None:
            try:
                app = await self._configure()
            except ValueError as error:
                raise DiagnosticError("server_invalid", f'its "auth" is not valid: {error}.') from None
            # Concurrent first requests must all use one object, because it holds the locks for refreshing.
            self._app = self._app or app
        # A tenant that adds the URL of one of the host's servers must not get the logins to that.
        account = "tenant" if user and self.spec.from_tenant else None
        return self._app.auth(self.url, user_id=jsondata.digest(user) if user else _USER_ID, account=account)

    async def _configure(self) -> sdk.OAuthApp:
        client = self.spec.entry.auth
        if not isinstance(client, ClientCredentials):
            return self._new_app(self._stored_logins())
        # A parameter that is None is left out of the request.
        target = {"audience": client.audience} | ({"resource": None} if client.resource is False else {})
        settings = sdk.ServerSettings(
            issuer=client.issuer,
            scopes=client.scope.split() if client.scope else None,
            # The user trusts an issuer that they have named. Entra ID's metadata often spells it in another way.
            skip_issuer_metadata_validation=bool(client.issuer),
        )
        if client.grant == "client_credentials":
            if bool(client.client_secret) == bool(client.private_key):
                message = 'its "auth" needs either "client_secret" or "private_key".'
                hint = 'Give one of the two, or "grant": "authorization_code" for a login.'
                raise DiagnosticError("server_invalid", message, hint)
            registered = await self._registered_client(client)
            settings = replace(
                settings,
                client=registered,
                issuer=registered.issuer,
                grant=sdk.client_credentials,
                scopes=settings.scopes or (),
                token_params=target,
            )
            # A new token can be requested at any time, so none is written to disk.
            return self._new_app(sdk.InMemoryOAuthStore(), settings)
        metadata_url = client.client_id if client.client_id.startswith("https://") else None
        # Without a client id, the SDK registers a client by itself.
        is_registered = client.client_id and not metadata_url
        settings = replace(
            settings,
            client=await self._registered_client(client) if is_registered else None,
            redirect_uri=client.redirect_uri,
            allow_fixed_redirect_uri=client.redirect_uri is not None or client.per_user,
            assume_pkce_support=client.assume_pkce_support,
            authorization_params=target,
            token_params=target | {"audience": None},
        )
        return self._new_app(self._stored_logins(), settings, metadata_url)

    def _stored_logins(self) -> sdk.OAuthStore:
        return self._store or sdk.FileOAuthStore(login_folder(self.spec), encryption_key=None)

    def _new_app(
        self, store: sdk.OAuthStore, settings: sdk.ServerSettings | None = None, metadata_url: str | None = None
    ) -> sdk.OAuthApp:
        return sdk.OAuthApp(
            _CLIENT_NAME,
            store=store,
            client_metadata_url=metadata_url,
            server_settings={self.url: settings} if settings else None,
            steps=_Steps(self.spec.entry),
            http_client_factory=self._new_http_client,
        )

    def _new_http_client(self) -> httpx2.AsyncClient:
        transport = _PoolTransport(self._pool, self.spec.entry)
        return httpx2.AsyncClient(transport=transport, trust_env=False, headers={"User-Agent": USER_AGENT})

    async def _registered_client(self, client: ClientCredentials) -> sdk.RegisteredClient:
        signer = None
        if client.private_key:
            signer = SignedJWTParameters(
                issuer=client.client_id,
                subject=client.client_id,
                signing_key=client.private_key,
                signing_algorithm=client.algorithm,
            ).create_assertion_provider()
        return sdk.RegisteredClient(
            issuer=client.issuer or await self._first_issuer(client),
            client_id=client.client_id,
            client_secret=client.client_secret,
            assertion_provider=signer,
        )

    async def _first_issuer(self, client: ClientCredentials) -> str:
        """The issuer receives the secret. So the server may name it once, and cannot name another one later."""
        if self.spec.from_tenant:
            # A tenant leaves no file behind, so its issuer is fixed only until the server is added again.
            return await self._discover_issuer()
        path = logins_root() / f"issuer-{jsondata.digest([self.url, client.client_id])[:32]}"
        try:
            return (await self._pool.threads.run(read_bounded, path, _MAX_ISSUER_BYTES))[0].decode()
        except FileNotFoundError:
            issuer = await self._discover_issuer()
            if len(issuer.encode()) > _MAX_ISSUER_BYTES:
                raise ValueError("the server names an issuer that is too long") from None
            await self._pool.threads.run(write_private, path, issuer)
            return issuer

    async def _discover_issuer(self) -> str:
        discovery = await self._new_app(sdk.InMemoryOAuthStore()).auth(self.url, user_id=_USER_ID).discover()
        return discovery.authorization_server.issuer


class _Steps(sdk.OAuthSteps):
    """Adapts the SDK's flows to what real providers do."""

    def __init__(self, entry: ServerEntry) -> None:
        resource = entry.auth.resource if isinstance(entry.auth, ClientCredentials) else None
        # A resource that is never sent need not match the one in the server's metadata.
        self._resource = str(parse_url(entry.url or "").origin()) if resource is False else resource
        sdk.ServerSettings(resource=self._resource)  # This raises ValueError for an address that is not valid.

    async def discover(self, ctx: sdk.StepContext, /) -> sdk.Discovery:
        # As one of the settings, the resource would void a stored login that was made without it.
        return await super().discover(replace(ctx, settings=replace(ctx.settings, resource=self._resource)))

    async def get_client(
        self, ctx: sdk.StepContext, discovery: sdk.Discovery, scopes: Sequence[str], /
    ) -> sdk.RegisteredClient:
        # A provider that has forgotten our client shows an error page and never redirects, so we register a new one.
        return await super().get_client(replace(ctx, reusable_client=None), discovery, scopes)

    async def start_authorization(
        self,
        ctx: sdk.StepContext,
        discovery: sdk.Discovery,
        client: sdk.RegisteredClient,
        scopes: Sequence[str],
        /,
        **params: str | None,
    ) -> sdk.PendingAuthorization:
        # Only Entra ID has this field. It refuses the SDK's "prompt=consent" where only administrators may consent.
        if hasattr(discovery.authorization_server, "cloud_instance_name"):
            params["prompt"] = None
        pending = await super().start_authorization(ctx, discovery, client, scopes, **params)
        if ctx.user_id == _USER_ID:
            return pending
        return pending.model_copy(update={"expires_at": time.time() + LOGIN_SECONDS})

    async def finish_authorization(
        self, ctx: sdk.StepContext, pending: sdk.PendingAuthorization, callback_url: str, /, **params: str | None
    ) -> sdk.Tokens:
        tokens = await super().finish_authorization(ctx, pending, callback_url, **params)
        return tokens.model_copy(update={"extra": tokens.extra | {LOGIN_ID: secrets.token_hex(8)}})

    async def refresh(self, ctx: sdk.StepContext, tokens: sdk.Tokens, /, **params: str | None) -> sdk.Tokens:
        # Entra ID may want the scope repeated, and may refuse the resource that it accepted for the login.
        scope = {"scope": " ".join(tokens.requested_scopes) or None}
        for changes in ({}, scope):
            try:
                return await super().refresh(ctx, tokens, **params | changes)
            except sdk.AuthorizationRequiredError as error:
                if error.error_code not in ("invalid_request", "invalid_target", "invalid_resource", "invalid_scope"):
                    raise
        return await super().refresh(ctx, tokens, **params | scope | {"resource": None})


@dataclass(eq=False)
class _PoolTransport(httpx2.AsyncBaseTransport):
    """Sends the SDK's OAuth requests through our own connection pool."""

    _pool: ConnectionPool
    _entry: ServerEntry

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url = URL(str(request.url), encoded=True)
        try:
            async with self._pool.client(self._entry) as client:
                response = await client.send(request.method, url, request.headers, await request.aread() or None)
                # Discovery may ask the MCP server itself, only for the headers. Its stream may never end.
                body = await read_start(response, 0 if is_event_stream(response) else _MAX_BODY_BYTES)
        except ConnectionLostError as error:
            # The traceback is dropped, because some loggers print its variables, which hold the request.
            raise httpx2.NetworkError(str(error)) from error.with_traceback(None)
        if response.status >= 400:
            sent = [value for name, value in parse_qsl(request.content.decode()) if name in _SECRET_PARAMETERS]
            sent.append(request.headers.get("Authorization", "").rpartition(" ")[2])
            body = Masker(sent, shortest=8).text(body.decode(errors="replace")).encode()
        # aiohttp has decompressed the body already.
        headers = [(name, value) for name, value in response.raw_headers if name.lower() != b"content-encoding"]
        return httpx2.Response(response.status, headers=headers, stream=httpx2.ByteStream(body))
