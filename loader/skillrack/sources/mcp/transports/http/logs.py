"""The SDK and its HTTP client log URLs, session ids, cookies and whole messages.

So what they log about our connections is dropped: a fault that matters becomes a diagnostic or an error, masked. What
they log about the host's own use of them is left alone.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_OURS = ContextVar("skillrack_own_connection", default=False)
_LOGGERS = (
    *("httpx2", "httpcore2.connection", "httpcore2.http11", "httpcore2.proxy", "httpcore2.socks"),
    *("mcp.client.streamable_http", "mcp.client.sse", "mcp.shared.jsonrpc_dispatcher"),
)

for _name in _LOGGERS:
    logging.getLogger(_name).addFilter(lambda _: not _OURS.get())


@contextmanager
def silenced() -> Iterator[None]:
    """Holds for this block, and for the tasks that the SDK runs on its behalf."""
    outer = _OURS.set(True)
    try:
        yield
    finally:
        _OURS.reset(outer)
