"""`skillrack add`, `update`, `remove` and `sync`, and how they show downloads and changes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from skillrack.cli import logs, output
from skillrack.cli.help import argument, option
from skillrack.cli.install.candidates import Candidate, public_candidates, select
from skillrack.cli.install.hashes import has_hash
from skillrack.cli.install.installer import open_installer
from skillrack.cli.install.project import Contents, FolderChange
from skillrack.cli.options import JsonFlag, Texts
from skillrack.cli.output import Line, Style
from skillrack.cli.table import table
from skillrack.support.errors import ConfigError, UserError
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import shorten

_SHORT_COMMIT_LENGTH = 7
_MAX_ITEMS = 20
_MAX_DESCRIPTION = 200
_SHARED_FILES_HINT = (
    "Skills share files only inside a plugin. To install a whole folder as one, add it with `--plugin .`"
)

_ForceFlag = Annotated[bool, option("--force", "Discard local edits.")]


def add(
    source: Annotated[str, argument("SOURCE", "owner/repo[/path][#ref], a GitHub tree address, or a git URL.")],
    skills: Annotated[Texts, option("--skill NAME", "A skill to install.")] = None,
    plugins: Annotated[Texts, option("--plugin NAME", "A plugin to install, or . for all of SOURCE as one.")] = None,
    all_skills: Annotated[bool, option("--all", "Install every skill.")] = False,
    list_only: Annotated[bool, option("--list", "List what the source has, and install nothing.")] = False,
    force: _ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Install skills or a plugin from git.

    They are copied into ./skills or ./plugins, and recorded in skillrack.lock. Nothing that is fetched is run.

    Examples:
      skillrack add anthropics/skills --skill pdf
      skillrack add anthropics/skills/skills/pdf#main
      skillrack add obra/superpowers
    """
    with open_installer(Path.cwd(), force=force) as installer:
        if plugins == ["."] and not (skills or all_skills or list_only):
            _show_changes(installer.add(installer.find(source, as_one_plugin=True)), as_json=as_json)
            return
        candidates = installer.find(source)
        if list_only and candidates:
            _show_candidates(candidates, as_json=as_json)
            return
        if not (chosen := select(candidates, skills or (), plugins or (), all_skills=all_skills)):
            _show_candidates(public_candidates(candidates), as_json=as_json)
            hint = "Choose with --skill NAME or --plugin NAME, or take every skill with --all."
            raise ConfigError("nothing was installed, because the repository has several skills or plugins.", hint)
        _show_changes(installer.add(chosen), as_json=as_json)


