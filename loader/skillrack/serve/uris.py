"""The URIs of servers' resources, as clients see them: `skillrack://<server>/<the server's own URI>`.

Two servers may use the same URI, and a link may be in no list, so the server is part of the URI and no table is kept.
The server's own URI is not escaped, which keeps a template valid.
"""

from urllib.parse import quote, unquote

_SCHEME = "skillrack://"


def qualify(server: str, uri: str) -> str:
    """Return the URI or template that a client uses."""
    return f"{_SCHEME}{quote(server, safe='')}/{uri}"


def split(uri: str) -> tuple[str | None, str]:
    """Return the server and its own URI. For a URI that names no server, return None and that URI."""
    if not uri.startswith(_SCHEME):
        return None, uri
    server, _, own = uri.removeprefix(_SCHEME).partition("/")
    return unquote(server), own
