"""Installs packages with uv or npm, without running their code, into a cache that a user's processes share.

Each set of packages has an environment `<key>/`, which is locked to install it, to delete it or to start using it. A
command holds the lock `<key>.<random>.use` while it runs. Installing and deleting happen in a folder
`<key>.<random>.tmp` and take effect with one rename, so a killed process never leaves part of an environment.
"""

import asyncio
import json
import os
import platform
import re
import shutil
import sys
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path

from skillrack.backends.sandbox import indexes
from skillrack.backends.sandbox.execution import not_run
from skillrack.backends.sandbox.packages import MAX_PACKAGES, Ecosystem, Package
from skillrack.support import jsondata, limits
from skillrack.support.errors import ToolError, install_hint
from skillrack.support.files import locked
from skillrack.support.process import ChildProcess
from skillrack.support.text import MASK, printable, shorten
from skillrack.support.user_folders import user_cache_folder

VERSION = 1
# The document skills need about 300 MiB each, and the CPU build of PyTorch about 1 GiB.
MAX_CACHE_BYTES = 4096 * limits.MIB
MAX_ENVIRONMENTS = 100
INSTALL_SECONDS = 600

_MANIFEST = "manifest.json"
_LOCK_POLL_SECONDS = 0.1
_REPORT_SECONDS = 2.0

_MAX_OUTPUT_LINES = 20
_MAX_LINE_LENGTH = 500
_MAX_RAW_LINE_BYTES = 5_000
_UNREACHABLE = re.compile(
    r"error sending request|Request failed after|(?:dns|tcp connect) error|timed out|HTTP status server error"
    r"|Network connectivity is disabled|\bE(?:CONN\w+|NOTFOUND|AI_AGAIN|TIMEDOUT|NETUNREACH|HOSTUNREACH|5\d\d)\b"
)
# An index's address may contain a key in any part other than its hostname.
_URL = re.compile(r"://(?:\S*@)?([\w.-]*(?::\d{1,5}\b)?)[^\s)`'\"]*")
# Python reads .pth files only in its site folders, and this folder is on PYTHONPATH.
_SITE_CUSTOMIZE = "import os, site\nsite.addsitedir(os.path.dirname(__file__))\n"


async def install(
    packages: Sequence[Package], workspace: Path, in_use: AsyncExitStack, report: Callable[[str], None]
) -> dict[Ecosystem, str]:
    """Return, for each ecosystem, the folder that has its `packages`.

    Args:
        packages: They are installed unless they are in the cache.
        workspace: The sandbox's workspace, which must not contain the cache.
        in_use: The folders are not deleted until this is closed.
        report: Called with a line of progress at least every few seconds while it installs or waits.

    Raises:
        ToolError: `unavailable` if they cannot be installed.
    """
    if len(packages) > MAX_PACKAGES:
        raise not_run(f"it needs more than the limit of {MAX_PACKAGES} packages.", hint="Ask for fewer packages.")
    cache = (user_cache_folder() / "environments" / f"v{VERSION}").resolve()
    if cache.is_relative_to(workspace):
        advice = "Use another workspace, or set XDG_CACHE_HOME."
        raise not_run("the package cache is inside the workspace, where commands can alter it.", advice)
    folders = {}
    try:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        for ecosystem in dict.fromkeys(package.ecosystem for package in packages):
            wanted = [package for package in packages if package.ecosystem == ecosystem]
            folder = cache / _key(wanted)
            async with asyncio.timeout(INSTALL_SECONDS):
                with await _wait_for_lock(wanted, folder, report):
                    if not _mark_used(folder):
                        await _create(wanted, folder, report)
                    in_use.enter_context(locked(_unique(folder, "use")))
            folders[ecosystem] = str(folder / "packages")
    except TimeoutError:
        raise _limit_error(f"{INSTALL_SECONDS} s") from None
    except OSError as error:
        advice = f"Check that {cache} can be written."
        raise not_run(f"its packages could not be installed: {error.strerror}.", advice) from None
    return folders


def _key(packages: Sequence[Package]) -> str:
    # A wheel fits one Python version, and its scripts name the interpreter's path.
    python = [sys.executable, sys.version] if packages[0].ecosystem == "python" else []
    # Another index may have other code under the same name.
    sources = indexes.sources(packages[0].ecosystem)
    return jsondata.digest([sorted(packages), python, platform.machine(), sources])[:32]


