"""Callers who present a JWT from an OpenID Connect issuer, and that issuer's public keys."""

import asyncio
import json
import logging
import math
import re
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpx2
import jwt
from starlette.requests import Request

from skillrack.core.policy.address_guard import is_secure
from skillrack.model.context import Context
from skillrack.serve.guard import RESOURCE_KEY, HttpError, ProtectedResource, bearer_token
from skillrack.support import limits
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import as_tuple, shorten

log = logging.getLogger("skillrack")

# "none" is left out, and so is HMAC, for which anyone could use the public key as the secret.
_ALGORITHMS = (*(f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)), "EdDSA")
_CLOCK_SKEW_SECONDS = 5
_SCOPE_CLAIMS = ("scope", "scp")
_SCOPE = re.compile(r"[!#-\[\]-~]+")
_PUBLIC_URL = re.compile(r"https?://[\w.:\[\]-]+(/[\w./%~-]*)?", re.ASCII)
_NON_ACCESS_TOKEN_TYPES = {"id", "serialized-id", "logout", "refresh", "offline"}
_LOGOUT_EVENT = "http://schemas.openid.net/event/backchannel-logout"
_OKTA_ID_PREFIX = "ID."

# A key that the issuer has withdrawn is refused after this long.
REFRESH_SECONDS = 300
# While the issuer is down, its last keys stay in use for this long.
MAX_KEY_AGE_SECONDS = 24 * 3600
# The next fetch waits this long after one that did not help, so that forged tokens cannot flood the issuer.
_COOLDOWN_SECONDS = 2
# This is for all the requests of one fetch together.
_TIMEOUT_SECONDS = 5
_MAX_DOCUMENT_BYTES = limits.MIB


def oidc(
    issuer: str,
    audience: str | Iterable[str],
    roles_claim: str = "roles",
    *,
    scopes: str | Iterable[str] = (),
    request_scopes: str | Iterable[str] = (),
    public_url: str | None = None,
) -> Callable[[Request], Awaitable[Context | None]]:
    """Make an `authenticate` function that accepts the JWTs of an issuer, and tells clients to log in there.

    The caller's `user_id` is the claim `sub`, and its `metadata` has all the claims. Its `token` stays None, because a
    token for the gateway must never reach another server.

    Args:
        issuer: The issuer's address: https, or http on localhost. Its keys are fetched at the first request.
        audience: What the claim `aud` must contain, usually the public address of `/mcp`. Of several, one is enough.
        roles_claim: The claim with the caller's roles. A dotted name reaches into objects: "realm_access.roles".
        scopes: The scopes that a token must have, or it gets 403. "offline_access" and ".../.default" are only
            requested, since no token has them.
        request_scopes: The scopes that clients are told to request. The default is `scopes`.
        public_url: The address at which clients reach `/mcp`. The default is an audience that ends in `/mcp` or names
            an allowed host, or else the allowed host in the header `X-Forwarded-Host`, `Forwarded` or `Host`.

    Returns:
        The function, for `create_app`. A host's own `authenticate` may await it, and return a view for its Context.

    Raises:
        ValueError: The issuer is not an https address, the audience is empty, or another argument is malformed.
    """
    audiences = as_tuple(audience or ())
    requested = as_tuple(request_scopes) or as_tuple(scopes)
    if not (audiences and all(audiences)):
        raise ValueError("The audience is empty. Give the public address of /mcp, or the issuer's name for it.")
    if not all(map(_SCOPE.fullmatch, (*as_tuple(scopes), *requested))):
        raise ValueError("A scope is empty, or has a space or a quote. Give each scope separately.")
    if public_url is not None and not _PUBLIC_URL.fullmatch(public_url):
        raise ValueError(f"The public URL is {public_url!r}. Give an address such as https://tools.example.com/mcp.")
    # No token holds these two: "offline_access" asks for a refresh token, and Entra ID's ".default" for every scope.
    required = [scope for scope in as_tuple(scopes) if scope != "offline_access" and not scope.endswith("/.default")]
    keys = _IssuerKeys(issuer)
    # Some issuers end their name with a slash, which people leave out.
    issuers = [issuer.rstrip("/"), f"{issuer.rstrip('/')}/"]
    options: Any = {"require": ["exp", "sub"], "verify_iat": False, "verify_aud": False}
    decode = partial(jwt.decode, issuer=issuers, leeway=_CLOCK_SKEW_SECONDS, options=options)
    advice = f"Log in again, for a JWT from {issuer} with the audience {' or '.join(audiences)}."

    async def authenticate(request: Request) -> Context | None:
        resource = request.scope[RESOURCE_KEY] = ProtectedResource(keys.issuer_name, audiences, public_url, requested)
        token = bearer_token(request)
        if not token:
            return None
        try:
            claims = await _verify(token, keys, decode)
            _check_audience(claims, audiences)
        except jwt.InvalidTokenError as error:
            resource.error = "invalid_token", f"The token is not valid: {shorten(str(error))}. {advice}"
            return None
        if missing := [scope for scope in required if not _has_scope(claims, scope)]:
            resource.error = "insufficient_scope", f"The token lacks the scope {missing[0]}. Log in again."
            return None
        return Context(user_id=claims["sub"], roles=_names(claims, roles_claim), metadata=claims)

    return authenticate


