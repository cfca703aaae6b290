"""A caller's requests other than `tools/call`. They only read, so one whose connection breaks is sent again."""

import asyncio
import posixpath
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import unquote

from skillrack.model.binding import Invocation
from skillrack.model.context import Context
from skillrack.model.result import LINK_READER_KEY, Result, raw_content, replace_result
from skillrack.model.tool import resource_reader
from skillrack.sources.mcp import results
from skillrack.sources.mcp.call import ServerCall
from skillrack.sources.mcp.definitions import Listed
from skillrack.sources.mcp.lists import ServerLists
from skillrack.sources.mcp.protocol import metadata
from skillrack.sources.mcp.protocol.errors import INVALID_PARAMS, METHOD_NOT_FOUND, RESOURCE_NOT_FOUND, RpcError
from skillrack.sources.mcp.supervisor import Supervisor
from skillrack.sources.mcp.transport_base import REQUEST_ERRORS, ConnectionLostError
from skillrack.support.backoff import Backoff
from skillrack.support.errors import ToolError, mask_error
from skillrack.support.jsondata import JsonObject
from skillrack.support.loop import run_on
from skillrack.support.text import Masker, shorten
from skillrack.support.threads import resolve_future

if TYPE_CHECKING:
    from mcp_types import ContentBlock

_MAX_ATTEMPTS = 3
_MIN_RESUBSCRIBE_SECONDS = 0.25
_MAX_RESUBSCRIBE_SECONDS = 30.0

_OnUpdate = Callable[[str], None]
_Started = asyncio.Future[ToolError | None]


class Requester:
    """Implements `ServerFeatures` for one server, at the location that it has now. Its methods work from any loop."""

    def __init__(self, lists: ServerLists) -> None:
        self.lists = lists
        self._connections = lists.connections
        self._runner = lists.connections.context.runner
        self.from_tenant = lists.connections.spec.from_tenant
        self.location = lists.connections.location
        self.use(Listed())

    def use(self, listed: Listed) -> None:
        """Take note of what the server offers."""
        self.completes = listed.completes
        self.sends_updates = listed.sends_updates
        uris = (_normalized(each["uri"]) for each in listed.skills.values())
        self._skill_folders = tuple(uri.rpartition("/")[0] + "/" for uri in uris)

    async def list_skills_again(self) -> None:
        await run_on(self._runner.loop, self.lists.refresh_skills())

    async def request(self, invocation: Invocation, method: str, params: JsonObject) -> JsonObject:
        # A skill's files are hidden here, because as plain resources they would escape its policy and its digests.
        if method == "resources/read" and self._is_skill_file(params["uri"]):
            raise _not_found(params["uri"], "it is a file of a skill: call the skill")
        response, credentials = await self.request_unmasked(invocation, method, params)
        if method == "resources/list" and self._skill_folders:
            listed = metadata.objects(response.get("resources"))
            response["resources"] = [each for each in listed if not self._is_skill_file(str(each.get("uri")))]
        return results.mask(response, credentials) if credentials else response

    def _is_skill_file(self, uri: str) -> bool:
        return bool(self._skill_folders) and _normalized(uri).startswith(self._skill_folders)

    async def request_unmasked(
        self, invocation: Invocation, method: str, params: JsonObject
    ) -> tuple[JsonObject, Masker]:
        """Like `request`, for a response whose digest is checked first. The caller must apply the returned masker."""
        return await run_on(self._runner.loop, self._send(invocation, method, params))

    async def _send(self, invocation: Invocation, method: str, params: JsonObject) -> tuple[JsonObject, Masker]:
        attempts = 0
        while True:
            attempts += 1
            supervisor = self._connections.for_caller(invocation.context, self.location)
            try:
                with supervisor:
                    session = await supervisor.acquire()
                    call = ServerCall(invocation, supervisor.mask_credentials)
                    return results.bounded(await session.call(method, dict(params), call)), supervisor.credential_masker
            except REQUEST_ERRORS as error:
                # A server may have resources and no templates, or the reverse.
                if isinstance(error, RpcError) and error.code == METHOD_NOT_FOUND and method in metadata.LISTS:
                    return {metadata.LISTS[method][0]: []}, supervisor.credential_masker
                if attempts == _MAX_ATTEMPTS or not isinstance(error, ConnectionLostError):
                    raise _tool_error(error, supervisor, params.get("uri")) from None

    # Updates

    async def subscribe(self, invocation: Invocation, uri: str, on_update: Callable[[str], None]) -> Callable[[], None]:
        return await run_on(self._runner.loop, self._subscribe(invocation.context, uri, on_update))

    async def _subscribe(self, context: Context, uri: str, on_update: _OnUpdate) -> Callable[[], None]:
        started: _Started = self._runner.loop.create_future()
        task = self._runner.spawn(self._stay_subscribed(context, uri, on_update, started))
        try:
            if error := await started:
                raise error
        except BaseException:
            task.cancel()
            raise
        return partial(self._runner.call_soon, task.cancel)

    async def _stay_subscribed(self, context: Context, uri: str, on_update: _OnUpdate, started: _Started) -> None:
        """Subscribe on each new connection. `started` gets the outcome of the first attempt."""
        backoff = Backoff(_MIN_RESUBSCRIBE_SECONDS, _MAX_RESUBSCRIBE_SECONDS)
        while True:
            began = time.monotonic()
            try:
                # A subscription needs no approval, so it follows the server to a new location.
                supervisor = self._connections.for_caller(context, self._connections.location)
                await self._follow(supervisor, uri, on_update, started)
            except ToolError as error:
                resolve_future(started, error)
            if time.monotonic() - began > _MAX_RESUBSCRIBE_SECONDS:
                backoff.reset()
            await asyncio.sleep(backoff.next_delay())

    async def _follow(self, supervisor: Supervisor, uri: str, on_update: _OnUpdate, started: _Started) -> None:
        """Subscribe, and return when the connection has closed."""
        try:
            with supervisor:
                session = await supervisor.acquire()
            async with (
                asyncio.timeout(supervisor.spec.entry.timeout_seconds) as subscribing,
                session.resource_updates.subscribed(uri, on_update),
            ):
                subscribing.reschedule(None)
                if started.done():
                    # The resource may have changed while nobody was listening.
                    on_update(uri)
                resolve_future(started, None)
                # A subscription does not count as a call, which would keep the server from being stopped or replaced.
                while session is supervisor.live():
                    supervisor.last_used = time.monotonic()
                    idle_timeout = supervisor.spec.entry.idle_timeout_seconds
                    await asyncio.wait([session.closed], timeout=idle_timeout and idle_timeout / 2)
        except (*REQUEST_ERRORS, TimeoutError) as error:
            raise _tool_error(error, supervisor, uri) from None


