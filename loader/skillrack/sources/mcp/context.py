"""What the servers of one registry share."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from skillrack.runtime.loop import LoopRunner
from skillrack.sources.mcp.questions import Ask
from skillrack.types.binding import CatalogWriter

T = TypeVar("T")


class ServerContext:
    def __init__(self, writer: CatalogWriter, runner: LoopRunner, ask: Ask | None) -> None:
        self.writer, self.runner, self.ask = writer, runner, ask
        self.spawning = asyncio.Lock()
        """A spawn blocks the loop for milliseconds. One at a time, the loop turns between them, and no time is lost."""
        # More threads would only take turns at the interpreter, ahead of the loop. With one, a huge list holds up all.
        self._computing = asyncio.Semaphore(2)

    async def compute(self, function: Callable[..., T], *args: Any) -> T:
        async with self._computing:
            return await self.runner.threads.run(function, *args)
