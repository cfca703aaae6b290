"""Questions for the person behind a client: requests for approval, with their tokens, and what servers ask."""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable, Callable
from hashlib import sha256
from typing import NamedTuple

from skillrack.core.policy.approval import DO_NOT_RETRY
from skillrack.model.call import ApprovalRequest, Question
from skillrack.model.context import user_key
from skillrack.serve.request import ClientRequest, view_digest
from skillrack.sources.mcp.protocol import elicitation, jsonrpc, requests
from skillrack.sources.mcp.protocol.elicitation import Answer
from skillrack.sources.mcp.protocol.errors import INVALID_PARAMS, RpcError
from skillrack.support import jsondata, limits
from skillrack.support.errors import ToolError
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import printable
from skillrack.view import View, scope_of

# A question that nobody answers must not hold its call for ever. This is enough for a person who has stepped away.
ANSWER_SECONDS = 600
DEFAULT_KEY = "answer"
CANCELLED = Answer({"action": "cancel"})

# Some clients accept a form that has no required field without showing it to anyone.
_APPROVAL_FORM = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Run this call"}},
    "required": ["approve"],
}

# Longer arguments are refused and not cut, since a person must be able to see all that they approve.
MAX_SHOWN_CHARS = 1_000_000
_encode = json.JSONEncoder(ensure_ascii=False).encode

# The store keeps a nonce for each token, so one user gets no more than this many within ANSWER_SECONDS.
MAX_TOKENS = 10_000
# No call has this digest, so the checkpoint reports the approval as outdated.
_OTHER_VIEW = "other view"


class ClientQuestion(NamedTuple):
    params: JsonObject
    """The params of `elicitation/create`."""
    key: str = DEFAULT_KEY
    """Its name in `inputRequests`, from 2026 on."""
    can_restart: bool = False
    """True if nothing has run yet, so that the call may start again where it is no longer waiting."""

    def as_result(self, state: str) -> JsonObject:
        """Return the modern form of a question, after which the client repeats its request with the answer."""
        asked = {self.key: {"method": elicitation.METHOD, "params": self.params}}
        return {"resultType": "input_required", "inputRequests": asked, "requestState": state}


AskClient = Callable[[ClientQuestion], Awaitable[Answer]]


def approval_question(approval: ApprovalRequest) -> ClientQuestion:
    """Show the arguments that will run, without the fixed ones, which the client must not learn. Raises ToolError."""
    # Only the top level is indented, because indenting deep data would multiply its size.
    lines = [f"\n  {_encode(name)}: {_encode(value)}" for name, value in approval.visible_arguments.items()]
    if sum(map(len, lines)) > MAX_SHOWN_CHARS:
        message = f"{approval.tool.name} was not run: its arguments exceed the {MAX_SHOWN_CHARS:,} characters"
        raise ToolError("denied", f"{message} that can be shown for approval.", hint="Send less in each call.")
    arguments = "{" + ",".join(lines) + "\n}" if lines else "{}"
    message = printable(f"{approval.reason}\n\n{arguments}\n\nRun it?")
    return ClientQuestion({"message": message, "requestedSchema": _APPROVAL_FORM})


def is_approved(answer: Answer) -> bool:
    return answer.action == "accept" and (answer.content or {}).get("approve") is True


def refusal(name: str, answer: Answer) -> ToolError:
    """The error for an answer that does not approve."""
    reason = "the user declined"
    if answer.action == "cancel":
        reason = "the user did not answer"
    elif answer.action == "accept":
        reason = 'the form came back without "approve" set to true'
    return ToolError("denied", f"{name} was not run: {reason}.", hint=DO_NOT_RETRY)


async def ask_for_approval(ask: AskClient, approval: ApprovalRequest, *, can_restart: bool) -> bool:
    """An approver that asks the client."""
    answer = await ask(approval_question(approval)._replace(can_restart=can_restart))
    if not is_approved(answer):
        raise refusal(approval.tool.name, answer)
    return True


