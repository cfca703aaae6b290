"""Pydantic AI: `Agent(..., toolsets=[toolset(view)], output_type=[str, DeferredToolRequests])`.

Pydantic AI's approval names only a call's id. What was approved is recorded in the metadata of the response that made
the call. That is saved with the history, so it reaches whichever worker resumes, and it is not sent to the model.
"""

import json
from base64 import b64decode
from dataclasses import dataclass, replace
from functools import lru_cache
from hashlib import sha256
from typing import Any

from skillrack import ApprovalRequest, Tool, ToolError, View
from skillrack.hosts import MAX_CHARS, Toolset, requires_framework

with requires_framework("pydantic-ai"):
    from pydantic_ai import ApprovalRequired, BinaryContent, RunContext, ToolDefinition, ToolFailed
    from pydantic_ai.messages import ModelResponse
    from pydantic_ai.tools import ToolAnnotations
    from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool

__all__ = ["toolset"]

# Keys in a response's metadata. Each maps call ids to hashes.
_DIGESTS = "skillrack_asked"
_CALL_HASHES = "skillrack_calls"


def toolset(
    view: View, *, id: str = "skillrack", max_chars: int | None = MAX_CHARS, pause: bool = True
) -> AbstractToolset[Any]:
    """Wrap a view as a toolset. It follows reloads, and a call that needs approval is deferred.

    Args:
        view: An open registry, or a view of one.
        id: The toolset's id in Pydantic AI.
        max_chars: A longer result is stored, and the model gets a preview; None for no limit.
        pause: False to leave a call that needs approval to the view's approver, instead of pausing the run.

    Returns:
        A toolset for `Agent(toolsets=[...])`. The metadata of a deferred call has the `tool`, the `arguments` that
        will run, the `reason`, the `digest` and any `destinations` that are new.
    """
    return _PydanticToolset(Toolset(view, max_chars=max_chars), pause, id)


class _ArgumentParser:
    """Parses the arguments and leaves validation to the checkpoint, as a ValidationError would use up a retry."""

    def validate_python(self, input: Any, **options: Any) -> dict[str, Any]:
        try:
            return Toolset.parse_arguments(input)
        except ToolError as error:
            raise ToolFailed(str(error)) from None

    validate_json = validate_python


@dataclass(eq=False)
class _PydanticToolset(AbstractToolset[Any]):
    _tools: Toolset
    _pause: bool
    id: str = "skillrack"

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        indexes = _toolset_indexes(ctx.run_id) if ctx.run_id else {}
        tools = self._tools.tools(taken=_agent_tool_names(ctx), index=indexes.setdefault(id(self._tools), len(indexes)))
        parser = _ArgumentParser()
        return {
            each.name: ToolsetTool(toolset=self, tool_def=each, max_retries=ctx.max_retries, args_validator=parser)
            for each in map(_definition, tools)
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if not_run := _reason_not_to_run(ctx):
            raise ToolFailed(not_run)
        request = await self._tools.approval(name, tool_args) if self._pause else None
        approved = _approved_digest(ctx, request, tool_args) if request else None
        # A call that may write is sequential, so each earlier call of its reply has ended or been deferred by now.
        follows_deferred_call = _DIGESTS in (_latest_response(ctx).metadata or {})
        if follows_deferred_call and not ctx.tool_call_approved and self._tools.may_write(name, tool_args):
            raise ToolFailed(Toolset.AFTER_PAUSED_CALL)
        output = await self._tools.run(name, tool_args, approved=approved, run_id=ctx.run_id)
        if output.is_error:
            # ModelRetry would end the run at the second failure.
            raise ToolFailed(output.text)
        if not output.media:
            return output.text
        return [
            part if isinstance(part, str) else BinaryContent(b64decode(part.data), media_type=part.mime_type)
            for part in output.parts
        ]


@lru_cache(maxsize=1024)
def _toolset_indexes(run_id: str) -> dict[int, int]:
    """The index of each toolset of a run, by its `id()`. `agent.toolsets` lacks those that are given to one run."""
    return {}


def _agent_tool_names(ctx: RunContext[Any]) -> set[str]:
    toolsets = ctx.agent.toolsets if ctx.agent else ()
    return {name for each in toolsets if isinstance(each, FunctionToolset) for name in each.tools}


def _definition(tool: Tool) -> ToolDefinition:
    return ToolDefinition(
        name=tool.name,
        description=tool.description,
        parameters_json_schema=tool.input_schema,
        # Otherwise Pydantic AI turns strict mode on where it can, which closes objects that take any property.
        strict=False,
        sequential=not tool.read_only,
        annotations=ToolAnnotations(read_only=tool.read_only, destructive=tool.destructive, idempotent=tool.idempotent),
    )


def _reason_not_to_run(ctx: RunContext[Any]) -> str | None:
    response = _latest_response(ctx)
    is_last = bool(response.parts) and getattr(response.parts[-1], "tool_call_id", None) == ctx.tool_call_id
    provider_reason = (response.provider_details or {}).get("finish_reason")
    return Toolset.reason_not_to_run(provider_reason, response.finish_reason, response.state, is_last=is_last)


def _approved_digest(ctx: RunContext[Any], request: ApprovalRequest, sent: dict[str, Any]) -> str:
    """Return the digest that a person has approved for this call, or raise ApprovalRequired to defer it."""
    call = [request.fingerprint, sent, str(request.context.user_id)]
    call_hash = sha256(json.dumps(call, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    response = _latest_response(ctx)
    metadata = response.metadata or {}
    digests = metadata.get(_DIGESTS, {})
    hashes = metadata.get(_CALL_HASHES, {})
    id = ctx.tool_call_id
    digest: str | None = digests.get(id)
    # If the call is unchanged and its digest is not, the host computes a value anew for each call. Deferring again
    # would never end, so the old digest goes to the checkpoint, which refuses it with the reason.
    if ctx.tool_call_approved and digest and (digest == request.digest or hashes.get(id) == call_hash):
        return digest
    metadata = metadata | {_DIGESTS: digests | {id: request.digest}, _CALL_HASHES: hashes | {id: call_hash}}
    # The response is replaced and not changed, because the host may still hold the history that it passed in.
    ctx.messages[:] = [replace(response, metadata=metadata) if each is response else each for each in ctx.messages]
    shown = {"tool": request.tool.name, "arguments": request.visible_arguments, "reason": request.reason}
    destinations = {"destinations": list(request.destinations)} if request.destinations else {}
    raise ApprovalRequired({**shown, "digest": request.digest, **destinations})


def _latest_response(ctx: RunContext[Any]) -> ModelResponse:
    """Return the model's latest response, or an empty one before its first."""
    return next((each for each in reversed(ctx.messages) if isinstance(each, ModelResponse)), ModelResponse([]))
