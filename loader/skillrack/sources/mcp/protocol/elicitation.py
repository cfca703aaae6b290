"""A question for the user (an elicitation) and its answer, in the wire forms of both eras."""

import secrets
from collections.abc import Mapping
from typing import Any

from skillrack.model.call import Question
from skillrack.sources.mcp.protocol.jsonrpc import replace_infinity
from skillrack.sources.mcp.protocol.metadata import typed_fields
from skillrack.support import jsondata
from skillrack.support.jsondata import JsonObject

METHOD = "elicitation/create"
MODES = ("form", "url")
_ACTIONS = ("accept", "decline", "cancel")


def supported_modes(capabilities: Any) -> tuple[str, ...]:
    """Return the kinds of question that a client with these capabilities can show."""
    elicitation = capabilities.get("elicitation") if isinstance(capabilities, dict) else None
    if not isinstance(elicitation, dict):
        return ()
    # Before there were modes, every question was a form.
    return tuple(mode for mode in MODES if mode in elicitation) or ("form",)


def parse_question(server: str, params: JsonObject, key: str | None) -> Question:
    """Read the params of an elicitation that `server` sent, from 2026 on under a `key`."""
    fields = typed_fields(replace_infinity(params, in_definition=True), {"requestedSchema": dict, "url": str})
    return Question(server, str(params.get("message", "")), fields.get("requestedSchema"), fields.get("url"), key=key)


def question_params(question: Question, *, modern: bool) -> JsonObject:
    """Return the params that put `question` to a client."""
    if not question.url:
        schema = question.requested_schema or {"type": "object", "properties": {}}
        return {"message": question.message, "requestedSchema": schema}
    params = {"message": question.message, "mode": "url", "url": question.url}
    return params if modern else params | {"elicitationId": secrets.token_hex(12)}


def answer_result(question: Question, answer: Any) -> JsonObject:
    """Return the result for an elicitation, from whatever an `Elicit` hook returned.

    Raises:
        Exception: The answer has none of the forms that `Elicit` allows.
    """
    fields = (question.requested_schema or {}).get("properties", {})
    if answer is None or answer is False:
        return {"action": "decline"}
    if answer is True:
        answer = {}
    if not isinstance(answer, Mapping):
        answer = {"action": answer.action, "content": answer.content}
    elif answer.get("action") not in _ACTIONS or "action" in fields:
        answer = {"action": "accept", "content": answer}
    action = answer["action"]
    if action != "accept" or question.url:
        return {"action": action}
    defaults = {name: field["default"] for name, field in fields.items() if "default" in field}
    return {"action": action, "content": defaults | jsondata.copy(answer.get("content") or {})}


class Answer:
    """A client's result for an elicitation. An `Elicit` hook may return it as it is.

    Attributes:
        action: "accept", "decline" or "cancel". A malformed result counts as declined.
        content: The form's values, or None.
    """

    def __init__(self, result: Any) -> None:
        self.action: str = "decline"
        self.content: JsonObject | None = None
        if type(result) is dict and result.get("action") in _ACTIONS and isinstance(result.get("content") or {}, dict):
            self.action = result["action"]
            self.content = result.get("content") or None