async def _wait_for_lock(packages: Sequence[Package], folder: Path, report: Callable[[str], None]) -> ExitStack:
    """Lock an environment without blocking the loop. Leaving the returned context releases the lock."""
    lock = ExitStack()
    next_report = time.monotonic() + _LOCK_POLL_SECONDS
    while True:
        with suppress(TimeoutError):
            lock.enter_context(locked(folder, timeout=0))
            return lock
        if time.monotonic() >= next_report:
            report(f"Waiting for another call that installs {_describe(packages)}")
            next_report = time.monotonic() + _REPORT_SECONDS
        await asyncio.sleep(_LOCK_POLL_SECONDS)


def _mark_used(folder: Path) -> bool:
    """Record that the environment was used now. Return False if it does not exist."""
    with suppress(OSError):
        os.utime(folder / _MANIFEST)
        return (folder / "packages").is_dir()
    return False


async def _create(packages: Sequence[Package], folder: Path, report: Callable[[str], None]) -> None:
    await asyncio.to_thread(_delete, folder)
    staging = _unique(folder, "tmp")
    try:
        built = staging / "environment"
        (built / "packages").mkdir(parents=True)
        await _run_installer(packages, built / "packages", staging, report)
        size = await asyncio.to_thread(_size, built)
        manifest = {"version": VERSION, "packages": list(map(str, packages)), "bytes": size}
        (built / _MANIFEST).write_text(json.dumps(manifest))
        built.rename(folder)
    finally:
        for temporary in folder.parent.glob(f"{folder.name}.*.tmp"):
            await asyncio.to_thread(shutil.rmtree, temporary, ignore_errors=True)
        await asyncio.to_thread(_prune, folder.parent)


