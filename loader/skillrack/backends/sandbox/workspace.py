"""Which folder each caller works in, and which paths its commands reach. The functions here block."""

import os
import stat
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from skillrack.backends.sandbox.protection import ProtectedPathSearch, Protection, grant_owner
from skillrack.core.policy import paths
from skillrack.model.context import Context, user_key
from skillrack.support import jsondata, limits
from skillrack.support.errors import ToolError
from skillrack.support.files import is_inside, read_bounded
from skillrack.support.process import CERTIFICATE_VARIABLES

_USERS = ".users"
_SYSTEM_CERTIFICATES = ("/etc/ssl/certs", "/etc/pki/tls/certs")
_MAX_CERTIFICATE_BYTES = 10 * limits.MIB
# The rest of a Python's prefix is left out, because the prefix may be a home or project folder.
_PYTHON_PARTS = ("bin", "lib", "lib64", "pyvenv.cfg")
# Conda's Python has its own time zones and certificate authorities.
_CONDA_PARTS = ("share", "ssl/cert.pem", "ssl/cacert.pem")
# Linux follows no more links than this for one path.
_MAX_LINKS = 40


@dataclass(frozen=True, slots=True)
class Workspaces:
    """A sandbox's folder, and the workspaces in it. The fields are options of `Sandbox`, with real paths."""

    root: str
    shared: bool
    writable: tuple[str, ...]

    @property
    def _users(self) -> str:
        return os.path.join(self.root, _USERS)

    def prepare(self, context: Context) -> str:
        """Return the caller's workspace, which then exists and can be used. Raises ToolError."""
        key = user_key(context)
        try:
            os.makedirs(self.root, exist_ok=True)
            with suppress(OSError):
                grant_owner(self.root, stat.S_IRWXU)
                # Only a folder that exists can be hidden, and a user's first call may come while this command runs.
                if not self.shared:
                    _make_folder(self._users)
            if self.shared or not any(key):
                return self.root
            folder = os.path.join(self._users, jsondata.digest(list(key))[:32])
            _make_folder(self._users)
            _make_folder(folder)
            # In a project, the users' files must not be committed with it. Mode "x" follows no link.
            with suppress(FileExistsError), open(os.path.join(self._users, ".gitignore"), "xb") as file:
                file.write(b"*\n")
        except OSError as error:
            raise ToolError("unavailable", f"The sandbox's workspace cannot be created: {error.strerror}.") from None
        return folder

    def protections(
        self,
        folder: str,
        *,
        readable: Sequence[str],
        hidden: Sequence[str],
        own_files: Sequence[str],
        globs: Sequence[str],
    ) -> tuple[dict[str, Protection], dict[str, str]]:
        """Return the protection of each path for a command, and the links that it needs.

        Args:
            folder: The caller's workspace.
            readable: What the command may also read.
            hidden: What it may not read of that.
            own_files: The registry's own files.
            globs: What to hide besides .env files.
        """
        prefixes = {sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)}
        programs = [sys.executable]
        for program in filter(os.path.exists, (f"{folder}/{name}/bin/python" for name in (".venv", "venv"))):
            prefix = _prefix(os.path.realpath(program))
            if any(is_inside(prefix, path) for path in (*prefixes, *readable)):
                programs.append(program)
            elif not is_inside(prefix, self.root) and _is_managed_python(prefix):
                programs.append(program)
                prefixes.add(prefix)
                hidden = [*hidden, *map(os.path.realpath, Path(prefix).glob("lib/python*/site-packages"))]
        python = [path for prefix in prefixes for path in _python_paths(prefix)]

        search = ProtectedPathSearch(folder, self.writable if folder == self.root else ())
        for path in (self._users, *hidden):
            if is_inside(os.path.dirname(path), folder) and os.path.exists(path) and not os.path.islink(path):
                search.hide(path)
        search.protect(own_files, [path for path in python if is_inside(path, folder)])
        inside = search.run(globs)

        real = {path: os.path.realpath(path) for path in (*python, *readable) if self._is_outside(path, folder)}
        # A command that got the sandbox's folder itself could have replaced a path in it with a link to anywhere.
        links = {path: target for path, target in real.items() if path != target and is_inside(path, self.root)}
        real = {path: target for path, target in real.items() if path not in links}
        for program in programs:
            links.update(_links_to(program, taken=(self.root, "/proc", "/dev", *real)))
        targets = [real[path] for path in readable if path in real]
        hidden = [path for path in hidden if not is_inside(path, folder)]
        if folder != self.root:
            # The sandbox's folder may be in one of the system's, such as /usr/src.
            hidden.append(self._users if any(is_inside(self.root, target) for target in targets) else self.root)
        for top in set(self._also_searched(targets, folder, globs)):
            search = ProtectedPathSearch(top)
            if top == self.root:
                search.hide(self._users)
            hidden += [path for path, protection in search.run(globs).items() if protection == "hidden"]

        found: dict[str, Protection] = dict.fromkeys(real, "readable")
        found |= dict.fromkeys(hidden, "hidden")
        found |= inside
        # A readable path that is a link shows its target's files under other names.
        for path, target in real.items():
            shown = [each for each in found if is_inside(each, target)] if path != target else []
            found |= {path + each[len(target) :]: "hidden" for each in shown if found[each] == "hidden"}
        return found, links

    def _is_outside(self, path: str, folder: str) -> bool:
        """Whether `path` is neither in the caller's workspace `folder` nor in that of another user."""
        return not is_inside(path, folder) and not is_inside(path, self._users)

    def _also_searched(self, readable: Sequence[str], folder: str, globs: Sequence[str]) -> Iterator[str]:
        """A readable folder may be of any size, so only its part in `root` and the parts that globs name count."""
        fixed = [paths.fixed_part(paths.expand_home(glob)) for glob in globs]
        named = [os.path.realpath(path) for path in fixed if os.path.isabs(path)]
        for area in (self.root, *named):
            for path in readable:
                inner, outer = sorted((area, path), key=len, reverse=True)
                if is_inside(inner, outer) and self._is_outside(inner, folder):
                    yield inner


