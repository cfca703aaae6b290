"""The public `Sandbox`, which checks a command, installs its packages, and gives it to the executor as a job."""

import asyncio
import copy
import math
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from skillrack.backends.sandbox.bubblewrap import BubblewrapExecutor
from skillrack.backends.sandbox.denylist import is_denied
from skillrack.backends.sandbox.execution import Completed, Executor, Job, execute, not_run
from skillrack.backends.sandbox.packages import Ecosystem, Package, parse_package
from skillrack.backends.sandbox.user import SandboxUser
from skillrack.backends.sandbox.workspace import Workspaces, certificate_files
from skillrack.core.policy.address_guard import parse_network
from skillrack.core.policy.paths import resolve_rule_folder
from skillrack.model.context import Context, current_context
from skillrack.support import limits, system
from skillrack.support.errors import ToolError, require_type
from skillrack.support.process import CERTIFICATE_VARIABLES, minimal_environment
from skillrack.support.text import as_tuple

# numpy reserves about 40 MiB for each of its threads, which on a large machine would use up the memory limit.
_MAX_COMPUTE_THREADS = 8
_IS_MACOS = sys.platform == "darwin"
_PROGRAM_FOLDERS = (*(["/opt/homebrew/bin"] if _IS_MACOS else []), "/usr/local/bin", "/usr/bin", "/bin")

_Path = str | os.PathLike[str]


@dataclass(slots=True)
class Needs:
    """What one command needs besides the sandbox's own settings. The fields that `Job` has too mean the same."""

    readable: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    packages: list[Package] = field(default_factory=list)
    optional_packages: list[Package] = field(default_factory=list)
    """More packages, which are left out if they cannot be installed together with the others."""
    import_path: list[str] = field(default_factory=list)
    """Folders that come first on Python's import path."""
    programs: list[str] = field(default_factory=list)
    """Folders that come first on PATH."""
    has_own_packages: bool = True
    """Whether it also gets the sandbox's `packages`."""
    launcher: tuple[str, ...] = ()
    """The words that come before the command's own."""
    on_installed: Callable[[], None] = lambda: None
    """Called when its packages are installed, before it runs."""
    uv: str | None = None

    def add_uv(self) -> None:
        """Add the host's uv, whose installer puts it in the home folder."""
        if uv := shutil.which("uv"):
            self.uv = os.path.realpath(uv)
            self.readable.append(self.uv)

    def add_node(self) -> None:
        """Add the host's Node.js, which a version manager may have installed outside the system's folders."""
        node = Path(os.path.realpath(shutil.which("node") or "/"))
        is_on_path = str(node.parent) in (*self.programs, "/usr/bin", "/usr/local/bin")
        if node.parts[-2:] == ("bin", "node") and not is_on_path:
            self.readable += [str(node), str(node.parents[1] / "lib")]
            self.programs.append(str(node.parent))

    def add_installed(self, ecosystem: Ecosystem, folder: str) -> None:
        """Add a folder of installed packages."""
        self.readable.append(folder)
        if ecosystem == "python":
            self.programs.append(f"{folder}/bin")
            self.import_path.append(folder)
        else:
            # `import` ignores NODE_PATH, but like `require` it looks for node_modules in every folder up to the root.
            self.links["/node_modules"] = f"{folder}/node_modules"
            self.programs.append(f"{folder}/node_modules/.bin")
            self.add_node()


