"""What a sandbox gives its executor, what it gets back, and how a failed executor becomes a failed call."""

import asyncio
import logging
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Protocol

from skillrack.model.result import Result
from skillrack.support import limits
from skillrack.support.errors import ToolError

log = logging.getLogger("skillrack")

# An executor gets this long on top of a job's timeout, and as long again to stop once it is cancelled.
_GRACE_SECONDS = 5.0
# This much of each of stdout and stderr is kept, which is already more than a model can read.
OUTPUT_BYTES = limits.MIB
_RUN_MODULE = "import runpy, sys; sys.path.append(sys.argv.pop(1)); runpy.run_module(sys.argv.pop(1), None, '__main__')"


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """One command, and all that it may reach besides the system's programs and a temporary folder of its own.

    Paths are absolute paths on the host's machine, and `argv` and `env` refer to them. Each covers all that is below
    it, and may not exist. Where one is inside another, the inner one decides.

    Attributes:
        argv: The program and its arguments. The program is looked up on the `PATH` in `env`.
        cwd: The working folder. This alone does not make its contents readable.
        env: All of its environment variables. They may hold secrets.
        input: The text for its standard input.
        writable: The files and folders that it may read and change. The changes are kept.
        readable: The files and folders that it may only read.
        hidden: The files and folders that it may neither read nor change.
        immovable: Folders and links inside `writable` that it may not rename, remove or replace. The same holds for
            each path in `writable`, `readable` and `hidden`.
        links: Symbolic links to create for it, such as `/node_modules`, each mapped to its readable target.
        network: Whether it may use the whole network.
        allowed_hosts: What it may reach although `network` is False, each as `hostname:port`. A hostname may start with
            `*.`, for all names below it. Refuse a name that resolves to a private address, unless that is listed too.
        timeout: The seconds after which it must be killed.
        memory: The bytes that its processes and temporary files may use together.
    """

    argv: tuple[str, ...]
    cwd: str
    env: Mapping[str, str] = field(repr=False)
    input: str = field(repr=False)
    writable: tuple[str, ...]
    readable: tuple[str, ...]
    hidden: tuple[str, ...]
    immovable: tuple[str, ...] = ()
    links: Mapping[str, str]
    network: bool
    allowed_hosts: tuple[str, ...] = ()
    timeout: float
    memory: int


@dataclass(frozen=True, slots=True)
class Completed:
    """The outcome of `Sandbox.run`. A tool may return it as its result.

    Attributes:
        returncode: The exit status, or 128 plus the number of the signal that ended the command. It is 137 for a
            command that was stopped at the sandbox's memory or process limit, and `stderr` then names the limit.
        stdout: The standard output, decoded as UTF-8. Past 1 MiB it is cut, and ends with a note that says so.
        stderr: The error output, decoded and cut in the same way.
    """

    returncode: int
    stdout: str
    stderr: str

    def as_result(self) -> Result:
        """Convert to a tool's result.

        Returns:
            A result with both streams as its text and the three fields as its structured data. It is an `execution`
            error unless `returncode` is 0.
        """
        data = asdict(self)
        text = _as_text(self.stdout, self.stderr)
        message = f"The command exited with status {self.returncode}.\n{text}"
        return Result(text, data, ToolError("execution", message, data) if self.returncode else None)


class Executor(Protocol):
    """Runs a sandbox's commands, for `Sandbox(workspace, executor=)`.

    Nothing else confines a command, so an executor must enforce each field of the job, or refuse the job.

    An executor may also have `async command(job) -> list[str]`, which `Sandbox.command` and sandboxed MCP servers need.
    It returns a command line that runs the job with the variables and streams of the process that starts it.
    """

    async def run(self, job: Job) -> Completed:
        """Run one command, and leave none of its processes running, also when this is cancelled.

        An executor that is 5 s past the job's timeout is cancelled. An exception that is not listed here is logged, and
        fails the call with `execution`.

        Args:
            job: The command, with its limits and the paths that it may reach.

        Returns:
            Its exit status and output.

        Raises:
            ToolError: `unavailable` to refuse a job that asks for something that this executor cannot do.
            subprocess.TimeoutExpired: The command was killed at `job.timeout`, or because this was cancelled. The
                caller gets the error's `stdout` and `stderr` as the output so far.
        """


