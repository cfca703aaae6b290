"""Commands under bubblewrap. Where it is missing or does not work, they are refused: nothing ever runs bare."""

import asyncio
import os
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from skillrack.runtime.process import ChildProcess, minimal_environment
from skillrack.sandbox.denylist import is_denied
from skillrack.types import limits
from skillrack.types.errors import ToolError
from skillrack.types.result import Result

_OUTPUT_BYTES = 1 * limits.MIB
_TMP_BYTES = 512 * limits.MIB

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# Not all of /etc, which holds keys and other programs' passwords.
_SETTINGS = ("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "localtime", "mime.types", "fonts")
_NETWORK_SETTINGS = (
    "resolv.conf",
    "hosts",
    "nsswitch.conf",
    "ssl/certs",
    "ssl/openssl.cnf",
    "pki/tls/certs",
    "pki/ca-trust",
)


@dataclass(frozen=True, slots=True)
class Completed:
    """A command that ran to its end. Each stream is cut at 1 MiB, with a mark."""

    returncode: int
    stdout: str
    stderr: str

    def as_result(self) -> Result:
        data = {"returncode": self.returncode, "stdout": self.stdout, "stderr": self.stderr}
        text = self.stdout + (f"\n[stderr]\n{self.stderr}" if self.stderr else "")
        if self.returncode:
            return Result(text, data, ToolError("execution", f"It exited with status {self.returncode}.\n{text}", data))
        return Result(text, data)


class Sandbox:
    """The system read-only, only `workspace` writable, no home folder, a clean environment, no network."""

    def __init__(self, workspace: str | os.PathLike[str], network: bool = False) -> None:
        self.workspace = Path(workspace).expanduser().resolve()
        self.network = network
        self._works = False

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
        """Run a program, which may also read `readable`. Raises `denied`, `unavailable` or `timeout`."""
        if isinstance(argv, str) or not argv:
            raise TypeError('argv is a list, such as ["ls", "-l"]. For a shell line, give ["sh", "-c", line].')
        command = await self.command([os.fspath(word) for word in argv], readable=map(os.path.abspath, readable))
        return await _run(command, self.environment({}), input, timeout)

    async def command(self, argv: Sequence[str], *, readable: Iterable[str] = (), cwd: str | None = None) -> list[str]:
        """The command line that runs `argv` inside. Start it with `environment()`."""
        if any("\0" in word for word in argv):
            raise ToolError("invalid_arguments", "An argument of the command holds a NUL character.")
        if is_denied(argv):
            raise ToolError("denied", "This command is refused under every tier, as it could only do harm.")
        bwrap = shutil.which("bwrap")
        if bwrap is None:
            hint = "Install it (apt install bubblewrap). It needs Linux."
            raise ToolError("unavailable", "The command was not run: the sandbox needs bubblewrap (bwrap).", hint=hint)
        try:
            self.workspace.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ToolError("unavailable", f"The sandbox's workspace cannot be made: {error.strerror}.") from None
        if not self._works:
            # Once a command has started, bubblewrap's own failure cannot be told from the command's.
            trial = await _run([bwrap, *self._options((), None), "--", "true"], self.environment({}), "", 30)
            if trial.returncode:
                message = f"The command was not run: bubblewrap does not work here: {trial.stderr.strip()}"
                raise ToolError("unavailable", message, hint="It needs unprivileged user namespaces.")
            self._works = True
        return [bwrap, *self._options(readable, cwd), "--", *argv]

    def environment(self, own: Mapping[str, str]) -> dict[str, str]:
        """Not given on bubblewrap's command line, where every user of the machine could read it."""
        path = os.pathsep.join([os.path.dirname(sys.executable), "/usr/local/bin", "/usr/bin", "/bin"])
        proxies = {name: value for name, value in minimal_environment().items() if name.upper().endswith("_PROXY")}
        return {"PATH": path, "HOME": "/tmp", "LANG": "C.UTF-8", **(proxies if self.network else {}), **own}

    def _options(self, readable: Iterable[str], cwd: str | None) -> list[str]:
        workspace = str(self.workspace)
        options = ["--unshare-all", "--unshare-user", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
        options += ["--share-net"] if self.network else []
        options += [
            "--proc",
            "/proc",
            "--remount-ro",
            "/proc",
            "--dev",
            "/dev",
            "--size",
            str(_TMP_BYTES),
            "--tmpfs",
            "/tmp",
        ]
        settings = (f"/etc/{name}" for name in (*_SETTINGS, *(_NETWORK_SETTINGS if self.network else ())))
        # Outer folders first, or one would cover a mount inside it.
        mounts = dict.fromkeys((*_SYSTEM, *settings, *_python_folders()), "--ro-bind-try") | {workspace: "--bind"}
        for path in sorted(readable):
            # What is there already needs no mount, and a command could have put a link in the workspace.
            if not any(Path(path).is_relative_to(mount) for mount in mounts):
                mounts[path] = "--ro-bind-try"
        for path, how in sorted(mounts.items()):
            options += [how, path, path]
        # The working folder is there, so that relative paths lead to what was given, but is otherwise empty.
        return [*options, "--dir", cwd or workspace, "--remount-ro", "/", "--chdir", cwd or workspace]


def _python_folders() -> list[str]:
    """The running Python and its packages. Not its whole prefix, which may be a home or a project folder."""
    prefixes = {sys.prefix, sys.base_prefix}
    return [os.path.join(prefix, name) for prefix in prefixes for name in ("bin", "lib", "lib64", "pyvenv.cfg")]


class _Capture(ChildProcess):
    def __init__(self) -> None:
        super().__init__()
        self._output = {1: bytearray(), 2: bytearray()}

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        if len(self._output[fd]) <= _OUTPUT_BYTES and isinstance(data, bytes):
            self._output[fd] += data

    def text(self, fd: int) -> str:
        output = self._output[fd]
        mark = f"\n[cut at the limit of {limits.format_size(_OUTPUT_BYTES)}]" if len(output) > _OUTPUT_BYTES else ""
        return output[:_OUTPUT_BYTES].decode(errors="replace") + mark


async def _run(command: list[str], env: Mapping[str, str], input: str, timeout: float) -> Completed:
    child = _Capture()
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
