"""A live window on the registry for one channel, user or request."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar, get_args

from skillrack.core.arguments import Arguments
from skillrack.core.checkpoint import Passage
from skillrack.core.window import Window
from skillrack.model.call import ApprovalRequest, Approver, Elicit, OnProgress
from skillrack.model.context import Context
from skillrack.model.errors import ToolError
from skillrack.model.events import Event
from skillrack.model.policy import Policy
from skillrack.model.result import Result
from skillrack.model.source import Invoker
from skillrack.model.text import strings
from skillrack.model.tool import Tool

T = TypeVar("T")
_INVOKERS = get_args(Invoker)


class View:
    """The tools that one caller may use. A tool that it may not use does not exist for it."""

    def __init__(self, window: Window) -> None:
        self._window = window

    def tools(self) -> tuple[Tool, ...]:
        """What to offer a model, sorted by name. The same tuple until something changes."""
        return self._window.listed()

    def get(self, name: str) -> Tool | None:
        """A tool that this view can call, listed or not."""
        return self._window.get(name)

    def search(self, query: str, limit: int = 5) -> list[Tool]:
        """The tools that best match `query`. The first search builds the index."""
        return self._window.search(query, limit)

    async def call(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        timeout: float | None = None,
        on_progress: OnProgress | None = None,
        approved: str | None = None,
    ) -> Result:
        """Run a tool through the checkpoint. Never raises for anything that a model or a server can cause.

        `arguments` is a mapping or a model's JSON text. `approved` is the digest of a request that was approved.
        """
        return await Passage(self, self._window, name, arguments, timeout, on_progress, approved).call()

    def call_sync(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        timeout: float | None = None,
        on_progress: OnProgress | None = None,
        approved: str | None = None,
    ) -> Result:
        """`call`, for code that is not async."""
        calling = self.call(name, arguments, timeout=timeout, on_progress=on_progress, approved=approved)
        try:
            return run_sync(self, calling, "`await view.call(...)`")
        except asyncio.CancelledError:
            return Result(error=ToolError("unavailable", "The registry is closed."))

    async def check(self, name: str, arguments: Arguments = None) -> ApprovalRequest | None:
        """The approval that this call would need. None if it would run unasked, or fail before anyone is asked."""
        return await Passage(self, self._window, name, arguments).check()

    def view(
        self,
        *,
        policy: Policy | None = None,
        profile: str | None = None,
        context: Context | None = None,
        approve: Approver | None = None,
        elicit: Elicit | None = None,
        compact: bool | str | Iterable[str] | None = None,
        invoker: Invoker | None = None,
    ) -> View:
        """A view within this one. `policy` and `profile` add layers; the rest replace what would be inherited."""
        parent = self._window
        expect("policy", policy, Policy)
        expect("profile", profile, str)
        expect("context", context, Context)
        if invoker is not None and invoker not in _INVOKERS:
            raise ValueError(f'invoker is {invoker!r}. Use "model" or "user".')
        scope = parent.scope if policy is None and profile is None else parent.scope.narrowed(policy, profile)
        if profile is not None and parent.socket.hub:
            scope.rules(parent.socket.hub.rulebooks)
        if compact is None:
            pinned = parent.compact
        elif isinstance(compact, bool):
            pinned = (parent.compact or ()) if compact else None
        else:
            pinned = strings(compact)
        return View(
            Window(
                parent.socket,
                scope,
                context or parent.context,
                parent.approve if approve is None else approve,
                parent.elicit if elicit is None else elicit,
                pinned,
                invoker or parent.invoker,
            )
        )


def expect(name: str, value: object, kind: type) -> None:
    """A dict where a Policy or Context belongs would otherwise fail far from the slip, or be ignored."""
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}.")


# What adapters and the gateway need of a view, and hosts do not.


def run_sync(view: View, coroutine: Coroutine[Any, Any, T], instead: str) -> T:
    """Block until `coroutine` has run on the view's home loop. Raises CancelledError if the registry closes."""
    try:
        hub = view._window.hub
        hub.require_home()
        if hub.closed:
            raise asyncio.CancelledError
    except BaseException:
        coroutine.close()
        raise
    return hub.home.run_sync(coroutine, instead)


def target(view: View, name: str, arguments: Arguments) -> Tool | None:
    """The tool that a call would run: for call_tool, the inner one."""
    return view.get(Passage(view, view._window, name, arguments).name if name == "call_tool" else name)


def subscribe(view: View, callback: Callable[[Event], Any]) -> Callable[[], None]:
    """Hear the events of the view's registry. They name tools that the view may not see."""
    return view._window.socket.subscribers.add(callback)


def skill_files(view: View, name: str) -> dict[str, str]:
    """The files of a skill that this view may read unasked: each one's path in the skill, and on disk. Blocks."""
    skill, reader = view._window.find(name), view._window.find("read_skill_file")
    if skill is None or skill.reason or skill.entry.offer.files is None:
        return {}
    files = skill.entry.offer.files()
    # Reading them this way passes no checkpoint, so any rule on the reader keeps them back.
    is_free = reader and reader.tool.kind == "builtin" and not reader.reason and not reader.concealment
    return files if is_free else {"SKILL.md": files["SKILL.md"]}
