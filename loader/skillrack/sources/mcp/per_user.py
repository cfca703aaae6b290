"""A server that may list its tools for each user: with `per_user`, or with `user_headers` after HTTP 401 or 403.

Each user gets a Server of their own, which publishes to a catalog that only their views look in.
"""

import asyncio
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from heapq import nsmallest
from typing import TYPE_CHECKING

from skillrack.backends.memory import MemoryStore
from skillrack.core.catalog import Catalog, UserSource
from skillrack.model.context import Context, UserKey, user_key
from skillrack.model.events import CatalogChanged, Event, ServerState, ServerStateChanged, ServerStatus
from skillrack.model.store import Store
from skillrack.sources.config.pins import ListedPins, Pins
from skillrack.sources.config.spec import ServerSpec
from skillrack.sources.mcp.connections import MAX_USERS, missing_context_field, not_sent, spec_for_user, user_values
from skillrack.sources.mcp.context import ServerContext
from skillrack.sources.mcp.server import Server
from skillrack.sources.mcp.transports.http.logins import login_required
from skillrack.support.errors import Diagnostic, DiagnosticError, ToolError, mask_error, sdk_problem
from skillrack.support.limits import secret_problem

if TYPE_CHECKING:
    from skillrack.sources.mcp.transports.http.oauth import OAuth
    from skillrack.sources.mcp.transports.http.oauth_client import OAuthClient

MAX_LISTS = 500
"""A server keeps the tools of this many users in memory. Those of any other user are listed again when needed."""

_IDLE_SECONDS = 30.0
# `logins()` comes before a listing of all tools, which one slow server must not hold up for long.
_LOGINS_SECONDS = 10.0

_Key = tuple[UserKey, tuple[tuple[str, str], ...]]
"""The user, and the values for their `user_headers`."""


@dataclass
class _User:
    server: Server
    catalog: Catalog
    last_used: float
    login_id: str | None

    @property
    def is_busy(self) -> bool:
        return bool(self.server.connections.shared and self.server.connections.shared.calls)


