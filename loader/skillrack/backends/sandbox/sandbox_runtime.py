"""The default executor on macOS. It uses Anthropic's npm package sandbox-runtime, which writes the Seatbelt profile.

On Linux that package uses bubblewrap. For a caller that starts the process itself, this module is also a program.
"""

import asyncio
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from skillrack.backends.sandbox.execution import OUTPUT_BYTES, Completed, Job, decode_output, module_command, not_run
from skillrack.backends.sandbox.proxy import proxy_variables, serving
from skillrack.core.policy.address_guard import AllowList
from skillrack.support.errors import ToolError
from skillrack.support.files import is_inside
from skillrack.support.process import ChildProcess

_PACKAGE = "@anthropic-ai/sandbox-runtime"
_MIN_VERSION = (0, 0, 78)
_INSTALL_HINT = f"Install Node.js 20.11 or later, and run `npm install -g {_PACKAGE}@0.0.78`."
_IS_MACOS = sys.platform == "darwin"
_MACOS_SYSTEM_PATHS = (
    *("/usr", "/bin", "/sbin", "/System/Library", "/System/Cryptexes", "/System/Volumes/Preboot/Cryptexes"),
    *(f"/Library/{name}" for name in ("Apple", "Developer", "Fonts", "Frameworks", "Perl", "Ruby")),
    *(f"/opt/homebrew/{name}" for name in ("bin", "lib", "opt", "share", "Cellar", "etc/fonts", "etc/openssl@3")),
    *("/opt/homebrew/etc/ca-certificates", "/Applications/Xcode.app"),
    *(f"/etc/{name}" for name in ("hosts", "localtime", "protocols", "resolv.conf", "services", "ssl")),
    *("/var/db/timezone", "/var/db/xcode_select_link", "/var/select"),
    *(f"/dev/{name}" for name in ("autofs_nowait", "dtracehelper", "fd", "null", "random", "urandom", "zero")),
    *("/dev/stdin", "/dev/stdout", "/dev/stderr"),
)
# The package lets all commands write here, which would let users pass files to each other.
_SHARED_FOLDER = "/tmp/claude"
# Seatbelt cannot show packages at /node_modules, and `import` ignores NODE_PATH, so a hook looks there last.
_NODE_HOOKS = """export const resolve = (specifier, context, next) => next(specifier, context).catch(
  (error) => next(specifier, { ...context, parentURL: %s }).catch(() => Promise.reject(error)));"""
# On Linux the package starts the command while its socat, which leads to the proxy, may not listen yet.
_WAIT_FOR_PROXY = 'until grep -qs "$(printf ":%04X " "${HTTP_PROXY##*:}")" /proc/net/tcp*; do sleep 0.01; done'

_Settings = dict[str, Any]


class SandboxRuntimeExecutor:
    """The default `Executor` on macOS, which runs each job with the npm package `@anthropic-ai/sandbox-runtime`.

    That package uses Seatbelt on macOS and bubblewrap on Linux. Time and output are limited, but memory is not.

    Args:
        package: The folder in which that package is installed. By default it is found by its program `srt` on PATH.
    """

    def __init__(self, package: str | os.PathLike[str] | None = None) -> None:
        self._package = package

    async def run(self, job: Job) -> Completed:
        """Run `job` to its end, as `Executor.run` describes."""
        settings = await asyncio.to_thread(self._settings, job)
        process = _Process()
        refusals: list[str] = []
        stack = ExitStack()
        try:
            argv, env, script = stack.enter_context(_launch(settings, job.env, refusals.append))
            await process.spawn(argv, env, env["HOME"])
            process.stdin.write(job.input.encode())
            process.stdin.close()
            # A cancelled command also gives its output so far.
            with suppress(asyncio.CancelledError):
                await asyncio.wait([process.drained], timeout=job.timeout)
            status = process.status
            has_started = not os.path.exists(script)
        except OSError as error:
            raise ToolError("unavailable", f"The command could not be run: {error.strerror}.") from None
        finally:
            await process.stop(gently=False)
            await asyncio.to_thread(stack.close)
        stdout, stderr = map(decode_output, process.output.values())
        stderr += "".join(refusals)
        if status is None:
            raise subprocess.TimeoutExpired(_PACKAGE, job.timeout, stdout, stderr)
        if not has_started:
            raise not_run(f"sandbox-runtime does not work here: {stderr.strip()}")
        return Completed(status if status >= 0 else 128 - status, stdout, stderr)

    async def command(self, job: Job) -> list[str]:
        """Return a command line that runs `job` as a long-running process, as `Executor` describes."""
        return [*module_command(__name__), json.dumps(await asyncio.to_thread(self._settings, job))]

    def _settings(self, job: Job) -> _Settings:
        """Return all that `_launch` needs besides the variables, which may be secret. Blocks, and raises ToolError."""
        named = [Path(self._package, "dist/cli.js")] if self._package else []
        programs = named or [Path(folder, "srt") for folder in os.get_exec_path()]
        package = next(filter(_is_supported, (program.resolve().parent.parent for program in programs)), None)
        node = shutil.which("node")
        if package is None or node is None or sys.platform == "win32":
            raise not_run("the sandbox needs Node.js and sandbox-runtime, on macOS or Linux.", _INSTALL_HINT)
        if any(is_inside(str(package), path) for path in job.writable):
            raise not_run("sandbox-runtime is inside the workspace, where commands can alter it.", _INSTALL_HINT)
        return {
            "node": node,
            "library": (package / "dist/index.js").as_uri(),
            "argv": job.argv,
            "cwd": job.cwd,
            "filesystem": _filesystem(job),
            "network": job.network,
            "allowed_hosts": job.allowed_hosts,
            "node_modules": job.links.get("/node_modules"),
        }


