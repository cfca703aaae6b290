"""Skills as prompts, which clients show as slash commands."""

from skillrack.protocol.errors import INTERNAL_ERROR, INVALID_PARAMS, RpcError
from skillrack.schema import text_values
from skillrack.serve.calls import Calls
from skillrack.serve.content import content_blocks
from skillrack.serve.request import ClientRequest
from skillrack.types import jsondata
from skillrack.types.jsondata import JsonObject
from skillrack.types.result import Result
from skillrack.types.text import did_you_mean, shorten
from skillrack.types.tool import Tool
from skillrack.view import View, scope_of

# The protocol's limit.
_MAX_COMPLETIONS = 100


def user_view(view: View) -> View:
    return view.view(invoker="user")


def skills_in(view: View) -> list[Tool]:
    """The view's skills, also those that a compact view does not list."""
    return [tool for tool in scope_of(view).callable_tools() if tool.kind == "skill"]


async def list_prompts(request: ClientRequest) -> JsonObject:
    return {"prompts": [_definition(skill) for skill in skills_in(user_view(request.view))]}


async def get_prompt(calls: Calls, request: ClientRequest) -> JsonObject:
    view = user_view(request.view)
    skill = _find(view, request.param("name", str))
    texts = request.param("arguments", dict, {})
    if not all(isinstance(text, str) for text in texts.values()):
        raise RpcError(INVALID_PARAMS, "Each argument of a prompt must be a string.")
    required = skill.input_schema.get("required", ())
    arguments = {
        name: text_values.parse_field(name, text, skill.input_schema)
        for name, text in texts.items()
        # Clients send an empty string for a field that was left blank.
        if text or name in required
    }
    outcome = await calls.run(request, view, skill.name, arguments)
    if not isinstance(outcome, Result):
        return outcome
    if error := outcome.error:
        code = INVALID_PARAMS if error.code in ("invalid_arguments", "not_found") else INTERNAL_ERROR
        raise RpcError(code, outcome.text, {"code": error.code})
    messages = [{"role": "user", "content": block} for block in content_blocks(outcome, request.client.version)]
    return {"description": skill.description, "messages": messages}


async def complete(request: ClientRequest) -> JsonObject:
    """Suggest the values of an argument's `enum`."""
    argument = request.param("argument.name", str)
    typed = request.param("argument.value", str)
    values = []
    if request.param("ref.type", str) == "ref/prompt":
        skill = _find(user_view(request.view), request.param("ref.name", str))
        choices = skill.input_schema["properties"].get(argument, {}).get("enum", ())
        texts = (each if isinstance(each, str) else jsondata.compact(each) for each in choices)
        values = [text for text in texts if text.startswith(typed)]
    return {"completion": {"values": values[:_MAX_COMPLETIONS], "total": len(values)}}


def _find(view: View, name: str) -> Tool:
    tool = view.get(name)
    if tool is None or tool.kind != "skill":
        hint = did_you_mean(name, (skill.name for skill in skills_in(view))) or "Use one that is listed."
        raise RpcError(INVALID_PARAMS, f"There is no prompt {shorten(name)!r}. {hint}")
    return tool


def _definition(skill: Tool) -> JsonObject:
    required = skill.input_schema.get("required", ())
    arguments = []
    for name, field in skill.input_schema["properties"].items():
        argument = {"name": name, "required": name in required}
        if isinstance(field.get("description"), str):
            argument["description"] = field["description"]
        arguments.append(argument)
    return {"name": skill.name, "title": skill.title, "description": skill.description, "arguments": arguments}
