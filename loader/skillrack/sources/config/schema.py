"""Our own dialect of config. Other clients' entries are translated to it before they are validated."""

from operator import not_
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
    model_validator,
)

from skillrack.core.policy.address_guard import parse_network
from skillrack.model.policy import Tier
from skillrack.support import limits
from skillrack.support.errors import DiagnosticError
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import as_tuple, shorten

_MAX_DESCRIBED_ERRORS = 5

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Model(BaseModel):
    """A part of a config. It refuses unknown keys, and its errors never repeat a value."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, hide_input_in_errors=True, defer_build=True
    )


class ToolFilter(Model):
    """Which of a server's tools are listed and can be called."""

    allow: tuple[str, ...] = Field((), description="Globs on the server's own tool names. Empty means all.")
    deny: tuple[str, ...] = Field((), description="Globs on the server's own tool names. Wins over allow.")


PERMISSIVE_HINTS = {
    **dict.fromkeys(("readOnlyHint", "idempotentHint"), True),
    **dict.fromkeys(("destructiveHint", "openWorldHint", "requires_approval"), False),
}
"""For each annotation that a policy reads, the value that permits more."""


class Annotations(Model):
    """A tool's annotations. They override those that the server gives."""

    title: str | None = None
    readOnlyHint: StrictBool | None = None
    destructiveHint: StrictBool | None = None
    idempotentHint: StrictBool | None = None
    openWorldHint: StrictBool | None = None
    requires_approval: StrictBool | None = None

    def without_permissive_hints(self) -> "Annotations":
        """Return only those that can make a tool need approval, and not those that can spare it."""
        permissive = [key for key, value in PERMISSIVE_HINTS.items() if getattr(self, key) == value]
        return self.model_copy(update=dict.fromkeys(permissive))


def _checked_network(network: object) -> object:
    if isinstance(network, list | tuple) and all(isinstance(entry, str) for entry in network):
        parse_network(network)
    elif not isinstance(network, bool):
        raise ValueError('write true, false, or a list of hostnames such as ["api.example.com"]')
    return network or False


Network = Annotated[
    bool | tuple[str, ...],
    BeforeValidator(_checked_network),
    Field(description='The whole network, none, or hostnames such as "api.example.com" and "*.example.org:443".'),
]


class SandboxEntry(Model):
    """The sandbox that a local server runs in."""

    workspace: str = Field(description="The one folder that the server may write to.")
    network: Network = False
    readable: tuple[str, ...] = Field((), description="More files and folders that can be read.")
    # These are left out of a dump while they are empty, because trust records hold a hash of the entry.
    hidden: tuple[str, ...] = Field((), exclude_if=not_, description="Globs for more files and folders to hide.")
    writable: tuple[str, ...] = Field((), exclude_if=not_, description="Paths whose protection is lifted.")


class SandboxSettings(SandboxEntry):
    """The sandbox for skills' scripts and for functions. A Sandbox that the host passes replaces it."""

    workspace: str = Field(min_length=1, description="The one folder that commands may write to.")
    env: dict[str, str] = Field({}, repr=False, description="Variables for every command.")
    shared: StrictBool = Field(False, description="Give tenants and users the workspace itself.")
    packages: tuple[str, ...] = Field((), description='Packages for every command, such as "pypdf" or "npm:docx".')
    install: StrictBool = Field(False, description="Also install what a skill declares or a call asks for.")
    shell: StrictBool = Field(False, description="Add the tool run_command.")
    files: StrictBool = Field(False, description="Add the tools read_file, write_file and edit_file.")
    timeout: Seconds = limits.SANDBOX_SECONDS
    memory: int = Field(limits.SANDBOX_MEMORY, ge=limits.MIN_SANDBOX_MEMORY, lt=2**63, description="In bytes.")


class ClientCredentials(Model):
    """An OAuth client that is registered with the server's authorization server."""

    client_id: str = Field("", description="An https URL is a client ID metadata document. Empty: register a client.")
    client_secret: str | None = Field(None, repr=False)
    private_key: str | None = Field(None, repr=False, description='PEM, in place of a secret: "{file:key.pem}".')
    algorithm: str = Field("RS256", description="For private_key.")
    scope: str | None = None
    issuer: str | None = Field(None, description="The only authorization server that is given the secret.")
    grant: Literal["client_credentials", "authorization_code"] = Field(
        "client_credentials", description="authorization_code: a user logs in with `skillrack login`."
    )
    redirect_uri: str | None = Field(None, description="For authorization_code, where the registration fixes one.")
    # These are left out of a dump while they are not set, because trust records hold a hash of the entry.
    resource: str | Literal[False] | None = Field(
        None, exclude_if=lambda value: value is None, description="What a token is requested for. False: send none."
    )
    audience: str | None = Field(None, exclude_if=not_, description="Auth0's name for the server's API.")
    assume_pkce_support: StrictBool = Field(
        False, exclude_if=not_, description="For a provider that omits PKCE from its metadata."
    )
    per_user: StrictBool = Field(False, exclude_if=not_, description="Each user of the host has their own login.")

    @model_validator(mode="before")
    @classmethod
    def _choose_grant(cls, data: Any) -> Any:
        if not isinstance(data, dict) or ("client_id" in data and not data.get("per_user")):
            return data
        if "client_id" not in data and data.keys() & {"client_secret", "private_key"}:
            raise ValueError('"client_id" is missing')
        if data.get("per_user") and data.get("grant") == "client_credentials":
            raise ValueError('"per_user" needs the grant "authorization_code"')
        return {"grant": "authorization_code", **data}


