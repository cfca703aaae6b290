"""A child process that cannot outlive the host, and that stops within a bounded time."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from subprocess import PIPE
from typing import Any, cast

from skillrack.support import limits, system
from skillrack.support.threads import resolve_future

# A server gets this long to exit by itself once its stdin closes, and as long again after SIGTERM.
_GRACE_SECONDS = 1.0
# Output may still be in a pipe after the process exits, but a grandchild can keep that pipe open forever.
_DRAIN_SECONDS = 0.1
# One read takes all that a pipe on Linux can hold.
_READ_BYTES = 64 * limits.KIB

CERTIFICATE_VARIABLES = (
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE"),
    *("CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO"),
)
_INHERITED = frozenset(
    {"PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LANGUAGE", "TZ", "TMPDIR", "TEMP", "TMP"}
    | {"HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"}
    | set(CERTIFICATE_VARIABLES)
    | {"APPDATA", "LOCALAPPDATA", "USERPROFILE", "USERNAME", "HOMEDRIVE", "HOMEPATH", "PATHEXT", "COMSPEC"}
    | {"SYSTEMROOT", "SYSTEMDRIVE", "WINDIR", "OS", "PROCESSOR_ARCHITECTURE", "NUMBER_OF_PROCESSORS", "PSMODULEPATH"}
    | {"PROGRAMFILES", "PROGRAMFILES(X86)", "PROGRAMW6432", "PROGRAMDATA", "COMPUTERNAME", "USERDOMAIN"}
    # The desktop session, without which a server cannot open a browser or a window.
    | {"DISPLAY", "XAUTHORITY", "WAYLAND_DISPLAY", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS", "BROWSER"}
    | {"XDG_SESSION_TYPE", "XDG_CURRENT_DESKTOP", "XDG_DATA_DIRS", "XDG_CONFIG_DIRS", "WSL_DISTRO_NAME", "WSL_INTEROP"}
)


def minimal_environment() -> dict[str, str]:
    """The host's path, home, locale, temp, proxy, certificate and desktop variables, and none of its API keys."""
    return {name: value for name, value in os.environ.items() if name.upper() in _INHERITED or name.startswith("LC_")}


class ChildProcess(asyncio.SubprocessProtocol):
    """Subclasses read the output in `pipe_data_received`. Whoever calls `spawn` must call `stop`."""

    stdin: asyncio.WriteTransport
    pid: int

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[None] = self.loop.create_future()
        self.drained: asyncio.Future[None] = self.loop.create_future()
        """Done when the process has exited and its output has been read."""
        self._transport: asyncio.SubprocessTransport | None = None
        self._group: system.ProcessGroup | None = None
        self._stdout: int | None = None

    async def spawn(self, argv: Sequence[str], env: Mapping[str, str], cwd: str | None = None) -> None:
        """Start the process in a process group of its own. Raises OSError or ValueError if that fails."""
        argv, env = system.prepare_command(argv, env)
        spawning = self.loop.create_task(
            self.loop.subprocess_exec(
                lambda: self, *argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=env, cwd=cwd, **system.SPAWN_OPTIONS
            )
        )
        try:
            await asyncio.shield(spawning)
        except asyncio.CancelledError:
            # If cancelled, asyncio would kill only the child, and then wait for pipes that a grandchild may hold.
            # The process already exists, so this takes only a few iterations of the loop.
            await asyncio.wait([spawning])
            raise

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)
        self.pid = self._transport.get_pid()
        self.stdin = cast(asyncio.WriteTransport, self._transport.get_pipe_transport(0))
        pipes: list[Any] = [self._transport.get_pipe_transport(fd) for fd in (0, 1, 2)]
        # uvloop's pipes are sockets.
        ends = [each.get_extra_info("pipe") or each.get_extra_info("socket") for each in pipes if not each.is_closing()]
        self._group = system.ProcessGroup(self.pid, [end.fileno() for end in ends])
        if len(ends) == len(pipes) and system.can_poll(ends[1].fileno()):
            # asyncio allocates 256 KiB for each read and delivers it a turn later, which is a third of a call's time.
            pipes[1].pause_reading()
            self._stdout = os.dup(ends[1].fileno())
            self.loop.add_reader(self._stdout, self._read_stdout, self._stdout, pipes[1])

    def _read_stdout(self, fd: int, transport: asyncio.ReadTransport) -> None:
        try:
            data = os.read(fd, _READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self.pipe_data_received(1, data)
        else:
            # asyncio now finds the end of the output too, and reports it.
            self._stop_reading()
            transport.resume_reading()

    def _stop_reading(self) -> None:
        if self._stdout is not None:
            self.loop.remove_reader(self._stdout)
            os.close(self._stdout)
            self._stdout = None

    def process_exited(self) -> None:
        resolve_future(self.exited, None)
        self.loop.call_later(_DRAIN_SECONDS, resolve_future, self.drained, None)

    def connection_lost(self, exc: Exception | None) -> None:
        resolve_future(self.drained, None)

    @property
    def status(self) -> int | None:
        """The exit status, or None until the process has exited."""
        return self._transport.get_returncode() if self._transport else None

    def how_it_ended(self) -> str:
        """A clause for a message, such as "it exited with status 1"."""
        status = self.status
        if status is None:
            return "it closed its input or output"
        if status < 0:
            return f"it was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"it exited with status {status}"

    async def stop(self, *, gently: bool = True) -> None:
        """Stop the process and its descendants. If this is cancelled, they are killed at once.

        With `gently`, its stdin is closed and it gets SIGTERM first.
        """
        transport = self._transport
        group = self._group
        if transport is None:
            return
        try:
            if gently and group and not self.exited.done():
                self._close_stdin()
                await asyncio.wait([self.exited], timeout=_GRACE_SECONDS)
                if not self.exited.done():
                    group.terminate()
                    await asyncio.wait([self.exited], timeout=_GRACE_SECONDS)
        finally:
            if group:
                group.kill()
            self._close_stdin()
            try:
                await asyncio.wait([self.drained], timeout=_GRACE_SECONDS)
            finally:
                self._stop_reading()
                transport.close()

    def _close_stdin(self) -> None:
        # `close` would wait for a child that has stopped reading, so the pipe is aborted.
        if not self.stdin.is_closing():
            self.stdin.abort()
