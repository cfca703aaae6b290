"""A server's entry, checked and with its variables filled in: all that is needed to start it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError

from skillrack.config.schema import LAUNCH_FIELDS, ClientCredentials, ServerEntry
from skillrack.config.variables import Variables, home, read_env_file
from skillrack.types import jsondata
from skillrack.types.diagnostic import Diagnostic, DiagnosticError, Severity
from skillrack.types.text import Masker

_CONTROL = re.compile(r"[\x00-\x1f]")
_WINDOWS_PATH = re.compile(r"[A-Za-z]:[\x00-\x1f\\]")


@dataclass(frozen=True)
class ServerSpec:
    id: str
    source: str = field(compare=False)
    line: int | None = field(compare=False)
    entry: ServerEntry = field(default_factory=ServerEntry)
    """Empty for a server that is disabled, broken, or a host's own client."""
    template: ServerEntry = field(default_factory=ServerEntry, compare=False, repr=False)
    """The entry before its variables were filled in."""
    masker: Masker = field(default_factory=lambda: Masker(()), compare=False)
    """Masks every value that might be secret. For errors, diagnostics and logs."""
    credential_masker: Masker = field(default_factory=lambda: Masker(()), compare=False)
    """Masks only tokens, keys and passwords. For successful results, which a false positive would corrupt."""
    client: Any = field(default=None, compare=False, repr=False)
    written: Any = field(default=None, compare=False, repr=False)
    """The entry as it stands in the file."""
    disabled: bool = False
    problem: str | None = None
    """Why it cannot be started."""

    @property
    def usable(self) -> bool:
        return not self.disabled and self.problem is None

    @property
    def launch(self) -> str:
        """A hash of what is started or connected to."""
        return jsondata.digest([self.id, self.entry.model_dump(mode="json", include=set(LAUNCH_FIELDS))])

    def diagnostic(self, severity: Severity, code: str, message: str, hint: str | None) -> Diagnostic:
        """`message` goes on from the server's name."""
        text = self.masker.text(f'server "{self.id}"{"" if message[0] == ":" else " "}{message}')
        return Diagnostic(severity, code, self.source, text, hint and self.masker.text(hint), self.line)


def check(translated: Mapping[str, Any]) -> ServerEntry:
    try:
        entry = ServerEntry.model_validate(translated)
    except ValidationError as error:
        faults = [f'"{".".join(map(str, fault["loc"]))}": {fault["msg"]}' for fault in error.errors()]
        raise DiagnosticError("server_invalid", f"{'; '.join(faults[:5])}.", "Mend the entry.") from None
    _refuse_control_characters(entry)
    return entry


def resolve(entry: ServerEntry, forwarded: list[str], variables: Variables, folder: Path) -> ServerEntry:
    filled = (_local if entry.command else _remote)(entry, variables, folder)
    if entry.command:
        passed_on = {name: value for name in forwarded if (value := variables.get(name)) is not None}
        filled["env"] = passed_on | filled["env"]
    resolved = entry.model_copy(update=filled)
    try:
        jsondata.copy(resolved.model_dump())
    except jsondata.NotJsonError as error:
        message = f'"{".".join(error.path)}" is not valid Unicode.'
        raise DiagnosticError("server_invalid", message, "Write the value, and any variable in it, as UTF-8.") from None
    return resolved


def _local(entry: ServerEntry, variables: Variables, folder: Path) -> dict[str, Any]:
    def path(text: str) -> str:
        return str(folder / variables.expand_path(text))

    env = {name: home(variables.expand_value(value)) for name, value in entry.env.items()}
    if entry.env_file:
        variables.files.append(Path(path(entry.env_file)))
        env = read_env_file(variables.files[-1]) | env
    sandbox = entry.sandbox and entry.sandbox.model_copy(
        update={"workspace": path(entry.sandbox.workspace), "readable": tuple(map(path, entry.sandbox.readable))}
    )
    return {
        "command": variables.expand_path((entry.command or "").strip()),
        "args": tuple(map(variables.expand_path, entry.args)),
        "cwd": path(entry.cwd or "."),
        "env": env,
        "sandbox": sandbox,
    }


def _remote(entry: ServerEntry, variables: Variables, folder: Path) -> dict[str, Any]:
    url = variables.expand(entry.url or "").strip()
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise DiagnosticError(
            "server_invalid", 'its "url" is not an http or https address.', "Write https://host/path."
        )
    auth = entry.auth
    if isinstance(auth, ClientCredentials):
        auth = auth.model_copy(update={key: variables.expand(value) for key, value in auth if isinstance(value, str)})
    headers = {name: variables.expand(value).strip() for name, value in entry.headers.items()}
    for name, value in headers.items():
        if _CONTROL.search(name + value):
            raise DiagnosticError(
                "server_invalid", f"the header {name!r} holds a line break.", "Remove it from the value."
            )
    user_headers = {name: variables.expand_user_header(value) for name, value in entry.user_headers.items()}
    return {"url": url, "auth": auth, "headers": headers, "user_headers": user_headers}


def _refuse_control_characters(entry: ServerEntry) -> None:
    r""" "C:\tools\new" is valid JSON, but holds a tab and a newline."""
    paths = [("command", entry.command), ("cwd", entry.cwd), ("env_file", entry.env_file)]
    paths += [
        (key, text)
        for key, texts in (("args", entry.args), ("env", entry.env.values()))
        for text in texts
        if _WINDOWS_PATH.match(text)
    ]
    for key, path in paths:
        if path and (found := _CONTROL.search(path)):
            message = f'a path in "{key}" holds the control character {found[0]!r}.'
            raise DiagnosticError(
                "server_invalid", message, r"Write each backslash twice (C:\\tools), or use forward slashes."
            )
