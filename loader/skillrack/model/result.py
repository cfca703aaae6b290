"""The outcome of one call."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from skillrack.model.context import copy_with
from skillrack.model.structured import additional_text
from skillrack.support import jsondata
from skillrack.support.errors import ToolError, mask_error
from skillrack.support.jsondata import JsonObject
from skillrack.support.media import blob_text, detect_media_type
from skillrack.support.text import Masker, remove_tag_characters

if TYPE_CHECKING:
    from mcp_types import ContentBlock
    from pydantic import BaseModel

T = TypeVar("T")

Decision = Literal["allowed", "approved", "approval_required", "denied", "refused"]
"""What the checkpoint decided. `refused` is a call that never came to a decision, such as an unknown tool."""

LINK_READER_KEY = "skillrack/reader"
"""The key in a link's `_meta` for the name of the tool that opens it."""

# A server sends a file whose type it does not know as application/octet-stream.
_TEXT_TYPE = re.compile(
    r"text/|[^;]*[/+.-](json|ndjson|jsonl|xml|ya?ml|toml|csv|sql|javascript|typescript|sh|octet-stream)\s*(;|$)",
    re.IGNORECASE,
)


class _Content:
    """The field `Result.content`. Text stays a string until the blocks are read, as `mcp_types` is slow to import."""

    def __get__(self, result: Result | None, owner: object = None) -> tuple[ContentBlock, ...]:
        if result is None:
            return ()
        from mcp_types import TextContent

        return tuple(TextContent(text=part) if isinstance(part, str) else part for part in raw_content(result))

    def __set__(self, result: Result, content: str | Iterable[ContentBlock | str]) -> None:
        result.__dict__["content"] = (content,) if isinstance(content, str) else tuple(content)


@dataclass(frozen=True)
class Result:
    """What a call returned, or why it failed. A Python tool or middleware may build one: `Result("Saved.", {"id": 7})`.

    Attributes:
        content: A tuple of `mcp_types` blocks. When you build a Result, a string stands for a text block.
        structured: The result as JSON data, or None.
        error: Why the call failed, or None.
        duration: Seconds, from the checkpoint's start to its end.
        usage: Tokens, where the tool reports them.
        decision: "allowed", "approved", "approval_required", "denied" or "refused" (a bad name or arguments).
        meta: The `_meta` of a server's result.
    """

    content: _Content = _Content()
    structured: Any = None
    error: ToolError | None = None
    duration: float = 0.0
    usage: Mapping[str, Any] | None = None
    decision: Decision = "refused"
    meta: Mapping[str, Any] | None = None

    @property
    def is_error(self) -> bool:
        """Whether the call failed."""
        return self.error is not None

    @property
    def text(self) -> str:
        """What a model should read.

        That is the content's text, with a label for each media block, and then the structured data as JSON if the
        content does not already carry it. For a failure it is the error's message and hint; after `invalid_output`,
        what the tool returned follows.
        """
        if self.error is None:
            return _returned_text(self)
        message = str(self.error)
        returned = _returned_text(self) if self.error.code == "invalid_output" else ""
        return f"{message}\nThe tool returned:\n{returned}" if returned and returned != self.error.message else message

    def raise_for_error(self) -> Result:
        """Return this result if the call succeeded.

        Raises:
            ToolError: The call's error.
        """
        if self.error is not None:
            raise self.error
        return self

    def parse(self, model: type[T]) -> T:
        """Convert the structured data, or else the text as JSON, to a Python type.

        Args:
            model: Any type that pydantic can validate, such as a model, a dataclass or `list[int]`.

        Returns:
            An instance of `model`.

        Raises:
            ToolError: The call's error, or `invalid_output` with the fields that do not fit.
        """
        from pydantic import TypeAdapter, ValidationError

        self.raise_for_error()
        data = self.text if self.structured is None else jsondata.compact(self.structured)
        try:
            return TypeAdapter(model).validate_json(data)
        except ValidationError as error:
            fields = {".".join(map(str, problem["loc"])) or "result": problem["msg"] for problem in error.errors()}
            listed = "; ".join(f"{field}: {problem}" for field, problem in fields.items())
            message = f"The result is not a {getattr(model, '__name__', model)}: {listed}"
            raise ToolError("invalid_output", message, {"fields": fields}) from error


def _returned_text(result: Result) -> str:
    content = raw_content(result)
    text = "\n".join(map(block_text, content))
    added = additional_text(result.structured, content)
    return f"{text}\n{added}" if text and added else text or added


def raw_content(result: Result) -> tuple[ContentBlock | str, ...]:
    """The content as it is stored, with a string for each plain text block. Reading it imports nothing."""
    content: tuple[ContentBlock | str, ...] = result.__dict__["content"]
    return content


def media_blocks(result: Result) -> list[ContentBlock]:
    """The image and audio blocks, which are the only content of a failure that its text does not repeat."""
    return [part for part in raw_content(result) if not isinstance(part, str) and part.type in ("image", "audio")]


def replace_result(result: Result, **fields: Any) -> Result:
    """Like `dataclasses.replace`, but without building blocks for the text."""
    return replace(result, **fields) if "content" in fields else copy_with(result, **fields)


def mask_failure(result: Result, masker: Masker) -> Result:
    """A failed result without the secrets. Its blocks other than images and audio become one masked text."""
    error = result.error
    if error is None or not masker:
        return result
    masked = mask_error(error, masker)
    media = media_blocks(result)
    text = masked.message
    if error.code == "invalid_output":
        # The message of any other error repeats the content.
        others = (part for part in raw_content(result) if isinstance(part, str) or part.type not in ("image", "audio"))
        text = masker.text("\n".join(map(block_text, others)))
    content = [text, *media] if text else media
    return replace_result(result, error=masked, structured=masker.data(result.structured), content=content)


def model_json(model: BaseModel) -> JsonObject:
    """One of MCP's types as the JSON data that the protocol sends."""
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


def block_json(block: ContentBlock | str) -> JsonObject:
    """One item of `raw_content` as JSON data."""
    return {"type": "text", "text": block} if isinstance(block, str) else model_json(block)


def block_text(block: ContentBlock | str) -> str:
    """A block's text, or a label for a block that has none."""
    if isinstance(block, str):
        return block
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        reader = (block.meta or {}).get(LINK_READER_KEY)
        return f"[link: {block.name} at {block.uri}{f' (open it with {reader})' if reader else ''}]"
    if block.type == "resource":
        label = f"[file: {block.resource.uri}, {block.resource.mime_type or 'binary'}]"
        blob = getattr(block.resource, "blob", "")
        return str(getattr(block.resource, "text", _text_file(blob, block.resource.mime_type) or label))
    return f"[{block.type}: {block.mime_type}]"


def _text_file(blob: str, media_type: str | None) -> str:
    """Return the text of a blob whose type and bytes are both those of text, or else ""."""
    if (media_type and not _TEXT_TYPE.match(media_type[:200])) or detect_media_type(blob) == "application/pdf":
        return ""
    text = blob_text(blob).removeprefix("\ufeff")
    return "" if "\0" in text else remove_tag_characters(text)
