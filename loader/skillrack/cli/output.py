"""All that the commands print passes here, so that no text of a skill or server is obeyed by a terminal."""

import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal, TextIO

import typer

from skillrack.model.text import printable

Style = Literal["", "bold", "dim", "red", "green", "yellow", "blue", "magenta", "cyan"]
Span = str | tuple[str, Style]
Line = Sequence[Span]

# All controls but tab and line endings. What is piped often reaches a terminal later.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")

# Kept, as `sys.stdout` is pointed at stderr while a user's own code runs.
_stdout = sys.stdout


def prepare() -> None:
    if isinstance(_stdout, io.TextIOWrapper):
        _stdout.reconfigure(errors="backslashreplace")


def on_terminal() -> bool:
    return _stdout.isatty()


def can_ask() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def width() -> int | None:
    """The columns of stdout, or None where it is not a terminal."""
    return max(typer.get_terminal_size().columns, 20) if on_terminal() else None


def out(*spans: Span) -> None:
    """One line of data, on stdout."""
    _write(_stdout, [spans])


def out_lines(lines: Iterable[Line]) -> None:
    _write(_stdout, lines)


def out_text(text: str) -> None:
    """A tool's own text. In a pipe only control characters are spelt out; `--json` keeps those too."""
    if on_terminal():
        text = printable(text.replace("\r\n", "\n"))
    else:
        text = _CONTROLS.sub(lambda found: printable(found[0]), text)
    _send(_stdout, text if not text or text.endswith("\n") else text + "\n")


def out_json(data: Any, *, one_line: bool = False) -> None:
    """In ASCII, which is the same data in every encoding and holds nothing that a terminal obeys."""
    _send(_stdout, json.dumps(data, indent=None if one_line or not on_terminal() else 2) + "\n")


def say(*spans: Span) -> None:
    """One line for the person, on stderr."""
    _write(sys.stderr, [spans])


def say_lines(lines: Iterable[Line]) -> None:
    _write(sys.stderr, lines)


def say_error(message: str, hint: str | None = None) -> None:
    say(("error: ", "red"), "\n".join(filter(None, (message, hint))).replace("\n", "\n  "))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def spinner(text: str) -> Iterator[None]:
    """Shown on stderr while the block runs, where that is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    shown = Spinner("dots", Text(printable(text)))
    with Live(shown, console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=10):
        yield


def rendered(line: Line, colour: bool) -> str:
    parts = ((span, "") if isinstance(span, str) else span for span in line)
    return "".join(_painted(style).format(printable(text)) if colour else printable(text) for text, style in parts)


@cache
def _painted(style: Style) -> str:
    if style in ("bold", "dim"):
        return typer.style("{}", bold=style == "bold" or None, dim=style == "dim" or None)
    return typer.style("{}", fg=style) if style else "{}"


def _write(stream: TextIO, lines: Iterable[Line]) -> None:
    colour = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    _send(stream, "".join(rendered(line, colour) + "\n" for line in lines))


def _send(stream: TextIO, text: str) -> None:
    # Flushed at once, so that the two streams keep their order and a closed pipe is met inside the command.
    stream.write(text)
    stream.flush()
