"""All that the commands print passes here, so that no text of a skill or server is obeyed by a terminal."""

import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import groupby
from typing import Any, Literal, TextIO

import typer

from skillrack.cli.status import PIPE_CLOSED, Failure
from skillrack.types.text import printable

Style = Literal["", "bold", "dim", "red", "green", "yellow", "blue", "magenta", "cyan"]
Span = str | tuple[str, Style]
Line = Sequence[Span]

# All controls but tab and line endings. What is piped often reaches a terminal later.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")

_NARROWEST, _USUAL_WIDTH, _WIDEST_PROSE = 20, 80, 100

# Where data goes. After `reserve_stdout`, nothing else leads there.
_stdout: TextIO = sys.stdout or io.StringIO()


def prepare() -> None:
    # A stream that was closed at the start, as by 2>&-, is None.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(_stdout, io.TextIOWrapper):
        _stdout.reconfigure(errors="backslashreplace")


def on_terminal() -> bool:
    return _stdout.isatty()


def can_ask() -> bool:
    return sys.stdin.isatty()


@cache
def reserve_stdout() -> None:
    """Before a user's own code runs: what it, its threads or its child processes print goes to stderr from now on."""
    global _stdout
    if isinstance(_stdout, io.TextIOWrapper):
        shared = _stdout.fileno()
        _stdout = open(os.dup(shared), "w", encoding=_stdout.encoding, errors=_stdout.errors)  # noqa: SIM115
        os.dup2(sys.stderr.fileno(), shared)
    sys.stdout = sys.stderr


def data_stream() -> TextIO:
    return _stdout


def can_draw(stream: TextIO | None = None) -> bool:
    return (stream or _stdout).isatty() and os.environ.get("TERM") != "dumb"


def width(stream: TextIO | None = None) -> int | None:
    """The columns of a terminal, or None for anything else."""
    stream = stream or _stdout
    if not stream.isatty():
        return None
    # Of this stream: the standard library would ask stdout, which may be a pipe.
    stated = os.environ.get("COLUMNS", "")
    columns = (int(stated) if stated.isdecimal() else 0) or os.get_terminal_size(stream.fileno()).columns
    return max(columns or _USUAL_WIDTH, _NARROWEST)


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
    _send(_stdout, json.dumps(data, indent=None if one_line or not on_terminal() else 2, default=str) + "\n")


def say(*spans: Span) -> None:
    """One line for the person, on stderr."""
    _write(sys.stderr, [spans])


def say_lines(lines: Iterable[Line]) -> None:
    _write(sys.stderr, lines)


def say_error(message: str, hint: str | None = None) -> None:
    first, *rest = message.split("\n")
    lines: list[Line] = [[("error: ", "red"), first], *([f"  {line}"] for line in rest)]
    lines += ([(f"  {line}", "cyan")] for line in (hint or "").splitlines())
    say_lines(part for line in lines for part in broken(line, width(sys.stderr), indent=2))


def wrapped(text: str, indent: int = 0) -> list[Line]:
    """Prose for stdout."""
    return [part for line in text.strip().splitlines() for part in broken([" " * indent + line], width(), indent)]


def broken(line: Line, columns: int | None, indent: int) -> list[Line]:
    """`line`, broken between words to fit a terminal. A word is never cut, so that a path can be copied."""
    if columns is None:
        return [line]
    lines: list[list[Span]] = [[]]
    used, room = 0, min(columns, _WIDEST_PROSE)
    for text, style in map(parts, line):
        for word in re.findall(r" *[^ ]+| +", printable(text)):
            if used > indent and used + len(word) > room:
                lines.append([" " * indent])
                used, word = indent, word.lstrip()
            lines[-1].append((word, style))
            used += len(word)
    return list(lines)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def spinner(text: str) -> Iterator[None]:
    """Shown on stderr while the block runs, where that is a terminal."""
    if not can_draw(sys.stderr):
        yield
        return
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    shown = Spinner("dots", Text(printable(text)))
    with Live(shown, console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=10):
        yield


def parts(span: Span) -> tuple[str, Style]:
    return (span, "") if isinstance(span, str) else span


def rendered(line: Line, colour: bool) -> str:
    runs = groupby(map(parts, line), key=lambda span: span[1] if colour else "")
    return "".join(_painted(style).format(printable("".join(text for text, _ in run))) for style, run in runs)


@cache
def _painted(style: Style) -> str:
    if style in ("bold", "dim"):
        return typer.style("{}", bold=style == "bold" or None, dim=style == "dim" or None)
    return typer.style("{}", fg=style) if style else "{}"


def has_colour(stream: TextIO | None = None) -> bool:
    return can_draw(stream) and not os.environ.get("NO_COLOR")


def _write(stream: TextIO, lines: Iterable[Line]) -> None:
    colour = has_colour(stream)
    _send(stream, "".join(rendered(line, colour) + "\n" for line in lines))


def _send(stream: TextIO, text: str) -> None:
    # Flushed at once, so that the two streams keep their order and a closed pipe is met inside the command.
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        # The interpreter flushes once more at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is not _stdout:
            return
        if isinstance(error, BrokenPipeError):
            raise Failure(status=PIPE_CLOSED) from None
        raise Failure(f"The output cannot be written: {error.strerror}.") from None
