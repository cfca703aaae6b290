"""One caller's request while a server works on it: its progress, its questions for the user, and its task."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from skillrack.model.binding import Invocation
from skillrack.model.call import Question
from skillrack.sources.mcp.protocol import elicitation, metadata
from skillrack.sources.mcp.protocol.errors import METHOD_NOT_FOUND, URL_ELICITATION_REQUIRED, RpcError
from skillrack.sources.mcp.protocol.headers import ParamHeaders
from skillrack.sources.mcp.transport_base import ConnectionLostError, SendRequest
from skillrack.support import jsondata
from skillrack.support.errors import ToolError
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import shorten

log = logging.getLogger("skillrack")

Ask = Callable[[Question], Awaitable[Any]]

RECENT_SECONDS = 300.0
"""How long after a call a server may still ask about it. A server never says when it has finished working."""
MAX_QUESTIONS = 100
"""The limit for one call. Each question is shown to a person, and suspends the call's timeout."""
# These texts are limited because they stay in memory: progress in a queue, and a question until a person answers.
_MAX_PROGRESS_CHARS = 10_000
_MAX_QUESTION_CHARS = 1_000_000
# The URLs in one error are limited, because each is shown to a person.
_MAX_URLS = 10

_RUNNING = ("working", "input_required")
_DEFAULT_POLL_SECONDS = 0.5
_MIN_POLL_SECONDS = 0.05
_MAX_POLL_SECONDS = 30.0
# A task keeps running on the server, so one failed poll must not lose its result.
_MAX_FAILED_POLLS = 3


@dataclass(slots=True, eq=False)
class ServerCall:
    """What a session needs to know of a call while it runs.

    Attributes:
        invocation: The caller's side of the call.
        mask: Masks the credentials in a progress message or a question.
        param_headers: The arguments that HTTP headers must repeat.
        protected_until: The monotonic time until which the server is not restarted for being silent, even if the caller
            has stopped waiting. The server may be in the middle of a write.
        task_id: The server's task for this call, once it has made one.
        progress: The last progress and total that the server reported.
        questions: How many the server has asked.
    """

    invocation: Invocation
    mask: Callable[[str], str]
    param_headers: ParamHeaders | None = None
    protected_until: float = 0.0
    task_id: str | None = None
    progress: tuple[float, float | None] | None = None
    questions: int = 0

    def report(self, progress: float, total: float | None, message: str | None) -> None:
        self.invocation.progress(progress, total, message and shorten(self.mask(message), _MAX_PROGRESS_CHARS))

    async def ask(self, question: Question) -> Any:
        self.questions += 1
        if self.questions > MAX_QUESTIONS:
            return None
        return await self.invocation.ask(replace(question, message=self.mask(question.message)))


async def answer_question(
    server_id: str, method: Any, params: Any, ask: Ask | None, key: str | None = None
) -> JsonObject:
    """Return the result for a server's request. Without `ask`, or if that fails, the question is declined.

    Raises:
        RpcError: The request is not a question.
    """
    if method != elicitation.METHOD:
        raise RpcError(METHOD_NOT_FOUND, f"This client does not offer {shorten(str(method))}.")
    if jsondata.too_deep(params) or len(jsondata.compact(params)) > _MAX_QUESTION_CHARS:
        return {"action": "decline"}
    question = elicitation.parse_question(server_id, params if isinstance(params, dict) else {}, key)
    try:
        return elicitation.answer_result(question, await ask(question) if ask else None)
    except Exception:
        log.exception('The question of server "%s" could not be answered, and is declined.', server_id)
        return {"action": "decline"}


async def answer_questions(server_id: str, input_requests: Any, ask: Ask, skip: Collection[str] = ()) -> JsonObject:
    """Return the `inputResponses` for a modern server's `inputRequests`, except those whose key is in `skip`."""
    if not isinstance(input_requests, dict):
        return {}
    if len(input_requests.keys() | set(skip)) > MAX_QUESTIONS:
        raise ToolError("execution", f"The server asked more than the limit of {MAX_QUESTIONS} questions.")
    return {
        key: await answer_question(server_id, request.get("method"), request.get("params"), ask, key)
        for key, request in input_requests.items()
        if key not in skip and isinstance(request, dict)
    }


def url_elicitations(error: RpcError) -> list[JsonObject]:
    """Return the URL elicitations in error -32042, with which a server of 2025-11-25 refuses a call."""
    listed = error.data.get("elicitations") if isinstance(error.data, dict) else None
    found = [each for each in metadata.objects(listed) if isinstance(each.get("url"), str)]
    return found[:_MAX_URLS] if error.code == URL_ELICITATION_REQUIRED else []


async def user_accepts_all(server_id: str, elicitations: list[JsonObject], ask: Ask) -> bool:
    """Ask the user to visit each URL, until one is not accepted. Return True if all were."""
    for params in elicitations:
        if (await answer_question(server_id, elicitation.METHOD, params, ask))["action"] != "accept":
            return False
    return True


