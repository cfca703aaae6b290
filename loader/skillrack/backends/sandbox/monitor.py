"""Runs one bubblewrap process, and enforces the limits that bubblewrap has no option for.

The executor calls `run` on a thread. For a caller that starts the process itself, this module is also a program, and
so imports no other library. Its arguments are:

    MEMORY_BYTES TMPFS_PATHS ALLOWED_HOSTS bwrap OPTION...

Among bubblewrap's options, `--bind-fd` and `--ro-bind-fd` have a real path in place of the descriptor, and
`--immovable-link PATH` names a link that the command must not replace.

The monitor stays outside the sandbox, where the command cannot signal it, and the command does not start until the
limits are in place.

Resource limits alone are not enough: they count memory for each process separately, and the kernel does not apply the
process limit to root. Control groups are rarely writable. So the totals are polled, and a sandbox past one is killed.
"""

import errno
import os
import resource
import select
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from itertools import count
from typing import IO, TYPE_CHECKING, Any, cast

# Type checkers skip the rest of this file on other systems, where it is never imported.
assert sys.platform == "linux" or not TYPE_CHECKING

# One core fills about 100 MiB in this time, which is how far a sandbox can overshoot.
_POLL_SECONDS = 0.05
# A shell reports this status for SIGKILL.
_STOPPED_STATUS = 137
# This is added to the error output of a sandbox that was stopped.
_STOP_NOTICE = "\nThe sandbox was stopped: {}.\n"

# This counts processes and threads together. A browser uses about 200.
_MAX_TASKS = 512
_PIPE_BYTES = 64 * 1024
# A sandbox whose folders cannot be opened is normally about to exit.
_EXIT_SECONDS = 1
# The kernel memory that an empty file in a tmpfs takes.
_INODE_BYTES = 1024
_NAMESPACES_SCRIPT = (sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), "namespaces.py"))
_SCRIPT_SECONDS = 30
# Linux assigns no port above 60999 by itself, and few servers choose one.
_FIRST_PROXY_PORT = 61080
_FIELD_PREFIXES = (b"Pid", b"PPid", b"Threads", b"VmSize", b"VmSwap", b"Rss", b"Pss", b"SwapPss")
# These replace the machine's files, which name all its users and other machines.
_OWN_FILES = {
    # LibreOffice and others do not start for a user without an account.
    "/etc/passwd": "sandbox:x:{uid}:{gid}::/tmp:/bin/sh\n",
    # With the whole network, the machine's file is mounted over this one.
    "/etc/hosts": "127.0.0.1 localhost {hostname}\n",
}