def update(
    names: Annotated[Texts, argument("NAME...", "Installed skills or plugins. Default: all.")] = None,
    force: _ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Update installed skills and plugins, and show what changed.

    Each follows the marketplace, branch or tag that it was installed from.

    Examples:
      skillrack update
      skillrack update pdf
    """
    with open_installer(Path.cwd(), force=force) as installer:
        _show_changes(installer.update(names or ()), as_json=as_json)


def remove(
    names: Annotated[list[str], argument("NAME...", "Installed skills or plugins.")],
    force: _ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete installed skills or plugins.

    Only what skillrack.lock lists can be removed.

    Examples:
      skillrack remove pdf
    """
    with open_installer(Path.cwd(), force=force) as installer:
        _show_changes(installer.remove(names), as_json=as_json)


def sync(force: _ForceFlag = False, as_json: JsonFlag = False) -> None:
    """Install exactly what skillrack.lock lists.

    Run it after a clone or a pull. The lock file is not changed.

    Examples:
      skillrack sync
    """
    with open_installer(Path.cwd(), force=force) as installer:
        _show_changes(installer.sync(), as_json=as_json)


def _show_candidates(candidates: Sequence[Candidate], *, as_json: bool) -> None:
    if as_json:
        output.out_json([{"kind": _kind(e), "name": e.name, "description": e.description} for e in candidates])
        return
    rows = []
    for each in candidates:
        description = f"Cannot be loaded: {each.problem}" if each.problem else each.description
        rows.append([each.name, _kind(each), shorten(description, _MAX_DESCRIPTION)])
    output.out_lines(table(rows, output.width(), ["NAME", "KIND", "DESCRIPTION"]))


def _show_changes(changes: Sequence[FolderChange], *, as_json: bool) -> None:
    """Print what happened to each skill or plugin. The command exits with 1 if one failed or is incomplete."""
    if as_json:
        output.out_json([_change_json(change) for change in changes])
    elif not changes:
        output.say("Nothing is installed here. Install a skill with `skillrack add SOURCE`.")
    for change in changes:
        if change.error:
            logs.show_error(UserError(f"{change.label}: {change.error.message}", change.error.hint))
        elif not as_json:
            output.out_lines(_change_lines(change))
            if change.missing:
                lines = [f"{change.label} is incomplete:", *_capped(change.missing)]
                logs.show_error(UserError("\n".join(lines), _SHARED_FILES_HINT if change.section == "skills" else None))
            for warning in _capped(change.warnings) if _has_new_files(change) else ():
                logs.warn(f"{change.label}: {warning}")
    if any(change.error or change.missing for change in changes):
        raise typer.Exit(output.FAILED)


def _kind(item: Candidate | FolderChange) -> str:
    return item.section.removesuffix("s")


def _has_new_files(change: FolderChange) -> bool:
    return not change.error and change.staged is not None and change.new_files != change.old_files


def _action(change: FolderChange) -> str:
    if change.error:
        return "failed"
    if change.new is None:
        return "removed"
    if change.old is None:
        return "added"
    if change.new.hash != change.old.hash and not has_hash(change.old_files, change.new.hash):
        return "updated"
    return "restored" if _has_new_files(change) else "unchanged"


def _file_changes(change: FolderChange) -> dict[str, str]:
    """Map each path that differs from what was in the folder to "added", "changed" or "deleted"."""
    if not (_has_new_files(change) and change.old_files):
        return {}
    old = change.old_files
    new = change.new_files or {}
    paths = sorted(path for path in old.keys() | new.keys() if old.get(path) != new.get(path))
    return {path: "added" if path not in old else "changed" if path in new else "deleted" for path in paths}


def _contents(change: FolderChange) -> Contents:
    if not _has_new_files(change):
        return {}
    return {kind: items for kind, items in change.contents.items() if items}


def _change_lines(change: FolderChange) -> list[Line]:
    action = _action(change)
    style: Style = "dim" if action == "unchanged" else "green"
    lines: list[Line] = [[(f"{action} ", style), (change.label, "bold"), (_origin(change), "dim")]]
    details = [f"{kind} {path}" for path, kind in _file_changes(change).items()]
    for kind, items in _contents(change).items():
        if kind == "servers":
            # Every server is shown, since servers run outside the sandbox.
            details += (f"server {each}" for each in items)
        else:
            details.append(f"{kind}: {', '.join(_capped(items))}")
    for detail in details:
        lines += output.wrap_line([f"  {output.one_line(detail)}"], output.width(), indent=4)
    return lines


def _origin(change: FolderChange) -> str:
    new = change.new
    if new is None:
        return ""
    version = new.commit[:_SHORT_COMMIT_LENGTH]
    if new.ref and not new.marketplace:
        version += " (pinned)" if new.ref.lower().startswith(version) else f" ({new.ref})"
    if change.old is None:
        return f"  {version} from {new.source}, {output.plural(len(change.new_files or ()), 'file')}"
    if (new.source, new.path) != (change.old.source, change.old.path):
        version += f", now from {new.source} {new.path}".rstrip()
    if _action(change) == "updated":
        return f"  {change.old.commit[:_SHORT_COMMIT_LENGTH]} -> {version}"
    return f"  {version}"


def _change_json(change: FolderChange) -> JsonObject:
    entry = change.old if change.error else change.new
    return {
        "kind": _kind(change),
        "name": change.name,
        "action": _action(change),
        "commit": entry and entry.commit,
        "files": _file_changes(change),
        "contents": _contents(change),
        "warnings": change.warnings,
        "missing": change.missing,
        "error": change.error and change.error.message,
    }


def _capped(items: Sequence[str]) -> list[str]:
    """The first items, each on one line, so that a file's name cannot pass for a line of ours."""
    more = [f"and {len(items) - _MAX_ITEMS:,} more"] if len(items) > _MAX_ITEMS else []
    return [*map(output.one_line, items[:_MAX_ITEMS]), *more]
