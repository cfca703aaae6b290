"""The commands' output and exit statuses.

Control characters are escaped, so that no skill or server can control the terminal.
"""

import io
import json
import os
import re
import signal
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import groupby
from typing import Any, Literal, TextIO

import typer

from skillrack.support import system
from skillrack.support.errors import UserError
from skillrack.support.text import printable
from skillrack.terminal import ask_line

Style = Literal["", "bold", "dim", "red", "green", "yellow", "blue", "magenta", "cyan"]
Span = str | tuple[str, Style]
Line = Sequence[Span]

FAILED = 1
"""The exit status if the call or the check failed, and for a UserError."""
USAGE_ERROR = 2
"""The exit status for wrong usage or a file that cannot be read, which raise ConfigError."""
# These two are what a shell reports for a program that was ended by SIGINT or SIGPIPE.
INTERRUPTED = 130
PIPE_CLOSED = 141

# All control characters except tab and line endings. Piped output often reaches a terminal later.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")

_ANSI_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "magenta": 35, "cyan": 36}
_MIN_WIDTH = 20
_DEFAULT_WIDTH = 80
_MAX_PROSE_WIDTH = 100

# Where data goes. After `reserve_stdout`, nothing else writes to it.
_stdout: TextIO = sys.stdout or io.StringIO()


def prepare() -> None:
    """Make the standard streams safe to use. Call it before anything is printed."""
    # A stream that was closed at the start, as by 2>&-, is None.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    system.prepare_streams()
    if isinstance(_stdout, io.TextIOWrapper):
        _stdout.reconfigure(errors="backslashreplace")


def on_terminal() -> bool:
    """Whether stdout is a terminal."""
    return system.is_terminal(_stdout)


def is_interactive() -> bool:
    """Whether the user can be asked a question."""
    return system.is_terminal(sys.stdin)


def confirm(question: str) -> bool:
    """Ask on stderr, and return whether the user says yes. The end of the input is a no."""
    # asyncio's handler would only cancel the task, and leave the read waiting.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        answer = None
        while answer not in ("", "n", "no", "y", "yes"):
            answer = ask_line(f"{question} [y/N] ").lower()
    finally:
        signal.signal(signal.SIGINT, handler)
    return answer in ("y", "yes")


@cache
def reserve_stdout() -> None:
    """Redirect stdout to stderr for the user's code and its child processes, so that stdout has only our data."""
    global _stdout
    if isinstance(_stdout, io.TextIOWrapper):
        shared = _stdout.fileno()
        _stdout = open(os.dup(shared), "w", encoding=_stdout.encoding, errors=_stdout.errors, newline="\n")  # noqa: SIM115
        os.dup2(sys.stderr.fileno(), shared)
    sys.stdout = sys.stderr


def _supports_ansi(stream: TextIO) -> bool:
    """Whether `stream` is a terminal that takes escape sequences."""
    return system.is_terminal(stream) and os.environ.get("TERM") != "dumb"


def width(stream: TextIO | None = None) -> int | None:
    """The columns of a terminal, or None for anything else."""
    stream = stream or _stdout
    if not system.is_terminal(stream):
        return None
    # shutil.get_terminal_size cannot be used, because it always measures stdout.
    configured = os.environ.get("COLUMNS", "")
    columns = (int(configured) if configured.isdecimal() else 0) or os.get_terminal_size(stream.fileno()).columns
    return max(columns or _DEFAULT_WIDTH, _MIN_WIDTH)


def out(*spans: Span) -> None:
    """Print one line of data on stdout."""
    _write(_stdout, [spans])


def out_lines(lines: Iterable[Line]) -> None:
    """Print lines of data on stdout."""
    _write(_stdout, lines)


def out_text(text: str) -> None:
    """Print a tool's text on stdout. In a pipe, only control characters are escaped."""
    if on_terminal():
        text = printable(text.replace("\r\n", "\n"))
    else:
        text = _CONTROLS.sub(lambda found: printable(found[0]), text)
    _send(_stdout, text if not text or text.endswith("\n") else text + "\n")


def out_json(data: Any, *, one_line: bool = False) -> None:
    """Print JSON on stdout, in ASCII, which is valid in every encoding and has no control characters."""
    _send(_stdout, json.dumps(data, indent=None if one_line or not on_terminal() else 2, default=str) + "\n")


def say(*spans: Span) -> None:
    """Print one line for the user on stderr."""
    _write(sys.stderr, [spans])


def say_lines(lines: Iterable[Line]) -> None:
    """Print lines for the user on stderr."""
    _write(sys.stderr, lines)


def wrap_text(text: str, indent: int = 0) -> list[Line]:
    """Indent `text`, and wrap it to the width of stdout."""
    return [part for line in text.strip().splitlines() for part in wrap_line([" " * indent + line], width(), indent)]


def wrap_line(line: Line, columns: int | None, indent: int) -> list[Line]:
    """Wrap `line` to `columns`, or not at all for None. A word is never split, so that a path can be copied."""
    if columns is None:
        return [line]
    lines: list[list[Span]] = [[]]
    used = 0
    room = min(columns, _MAX_PROSE_WIDTH)
    for text, style in map(text_and_style, line):
        for word in re.findall(r" *[^ ]+| +", printable(text)):
            if used > indent and used + len(word) > room:
                lines.append([" " * indent])
                used = indent
                word = word.lstrip()
            lines[-1].append((word, style))
            used += len(word)
    return list(lines)


def one_line(text: str) -> str:
    """Escape the line breaks of untrusted text, with which it could imitate our own lines or push them out of sight."""
    return text.replace("\n", "\\n")


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 tool" or "2 tools"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def spinner(text: str | None) -> AbstractContextManager[object]:
    """Show `text` with a spinner while the block runs, if there is a text and stderr is a terminal."""
    if not text or not _supports_ansi(sys.stderr):
        return nullcontext()
    from rich.console import Console
    from rich.text import Text

    return Console(stderr=True).status(Text(printable(text)))


def text_and_style(span: Span) -> tuple[str, Style]:
    """Return both parts of a span. Plain text has the empty style."""
    return (span, "") if isinstance(span, str) else span


def _render(line: Line, colour: bool) -> str:
    """Return the line with its control characters escaped. Neighbouring spans of one style share an ANSI code."""
    runs = groupby(map(text_and_style, line), key=lambda span: span[1] if colour else "")
    texts = ((printable("".join(text for text, _ in run)), style) for style, run in runs)
    return "".join(f"\x1b[{_ANSI_CODES[style]}m{text}\x1b[0m" if style and text else text for text, style in texts)


def _write(stream: TextIO, lines: Iterable[Line]) -> None:
    colour = _supports_ansi(stream) and not os.environ.get("NO_COLOR")
    _send(stream, "".join(_render(line, colour) + "\n" for line in lines))


def _send(stream: TextIO, text: str) -> None:
    # Flushing at once keeps the two streams in order, and detects a closed pipe before the exit.
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        # The interpreter flushes once more at exit, which would print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is not _stdout:
            return
        if system.is_closed_pipe(error):
            raise typer.Exit(PIPE_CLOSED) from None
        raise UserError(f"The output cannot be written: {error.strerror}.") from None
