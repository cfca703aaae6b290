"""One server's connections: the shared one, and one for each user if the entry has `user_headers`.

Users get separate connections so that they share no session and no cookie.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from skillrack.model.context import Context, UserKey, user_key
from skillrack.model.context_values import CONTEXT_VARIABLE, context_value
from skillrack.sources.config.secrets import credentials
from skillrack.sources.config.spec import ServerSpec
from skillrack.sources.mcp.context import ServerContext
from skillrack.sources.mcp.launch import Launcher
from skillrack.sources.mcp.location import Location, locate
from skillrack.sources.mcp.session import Session
from skillrack.sources.mcp.supervisor import Connect, Supervisor
from skillrack.support.errors import ToolError
from skillrack.support.text import Masker

MAX_USERS = 200
"""Each connection may hold a socket for its notifications, and a process is commonly allowed 1,024 descriptors."""

_IDLE_SECONDS = 300.0
_VALID_HEADER_VALUE = re.compile(r"[!-~]+(?: +[!-~]+)*")


class _Key(NamedTuple):
    """Names a user's connection. A user has several if a header's value differs between calls, as `thread_id` does."""

    user: UserKey
    values: tuple[str, ...]


def user_values(spec: ServerSpec, context: Context) -> dict[str, str]:
    """Return the fields of `context` that the server's `user_headers` use.

    Raises:
        ToolError: `denied`, if one is missing or cannot be sent in a header. The message never quotes a value.
    """
    found = {}
    for name in CONTEXT_VARIABLE.findall("\n".join(spec.entry.user_headers.values())):
        value = context_value(context, name)
        if value is None:
            raise missing_context_field(spec, name)
        if not _VALID_HEADER_VALUE.fullmatch(str(value)):
            message = f'The caller\'s {name} cannot be sent to server "{spec.id}": a header takes only printable ASCII.'
            raise ToolError("denied", message, developer_hint="Fix that value in the Context.")
        found[name] = str(value)
    return found


def missing_context_field(spec: ServerSpec, name: str) -> ToolError:
    """Return the error for a caller whose Context lacks a field that the server needs."""
    message = f'Server "{spec.id}" needs the caller\'s {name}, and there is none.'
    return ToolError("denied", message, {"missing": name}, "Ask the user to sign in.")


def not_sent(spec: ServerSpec, reason: str, hint: str | None = None, *, developer_hint: str | None = None) -> ToolError:
    """Return the error for a call that has not reached the server."""
    message = f'The call was not sent: server "{spec.id}" {reason}.'
    return ToolError("unavailable", message, hint=hint, developer_hint=developer_hint)


class Connections:
    """For the registry's loop only, though any thread may read the attributes.

    Attributes:
        spec: The version of the server's entry that runs.
        location: Where that runs.
        shared: The supervisor of the connection that lists the tools. None while the server is stopped.
        retiring: The supervisors that are closing their connections.
        lists_per_user: Whether each user has their own tools. Then `shared` never connects.
        on_connected: The last step of each start of the shared connection. `ServerLists` sets it.
        on_list_changed: Takes the name of a list that may have changed. `ServerLists` sets it.
    """

    on_connected: Callable[[Supervisor, Session], Awaitable[None]]
    on_list_changed: Callable[[str], None]

    def __init__(self, spec: ServerSpec, context: ServerContext, on_state_changed: Callable[[], None]) -> None:
        self.spec = spec
        self.location = locate(spec)
        self.shared: Supervisor | None = None
        self.lists_per_user = False
        self.context = context
        self._on_state_changed = on_state_changed
        self._by_user: dict[_Key, Supervisor] = {}
        self.retiring: set[Supervisor] = set()
        self._predecessor: asyncio.Task[None] | None = None

    @property
    def masker(self) -> Masker:
        """Masks every value of the shared connection that might be secret."""
        return (self.shared or self.spec).masker

    def is_live(self) -> bool:
        """Whether the shared connection is open."""
        return bool(self.shared and self.shared.live())

    def configure(self, spec: ServerSpec, *, restart: bool) -> None:
        """Use a new version of the entry. With `restart`, the present connections close after their calls."""
        self.spec = spec
        self.location = locate(spec)
        if restart:
            self.retire_all()
            if spec.usable:
                self.ensure_shared()
        elif self.shared:
            self.shared.reconfigure(spec)

    def ensure_shared(self) -> Supervisor:
        """Return the shared connection's supervisor, which is made anew if the server is stopped."""
        if self.shared is None:
            callbacks = self.on_connected, self._on_state_changed
            # The previous process may hold a port or a lock that the new one needs.
            after = None if self.spec.entry.url else self._predecessor
            self.shared = Supervisor(self.spec, self._choose_connect, self.context.runner, *callbacks, after)
        return self.shared

    def require_shared(self) -> Supervisor:
        """Return the shared connection's supervisor. Raises ToolError if the server is stopped."""
        if self.shared is None:
            raise not_sent(self.spec, "is stopped", developer_hint=f'Start it with start_server("{self.spec.id}").')
        return self.shared

    def for_caller(self, context: Context, location: Location) -> Supervisor:
        """Return the supervisor of this caller's connection to `location`, on which the call was decided.

        Raises:
            ToolError: `denied` as in `user_values`, or `unavailable` if the server is stopped, has too many users, or
                is now at another location.
        """
        if location != self.location:
            raise not_sent(self.spec, "has just been moved to another location", "Retry if the call still applies.")
        shared = self.shared or self.require_shared()
        if not shared.spec.entry.user_headers:
            return shared
        filled = user_values(shared.spec, context)
        key = _Key(user_key(context), tuple(filled.values()))
        if key not in self._by_user:
            if len(self._by_user) >= MAX_USERS:
                self._make_room(key)
            spec = spec_for_user(shared.spec, filled)
            on_change = partial(self._retire_if_idle, key)
            self._by_user[key] = Supervisor(spec, self._choose_connect, self.context.runner, None, on_change)
        return self._by_user[key]

    def retire_all(self) -> None:
        """Close every connection in the background, once its calls have ended."""
        while self._by_user:
            self._retire(self._by_user.popitem()[1])
        if supervisor := self.shared:
            self.shared = None
            self._predecessor = self._retire(supervisor)

    async def wait_stopped(self, *, drain: bool) -> None:
        """Return when the retired connections have closed. Without `drain`, their running calls fail."""
        if self.retiring:
            await asyncio.wait([supervisor.retire(drain=drain) for supervisor in self.retiring])

    async def _choose_connect(self, supervisor: Supervisor) -> Connect:
        """Choose how to connect. The modules for aiohttp and the SDK are imported in a thread, as they are slow."""
        spec = supervisor.spec
        context = self.context
        # A user's own connection lists nothing, and has no questions that belong to no call.
        hooks = (self.on_list_changed, context.ask) if supervisor is self.shared else (None, None)
        new_session = partial(Session, spec, context.runner, *hooks)
        if spec.entry.command is not None:
            return Launcher(supervisor, new_session, context).connect

        def load() -> Connect:
            if spec.client is not None:
                from skillrack.sources.mcp.transports import external_client

                return external_client.connector(spec.client, new_session)
            from skillrack.sources.mcp.transports.http.connector import connect
            from skillrack.sources.mcp.transports.http.endpoint import Endpoint

            return partial(connect, Endpoint(supervisor, context.pool(spec), context.oauth), new_session)

        return await context.runner.threads.run(load)

    def _retire(self, supervisor: Supervisor) -> "asyncio.Task[None]":
        self.retiring.add(supervisor)
        stopped = supervisor.retire(drain=True)
        stopped.add_done_callback(lambda _: self.retiring.discard(supervisor))
        return stopped

    def _make_room(self, new: _Key) -> None:
        if unused := [key for key, supervisor in self._by_user.items() if not supervisor.calls]:
            self._retire(self._by_user.pop(min(unused, key=lambda key: self._by_user[key].last_used)))
            return
        # A user's first connection may pass the limit, so that one user's many connections lock nobody out.
        users = {key.user if key.user.user_id else key for key in self._by_user}
        if len(users) >= MAX_USERS or new.user in users:
            raise not_sent(self.spec, f"is at the limit of {MAX_USERS} users at once", "Try again in a moment.")

    def _retire_if_idle(self, key: _Key) -> None:
        if self._by_user[key].state == "idle":
            self._retire(self._by_user.pop(key))


def spec_for_user(spec: ServerSpec, filled: dict[str, str], idle_seconds: float = _IDLE_SECONDS) -> ServerSpec:
    """Return the spec with `user_headers` filled in and moved into `headers`."""
    entry = spec.entry
    user_headers = {
        name.lower(): CONTEXT_VARIABLE.sub(lambda found: filled[found[1]], value).strip()
        for name, value in entry.user_headers.items()
    }
    update = {
        "headers": {name.lower(): value for name, value in entry.headers.items()} | user_headers,
        "user_headers": {},
        "auth": None if "authorization" in user_headers else entry.auth,
        "idle_timeout_seconds": entry.idle_timeout_seconds or idle_seconds,
    }
    private = [value for name, value in filled.items() if name == "token" or name.startswith("metadata.")]
    entry = entry.model_copy(update=update)
    return replace(
        spec,
        entry=entry,
        copy_of=spec,
        masker=spec.masker.plus(private),
        credential_masker=spec.credential_masker.plus(credentials(entry, filled)),
    )
