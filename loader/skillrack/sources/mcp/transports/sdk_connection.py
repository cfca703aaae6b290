"""A task of its own for each of the SDK's connections.

They must be entered and left by one task, and they cancel that task when they fail. No task that has other work can
host one.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from skillrack.runtime.threads import resolve_future
from skillrack.sources.mcp.connection import ConnectionLostError

# For a last word to the server, and for a host's client to end its process.
_STOP_SECONDS = 5.0


class SdkConnection(ABC):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[str] = self._loop.create_future()
        self._opened: asyncio.Future[Exception | None] = self._loop.create_future()
        self._scope = anyio.CancelScope()

    @abstractmethod
    async def _run(self) -> None:
        """Open the connection, call `started`, and hold it until it ends or this is cancelled."""

    @abstractmethod
    def _explain(self, error: Exception) -> Exception:
        """What `_run` raised, as one of our own errors."""

    def started(self, value: None = None) -> None:
        resolve_future(self._opened, None)

    def lose(self, error: Exception) -> None:
        resolve_future(self._opened, error)
        resolve_future(self.closed, getattr(error, "message", str(error)).rstrip("."))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        task = self._loop.create_task(self._host())
        try:
            if error := await self._opened:
                raise error
            yield
        finally:
            self.lose(ConnectionLostError("it was stopped"))
            self._scope.cancel()
            await asyncio.wait([task], timeout=_STOP_SECONDS)

    async def _host(self) -> None:
        try:
            with self._scope:
                await self._run()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            self.lose(self._explain(error))
        finally:
            self.lose(ConnectionLostError("it closed the connection"))
