"""Calls that outlive a request. From 2026 on a question ends the request, while the server that asks still waits."""

import asyncio
import secrets
from collections.abc import Callable, Coroutine
from typing import Any

from mcp_types import ElicitResult

from skillrack.runtime.threads import resolve_future
from skillrack.serve import questions
from skillrack.serve.exchange import Exchange
from skillrack.serve.wire import Json
from skillrack.types.errors import ToolError
from skillrack.types.result import Result

PREFIX = "paused."
_MOST_PAUSED = 10_000
_CANCELLED = ElicitResult(action="cancel")

_Asked = tuple[Json, asyncio.Future[ElicitResult]]


class Pausable:
    """A call in a task of its own. `exchange` is the request that now waits for it."""

    def __init__(self, exchange: Exchange, call: Callable[["Pausable"], Coroutine[Any, Any, Result]]) -> None:
        self.exchange = exchange
        self.turns: asyncio.Queue[_Asked | None] = asyncio.Queue()
        self._ended: asyncio.Future[ElicitResult] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(call(self))
        self.task.add_done_callback(lambda _: self.turns.put_nowait(None))

    async def put(self, params: Json) -> ElicitResult:
        answer: asyncio.Future[ElicitResult] = asyncio.get_running_loop().create_future()
        self.turns.put_nowait((params, answer))
        await asyncio.wait([answer, self._ended], return_when="FIRST_COMPLETED")
        return (answer if answer.done() else self._ended).result()

    def end(self) -> None:
        """An older server's question waits in a task of the connection's, which cancelling the call does not reach."""
        self.task.cancel()
        resolve_future(self._ended, _CANCELLED)

    async def progress(self, progress: float, total: float | None, message: str | None) -> None:
        await self.exchange.progress(progress, total, message)


class Paused:
    def __init__(self) -> None:
        self._calls: dict[tuple[Any, ...], tuple[Pausable, asyncio.Future[ElicitResult], asyncio.TimerHandle]] = {}

    async def follow(self, call: Pausable) -> Result | Json:
        """The call's result, or its next question."""
        try:
            while (asked := await call.turns.get()) and len(self._calls) >= _MOST_PAUSED:
                resolve_future(asked[1], _CANCELLED)
        except asyncio.CancelledError:
            call.end()
            raise
        if asked is None:
            call.end()
            return call.task.result()
        state = PREFIX + secrets.token_urlsafe(24)
        key = _key(call.exchange, state)
        expiry = asyncio.get_running_loop().call_later(questions.ANSWER_SECONDS, self._abandon, key)
        self._calls[key] = call, asked[1], expiry
        return questions.input_required(asked[0], state)

    async def resume(self, exchange: Exchange, state: str) -> Result | Json:
        if (found := self._calls.pop(_key(exchange, state), None)) is None:
            # Never started afresh, as the tool has already run up to its question.
            message = "The call that asked this question is not waiting here: it has ended, or is on another replica."
            hint = "Check whether it took effect before you repeat it. Behind a load balancer, the client must stick."
            return Result(error=ToolError("transport", message, hint=hint))
        call, answer, expiry = found
        expiry.cancel()
        call.exchange = exchange
        resolve_future(answer, questions.answer_in(exchange))
        return await self.follow(call)

    def _abandon(self, key: tuple[Any, ...]) -> None:
        self._calls.pop(key)[0].end()


def _key(exchange: Exchange, state: str) -> tuple[Any, ...]:
    return state, exchange.context.user_id, exchange.message["method"], exchange.params["name"]
