"""The contract between the sources of tools and the core, which imports none of them."""

from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Literal, Protocol, TypeVar

from skillrack.model.call import Question
from skillrack.model.context import Context
from skillrack.model.events import Event
from skillrack.model.result import Result
from skillrack.model.store import Store
from skillrack.model.tool import Identity, SearchKind, Tool
from skillrack.support import limits
from skillrack.support.errors import Diagnostic
from skillrack.support.jsondata import JsonObject

T = TypeVar("T")
Invoker = Literal["model", "user"]
_behaviour = attrgetter("tool", "revision", "content", "server.location")


class ToolLookup(Protocol):
    """The tools of the view that a call came through."""

    @property
    def own_files(self) -> tuple[str, ...]:
        """The absolute paths of the registry's configs, locks, skills, plugins and remembered answers."""

    @property
    def denied_paths(self) -> tuple[str, ...]:
        """The globs of the deny rules of the form `*(*=GLOB)`, and of the configs' secret files."""

    def get(self, name: str) -> Tool | None: ...

    def binding_of(self, name: str) -> "ToolBinding | None": ...

    def search(self, query: str, limit: int, kind: SearchKind | None, server: str | None) -> list[Tool]: ...

    def name_of(self, identity: Identity) -> str | None:
        """The name under which this caller can call the tool, or None."""

    def has(self, identity: Identity, *, without_approval: bool = False) -> bool:
        """Whether the tool exists for this caller and, with `without_approval`, would also run without approval."""

    def may_read_result_of(self, identity: Identity) -> bool:
        """Like `has`. A program lacks `run_code` itself, but may read what an earlier program returned."""

    def as_user(self) -> "ToolLookup":
        """The same caller's view for slash commands."""


class Caller(Protocol):
    """Who is making a call, and what the call may use. Its methods work from any thread or loop."""

    context: Context

    @property
    def view(self) -> ToolLookup: ...

    @property
    def store(self) -> Store: ...

    async def in_thread(self, function: Callable[..., T], *args: Any) -> T:
        """Run blocking code in a daemon thread, with the call's context variables."""


class Invocation(Caller, Protocol):
    """One call that has passed the checkpoint."""

    arguments: dict[str, Any]

    @property
    def timed_out(self) -> bool:
        """Whether the call's timeout is what has cancelled it."""

    def progress(self, progress: float, total: float | None, message: str | None) -> None:
        """Report progress to the caller, and restart the timeout."""

    async def ask(self, question: Question) -> Any:
        """Return the answer of the caller's `elicit`. The timeout is suspended meanwhile."""

    def same_caller(self, other: "Invocation") -> bool:
        """Whether a question about one of the two calls may be shown to the caller of the other."""

    def same_user(self, other: "Invocation") -> bool:
        """Whether one user has made both calls, perhaps through different clients or in different threads."""


class ServerFeatures(Protocol):
    """What the gateway needs of a server beyond calls. Use it only within a call that has passed the checkpoint."""

    completes: bool
    """It suggests values for the arguments of its prompts and templates."""
    sends_updates: bool
    """It accepts subscriptions to a resource."""

    async def request(self, invocation: Invocation, method: str, params: JsonObject) -> JsonObject:
        """Send a request that only reads, on the caller's connection. Return its masked result, or raise ToolError."""

    async def subscribe(self, invocation: Invocation, uri: str, on_update: Callable[[str], None]) -> Callable[[], None]:
        """Have `on_update` called with the URI of each update, on the registry's loop, also after a reconnect.

        Returns a function that ends the subscription. Raises ToolError.
        """


class RemoteFiles(Protocol):
    """The files of a server's skill."""

    @property
    def frontmatter(self) -> JsonObject: ...

    @property
    def files(self) -> Mapping[str, JsonObject]:
        """The `uri`, `digest` and `size` of each file, by its path in the skill."""

    async def read(self, invocation: Invocation, path: str) -> bytes:
        """Fetch and verify a file. Text comes without credentials and tag characters. Raises ToolError."""


class ToolArguments:
    """The valid arguments of one call. A source that converts them overrides the methods that say what they became.

    The checkpoint calls these methods only for a call that has rules on its arguments or needs approval.

    Attributes:
        sent: The arguments as JSON: repaired, without the hidden ones, and with the fixed ones.
        values: The arguments in the form that the binding's `run` takes.
        already_approved: Those of `BuiltinPart.explicit_arguments` whose values need no approval of their own.
    """

    already_approved: frozenset[str] = frozenset()

    def __init__(self, sent: JsonObject, values: dict[str, Any] | None = None) -> None:
        self.sent = sent
        self.values = sent if values is None else values

    def canonical(self) -> JsonObject:
        """Return the given arguments in their one spelling, for the approver. Sending them makes the same call."""
        return self.sent

    def effective(self) -> JsonObject:
        """Return all values that the tool will get, defaults too, for the rules."""
        return self.canonical()

    def other_spellings(self) -> list[JsonObject]:
        """Return other ways to write this call, which a restricting rule may have used."""
        return [self.sent]

    async def code_digest(self) -> str | None:
        """Return a hash of the code that the arguments select, such as a script's files. Approvals are bound to it."""
        return None


@dataclass(frozen=True, slots=True)
class SkillPart:
    """What only a skill's binding has."""

    list_files: Callable[[], dict[str, str]] | None = None
    """Maps each file of a local skill, SKILL.md first, from its path in the skill to its path on disk. Blocks."""
    remote_files: RemoteFiles | None = None
    """The files of a server's skill."""
    uses_command_text: bool = False
    """A slash command gives the skill all of its text, and not only what the named arguments leave over."""


