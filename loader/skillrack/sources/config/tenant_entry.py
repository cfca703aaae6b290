"""A server's entry as a tenant gives it. Only the keys named here are accepted, and nothing in it is expanded."""

from collections.abc import Mapping
from typing import Any, NoReturn
from urllib.parse import urlsplit

from skillrack.core.policy.address_guard import AddressGuard, AddressRefusedError, check_url
from skillrack.core.policy.urls import DEFAULT_PORTS
from skillrack.sources.config import spec
from skillrack.sources.config.load import with_entry
from skillrack.sources.config.schema import ClientCredentials, ServerEntry, invalid
from skillrack.sources.config.secrets import credentials, secrets
from skillrack.sources.config.spec import ServerSpec
from skillrack.sources.config.translate import translate
from skillrack.sources.config.variables import Variables
from skillrack.support import jsondata, limits
from skillrack.support.errors import ConfigError, DiagnosticError
from skillrack.support.text import shorten

MAX_ENTRY_BYTES = 64 * limits.KIB
MAX_ID_LENGTH = 64
# Each glob is matched against every tool, and each secret is looked for in every result.
MAX_ITEMS = 100
MAX_SECRETS = 250
# A tenant must not be able to keep a connection or a call open for as long as it likes.
MAX_TIMEOUT_SECONDS = 300

_DEFAULTS = {"startup_timeout_seconds": 30, "idle_timeout_seconds": 30}
_TIMEOUT_KEYS = ("timeout_seconds", *_DEFAULTS)
_KEYS = (
    *("url", "transport", "type", "headers", "auth", "name", "description", "disabled", "tool_filter", "resources"),
    *_TIMEOUT_KEYS,
)
# With these, a request could reach another site than the one that its URL names, or end early.
_CONNECTION_HEADERS = ("host", "content-length", "transfer-encoding", "connection", "upgrade", "proxy-authorization")


class _NoVariables(Variables):
    def expand(self, text: str, depth: int = 0, *, keep_context: bool = False) -> str:
        return text


def read(id: str, written: Mapping[str, Any], source: str, guard: AddressGuard) -> ServerSpec:
    """Return the spec of a server of the tenant that messages call `source`. Raises ConfigError."""
    try:
        if not id.strip() or not id.isprintable() or len(id) > MAX_ID_LENGTH:
            raise invalid("its id is not valid.", f"Use from 1 to {MAX_ID_LENGTH} printable characters.")
        translated = translate(_checked_copy(written), "servers", _refuse_warning)
        entry = spec.resolve(spec.validate(_DEFAULTS | translated), _NoVariables())
        _check_settings(entry)
        if entry.url:
            _check_address(entry.url, guard)
    except DiagnosticError as error:
        raise ConfigError(f'server "{shorten(id)}" was not added: {error.message}', error.hint, source) from None
    return with_entry(ServerSpec(id, source, None, guard=guard), entry, entry, {})


def _checked_copy(written: object) -> jsondata.JsonObject:
    if not isinstance(written, Mapping):
        raise invalid("its entry is not an object.", 'Write {"url": "https://..."}.')
    for key in written:
        if key not in _KEYS:
            raise invalid(f'a tenant\'s server cannot have the key "{shorten(str(key))}".', f"Use {', '.join(_KEYS)}.")
    if not written.get("url"):
        raise invalid('it has no "url".', 'Write {"url": "https://..."}.')
    try:
        copied: jsondata.JsonObject = jsondata.copy(dict(written))
    except jsondata.NotJsonError as error:
        raise invalid(f"a value in its entry {error.reason}.", "Give JSON data.") from None
    if len(jsondata.compact(copied).encode()) > MAX_ENTRY_BYTES:
        raise invalid(f"its entry is past the limit of {limits.format_size(MAX_ENTRY_BYTES)}.", "Shorten it.")
    return copied


def _check_settings(entry: ServerEntry) -> None:
    has_own_client = isinstance(entry.auth, ClientCredentials) and entry.auth.grant == "client_credentials"
    if entry.auth and not (has_own_client or entry.per_user):
        hint = 'Put a token under "headers", or give "auth" a "client_id" and a "client_secret", or "per_user": true.'
        raise invalid("a tenant's server cannot use the host's logins.", hint)
    if max(len(entry.headers), len(entry.tool_filter.allow), len(entry.tool_filter.deny)) > MAX_ITEMS:
        raise invalid(f"its headers or a list of its tools are past the limit of {MAX_ITEMS} items.", "Remove some.")
    if len({*secrets(entry, {}), *credentials(entry, {})}) > MAX_SECRETS:
        raise invalid(f"its entry has more than the limit of {MAX_SECRETS} values that may be secret.", "Remove some.")
    for name in entry.headers:
        if name.strip().lower() in _CONNECTION_HEADERS:
            raise invalid(f'a tenant\'s server cannot set the header "{name}".', "Remove it.")
    for key in _TIMEOUT_KEYS:
        if getattr(entry, key) > MAX_TIMEOUT_SECONDS:
            raise invalid(f'"{key}" is past the limit of {MAX_TIMEOUT_SECONDS} s.', "Lower it.")


def _check_address(url: str, guard: AddressGuard) -> None:
    """Refuse a bad address early. Each connection checks the address again, which is what enforces the rule."""
    parts = urlsplit(url)
    hostname = parts.hostname or ""
    if not guard.is_allowed(hostname, parts.port or DEFAULT_PORTS[parts.scheme]):
        try:
            check_url(parts.scheme, hostname)
        except AddressRefusedError as error:
            hint = "Give a public https address, or have the host add this one to allow_hosts."
            raise invalid(f"{error}.", hint) from None


def _refuse_warning(code: str, message: str, hint: str | None) -> NoReturn:
    raise invalid(message, hint)
