"""The command line that builds a sandbox: its namespaces, mounts and limits."""

import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from skillrack.types import limits

MEMORY_BYTES = 2048 * limits.MIB
"""For all of a sandbox's processes and temporary files together. Enough for pandas or a browser."""
MAX_TASKS = 512
"""Processes and threads together. A browser uses about 200."""
TMPFS_BYTES = 512 * limits.MIB
"""For each of /tmp and /dev/shm, which are held in memory."""

_MONITOR = str(Path(__file__).with_name("monitor.py"))
_TMPFS_FOLDERS = ("/tmp", "/dev/shm")
_SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# Not all of /etc, which contains keys and other programs' passwords.
_ETC = ("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "localtime", "mime.types", "fonts")
_ETC_FOR_NETWORK = (
    "resolv.conf",
    "hosts",
    "nsswitch.conf",
    "ssl/certs",
    "ssl/openssl.cnf",
    "pki/tls/certs",
    "pki/ca-trust",
)
# AppArmor lets bubblewrap create a user namespace but grants no capabilities in it, so one of these steps fails.
_APPARMOR_ERRORS = re.compile(r"setting up [ug]id map: Permission denied|loopback: Failed RTM_NEW\w+: Operation not")


@dataclass(frozen=True, slots=True)
class Bubblewrap:
    """An installed bubblewrap."""

    path: str
    usage: str
    """Its `--help` text, which tells which options this version has."""

    def command(
        self, argv: Iterable[str], *, workspace: str, network: bool, readable: Iterable[str], cwd: str, memory: int
    ) -> list[str]:
        """The command line that runs `argv` in a new sandbox, under the monitor that enforces its limits."""
        options = ["--unshare-all", "--unshare-user", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
        if network:
            options.append("--share-net")
        # In a user namespace of its own, a command could mount a tmpfs of any size.
        if "--disable-userns" in self.usage:
            options.append("--disable-userns")
        binds = _binds(workspace, network, readable)
        tmpfs_folders = [path for path in _TMPFS_FOLDERS if path not in binds]
        # Where the option is missing, the monitor sets the size.
        size = ["--size", str(TMPFS_BYTES)] if "--size" in self.usage else []
        mounts = {"/dev": ["--dev", "/dev"]}
        mounts |= {path: [*size, "--tmpfs", path] for path in tmpfs_folders}
        mounts |= {path: [option, path, path] for path, option in binds.items()}
        mounts["/proc"] = ["--proc", "/proc"]
        # Parents first, or they would cover the mounts inside them.
        for path in sorted(mounts):
            options += mounts[path]
        # The working folder exists even if it is not mounted, so that relative paths to readable files work.
        options += ["--dir", cwd, "--chdir", cwd]
        # / and /dev are tmpfs mounts too, and have no size limit.
        for path in ("/proc", "/dev", "/"):
            options += ["--remount-ro", path]
        monitor = [sys.executable, "-I", "-S", _MONITOR, str(memory), str(MAX_TASKS), str(TMPFS_BYTES)]
        return [*monitor, " ".join(tmpfs_folders), self.path, *options, "--", *argv]


def failure_hint(stderr: str) -> str:
    """What to do about a bubblewrap that failed with this error output."""
    if _APPARMOR_ERRORS.search(stderr):
        return (
            "This is how AppArmor blocks user namespaces, as it does by default from Ubuntu 24.04. Add an AppArmor "
            'profile with the rule "userns," for bwrap, or set the sysctl '
            "kernel.apparmor_restrict_unprivileged_userns to 0."
        )
    return "Allow unprivileged user namespaces on this machine, or in this container."


def _binds(workspace: str, network: bool, readable: Iterable[str]) -> dict[str, str]:
    """Each path of the host that the sandbox sees, with the option that mounts it."""
    etc = (f"/etc/{name}" for name in (*_ETC, *(_ETC_FOR_NETWORK if network else ())))
    # A virtual environment in the workspace has the link lib64, and nothing can be mounted on a link.
    python = (path for path in _python_folders() if not (Path(path).is_relative_to(workspace) and os.path.islink(path)))
    binds = dict.fromkeys((*_SYSTEM_FOLDERS, *etc, *python), "--ro-bind-try")
    binds[workspace] = "--bind"
    for path in sorted(readable):
        # A path that is already visible needs no mount. In the workspace, it could be a link that a command made.
        if not any(Path(path).is_relative_to(bound) for bound in binds):
            binds[path] = "--ro-bind-try"
    return binds


def _python_folders() -> list[str]:
    """The running Python and its packages, but not the rest of its prefix, which may be a home or project folder."""
    prefixes = {sys.prefix, sys.base_prefix}
    return [os.path.join(prefix, name) for prefix in prefixes for name in ("bin", "lib", "lib64", "pyvenv.cfg")]
