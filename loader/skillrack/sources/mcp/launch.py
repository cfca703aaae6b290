"""Starting a local server: its environment, its program, and what to say when it will not start."""

import asyncio
import os
import shlex
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from skillrack.config.schema import ServerEntry
from skillrack.config.spec import ServerSpec
from skillrack.runtime.process import minimal_environment
from skillrack.sandbox.sandbox import Sandbox
from skillrack.sources.mcp.connection import ConnectionLostError
from skillrack.sources.mcp.session import Session
from skillrack.sources.mcp.transports.stdio import StdioTransport
from skillrack.types import jsondata
from skillrack.types.diagnostic import DiagnosticError
from skillrack.types.errors import ToolError

CHAIN = "SKILLRACK_CHAIN"
"""Tells a server which launches led to it, so that a gateway can see when it is about to start itself again."""

# Some old servers never answer a request that they do not know.
_PROBE_SECONDS = 1.0

_INSTALL = {
    "node": "Install Node.js.",
    "npx": "Install Node.js, which brings npx.",
    "uvx": "Install uv, which brings uvx.",
    "python": 'Write "${python}" for the Python that is running.',
}


def led_here(spec: ServerSpec) -> bool:
    """Whether this process is that server, or was started by it."""
    return _mark(spec) in _chain()


def _chain() -> list[str]:
    return os.environ.get(CHAIN, "").split()


def _mark(spec: ServerSpec) -> str:
    return spec.launch[:16]


def program(entry: ServerEntry) -> str:
    """The full path of the server's program, found as the system would find it. Starts nothing. Raises Problem."""
    command, cwd = entry.command or "", entry.cwd or "."
    path = (minimal_environment() | entry.env).get("PATH", os.defpath)
    runtime = entry.requires_runtime
    # Whatever runs this has a Python.
    if runtime and runtime != "python" and not shutil.which(runtime, path=path):
        hint = _INSTALL.get(runtime, f"Install {runtime}, or put it on the PATH.")
        raise DiagnosticError("server_runtime_missing", f"it needs {runtime}, which is not on the PATH.", hint)
    if not os.path.isdir(cwd):
        raise DiagnosticError("server_command_missing", f"its working folder {cwd} does not exist.", 'Mend "cwd".')
    is_path = bool(os.path.dirname(command))
    if found := shutil.which(os.path.join(cwd, command) if is_path else command, path=path):
        return os.path.abspath(found)
    if os.path.isfile(beside := os.path.join(cwd, command)):
        hint = (
            f'Make it executable and write it as a path, or put its interpreter in "command" and "{command}" in "args".'
        )
        raise DiagnosticError(
            "server_command_missing", f"{beside} is not a program on the PATH, or is not executable.", hint
        )
    hint = _INSTALL.get(command, 'Install it, or give its full path as "command".')
    if len(words := _words(command)) > 1 and "\\" not in command:
        split = {"command": words[0], "args": [*words[1:], *(["..."] if entry.args else [])]}
        hint = f"A command is never run by a shell. Write {jsondata.readable(split)[1:-1]}."
    raise DiagnosticError("server_command_missing", f'the command "{command}" was not found.', hint)


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:
        return command.split()


class StdioConnector:
    """Starts one server, as often as it is asked to."""

    secrets = ()

    def __init__(self, spec: ServerSpec, new_session: Callable[[], Session], spawning: asyncio.Lock) -> None:
        self._spec = spec
        self._new_session = new_session
        self._spawning = spawning
        self._probe = True
        self._channel: StdioTransport | None = None

    def stderr_tail(self) -> str:
        """The end of the latest process's stderr."""
        return self._channel.stderr_tail() if self._channel else ""

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Session]:
        self._channel = None
        argv, env = await self._command()
        for probe in (True, False) if self._probe else (False,):
            session = self._new_session()
            channel = self._channel = StdioTransport(session, self._spec.masker)
            greeted = False
            try:
                await self._spawn(channel, argv, env)
                session.pid = channel.pid
                try:
                    await session.open(channel, probe_seconds=_PROBE_SECONDS if probe else None)
                except ConnectionLostError:
                    # Some old servers exit on a request that they do not know.
                    if probe and not session.probe_was_answered:
                        continue
                    raise
                greeted, self._probe = True, session.probe_was_answered
                yield session
                return
            finally:
                session.close()
                await channel.stop(gently=greeted)

    async def _command(self) -> tuple[list[str], dict[str, str]]:
        entry = self._spec.entry
        if led_here(self._spec):
            message = "it is the gateway that is reading this config, and would start itself for ever."
            raise DiagnosticError(
                "server_is_gateway", message, "Give the gateway a config of its own, without this entry."
            )
        argv, own = [program(entry), *entry.args], entry.env | {CHAIN: " ".join([*_chain(), _mark(self._spec)])}
        if entry.sandbox is None:
            return argv, minimal_environment() | own
        sandbox = Sandbox(entry.sandbox.workspace, entry.sandbox.network)
        cwd = entry.cwd or "."
        # The server must be able to read itself: its program, and the script that an interpreter is given.
        script = next((os.path.join(cwd, each) for each in entry.args if not each.startswith("-")), "")
        files = [argv[0], os.path.realpath(argv[0]), *([os.path.abspath(script)] if os.path.isfile(script) else [])]
        try:
            argv = await sandbox.command(argv, readable=[*entry.sandbox.readable, *files], cwd=cwd)
        except ToolError as error:
            raise DiagnosticError("server_sandbox_unavailable", error.message, error.hint) from None
        return argv, sandbox.environment(own)

    async def _spawn(self, channel: StdioTransport, argv: list[str], env: dict[str, str]) -> None:
        try:
            async with self._spawning:
                await channel.spawn(argv, env, self._spec.entry.cwd)
        except (OSError, ValueError) as error:
            message = f"its command could not be run: {getattr(error, 'strerror', None) or error}."
            raise DiagnosticError("server_start_failed", message, 'Check "command", "args" and "env".') from None