class MultiUserServer(Server, UserSource):
    """An ordinary Server while `connections.lists_per_user` is false."""

    def __init__(self, spec: ServerSpec, context: ServerContext) -> None:
        super().__init__(spec, context)
        self._users: dict[_Key, _User] = {}
        self._pins: Sequence[Pins] = ()
        self._oauth_client: OAuthClient | None = None
        self._problem: DiagnosticError | None = None

    # Server

    def status(self) -> ServerStatus:
        status = super().status()
        if not self.connections.lists_per_user or status.state != "idle":
            return status
        if self._problem:
            return replace(status, state="failed", error=self._problem.message)
        return replace(status, state="ready")

    def configure(self, specs: Sequence[ServerSpec]) -> bool:
        spec = specs[0]
        if not self.specs or not spec.usable or spec.launch_digest != self.spec.launch_digest:
            self._oauth_client = None
            has_logins = spec.usable and spec.entry.per_user
            state = self._context.state
            self._problem = _why_logins_cannot_be_kept(state.store.backend, state.secret) if has_logins else None
            self._list_per_user(has_logins)
        must_open = super().configure(specs)
        for key, user in self._users.items():
            user.server.configure(self._specs_for(key))
        if self.connections.lists_per_user:
            self.lists.reset()
        return must_open

    def pin(self, pins: Sequence[Pins]) -> None:
        self._pins = pins
        super().pin(pins)
        for user in self._users.values():
            user.server.pin(pins)

    async def current_pins(self) -> ListedPins | None:
        if not self.has_logins:
            pins = await super().current_pins()
            return None if self.connections.lists_per_user else pins
        # The lock pins what the server lists for the person who has run `skillrack login`.
        spec = replace(self.spec, copy_of=self.spec)
        server = Server(spec, self._context.for_user(Catalog(lambda _: None), None))
        server.configure([spec])
        try:
            return await server.current_pins()
        finally:
            await server.stop(drain=False)

    async def open(self, *, lazy: bool) -> None:
        await (self.start() if self.connections.lists_per_user else super().open(lazy=lazy))

    async def start(self) -> None:
        if self.connections.lists_per_user:
            self.connections.ensure_shared()
            self._report()
        else:
            await super().start()

    async def stop(self, *, drain: bool) -> None:
        self._forget(*self._users)
        await super().stop(drain=drain)

    def remove(self) -> None:
        self._list_per_user(False)
        super().remove()

    async def refresh(self) -> None:
        self._forget(*self._users)
        await super().refresh()

    def _report(self) -> None:
        shared = self.connections.shared
        if shared and shared.was_refused and self.spec.entry.user_headers:
            self._list_per_user(True)
            self.connections.configure(self.spec, restart=True)
            self.lists.reset()
        super()._report()

    def _diagnostics(self, state: ServerState) -> Iterator[Diagnostic]:
        yield from super()._diagnostics(state)
        if self._problem and self.specs:
            yield self.spec.failed(self._problem).diagnostics[-1]

    def _list_per_user(self, is_on: bool) -> None:
        self._forget(*self._users)
        self._context.latest_definitions.pop(self.spec.id, None)
        self.connections.lists_per_user = is_on
        self._context.writer.set_user_source(self.spec.id, self if is_on else None)

    # UserSource

    @property
    def has_logins(self) -> bool:
        return self.spec.entry.per_user

    def is_for(self, context: Context) -> bool:
        return all(not spec.roles or spec.roles & context.roles for spec in self.specs)

    def catalog_for(self, context: Context) -> Catalog | None:
        with suppress(ToolError):
            if user := self._users.get(self._key(context)):
                user.last_used = time.monotonic()
                return user.catalog
        return None

    async def update(self, context: Context) -> None:
        key = self._key(context)
        oauth = await self._oauth(context) if self.has_logins else None
        if not await self._check_login(key, oauth):
            raise login_required(self.spec, "")
        await self._list(key, oauth)

    async def is_logged_in(self, context: Context) -> bool:
        try:
            key = self._key(context)
            oauth = await self._oauth(context) if self.has_logins else None
        except ToolError:
            return False
        if not await self._check_login(key, oauth):
            return False
        try:
            async with asyncio.timeout(_LOGINS_SECONDS):
                await self._list(key, oauth)
        except TimeoutError:
            pass
        except ToolError as error:
            if error.code != "unavailable":
                self._forget(key)
            return error.code != "login_required"
        return True

    async def begin_login(self, context: Context, redirect_uri: str) -> str:
        with self._masked_errors():
            return await (await self._oauth(context)).begin_login(redirect_uri)

    async def finish_login(self, context: Context, callback_url: str) -> bool:
        with self._masked_errors():
            if not await (await self._oauth(context)).finish_login(callback_url):
                return False
        self._forget_user(context)
        await self.is_logged_in(context)
        return True

    async def logout(self, context: Context) -> None:
        with self._masked_errors():
            await (await self._oauth(context)).logout()
        self._forget_user(context)

    # Users

    def _key(self, context: Context) -> _Key:
        """Raises `denied` for a caller who cannot be told from others."""
        values = user_values(self.spec, context) if self.spec.entry.user_headers else {}
        user = self._require_user(context) if self.has_logins or not values else user_key(context)
        return user, tuple(values.items())

    def _require_user(self, context: Context) -> UserKey:
        if not (user := user_key(context)).user_id:
            raise missing_context_field(self.spec, "user_id")
        return user

    def _specs_for(self, key: _Key) -> list[ServerSpec]:
        return [spec_for_user(self.spec, dict(key[1]), _IDLE_SECONDS), *self.specs[1:]]

    async def _list(self, key: _Key, oauth: "OAuth | None") -> None:
        self.connections.require_shared()
        # The entry may have changed while the login was read, and its token must not go to another address.
        if not self.connections.lists_per_user or (oauth and oauth.client) is not self._oauth_client:
            raise not_sent(self.spec, "has just been changed", "Retry.")
        login_id = oauth.login_id if oauth else None
        # A new login, which any worker may have finished, may be to another account with other tools.
        if key in self._users and self._users[key].login_id != login_id:
            self._forget(key)
        if key not in self._users:
            self._forget(*self._to_make_room(self._users, MAX_LISTS))
            catalog = Catalog(partial(self._on_user_event, key), from_tenant=self.spec.from_tenant, logs=False)
            specs = self._specs_for(key)
            server = Server(specs[0], self._context.for_user(catalog, oauth))
            # The user's connections are among those for which stopping this server waits.
            server.connections.retiring = self.connections.retiring
            server.pin(self._pins)
            server.configure(specs)
            self._users[key] = _User(server, catalog, time.monotonic(), login_id)
        lists = self._users[key].server.lists
        await lists.wait_for_tools()
        await lists.wait_opened()

    def _on_user_event(self, key: _Key, event: Event) -> None:
        if isinstance(event, CatalogChanged):
            if subscribers := self._context.state.user_subscribers.get(key[0]):
                subscribers.deliver_soon(self._context.runner, event)
        elif isinstance(event, ServerStateChanged) and event.state == "ready":
            others = [each for each, user in self._users.items() if each != key and user.server.connections.is_live()]
            for oldest in self._to_make_room(others, MAX_USERS):
                connections = self._users[oldest].server.connections
                connections.configure(connections.spec, restart=True)

    def _to_make_room(self, keys: Collection[_Key], limit: int) -> list[_Key]:
        """Return the least recently used of `keys` that must go for one more to fit. A user with a call stays."""
        unused = (key for key in keys if not self._users[key].is_busy)
        return nsmallest(len(keys) + 1 - limit, unused, key=lambda key: self._users[key].last_used)

    def _forget_user(self, context: Context) -> None:
        user = user_key(context)
        self._forget(*(key for key in self._users if key[0] == user))

    def _forget(self, *keys: _Key) -> None:
        """Drop these users' tools, and close their connections once their calls have ended."""
        for key in keys:
            if user := self._users.pop(key, None):
                user.server.remove()

    # Logins

    async def _check_login(self, key: _Key, oauth: "OAuth | None") -> bool:
        with self._masked_errors():
            if oauth is None or await oauth.is_logged_in():
                return True
        self._forget(key)
        return False

    async def _oauth(self, context: Context) -> "OAuth":
        user = self._require_user(context)
        if self._problem:
            advice = f"{self._problem.message} {self._problem.hint}"
            raise not_sent(self.spec, "cannot keep logins", developer_hint=advice)
        while self._oauth_client is None:
            spec = self.spec
            client = await self._context.runner.threads.run(self._new_oauth_client, spec)
            if not self.has_logins:
                raise not_sent(spec, "has just been changed", "Retry.")
            if spec is self.spec:
                self._oauth_client = self._oauth_client or client
        from skillrack.sources.mcp.transports.http.oauth import OAuth

        return OAuth(self._oauth_client, user)

    def _new_oauth_client(self, spec: ServerSpec) -> "OAuthClient":
        """This method runs in a thread, because importing the SDK would stall the loop."""
        from skillrack.sources.mcp.transports.http.login_store import login_store
        from skillrack.sources.mcp.transports.http.oauth_client import OAuthClient

        state = self._context.state
        store = login_store(None if isinstance(state.store.backend, MemoryStore) else state.store, state.secret or "")
        return OAuthClient(spec, self._context.pool(spec), store)

    @contextmanager
    def _masked_errors(self) -> Iterator[None]:
        try:
            yield
        except DiagnosticError as problem:
            advice = self.spec.masker.text(f"{problem.message} {problem.hint or ''}")
            raise not_sent(self.spec, "is not set up correctly", developer_hint=advice) from None
        except ToolError as error:
            raise mask_error(error, self.spec.masker) from None


def _why_logins_cannot_be_kept(store: Store, secret: str | None) -> DiagnosticError | None:
    if problem := sdk_problem("OAuth"):
        return DiagnosticError("server_sdk_too_old", *problem)
    if isinstance(store, MemoryStore):
        return None
    if getattr(type(store), "compare_and_set", Store.compare_and_set) is Store.compare_and_set:
        message = f"the store cannot keep its users' logins: {type(store).__name__} lacks compare_and_set."
        return DiagnosticError("server_invalid", message, "Add that method of skillrack.extend.Store.")
    if too_short := secret_problem(secret or ""):
        message = f"its users' logins cannot be kept in a shared store. {too_short}"
        hint = "Give every worker the same SKILLRACK_SECRET, or Registry(secret=)."
        return DiagnosticError("server_invalid", message, hint)
    return None
