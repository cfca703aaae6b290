"""A program's tool calls: their order, the record of which have run, and the values that they take and give.

As in the adapters, adjacent read-only calls run concurrently and any other call runs alone. A call starts only while
the program waits with every earlier result delivered, so nothing new starts after a failure that ends the program.
"""

import asyncio
import re
from collections import deque
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from pydantic_monty import MontyClassProxy

from skillrack.core.checkpoint.pipeline import CallPipeline
from skillrack.core.scope import Scope
from skillrack.model.result import Result
from skillrack.sources.programs.limits import ITEM_BYTES, MAX_CALLS, MAX_ITEMS, MAX_RUNNING_CALLS, MAX_WAITING_BYTES
from skillrack.support import jsondata, limits
from skillrack.support.errors import ToolError
from skillrack.support.jsondata import NotJsonError
from skillrack.support.text import shorten

Answer = Any
"""What Monty gets for a call: a dict with its `return_value` or its `exception`."""

_NO_APPROVER_HINT = "Ask the user, or make this call outside a program."
# Monty passes a coroutine out as this text.
_COROUTINE = re.compile(r"<coroutine (external_future\(\d+\)|object \w+)>")
# Python converts at most 4,300 digits to text, which is about this many bits.
_MAX_INTEGER_BITS = 14_000


@dataclass(eq=False)
class InnerCall:
    """The record of a call. It holds neither arguments nor a result, because it is kept until the program ends."""

    id: int
    """Monty's id for the call."""
    name: str
    line: int | None
    read_only: bool
    size: int
    """The memory that its arguments take, in bytes."""
    outcome: str = "not run"

    @property
    def label(self) -> str:
        return f"{self.name} (line {self.line})" if self.line else self.name


class CallQueue:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.calls: list[InnerCall] = []
        """In the order in which the program made them."""
        self._queued: deque[tuple[InnerCall, CallPipeline]] = deque()
        self._running: dict[asyncio.Task[Answer], InnerCall] = {}
        """Also the calls that have ended, until the program gets their answers."""

    @property
    def unanswered(self) -> list[InnerCall]:
        return [*self._running.values(), *(call for call, _ in self._queued)]

    def add(self, id: int, pipeline: CallPipeline, line: int | None, size: int) -> None:
        """Raises ToolError past the limits on calls."""
        stopped = f"The program stopped at line {line}" if line else "The program stopped"
        if len(self.calls) >= MAX_CALLS:
            raise ToolError("execution", f"{stopped}: it is past the limit of {MAX_CALLS} calls.")
        if size + sum(call.size for call in self.unanswered) > MAX_WAITING_BYTES:
            limit = limits.format_size(MAX_WAITING_BYTES)
            message = f"{stopped}: the arguments of the calls that it has not awaited are past the limit of {limit}."
            raise ToolError("execution", message, hint="Await fewer calls at a time.")
        found = self._scope.find(pipeline.name)
        call = InnerCall(id, shorten(pipeline.name), line, found is not None and found.tool.read_only, size)
        self.calls.append(call)
        self._queued.append((call, pipeline))

    async def next_answer(self) -> dict[int, Answer]:
        """Return the answer of one call that has ended, by Monty's id. If none has, start those that are next.

        Raises ToolError if a call was denied or could not be approved. A program cannot catch that.
        """
        while not (ended := [task for task in self._running if task.done()]):
            while self._queued and self._may_start(self._queued[0][0]):
                call, pipeline = self._queued.popleft()
                self._running[asyncio.create_task(self._run(call, pipeline))] = call
            await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
        # Every result is read, so that a denial ends the program before it gets the answer of another call.
        answers = [task.result() for task in ended]
        return {self._running.pop(ended[0]).id: answers[0]}

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _may_start(self, call: InnerCall) -> bool:
        running = self._running.values()
        return len(running) < MAX_RUNNING_CALLS and all(call.read_only and other.read_only for other in running)

    async def _run(self, call: InnerCall, pipeline: CallPipeline) -> Answer:
        call.outcome = "cancelled" if call.read_only else "cancelled, and its outcome is unknown"
        try:
            result = await pipeline.run()
        finally:
            # Middleware may have chosen another tool.
            call.name = shorten(pipeline.name)
        error = result.error
        has_run = result.decision in ("allowed", "approved")
        call.outcome = f"{'failed' if has_run else 'not run'} ({error.code})" if error else "succeeded"
        if error and result.decision in ("denied", "approval_required"):
            # The details are left out, because the digest in them would invite a host to run the program again.
            hint = _NO_APPROVER_HINT if pipeline.approval_request else error.hint
            message = f"The program stopped at {call.label}: {error.message}"
            raise ToolError(result.decision, message, {"tool": call.name}, hint)
        return await self._scope.state.runner.threads.run(_answer, call.name, result)


def _answer(name: str, result: Result) -> Answer:
    """Monty has no custom exceptions, so a failure is a RuntimeError."""
    if result.error:
        return {"exception": RuntimeError(f"{name} failed ({result.error.code}): {result.text}")}
    if result.structured is not None:
        return {"return_value": result.structured}
    text = result.text
    if jsondata.CONTAINER_START.match(text) and jsondata.has_more_items(text, MAX_ITEMS):
        return {"exception": RuntimeError(f"{name} ran, but its result is past the limit of {MAX_ITEMS:,} items.")}
    try:
        return {"return_value": jsondata.parse(text)}
    except ValueError:
        return {"return_value": text}


def describe(calls: list[InnerCall]) -> str:
    """One line for each call, numbered in order. Calls of a loop that ended alike share a line."""
    lines = []
    first = 1
    for text, group in groupby(f"{call.label}: {call.outcome}" for call in calls):
        last = first + len(list(group)) - 1
        lines.append(f"{first}. {text}" if first == last else f"{first}-{last}. {text}")
        first = last + 1
    return "\n".join(lines)


def from_program(value: Any, *, use_repr: bool = False) -> tuple[Any, int]:
    """Return a program's value as JSON data, and its size. With `use_repr`, a part with no JSON form becomes its repr.

    Raises:
        NotJsonError: The value is too large or too deep, or has a part with no JSON form.
    """
    items = chars = 0

    # The size is counted during the copy, since a small value that holds one list many times can be huge as JSON.
    def convert(value: Any, depth: int) -> Any:
        nonlocal items, chars
        items += 1
        if items > MAX_ITEMS:
            raise NotJsonError(f"is past the limit of {MAX_ITEMS:,} items")
        if depth > limits.DATA_DEPTH:
            raise NotJsonError(jsondata.TOO_DEEP)
        if isinstance(value, MontyClassProxy):
            value = value.attributes
        if isinstance(value, dict):
            return {_as_key(convert(key, depth + 1)): convert(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset | deque):
            return [convert(item, depth + 1) for item in value]
        if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
            raise NotJsonError(jsondata.TOO_MANY_DIGITS)
        if isinstance(value, str) and _COROUTINE.fullmatch(value):
            raise NotJsonError("holds a coroutine: put `await` before the call")
        if not isinstance(value, str | int | float | None):
            value = jsondata.convert(value, repr if use_repr else None)
        chars += value.bit_length() // 3 if isinstance(value, int) else len(str(value))
        if chars > limits.MESSAGE_BYTES:
            raise NotJsonError(f"is past the limit of {limits.format_size(limits.MESSAGE_BYTES)}")
        return value

    return convert(value, 0), chars + items * ITEM_BYTES


def _as_key(key: Any) -> str:
    return key if isinstance(key, str) else jsondata.compact(key)
