"""The requests that clients make of a server in the background: listing, completion and subscribing.

Each passes middleware and the checkpoint as a call of the prompt or the resource reader that it is about, with the
MCP method in the argument `method`. Nobody is asked for approval, so one that would need it fails.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from weakref import WeakValueDictionary

from skillrack.core.catalog import Entry
from skillrack.core.checkpoint.pipeline import CallPipeline
from skillrack.core.policy.tool_policy import ToolPolicy
from skillrack.model.binding import Invocation, ServerFeatures, ToolArguments
from skillrack.model.call import PathContext, Question
from skillrack.model.context import user_key
from skillrack.model.result import Result
from skillrack.model.tool import Tool, resource_reader
from skillrack.serve.content import qualify_uri
from skillrack.sources.mcp.protocol import metadata
from skillrack.support.errors import ToolError
from skillrack.support.jsondata import JsonObject
from skillrack.view import View, scope_of

log = logging.getLogger("skillrack")

# A list covers all servers, and one that hangs must not hold it for longer than clients wait.
MAX_SECONDS = 15.0
# The protocol allows no more values in a completion.
MAX_COMPLETIONS = 100

# This limit is for one session or stream. It also bounds the updates that wait to be sent.
MAX_SUBSCRIPTIONS = 1000
# A client can open any number of sessions, and one user must not use up what a server's connection allows.
MAX_SUBSCRIPTIONS_OF_USER = 5000
# A client of HTTP may subscribe before it opens its stream, or have to open it again. It never says that it has left.
_SECONDS_WITHOUT_STREAM = 60.0

_SUBSCRIPTIONS_BY_USER: WeakValueDictionary[Hashable, set[object]] = WeakValueDictionary()
"""By registry and user. Each subscription keeps its user's entry alive."""


def reader(view: View, server: str) -> ToolPolicy | None:
    """Return the view's resource reader for a server, if it has one."""
    scope = scope_of(view)
    name = scope.name_of(resource_reader(server))
    return scope.find(name) if name else None


def readers(view: View) -> dict[str, ToolPolicy]:
    """Return the view's resource readers, by server id."""
    scope = scope_of(view)
    servers = scope.cached("servers", lambda: dict.fromkeys(tool.server for tool in scope.callable_tools()))
    return {server: found for server in servers if server and (found := reader(view, server))}


def features(target: ToolPolicy) -> ServerFeatures:
    """Return the features of the server that a prompt or a resource reader belongs to."""
    assert target.entry.binding.server.features
    return target.entry.binding.server.features


async def call(
    view: View, target: ToolPolicy, arguments: JsonObject, run: Callable[[Invocation], Awaitable[Result]]
) -> Result:
    """Make a call of `target` that executes `run`."""
    entry = target.entry

    async def run_if_permitted(invocation: Invocation) -> Result:
        # Starting a lazy server may have shown that one of its tools is restricted.
        if not invocation.view.has(entry.identity):
            raise ToolError("not_found", f"There is no tool {entry.name!r}.")
        if target.overrides:
            raise ToolError("denied", f"The policy sets or hides arguments of {entry.name}.")
        return await run(invocation)

    # The tool's own schema does not describe these arguments, so the call goes to a copy that accepts any.
    tool = replace(entry.tool, input_schema={"type": "object"})
    binding = replace(entry.binding, tool=tool, run=run_if_permitted)
    variant = Entry(entry.name, entry.identity, binding, from_tenant=entry.from_tenant)
    policy = replace(target, entry=variant, tool=tool, overrides=None)
    scope = replace(scope_of(view), approve=None, elicit=_decline)
    timeout = min(MAX_SECONDS, entry.binding.timeout)
    return await CallPipeline(scope, entry.name, arguments, timeout=timeout, unlisted=policy).run()


async def _decline(question: Question) -> None:
    """Without an `elicit` of its own, the call would put a server's question to the host's."""


async def request(view: View, target: ToolPolicy, method: str, params: JsonObject, **shown: str) -> JsonObject:
    """Return the server's result, or an empty one if the call fails. `shown` are more arguments, for rules to match."""

    async def run(invocation: Invocation) -> Result:
        sent = {key: invocation.arguments[key] for key in params if key in invocation.arguments}
        return Result(structured=await features(target).request(invocation, method, sent))

    result = await call(view, target, {"method": method, **params, **shown}, run)
    if result.error:
        level = logging.WARNING if result.decision == "allowed" else logging.INFO
        log.log(level, "%s for %s failed: %s", method, target.entry.name, result.error.message)
    return result.structured if isinstance(result.structured, dict) and not result.error else {}


