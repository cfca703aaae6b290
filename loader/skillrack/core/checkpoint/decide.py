"""Step 2: decide whether a prepared call may run, and get approval if it needs that."""

import asyncio
from functools import partial

from skillrack.core.checkpoint.prepare import list_and_find
from skillrack.core.checkpoint.request import PreparedCall, is_large
from skillrack.core.conversation import ConversationState
from skillrack.core.policy.approval import ApprovalRequiredError, ask_approver, build_request
from skillrack.core.policy.tool_policy import ToolPolicy, Verdict
from skillrack.model.call import ApprovalRequest
from skillrack.model.result import Decision
from skillrack.support.errors import ToolError


async def decide(call: PreparedCall) -> Decision:
    """Return "allowed" or "approved". Raises `approval_required` or `denied`."""
    request = call.request
    verdict = await _judge(call, call.policy) if call.policy.reads_arguments else call.policy.verdict
    if conversation := request.scope.conversation:
        return await _decide_in_conversation(call, conversation, verdict)
    if verdict.approval_reason is None and request.approved is None:
        return "allowed"
    return await _get_approval(call, verdict)


async def _decide_in_conversation(call: PreparedCall, conversation: ConversationState, verdict: Verdict) -> Decision:
    """A destination that is not known is one more reason for approval."""
    from skillrack.core.checkpoint import guard

    request = call.request
    unknown = await guard.unknown_destinations(call, conversation)
    would_ask = request.scope.approve and request.approved is None and not request.dry_run
    # Concurrent calls to one new destination ask one at a time, so that a yes to the first holds for the others.
    while unknown and would_ask and (earlier := guard.open_question(conversation, unknown)):
        await asyncio.shield(asyncio.wrap_future(earlier))
        call.policy = await _current_policy(call)
        verdict = await _judge(call, call.policy)
        unknown = await guard.unknown_destinations(call, conversation)
    decision: Decision = "allowed"
    if unknown:
        with guard.asking_about(conversation, unknown):
            decision = await _get_approval(call, guard.with_reason(verdict, unknown))
    elif verdict.approval_reason or request.approved is not None:
        decision = await _get_approval(call, verdict)
    if call.policy.guard.may_store and not request.dry_run:
        await guard.record_arguments(call, conversation)
    return decision


async def _get_approval(call: PreparedCall, verdict: Verdict) -> Decision:
    request = call.request
    needs_approval = verdict.approval_reason is not None
    # A digest is checked even if the call no longer needs approval, so that what runs is what was approved.
    if not needs_approval:
        verdict = Verdict(approval_reason="the approval that was given is for another call")
    approval = await _approval_request(call, verdict)
    request.digest = approval.digest
    if request.approved is not None:
        if request.approved != approval.digest:
            raise ApprovalRequiredError(approval, outdated=True)
        return "approved" if needs_approval else "allowed"

    scope = request.scope
    if scope.approve is None or request.dry_run:
        raise ApprovalRequiredError(approval)
    answer = await ask_approver(scope.approve, approval, scope.state.runner.threads)
    request.approved_by = answer.by
    # A person may take minutes to answer, and the tool, its code or the policy may have changed meanwhile.
    current = await _current_policy(call)
    if (await _approval_request(call, verdict)).digest != approval.digest:
        raise _changed_error(call)
    if current.deny_rules:
        await _judge(call, current)
    # A user's list may have been dropped and fetched again, and the old binding's connection is then closed.
    if current.tool.server:
        call.policy = current
    return "approved"


async def _current_policy(call: PreparedCall) -> ToolPolicy:
    """Return the tool's policy as it is now. Raises `denied` if the call would no longer be the same."""
    name = call.policy.entry.name
    current = call.request.find(name) or await list_and_find(call.request, name)
    if current is None or not current.runs_same_call_as(call.policy):
        raise _changed_error(call)
    return current


def _changed_error(call: PreparedCall) -> ToolError:
    name = call.policy.entry.name
    return ToolError("denied", f"{name} was not run: the tool or the policy changed while approval was pending.")


async def _judge(call: PreparedCall, policy: ToolPolicy) -> Verdict:
    """Return the policy's verdict on the call. Raises `denied`."""
    verdict = await call.work_on(call.arguments.sent, partial(policy.judge, call.arguments, call.path_context()))
    if rule := verdict.denying_rule:
        message = f'{policy.entry.name} was not run: the policy denies it (rule "{rule}").'
        raise ToolError("denied", message, {"rule": rule}, "Do not try to do the same in another way.")
    return verdict


async def _approval_request(call: PreparedCall, verdict: Verdict) -> ApprovalRequest:
    if is_large(call.arguments.sent):
        # A function's arguments keep this result, which is slow to compute.
        await call.request.in_thread(call.arguments.canonical)
    return await build_request(call.policy, call.arguments, call.request.context, verdict, call.path_context())