def _is_supported(package: Path) -> bool:
    """Other packages have a program named srt too."""
    with suppress(OSError, ValueError, KeyError):
        manifest = json.loads((package / "package.json").read_bytes())
        return manifest["name"] == _PACKAGE and tuple(map(int, manifest["version"].split("."))) >= _MIN_VERSION
    return False


def _filesystem(job: Job) -> dict[str, list[str]]:
    """Return the package's rules for files. Raises ToolError for a job that they cannot express."""
    # These modules need other libraries, which this one lacks when it runs as a program.
    from skillrack.backends.sandbox.bubblewrap import system_paths
    from skillrack.backends.sandbox.protection import parents

    # The package cannot give a sandbox a file of its own that names localhost.
    system = _MACOS_SYSTEM_PATHS if _IS_MACOS else (*system_paths(job), "/etc/hosts")
    access = dict.fromkeys((*system, *job.readable), "read") | dict.fromkeys(job.writable, "write")
    # A link has no contents to hide, and the package would hide its target.
    access |= {path: "hide" for path in job.hidden if not os.path.islink(path)}
    access = {path: kind for path, kind in access.items() if os.path.exists(path)}
    readable = []
    read_only = [_SHARED_FOLDER]
    for path, kind in access.items():
        around = [access[parent] for parent in parents(path) if parent in access]
        if kind == "write" and "write" in around and {*around} != {"write"}:
            raise not_run(f"this sandbox cannot make {path} writable inside a protected folder.")
        if kind != "hide" and _IS_MACOS and "hide" in around and {*around[around.index("hide") :]} != {"hide"}:
            raise not_run(f"this sandbox cannot show {path}, since a hidden folder in a readable one contains it.")
        if kind != "write" and "write" in around:
            read_only.append(path)
        if kind != "hide" and around[:1] in ([], ["hide"]):
            readable.append(path)
    # The package itself keeps the folders above a protected path from being moved.
    for link in filter(os.path.islink, job.immovable):
        if not _IS_MACOS and next((access[parent] for parent in parents(link) if parent in access), "") == "write":
            raise not_run(f"this sandbox cannot protect the link {link}.")
        read_only.append(link)
    if not _IS_MACOS and os.path.isdir(_SHARED_FOLDER) and os.listdir(_SHARED_FOLDER):
        raise not_run(f"this sandbox cannot hide {_SHARED_FOLDER}.", "Empty that folder.")
    rules = {
        "denyRead": ["/", "/sys", *(path for path, kind in access.items() if kind == "hide")],
        "allowRead": sorted({*readable, *map(os.path.realpath, readable)}),
        "allowWrite": [path for path, kind in access.items() if kind == "write"],
        "denyWrite": read_only,
    }
    if _IS_MACOS:
        # Seatbelt needs a rule for each link on the way to a path, such as /var. That rule covers only the link.
        on_the_way = {each for path in (*readable, *job.links, "/tmp") for each in (path, *parents(path))}
        rules["allowRead"] += sorted(filter(os.path.islink, on_the_way))
    for path in (job.cwd, *(path for paths in rules.values() for path in paths)):
        # The package reads these characters as wildcards and has no escape for them, so the rule would be lost.
        if re.search(r"[*?\[\]]", path) or not path.isprintable():
            raise not_run(f"this sandbox cannot have a rule for {path!r}, because of a character in that path.")
    if _IS_MACOS:
        # Programs cannot start in a folder that they cannot list. Unlike a path, a glob covers nothing below it.
        exactly_cwd, is_glob = re.subn(r"[A-Za-z0-9](?=[^A-Za-z0-9]*$)", r"[\g<0>]", os.path.realpath(job.cwd))
        rules["allowRead"] += [exactly_cwd] if is_glob and access.get(job.cwd) is None else []
    return rules


