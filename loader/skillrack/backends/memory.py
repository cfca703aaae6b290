"""The default store, for one process."""

import os
import threading
import time
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from skillrack.model.store import MAX_STORED_BYTES, Store

# The size of the values alone would not bound a table of tiny ones. This limit is for each lifetime.
MAX_VALUES = 250_000


class MemoryStore(Store):
    """The default `Store`, which keeps everything in the memory of this process.

    It takes no arguments. Past 256 MiB it drops the oldest values. Registries in one process can share one.
    """

    def __init__(self) -> None:
        # Each table is in the order of expiry, and is cleaned from its front when it is used.
        # Nonces and counts are never dropped early, since that would let one user reset those of another.
        self._lock = threading.Lock()
        self._values: dict[int, OrderedDict[str, tuple[float, bytes]]] = {}
        """By their lifetime in seconds, so that the values of each group expire in order."""
        self._size = 0
        self._redeemed: OrderedDict[str, float] = OrderedDict()
        self._windows: defaultdict[int, OrderedDict[str, deque[float]]] = defaultdict(OrderedDict)
        """By the window's seconds and then by key, when each counted call leaves the window."""
        self._slots: Counter[str] = Counter()

    async def put(self, key: str, value: bytes, seconds: int) -> None:
        with self._lock:
            self._size += len(value) - sum(len(values.pop(key, (0, b""))[1]) for values in self._values.values())
            self._values.setdefault(seconds, OrderedDict())[key] = time.monotonic() + seconds, value
            self._evict()

    async def get(self, key: str) -> bytes | None:
        with self._lock:
            self._evict()
            return next((values[key][1] for values in self._values.values() if key in values), None)

    def _evict(self) -> None:
        now = time.monotonic()
        for seconds in sorted(self._values):
            values = self._values[seconds]
            while values and (
                self._size > MAX_STORED_BYTES or len(values) > MAX_VALUES or next(iter(values.values()))[0] <= now
            ):
                _, (_, value) = values.popitem(last=False)
                self._size -= len(value)

    async def issue_nonce(self, seconds: int) -> str:
        # A nonce is recorded only when it is used, so that replicas without a shared store accept one another's.
        return os.urandom(16).hex()

    async def redeem_nonce(self, nonce: str, seconds: int) -> bool:
        now = time.monotonic()
        with self._lock:
            while self._redeemed and next(iter(self._redeemed.values())) <= now:
                self._redeemed.popitem(last=False)
            if nonce in self._redeemed:
                return False
            self._redeemed[nonce] = now + seconds
            return True

    async def count_call(self, key: str, limit: int, seconds: int) -> float | None:
        now = time.monotonic()
        with self._lock:
            windows = self._windows[seconds]
            while windows and next(iter(windows.values()))[-1] <= now:
                windows.popitem(last=False)
            window = windows.setdefault(key, deque())
            while window and window[0] <= now:
                window.popleft()
            if len(window) >= limit:
                return window[0] - now
            window.append(now + seconds)
            windows.move_to_end(key)
            return None

    @asynccontextmanager
    async def hold_slot(self, key: str, limit: int) -> AsyncIterator[bool]:
        with self._lock:
            is_free = self._slots[key] < limit
            if is_free:
                self._slots[key] += 1
        try:
            yield is_free
        finally:
            with self._lock:
                if is_free:
                    self._slots[key] -= 1
                    if not self._slots[key]:
                        del self._slots[key]