async def execute(executor: Executor, job: Job, caller_timed_out: Callable[[], bool]) -> Completed:
    """Run `job`, and return in bounded time whatever the executor does. Raises ToolError.

    `caller_timed_out` tells whether a cancellation is the caller's own timeout, which also gets the output so far.
    """
    started = time.monotonic()
    task = asyncio.create_task(_outcome(executor, job))
    try:
        await asyncio.wait([task], timeout=job.timeout + _GRACE_SECONDS)
    except asyncio.CancelledError:
        if not caller_timed_out():
            raise
    finally:
        if was_cancelled := task.cancel():
            await asyncio.wait([task], timeout=_GRACE_SECONDS)
    outcome = task.result() if task.done() and not task.cancelled() else None
    if isinstance(outcome, Completed):
        return outcome
    if isinstance(outcome, ToolError):
        raise outcome
    seconds = min(job.timeout, round(time.monotonic() - started, 1))
    if isinstance(outcome, TimeoutExpired):
        raise _timeout_error(seconds, outcome)
    hint = "The outcome is unknown: check whether it took effect before you repeat it."
    if was_cancelled or isinstance(outcome, TimeoutError):
        message = f"The sandbox's executor gave no result within {seconds:g} s."
        raise ToolError("timeout", message, {"seconds": seconds, "stdout": "", "stderr": ""}, hint)
    log.error("The sandbox's executor failed.", exc_info=outcome)
    # The model gets only the type, because the text of an exception may hold an address or a key.
    name = type(outcome).__name__ if outcome else "CancelledError"
    raise ToolError("execution", f"The sandbox's executor failed with {name}.", hint=hint) from outcome


def not_run(problem: str, advice: str | None = None, *, hint: str | None = None) -> ToolError:
    """Return the error for a command that cannot be run. `advice` is for the developer, and `hint` for the model."""
    return ToolError("unavailable", f"The command was not run: {problem}", hint=hint, developer_hint=advice)


def decode_output(output: bytes | bytearray) -> str:
    """Return one of a command's streams as text, cut at the limit."""
    note = f"\n[cut at the limit of {limits.format_size(OUTPUT_BYTES)}]" if len(output) > OUTPUT_BYTES else ""
    return output[:OUTPUT_BYTES].decode(errors="replace") + note


def module_command(module: str) -> list[str]:
    """Return the command line that runs one of our modules outside a sandbox, with only the standard library.

    Python then ignores its variables and its working folder, which are the command's.
    """
    return [sys.executable, "-I", "-S", "-c", _RUN_MODULE, str(Path(__file__).parents[3]), module]


async def _outcome(executor: Executor, job: Job) -> Completed | Exception:
    """The error is returned, because asyncio would log it if it were raised after the caller has stopped waiting."""
    try:
        completed = await executor.run(job)
        if not isinstance(completed, Completed):
            raise TypeError(f"Executor.run must return a Completed, not {type(completed).__name__}.")
    except Exception as error:
        return error
    return completed


def _timeout_error(seconds: float, expired: TimeoutExpired) -> ToolError:
    streams = (expired.stdout or "", expired.stderr or "")
    stdout, stderr = (each.decode(errors="replace") if isinstance(each, bytes) else each for each in streams)
    message = f"The command was stopped after {seconds:g} s.\n{_as_text(stdout, stderr)}".rstrip()
    hint = "What it wrote to the workspace is kept. Do less in one call."
    details = {"seconds": seconds, "stdout": stdout, "stderr": stderr}
    return ToolError("timeout", message, details, hint, developer_hint="Raise the sandbox's timeout.")


def _as_text(stdout: str, stderr: str) -> str:
    return stdout + (f"\n[stderr]\n{stderr}" if stderr else "")
