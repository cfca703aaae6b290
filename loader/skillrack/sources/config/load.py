"""Loads one config, and joins several. A bad server is a diagnostic; a bad file or policy raises ConfigError."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from skillrack.model.context_values import parse_fixed_value
from skillrack.model.policy import ConfigPolicy, FilePolicy, Policy
from skillrack.sources.config import client_settings, dialects, document, restrictions, sandbox, spec
from skillrack.sources.config.dialects import CONTAINERS, POLICY_SECTIONS, is_entry
from skillrack.sources.config.document import Document, TransientReadError, duplicate_keys, lookup
from skillrack.sources.config.pins import Pins
from skillrack.sources.config.restrictions import ClientRules
from skillrack.sources.config.schema import ConfigFile, SandboxSettings, ServerEntry, invalid
from skillrack.sources.config.secrets import credentials, credentials_in, secrets
from skillrack.sources.config.spec import ServerSpec
from skillrack.sources.config.translate import MAX_KEYS, forwarded_variables, is_disabled, translate
from skillrack.sources.config.variables import Variables, read_dotenv, unset
from skillrack.support import jsondata, limits
from skillrack.support.errors import ConfigError, Diagnostic, DiagnosticError
from skillrack.support.text import Masker, did_you_mean, is_typo

# VS Code also keeps its servers under "servers", beside "inputs".
_TOP_LEVEL_KEYS = (*ConfigFile.model_fields, *CONTAINERS, "$schema", "inputs", "mcp")

# Each server may be a process. The largest real configs have about a hundred.
MAX_SERVERS = 1_000
# Many entries can name one large variable or file.
MAX_TOTAL_EXPANDED = 4 * limits.MIB

_POLICY_KEYS = frozenset(each.name for each in fields(Policy))


@dataclass(frozen=True)
class Origin:
    """Where one config comes from: a file, a mapping, a folder of plugins, or a lock file."""

    source: str
    """Its name in messages."""
    path: Path | None = None
    data: Mapping[str, Any] | None = None
    reader: Callable[[], "File"] | None = None
    """Loads it, if `path` is not a config file."""

    @classmethod
    def of(cls, config: "str | os.PathLike[str] | Mapping[str, Any] | Origin") -> "Origin":
        """A path is made absolute at once, so that a later change of working folder does not affect it."""
        if isinstance(config, Origin):
            return config
        if isinstance(config, Mapping):
            return cls("config", data=config)
        return cls(os.fspath(config), Path(os.path.abspath(os.path.expanduser(config))))


@dataclass(frozen=True)
class File:
    """One loaded config."""

    servers: dict[str, ServerSpec] = field(default_factory=dict)
    policy: Policy = field(default_factory=Policy)
    profiles: dict[str, Policy] = field(default_factory=dict)
    diagnostics: tuple[Diagnostic, ...] = ()
    dependencies: tuple[Path, ...] = ()
    """The other files that it was loaded from."""
    secret_files: tuple[Path, ...] = ()
    """Its .env, and those of its dependencies that an `env_file` or a `{file:...}` names."""
    client_rules: tuple[restrictions.Rule, ...] = ()
    """Another MCP client's restrictions, which `join` applies."""
    must_retry: bool = field(default=False, compare=False)
    """A part of it could not be read, for a reason that may pass."""
    sandbox: SandboxSettings | None = None
    credentials: set[str] = field(default_factory=set, compare=False, repr=False)
    """Those of its .env and its sandbox, and those that are written in its entries, also in unused ones."""
    pins: Pins = field(default_factory=dict)
    """Only a lock file has any."""
    folder: Path | None = field(default=None, compare=False)
    """Where a config file is, or a lock that is beside one."""
    is_config: bool = field(default=False, compare=False)
    """False for plugins, locks and the servers from `add_server`."""


@dataclass(frozen=True)
class Config:
    """All the configs of a registry, joined."""

    servers: dict[str, ServerSpec]
    policy: ConfigPolicy
    diagnostics: tuple[Diagnostic, ...]
    files: tuple[File, ...] = field(compare=False)
    sandbox: SandboxSettings | None = None
    """The sandbox of the first config that has one."""
    pins: tuple[Pins, ...] = ()
    """For each file, those of its pins that apply."""
    client_rules: tuple[ClientRules, ...] = ()
    """For each file, the restrictions that it has in another MCP client's form."""


def load(origin: Origin) -> File:
    """Read and check one config. Raises ConfigError, or its subclass TransientReadError if a retry may succeed."""
    try:
        if origin.reader:
            return origin.reader()
        if origin.path:
            return load_document(document.read_file(origin.path, origin.source))
        return load_document(Document(dict(origin.data or {}), origin.source))
    except RecursionError:
        raise ConfigError(f"the config {jsondata.TOO_DEEP}.", "Flatten it.", origin.source) from None
    except OSError as error:
        # Importing a parser needs a file descriptor too.
        raise TransientReadError(error, origin.source) from None


