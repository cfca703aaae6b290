"""A current problem with a skill, a config or a server."""

from dataclasses import dataclass
from typing import Literal

from skillrack.types.text import printable

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True, slots=True)
class Diagnostic:
    """What happened, where, and what to do next. `str()` gives all three, safe to print on a terminal."""

    severity: Severity
    code: str
    """Stable, for programs to match on."""
    source: str
    """The file or folder at fault."""
    message: str
    hint: str | None = None
    line: int | None = None

    @property
    def place(self) -> str:
        return f"{self.source}:{self.line}" if self.line else self.source

    def __str__(self) -> str:
        text = f"{self.place}: {self.message}" if self.source else self.message
        if self.hint:
            text += f"\n{self.hint}"
        return printable(text).replace("\n", "\n  ")


class DiagnosticError(Exception):
    """Raised where a fault is found, and made a Diagnostic by the code that knows whose fault it is."""

    def __init__(self, code: str, message: str, hint: str | None = None, line: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.hint = hint
        self.line = line
