"""One admitted call while it runs: its timeout, its progress and its questions, all kept on the caller's loop."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from skillrack.core.catalog import Entry
from skillrack.model import jsondata, limits
from skillrack.model.call import OnProgress, Question
from skillrack.model.context import CURRENT, Context
from skillrack.model.errors import ToolError, unexpected
from skillrack.model.names import Identity
from skillrack.model.result import Result
from skillrack.model.schema import dotted
from skillrack.model.source import Invocation
from skillrack.runtime.home import TICK_SECONDS, run_on

if TYPE_CHECKING:
    from skillrack.core.view import View
    from skillrack.core.window import Window

T = TypeVar("T")
log = logging.getLogger("skillrack")

# A slow listener gets the latest reports and does not hold the result back for long.
_WAITING_REPORTS = 1000
_LAST_REPORTS_SECONDS = 1.0

_Report = tuple[float, float | None, str | None]


class Running:
    """The Invocation that a source is given."""

    _reports: deque[_Report] | None = None
    _reporter: asyncio.Task[None] | None = None
    _questions = 0

    def __init__(
        self, view: View, window: Window, arguments: dict[str, Any], context: Context, on_progress: OnProgress | None
    ) -> None:
        self.view = view
        self.arguments = arguments
        self.context = context
        self._window = window
        self._on_progress = on_progress

    async def run(self, entry: Entry, timeout: float) -> Result:
        self._loop = loop = asyncio.get_running_loop()
        self._thread_id = threading.get_ident()
        self._seconds = timeout
        self._began = self._restarted = loop.time()
        self._timer: asyncio.Timeout | None
        self._timer = timer = asyncio.Timeout(None)
        home, unset = self._window.hub.home, None
        token = CURRENT.set(self.context)
        self._variables = contextvars.copy_context()
        try:
            async with timer:
                if loop is home.loop and timeout > TICK_SECONDS:
                    unset = home.unless_done(self._set_timer)
                else:
                    self._set_timer()
                result = await entry.offer.run(self)
            self._timer = None
            if self._reporter:
                await asyncio.wait([self._reporter], timeout=_LAST_REPORTS_SECONDS)
        except ToolError:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            if timer.expired():
                raise self._too_slow(entry) from None
            raise unexpected(entry.name, error) from error
        finally:
            self._timer = None
            if unset:
                unset.discard(self._set_timer)
            if self._reporter:
                self._reporter.cancel()
            CURRENT.reset(token)
        if result.error is None:
            _check_output(entry, result)
        return result

    def _too_slow(self, entry: Entry) -> ToolError:
        capped = self._seconds < limits.LONGEST_CALL_SECONDS <= self._loop.time() - self._began
        limit = f"the limit of {limits.LONGEST_CALL_SECONDS:g} s" if capped else f"{self._seconds:g} s"
        hint = "Ask for less, or have the host raise the timeout."
        if not entry.tool.read_only:
            hint = f"The outcome is unknown: check whether it took effect before you repeat it. {hint}"
        return ToolError("timeout", f"{entry.name} timed out after {limit}.", {"seconds": self._seconds}, hint)

    def sees(self, identity: Identity, *, unasked: bool = False) -> bool:
        entry = self._window.hub.catalog.find(identity)
        ruling = self._window.find(entry.name) if entry else None
        return ruling is not None and not (unasked and ruling.reason)

    async def in_thread(self, function: Callable[..., T], *args: Any) -> T:
        return await self._window.hub.home.workers.run(function, *args)

    def same_caller(self, other: Invocation) -> bool:
        if not isinstance(other, Running):
            return False
        mine, theirs = self._window, other._window
        return mine.elicit is theirs.elicit and mine.context == theirs.context

    def progress(self, progress: float, total: float | None, message: str | None) -> None:
        if threading.get_ident() == self._thread_id:
            self._progressed((progress, total, message))
        elif not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._progressed, (progress, total, message))

    def _progressed(self, report: _Report) -> None:
        if self._timer is None:
            return
        self._restart_timer()
        if self._on_progress is None:
            return
        if self._reports is None:
            self._reports = deque(maxlen=_WAITING_REPORTS)
        self._reports.append(report)
        if self._reporter is None or self._reporter.done():
            reporting = self._report(self._on_progress, self._reports)
            self._reporter = self._loop.create_task(reporting, context=self._variables.copy())

    async def _report(self, listener: OnProgress, reports: deque[_Report]) -> None:
        while reports:
            try:
                if inspect.isawaitable(outcome := listener(*reports.popleft())):
                    await outcome
            except Exception:
                log.exception("on_progress failed.")

    def _restart_timer(self) -> None:
        self._restarted = self._loop.time()
        self._set_timer()

    def _set_timer(self) -> None:
        if self._timer and not self._timer.expired():
            latest = self._began + max(limits.LONGEST_CALL_SECONDS, self._seconds)
            self._timer.reschedule(latest if self._questions else min(self._restarted + self._seconds, latest))

    async def ask(self, question: Question) -> Any:
        return await run_on(self._loop, self._ask(replace(question, context=self.context)))

    async def _ask(self, question: Question) -> Any:
        elicit = self._window.elicit
        if elicit is None:
            return None
        self._questions += 1
        self._restart_timer()
        try:
            asking = self._window.hub.home.workers.call(elicit, question)
            return await self._loop.create_task(asking, context=self._variables.copy())
        finally:
            self._questions -= 1
            self._restart_timer()


def _check_output(entry: Entry, result: Result) -> None:
    data, checker = result.structured, entry.output
    if data is not None and jsondata.too_deep(data):
        raise ToolError("invalid_output", f"{entry.name} ran, but its result {jsondata.TOO_DEEP}.")
    if checker is None or checker.accepts(data):
        return
    fields = {dotted(path) or "result": what for path, what in checker.faults(data)}
    listed = "it has no structured data" if data is None else "; ".join(f"{k}: {v}" for k, v in fields.items())
    message = f"{entry.name} ran, but its result does not fit its output schema: {listed}."
    raise ToolError("invalid_output", message, {"fields": fields}, "This is a fault in the tool. Tell its author.")
