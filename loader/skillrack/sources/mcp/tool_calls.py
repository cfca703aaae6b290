"""Calling a server's tools, and the rule for when a call is sent again."""

import re
import time
from collections.abc import Awaitable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from skillrack.model.binding import Invocation, ToolBinding
from skillrack.model.result import Result, mask_failure
from skillrack.model.tool import Tool
from skillrack.sources.mcp import results
from skillrack.sources.mcp.call import ServerCall
from skillrack.sources.mcp.connections import not_sent
from skillrack.sources.mcp.lists import MAX_ATTEMPTS, ServerLists
from skillrack.sources.mcp.location import Location
from skillrack.sources.mcp.protocol.errors import INVALID_PARAMS, METHOD_NOT_FOUND, RpcError
from skillrack.sources.mcp.protocol.headers import ParamHeaders, find_param_headers, without_header_marks
from skillrack.sources.mcp.requester import name_reader_in_links
from skillrack.sources.mcp.session import HeaderMismatchError
from skillrack.sources.mcp.transport_base import ConnectionLostError, NotSentError
from skillrack.support.errors import ToolError
from skillrack.support.loop import run_on

# The SDKs' servers report an unknown tool in a failed result, with no code.
_UNKNOWN_TOOL = re.compile(r"unknown tool|no such tool|tool\b.{0,140}\b(?:not found|disabled|does not exist)", re.I)
_UNKNOWN_TOOL_CHARS = 300


@dataclass
class ServerTool:
    """A tool's binding, and what its definition says about how to call it."""

    binding: ToolBinding
    requires_task: bool
    inputs: object
    """All that the binding was made from."""

    @cached_property
    def param_headers(self) -> ParamHeaders:
        try:
            return find_param_headers(self.binding.tool.input_schema)
        except ValueError:
            # The tool is listed only because the session that listed it sends no such headers.
            return {}


class ToolCaller:
    """Calls the tools of one server."""

    def __init__(self, lists: ServerLists) -> None:
        self.tools: dict[str, ServerTool] = {}
        """The tools that are in the catalog, by the server's own names. The owner keeps this current."""
        self._lists = lists
        self._connections = lists.connections
        self._runner = lists.connections.context.runner

    def run(self, tool: Tool, location: Location, invocation: Invocation) -> Awaitable[Result]:
        """Call `tool` at `location`, and nowhere else. This works from any loop."""
        calling = self._call(tool, location, invocation)
        return calling if self._runner.on_loop_thread else run_on(self._runner.loop, calling)

    async def _call(self, tool: Tool, location: Location, invocation: Invocation) -> Result:
        may_repeat = tool.read_only
        may_fix_headers = True
        for attempt in range(MAX_ATTEMPTS):
            if attempt:
                await self._lists.wait_for_tools()
            supervisor = self._connections.for_caller(invocation.context, location)
            try:
                with supervisor:
                    session = supervisor.live() or await supervisor.acquire()
                    current = self.tools.get(tool.original_name)
                    if current is None or current.binding.tool is not tool:
                        current = self._require_unchanged(current, tool)
                    param_headers = current.param_headers if session.uses_param_headers else None
                    call = ServerCall(invocation, supervisor.mask_credentials, param_headers)
                    if not tool.read_only:
                        call.protected_until = time.monotonic() + current.binding.timeout
                    params: dict[str, Any] = {"name": tool.original_name, "arguments": invocation.arguments}
                    # The SDK, and so a host's own client, rejects the response that starts such a task.
                    if current.requires_task and not session.info.modern and supervisor.spec.client is None:
                        params["task"] = {}
                    response = await session.call("tools/call", params, call)
                result = results.from_response(response, supervisor.credential_masker)
                supervisor.has_answered = True
                if result.error is None:
                    return name_reader_in_links(result, invocation, self._lists)
                if _UNKNOWN_TOOL.search(result.error.message, 0, _UNKNOWN_TOOL_CHARS):
                    self._lists.tools.invalidate()
            except ConnectionLostError as error:
                # The next request may reach another deployment of the server, with other tools.
                self._lists.tools.invalidate()
                if isinstance(error, NotSentError):
                    continue
                if may_repeat and self._connections.shared:
                    may_repeat = False
                    continue
                result = Result(error=_outcome_unknown(tool, error))
            except RpcError as error:
                mismatch = isinstance(error, HeaderMismatchError)
                if mismatch or error.code in (INVALID_PARAMS, METHOD_NOT_FOUND) or _UNKNOWN_TOOL.match(error.message):
                    self._lists.tools.invalidate()
                if mismatch and may_fix_headers:
                    may_fix_headers = False
                    continue
                result = Result(error=results.from_error(error))
            except ToolError as error:
                result = Result(error=error)
            return mask_failure(result, supervisor.masker)
        raise not_sent(self._connections.spec, "keeps stopping")

    def _require_unchanged(self, current: ServerTool | None, decided: Tool) -> ServerTool:
        """A call may run only under the definition that it was decided on. Marks for headers do not affect that."""
        if current and _unmarked(current.binding.tool) == _unmarked(decided):
            return current
        raise not_sent(self._connections.spec, "has just changed this tool", "Read its definition again, then retry.")


def _outcome_unknown(tool: Tool, error: ConnectionLostError) -> ToolError:
    message = f'Server "{tool.server}" was lost during the call ({error}). The outcome is unknown.'
    hint = "Try again." if tool.read_only else "Check whether it took effect before you repeat it."
    return ToolError("transport", message, hint=hint)


def _unmarked(tool: Tool) -> Tool:
    return replace(tool, input_schema=without_header_marks(tool.input_schema))