@dataclass(frozen=True, slots=True)
class ServerPart:
    """What only the binding of a server's tool, prompt, skill or resource reader has."""

    ensure_ready: Callable[[], Awaitable[None] | None] | None = None
    """Returns None if the definition is current. Otherwise the call awaits the result and looks the tool up again."""
    location: str | None = None
    """A hash of the server's command or address and its variables, without credentials. Approvals are bound to it."""
    working_folder: str | None = None
    """The folder in which a local server runs. Rules resolve the links in a call's paths only if there is one."""
    features: ServerFeatures | None = None
    """None for a tool."""
    is_resource_reader: bool = False
    needs_unrestricted_tools: bool = False
    """The binding can reach the data of the server's tools, so it exists only while none of them is restricted."""
    left_out_tools: tuple[Tool, ...] = ()
    """The server's tools that a pin keeps out of the catalog. A restriction on one of them still counts."""
    auto_approvable: bool = True
    """If false, `auto_approve` does not apply to the tool."""


class Workspace(Protocol):
    """What a model is told about the sandbox in which it works."""

    def instructions(self, context: Context) -> str:
        """Return text for a system prompt."""

    def skill_error(self, name: str, context: Context) -> str | None:
        """Return why the skill `name` did not load, if it is in a folder that this caller can write to."""

    async def load_skills(self, caller: Caller) -> list[str]:
        """Load the skills that the caller has just saved. Return a sentence for each that does not load."""


@dataclass(frozen=True, slots=True)
class BuiltinPart:
    """What only a built-in's binding has."""

    is_meta_tool: bool = False
    """The tool only gives access to other tools, so `allow` and `read_only` apply to those instead."""
    exempt_from_tiers: bool = False
    """All of the tool's effects are calls that pass the checkpoint, so a tier asks about those instead."""
    listed: bool = True
    """If false, `view.tools()` leaves the tool out, although it can be called."""
    only_in: Literal["compact", "code"] | None = None
    """The kind of view that has the tool. With None, every view has it."""
    describe: Callable[[Sequence[Tool]], str] | None = None
    """Makes the tool's description in a compact view, from all tools that the view can call."""
    explicit_arguments: frozenset[str] = frozenset()
    """A call that gives one of these arguments a value is approved only by a rule that names the argument."""
    has_whole_network: bool = False
    """The tool runs code that can reach any host, so in a conversation each call needs approval."""
    approved_as: Tool | None = None
    """The definition to which approvals are bound, so that they outlast a rewording of the tool's own."""
    workspace: Workspace | None = None
    """Set for each tool that works in the sandbox."""


@dataclass(frozen=True, slots=True, eq=False)
class ToolBinding:
    """A tool's definition and the code that runs it. The catalog renames the tool if its name is taken."""

    tool: Tool
    run: Callable[[Invocation], Awaitable[Result]]
    """May raise ToolError."""
    revision: object = None
    """Changes when the code behind an unchanged definition is replaced. It has no meaning in another process."""
    content: bytes | None = None
    """Text that decides what a call does, such as a skill's body. It is part of the tool's fingerprint."""
    timeout: float = limits.DEFAULT_TIMEOUT_SECONDS
    authorize: Callable[[Context], None] | None = None
    """Raises ToolError for a caller who sees the tool but cannot use it."""
    convert_arguments: Callable[[JsonObject, Caller], Awaitable[ToolArguments]] | None = None
    """Checks what a schema cannot and converts the arguments, before any rule or approval. May raise ToolError."""
    roles: frozenset[str] = frozenset()
    """If there are any, the caller needs one of them."""
    hidden_from: frozenset[Invoker] = frozenset()
    yields_name: bool = False
    """In a collision this tool is renamed, and the other tools are named as if it did not exist."""
    skill: SkillPart = SkillPart()
    server: ServerPart = ServerPart()
    builtin: BuiltinPart = BuiltinPart()

    @property
    def identity(self) -> Identity:
        tool = self.tool
        return Identity(
            "resources" if self.server.is_resource_reader else tool.kind, tool.server or "", tool.original_name
        )

    def behaves_like(self, other: "ToolBinding") -> bool:
        return _behaviour(self) == _behaviour(other)

    def with_server(self, **fields: Any) -> "ToolBinding":
        """Return a copy with other values for some fields of the server's part."""
        return replace(self, server=replace(self.server, **fields))


class Source(Protocol):
    """Publishes tools to a catalog, at any time until it is closed. Its methods run on the registry's loop."""

    async def load(self) -> None:
        """Read everything and publish what has changed. Called at opening, and again at each `reload()`."""

    async def wait_ready(self) -> None:
        """Wait for what `load` left running in the background. Called once every source has loaded."""
        return

    async def aclose(self) -> None:
        """Release all processes, connections and tasks."""


class CatalogWriter(Protocol):
    """Where a source publishes its tools, diagnostics and events, from any thread."""

    def update(self, bindings: Iterable[ToolBinding] = (), removed: Iterable[Identity] = ()) -> None:
        """Add, replace and remove tools, as one change."""

    def set_fallback(self, identity: Identity, binding: ToolBinding | None) -> None:
        """Set or remove the binding that the catalog has under `identity` while `update` has given it no other."""

    def set_instructions(self, server: str, text: str | None) -> None:
        """Set or remove a server's instructions."""

    def set_credentials(self, owner: Hashable, values: Iterable[str]) -> None:
        """Replace the credentials that `owner` has given before. They are masked in the results of all tools."""

    def report(self, owner: Hashable, diagnostics: Iterable[Diagnostic] = ()) -> None:
        """Replace all diagnostics that `owner` has reported before."""

    def emit(self, event: Event) -> None: ...
