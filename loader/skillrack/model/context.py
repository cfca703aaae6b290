"""Who is calling."""

from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from skillrack.support.text import as_tuple

T = TypeVar("T")

CURRENT_CONTEXT: ContextVar["Context | None"] = ContextVar("skillrack_context", default=None)


@dataclass(frozen=True, kw_only=True, init=False)
class Context:
    """The caller, as your program states it. It never comes from a model's arguments and never appears in a schema.

    Args:
        user_id: The user. Approvals are bound to it.
        roles: One role or several. A tool with roles exists only for a caller who has one of them.
        token: The user's credential, for `user_headers`. It is never printed or logged.
        agent_id: The agent, for the audit log and traces.
        thread_id: The conversation.
        metadata: Anything else that your own functions and fixed arguments need.
        execution_id: The id of one call. The registry sets a new one for each call.
        parent_execution_id: The id of the call whose tool made this call.
        tenant: The customer or team that the user belongs to. Approvals, limits and stored results are bound to it.
    """

    user_id: str | None
    roles: frozenset[str]
    token: str | None = field(repr=False)
    agent_id: str | None
    thread_id: str | None
    metadata: Mapping[str, Any] = field(repr=False, hash=False)
    execution_id: str | None
    parent_execution_id: str | None
    tenant: str | None

    def __init__(
        self,
        user_id: str | None = None,
        roles: str | Iterable[str] | None = None,
        token: str | None = None,
        agent_id: str | None = None,
        thread_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        execution_id: str | None = None,
        parent_execution_id: str | None = None,
        tenant: str | None = None,
    ) -> None:
        # The class is frozen, and its arguments have wider types than its fields.
        vars(self).update(
            user_id=user_id,
            roles=frozenset(as_tuple(roles or ())),
            token=token,
            agent_id=agent_id,
            thread_id=thread_id,
            metadata=dict(metadata or {}),
            execution_id=execution_id,
            parent_execution_id=parent_execution_id,
            tenant=tenant,
        )


def current_context() -> Context | None:
    """Return the Context of the call that is running, or None outside a call."""
    return CURRENT_CONTEXT.get()


class UserKey(NamedTuple):
    """Tells users apart. Two tenants may use the same id."""

    tenant: str | None
    user_id: str | None


def user_key(context: Context) -> UserKey:
    """Return the caller's key. Hosts also give numbers and UUIDs as ids, so they are converted to text."""
    tenant, user_id = context.tenant, context.user_id
    return UserKey(None if tenant is None else str(tenant), None if user_id is None else str(user_id))


def for_new_call(context: Context, execution_id: str) -> Context:
    """Return a copy of `context` for a new call, whose parent is the call that is running."""
    parent = CURRENT_CONTEXT.get() or context
    parent_id = parent.execution_id or parent.parent_execution_id
    return copy_with(context, metadata={**context.metadata}, execution_id=execution_id, parent_execution_id=parent_id)


def copy_with(record: T, **fields: Any) -> T:
    """Like `dataclasses.replace`, but without `__init__`, which would be a sixth of the time of a call."""
    copy = object.__new__(type(record))
    object.__setattr__(copy, "__dict__", record.__dict__ | fields)
    return copy
