"""What a host's hooks are given: middleware, approvers, and answers to a server's questions."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from skillrack.model.context import Context
from skillrack.model.result import Result
from skillrack.model.tool import Tool


@dataclass(frozen=True, slots=True)
class Call:
    """A call on its way to the checkpoint. Middleware may change its name or arguments, but not its caller."""

    name: str
    arguments: dict[str, Any] = field(repr=False)
    """As the caller gave them; empty where they could not be read."""
    context: Context
    tool: Tool | None = field(default=None, repr=False)
    """None where the view has no such tool."""


@dataclass(frozen=True, slots=True)
class ApprovalRequest:
    """A call that waits for a yes."""

    tool: Tool
    arguments: dict[str, Any] = field(repr=False)
    """As they would be sent, with hidden ones dropped and fixed ones set."""
    context: Context
    reason: str
    digest: str
    """Of the tool's identity and definition, the arguments and the user. Equal in every process."""


@dataclass(frozen=True, slots=True)
class Question:
    """What a server asks the user: a form to fill in, or a page to visit."""

    server: str
    message: str
    requested_schema: dict[str, Any] | None = None
    url: str | None = None
    context: Context | None = None
    """Whose call caused it, where that can be told."""


class Proceed(Protocol):
    def __call__(self, call: Call | None = None, /) -> Awaitable[Result]: ...


Middleware = Callable[[Call, Proceed], Awaitable[Result]]
Approver = Callable[[ApprovalRequest], bool | Awaitable[bool]]
Elicit = Callable[[Question], Any]
"""Gives the form's values, True to accept a page, None to decline, or an `mcp_types.ElicitResult`. Sync or async."""
OnProgress = Callable[[float, float | None, str | None], Any]
"""Takes progress, total and message. Sync or async."""