def name_reader_in_links(result: Result, invocation: Invocation, lists: ServerLists) -> Result:
    """Return `result` with the name of the caller's resource reader in each link. For the registry's loop only."""
    content = raw_content(result)
    for block in content:
        if not isinstance(block, str) and block.type == "resource_link":
            lists.link_returned()
            reader = invocation.view.name_of(resource_reader(lists.connections.spec.id))
            return replace_result(result, content=[_with_reader(each, reader) for each in content])
    return result


def _normalized(uri: str) -> str:
    """Return one form for all the ways of writing a URI that a server might take as equal."""
    return posixpath.normpath(unquote(uri).strip().replace("\\", "/").casefold().replace("://", ":/", 1))


def _tool_error(error: Exception, supervisor: Supervisor, uri: str | None) -> ToolError:
    """Return the masked error for a failed request, which may be about the resource at `uri`."""
    if isinstance(error, RpcError):
        is_missing = error.code in (RESOURCE_NOT_FOUND, INVALID_PARAMS)
        error = _not_found(uri, error.message) if uri and is_missing else results.from_error(error)
    if not isinstance(error, ToolError):
        message = f'Server "{supervisor.spec.id}" was lost ({str(error) or "no response"}).'
        error = ToolError("transport", message, hint="Try again.")
    return mask_error(error, supervisor.masker)


def _not_found(uri: str, reason: str) -> ToolError:
    message = f"There is no resource {shorten(uri)!r} ({reason.rstrip('.')})."
    return ToolError("not_found", message, {"uri": uri}, "Leave uri out to list the resources.")


def _with_reader(block: "ContentBlock | str", reader: str | None) -> "ContentBlock | str":
    if isinstance(block, str) or block.type != "resource_link":
        return block
    # A server must not be able to name a tool of its own choice.
    meta = {key: value for key, value in (block.meta or {}).items() if key != LINK_READER_KEY}
    return block.model_copy(update={"meta": meta | {LINK_READER_KEY: reader} if reader else meta or None})
