"""Keeps one connection alive. A single owner task opens and closes it, so nothing else can leave it half open."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

from skillrack.config.spec import ServerSpec
from skillrack.runtime.loop import LoopRunner
from skillrack.runtime.threads import resolve_future
from skillrack.sources.mcp.connection import ConnectionLostError, NotSentError
from skillrack.sources.mcp.connectors import Connector
from skillrack.sources.mcp.failures import Failure
from skillrack.sources.mcp.session import Session
from skillrack.types.diagnostic import Diagnostic
from skillrack.types.events import ServerState
from skillrack.types.text import Masker

# Seconds before each new try, by the number of failures in a row.
_BACKOFF = (0.0, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0)
# A call cuts the backoff short, but calls cannot make a broken server start more often than this.
_ON_DEMAND_SECONDS = 1.0
# A connection that has answered a call, or lasted this long, was no part of a crash loop.
_STABLE_SECONDS = 10.0


class Supervisor:
    """Lives on the home loop. A call holds it, by `with`, from before `acquire` until it has its answer."""

    def __init__(
        self,
        spec: ServerSpec,
        connector: Connector,
        runner: LoopRunner,
        connected: Callable[["Supervisor", Session], Awaitable[None]] | None,
        changed: Callable[["Supervisor"], None],
        after: "asyncio.Future[None] | None" = None,
    ) -> None:
        """`connected` is the last part of each start; without it there is no list of tools to keep fresh, and the link
        connects only when a call wants it. The first start waits for `after`, a predecessor's end.
        """
        self.spec = spec
        self.state: ServerState = "idle"
        self.failure: Diagnostic | None = None
        self.startup_seconds: float | None = None
        self.answered = False
        self.calls = 0
        self.last_used = 0.0
        self._connector, self._runner, self._connected, self._changed = connector, runner, connected, changed
        self._after = after
        self._connection: Session | None = None
        self._owner: asyncio.Task[None] | None = None
        self._end: asyncio.Task[None] | None = None
        self._waiting: set[asyncio.Future[Failure | None]] = set()
        # Only ever a hint to look again: whoever waits on it tests its own condition afterwards.
        self._nudge = asyncio.Event()
        self._drain = True
        self._serving = False

    @property
    def masker(self) -> Masker:
        return self.spec.masker.plus(self._connector.secrets)

    def live(self) -> Session | None:
        connection = self._connection
        return connection if connection and not connection.closed.done() else None

    async def acquire(self) -> Session:
        """The connection, after at most one start. Raises ToolError if that fails, NotSentError if it is gone again."""
        if self.live() is None and self._end is None:
            outcome: asyncio.Future[Failure | None] = self._runner.loop.create_future()
            self._waiting.add(outcome)
            if self._owner is None or self._owner.done():
                self._owner = self._runner.spawn(self._own())
                self._set("starting")
            self._nudge.set()
            try:
                failure = await outcome
            finally:
                self._waiting.discard(outcome)
            if failure:
                raise failure.refusal()
        if connection := self.live():
            return connection
        raise NotSentError("it has stopped")

    def __enter__(self) -> None:
        self.calls += 1

    def __exit__(self, *exception: object) -> None:
        self.calls -= 1
        self.last_used = time.monotonic()
        if not self.calls and (self._end or self.spec.entry.idle_timeout_seconds):
            self._nudge.set()

    def reconfigure(self, spec: ServerSpec) -> None:
        self.spec = spec
        self._nudge.set()

    def retire(self, *, drain: bool) -> "asyncio.Task[None]":
        """Take no more calls. With `drain`, running ones finish first. Gives what is done when nothing is left."""
        self._drain = self._drain and drain
        self._nudge.set()
        if self._end is None:
            self._end, self._connection = self._runner.spawn(self._ended()), None
            self._release(None)
            if self._owner and not self._serving:
                self._owner.cancel()
        return self._end

    async def _ended(self) -> None:
        if left := [task for task in (self._owner, self._after) if task]:
            await asyncio.wait(left)

    async def _own(self) -> None:
        if self._after:
            await asyncio.wait([self._after])
            self._after = None
        failures, has_run = 0, False
        while self._end is None:
            began, self.answered, self.startup_seconds = time.monotonic(), False, None
            try:
                await self._start_and_serve()
            except Exception as error:
                if self._end:
                    return
                started = self.startup_seconds is not None
                stable = started and (self.answered or time.monotonic() - began > _STABLE_SECONDS)
                failures, has_run = 0 if stable else failures + 1, has_run or started
                spec = replace(self.spec, masker=self.masker)
                failure = Failure.of(spec, error, self._connector.stderr_tail(), started=started)
                # A program that keeps failing is left alone until it is wanted. A remote server may come back any time.
                give_up = failures >= len(_BACKOFF) and self.spec.entry.command is not None
                if not started:
                    self._release(failure)
                self._set("restarting" if has_run and not give_up else "failed", failure.diagnostic)
                delay = max(_BACKOFF[min(failures, len(_BACKOFF) - 1)], 0 if has_run else _ON_DEMAND_SECONDS)
                await self._back_off(delay, until_wanted=give_up or self._connected is None)
            else:
                if not self._waiting:
                    self._set("idle")
                    return
                failures = 0
                self._set("starting")

    async def _start_and_serve(self) -> None:
        began = time.monotonic()
        async with AsyncExitStack() as stack:
            stack.callback(setattr, self, "_serving", False)
            async with asyncio.timeout(self.spec.entry.startup_timeout_seconds):
                connection = await stack.enter_async_context(self._connector.connect())
                if self._connected:
                    await self._connected(self, connection)
            self.last_used = time.monotonic()
            self.startup_seconds = self.last_used - began
            self._connection, self._serving = connection, True
            stack.callback(setattr, self, "_connection", None)
            connection.closed.add_done_callback(lambda _: self._nudge.set())
            self._release(None)
            self._set("ready")
            await self._serve(connection)

    async def _serve(self, connection: Session) -> None:
        """Returns when the link is idle or retired."""
        while not connection.closed.done():
            idle = self.spec.entry.idle_timeout_seconds
            left = None if idle is None or self.calls else self.last_used + idle - time.monotonic()
            if (self._end and not (self.calls and self._drain)) or (left is not None and left <= 0):
                return
            await self._nudged(left)
        raise ConnectionLostError(connection.closed.result())

    async def _back_off(self, delay: float, *, until_wanted: bool) -> None:
        began = time.monotonic()
        while True:
            wait = min(delay, _ON_DEMAND_SECONDS) if self._waiting else None if until_wanted else delay
            left = None if wait is None else began + wait - time.monotonic()
            if left is not None and left <= 0:
                return
            await self._nudged(left)

    async def _nudged(self, seconds: float | None) -> None:
        self._nudge.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._nudge.wait()

    def _release(self, failure: Failure | None) -> None:
        waiting, self._waiting = self._waiting, set()
        for future in waiting:
            resolve_future(future, failure)

    def _set(self, state: ServerState, failure: Diagnostic | None = None) -> None:
        self.state, self.failure = state, failure
        if self._end is None:
            self._changed(self)
