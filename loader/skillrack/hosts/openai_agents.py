"""The OpenAI Agents SDK: `Agent(..., mcp_servers=[server(view)])`.

The SDK's approval names only a call's id or a tool's name. What was approved is recorded at the pause as further
approvals, under made-up names, because they are the only part of a saved RunState that a server can write to.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from hashlib import sha256
from typing import Any

from mcp import types

from skillrack import ApprovalRequest, ConfigError, Tool, View
from skillrack.hosts import MAX_CHARS, Media, Output, Toolset, requires_framework

with requires_framework("openai-agents"):
    from agents import RunContextWrapper, ToolApprovalItem, UserError
    from agents.mcp import MCPServer, MCPToolMetaContext
    from agents.tool_context import ToolContext

__all__ = ["server"]

# The keys under which `_call_meta` passes its findings to `call_tool`.
_RUN_OPTIONS = "skillrack/run-options"
_NOT_RUN = "skillrack/not-run"
# This value matches no digest, so the checkpoint refuses the call and tells the model why.
_INVALID_DIGEST = "invalid"
_UNUSED_CALL_ID = "skillrack:unused"


def server(view: View, *, name: str = "skillrack", max_chars: int | None = MAX_CHARS, pause: bool = True) -> MCPServer:
    """Wrap a view as an in-process MCP server. It follows reloads, and a call that needs approval pauses the run.

    Args:
        view: An open registry, or a view of one.
        name: The server's name in the SDK.
        max_chars: A longer result is stored, and the model gets a preview; None for no limit.
        pause: False to leave a call that needs approval to the view's approver, instead of pausing the run.

    Returns:
        A server for `Agent(mcp_servers=[...])`. It needs no `connect()`.

    Raises:
        ConfigError: `pause` is true, and this release of the SDK lacks the hook that pauses a run.
    """
    if pause and not hasattr(MCPServer, "_get_needs_approval_for_tool"):
        message = "skillrack cannot pause a run in this release of openai-agents."
        raise ConfigError(message, "Upgrade skillrack, or pass pause=False and give the view an approver.")
    return _Server(Toolset(view, max_chars=max_chars), name, pause=pause)


class _Server(MCPServer):
    name = "skillrack"

    def __init__(self, tools: Toolset, name: str, *, pause: bool) -> None:
        super().__init__(tool_meta_resolver=self._call_meta)
        self.name = name
        self._tools = tools
        self._pause = pause

    async def connect(self) -> None:
        """The host opens the registry."""

    async def cleanup(self) -> None:
        """The host closes the registry."""

    async def list_tools(self, run_context: Any = None, agent: Any = None) -> list[types.Tool]:
        if run_context:
            # The SDK lists the tools before each request to the model, and on resuming.
            _current_reply(_run_id(run_context), id(agent)).reset()
        taken = {tool.name for tool in getattr(agent, "tools", ())}
        adapters = [each for each in getattr(agent, "mcp_servers", ()) if isinstance(each, _Server)]
        index = adapters.index(self) if self in adapters else 0
        return [_definition(each) for each in self._tools.tools(taken=taken, index=index)]

    async def call_tool(
        self, tool_name: str, arguments: dict[str, Any] | None, meta: dict[str, Any] | None = None
    ) -> types.CallToolResult:
        meta = meta or {}
        if _NOT_RUN in meta:
            output = Output.error(meta[_NOT_RUN])
        else:
            output = await self._tools.run(tool_name, arguments, **meta.get(_RUN_OPTIONS, {}))
        # The SDK does not pass `is_error` on to the model.
        parts = output.with_error_prefix().parts
        if not output.text:
            # For Chat Completions the SDK drops the images, and with strict validation it raises if no text is left.
            parts = ["\n".join(f"[image: {image.mime_type}]" for image in output.media), *parts]
        return types.CallToolResult.model_validate({"content": list(map(_block, parts)), "isError": output.is_error})

    async def list_prompts(self) -> types.ListPromptsResult:
        return types.ListPromptsResult(prompts=[])

    async def get_prompt(self, name: str, arguments: dict[str, Any] | None = None) -> types.GetPromptResult:
        raise UserError(f'The server "{self.name}" has no prompts. Its skills are tools.')

    def _get_needs_approval_for_tool(self, tool: types.Tool, agent: Any) -> Callable[..., Awaitable[bool]]:
        """Override the SDK's private hook, because the public `require_approval` does not get the call's arguments.

        If the SDK stops calling the hook, no run pauses, and the checkpoint asks the view's approver or refuses.
        """
        return partial(self.needs_approval, agent, tool.name)

    async def needs_approval(
        self, agent: Any, tool_name: str, run: RunContextWrapper[Any], arguments: dict[str, Any], call_id: str
    ) -> bool:
        """Return True to pause the run before this call."""
        # The SDK asks in the reply's order. After that, hooks and guardrails can delay each call differently.
        self._tools.expect(call_id, run_id=_run_id(run))
        reply = _current_reply(_run_id(run), id(agent))
        async with reply.lock:
            request = await self._tools.approval(tool_name, arguments) if self._pause else None
        if request is None:
            if reply.has_paused and self._tools.may_write(tool_name, arguments):
                reply.held_back.add(call_id)
            return False
        reply.has_paused = True
        self._tools.skip(call_id, run_id=_run_id(run))
        paused_key = f"skillrack:{call_id}"
        # Only the first pause is recorded, or a change during the pause would count as seen by the person.
        if not _is_recorded(run, paused_key):
            for key in (paused_key, _call_key(request, call_id), _tool_key(request)):
                _record(run, agent, key)
        return True

    async def _call_meta(self, call: MCPToolMetaContext) -> dict[str, Any] | None:
        run = call.run_context
        if not isinstance(run, ToolContext):
            return None
        not_run = Toolset.reason_not_to_run(getattr(run.tool_call, "status", None), is_last=True)
        if run.tool_call_id in _current_reply(_run_id(run), id(run.agent)).held_back:
            not_run = Toolset.AFTER_PAUSED_CALL
        if not_run:
            self._tools.skip(run.tool_call_id, run_id=_run_id(run))
            return {_NOT_RUN: not_run}
        # The SDK does not ask `needs_approval` about a call that is already approved.
        self._tools.expect(run.tool_call_id, run_id=_run_id(run))
        approved = await self._approved_digest(run, call)
        return {_RUN_OPTIONS: {"approved": approved, "run_id": _run_id(run), "call_id": run.tool_call_id}}

    async def _approved_digest(self, run: ToolContext[Any], call: MCPToolMetaContext) -> str | None:
        if not self._pause or run.is_tool_approved(run.tool_name, run.tool_call_id) is not True:
            return None
        request = await self._tools.approval(call.tool_name, call.arguments)
        if request is None:
            return None
        if request.destinations:
            # After `always_approve` the SDK no longer pauses, so a call that it has not shown goes to the approver.
            return request.digest if _is_recorded(run, _call_key(request, run.tool_call_id)) else None
        # Only `always_approve` covers a call that was never made. It does not count for call_tool, which runs any tool.
        is_always = request.tool.name == call.tool_name and run.is_tool_approved(run.tool_name, _UNUSED_CALL_ID) is True
        key = _tool_key(request) if is_always else _call_key(request, run.tool_call_id)
        return request.digest if _is_recorded(run, key) else _INVALID_DIGEST


class _Reply:
    """What all adapters of an agent know about the calls of its latest reply."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # The SDK asks about all calls at once, and the lock keeps the answers in the reply's order.
        self.lock = asyncio.Lock()
        self.has_paused = False
        self.held_back: set[str] = set()
        """The ids of the calls that may write and come after one that pauses."""


