"""One MCP session over a transport, in either era of the protocol, and the check that its server still responds."""

import asyncio
import contextvars
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from skillrack.sources.config.spec import ServerSpec
from skillrack.sources.mcp.call import (
    Ask,
    RecentCallers,
    ServerCall,
    TaskPoller,
    answer_question,
    answer_questions,
    related_task_id,
    url_elicitations,
    user_accepts_all,
)
from skillrack.sources.mcp.handshake import ENVELOPE, Handshake, ServerInfo
from skillrack.sources.mcp.protocol import errors, requests, trace
from skillrack.sources.mcp.protocol.errors import RpcError
from skillrack.sources.mcp.subscriptions import ResourceUpdates, Subscription
from skillrack.sources.mcp.transport_base import REQUEST_ERRORS, ConnectionLostError, Transport
from skillrack.support.errors import ToolError
from skillrack.support.jsondata import JsonObject
from skillrack.support.loop import LoopRunner
from skillrack.support.text import shorten

PROBE_SECONDS = 5.0
"""How long a server may take to answer the probe, once no earlier call can be holding it up."""
_POLL_SECONDS = 0.1

# The SDKs use these values for the rounds of questions in one call, and for the pause before a repeated request.
_MAX_ROUNDS = 10
_REPEAT_SECONDS = 0.25
_CANCEL_TASK_SECONDS = 10.0

_LISTS = ("tools", "prompts", "resources")
_LIST_CHANGED = {f"notifications/{name}/list_changed": name for name in _LISTS}


class _HealthCheck:
    """Probes a server after a request went unanswered.

    A server with one thread answers nothing while it works. So the calls that were sent before the probe may run to
    their end first. Later ones are queued behind the probe, and cannot be what delays it.

    Attributes:
        state: "silent" while the probe is overdue, and "dead" once no earlier call explains that.
        on_change: Called when `state` may have changed.
    """

    def __init__(self, probe: Callable[[], Awaitable[object]], running: Collection[ServerCall]) -> None:
        self.state: Literal["responsive", "silent", "dead"] = "responsive"
        self.on_change: Callable[[], None] = lambda: None
        self._probe = probe
        self._running = running
        """A live view of the calls in flight."""
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        """Begin a check, unless one is under way."""
        if not self._tasks:
            steps = self._await_answer(), self._time_silence(list(self._running))
            self._tasks = [asyncio.create_task(step, context=contextvars.Context()) for step in steps]

    def stop(self) -> None:
        """End the check, because the server has shown that it responds, or the session has closed."""
        while self._tasks:
            self._tasks.pop().cancel()
            self._set("responsive")

    async def _await_answer(self) -> None:
        await self._probe()
        self.stop()

    async def _time_silence(self, earlier: list[ServerCall]) -> None:
        now = began = busy_at = time.monotonic()
        while now < busy_at + PROBE_SECONDS:
            if now >= began + PROBE_SECONDS:
                self._set("silent")
            await asyncio.sleep(_POLL_SECONDS)
            now = time.monotonic()
            if any(now < call.protected_until or call in self._running for call in earlier):
                busy_at = now
        self._set("dead")

    def _set(self, state: Literal["responsive", "silent", "dead"]) -> None:
        self.state = state
        self.on_change()


class HeaderMismatchError(RpcError):
    """The server refused a call before running it, because our copy of the tool's `x-mcp-header` marks is stale."""


