"""Errors and diagnostics. ConfigError, ToolError and Diagnostic are public.

UserError           a problem that a person can fix, with a hint that says how
    ConfigError         raised to the host: a config or policy that cannot be used
    DiagnosticError     a problem with one skill or server, which is reported as a Diagnostic
ToolError           carried in a Result: one call that failed, by code

    not_found           no such tool for this view
    invalid_arguments   the arguments do not fit, field by field
    approval_required   the call must be approved, and there is no approver
    denied              an approver or the policy refused
    login_required      the user must log in to the tool's server; nothing ran
    unavailable         the tool's server or sandbox is not there; nothing ran
    transport           the connection broke; the outcome is unknown
    timeout             the call ran out of time
    execution           the tool ran and failed
    invalid_output      the tool's answer breaks its output schema or a limit
    rate_limited        the caller is past a rate limit; nothing ran
    dry_run             what middleware gets from `proceed` under `View.check`
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from skillrack.support.text import Masker, printable, replace_surrogates


class ToolError(Exception):
    """A failed call. A model reads `message` and `hint`; a host branches on `code` and `details`.

    Tools, middleware and approvers raise it to fail a call with a reason that the model may read.

    Args:
        code: One of the built-in codes, or one of your own. If it is the only argument, it is taken as the message,
            and the code is `execution`.
        message: What happened.
        details: JSON data for the host.
        hint: What the model should do next.
        developer_hint: What the host's developer can change. No model reads it. It is logged, and in a traceback.
    """

    def __init__(
        self,
        code: str,
        message: str | None = None,
        details: Mapping[str, Any] | None = None,
        hint: str | None = None,
        *,
        developer_hint: str | None = None,
    ) -> None:
        if message is None:
            message = code
            code = "execution"
        message = replace_surrogates(str(message))
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.details: dict[str, Any] = dict(details or {})
        self.hint = hint
        self.developer_hint = developer_hint
        if developer_hint:
            self.add_note(developer_hint)

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message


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


class UserError(Exception):
    """A problem that a person can fix. `message` says what is wrong, and `hint` what to do about it."""

    def __init__(self, message: str, hint: str | None = None, line: int | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.line = line


class ConfigError(UserError, ValueError):
    """A config that is missing or does not parse, or a policy that is not valid.

    Attributes:
        message: What is wrong.
        hint: How to fix it.
        source: The file, if there is one.
        line: The line in the file, if it is known.
    """

    def __init__(self, message: str, hint: str | None = None, source: str = "", line: int | None = None) -> None:
        super().__init__(message, hint, line)
        self.source = source

    def __str__(self) -> str:
        return str(self.diagnostic())

    def diagnostic(self) -> Diagnostic:
        """Return the error as a Diagnostic with the code `config_invalid`."""
        return Diagnostic("error", "config_invalid", self.source, self.message, self.hint, self.line)


class DiagnosticError(UserError):
    """Raised where a problem is found. The code that knows which file it is about turns it into a Diagnostic."""

    def __init__(self, code: str, message: str, hint: str | None = None, line: int | None = None) -> None:
        super().__init__(message, hint, line)
        self.code = code

    def diagnostic(self, source: str, severity: Severity = "warning") -> Diagnostic:
        """Return the problem as a Diagnostic about the file `source`."""
        return Diagnostic(severity, self.code, source, self.message, self.hint, self.line)


def invalid_arguments(errors: Iterable[tuple[str, str]]) -> ToolError:
    """The error for fields that do not fit, from each field's path and what is wrong with it."""
    fields = {path or "arguments": problem for path, problem in errors}
    listed = "".join(f"\n- {path}: {problem}" for path, problem in fields.items())
    return ToolError(
        "invalid_arguments", f"Invalid arguments:{listed}", {"fields": fields}, "Fix these arguments and retry."
    )


def closed_error() -> ToolError:
    """The error for a call that the registry's closing has stopped, or that came after it."""
    return ToolError("unavailable", "The registry is closed.")


def unexpected_error(name: str, error: BaseException) -> ToolError:
    """An exception's text may hold secrets, so a model is shown its type alone. The host gets all of it."""
    logging.getLogger("skillrack").error("%s raised %s.", name, type(error).__name__, exc_info=error)
    failure = ToolError("execution", f"{name} failed with {type(error).__name__}.")
    failure.__cause__ = error
    return failure


def mask_error(error: ToolError, masker: Masker) -> ToolError:
    """A copy of `error` without the secrets."""
    hint = error.hint and masker.text(error.hint)
    advice = error.developer_hint and masker.text(error.developer_hint)
    masked = ToolError(error.code, masker.text(error.message), masker.data(error.details), hint, developer_hint=advice)
    masked.__cause__ = error.__cause__
    return masked


def require_type(name: str, value: object, kind: type) -> None:
    """Raise TypeError now for a dict where a Policy or Context belongs, which would otherwise fail later or never."""
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}.")


def require_function(name: str, value: object) -> None:
    """Raise TypeError now for a hook that would otherwise fail at its first use."""
    if isinstance(value, type) and issubclass(value, Callable):  # type: ignore[arg-type]
        raise TypeError(f"{name} is the class {value.__name__}. Pass an instance: {value.__name__}().")
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}.")


def install_hint(extra: str) -> str:
    """Return a sentence that says how to install `extra`."""
    return f'Run `pip install ".[{extra}]"` in a clone of skillrack, or `pip install "skillrack[{extra}] @ git+URL"`.'


@contextmanager
def requires_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a failed import in the block into a ConfigError with the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f'{feature} needs the extra "{extra}": {error.name} is not installed.'
        raise ConfigError(message, install_hint(extra)) from error


@contextmanager
def requires_framework(extra: str) -> Iterator[None]:
    """Add the install command to a failed import in an adapter. It stays an ImportError, which importers catch."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f'This adapter needs the extra "{extra}": {error.name} is not installed. {install_hint(extra)}'
        raise ModuleNotFoundError(message, name=error.name) from error


# All other features work with each release of the MCP SDK that pyproject.toml allows.
_FIRST_SDK_WITH = {
    "OAuth": (2, 4),
    "mcp.Client": (2, 4),
    "the Skills extension": (2, 4),
    "protocol 2026-07-28 on HTTP": (2, 0),
}


@cache
def sdk_problem(feature: str) -> tuple[str, str] | None:
    """Return a message and a hint if the installed MCP SDK is too old for `feature`. The SDK is not imported."""
    from importlib.metadata import version  # It is slow to import.

    major, minor = _FIRST_SDK_WITH[feature]
    installed = version("mcp")
    if tuple(map(int, re.findall(r"\d+", installed))) >= (major, minor):
        return None
    message = f"skillrack needs mcp {major}.{minor} or later for {feature}, and {installed} is installed."
    return message, f'Run `pip install "mcp>={major}.{minor}"`.'
