"""Limits on how often, and how many at once, each user may call."""

import math
import re
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from contextvars import ContextVar
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from skillrack.core.checkpoint.request import CURRENT_REQUEST, CallRequest
from skillrack.core.policy.patterns import matcher
from skillrack.model.call import Call, Proceed
from skillrack.model.context import user_key
from skillrack.model.policy import Policy
from skillrack.model.result import Result
from skillrack.support import jsondata
from skillrack.support.errors import ConfigError, ToolError

_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
_RATE = re.compile(rf"\s*([1-9]\d*)\s*(?:/|per)\s*([1-9]\d*)?\s*({'|'.join(_SECONDS)})s?\s*", re.IGNORECASE)
# Nothing tells when a running call will end.
_CONCURRENT_RETRY_SECONDS = 1.0

_LIMITS_BY_NUMBER: WeakValueDictionary[Hashable, "RateLimit"] = WeakValueDictionary()
"""Limits with equal settings are numbered in the order of their creation, which is the same in each replica."""
_PASSED_LIMITS: ContextVar[tuple["RateLimit", ...]] = ContextVar("skillrack_passed_limits", default=())
"""The limits that the running call, and the calls that it is nested in, have passed."""


class RateLimit:
    """Middleware that limits each user's calls. Callers with no `user_id` count as one user of their tenant.

    A call past a limit fails as `rate_limited`, with the seconds to wait in `details["retry_after"]`. The counts are
    kept in the registry's store, so replicas that share one share the limits. Each RateLimit has its own counts, so
    create it once. Dry runs are not counted.

    Args:
        rate: Calls in a sliding window, such as "60/minute" or "100/10 seconds"; None for no such limit.
        concurrent: How many of a user's calls may run at once. Calls that one of those makes do not count.
        tools: Patterns, as in a policy. Only calls of these tools are limited, and they count together.
        key: A function that takes the Call, and returns JSON data to count by in place of the user.

    Attributes:
        needs_store: Whether every call fails while the store is down, which the gateway's /readyz asks.

    Raises:
        ConfigError: A limit or a pattern is malformed, or neither limit is given.
    """

    def __init__(
        self,
        rate: str | None = None,
        concurrent: int | None = None,
        *,
        tools: str | Iterable[str] | None = None,
        key: Callable[[Call], Any] | None = None,
    ) -> None:
        if concurrent is not None and (type(concurrent) is not int or concurrent < 1):
            raise ConfigError(f"concurrent is {concurrent!r}.", "Give a whole number of 1 or more.")
        if key is not None and not callable(key):
            raise ConfigError(f"key is {key!r}.", "Give a function, such as lambda call: call.context.tenant.")
        self._window = None if rate is None and concurrent else _parse_rate(rate)
        self._rate = rate
        self._concurrent = concurrent
        patterns = Policy(allow=tools).allow
        self._tools = None if patterns is None else matcher(tuple(patterns))
        self._key = key or (lambda call: user_key(call.context))
        self.needs_store = patterns is None
        self._settings = jsondata.digest([self._window, concurrent, patterns and sorted(patterns)])
        self._number = next(n for n in count() if _LIMITS_BY_NUMBER.setdefault((self._settings, n), self) is self)

    async def __call__(self, call: Call, proceed: Proceed) -> Result:
        request = CURRENT_REQUEST.get()
        if call.dry_run or not self._applies_to(call, request):
            return await proceed(call)
        # A limit in the registry's middleware is identified by its position there. Its creation number would differ
        # between two registries in one process, which must share their counts.
        listed = request.scope.state.middleware
        key = jsondata.digest(
            [self._settings, listed.index(self) if self in listed else [self._number], self._key(call)]
        )
        # A nested call would otherwise wait for the slot that its own parent holds.
        slots = None if self in _PASSED_LIMITS.get() else self._concurrent
        async with request.store.hold_slot(key, slots) if slots else nullcontext(True) as has_slot:
            if not has_slot:
                raise _rate_limited(f"{slots} calls at once", _CONCURRENT_RETRY_SECONDS)
            if self._window and (seconds := await request.store.count_call(key, *self._window)) is not None:
                raise _rate_limited(str(self._rate), seconds)
            token = _PASSED_LIMITS.set((*_PASSED_LIMITS.get(), self))
            try:
                return await proceed(call)
            finally:
                _PASSED_LIMITS.reset(token)

    def _applies_to(self, call: Call, request: CallRequest) -> bool:
        if self._tools is None:
            return True
        found = request.find(call.name)
        return found is not None and self._tools.matches_any_name(found.entry)


def _parse_rate(rate: object) -> tuple[int, int]:
    """The number of calls, and the window's seconds."""
    found = _RATE.fullmatch(rate) if isinstance(rate, str) else None
    if found is None:
        raise ConfigError(
            f"the rate limit is {rate!r}.", f'Write it like "60/minute", with one of {", ".join(_SECONDS)}.'
        )
    return int(found[1]), int(found[2] or 1) * _SECONDS[found[3].lower()]


def _rate_limited(limit: str, seconds: float) -> ToolError:
    retry_after = math.ceil(seconds * 1000 + 1) / 1000
    message = f"The call was not run: the limit of {limit} is reached."
    return ToolError("rate_limited", message, {"retry_after": retry_after}, f"Retry in {math.ceil(seconds)} s.")