async def complete(view: View, target: ToolPolicy, params: JsonObject, **shown: str) -> JsonObject:
    """Return the `completion` that the server gives for `params`, or an empty one."""
    result = await request(view, target, "completion/complete", params, **shown) if features(target).completes else {}
    match result:
        case {"completion": {"values": list(values)} as completion}:
            texts = [value for value in values if isinstance(value, str)][:MAX_COMPLETIONS]
            return metadata.typed_fields(completion, {"total": int, "hasMore": bool}) | {"values": texts}
    return {"values": []}


def server_with_reader(view: View, tool: Tool | None) -> str | None:
    """Return the id of a tool's server, if the view can read that server's resources."""
    return tool.server if tool and tool.server and reader(view, tool.server) else None


class ResourceSubscriptions:
    """One client's subscriptions to resources. Only the gateway's loop may use them.

    Args:
        owner: Kept alive for as long as there is a subscription.
    """

    def __init__(self, owner: object = None) -> None:
        self._owner = owner
        self._unsubscribe: dict[str, Callable[[], None]] = {}
        self._updated: dict[str, None] = {}
        self._streams: set[asyncio.Event] = set()
        self._expiry: asyncio.TimerHandle | None = None

    async def add(self, view: View, uri: str, target: ToolPolicy, own_uri: str) -> Result:
        """Subscribe to `uri`, which the server of `target` knows as `own_uri`, in a call through the checkpoint."""
        loop = asyncio.get_running_loop()
        server = target.entry.identity.server

        def record(updated: str) -> None:
            # The policy may have become stricter since the client subscribed.
            current = reader(view, server)
            verdict = current and current.judge(ToolArguments({"uri": updated}), PathContext())
            if verdict and not verdict.denying_rule and len(self._updated) < MAX_SUBSCRIPTIONS:
                self._updated[updated if uri == own_uri else qualify_uri(server, updated)] = None
                for wakeup in self._streams:
                    wakeup.set()

        def on_update(updated: str) -> None:
            with suppress(RuntimeError):  # This loop has closed.
                loop.call_soon_threadsafe(record, updated)

        async def run(invocation: Invocation) -> Result:
            if not features(target).sends_updates:
                raise ToolError("unavailable", f'The server "{server}" sends no updates for its resources.')
            user = id(scope_of(view).state), user_key(invocation.context)
            of_user = _SUBSCRIPTIONS_BY_USER.setdefault(user, set())
            if uri not in self._unsubscribe and len(self._unsubscribe) >= MAX_SUBSCRIPTIONS:
                raise ToolError("unavailable", f"The limit of {MAX_SUBSCRIPTIONS:,} subscriptions is reached.")
            if len(of_user) >= MAX_SUBSCRIPTIONS_OF_USER:
                limit = f"{MAX_SUBSCRIPTIONS_OF_USER:,} subscriptions for one user"
                raise ToolError("unavailable", f"The limit of {limit} is reached.")
            with ExitStack() as stack:
                # It counts before the server has answered, because many may be asked for at once.
                of_user.add(stack)
                stack.callback(of_user.discard, stack)
                stack.callback(await features(target).subscribe(invocation, invocation.arguments["uri"], on_update))
                self.remove(uri)
                self._unsubscribe[uri] = stack.pop_all().close
            self._schedule_expiry()
            return Result()

        return await call(view, target, {"method": "resources/subscribe", "uri": own_uri}, run)

    def remove(self, uri: str) -> None:
        if unsubscribe := self._unsubscribe.pop(uri, None):
            unsubscribe()

    def close(self) -> None:
        for uri in list(self._unsubscribe):
            self.remove(uri)
        self._schedule_expiry()

    @contextmanager
    def streaming(self, wakeup: asyncio.Event) -> Iterator[None]:
        """Keep the subscriptions while the block runs, and set `wakeup` when `take_updates` may have something."""
        self._streams.add(wakeup)
        self._schedule_expiry()
        if self._updated:
            wakeup.set()
        try:
            yield
        finally:
            self._streams.remove(wakeup)
            self._schedule_expiry()

    def take_updates(self) -> list[str]:
        """Return the URIs that were updated since the last time, each once."""
        updated = list(self._updated)
        self._updated.clear()
        return updated

    def _schedule_expiry(self) -> None:
        if self._expiry:
            self._expiry.cancel()
            self._expiry = None
        if self._unsubscribe and not self._streams:
            self._expiry = asyncio.get_running_loop().call_later(_SECONDS_WITHOUT_STREAM, self.close)
