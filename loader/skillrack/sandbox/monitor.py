"""Starts bubblewrap and enforces the limits that bubblewrap has no option for.

    python -I -S monitor.py MEMORY_BYTES MAX_TASKS TMPFS_BYTES TMPFS_PATHS bwrap OPTION...

This is a script, and imports only the standard library so that it starts quickly. It stays outside the sandbox, where
the command cannot signal it, and the command does not start until the limits are in place.

Resource limits alone are not enough: they count memory for each process separately, and the kernel does not apply the
process limit to root. Control groups are rarely writable. So the totals are polled, and a sandbox past one is killed.
"""

import os
import resource
import signal
import sys
from contextlib import suppress

# One core fills about 100 MiB in this time, which is how far a sandbox can overshoot.
_POLL_SECONDS = 0.05
_SETUP_POLL_SECONDS = 0.001
# The kernel memory that an empty file in a tmpfs takes.
_INODE_BYTES = 1024
_FIELD_PREFIXES = (b"Pid", b"PPid", b"Threads", b"VmSize", b"VmSwap", b"Rss", b"Pss", b"SwapPss")
_NS_GET_USERNS = 0xB701
_MS_NOSUID_NODEV_REMOUNT = 2 | 4 | 32


class _Bubblewrap:
    """A bubblewrap process that builds its sandbox and then waits for `start_command`."""

    def __init__(self, argv: list[str]) -> None:
        info_reader, info_writer = os.pipe()
        block_reader, self._block_writer = os.pipe()
        os.set_inheritable(info_writer, True)
        os.set_inheritable(block_reader, True)
        argv = [argv[0], "--info-fd", str(info_writer), "--block-fd", str(block_reader), *argv[1:]]
        # Blocked, so that an exit between two waits is not missed.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
        self._pid = os.posix_spawn(argv[0], argv, os.environ, setsigmask=(), setsigdef=ignored_by_python)
        os.close(info_writer)
        # It stays open, because bubblewrap may write more after the line that is needed.
        self._info = os.fdopen(info_reader)
        pids = (line.partition(":")[2].strip(", \n") for line in self._info if '"child-pid"' in line)
        self.init_pid = int(next(pids, 0))
        """The sandbox's first process. Killing it kills all the others. 0 if bubblewrap failed before making it."""

    def exit_if_finished(self, timeout: float) -> None:
        """Wait up to `timeout` seconds. If bubblewrap ends, exit with its status."""
        signal.sigtimedwait([signal.SIGCHLD], timeout)
        pid, status = os.waitpid(self._pid, os.WNOHANG)
        if pid:
            code = os.waitstatus_to_exitcode(status)
            sys.exit(code if code >= 0 else 128 - code)

    def open_root(self) -> int:
        """Wait until the sandbox's file system is built, and return a descriptor of its root."""
        root = f"/proc/{self.init_pid}/root"
        while True:
            with suppress(FileNotFoundError, PermissionError, ProcessLookupError):
                if os.stat(f"{root}/proc/1").st_dev != os.stat("/proc").st_dev:
                    return os.open(root, os.O_PATH)
            self.exit_if_finished(_SETUP_POLL_SECONDS)

    def start_command(self) -> None:
        os.write(self._block_writer, b"\n")

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.init_pid, signal.SIGKILL)


def _set_resource_limits(pid: int, memory: int, max_tasks: int) -> None:
    # Not RLIMIT_AS: Node and WebAssembly reserve many gigabytes of address space that they never use.
    wanted = {resource.RLIMIT_DATA: memory}
    major, minor = os.uname().release.replace("-", ".").split(".")[:2]
    # Older kernels count all of the user's processes, not only those of the sandbox.
    if (int(major), int(minor)) >= (5, 14):
        wanted[resource.RLIMIT_NPROC] = max_tasks
    for kind, limit in wanted.items():
        current, _ = resource.prlimit(pid, kind)
        lowest = limit if current == resource.RLIM_INFINITY else min(limit, current)
        resource.prlimit(pid, kind, (lowest, lowest))


def _resize_tmpfs(pid: int, folder: int, size: int) -> None:
    """Do what `--size` does, for a bubblewrap that lacks it. A child does it, as a namespace cannot be left again."""
    import ctypes
    import fcntl

    if child := os.fork():
        if os.waitpid(child, 0)[1]:
            raise OSError("the size of its temporary folders cannot be limited")
        return
    resized = False
    try:
        libc = ctypes.CDLL(None)
        mounts = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
        if libc.setns(fcntl.ioctl(mounts, _NS_GET_USERNS), 0) == 0 and libc.setns(mounts, 0) == 0:
            os.fchdir(folder)
            resized = libc.mount(None, b".", None, ctypes.c_ulong(_MS_NOSUID_NODEV_REMOUNT), b"size=%d" % size) == 0
    finally:
        os._exit(0 if resized else 1)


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


def _exceeded_limit(proc: str, tmpfs_folders: list[int], memory: int, max_tasks: int) -> str | None:
    """The limit that the sandbox is past, if any. `proc` is the sandbox's own /proc."""
    too_many_tasks = f"{max_tasks} processes and threads"
    processes = [f"{proc}/{name}" for name in os.listdir(proc) if name.isdigit()]
    if len(processes) > max_tasks:
        return too_many_tasks
    statuses = [status for process in processes if (status := _read_fields(f"{process}/status"))]
    if sum(status[b"Threads"] for status in statuses) > max_tasks:
        return too_many_tasks
    statuses = _without_vfork_children(statuses)
    available = memory - sum(map(_tmpfs_bytes, tmpfs_folders)) - _memfd_bytes(processes)
    if sum(map(_resident_bytes, statuses)) <= available:
        return None
    # Twice, because a process that exits during the first pass has its share of the pages counted again.
    for _ in range(2):
        if sum(_proportional_bytes(f"{proc}/{status[b'Pid']}") for status in statuses) <= available:
            return None
    return f"{memory // 2**20} MiB of memory"


def _main(arguments: list[str]) -> None:
    memory, max_tasks, tmpfs_bytes = map(int, arguments[:3])
    host = os.getppid()
    bubblewrap = _Bubblewrap(arguments[4:])
    root = bubblewrap.open_root()
    try:
        tmpfs_folders = [os.open(f".{path}", os.O_RDONLY, dir_fd=root) for path in arguments[3].split()]
        for folder in tmpfs_folders:
            usage = os.statvfs(folder)
            if usage.f_blocks * usage.f_frsize > tmpfs_bytes:
                _resize_tmpfs(bubblewrap.init_pid, folder, tmpfs_bytes)
        _set_resource_limits(bubblewrap.init_pid, memory, max_tasks)
        # Root has no process limit in the kernel, so this loop must get the CPU even during a fork bomb.
        with suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, 0, -20)
        proc = f"/proc/self/fd/{os.open('proc', os.O_RDONLY, dir_fd=root)}"
        bubblewrap.start_command()
        limit = None
        while limit is None and os.getppid() == host:
            bubblewrap.exit_if_finished(_POLL_SECONDS)
            limit = _exceeded_limit(proc, tmpfs_folders, memory, max_tasks)
        reason = f"it exceeded its limit of {limit}" if limit else "the program that started it has ended"
    except OSError as error:
        reason = str(error)
    bubblewrap.kill()
    print(f"\nThe sandbox was stopped: {reason}.", file=sys.stderr)
    sys.exit(128 + signal.SIGKILL)


if __name__ == "__main__":
    _main(sys.argv[1:])
