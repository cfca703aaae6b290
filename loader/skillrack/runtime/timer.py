"""One timer for many short waits.

Most calls end within microseconds, and setting and cancelling an asyncio timer for each would add a sixth to their
cost. So a call sets its own timer only if it is still running when this shared one fires.
"""

import asyncio
import contextvars
from collections.abc import Callable


class BatchedTimer:
    """Calls each callback within `INTERVAL` seconds, unless it is discarded first. For the loop's thread only."""

    INTERVAL = 0.02

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._callbacks: set[Callable[[], None]] = set()
        self._scheduled = False

    def add(self, callback: Callable[[], None]) -> None:
        """Have `callback` called once, when the timer next fires."""
        self._callbacks.add(callback)
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_later(self.INTERVAL, self._fire, context=contextvars.Context())

    def discard(self, callback: Callable[[], None]) -> None:
        """Do not call `callback`, if it has not been called yet."""
        self._callbacks.discard(callback)

    def _fire(self) -> None:
        self._scheduled = False
        while self._callbacks:
            self._callbacks.pop()()
