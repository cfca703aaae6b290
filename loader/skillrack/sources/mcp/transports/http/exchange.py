"""One request on its way over HTTP, as the caller and the SDK's tasks both see it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import anyio

from skillrack.sources.mcp.connection import ConnectionLostError, NotSentError


class Exchange:
    def __init__(self, params: dict[str, Any]) -> None:
        self.params = params
        self.sent = False
        """Whether the server may have acted on it."""
        self.over = False
        self.failure: Exception | None = None
        self._scopes: set[anyio.CancelScope] = set()

    @contextmanager
    def lasting(self) -> Iterator[None]:
        """A block that is left early, with no exception, when the exchange ends."""
        with anyio.CancelScope() as scope:
            self._scopes.add(scope)
            try:
                yield
            finally:
                self._scopes.discard(scope)

    def end(self, failure: Exception | None = None) -> None:
        """Wake the caller, and cut short whatever is being written or read for it."""
        if not self.over:
            self.over, self.failure = True, failure
            for scope in self._scopes:
                scope.cancel()

    def lost(self, reason: str) -> ConnectionLostError:
        return (ConnectionLostError if self.sent else NotSentError)(reason)

    async def trace(self, event: str, info: dict[str, Any]) -> None:
        """The HTTP client's `trace` hook, for the POST that carries the request."""
        if event.endswith("send_request_headers.started"):
            self.sent = True


CURRENT: ContextVar[Exchange | None] = ContextVar("skillrack_exchange", default=None)
"""The SDK sends each message with its sender's context variables."""