class _Monitor:
    """A bubblewrap process, which builds its sandbox and then waits for `start_command`. The caller must `close` it.

    Bubblewrap is killed when the thread that created this ends.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        report: Callable[[str], object],
        variables: Mapping[str, str],
        **popen_options: Any,
    ) -> None:
        """`arguments` are those of this program, and the command also gets `variables`. Raises OSError.

        `report` gets the proxy's lines for the error output.
        """
        memory, tmpfs_paths, allowed_hosts, bubblewrap, *options = arguments
        self._network = _Network(allowed_hosts.split(), report) if allowed_hosts else None
        self._memory = int(memory)
        self._tmpfs_paths = tmpfs_paths.split()
        self._tmpfs_folders: list[int] = []
        self._proc: str | None = None
        # The sandbox's first process. Killing it kills all the others.
        self._init_pid = 0
        self._links: list[str] = []
        with ExitStack() as own_ends, ExitStack() as child_ends:
            info_reader, info_writer = os.pipe()
            child_ends.callback(os.close, info_writer)
            self._info = own_ends.enter_context(open(info_reader))
            self._block_reader, self._block_writer = os.pipe()
            own_ends.callback(os.close, self._block_reader)
            own_ends.callback(os.close, self._block_writer)
            pipes = ["--info-fd", str(info_writer), "--block-fd", str(self._block_reader)]
            # Bubblewrap runs outside the sandbox, so it must not itself obey a variable such as LD_LIBRARY_PATH. The
            # values also stay off its command line, which every user of the machine can read.
            variables = {**variables, **(self._network.variables if self._network else {})}
            settings = "".join(f"--setenv\0{name}\0{value}\0" for name, value in variables.items())
            descriptors = [info_writer, self._block_reader, child_ends.enter_context(_unnamed_file(settings))]
            argv = [bubblewrap, *pipes, "--args", str(descriptors[-1])]
            for path, template in _OWN_FILES.items():
                text = template.format(uid=os.getuid(), gid=os.getgid(), hostname=os.uname().nodename)
                descriptors.append(child_ends.enter_context(_unnamed_file(text)))
                argv += ["--file", str(descriptors[-1]), path]
            words = iter(options)
            for word in words:
                if word == "--immovable-link":
                    self._links.append(next(words))
                elif word in ("--bind-fd", "--ro-bind-fd"):
                    descriptors.append(child_ends.enter_context(_opened_real_path(next(words))))
                    argv += [word, str(descriptors[-1])]
                else:
                    argv += [word, *words] if word == "--" else [word]
            self.process = subprocess.Popen(argv, pass_fds=descriptors, **popen_options)
            self._descriptors = own_ends.pop_all()

    def start_command(self) -> None:
        """Apply the limits and let the command start, unless bubblewrap fails first. Raises OSError."""
        pids = (line.partition(":")[2].strip(", \n") for line in self._info if '"child-pid"' in line)
        self._init_pid = int(next(pids, 0))
        if not self._init_pid:
            return
        # The process is gone if bubblewrap has failed, and then its own error is the one to report.
        with suppress(ProcessLookupError):
            _set_resource_limits(self._init_pid, self._memory)
            if self._links:
                problem = f"the link {self._links[0]} cannot be protected"
                _run_in_namespace("protect", self._init_pid, self._links, problem)
            if self._network:
                self._descriptors.enter_context(self._network.serving(self._init_pid))
            os.write(self._block_writer, b"\n")
        # Root has no process limit in the kernel, so this thread must get the CPU even during a fork bomb.
        with suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, 0, -20)

    def reason_to_stop(self) -> str | None:
        """A clause that says why the sandbox must be stopped, such as the limit that it is past."""
        if self._proc is None:
            # Bubblewrap reads the pipe once the file system is built. Until then no command runs.
            unread = select.poll()
            unread.register(self._block_reader, select.POLLIN)
            if unread.poll(0):
                return None
            try:
                root = self._open(f"/proc/{self._init_pid}/root")
                self._tmpfs_folders = [self._open(f".{path}", root) for path in self._tmpfs_paths]
                self._proc = f"/proc/self/fd/{self._open('proc', root)}"
            except OSError as error:
                with suppress(subprocess.TimeoutExpired):
                    self.process.wait(_EXIT_SECONDS)
                    return None
                return f"its use of memory cannot be read: {error.strerror}"
        limit = _exceeded_limit(self._proc, self._tmpfs_folders, self._memory)
        return f"it exceeded its limit of {limit}" if limit else None

    def close(self) -> int:
        """Kill whatever still runs, and return the exit status as a shell would report it."""
        if self.process.poll() is None:
            if self._init_pid:
                with suppress(ProcessLookupError):
                    os.kill(self._init_pid, signal.SIGKILL)
            self.process.kill()
        status = self.process.wait()
        self._descriptors.close()
        return status if status >= 0 else 128 - status

    def _open(self, path: str, folder: int | None = None) -> int:
        fd = os.open(path, os.O_RDONLY, dir_fd=folder)
        self._descriptors.callback(os.close, fd)
        return fd


class _Network:
    """The proxy of a sandbox that has a list. It listens in the sandbox's network namespace, which has no route out."""

    def __init__(self, allowed_hosts: list[str], report: Callable[[str], object]) -> None:
        # Most sandboxes have no list, and start sooner without these imports.
        from skillrack.backends.sandbox import proxy
        from skillrack.core.policy.address_guard import AllowList

        allowed = AllowList(allowed_hosts)
        self._serving = partial(proxy.serving, allowed, report=report)
        self._forwarded = allowed.loopback_ports()
        self._port = next(port for port in count(_FIRST_PROXY_PORT) if port not in self._forwarded)
        url = f"http://127.0.0.1:{self._port}"
        self.variables = proxy.proxy_variables(HTTP_PROXY=url, HTTPS_PROXY=url, NO_PROXY="localhost,127.0.0.1,::1")

    def serving(self, pid: int) -> AbstractContextManager[None]:
        """Listen in the sandbox whose first process is `pid`, and serve during the block. Raises OSError."""
        import socket

        ports = [self._port, *self._forwarded]
        receiver, sender = socket.socketpair()
        with receiver, sender:
            _run_in_namespace("listen", pid, map(str, ports), "its proxy cannot listen", sender.fileno())
            _, descriptors, _, _ = socket.recv_fds(receiver, 1, len(ports))
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        listeners = [socket.socket(fileno=descriptor) for descriptor in descriptors]
        return self._serving(dict(zip(listeners, [None, *self._forwarded], strict=False)))


