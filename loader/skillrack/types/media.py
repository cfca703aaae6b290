"""The media type of base64 data, read from its first bytes. Servers often label it wrongly, or not at all."""

import binascii
import re

# Enough base64 for the longest signature, also where an encoder has broken its lines or put a blank line first.
_HEAD_CHARS = 64

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF.{4}WEBP",
    "image/bmp": rb"BM.{4}\0{4}",
    "image/tiff": rb"II\*\0|MM\0\*",
    "image/avif": rb".{4}ftypavi[fs]",
    "image/heic": rb".{4}ftyphei[cx]",
    "application/pdf": rb"%PDF-",
    "audio/wav": rb"RIFF.{4}WAVE",
    "audio/mpeg": rb"ID3[\x02-\x04]|\xff[\xf2\xf3\xfa\xfb]",
    "audio/ogg": rb"OggS\0",
    "audio/flac": rb"fLaC",
}
_PATTERNS = {media_type: re.compile(signature, re.DOTALL) for media_type, signature in _SIGNATURES.items()}


def detect_media_type(data: str) -> str | None:
    """Return the type of base64 `data`, such as "image/png". Only its start is read.

    Returns:
        None if the start is not base64, or is that of no common image or audio format and of no PDF.
    """
    head = "".join(data[:_HEAD_CHARS].split())
    try:
        start = binascii.a2b_base64(head[: len(head) // 4 * 4], strict_mode=True)
    except ValueError:
        return None
    return next((media_type for media_type, pattern in _PATTERNS.items() if pattern.match(start)), None)
