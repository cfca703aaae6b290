"""Fetches commits with the system's git into temporary bare repositories, and reads their files.

Nothing is checked out, so no filter, attribute or submodule takes effect, and hooks are turned off. The user's own
git configuration applies, for its credential helpers, proxies and URL rewrites.
"""

import os
import posixpath
import re
import subprocess
import sys
import tempfile
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any, NamedTuple
from urllib.parse import unquote

from skillrack.cli import output
from skillrack.cli.install.address import Address
from skillrack.support import limits, system
from skillrack.support.errors import UserError
from skillrack.support.text import Masker, shorten

# A repository holds more than the skill that is wanted from it, so this is well above the limit for one skill.
MAX_DOWNLOAD_BYTES = 1024 * limits.MIB
# This bounds the listing of a commit's files, at about half a million, and that of a repository's refs.
MAX_LISTING_BYTES = 64 * limits.MIB
# This is for one run of git, and leaves time for the largest download on a slow connection.
DEADLINE_SECONDS = 15 * 60

FOLDER = "040000"
EXECUTABLE = "100755"
SYMLINK = "120000"
SUBMODULE = "160000"

_STALL_SECONDS = 60
_LIMIT_CHECK_SECONDS = 0.1
_ERROR_BYTES = 4096
_ERROR_LINES = 5
_SHA256_LENGTH = 64
_MAX_LINK_BYTES = 1000
_MAX_LINKS_IN_PATH = 8
_SETTINGS = (
    f"core.hooksPath={os.devnull}",
    "protocol.ext.allow=never",
    "gc.auto=0",
    "maintenance.auto=false",
    # This setting keeps a download in one file, whose size is quick to check.
    "fetch.unpackLimit=1",
    "http.lowSpeedLimit=1",
    f"http.lowSpeedTime={_STALL_SECONDS}",
)
# These are set inside a git hook, where they would point git at the user's own repository.
_REPOSITORY_VARIABLES = re.compile(
    r"GIT_(DIR|COMMON_DIR|WORK_TREE|INDEX_FILE|NAMESPACE|SHALLOW_FILE|QUARANTINE_PATH|\w*OBJECT_DIRECTOR\w+)"
)
_COMMIT = re.compile(r"[0-9a-fA-F]{7,64}")
_OTHER_HASH = re.compile(r"mismatched algorithms|does not support .* object format")
_UNKNOWN_REF = re.compile(r"find remote ref|not our ref|unadvertised object")


class TreeEntry(NamedTuple):
    """A file, folder, symlink or submodule in a commit."""

    mode: str
    id: str
    size: int

    @property
    def is_file(self) -> bool:
        """Whether it is a regular file."""
        return self.mode not in (FOLDER, SYMLINK, SUBMODULE)


