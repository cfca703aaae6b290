"""Reading a file within a limit, writing one atomically, locking one, and comparing paths."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from skillrack.support import limits, system


def read_bounded(path: str | Path, limit: int) -> tuple[bytes, os.stat_result]:
    """A regular file's bytes, and its status just before the read. Raises OSError, with the reason in `strerror`."""
    fd = os.open(path, system.OPEN_FLAGS)
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file")
        if status.st_size > limit:
            raise OSError(errno.EFBIG, f"it is larger than the limit of {limits.format_size(limit)}")
        data = os.read(fd, status.st_size)
        while len(data) < status.st_size and (more := os.read(fd, status.st_size - len(data))):
            data += more
        return data, status
    finally:
        os.close(fd)


def write_atomic(path: Path, text: str, *, mode: int = 0o666) -> None:
    """Replace `path` in one step, so that no reader sees part of it. The umask applies to `mode`. Raises OSError."""
    temporary = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        system.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise


def write_private(path: Path, text: str) -> None:
    """Replace `path` atomically with a file that only its owner can read, and create its folders. Raises OSError."""
    make_private_folder(path.parent)
    write_atomic(path, text, mode=0o600)


def make_private_folder(folder: Path) -> None:
    """Create `folder` and its parent, if they are missing, so that only their owner can use them. Raises OSError."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)


@contextmanager
def locked(path: Path, *, timeout: float | None = None) -> Iterator[None]:
    """Keep other threads and processes out of `locked(path)` until the block ends or this process dies.

    `path` need not exist. The lock is held on the file `<path>.lock`, which is deleted when the block ends.

    Args:
        path: The file or folder to lock.
        timeout: The seconds to wait for another holder. 0 does not wait, and None waits without a limit.

    Raises:
        OSError: The lock file cannot be created, or, as TimeoutError, the wait ran out.
    """
    from filelock import FileLock  # It is slow to import, and most hosts never lock a file.

    lock_path = f"{path}.lock"
    with FileLock(lock_path, timeout=-1 if timeout is None else timeout, mode=0o600):
        try:
            yield
        finally:
            # A waiter that gets the lock on the deleted file notices that and starts again. Windows refuses to
            # delete an open file, and there filelock deletes it after the release.
            with suppress(OSError):
                os.unlink(lock_path)


def is_inside(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or is below it. Both are normalised absolute paths."""
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def real_path_inside(folder: str, path: str) -> str | None:
    """Return the real path of the untrusted `path` in the real path `folder`, or None if it leads outside."""
    full = os.path.join(folder, path)
    # The text is checked first, because on Windows resolving a network path would log in to the machine that it names.
    if not is_inside(os.path.normpath(full), folder) or system.misleading_parts(path):
        return None
    real_path = os.path.realpath(full)
    return real_path if is_inside(real_path, folder) else None
