"""The store for an address."""

from skillrack.runtime.extras import requires_extra
from skillrack.runtime.threads import ThreadPool
from skillrack.store.base import Store
from skillrack.types.errors import ConfigError


def connect_store(url: str, threads: ThreadPool) -> Store:
    """Raises ConfigError, which never quotes the address, as that may contain a password."""
    with requires_extra("redis", "A shared store"):
        from skillrack.store.redis import RedisStore
    try:
        return RedisStore(url.replace("valkey", "redis", 1) if url.startswith("valkey") else url, threads)
    except ValueError:
        raise ConfigError(
            "the store's address is not valid.", "Write redis://HOST:PORT, or rediss:// for TLS."
        ) from None