@contextmanager
def _launch(
    settings: _Settings, variables: Mapping[str, str], report: Callable[[str], object]
) -> Iterator[tuple[list[str], dict[str, str], str]]:
    """Yield the command line that starts a job, its variables, and a file that is removed when the job starts.

    The command line runs outside the sandbox, so it has none of the job's variables, such as NODE_OPTIONS. It must run
    in its HOME, because the package adds rules and placeholder files of its own for the folder that it runs in.
    """
    # The default folder on macOS leaves too little of the 104 bytes that the path of a Unix socket may have.
    folder = Path(tempfile.mkdtemp(prefix="skillrack-", dir="/tmp")).resolve()
    with ExitStack() as stack:
        # shutil.rmtree fails on a tree as deep as a command can make.
        stack.callback(lambda: subprocess.run(["/bin/rm", "-rf", folder], capture_output=True))
        home, temporary = folder / "home", folder / "tmp"
        home.mkdir()
        temporary.mkdir()
        script = temporary / "start.sh"
        request_file = folder / "request.json"
        script.write_bytes(os.fsencode(_start_script(settings, variables, str(temporary), str(request_file))))
        rules = settings["filesystem"]
        # On Linux a command reaches only the Unix sockets whose files it sees, and the package has no list for them.
        network = {"allowUnixSockets": [str(temporary)], "allowAllUnixSockets": not _IS_MACOS, "deniedDomains": []}
        if settings["allowed_hosts"]:
            listener = socket.create_server(("127.0.0.1", 0))
            network |= dict.fromkeys(("httpProxyPort", "socksProxyPort"), listener.getsockname()[1])
            stack.enter_context(serving(AllowList(settings["allowed_hosts"]), {listener: None}, report))
        config = {
            "filesystem": rules | {key: [*rules[key], str(temporary)] for key in ("allowRead", "allowWrite")},
            "network": network if settings["network"] else network | {"allowedDomains": []},
            # The package would search the folder that it runs in, where there is nothing to find.
            "ripgrep": {"command": "true"},
        }
        command = shlex.join(["/bin/sh", str(script)])
        request = {"library": settings["library"], "config": config, "command": command, "cwd": settings["cwd"]}
        request_file.write_text(json.dumps(request))
        env = {"PATH": "/usr/bin:/bin:/usr/local/bin", "HOME": str(home), "TMPDIR": str(temporary)}
        yield [settings["node"], str(Path(__file__).with_suffix(".mjs")), str(request_file)], env, str(script)


def _start_script(settings: _Settings, variables: Mapping[str, str], temporary: str, outside: str) -> str:
    """Return the script that starts the command inside the sandbox. It keeps the variables off every command line."""
    env = {"TMPDIR": temporary, **variables}
    if env.get("HOME") == "/tmp":
        env["HOME"] = temporary
    if settings["allowed_hosts"]:
        # The package sets the proxy's address. It exempts loopback and private addresses, which have no other way out.
        env |= proxy_variables(NO_PROXY="")
    if modules := settings["node_modules"]:
        hooks = _data_url(_NODE_HOOKS % json.dumps(Path(modules).as_uri()))
        register = _data_url(f'import {{ register }} from "node:module"; register("{hooks}");')
        env |= {"NODE_PATH": modules, "NODE_OPTIONS": f"{env.get('NODE_OPTIONS', '')} --import={register}"}
    exported = [f"{name}={value}" for name, value in env.items() if name.isascii() and name.isidentifier()]
    # A shell cannot export a name such as "a.b".
    others = [f"{name}={value}" for name, value in env.items() if f"{name}={value}" not in exported]
    return "\n".join(
        [
            # A later version of the package could ignore a rule without saying so.
            f"if (: < {shlex.quote(outside)}) 2>/dev/null; then echo 'it does not hide /tmp.' >&2; exit 1; fi",
            _WAIT_FOR_PROXY if settings["allowed_hosts"] and not _IS_MACOS else "",
            '/bin/rm "$0"',
            shlex.join(["export", *exported]),
            shlex.join(["exec", *(["/usr/bin/env", "--", *others] if others else []), *settings["argv"]]),
        ]
    )


def _data_url(source: str) -> str:
    return f"data:text/javascript,{quote(source)}"


class _Process(ChildProcess):
    def __init__(self) -> None:
        super().__init__()
        self.output = {1: bytearray(), 2: bytearray()}

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        if len(self.output[fd]) <= OUTPUT_BYTES:
            self.output[fd] += data


if __name__ == "__main__":
    # The whole process group gets this signal, and this process still has the temporary folder to remove.
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    with _launch(json.loads(sys.argv[1]), os.environ, sys.stderr.write) as (command, variables, _):
        sys.exit(subprocess.call(command, env=variables, cwd=variables["HOME"]))
