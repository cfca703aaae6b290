"""A client's call. Each request passes the checkpoint at most once, with progress and questions carried both ways.

A host's own approver comes first. Without one, the client is asked: by an approver while the call waits, or, where
the answer may reach another replica, with a token that the repeated request redeems.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Coroutine, Hashable
from functools import partial
from typing import Any, NamedTuple, NoReturn

from skillrack.core.checkpoint.pipeline import CallPipeline
from skillrack.core.search.compact import RUN_CODE
from skillrack.model.call import ApprovalRequest, OnProgress
from skillrack.model.policy import Policy
from skillrack.model.result import Result, replace_result
from skillrack.serve import questions
from skillrack.serve.questions import ApprovalTokens, AskClient, ClientQuestion
from skillrack.serve.request import CURRENT_ELICIT, ClientRequest, caller_key
from skillrack.sources.mcp.protocol import jsonrpc, requests
from skillrack.sources.mcp.protocol.elicitation import Answer
from skillrack.sources.mcp.protocol.errors import INVALID_PARAMS, RpcError
from skillrack.support import jsondata, limits
from skillrack.support.errors import ToolError
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import printable
from skillrack.support.threads import resolve_future
from skillrack.view import View, scope_of, target_tool

log = logging.getLogger("skillrack")

_CANNOT_ASK_HINT = "Tell the user. They can approve it in an MCP client that supports elicitation."
_CANNOT_ASK_ADVICE = 'The operator can list the tool under "auto_approve", pass --approver, or choose another --tier.'
_UNATTENDED_HINT = f"Nobody can be asked for approval here. {_CANNOT_ASK_ADVICE}"
_OUTDATED_ADVICE = "If a fixed argument has a new value for each call, give it a stable one, or pass approve=."

# Past either of these limits on paused calls and their requests, further questions are cancelled.
MAX_PAUSED_CALLS = 10_000
MAX_PAUSED_BYTES = 256 * limits.MIB
_BYTES_PER_VALUE = 100
# Each user may have this many even then, so that one who never answers does not stop the others.
_RESERVED_PAUSED_CALLS = 10
# The start of a `requestState` says whether the tool has begun to run.
_RUNNING = "paused."
_NOT_STARTED = "pending."

Outcome = Result | JsonObject
"""A call's result, or an `input_required` result for the client."""
_Run = Callable[[AskClient, OnProgress], Coroutine[Any, Any, Outcome]]


