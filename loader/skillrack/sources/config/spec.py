"""A server's entry, validated and with its variables expanded: all that is needed to start it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError

from skillrack.core.policy.address_guard import AddressGuard
from skillrack.sources.config.document import BACKSLASH_HINT
from skillrack.sources.config.schema import (
    LAUNCH_FIELDS,
    ClientCertificate,
    ClientCredentials,
    SandboxEntry,
    ServerEntry,
    describe_errors,
    invalid,
)
from skillrack.sources.config.variables import Variables, unset
from skillrack.support import jsondata
from skillrack.support.errors import Diagnostic, DiagnosticError, Severity
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import Masker, shorten

_CONTROL = re.compile(r"[\x00-\x1f]")
_WINDOWS_PATH = re.compile(r"[A-Za-z]:[\x00-\x1f\\]")


@dataclass(frozen=True)
class ServerSpec:
    """One configured server."""

    id: str
    source: str = field(compare=False)
    line: int | None = field(compare=False)
    entry: ServerEntry = field(default_factory=ServerEntry)
    """Empty for a server that is disabled, broken, or a host's own client."""
    template: ServerEntry = field(default_factory=ServerEntry, compare=False, repr=False)
    """The entry before its variables were expanded."""
    variable_names: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """The variables and files whose values are in its entry."""
    masker: Masker = field(default_factory=lambda: Masker(()), compare=False)
    """Masks every value that might be secret. For errors, diagnostics and logs."""
    credential_masker: Masker = field(default_factory=lambda: Masker(()), compare=False)
    """Masks only tokens, keys and passwords. For successful results, which a false positive would corrupt."""
    client: Any = field(default=None, compare=False, repr=False)
    raw_entry: Any = field(default=None, compare=False, repr=False)
    """The entry as it is in the file."""
    disabled: bool = False
    problem: str | None = None
    """Why it cannot be started."""
    diagnostics: tuple[Diagnostic, ...] = field(default=(), compare=False, repr=False)
    """The problems in its entry."""
    plugin: str | None = None
    """The name of the plugin that supplies it."""
    guard: AddressGuard | None = field(default=None, compare=False, repr=False)
    """Limits where a tenant's server may be. The host's own servers have none."""
    copy_of: "ServerSpec | None" = field(default=None, compare=False, repr=False)
    """The configured server, if this one has the credentials of one user."""

    @property
    def from_tenant(self) -> bool:
        """A tenant's server gets nothing of the host's: no login, cache or trace context."""
        return self.guard is not None

    @property
    def uses_cache(self) -> bool:
        """Whether what it lists is kept on disk."""
        return self.client is None and not self.from_tenant and self.copy_of is None

    @property
    def usable(self) -> bool:
        """Whether it can be started."""
        return not self.disabled and self.problem is None

    @property
    def required(self) -> bool:
        """Whether the host is not ready without it. A server that cannot be started has only `raw_entry`."""
        if self.problem is None:
            return self.entry.required and not self.disabled
        return isinstance(self.raw_entry, Mapping) and self.raw_entry.get("required") in (True, "true")

    @cached_property
    def roles(self) -> frozenset[str]:
        """The roles that it is for. They also hide the state of a server that cannot be started."""
        if self.problem is None or not isinstance(self.raw_entry, Mapping):
            return self.entry.required_roles
        written = self.raw_entry.get("roles") or []
        return frozenset(map(str, written if isinstance(written, list | tuple) else [written]))

    @property
    def launch_digest(self) -> str:
        """A hash of what is started or connected to."""
        return jsondata.digest([self.id, self.entry.model_dump(mode="json", include=set(LAUNCH_FIELDS))])

    def failed(self, error: DiagnosticError) -> "ServerSpec":
        """Return this server as one that cannot be started, because of `error`."""
        diagnostic = self.diagnostic("error", error.code, f"was not started: {error.message}", error.hint)
        return replace(self, problem=error.message, diagnostics=(*self.diagnostics, diagnostic))

    def diagnostic(self, severity: Severity, code: str, message: str, hint: str | None) -> Diagnostic:
        """Return a masked diagnostic whose text is the server's name followed by `message`."""
        text = self.masker.text(f'server "{self.id}"{"" if message[0] == ":" else " "}{message}')
        return Diagnostic(severity, code, self.source, text, hint and self.masker.text(hint), self.line)


