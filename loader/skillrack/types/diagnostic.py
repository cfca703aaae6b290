"""A current problem with a skill, a config or a server."""

from dataclasses import dataclass
from typing import Literal

from skillrack.types.text import printable

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True, slots=True)
class Diagnostic:
    """A problem with a skill, a config or a server. `str()` gives it as text that is safe to print on a terminal.

    Attributes:
        severity: "error", "warning" or "info".
        code: The kind of problem. Codes are stable, so programs can match on them.
        source: The file or folder that has the problem.
        message: What happened.
        hint: What to do about it.
        line: The line in `source`, counting from 1.
    """

    severity: Severity
    code: str
    source: str
    message: str
    hint: str | None = None
    line: int | None = None

    @property
    def place(self) -> str:
        """The source and the line, as `path:line`."""
        return f"{self.source}:{self.line}" if self.line else self.source

    def __str__(self) -> str:
        text = f"{self.place}: {self.message}" if self.source else self.message
        if self.hint:
            text += f"\n{self.hint}"
        return printable(text).replace("\n", "\n  ")


class DiagnosticError(Exception):
    """Raised where a problem is found. The code that knows which file it is about turns it into a Diagnostic."""

    def __init__(self, code: str, message: str, hint: str | None = None, line: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.hint = hint
        self.line = line
