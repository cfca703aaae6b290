"""The one path of every call, from the library, the command line, the gateway and every adapter.

look up → start the server, and look up again → drop hidden arguments, add fixed ones → validate
→ decide, and ask if need be → run under the timeout → check the output → emit the event
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Any

from skillrack.core import approval, arguments, compact
from skillrack.core.arguments import Arguments
from skillrack.core.rules import Ruling
from skillrack.core.running import Running
from skillrack.core.window import Window
from skillrack.model.call import ApprovalRequest, Call, OnProgress
from skillrack.model.context import CURRENT
from skillrack.model.errors import ToolError, unexpected
from skillrack.model.events import CallFinished
from skillrack.model.result import Decision, Result, amended, masked
from skillrack.model.text import Masker, near, shorten

if TYPE_CHECKING:
    from skillrack.core.view import View


class Passage:
    """One call's way through the checkpoint."""

    _unreadable: ToolError | None = None
    _fixed_values: list[Any] | None = None

    def __init__(
        self,
        view: View,
        window: Window,
        name: str,
        given: Arguments,
        timeout: float | None = None,
        on_progress: OnProgress | None = None,
        approved: str | None = None,
    ) -> None:
        self._view, self._window, self._hub = view, window, window.hub
        self._hub.require_home()
        self._timeout, self._on_progress, self._approved = timeout, on_progress, approved
        self._context = self._hub.ids.stamp(window.context)
        self.name = name if isinstance(name, str) else repr(name)
        self._arguments: dict[str, Any] = {}
        try:
            self._arguments = arguments.read(given)
            # From here on only the inner call exists, so every rule, approval and event goes by it.
            if name == compact.CALL_TOOL.name and window.find(name):
                self.name, inner = compact.inner_call(self._arguments)
                self._arguments = arguments.read(inner)
        except ToolError as error:
            self._unreadable, self._arguments = error, {}

    def call(self) -> Awaitable[Result]:
        if not self._hub.middleware:
            return self._pass(self.name, self._arguments)
        return self._through(0, Call(self.name, self._arguments, self._context, self._window.get(self.name)))

    async def check(self) -> ApprovalRequest | None:
        try:
            ruling = self._look_up(self.name)
            await self._admit(ruling, self._arguments)
        except ToolError:
            return None
        return approval.request(ruling, self._arguments, self._context) if ruling.reason else None

    async def _pass(self, name: str, sent: dict[str, Any]) -> Result:
        began = perf_counter()
        decision: Decision = "refused"
        try:
            ruling = self._look_up(name)
            if (start := ruling.entry.offer.start) and not self._unreadable and (starting := start()):
                await self._wait(starting, name)
                ruling = self._look_up(name)
            prepared = await self._admit(ruling, sent)
            if ruling.reason or self._approved is not None:
                await self._approve(ruling, sent)
            decision = "approved" if ruling.reason else "allowed"
            timeout = ruling.entry.offer.timeout if self._timeout is None else self._timeout
            running = Running(self._view, self._window, prepared, self._context, self._on_progress)
            result = await running.run(ruling.entry, timeout)
        except ToolError as error:
            result = Result(error=error)
            if decision == "refused":
                decision = _STOPPED.get(error.code, decision)
        if result.error and self._fixed_values and decision != "approval_required":
            result = masked(result, Masker(_texts(self._fixed_values), shortest=1))
        result = amended(result, duration=perf_counter() - began, decision=decision)
        if self._hub.subscribers.callbacks:
            self._hub.subscribers.deliver(CallFinished(name, self._context, decision, result.error, result.duration))
        return result

    def _look_up(self, name: str) -> Ruling:
        if self._hub.closed:
            raise ToolError("unavailable", "The registry is closed.")
        if ruling := self._window.find(name):
            return ruling
        names = near(name, (tool.name for tool in self._window.visible()))
        hint = f"Did you mean {' or '.join(names)}?" if names else "Use one of the tools that are listed."
        raise ToolError("not_found", f"There is no tool {shorten(name)!r}.", {"near": names}, hint)

    async def _wait(self, starting: Awaitable[None], name: str) -> None:
        try:
            await asyncio.wait_for(starting, self._timeout)
        except TimeoutError:
            message = f"{name} timed out after {self._timeout:g} s, while its server was starting. It was not run."
            raise ToolError("timeout", message, hint="Call it again in a moment.") from None

    async def _admit(self, ruling: Ruling, sent: dict[str, Any]) -> dict[str, Any]:
        """Make `sent` final, in place, and give it in the form that the tool takes."""
        offer = ruling.entry.offer
        if offer.admit:
            offer.admit(self._context)
        if self._unreadable:
            raise self._unreadable
        if ruling.concealment:
            self._fixed_values = ruling.concealment.apply(sent, self._context)
        arguments.validate(ruling, sent)
        if offer.prepare is None:
            return sent
        token = CURRENT.set(self._context)
        try:
            return await offer.prepare(sent)
        except ToolError as error:
            raise arguments.blamed(ruling, error) from error.__cause__
        finally:
            CURRENT.reset(token)

    async def _approve(self, ruling: Ruling, sent: dict[str, Any]) -> None:
        request = approval.request(ruling, sent, self._context)
        if request.digest == self._approved:
            return
        if self._approved is not None or self._window.approve is None:
            raise approval.required(request, stale=self._approved is not None)
        await approval.obtain(self._window.approve, request, self._hub.home.workers)
        # A person may take minutes to answer, and the tool or the policy may have changed meanwhile.
        now = None if self._hub.closed else self._window.find(ruling.entry.name)
        if now is None or not now.stands_for(ruling):
            message = f"{ruling.entry.name} was not run: the tool or the policy changed while approval was pending."
            raise ToolError("denied", message)

    async def _through(self, index: int, call: Call) -> Result:
        """Middleware runs outside the checkpoint: whatever it passes on is checked, and as the view's own caller."""

        async def proceed(changed: Call | None = None, /) -> Result:
            onward = changed or call
            if index + 1 < len(self._hub.middleware):
                return await self._through(index + 1, onward)
            return await self._pass(onward.name, arguments.read(onward.arguments))

        try:
            result = await self._hub.middleware[index](call, proceed)
            if not isinstance(result, Result):
                raise TypeError(f"Middleware must return a Result, not {type(result).__name__}.")
        except ToolError as error:
            return Result(error=error, decision=_STOPPED.get(error.code, "refused"))
        except Exception as error:
            return Result(error=unexpected("The host's middleware", error))
        return result


_STOPPED: dict[str, Decision] = {"denied": "denied", "approval_required": "approval_required"}


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)
