"""What views derive from a snapshot under one policy. It is dropped together with the snapshot."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary, ref

from skillrack.catalog.snapshot import Snapshot
from skillrack.types.tool import Tool

# A cache that is past one of these is replaced by an empty one.
_MAX_LISTINGS = 256
_MAX_SERVER_CHECKS = 50_000
# A tenant's listing has the registry's tools too, and is larger than all else that the tenant holds.
_MAX_CHILD_CACHES = 1_000


class SnapshotCache:
    """Each table's key has the roles and settings of the views that share its value."""

    __slots__ = ("adapter_listings", "listings", "parent", "restricted_tools", "search_masks")

    def __init__(self, parent: Snapshot | None) -> None:
        self.parent = parent and ref(parent)
        self.listings: dict[Hashable, tuple[Tool, ...]] = {}
        self.adapter_listings: dict[Hashable, Any] = {}
        self.search_masks: dict[Hashable, bytes] = {}
        self.restricted_tools: dict[Hashable, str | None] = {}


class SnapshotCaches:
    def __init__(self) -> None:
        self._caches: WeakKeyDictionary[Snapshot, SnapshotCache] = WeakKeyDictionary()
        self._child_caches: WeakKeyDictionary[Snapshot, SnapshotCache] = WeakKeyDictionary()

    def of(self, snapshot: Snapshot, parent: Snapshot | None = None) -> SnapshotCache:
        """For a child catalog's snapshot, the cache also depends on the `parent`."""
        caches = self._child_caches if parent else self._caches
        cache = caches.get(snapshot)
        if (
            cache is None
            or (cache.parent and cache.parent()) is not parent
            or len(cache.listings) + len(cache.adapter_listings) + len(cache.search_masks) > _MAX_LISTINGS
            or len(cache.restricted_tools) > _MAX_SERVER_CHECKS
        ):
            cache = caches[snapshot] = SnapshotCache(parent)
            if parent:
                # Drop the oldest. If another thread is changing the table, a later call drops it.
                with suppress(RuntimeError, KeyError, StopIteration):
                    while len(caches) > _MAX_CHILD_CACHES:
                        del caches[next(iter(caches))]
        return cache
