"""Step 3: run the tool under its timeout, pass on its progress and questions, and check its output."""

import asyncio
import contextvars
import inspect
import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from skillrack.checkpoint.output import check_output
from skillrack.checkpoint.request import PreparedCall
from skillrack.runtime.cancel_scope import CancelScope
from skillrack.runtime.loop import run_on
from skillrack.types import limits
from skillrack.types.binding import Invocation
from skillrack.types.call import OnProgress, Question
from skillrack.types.context import CURRENT_CONTEXT, user_key
from skillrack.types.errors import ToolError, unexpected_error
from skillrack.types.result import Result

T = TypeVar("T")
log = logging.getLogger("skillrack")

# A slow `on_progress` gets the latest reports, and does not hold the result back for long.
_MAX_QUEUED_REPORTS = 1000
_FINAL_REPORTS_SECONDS = 1.0

_Report = tuple[float, float | None, str | None]


class Execution:
    """The Invocation that a source is given. Its timeout and callbacks stay on the caller's loop."""

    def __init__(self, call: PreparedCall) -> None:
        request = call.request
        self.view = request.scope
        self.arguments = call.converted_arguments
        self.context = request.context
        self._entry = call.policy.entry
        self._on_progress = request.on_progress
        self._seconds = self._entry.binding.timeout if request.timeout is None else request.timeout
        self._loop = asyncio.get_running_loop()
        self._thread_id = threading.get_ident()
        self._started = self._last_activity = self._loop.time()
        self._timeout: CancelScope | None = None
        self._reports: deque[_Report] | None = None
        self._reporter: asyncio.Task[None] | None = None
        self._open_questions = 0

    async def run(self) -> Result:
        runner = self.view.state.runner
        batched = self._loop is runner.loop and self._seconds > runner.timer.INTERVAL
        timeout = self._timeout = CancelScope(self._loop)
        token = CURRENT_CONTEXT.set(self.context)
        self._variables = contextvars.copy_context()
        try:
            with timeout:
                if batched:
                    runner.timer.add(self._set_deadline)
                else:
                    self._set_deadline()
                result = await self._entry.binding.run(self)
            self._timeout = None
            if self._reporter:
                await asyncio.wait([self._reporter], timeout=_FINAL_REPORTS_SECONDS)
        except ToolError:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            if timeout.expired:
                raise self._timeout_error() from None
            raise unexpected_error(self._entry.name, error) from error
        finally:
            self._timeout = None
            if batched:
                runner.timer.discard(self._set_deadline)
            if self._reporter:
                self._reporter.cancel()
            CURRENT_CONTEXT.reset(token)
        if result.error or (result.structured is None and self._entry.output_validator is None):
            return result
        return await check_output(self._entry, result, runner.threads)

    async def in_thread(self, function: Callable[..., T], *args: Any) -> T:
        threads = self.view.state.runner.threads
        return await threads.run(function, *args, owner=self._entry.identity, user=user_key(self.context))

    def same_caller(self, other: Invocation) -> bool:
        if not isinstance(other, Execution):
            return False
        return self.view.elicit is other.view.elicit and self.view.context == other.view.context

    def same_user(self, other: Invocation) -> bool:
        if self.context.user_id is not None or not isinstance(other, Execution):
            return user_key(self.context) == user_key(other.context)
        # A host without user ids tells its users apart by their views' settings. Unlike in `same_caller`, equal hooks
        # are enough, because each client of the gateway has its own.
        return self.view.elicit == other.view.elicit and self.view.context == other.view.context

    # Timeout

    @property
    def timed_out(self) -> bool:
        """Whether the timeout is what has cancelled the running call."""
        return self._timeout is not None and self._timeout.expired

    def _restart_timeout(self) -> None:
        self._last_activity = self._loop.time()
        self._set_deadline()

    def _set_deadline(self) -> None:
        if self._timeout:
            deadline = self._started + max(limits.MAX_CALL_SECONDS, self._seconds)
            if not self._open_questions:
                deadline = min(deadline, self._last_activity + self._seconds)
            self._timeout.cancel_at(deadline)

    def _timeout_error(self) -> ToolError:
        capped = self._seconds < limits.MAX_CALL_SECONDS <= self._loop.time() - self._started
        limit = f"the limit of {limits.MAX_CALL_SECONDS:g} s" if capped else f"{self._seconds:g} s"
        hint = "Ask for less, or have the host raise the timeout."
        if not self._entry.tool.read_only:
            hint = f"The outcome is unknown: check whether it took effect before you repeat it. {hint}"
        return ToolError("timeout", f"{self._entry.name} timed out after {limit}.", {"seconds": self._seconds}, hint)

    # Progress

    def progress(self, progress: float, total: float | None, message: str | None) -> None:
        if threading.get_ident() == self._thread_id:
            self._queue_report((progress, total, message))
        elif not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._queue_report, (progress, total, message))

    def _queue_report(self, report: _Report) -> None:
        if self._timeout is None:
            return
        self._restart_timeout()
        if self._on_progress is None:
            return
        if self._reports is None:
            self._reports = deque(maxlen=_MAX_QUEUED_REPORTS)
        self._reports.append(report)
        if self._reporter is None or self._reporter.done():
            delivering = _deliver_reports(self._on_progress, self._reports)
            self._reporter = self._loop.create_task(delivering, context=self._variables.copy())

    # Questions

    async def ask(self, question: Question) -> Any:
        return await run_on(self._loop, self._ask(replace(question, context=self.context)))

    async def _ask(self, question: Question) -> Any:
        if (elicit := self.view.elicit_for(self._entry)) is None:
            return None
        self._open_questions += 1
        self._restart_timeout()
        try:
            asking = self.view.state.runner.threads.call(elicit, question, user=user_key(self.context))
            return await self._loop.create_task(asking, context=self._variables.copy())
        finally:
            self._open_questions -= 1
            self._restart_timeout()


async def _deliver_reports(on_progress: OnProgress, reports: deque[_Report]) -> None:
    while reports:
        try:
            if inspect.isawaitable(outcome := on_progress(*reports.popleft())):
                await outcome
        except Exception:
            log.exception("on_progress failed.")
