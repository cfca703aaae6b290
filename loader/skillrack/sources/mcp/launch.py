"""Starting a local server: its environment, its program, and what to say when it will not start."""

import os
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass

from skillrack.sources.config.schema import ServerEntry
from skillrack.sources.config.spec import ServerSpec
from skillrack.sources.mcp.context import ServerContext
from skillrack.sources.mcp.handshake import LateDiscoveryError
from skillrack.sources.mcp.session import Session
from skillrack.sources.mcp.supervisor import Supervisor
from skillrack.sources.mcp.transport_base import ConnectionLostError
from skillrack.sources.mcp.transports.stdio import StdioTransport
from skillrack.support import jsondata, system
from skillrack.support.errors import DiagnosticError, ToolError
from skillrack.support.process import minimal_environment

CHAIN = "SKILLRACK_CHAIN"
"""Tells a server which launches led to it, so that a gateway can see when it is about to start itself again."""

# Some older servers never answer a request that they do not know.
_PROBE_SECONDS = 1.0
# The timeout for the whole start ends a probe before this.
_UNLIMITED_PROBE_SECONDS = 24 * 3600.0

_INSTALL = {
    "node": "Install Node.js.",
    "npx": "Install Node.js, which includes npx.",
    "uvx": "Install uv, which includes uvx.",
    "python": 'Write "${python}" for the Python that is running.',
}


def is_running_inside(spec: ServerSpec) -> bool:
    """Whether this process is that server, or was started by it."""
    return _launch_id(spec) in _chain()


def _chain() -> list[str]:
    return os.environ.get(CHAIN, "").split()


def _launch_id(spec: ServerSpec) -> str:
    return spec.launch_digest[:16]


def program(entry: ServerEntry) -> str:
    """Return the full path of the server's program, found as the system would find it.

    Raises:
        DiagnosticError: The program, its runtime or its working folder is missing.
    """
    command = entry.command or ""
    cwd = entry.cwd or "."
    path = (minimal_environment() | system.variables(entry.env)).get("PATH", os.defpath)
    runtime = entry.requires_runtime
    # Python is never missing, because the host runs on it.
    if runtime and runtime != "python" and not system.find_program(runtime, path):
        hint = _INSTALL.get(runtime, f"Install {runtime}, or put it on the PATH.")
        raise DiagnosticError("server_runtime_missing", f"it needs {runtime}, which is not on the PATH.", hint)
    if not os.path.isdir(cwd):
        raise DiagnosticError("server_command_missing", f"its working folder {cwd} does not exist.", 'Fix "cwd".')
    is_path = bool(os.path.dirname(command))
    if found := system.find_program(os.path.join(cwd, command) if is_path else command, path):
        return os.path.abspath(found)
    if os.path.isfile(beside := os.path.join(cwd, command)):
        hint = 'Make it executable and write it as a path, or move it to "args" with its interpreter as "command".'
        raise DiagnosticError("server_command_missing", f"{beside} is not on the PATH, or is not executable.", hint)
    hint = _INSTALL.get(command, 'Install it, or give its full path as "command".')
    if len(words := command.split()) > 1 and not set(command) & set("\\\"'"):
        split = {"command": words[0], "args": [*words[1:], *(["..."] if entry.args else [])]}
        hint = f"A command is never run by a shell. Write {jsondata.readable(split)[1:-1]}."
    raise DiagnosticError("server_command_missing", f'the command "{command}" was not found.', hint)


@dataclass
class Launcher:
    """Starts one server, as often as it is asked to."""

    _supervisor: Supervisor
    _new_session: Callable[[], Session]
    _context: ServerContext
    _probe_seconds: float | None = _PROBE_SECONDS

    async def connect(self, stack: AsyncExitStack) -> Session:
        """Implements `Connect`."""
        spec = self._supervisor.spec
        self._supervisor.stderr_tail = lambda: ""
        argv, env = await self._command(spec)
        probe_seconds = self._probe_seconds
        # The probe time that worked for the previous process is kept only if this start succeeds too.
        self._probe_seconds = _PROBE_SECONDS
        while True:
            session = self._new_session()
            transport = StdioTransport(session, spec.masker)
            self._supervisor.stderr_tail = transport.stderr_tail
            try:
                await self._spawn(transport, argv, env)
                session.pid = transport.pid
                await session.open(transport, probe_seconds=probe_seconds, has_read_input=transport.has_read_input)
            except BaseException as error:
                await transport.stop(gently=False)
                if not isinstance(error, ConnectionLostError) or probe_seconds != _PROBE_SECONDS:
                    raise
                # Either wait for the probe as long as it takes, or skip it: some older servers exit on it.
                probe_seconds = _UNLIMITED_PROBE_SECONDS if isinstance(error, LateDiscoveryError) else None
            else:
                stack.push_async_callback(transport.stop)
                self._probe_seconds = probe_seconds
                return session

    async def _command(self, spec: ServerSpec) -> tuple[list[str], dict[str, str]]:
        entry = spec.entry
        if is_running_inside(spec):
            message = "it is the gateway that is reading this config, and would start itself for ever."
            raise DiagnosticError("server_is_gateway", message, "Give the gateway a config without this entry.")
        argv = [program(entry), *entry.args]
        own = system.variables(entry.env) | {CHAIN: " ".join([*_chain(), _launch_id(spec)])}
        if entry.sandbox is None:
            return argv, minimal_environment() | own
        from skillrack.backends.sandbox.sandbox import Sandbox

        # A host that has chosen an executor does not want confined code to run on this machine instead.
        shared = self._context.sandbox.current
        sandbox = Sandbox(
            entry.sandbox.workspace,
            entry.sandbox.network,
            hidden=entry.sandbox.hidden,
            writable=entry.sandbox.writable,
            executor=shared.executor if shared else None,
        )
        cwd = entry.cwd or "."
        # The server must be able to read itself: its program, and the script that an interpreter is given.
        script = next((os.path.join(cwd, each) for each in entry.args if not each.startswith("-")), "")
        files = [argv[0], os.path.realpath(argv[0]), *([os.path.abspath(script)] if os.path.isfile(script) else [])]
        try:
            sandbox = self._context.sandbox.for_server(sandbox)
            argv = await sandbox.command(argv, readable=[*entry.sandbox.readable, *files], cwd=cwd)
        except ToolError as error:
            hint = error.developer_hint or error.hint
            raise DiagnosticError("server_sandbox_unavailable", error.message, hint) from None
        return argv, sandbox.environment(own)

    async def _spawn(self, transport: StdioTransport, argv: list[str], env: dict[str, str]) -> None:
        try:
            async with self._context.spawning:
                await transport.spawn(argv, env, self._supervisor.spec.entry.cwd)
        except (OSError, ValueError) as error:
            message = f"its command could not be run: {getattr(error, 'strerror', None) or error}."
            raise DiagnosticError("server_start_failed", message, 'Check "command", "args" and "env".') from None
