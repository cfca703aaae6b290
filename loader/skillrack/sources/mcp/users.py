"""A connection of their own for each user of a server with `user_headers`, so that no session or cookie is shared."""

import re
from collections.abc import Callable
from dataclasses import replace

from skillrack.config.spec import ServerSpec
from skillrack.config.variables import CONTEXT_VARIABLE
from skillrack.sources.mcp.supervisor import Supervisor
from skillrack.types.context import Context
from skillrack.types.errors import ToolError

# Each holds a socket or two, and a process is commonly allowed 1,024 descriptors.
MOST_USERS = 200
_IDLE_SECONDS = 300.0
_FIT_FOR_A_HEADER = re.compile(r"[!-~]+(?: +[!-~]+)*")


def values(spec: ServerSpec, context: Context) -> dict[str, str]:
    """What `user_headers` takes from this caller. Raises `denied`, which never quotes a value."""
    found = {}
    for name in CONTEXT_VARIABLE.findall("\n".join(spec.entry.user_headers.values())):
        field, _, key = name.partition(".")
        value = context.metadata.get(key) if key else getattr(context, field)
        if value is None or value == "":
            message = f'Server "{spec.id}" needs the caller\'s {name}, and there is none.'
            raise ToolError("denied", message, {"missing": name}, "Ask the user to sign in.")
        if not _FIT_FOR_A_HEADER.fullmatch(str(value)):
            message = f'The caller\'s {name} cannot be sent to server "{spec.id}": a header takes only printable ASCII.'
            raise ToolError("denied", message, hint="The host must mend the context.")
        found[name] = str(value)
    return found


class Users:
    """Lives on the home loop."""

    def __init__(
        self,
        new_link: Callable[[ServerSpec, Callable[[Supervisor], None]], Supervisor],
        retire: Callable[[Supervisor], object],
    ) -> None:
        self._new_link, self._retire = new_link, retire
        self._links: dict[tuple[object, ...], Supervisor] = {}

    def link(self, spec: ServerSpec, context: Context) -> Supervisor:
        filled = values(spec, context)
        key = (context.user_id, *filled.values())
        if key not in self._links:
            if len(self._links) >= MOST_USERS:
                self._make_room(spec)
            self._links[key] = self._new_link(_for_user(spec, filled), lambda link: self._changed(key, link))
        return self._links[key]

    def retire(self) -> None:
        while self._links:
            self._retire(self._links.popitem()[1])

    def _make_room(self, spec: ServerSpec) -> None:
        unused = [key for key, link in self._links.items() if not link.calls]
        if not unused:
            message = f'The call was not sent: server "{spec.id}" is at the limit of {MOST_USERS} users at once.'
            raise ToolError("unavailable", message, hint="Try again in a moment.")
        self._retire(self._links.pop(min(unused, key=lambda key: self._links[key].last_used)))

    def _changed(self, key: tuple[object, ...], link: Supervisor) -> None:
        if link.state == "idle":
            self._retire(self._links.pop(key))


def _for_user(spec: ServerSpec, filled: dict[str, str]) -> ServerSpec:
    """The entry with this user's values in it. `user_headers` is emptied, as it has been moved into `headers`."""
    entry = spec.entry
    own = {
        name.lower(): CONTEXT_VARIABLE.sub(lambda found: filled[found[1]], value).strip()
        for name, value in entry.user_headers.items()
    }
    update = {
        "headers": {name.lower(): value for name, value in entry.headers.items()} | own,
        "user_headers": {},
        "auth": None if "authorization" in own else entry.auth,
        "idle_timeout_seconds": entry.idle_timeout_seconds or _IDLE_SECONDS,
    }
    secret = [value for name, value in filled.items() if name == "token" or name.startswith("metadata.")]
    return replace(spec, entry=entry.model_copy(update=update), masker=spec.masker.plus(secret))