async def _verify(token: str, keys: "_IssuerKeys", decode: Callable[..., JsonObject]) -> JsonObject:
    """Return the claims. Raises InvalidTokenError, or HttpError if the issuer is down and its last keys do not fit."""
    header = jwt.get_unverified_header(token)
    if (algorithm := header.get("alg")) not in _ALGORITHMS:
        raise jwt.InvalidAlgorithmError("Its algorithm is not one of RSA, ECDSA and EdDSA")

    async def decode_with_any_key() -> JsonObject | None:
        for key in await keys.current():
            if header.get("kid") in (None, key.get("kid")) and key.get("alg", algorithm) == algorithm:
                with suppress(jwt.InvalidSignatureError, jwt.InvalidKeyError, jwt.PyJWKError):
                    return decode(token, jwt.PyJWK(key, algorithm), algorithms=[algorithm])
        return None

    claims = await decode_with_any_key()
    # The issuer may have rotated its keys.
    if claims is None and await keys.refresh() and (claims := await decode_with_any_key()) is None:
        keys.start_cooldown()
    if claims is None and keys.is_down:
        # Not 401, which would make a client discard a token that may be good.
        message = "The token cannot be checked: the gateway cannot get the issuer's keys. Retry in a moment."
        raise HttpError(503, message, {"Retry-After": "5"})
    if claims is None:
        raise jwt.InvalidSignatureError("No key of the issuer has signed it")
    if not claims["sub"]:
        raise jwt.InvalidTokenError("Its subject is empty")
    if not _is_access_token(header, claims):
        raise jwt.InvalidTokenError("It is an ID token, or another kind that is not an access token")
    return claims


def _check_audience(claims: JsonObject, audiences: tuple[str, ...]) -> None:
    # Unless a resource was requested, Cognito's access tokens name only their client.
    claim = "client_id" if "aud" not in claims and claims.get("token_use") == "access" else "aud"
    if not any(name in audiences for name in _names(claims, claim)):
        raise jwt.InvalidAudienceError("It is for another audience")


def _has_scope(claims: JsonObject, scope: str) -> bool:
    # Entra ID, which "ver" marks, writes a scope that was requested as "api://tools/call" as "call".
    if claims.get("ver") in ("1.0", "2.0") and scope.rpartition("/")[2] in _names(claims, "scp"):
        return True
    return any(scope in _names(claims, name) for name in _SCOPE_CLAIMS)


def _is_access_token(header: JsonObject, claims: JsonObject) -> bool:
    """Where the audience is a client's id, that client's ID and logout tokens pass every other check."""
    # RFC 9068 states the kind in the header, Keycloak in "typ", and Cognito in "token_use".
    if (media_type := str(header.get("typ")).lower()).endswith("+jwt"):
        return media_type.endswith("at+jwt")
    if {str(claims.get(name)).lower() for name in ("typ", "token_use")} & _NON_ACCESS_TOKEN_TYPES:
        return False
    if isinstance(claims.get("events"), dict) and _LOGOUT_EVENT in claims["events"]:
        return False
    if claims.get("typ") == "Bearer" or claims.get("token_use") == "access":
        return True
    # Authentik's access token is a copy of its ID token, with "azp" and "uid" added.
    if claims.keys() & _SCOPE_CLAIMS or claims.keys() >= {"azp", "uid"}:
        return True
    if claims.keys() & {"at_hash", "c_hash"} or str(claims.get("jti")).startswith(_OKTA_ID_PREFIX):
        return False
    # An ID token is addressed to the client that asked for it, and repeats that client's nonce.
    if "nonce" in claims and claims.get("azp") in _names(claims, "aud"):
        return False
    # The access tokens of Entra ID and Auth0 always name their client. "uti" marks Entra ID, and "|" Auth0.
    must_name_client = claims.keys() & {"nonce", "auth_time", "uti"} or "|" in claims["sub"]
    return not must_name_client or bool(claims.keys() & {"azp", "appid", "client_id", "cid"})


def _names(claims: JsonObject, path: str) -> list[str]:
    """The strings in a claim."""
    value = _claim(claims, path)
    if isinstance(value, str):
        # Only scopes are separated by spaces. "Domain Admins" is one role.
        return value.split() if path in _SCOPE_CLAIMS else [value]
    return [each for each in value if isinstance(each, str)] if isinstance(value, list) else []


