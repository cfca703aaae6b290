"""Prepares in a sandbox's namespaces what bubblewrap cannot, before the command starts.

The monitor runs this file as a script, because only a process with one thread can enter a user namespace:

    python -I -S namespaces.py protect SANDBOX_PID LINK...
    python -I -S namespaces.py listen SANDBOX_PID PORT...
"""

import ctypes
import os
import socket
import sys
import time

# Importing typing would add a fifth to the time of this script, which a command waits for.
TYPE_CHECKING = False
# Type checkers skip the rest of this file on other systems, where it is never run.
assert sys.platform == "linux" or not TYPE_CHECKING

# These numbers are from the headers of Linux 5.2, and are the same on all common processors.
_NS_GET_USERNS = 0xB701
_SYS_OPEN_TREE = 428
_SYS_MOVE_MOUNT = 429
_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_F_EMPTY_PATH = 4

_POLL_SECONDS = 0.001


def _checked(result: int) -> int:
    if result < 0:
        sys.exit(os.strerror(ctypes.get_errno()))
    return result


def _open_namespace(libc: ctypes.CDLL, pid: int, kind: str) -> int:
    """Open one of the sandbox's namespaces, and enter the user namespace that owns it."""
    import fcntl

    namespace = os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY)
    _checked(libc.setns(fcntl.ioctl(namespace, _NS_GET_USERNS), 0))
    return namespace


def _listen(libc: ctypes.CDLL, pid: int, ports: list[str]) -> None:
    """Listen on ports of the sandbox's own network, and send the sockets through the standard input."""
    _checked(libc.setns(_open_namespace(libc, pid, "net"), 0))
    has_ipv6 = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    # The sandbox has only its loopback interface, which may not have its addresses yet.
    listeners = [socket.create_server(("", int(port)), family=family, dualstack_ipv6=has_ipv6) for port in ports]
    socket.send_fds(socket.socket(fileno=0), [b"."], [listener.fileno() for listener in listeners])


def _protect_links(libc: ctypes.CDLL, pid: int, links: list[str]) -> None:
    """Mount symbolic links on themselves, so that they cannot be replaced. Bubblewrap would follow them."""
    host_root = os.stat("/")
    mounts = _open_namespace(libc, pid, "mnt")
    # Bubblewrap does not say when it has built the file system. Until then, its root is the host's or has "oldroot".
    while os.path.samestat(os.stat("/"), host_root) or os.path.exists("/oldroot") or not os.path.exists("/proc"):
        os.kill(pid, 0)
        time.sleep(_POLL_SECONDS)
        _checked(libc.setns(mounts, 0))
    for link in map(os.fsencode, links):
        mount = _checked(libc.syscall(_SYS_OPEN_TREE, _AT_FDCWD, link, _OPEN_TREE_CLONE | _AT_SYMLINK_NOFOLLOW))
        _checked(libc.syscall(_SYS_MOVE_MOUNT, mount, b"", _AT_FDCWD, link, _MOVE_MOUNT_F_EMPTY_PATH))
        os.close(mount)


if __name__ == "__main__":
    action = {"listen": _listen, "protect": _protect_links}[sys.argv[1]]
    action(ctypes.CDLL(None, use_errno=True), int(sys.argv[2]), sys.argv[3:])