class _Repository:
    """A new bare repository in `scratch`, for fetching from `address`. A relative address starts at `project`.

    Every method raises UserError if git is missing or fails.
    """

    def __init__(self, scratch: Path, project: Path, address: Address) -> None:
        self._scratch = scratch
        self._project = project
        self._address = address
        self._init("sha256" if len(address.ref) == _SHA256_LENGTH and _COMMIT.fullmatch(address.ref) else "sha1")

    def fetch(self, ref: str) -> str:
        """Download the commit that `ref` names, or that of the default branch, and return its id."""
        not_found = UserError(
            f"{self._address.url} has no branch, tag or commit {ref or 'HEAD'}.",
            "Check the name. If the history was rewritten, use `skillrack update`, or `add` with another #ref.",
        )
        revision = "FETCH_HEAD"
        try:
            self._download([ref or "HEAD"], shallow=True)
        except UserError as error:
            if not _UNKNOWN_REF.search(error.message):
                raise
            if not _COMMIT.fullmatch(ref):
                raise not_found from None
            # No server resolves an abbreviated id, and some refuse a commit that is not at the tip of a branch.
            self._download(["refs/heads/*:refs/heads/*", "refs/tags/*:refs/tags/*"], shallow=False)
            revision = ref
        try:
            return self._run("rev-parse", "--verify", f"{revision}^{{commit}}").decode().strip()
        except UserError:
            raise not_found from None

    def remote_refs(self) -> set[str]:
        """Return the names of the remote's branches and tags."""
        listing = self._run("ls-remote", "--heads", "--tags", "--", self._address.fetch_url)
        return {_decode(line).split("/", 2)[-1] for line in listing.splitlines()}

    def entries(self, commit: str) -> dict[str, TreeEntry]:
        """Return all files and folders of `commit`, by path."""
        entries = {}
        for line in self._run("ls-tree", "-r", "-t", "--long", "--full-tree", "-z", commit).split(b"\0")[:-1]:
            details, _, path = _decode(line).partition("\t")
            mode, _, object_id, size = details.split()
            entries[path] = TreeEntry(mode, object_id, int(size) if size.isdecimal() else 0)
        return entries

    @contextmanager
    def blob_reader(self) -> Iterator[Callable[[str], bytes]]:
        """Yield a function that returns a blob by its id. One process serves all reads."""
        with self._start("cat-file", "--batch", stdin=PIPE, stdout=PIPE, stderr=DEVNULL) as process:

            def read(blob_id: str) -> bytes:
                assert process.stdin
                assert process.stdout
                process.stdin.write(f"{blob_id}\n".encode())
                process.stdin.flush()
                match process.stdout.readline().split():
                    case [_, b"blob", size] if len(data := process.stdout.read(int(size) + 1)) > int(size):
                        return data[:-1]
                raise UserError(f"git cannot read the object {blob_id} of {self._address.url}.")

            yield read

    def _init(self, object_format: str) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=self._scratch))
        self._object_format = object_format
        self._run("init", "--bare", "--quiet", "--template=")

    def _download(self, refspecs: list[str], *, shallow: bool) -> None:
        options = ["--quiet", "--no-tags", "--no-recurse-submodules", *(["--depth=1"] if shallow else [])]
        try:
            self._run("fetch", *options, "--", self._address.fetch_url, *refspecs)
        except UserError as error:
            if self._object_format == "sha1" and _OTHER_HASH.search(error.message):
                self._init("sha256")
            elif shallow and "does not support shallow" in error.message:
                # A repository on a static web server can only be fetched with its history.
                shallow = False
            else:
                raise
            self._download(refspecs, shallow=shallow)

    def _run(self, *arguments: str) -> bytes:
        deadline = time.monotonic() + DEADLINE_SECONDS
        with (
            (self._folder / "stdout").open("w+b") as stdout,
            (self._folder / "stderr").open("w+b") as stderr,
            self._start(*arguments, stdin=DEVNULL, stdout=stdout, stderr=stderr) as process,
        ):
            while process.returncode is None:
                if time.monotonic() > deadline:
                    message = f"git did not finish with {self._address.url} in {DEADLINE_SECONDS:g} seconds."
                    raise UserError(message, "Try again, or clone it yourself and add the local repository.")
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_LIMIT_CHECK_SECONDS)
                self._check_size("objects/pack/*", MAX_DOWNLOAD_BYTES, "the download")
                self._check_size("std*", MAX_LISTING_BYTES, "the list of files or refs")
            if process.returncode:
                stderr.seek(0)
                raise self._error(stderr.read()[-_ERROR_BYTES:])
            stdout.seek(0)
            return stdout.read()

    def _check_size(self, pattern: str, limit: int, subject: str) -> None:
        # A file is missing if git has just renamed the finished pack.
        with suppress(FileNotFoundError):
            if sum(file.stat().st_size for file in self._folder.glob(pattern)) > limit:
                raise UserError(f"{subject} of {self._address.url} is past the limit of {limits.format_size(limit)}.")

    @contextmanager
    def _start(self, *arguments: str, **streams: Any) -> Iterator["subprocess.Popen[bytes]"]:
        settings = [word for setting in _SETTINGS for word in ("-c", setting)]
        env = {name: value for name, value in os.environ.items() if not _REPOSITORY_VARIABLES.fullmatch(name)}
        git = system.find_program("git", os.environ.get("PATH", os.defpath))
        if git is None:
            raise UserError("git was not found.", "Install git, and put it on the PATH.")
        process = subprocess.Popen(
            [git, f"--git-dir={self._folder}", *settings, *arguments],
            cwd=self._project,
            # This module matches git's error messages, so they must be in English.
            env=env | {"LC_ALL": "C", "GIT_DEFAULT_HASH": self._object_format},
            **streams,
        )
        with process:
            try:
                yield process
            finally:
                process.terminate()

    def _error(self, stderr: bytes) -> UserError:
        parts = self._address.credentials.split(":", 1)
        text = Masker([*parts, *map(unquote, parts)]).text(stderr.decode(errors="replace"))
        # A URL rewrite in the user's configuration can add credentials too.
        text = re.sub(r"://[^/\s]*@", "://", text)
        said = "".join(f"\n{shorten(line, 300)}" for line in text.splitlines()[-_ERROR_LINES:] if line)
        hint = "Check the address. A private repository needs a git credential helper or an SSH key."
        return UserError(f"git cannot fetch {self._address.url}:{said}", hint)


