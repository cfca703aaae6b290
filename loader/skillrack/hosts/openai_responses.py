"""OpenAI's Responses API: `tools(view)`, `await run(view, reply)` and `run_sync(view, reply)`."""

from collections.abc import Iterator
from typing import Any

from skillrack.hosts.dialect import IMAGES, OPENAI_REPAIRS, PDF, Definition, Dialect
from skillrack.hosts.output import Media, Output
from skillrack.hosts.provider import CUT_OFF, Answers, Json, Provider, ToolCall, expect_reply, read

__all__ = ["run", "run_sync", "tools"]


def _declare(definitions: list[Definition]) -> list[Json]:
    # Left unsaid, strict mode is tried, and that makes every optional argument required.
    return [
        {"type": "function", "name": name, "description": description, "parameters": schema, "strict": False}
        for _, name, description, schema in definitions
    ]


def _calls(reply: Any) -> Iterator[ToolCall]:
    expect_reply(reply, ("output",), "the whole response")
    for item in read(reply, "output") or ():
        if read(item, "type") == "function_call":
            arguments = CUT_OFF if read(item, "status") == "incomplete" else read(item, "arguments")
            yield ToolCall(read(item, "call_id"), read(item, "name"), arguments)


def _messages(answers: Answers) -> list[Json]:
    return [
        {"type": "function_call_output", "call_id": call.id, "output": _output(output.marked())}
        for call, output in answers
    ]


def _output(output: Output) -> Json:
    return [_item(part) for part in output.parts] if output.media else output.text


def _item(part: str | Media) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if part.is_image:
        return {"type": "input_image", "image_url": part.url}
    return {"type": "input_file", "filename": "result.pdf", "file_data": part.url}


PROVIDER = Provider(Dialect("OpenAI Responses", OPENAI_REPAIRS, IMAGES | PDF), _declare, _calls, _messages)
tools, run, run_sync = PROVIDER.tools, PROVIDER.run, PROVIDER.run_sync
