"""Reading one config, and joining several. A bad server is a diagnostic; a bad file or policy raises ConfigError."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from skillrack.config import dialects, document, policies, spec
from skillrack.config.credentials import credentials
from skillrack.config.document import Document
from skillrack.config.secrets import secrets
from skillrack.config.spec import ServerSpec
from skillrack.config.translate import forwarded_variables, is_disabled, translate
from skillrack.config.variables import Variables, read_env_file
from skillrack.types import jsondata
from skillrack.types.diagnostic import Diagnostic, DiagnosticError
from skillrack.types.errors import ConfigError
from skillrack.types.names import strip_server_prefix
from skillrack.types.policy import ConfigPolicy, FilePolicy, Policy
from skillrack.types.text import Masker, did_you_mean


@dataclass(frozen=True)
class Origin:
    """Where one config comes from. A path is fixed at once, so a later change of directory does not move it."""

    source: str
    path: Path | None = None
    data: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, given: str | os.PathLike[str] | Mapping[str, Any]) -> "Origin":
        if isinstance(given, Mapping):
            return cls("config", data=given)
        return cls(os.fspath(given), Path(os.path.abspath(os.path.expanduser(given))))


@dataclass(frozen=True)
class File:
    servers: dict[str, ServerSpec]
    policy: Policy
    profiles: dict[str, Policy]
    diagnostics: tuple[Diagnostic, ...]
    inputs: tuple[Path, ...]
    """The other files that its meaning depends on."""


@dataclass(frozen=True)
class Config:
    servers: dict[str, ServerSpec]
    policy: ConfigPolicy
    diagnostics: tuple[Diagnostic, ...]
    files: tuple[File, ...] = field(compare=False)


def load(origin: Origin) -> File:
    read = (
        document.read(origin.path, origin.source) if origin.path else Document(dict(origin.data or {}), origin.source)
    )
    try:
        return _file(read)
    except RecursionError:
        raise ConfigError(f"the config {jsondata.TOO_DEEP}.", "Flatten it.", origin.source) from None


def join(files: Sequence[File]) -> Config:
    """Of two servers with one id, the earlier wins. Policies do not compete: all apply."""
    servers: dict[str, ServerSpec] = {}
    policies, notes = [], []
    for file in files:
        won = [server for server in file.servers.values() if servers.setdefault(server.id, server) is server]
        approved = frozenset(
            (each.id, strip_server_prefix(each.id, name)) for each in won for name in each.entry.auto_approve
        )
        policies.append(FilePolicy(file.policy, file.profiles, approved))
        lost = [server for server in file.servers.values() if servers[server.id] is not server]
        silenced = tuple(f'server "{server.id}"' for server in lost)
        notes += [note for note in file.diagnostics if not note.message.startswith(silenced)]
        for server in lost:
            message = f"is overridden by the one in {servers[server.id].source}."
            notes.append(server.diagnostic("info", "server_overridden", message, "Rename it to use both."))
    return Config(servers, tuple(policies), tuple(notes), tuple(files))


def _file(read: Document) -> File:
    version = read.data.get("version", 1)
    if "servers" in read.data and isinstance(version, int) and version != 1:
        raise ConfigError(f"the config has version {version}.", "Write 1, or upgrade skillrack.", read.source)
    policy, profiles = policies.read(read)
    notes: list[Diagnostic] = []
    inputs = [read.path.parent / ".env"] if read.path else []
    dotenv = _dotenv(inputs[0], notes) if inputs else {}
    servers: dict[str, ServerSpec] = {}
    for found in dialects.servers(read, notes):
        if found.id not in servers:
            variables = Variables(found.folder, read.path.parent if read.path else found.folder, dotenv)
            servers[found.id] = _server(found, read, variables, notes)
            inputs += variables.files
    for key in document.repeated(read.data):
        if key in dialects.CONTAINERS:
            message = f'"{key}" stands twice, and only the last one is read.'
            notes.append(Diagnostic("warning", "config_repeated_key", read.source, message, "Merge the two."))
    if not servers:
        notes += _misplaced(read)
    return File(servers, policy, profiles, tuple(notes), tuple(inputs))


def _dotenv(path: Path, notes: list[Diagnostic]) -> dict[str, str]:
    try:
        return read_env_file(path) if path.is_file() else {}
    except DiagnosticError as problem:
        notes.append(Diagnostic("warning", problem.code, str(path), problem.message, problem.hint))
        return {}


def _server(found: dialects.Found, read: Document, variables: Variables, notes: list[Diagnostic]) -> ServerSpec:
    server = ServerSpec(found.id, read.source, read.lines.get(found.id), written=found.entry)
    if found.switched_off or is_disabled(found.entry):
        return replace(server, disabled=True)
    if dialects.is_client(found.entry):
        return replace(server, client=found.entry)

    def warn(code: str, message: str, hint: str | None) -> None:
        notes.append(server.diagnostic("warning", code, f": {message}", hint))

    try:
        if not found.id.strip():
            raise DiagnosticError("server_invalid", "its name is empty.", "Give it a name.")
        translated = translate(found.entry, found.container, warn)
        template = spec.check(translated)
        entry = spec.resolve(template, forwarded_variables(found.entry), variables, found.folder)
    except DiagnosticError as problem:
        notes.append(server.diagnostic("error", problem.code, f"was not started: {problem.message}", problem.hint))
        return replace(server, problem=problem.message)
    if entry.id not in (None, found.id):
        warn("config_unknown_key", f'its "id" is "{entry.id}", but the key names it.', "Make the two the same.")
    found_credentials = credentials(entry, variables.used)
    return replace(
        server,
        entry=entry,
        template=template,
        disabled=entry.disabled,
        masker=Masker([*secrets(entry, variables.used), *found_credentials]),
        credential_masker=Masker(found_credentials),
    )


def _misplaced(read: Document) -> list[Diagnostic]:
    """Servers under a key that no host uses would otherwise vanish without a word."""
    for key, value in read.data.items():
        inside = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
        if key in ("command", "url") or any(map(dialects.is_entry, inside)):
            hint = did_you_mean(str(key), dialects.CONTAINERS) or 'Put each server, by name, under "mcpServers".'
            message = f'no servers were found: "{key}" is not a place for them.'
            return [Diagnostic("warning", "config_unknown_key", read.source, message, hint, read.lines.get(key))]
    return []
