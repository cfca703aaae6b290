"""Shows the library's log on stderr: each diagnostic once, and the traceback of a Python tool that raised."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from skillrack.cli import output
from skillrack.cli.output import Line, Style
from skillrack.types.diagnostic import Diagnostic, Severity

STYLES: dict[Severity, Style] = {"error": "red", "warning": "yellow", "info": "blue"}

_log = logging.getLogger("skillrack")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if diagnostic := _diagnostic(record):
            tell(diagnostic)
        else:
            severity: Severity = "error" if record.levelno >= logging.ERROR else "warning"
            output.say((f"{severity}: ", STYLES[severity]), self.format(record))


def show() -> None:
    _log.addHandler(_Handler(logging.WARNING))
    # A module that calls logging.basicConfig would otherwise have everything shown twice.
    _log.propagate = False


@contextmanager
def without_diagnostics() -> Iterator[None]:
    """For a command that shows them in its own way."""

    def passes(record: logging.LogRecord) -> bool:
        return _diagnostic(record) is None

    _log.addFilter(passes)
    try:
        yield
    finally:
        _log.removeFilter(passes)


def tell(diagnostic: Diagnostic) -> None:
    output.say_lines(lines(diagnostic, output.width(sys.stderr)))


def lines(diagnostic: Diagnostic, width: int | None) -> list[Line]:
    first, *rest = diagnostic.message.replace(f" {_here()}", " ").split("\n")
    place = f"{near_path(diagnostic.place)}: " if diagnostic.source else ""
    head: Line = [(f"{diagnostic.severity}: ", STYLES[diagnostic.severity]), (place, "bold"), first]
    hints: list[Line] = [[(f"  {line}", "cyan")] for line in (diagnostic.hint or "").splitlines()]
    whole: list[Line] = [[*head, (f" [{diagnostic.code}]", "dim")], *([f"  {line}"] for line in rest), *hints]
    return [part for line in whole for part in output.broken(line, width, indent=2)]


def near_path(path: str) -> str:
    """A path inside the working folder, as the user would type it."""
    return path.removeprefix(_here())


def _here() -> str:
    return os.getcwd() + os.sep


def _diagnostic(record: logging.LogRecord) -> Diagnostic | None:
    first = record.args[0] if isinstance(record.args, tuple) and record.args else None
    return first if isinstance(first, Diagnostic) else None
