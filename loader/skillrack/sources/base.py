"""What a registry needs of a source of tools, and what it gives one."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from skillrack.runtime.loop import LoopRunner
from skillrack.runtime.watcher.watcher import WatchTarget
from skillrack.types.binding import CatalogWriter


class SourceContext(NamedTuple):
    writer: CatalogWriter
    runner: LoopRunner
    watch: Callable[[WatchTarget], None]
    """Has a target refreshed when its files change. It does nothing in a registry with `watch=False`."""


class Source(Protocol):
    """Publishes tools to a catalog, at any time until it is closed. Its methods run on the registry's loop."""

    async def load(self) -> None:
        """Read everything and publish what has changed. Called at opening, and again at each `reload()`."""

    async def wait_ready(self) -> None:
        """Wait for what `load` left running in the background. Called once every source has loaded."""
        return

    async def aclose(self) -> None:
        """Release all processes, connections and tasks."""
