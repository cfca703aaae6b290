"""Keeps one connection alive, and explains its failures to the host and to the calls that waited for it.

A single task opens and closes the connection, so nothing else can leave it half open.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from typing import Self

from skillrack.model.events import ServerState
from skillrack.sources.config.spec import ServerSpec
from skillrack.sources.mcp.protocol.errors import RpcError
from skillrack.sources.mcp.session import Session
from skillrack.sources.mcp.transport_base import (
    MAX_REASON_CHARS,
    ConnectionLostError,
    LoginRequiredError,
    NotSentError,
    refuses_credentials,
)
from skillrack.support.backoff import Backoff
from skillrack.support.errors import Diagnostic, DiagnosticError, ToolError, mask_error
from skillrack.support.loop import LoopRunner
from skillrack.support.text import shorten
from skillrack.support.threads import resolve_future

_FIRST_RETRY_SECONDS = 0.25
_MAX_RETRY_SECONDS = 30.0
# After this many failures in a row, a local server or a tenant's server is not restarted until it is called.
_MAX_FAILURES = 9
# A call shortens the backoff, but calls cannot make a broken server start more often than this.
_ON_DEMAND_SECONDS = 1.0
# A connection that has answered a call, or lasted this long, was not part of a crash loop.
_STABLE_SECONDS = 10.0
# A tenant's connection that no call has used closes after this long, because a host may add more tenants' servers
# than it has sockets. The delay leaves time for the prompts and skills, which are listed after the tools.
_TENANT_UNUSED_SECONDS = 2.0
# The response to a slow call may still quote a token that has been replaced since.
_REMEMBERED_TOKENS = 4
_UNRESPONSIVE = (
    "server_unresponsive",
    "is not responding. It may still be working on an earlier call.",
    "It is restarted if it stays silent after that call's timeout.",
)

Connect = Callable[[AsyncExitStack], Awaitable[Session]]
"""Opens a session, which closing the stack ends. Raises DiagnosticError, or one of `REQUEST_ERRORS`."""


def unsent_because(cause: BaseException, reason: str, advice: str | None = None) -> ToolError:
    """Return the error for a call that was not sent, because a request before it has failed with `cause`."""
    message = f"The call was not sent: {reason}"
    if not isinstance(cause, ToolError):
        return ToolError("unavailable", message, developer_hint=advice)
    code = cause.code if cause.code in ("denied", "login_required") else "unavailable"
    return ToolError(code, message, cause.details, cause.hint, developer_hint=advice or cause.developer_hint)


def _diagnose(spec: ServerSpec, error: Exception, stderr: str, *, started: bool) -> Diagnostic:
    """Explain a failed start or a lost connection to the host."""
    code = "server_crashed" if started else "server_start_failed"
    hint = getattr(error, "developer_hint", None) or getattr(error, "hint", None)
    if isinstance(error, DiagnosticError):
        code = error.code
        reason = error.message
    elif isinstance(error, ToolError):
        code = "server_login_required" if isinstance(error, LoginRequiredError) else code
        reason = error.message[:1].lower() + error.message[1:]
    elif isinstance(error, TimeoutError):
        code = "server_start_timeout"
        reason = f"it gave no answer in {spec.entry.startup_timeout_seconds:g} s"
        hint = 'Check that it is an MCP server. If it is only slow, raise "startup_timeout_seconds".'
    elif isinstance(error, RpcError):
        reason = f"it responded with the error {error}"
    else:
        reason = str(error) if isinstance(error, ConnectionLostError) else f"{type(error).__name__}: {error}"
    reason = shorten(spec.masker.text(reason), MAX_REASON_CHARS)
    message = f"{'stopped' if started else 'was not started'}: {reason.rstrip('.')}."
    if stderr:
        message += " Its stderr ends:" + "".join(f"\n| {line}" for line in stderr.split("\n"))
    usual = "Run its command by hand to see more." if spec.entry.command else "Check its address, and that it is up."
    return spec.diagnostic("error", code, message, hint or usual)


@dataclass(eq=False)
class Supervisor:
    """For the registry's loop only. A call holds it in a `with` block, from before `acquire` until it has its result.

    Attributes:
        masker: Masks every value that might be secret. For errors and diagnostics.
        credential_masker: Masks only credentials. For successful results.
        diagnostic: Why the server is not working, if it is not.
        has_answered: Set by the caller once the current connection has answered a call.
        was_refused: Whether the latest start or listing got HTTP 401 or 403.
        calls: The number of calls that hold the supervisor.
        last_used: The monotonic time at which the latest call ended.
        stderr_tail: Returns the last lines of the latest process's stderr, masked. Whoever starts a process sets it.
    """

    spec: ServerSpec
    _choose_connect: Callable[["Supervisor"], Awaitable[Connect]]
    _runner: LoopRunner
    _on_connected: Callable[["Supervisor", Session], Awaitable[None]] | None
    """The last step of each start."""
    _on_change: Callable[[], None]
    """Called when `state` or `diagnostic` changes, until the supervisor is retired."""
    _after: "asyncio.Future[None] | None" = None
    """Must complete before the first start."""

    def __post_init__(self) -> None:
        self.state: ServerState = "idle"
        self.diagnostic: Diagnostic | None = None
        self.startup_seconds: float | None = None
        self.has_answered = False
        self.was_refused = False
        self.calls = 0
        self.last_used = 0.0
        self.stderr_tail: Callable[[], str] = lambda: ""
        self.masker = self.spec.masker
        self.credential_masker = self.spec.credential_masker
        self._tokens: deque[str] = deque(maxlen=_REMEMBERED_TOKENS)
        self._connect: Connect | None = None
        self._session: Session | None = None
        self._task: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._waiters: set[asyncio.Future[bool]] = set()
        """Each gets the result True if the start has failed."""
        # Several conditions share this event, so a waiter checks its own condition after it wakes.
        self._wakeup = asyncio.Event()
        self._drain = True
        self._was_used = False
        self._failure = ToolError("unavailable", "")
        """The error for the calls that waited for the latest failed start."""
        self._retry_at = 0.0
        """The monotonic time before which the server has asked not to be contacted."""

    @property
    def is_retired(self) -> bool:
        return self._stopping is not None

    def live(self) -> Session | None:
        session = self._session
        return session if session and not session.closed.done() else None

    async def acquire(self) -> Session:
        """Return the session, after at most one start.

        Raises:
            ToolError: The start failed, or the server's `Retry-After` has not passed.
            NotSentError: It started, but has stopped again.
        """
        if self.live() is None and self._stopping is None:
            if self._retry_at > time.monotonic() + _ON_DEMAND_SECONDS:
                raise self._call_error()
            waiter = self._runner.loop.create_future()
            self._waiters.add(waiter)
            if self._task is None or self._task.done():
                self._task = self._runner.spawn(self._run())
                self._set("starting")
            self._wakeup.set()
            try:
                if await waiter:
                    raise self._call_error()
            finally:
                self._waiters.discard(waiter)
        if session := self.live():
            return session
        raise NotSentError("it has stopped")

    def _call_error(self) -> ToolError:
        error = mask_error(self._failure, self.masker)
        if "retry_after" in error.details:
            error.details["retry_after"] = max(math.ceil(self._retry_at - time.monotonic()), 0)
        return error

    def __enter__(self) -> Self:
        self.calls += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self.calls -= 1
        self._was_used = True
        self.last_used = time.monotonic()
        if not self.calls and (self._stopping or self.spec.entry.idle_timeout_seconds):
            self._wakeup.set()

    def reconfigure(self, spec: ServerSpec) -> None:
        """Apply an edit that needs no restart."""
        self.spec = spec
        self.masker = spec.masker.plus(self._tokens)
        self.credential_masker = spec.credential_masker.plus(self._tokens)
        self._wakeup.set()

    def mask_token(self, authorization: str) -> None:
        """Add the token in an Authorization header to the maskers. The config may not hold it in this form."""
        if (token := authorization.rpartition(" ")[2]) not in self._tokens:
            self._tokens.append(token)
            self.reconfigure(self.spec)

    def mask_credentials(self, text: str) -> str:
        """Apply the present `credential_masker`. A call may refresh a token while it runs."""
        return self.credential_masker.text(text)

    def retire(self, *, drain: bool) -> "asyncio.Task[None]":
        """Take no more calls, and return a task that ends with the connection. With `drain`, running calls finish."""
        self._drain = self._drain and drain
        self._wakeup.set()
        if self._stopping is None:
            self._stopping = self._runner.spawn(self._wait_until_stopped())
            self._session = None
            self._release_waiters(failed=False)
            if self._task and self.state != "ready":
                self._task.cancel()
        return self._stopping

    async def _wait_until_stopped(self) -> None:
        if tasks := [task for task in (self._task, self._after) if task]:
            await asyncio.wait(tasks)

    async def _run(self) -> None:
        if self._after:
            await asyncio.wait([self._after])
            self._after = None
        backoff = Backoff(_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS)
        failures = 0
        has_ever_started = False
        while self._stopping is None:
            began = time.monotonic()
            self.has_answered = False
            self._was_used = False
            self.startup_seconds = None
            try:
                await self._start_and_serve()
            except Exception as error:
                if self._stopping:
                    return
                started = self.startup_seconds is not None
                was_stable = started and (self.has_answered or time.monotonic() - began > _STABLE_SECONDS)
                failures = 0 if was_stable else failures + 1
                has_ever_started = has_ever_started or started
                spec = replace(self.spec, masker=self.masker)
                diagnostic = _diagnose(spec, error, self.stderr_tail(), started=started)
                self._failure = unsent_because(error, diagnostic.message, diagnostic.hint)
                self._retry_at = time.monotonic() + self._failure.details.get("retry_after", 0)
                self.was_refused = refuses_credentials(error)
                # The host's own remote server is never given up, because it may come back at any time.
                give_up = failures >= _MAX_FAILURES and (self.spec.entry.command is not None or self.spec.from_tenant)
                if not started:
                    self._release_waiters(failed=True)
                self._set("restarting" if has_ever_started and not give_up else "failed", diagnostic)
                if failures <= 1:
                    backoff.reset()
                delay = max(backoff.next_delay() if failures else 0, 0 if has_ever_started else _ON_DEMAND_SECONDS)
                await self._back_off(delay, until_called=give_up or self.spec.copy_of is not None)
            else:
                if not self._waiters:
                    self._set("idle")
                    return
                failures = 0
                self._set("starting")

    async def _start_and_serve(self) -> None:
        began = time.monotonic()
        async with AsyncExitStack() as stack:
            async with asyncio.timeout(self.spec.entry.startup_timeout_seconds):
                self._connect = self._connect or await self._choose_connect(self)
                session = await self._connect(stack)
                if self._on_connected:
                    await self._on_connected(self, session)
            self.last_used = time.monotonic()
            self.startup_seconds = self.last_used - began
            self._session = session
            stack.callback(setattr, self, "_session", None)
            session.closed.add_done_callback(lambda _: self._wakeup.set())
            session.health.on_change = self._wakeup.set
            self._release_waiters(failed=False)
            self._set("ready")
            await self._serve(session)

    async def _serve(self, session: Session) -> None:
        """Returns when the supervisor is idle or retired. Raises ConnectionLostError if the server is lost."""
        while not session.closed.done():
            if session.health.state == "dead":
                raise ConnectionLostError("it stopped responding")
            if (session.health.state == "silent") != (self.diagnostic is not None):
                self._set("ready", None if self.diagnostic else self.spec.diagnostic("warning", *_UNRESPONSIVE))
            idle_timeout = self.spec.entry.idle_timeout_seconds
            if self.spec.from_tenant and not self._was_used:
                idle_timeout = min(idle_timeout or math.inf, _TENANT_UNUSED_SECONDS)
            idle_at = math.inf if idle_timeout is None or self.calls else self.last_used + idle_timeout
            if (self._stopping and not (self.calls and self._drain)) or time.monotonic() >= idle_at:
                return
            await self._sleep_until(idle_at)
        raise ConnectionLostError(session.closed.result())

    async def _back_off(self, delay: float, *, until_called: bool) -> None:
        began = time.monotonic()
        unless_called = math.inf if until_called else delay
        while True:
            wait = min(delay, _ON_DEMAND_SECONDS) if self._waiters else unless_called
            deadline = max(began + wait, self._retry_at)
            if time.monotonic() >= deadline:
                return
            await self._sleep_until(deadline)

    async def _sleep_until(self, deadline: float) -> None:
        """Returns early if `_wakeup` is set."""
        self._wakeup.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(None if deadline == math.inf else deadline - time.monotonic()):
                await self._wakeup.wait()

    def _release_waiters(self, *, failed: bool) -> None:
        while self._waiters:
            resolve_future(self._waiters.pop(), failed)

    def _set(self, state: ServerState, diagnostic: Diagnostic | None = None) -> None:
        self.state = state
        self.diagnostic = diagnostic
        if self._stopping is None:
            self._on_change()
