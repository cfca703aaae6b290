"""Limits the requests in flight on one connection, without letting one caller's slow requests block another's."""

import asyncio
from collections import Counter, deque
from collections.abc import Hashable

MAX_REQUESTS = 100
"""Each request holds a socket, and a process is commonly allowed 1,024 descriptors. More wait, within their timeout."""
RESERVED_REQUESTS = 10
"""Each caller may have this many in flight even while the connection is at its limit."""


class RequestLimiter:
    def __init__(self) -> None:
        self._total = 0
        self._running: Counter[Hashable] = Counter()
        self._waiting: dict[Hashable, deque[asyncio.Future[None]]] = {}

    async def acquire(self, caller: Hashable) -> None:
        """Wait until `caller` may send a request. Call `release` when that has ended."""
        if self._has_room(caller):
            self._count(caller, 1)
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(caller, deque()).append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.release(caller)
            raise

    def release(self, caller: Hashable) -> None:
        self._count(caller, -1)
        while self._waiting:
            # The caller with the fewest requests in flight goes first.
            caller = min(self._waiting, key=self._running.__getitem__)
            if not self._has_room(caller):
                return
            turn = self._waiting[caller].popleft()
            if not self._waiting[caller]:
                del self._waiting[caller]
            if not turn.cancelled():
                self._count(caller, 1)
                turn.set_result(None)

    def _has_room(self, caller: Hashable) -> bool:
        return self._total < MAX_REQUESTS or self._running[caller] < RESERVED_REQUESTS

    def _count(self, caller: Hashable, change: int) -> None:
        self._total += change
        if running := self._running.pop(caller, 0) + change:
            self._running[caller] = running
