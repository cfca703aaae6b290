"""A view as one MCP server, as a plain HTTP route, and on the Platos platform.

A transport (`stdio`, `streamable`) turns a message into a `ClientRequest`, and the `Gateway` looks its method up in one
table of handlers. The SDK's server is not used: it is slow to import, needs a lifespan, and ties a session to one
process.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skillrack.serve.app import bearer, create_app
    from skillrack.serve.openid import oidc
    from skillrack.serve.platos.link import connect

__all__ = ["bearer", "connect", "create_app", "oidc"]

_MODULES = {"bearer": "app", "connect": "platos.link", "create_app": "app", "oidc": "openid"}


def __getattr__(name: str) -> Any:
    # Imported on demand, because a gateway on stdio needs none of the HTTP libraries.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
