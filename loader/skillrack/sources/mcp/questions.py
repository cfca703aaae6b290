"""A server's question to the user, in the wire form of both protocol eras."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from skillrack.sources.mcp.connection import Json
from skillrack.types import jsondata
from skillrack.types.call import Question

log = logging.getLogger("skillrack")

Ask = Callable[[Question], Awaitable[Any]]
_ACTIONS = ("accept", "decline", "cancel")


async def answer(server: str, params: Json, ask: Ask | None) -> Json:
    """The result for an `elicitation/create`. Whatever goes wrong is a decline."""
    schema, url = params.get("requestedSchema"), params.get("url")
    question = Question(
        server,
        str(params.get("message", "")),
        schema if isinstance(schema, dict) else None,
        url if isinstance(url, str) else None,
    )
    try:
        return _result(question, await ask(question) if ask else None)
    except Exception:
        log.exception('The question of server "%s" could not be answered, and is declined.', server)
        return {"action": "decline"}


def _result(question: Question, given: Any) -> Json:
    fields = (question.requested_schema or {}).get("properties", {})
    content: Any
    if given is None or given is False:
        action, content = "decline", None
    elif given is True:
        action, content = "accept", {}
    elif not isinstance(given, Mapping):
        action, content = given.action, given.content
    elif given.get("action") in _ACTIONS and "action" not in fields:
        action, content = given["action"], given.get("content")
    else:
        action, content = "accept", given
    if action != "accept" or question.url:
        return {"action": action}
    defaults = {name: field["default"] for name, field in fields.items() if "default" in field}
    return {"action": action, "content": defaults | jsondata.copy(content or {})}
