"""`skillrack lock`: compares what the servers list now with the lock file's pins, and writes new pins."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

from skillrack.cli import output
from skillrack.cli.help import option
from skillrack.cli.logs import display_path
from skillrack.cli.options import Setup, without
from skillrack.cli.output import Line, Style
from skillrack.sources.config import pins
from skillrack.sources.config.lockfile import edit_lock, read_pins
from skillrack.sources.folders import LOCK_NAME
from skillrack.sources.mcp.source import ServerSource
from skillrack.support.errors import UserError
from skillrack.support.jsondata import JsonObject
from skillrack.view import scope_of

_STATUS_STYLES: dict[str, Style] = {"added": "green", "changed": "yellow", "removed": "red"}


async def lock(
    setup: Annotated[Setup, without("skills", "module", "sandbox", "profile", "tier")],
    check: Annotated[bool, option("--check", "Write nothing, and exit with 1 if anything differs.")] = False,
    yes: Annotated[bool, option("--yes -y", "Accept the changes without a question.")] = False,
    as_json: Annotated[bool, option("--json", "Print an array of the servers that differ.")] = False,
) -> None:
    """Pin the servers' definitions in skillrack.lock.

    A pin records a server's tools, prompts, skills and instructions. What a pinned server adds or changes later is
    left out until you run this again.

    It starts every server, shows what differs from the pins, and writes the lock beside each config. Before it changes
    a pin it asks on a terminal, and otherwise needs --yes.

    Examples:
      skillrack lock
      skillrack lock --check
    """
    setup.require_sources()
    locks = _lock_files(setup)
    drifts, failed = await _find_drift(setup, locks)
    if as_json:
        output.out_json([drift.as_json() for drift in drifts])
    else:
        output.out_lines(line for drift in drifts for line in drift.lines(with_file=len(locks) > 1))
    counts = Counter(drift.file for drift in drifts)
    summary = " and ".join(f"{output.plural(count, 'server')} in {path}" for path, count in counts.items())
    if drifts and check:
        hint = "If you expect the changes, run `skillrack lock` and commit the file."
        raise UserError(f"The pins are out of date for {summary}.", hint)
    # Pinning a server for the first time only restricts it.
    if not yes and any(drift.pinned is not None for drift in drifts):
        if not output.is_interactive():
            raise UserError("No pin was changed, because there is no terminal to ask on.", "Add --yes to accept them.")
        if not output.confirm("Accept these changes?"):
            raise UserError("No pin was changed.")
    for path in counts:
        _save(path, [drift for drift in drifts if drift.file == path])
    if drifts:
        output.say(f"Updated {summary}.")
    if failed:
        names = ", ".join(f'"{id}"' for id in failed)
        message = f"{output.plural(len(failed), 'server')} could not be listed: {names}. Any pins stay as they were."
        raise UserError(message, "Fix or disable each, and run this again.")
    if not drifts:
        output.say_lines(
            [[f"{path} is up to date."] for path in locks if path.exists()] or [["There are no servers to pin."]]
        )


class _Drift(NamedTuple):
    """A server whose definitions are not the pinned ones."""

    file: Path
    server: str
    pinned: pins.ServerPins | None
    """None if the server is not pinned."""
    current: pins.ServerPins | None
    """None if the server is no longer configured."""

    def changes(self) -> list[pins.Change]:
        """Return the definitions that differ."""
        return pins.compare(self.pinned or {}, self.current or {})

    def lines(self, *, with_file: bool) -> Iterator[Line]:
        """Yield the difference, for a person to read."""
        heading: Line = [(f'server "{self.server}"', "bold"), f" in {self.file}" if with_file else ""]
        if self.current is None:
            yield [*heading, ": no longer in the config"]
        elif self.pinned is None:
            yield [*heading, f": new, with {_summarize(self.current)}"]
        else:
            yield heading
            for change in self.changes():
                yield ["  ", (change.status, _STATUS_STYLES[change.status]), f" {change.item}"]
                for line in change.diff():
                    yield ["    ", (line, "green" if line[0] == "+" else "red")]

    def as_json(self) -> JsonObject:
        """Return the difference, for `--json`."""
        changes = [{**each.item._asdict(), "status": each.status, "diff": each.diff()} for each in self.changes()]
        status = "added" if self.pinned is None else "removed" if self.current is None else "changed"
        return {"file": str(self.file), "server": self.server, "status": status, "changes": changes}


class _LockFile(NamedTuple):
    """A lock file that applies, or that is to be created."""

    pinned: pins.Pins
    servers: set[str]
    """The ids of the servers whose current definitions belong in it."""


def _lock_files(setup: Setup) -> dict[Path, _LockFile]:
    """Return the lock files to keep up to date: the named one, or the one here and those beside the configs."""
    config = setup.load_config()
    here = Path(setup.lock or LOCK_NAME).expanduser()
    configs = [] if setup.lock else [os.path.abspath(os.path.expanduser(each)) for each in setup.config_files]
    paths = [Path(display_path(each)).with_name(LOCK_NAME) for each in configs]
    # The remaining files are those of plugins.
    paths += [here] * (len(config.files) - len(paths))
    locks = {path: _LockFile(read_pins(path), set()) for path in dict.fromkeys([here, *paths])}
    for id in config.servers:
        owner, *overridden = (path for path, file in zip(paths, config.files, strict=True) if id in file.servers)
        for path, each in locks.items():
            # An old pin in another file would keep the server's tools out, unless it is that of an overridden server.
            if path == owner or (id in each.pinned and (path == here or path not in overridden)):
                each.servers.add(id)
    return {path: each for path, each in locks.items() if each.servers or each.pinned}


async def _find_drift(setup: Setup, locks: dict[Path, _LockFile]) -> tuple[list[_Drift], list[str]]:
    """Start every server. Return those that differ from their pins, and the ids of those that failed."""
    async with setup.open(lock=False) as (registry, _):
        source = scope_of(registry).state.source(ServerSource)
        with output.spinner("Starting servers"):
            current = await source.current_pins() if source else {}
        configured = registry.servers().keys()
    drifts = []
    for id, listed in current.items():
        if listed is None:
            continue
        for kind in listed.failed_lists:
            output.say(f'server "{id}": its {kind} could not be listed. Their pins stay as they were.')
        for path, (pinned, servers) in locks.items():
            if id in servers and (now := listed.completed_from(pinned.get(id, {}))) != pinned.get(id):
                drifts.append(_Drift(path, id, pinned.get(id), now))
    # With sources that are given by name, the other pins may be those of another config.
    for path, (pinned, _) in locks.items() if setup.names_no_source else ():
        drifts += [_Drift(path, id, each, None) for id, each in pinned.items() if id not in configured]
    return drifts, [id for id, listed in current.items() if listed is None]


def _save(path: Path, drifts: list[_Drift]) -> None:
    with edit_lock(path) as contents:
        for drift in drifts:
            contents.servers.pop(drift.server, None)
            if drift.current is not None:
                contents.servers[drift.server] = pins.to_json(drift.current)


def _summarize(server: pins.ServerPins) -> str:
    counts = Counter(item.kind for item in server)
    parts = [kind if kind in pins.UNNAMED_KINDS else output.plural(count, kind[:-1]) for kind, count in counts.items()]
    return ", ".join(parts) or "no tools"
