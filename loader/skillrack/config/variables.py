"""Variables in a server's entry. An unset one fails that server: it never becomes empty or stays a placeholder."""

import io
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from skillrack.runtime.files import read_bounded
from skillrack.types import limits
from skillrack.types.diagnostic import DiagnosticError

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_VARIABLE = re.compile(
    rf"\$\{{(?:env:)?(?P<name>{_NAME}|/)(?::-(?P<default>(?:\$\{{[^{{}}]*+\}}|[^{{}}])*+))?\}}"
    rf"|\$\{{(?P<scheme>[A-Za-z_]+)[:.](?P<key>[A-Za-z_][^{{}}]*+|(?<=input:)[^{{}}]++)\}}"
    rf"|\{{env:(?P<plain>{_NAME})\}}|\{{file:(?P<file>[^{{}}]++)\}}"
    rf"|(?<=Bearer )\$(?P<bearer>{_NAME})"
)
_WHOLE = re.compile(rf"\$({_NAME})")
CONTEXT_VARIABLE = re.compile(r"\$\{context:(token|user_id|agent_id|thread_id|metadata\.[^{}]+)\}")


def read_env_file(path: Path) -> dict[str, str]:
    from dotenv import dotenv_values

    # Without interpolate=False, a "$" in a password would be read as a variable, and an unset one become empty.
    values = dotenv_values(stream=io.StringIO(_read(path), newline=None), interpolate=False)
    return {name: value for name, value in values.items() if value is not None}


def _read(path: Path) -> str:
    try:
        return read_bounded(path, limits.CONFIG_BYTES)[0].decode("utf-8-sig")
    except OSError as error:
        raise DiagnosticError(
            "server_file_unreadable", f"{path} cannot be read: {error.strerror}.", "Check the path."
        ) from None
    except ValueError:
        raise DiagnosticError("server_file_unreadable", f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None


class Variables:
    """Expands the texts of one entry, and remembers what it put in."""

    def __init__(self, workspace: Path, folder: Path, dotenv: Mapping[str, str]) -> None:
        self.used: dict[str, str] = {}
        self.files: list[Path] = []
        self._folder = folder
        # Claude Code sets this one for a plugin, whose config lies in that folder.
        self._dotenv = {"CLAUDE_PLUGIN_ROOT": str(workspace), **dotenv}
        self._built_in = {
            "python": sys.executable,
            "userHome": os.path.expanduser("~"),
            "workspaceFolder": str(workspace),
            "workspaceFolderBasename": workspace.name,
            "pathSeparator": os.sep,
            "/": os.sep,
        }

    def get(self, name: str) -> str | None:
        return os.environ.get(name, self._dotenv.get(name))

    def expand(self, text: str) -> str:
        return _VARIABLE.sub(self._replace, text)

    def expand_value(self, text: str) -> str:
        """A bare $X counts only as a whole value: shell snippets in arguments need theirs."""
        whole = _WHOLE.fullmatch(text)
        return self._require(whole[1]) if whole else self.expand(text)

    def expand_path(self, text: str) -> str:
        return home(self.expand(text))

    def expand_user_header(self, text: str) -> str:
        """Leaves ${context:...}, which each call fills in."""
        return _VARIABLE.sub(lambda m: m[0] if CONTEXT_VARIABLE.fullmatch(m[0]) else self._replace(m), text)

    def _replace(self, match: re.Match[str]) -> str:
        if name := match["name"]:
            if name in self._built_in and not match[0].startswith("${env:"):
                return self._built_in[name]
            if match["default"] is not None and not self.get(name):
                return self.expand(match["default"])
        elif match["file"]:
            self.files.append(self._folder / home(match["file"]))
            self.used["secret file " + match["file"]] = content = _read(self.files[-1]).strip()
            return content
        elif match["scheme"] == "input":
            name = re.sub(r"\W", "_", match["key"]).upper()
        elif match["scheme"]:
            hint = "Use ${NAME}, and set NAME in the environment or in .env beside the config."
            if match["scheme"] == "context":
                hint = 'Only "user_headers" can use it, with token, user_id, agent_id, thread_id or metadata.KEY.'
            raise DiagnosticError(
                "server_variable_unset", f"{match[0]} is not a variable that can be filled in here.", hint
            )
        return self._require(name or match["plain"] or match["bearer"])

    def _require(self, name: str) -> str:
        value = self.get(name)
        if value is None:
            raise DiagnosticError(
                "server_variable_unset", f"{name} is not set.", "Export it, or put it in .env beside the config."
            )
        self.used[name] = value
        return value


def home(text: str) -> str:
    return os.path.expanduser(text) if text == "~" or text.startswith(("~/", "~\\")) else text
