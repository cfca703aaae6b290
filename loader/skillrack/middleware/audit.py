"""One line of JSON for every call, refusals too."""

import json
import logging
import os
from datetime import UTC, datetime
from time import perf_counter

from skillrack.types.call import Call, Proceed
from skillrack.types.errors import ToolError
from skillrack.types.result import Result
from skillrack.types.text import shorten

log = logging.getLogger("skillrack")

FORMAT_VERSION = 1


class AuditLog:
    """Appends to `path`, which only its owner can read. While it cannot be written to, no call runs.

    Argument values may be secret, so they are written only with `arguments=True`.
    """

    def __init__(self, path: str | os.PathLike[str], *, arguments: bool = False) -> None:
        self._path = os.path.abspath(os.path.expanduser(path))
        self._arguments = arguments
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        self._append(b"")

    async def __call__(self, call: Call, proceed: Proceed) -> Result:
        if call.dry_run:
            return await proceed(call)
        try:
            self._append(b"")
        except OSError as error:
            log.error("The audit log %s cannot be written: %s.", self._path, error.strerror)
            raise ToolError("unavailable", "The call was not run: the host cannot write its audit log.") from error
        context, tool = call.context, call.tool
        record = {
            "version": FORMAT_VERSION,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "execution_id": context.execution_id,
            "parent_execution_id": context.parent_execution_id,
            "user_id": context.user_id,
            "roles": sorted(context.roles),
            "agent_id": context.agent_id,
            "thread_id": context.thread_id,
            "tool": shorten(call.name, 200),
            "kind": tool and tool.kind,
            "server": tool and tool.server,
            "decision": None,
            "outcome": "cancelled",
        }
        # Written down now, as later middleware may change them in place.
        arguments = f',"arguments":{json.dumps(call.arguments, default=str)}' if self._arguments else ""
        began = perf_counter()
        try:
            result = await proceed(call)
            record |= {"decision": result.decision, "outcome": result.error.code if result.error else "ok"}
            return result
        finally:
            line = json.dumps(record | {"duration": round(perf_counter() - began, 6)}, default=str)
            try:
                self._append(f"{line[:-1]}{arguments}}}\n".encode())
            except OSError as error:
                # The tool has run, and hiding its result would invite the model to run it again.
                log.error("The audit log %s cannot be written: %s. Lost: %s", self._path, error.strerror, line)

    def _append(self, data: bytes) -> None:
        # One write in append mode keeps lines from several processes whole. Opening anew follows a rotated log.
        fd = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            while data:
                data = data[os.write(fd, data) :]
        finally:
            os.close(fd)