def _size(folder: Path) -> int:
    """The bytes on disk below `folder`. A file with several hard links counts once."""
    sizes = {}
    for parent, folders, files in os.walk(folder):
        for name in (*folders, *files):
            with suppress(FileNotFoundError):
                status = os.lstat(os.path.join(parent, name))
                # Windows counts no blocks.
                sizes[status.st_ino] = getattr(status, "st_blocks", status.st_size // 512) * 512
    return sum(sizes.values())


def _prune(cache: Path) -> None:
    """Delete the least recently used environments past the limits, and whatever killed processes have left."""
    usage = {cache / key: _usage(cache / key) for key in {name.partition(".")[0] for name in os.listdir(cache)} if key}
    total = 0
    newest_first = sorted(usage, key=usage.__getitem__, reverse=True)
    for count, folder in enumerate(newest_first, 1):
        last_used, size = usage[folder]
        total += size
        with suppress(TimeoutError), locked(folder, timeout=0):
            for temporary in cache.glob(f"{folder.name}.*.tmp"):
                shutil.rmtree(temporary, ignore_errors=True)
            # A running command makes this raise TimeoutError, and the lock file of a killed one is removed.
            for lock_file in cache.glob(f"{folder.name}.*.use.lock"):
                with locked(lock_file.with_suffix(""), timeout=0):
                    pass
            is_unwanted = not last_used or total > MAX_CACHE_BYTES or count > MAX_ENVIRONMENTS
            # The environment may have been installed or used since `usage` was read.
            if is_unwanted and _usage(folder)[0] == last_used:
                _delete(folder)
                total -= size


def _usage(folder: Path) -> tuple[float, int]:
    """When an environment was last used, and its size. Both are 0 if it has no valid manifest."""
    manifest = folder / _MANIFEST
    try:
        return manifest.stat().st_mtime, int(json.loads(manifest.read_bytes())["bytes"])
    except (OSError, ValueError, KeyError, TypeError):
        return 0, 0


def _delete(folder: Path) -> None:
    """Delete an environment. The caller holds its lock."""
    if folder.exists():
        shutil.rmtree(folder.rename(_unique(folder, "tmp")), ignore_errors=True)


def _unique(folder: Path, extension: str) -> Path:
    return folder.with_suffix(f".{uuid.uuid4().hex}.{extension}")


def _limit_error(limit: str) -> ToolError:
    return not_run(f"installing its packages exceeded the limit of {limit}.", hint="Ask for fewer or smaller packages.")


async def _run_installer(
    packages: Sequence[Package], folder: Path, staging: Path, report: Callable[[str], None]
) -> None:
    """Install into the empty `folder` below `staging`, within the limit of size. Raises ToolError."""
    is_python = packages[0].ecosystem == "python"
    argv, variables = (_uv_command if is_python else _npm_command)(packages, folder, staging / "downloads")
    process = _InstallerProcess(report)
    try:
        # The installer gets all of the host's variables, because the settings for the index may refer to any of them.
        # uv reads settings from the working folder and its parents, which may be a skill's or the workspace.
        await process.spawn(argv, os.environ | variables, "/" if is_python else str(folder))
        while not process.drained.done():
            report(f"Installing {_describe(packages)}")
            await asyncio.wait([process.drained], timeout=_REPORT_SECONDS)
            if await asyncio.to_thread(_size, staging) > MAX_CACHE_BYTES:
                raise _limit_error(limits.format_size(MAX_CACHE_BYTES))
    finally:
        await process.stop(gently=False)
    if process.status:
        raise _failure(packages, "\n".join(process.lines))
    if is_python and any(folder.glob("*.pth")):
        (folder / "sitecustomize.py").unlink(missing_ok=True)
        (folder / "sitecustomize.py").write_text(_SITE_CUSTOMIZE)


def _describe(packages: Sequence[Package]) -> str:
    """The packages as messages list them."""
    return shorten(", ".join(map(str, packages)), 200)


def _uv_command(packages: Sequence[Package], folder: Path, downloads: Path) -> tuple[list[str], dict[str, str]]:
    # With --target, the only interpreter that uv starts is the host's, which never has the folder on its path.
    argv = [_find_uv(), "pip", "install", "--python", sys.executable, "--target", str(folder), "--no-build"]
    argv += ["--no-python-downloads", "--cache-dir", str(downloads), "--link-mode", "hardlink", "--color", "never"]
    # The sandbox cannot write bytecode there, and without it a large package takes seconds to import.
    argv += ["--compile-bytecode"]
    options, variables = indexes.uv_options()
    return [*argv, *options, "--", *map(str, packages)], variables


def _find_uv() -> str:
    with suppress(ImportError, FileNotFoundError):
        from uv import find_uv_bin

        return find_uv_bin()
    if path := shutil.which("uv"):
        return path
    raise not_run('installing Python packages needs uv, from the extra "sandbox".', install_hint("sandbox"))


def _npm_command(packages: Sequence[Package], folder: Path, downloads: Path) -> tuple[list[str], dict[str, str]]:
    npm = shutil.which("npm")
    if npm is None:
        raise not_run("installing npm packages needs npm.", "Install Node.js and npm.")
    # If one name comes twice the last wins, and the caller's come last.
    dependencies = {package.name: package.constraint for package in packages}
    (folder / "package.json").write_text(json.dumps({"private": True, "dependencies": dependencies}))
    # npm installs into its working folder. With --prefix, it would skip the machine's npmrc and its registry.
    argv = [npm, "install", "--global=false", "--location=project", "--workspaces=false"]
    argv += ["--cache", str(downloads), "--ignore-scripts"]
    # With --install-links, a dependency on a folder also passes the guard, instead of becoming a symlink.
    argv += ["--install-links", "--no-package-lock", "--no-audit", "--no-fund", "--no-update-notifier", "--no-color"]
    # By default npm retries an unreachable registry for over a minute.
    argv += ["--fetch-retry-mintimeout=500", "--fetch-retry-maxtimeout=2000", "--logs-max=0"]
    guard = json.dumps(str(Path(__file__).with_name("npm_guard.cjs")), ensure_ascii=False)
    return argv, {"NODE_OPTIONS": f"{os.environ.get('NODE_OPTIONS', '')} --require {guard}"}


def _failure(packages: Sequence[Package], output: str) -> ToolError:
    problem = "the installer failed"
    hint = "Check the names and versions. A package that must be built, or that requires a URL, cannot be installed."
    advice = None
    if _UNREACHABLE.search(output):
        problem = "the package index cannot be reached"
        hint = "Retry later."
        advice = "Check the network, the proxy and the settings for the package index."
    message = f"The command was not run: {_describe(packages)} could not be installed, because {problem}.\n{output}"
    return ToolError("unavailable", message, {"packages": list(map(str, packages))}, hint, developer_hint=advice)


class _InstallerProcess(ChildProcess):
    def __init__(self, report: Callable[[str], None]) -> None:
        super().__init__()
        self.lines: deque[str] = deque(maxlen=_MAX_OUTPUT_LINES)
        self._report = report
        self._partial_lines = {1: b"", 2: b""}

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        *lines, rest = (self._partial_lines[fd] + data).split(b"\n")
        self._partial_lines[fd] = rest[:_MAX_RAW_LINE_BYTES]
        for line in filter(bytes.strip, lines):
            text = _URL.sub(rf"://\1/{MASK}", line[:_MAX_RAW_LINE_BYTES].decode(errors="replace").strip())
            self.lines.append(printable(shorten(text, _MAX_LINE_LENGTH)))
            self._report(self.lines[-1])
