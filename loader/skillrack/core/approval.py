"""Asking for a yes. Anything but `True` is a no."""

import logging
from typing import Any

from skillrack.core.rules import Ruling
from skillrack.model import jsondata
from skillrack.model.call import ApprovalRequest, Approver
from skillrack.model.context import Context
from skillrack.model.errors import ToolError
from skillrack.model.names import Identity
from skillrack.model.tool import Tool, definition
from skillrack.runtime.threads import Workers

log = logging.getLogger("skillrack")

DO_NOT_REPEAT = "Do not repeat the call unasked."


def digest(identity: Identity, tool: Tool, arguments: dict[str, Any], context: Context) -> str:
    user = None if context.user_id is None else str(context.user_id)
    return jsondata.digest([identity, definition(tool), arguments, user])


def request(ruling: Ruling, arguments: dict[str, Any], context: Context) -> ApprovalRequest:
    """The request holds its own copy, so that an approver who changes it changes nothing that runs."""
    entry = ruling.entry
    reason = f"{entry.name} needs approval: {ruling.reason or 'the approval that was given is for another call'}."
    signed = digest(entry.identity, entry.tool, arguments, context)
    return ApprovalRequest(ruling.tool, jsondata.copy(arguments), context, reason, signed)


def required(request: ApprovalRequest, *, stale: bool) -> ToolError:
    message = f"{request.reason} It was not run."
    if stale:
        message += " The approval that came with it is void: the arguments, the user or the tool have changed."
    hint = (
        "Ask the user. The host can pass an approver (approve=), repeat the call with approved=<digest>, "
        f'or list "{request.tool.name}" under auto_approve.'
    )
    return ToolError("approval_required", message, {"digest": request.digest}, hint)


async def obtain(approver: Approver, request: ApprovalRequest, workers: Workers) -> None:
    """Returns on a yes, and raises `denied` otherwise."""
    name = request.tool.name
    try:
        answer = await workers.call(approver, request)
    except ToolError as error:
        raise ToolError("denied", error.message, error.details, error.hint) from error
    except (Exception, SystemExit) as error:
        log.exception("The approver failed on %s.", name)
        raise ToolError("denied", f"{name} was not run: it could not be approved.") from error
    if answer is not True:
        raise ToolError("denied", f"{name} was not run: it was not approved.", hint=DO_NOT_REPEAT)