def run(
    arguments: list[str], env: Mapping[str, str], input: str, timeout: float, is_cancelled: Callable[[], bool]
) -> tuple[int, str, str]:
    """Run a sandbox to its end, and return its exit status, stdout and stderr. `arguments` are this program's.

    Raises:
        subprocess.TimeoutExpired: It was killed at the timeout, or because it was cancelled.
        OSError: It cannot be started.
    """
    # A server's monitor starts sooner without this import.
    from skillrack.backends.sandbox.execution import OUTPUT_BYTES, decode_output

    started = time.monotonic()
    refusals: list[str] = []
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    monitor = _Monitor(arguments, refusals.append, env, env={"PATH": os.defpath}, start_new_session=True, **pipes)
    process: Any = monitor.process
    output = {process.stdout: bytearray(), process.stderr: bytearray()}
    reason = None
    timed_out = False
    with process, selectors.PollSelector() as selector:
        try:
            os.set_blocking(process.stdin.fileno(), False)
            selector.register(process.stdin, selectors.EVENT_WRITE, partial(_write, bytearray(input.encode())))
            for stream, received in output.items():
                selector.register(stream, selectors.EVENT_READ, partial(_read, received, OUTPUT_BYTES))
            monitor.start_command()
            # Bubblewrap keeps the output open until it exits, even if the command closes it.
            while _transfer(selector) and process.poll() is None:
                timed_out = time.monotonic() - started >= timeout or is_cancelled()
                reason = monitor.reason_to_stop()
                if reason or timed_out:
                    break
            else:
                process.wait()
        finally:
            status = monitor.close()
        _transfer(selector)
    stdout, stderr = map(decode_output, output.values())
    stderr += "".join(refusals)
    if reason:
        return _STOPPED_STATUS, stdout, stderr + _STOP_NOTICE.format(reason)
    if timed_out:
        raise subprocess.TimeoutExpired("bwrap", timeout, stdout, stderr)
    return status, stdout, stderr


@contextmanager
def _opened_real_path(path: str) -> Iterator[int]:
    fd = os.open(path, os.O_PATH)
    try:
        if os.readlink(f"/proc/self/fd/{fd}") != path:
            raise OSError(errno.ELOOP, f"{path} was replaced by a link")
        yield fd
    finally:
        os.close(fd)


def _run_in_namespace(
    action: str, pid: int, arguments: Iterable[str], problem: str, stdin: int = subprocess.DEVNULL
) -> None:
    try:
        argv = [*_NAMESPACES_SCRIPT, action, str(pid), *arguments]
        subprocess.run(argv, stdin=stdin, capture_output=True, timeout=_SCRIPT_SECONDS, check=True)
    except subprocess.SubprocessError as error:
        raise OSError(errno.EPERM, f"{problem} on this system") from error


@contextmanager
def _unnamed_file(text: str) -> Iterator[int]:
    # Builds of Python for old C libraries, such as conda's, have no os.memfd_create.
    with tempfile.TemporaryFile() as file:
        file.write(os.fsencode(text))
        file.seek(0)
        yield file.fileno()


def _transfer(selector: selectors.BaseSelector) -> bool:
    """Write and read a command's streams for one poll interval, or until all end. Return whether one is still open."""
    deadline = time.monotonic() + _POLL_SECONDS
    while selector.get_map() and (remaining := deadline - time.monotonic()) > 0:
        for key, _ in selector.select(remaining):
            # The data of each stream is its `_read` or `_write`, which returns False at the stream's end.
            if not key.data(key.fd):
                cast(IO[bytes], selector.unregister(key.fd).fileobj).close()
    return bool(selector.get_map())


def _read(received: bytearray, limit: int, fd: int) -> bool:
    """`received` stops growing once it is past `limit` bytes."""
    data = os.read(fd, _PIPE_BYTES)
    if len(received) <= limit:
        received.extend(data)
    return bool(data)


def _write(unsent: bytearray, fd: int) -> bool:
    with suppress(BrokenPipeError):
        del unsent[: os.write(fd, unsent)]
        return bool(unsent)
    return False


