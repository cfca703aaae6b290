"""What the registry needs of a store."""

from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import Protocol

from skillrack.types import limits

MAX_STORED_BYTES = 256 * limits.MIB

CURRENT_STORE: ContextVar["Store"] = ContextVar("skillrack_store")
"""The store of the registry whose middleware is running."""


class Store(Protocol):
    """Its methods work from any loop, and raise `unavailable` while the store cannot be reached."""

    async def put(self, key: str, value: bytes, seconds: int) -> None:
        """Keep a value of at most MAX_STORED_BYTES. The oldest values are removed to keep the total below that."""

    async def get(self, key: str) -> bytes | None: ...

    async def issue_nonce(self, seconds: int) -> str:
        """A random text that `redeem_nonce` accepts once. The caller must protect it from forgery and expire it."""

    async def redeem_nonce(self, nonce: str, seconds: int) -> bool: ...

    async def count_call(self, key: str, limit: int, seconds: int) -> float | None:
        """Count a call in a sliding window. If that is full, count nothing and return the seconds until it has room."""

    def hold_slot(self, key: str, limit: int) -> AbstractAsyncContextManager[bool]:
        """Hold one of `limit` slots during the block. Its value is False if none is free."""

    async def aclose(self) -> None: ...