class Calls:
    """Runs the calls of MCP clients. With `tokens`, an approval may be answered on another replica."""

    def __init__(self, tokens: ApprovalTokens | None) -> None:
        self._tokens = tokens
        self._paused = _PausedCalls()

    async def run(self, request: ClientRequest, view: View, name: str, arguments: Any) -> Outcome:
        """Start or continue the call of `request`. Raises RpcError if its `requestState` cannot be used."""
        try:
            return await self._run(request, view, name, arguments)
        except ToolError as error:  # A question cannot be asked, or a token cannot be redeemed.
            return Result(error=error)

    async def _run(self, request: ClientRequest, view: View, name: str, arguments: Any) -> Outcome:
        if request.repeated and (refusal := _refuse_repeat(view, name, arguments)):
            return refusal
        approved = None
        if isinstance(state := request.params.get("requestState"), str):
            if outcome := await self._paused.resume(request, state):
                return outcome
            digest = await self._tokens.redeem(state, view) if self._tokens else None
            answer = questions.take_answer(request, questions.DEFAULT_KEY)
            if answer and not questions.is_approved(answer):
                return await _record_refusal(view, name, arguments, answer)
            # Without both a valid token and an answer the call goes on unapproved, so the person is asked again.
            # A token from a view without an approver must not replace the answer of this view's approver.
            approved = digest if answer and scope_of(view).approve is None else None

        on_progress = None if requests.progress_token(request.params) is None else request.report_progress
        if not request.client.elicitation_modes:
            result = await view.call(name, arguments, on_progress=on_progress, approved=approved)
            return _without_digest(result)
        call = partial(self._call_with_questions, request, view, name, arguments, approved)
        if request.client.modern:
            return await self._paused.next_outcome(_PausableCall(request, call))
        return await call(partial(questions.ask_during_request, request), on_progress)

    async def _call_with_questions(
        self,
        request: ClientRequest,
        view: View,
        name: str,
        arguments: Any,
        approved: str | None,
        ask: AskClient,
        on_progress: OnProgress | None,
    ) -> Outcome:
        client_approves = "form" in request.client.elicitation_modes and scope_of(view).approve is None
        # A token has the client repeat the call, which would repeat a program's earlier calls. So a program waits.
        is_program = _is_program(view, name, arguments)
        tokens = self._tokens if client_approves and request.client.modern and not is_program else None
        approver = None
        if client_approves and not tokens:
            approver = partial(questions.ask_for_approval, ask, can_restart=not is_program)
        scope = scope_of(view.view(elicit=request.session.elicit, approve=approver))
        pipeline = CallPipeline(scope, name, arguments, on_progress=on_progress, approved=approved)
        previous = CURRENT_ELICIT.set(partial(questions.relay, request, ask))
        try:
            result = await pipeline.run()
        finally:
            CURRENT_ELICIT.reset(previous)

        if result.decision == "approval_required" and (approval := pipeline.approval_request):
            if approved:
                # Asking again would never end if a fixed argument has a new value for each call.
                return _without_digest(result, "Tell the user.", _OUTDATED_ADVICE)
            if tokens:
                return questions.approval_question(approval).as_result(await tokens.issue(approval.digest, view))
        return _without_digest(result)


async def call_unattended(view: View, name: str, arguments: Any, *, repeated: bool) -> Result:
    """Run a call for a client that cannot be asked anything."""
    if repeated and (refusal := _refuse_repeat(view, name, arguments)):
        return refusal
    return _without_digest(await view.call(name, arguments), _UNATTENDED_HINT)


def plain_value(result: Result) -> Any:
    """The result for a client that takes one JSON value."""
    return result.text if result.structured is None else result.structured


async def _record_refusal(view: View, name: str, arguments: Any, answer: Answer) -> Result:
    """Pass a declined call through the checkpoint, so that middleware and the audit log see the refusal."""

    async def refuse(approval: ApprovalRequest) -> NoReturn:
        raise questions.refusal(approval.tool.name, answer)

    # The extra layer stops the call even if the tool no longer needs approval.
    policy = Policy(ask="*")
    tool = target_tool(view, name, arguments)
    binding = scope_of(view).binding_of(tool.name) if tool else None
    if tool and binding and binding.server.needs_unrestricted_tools:
        # Asking about its server's tools would hide it, and the refusal would be recorded as `not_found`.
        policy = Policy(allow=tool.name, ask=tool.name)
    return await view.view(policy=policy, approve=refuse).call(name, arguments)


def _is_program(view: View, name: str, arguments: Any) -> bool:
    tool = target_tool(view, name, arguments) if scope_of(view).code else None
    return tool is not None and tool.name == scope_of(view).name_of(RUN_CODE)


def _without_digest(result: Result, hint: str = _CANNOT_ASK_HINT, advice: str = _CANNOT_ASK_ADVICE) -> Result:
    """The checkpoint's own hint is for a host in Python, and its digest would let a client guess fixed arguments."""
    if result.error is None or result.error.code != "approval_required" or "digest" not in result.error.details:
        return result
    log.info("%s %s", printable(result.error.message), advice)
    return replace_result(result, error=ToolError(result.error.code, result.error.message, hint=hint))


def _refuse_repeat(view: View, name: str, arguments: Any) -> Result | None:
    tool = target_tool(view, name, arguments)
    if tool is None or tool.read_only:
        return None
    message = f"The connection to the gateway broke during the call of {tool.name}. The outcome is unknown."
    return Result(error=ToolError("transport", message, hint="Check whether it took effect before you repeat it."))