def join(files: Sequence[File]) -> Config:
    """Combine configs. Of two servers with one id the earlier wins, and the restrictions of every file apply."""
    owners: dict[str, File] = {}
    for file in files:
        owners |= {id: file for id in file.servers if id not in owners}
    winners = {id: file.servers[id] for id, file in owners.items()}
    plugins = {id: server.plugin for id, server in winners.items() if server.plugin}
    client_rules = tuple(_client_rules(file, owners, plugins) for file in files)
    servers = {id: restrict(server, client_rules) for id, server in winners.items()}
    with_rules = list(zip(files, client_rules, strict=True))
    diagnostics = tuple(each for file, rules in with_rules for each in _diagnostics(file, rules, winners, servers))
    policy = tuple(_file_policy(file, rules, winners) for file, rules in with_rules)
    settings = next((file.sandbox for file in files if file.sandbox), None)
    pins = tuple(_pins_that_apply(file, files, owners) for file in files)
    return Config(servers, policy, diagnostics, tuple(files), settings, pins, client_rules)


def restrict(server: ServerSpec, client_rules: Sequence[ClientRules]) -> ServerSpec:
    """Return the server under the rules of every file."""
    for rules in client_rules:
        server = rules.restrict(server)
    return server


def with_added(config: Config, added: Mapping[str, ServerSpec]) -> Config:
    """Return `config` with the servers from `add_server`, which count as one more config that comes first."""
    if not added:
        return config
    joined = join([File(dict(added)), *config.files])
    # While an edit waits for approval, the config's servers differ from those of its files.
    servers = config.servers | {id: joined.servers[id] for id in added}
    return replace(joined, servers=servers, files=config.files, sandbox=config.sandbox, pins=config.pins)


def _client_rules(file: File, owners: Mapping[str, File], plugins: Mapping[str, str]) -> ClientRules:
    """If a file has servers, its rules cover those of other configs only by name. Otherwise they cover all servers."""
    if not file.client_rules:
        return ClientRules()
    others = {id for id, owner in owners.items() if owner.is_config} - file.servers.keys() if file.servers else ()
    return ClientRules(file.client_rules, frozenset(others), plugins)


def _pins_that_apply(lock: File, files: Sequence[File], owners: Mapping[str, File]) -> Pins:
    """A lock beside a config also pins the servers of configs in other folders, with two exceptions.

    If a config beside the lock has a server of the same id, the pins describe that one. If the other folder has a lock
    that pins the server, that lock applies instead.
    """

    def is_exception(id: str) -> bool:
        owner = owners.get(id)
        if owner is None or lock.folder in (None, owner.folder):
            return False
        is_overridden = any(id in file.servers for file in files if file.folder == lock.folder)
        return is_overridden or any(id in file.pins for file in files if owner.folder and file.folder == owner.folder)

    return {id: pinned for id, pinned in lock.pins.items() if not is_exception(id)}


def _file_policy(file: File, rules: ClientRules, winners: Mapping[str, ServerSpec]) -> FilePolicy:
    own = [server for id, server in file.servers.items() if winners[id] is server]
    approved = {server.id: server.entry.auto_approve for server in own if server.entry.auto_approve}
    roles = frozenset((server.id, server.roles) for server in own if server.roles)
    return FilePolicy(file.policy, file.profiles, approved, roles, rules if rules.rules else None)


def _diagnostics(
    file: File, rules: ClientRules, winners: Mapping[str, ServerSpec], restricted: Mapping[str, ServerSpec]
) -> Iterator[Diagnostic]:
    yield from file.diagnostics
    for id, server in file.servers.items():
        if winners[id] is not server:
            message = f"is overridden by the one in {winners[id].source}."
            yield server.diagnostic("info", "server_overridden", message, "Rename it to use both.")
        elif not restricted[id].disabled:
            yield from server.diagnostics
            if exceptions := rules.ignored_exceptions(server):
                message = f": a later rule allows {', '.join(exceptions[:5])}, but here a deny rule always wins."
                hint = 'Remove the deny rule, and list the tools to keep in the server\'s "tool_filter".'
                yield server.diagnostic("warning", "config_not_honoured", message, hint)


