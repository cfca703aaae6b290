"""Servers' tool definitions on disk, so that a registry can list them without starting anything.

A file is named by a hash of its server's entry and holds definitions only. Anything amiss with it is a miss.
"""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from skillrack.model import jsondata, limits
from skillrack.runtime.files import read_bounded, write_private

_FRESH_SECONDS = 24 * 3600


def _path(key: str) -> Path:
    return user_cache_path("skillrack", appauthor=False) / "tools" / f"{key}.json"


def read(key: str) -> list[Any] | None:
    try:
        raw, state = read_bounded(_path(key), limits.MESSAGE_BYTES)
        stored = json.loads(raw)
        intact = isinstance(stored["tools"], list) and stored["digest"] == jsondata.digest(stored["tools"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    return stored["tools"] if intact and abs(time.time() - state.st_mtime) < _FRESH_SECONDS else None


def write(key: str, tools: list[Any]) -> None:
    # A home folder that cannot be written to only costs the next start its head start.
    with suppress(OSError):
        path = _path(key)
        is_new = not path.exists()
        write_private(path, jsondata.compact({"digest": jsondata.digest(tools), "tools": tools}))
        # Every edit to an entry leaves a file behind.
        for other in path.parent.iterdir() if is_new else ():
            if time.time() - other.stat().st_mtime > _FRESH_SECONDS:
                other.unlink()