async def relay(request: ClientRequest, ask: AskClient, question: Question) -> Answer | None:
    """Pass a server's question on to the client. It is declined if the client cannot show its kind."""
    if ("url" if question.url else "form") not in request.client.elicitation_modes:
        return None
    # A client that knows what a server will ask may send the answer with its first request.
    if question.key and "requestState" not in request.params and (answer := take_answer(request, question.key)):
        return answer
    params = elicitation.question_params(question, modern=request.client.modern)
    return await ask(ClientQuestion(params, question.key or DEFAULT_KEY))


async def ask_during_request(request: ClientRequest, question: ClientQuestion) -> Answer:
    """Up to 2025, a question is a request of ours in the middle of the client's."""
    if request.send is None:
        return Answer(None)
    id, outcome = request.session.pending.add()
    timeout = asyncio.timeout(ANSWER_SECONDS)
    try:
        async with timeout:
            request.question_timeouts.add(timeout)
            await request.send(jsonrpc.request(id, elicitation.METHOD, question.params))
            return Answer(await outcome)
    except TimeoutError:
        return CANCELLED
    finally:
        request.question_timeouts.discard(timeout)
        if request.session.pending.discard(id):
            await request.notify(requests.cancellation(id))


def take_answer(request: ClientRequest, key: str) -> Answer | None:
    """Remove an answer from `inputResponses`, so that it is used once. None if it is missing or malformed."""
    responses = request.params.get("inputResponses")
    result = responses.pop(key, None) if type(responses) is dict else None
    answer = Answer(result)
    return answer if type(result) is dict and result.get("action") == answer.action else None


class ApprovalTokens:
    """The `requestState` that ties a client's answer to the approval that was asked for, on any replica.

    A token is encrypted: a client can neither make one from a digest nor read the digest, which covers fixed arguments.
    Replicas that share `secret` accept one another's tokens. Raises ValueError if the secret is too short.
    """

    def __init__(self, secret: str | None) -> None:
        # The SDK is slow to import, and a gateway on stdio needs no tokens.
        from mcp.server.request_state import AESGCMRequestStateCodec

        secret = secrets.token_hex() if secret is None else secret
        if problem := limits.secret_problem(secret):
            raise ValueError(problem)
        self._codec = AESGCMRequestStateCodec([secret])
        # The prefix tells a token that was altered from one that a replica with another secret issued.
        self._prefix = f"approval.{sha256(f'key id {secret}'.encode()).hexdigest()[:8]}."

    async def issue(self, digest: str, view: View) -> str:
        """Raises ToolError while the store cannot be reached, or the user has had too many tokens."""
        store = scope_of(view).state.store
        key = jsondata.digest(["approval tokens", *user_key(scope_of(view).context)])
        if await store.count_call(key, MAX_TOKENS, ANSWER_SECONDS) is not None:
            message = f"The call was not run: the limit of {MAX_TOKENS:,} recent requests for approval is reached."
            raise ToolError("rate_limited", message, hint="Retry in a few minutes.")
        nonce = await store.issue_nonce(ANSWER_SECONDS)
        content = [digest, view_digest(view), nonce, time.time() + ANSWER_SECONDS]
        return self._prefix + self._codec.seal(json.dumps(content).encode())

    async def redeem(self, token: str, view: View) -> str | None:
        """Return the digest, or None if the token is another gateway's, has expired or has been used.

        Raises RpcError if it was altered, and ToolError while the store cannot be reached.
        """
        from mcp.server.request_state import InvalidRequestState

        if not token.startswith(self._prefix):
            return None
        try:
            digest, issued_for, nonce, expiry = json.loads(self._codec.unseal(token.removeprefix(self._prefix)))
        except InvalidRequestState:
            raise RpcError(INVALID_PARAMS, '"requestState" was altered. Send it back as it was received.') from None
        if issued_for != view_digest(view):
            return _OTHER_VIEW
        is_valid = time.time() <= expiry and await scope_of(view).state.store.redeem_nonce(nonce, ANSWER_SECONDS)
        return str(digest) if is_valid else None
