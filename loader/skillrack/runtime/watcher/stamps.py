"""Telling from `stat` whether a file has changed, and whether its writer may still be at work."""

import os
import time

Stamp = tuple[int, ...]

ABSENT: Stamp = ()
UNSURE: Stamp = (-1,)
"""Equal to no file's stamp, so the file is looked at again."""

# A second write within one tick of the file system's clock can leave `stat` as it was.
_FINE_TICK, _COARSE_TICK = 0.02, 2.0


def stamp(state: os.stat_result) -> Stamp:
    return state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns


def current(path: str) -> Stamp:
    try:
        return stamp(os.stat(path))
    except OSError:
        return ABSENT


def to_keep(seen: Stamp) -> Stamp:
    """The stamp to remember of a file that is being read now."""
    tick = _FINE_TICK if seen and seen[3] % 1_000_000_000 else _COARSE_TICK
    return UNSURE if is_younger(seen, tick) else seen


def is_younger(seen: Stamp, seconds: float) -> bool:
    # Either way round, as a network share's clock may be ahead of ours.
    return bool(seen) and abs(time.time() - max(seen[2:]) / 1e9) < seconds
