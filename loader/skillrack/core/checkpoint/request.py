"""A call as the checkpoint receives it, and after it has been prepared."""

import os
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import InitVar, dataclass, field
from typing import Any, TypeVar

from skillrack.core.checkpoint.parse import Arguments, parse_arguments, parse_name
from skillrack.core.policy.tool_policy import ToolPolicy
from skillrack.core.schema.deadline import CheckTime, run_with_deadline
from skillrack.core.schema.problems import Checked, Options
from skillrack.core.schema.validator import Validator
from skillrack.core.scope import Scope
from skillrack.core.search import compact
from skillrack.model.binding import ToolArguments
from skillrack.model.call import ApprovalRequest, OnProgress, PathContext
from skillrack.model.context import Context, for_new_call
from skillrack.model.store import Store
from skillrack.model.tool import Kind
from skillrack.support.errors import ToolError
from skillrack.support.jsondata import JsonObject

T = TypeVar("T")

# A deadline is checked only between values, so data with more characters and items goes to a thread at once.
_MAX_SIZE_ON_LOOP = 10_000
_SIZED = (str, list, dict)


@dataclass(slots=True, eq=False, repr=False)
class CallRequest:
    """One call, with the arguments of `View.call`. It is the Caller that a source is given."""

    scope: Scope
    name: str
    """The tool that the call is for: the inner one for `call_tool`, and later the one that middleware chose."""
    sent: InitVar[Arguments]
    timeout: float | None = None
    on_progress: OnProgress | None = None
    approved: str | None = None
    """The digest of an ApprovalRequest that was approved."""
    dry_run: bool = False
    unlisted: ToolPolicy | None = None
    """A tool outside the catalog, which this one call finds under its name."""
    kinds: tuple[Kind, ...] | None = None
    """The only kinds of tool that this call finds, even if its name passes to another tool meanwhile."""
    arguments: JsonObject = field(init=False)
    context: Context = field(init=False)
    """The scope's context, with this call's execution id."""
    parse_error: ToolError | None = None
    """Why the arguments could not be parsed. It is raised only once the tool is known to exist for this caller."""
    digest: str | None = None
    """Set once the checkpoint has asked for approval, or checked one."""
    approved_by: str | None = None
    """Who approved the call, if the approver has named them."""
    approval_request: ApprovalRequest | None = None
    """Set if the checkpoint stopped the call because it needs approval."""

    def __post_init__(self, sent: Arguments) -> None:
        scope = self.scope
        scope.state.require_loop()
        self.context = for_new_call(scope.context, next(scope.state.execution_ids))
        self.name = parse_name(scope, self.name) if isinstance(self.name, str) else repr(self.name)
        try:
            self.arguments = parse_arguments(sent)
            # From here on only the inner call exists, so every rule, approval and event applies to that.
            if self.name == compact.CALL_TOOL.name and scope.find(self.name):
                inner_name, inner_arguments = compact.inner_call(self.arguments)
                self.name = parse_name(scope, inner_name)
                self.arguments = parse_arguments(inner_arguments)
        except ToolError as error:
            self.parse_error = error
            self.arguments = {}

    @property
    def view(self) -> Scope:
        return self.scope

    @property
    def store(self) -> Store:
        return self.scope.state.store

    async def in_thread(self, function: Callable[..., T], *args: Any) -> T:
        return await self.scope.state.runner.threads.run(function, *args)

    async def check(self, validator: Validator, value: Any, options: Options) -> Checked:
        """Check `value` against a schema. All users of a tenant have one share of the worker processes."""
        context = self.context
        owner = (context.tenant, None if context.tenant else context.user_id)
        return await validator.check(value, options, self.scope.state.schema_workers, owner)

    def find(self, name: str) -> ToolPolicy | None:
        """None if this call has no such tool, or the registry is closed."""
        if self.scope.state.closed:
            return None
        found = self.unlisted if self.unlisted and self.unlisted.entry.name == name else self.scope.find(name)
        return None if found and self.kinds and found.tool.kind not in self.kinds else found


CURRENT_REQUEST: ContextVar[CallRequest] = ContextVar("skillrack_request")
"""The call whose middleware is running."""


@dataclass(slots=True)
class PreparedCall:
    """A valid call of a tool that exists for the caller."""

    request: CallRequest
    policy: ToolPolicy
    arguments: ToolArguments
    fixed_values: list[Any]
    """The values that the policy has set, which an error must not reveal."""

    def path_context(self) -> PathContext:
        binding = self.policy.entry.binding
        folder = os.curdir if binding.tool.kind == "python" else binding.server.working_folder
        try:
            folder = folder and os.path.realpath(folder)
        except FileNotFoundError:
            # The working folder has been deleted, so only absolute paths lead anywhere.
            folder = os.sep
        return PathContext(folder, self.request.scope.own_files)

    def work_on(self, data: Any, job: Callable[[CheckTime], T]) -> Awaitable[T]:
        """Run a job that reads `data`, perhaps twice. Raises `invalid_arguments` past the time limit."""
        return run_with_deadline(job, self.request.in_thread, on_loop=not is_large(data))


def is_large(value: Any) -> bool:
    size = 0
    waiting = [value]
    for item in waiting:
        if isinstance(item, _SIZED):
            size += len(item)
            if size > _MAX_SIZE_ON_LOOP:
                return True
            if not isinstance(item, str):
                waiting += [*item, *item.values()] if isinstance(item, dict) else item
    return False