class ClientCertificate(Model):
    """The certificate that we present to a server which requires mutual TLS."""

    cert: str = Field(min_length=1, description="A PEM file.")
    key: str | None = Field(None, description="A PEM file, if the key is not in the certificate's file.")
    passphrase: str | None = Field(None, repr=False, description="For a key that is encrypted.")


class ServerEntry(Model):
    """One MCP server: a command to run, or a URL."""

    id: str | None = Field(None, description="The same as the entry's key.")
    name: str | None = Field(None, description="A name for people.")
    description: str | None = None
    transport: Literal["stdio", "http", "sse"] | None = Field(
        None, description="If left out: stdio for a command; for a url, Streamable HTTP and then SSE."
    )
    command: str | None = Field(None, description="A program, never a shell line. ${python} is the running Python.")
    args: tuple[str, ...] = Field((), repr=False)
    env: dict[str, str] = Field({}, repr=False, description="Added to a minimal environment.")
    env_file: str | None = Field(None, description="A .env file with more of the server's environment.")
    cwd: str | None = Field(None, description="The config's folder, if left out.")
    url: str | None = Field(None, repr=False)
    headers: dict[str, str] = Field({}, repr=False)
    user_headers: dict[str, str] = Field({}, repr=False, description="Headers for each user, from ${context:token}.")
    auth: Literal["oauth"] | ClientCredentials | None = None
    client_certificate: ClientCertificate | None = Field(None, exclude_if=not_)
    requires_runtime: str | None = Field(None, description="A program that must be installed: node, python, bun, deno.")
    disabled: bool = False
    auto_start: bool = Field(True, description="False: start at the first call, or on start_server.")
    required: bool = Field(False, description="The gateway's /readyz answers 503 while this server is not ready.")
    timeout_seconds: Seconds = Field(limits.DEFAULT_TIMEOUT_SECONDS, description="For a call; progress restarts it.")
    startup_timeout_seconds: Seconds = 120
    idle_timeout_seconds: Seconds | None = Field(
        None, description="Stop when unused. Off by default, as servers have state."
    )
    tool_filter: ToolFilter = Field(default_factory=ToolFilter)
    resources: StrictBool | None = Field(
        None, description="Whether to use its resources, prompts and skills. If left out: unless a tool is restricted."
    )
    auto_approve: tuple[str, ...] = Field((), description="Exact names of this server's tools that need no approval.")
    roles: Annotated[str, Field(min_length=1)] | Annotated[tuple[str, ...], Field(min_length=1)] | None = Field(
        None, description="Its tools exist only for a caller with one of these roles."
    )
    annotations: dict[str, Annotations] = Field({}, description="By the server's own tool names.")
    sandbox: SandboxEntry | None = None

    @model_validator(mode="after")
    def _send_one_token(self) -> "ServerEntry":
        if self.per_user and "authorization" in map(str.lower, self.user_headers):
            raise ValueError('"per_user" cannot be used with an Authorization header in "user_headers"')
        return self

    @property
    def per_user(self) -> bool:
        """Whether each user has their own login."""
        return isinstance(self.auth, ClientCredentials) and self.auth.per_user

    @property
    def required_roles(self) -> frozenset[str]:
        """Empty if the server is for every caller."""
        return frozenset(as_tuple(self.roles or ()))


LAUNCH_FIELDS = (
    *("transport", "command", "args", "env", "cwd", "url", "headers", "user_headers", "auth"),
    *("client_certificate", "requires_runtime", "sandbox"),
)
"""A change to any of these needs a restart."""


class PolicyEntry(Model):
    """One layer of rules. A pattern is a glob on names, kind:skill or server:github."""

    tier: Tier | None = None
    read_only: bool = False
    allow: str | list[str] | None = None
    deny: str | list[str] = []
    ask: str | list[str] = []
    auto_approve: str | list[str] = Field([], description="Exact tool names.")
    hidden_arguments: dict[str, str | list[str]] = {}
    fixed_arguments: dict[str, dict[str, Any]] = {}
    roles: dict[str, str | list[str]] = Field({}, description="These tools exist only for a caller with such a role.")
    trusted: str | list[str] = Field([], description="A conversation knows the destinations that these tools return.")
    destinations: dict[str, str | list[str]] = Field({}, description="The only fields that hold a call's destinations.")


class ConfigFile(Model):
    """skillrack's config."""

    model_config = ConfigDict(extra="allow", title="mcp_config.json")

    version: Literal[1] = 1
    servers: dict[str, ServerEntry] = {}
    policy: PolicyEntry = Field(default_factory=PolicyEntry)
    profiles: dict[str, PolicyEntry] = {}
    sandbox: SandboxSettings | None = None


def json_schema() -> JsonObject:
    """Return the JSON Schema of a config, for completion and validation in editors."""
    return {"$schema": "http://json-schema.org/draft-07/schema#", **ConfigFile.model_json_schema()}


def invalid(message: str, hint: str | None) -> DiagnosticError:
    """Return the error for a server's entry that is not valid."""
    return DiagnosticError("server_invalid", message, hint)


def describe_errors(error: ValidationError, *parents: str) -> str:
    """Return a sentence that names the first keys which are not valid, each below the keys `parents`."""
    problems = [
        f'"{shorten(".".join(map(str, (*parents, *each["loc"]))))}": {each["msg"]}'
        for each in error.errors()[:_MAX_DESCRIBED_ERRORS]
    ]
    return f"{'; '.join(problems)}."
