"""The outcome of one call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from skillrack.types import jsondata
from skillrack.types.errors import ToolError, mask_error
from skillrack.types.text import Masker

if TYPE_CHECKING:
    from mcp_types import ContentBlock

T = TypeVar("T")

Decision = Literal["allowed", "approved", "approval_required", "denied", "refused"]
"""What the checkpoint decided. `refused` is a call that never came to a decision, such as an unknown tool."""


class _Content:
    """Holds text as plain strings until blocks are asked for: importing their types takes longer than most commands."""

    def __get__(self, result: Result | None, owner: object = None) -> tuple[ContentBlock, ...]:
        if result is None:
            return ()
        from mcp_types import TextContent

        return tuple(TextContent(text=part) if isinstance(part, str) else part for part in raw_content(result))


@dataclass(frozen=True, init=False)
class Result:
    """What a call gave, or why it failed."""

    content: _Content = _Content()
    """A tuple of `mcp_types` blocks. When you build a Result, a string stands for a text block."""
    structured: Any = None
    error: ToolError | None = None
    duration: float = 0.0
    """Seconds, from the checkpoint's start to its end."""
    usage: Mapping[str, Any] | None = None
    """Tokens, where the tool reports them."""
    decision: Decision = "refused"
    meta: Mapping[str, Any] | None = None
    """The `_meta` of a server's result."""

    def __init__(
        self,
        content: str | Iterable[ContentBlock | str] = (),
        structured: Any = None,
        error: ToolError | None = None,
        duration: float = 0.0,
        usage: Mapping[str, Any] | None = None,
        decision: Decision = "refused",
        meta: Mapping[str, Any] | None = None,
    ) -> None:
        self.__dict__.update(
            _parts=(content,) if isinstance(content, str) else tuple(content),
            structured=structured,
            error=error,
            duration=duration,
            usage=usage,
            decision=decision,
            meta=meta,
        )

    @property
    def is_error(self) -> bool:
        return self.error is not None

    @property
    def text(self) -> str:
        """What a model should read, errors included."""
        if self.error is not None:
            return str(self.error)
        held = raw_content(self)
        text = held[0] if len(held) == 1 and type(held[0]) is str else "\n".join(map(block_text, held))
        return jsondata.readable(self.structured) if not text and self.structured is not None else text

    def raise_for_error(self) -> Result:
        if self.error is not None:
            raise self.error
        return self

    def parse(self, model: type[T]) -> T:
        """The structured data, or else the text as JSON, as a `model`. Raises the call's error, or `invalid_output`."""
        from pydantic import TypeAdapter, ValidationError

        self.raise_for_error()
        data = self.text if self.structured is None else jsondata.compact(self.structured)
        try:
            return TypeAdapter(model).validate_json(data)
        except ValidationError as error:
            faults = {".".join(map(str, fault["loc"])) or "result": fault["msg"] for fault in error.errors()}
            listed = "; ".join(f"{where}: {what}" for where, what in faults.items())
            message = f"The result is not a {getattr(model, '__name__', model)}: {listed}"
            raise ToolError("invalid_output", message, {"fields": faults}) from error


def raw_content(result: Result) -> tuple[ContentBlock | str, ...]:
    """The content as it is held: a string for each plain text block. Reading it imports and builds nothing."""
    return result.__dict__["_parts"]  # type: ignore[no-any-return]


def media_blocks(result: Result) -> list[ContentBlock]:
    """The images and sounds, which are all of a failure's content that its message does not repeat."""
    return [part for part in raw_content(result) if not isinstance(part, str) and part.type in ("image", "audio")]


def replace_result(result: Result, **fields: Any) -> Result:
    """Like `dataclasses.replace`, but leaves text as it is held."""
    other = object.__new__(Result)
    other.__dict__.update(result.__dict__, **fields)
    return other


def mask_failure(result: Result, masker: Masker) -> Result:
    """A failed result without the secrets. Its text blocks go too, as the error's message repeats them."""
    error = result.error
    if error is None or not masker:
        return result
    safe = mask_error(error, masker)
    return replace_result(
        result, error=safe, structured=masker.data(result.structured), _parts=(safe.message, *media_blocks(result))
    )


def block_text(block: ContentBlock | str) -> str:
    """A block as text; what is not text is named."""
    if isinstance(block, str):
        return block
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[link: {block.name} at {block.uri}]"
    if block.type == "resource":
        named = f"[file: {block.resource.uri}, {block.resource.mime_type or 'binary'}]"
        return str(getattr(block.resource, "text", named))
    return f"[{block.type}: {block.mime_type}]"
