"""Which user-only skills a user has invoked, so that the model may then read the files that they refer to."""

from contextlib import suppress

from skillrack.store.base import Store
from skillrack.types import jsondata
from skillrack.types.context import Context, user_key
from skillrack.types.errors import ToolError
from skillrack.types.names import Identity

KEPT_SECONDS = 24 * 3600
_FORMAT_VERSION = 1


async def record(store: Store, context: Context, skill: Identity) -> None:
    """Remember that this user has invoked `skill` in this thread."""
    # While the store is down the user still gets the instructions, and only the files are refused.
    with suppress(ToolError):
        await store.put(_key(context, skill), b"1", KEPT_SECONDS)


async def is_recorded(store: Store, context: Context, skill: Identity) -> bool:
    """Whether this user has invoked `skill` in this thread within the last day. Raises ToolError."""
    return await store.get(_key(context, skill)) is not None


def _key(context: Context, skill: Identity) -> str:
    thread = None if context.thread_id is None else str(context.thread_id)
    return jsondata.digest(["invoked_skill", _FORMAT_VERSION, skill, *user_key(context), thread])
