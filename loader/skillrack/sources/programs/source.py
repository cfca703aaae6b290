"""Publishes `run_code`, and owns Monty's worker processes. Nothing is imported or started before the first program."""

from __future__ import annotations

import asyncio
import atexit
import sys
import threading
import time
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from skillrack.core.checkpoint.execute import Execution
from skillrack.core.search.compact import RUN_CODE
from skillrack.model.binding import BuiltinPart, Invocation, Source, ToolBinding
from skillrack.model.context import UserKey, user_key
from skillrack.model.result import Result
from skillrack.model.tool import builtin_tool
from skillrack.sources.base import SourceContext
from skillrack.sources.programs import limits
from skillrack.support.errors import ToolError, closed_error
from skillrack.support.limits import MAX_CALL_SECONDS, format_size
from skillrack.support.loop import run_on

if TYPE_CHECKING:
    from pydantic_monty import AsyncMonty

    from skillrack.sources.programs.program import Program

# The wait at exit is limited, because another library's native thread may never leave Python code.
_EXIT_WAIT_SECONDS = 1.0

_DESCRIPTION = f"""\
Run a Python program that calls tools, to filter, join or loop over their results. You get only what it prints and \
the value of its last expression.
Call a tool as `await tool_name(key=value)` or `await call_tool("tool-name", {{"key": value}})`. A call returns the \
tool's data, or else its text (parsed if it is JSON), and raises RuntimeError if it fails. asyncio.gather runs \
read-only calls concurrently.
This is a subset of Python: no files, network, yield, del, property, custom exceptions, gather(return_exceptions=) \
or run_code. You can import asyncio, base64, collections, csv, datetime, functools, itertools, json, math, re and \
statistics. Variables are not kept between programs. \
Limits: {limits.MAX_SECONDS} s, {format_size(limits.MAX_MEMORY)}, {limits.MAX_CALLS} calls."""


class ProgramSource(Source):
    def __init__(self, context: SourceContext) -> None:
        self._context = context
        code = {"type": "string", "maxLength": limits.MAX_CODE_CHARS}
        tool = builtin_tool(RUN_CODE.name, _DESCRIPTION, {"code": code}, ["code"])
        part = BuiltinPart(is_meta_tool=True, exempt_from_tiers=True, only_in="code")
        # Each inner call has its own timeout, and a person may take minutes to approve one.
        self._binding = ToolBinding(tool, self._run, timeout=MAX_CALL_SECONDS, yields_name=True, builtin=part)
        self._pool: AsyncMonty | None = None
        self._pool_lock = asyncio.Lock()
        self._resources = AsyncExitStack()
        self._programs: dict[Program, UserKey] = {}
        """The user of each running program."""
        self._closed = False

    async def load(self) -> None:
        self._context.writer.update([self._binding])

    async def aclose(self) -> None:
        self._closed = True
        for program in list(self._programs):
            program.interrupt(closed_error())
        async with self._pool_lock:
            await self._resources.aclose()

    async def _run(self, invocation: Invocation) -> Result:
        from skillrack.sources.programs.program import Program

        assert isinstance(invocation, Execution)
        pool = self._pool or await run_on(self._context.runner.loop, self._open_pool())
        user = user_key(invocation.context)
        if any(user) and list(self._programs.values()).count(user) >= limits.MAX_PROGRAMS_PER_USER:
            message = f"The program was not run: the limit of {limits.MAX_PROGRAMS_PER_USER} for each user is reached."
            raise ToolError("unavailable", message, hint="Retry when one of your programs has ended.")
        program = Program(invocation)
        self._programs[program] = user
        try:
            if self._closed:
                raise closed_error()
            return await program.run(pool)
        finally:
            del self._programs[program]

    async def _open_pool(self) -> AsyncMonty:
        from pydantic_monty import AsyncMonty

        async with self._pool_lock:
            if self._closed:
                raise closed_error()
            if self._pool is None:
                atexit.unregister(_wait_for_native_threads)
                atexit.register(_wait_for_native_threads)
                pool = AsyncMonty(
                    min_processes=0, max_processes=limits.MAX_WORKERS, checkout_timeout=limits.WORKER_WAIT_SECONDS
                )
                self._pool = await self._resources.enter_async_context(pool)
            return self._pool


def _wait_for_native_threads() -> None:
    """Python aborts if it shuts down while one of Monty's threads is waking the loop, and Monty cannot join them."""
    deadline = time.monotonic() + _EXIT_WAIT_SECONDS
    while time.monotonic() < deadline and sys._current_frames().keys() - {each.ident for each in threading.enumerate()}:
        time.sleep(0.001)
