"""Prints the library's log on stderr: diagnostics, and the traceback of a Python tool that raised."""

import json
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Literal

from skillrack.cli import output
from skillrack.cli.output import Line, Span, Style
from skillrack.support.errors import ConfigError, Diagnostic, UserError

STYLES: dict[str, Style] = {"error": "red", "warning": "yellow", "info": "blue"}

Level = Literal["debug", "info", "warning", "error"]
Format = Literal["text", "json"]

_log = logging.getLogger("skillrack")


class _Handler(logging.Handler):
    as_json = False

    def emit(self, record: logging.LogRecord) -> None:
        level = "error" if record.levelno >= logging.ERROR else record.levelname.lower()
        if diagnostic := _diagnostic(record):
            show_diagnostic(diagnostic)
        elif self.as_json:
            _say_json(level, self.format(record), logger=record.name)
        else:
            output.say((f"{level}: ", STYLES.get(level, "dim")), self.format(record))


_handler = _Handler(logging.WARNING)


def install_handler() -> None:
    """Print the library's warnings and errors from now on."""
    _log.addHandler(_handler)
    # Otherwise everything is printed twice once a user's module calls logging.basicConfig.
    _log.propagate = False


def configure(level: Level, format: Format) -> None:
    """Set what is printed, and how. Other libraries keep their own level, as their debug lines may hold secrets."""
    _log.setLevel(level.upper())
    _handler.setLevel(level.upper())
    _handler.as_json = format == "json"
    if _handler.as_json:
        logging.getLogger().addHandler(_handler)
        logging.captureWarnings(True)


def announce(*spans: Span) -> None:
    """Say what a long-running command is doing, unless only errors are wanted."""
    if _handler.level > logging.WARNING:
        return
    if _handler.as_json:
        _say_json("info", "".join(output.text_and_style(span)[0] for span in spans))
    else:
        output.say(*spans)


def warn(message: str) -> None:
    """Print a warning on stderr, in the chosen format."""
    _log.warning("%s", message)


def show_error(error: UserError) -> None:
    """Print an error on stderr."""
    if isinstance(error, ConfigError) and error.source:
        show_diagnostic(error.diagnostic())
    else:
        show_diagnostic(Diagnostic("error", "", "", error.message, error.hint))


def _say_json(level: str, message: str, **fields: str | None) -> None:
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    present = {name: value for name, value in fields.items() if value}
    output.say(json.dumps({"time": time, "level": level, "message": message, **present}))


@contextmanager
def filter_diagnostics(keep: Callable[[Diagnostic], bool]) -> Iterator[None]:
    """During the block, print only the diagnostics for which `keep` is true."""

    def passes(record: logging.LogRecord) -> bool:
        diagnostic = _diagnostic(record)
        return diagnostic is None or keep(diagnostic)

    _log.addFilter(passes)
    try:
        yield
    finally:
        _log.removeFilter(passes)


def duplicate_filter() -> Callable[[Diagnostic], bool]:
    """A predicate that is true the first time it sees each problem.

    Overlapping folders and symlinks lead to one file by several paths. Only the first line of a message counts,
    because the rest may quote a server's stderr, which differs from one start to the next.
    """
    seen = set()

    def is_new(diagnostic: Diagnostic) -> bool:
        key = (diagnostic.code, os.path.realpath(diagnostic.source), diagnostic.line, diagnostic.message.split("\n")[0])
        if key in seen:
            return False
        seen.add(key)
        return True

    return is_new


def show_diagnostic(diagnostic: Diagnostic) -> None:
    """Print a diagnostic on stderr."""
    if _handler.as_json:
        fields = {"code": diagnostic.code, "source": diagnostic.place, "hint": diagnostic.hint}
        _say_json(diagnostic.severity, diagnostic.message, **fields)
    else:
        output.say_lines(diagnostic_lines(diagnostic, output.width(sys.stderr)))


def diagnostic_lines(diagnostic: Diagnostic, width: int | None) -> list[Line]:
    """Lay out a diagnostic for a terminal of `width` columns, or with None for a pipe."""
    message = diagnostic.message
    if diagnostic.source:
        message = message.replace(f" {os.getcwd()}{os.sep}", " ")
    first, *rest = message.split("\n")
    place = f"{display_path(diagnostic.place)}: " if diagnostic.source else ""
    code = f" [{diagnostic.code}]" if diagnostic.code else ""
    heading: Line = [(f"{diagnostic.severity}: ", STYLES[diagnostic.severity]), (place, "bold"), first, (code, "dim")]
    lines: list[Line] = [heading, *([f"  {line}"] for line in rest)]
    lines += ([(f"  {line}", "cyan")] for line in (diagnostic.hint or "").splitlines())
    return [part for line in lines for part in output.wrap_line(line, width, indent=2)]


def display_path(path: str) -> str:
    """`path` relative to the working folder, if it is inside it."""
    return path.removeprefix(os.getcwd() + os.sep)


def _diagnostic(record: logging.LogRecord) -> Diagnostic | None:
    first = record.args[0] if isinstance(record.args, tuple) and record.args else None
    return first if isinstance(first, Diagnostic) else None
