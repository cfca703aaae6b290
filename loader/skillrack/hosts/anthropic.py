"""Anthropic's Messages API: `tools(view)`, `await run(view, reply)` and `run_sync(view, reply)`."""

from collections.abc import Iterator
from typing import Any

from skillrack.hosts import repairs
from skillrack.hosts.output import IMAGES_AND_PDF, Media, Output
from skillrack.hosts.provider import Answers, Payload, Provider, ToolCall, has_field, read, require_reply
from skillrack.hosts.rules import ListedTool, ProviderRules
from skillrack.hosts.stop_reasons import UNFINISHED, reason_not_to_run

__all__ = ["run", "run_sync", "tools"]


def _declare(tool: ListedTool) -> Payload:
    return {"name": tool.name, "description": tool.description, "input_schema": tool.input_schema()}


def _read_calls(reply: Any) -> Iterator[ToolCall]:
    require_reply(reply, ("content",), "the complete message")
    stop_reason = read(reply, "stop_reason")
    # The stop reason is null until a stream has ended. A message from a conversation's history has no such field.
    is_streaming = stop_reason is None and has_field(reply, "stop_reason")
    blocks = read(reply, "content") or ()
    for number, block in enumerate(blocks, 1):
        if read(block, "type") == "tool_use":
            not_run = UNFINISHED if is_streaming else reason_not_to_run(stop_reason, is_last=number == len(blocks))
            yield ToolCall(read(block, "id"), read(block, "name"), read(block, "input"), not_run)


def _write_messages(answers: Answers) -> list[Payload]:
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": _content(call, output), "is_error": output.is_error}
        for call, output in answers
    ]
    return [{"role": "user", "content": results}]


def _content(call: ToolCall, output: Output) -> Payload:
    if call.loaded:
        return [{"type": "tool_reference", "tool_name": tool.name} for tool in call.loaded]
    return [_block(part) for part in output.parts] if output.media else output.text


def _block(part: str | Media) -> Payload:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.mime_type, "data": part.data}
    return {"type": "image" if part.is_image else "document", "source": source}


_RULES = ProviderRules("Anthropic", (*repairs.COMMON, repairs.property_keys), IMAGES_AND_PDF, scales_images=True)
PROVIDER = Provider(_RULES, _declare, _read_calls, _write_messages, declare_search=_declare, loads_by_name=True)
tools = PROVIDER.tools
run = PROVIDER.run
run_sync = PROVIDER.run_sync
