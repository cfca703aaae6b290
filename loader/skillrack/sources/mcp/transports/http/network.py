"""The one place that opens connections for a remote server: to the server, to its OAuth endpoints, and to proxies."""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from io import BytesIO
from typing import Any
from urllib.parse import quote, urljoin, urlsplit
from urllib.request import getproxies
from weakref import WeakSet

import aiohttp
from aiohttp.connector import Connection
from yarl import URL

from skillrack.core.policy import address_guard
from skillrack.core.policy.address_guard import AddressGuard, AddressRefusedError
from skillrack.sources.config.schema import ClientCertificate, ClientCredentials, ServerEntry
from skillrack.sources.mcp.transport_base import ConnectionLostError, NotSentError
from skillrack.sources.mcp.transports.http.proxies import proxy_for, proxy_hint
from skillrack.support import limits, system
from skillrack.support.threads import ThreadPool
from skillrack.support.version import __version__

EVENT_STREAM = "text/event-stream"
USER_AGENT = f"skillrack/{__version__}"

# Only connecting has a timeout here. Calls have their own, and a stream may be silent for hours.
_TIMEOUT = aiohttp.ClientTimeout(total=None, connect=15)
# Node and uvicorn close an idle connection after 5 s. A request sent at that moment would have an unknown outcome.
_KEEPALIVE_SECONDS = 4.0
# aiohttp's default of 8 KiB is too small for some cookies and OAuth challenges.
_MAX_HEADER_BYTES = 64 * limits.KIB
# A chunk is handled without a pause, and may hold thousands of events.
_CHUNK_BYTES = 64 * limits.KIB
_YIELD_AFTER_BYTES = 16 * limits.KIB
# Only this many addresses of a tenant's server are tried, because each may take the whole time for connecting.
_MAX_ADDRESSES_TRIED = 4

NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
"""What aiohttp raises when a connection breaks, or when a response is not valid HTTP."""

_URL_PUNCTUATION = "%/:?@!$&'()*+,;=[]"

_AUTHORITY_HINT = "If a private authority signed it, set SSL_CERT_FILE to a PEM file with that authority's certificate."
# OpenSSL's codes for a certificate that is not yet valid, has expired, or is for another name or address.
_NOT_ABOUT_THE_AUTHORITY = (9, 10, 62, 64)
# Many servers refuse a client's certificate only by closing the connection, and with TLS 1.3 after the handshake.
_CLIENT_CERTIFICATE_HINT = 'If the server requires a client certificate, check its "client_certificate".'


class UnreachableError(NotSentError):
    """No connection could be made, so nothing was sent."""

    def __init__(self, reason: str, hint: str | None = None) -> None:
        super().__init__(f"it could not be reached ({reason})", hint)


def connection_broke(error: BaseException, hint: str | None = None) -> ConnectionLostError:
    """Our error for one of `NETWORK_ERRORS`. Its text is left out, since that may quote a URL or a header."""
    return ConnectionLostError(f"the connection broke ({_error_name(error)})", hint)


def _error_name(error: BaseException) -> str:
    """Return OpenSSL's name for the cause, such as "tlsv13 alert certificate required", or else the error's type."""
    reason = getattr(error.__cause__, "reason", None) if isinstance(error.__cause__, ssl.SSLError) else None
    return reason.lower().replace("_", " ") if reason else type(error).__name__


async def read_start(response: aiohttp.ClientResponse, size: int) -> bytes:
    """Return the first `size` bytes of the decompressed body, and release the response. Raises ConnectionLostError."""
    body = bytearray()
    try:
        while len(body) < size and not response.content.at_eof():
            body += await read_chunk(response)
    except NETWORK_ERRORS as error:
        raise connection_broke(error) from None
    finally:
        response.release()
    del body[size:]
    return bytes(body)


async def read_chunk(response: aiohttp.ClientResponse) -> bytes:
    """Return the next part of the decompressed body. Raises one of `NETWORK_ERRORS`."""
    chunk = await response.content.read(_CHUNK_BYTES)
    # A compressed body can supply chunk after chunk without ever waiting for the socket.
    if len(chunk) > _YIELD_AFTER_BYTES:
        await asyncio.sleep(0)
    return chunk


def is_event_stream(response: aiohttp.ClientResponse) -> bool:
    # `response.content_type` would run the e-mail parser of the standard library.
    return response.headers.get("Content-Type", "").lower().startswith(EVENT_STREAM)


