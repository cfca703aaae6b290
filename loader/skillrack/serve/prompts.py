"""Skills as prompts, which clients show as slash commands."""

from typing import Any

from mcp.server import ServerRequestContext
from mcp.shared.exceptions import MCPError
from mcp_types import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    CompleteRequestParams,
    CompleteResult,
    Completion,
    GetPromptRequestParams,
    GetPromptResult,
    ListPromptsResult,
    Prompt,
    PromptArgument,
)

from skillrack.serve import tools, wire
from skillrack.serve.calls import Calls
from skillrack.serve.exchange import Exchange
from skillrack.serve.wire import Json
from skillrack.types import jsondata
from skillrack.types.result import Result
from skillrack.types.text import did_you_mean, shorten
from skillrack.types.tool import Tool
from skillrack.view import View

# The protocol's limit.
_MOST_COMPLETIONS = 100


def for_user(view: View) -> View:
    return view.view(invoker="user", compact=False)


def skills(view: View) -> list[Tool]:
    return [tool for tool in view.tools() if tool.kind == "skill"]


async def listing(context: ServerRequestContext[Exchange], _: object) -> ListPromptsResult:
    return ListPromptsResult(prompts=[_prompt(skill) for skill in skills(for_user(context.lifespan_context.view))])


async def get(
    calls: Calls, context: ServerRequestContext[Exchange], params: GetPromptRequestParams
) -> GetPromptResult | Json:
    exchange = context.lifespan_context
    view = for_user(exchange.view)
    skill = _find(view, params.name)
    fields, required = skill.input_schema["properties"], skill.input_schema.get("required", ())
    # Clients send an empty string for a field that was left blank.
    given = {name: text for name, text in (params.arguments or {}).items() if text or name in required}
    arguments = {name: _typed(text, fields.get(name, {})) for name, text in given.items()}
    result = await calls.run(exchange, view, skill.name, arguments)
    if not isinstance(result, Result):
        return result
    if error := result.error:
        code = INVALID_PARAMS if error.code in ("invalid_arguments", "not_found") else INTERNAL_ERROR
        raise MCPError(code, result.text, {"code": error.code})
    messages = [{"role": "user", "content": block} for block in tools.blocks(result, exchange.terms)]
    return GetPromptResult.model_validate({"description": skill.description, "messages": messages})


async def complete(context: ServerRequestContext[Exchange], params: CompleteRequestParams) -> CompleteResult:
    """Offers an argument's `enum`."""
    found = []
    if params.ref.type == "ref/prompt":
        fields = _find(for_user(context.lifespan_context.view), params.ref.name).input_schema["properties"]
        choices = fields.get(params.argument.name, {}).get("enum", ())
        texts = (each if isinstance(each, str) else jsondata.compact(each) for each in choices)
        found = [text for text in texts if text.startswith(params.argument.value)]
    return CompleteResult(completion=Completion(values=found[:_MOST_COMPLETIONS], total=len(found)))


def _find(view: View, name: str) -> Tool:
    tool = view.get(name)
    if tool is None or tool.kind != "skill":
        hint = did_you_mean(name, (skill.name for skill in skills(view))) or "Use one that is listed."
        raise MCPError(INVALID_PARAMS, f"There is no prompt {shorten(name)!r}. {hint}")
    return tool


def _prompt(skill: Tool) -> Prompt:
    required = skill.input_schema.get("required", ())
    arguments = [
        PromptArgument(name=name, description=field.get("description"), required=name in required)
        for name, field in skill.input_schema["properties"].items()
    ]
    return Prompt(name=skill.name, title=skill.title, description=skill.description, arguments=arguments)


def _typed(text: str, field: Json) -> Any:
    """A prompt's arguments are all strings. What does not parse stays one, and the checkpoint says what it wants."""
    if field.get("type", "string") == "string":
        return text
    try:
        return wire.from_bytes(text.encode())
    except ValueError:
        return text
