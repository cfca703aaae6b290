"""A server's question to the user, in the wire form of both protocol eras."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from skillrack.protocol import elicitation
from skillrack.types.call import Question
from skillrack.types.jsondata import JsonObject

log = logging.getLogger("skillrack")

Ask = Callable[[Question], Awaitable[Any]]


async def answer(server: str, params: JsonObject, ask: Ask | None) -> JsonObject:
    """Return the result for an `elicitation/create`. Without `ask`, or if it fails, the question is declined."""
    question = elicitation.parse_question(server, params)
    try:
        return elicitation.answer_result(question, await ask(question) if ask else None)
    except Exception:
        log.exception('The question of server "%s" could not be answered, and is declined.', server)
        return {"action": "decline"}
