"""A client's call: through the checkpoint, with progress, approval and a server's questions carried both ways.

A call is first made unapproved. So a host's own approver has the last word, and the client is asked only without one.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from mcp_types import ElicitResult

from skillrack.serve import pausing, questions
from skillrack.serve.exchange import ASKER, Exchange
from skillrack.serve.pausing import Pausable, Paused
from skillrack.serve.tickets import Tickets
from skillrack.serve.wire import Json
from skillrack.types.call import OnProgress
from skillrack.types.errors import ToolError
from skillrack.types.result import Result, replace_result
from skillrack.view import View, target_tool

_WAYS_FORWARD = (
    "Tell the user. They can use an MCP client that supports elicitation, or whoever runs the gateway can list the "
    'tool under "auto_approve" in its config, or choose another --tier.'
)


async def unattended(view: View, name: str, arguments: Any, *, repeated: bool) -> Result:
    """A call of a client that cannot be asked anything."""
    if repeated and (refusal := _refuse_repeat(view, name, arguments)):
        return refusal
    return _refused_plainly(await view.call(name, arguments))


class Calls:
    def __init__(self, secret: str | None) -> None:
        self._tickets = Tickets(secret)
        self._paused = Paused()

    async def run(self, exchange: Exchange, view: View, name: str, arguments: Any) -> Result | Json:
        """The result, or else an `input_required` for the client."""
        if exchange.repeated and (refusal := _refuse_repeat(view, name, arguments)):
            return refusal
        # Whatever else the request says, its call has begun and must not begin again.
        if isinstance(state := exchange.params.get("requestState"), str) and state.startswith(pausing.PREFIX):
            outcome = await self._paused.resume(exchange, state)
            return _refused_plainly(outcome) if isinstance(outcome, Result) else outcome
        on_progress = None if exchange.progress_token is None else exchange.progress
        if not exchange.terms.modes:
            return _refused_plainly(await view.call(name, arguments, on_progress=on_progress))
        call = _Call(exchange, view, name, arguments)
        if exchange.terms.stateless:
            return await self._in_rounds(exchange, call)
        put = partial(questions.put_now, exchange)
        result = await call.run(put, on_progress)
        if wanted := await call.approval_for(result):
            question, digest = wanted
            if (await put(question)).action != "accept":
                return _declined(name)
            result = await call.run(put, on_progress, digest)
        return _refused_plainly(result)

    async def _in_rounds(self, exchange: Exchange, call: "_Call") -> Result | Json:
        state, approved = exchange.params.get("requestState"), None
        if isinstance(state, str):
            # With a ticket that does not hold, the call goes on unapproved, and the person is asked anew.
            approved = self._tickets.redeem(state)
            if approved and questions.answer_in(exchange).action != "accept":
                return _declined(call.name)
        outcome = await self._paused.follow(Pausable(exchange, lambda it: call.run(it.put, it.progress, approved)))
        if not isinstance(outcome, Result):
            return outcome
        if wanted := await call.approval_for(outcome):
            question, digest = wanted
            return questions.input_required(question, self._tickets.issue(digest))
        return _refused_plainly(outcome)


class _Call:
    """A call of a client that can be asked."""

    def __init__(self, exchange: Exchange, view: View, name: str, arguments: Any) -> None:
        self.name = name
        self._arguments = arguments
        self._terms = exchange.terms
        self._view = view.view(elicit=exchange.peer.elicit)

    async def run(
        self,
        put: Callable[[Json], Awaitable[ElicitResult]],
        on_progress: OnProgress | None,
        approved: str | None = None,
    ) -> Result:
        token = ASKER.set(partial(questions.relay, terms=self._terms, put=put))
        try:
            return await self._view.call(self.name, self._arguments, on_progress=on_progress, approved=approved)
        finally:
            ASKER.reset(token)

    async def approval_for(self, result: Result) -> tuple[Json, str] | None:
        """The question and the digest, if the checkpoint has stopped the call for want of a yes."""
        if result.decision != "approval_required" or result.error is None or "form" not in self._terms.modes:
            return None
        # The checkpoint's own digest, which is of the call as middleware left it.
        digest = result.error.details.get("digest")
        request = await self._view.check(self.name, self._arguments)
        return (questions.approval(request.reason, self._arguments), digest) if request and digest else None


def _refused_plainly(result: Result) -> Result:
    """The checkpoint's hint is for a host in Python, and its digest would let a client guess at fixed arguments."""
    if result.error is None or result.error.code != "approval_required":
        return result
    return replace_result(result, error=ToolError(result.error.code, result.error.message, hint=_WAYS_FORWARD))


def _declined(name: str) -> Result:
    error = ToolError("denied", f"{name} was not run: the user declined.", hint="Do not repeat the call unasked.")
    return Result(error=error, decision="denied")


def _refuse_repeat(view: View, name: str, arguments: Any) -> Result | None:
    tool = target_tool(view, name, arguments)
    if tool is None or tool.read_only:
        return None
    message = f"The connection to the gateway broke during the call of {tool.name}. The outcome is unknown."
    return Result(error=ToolError("transport", message, hint="Check whether it took effect before you repeat it."))
