"""Fetching one of a server's paginated lists, and fetching it again when it may have changed."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from skillrack.sources.mcp.protocol import jsonrpc, metadata
from skillrack.sources.mcp.protocol.errors import METHOD_NOT_FOUND, RpcError
from skillrack.sources.mcp.transport_base import MAX_REASON_CHARS, REQUEST_ERRORS, NotSentError, SendRequest
from skillrack.support import jsondata, limits
from skillrack.support.backoff import Backoff
from skillrack.support.errors import DiagnosticError
from skillrack.support.jsondata import JsonObject
from skillrack.support.loop import LoopRunner
from skillrack.support.text import Masker, shorten

REPORT_TO_AUTHOR = "This is a bug in the server. Report it to its author."

ERRORS = (*REQUEST_ERRORS, DiagnosticError, TimeoutError)
"""What a listing under a timeout raises."""

MAX_AGE_SECONDS = 30.0
"""The lifetime of a list from a remote server that announces no changes, since it may be redeployed unnoticed."""
# Most servers send a `ttlMs` of 0, their SDK's default. Taken literally, it would put a listing before every call.
_ZERO_TTL_SECONDS = 1.0
# A list is used for at least this many times as long as it took to fetch, so that a slow one costs a tenth at most.
_MIN_AGE_FACTOR = 10
_MAX_TTL_MS = 24 * 3600 * 1000
# The limit for all pages of a list together.
_HOST_LIST_LIMIT = jsonrpc.SizeLimit(limits.MESSAGE_BYTES, 5_000_000)
# A tenant's lists have lower limits, because they stay in memory that all tenants share.
MAX_TENANT_ITEMS = 1_000
_TENANT_LIST_LIMIT = jsonrpc.SizeLimit(4 * limits.MIB, 250_000)

_MIN_PAUSE_SECONDS = 0.05
_MAX_PAUSE_SECONDS = 5.0


@dataclass
class FetchedList:
    """A list as the server sent it.

    Attributes:
        items: The entries of all pages.
        problems: Why the list is incomplete, if it is.
        ttl: The shortest `ttlMs` of any page, in seconds. Infinite if there is none.
        duration: The seconds that it took to fetch.
    """

    items: list[Any] = field(default_factory=list)
    problems: list[DiagnosticError] = field(default_factory=list)
    ttl: float = math.inf
    duration: float = 0.0

    def max_age(self, *, remote: bool, hears_of_changes: bool) -> float:
        """Return the seconds for which a call may be decided on this list."""
        if self.ttl > 0:
            age = self.ttl
        elif hears_of_changes:
            age = MAX_AGE_SECONDS
        else:
            age = max(_ZERO_TTL_SECONDS, min(self.duration * _MIN_AGE_FACTOR, MAX_AGE_SECONDS))
        return min(age, MAX_AGE_SECONDS) if remote and not hears_of_changes else age


def max_items(*, from_tenant: bool) -> int:
    return MAX_TENANT_ITEMS if from_tenant else limits.SERVER_TOOLS


async def fetch(request: SendRequest, method: str, key: str, *, from_tenant: bool) -> FetchedList:
    """Request every page of `method`, whose results hold their entries under `key`.

    Raises:
        DiagnosticError: A result is not such a list.
        RpcError, ToolError, ConnectionLostError: As `Session.request` does.
    """
    listing = FetchedList()
    began = time.monotonic()
    # A cursor may be as long as a message, so only its hash is kept.
    cursors: set[int] = set()
    cursor = None
    most = max_items(from_tenant=from_tenant)
    limit = _TENANT_LIST_LIMIT if from_tenant else _HOST_LIST_LIMIT
    size = 0
    values = 0
    while True:
        try:
            page = await request(method, {} if cursor is None else {"cursor": cursor})
        except RpcError as error:
            # A server need not offer every feature. Some that end with an empty cursor refuse it when it comes back.
            if (error.code == METHOD_NOT_FOUND and cursor is None) or cursor == "":
                break
            raise
        items = [jsonrpc.replace_infinity(each, in_definition=True) for each in _items(page, method, key)[: most + 1]]
        if cursor == "" and items == listing.items[: len(items)] and items:
            # Servers written in Go end with an empty cursor, and answer it with the first page.
            break
        encoded = jsondata.compact(items).encode(errors="replace")
        size += len(encoded)
        values += jsonrpc.count_separators(encoded)
        if size > limit.size or values > limit.values:
            message = f"its list of {key} {limit.too_large if size > limit.size else limit.too_many_values}."
            raise DiagnosticError("server_bad_listing", message, f"Have the server list fewer {key}.")
        listing.items += items
        if isinstance(ttl_ms := page.get("ttlMs"), int | float):
            listing.ttl = min(listing.ttl, max(min(ttl_ms, _MAX_TTL_MS), 0) / 1000)
        cursor = page.get("nextCursor")
        if len(listing.items) > most:
            reason = f"it is past the limit of {most:,} {key}"
        elif not isinstance(cursor, str) or (cursor == "" and hash(cursor) in cursors):
            break
        elif hash(cursor) in cursors:
            reason = "it repeats a cursor"
        elif len(cursors) + 1 >= limits.SERVER_PAGES:
            reason = f"it is past the limit of {limits.SERVER_PAGES:,} pages"
        else:
            cursors.add(hash(cursor))
            continue
        del listing.items[most:]
        message = f"its list of {key} is incomplete: {reason}."
        listing.problems.append(DiagnosticError("server_bad_listing", message, REPORT_TO_AUTHOR))
        break
    listing.duration = time.monotonic() - began
    return listing


async def has_resources(request: SendRequest) -> bool:
    """Return whether the server lists a template or a resource. Raises what `fetch` does."""
    # The templates are asked for first, because many servers put all their resources on one long page.
    with suppress(RpcError):
        page = await request("resources/templates/list", {})
        if metadata.objects(page.get("resourceTemplates")) or page.get("nextCursor"):
            return True
    try:
        page = await request("resources/list", {})
    except RpcError as error:
        if error.code == METHOD_NOT_FOUND:
            return False
        raise
    return bool(_items(page, "resources/list", "resources") or page.get("nextCursor"))


def _items(page: JsonObject, method: str, key: str) -> list[Any]:
    if not isinstance(items := page.get(key), list):
        raise DiagnosticError("server_bad_listing", f'its answer to {method} lacks "{key}".', REPORT_TO_AUTHOR)
    return items


def failure_reason(error: Exception, masker: Masker) -> str:
    """Return the masked text of one of `ERRORS` as a clause. It is empty for a timeout."""
    return shorten(masker.text(getattr(error, "message", str(error))), MAX_REASON_CHARS).rstrip(".")


@dataclass(eq=False)
class Refresher:
    """Keeps one list current. Only one listing runs at a time, and all who wait for the list share it.

    After `invalidate`, the list is fetched in the background. Some servers announce a change after every listing, so
    the pause between background listings doubles until `reset_pause` is called. `refresh` skips the pause.

    Attributes:
        expires_at: The monotonic time from which the list may be out of date.
    """

    _runner: LoopRunner
    _load: Callable[[], Coroutine[Any, Any, Exception | None]]
    """Fetches and publishes the list. Its result is that of `refresh`."""
    _is_connected: Callable[[], bool]

    def __post_init__(self) -> None:
        self.expires_at = 0.0
        self._pauses = Backoff(_MIN_PAUSE_SECONDS, _MAX_PAUSE_SECONDS)
        self._version = 0
        """The number of invalidations so far."""
        self._listed_version = 0
        """The value of `_version` when the latest listing began."""
        self._listing: asyncio.Task[Exception | None] | None = None
        self._following: asyncio.Task[None] | None = None

    @property
    def is_busy(self) -> bool:
        """Whether a listing is running or due. Any thread may ask."""
        return self._is_due() or ((listing := self._listing) is not None and not listing.done())

    def invalidate(self) -> None:
        """Note that the list may have changed, and list it again in the background."""
        self._version += 1
        self.expires_at = 0.0
        self.resume()

    def resume(self) -> None:
        """Start listing in the background if a listing is due, as it may be once a session has opened."""
        if self._is_due() and (self._following is None or self._following.done()):
            self._following = self._runner.spawn(self._follow())

    def begin_listing(self) -> int:
        """Note that a listing begins, and return the version to pass to `keep_for`."""
        self._listed_version = self._version
        return self._version

    def keep_for(self, seconds: float, version: int) -> None:
        """Set the lifetime of a list that has arrived, unless it was invalidated while it was fetched."""
        self.expires_at = time.monotonic() + seconds if version == self._version else 0.0

    def reset_pause(self) -> None:
        """Note that a listing has found a real change."""
        self._pauses.reset()

    async def refresh(self) -> Exception | None:
        """Wait for a listing that began after every invalidation so far, and return the result of `load`."""
        version = self._version
        while True:
            if self._listing is None or self._listing.done():
                self.begin_listing()
                self._listing = self._runner.spawn(self._load())
            listing = self._listing
            is_recent = self._listed_version >= version
            await asyncio.wait([listing])
            if listing.cancelled():
                return NotSentError("it has stopped")
            if is_recent:
                return listing.result()

    def cancel(self) -> None:
        """End the running listing and the background task."""
        for task in (self._listing, self._following):
            if task:
                task.cancel()
        self._listing = self._following = None
        self.reset_pause()

    def _is_due(self) -> bool:
        return self._version > self._listed_version and self._is_connected()

    async def _follow(self) -> None:
        while self._is_due():
            await self.refresh()
            await asyncio.sleep(self._pauses.next_delay())
