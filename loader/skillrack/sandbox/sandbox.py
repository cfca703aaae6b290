"""Runs commands under bubblewrap. If it is missing or does not work, they are refused, never run without it."""

import asyncio
import os
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from skillrack.runtime.process import ChildProcess, minimal_environment
from skillrack.sandbox.bubblewrap import MEMORY_BYTES, Bubblewrap, failure_hint
from skillrack.sandbox.denylist import is_denied
from skillrack.types import limits
from skillrack.types.errors import ToolError
from skillrack.types.result import Result

# For each of stdout and stderr. It is already more than a model can read.
_OUTPUT_BYTES = 1 * limits.MIB
_PROBE_SECONDS = 30
# numpy reserves about 40 MiB for each of its threads, which on a large machine would use up the memory limit.
_MAX_COMPUTE_THREADS = 8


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
        data = {"returncode": self.returncode, "stdout": self.stdout, "stderr": self.stderr}
        text = self.stdout + (f"\n[stderr]\n{self.stderr}" if self.stderr else "")
        if self.returncode:
            message = f"The command exited with status {self.returncode}.\n{text}"
            return Result(text, data, ToolError("execution", message, data))
        return Result(text, data)


class Sandbox:
    """Runs commands in isolation, under bubblewrap on Linux.

    A command can read the system's programs and the running Python. It sees no home folder and none of the host's
    environment variables. It may use 2 GiB of memory and 512 processes and threads.

    Args:
        workspace: The working folder, and the only one whose changes are kept. It is created at first use.
        network: Whether commands share the host's network, including its loopback interface.
    """

    def __init__(self, workspace: str | os.PathLike[str], network: bool = False) -> None:
        self.workspace = Path(workspace).expanduser().resolve()
        self.network = network
        self._bubblewrap: Bubblewrap | None = None

    def __repr__(self) -> str:
        return f"Sandbox({str(self.workspace)!r}, network={self.network})"

    async def run(
        self,
        argv: Sequence[str | os.PathLike[str]],
        *,
        input: str = "",
        timeout: float = limits.DEFAULT_TIMEOUT_SECONDS,
        readable: Iterable[str | os.PathLike[str]] = (),
    ) -> Completed:
        """Run a program and wait for it. No process that it starts outlives it.

        Args:
            argv: The program and its arguments. For a shell line, pass `["sh", "-c", line]`.
            input: The text to write to its standard input.
            timeout: The seconds after which it is killed.
            readable: More files and folders that it may read, at the same paths as on the host.

        Returns:
            Its exit status and output. A status other than 0 does not raise.

        Raises:
            ToolError: `timeout` if it ran for too long, and otherwise as for `command`.
            TypeError: `argv` is a string, or is empty.
        """
        if isinstance(argv, str) or not argv:
            raise TypeError('argv must be a list, such as ["ls", "-l"]. For a shell line, pass ["sh", "-c", line].')
        command = await self.command([os.fspath(word) for word in argv], readable=map(os.path.abspath, readable))
        return await _run(command, self.environment({}), input, timeout)

    async def command(self, argv: Sequence[str], *, readable: Iterable[str] = (), cwd: str | None = None) -> list[str]:
        """Build the command line that runs a program in the sandbox, for a caller that starts the process itself.

        Args:
            argv: The program and its arguments.
            readable: The absolute paths of more files and folders that it may read.
            cwd: Its working folder, if not the workspace. This does not make the folder's contents readable.

        Returns:
            The command line. Start it with the variables from `environment`.

        Raises:
            ToolError: `denied` for a command on the denylist, `invalid_arguments` for an argument with a NUL
                character, and `unavailable` if bubblewrap does not work or the workspace cannot be created.
        """
        if any("\0" in word for word in argv):
            raise ToolError("invalid_arguments", "An argument of the command contains a NUL character.")
        if is_denied(argv):
            message = "The command was not run: it would erase or stop the system, which no tier permits."
            raise ToolError("denied", message)
        try:
            self.workspace.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ToolError("unavailable", f"The sandbox's workspace cannot be created: {error.strerror}.") from None
        if self._bubblewrap is None:
            self._bubblewrap = await self._find_bubblewrap()
        return self._command(self._bubblewrap, argv, readable, cwd)

    def environment(self, own: Mapping[str, str]) -> dict[str, str]:
        """Build the environment for a command line from `command`.

        The variables are not part of the command line, because every user of the machine can read that.

        Args:
            own: The program's own variables, which override the defaults.

        Returns:
            All variables to start the process with.
        """
        variables = {
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), "/usr/local/bin", "/usr/bin", "/bin"]),
            "HOME": "/tmp",
            "LANG": "C.UTF-8",
        }
        if (os.cpu_count() or 1) > _MAX_COMPUTE_THREADS:
            variables["OMP_NUM_THREADS"] = str(_MAX_COMPUTE_THREADS)
        if self.network:
            variables |= {
                name: value for name, value in minimal_environment().items() if name.upper().endswith("_PROXY")
            }
        return {**variables, **own}

    def _command(
        self, bubblewrap: Bubblewrap, argv: Sequence[str], readable: Iterable[str] = (), cwd: str | None = None
    ) -> list[str]:
        workspace = str(self.workspace)
        return bubblewrap.command(
            argv,
            workspace=workspace,
            network=self.network,
            readable=readable,
            cwd=cwd or workspace,
            memory=MEMORY_BYTES,
        )

    async def _find_bubblewrap(self) -> Bubblewrap:
        path = shutil.which("bwrap")
        if path is None:
            hint = "Install it, for example with `apt install bubblewrap`. It runs only on Linux."
            raise ToolError("unavailable", "The command was not run: the sandbox needs bubblewrap (bwrap).", hint=hint)
        env = self.environment({})
        usage = await _run([path, "--help"], env, "", _PROBE_SECONDS)
        bubblewrap = Bubblewrap(path, usage.stdout)
        # Try it first, because its own failure cannot be told apart from that of a real command.
        probe = await _run(self._command(bubblewrap, ["true"]), env, "", _PROBE_SECONDS)
        if probe.returncode:
            message = f"The command was not run: bubblewrap does not work here: {probe.stderr.strip()}"
            raise ToolError("unavailable", message, hint=failure_hint(probe.stderr))
        return bubblewrap


class _CapturedProcess(ChildProcess):
    def __init__(self) -> None:
        super().__init__()
        self._output = {1: bytearray(), 2: bytearray()}

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        if len(self._output[fd]) <= _OUTPUT_BYTES and isinstance(data, bytes):
            self._output[fd] += data

    def text(self, fd: int) -> str:
        output = self._output[fd]
        note = f"\n[cut at the limit of {limits.format_size(_OUTPUT_BYTES)}]" if len(output) > _OUTPUT_BYTES else ""
        return output[:_OUTPUT_BYTES].decode(errors="replace") + note


async def _run(command: list[str], env: Mapping[str, str], input: str, timeout: float) -> Completed:
    child = _CapturedProcess()
    try:
        await child.spawn(command, env)
        if not child.stdin.is_closing():
            child.stdin.write(input.encode())
            child.stdin.write_eof()
        await asyncio.wait([child.drained], timeout=timeout)
        if not child.drained.done():
            raise ToolError("timeout", f"The command was stopped after {timeout:g} s.")
    except OSError as error:
        raise ToolError("unavailable", f"The command could not be started: {error.strerror}.") from None
    finally:
        await child.stop(gently=False)
    return Completed(child.status or 0, child.text(1), child.text(2))
