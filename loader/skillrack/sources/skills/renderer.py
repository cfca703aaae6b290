"""A few child processes that render Jinja, kept warm, and killed when a template runs away."""

import asyncio
import json
import os
import sys
from typing import Any

from skillrack.runtime.process import ChildProcess, minimal_environment
from skillrack.runtime.threads import resolve_future
from skillrack.types import limits

# A runaway template takes one of them for two seconds, and the others go on.
_PROCESSES = 4
_START_SECONDS = 30
_PROGRAM = "from skillrack.sources.skills.jinja import serve; serve()"


class RenderError(Exception):
    pass


class _Process(ChildProcess):
    def __init__(self) -> None:
        super().__init__()
        self._buffer = bytearray()
        self.answer: asyncio.Future[None] = self.loop.create_future()

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        if fd == 1 and isinstance(data, bytes):
            self._buffer += data
            if data.endswith(b"\n"):
                resolve_future(self.answer, None)

    async def read(self, seconds: float) -> Any:
        await asyncio.wait([self.answer, self.exited], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if not self.answer.done():
            late = f"it took longer than the limit of {seconds:g} s"
            raise RenderError(f"its process ended: {self.how_it_ended()}" if self.exited.done() else late)
        line, self._buffer, self.answer = self._buffer, bytearray(), self.loop.create_future()
        return json.loads(line)


class Renderer:
    """Used on the home loop only."""

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(_PROCESSES)
        self._idle: list[_Process] = []
        self._all: set[_Process] = set()

    async def render(self, source: str, values: dict[str, Any], absent: list[str]) -> str:
        async with self._slots:
            process = await self._take()
            try:
                process.stdin.write(json.dumps({"source": source, "values": values, "absent": absent}).encode() + b"\n")
                answer = await process.read(limits.RENDER_SECONDS)
            except BaseException:
                await self._end(process)
                raise
            self._idle.append(process)
        if "error" in answer:
            raise RenderError(answer["error"])
        return str(answer["text"])

    async def close(self) -> None:
        await asyncio.gather(*map(self._end, tuple(self._all)))

    async def _take(self) -> _Process:
        while self._idle:
            process = self._idle.pop()
            if not process.exited.done():
                return process
            await self._end(process)
        process = _Process()
        self._all.add(process)
        # The host may have found its packages by a path of its own. -P keeps the working folder off it.
        env = minimal_environment() | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
        try:
            await process.spawn([sys.executable, "-P", "-c", _PROGRAM], env)
            await process.read(_START_SECONDS)
        except BaseException:
            await self._end(process)
            raise
        return process

    async def _end(self, process: _Process) -> None:
        self._all.discard(process)
        await process.stop(gently=False)
