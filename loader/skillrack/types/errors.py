"""The two exceptions of the public API.

ConfigError   raised to the host: a config or policy that cannot be used
ToolError     carried in a Result: one call that failed, by code

    not_found           no such tool for this view
    invalid_arguments   the arguments do not fit, field by field
    approval_required   the call must be approved, and there is no approver
    denied              an approver or the policy refused
    unavailable         the tool's server or sandbox is not there; nothing ran
    transport           the connection broke; the outcome is unknown
    timeout             the call ran out of time
    execution           the tool ran and failed
    invalid_output      the tool's answer breaks its output schema or a limit
    rate_limited        the caller is past a rate limit; nothing ran
    dry_run             what middleware gets from `proceed` under `View.check`
"""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from skillrack.types.diagnostic import Diagnostic
from skillrack.types.text import Masker, replace_surrogates


class ToolError(Exception):
    """A failed call. A model reads `message` and `hint`; a host branches on `code` and `details`.

    Tools, middleware and approvers raise it to fail a call with a reason that the model may read.

    Args:
        code: One of the built-in codes, or one of your own. If it is the only argument, it is taken as the message,
            and the code is `execution`.
        message: What happened.
        details: JSON data for the host.
        hint: What to do next.
    """

    def __init__(
        self, code: str, message: str | None = None, details: Mapping[str, Any] | None = None, hint: str | None = None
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

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message


class ConfigError(ValueError):
    """A config that is missing or does not parse, or a policy that is not valid.

    Attributes:
        message: What is wrong.
        hint: How to fix it.
        source: The file, if there is one.
        line: The line in the file, if it is known.
    """

    def __init__(self, message: str, hint: str | None = None, source: str = "", line: int | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.source = source
        self.line = line

    def __str__(self) -> str:
        return str(self.diagnostic())

    def diagnostic(self) -> Diagnostic:
        """Return the error as a Diagnostic with the code `config_invalid`."""
        return Diagnostic("error", "config_invalid", self.source, self.message, self.hint, self.line)


def invalid_arguments(errors: Iterable[tuple[str, str]]) -> ToolError:
    """The error for fields that do not fit, from each field's path and what is wrong with it."""
    fields = {path or "arguments": problem for path, problem in errors}
    listed = "".join(f"\n- {path}: {problem}" for path, problem in fields.items())
    return ToolError(
        "invalid_arguments", f"Invalid arguments:{listed}", {"fields": fields}, "Fix these arguments and retry."
    )


def unexpected_error(name: str, error: BaseException) -> ToolError:
    """An exception's text may hold secrets, so a model is shown its type alone. The host gets all of it."""
    logging.getLogger("skillrack").error("%s raised %s.", name, type(error).__name__, exc_info=error)
    failure = ToolError("execution", f"{name} failed with {type(error).__name__}.")
    failure.__cause__ = error
    return failure


def mask_error(error: ToolError, masker: Masker) -> ToolError:
    """A copy of `error` without the secrets."""
    hint = error.hint and masker.text(error.hint)
    masked = ToolError(error.code, masker.text(error.message), masker.data(error.details), hint)
    masked.__cause__ = error.__cause__
    return masked


def require_type(name: str, value: object, kind: type) -> None:
    """Raise TypeError now for a dict where a Policy or Context belongs, which would otherwise fail later or never."""
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}.")
