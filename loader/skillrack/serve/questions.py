"""Questions for the person behind a client, in their wire form."""

import asyncio
import json
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from mcp_types import ElicitResult
from pydantic import ValidationError

from skillrack.serve.exchange import Exchange, Terms
from skillrack.serve.wire import Json
from skillrack.types.call import Question
from skillrack.types.text import printable

# Long enough for a person who has stepped away; a question that nobody will answer must not hold its call for ever.
ANSWER_SECONDS = 600
_METHOD = "elicitation/create"
_KEY = "answer"


def approval(reason: str, arguments: Any) -> Json:
    """Shows the arguments as the client sent them: the final ones hold fixed values, which it must not see."""
    shown = json.dumps(arguments or {}, indent=2, ensure_ascii=False)
    return {"message": printable(f"{reason}\n\n{shown}\n\nRun it?"), "requestedSchema": _empty_form()}


async def relay(question: Question, terms: Terms, put: Callable[[Json], Awaitable[ElicitResult]]) -> ElicitResult:
    """Put a server's question to the client, if it can show one of that kind."""
    if ("url" if question.url else "form") not in terms.modes:
        return ElicitResult(action="decline")
    if not question.url:
        return await put({"message": question.message, "requestedSchema": question.requested_schema or _empty_form()})
    label = {} if terms.stateless else {"elicitationId": secrets.token_hex(12)}
    return await put({"message": question.message, "mode": "url", "url": question.url, **label})


async def put_now(exchange: Exchange, params: Json) -> ElicitResult:
    """Up to 2025, a question is a request of ours in the middle of the client's."""
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            return _answer(await exchange.peer.request(exchange, _METHOD, params))
    except TimeoutError:
        return ElicitResult(action="cancel")


def input_required(params: Json, state: str) -> Json:
    """From 2026 on, a question is a result, and the client repeats its request with the answer and `state`."""
    asked = {_KEY: {"method": _METHOD, "params": params}}
    return {"resultType": "input_required", "inputRequests": asked, "requestState": state}


def answer_in(exchange: Exchange) -> ElicitResult:
    answers = exchange.params.get("inputResponses")
    return _answer(answers.get(_KEY) if isinstance(answers, dict) else None)


def _answer(raw: Any) -> ElicitResult:
    try:
        return ElicitResult.model_validate(raw)
    except ValidationError:
        return ElicitResult(action="decline")


def _empty_form() -> Json:
    return {"type": "object", "properties": {}}
