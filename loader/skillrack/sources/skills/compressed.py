"""Bytes that are held for a long time and seldom read."""

import zlib


class CompressedBytes:
    """`bytes(value)` gives the data back, and it is equal to that data."""

    __slots__ = ("_compressed",)

    def __init__(self, data: bytes) -> None:
        self._compressed = zlib.compress(data, zlib.Z_BEST_SPEED)

    def __bytes__(self) -> bytes:
        return zlib.decompress(self._compressed)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, bytes | CompressedBytes) and bytes(self) == bytes(other)

    def __hash__(self) -> int:
        return hash(bytes(self))