@dataclass(frozen=True)
class Commit:
    """A fetched commit."""

    id: str
    entries: dict[str, TreeEntry]
    """By path from the repository's root."""
    read_blob: Callable[[str], bytes]

    def resolve(self, path: str) -> str | None:
        """Return `path` with its symlinks followed, or None if it leads to nothing in the repository."""
        real = ""
        pending = path.split("/")[::-1]
        links = 0
        while pending:
            part = pending.pop()
            entry = self.entries.get(posixpath.join(real, part))
            if part in ("", "."):
                continue
            if part == ".." and real:
                real = posixpath.dirname(real)
            elif entry is None:
                return None
            elif entry.mode != SYMLINK:
                real = posixpath.join(real, part)
            else:
                links += 1
                target = _decode(self.read_blob(entry.id)) if entry.size <= _MAX_LINK_BYTES else ""
                if target[:1] in ("", "/") or links > _MAX_LINKS_IN_PATH:
                    return None
                pending += reversed(target.split("/"))
        return real

    def get(self, path: str) -> TreeEntry | None:
        """Return what `path` leads to, if anything."""
        real = self.resolve(path)
        if real is None:
            return None
        return self.entries[real] if real else TreeEntry(FOLDER, self.id, 0)

    def below(self, folder: str) -> dict[str, TreeEntry]:
        """Return the entries at any depth in `folder`, in order, by their path from there."""
        if not (real := self.resolve(folder)):
            return {} if real is None else {path: self.entries[path] for path in self._paths}
        # "0" is the character after "/".
        paths = self._paths[bisect_left(self._paths, f"{real}/") : bisect_left(self._paths, f"{real}0")]
        return {path[len(real) + 1 :]: self.entries[path] for path in paths}

    def has_folder(self, path: str) -> bool:
        """Whether `path` leads to a folder, and not to a submodule."""
        entry = self.get(path)
        return entry is not None and entry.mode == FOLDER

    def read(self, folder: str, name: str, limit: int) -> bytes | None:
        """Return the bytes of a file, or None if there is none of at most `limit` bytes."""
        entry = self.get(posixpath.join(folder, name))
        return self.read_blob(entry.id) if entry and entry.is_file and entry.size <= limit else None

    @cached_property
    def _paths(self) -> list[str]:
        return sorted(self.entries)


class Fetcher(ExitStack):
    """Fetches into the folder `scratch`, once for each repository and ref. Commits are readable until it is closed."""

    def __init__(self, project: Path, scratch: Path) -> None:
        super().__init__()
        self._project = project
        self._scratch = scratch
        self._fetched: dict[tuple[str, str], Commit | UserError] = {}

    def resolve(self, address: Address) -> Address:
        """Split a web page's address into its ref and its path. Raises UserError."""
        if not address.ref_and_path:
            return address
        refs = _Repository(self._scratch, self._project, address).remote_refs()
        ends = [slash.start() for slash in re.finditer(r"/|$", address.ref_and_path)]
        # If no branch or tag fits, the first part is a commit.
        end = max((end for end in ends if address.ref_and_path[:end] in refs), default=ends[0])
        return address.at(address.ref_and_path[:end], address.ref_and_path[end + 1 :])

    def fetch(self, address: Address) -> Commit:
        """Return the commit that the address's ref names. Raises UserError."""
        key = address.url, address.ref
        if key not in self._fetched:
            # A spinner would overwrite git's request for a password.
            if system.is_terminal(sys.stderr):
                output.say((f"Fetching {address.url}", "dim"))
            try:
                repository = _Repository(self._scratch, self._project, address)
                id = repository.fetch(address.ref)
                self._fetched[key] = Commit(id, repository.entries(id), self.enter_context(repository.blob_reader()))
            except UserError as error:
                # The error is kept, so that a server that is down is not waited for once for each of its skills.
                self._fetched[key] = error
        if isinstance(fetched := self._fetched[key], UserError):
            raise fetched
        return fetched


def _decode(name: bytes) -> str:
    """Git's names are UTF-8 on every system."""
    return name.decode(errors="surrogateescape")
