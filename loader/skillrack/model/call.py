"""The arguments of a host's hooks: middleware, approvers and elicitation handlers."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from skillrack.model.context import Context
from skillrack.model.result import Result
from skillrack.model.tool import Tool


@dataclass(frozen=True, slots=True)
class Call:
    """A call as middleware sees it. Middleware may pass on another name or other arguments, but no other change.

    Attributes:
        name: The tool's name. For `call_tool`, that of the inner tool.
        arguments: As the caller sent them, with their repairs; empty if they could not be parsed.
        context: The caller.
        tool: The tool's definition, or None if the view has no such tool.
        dry_run: True under `View.check`. Then `proceed` runs no tool, and its result must not be cached or counted.
    """

    name: str
    arguments: dict[str, Any] = field(repr=False)
    context: Context
    tool: Tool | None = field(default=None, repr=False)
    dry_run: bool = False


class PathContext(NamedTuple):
    """What rules need to know about the disk in order to judge the paths in a call."""

    working_folder: str | None = None
    """The real path of the folder in which the tool runs. None if the tool may not share the host's disk."""
    own_files: tuple[str, ...] = ()
    """The absolute paths of the registry's configs, locks, skills, plugins and remembered answers."""


@dataclass(frozen=True, slots=True)
class ApprovalRequest:
    """A call that needs approval.

    Attributes:
        tool: The tool that would run.
        arguments: As the tool would get them: after middleware and conversion, without hidden and with fixed ones.
        context: The caller.
        reason: A sentence that says why approval is needed.
        digest: A hash of the tool, the arguments and the user, for `call(approved=...)`. Equal in every process.
        visible_arguments: `arguments` without the fixed ones, to show to someone who must not learn those.
        fingerprint: A hash of the tool, its definition and where it runs, under which to remember an "always".
        rule: The `ask` rule that matches the call; None if only the tier asks.
        explicit_arguments: The arguments that an "always" covers only if it names their values.
        paths: What `RememberedAnswers` and `suggest_rule` need to judge the call's paths.
        destinations: The destinations of the call that its conversation does not know. A yes makes them known, and
            an "always" must not cover them. For a URL it is the scheme, hostname and port.
    """

    tool: Tool
    arguments: dict[str, Any] = field(repr=False)
    context: Context
    reason: str
    digest: str
    visible_arguments: dict[str, Any] = field(default_factory=dict, repr=False)
    fingerprint: str = ""
    rule: str | None = None
    explicit_arguments: frozenset[str] = frozenset()
    paths: PathContext = field(default=PathContext(), repr=False)
    destinations: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Approval:
    """An approver's yes, in place of True.

    Attributes:
        by: Who approved the call, which the audit log records.
    """

    by: str | None = None


@dataclass(frozen=True, slots=True)
class Question:
    """What a server asks the user (an MCP elicitation): a form to fill in, or a page to visit.

    Attributes:
        server: The id of the server that asks.
        message: The server's own text, which is not to be trusted.
        requested_schema: The JSON Schema of the form.
        url: The page to visit, in place of a form.
        context: The caller whose call caused the question, if that is known.
        key: The server's name for the question in `inputRequests`, with protocol 2026-07-28.
    """

    server: str
    message: str
    requested_schema: dict[str, Any] | None = None
    url: str | None = None
    context: Context | None = None
    key: str | None = None


class Proceed(Protocol):
    """Passes a call on to the next middleware, and finally to the checkpoint."""

    def __call__(self, call: Call | None = None, /) -> Awaitable[Result]: ...


Middleware = Callable[[Call, Proceed], Awaitable[Result]]
"""Runs around every call. It returns what `await proceed(call)` gave, or another Result, or raises ToolError."""
Approver = Callable[[ApprovalRequest], bool | Approval | Awaitable[bool | Approval]]
"""Returns True or an Approval to run the call. Raise ToolError to tell the model why not. Sync or async."""
Elicit = Callable[[Question], Any]
"""Returns the form's values, True to accept a page, None to decline, or an `mcp_types.ElicitResult`. Sync or async."""
OnProgress = Callable[[float, float | None, str | None], Any]
"""Takes progress, total and message. Sync or async."""
