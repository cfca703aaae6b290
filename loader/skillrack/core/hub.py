"""What all views of one open registry share: the catalog, the config's rules, problems and events."""

import asyncio
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from skillrack.core.catalog import Catalog
from skillrack.model.call import Middleware
from skillrack.model.context import ExecutionIds
from skillrack.model.diagnostic import Diagnostic
from skillrack.model.events import CatalogChanged, Event
from skillrack.model.names import Identity
from skillrack.model.policy import Rulebook
from skillrack.model.source import Offer
from skillrack.runtime.home import STOPPED, Home

if TYPE_CHECKING:
    from skillrack.core.search import Index

log = logging.getLogger("skillrack")

_LEVELS = {"error": logging.ERROR, "warning": logging.WARNING, "info": logging.INFO}


class Subscribers:
    """Callbacks that outlive any one opening. One that fails is logged, and harms nothing."""

    def __init__(self) -> None:
        self.callbacks: dict[object, Callable[[Event], Any]] = {}
        self._running: set[asyncio.Task[None]] = set()

    def add(self, callback: Callable[[Event], Any]) -> Callable[[], None]:
        key = object()
        self.callbacks[key] = callback

        def unsubscribe() -> None:
            self.callbacks.pop(key, None)

        return unsubscribe

    def deliver(self, event: Event, listening: tuple[object, ...] | None = None) -> None:
        for key in listening or tuple(self.callbacks):
            if (callback := self.callbacks.get(key)) is None:
                continue
            try:
                outcome = callback(event)
            except Exception:
                log.exception("A subscriber failed.")
                continue
            if inspect.isawaitable(outcome):
                task = asyncio.create_task(self._finish(outcome))
                self._running.add(task)
                task.add_done_callback(self._running.discard)

    async def _finish(self, outcome: Awaitable[Any]) -> None:
        try:
            await outcome
        except Exception:
            log.exception("A subscriber failed.")


class Hub:
    """The sink that sources hand their tools to."""

    def __init__(self, home: Home, subscribers: Subscribers, middleware: Sequence[Middleware]) -> None:
        self.home = home
        self.subscribers = subscribers
        self.middleware = middleware
        self.catalog = Catalog(self.emit)
        self.ids = ExecutionIds()
        self.rulebooks: tuple[Rulebook, ...] = ((),)
        """Two while an edit waits for approval. A call is decided under each, and gets the stricter decision."""
        self.closed = False
        self._problems: dict[Hashable, tuple[Diagnostic, ...]] = {}
        self._lock = threading.Lock()

    @cached_property
    def index(self) -> "Index":
        from skillrack.core.search import Index

        return Index()

    def require_home(self) -> None:
        if self.home.forked:
            raise RuntimeError("This registry belongs to the parent process. Open one in each worker, after the fork.")
        # Without its loop the registry would no longer hear of a policy that has become stricter.
        if not self.closed and self.home.loop.is_closed():
            raise RuntimeError(STOPPED)

    def update(self, offers: Iterable[Offer] = (), withdrawn: Iterable[Identity] = ()) -> None:
        self.catalog.update(offers, withdrawn)

    def set_rulebooks(self, rulebooks: tuple[Rulebook, ...], *, quietly: bool = False) -> None:
        if rulebooks != self.rulebooks:
            self.rulebooks = rulebooks
            if not quietly:
                self.emit(CatalogChanged())

    def emit(self, event: Event) -> None:
        # To those who listen now, so that nobody hears of what happened before they subscribed.
        if listening := tuple(self.subscribers.callbacks):
            self.home.post(self.subscribers.deliver, event, listening)

    def report(self, owner: Hashable, diagnostics: Iterable[Diagnostic] = ()) -> None:
        current = tuple(diagnostics)
        with self._lock:
            known = set(self._problems.pop(owner, ()))
            if current:
                self._problems[owner] = current
        for diagnostic in current:
            if diagnostic not in known:
                log.log(_LEVELS[diagnostic.severity], "%s", diagnostic)

    def diagnostics(self) -> list[Diagnostic]:
        with self._lock:
            found = [diagnostic for group in self._problems.values() for diagnostic in group]
        return sorted(found, key=lambda each: (-_LEVELS[each.severity], each.source, each.line or 0, each.message))
