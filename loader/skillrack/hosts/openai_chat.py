"""OpenAI's Chat Completions and compatible endpoints: `tools(view)`, `await run(view, reply)` and `run_sync`."""

from collections.abc import Iterator
from typing import Any

from skillrack.hosts import repairs
from skillrack.hosts.provider import Answers, Payload, Provider, ToolCall, read, require_reply
from skillrack.hosts.rules import ListedTool, ProviderRules
from skillrack.hosts.stop_reasons import UNFINISHED, reason_not_to_run

__all__ = ["run", "run_sync", "tools"]


def _declare(tool: ListedTool) -> Payload:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema()}
    return {"type": "function", "function": function}


def _read_calls(reply: Any) -> Iterator[ToolCall]:
    choice = (read(reply, "choices") or [reply])[0]
    message = read(choice, "message") or choice
    if message is choice and read(choice, "delta") is not None:
        raise TypeError("This is one chunk of a stream. Collect the stream, and pass the complete completion.")
    require_reply(reply, ("choices", "message", "tool_calls", "role"), "the completion, a choice or its message")
    finish_reason = read(choice, "finish_reason")
    refusal = "refusal" if read(message, "refusal") else None
    calls = read(message, "tool_calls") or ()
    for number, call in enumerate(calls, 1):
        function = read(call, "function", "custom")
        arguments = read(function, "arguments", "input")
        not_run = reason_not_to_run(finish_reason, refusal, is_last=number == len(calls), allow_unknown=True)
        # A streamed call has an index, and starts with empty text that would count as no arguments. Its later
        # fragments need no check here, because they are not valid JSON.
        if not finish_reason and read(call, "index") is not None and not str(arguments or "").strip():
            not_run = UNFINISHED
        yield ToolCall(read(call, "id"), str(read(function, "name") or ""), arguments, not_run)


def _write_messages(answers: Answers) -> list[Payload]:
    return [
        {"role": "tool", "tool_call_id": call.id, "content": output.with_error_prefix().text}
        for call, output in answers
    ]


_RULES = ProviderRules("OpenAI Chat", repairs.OPENAI, max_tools=128)
PROVIDER = Provider(_RULES, _declare, _read_calls, _write_messages)
tools = PROVIDER.tools
run = PROVIDER.run
run_sync = PROVIDER.run_sync
