"""`skillrack watch`: a line for each change in a registry."""

import asyncio
import os
import time
from collections import deque
from dataclasses import asdict, replace
from typing import Any

from skillrack.cli import logs, output, tool_display
from skillrack.cli.options import SKILLS, JsonFlag, Setup
from skillrack.cli.output import Span, Style
from skillrack.cli.serving import stop_signal
from skillrack.model.events import CatalogChanged, Event, ServerStateChanged
from skillrack.registry import Registry
from skillrack.support.errors import Diagnostic
from skillrack.view import View

# The interval is short enough that a save appears to show at once.
_POLL_SECONDS = 0.1
_PENDING_HINT = "If the edit is yours, start this command again."
_STYLES: dict[str, Style] = {"added": "green", "mended": "green", "changed": "yellow", "removed": "red"}
_STYLES.update(logs.STYLES.items())


async def watch(setup: Setup, as_json: JsonFlag = False) -> None:
    """Print changes and problems as files are saved.

    It prints a line for each event: ready, added, changed, removed, server, policy, error, warning, info, and mended
    when a problem is fixed.

    A config edit that starts or permits something waits until you run the command again, or applies at once under
    --tier full. A --module is not reloaded.

    Examples:
      skillrack watch
      skillrack watch | tee changes.log

    With --json:
      One object on each line, with time and event.
    """
    setup.require_sources()
    with logs.filter_diagnostics(lambda _: False):
        async with setup.open(watch=True, skills=setup.skills or [SKILLS, *setup.skill_folders]) as (registry, view):
            printer = _ChangePrinter(registry, view, None if setup.skills else SKILLS, as_json=as_json)
            # Handling SIGTERM lets the block end, which stops the servers.
            stop = stop_signal()
            printer.print_changes()
            tools = view.tools()
            printer.print("ready", tool_display.summarize_tools(tools), tools=sorted(tool.name for tool in tools))
            while not stop.done():
                await asyncio.sleep(_POLL_SECONDS)
                printer.print_changes()


class _ChangePrinter:
    """Prints what changes in a registry. `optional_folder` is watched in case it is created, and may be missing."""

    def __init__(self, registry: Registry, view: View, optional_folder: str | None, *, as_json: bool) -> None:
        self._registry = registry
        self._view = view
        self._as_json = as_json
        self._ignored = ("skills_folder_missing", optional_folder and os.path.abspath(optional_folder))
        self._diagnostics: list[Diagnostic] = []
        self._problems: dict[Diagnostic, None] = {}
        self._names = {tool.name for tool in view.tools()}
        self._events: deque[Event] = deque(ServerStateChanged(id, s.state) for id, s in registry.servers().items())
        registry.subscribe(self._events.append)

    def print_changes(self) -> None:
        """Print what has changed since the last call."""
        while self._events:
            self._print_event(self._events.popleft())
        # Diagnostics have no events, so they are compared with those of the last call.
        if (diagnostics := self._registry.diagnostics()) == self._diagnostics:
            return
        self._diagnostics = diagnostics
        before = self._problems
        unique = filter(logs.duplicate_filter(), diagnostics)
        self._problems = dict.fromkeys(each for each in unique if (each.code, each.source) != self._ignored)
        for each in before:
            if each not in self._problems:
                self._print_problem("mended", replace(each, hint=None))
        for each in self._problems:
            if each not in before:
                hint = _PENDING_HINT if each.code == "config_pending" else each.hint
                self._print_problem(each.severity, replace(each, hint=hint))

    def print(self, event: str, text: str, **data: Any) -> None:
        """Print one of the documented events: `text` for a person, or `data` for `--json`."""
        if self._as_json:
            output.out_json({"time": time.time(), "event": event, **data}, one_line=True)
        else:
            label: Span = (f"{event:<8}", _STYLES.get(event, "cyan"))
            output.out((time.strftime("%H:%M:%S "), "dim"), label, " ".join(text.split()))

    def _print_event(self, event: Event) -> None:
        if isinstance(event, ServerStateChanged):
            self.print("server", f"{event.server} {event.state}", server=event.server, state=event.state)
        elif isinstance(event, CatalogChanged):
            if event == CatalogChanged():
                self.print("policy", "changed")
            # The view's tools are compared, because a policy also changes them and the event does not say how.
            before = self._names
            self._names = {tool.name for tool in self._view.tools()}
            kept = before & self._names & set(event.changed)
            for what, names in (("added", self._names - before), ("changed", kept), ("removed", before - self._names)):
                for name in sorted(names):
                    self.print(what, name, tool=name)

    def _print_problem(self, event: str, problem: Diagnostic) -> None:
        text = f"{logs.display_path(problem.place)}: {problem.message} [{problem.code}] {problem.hint or ''}"
        self.print(event, text, diagnostic=asdict(problem))
