"""Running the tool calls of a model's reply, for any provider. Every call gets an answer."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from skillrack.core.checkpoint.parse import Arguments
from skillrack.hosts import deferral
from skillrack.hosts.call_order import MAX_CALLS, TOO_MANY_CALLS
from skillrack.hosts.output import Output
from skillrack.hosts.rules import ListedTool, ProviderRules
from skillrack.hosts.toolset import MAX_CHARS, Toolset
from skillrack.view import View, run_sync

Payload = Any
"""A JSON object for a provider. It is Any, because each SDK types the lists that it goes into with TypedDicts."""


class ToolCall(NamedTuple):
    id: str | None
    name: str
    arguments: Arguments
    not_run: str | None = None
    """Why the call must not run, as a message for the model."""
    caller: Payload = None
    """What made the call, for a provider that wants it repeated in the answer."""
    is_tool_search: bool = False
    """The call is of the provider's own kind for searches."""
    loaded: Sequence[ListedTool] = ()
    """Once a search has run with deferred loading, the tools that its answer loads."""


Answers = list[tuple[ToolCall, Output]]


class _ProviderToolset(Toolset):
    def __init__(self, view: View, rules: ProviderRules, *, defers: bool = False, **options: Any) -> None:
        super().__init__(view, **options)
        self._rules = rules
        self._never_cut = (deferral.SEARCH,) if defers else ()


@dataclass(frozen=True)
class Provider:
    """One provider's adapter: its rules, and the functions that read and write its formats."""

    rules: ProviderRules
    declare: Callable[[ListedTool], Payload]
    read_calls: Callable[[Any], Iterable[ToolCall]]
    write_messages: Callable[[Answers], list[Payload]]
    model_accepts_media: Callable[[Any], bool] = lambda reply: True
    group: Callable[[list[Payload]], list[Payload]] = list
    """Nests the declarations, for a provider that needs that."""
    declare_search: Callable[[ListedTool], Payload] | None = None
    """Declares `search_tools`, for a provider that has deferred loading."""
    loads_by_name: bool = False
    """A search's answer only names tools, so each request must declare them."""

    def tools(self, view: View) -> list[Payload]:
        """List a view's tools in the provider's format. Call it for each request, so that reloads reach the model.

        Args:
            view: A registry, or a view of one.

        Returns:
            A new list for the request's `tools`, which you may change. Schemas that the provider would reject are
            repaired, and a tool that cannot be repaired is left out with a warning. It includes `read_result`.

        Raises:
            RuntimeError: The registry was never opened.
        """
        listed = _ProviderToolset(view, self.rules)._listing()
        declare_search = self.declare
        if self.declare_search and deferral.is_on(view):
            listed, declare_search = deferral.without_call_tool(listed), self.declare_search
        deferred = deferral.deferred_tools(view, self.rules, {t.name for t in listed}) if self.loads_by_name else []
        # The deferred tools come first, because a host marks the end of the cached part on the last tool.
        declared = [self.declare(tool) | {"defer_loading": True} for tool in deferred]
        declared += [declare_search(tool) if tool.name == deferral.SEARCH else self.declare(tool) for tool in listed]
        return self.group(declared)

    async def run(self, view: View, reply: Any, *, max_chars: int | None = MAX_CHARS) -> list[Payload]:
        """Run the tool calls of a model's reply.

        Adjacent read-only calls run concurrently. Any other call starts after those before it have finished, and
        finishes before those after it start. Calls of a reply that was refused, filtered or cut off do not run.

        Args:
            view: The registry or view whose tools the model was given.
            reply: The provider's complete reply, as the SDK's object or as a dict.
            max_chars: A longer result is stored, and the model gets a preview; None for no limit.

        Returns:
            The messages to append to the conversation, which answer every call, also one that failed or did not run.
            Empty if the reply has no calls.

        Raises:
            TypeError: `reply` is not a reply of this provider; for example, it is a stream or a chunk of one.
            RuntimeError: The registry was never opened.
        """
        calls = self._calls(view, reply)
        defers = self.declare_search is not None and deferral.is_on(view)
        media = self.model_accepts_media(reply)
        toolset = _ProviderToolset(view, self.rules, defers=defers, max_chars=max_chars, media=media)

        async def answer(call: ToolCall) -> tuple[ToolCall, Output]:
            output = Output.error(call.not_run) if call.not_run else await toolset.run(call.name, call.arguments)
            if defers and call.name == deferral.SEARCH:
                call = call._replace(loaded=deferral.load(view, self.rules, output, remember=self.loads_by_name))
            return call, output

        answers = await asyncio.gather(*map(answer, calls[:MAX_CALLS]))
        answers += [(call, Output.error(TOO_MANY_CALLS)) for call in calls[MAX_CALLS:]]
        return self.write_messages(answers) if answers else []

    def run_sync(self, view: View, reply: Any, *, max_chars: int | None = MAX_CHARS) -> list[Payload]:
        """Like `run`, with the same arguments and result, for code that is not async.

        Raises:
            TypeError: As for `run`.
            RuntimeError: As for `run`, and on the thread of the registry's own loop, which it would block.
        """
        try:
            return run_sync(view, self.run(view, reply, max_chars=max_chars), "`await run(...)`")
        except asyncio.CancelledError:
            answers = [(call, Output.error("The registry is closed.")) for call in self._calls(view, reply)]
            return self.write_messages(answers) if answers else []

    def _calls(self, view: View, reply: Any) -> list[ToolCall]:
        """Without deferred loading, a tool search is the host's own, and the host answers it."""
        return [call for call in self.read_calls(reply) if not call.is_tool_search or deferral.is_on(view)]


def read(holder: Any, *names: str) -> Any:
    """The first of these fields that is set in an SDK's object, or in the dict of its JSON."""
    for name in names:
        value = holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
        if value is not None:
            return value
    return None


def has_field(holder: Any, name: str) -> bool:
    return name in holder if isinstance(holder, Mapping) else hasattr(holder, name)


def require_reply(reply: Any, fields: tuple[str, ...], expected: str) -> None:
    """Raise TypeError for a stream, a coroutine or another provider's reply, which would seem to have no calls."""
    if not any(has_field(reply, name) for name in fields):
        raise TypeError(f"This {type(reply).__name__} has no {fields[0]!r}. Pass {expected}, as an object or a dict.")
