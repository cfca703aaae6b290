"""Exit statuses. A command that returns ends with 0; a ConfigError ends it with 2; Ctrl-C with 130."""

FAILED = 1
"""The call or the check failed."""
MISUSED = 2
"""Wrong usage, or a file that cannot be read."""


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
