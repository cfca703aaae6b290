"""The OpenAI Agents SDK: `Agent(..., mcp_servers=[server(view)])`."""

from collections.abc import Awaitable, Callable
from typing import Any

import mcp_types
from agents import RunContextWrapper, ToolApprovalItem, UserError
from agents.mcp import MCPServer, MCPToolMetaContext
from agents.tool_context import ToolContext

from skillrack.hosts.dialect import ANY_PROVIDER
from skillrack.hosts.output import MAX_CHARS, Media
from skillrack.hosts.provider import answer
from skillrack.types import jsondata
from skillrack.types.call import ApprovalRequest
from skillrack.view import View

__all__ = ["server"]

_APPROVED = "skillrack/approved"
_VOID = "void"
"""Matches no digest, so the checkpoint refuses the call and tells the model why."""


def server(view: View, *, name: str = "skillrack", max_chars: int | None = MAX_CHARS) -> MCPServer:
    """The view as an in-process server. It follows reloads, and a call that needs approval interrupts the run."""
    return _Server(view, name, max_chars)


class _Server(MCPServer):
    def __init__(self, view: View, name: str, max_chars: int | None) -> None:
        super().__init__(tool_meta_resolver=self._approval)
        self._view, self._name, self._max_chars = view, name, max_chars

    @property
    def name(self) -> str:
        return self._name

    async def connect(self) -> None:
        """The registry's lifetime is the host's."""

    async def cleanup(self) -> None:
        """The registry's lifetime is the host's."""

    async def list_tools(self, run_context: Any = None, agent: Any = None) -> list[mcp_types.Tool]:
        return [
            mcp_types.Tool(name=name, title=tool.title, description=description, input_schema=schema)
            for tool, name, description, schema in ANY_PROVIDER.definitions(self._view)
        ]

    async def call_tool(
        self, tool_name: str, arguments: dict[str, Any] | None, meta: dict[str, Any] | None = None
    ) -> mcp_types.CallToolResult:
        approved = meta.get(_APPROVED) if meta else None
        output = await answer(ANY_PROVIDER, self._view, tool_name, arguments, self._max_chars, approved)
        # The SDK does not pass is_error on to the model.
        return mcp_types.CallToolResult(content=list(map(_block, output.marked().parts)), is_error=output.is_error)

    async def list_prompts(self) -> mcp_types.ListPromptsResult:
        return mcp_types.ListPromptsResult(prompts=[])

    async def get_prompt(self, name: str, arguments: dict[str, Any] | None = None) -> mcp_types.GetPromptResult:
        raise UserError(f'The server "{self._name}" has no prompts. Its skills are tools.')

    def _get_needs_approval_for_tool(
        self, tool: mcp_types.Tool, agent: Any
    ) -> Callable[[RunContextWrapper[Any], dict[str, Any], str], Awaitable[bool]]:
        """The public `require_approval` lacks the arguments. Were this never asked, nothing would be approved."""

        async def needs_approval(run: RunContextWrapper[Any], arguments: dict[str, Any], call_id: str) -> bool:
            request = await self._view.check(tool.name, arguments)
            # Once for each call, or a change during the pause would count as seen.
            if request and not _is_noted(run, paused := f"skillrack:{call_id}"):
                for key in (paused, _call_key(request, call_id), _tool_key(request)):
                    _note(run, agent, key)
            return request is not None

        return needs_approval

    async def _approval(self, call: MCPToolMetaContext) -> dict[str, Any] | None:
        """The digest, if the run's yes was given to this very call."""
        run, name = call.run_context, call.tool_name
        if not isinstance(run, ToolContext) or run.is_tool_approved(run.tool_name, run.tool_call_id) is not True:
            return None
        request = await self._view.check(name, call.arguments)
        if request is None:
            return None
        # A yes for a call that was never made can only be `always_approve`. That holds for one tool as it was then,
        # so not for call_tool, which stands for them all.
        always = request.tool.name == name and run.is_tool_approved(run.tool_name, _VOID) is True
        key = _tool_key(request) if always else _call_key(request, run.tool_call_id)
        return {_APPROVED: request.digest if _is_noted(run, key) else _VOID}


def _note(run: RunContextWrapper[Any], agent: Any, key: str) -> None:
    """Record what a pause was about. The approvals are the one part of a saved RunState that a server can write to."""
    call = {"type": "function_call", "name": key, "call_id": key, "arguments": "{}"}
    run.approve_tool(ToolApprovalItem(agent=agent, raw_item=call, tool_name=key))


def _is_noted(run: RunContextWrapper[Any], key: str) -> bool:
    return run.is_tool_approved(key, key) is True


def _call_key(request: ApprovalRequest, call_id: str) -> str:
    return f"skillrack:{call_id}:{request.digest}"


def _tool_key(request: ApprovalRequest) -> str:
    tool = request.tool
    definition = [tool.server, tool.name, tool.description, tool.input_schema, tool.version, tool.annotations]
    return f"skillrack:{jsondata.digest([definition, str(request.context.user_id)])}"


def _block(part: str | Media) -> mcp_types.ContentBlock:
    if isinstance(part, str):
        return mcp_types.TextContent(text=part)
    return mcp_types.ImageContent(data=part.data, mime_type=part.mime_type)
