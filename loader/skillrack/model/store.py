"""What a registry needs of a store."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from skillrack.support import limits

MAX_STORED_BYTES = 256 * limits.MIB


class Store(Protocol):
    """Keeps what replicas must share: large results, valid approvals, rate limits and users' logins.

    The registry calls these methods from any thread and event loop. If one raises, or takes more than 15 s, the call
    that needed it fails as `unavailable`. The registry never closes a store that it was given.
    """

    async def put(self, key: str, value: bytes, seconds: int) -> None:
        """Keep `value`, of at most 256 MiB, for `seconds`. A store that is full may drop its oldest values."""

    async def get(self, key: str) -> bytes | None:
        """Return the value of `key`, or None if it is missing or has expired."""

    async def compare_and_set(self, key: str, expected: bytes | None, value: bytes | None, seconds: int | None) -> bool:
        """In one step, set `key` to `value` if `get` would return `expected`, and return whether that was so.

        A `value` of None deletes the key. A value is kept for `seconds`, or with None for ever, also in a store that is
        full. Only users' logins need this method.
        """
        raise TypeError(f"{type(self).__name__} lacks compare_and_set.")

    async def issue_nonce(self, seconds: int) -> str:
        """Return a random text that `redeem_nonce` accepts once. The registry signs it, and checks its age."""

    async def redeem_nonce(self, nonce: str, seconds: int) -> bool:
        """Return True for the first use of `nonce` in any replica. `seconds` is the lifetime that it was given."""

    async def count_call(self, key: str, limit: int, seconds: int) -> float | None:
        """Count a call in a sliding window. If that is full, count nothing and return the seconds until it has room."""

    def hold_slot(self, key: str, limit: int) -> AbstractAsyncContextManager[bool]:
        """Hold one of `limit` slots during the block. The block gets False if no slot is free."""
