"""Where logins are stored, and how to ask for one. Unlike `oauth`, this module does not import the SDK."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from skillrack.sources.config.spec import ServerSpec
from skillrack.sources.mcp.transport_base import LoginRequiredError
from skillrack.support import jsondata
from skillrack.support.errors import ToolError
from skillrack.support.user_folders import user_state_folder

# The version of the stored format. A later version gets its own folder, so neither misreads the other.
_FOLDER_NAME = "logins-v1"


def logins_root() -> Path:
    """Return the folder for all that is stored about logins."""
    return user_state_folder() / _FOLDER_NAME


def login_folder(spec: ServerSpec) -> Path:
    """Return where the server's login is stored. All configs that name the same URL share it."""
    return logins_root() / jsondata.digest(spec.entry.url)[:32]


def users_folder() -> Path:
    """Return where the logins of a host's users are stored, unless it has a shared store."""
    return logins_root() / "users"


def has_static_credentials(spec: ServerSpec) -> bool:
    """Whether the entry has an Authorization header, or a user name in its URL."""
    return "authorization" in map(str.lower, spec.entry.headers) or "@" in urlsplit(spec.entry.url or "").netloc


def login_required(spec: ServerSpec, reason: str, missing_scopes: Sequence[str] = ()) -> LoginRequiredError:
    """The error that says how to log in. Only the host's own login comes from `skillrack login`."""
    details = {"login": spec.id, "scopes": list(missing_scopes)}
    if spec.entry.per_user:
        message = f'The user is not logged in to server "{spec.id}"{reason}.'
        if missing_scopes:
            message = f'The user\'s login to server "{spec.id}" lacks a scope{reason}.'
        return LoginRequiredError("login_required", message, details, "Ask the user to log in.")
    if spec.from_tenant:
        hint = 'Add it again with a token under "headers", or with "per_user" or client credentials under "auth".'
        return LoginRequiredError("unavailable", f"The server requires other credentials{reason}.", developer_hint=hint)
    command = f"skillrack login {shlex.quote(spec.id)}"
    message = f"The server requires a login{reason}."
    if missing_scopes:
        command += f" --scope {shlex.quote(' '.join(missing_scopes))}"
        message = f"The server requires a login with more scopes{reason}."
    return LoginRequiredError("unavailable", message, details, f"Run `{command}`.")


def unauthorized(spec: ServerSpec, reason: str) -> ToolError:
    """The error for a 401 to a request that was sent without OAuth, given its `Refusal.reason`."""
    if spec.copy_of:
        message = f"The server did not accept this user's credentials (HTTP 401){reason}."
        return ToolError("denied", message, {"status": 401}, "Ask the user to sign in again.")
    if has_static_credentials(spec):
        message = f"The server did not accept the Authorization header (HTTP 401){reason}."
        return ToolError("unavailable", message, {"status": 401}, developer_hint='Renew the token in its "headers".')
    return login_required(spec, reason)