@lru_cache(maxsize=10_000)
def _current_reply(run_id: int, agent_id: int) -> _Reply:
    return _Reply()


def _run_id(run: RunContextWrapper[Any]) -> int:
    """The SDK gives a run no id, but all contexts of one run share its `usage` object."""
    return id(run.usage)


def _record(run: RunContextWrapper[Any], agent: Any, key: str) -> None:
    call = {"type": "function_call", "name": key, "call_id": key, "arguments": "{}"}
    run.approve_tool(ToolApprovalItem(agent=agent, raw_item=call, tool_name=key))


def _is_recorded(run: RunContextWrapper[Any], key: str) -> bool:
    return run.is_tool_approved(key, key) is True


def _call_key(request: ApprovalRequest, call_id: str) -> str:
    return f"skillrack:{call_id}:{request.digest}"


def _tool_key(request: ApprovalRequest) -> str:
    user = [None if each is None else str(each) for each in (request.context.tenant, request.context.user_id)]
    text = json.dumps([request.fingerprint, *user], separators=(",", ":"))
    return f"skillrack:{sha256(text.encode()).hexdigest()}"


def _definition(tool: Tool) -> types.Tool:
    # Only the protocol's own field names are accepted by both mcp 1.x and 2.x.
    fields = {"name": tool.name, "title": tool.title, "description": tool.description, "inputSchema": tool.input_schema}
    return types.Tool.model_validate(fields)


def _block(part: str | Media) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image", "data": part.data, "mimeType": part.mime_type}