class ConnectionPool:
    """The sockets to one server. Its users share them, so that a new user needs no TLS handshake and no buffers."""

    def __init__(self, threads: ThreadPool, guard: AddressGuard | None = None) -> None:
        self.threads = threads
        self._guard = guard
        self._connector: _Connector | None = None
        self._open_clients = 0

    @asynccontextmanager
    async def client(self, entry: ServerEntry) -> AsyncIterator["HttpClient"]:
        """Open a client with cookies of its own. The sockets are closed when the last client is."""
        connector = self._connector or (_GuardedConnector(self._guard, self.threads) if self._guard else _Connector())
        self._connector = connector
        self._open_clients += 1
        try:
            async with aiohttp.ClientSession(
                connector=connector,
                connector_owner=False,
                # `unsafe` accepts cookies from a server that is addressed by IP.
                cookie_jar=aiohttp.CookieJar(unsafe=True, quote_cookie=False),
                timeout=_TIMEOUT,
                max_line_size=_MAX_HEADER_BYTES,
                max_field_size=_MAX_HEADER_BYTES,
            ) as session:
                yield HttpClient(session, entry, connector.proxy_variables, self.threads)
        finally:
            self._open_clients -= 1
            if not self._open_clients:
                self._connector = None
                await connector.close()


@dataclass
class HttpClient:
    """Sends single requests. It follows no redirect, and adds no credentials but the entry's client certificate."""

    _session: aiohttp.ClientSession
    _entry: ServerEntry
    _proxy_variables: Mapping[str, str]
    _threads: ThreadPool
    _options_by_origin: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict)

    async def send(
        self, method: str, url: URL, headers: Mapping[str, str], body: bytes | None = None
    ) -> aiohttp.ClientResponse:
        """Return the response once its headers have arrived. The caller must release it.

        Raises:
            UnreachableError: Nothing was sent.
            ConnectionLostError: The request may have been sent.
        """
        origin = (url.scheme, url.raw_authority)
        if (options := self._options_by_origin.get(origin)) is None:
            options = self._options_by_origin[origin] = await self._options_for(url)
        # aiohttp warns about a large body in bytes, which it would write without letting the loop run.
        data = BytesIO(body) if body and len(body) > limits.MIB else body
        try:
            return await self._session.request(method, url, headers=headers, data=data, **options)
        except aiohttp.InvalidURL:
            raise UnreachableError("its address is not valid") from None
        except UnreachableError as error:
            error.hint = error.hint or proxy_hint(url)
            raise
        except NETWORK_ERRORS as error:
            hint = _CLIENT_CERTIFICATE_HINT if url.scheme == "https" else proxy_hint(url)
            raise connection_broke(error, hint) from None
        except ValueError:
            raise UnreachableError("a header holds a character that HTTP does not allow") from None

    async def _options_for(self, url: URL) -> dict[str, Any]:
        try:
            proxy = proxy_for(url, self._proxy_variables)
        except ValueError:
            reason = "the proxy in the environment is not an http:// or https:// address"
            raise UnreachableError(reason, proxy_hint(url)) from None
        options: dict[str, Any] = {"proxy": proxy, "allow_redirects": False}
        if url.scheme == "https" or (proxy and proxy.scheme == "https"):
            options["ssl"] = await self._threads.run(_tls_context, self._certificate_for(url))
        return options

    def _certificate_for(self, url: URL) -> ClientCertificate | None:
        """A server chooses where OAuth requests go, so only the origins that the entry names get the certificate."""
        entry = self._entry
        named = (entry.url, isinstance(entry.auth, ClientCredentials) and entry.auth.issuer)
        is_named = entry.client_certificate and any(is_same_origin(URL(each), url) for each in named if each)
        return entry.client_certificate if is_named else None


def _tls_context(certificate: ClientCertificate | None) -> ssl.SSLContext:
    """Raises UnreachableError if a file cannot be loaded."""
    try:
        # A renewed certificate is used from the next connection on.
        modified = certificate and os.stat(certificate.cert).st_mtime_ns
        return _load_tls_context(certificate, modified, os.getenv("SSL_CERT_FILE"), os.getenv("SSL_CERT_DIR"))
    except (OSError, ValueError) as error:
        cause = "" if isinstance(error, ssl.SSLError | ValueError) else f": {error.strerror}"
        hint = 'It needs a PEM file as "cert", the matching "key", and the "passphrase" if that is encrypted.'
        raise UnreachableError(f'its "client_certificate" cannot be loaded{cause}', hint) from None


@lru_cache
def _load_tls_context(certificate: ClientCertificate | None, *cache_key: object) -> ssl.SSLContext:
    """Loading the trusted certificates takes tens of milliseconds and a megabyte, so all servers share the result."""
    import httpx2

    try:
        context = httpx2.create_ssl_context()
    except OSError as error:
        reason = f"the certificates in SSL_CERT_FILE cannot be loaded: {error.strerror}"
        raise UnreachableError(reason, "Set SSL_CERT_FILE to a PEM file, or unset it.") from None
    if certificate:
        # Without a passphrase, OpenSSL would ask for one on the host's terminal.
        context.load_cert_chain(certificate.cert, certificate.key, certificate.passphrase or "")
    return context


