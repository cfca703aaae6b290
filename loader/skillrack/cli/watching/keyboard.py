"""Reads single key presses from the terminal."""

import asyncio
import os
import re
import sys
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from skillrack.cli import output

# An escape sequence is one key. Otherwise F3, which ends in "R", would approve a config edit.
_KEY = re.compile(r"\x1b(?:\[\[?[0-9;]*.|O.)|.", re.DOTALL)
_SEQUENCES = {
    "up": ("\x1b[A", "\x1bOA", "k"),
    "down": ("\x1b[B", "\x1bOB", "j"),
    "page_up": ("\x1b[5~", "b"),
    "page_down": ("\x1b[6~", " "),
    "home": ("\x1b[H", "\x1bOH", "\x1b[1~", "\x1b[7~", "g"),
    "end": ("\x1b[F", "\x1bOF", "\x1b[4~", "\x1b[8~", "G"),
    "reload": ("r", "R"),
    "quit": ("q", "Q"),
}
_ACTIONS = {sequence: action for action, sequences in _SEQUENCES.items() for sequence in sequences}


@contextmanager
def listen(on_action: Callable[[str], None]) -> Iterator[None]:
    """Call `on_action` with the action of each key that is pressed during the block, if stdin is a terminal."""
    if not output.is_interactive():
        yield
        return
    fd = sys.stdin.fileno()

    def read() -> None:
        # A terminal that was closed is always readable, and returns nothing.
        for key in _KEY.findall(os.read(fd, 4096).decode(errors="replace") or "q"):
            if key in _ACTIONS:
                on_action(_ACTIONS[key])

    loop = asyncio.get_running_loop()
    settings = termios.tcgetattr(fd)
    tty.setcbreak(fd)
    loop.add_reader(fd, read)
    try:
        yield
    finally:
        loop.remove_reader(fd)
        termios.tcsetattr(fd, termios.TCSAFLUSH, settings)
