"""What all views of one registry share. It exists before the registry opens, so views can be made at any time."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import lru_cache
from typing import TYPE_CHECKING, TypeVar

from skillrack.catalog.catalog import Catalog
from skillrack.policy.compiled import HiddenFields, PolicyStack
from skillrack.policy.layers import ViewPolicies
from skillrack.runtime.loop import LOOP_STOPPED, LoopRunner
from skillrack.runtime.subscribers import Subscribers
from skillrack.sandbox.setting import SandboxSetting
from skillrack.search.index import SearchIndex
from skillrack.search.ranker import Ranker
from skillrack.search.tenants import TenantSearch
from skillrack.store.base import Store
from skillrack.store.memory import MemoryStore
from skillrack.types.call import Elicit, Middleware
from skillrack.types.context import ExecutionIds
from skillrack.types.events import CatalogChanged, Event
from skillrack.types.names import Identity
from skillrack.types.policy import ConfigPolicy

if TYPE_CHECKING:
    from skillrack.search.semantic.indexer import Indexer
    from skillrack.sources.base import Source

S = TypeVar("S")

# Views for single requests come and go. This many distinct stacks of policies stay compiled for the next one.
_MAX_POLICY_STACKS = 256
_MAX_SEARCH_INDEXES = 8
_NOT_OPEN = "The registry is not open. Use `async with Registry(...)` or `with Registry(...)`."


class RegistryState:
    # Each opening sets these anew.
    runner: LoopRunner
    catalog: Catalog
    execution_ids: ExecutionIds
    opening: Future[None]
    """Done when `Registry.open` has ended, also if it failed."""

    def __init__(self, middleware: Sequence[Middleware]) -> None:
        self.middleware = middleware
        self.elicit: Elicit | None = None
        self.store: Store = MemoryStore()
        self.sandbox = SandboxSetting(None)
        self.subscribers = Subscribers()
        self.catalog_subscribers = Subscribers()
        """They get only CatalogChanged. So tenants can be among them, and their number does not slow a call."""
        self.reserved_prefixes: tuple[str, ...] = ()
        """What the names of the registry's servers' tools start with, also while a server lists none."""
        self.policy_stack: Callable[[ViewPolicies], PolicyStack] = lru_cache(_MAX_POLICY_STACKS)(PolicyStack)
        self.config_policies: tuple[ConfigPolicy, ...] = ((),)
        """The accepted config's policy, and after it that of an edit which waits for approval."""
        self.sources: list[Source] = []
        self.was_opened = False
        self.closed = False
        self.indexer: Indexer | None = None
        """Keeps the tools' vectors, if the registry has an embedder."""
        self.tenant_search = TenantSearch(_new_bm25_ranker)
        self.search_index = lru_cache(_MAX_SEARCH_INDEXES)(self._new_search_index)
        """One for each set of hidden arguments, whose words must not match."""

    def open(self, runner: LoopRunner) -> None:
        self.runner = runner
        self.catalog = Catalog(self._emit)
        self.reserved_prefixes = ()
        self.execution_ids = ExecutionIds()
        self.config_policies = ((),)
        self.sources = []
        self.opening = Future()
        self.was_opened = True
        self.closed = False

    @property
    def is_opening(self) -> bool:
        return self.was_opened and not self.opening.done()

    def require_opened(self) -> None:
        if not self.was_opened:
            raise RuntimeError(_NOT_OPEN)

    def require_loop(self) -> None:
        """Raise RuntimeError unless calls can be made from this process now."""
        if not self.was_opened:
            raise RuntimeError(_NOT_OPEN)
        if self.runner.forked:
            raise RuntimeError("This registry belongs to the parent process. Open one in each worker, after the fork.")
        # Without its loop the registry would not notice a policy that has become stricter.
        if not self.closed and self.runner.loop.is_closed():
            raise RuntimeError(LOOP_STOPPED)

    def source(self, kind: type[S]) -> S | None:
        return next((source for source in self.sources if isinstance(source, kind)), None)

    def set_indexer(self, indexer: "Indexer") -> None:
        self.indexer = indexer
        self.search_index.cache_clear()

    def reserve_names(self, server_ids: Iterable[str]) -> None:
        self.reserved_prefixes = tuple(Identity("mcp", id, "").preferred_name for id in server_ids)

    def _emit(self, event: Event) -> None:
        self.subscribers.deliver_soon(self.runner, event)
        if isinstance(event, CatalogChanged):
            self.catalog_subscribers.deliver_soon(self.runner, event)

    def _new_search_index(self, _: HiddenFields) -> SearchIndex:
        if self.indexer is None:
            return SearchIndex(_new_bm25_ranker())
        from skillrack.search.semantic.hybrid import HybridRanker

        return SearchIndex(HybridRanker(self.indexer))

    def set_config_policies(self, policies: tuple[ConfigPolicy, ...], *, notify: bool = True) -> None:
        if policies != self.config_policies:
            self.config_policies = policies
            if notify:
                self.catalog.emit(CatalogChanged())


class TenantState:
    """What all views of one tenant share."""

    def __init__(self, id: str, registry: RegistryState) -> None:
        self.id = id
        self.subscribers = Subscribers()
        self.catalog = Catalog(lambda event: self.subscribers.deliver_soon(registry.runner, event), is_child=True)


def _new_bm25_ranker() -> Ranker:
    # Imported here because most hosts never search.
    from skillrack.search.bm25 import Bm25Ranker

    return Bm25Ranker()