class Sandbox:
    """Runs commands in isolation, by default under bubblewrap on Linux and under Seatbelt on macOS.

    A command can read the system's programs and the running Python. It sees no home folder, and of the host's variables
    only those for the time zone, proxies and certificates. In the workspace, `.git` and the registry's own files are
    read-only, and `.env` files and what a `*(*=GLOB)` deny rule names are hidden.

    Args:
        workspace: The working folder, and the only one whose changes are kept. It is created at first use. Each tenant
            and each user gets a workspace of its own inside it.
        network: False for no network. True shares the host's whole network, including its loopback interface. A list
            allows only those hostnames or addresses, through a proxy: "api.example.com" on ports 80 and 443,
            "*.example.org:443" for every name below that one, or "localhost:5432" for a port of the host.
        env: Environment variables for every command. A command can print them, and so show them to the model.
        readable: More files and folders that every command may read, at the same paths as on the host.
        hidden: Globs for more files and folders to hide. As in a deny rule, `*` and `**` are the wildcards, letter case
            is ignored, and a relative glob matches at any depth.
        writable: Protected paths that commands may change after all, such as ".git". Each is absolute or relative to
            `workspace`. This gives no access outside the workspace, and none to a user with a workspace of its own.
        shared: Whether tenants and users all work in `workspace` itself, instead of in one folder each.
        packages: Packages for every command, such as "pypdf>=5" or "npm:docx". They are installed at first use.
        install: Whether to also install the packages that a skill declares or a call asks for.
        shell: Whether to add the tool `run_command`, which runs a bash command.
        files: Whether to add the tools `read_file`, `write_file` and `edit_file`.
        timeout: The seconds after which a command is killed, 120 by default. Installing its packages does not count.
        memory: The bytes that a command's processes and temporary files may use together, 2 GiB by default.
        executor: An `Executor` of your own, to run the commands in a container or on another machine.

    Raises:
        TypeError: An option has the wrong type.
        ValueError: A hostname, variable, glob, package, timeout or memory size is not valid.
    """

    def __init__(
        self,
        workspace: _Path,
        network: bool | Iterable[str] = False,
        *,
        env: Mapping[str, str] | None = None,
        readable: Iterable[_Path] = (),
        hidden: Iterable[_Path] = (),
        writable: Iterable[_Path] = (),
        shared: bool = False,
        packages: Iterable[str] = (),
        install: bool = False,
        shell: bool = False,
        files: bool = False,
        timeout: float = limits.SANDBOX_SECONDS,
        memory: int = limits.SANDBOX_MEMORY,
        executor: Executor | None = None,
    ) -> None:
        # Text such as "false" would turn these on.
        require_type("install", install, bool)
        require_type("shared", shared, bool)
        require_type("shell", shell, bool)
        require_type("files", files, bool)
        require_type("memory", memory, int)
        if executor is not None and (isinstance(executor, type) or not callable(getattr(executor, "run", None))):
            raise TypeError("executor must be an object with the method `async run(job)`.")
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout}.")
        if memory < limits.MIN_SANDBOX_MEMORY:
            raise ValueError(
                f"memory is in bytes, and must be at least {limits.format_size(limits.MIN_SANDBOX_MEMORY)}."
            )
        self.workspace = Path(workspace).expanduser().resolve()
        self.network = _checked_network(network)
        self.env = _checked_variables(env or {})
        self.readable = _absolute_paths(readable)
        self.hidden = tuple(map(checked_glob, _as_paths(hidden)))
        self.writable = tuple(resolve_rule_folder(path, str(self.workspace)) for path in _as_paths(writable))
        self.shared = shared
        self.packages = as_tuple(packages)
        self.install = install
        self.shell = shell
        self.files = files
        self.timeout = timeout
        self.memory = memory
        self._packages = tuple(filter(None, map(parse_package, self.packages)))
        self._allowed_hosts = () if isinstance(self.network, bool) else parse_network(self.network)
        self._workspaces = Workspaces(str(self.workspace), shared, self.writable)
        self._user: SandboxUser | None = None
        self.executor: Executor = _default_executor() if executor is None else executor

    def __init_subclass__(cls) -> None:
        # Scripts and run_command do not call `run`, so they would silently stay on this machine.
        if cls.run is not Sandbox.run:
            raise TypeError("Sandbox.run cannot be overridden. To run commands elsewhere, pass Sandbox(executor=).")

    def __repr__(self) -> str:
        return f"Sandbox({str(self.workspace)!r}, network={self.network})"

    def workspace_for(self, context: Context) -> Path:
        """Return the workspace of a caller's commands, and create it if it is missing.

        Args:
            context: The caller. One with a `tenant` or a `user_id` has a folder of its own, unless `shared` is set.

        Returns:
            The folder's absolute path.

        Raises:
            ToolError: `unavailable` if the folder cannot be created.
        """
        return Path(self._workspaces.prepare(context))

    def for_user(self, user: SandboxUser) -> Self:
        """For internal use. Return a copy whose `workspace` and commands are those of `user`. Raises ToolError."""
        sandbox = copy.copy(self)
        sandbox._user = user
        sandbox.workspace = self.workspace_for(user.context)
        return sandbox

    async def run(
        self, argv: Sequence[_Path], *, input: str = "", timeout: float | None = None, readable: Iterable[_Path] = ()
    ) -> Completed:
        """Run a program, with the sandbox's packages, and wait for it. No process that it starts outlives it.

        Args:
            argv: The program and its arguments. For a shell line, pass `["sh", "-c", line]`.
            input: The text to write to its standard input.
            timeout: The seconds after which it is killed. The default is the sandbox's `timeout`.
            readable: More files and folders that it may read, at the same paths as on the host.

        Returns:
            Its exit status and output. A status other than 0 does not raise.

        Raises:
            ToolError: `timeout` if it ran for too long, with `stdout` and `stderr` so far in its details;
                `unavailable` if the packages cannot be installed; `execution` if the executor fails;
                and otherwise as for `command`.
            TypeError: `argv` is a string, or is empty.
        """
        if isinstance(argv, str) or not argv:
            raise TypeError('argv must be a list, such as ["ls", "-l"]. For a shell line, pass ["sh", "-c", line].')
        needs = Needs(readable=list(_absolute_paths(readable)))
        return await self.run_with([os.fspath(word) for word in argv], needs, input=input, timeout=timeout)

    async def run_with(
        self,
        argv: Sequence[str],
        needs: Needs,
        *,
        input: str = "",
        timeout: float | None = None,
        report: Callable[[str], None] = lambda message: None,
        caller_timed_out: Callable[[], bool] = lambda: False,
    ) -> Completed:
        """For internal use by the built-in tools. Like `run`, and `report` gets the installer's progress."""
        await asyncio.to_thread(_check_command, argv)
        user = self._current_user()
        seconds = self.timeout if timeout is None else timeout

        async def install_and_run() -> Completed:
            async with AsyncExitStack() as in_use:
                for ecosystem, folder in (await self._install(needs, in_use, report)).items():
                    needs.add_installed(ecosystem, folder)
                needs.on_installed()
                job = await asyncio.to_thread(self._job, user, argv, needs, input=input, timeout=seconds)
                return await execute(self.executor, job, caller_timed_out)

        return await user.run(install_and_run())

    async def command(self, argv: Sequence[str], *, readable: Iterable[str] = (), cwd: str | None = None) -> list[str]:
        """Build the command line that runs a program in the sandbox, for a caller that starts the process itself.

        Args:
            argv: The program and its arguments.
            readable: More files and folders that it may read.
            cwd: Its working folder, by default the workspace. This does not make the folder's contents readable.

        Returns:
            The command line. Start it with the variables from `environment`. It does not get the sandbox's `packages`.

        Raises:
            ToolError: `denied` for a command on the denylist, `invalid_arguments` for an argument with a NUL
                character, and `unavailable` if the executor cannot do this or the workspace cannot be created.
        """
        build = getattr(self.executor, "command", None)
        if build is None:
            advice = "Use an executor that has the method `command`."
            raise not_run("the sandbox's executor cannot start a long-running process.", advice)
        await asyncio.to_thread(_check_command, argv)
        needs = Needs(readable=list(_absolute_paths(readable)))
        job = await asyncio.to_thread(self._job, self._current_user(), argv, needs, cwd=cwd, timeout=math.inf)
        return list(await build(job))

    def environment(self, own: Mapping[str, str]) -> dict[str, str]:
        """Build the environment for a command line from `command`.

        The variables are not part of the command line, because every user of the machine can read that.

        Args:
            own: The program's own variables, which override the defaults and the sandbox's `env`.

        Returns:
            All variables to start the process with.
        """
        variables = {
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), *_PROGRAM_FOLDERS]),
            "HOME": "/tmp",
            "LANG": "C.UTF-8",
        }
        if (os.cpu_count() or 1) > _MAX_COMPUTE_THREADS:
            variables["OMP_NUM_THREADS"] = str(_MAX_COMPUTE_THREADS)
        inherited = ["TZ"]
        # Clients read several of these variables, so one of the host's could override the one that the caller has set.
        if self.network and {*self.env, *own}.isdisjoint(CERTIFICATE_VARIABLES):
            inherited += CERTIFICATE_VARIABLES
        if self.network is True:
            inherited += [name for name in minimal_environment() if name.upper().endswith("_PROXY")]
        if not self.network:
            variables["UV_OFFLINE"] = "1"
        variables |= {name: os.environ[name] for name in inherited if name in os.environ}
        return {**variables, **self.env, **own}

    def _current_user(self) -> SandboxUser:
        """A function may use a sandbox that it was not given, and then its caller still decides the workspace."""
        return self._user or SandboxUser(current_context() or Context())

    async def _install(
        self, needs: Needs, in_use: AsyncExitStack, report: Callable[[str], None]
    ) -> dict[Ecosystem, str]:
        """Return the folders with a command's packages, which stay in the cache until `in_use` is closed."""
        own = self._packages if needs.has_own_packages else ()
        packages = list(dict.fromkeys((*own, *needs.packages, *needs.optional_packages)))
        if not packages:
            return {}
        # The installers are slow to import, and most commands have no packages.
        from skillrack.backends.sandbox.environments import install

        try:
            return await install(packages, Path(self._workspaces.root), in_use, report)
        except ToolError:
            if not needs.optional_packages:
                raise
        needs.optional_packages = []
        return await self._install(needs, in_use, report)

    def _job(
        self,
        user: SandboxUser,
        argv: Sequence[str],
        needs: Needs,
        *,
        timeout: float,
        input: str = "",
        cwd: str | None = None,
    ) -> Job:
        """This method blocks, because it searches the workspace."""
        workspace = self._workspaces.prepare(user.context)
        # Output is unbuffered, so that a command which is stopped has already written it.
        env = {"PYTHONUNBUFFERED": "1", **self.environment(needs.env)}
        for name, folders in (("PATH", needs.programs), ("PYTHONPATH", needs.import_path)):
            if folders:
                env[name] = os.pathsep.join(filter(None, (*folders, env.get(name))))
        if not self.network and all(os.path.exists(f"{workspace}/{name}") for name in ("pyproject.toml", ".venv")):
            # `uv run` would first ask an index whether the environment is up to date.
            env.setdefault("UV_NO_SYNC", "1")
        if needs.uv:
            # Its folder comes last, because it may also have another Python.
            env["PATH"] += os.pathsep + os.path.dirname(needs.uv)
        readable = dict.fromkeys((*self.readable, *needs.readable, *(certificate_files() if self.network else ())))
        protections, links = self._workspaces.protections(
            workspace,
            readable=list(readable),
            hidden=[path for path in needs.hidden if path not in readable],
            own_files=user.view.own_files if user.view else (),
            globs=[*self.hidden, *(user.view.denied_paths if user.view else ())],
        )

        def paths(protection: str) -> tuple[str, ...]:
            return tuple(path for path in protections if protections[path] == protection)

        return Job(
            argv=(*needs.launcher, *argv),
            cwd=cwd or workspace,
            env=env,
            input=input,
            writable=paths("writable"),
            readable=paths("readable"),
            hidden=paths("hidden"),
            immovable=paths("immovable"),
            links=links | needs.links,
            network=self.network is True,
            allowed_hosts=self._allowed_hosts,
            timeout=timeout,
            memory=self.memory,
        )