def certificate_files() -> Iterator[str]:
    """Yield the files of authorities that the host's variables name, except any that also holds a private key."""
    named = {path for name in CERTIFICATE_VARIABLES for path in os.environ.get(name, "").split(os.pathsep)}
    for path in filter(os.path.isabs, named):
        if any(is_inside(path, folder) for folder in _SYSTEM_CERTIFICATES):
            continue
        # OpenSSL looks in a folder only for files that are named by a hash, and a key may lie beside them.
        for file in map(str, Path(path).glob(f"{'[0-9a-f]' * 8}.[0-9]")) if os.path.isdir(path) else [path]:
            with suppress(OSError):
                text, _ = read_bounded(file, _MAX_CERTIFICATE_BYTES)
                if b"CERTIFICATE-----" in text and b"PRIVATE KEY" not in text:
                    yield file


def _prefix(program: str) -> str:
    return os.path.dirname(os.path.dirname(program))


def _python_paths(prefix: str) -> list[str]:
    is_conda = os.path.isdir(os.path.join(prefix, "conda-meta"))
    return [os.path.join(prefix, name) for name in (*_PYTHON_PARTS, *(_CONDA_PARTS if is_conda else ()))]


def _is_managed_python(prefix: str) -> bool:
    """Whether uv, pyenv or conda installed it. A command can link its workspace's Python to any other folder too."""
    home = os.path.expanduser("~")
    data = os.environ.get("XDG_DATA_HOME") or f"{home}/.local/share"
    uv = os.environ.get("UV_PYTHON_INSTALL_DIR") or f"{data}/uv/python"
    pyenv = os.environ.get("PYENV_ROOT") or f"{home}/.pyenv"
    conda: list[str] = []
    with suppress(OSError):
        conda = os.fsdecode(Path(home, ".conda/environments.txt").read_bytes()).splitlines()
    folders = map(os.path.realpath, (uv, f"{pyenv}/versions"))
    return os.path.dirname(prefix) in folders or prefix in map(os.path.realpath, filter(None, conda))


def _links_to(python: str, taken: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the links through which `python` leads, each with its real path, if they overlap nothing in `taken`."""
    for _ in range(_MAX_LINKS):
        try:
            python = os.path.normpath(os.path.join(os.path.dirname(python), os.readlink(python)))
        except OSError:
            return
        if any(is_inside(python, path) for path in taken):
            continue
        # uv links the whole prefix, and Python looks for its library in that.
        is_in_prefix = os.path.realpath(_prefix(python)) == _prefix(os.path.realpath(python))
        link = _prefix(python) if is_in_prefix else python
        if not any(is_inside(path, link) for path in taken):
            yield link, os.path.realpath(link)


def _make_folder(path: str) -> None:
    """A command may have put a link or a file there. That is renamed, because the file could be a user's."""
    with suppress(FileNotFoundError):
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.rename(path, f"{path}.{uuid.uuid4().hex}")
    with suppress(FileExistsError):
        os.mkdir(path)
    grant_owner(path, stat.S_IRWXU)
