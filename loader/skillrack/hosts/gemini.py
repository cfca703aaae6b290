"""Gemini's generateContent: `tools(view)`, `await run(view, reply)` and `run_sync(view, reply)`."""

import re
from collections.abc import Iterator
from typing import Any

from skillrack.hosts import repairs
from skillrack.hosts.dialect import COMMON_REPAIRS, IMAGES, PDF, Definition, Dialect
from skillrack.hosts.output import Output
from skillrack.hosts.provider import Answers, Json, Provider, ToolCall, expect_reply, read
from skillrack.types import jsondata, names

__all__ = ["run", "run_sync", "tools"]

# A name must start with a letter or "_". "_1" gets another "_" too, so that it cannot meet the alias of "1".
_NEEDS_ALIAS = re.compile(r"_*[0-9-]")


def _alias(name: str) -> str:
    if not _NEEDS_ALIAS.match(name):
        return name
    return (
        f"_{name}"
        if len(name) < names.MAX_NAME_LENGTH
        else f"_{name[: names.MAX_NAME_LENGTH - 10]}_{jsondata.digest(name)[:8]}"
    )


def _declare(definitions: list[Definition]) -> list[Json]:
    declarations = [
        {"name": each.name, "description": each.description, "parameters_json_schema": each.schema}
        for each in definitions
    ]
    return [{"function_declarations": declarations}] if declarations else []


def _calls(reply: Any) -> Iterator[ToolCall]:
    # A blocked prompt has no candidates, and content that the token limit cut short has no parts.
    # The SDK spells fields in snake case, the wire in camel case.
    if read(reply, "role") != "model":
        fields = ("candidates", "parts", "prompt_feedback", "promptFeedback")
        expect_reply(reply, fields, "the response or a candidate's content")
    candidates = read(reply, "candidates")
    for part in read(read(candidates[0], "content") if candidates else reply, "parts") or ():
        if call := read(part, "function_call", "functionCall"):
            yield ToolCall(read(call, "id"), read(call, "name") or "", read(call, "args"))


def _messages(answers: Answers) -> list[Json]:
    return [{"role": "user", "parts": [{"function_response": _response(call, output)} for call, output in answers]}]


def _response(call: ToolCall, output: Output) -> Json:
    # As text, never as data: Gemini reads a "$ref" key anywhere in it as a pointer to media.
    response: Json = {"name": call.name, "response": {"error" if output.is_error else "output": output.text}}
    if call.id:
        response["id"] = call.id
    if output.media:
        response["parts"] = [{"inline_data": {"mime_type": each.mime_type, "data": each.data}} for each in output.media]
    return response


_REPAIRS = (*COMMON_REPAIRS, repairs.array_items, repairs.reference_siblings)
_MEDIA = {kind: size for kind, size in (IMAGES | PDF).items() if kind != "image/gif"}
PROVIDER = Provider(Dialect("Gemini", _REPAIRS, _MEDIA, most_tools=512, alias=_alias), _declare, _calls, _messages)
tools, run, run_sync = PROVIDER.tools, PROVIDER.run, PROVIDER.run_sync