class RecentCallers:
    """Who has used a connection lately.

    On a shared stream, a server from before 2026 does not say which call a question is about. Such a question goes to
    a caller only if it cannot be about anyone else's call.
    """

    def __init__(self) -> None:
        self._latest: Invocation | None = None
        self._latest_until = 0.0
        self._others_until = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def add(self, invocation: Invocation) -> None:
        """Record a call that has ended."""
        latest = self._latest
        if latest is not None and latest.view is not invocation.view and not invocation.same_user(latest):
            self._others_until = self._latest_until
        self._latest = invocation
        self._latest_until = time.monotonic() + RECENT_SECONDS
        if self._timer is None:
            self._forget_when_expired()

    def choose(self, running: Collection[ServerCall], default: Ask | None) -> Ask | None:
        """Return who answers a question that names no call: `default` if none is running, None to decline it."""
        now = time.monotonic()
        if now < self._others_until:
            return None
        if not running:
            return default
        call, *others = running
        if self._latest is not None and now < self._latest_until and not call.invocation.same_user(self._latest):
            return None
        return call.ask if all(call.invocation.same_caller(other.invocation) for other in others) else None

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._latest = None

    def _forget_when_expired(self) -> None:
        """Drop the latest invocation once it has expired, because it keeps its arguments and its view alive."""
        remaining = self._latest_until - time.monotonic()
        if remaining > 0:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(remaining, self._forget_when_expired, context=contextvars.Context())
        else:
            self._timer = None
            self._latest = None


def related_task_id(params: JsonObject) -> str | None:
    """Return the task that a server's request says it belongs to."""
    match params:
        case {"_meta": {"io.modelcontextprotocol/related-task": {"taskId": str(id)}}}:
            return id
    return None


@dataclass(eq=False)
class TaskPoller:
    """Polls a call that the server runs as a task, in the design of 2025-11-25 or that of the tasks extension.

    Each change of the task's status is reported as progress, and so restarts the call's timeout.

    Raises:
        ToolError: The task has no id.
    """

    _server_id: str
    _request: SendRequest
    _call: ServerCall
    _task: JsonObject

    def __post_init__(self) -> None:
        if not isinstance(id := self._task.get("taskId"), str):
            raise ToolError("invalid_output", "The server started a task, but gave no id for it.")
        self._call.task_id = id
        self.params = {"taskId": id}
        self._reported: tuple[Any, Any] | None = None
        self._reports = 0

    @property
    def running(self) -> bool:
        return self._task.get("status") in _RUNNING

    async def modern_result(self) -> JsonObject:
        """Return the call's result under the extension, where `tasks/get` carries the questions and the outcome."""
        answered: set[str] = set()
        # The first description has no outcome, even if the task has already ended.
        if not self.running:
            await self._poll()
        while self.running:
            self._report_status()
            pending = self._task.get("inputRequests")
            if responses := await answer_questions(self._server_id, pending, self._call.ask, answered):
                answered.update(responses)
                await self._request("tasks/update", self.params | {"inputResponses": responses})
            await asyncio.sleep(self._interval())
            await self._poll()
        if self._task.get("error") is not None:
            raise RpcError.from_json(self._task["error"])
        if not isinstance(result := self._task.get("result"), dict):
            raise self._no_result()
        return result

    async def legacy_result(self) -> JsonObject:
        """Return the call's result under 2025-11-25, where `tasks/result` blocks and brings the questions."""
        while self._task.get("status") == "working":
            self._report_status()
            await asyncio.sleep(self._interval())
            await self._poll()
        if self._task.get("status") == "cancelled":
            raise self._no_result()
        result = asyncio.ensure_future(self._request("tasks/result", self.params))
        try:
            while self.running and not result.done():
                self._report_status()
                await asyncio.wait([result], timeout=self._interval())
                if not result.done():
                    await self._poll()
            return await result
        except RpcError:
            if self._task.get("status") == "failed" and self._task.get("statusMessage"):
                raise self._no_result() from None
            raise
        finally:
            result.cancel()

    async def _poll(self) -> None:
        for attempts_left in reversed(range(_MAX_FAILED_POLLS)):
            try:
                self._task = await self._request("tasks/get", self.params)
                return
            except (ConnectionLostError, ToolError) as error:
                if not attempts_left:
                    # The code `unavailable` would wrongly say that nothing ran.
                    raise ConnectionLostError(getattr(error, "message", str(error)).rstrip(".")) from None
                retry_after = error.details.get("retry_after") if isinstance(error, ToolError) else None
                await asyncio.sleep(retry_after or min(self._interval(), _DEFAULT_POLL_SECONDS))

    def _interval(self) -> float:
        milliseconds = self._task.get("pollIntervalMs", self._task.get("pollInterval"))
        if not isinstance(milliseconds, int | float):
            return _DEFAULT_POLL_SECONDS
        return max(_MIN_POLL_SECONDS * 1000, min(_MAX_POLL_SECONDS * 1000, milliseconds)) / 1000

    def _report_status(self) -> None:
        status = self._task.get("status")
        message = self._task.get("statusMessage")
        if (status, message) != self._reported:
            self._reported = status, message
            self._reports += 1
            progress, total = self._call.progress or (self._reports, None)
            self._call.report(progress, total, message if isinstance(message, str) else status)

    def _no_result(self) -> ToolError:
        status = self._task.get("status")
        message = self._task.get("statusMessage")
        if status not in ("failed", "cancelled"):
            return ToolError("invalid_output", f"The server's task is {shorten(repr(status))} and has no result.")
        outcome = "failed" if status == "failed" else "was cancelled"
        return ToolError("execution", f"The server's task {outcome}{f': {message}' if message else '.'}")
