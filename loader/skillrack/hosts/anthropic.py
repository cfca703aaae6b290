"""Anthropic's Messages API: `tools(view)`, `await run(view, reply)` and `run_sync(view, reply)`."""

from collections.abc import Iterator
from typing import Any

from skillrack.hosts import repairs
from skillrack.hosts.dialect import COMMON_REPAIRS, IMAGES, PDF, Definition, Dialect
from skillrack.hosts.output import Media
from skillrack.hosts.provider import CUT_OFF, Answers, Json, Provider, ToolCall, expect_reply, read
from skillrack.types import limits

__all__ = ["run", "run_sync", "tools"]

_STOPPED_EARLY = ("max_tokens", "model_context_window_exceeded", "refusal")


def _declare(definitions: list[Definition]) -> list[Json]:
    return [{"name": each.name, "description": each.description, "input_schema": each.schema} for each in definitions]


def _calls(reply: Any) -> Iterator[ToolCall]:
    expect_reply(reply, ("content",), "the whole message")
    blocks = read(reply, "content") or ()
    for count, block in enumerate(blocks, 1):
        if read(block, "type") == "tool_use":
            # The input of a call that was stopped midway is a well-formed object with fields missing.
            cut = count == len(blocks) and read(reply, "stop_reason") in _STOPPED_EARLY
            yield ToolCall(read(block, "id"), read(block, "name"), CUT_OFF if cut else read(block, "input"))


def _messages(answers: Answers) -> list[Json]:
    results = [
        {
            "type": "tool_result",
            "tool_use_id": call.id,
            "content": [_block(part) for part in output.parts] if output.media else output.text,
            "is_error": output.is_error,
        }
        for call, output in answers
    ]
    return [{"role": "user", "content": results}]


def _block(part: str | Media) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.mime_type, "data": part.data}
    return {"type": "image" if part.is_image else "document", "source": source}


_REPAIRS = (*COMMON_REPAIRS, repairs.property_keys)
_MEDIA = dict.fromkeys(IMAGES, 5 * limits.MIB) | PDF
PROVIDER = Provider(Dialect("Anthropic", _REPAIRS, _MEDIA), _declare, _calls, _messages)
tools, run, run_sync = PROVIDER.tools, PROVIDER.run, PROVIDER.run_sync
