"""A time limit for the work on one value, which moves from the event loop to a thread when it takes long."""

from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import TypeVar

from skillrack.support import limits
from skillrack.support.errors import invalid_arguments

T = TypeVar("T")
CheckTime = Callable[[], None]
"""A job calls this between its steps. It raises when the time is up."""

# Python lets a busy thread run for this long too, so a thread would hold the loop up no less.
_MAX_SECONDS_ON_LOOP = 0.005


class _OutOfTimeError(Exception):
    pass


async def run_with_deadline(
    job: Callable[[CheckTime], T], in_thread: Callable[[Callable[[], T]], Awaitable[T]], *, on_loop: bool = True
) -> T:
    """Return the result of `job`, which may be run twice. Raises `invalid_arguments` past the time limit."""
    try:
        if on_loop:
            return job(_deadline(_MAX_SECONDS_ON_LOOP))
    except _OutOfTimeError:
        pass
    try:
        return await in_thread(lambda: job(_deadline(limits.VALIDATION_SECONDS)))
    except _OutOfTimeError:
        problem = f"it takes longer to check than the limit of {limits.VALIDATION_SECONDS:g} s"
        raise invalid_arguments([("", problem)]) from None


def _deadline(seconds: float) -> CheckTime:
    end = perf_counter() + seconds

    def check_time() -> None:
        if perf_counter() > end:
            raise _OutOfTimeError

    return check_time
