"""A view as one MCP server, and as a plain route.

A transport (`stdio`, `streamable`) turns a message into an `Exchange`, and the `Gateway` answers it. The SDK's server
answers all but tools, which skip its models for speed. Its transports are not used: they need a lifespan, and tie a
session to one process.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skillrack.serve.app import bearer, create_app

__all__ = ["bearer", "create_app"]


def __getattr__(name: str) -> Any:
    # On demand, so that the command can start its servers before the SDK is imported.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("skillrack.serve.app"), name)
