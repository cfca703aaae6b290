"""Approval requests, and asking an approver. Any answer but `True` is a refusal."""

import logging
from typing import Any

from skillrack.catalog.fingerprint import call_digest, fingerprint
from skillrack.policy.tool_policy import ToolPolicy
from skillrack.runtime.threads import ThreadPool
from skillrack.types import jsondata
from skillrack.types.call import ApprovalRequest, Approver
from skillrack.types.context import Context, user_key
from skillrack.types.errors import ToolError

log = logging.getLogger("skillrack")

DO_NOT_RETRY = "Do not retry the call unless the user asks you to."


class ApprovalRequiredError(ToolError):
    """The call needs approval, and nobody could be asked. `outdated` says that it came with a digest that differs."""

    def __init__(self, request: ApprovalRequest, *, outdated: bool = False) -> None:
        message = f"{request.reason} It was not run."
        if outdated:
            message += " The approval that came with it is not valid: the arguments, the user or the tool have changed."
        if outdated and request.arguments != request.visible_arguments:
            message += " A fixed argument that has a new value for each call cannot be approved in advance."
        hint = (
            "Ask the user. The host can pass an approver (approve=), repeat the call with approved=<digest>, "
            f'or list "{request.tool.name}" under auto_approve.'
        )
        super().__init__("approval_required", message, {"digest": request.digest}, hint)
        self.request = request
        self.outdated = outdated

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled or copied error leaves the request behind, as that holds fixed values and the caller's token."""
        return ToolError, (self.code, self.message, self.details, self.hint)


def build_request(policy: ToolPolicy, arguments: dict[str, Any], context: Context, reason: str) -> ApprovalRequest:
    """The request has its own copy of the arguments, so an approver who changes them changes nothing that runs."""
    binding = policy.entry.binding
    copied = jsondata.copy(arguments)
    return ApprovalRequest(
        tool=policy.tool,
        arguments=copied,
        context=context,
        reason=reason,
        digest=call_digest(binding, arguments, context),
        visible_arguments=policy.overrides.visible(arguments) if policy.overrides else copied,
        fingerprint=fingerprint(binding),
        rule=policy.asking_rule(arguments),
        explicit_arguments=binding.explicit_arguments,
    )


async def ask_approver(approver: Approver, request: ApprovalRequest, threads: ThreadPool) -> None:
    """Return if the approver agrees, and raise `denied` otherwise."""
    name = request.tool.name
    try:
        answer = await threads.call(approver, request, user=user_key(request.context))
    except ToolError as error:
        raise ToolError("denied", error.message, error.details, error.hint) from error
    except (Exception, SystemExit) as error:
        log.exception("The approver failed on %s.", name)
        raise ToolError("denied", f"{name} was not run: it could not be approved.") from error
    if answer is not True:
        raise ToolError("denied", f"{name} was not run: it was not approved.", hint=DO_NOT_RETRY)
