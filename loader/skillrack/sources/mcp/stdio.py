"""JSON-RPC over a child's pipes, with no task or queue between the pipe and the caller.

The SDK's stdio client costs several times the CPU a call, and importing it delays every start by a third of a second.
"""

import asyncio
from contextlib import suppress
from itertools import count
from typing import Any

from pydantic_core import to_json

from skillrack.runtime.process import ChildProcess
from skillrack.runtime.threads import resolve_future
from skillrack.sources.mcp.connection import (
    MOST_SERVER_REQUESTS,
    NEVER_CANCELLED,
    ConnectionLostError,
    Json,
    NotSentError,
    Peer,
    Progress,
    RpcError,
    cancellation,
    unreadable_answer,
)
from skillrack.sources.mcp.framing import Framer
from skillrack.sources.mcp.outbox import Outbox
from skillrack.types import jsondata, limits
from skillrack.types.errors import ToolError
from skillrack.types.text import Masker, shorten
from skillrack.types.tool import Tool

_STDERR_BYTES = 16 * limits.KIB
_STDERR_LINES = 12
# Between a pipe closing and the exit status arriving.
_LAST_WORDS_SECONDS = 0.25


class StdioChannel(ChildProcess):
    def __init__(self, peer: Peer, masker: Masker) -> None:
        super().__init__()
        self.closed: asyncio.Future[str] = self.loop.create_future()
        self._peer = peer
        self._masker = masker
        self._framer = Framer(self._received, self._refused)
        self._ids = count(1)
        self._pending: dict[int, tuple[asyncio.Future[Any], Progress | None]] = {}
        self._answering: dict[str, asyncio.Task[None]] = {}
        self._stderr = b""
        self._ending = False
        self.drained.add_done_callback(lambda _: self._close())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._outbox = Outbox(self.stdin)

    async def request(
        self, method: str, params: Json, progress: Progress | None = None, tool: Tool | None = None
    ) -> Json:
        id = next(self._ids)
        if progress:
            params = {**params, "_meta": {**params.get("_meta", {}), "progressToken": id}}
        sent = self._send(id, "params", params, f'"id":{id},"method":"{method}"')
        if not sent:
            raise NotSentError(await asyncio.shield(self.closed))
        answer = self.loop.create_future()
        self._pending[id] = answer, progress
        try:
            outcome = await answer
        finally:
            if self._pending.pop(id, None) and not self._outbox.take_back(id) and method not in NEVER_CANCELLED:
                self._notify(*cancellation(id))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome  # type: ignore[no-any-return]

    async def notify(self, method: str, params: Json) -> None:
        self._notify(method, params)

    def stderr_tail(self) -> str:
        # Masked before it is cut into lines. The first line may start in the middle of a secret, so it goes.
        lines = self._masker.text(self._stderr.decode(errors="replace")).splitlines()
        if len(self._stderr) >= _STDERR_BYTES:
            lines = lines[1:] or [lines[0][-200:]]
        return "\n".join([shorten(line.rstrip(), 400) for line in lines if line.strip()][-_STDERR_LINES:])

    async def stop(self, *, gently: bool = True) -> None:
        self._close("it was stopped")
        await super().stop(gently=gently)

    def _send(self, key: object, field: str, payload: Any, ending: str) -> bool:
        if self._ending or self.stdin.is_closing():
            return False
        body = b'{"jsonrpc":"2.0","%s":%s' % (field.encode(), to_json(payload))
        self._outbox.put(key, body, f",{ending}}}\n".encode())
        # A write to a dead server fails on the spot.
        return not self.stdin.is_closing()

    def _notify(self, method: str, params: Json) -> None:
        with suppress(ToolError):
            self._send(object(), "params", params, f'"method":"{method}"')

    def pause_writing(self) -> None:
        self._outbox.paused = True

    def resume_writing(self) -> None:
        self._outbox.paused = False
        self._outbox.flush()

    def pipe_data_received(self, fd: int, data: Any) -> None:
        if fd == 1:
            self._framer.feed(data)
        else:
            self._stderr = (self._stderr + data[-_STDERR_BYTES:])[-_STDERR_BYTES:]

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self._framer.feed(b"\n")
        if fd != 2:
            self._ending = True
            self.loop.call_later(_LAST_WORDS_SECONDS, self._close)

    def process_exited(self) -> None:
        self._ending = True
        super().process_exited()

    def _close(self, reason: str | None = None) -> None:
        if self.closed.done():
            return
        self._ending = True
        reason = reason or self.how_it_ended()
        pending, self._pending = self._pending, {}
        # First, so that whoever is woken by a failed call finds the connection closed.
        self.closed.set_result(reason)
        for id, (answer, _) in pending.items():
            resolve_future(answer, (NotSentError if self._outbox.take_back(id) else ConnectionLostError)(reason))
        for task in self._answering.values():
            task.cancel()

    def _received(self, message: Json) -> None:
        method = message.get("method")
        if method is None:
            if "result" in message or "error" in message:
                self._answered(message)
            return
        params = message.get("params")
        if not isinstance(method, str) or self.closed.done():
            return
        params = params if isinstance(params, dict) else {}
        if isinstance(message.get("id"), str | int):
            self._requested(jsondata.compact(message["id"]), method, params)
        elif method == "notifications/progress":
            self._progressed(params)
        elif method == "notifications/cancelled":
            id = params.get("requestId")
            if isinstance(id, str | int) and (task := self._answering.get(jsondata.compact(id))):
                task.cancel()
        else:
            self._peer.notified(method, params)

    def _answered(self, message: Json) -> None:
        # A late, repeated or unknown id finds nobody.
        waiting = self._pending.pop(_number(message.get("id")), None)
        if waiting is None:
            return
        outcome, error = message.get("result"), message.get("error")
        if error is not None:
            error = error if isinstance(error, dict) else {"message": error}
            outcome = RpcError(error.get("code"), error.get("message"), error.get("data"))
        elif not isinstance(outcome, dict):
            outcome = ToolError("invalid_output", "The server's answer is not a JSON object.")
        resolve_future(waiting[0], outcome)

    def _refused(self, id: int, why: str) -> None:
        if waiting := self._pending.pop(id, None):
            resolve_future(waiting[0], unreadable_answer(why))

    def _progressed(self, params: Json) -> None:
        _, progress = self._pending.get(_number(params.get("progressToken")), (None, None))
        done, total, message = params.get("progress"), params.get("total"), params.get("message")
        if progress and isinstance(done, int | float):
            progress(
                done, total if isinstance(total, int | float) else None, message if isinstance(message, str) else None
            )

    def _requested(self, id: str, method: str, params: Json) -> None:
        if id not in self._answering and len(self._answering) < MOST_SERVER_REQUESTS:
            self._answering[id] = self.loop.create_task(self._answer(id, method, params))
            self._answering[id].add_done_callback(lambda _: self._answering.pop(id))

    async def _answer(self, id: str, method: str, params: Json) -> None:
        try:
            field, payload = "result", await self._peer.requested(method, params)
        except RpcError as error:
            field, payload = "error", {"code": error.code, "message": str(error)}
        with suppress(ToolError):
            self._send(object(), field, payload, f'"id":{id}')


def _number(id: Any) -> int:
    """Some servers hand a numeric id back as a string, or as 1.0. Ours start at 1."""
    if type(id) is int:
        return id
    if type(id) is float and id.is_integer():
        return int(id)
    return int(id) if isinstance(id, str) and id.isdecimal() and len(id) < 19 else 0
