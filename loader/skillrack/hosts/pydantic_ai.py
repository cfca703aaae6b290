"""Pydantic AI: `Agent(..., toolsets=[toolset(view)], output_type=[str, DeferredToolRequests])`."""

from base64 import b64decode
from dataclasses import replace
from typing import Any

from pydantic_ai import ApprovalRequired, BinaryContent, RunContext, ToolDefinition, ToolFailed
from pydantic_ai.messages import ModelResponse
from pydantic_ai.tools import ToolAnnotations
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool

from skillrack.checkpoint import arguments
from skillrack.hosts.dialect import ANY_PROVIDER, Definition
from skillrack.hosts.output import MAX_CHARS
from skillrack.hosts.provider import answer
from skillrack.types.errors import ToolError
from skillrack.view import View

__all__ = ["toolset"]

_ASKED = "skillrack_asked"


def toolset(view: View, *, id: str = "skillrack", max_chars: int | None = MAX_CHARS) -> AbstractToolset[Any]:
    """The view as a toolset. It follows reloads, and a call that needs approval is deferred."""
    return _Toolset(view, id, max_chars)


class _AnyObject:
    """Only reads the arguments, which the checkpoint validates. A ValidationError would use up a retry."""

    def validate_python(self, input: Any, **options: Any) -> dict[str, Any]:
        try:
            return arguments.parse_arguments(input)
        except ToolError as error:
            raise ToolFailed(str(error)) from None

    validate_json = validate_python


class _Toolset(AbstractToolset[Any]):
    def __init__(self, view: View, id: str, max_chars: int | None) -> None:
        self._view, self._id, self._max_chars = view, id, max_chars

    @property
    def id(self) -> str:
        return self._id

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        return {
            each.name: ToolsetTool(
                toolset=self, tool_def=_definition(each), max_retries=ctx.max_retries, args_validator=_AnyObject()
            )
            for each in ANY_PROVIDER.definitions(self._view)
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        request = await self._view.check(name, tool_args)
        if request and not (ctx.tool_call_approved and _asked(ctx) == request.digest):
            _note(ctx, request.digest)
            raise ApprovalRequired({"tool": request.tool.name, "reason": request.reason, "digest": request.digest})
        approved = request.digest if request else None
        output = await answer(ANY_PROVIDER, self._view, name, tool_args, self._max_chars, approved)
        if output.is_error:
            # Not ModelRetry, which ends the run at the second failure.
            raise ToolFailed(output.text)
        if not output.media:
            return output.text
        return [
            part if isinstance(part, str) else BinaryContent(b64decode(part.data), media_type=part.mime_type)
            for part in output.parts
        ]


def _definition(each: Definition) -> ToolDefinition:
    tool = each.tool
    return ToolDefinition(
        name=each.name,
        description=each.description,
        parameters_json_schema=each.schema,
        sequential=not tool.read_only,
        annotations=ToolAnnotations(read_only=tool.read_only, destructive=tool.destructive, idempotent=tool.idempotent),
    )


# A yes names only a call's id. What it was a yes to is kept in the metadata of the response that made the call:
# that is saved with the history, so it reaches whichever worker resumes, and no model is sent it.


def _asked(ctx: RunContext[Any]) -> str | None:
    found = _origin(ctx)
    return (found[1].metadata or {}).get(_ASKED, {}).get(ctx.tool_call_id) if found else None


def _note(ctx: RunContext[Any], digest: str) -> None:
    if found := _origin(ctx):
        index, response = found
        metadata = response.metadata or {}
        asked = metadata.get(_ASKED, {}) | {ctx.tool_call_id: digest}
        ctx.messages[index] = replace(response, metadata=metadata | {_ASKED: asked})


def _origin(ctx: RunContext[Any]) -> tuple[int, ModelResponse] | None:
    for index in reversed(range(len(ctx.messages))):
        if isinstance(message := ctx.messages[index], ModelResponse):
            return index, message
    return None
