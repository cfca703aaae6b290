"""A result's content blocks, in the forms that a client's protocol version knows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from skillrack.types.jsondata import JsonObject
from skillrack.types.result import Result, block_text, media_blocks, raw_content

if TYPE_CHECKING:
    from mcp_types import ContentBlock

_FIRST_VERSION_WITH = {"audio": "2025-03-26", "resource_link": "2025-06-18"}


def content_blocks(result: Result, version: str) -> list[Any]:
    content = raw_content(result)
    if result.error is None and (content or result.structured is None):
        return [_block(block, version) for block in content]
    return [_text(result.text), *(_block(block, version) for block in media_blocks(result))]


def _block(block: ContentBlock | str, version: str) -> Any:
    if isinstance(block, str):
        return _text(block)
    return block if version >= _FIRST_VERSION_WITH.get(block.type, "") else _text(block_text(block))


def _text(text: str) -> JsonObject:
    return {"type": "text", "text": text}
