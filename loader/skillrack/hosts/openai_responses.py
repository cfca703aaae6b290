"""OpenAI's Responses API: `tools(view)`, `await run(view, reply)` and `run_sync(view, reply)`."""

from collections.abc import Iterator
from typing import Any

from skillrack.hosts import deferral, repairs
from skillrack.hosts.output import IMAGES_AND_PDF, Media, Output
from skillrack.hosts.provider import Answers, Payload, Provider, ToolCall, read, require_reply
from skillrack.hosts.rules import ListedTool, ProviderRules
from skillrack.hosts.stop_reasons import reason_not_to_run

__all__ = ["run", "run_sync", "tools"]


def _declare(tool: ListedTool) -> Payload:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema()}
    # Without `strict`, the API tries strict mode, which makes every optional argument required.
    return {"type": "function", **function, "strict": False}


def _declare_search(tool: ListedTool) -> Payload:
    search = {"description": tool.description, "parameters": tool.input_schema()}
    return {"type": "tool_search", "execution": "client", **search}


def _read_calls(reply: Any) -> Iterator[ToolCall]:
    require_reply(reply, ("output",), "the complete response")
    stop_reasons = read(reply, "status"), read(read(reply, "incomplete_details"), "reason")
    items = read(reply, "output") or ()
    for number, item in enumerate(items, 1):
        is_search = read(item, "type") == "tool_search_call" and read(item, "execution") == "client"
        if is_search or read(item, "type") == "function_call":
            status = read(item, "status")
            may_be_cut_off = status != "completed" if status else number == len(items)
            not_run = reason_not_to_run(*stop_reasons, status, is_last=may_be_cut_off)
            name = deferral.SEARCH if is_search else read(item, "name")
            caller = {key: value for key in ("type", "caller_id") if (value := read(read(item, "caller"), key))}
            yield ToolCall(read(item, "call_id"), name, read(item, "arguments"), not_run, caller, is_search)


def _write_messages(answers: Answers) -> list[Payload]:
    return [_answer(call, output) for call, output in answers]


def _answer(call: ToolCall, output: Output) -> Payload:
    if call.is_tool_search:
        loaded = [_declare(tool) | {"defer_loading": True} for tool in call.loaded]
        return {"type": "tool_search_output", "call_id": call.id, "execution": "client", "tools": loaded}
    content = [_item(part) for part in output.parts] if output.media else output.with_error_prefix().text
    answer = {"type": "function_call_output", "call_id": call.id, "output": content}
    return answer | {"caller": call.caller} if call.caller else answer


def _item(part: str | Media) -> Payload:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if part.is_image:
        return {"type": "input_image", "image_url": part.url}
    return {"type": "input_file", "filename": "result.pdf", "file_data": part.url}


_RULES = ProviderRules("OpenAI Responses", repairs.OPENAI, IMAGES_AND_PDF)
PROVIDER = Provider(_RULES, _declare, _read_calls, _write_messages, declare_search=_declare_search)
tools = PROVIDER.tools
run = PROVIDER.run
run_sync = PROVIDER.run_sync