@dataclass(eq=False)
class Session:
    """Sends requests in the form that the server's era needs, and is its transport's MessageHandler.

    It ends when its transport closes.
    """

    _spec: ServerSpec
    _runner: LoopRunner
    _on_list_changed: Callable[[str], None] | None
    """Takes "tools", "prompts" or "resources" when that list may have changed. A user's own connection has none."""
    _ask: Ask | None
    """Answers the questions that belong to no call."""

    def __post_init__(self) -> None:
        self.protocol_version: str | None = None
        self.pid: int | None = None
        self.resource_updates = ResourceUpdates(self._send, self._runner)
        self._from_tenant = self._spec.from_tenant
        self._announced_lists: list[str] = []
        self._subscription = Subscription(self._report_gap)
        self._envelope: JsonObject = {}
        self._progress_tokens = requests.random_ids()
        self._calls: dict[object, ServerCall] = {}
        self._recent_callers = RecentCallers()
        # The probe is not `ping`, which the modern era has dropped and some older servers ignore.
        self.health = _HealthCheck(lambda: self._send_quietly("tools/list", {}), self._calls.values())

    @property
    def hears_of_changes(self) -> bool:
        """Whether the server will tell this session when its tools change."""
        return "tools" in self._announced_lists and self._subscription.is_open

    # Lifetime

    async def open(
        self, transport: Transport, *, probe_seconds: float | None, has_read_input: Callable[[], bool] | None = None
    ) -> None:
        """Make the handshake. The arguments and errors are those of `Handshake`."""
        await self.attach(transport, await Handshake(transport, has_read_input).run(probe_seconds))

    async def attach(self, transport: Transport, info: ServerInfo) -> None:
        """Use a transport whose server has introduced itself."""
        self.transport = transport
        self.closed = transport.closed
        self.closed.add_done_callback(self._close)
        self.info = info
        self.uses_param_headers = info.modern and self._spec.entry.url is not None
        self.protocol_version = info.protocol_version
        self._envelope = ENVELOPE if info.modern else {}
        self.resource_updates.modern = info.modern
        if self._on_list_changed:
            self._announced_lists = [name for name in _LISTS if info.declares(name, "listChanged")]
        if not info.modern:
            # A local server announces its changes on stdout. A remote one opens a stream after the handshake.
            self._subscription.set_open(self._spec.entry.command is not None)
            await transport.confirm_handshake()
        elif self._announced_lists:
            await self._subscription.listen(self._send, {f"{name}ListChanged": True for name in self._announced_lists})

    def _close(self, _: object) -> None:
        self._subscription.stop()
        self.resource_updates.close()
        self.health.stop()
        self._recent_callers.close()

    # Our requests

    async def request(self, method: str, params: JsonObject) -> JsonObject:
        """Send a request that belongs to no caller, such as a listing. Raises what `Transport.request` does."""
        try:
            result = await self._send(method, params)
        except asyncio.CancelledError:
            self._check_health()
            raise
        self._require_complete(result)
        return result

    async def call(self, method: str, params: JsonObject, call: ServerCall) -> JsonObject:
        """Send a caller's request, and return its final result after any questions, repeats and polling.

        Raises:
            HeaderMismatchError: The call did not run, and can be sent again with the current definition.
            RpcError, ToolError, ConnectionLostError: As `Transport.request` does.
        """
        token = next(self._progress_tokens)
        params["_meta"] = {"progressToken": token, **self._envelope}
        if trace_context := self._trace_context():
            params["_meta"] |= trace_context
        self._calls[token] = call
        may_ask_later = not self._envelope
        try:
            try:
                result = await self.transport.request(method, params)
            except RpcError as error:
                result = await self._recover(error, method, params, call)
            if result.get("resultType", "complete") != "complete" or "task" in params:
                result = await self._continue(result, method, params, call)
            # Only a tool goes on working once it has responded. The other requests just read.
            may_ask_later = may_ask_later and method == "tools/call"
        except asyncio.CancelledError:
            self._check_health()
            raise
        finally:
            del self._calls[token]
            if may_ask_later:
                self._recent_callers.add(call.invocation)
        self.health.stop()
        return result

    async def _send(self, method: str, params: JsonObject) -> JsonObject:
        meta = self._envelope | (self._trace_context() or {})
        return await self.transport.request(method, params | {"_meta": meta} if meta else params)

    async def _send_quietly(self, method: str, params: JsonObject, seconds: float | None = None) -> None:
        # An error is a response too, and a lost connection is the supervisor's to handle.
        with suppress(*REQUEST_ERRORS, TimeoutError):
            async with asyncio.timeout(seconds):
                await self._send(method, params)

    def _trace_context(self) -> dict[str, str] | None:
        """A tenant's server gets no trace context, because baggage may hold anything that the host knows."""
        return None if self._from_tenant else trace.current()

    async def _recover(self, error: RpcError, method: str, params: JsonObject, call: ServerCall) -> JsonObject:
        """Handle an error for a call's first request. If the user accepts the URLs that it names, repeat it once."""
        self.health.stop()
        if error.code == errors.HEADER_MISMATCH and self.uses_param_headers:
            raise HeaderMismatchError(error.code, error.message, error.data)
        if not (elicitations := url_elicitations(error)):
            raise error
        if await user_accepts_all(self._spec.id, elicitations, call.ask):
            try:
                return await self.transport.request(method, params)
            except RpcError as repeated:
                if repeated.code != error.code:
                    raise
                elicitations = url_elicitations(repeated) or elicitations
        urls = [each["url"] for each in elicitations]
        message = f"The server needs the user to visit {', '.join(urls)} first: {error.message}"
        details = {"code": error.code, "urls": urls}
        raise ToolError("execution", message, details, "Retry once the user has finished there.")

    async def _continue(self, result: JsonObject, method: str, params: JsonObject, call: ServerCall) -> JsonObject:
        """Take a first result that is not final through its rounds of questions and its task."""
        try:
            rounds = 0
            while result.get("resultType") == "input_required":
                rounds += 1
                if rounds > _MAX_ROUNDS:
                    raise ToolError("execution", f"The server still wanted more input after {_MAX_ROUNDS} rounds.")
                result = await self.transport.request(method, params | await self._inputs(result, call))
            if self.info.modern and result.get("resultType") == "task":
                result = await self._follow_task(result, call)
            elif "task" in params and isinstance(result.get("task"), dict):
                result = await self._follow_task(result["task"], call)
        except ConnectionLostError as error:
            # This is never a NotSentError: the server has seen the call, even if the last request did not reach it.
            raise ConnectionLostError(str(error)) from None
        self._require_complete(result)
        return result

    async def _inputs(self, result: JsonObject, call: ServerCall) -> JsonObject:
        inputs = {} if result.get("requestState") is None else {"requestState": result["requestState"]}
        if responses := await answer_questions(self._spec.id, result.get("inputRequests"), call.ask):
            return inputs | {"inputResponses": responses}
        await asyncio.sleep(_REPEAT_SECONDS)
        return inputs

    async def _follow_task(self, task: JsonObject, call: ServerCall) -> JsonObject:
        poller = TaskPoller(self._spec.id, self._send, call, task)
        try:
            return await (poller.modern_result() if self.info.modern else poller.legacy_result())
        except BaseException:
            if poller.running and not self.closed.done():
                self._runner.spawn(self._send_quietly("tasks/cancel", poller.params, _CANCEL_TASK_SECONDS))
            raise

    def _require_complete(self, result: JsonObject) -> None:
        kind = result.get("resultType")
        if self.info.modern and kind not in (None, "complete"):
            message = f"The server's result has the unknown resultType {shorten(repr(kind))}."
            advice = "The server may need a newer version of skillrack."
            raise ToolError("invalid_output", message, hint="The outcome is unknown.", developer_hint=advice)

    def _check_health(self) -> None:
        if not self.closed.done():
            self.health.start()

    # For the transport

    def call_of(self, params: JsonObject) -> ServerCall | None:
        """Return the running call for which we send a request with these params, if there is one."""
        return self._calls.get(params["_meta"].get("progressToken")) if "_meta" in params else None

    def stream_changed(self, *, is_open: bool) -> None:
        """The stream for the server's notifications has opened, or has ended or broken."""
        self._subscription.set_open(is_open)
        if is_open:
            self.resource_updates.report_gap()

    def handle_notification(self, method: str, params: JsonObject) -> None:
        if method == requests.PROGRESS:
            call = self._calls.get(requests.normalize_id(params.get("progressToken")))
            if call and (progress := requests.parse_progress(params)):
                self.health.stop()
                call.progress = progress[:2]
                call.report(*progress)
        elif method in _LIST_CHANGED and self._on_list_changed:
            self._on_list_changed(_LIST_CHANGED[method])
        elif method == "notifications/resources/updated" and isinstance(params.get("uri"), str):
            self.resource_updates.updated(params["uri"])
        elif method == "notifications/subscriptions/acknowledged":
            self._acknowledged(params.get("notifications"))

    async def handle_request(self, method: str, params: JsonObject, related: JsonObject | None) -> JsonObject:
        if method == "ping":
            return {}
        return await answer_question(self._spec.id, method, params, self._who_answers(params, related or {}))

    def _who_answers(self, params: JsonObject, related: JsonObject) -> Ask | None:
        """Return who answers a question, or None to decline it, as for a call that has ended."""
        if task_id := related_task_id(params) or related.get("taskId"):
            return next((call.ask for call in self._calls.values() if call.task_id == task_id), None)
        if requests.progress_token(related) is not None:
            call = self.call_of(related)
            return call.ask if call else None
        # A modern server asks about a call in that call's result, so this question cannot belong to one.
        return None if self._envelope else self._recent_callers.choose(self._calls.values(), self._ask)

    def _acknowledged(self, honoured: object) -> None:
        if not isinstance(honoured, dict):
            self._subscription.set_open(True)
        elif honoured.get("resourceSubscriptions"):
            self.resource_updates.acknowledged()
        elif self._announced_lists:
            # The stream counts as open only if the server honours the first list that was asked for. The tools come
            # first, so `hears_of_changes` can rely on an open stream.
            self._subscription.set_open(bool(honoured.get(f"{self._announced_lists[0]}ListChanged")))

    def _report_gap(self) -> None:
        for name in self._announced_lists:
            self.handle_notification(f"notifications/{name}/list_changed", {})
