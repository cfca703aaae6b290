"""The default executor on Linux. If bubblewrap is missing or does not work, a job is refused."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import replace
from functools import cache
from pathlib import Path

from skillrack.backends.sandbox.execution import Completed, Job, module_command, not_run
from skillrack.backends.sandbox.protection import parents
from skillrack.support import limits
from skillrack.support.errors import ToolError

# Bubblewrap takes at most 9,000 arguments, and its time to start grows with the square of the number of mounts.
_MAX_MOUNTS = 2_000
# To leave a file out, its siblings are mounted one by one. In a folder with more than this, it is covered instead.
_MAX_SIBLING_MOUNTS = 50
_TEMPORARY_FOLDERS = ("/tmp", "/dev/shm")
_TEMPORARY_FOLDER_BYTES = 512 * limits.MIB
_VISIBLE = ("read", "write")
_PROBE_SECONDS = 30
# A regular file covers a hidden one, because `git diff`, `grep -r` and `cp -r` fail on a device such as /dev/null.
_PLACEHOLDER = str(Path(__file__).with_name("hidden.txt"))

_SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# lscpu, joblib and the libraries for machine learning count the processors here.
_PROCESSORS = "/sys/devices/system/cpu"
# Not all of /etc, which contains keys and other programs' passwords.
_ETC = ("alternatives", "ld.so.cache", "localtime", "mime.types", "fonts")
# Debian's builds of these programs do not start without them. Other files in chromium.d hold API keys.
_ETC_FOR_PROGRAMS = ("libreoffice", "chromium.d/default-flags")
_ETC_FOR_NAMES = ("resolv.conf", "hosts", "nsswitch.conf")
_ETC_FOR_TLS = (
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates/extracted"),
    *("pki/tls/certs", "pki/tls/cert.pem", "pki/ca-trust"),
)
# AppArmor lets bubblewrap create a user namespace but grants no capabilities in it, so one of these steps fails.
_APPARMOR_ERRORS = re.compile(r"setting up [ug]id map: Permission denied|loopback: Failed RTM_NEW\w+: Operation not")
_APPARMOR_ADVICE = (
    "This is how AppArmor blocks user namespaces, as it does by default from Ubuntu 24.04. Add an AppArmor profile "
    'with the rule "userns," for bwrap, or set the sysctl kernel.apparmor_restrict_unprivileged_userns to 0.'
)
_NAMESPACES_ADVICE = "Allow unprivileged user namespaces on this machine, or in this container."


class BubblewrapExecutor:
    """Runs each job in new Linux namespaces, with only the job's paths mounted."""

    def __init__(self) -> None:
        self._path = ""
        self._usage = ""
        """The text of `bwrap --help`, which tells which options this version has."""
        self._works = False

    async def run(self, job: Job) -> Completed:
        """Run `job` to its end, as `Executor.run` describes."""
        await self._check(job)
        return await self._run_on_thread(job)

    async def command(self, job: Job) -> list[str]:
        """Return a command line that runs `job` under a monitor process. Raises ToolError."""
        await self._check(job)
        return [*module_command(f"{__package__}.monitor"), *self._monitor_arguments(job)]

    async def _check(self, job: Job) -> None:
        """Find bubblewrap and try it, because its own failure cannot be told apart from that of a real command."""
        if self._works:
            return
        path = shutil.which("bwrap")
        if path is None:
            advice = "Install it, for example with `apt install bubblewrap`. It runs only on Linux."
            raise not_run("the sandbox needs bubblewrap (bwrap).", advice)
        try:
            usage = await asyncio.to_thread(
                subprocess.run, [path, "--help"], capture_output=True, text=True, timeout=_PROBE_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise not_run(f"bubblewrap does not start: {error}") from None
        self._path = path
        self._usage = usage.stdout
        trial = replace(job, argv=("true",), env={"PATH": os.defpath}, input="", hidden=(), timeout=_PROBE_SECONDS)
        probe = await self._run_on_thread(trial)
        if probe.returncode:
            advice = _APPARMOR_ADVICE if _APPARMOR_ERRORS.search(probe.stderr) else _NAMESPACES_ADVICE
            raise not_run(f"bubblewrap does not work here: {probe.stderr.strip()}", advice)
        self._works = True

    async def _run_on_thread(self, job: Job) -> Completed:
        """A thread monitors the job, because the loop may be busy, and a process takes as long to start as a script."""
        if sys.platform != "linux":
            raise not_run("bubblewrap runs only on Linux.")
        from skillrack.backends.sandbox import monitor

        cancelled = threading.Event()
        outcome: Future[Completed] = Future()

        def work() -> None:
            try:
                ended = monitor.run(self._monitor_arguments(job), job.env, job.input, job.timeout, cancelled.is_set)
                outcome.set_result(Completed(*ended))
            except OSError as error:
                outcome.set_exception(ToolError("unavailable", f"The command could not be run: {error.strerror}."))
            except Exception as error:
                outcome.set_exception(error)

        # The thread is not from a pool, because the monitor raises its priority, which a later sandbox would inherit.
        threading.Thread(target=work, name="skillrack-sandbox", daemon=True).start()
        finished = asyncio.wrap_future(outcome)
        try:
            return await asyncio.shield(finished)
        except asyncio.CancelledError:
            cancelled.set()
            # This raises TimeoutExpired with the output so far, unless the job has just ended by itself.
            await asyncio.shield(finished)
            raise

    def _monitor_arguments(self, job: Job) -> list[str]:
        options = ["--unshare-all", "--unshare-user", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
        if job.network:
            options.append("--share-net")
        # In a user namespace of its own, a command could mount a tmpfs of any size.
        if "--disable-userns" in self._usage:
            options.append("--disable-userns")
        # Before bubblewrap 0.7 a tmpfs has no size, and only the monitor's total for memory limits it.
        size = ["--size", str(_TEMPORARY_FOLDER_BYTES)] if "--size" in self._usage else []
        mounts = _Mounts(job, has_bind_fd="--bind-fd" in self._usage)
        options += mounts.options(size)
        lists = map(" ".join, (mounts.temporary, job.allowed_hosts))
        return [str(job.memory), *lists, self._path, *options, "--", *job.argv]


class _Mounts:
    """The file system of one job. Creating it reads the disk."""

    def __init__(self, job: Job, *, has_bind_fd: bool) -> None:
        self._job = job
        self._has_bind_fd = has_bind_fd
        self._access = {
            **dict.fromkeys(_TEMPORARY_FOLDERS, "temporary"),
            **dict.fromkeys((*system_paths(job), *job.readable), "read"),
            **dict.fromkeys(job.writable, "write"),
            **dict.fromkeys(job.hidden, "hide"),
        }
        self.temporary = [path for path in _TEMPORARY_FOLDERS if self._access[path] == "temporary"]
        self._mounts = {"/dev": ["--dev", "/dev"]}
        """Bubblewrap's options, by the path in the sandbox that they create."""
        self._left_out: set[str] = set()
        self._hidden_in: dict[str | None, list[str]] = {}
        for path in job.hidden:
            self._hidden_in.setdefault(self._enclosing(path), []).append(path)
        for path in sorted(self._access.keys() - self.temporary):
            self._add(path)
        self._make_immovable(job.immovable)
        self._mounts["/proc"] = ["--proc", "/proc"]
        for path, target in job.links.items():
            is_free = path not in self._access and self._access.get(self._enclosing(path) or "") not in _VISIBLE
            if is_free and job.links.keys().isdisjoint(parents(path)):
                self._mounts[path] = ["--symlink", target, path]

    def options(self, size: list[str]) -> list[str]:
        """Return bubblewrap's options, with `size` before each temporary folder. Raises ToolError."""
        mounts = self._mounts | {path: [*size, "--tmpfs", path] for path in self.temporary}
        if len(mounts) > _MAX_MOUNTS:
            advice = "Remove dotfiles from the skill's folder."
            raise not_run(f"it needs more than the limit of {_MAX_MOUNTS} mounts.", advice)
        # Parents come first, or they would cover the mounts inside them.
        words = [word for path in sorted(mounts) for word in mounts[path]]
        # The working folder exists even if it is not mounted, so that relative paths to readable files work.
        words += ["--dir", self._job.cwd, "--chdir", self._job.cwd]
        # These folders are held in memory too, and have no size limit.
        unlimited = [path for path, option in self._mounts.items() if option[0] == "--tmpfs"]
        return words + [word for path in (*unlimited, "/proc", "/dev", "/") for word in ("--remount-ro", path)]

    def _enclosing(self, path: str) -> str | None:
        return next((parent for parent in parents(path) if parent in self._access), None)

    def _add(self, path: str) -> None:
        access = self._access[path]
        around = self._access.get(self._enclosing(path) or "")
        is_visible = around in _VISIBLE
        # Nothing can be mounted on a link inside another mount, such as /etc/localtime or a venv's lib64.
        if access == around or (is_visible and os.path.islink(path)):
            return
        if access == "hide":
            if (is_visible or path == self._job.cwd) and path not in self._left_out and os.path.exists(path):
                self._mounts[path] = ["--tmpfs", path] if os.path.isdir(path) else ["--ro-bind", _PLACEHOLDER, path]
        elif access == "write" or around in ("write", "hide"):
            option = "--bind" if access == "write" else "--ro-bind"
            # Another command could replace the path with a link right now. The monitor opens it without following one.
            if os.path.exists(path):
                self._mounts[path] = [f"{option}-fd" if self._has_bind_fd else option, path, path]
        elif path in _system_links():
            self._mounts[path] = ["--symlink", _system_links()[path], path]
        else:
            self._mounts[path] = ["--tmpfs", path]
            self._add_readable(path, {parent for each in self._hidden_in.get(path, ()) for parent in parents(each)})

    def _make_immovable(self, paths: Collection[str]) -> None:
        """The kernel does not let a command move a mount point, even one that another mount covers.

        So a writable folder is mounted again over the mount points in it. If those stayed visible, no file could be
        renamed across them.
        """
        options: dict[str, list[str]] = {}
        for path in sorted(paths, reverse=True):
            top = self._enclosing(path)
            if top in self._mounts and self._access[top] == "write" and os.path.lexists(path):
                options.setdefault(top, []).extend(["--immovable-link" if os.path.islink(path) else "--tmpfs", path])
        for top, words in options.items():
            self._mounts[top] = [*self._mounts[top], *words, *self._mounts[top]]

    def _add_readable(self, path: str, folders_with_hidden: Collection[str]) -> None:
        entries = list(os.scandir(path)) if path in folders_with_hidden else []
        if not entries or len(entries) > _MAX_SIBLING_MOUNTS:
            self._mounts[path] = ["--ro-bind-try", path, path]
            return
        self._mounts.setdefault(path, ["--dir", path])
        for entry in entries:
            if self._access.get(entry.path) == "hide":
                self._left_out.add(entry.path)
            elif entry.is_symlink():
                self._mounts[entry.path] = ["--symlink", os.readlink(entry), entry.path]
            else:
                self._add_readable(entry.path, folders_with_hidden)


def system_paths(job: Job) -> list[str]:
    """Return what a job may read of a Linux system."""
    etc = [*_ETC, *_ETC_FOR_PROGRAMS]
    etc += _ETC_FOR_NAMES if job.network else ()
    etc += _ETC_FOR_TLS if job.network or job.allowed_hosts else ()
    return [*_SYSTEM_FOLDERS, _PROCESSORS, *(f"/etc/{name}" for name in etc)]


@cache
def _system_links() -> dict[str, str]:
    """On most systems /bin and /lib are links into /usr, and a link is much faster to create than a mount."""
    targets = {path: os.path.realpath(path) for path in (*_SYSTEM_FOLDERS, "/etc/localtime")}
    return {path: target for path, target in targets.items() if target.startswith("/usr/")}