def validate(translated: Mapping[str, Any]) -> ServerEntry:
    """Return the model for an entry in our own keys. Raises DiagnosticError."""
    try:
        entry = ServerEntry.model_validate(translated)
    except ValidationError as error:
        raise invalid(describe_errors(error), "Fix these keys in the entry.") from None
    # A Windows path such as "C:\tools\new" is valid JSON, but contains a tab and a newline.
    windows_paths = filter(_WINDOWS_PATH.match, (*entry.args, *entry.env.values()))
    for path in (entry.command, entry.cwd, entry.env_file, *windows_paths):
        if path and (found := _CONTROL.search(path)):
            message = f"one of its paths contains the control character {found[0]!r}."
            raise invalid(message, BACKSLASH_HINT)
    return entry


def resolve(entry: ServerEntry, variables: Variables, forwarded: Sequence[str] = ()) -> ServerEntry:
    """Return the entry with its variables expanded and its paths made absolute. Raises DiagnosticError.

    The variables named in `forwarded` are added to a local server's environment if they are set.
    """
    expanded = _resolve_local(entry, variables, forwarded) if entry.command else _resolve_remote(entry, variables)
    resolved = entry.model_copy(update=expanded)
    try:
        jsondata.copy(resolved.model_dump())
    except jsondata.NotJsonError as error:
        message = f'"{".".join(error.path)}" is not valid Unicode.'
        raise invalid(message, "Write the value, and any variable in it, as UTF-8.") from None
    return resolved


def sandbox_paths(sandbox: SandboxEntry, variables: Variables) -> JsonObject:
    """Return a sandbox's paths and globs, with variables expanded. Raises DiagnosticError."""
    # The sandbox is imported only now, because most configs have none.
    from skillrack.backends.sandbox.sandbox import checked_glob

    def expand(text: str) -> str:
        # An empty variable must not give the sandbox the whole project.
        if not (expanded := variables.expand_path(text)) and text:
            raise unset(shorten(text), "")
        return expanded

    try:
        hidden = tuple(checked_glob(expand(glob)) for glob in sandbox.hidden)
    except ValueError as error:
        raise invalid(f"{error}.", 'Fix "hidden".') from None
    return {
        "workspace": str(variables.workspace / expand(sandbox.workspace)),
        "readable": tuple(str(variables.workspace / expand(path)) for path in sandbox.readable),
        # These two stay relative to the sandbox's workspace.
        "hidden": hidden,
        "writable": tuple(map(expand, sandbox.writable)),
    }


def _resolve_local(entry: ServerEntry, variables: Variables, forwarded: Sequence[str]) -> JsonObject:
    env = {name: variables.expand_env_value(value) for name, value in entry.env.items()}
    if entry.env_file:
        env = variables.read_env_file(entry.env_file) | env
    return {
        "command": variables.expand_path((entry.command or "").strip()),
        "args": tuple(map(variables.expand_path, entry.args)),
        "cwd": str(variables.workspace / variables.expand_path(entry.cwd or ".")),
        "env": {name: variables.environment[name] for name in forwarded if name in variables.environment} | env,
        "sandbox": entry.sandbox and entry.sandbox.model_copy(update=sandbox_paths(entry.sandbox, variables)),
    }


def _resolve_remote(entry: ServerEntry, variables: Variables) -> JsonObject:
    url = variables.expand(entry.url or "").strip()
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise invalid('its "url" is not an http or https address.', "Write https://host/path.")
    auth = entry.auth
    if isinstance(auth, ClientCredentials):
        auth = auth.model_copy(update={key: variables.expand(value) for key, value in auth if isinstance(value, str)})
    headers = {name: variables.expand(value).strip() for name, value in entry.headers.items()}
    for name, value in headers.items():
        if _CONTROL.search(name + value):
            raise invalid(f"the header {name!r} contains a line break.", "Remove it from the value.")
    user_headers = {name: variables.expand(value, keep_context=True) for name, value in entry.user_headers.items()}
    expanded: JsonObject = {"url": url, "auth": auth, "headers": headers, "user_headers": user_headers}
    if certificate := entry.client_certificate:
        cert = variables.workspace / variables.expand_path(certificate.cert)
        key = variables.workspace / variables.expand_path(certificate.key) if certificate.key else cert
        # This makes a sandbox hide the key.
        variables.files.append(key)
        passphrase = certificate.passphrase and variables.expand(certificate.passphrase)
        expanded["client_certificate"] = ClientCertificate(cert=str(cert), key=str(key), passphrase=passphrase)
    return expanded
