"""Pausing the garbage collector while many long-lived objects are created."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For a short block that never awaits, and that creates very many objects and hardly any garbage.

    The collector would visit them again and again as their number grows. That doubles the time to parse 20 MB of
    records, and slows an import by several percent.
    """
    was_enabled = gc.isenabled()
    # A thread that disabled it during another's pause could otherwise leave it disabled for good.
    if was_enabled:
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
