"""A result as a model gets it: text, and the media that its provider accepts."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from skillrack.model.result import Result, block_text, media_blocks, raw_content
from skillrack.model.structured import additional_text, media_labels, replace_media_data
from skillrack.support import limits
from skillrack.support.media import decode_base64, detect_media_type, image_size, scale_down
from skillrack.support.text import replace_surrogates

if TYPE_CHECKING:
    from mcp_types import ContentBlock

# Providers reject a request with more, and a result stays in every later request of its conversation.
_MAX_MEDIA_BLOCKS = 100
_MAX_MEDIA_CHARS = 20 * limits.MIB
# Anthropic takes 8,000 pixels a side only in a request with up to 20 images, and those of the history count.
_MAX_SCALED_SIDE = 2000
_MAX_SCALED_BYTES = 5 * limits.MIB // 4 * 3
# A small file can hold an image that takes gigabytes and seconds to decode, so these limit what is scaled down.
_MAX_IMAGE_PIXELS = 64_000_000
_MAX_RESULT_PIXELS = 400_000_000

IMAGES = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp"})
IMAGES_AND_PDF = IMAGES | {"application/pdf"}


class Media(NamedTuple):
    """An image or a PDF in an Output."""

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
    """The answer to a model's call."""

    parts: list[str | Media]
    """Text and media in their order. It is never empty, and no text is blank. An error has only text."""
    is_error: bool

    @classmethod
    def error(cls, message: str) -> Output:
        """Return the answer to a call that did not run."""
        return cls([message], is_error=True)

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def media(self) -> list[Media]:
        return [part for part in self.parts if isinstance(part, Media)]

    def with_error_prefix(self) -> Output:
        """Return an error with "Error: " before its text, for an API that has no flag for errors."""
        return Output.error(f"Error: {self.text}") if self.is_error else self


def render(result: Result, media_types: frozenset[str], scales_images: bool) -> Output:
    """Return the output for a provider that accepts `media_types`, perhaps with images scaled to Anthropic's limits."""
    content = raw_content(result)
    parts: list[str | Media]
    if result.is_error:
        # An error has only text, since Anthropic and Pydantic AI accept nothing else for a failure.
        text = result.text
        labels = map(block_text, media_blocks(result)[:_MAX_MEDIA_BLOCKS])
        parts = [text, *(label for label in labels if label not in text)]
    else:
        parts = list(_parts(content, media_types, scales_images))
        if added := additional_text(result.structured, content):
            parts.append(added)
    # Providers reject a blank text and an empty result.
    return Output(_join_texts(parts, result) or ["(no output)"], result.is_error)


def _parts(content: Iterable[ContentBlock | str], types: frozenset[str], scales_images: bool) -> Iterator[str | Media]:
    """Yield a label for anything that would fail the whole request: another type, or large or damaged data."""
    blocks_left = _MAX_MEDIA_BLOCKS
    chars_left = _MAX_MEDIA_CHARS
    pixels_left = _MAX_RESULT_PIXELS
    for part in content:
        data = getattr(part, "data", "") or getattr(getattr(part, "resource", None), "blob", "")
        # Providers compare the declared type with the bytes, so the block's own label is not used.
        mime_type = detect_media_type(data) if blocks_left and 0 < len(data) <= chars_left else None
        decoded = decode_base64(data) if mime_type in types else b""
        width, height = image_size(decoded) or (0, 0)
        note = ""
        is_large = max(width, height) > _MAX_SCALED_SIDE or len(decoded) > _MAX_SCALED_BYTES
        if scales_images and mime_type in IMAGES and is_large:
            if 0 < width * height <= min(pixels_left, _MAX_IMAGE_PIXELS):
                pixels_left -= width * height
                decoded, note = _scaled(decoded, factor=max(width, height) / _MAX_SCALED_SIDE)
            else:
                decoded = b""
        data = base64.b64encode(decoded).decode()
        # Scaling may have changed the type.
        if 0 < len(data) <= chars_left and (mime_type := detect_media_type(data)):
            blocks_left -= 1
            chars_left -= len(data)
            yield Media(mime_type, data)
        else:
            yield block_text(part)
        if note:
            yield note


def _scaled(image: bytes, factor: float) -> tuple[bytes, str]:
    """Return the smaller image, or b"" if there is none, and a note for the model."""
    try:
        smaller = scale_down(image, _MAX_SCALED_SIDE, _MAX_SCALED_BYTES)
    except ModuleNotFoundError:
        return b"", '[The image is too large to show. Scaling it down needs skillrack\'s extra "images".]'
    except Exception:  # Pillow raises many kinds of error for a damaged file.
        return b"", ""
    # A model that clicks on what it sees needs the scale.
    note = f"[The image is scaled down. Multiply its coordinates by {factor:.4g}.]" if factor > 1 else ""
    return (smaller, note) if len(smaller) <= _MAX_SCALED_BYTES else (b"", "")


def _join_texts(parts: list[str | Media], result: Result) -> list[str | Media]:
    """Join adjacent texts and drop blank ones."""
    all_text = "\n".join(part for part in parts if isinstance(part, str))
    labels = media_labels(result.structured, raw_content(result), all_text)
    joined: list[str | Media] = []
    for is_text, group in groupby(parts, key=lambda part: isinstance(part, str)):
        if not is_text:
            joined += group
        elif (text := "\n".join(map(str, group))) and not text.isspace():
            joined.append(replace_surrogates(replace_media_data(text, labels)))
    return joined
