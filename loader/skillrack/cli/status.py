"""Exit statuses. A command that returns exits with 0, and one that raises ConfigError exits with 2."""

FAILED = 1
"""The call or the check failed."""
USAGE_ERROR = 2
"""Wrong usage, or a file that cannot be read."""
# What a shell reports for a program that was ended by SIGINT or SIGPIPE.
INTERRUPTED = 130
PIPE_CLOSED = 141


class CommandError(Exception):
    """Ends the command. `message` and `hint` go to stderr; omit them if the error has been printed."""

    def __init__(self, message: str | None = None, hint: str | None = None, *, status: int = FAILED) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.status = status


class UsageError(CommandError):
    """A wrong option or argument, or a file that cannot be read."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message, hint, status=USAGE_ERROR)