def load_document(
    config: Document, constants: dict[str, str] | None = None, options: dict[str, str] | None = None
) -> File:
    """Check a parsed config. Raises ConfigError.

    `constants` are variables that the environment cannot override, and `options` the defaults of a plugin's options.
    """
    dialects.refuse_other_formats(config)
    version = config.data.get("version", 1)
    if "servers" in config.data and isinstance(version, int) and version != 1:
        raise config.error(f"the config has version {version}.", "Write 1, or upgrade skillrack.")
    policy, profiles = _read_policies(config)
    diagnostics: list[Diagnostic] = []
    dependencies: list[Path] = []
    secret_files = [config.path.parent / ".env"] if config.path else []
    dotenv = read_dotenv(secret_files[0], diagnostics) if secret_files else {}
    workspace = dialects.workspace(config)
    servers: dict[str, ServerSpec] = {}
    client_rules: list[restrictions.Rule] = []
    expanded_size = 0
    for part in dialects.with_referenced_files(config, workspace):
        if part.path and part.path != config.path:
            dependencies.append(part.path)
        client_rules += client_settings.read_rules(part, diagnostics)
        defaults = {**dialects.input_defaults(part), **(options or {})}
        for raw in dialects.servers(part, workspace, diagnostics):
            if raw.id in servers:
                message = f'the server "{raw.id}" is defined twice; the first definition is used.'
                # A project's server is meant to override the user's in Claude Code's file.
                if "projects" not in part.data:
                    diagnostics.append(part.warning("config_repeated_key", message, "Rename or remove one.", raw.id))
                continue
            folder = part.path.parent if part.path else raw.workspace
            dialect = dialects.variable_dialect(part, raw.container)
            variables = Variables(raw.workspace, folder, dotenv, defaults, constants or {}, dialect)
            servers[raw.id] = _server(raw, part, variables)
            secret_files += variables.files
            check_server_count(len(servers), config.source)
            if (expanded_size := expanded_size + variables.expanded_size) > MAX_TOTAL_EXPANDED:
                message = f"its variables expand past the limit of {limits.format_size(MAX_TOTAL_EXPANDED)} in all."
                raise config.error(message, "Give the servers the paths of files instead.")
    variables = Variables(workspace, workspace, dotenv)
    settings = sandbox.read(config, variables, diagnostics)
    secret_files += variables.files
    restrictions.check_size(client_rules, servers, config.source)
    # A file of settings has no servers on purpose, and its hooks have a "command" too.
    expects_servers = not servers and not client_rules and "permissions" not in config.data
    diagnostics += islice(_top_level_problems(config, servers, expects_servers=expects_servers), MAX_KEYS)
    return File(
        servers=servers,
        policy=policy,
        profiles=profiles,
        diagnostics=tuple(diagnostics),
        dependencies=tuple(dict.fromkeys(secret_files + dependencies)),
        secret_files=tuple(filter(os.path.isfile, secret_files)),
        client_rules=restrictions.merge(client_rules),
        sandbox=settings,
        credentials=credentials_in([dotenv, settings and settings.env, *(each.raw_entry for each in servers.values())]),
        folder=config.path and config.path.parent,
        is_config=True,
    )


def check_server_count(count: int, source: str) -> None:
    """Raise ConfigError if a config, or the plugins at one path, have too many servers."""
    if count > MAX_SERVERS:
        raise ConfigError(f"it has more than the limit of {MAX_SERVERS:,} servers.", "Remove some.", source)


def _server(raw: dialects.RawServer, config: Document, variables: Variables) -> ServerSpec:
    server = ServerSpec(raw.id, config.source, config.lines.get(raw.id), raw_entry=raw.entry)
    if is_disabled(raw.entry):
        return replace(server, disabled=True)
    if dialects.is_client(raw.entry):
        return replace(server, client=raw.entry)
    diagnostics = variables.diagnostics

    def warn(code: str, message: str, hint: str | None) -> None:
        diagnostics.append(server.diagnostic("warning", code, f": {message}", hint))

    try:
        if not raw.id.strip():
            raise invalid("its name is empty.", "Give it a name.")
        template = spec.validate(translate(raw.entry, raw.container, warn))
        entry = spec.resolve(template, variables, forwarded_variables(raw.entry))
    except DiagnosticError as error:
        return replace(server, diagnostics=tuple(diagnostics)).failed(error)
    # A name in lower case is more likely a shell's, or part of a password.
    for name in sorted(filter(str.isupper, variables.unexpanded - entry.env.keys()))[:MAX_KEYS]:
        warn("server_variable_unset", f"${name} is not set, and stays as text.", unset(name).hint)
    if entry.id not in (None, raw.id):
        warn("config_unknown_key", f'its "id" is "{entry.id}", but its key is used as the id.', "Make them the same.")
    return with_entry(replace(server, diagnostics=tuple(diagnostics)), entry, template, variables.used)