def _set_resource_limits(pid: int, memory: int) -> None:
    # RLIMIT_AS would break Node and WebAssembly, which reserve many gigabytes of address space that they never use.
    wanted = {resource.RLIMIT_DATA: memory}
    major, minor = os.uname().release.replace("-", ".").split(".")[:2]
    # Older kernels count all of the user's processes, not only those of the sandbox.
    if (int(major), int(minor)) >= (5, 14):
        wanted[resource.RLIMIT_NPROC] = _MAX_TASKS
    for kind, limit in wanted.items():
        current, _ = resource.prlimit(pid, kind)
        lowest = limit if current == resource.RLIM_INFINITY else min(limit, current)
        resource.prlimit(pid, kind, (lowest, lowest))


def _read_fields(path: str) -> dict[bytes, int]:
    """The numbers that are needed from a /proc file of `Name: value` lines. Empty if the process has ended."""
    with suppress(OSError), open(path, "rb") as file:
        rows = (line.split() for line in file if line.startswith(_FIELD_PREFIXES))
        return {row[0].rstrip(b":"): int(row[1]) for row in rows}
    return {}


def _resident_bytes(status: dict[bytes, int]) -> int:
    return 1024 * sum(status.get(name, 0) for name in (b"RssAnon", b"RssShmem", b"VmSwap"))


def _proportional_bytes(process: str) -> int:
    """Like `_resident_bytes`, but a page that processes share is divided among them. It is much slower to read."""
    fields = _read_fields(f"{process}/smaps_rollup")
    if not fields:
        return _resident_bytes(_read_fields(f"{process}/status"))
    return 1024 * (fields[b"Pss"] - fields.get(b"Pss_File", 0) + fields[b"SwapPss"])


def _memfd_bytes(processes: list[str]) -> int:
    """Files made by memfd_create, which take memory without being mapped or being in a folder."""
    sizes = {}
    for process in processes:
        with suppress(OSError):
            for fd in os.listdir(f"{process}/fd"):
                with suppress(OSError):
                    if os.readlink(f"{process}/fd/{fd}").startswith("/memfd:"):
                        file = os.stat(f"{process}/fd/{fd}")
                        sizes[file.st_ino] = file.st_blocks * 512
    return sum(sizes.values())


def _tmpfs_bytes(folder: int) -> int:
    usage = os.statvfs(folder)
    return (usage.f_blocks - usage.f_bfree) * usage.f_frsize + (usage.f_files - usage.f_ffree) * _INODE_BYTES


def _without_vfork_children(statuses: list[dict[bytes, int]]) -> list[dict[bytes, int]]:
    """Until it calls exec, the child of a vfork reports its parent's memory as its own."""
    usage = {each[b"Pid"]: (each.get(b"VmSize"), each.get(b"RssAnon"), each.get(b"RssFile")) for each in statuses}
    return [each for each in statuses if usage[each[b"Pid"]] != usage.get(each[b"PPid"])]


def _exceeded_limit(proc: str, tmpfs_folders: list[int], memory: int) -> str | None:
    """The limit that the sandbox is past, if any. `proc` is the sandbox's own /proc."""
    too_many_tasks = f"{_MAX_TASKS} processes and threads"
    processes = [f"{proc}/{name}" for name in os.listdir(proc) if name.isdigit()]
    if len(processes) > _MAX_TASKS:
        return too_many_tasks
    statuses = [status for process in processes if (status := _read_fields(f"{process}/status"))]
    if sum(status[b"Threads"] for status in statuses) > _MAX_TASKS:
        return too_many_tasks
    statuses = _without_vfork_children(statuses)
    available = memory - sum(map(_tmpfs_bytes, tmpfs_folders)) - _memfd_bytes(processes)
    if sum(map(_resident_bytes, statuses)) <= available:
        return None
    # The total is read twice, because a process that exits during a pass has its share of the pages counted again.
    for _ in range(2):
        if sum(_proportional_bytes(f"{proc}/{status[b'Pid']}") for status in statuses) <= available:
            return None
    return f"{memory // 2**20} MiB of memory"


def _main(arguments: list[str]) -> int:
    host = os.getppid()
    monitor = _Monitor(arguments, sys.stderr.write, {})
    reason = None
    try:
        monitor.start_command()
        while reason is None:
            with suppress(subprocess.TimeoutExpired):
                monitor.process.wait(_POLL_SECONDS)
                return monitor.close()
            reason = monitor.reason_to_stop() if os.getppid() == host else "the program that started it has ended"
    except OSError as error:
        reason = str(error.strerror)
    monitor.close()
    sys.stderr.write(_STOP_NOTICE.format(reason))
    return _STOPPED_STATUS


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
