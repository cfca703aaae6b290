"""Daemon threads for code that blocks. A stuck one holds up neither other calls nor the interpreter's exit."""

import asyncio
import contextvars
import inspect
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

# Long enough to serve an agent's next turn without a new thread.
_IDLE_SECONDS = 30.0
_JOIN_SECONDS = 1.0
_TURN_SECONDS, _PAUSE_SECONDS = 0.005, 0.00005

_Outcome = tuple[Any, BaseException | None]
_Job = tuple["asyncio.Future[_Outcome]", contextvars.Context, Callable[..., Any], tuple[Any, ...]]


class ThreadPool:
    """A pool with no ceiling: a job never waits for another."""

    def __init__(self) -> None:
        self._idle: dict[threading.Thread, SimpleQueue[_Job | None]] = {}
        self._lock = threading.Lock()
        self._closed = False

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        """Run `function` in a thread, with the caller's context variables."""
        future: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()
        with self._lock:
            inbox = self._idle.popitem()[1] if self._idle else None
        if inbox is None:
            inbox = SimpleQueue()
            threading.Thread(target=self._work, args=(inbox,), name="skillrack-worker", daemon=True).start()
        inbox.put((future, contextvars.copy_context(), function, args))
        value, error = await future
        if error is not None:
            raise error
        return value  # type: ignore[no-any-return]

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run a host's hook: an async one in this task, a sync one in a thread."""
        value = function(*args) if inspect.iscoroutinefunction(function) else await self.run(function, *args)
        return await value if inspect.isawaitable(value) else value

    def close(self) -> None:
        with self._lock:
            self._closed = True
            idle, self._idle = self._idle, {}
        for inbox in idle.values():
            inbox.put(None)
        for thread in idle:
            thread.join(_JOIN_SECONDS)

    def _work(self, inbox: "SimpleQueue[_Job | None]") -> None:
        while True:
            try:
                if not self._do(inbox.get(timeout=_IDLE_SECONDS), inbox):
                    return
            except Empty:
                with self._lock:
                    # Not in the pool means that a job has just been promised to this thread.
                    if self._idle.pop(threading.current_thread(), None) is not None:
                        return

    def _do(self, job: "_Job | None", inbox: "SimpleQueue[_Job | None]") -> bool:
        if job is None:
            return False
        future, context, function, args = job
        outcome: _Outcome
        try:
            outcome = context.run(function, *args), None
        except BaseException as error:
            outcome = None, error
        # Rejoin the pool first, so that the caller's next job finds this thread.
        with self._lock:
            stay = not self._closed
            if stay:
                self._idle[threading.current_thread()] = inbox
        with suppress(RuntimeError):  # The caller's loop has closed.
            future.get_loop().call_soon_threadsafe(resolve_future, future, outcome)
        return stay


class GilYielder:
    """Lets the host's loop run during a thread's long row of system calls.

    A thread that gives the GIL up for each call takes it back before a waiting one has woken, and Python then sees no
    need to force a switch. A short sleep is a real turn.
    """

    def __init__(self) -> None:
        self._due = 0.0

    def step(self) -> None:
        if time.monotonic() > self._due:
            time.sleep(_PAUSE_SECONDS)
            self._due = time.monotonic() + _TURN_SECONDS


def resolve_future(future: "asyncio.Future[T]", value: T) -> None:
    if not future.done():
        future.set_result(value)
