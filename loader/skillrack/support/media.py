"""Media and other files in results. The type is read from the bytes, since servers often label it wrongly."""

import binascii
import re
import string
import threading
from io import BytesIO

# Enough base64 for the longest signature, also where an encoder has broken its lines or put a blank line first.
_HEAD_CHARS = 64
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_NOT_BASE64 = bytes(range(256)).translate(None, f"{string.ascii_letters}{string.digits}+/-_=".encode())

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

# A JPEG's size is in its frame header, which follows a few segments of metadata.
_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MAX_JPEG_SEGMENTS = 1000

# A decoded image takes up to hundreds of megabytes, and a reply may have many calls.
_SCALERS = threading.Semaphore(2)


def decode_base64(data: str, ignored: bytes = b" \t\r\n") -> bytes:
    """Return b"" for damaged data. Some encoders break their lines, leave out the padding or use the URL alphabet."""
    encoded = data.encode("ascii", errors="replace").translate(_FROM_URL_SAFE, ignored).rstrip(b"=")
    try:
        return binascii.a2b_base64(encoded + b"=" * (-len(encoded) % 4), strict_mode=True)
    except ValueError:
        return b""


def detect_media_type(data: str) -> str | None:
    """Return the type of base64 `data`, such as "image/png". Only its start is read.

    Returns:
        None if the start is not base64, or is that of no common image or audio format and of no PDF.
    """
    head = "".join(data[:_HEAD_CHARS].split())
    start = decode_base64(head[: len(head) // 4 * 4])
    return next((media_type for media_type, pattern in _PATTERNS.items() if pattern.match(start)), None)


def blob_text(blob: str) -> str:
    """Return the text of a file that came in base64 or as a data URL, or "" if it is not UTF-8."""
    try:
        # Most decoders skip stray characters, so masking must find a credential in spite of them.
        return decode_base64(blob.rpartition(",")[2], ignored=_NOT_BASE64).decode()
    except UnicodeDecodeError:
        return ""


def image_size(image: bytes) -> tuple[int, int] | None:
    """Return the width and height of a PNG, a GIF, a WebP or a JPEG; None for anything else."""

    def bits(start: int, count: int) -> int:
        return int.from_bytes(image[:32], "little") >> start & (1 << count) - 1

    if _PATTERNS["image/png"].match(image):
        return int.from_bytes(image[16:20]), int.from_bytes(image[20:24])
    if _PATTERNS["image/gif"].match(image):
        return bits(48, 16), bits(64, 16)
    if _PATTERNS["image/webp"].match(image):
        return {
            b"VP8 ": (bits(208, 14), bits(224, 14)),
            b"VP8L": (bits(168, 14) + 1, bits(182, 14) + 1),
            b"VP8X": (bits(192, 24) + 1, bits(216, 24) + 1),
        }.get(image[12:16])
    if not _PATTERNS["image/jpeg"].match(image):
        return None
    position = 2
    for _ in range(_MAX_JPEG_SEGMENTS):
        segment = image[position : position + 9]
        if len(segment) < 9 or segment[0] != 0xFF:
            break
        if segment[1] in _JPEG_FRAME_MARKERS:
            return int.from_bytes(segment[7:9]), int.from_bytes(segment[5:7])
        position += 2 + int.from_bytes(segment[2:4])
    return None


def scale_down(data: bytes, max_side: int, max_bytes: int) -> bytes:
    """Return an image, or its first frame, within `max_side` pixels. It is a PNG, unless that passes `max_bytes`.

    A JPEG stays a JPEG. This blocks, and the caller must first check the pixels that `image_size` gives.

    Raises:
        ModuleNotFoundError: Pillow is not installed.
        Exception: The image is damaged.
    """
    from PIL import Image, ImageOps

    with _SCALERS, Image.open(BytesIO(data), formats=("PNG", "JPEG", "GIF", "WEBP")) as original:
        if original.size != image_size(data):
            raise ValueError("The image's headers disagree on its size.")
        # Pillow's own conversion of 16-bit grey clips the values, which makes nearly every pixel white.
        image = original.point(lambda grey: grey / 257) if original.mode == "I;16" else original
        # Pillow would scale an image with a palette by dropping pixels, which makes text unreadable.
        image = image if image.mode in ("L", "RGB") else image.convert("RGBA")
        image.thumbnail((max_side, max_side))
        ImageOps.exif_transpose(image, in_place=True)
        if not _PATTERNS["image/jpeg"].match(data):
            image.save(png := BytesIO(), "PNG", compress_level=3)
            if png.tell() <= max_bytes:
                return png.getvalue()
        opaque = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        opaque.convert("RGB").save(jpeg := BytesIO(), "JPEG", quality=85)
        return jpeg.getvalue()
