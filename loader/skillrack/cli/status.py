"""Exit statuses. A command that returns ends with 0, and one that raises ConfigError with 2."""

FAILED = 1
"""The call or the check failed."""
MISUSED = 2
"""Wrong usage, or a file that cannot be read."""
# As a shell reports a program that SIGINT or SIGPIPE has ended.
INTERRUPTED = 130
PIPE_CLOSED = 141


class Failure(Exception):
    """Ends the command. `message` and `hint` go to stderr; leave them out when all has been said."""

    def __init__(self, message: str | None = None, hint: str | None = None, *, status: int = FAILED) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.status = status


class Misuse(Failure):
    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message, hint, status=MISUSED)
