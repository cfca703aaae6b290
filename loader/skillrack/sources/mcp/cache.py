"""What servers have listed, on disk, so that a registry can list it without starting anything.

A file is named by a hash of its server's entry and holds definitions only. A damaged file is a miss. The
definitions were checked by this version before they were written, so they are not checked again.
"""

import json
import time
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from skillrack.sources.config.spec import ServerSpec
from skillrack.sources.mcp.definitions import Listed
from skillrack.support import jsondata, limits
from skillrack.support.files import read_bounded, write_private
from skillrack.support.user_folders import user_cache_folder
from skillrack.support.version import __version__

_FRESH_SECONDS = 24 * 3600


def _path(spec: ServerSpec) -> Path:
    return user_cache_folder() / "tools" / f"{spec.launch_digest}.json"


def _header(rest: bytes) -> str:
    """Return the start of an intact file that continues with `rest`."""
    return f'{{"version":"{__version__}","digest":"{sha256(rest).hexdigest()}","listed":'


def read(spec: ServerSpec) -> Listed | None:
    """Return what the server has listed within the last day, or None. Blocks."""
    try:
        raw, state = read_bounded(_path(spec), limits.MESSAGE_BYTES)
    except OSError:
        return None
    start = len(_header(b""))
    if abs(time.time() - state.st_mtime) > _FRESH_SECONDS or raw[:start] != _header(raw[start:]).encode():
        return None
    return Listed(**json.loads(raw)["listed"])


def write(spec: ServerSpec, listed: Listed) -> None:
    """Replace what the cache has for the server. Blocks."""
    # If the cache cannot be written, the only cost is that the next opening starts the server.
    with suppress(OSError):
        path = _path(spec)
        is_new = not path.exists()
        rest = jsondata.compact(vars(listed)) + "}"
        text = _header(rest.encode()) + rest
        if len(text.encode()) > limits.MESSAGE_BYTES:
            # `read` would refuse this file, and must not find an older list in its place.
            path.unlink(missing_ok=True)
            return
        write_private(path, text)
        # Every edit to an entry leaves a file behind, so expired files are removed when a new one is written.
        for other in path.parent.iterdir() if is_new else ():
            if time.time() - other.stat().st_mtime > _FRESH_SECONDS:
                other.unlink()