def with_entry(server: ServerSpec, entry: ServerEntry, template: ServerEntry, used: Mapping[str, str]) -> ServerSpec:
    """Return `server` with its final entry, and with maskers for that and for the variables that it `used`."""
    server_credentials = credentials(entry, used)
    return replace(
        server,
        entry=entry,
        template=template,
        variable_names=tuple(used),
        disabled=entry.disabled,
        masker=Masker([*secrets(entry, used), *server_credentials]),
        credential_masker=Masker(server_credentials),
    )


def _top_level_problems(
    config: Document, servers: Mapping[str, ServerSpec], *, expects_servers: bool
) -> Iterator[Diagnostic]:
    data = config.data
    if expects_servers and config.path and config.path.name == "plugin.json" and "mcpServers" not in data:
        message = 'no servers were found: this is a plugin\'s manifest, and it has no "mcpServers".'
        yield config.warning("config_unknown_key", message, "Give the plugin's .mcp.json or mcp.json instead.")
        return
    for key in duplicate_keys(data):
        if key in CONTAINERS:
            message = f'"{key}" appears twice, and only the last one is read.'
            yield config.warning("config_repeated_key", message, "Merge the two.", key)
    # Other clients' files have many settings of their own.
    is_own_dialect = "servers" in data or (not servers and "policy" in data)
    for key, value in data.items():
        if key in _TOP_LEVEL_KEYS or document.is_comment_key(key):
            continue
        if expects_servers and (key in ("command", "url") or _has_entries(value)):
            hint = did_you_mean(str(key), CONTAINERS) or 'Put each server, by name, under "mcpServers".'
            message = f'no servers were found: "{key}" is not read as a server or a list of servers.'
            yield config.warning("config_unknown_key", message, hint, key)
            return
        if is_own_dialect:
            hint = did_you_mean(str(key), _TOP_LEVEL_KEYS) or 'Remove it, or move a server under "servers".'
            yield config.warning("config_unknown_key", f'the top-level key "{key}" is not known.', hint, key)


def _has_entries(value: Any) -> bool:
    children = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
    return is_entry(value) or any(map(is_entry, children))


def _read_policies(config: Document) -> tuple[Policy, dict[str, Policy]]:
    """Return a config's policy and profiles. Anything that may be a misplaced restriction raises ConfigError."""
    data = config.data
    if config.syntax == "toml" or "context_servers" in data:
        # Codex and Zed have profiles of their own, which choose models and fonts.
        data = {key: value for key, value in data.items() if key not in ("profile", "profiles")}
    _refuse_misplaced_keys(config, data)
    section = "policy"
    try:
        policy = _policy(data.get("policy", {}))
        section = "profiles"
        profiles = {}
        for section, value in _object(data.get("profiles", {})).items():
            profiles[section] = _policy(value)
    except ConfigError as error:
        raise config.error(f'in "{section}", {error.message}', error.hint, section) from None
    return policy, profiles


def _refuse_misplaced_keys(config: Document, data: Mapping[str, Any]) -> None:
    for key in duplicate_keys(config.data):
        if key in POLICY_SECTIONS:
            raise config.error(f'"{key}" appears twice.', "Merge the two.", key)
    for key, value in data.items():
        if key in POLICY_SECTIONS or is_entry(value):
            continue
        if key in _POLICY_KEYS:
            raise config.error(f'"{key}" has no effect at the top of the file.', 'Put it inside "policy".', key)
        for section in POLICY_SECTIONS:
            if is_typo(str(key).lower().replace("policies", "policy"), [section]):
                raise config.error(f'the key "{key}" is not known.', f'Did you mean "{section}"?', key)
            inner = lookup(value, section)
            if key in (*CONTAINERS, "mcp") and isinstance(inner, Mapping) and not is_entry(inner):
                raise config.error(f'"{section}" has no effect inside "{key}".', "Move it to the top level.", section)


def _object(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError("an object was expected.", 'Write it like {"deny": ["github__delete_*"]}.')
    for key in duplicate_keys(value):
        raise ConfigError(f'the key "{key}" appears twice.', "Merge the two.")
    for inner in value.values():
        if isinstance(inner, Mapping):
            _object(inner)
    return value


def _policy(value: Any) -> Policy:
    if isinstance(value, Policy):
        return value
    policy = Policy(**{str(key): item for key, item in _object(value).items()})
    by_pattern = (policy.hidden_arguments, policy.fixed_arguments, policy.roles, policy.trusted, policy.destinations)
    restrictions.check_wildcards(chain(policy.allow or (), policy.deny, policy.ask, *by_pattern))
    # Only a config's values are parsed for ${context:...}, because a value from the host's code may be a user's text.
    fixed = {
        pattern: {path: parse_fixed_value(each) for path, each in values.items()}
        for pattern, values in policy.fixed_arguments.items()
    }
    return replace(policy, fixed_arguments=fixed)