class _PausableCall:
    """A call in a task of its own. `request` is the one that now waits for it."""

    def __init__(self, request: ClientRequest, run: _Run) -> None:
        self.request = request
        self.questions: asyncio.Queue[tuple[ClientQuestion, asyncio.Future[Answer]] | None] = asyncio.Queue()
        """The questions that the call asks. None follows when it has ended."""
        self._stopped: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(run(self._ask, lambda *values: self.request.report_progress(*values)))
        self.task.add_done_callback(lambda _: self.questions.put_nowait(None))

    def stop(self) -> None:
        self.task.cancel()
        # An older server's question waits in a task of its connection, which cancelling the call does not reach.
        resolve_future(self._stopped, questions.CANCELLED)

    async def _ask(self, question: ClientQuestion) -> Answer:
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self.questions.put_nowait((question, answer))
        await asyncio.wait([answer, self._stopped], return_when="FIRST_COMPLETED")
        return (answer if answer.done() else self._stopped).result()


class _Pause(NamedTuple):
    user: Hashable
    size: int
    call: _PausableCall
    question: ClientQuestion
    answer: asyncio.Future[Answer]
    expiry: asyncio.TimerHandle


class _PausedCalls:
    """From 2026 on a question ends the request, while its call waits here for the request that has the answer."""

    def __init__(self) -> None:
        self._pauses: dict[Hashable, _Pause] = {}

    async def resume(self, request: ClientRequest, state: str) -> Outcome | None:
        """Continue the call that `state` names. Return None if there is none, and it is safe to start one.

        Raises RpcError if its tool has begun to run, and the call is not waiting here.
        """
        key = _pause_key(request, state)
        pause = self._pauses.get(key)
        if pause is None:
            if not state.startswith(_RUNNING):
                return None
            raise RpcError(
                INVALID_PARAMS,
                "The call that asked this question is not waiting here: it has ended, or is on another replica. "
                "Check whether it took effect before you repeat it. A load balancer needs sticky connections.",
            )
        answer = questions.take_answer(request, pause.question.key)
        if answer is None:
            return pause.question.as_result(state)
        del self._pauses[key]
        pause.expiry.cancel()
        pause.call.request = request
        resolve_future(pause.answer, answer)
        return await self.next_outcome(pause.call)

    async def next_outcome(self, call: _PausableCall) -> Outcome:
        """Wait until a call ends or asks a question."""
        try:
            while (asked := await call.questions.get()) and self._is_full_for(call.request):
                resolve_future(asked[1], questions.CANCELLED)
        except asyncio.CancelledError:
            call.stop()
            raise
        if asked is None:
            call.stop()
            return call.task.result()
        question, answer = asked
        state = (_NOT_STARTED if question.can_restart else _RUNNING) + secrets.token_urlsafe(24)
        key = _pause_key(call.request, state)
        expiry = asyncio.get_running_loop().call_later(
            questions.ANSWER_SECONDS, lambda: self._pauses.pop(key).call.stop()
        )
        self._pauses[key] = _Pause(call.request.user, _memory_of(call.request), call, question, answer, expiry)
        return question.as_result(state)

    def _is_full_for(self, request: ClientRequest) -> bool:
        pauses = self._pauses.values()
        if len(pauses) < MAX_PAUSED_CALLS and sum(pause.size for pause in pauses) < MAX_PAUSED_BYTES:
            return False
        return [pause.user for pause in pauses].count(request.user) >= _RESERVED_PAUSED_CALLS


def _memory_of(request: ClientRequest) -> int:
    """An estimate, in bytes. A parsed value takes far more room than its text."""
    encoded = jsonrpc.encode(request.params)
    return len(encoded) + _BYTES_PER_VALUE * jsonrpc.count_separators(encoded)


def _pause_key(request: ClientRequest, state: str) -> Hashable:
    """Only the same user, through the same view, can continue a call, and only by repeating the same request."""
    params = request.params
    call = [request.method, params.get("name"), params.get("uri"), params.get("arguments") or {}]
    return caller_key(request.view), jsondata.digest([state, call])
