"""Gemini's generateContent: `tools(view)`, `await run(view, reply)` and `run_sync(view, reply)`.

The SDK names fields in snake case and the wire format in camel case, so both are read.
"""

import re
from collections.abc import Iterator
from typing import Any

from skillrack.hosts import repairs
from skillrack.hosts.output import IMAGES_AND_PDF, Output
from skillrack.hosts.provider import Answers, Payload, Provider, ToolCall, read, require_reply
from skillrack.hosts.rules import ListedTool, ProviderRules
from skillrack.hosts.stop_reasons import UNFINISHED, reason_not_to_run
from skillrack.model.tool import MAX_NAME_LENGTH
from skillrack.support import jsondata

__all__ = ["run", "run_sync", "tools"]

# A name must start with a letter or "_". "_1" gets another "_" too, so that it cannot collide with the alias of "1".
_NEEDS_ALIAS = re.compile(r"_*[0-9-]")
# Models before Gemini 3 reject `parts` in a function response.
_TEXT_ONLY_MODEL = re.compile(r"gemini-(?:live-)?[12](?!\d)")


def _alias(name: str) -> str:
    if not _NEEDS_ALIAS.match(name):
        return name
    if len(name) < MAX_NAME_LENGTH:
        return f"_{name}"
    return f"_{name[: MAX_NAME_LENGTH - 10]}_{jsondata.digest(name)[:8]}"


def _declare(tool: ListedTool) -> Payload:
    return {"name": tool.name, "description": tool.description, "parameters_json_schema": tool.input_schema()}


def _group(declarations: list[Payload]) -> list[Payload]:
    return [{"function_declarations": declarations}] if declarations else []


def _read_calls(reply: Any) -> Iterator[ToolCall]:
    # A blocked prompt has no candidates, and content that was cut off by the token limit has no parts.
    if read(reply, "role") != "model":
        fields = ("candidates", "parts", "prompt_feedback", "promptFeedback", "finish_reason", "finishReason")
        require_reply(reply, fields, "the response, a candidate or its content")
    candidate = (read(reply, "candidates") or [reply])[0]
    finish_reason = read(candidate, "finish_reason", "finishReason")
    parts = read(read(candidate, "content") or candidate, "parts") or ()
    for number, part in enumerate(parts, 1):
        if call := read(part, "function_call", "functionCall"):
            is_fragment = read(call, "will_continue", "willContinue") or read(call, "partial_args", "partialArgs")
            not_run = UNFINISHED if is_fragment else reason_not_to_run(finish_reason, is_last=number == len(parts))
            yield ToolCall(read(call, "id"), read(call, "name") or "", read(call, "args"), not_run)


def _model_accepts_media(reply: Any) -> bool:
    return not _TEXT_ONLY_MODEL.search(str(read(reply, "model_version", "modelVersion")))


def _write_messages(answers: Answers) -> list[Payload]:
    return [{"role": "user", "parts": [{"function_response": _response(call, output)} for call, output in answers]}]


def _response(call: ToolCall, output: Output) -> Payload:
    # The result is always sent as text, because Gemini reads a "$ref" key anywhere in data as a pointer to media.
    response: Payload = {"name": call.name, "response": {"error" if output.is_error else "output": output.text}}
    if call.id:
        response["id"] = call.id
    if output.media:
        response["parts"] = [{"inline_data": {"mime_type": each.mime_type, "data": each.data}} for each in output.media]
    return response


_REPAIRS = (*repairs.COMMON, repairs.array_items, repairs.reference_siblings)
_RULES = ProviderRules("Gemini", _REPAIRS, IMAGES_AND_PDF - {"image/gif"}, max_tools=512, alias=_alias)
PROVIDER = Provider(_RULES, _declare, _read_calls, _write_messages, _model_accepts_media, _group)
tools = PROVIDER.tools
run = PROVIDER.run
run_sync = PROVIDER.run_sync
