"""Keeps the servers and the sandbox of a config or plugin that was found by default from starting until it is trusted.

Whoever runs `skillrack list` in a folder that they have just cloned, or opens it in an editor that runs
`skillrack serve`, does not expect that to run the folder's programs.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from skillrack.cli import logs, output
from skillrack.cli.output import one_line
from skillrack.sources.config import changes, sandbox
from skillrack.sources.config.load import File, Origin, load
from skillrack.sources.config.schema import LAUNCH_FIELDS
from skillrack.support import jsondata
from skillrack.support.errors import Diagnostic, DiagnosticError, UserError
from skillrack.support.state_file import StateFile, StateFileError
from skillrack.support.text import replace_surrogates, shorten
from skillrack.support.user_folders import user_state_folder

UNTRUSTED = "config_untrusted"
HINT = "Run `skillrack trust` in that folder, or name the file with --config or --plugin, which need no trust."
_SANDBOX = "the sandbox"


class _Record(NamedTuple):
    """One trusted entry of one folder. It holds no command, as that may contain a secret."""

    folder: str
    entry: str
    digest: str


_Shown = tuple[str, str]
"""An entry's file, and what it runs."""
_Entries = dict[_Record, _Shown]


class _GuardedOrigin(Origin):
    """An origin that is also path-like, so that the registry protects its file and finds the lock beside it."""

    def __fspath__(self) -> str:
        return str(self.path)


_trusted_until_exit: set[_Record] = set()
"""The records that this process has read from the trust file, or that the person has accepted since it started."""


def require_trust(origins: Sequence[Origin]) -> None:
    """Return once the working folder is trusted with the entries of `origins`. On a terminal, ask about new ones.

    Raises:
        UserError: The person said no, or there is no terminal.
        ConfigError: A file cannot be loaded, so nothing can be said about what it starts.
    """
    # The files may be edited while the person reads, so they are loaded again after each answer.
    while entries := untrusted(origins):
        if not output.is_interactive():
            names = shorten(one_line(", ".join(record.entry for record in entries)), 300)
            raise UserError(f"Nothing was started: {os.getcwd()} has entries that you have not trusted: {names}.", HINT)
        show(entries, ask=True)
        try:
            save(entries)
        except UserError as error:
            logs.warn(error.message)


def guarded(origin: Origin) -> Any:
    """Return `origin` for a registry, which then never gets an untrusted entry from it, however the files change."""
    folder = Path.cwd()

    def read() -> File:
        file = load(origin)
        entries = {record.entry for record in _without_trusted(_entries(folder, origin, file))}
        if not entries:
            return file
        problem = DiagnosticError(UNTRUSTED, "its entry is not trusted.", HINT)
        servers = {id: spec.failed(problem) if _label(id) in entries else spec for id, spec in file.servers.items()}
        if _SANDBOX in entries:
            diagnostic = Diagnostic("error", UNTRUSTED, origin.source, "the sandbox is not trusted.", HINT)
            file = replace(file, sandbox=None, diagnostics=(*file.diagnostics, diagnostic))
        # The registry watches the dependencies, and so notices a later `skillrack trust`.
        return replace(file, servers=servers, dependencies=(*file.dependencies, _file().path))

    return _GuardedOrigin(origin.source, origin.path, reader=read)


def untrusted(origins: Sequence[Origin]) -> _Entries:
    """Return the entries of `origins` that the working folder is not trusted with. Raises ConfigError."""
    return _without_trusted(entry for origin in origins for entry in _entries(Path(), origin, load(origin)))


def show(entries: _Entries, *, ask: bool) -> None:
    """Print what `entries` would run. With `ask`, raise UserError unless the person trusts them."""
    output.say((f"{os.getcwd()} has entries that you have not trusted yet:", "bold"))
    for record, (source, text) in entries.items():
        output.say("  ", (one_line(record.entry), "bold"), (f" in {one_line(logs.display_path(source))}", "dim"))
        output.say(f"    {one_line(text)}")
    if ask and not output.confirm("They run with your permissions. Trust them?"):
        hint = "Disable what you do not want, or check the files with `skillrack doctor --static`."
        raise UserError("Nothing was started: the entries were not trusted.", hint)


def save(records: Collection[_Record]) -> None:
    """Trust `records`. Raises UserError if that lasts only until this process exits."""
    _trusted_until_exit.update(records)
    file = _file()
    try:
        file.add([record._asdict() for record in records])
    except StateFileError as error:
        raise UserError(f"The trust is not remembered: {file.path} cannot be used: {error}.") from None


def trust_config(config: Path) -> None:
    """Trust the folder of `config` with the entries that it has now, without a question. Raises UserError."""
    origin = Origin.of(config)
    save(dict(_entries(config.parent, origin, load(origin))))


def _without_trusted(found: Iterable[tuple[_Record, _Shown]]) -> _Entries:
    entries = dict(found)
    if entries.keys() - _trusted_until_exit:
        file = _file()
        try:
            _trusted_until_exit.update(file.read())
        except StateFileError as error:
            logs.warn(f"{file.path} trusts nothing: {error}. Fix the file, or delete it.")
    return {record: shown for record, shown in entries.items() if record not in _trusted_until_exit}


def _label(server: str) -> str:
    return f'server "{server}"'


def _entries(folder: Path, origin: Origin, file: File) -> Iterator[tuple[_Record, _Shown]]:
    """Yield each entry that would run something. A change to how a digest is made voids every stored record."""
    real_folder = replace_surrogates(os.path.realpath(folder))
    for spec in file.servers.values():
        if spec.usable:
            written, expanded = (
                each.model_dump(mode="json", include=set(LAUNCH_FIELDS)) for each in (spec.template, spec.entry)
            )
            # A .env file can change what an unchanged entry runs. A new value for a token changes nothing of that.
            digest = jsondata.digest([written, spec.credential_masker.data(expanded)])
            yield _Record(real_folder, _label(spec.id), digest), (spec.source, changes.describe_launch(spec))
    if file.sandbox:
        grants = list(sandbox.grants(None, file.sandbox))
        # The grants only name the variables, and an edit can also change which of the user's values they get.
        digest = jsondata.digest([grants, file.sandbox.env])
        yield _Record(real_folder, _SANDBOX, digest), (origin.source, "; ".join(grants))


def _file() -> StateFile[_Record]:
    return StateFile(user_state_folder() / "trust.json", "trusted", _parse_record)


def _parse_record(number: int, data: Any) -> _Record:
    match data:
        case {"folder": str(folder), "entry": str(entry), "digest": str(digest)}:
            return _Record(folder, entry, digest)
    raise ValueError(f'record {number} needs "folder", "entry" and "digest"')
