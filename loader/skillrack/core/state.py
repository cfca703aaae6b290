"""What all views of one registry share. It exists before the registry opens, so views can be made at any time."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import lru_cache
from itertools import count
from typing import TypeVar
from weakref import WeakValueDictionary

from skillrack.core.catalog import Catalog, server_prefix
from skillrack.core.policy.compiled import PolicyStack
from skillrack.core.policy.layers import ViewPolicies
from skillrack.core.search.ranker import ToolSearch
from skillrack.core.store import GuardedStore
from skillrack.core.subscribers import Subscribers
from skillrack.model.binding import Source
from skillrack.model.call import Elicit, Middleware
from skillrack.model.context import UserKey
from skillrack.model.events import CatalogChanged, Event
from skillrack.model.policy import ConfigPolicy
from skillrack.model.store import Store
from skillrack.support import limits
from skillrack.support.loop import LOOP_STOPPED, LoopRunner
from skillrack.support.workers import WorkerPool

S = TypeVar("S")

# Views for single requests come and go. This many distinct stacks of policies stay compiled for the next one.
_MAX_POLICY_STACKS = 256
_NOT_OPEN = "The registry is not open. Use `async with Registry(...)` or `with Registry(...)`."

# Each `add_server` reserves the names of all servers again.
_cached_server_prefix = lru_cache(4096)(server_prefix)


class RegistryState:
    """Lasts as long as its registry. `open` replaces the parts that belong to one opening."""

    runner: LoopRunner
    catalog: Catalog
    store: GuardedStore
    execution_ids: Iterator[str]
    schema_workers: WorkerPool
    opening: Future[None]
    """Done when `Registry.open` has ended, also if it failed."""

    def __init__(self, middleware: Sequence[Middleware], elicit: Elicit | None, secret: str | None) -> None:
        self.middleware = middleware
        self.elicit = elicit
        self.secret = secret
        """Encrypts users' logins in a shared store."""
        self.own_files: tuple[str, ...] = ()
        """The absolute paths of the configs, locks, skills and plugins, both as given and with links resolved."""
        self.secret_globs: tuple[str, ...] = ()
        """A glob for each file that a config reads secrets from."""
        self.subscribers = Subscribers()
        self.catalog_subscribers = Subscribers()
        """These subscribers get only CatalogChanged. Tenants are among them, so a call never iterates over tenants."""
        self.user_subscribers: WeakValueDictionary[UserKey, Subscribers] = WeakValueDictionary()
        """These subscribers get the CatalogChanged of one user's own tools."""
        self.reserved_prefixes: tuple[str, ...] = ()
        """The prefixes of the registry's own servers, which no tool of a tenant may have in its name."""
        self.policy_stack: Callable[[ViewPolicies], PolicyStack] = lru_cache(_MAX_POLICY_STACKS)(PolicyStack)
        self.config_policies: tuple[ConfigPolicy, ...] = ((),)
        """The accepted config's policy, and after it that of an edit which waits for approval."""
        self.sources: list[Source] = []
        self.was_opened = False
        self.closed = False
        self.search = ToolSearch()

    def open(self, runner: LoopRunner, store: Store) -> None:
        self.runner = runner
        self.catalog = Catalog(self._emit)
        self.store = GuardedStore(store)
        # The prefix makes the ids unique across processes, with no system call for each.
        self.execution_ids = map(f"{os.urandom(10).hex()}{{:012x}}".format, count())
        self.schema_workers = WorkerPool(
            runner,
            "skillrack.core.schema.validator",
            "check_in_worker",
            seconds=limits.VALIDATION_SECONDS,
            memory=limits.VALIDATION_MEMORY,
        )
        self.reserved_prefixes = ()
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
        self.require_opened()
        if self.runner.forked:
            raise RuntimeError("This registry belongs to the parent process. Open one in each worker, after the fork.")
        # Without its loop the registry would not notice a policy that has become stricter.
        if not self.closed and self.runner.loop.is_closed():
            raise RuntimeError(LOOP_STOPPED)

    def source(self, kind: type[S]) -> S | None:
        return next((source for source in self.sources if isinstance(source, kind)), None)

    def reserve_names(self, server_ids: Iterable[str]) -> None:
        self.reserved_prefixes = tuple(map(_cached_server_prefix, server_ids))

    def _emit(self, event: Event) -> None:
        self.subscribers.deliver_soon(self.runner, event)
        if isinstance(event, CatalogChanged):
            self.catalog_subscribers.deliver_soon(self.runner, event)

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
        self.catalog = Catalog(lambda event: self.subscribers.deliver_soon(registry.runner, event), from_tenant=True)
