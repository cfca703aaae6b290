"""Keeps one connection alive. A single owner task opens and closes it, so nothing else can leave it half open."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Protocol

from skillrack.config.spec import ServerSpec
from skillrack.model.diagnostic import Diagnostic, Problem
from skillrack.model.errors import ToolError
from skillrack.model.events import ServerState
from skillrack.runtime.home import Home
from skillrack.runtime.threads import settle
from skillrack.sources.servers.connection import Connection, ConnectionLostError, NotSentError, RpcError

# Seconds before each new try, by the number of failures in a row.
_BACKOFF = (0.0, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0)
# A call cuts the backoff short, but calls cannot make a broken server start more often than this.
_ON_DEMAND_SECONDS = 1.0
# A connection that has answered a call, or lasted this long, was no part of a crash loop.
_STABLE_SECONDS = 10.0


class Connector(Protocol):
    def connect(self) -> AbstractAsyncContextManager[Connection]:
        """Raises Problem, ConnectionLostError or RpcError."""

    def last_words(self) -> str:
        """What the server wrote to stderr, masked; empty for a remote one."""


class Link:
    """Lives on the home loop."""

    def __init__(
        self,
        spec: ServerSpec,
        connector: Connector,
        home: Home,
        connected: Callable[[Connection], Awaitable[None]],
        changed: Callable[[], None],
        after: "asyncio.Task[None] | None" = None,
    ) -> None:
        """`connected` is the last part of each start. The first start waits for `after`, a predecessor's end."""
        self.spec = spec
        self.state: ServerState = "idle"
        self.connection: Connection | None = None
        self.failure: Diagnostic | None = None
        self.startup_seconds: float | None = None
        self.answered = False
        self._connector, self._home, self._connected, self._changed = connector, home, connected, changed
        self._after = after
        self._owner: asyncio.Task[None] | None = None
        self._waiting: set[asyncio.Future[Diagnostic | None]] = set()
        self._nudge = asyncio.Event()
        self._calls = 0
        self._last_used = 0.0
        self._retired = False
        self._drain = True
        self._serving = False

    def live(self) -> Connection | None:
        connection = self.connection
        return connection if connection and not connection.closed.done() else None

    def wake(self) -> None:
        if self._owner is None or self._owner.done():
            self._set("starting")
            self._owner = self._home.spawn(self._own())
        self._nudge.set()

    async def acquire(self) -> Connection:
        """The connection, once it is there. Raises `unavailable` if the next start fails, NotSentError if retired."""
        while (connection := self.live()) is None:
            if self._retired:
                raise NotSentError("it was stopped")
            outcome: asyncio.Future[Diagnostic | None] = self._home.loop.create_future()
            self._waiting.add(outcome)
            self.wake()
            try:
                failure = await outcome
            finally:
                self._waiting.discard(outcome)
            if failure:
                raise ToolError("unavailable", f"The call was not sent: {failure.message}", hint=failure.hint)
        self._last_used = time.monotonic()
        return connection

    def __enter__(self) -> None:
        """A call is running."""
        self._calls += 1

    def __exit__(self, *exception: object) -> None:
        self._calls -= 1
        self._last_used = time.monotonic()
        if not self._calls and (self._retired or self.spec.entry.idle_timeout_seconds):
            self._nudge.set()

    def reconfigure(self, spec: ServerSpec) -> None:
        self.spec = spec
        if self._serving:
            self._nudge.set()

    async def retire(self, *, drain: bool) -> None:
        """End for good. With `drain`, running calls finish first."""
        self._retired, self.connection = True, None
        self._release(None)
        if self._owner and not self._owner.done():
            self._drain = self._drain and drain
            self._nudge.set()
            if not self._serving:
                self._owner.cancel()
            await asyncio.wait([self._owner])
        if self._after:
            await asyncio.wait([self._after])

    async def _own(self) -> None:
        if self._after:
            await asyncio.wait([self._after])
            self._after = None
        failures, has_run = 0, False
        while not self._retired:
            began, self.answered, self.startup_seconds = time.monotonic(), False, None
            try:
                await self._start_and_serve()
            except Exception as error:
                if self._retired:
                    return
                started = self.startup_seconds is not None
                stable = started and (self.answered or time.monotonic() - began > _STABLE_SECONDS)
                failures, has_run = 0 if stable else failures + 1, has_run or started
                failure = self._diagnose(error, started)
                # A program that keeps failing is left alone until it is wanted. A remote server may come back any time.
                give_up = failures >= len(_BACKOFF) and self.spec.entry.url is None
                self._set("restarting" if has_run and not give_up else "failed", failure)
                if not started:
                    self._release(failure)
                delay = _BACKOFF[min(failures, len(_BACKOFF) - 1)]
                await self._back_off(None if give_up else delay if has_run else max(delay, _ON_DEMAND_SECONDS))
            else:
                if not self._waiting:
                    self._set("idle")
                    return
                self._set("starting")

    async def _start_and_serve(self) -> None:
        began = time.monotonic()
        async with AsyncExitStack() as stack:
            stack.callback(setattr, self, "_serving", False)
            async with asyncio.timeout(self.spec.entry.startup_timeout_seconds):
                connection = await stack.enter_async_context(self._connector.connect())
                await self._connected(connection)
            self._last_used = time.monotonic()
            self.startup_seconds = self._last_used - began
            self.connection, self._serving = connection, True
            stack.callback(setattr, self, "connection", None)
            connection.closed.add_done_callback(lambda _: self._nudge.set())
            self._set("ready")
            self._release(None)
            await self._serve(connection)

    async def _serve(self, connection: Connection) -> None:
        """Returns when the link is idle or retired."""
        while not connection.closed.done():
            idle = self.spec.entry.idle_timeout_seconds
            left = None if idle is None or self._calls else self._last_used + idle - time.monotonic()
            if (self._retired and not (self._calls and self._drain)) or (left is not None and left <= 0):
                return
            await self._nudged(left)
        raise ConnectionLostError(connection.closed.result())

    async def _back_off(self, delay: float | None) -> None:
        began = time.monotonic()
        if not self._waiting and not await self._nudged(delay):
            return
        least = _ON_DEMAND_SECONDS if delay is None else min(delay, _ON_DEMAND_SECONDS)
        await asyncio.sleep(began + least - time.monotonic())

    async def _nudged(self, seconds: float | None) -> bool:
        self._nudge.clear()
        try:
            async with asyncio.timeout(seconds):
                return await self._nudge.wait()
        except TimeoutError:
            return False

    def _release(self, failure: Diagnostic | None) -> None:
        waiting, self._waiting = self._waiting, set()
        for future in waiting:
            settle(future, failure)

    def _set(self, state: ServerState, failure: Diagnostic | None = None) -> None:
        self.state, self.failure = state, failure
        if not self._retired:
            self._changed()

    def _diagnose(self, error: BaseException, started: bool) -> Diagnostic:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        remote = self.spec.entry.command is None
        code = "server_crashed" if started else "server_start_failed"
        hint: str | None = "Check its address, and that it is up." if remote else "Run its command by hand to see more."
        if isinstance(error, Problem):
            code, reason, hint = error.code, error.message, error.hint or hint
        elif isinstance(error, TimeoutError):
            code, reason = "server_start_timeout", f"it gave no answer in {self.spec.entry.startup_timeout_seconds:g} s"
            hint = 'Check that it is an MCP server. If it is only slow, raise "startup_timeout_seconds".'
        elif isinstance(error, RpcError):
            reason = f"it answered with the error {error}"
        elif isinstance(error, ConnectionLostError | ToolError):
            reason = str(error)
        else:
            reason = f"{type(error).__name__}: {error}"
        message = f"{'stopped' if started else 'was not started'}: {reason.rstrip('.')}."
        if words := self._connector.last_words():
            message += " Its stderr ends:" + "".join(f"\n| {line}" for line in words.split("\n"))
        return self.spec.diagnostic("error", code, message, hint)