def checked_glob(glob: str) -> str:
    """Return an item of `hidden`. Raises ValueError for one that would silently match nothing."""
    if not glob or "\0" in glob or re.search(r"\{[^{}]*,[^{}]*\}", glob):
        raise ValueError(f"{glob!r} is not a glob for hidden files: write one path, with * and ** as its wildcards")
    return glob


def _default_executor() -> Executor:
    if not _IS_MACOS:
        return BubblewrapExecutor()
    # Every registry that has a function imports this module, and most never need that one.
    from skillrack.backends.sandbox.sandbox_runtime import SandboxRuntimeExecutor

    return SandboxRuntimeExecutor()


def _check_command(argv: Sequence[str]) -> None:
    """Callers run this in a thread, because reading a long shell script would stall the loop."""
    if system.IS_WINDOWS:
        raise not_run("there is no sandbox on Windows.", "To use a sandbox, run the host in WSL 2.")
    if any("\0" in word for word in argv):
        raise ToolError("invalid_arguments", "An argument of the command contains a NUL character.")
    if is_denied(argv):
        raise ToolError("denied", "The command was not run: it would erase or stop the system, which no tier permits.")


def _as_paths(paths: _Path | Iterable[_Path]) -> list[str]:
    """A single path is accepted too. Iterating over its characters would give the root folder."""
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def _absolute_paths(paths: _Path | Iterable[_Path]) -> tuple[str, ...]:
    return tuple(os.path.abspath(os.path.expanduser(path)) for path in _as_paths(paths))


def _checked_network(network: bool | Iterable[str]) -> bool | tuple[str, ...]:
    if network is None or isinstance(network, bool):
        return bool(network)
    # A single string is refused, because it may be "false".
    entries = tuple(network) if isinstance(network, Iterable) and not isinstance(network, str) else None
    if entries is None or not all(isinstance(entry, str) for entry in entries):
        raise TypeError('network must be a bool, or a list of hostnames such as ["api.example.com"].')
    return entries or False


def _checked_variables(env: Mapping[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(f"The name and the value of the variable {name!r} must be strings.")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f'The variable {name!r} is not valid: it is empty, or has "=" in its name, or has a NUL.')
    return dict(env)
