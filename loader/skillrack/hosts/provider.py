"""Answering the tool calls of a model's reply, for any provider. Every call gets an answer."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from skillrack.checkpoint.arguments import Arguments
from skillrack.hosts.dialect import Definition, Dialect
from skillrack.hosts.output import MAX_CHARS, Output, render
from skillrack.view import View, run_sync, target_tool

# Not dict[str, Any]: these go into lists that each SDK types with TypedDicts of its own.
Json = Any

CUT_OFF = "{"
"""Stands for arguments that the model did not finish, so that the checkpoint refuses them as it does all such."""


class ToolCall(NamedTuple):
    id: str | None
    name: str
    arguments: Arguments


Answers = list[tuple[ToolCall, Output]]


@dataclass(frozen=True)
class Provider:
    dialect: Dialect
    declare: Callable[[list[Definition]], list[Json]]
    calls: Callable[[Any], Iterable[ToolCall]]
    messages: Callable[[Answers], list[Json]]

    def tools(self, view: View) -> list[Json]:
        """The view's tools now, for the `tools` of a request. The list is yours to change."""
        return self.declare(self.dialect.definitions(view))

    async def run(self, view: View, reply: Any, *, max_chars: int | None = MAX_CHARS) -> list[Json]:
        """Run the reply's tool calls, and give the messages that answer them; [] if it made none.

        Neighbouring read-only calls run together. Any other waits for all before it, and holds back all after it.
        """
        calls = list(self.calls(reply))
        outputs: list[Output] = []
        reads: list[ToolCall] = []
        for call in calls:
            tool = target_tool(*self.dialect.route(view, call.name), call.arguments)
            if tool is None or tool.read_only:
                reads.append(call)
                continue
            outputs += await self._together(view, reads, max_chars)
            outputs += await self._together(view, [call], max_chars)
            reads = []
        outputs += await self._together(view, reads, max_chars)
        return self._answer(calls, outputs)

    def run_sync(self, view: View, reply: Any, *, max_chars: int | None = MAX_CHARS) -> list[Json]:
        """`run`, for code that is not async."""
        try:
            return run_sync(view, self.run(view, reply, max_chars=max_chars), "`await run(...)`")
        except asyncio.CancelledError:
            calls = list(self.calls(reply))
            return self._answer(calls, [Output(["The registry is closed."], True)] * len(calls))

    async def _together(self, view: View, calls: list[ToolCall], max_chars: int | None) -> list[Output]:
        running = [answer(self.dialect, view, call.name, call.arguments, max_chars) for call in calls]
        return [await running[0]] if len(running) == 1 else await asyncio.gather(*running) if running else []

    def _answer(self, calls: list[ToolCall], outputs: list[Output]) -> list[Json]:
        return self.messages(list(zip(calls, outputs, strict=True))) if calls else []


async def answer(
    dialect: Dialect, view: View, name: str, arguments: Arguments, max_chars: int | None, approved: str | None = None
) -> Output:
    view, name = dialect.route(view, name)
    tool = target_tool(view, name, arguments)
    return render(await view.call(name, arguments, approved=approved), tool, dialect.media, max_chars)


def read(holder: Any, *names: str) -> Any:
    """The first of these fields that an SDK's object, or the dict of its JSON, has."""
    for name in names:
        value = holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
        if value is not None:
            return value
    return None


def expect_reply(reply: Any, fields: tuple[str, ...], wanted: str) -> None:
    """A stream, a coroutine or another provider's reply would otherwise pass for one that made no calls."""
    if not any(name in reply if isinstance(reply, Mapping) else hasattr(reply, name) for name in fields):
        raise TypeError(f"This {type(reply).__name__} has no {fields[0]!r}. Pass {wanted}, as an object or a dict.")
