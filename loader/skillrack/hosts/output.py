"""A result, as a model is given it: bounded text, and the media that its provider takes."""

from __future__ import annotations

import binascii
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from skillrack.types import jsondata
from skillrack.types.result import Result, block_text, media_blocks, raw_content
from skillrack.types.text import replace_surrogates
from skillrack.types.tool import Tool

if TYPE_CHECKING:
    from mcp_types import ContentBlock

MAX_CHARS = 100_000
# Some providers reject an empty result.
_NOTHING = "(no output)"


class Media(NamedTuple):
    mime_type: str
    data: str
    """Base64."""

    @property
    def is_image(self) -> bool:
        return self.mime_type.startswith("image/")

    @property
    def url(self) -> str:
        return f"data:{self.mime_type};base64,{self.data}"


class Output(NamedTuple):
    parts: list[str | Media]
    """Never empty, and no text is blank. An error is text alone."""
    is_error: bool

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def media(self) -> list[Media]:
        return [part for part in self.parts if isinstance(part, Media)]

    def marked(self) -> Output:
        """For a provider that has no flag for errors."""
        return Output([f"Error: {self.text}"], True) if self.is_error else self


def render(result: Result, tool: Tool | None, accepted: Mapping[str, int], max_chars: int | None) -> Output:
    pieces = list(_joined(_pieces(result, accepted)))
    # Half of a skill's instructions would be followed as if they were all.
    if max_chars is not None and (result.is_error or tool is None or tool.kind != "skill"):
        pieces = _cut(pieces, max(max_chars, 0))
    return Output(pieces or [_NOTHING], result.is_error)


def _pieces(result: Result, accepted: Mapping[str, int]) -> Iterator[str | Media]:
    # As they are held: `content` would import the blocks' types, and stall the loop, for mere text.
    held = raw_content(result)
    if result.is_error:
        # Anthropic and Pydantic AI take text alone for a failure.
        yield (text := result.text)
        yield from (name for name in map(block_text, media_blocks(result)) if name not in text)
        return
    if result.structured is not None and not any(_kind(part) == "text" and block_text(part) for part in held):
        yield jsondata.readable(result.structured)
    for part in held:
        yield part if isinstance(part, str) else _media(part, accepted) or block_text(part)


def _kind(part: ContentBlock | str) -> str:
    return "text" if isinstance(part, str) else part.type


def _media(block: ContentBlock, accepted: Mapping[str, int]) -> Media | None:
    """None for what would fail the whole request: a type that is not taken, too much of it, or damaged data."""
    if block.type == "image":
        media = Media(block.mime_type.lower(), block.data)
    elif block.type == "resource":
        media = Media((block.resource.mime_type or "").lower(), getattr(block.resource, "blob", ""))
    else:
        return None
    if not 0 < len(media.data) <= accepted.get(media.mime_type, 0):
        return None
    # Some encoders break their lines.
    data = "".join(media.data.split())
    try:
        return media._replace(data=data) if binascii.a2b_base64(data, strict_mode=True) else None
    except ValueError:
        return None


def _joined(parts: Iterator[str | Media]) -> Iterator[str | Media]:
    texts: list[str] = []
    for part in (*parts, None):
        if isinstance(part, str):
            texts.append(part)
            continue
        text, texts = "\n".join(texts), []
        if text and not text.isspace():
            yield replace_surrogates(text)
        if part:
            yield part


def _cut(parts: list[str | Media], room: int) -> list[str | Media]:
    total = sum(len(part) for part in parts if isinstance(part, str))
    if total <= room:
        return parts
    mark = f"\n[Cut off: {room:,} of {total:,} characters are shown. Ask for less to see the rest.]"
    kept: list[str | Media] = []
    for part in parts:
        if isinstance(part, Media):
            kept.append(part)
        elif room >= 0:
            kept.append(part if len(part) <= room else part[:room] + mark)
            room -= len(part)
    return kept
