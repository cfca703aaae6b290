"""The contract between the sources of tools and the core, which do not know each other."""

from collections.abc import Awaitable, Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

from skillrack.model import limits
from skillrack.model.call import Question
from skillrack.model.context import Context
from skillrack.model.diagnostic import Diagnostic
from skillrack.model.events import Event
from skillrack.model.names import Identity
from skillrack.model.result import Result
from skillrack.model.tool import Tool

T = TypeVar("T")
Invoker = Literal["model", "user"]


class Caller(Protocol):
    """The view that a call came through."""

    def get(self, name: str) -> Tool | None: ...

    def search(self, query: str, limit: int = 5) -> list[Tool]: ...


class Invocation(Protocol):
    """One call that has passed the checkpoint. Its methods work from any thread or loop."""

    arguments: dict[str, Any]
    context: Context

    @property
    def view(self) -> Caller: ...

    def sees(self, identity: Identity, *, unasked: bool = False) -> bool:
        """Whether this tool exists for the caller; with `unasked`, whether it would also run without approval."""

    def progress(self, progress: float, total: float | None, message: str | None) -> None:
        """Tell the caller, and restart the timeout."""

    async def ask(self, question: Question) -> Any:
        """The caller's answer, as an `elicit` gives it. The timeout waits meanwhile."""

    async def in_thread(self, function: Callable[..., T], *args: Any) -> T:
        """Run blocking code in a daemon thread, with the call's context variables."""

    def same_caller(self, other: "Invocation") -> bool:
        """Whether a question for one may be put to the other."""


@dataclass(frozen=True, slots=True, eq=False)
class Offer:
    """A tool and the way to run it. The catalog has the last word on `tool.name`."""

    tool: Tool
    run: Callable[[Invocation], Awaitable[Result]]
    """May raise ToolError."""
    revision: object = None
    """Differs when the tool behaves differently though its definition is the same, as after an edit to a body."""
    timeout: float = limits.DEFAULT_TIMEOUT_SECONDS
    start: Callable[[], Awaitable[None] | None] | None = None
    """Gives what to wait for while the tool's server is not running, and None when it is."""
    prepare: Callable[[dict[str, Any]], Awaitable[dict[str, Any]]] | None = None
    """Checks what a schema cannot, before anyone is asked, and gives the arguments as `run` wants them."""
    admit: Callable[[Context], None] | None = None
    """Raises ToolError for a caller who sees the tool but cannot use it."""
    files: Callable[[], dict[str, str]] | None = None
    """A skill's files, SKILL.md first: each one's path in the skill, and on disk. Blocks."""
    roles: frozenset[str] = frozenset()
    closed_to: frozenset[Invoker] = frozenset()
    conduit: bool = False
    """It only reaches other tools, so `allow` and `read_only` judge those instead."""

    @property
    def identity(self) -> Identity:
        return Identity(self.tool.kind, self.tool.server or "", self.tool.original_name)


class Sink(Protocol):
    """Where a source hands things over, from any thread."""

    def update(self, offers: Iterable[Offer] = (), withdrawn: Iterable[Identity] = ()) -> None:
        """Add, replace and remove tools, as one change."""

    def report(self, owner: Hashable, diagnostics: Iterable[Diagnostic] = ()) -> None:
        """Replace all that `owner` has reported before."""

    def emit(self, event: Event) -> None: ...
