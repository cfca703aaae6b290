"""The whole terminal as one live picture. Only the rows that fit are ever laid out."""

import asyncio
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from skillrack.cli import listing, logs, output
from skillrack.cli.output import Line, plural
from skillrack.cli.watching.journal import Happening
from skillrack.registry import Registry
from skillrack.types.diagnostic import Diagnostic
from skillrack.view import View

_RECENT = 5


class Screen:
    def __init__(self, registry: Registry, view: View) -> None:
        self._registry, self._view = registry, view
        self._console = Console(file=output.data_stream(), no_color=not output.has_colour())
        self.live = Live(console=self._console, screen=True, auto_refresh=False)
        self._recent: deque[Happening] = deque(maxlen=_RECENT)
        self._drawn_size: tuple[int, int] | None = None

    def show(self, news: Sequence[Happening], problems: Sequence[Diagnostic]) -> None:
        size = self._console.size
        if news or size != self._drawn_size:
            self._recent += news
            self._drawn_size = size
            colour = output.has_colour()
            text = "\n".join(output.rendered(line, colour) for line in self._lines(problems, *size))
            self.live.update(Text.from_ansi(text, no_wrap=True, overflow="ellipsis"), refresh=True)

    def _lines(self, problems: Sequence[Diagnostic], width: int, height: int) -> list[Line]:
        tools, servers = self._view.tools(), list(self._registry.servers().values())
        state: output.Span = (plural(len(problems), "problem"), "yellow") if problems else ("No problems", "green")
        lines: list[Line] = [[state, f". {listing.census(tools)}."]]
        foot: list[Line] = [[], *(each.line() for each in self._recent)] if height >= 4 * _RECENT else []
        foot.append([("r reloads and applies config edits, q quits" if output.can_ask() else "Ctrl-C quits", "dim")])
        # In order of urgency: each part gets what the earlier ones leave.
        urgent = sorted(problems, key=lambda each: each.code != "config_pending")  # What the key r would approve.
        parts = (
            [line for each in urgent[:height] for line in logs.lines(each, width)],
            listing.server_table(servers[:height], width),
            listing.tool_table(self._view, tools[:height], width),
        )
        for part in filter(None, parts):
            room = height - len(lines) - len(foot) - 1
            if room > 0:
                lines += [[], *(part if len(part) <= room else [*part[: room - 1], [("… more than fits", "dim")]])]
        return [*lines, *[[]] * (height - len(lines) - len(foot)), *foot]


@contextmanager
def keys(pressed: Callable[[str], None]) -> Iterator[None]:
    """Hear single keys, unechoed, where stdin is a terminal."""
    if not output.can_ask():
        yield
        return
    import termios
    import tty

    fd, loop = sys.stdin.fileno(), asyncio.get_running_loop()
    before = termios.tcgetattr(fd)
    tty.setcbreak(fd)
    # A terminal that has gone gives nothing, for ever.
    loop.add_reader(fd, lambda: pressed(os.read(fd, 64).decode(errors="replace") or "q"))
    try:
        yield
    finally:
        loop.remove_reader(fd)
        termios.tcsetattr(fd, termios.TCSAFLUSH, before)
