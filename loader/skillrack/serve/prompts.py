"""Skills and servers' prompts as prompts, which clients show as slash commands, and the completion of arguments."""

from typing import Any

from skillrack.core.policy.tool_policy import ToolPolicy
from skillrack.core.schema import text_values
from skillrack.model.result import Result, raw_content
from skillrack.model.tool import COMMAND_KINDS, Tool
from skillrack.serve import resources, upstream
from skillrack.serve.calls import Calls
from skillrack.serve.content import common_fields, content_blocks, with_meta
from skillrack.serve.request import ClientRequest
from skillrack.sources.mcp.protocol import metadata
from skillrack.sources.mcp.protocol.errors import INTERNAL_ERROR, INVALID_PARAMS, RpcError
from skillrack.support import jsondata
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import did_you_mean, shorten
from skillrack.view import View, scope_of


def prompts_in(view: View) -> list[Tool]:
    """The skills and the servers' prompts that the view's user may invoke."""
    return [tool for tool in scope_of(view).as_user().callable_tools() if tool.kind in COMMAND_KINDS]


async def list_prompts(request: ClientRequest) -> JsonObject:
    return {"prompts": [_definition(prompt) for prompt in prompts_in(request.view)]}


async def get_prompt(calls: Calls, request: ClientRequest) -> JsonObject:
    view = request.view.view(invoker="user")
    prompt = _find(view, request.param("name", str)).tool
    texts = request.param("arguments", dict, {})
    if not all(isinstance(text, str) for text in texts.values()):
        raise RpcError(INVALID_PARAMS, "Each argument of a prompt must be a string.")
    schema = prompt.input_schema
    required = schema.get("required", ())
    arguments = {
        name: text_values.parse_field(name, text, schema) if name in schema["properties"] else text
        for name, text in texts.items()
        # Clients send an empty string for a field that was left blank.
        if text or name in required
    }
    outcome = await calls.run(request, view, prompt.name, arguments)
    if not isinstance(outcome, Result):
        return outcome
    if error := outcome.error:
        code = INVALID_PARAMS if error.code in ("invalid_arguments", "not_found") else INTERNAL_ERROR
        raise RpcError(code, outcome.text, {"code": error.code})
    blocks = content_blocks(outcome, request.client.version, upstream.server_with_reader(view, prompt))
    if prompt.kind == "skill":
        return {"description": prompt.description, "messages": [{"role": "user", "content": each} for each in blocks]}
    return with_meta(_server_result(outcome, blocks), outcome.meta)


async def complete(request: ClientRequest) -> JsonObject:
    """Return a server's suggestions for a prompt or a template, or the `enum` of a skill's argument."""
    argument = {"name": request.param("argument.name", str), "value": request.param("argument.value", str)}
    params = {"argument": argument} | metadata.typed_fields(request.params, {"context": dict})
    completion: JsonObject = {"values": [], "total": 0}
    if request.param("ref.type", str) == "ref/prompt":
        view = request.view.view(invoker="user")
        prompt = _find(view, request.param("ref.name", str))
        if prompt.tool.kind == "skill":
            completion = _from_enum(prompt.tool, **argument)
        else:
            reference = {"type": "ref/prompt", "name": prompt.tool.original_name}
            completion = await upstream.complete(view, prompt, params | {"ref": reference})
    elif found := await resources.find(request.view, request.param("ref.uri", str, "")):
        [(reader, template)] = found.values()
        reference = {"type": "ref/resource", "uri": template}
        completion = await upstream.complete(request.view, reader, params | {"ref": reference}, uri=template)
    return {"completion": completion}


def _find(view: View, name: str) -> ToolPolicy:
    """Return a skill or a server's prompt. Raises RpcError."""
    found = scope_of(view).find(name)
    if found is None or found.tool.kind not in COMMAND_KINDS:
        hint = did_you_mean(name, (prompt.name for prompt in prompts_in(view))) or "Use one that is listed."
        raise RpcError(INVALID_PARAMS, f"There is no prompt {shorten(name)!r}. {hint}")
    return found


def _server_result(result: Result, blocks: list[Any]) -> JsonObject:
    """Only the roles come from the structured data, so that middleware which rewrites the content has its effect."""
    data = result.structured if isinstance(result.structured, dict) else {}
    roles = [message.get("role", "user") for message in metadata.objects(data.get("messages"))]
    if not raw_content(result):
        blocks = []
    if len(roles) != len(blocks):
        roles = ["user"] * len(blocks)
    messages = [{"role": role, "content": block} for role, block in zip(roles, blocks, strict=True)]
    return metadata.typed_fields(data, {"description": str}) | {"messages": messages}


def _definition(prompt: Tool) -> JsonObject:
    required = prompt.input_schema.get("required", ())
    arguments = [
        {"name": name, "required": name in required} | metadata.typed_fields(field, {"title": str, "description": str})
        for name, field in prompt.input_schema["properties"].items()
    ]
    return common_fields(prompt) | {"arguments": arguments}


def _from_enum(skill: Tool, name: str, value: str) -> JsonObject:
    choices = skill.input_schema["properties"].get(name, {}).get("enum", ())
    texts = (each if isinstance(each, str) else jsondata.compact(each) for each in choices)
    values = [text for text in texts if text.startswith(value)]
    return {"values": values[: upstream.MAX_COMPLETIONS], "total": len(values)}
