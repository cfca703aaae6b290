"""Reading and writing LangChain's messages, whose metadata and limits depend on the model's provider."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage, ToolCall, ToolMessage

from skillrack.hosts import stop_reasons
from skillrack.hosts.output import Media, Output, image_label
from skillrack.hosts.provider import read

# Each integration keeps its provider's own name for the field.
_STOP_REASON_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")


def reason_not_to_run(messages: Sequence[Any], call_id: str | None) -> str | None:
    """Return the message for a call of the latest reply that must not run, or None if it may."""
    reply = _latest_reply(messages)
    if reply is None:
        return None
    metadata = reply.response_metadata
    reasons = [*map(metadata.get, _STOP_REASON_KEYS), read(metadata.get("incomplete_details"), "reason")]
    # For a stream, LangChain completes JSON that was cut off, so the arguments look complete.
    is_last = bool(reply.tool_calls) and reply.tool_calls[-1]["id"] == call_id
    return stop_reasons.reason_not_to_run(*reasons, is_last=is_last, allow_unknown=True)


def tool_message(call: ToolCall, output: Output) -> ToolMessage:
    # Only some of LangChain's models pass the status on.
    output = output.with_error_prefix()
    return ToolMessage(
        [_block(part) for part in output.parts] if output.media else output.text,
        name=call["name"],
        tool_call_id=call["id"],
        status="error" if output.is_error else "success",
    )


def for_model(model: Any, messages: list[AnyMessage], other_tools: Collection[str]) -> list[AnyMessage]:
    """Return `messages` with labels for images that `model` would reject. Results of `other_tools` stay as they are."""
    if _accepts_images_from_tools(model, _latest_reply(messages)):
        return messages
    return [
        message.model_copy(update={"content": _as_text(message.content)})
        if isinstance(message, ToolMessage) and message.name not in other_tools and _has_image(message)
        else message
        for message in messages
    ]


def _accepts_images_from_tools(model: Any, reply: AIMessage | None) -> bool:
    """Chat Completions takes only text in a tool message, whatever the model can read elsewhere."""
    profile = read(model, "profile")
    if read(profile, "image_tool_message") is False or read(profile, "image_inputs") is False:
        return False
    metadata = reply.response_metadata if reply else {}
    if hasattr(model, "use_responses_api"):
        # Where this is None, ChatOpenAI chooses the API itself, and its latest reply shows which.
        chosen = model.use_responses_api
        return metadata.get("object") == "response" if chosen is None else bool(chosen)
    # Only APIs in the style of Chat Completions use this word.
    return metadata.get("finish_reason") != "tool_calls"


def _latest_reply(messages: Sequence[Any]) -> AIMessage | None:
    return next((message for message in reversed(messages) if isinstance(message, AIMessage)), None)


def _has_image(message: ToolMessage) -> bool:
    return isinstance(message.content, list) and any(read(block, "type") == "image" for block in message.content)


def _as_text(blocks: Iterable[Any]) -> str:
    return "\n".join(
        image_label(read(block, "mime_type")) if read(block, "type") == "image" else str(read(block, "text") or block)
        for block in blocks
    )


def _block(part: str | Media) -> str | dict[Any, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image", "base64": part.data, "mime_type": part.mime_type}
