"""OpenAI's Chat Completions, and endpoints like it: `tools(view)`, `await run(view, reply)` and `run_sync`."""

from collections.abc import Iterator
from typing import Any

from skillrack.hosts.dialect import OPENAI_REPAIRS, Definition, Dialect
from skillrack.hosts.provider import CUT_OFF, Answers, Json, Provider, ToolCall, expect_reply, read

__all__ = ["run", "run_sync", "tools"]


def declaration(each: Definition) -> Json:
    function = {"name": each.name, "description": each.description, "parameters": each.schema}
    return {"type": "function", "function": function}


def _declare(definitions: list[Definition]) -> list[Json]:
    return [declaration(each) for each in definitions]


def _calls(reply: Any) -> Iterator[ToolCall]:
    expect_reply(reply, ("choices", "message", "tool_calls", "role"), "the completion or its message")
    choice = (read(reply, "choices") or [reply])[0]
    calls = read(read(choice, "message") or choice, "tool_calls") or ()
    for count, call in enumerate(calls, 1):
        function = read(call, "function", "custom")
        arguments = read(function, "arguments", "input")
        # Empty text would count as no arguments.
        if not arguments and count == len(calls) and read(choice, "finish_reason") == "length":
            arguments = CUT_OFF
        yield ToolCall(read(call, "id"), str(read(function, "name") or ""), arguments)


def _messages(answers: Answers) -> list[Json]:
    return [{"role": "tool", "tool_call_id": call.id, "content": output.marked().text} for call, output in answers]


PROVIDER = Provider(Dialect("OpenAI Chat", OPENAI_REPAIRS, most_tools=128), _declare, _calls, _messages)
tools, run, run_sync = PROVIDER.tools, PROVIDER.run, PROVIDER.run_sync
