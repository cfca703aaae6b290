"""`Toolset`: lists a view's tools for a model and runs the model's calls. Every adapter is built on it."""

from collections.abc import Collection, Coroutine, Hashable
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice
from typing import Any, TypeVar

from skillrack.core.checkpoint.parse import Arguments, parse_arguments, parse_name
from skillrack.core.checkpoint.pipeline import CallPipeline
from skillrack.core.results import store_and_preview
from skillrack.hosts import stop_reasons
from skillrack.hosts.call_order import TOO_MANY_CALLS, CallOrder
from skillrack.hosts.output import Output, render
from skillrack.hosts.rules import ANY_PROVIDER, ListedTool
from skillrack.model.call import ApprovalRequest
from skillrack.model.result import raw_content
from skillrack.model.tool import READ_RESULT, Tool
from skillrack.view import View, run_sync, scope_of, target_tool

T = TypeVar("T")

MAX_CHARS = 30_000

# Several toolsets of one agent get the same `run_id`, and their writes must not overlap either.
_SHARED_ORDER = CallOrder()


class Toolset:
    """A view's tools for an agent framework. It follows reloads, and is cheap enough to make for each run.

    Args:
        view: An open registry, or a view of one.
        max_chars: A longer result is stored, and the model gets a preview; None for no limit.
        media: With False, a label replaces each image, for a framework that takes only text.
    """

    AFTER_PAUSED_CALL = (
        "The call was not run: an earlier call of the same reply had to wait for approval, and this one must not run "
        "before it. Send this call again if it is still needed."
    )
    """The answer to a call that `may_write`, in a framework that would run it before an earlier call that pauses."""

    def __init__(self, view: View, *, max_chars: int | None = MAX_CHARS, media: bool = True) -> None:
        self._view = view
        self._max_chars = max_chars
        self._accepts_media = media
        self._rules = ANY_PROVIDER
        self._never_cut: Collection[str] = ()
        self._own_order = CallOrder()
        self._reader_name: str | None = None
        self._reader_aliases: set[str] = set()

    def tools(self, *, taken: Collection[str] = (), index: int = 0) -> list[Tool]:
        """Return the tools to offer a model, with `read_result`. Each `input_schema` is a fresh, repaired copy.

        Args:
            taken: The names of the agent's other tools. If one is `read_result`, ours is listed as `read_result_2`.
            index: How many toolsets of the same agent come before this one. Each lists its reader under another name.
        """
        return [
            replace(each.original, name=each.name, description=each.description, input_schema=each.input_schema())
            for each in self._listing(taken, index)
        ]

    def has(self, name: str) -> bool:
        """Return whether a call of this name would reach one of the view's tools."""
        view, name = self._route(name)
        return view.get(name) is not None

    def may_write(self, name: str, arguments: Arguments) -> bool:
        """Return whether a call is not read-only, and so runs alone. For `call_tool`, the inner tool decides."""
        tool = target_tool(*self._route(name), arguments)
        return tool is None or not tool.read_only

    async def approval(self, name: str, arguments: Arguments) -> ApprovalRequest | None:
        """Return the request to show to a person, or None if the call needs no approval. No tool runs."""
        view, name = self._route(name)
        return await view.check(name, arguments)

    async def run(
        self,
        name: str,
        arguments: Arguments,
        *,
        approved: str | None = None,
        run_id: Hashable = None,
        call_id: str | None = None,
    ) -> Output:
        """Run a model's call. Concurrent calls that are not read-only run one at a time, in the order of arrival.

        Args:
            name: The tool's name, as `tools` lists it.
            arguments: A mapping, or JSON text as a model sent it.
            approved: The `digest` of an ApprovalRequest that a person has approved. Otherwise the approver is asked.
            run_id: Identifies the run in this process. Calls of one run share an order, also across toolsets.
            call_id: The id under which `expect` has reserved the call's place.

        Returns:
            What the model should read. Every failure that a model or a server can cause is in it, and is not raised.
        """
        view, name = self._route(name)
        scope = scope_of(view)
        pipeline = CallPipeline(scope, name, arguments, approved=approved)
        found = scope.find(pipeline.name)
        read_only = found is not None and found.tool.read_only
        async with self._order(run_id).turn(run_id, call_id, read_only=read_only) as may_run:
            if not may_run:
                return Output.error(TOO_MANY_CALLS)
            result = await pipeline.run()
        # A server decides how much data and how many blocks there are, so going through them must not block the loop.
        content = raw_content(result)
        is_simple = result.structured is None and len(content) <= 1 and all(isinstance(part, str) for part in content)
        media_types = self._rules.media_types if self._accepts_media else frozenset()
        to_output = partial(render, result, media_types, self._rules.scales_images)
        output = to_output() if is_simple else await scope.state.runner.threads.run(to_output)
        if self._max_chars is None or name in self._never_cut or len(text := output.text) <= self._max_chars:
            return output
        preview = await store_and_preview(scope, pipeline.name, result, text, self._max_chars, self._reader_name)
        return output if preview is None else Output([preview, *output.media], output.is_error)

    def expect(self, call_id: str, *, run_id: Hashable = None) -> None:
        """Reserve a call's place in the order, for a framework that may start a reply's calls out of order.

        Later calls wait up to two seconds for it to reach `run`.
        """
        self._order(run_id).expect(run_id, call_id)

    def skip(self, call_id: str, *, run_id: Hashable = None) -> None:
        """Give up the place of an expected call that will not reach `run`."""
        self._order(run_id).skip(run_id, call_id)

    def block_on(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Return the result of a coroutine, such as `run(...)`, to code that is not async."""
        return run_sync(self._view, coroutine, "the framework's async API")

    @staticmethod
    def reason_not_to_run(*reasons: object, is_last: bool) -> str | None:
        """Return a message for the model if a call must not run because its reply was refused, filtered or cut off.

        Args:
            reasons: The reply's stop reasons, in any provider's words. Empty and unknown ones are ignored.
            is_last: Whether nothing follows the call in the reply.
        """
        return stop_reasons.reason_not_to_run(*reasons, is_last=is_last, allow_unknown=True)

    def parse_name(self, name: str) -> str:
        """Return a call's name as `run` reads it, without what a chat template has left in it."""
        return parse_name(scope_of(self._view), name)

    @staticmethod
    def parse_arguments(arguments: Arguments) -> dict[str, Any]:
        """Return a call's arguments as a dict, as `run` reads them. Raises ToolError with a message for the model."""
        return parse_arguments(arguments)

    def _listing(self, taken: Collection[str] = (), index: int = 0) -> list[ListedTool]:
        scope = scope_of(self._view)
        reader = kept.reader if (kept := scope.kept_listing()) else scope.reader()
        if reader is None or self._max_chars is None:
            return self._rules.list_tools(self._view)
        aliases = (f"{READ_RESULT.name}_{number}" for number in count(2))
        names = chain([reader.name], (name for name in aliases if self._view.get(name) is None))
        self._reader_name = name = next(islice((name for name in names if name not in taken), index, None))
        if name != reader.name:
            self._reader_aliases.add(name)
        return self._rules.list_tools(self._view, reader, name)

    def _order(self, run_id: Hashable) -> CallOrder:
        return self._own_order if run_id is None else _SHARED_ORDER

    def _route(self, name: str) -> tuple[View, str]:
        """The view and the name under which the call of a listed name runs."""
        name = self.parse_name(name)
        if name in self._reader_aliases and self._view.get(name) is None and (reader := scope_of(self._view).reader()):
            name = reader.name
        return self._rules.route(self._view, name)
