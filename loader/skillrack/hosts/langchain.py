"""LangChain and LangGraph: `create_agent(model, middleware=[middleware(view)], checkpointer=...)`.

The model's step records the digest of each call that needs approval in the graph's state, and the next step pauses.
LangGraph runs that step again from its start on resuming, so it must not consult the registry: a change during the
pause would count as approved.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, NotRequired

from skillrack import Tool, ToolError, View
from skillrack.hosts import MAX_CHARS, Media, Output, Toolset, requires_framework

with requires_framework("langchain"):
    from langchain.agents.middleware.types import (
        AgentMiddleware,
        AgentState,
        ExtendedModelResponse,
        ModelRequest,
        ModelResponse,
        PrivateStateAttr,
        ToolCallRequest,
        hook_config,
    )
    from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage
    from langchain_core.messages.tool import tool_call
    from langchain_core.tools import BaseTool
    from langgraph.types import Command, interrupt

__all__ = ["middleware"]

Reply = ToolMessage | Command[Any]
Pending = dict[str, dict[str, Any]]
"""By call id: the `action` that a person is shown, its `digest`, and once answered, `approved` and a `message`."""

# Each integration keeps its provider's own name for the field.
_STOP_REASON_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")


class _State(AgentState[Any]):
    skillrack_pending: NotRequired[Annotated[Pending, PrivateStateAttr]]


def middleware(view: View, *, max_chars: int | None = MAX_CHARS, pause: bool = True) -> AgentMiddleware[Any, Any, Any]:
    """Wrap a view as agent middleware, which adds the view's current tools to each model call.

    Args:
        view: An open registry, or a view of one.
        max_chars: A longer result is stored, and the model gets a preview; None for no limit.
        pause: False to leave a call that needs approval to the view's approver, instead of pausing the run.

    Returns:
        Middleware for `create_agent(middleware=[...])`. Calls that need approval interrupt the graph, which needs a
        checkpointer. The interrupt shows the arguments that will run.
    """
    return Skillrack(Toolset(view, max_chars=max_chars), pause=pause)


class Skillrack(AgentMiddleware[_State, Any, Any]):
    """The class's name is also the name of its step in the graph, and saved states refer to it."""

    state_schema = _State

    def __init__(self, tools: Toolset, *, pause: bool) -> None:
        self._tools = tools
        self._pause = pause

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ExtendedModelResponse[Any]:
        response = handler(self._with_tools(request))
        return self._tools.block_on(self._record_pending(request, response))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ExtendedModelResponse[Any]:
        return await self._record_pending(request, await handler(self._with_tools(request)))

    @hook_config(can_jump_to=["model"])
    def after_model(self, state: _State, runtime: Any) -> dict[str, Any] | None:
        if pending := state.get("skillrack_pending"):
            pending = _ask(pending)
        # LangGraph starts a reply's calls as separate tasks or threads, which may reach the toolset in any order.
        reply = _latest_reply(state["messages"])
        for call in reply.tool_calls:
            if self._tools.has(call["name"]):
                self._tools.expect(str(call["id"]), run_id=_run_id(reply))
        if pending:
            return {"skillrack_pending": pending}
        return {"jump_to": "model"} if self._should_retry(state) else None

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Reply]) -> Reply:
        if self._claim(request) or _is_unknown(reply := handler(request), request):
            return self._tools.block_on(self._run(request))
        return reply

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Reply]]
    ) -> Reply:
        if self._claim(request) or _is_unknown(reply := await handler(request), request):
            return await self._run(request)
        return reply

    def _should_retry(self, state: _State) -> bool:
        """LangChain answers invalid JSON at the next model call, but ends the run if the reply has no other call.

        The model gets one retry in a row, as a token limit may cut off every attempt.
        """
        replies = (each for each in reversed(state["messages"]) if isinstance(each, AIMessage | HumanMessage))
        latest = next(replies, None)
        previous = next(replies, None)
        return self._has_only_invalid_calls(latest) and not self._has_only_invalid_calls(previous)

    def _has_only_invalid_calls(self, reply: AIMessage | HumanMessage | None) -> bool:
        calls = reply.invalid_tool_calls if isinstance(reply, AIMessage) and not reply.tool_calls else []
        return any(call["id"] and self._tools.has(call["name"] or "") for call in calls)

    def _with_tools(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        taken = _agent_tool_names(request)
        added = [_declaration(tool) for tool in self._tools.tools(taken=taken) if tool.name not in taken]
        messages = request.messages
        if not _accepts_images_from_tools(request.model, _latest_reply(messages).response_metadata):
            messages = [_without_images(each, taken) for each in messages]
        return request.override(tools=[*request.tools, *added], messages=messages)

    async def _record_pending(
        self, request: ModelRequest[Any], response: ModelResponse[Any]
    ) -> ExtendedModelResponse[Any]:
        taken = _agent_tool_names(request)
        pending: Pending = {}
        reply = _latest_reply(response.result)
        self._repair(reply, taken)
        for call in reply.tool_calls if self._pause else ():
            if call["name"] in taken or _reason_not_to_run(reply, call["id"]):
                continue
            if approval := await self._tools.approval(call["name"], call["args"]):
                # The fixed values are left out, because the state is saved and traced.
                arguments = approval.visible_arguments
                action = {"name": approval.tool.name, "args": arguments, "description": approval.reason}
                pending[str(call["id"])] = {"action": action, "digest": approval.digest}
        return ExtendedModelResponse(response, Command(update={"skillrack_pending": pending}))

    def _repair(self, reply: AIMessage, taken: Collection[str]) -> None:
        """Repair misspelled calls in the reply itself, so that other middleware and the history see what will run."""
        broken = reply.invalid_tool_calls
        # Beside a valid call, the place of a broken one in the reply is not known.
        if not reply.tool_calls and all(call["id"] and self._tools.has(call["name"] or "") for call in broken):
            with suppress(ToolError):
                reply.tool_calls = [
                    tool_call(name=str(call["name"]), args=Toolset.parse_arguments(call["args"]), id=call["id"])
                    for call in broken
                ]
                reply.invalid_tool_calls = []
        for call in reply.tool_calls:
            if call["name"] not in taken and self._tools.has(call["name"]):
                call["name"] = self._tools.parse_name(call["name"])

    def _claim(self, request: ToolCallRequest) -> bool:
        """Return whether the call is the view's. An unknown name is not, as other middleware may add that tool."""
        if request.tool is None and (self._tools.has(request.tool_call["name"]) or _pending(request)):
            return True
        self._tools.skip(str(request.tool_call["id"]), run_id=_run_id(_latest_reply(request.state["messages"])))
        return False

    async def _run(self, request: ToolCallRequest) -> ToolMessage:
        call = request.tool_call
        id = str(call["id"])
        reply = _latest_reply(request.state["messages"])
        run_id = _run_id(reply)
        pending = _pending(request)
        if not_run := _reason_not_to_run(reply, id) or _rejection(pending):
            self._tools.skip(id, run_id=run_id)
            output = Output.error(not_run)
        else:
            digest = pending.get("digest")
            output = await self._tools.run(call["name"], call["args"], approved=digest, run_id=run_id, call_id=id)
        # Only some of LangChain's models pass the status on.
        output = output.with_error_prefix()
        content = [_block(part) for part in output.parts] if output.media else output.text
        return ToolMessage(
            content, name=call["name"], tool_call_id=id, status="error" if output.is_error else "success"
        )


def _declaration(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function}


def _agent_tool_names(request: ModelRequest[Any]) -> set[str]:
    """The agent's own tools take precedence over the view's."""
    return {tool.name for tool in request.tools if isinstance(tool, BaseTool)}


def _is_unknown(reply: Reply, request: ToolCallRequest) -> bool:
    """Recognise LangGraph's answer to an unknown name, which would say that none of the view's tools exist.

    That answer has no error code. If its text changes, the model reads that answer in place of ours, and nothing runs.
    """
    start = f"Error: {request.tool_call['name']} is not a valid tool"
    return request.tool is None and isinstance(reply, ToolMessage) and reply.text.startswith(start)


def _pending(request: ToolCallRequest) -> dict[str, Any]:
    pending: Pending = request.state.get("skillrack_pending") or {}
    return pending.get(str(request.tool_call["id"]), {})


def _ask(pending: Pending) -> Pending:
    """Pause the graph, and return `pending` with the person's decisions."""
    actions = [each["action"] for each in pending.values()]
    reviews = [{"action_name": action["name"], "allowed_decisions": ["approve", "reject"]} for action in actions]
    decisions: list[dict[str, Any]]
    match interrupt({"action_requests": actions, "review_configs": reviews}):
        case bool(approved):
            decisions = [{"approved": approved}] * len(actions)
        case {"decisions": list(given)} if len(given) == len(actions) and all(isinstance(d, Mapping) for d in given):
            decisions = [{"approved": each.get("type") == "approve", "message": each.get("message")} for each in given]
        case _:
            # LangGraph saves the answer, so an exception would recur at every resume.
            message = f'The host must resume with True, False, or {{"decisions": [...]}} with {len(actions)} decisions.'
            decisions = [{"approved": False, "message": message}] * len(actions)
    return {id: each | decision for (id, each), decision in zip(pending.items(), decisions, strict=True)}


def _rejection(pending: dict[str, Any]) -> str | None:
    if not pending or pending.get("approved"):
        return None
    hint = pending.get("message") or "Do not retry the call unless the user asks you to."
    return f"{pending['action']['name']} was not run: it was not approved.\n{hint}"


def _latest_reply(messages: Sequence[Any]) -> AIMessage:
    """Return the model's latest message, or an empty one before its first."""
    return next((message for message in reversed(messages) if isinstance(message, AIMessage)), None) or AIMessage("")


def _run_id(reply: AIMessage) -> tuple[str | None, int]:
    """Identify one reply of one run. A cached reply has the same id in every run, but is another object."""
    return reply.id, id(reply)


def _reason_not_to_run(reply: AIMessage, call_id: str | None) -> str | None:
    metadata = reply.response_metadata
    reasons = [*map(metadata.get, _STOP_REASON_KEYS), (metadata.get("incomplete_details") or {}).get("reason")]
    # For a stream, LangChain completes JSON that was cut off, so the arguments look complete.
    is_last = bool(reply.tool_calls) and reply.tool_calls[-1]["id"] == call_id
    return Toolset.reason_not_to_run(*reasons, is_last=is_last)


def _accepts_images_from_tools(model: Any, reply_metadata: Mapping[str, Any]) -> bool:
    """Chat Completions takes only text in a tool message, whatever the model can read elsewhere."""
    profile = getattr(model, "profile", None) or {}
    if profile.get("image_tool_message") is False or profile.get("image_inputs") is False:
        return False
    if hasattr(model, "use_responses_api"):
        # Where this is None, ChatOpenAI chooses the API itself, and its latest reply shows which.
        chosen = model.use_responses_api
        return reply_metadata.get("object") == "response" if chosen is None else bool(chosen)
    # Only APIs in the style of Chat Completions use this word.
    return reply_metadata.get("finish_reason") != "tool_calls"


def _without_images(message: AnyMessage, other_tools: Collection[str]) -> AnyMessage:
    """Return a result of the view's tools with labels for its images, and any other message as it is."""
    blocks = message.content_blocks if isinstance(message, ToolMessage) and message.name not in other_tools else []
    if all(block["type"] != "image" for block in blocks):
        return message
    texts = (f"[image: {b.get('mime_type')}]" if b["type"] == "image" else str(b.get("text") or b) for b in blocks)
    return message.model_copy(update={"content": "\n".join(texts)})


def _block(part: str | Media) -> str | dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image", "base64": part.data, "mime_type": part.mime_type}