def _claim(value: Any, path: str) -> Any:
    """A dot in `path` reaches into an object, or is part of a key, as in a URL or a client's id."""
    if not isinstance(value, dict):
        return None
    if path in value:
        return value[path]
    key = max((key for key in value if path.startswith(f"{key}.")), key=len, default=None)
    return None if key is None else _claim(value[key], path.removeprefix(f"{key}."))


class _IssuerKeys:
    """An issuer's public keys, for use from any loop. Concurrent requests share one fetch.

    PyJWT's own client is not used: it drops its keys when they expire during an outage, and then blocks every request.
    """

    def __init__(self, issuer: str) -> None:
        """Raises ValueError if the keys could be forged on their way from `issuer`."""
        _require_secure("The issuer", issuer)
        self._issuer = issuer.rstrip("/")
        self._name = issuer
        self._keys: list[JsonObject] = []
        self._fetched_at = -math.inf
        self._next_fetch_at = -math.inf
        self._fetcher = ThreadPoolExecutor(1, "skillrack-oidc")
        self._fetching: Future[None] | None = None
        self._lock = threading.Lock()
        self.is_down = False

    async def issuer_name(self) -> str:
        """Return the issuer with or without a final slash, as its metadata has it."""
        await self.current()
        return self._name

    async def current(self) -> list[JsonObject]:
        """Return the keys as JWKs, or none while they cannot be had."""
        age = time.monotonic() - self._fetched_at
        if age > REFRESH_SECONDS:
            if self.is_down and age < MAX_KEY_AGE_SECONDS:
                # The fetch runs in the background, or each request would wait for its timeout.
                self._start_fetch()
            else:
                await self.refresh()
        return self._keys if time.monotonic() - self._fetched_at < MAX_KEY_AGE_SECONDS else []

    async def refresh(self) -> bool:
        """Fetch the keys again. Return False if that was not tried, because of the cooldown."""
        if fetching := self._start_fetch():
            # The fetch has its own deadline, but its thread also waits for a name lookup that hangs.
            await asyncio.wait([asyncio.wrap_future(fetching)], timeout=2 * _TIMEOUT_SECONDS)
        return fetching is not None

    def start_cooldown(self) -> None:
        self._next_fetch_at = time.monotonic() + _COOLDOWN_SECONDS

    def _start_fetch(self) -> Future[None] | None:
        with self._lock:
            if self._fetching is None or self._fetching.done():
                is_due = time.monotonic() >= self._next_fetch_at
                self._fetching = self._fetcher.submit(asyncio.run, self._fetch()) if is_due else None
            return self._fetching

    async def _fetch(self) -> None:
        try:
            async with httpx2.AsyncClient(timeout=None) as client, asyncio.timeout(_TIMEOUT_SECONDS):
                keys = (await _get_object(client, await self._keys_url(client))).get("keys")
            if not isinstance(keys, list):
                raise ValueError('its key set has no "keys"')
            self._keys = [key for key in keys if isinstance(key, dict) and key.get("use", "sig") == "sig"]
            self._fetched_at = time.monotonic()
            self.is_down = False
        except Exception as error:
            # An outage is logged once, and not for each request.
            if not self.is_down:
                reason = str(error) or repr(error)
                if isinstance(error, httpx2.TransportError | TimeoutError):
                    reason += ". For a private authority set SSL_CERT_FILE, and for a proxy HTTPS_PROXY or NO_PROXY."
                log.error("The keys of the issuer %s cannot be fetched: %s", self._issuer, reason)
            self.is_down = True
            self.start_cooldown()

    async def _keys_url(self, client: httpx2.AsyncClient) -> str:
        try:
            metadata = await _get_object(client, f"{self._issuer}/.well-known/openid-configuration")
        except httpx2.HTTPStatusError:
            # A plain OAuth server has its metadata here (RFC 8414).
            parts = urlsplit(self._issuer)
            path = f"/.well-known/oauth-authorization-server{parts.path}"
            metadata = await _get_object(client, parts._replace(path=path).geturl())
        if str(metadata.get("issuer")).rstrip("/") != self._issuer:
            raise ValueError(f"its metadata names another issuer, {metadata.get('issuer')!r}")
        self._name = metadata["issuer"]
        url = str(metadata.get("jwks_uri"))
        _require_secure('Its "jwks_uri"', url)
        return url


async def _get_object(client: httpx2.AsyncClient, url: str) -> JsonObject:
    body = bytearray()
    async with client.stream("GET", url) as response:
        async for chunk in response.raise_for_status().aiter_bytes():
            body += chunk
            if len(body) > _MAX_DOCUMENT_BYTES:
                raise ValueError(f"{url} exceeds the limit of {limits.format_size(_MAX_DOCUMENT_BYTES)}")
    document = json.loads(body)
    if not isinstance(document, dict):
        raise ValueError(f"{url} is not a JSON object")
    return document


def _require_secure(what: str, url: str) -> None:
    if not is_secure(urlsplit(url)):
        raise ValueError(f"{what} is {url!r}. It must be an https address, or http on localhost.")
