"""The one path of every call, from the library, the command line, the gateway and every adapter.

    parse → repair → middleware → prepare → decide → execute → mask → CallFinished

A dry run takes the same path, and stops before anyone is asked and before the tool runs.
"""

import logging
from time import perf_counter
from typing import Any

from skillrack.core.checkpoint.decide import decide
from skillrack.core.checkpoint.execute import Execution
from skillrack.core.checkpoint.parse import parse_arguments
from skillrack.core.checkpoint.prepare import fixed_value_masker, prepare, repair
from skillrack.core.checkpoint.request import CURRENT_REQUEST, CallRequest
from skillrack.core.masking import mask_result
from skillrack.core.policy.approval import ApprovalRequiredError
from skillrack.model.call import Call
from skillrack.model.events import CallFinished
from skillrack.model.result import Decision, Result, mask_failure, replace_result
from skillrack.support.errors import ToolError, unexpected_error
from skillrack.support.text import printable

log = logging.getLogger("skillrack")

_REFUSALS: dict[str, Decision] = {"denied": "denied", "approval_required": "approval_required"}


class CallPipeline(CallRequest):
    """A call that is ready to run."""

    __slots__ = ()

    async def run(self) -> Result:
        state = self.scope.state
        if state.middleware:
            arguments = await repair(self)
            tool = self.unlisted.tool if self.unlisted else self.scope.get(self.name)
            token = CURRENT_REQUEST.set(self)
            try:
                result = await self._middleware(0, Call(self.name, arguments, self.context, tool, self.dry_run))
            finally:
                CURRENT_REQUEST.reset(token)
        else:
            result = await self._checkpoint(self.name, self.arguments)
        tenant = self.scope.tenant
        if (state.subscribers.callbacks or tenant) and not self.dry_run:
            event = CallFinished(self.name, self.context, result.decision, result.error, result.duration)
            state.subscribers.deliver(event)
            if tenant:
                tenant.subscribers.deliver(event)
        return result

    async def _checkpoint(self, name: str, arguments: dict[str, Any]) -> Result:
        started = perf_counter()
        call = None
        decision = None
        try:
            call = await prepare(self, name, arguments)
            decision = await decide(call)
            if self.dry_run:
                # An error rather than an empty result, so that middleware which caches successes does not keep it.
                raise ToolError("dry_run", f"{name} was not run: this was a dry run, which middleware must not cache.")
            result = await Execution(call).run()
            if (conversation := self.scope.conversation) and call.policy.guard.trusted:
                from skillrack.core.checkpoint import guard

                await guard.learn(call, conversation, result)
        except ToolError as error:
            result = Result(error=error)
            if decision is None:
                decision = _REFUSALS.get(error.code, "refused")
                if isinstance(error, ApprovalRequiredError):
                    self.approval_request = error.request
        if result.error and call and call.fixed_values and not self.approval_request:
            result = mask_failure(result, fixed_value_masker(call.fixed_values))
        if maskers := self.scope.maskers():
            result = await mask_result(result, maskers, self)
        if result.error and result.error.developer_hint and not self.dry_run:
            log.info("%s: %s", printable(name), result.error.developer_hint)
        return replace_result(result, duration=perf_counter() - started, decision=decision)

    async def _middleware(self, index: int, call: Call) -> Result:
        """Middleware runs outside the checkpoint, so whatever it passes on is checked, as the view's own caller."""
        started = perf_counter()
        middleware = self.scope.state.middleware
        inner: Result | None = None

        async def proceed(changed: Call | None = None, /) -> Result:
            nonlocal inner
            onward = changed or call
            if index + 1 < len(middleware):
                # The Call is built anew, because one that middleware made itself would have lost `dry_run`.
                onward = Call(onward.name, onward.arguments, onward.context, onward.tool, call.dry_run)
                inner = await self._middleware(index + 1, onward)
            else:
                self.name = onward.name
                self.approval_request = self.digest = self.approved_by = None
                inner = await self._checkpoint(onward.name, parse_arguments(onward.arguments))
            return inner

        try:
            result = await middleware[index](call, proceed)
            if not isinstance(result, Result):
                raise TypeError(f"Middleware must return a Result, not {type(result).__name__}.")
        except ToolError as error:
            result = Result(error=error)
        except Exception as error:
            result = Result(error=unexpected_error("The host's middleware", error))
        if result is inner:
            return result
        if maskers := self.scope.maskers():
            result = await mask_result(result, maskers, self)
        return replace_result(result, duration=perf_counter() - started, decision=_decision_for(result, inner))


def _decision_for(result: Result, inner: Result | None) -> Decision:
    """The decision to record for a result that middleware made. If the tool has run, the record must say so."""
    if inner and inner.decision in ("allowed", "approved"):
        return inner.decision
    if result.error is None:
        return inner.decision if inner and inner.decision in _REFUSALS else "allowed"
    return _REFUSALS.get(result.error.code) or (inner.decision if inner else "refused")