class _Connector(aiohttp.TCPConnector):
    """Detects requests that were never sent. Every request passes `connect` first, even on a reused socket."""

    def __init__(self) -> None:
        # Sockets are not limited, so a reply to a server's question never queues behind the calls that wait for it.
        super().__init__(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS)
        self.proxy_variables = getproxies()
        self._used: WeakSet[object] = WeakSet()

    async def connect(
        self, req: aiohttp.ClientRequest, traces: list[Any], timeout: aiohttp.ClientTimeout
    ) -> Connection:
        while True:
            try:
                connection = await super().connect(req, traces, timeout)
            except NETWORK_ERRORS as error:
                raise _unreachable(error) from None
            if connection.protocol not in self._used or not _is_stale(connection):
                self._used.add(connection.protocol)
                return connection
            connection.close()


class _GuardedConnector(_Connector):
    """Connects to the very address of a tenant's server that the guard has checked, also through a proxy.

    If aiohttp or the proxy resolved the name again, it could get another answer.
    """

    def __init__(self, guard: AddressGuard, threads: ThreadPool) -> None:
        super().__init__()
        self._guard = guard
        self._threads = threads

    async def connect(
        self, req: aiohttp.ClientRequest, traces: list[Any], timeout: aiohttp.ClientTimeout
    ) -> Connection:
        url = req.url
        hostname = url.raw_host or ""
        if self._guard.is_allowed(hostname, url.port):
            return await super().connect(req, traces, timeout)
        addresses = await self._checked_addresses(url.scheme, hostname)
        # The certificate is still checked against the name, and the Host header has been set already.
        req.server_hostname = hostname.removesuffix(".")
        for address in addresses[:_MAX_ADDRESSES_TRIED]:
            req.url = url.with_host(address)
            try:
                return await super().connect(req, traces, timeout)
            except UnreachableError as error:
                failure = error
        # The original error would name the proxy, an internal address that a tenant must not learn.
        raise UnreachableError("the proxy made no connection to it") if req.proxy else failure

    async def _checked_addresses(self, scheme: str, hostname: str) -> list[str]:
        try:
            address_guard.check_url(scheme, hostname)
            async with asyncio.timeout(_TIMEOUT.connect):
                return await self._threads.run(address_guard.public_addresses, hostname, owner=self._guard)
        except AddressRefusedError as error:
            raise UnreachableError(str(error)) from None
        except TimeoutError:
            raise UnreachableError(f"the name {hostname} was not resolved in time") from None


def _is_stale(connection: Connection) -> bool:
    """Whether the server has closed this idle socket or sent stray data on it.

    aiohttp notices a closed socket only when the loop runs, and a host may block the loop between two calls.
    """
    if connection.transport is None or connection.protocol is None or connection.protocol.should_close:
        return True
    return system.is_closed_by_peer(connection.transport.get_extra_info("socket"))


def _unreachable(error: BaseException) -> UnreachableError:
    # aiohttp's own text may quote the URL of the server or the proxy, with their credentials.
    match error:
        case TimeoutError():
            return UnreachableError("no answer")
        case aiohttp.ClientHttpProxyError():
            return UnreachableError(f"the proxy answered HTTP {error.status}")
        case aiohttp.ClientConnectorCertificateError(certificate_error=ssl.SSLCertVerificationError() as cause):
            hint = "Check its address, and its certificate's names and dates."
            reason = f"its certificate was not accepted: {cause.verify_message}"
            return UnreachableError(reason, hint if cause.verify_code in _NOT_ABOUT_THE_AUTHORITY else _AUTHORITY_HINT)
        case aiohttp.ClientSSLError() | aiohttp.ClientConnectorError(os_error=ConnectionResetError()):
            hint = f"Check that its address speaks https. {_CLIENT_CERTIFICATE_HINT}"
            return UnreachableError(f"the TLS handshake failed: {_error_name(error)}", hint)
        case aiohttp.ClientConnectorDNSError():
            return UnreachableError(f"the name {error.host} was not found")
        case aiohttp.ClientConnectorError(errno=int(number)):
            proxy = "proxy " if isinstance(error, aiohttp.ClientProxyConnectionError) else ""
            return UnreachableError(f"{proxy}{error.host}:{error.port}: {os.strerror(number)}")
    return UnreachableError(type(error).__name__)


def parse_url(text: str, base: URL | None = None) -> URL:
    """Return an absolute URL without user name, password and fragment.

    Percent-escapes stay as they are written, since a signature may cover them.

    Raises:
        ValueError: `text` is not a valid URL.
    """
    text = urljoin(str(base), text) if base else text
    parts = urlsplit(text)
    target = f"{parts.path or '/'}?{parts.query}" if parts.query else parts.path or "/"
    return URL(f"{URL(text).origin()}{quote(target, safe=_URL_PUNCTUATION)}", encoded=True)


def is_same_origin(url: URL, other: URL) -> bool:
    """Whether `other` may get the headers meant for `url`. An upgrade to https on the default ports counts."""
    is_upgrade = (url.scheme, url.port, other.scheme, other.port) == ("http", 80, "https", 443)
    return url.raw_host == other.raw_host and (is_upgrade or (url.scheme, url.port) == (other.scheme, other.port))
