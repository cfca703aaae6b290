"""LangChain and LangGraph: `create_agent(model, middleware=[middleware(view)], checkpointer=...)`.

The model's step notes the digest of each call that needs approval, in the graph's state. The next step pauses, and
is run again from its start on resuming, so it must not look at the registry: a change meanwhile would count as seen.
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, Any, NotRequired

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
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import BaseTool
from langgraph.types import Command, interrupt

from skillrack.checkpoint import arguments
from skillrack.hosts.dialect import ANY_PROVIDER
from skillrack.hosts.openai_chat import declaration
from skillrack.hosts.output import MAX_CHARS, Media, Output
from skillrack.hosts.provider import answer
from skillrack.view import View, run_sync

__all__ = ["middleware"]

Reply = ToolMessage | Command[Any]
Pending = dict[str, dict[str, Any]]
"""By call id: the `action` that a person is shown, its `digest`, and once answered, `approved` and a `message`."""

_INSTEAD = "`await agent.ainvoke(...)`"


class _State(AgentState[Any]):
    skillrack_pending: NotRequired[Annotated[Pending, PrivateStateAttr]]


def middleware(view: View, *, max_chars: int | None = MAX_CHARS) -> AgentMiddleware[Any, Any, Any]:
    """Adds the view's tools, as they are then, to each model call. Calls that need approval interrupt the graph."""
    return Skillrack(view, max_chars)


class Skillrack(AgentMiddleware[_State, Any, Any]):
    """The class's name is that of its step in the graph."""

    state_schema = _State

    def __init__(self, view: View, max_chars: int | None) -> None:
        self._view, self._max_chars = view, max_chars

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ExtendedModelResponse[Any]:
        return run_sync(self._view, self._checked(request, handler(self._offered(request))), _INSTEAD)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ExtendedModelResponse[Any]:
        return await self._checked(request, await handler(self._offered(request)))

    @hook_config(can_jump_to=["model"])
    def after_model(self, state: _State, runtime: Any) -> dict[str, Any] | None:
        if not (pending := state.get("skillrack_pending")):
            return {"jump_to": "model"} if self._may_try_again(state) else None
        actions = [each["action"] for each in pending.values()]
        reviews = [{"action_name": action["name"], "allowed_decisions": ["approve", "reject"]} for action in actions]
        decisions = _decisions(interrupt({"action_requests": actions, "review_configs": reviews}), len(actions))
        answered = zip(pending.items(), decisions, strict=True)
        return {"skillrack_pending": {id: each | decision for (id, each), decision in answered}}

    @hook_config(can_jump_to=["model"])
    async def aafter_model(self, state: _State, runtime: Any) -> dict[str, Any] | None:
        return self.after_model(state, runtime)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Reply]) -> Reply:
        if self._takes(request) or _is_unknown(reply := handler(request), request):
            return run_sync(self._view, self._run(request), _INSTEAD)
        return reply

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Reply]]
    ) -> Reply:
        if self._takes(request) or _is_unknown(reply := await handler(request), request):
            return await self._run(request)
        return reply

    def _may_try_again(self, state: _State) -> bool:
        """LangChain answers broken JSON at the next model call, but ends the run if the reply holds no other call.

        Only once in a row, as a token limit may cut every attempt short.
        """
        replies = (each for each in reversed(state["messages"]) if isinstance(each, AIMessage | HumanMessage))
        return self._is_broken(next(replies, None)) and not self._is_broken(next(replies, None))

    def _is_broken(self, reply: AIMessage | HumanMessage | None) -> bool:
        if not isinstance(reply, AIMessage) or reply.tool_calls:
            return False
        return any(call["id"] and self._view.get(call["name"] or "") for call in reply.invalid_tool_calls)

    def _offered(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        taken = _own_names(request)
        ours = [declaration(each) for each in ANY_PROVIDER.definitions(self._view) if each.name not in taken]
        return request.override(tools=[*request.tools, *ours])

    async def _checked(self, request: ModelRequest[Any], response: ModelResponse[Any]) -> ExtendedModelResponse[Any]:
        taken = _own_names(request)
        pending: Pending = {}
        for call in (call for each in response.result if isinstance(each, AIMessage) for call in each.tool_calls):
            if call["name"] not in taken and (asked := await self._view.check(call["name"], call["args"])):
                # The model's arguments: the final ones hold fixed values, and the state is saved and traced.
                sent = call["args"] if asked.tool.name == call["name"] else call["args"].get("arguments")
                action = {"name": asked.tool.name, "args": arguments.parse_arguments(sent), "description": asked.reason}
                pending[str(call["id"])] = {"action": action, "digest": asked.digest}
        return ExtendedModelResponse(response, Command(update={"skillrack_pending": pending}))

    def _takes(self, request: ToolCallRequest) -> bool:
        """An unknown name goes on, as it may be a tool that another middleware adds."""
        call = request.tool_call
        return request.tool is None and bool(self._view.get(call["name"]) or _pending(request))

    async def _run(self, request: ToolCallRequest) -> ToolMessage:
        call, pending = request.tool_call, _pending(request)
        if pending and not pending.get("approved"):
            why = pending.get("message") or "Do not repeat the call unasked."
            output = Output([f"{pending['action']['name']} was not run: it was not approved.\n{why}"], True)
        else:
            approved = pending.get("digest")
            output = await answer(ANY_PROVIDER, self._view, call["name"], call["args"], self._max_chars, approved)
        # Only some of LangChain's models pass the status on.
        output = output.marked()
        return ToolMessage(
            [_block(part) for part in output.parts] if output.media else output.text,
            name=call["name"],
            tool_call_id=call["id"],
            status="error" if output.is_error else "success",
        )


def _own_names(request: ModelRequest[Any]) -> set[str]:
    """The agent's own tools keep their names."""
    return {tool.name for tool in request.tools if isinstance(tool, BaseTool)}


def _is_unknown(reply: Reply, request: ToolCallRequest) -> bool:
    """LangGraph's own answer to an unknown name tells the model that none of the view's tools exist."""
    refusal = f"Error: {request.tool_call['name']} is not a valid tool"
    return request.tool is None and isinstance(reply, ToolMessage) and reply.text.startswith(refusal)


def _pending(request: ToolCallRequest) -> dict[str, Any]:
    pending: Pending = request.state.get("skillrack_pending") or {}
    return pending.get(str(request.tool_call["id"]), {})


def _decisions(resumed: Any, count: int) -> list[dict[str, Any]]:
    """What is not plainly a yes is a no. Raising would not do: LangGraph keeps the answer, and so would raise again."""
    if isinstance(resumed, bool):
        return [{"approved": resumed}] * count
    decisions = resumed.get("decisions") if isinstance(resumed, Mapping) else None
    if not isinstance(decisions, list) or len(decisions) != count or not all(isinstance(d, Mapping) for d in decisions):
        message = f'The host must resume with True, False, or {{"decisions": [...]}} holding {count} of them.'
        return [{"approved": False, "message": message}] * count
    return [{"approved": each.get("type") == "approve", "message": each.get("message")} for each in decisions]


def _block(part: str | Media) -> str | dict[Any, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image", "base64": part.data, "mime_type": part.mime_type}
