"""The operations `add`, `update`, `sync` and `remove`."""

import json
import os
import posixpath
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from skillrack.cli.install.address import Address, parse_address
from skillrack.cli.install.candidates import (
    Candidate,
    as_plugin,
    discover,
    expand_listing,
    read_marketplace,
    read_plugin,
    read_skill,
    skill_file,
)
from skillrack.cli.install.contents import load_skills, not_loadable, plugin_contents, skill_contents, unmet_references
from skillrack.cli.install.git import Fetcher
from skillrack.cli.install.hashes import combine_hashes, file_ids, has_hash, hash_files, installed_ids
from skillrack.cli.install.project import FolderChange, Project, scratch_folder
from skillrack.cli.install.staging import export, fold_name, hash_with_links, is_portable
from skillrack.cli.options import OTHER_CLIENTS_SKILLS, SKILLS
from skillrack.sources.config.lockfile import SECTIONS, Installed, Lock, Section, read_lock
from skillrack.sources.folders import LOCK_NAME
from skillrack.sources.plugins.package import ENTRY_FILE
from skillrack.sources.skills.root import Layout
from skillrack.support.errors import UserError
from skillrack.support.files import is_inside
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import did_you_mean, shorten

_GONE_HINT = "Keep this version, or remove it."
_MAX_REASONS = 5


@contextmanager
def open_installer(root: Path, *, force: bool) -> Iterator["Installer"]:
    """Yield an installer for the project in `root`. With `force`, it discards local edits.

    Raises:
        UserError: The project cannot be written.
        ConfigError: Its lock file is damaged.
    """
    root = root.resolve()
    with scratch_folder(root) as scratch, Fetcher(root, scratch) as fetcher:
        yield Installer(Project(root, scratch, force), fetcher, read_lock(root / LOCK_NAME))


@dataclass
class Installer:
    """Each operation returns its changes. One that fails has an `error`, changes nothing, and stops no other."""

    _project: Project
    _fetcher: Fetcher
    _lock: Lock

    def find(self, source: str, *, as_one_plugin: bool = False) -> list[Candidate]:
        """Return what `source` has, or all of it as one plugin. Raises UserError."""
        address = self._fetcher.resolve(parse_address(source))
        commit = self._fetcher.fetch(address)
        return [as_plugin(commit, address)] if as_one_plugin else discover(commit, address)

    def add(self, candidates: Sequence[Candidate]) -> list[FolderChange]:
        """Install `candidates`."""
        changes = []
        addresses: dict[str, Address] = {}
        for chosen in candidates:
            # This change is reported only if the candidate cannot be expanded.
            unexpanded = self._change(chosen.section, chosen.name)
            with unexpanded.recording_errors():
                for candidate in self._expand(chosen):
                    change = self._change(candidate.section, candidate.name)
                    if fold_name(change.label) not in addresses:
                        addresses[fold_name(change.label)] = candidate.address
                        with change.recording_errors():
                            self._prepare_add(change, candidate)
                        changes.append(change)
                    elif addresses[fold_name(change.label)] != candidate.address:
                        change.error = UserError(f"{candidate.address.path} has the same name, and is left out.")
                        changes.append(change)
            if unexpanded.error:
                changes.append(unexpanded)
        return self._check_references(self._apply(changes))

    def update(self, names: Sequence[str]) -> list[FolderChange]:
        """Move the named entries, or all, to what their sources have now. Raises UserError for an unknown name."""
        changes = self._changes_for(names)
        for change in changes:
            with change.recording_errors():
                assert change.old
                self._stage_checked(change, self._newest(change, change.old))
                # If the source has nothing new for this folder, a local edit is no obstacle.
                if has_hash(change.new_files, change.old.hash):
                    change.missing = []
                    if self._has_edits(change):
                        change.staged = None
        self._apply(changes)
        self._check_references([each for each in changes if each.old and not has_hash(each.new_files, each.old.hash)])
        return changes

    def sync(self) -> list[FolderChange]:
        """Make each entry's folder match the lock file. Nothing is fetched for a folder that already does."""
        changes = self._changes_for(())
        for change in changes:
            with change.recording_errors():
                assert change.old
                change.new_files = hash_files(self._project.folder(change))
                if not has_hash(change.new_files, change.old.hash):
                    self._stage_locked(change)
                change.new = change.old
        return self._apply(changes)

    def remove(self, names: Sequence[str]) -> list[FolderChange]:
        """Delete the named entries and their folders. Raises UserError for an unknown name."""
        return self._apply(self._changes_for(names))

    def _apply(self, changes: list[FolderChange]) -> list[FolderChange]:
        for change in changes:
            with change.recording_errors():
                if not change.error and (change.staged or not change.new) and self._has_edits(change):
                    if change.old:
                        raise UserError("it has local edits.", "Copy them elsewhere, or use --force to discard them.")
                    hint = "Move it away, or use --force to replace it."
                    raise UserError(f"it exists, and {LOCK_NAME} does not list it.", hint)
        return self._project.apply(changes)

    def _has_edits(self, change: FolderChange) -> bool:
        """Whether replacing the folder would lose a file that the source does not have. Sets `old_files`.

        A missing file is no edit, because git leaves ignored files out of a clone.
        """
        folder = self._project.folder(change)
        files = change.old_files = hash_files(folder)
        if self._project.force or (change.old and has_hash(files, change.old.hash)):
            return False
        unknown = file_ids(files) - file_ids(change.new_files) - installed_ids(folder)
        if unknown and change.old:
            with suppress(UserError):
                unknown -= self._stage_locked(self._change(change.section, change.name))
        return bool(unknown)

    def _stage_locked(self, change: FolderChange) -> set[str]:
        """Stage the version that the lock file gives, and return the ids of its files. Raises UserError."""
        assert change.old
        address = parse_address(change.old.source).at(change.old.commit, change.old.path)
        self._stage(change, address, change.old.marketplace_entry)
        change.missing = []
        files = change.new_files
        if not has_hash(files, change.old.hash):
            files = hash_with_links(self._fetcher.fetch(address), address.path)
        if not has_hash(files, change.old.hash):
            message = f"the files at commit {change.old.commit[:7]} do not match the hash in {LOCK_NAME}."
            raise UserError(message, "Find out who changed the entry. `skillrack update` rewrites it.")
        return file_ids(files) | file_ids(change.new_files)

    def _change(self, section: Section, name: str) -> FolderChange:
        return FolderChange(section, name, self._lock.installed[section].get(name))

    def _changes_for(self, names: Sequence[str]) -> list[FolderChange]:
        """Return a change for each named entry of the lock file, or for all its entries if `names` is empty."""
        named = dict.fromkeys(_find_installed(self._lock, name) for name in names)
        keys = named or [(section, name) for section in SECTIONS for name in self._lock.installed[section]]
        return [self._change(section, name) for section, name in keys]

    def _expand(self, candidate: Candidate) -> list[Candidate]:
        if candidate.listing is None:
            return [candidate]
        return expand_listing(self._fetcher.fetch(candidate.listing.address()), candidate, candidate.listing)

    def _prepare_add(self, change: FolderChange, candidate: Candidate) -> None:
        address = candidate.address
        old = change.old
        if old and (old.source, old.path) != (address.url, address.path) and not self._project.force:
            hint = f"Run `skillrack remove {change.label}` first, or use --force to replace it."
            raise UserError("it is already installed from another source or folder.", hint)
        for other in self._lock.installed[change.section] if old is None else ():
            if fold_name(other) == fold_name(change.name):
                raise UserError(f"{other} is installed, whose name differs only in case.", "Remove that one first.")
        self._stage_checked(change, candidate)
        if candidate.plugin and candidate.plugin.has_servers:
            change.warnings.append(f"the servers of its plugin, {candidate.plugin.name}, come only with --plugin.")

    def _newest(self, change: FolderChange, old: Installed) -> Candidate:
        """Return where an entry is now, according to its marketplace, or else by its path or its name."""
        address = parse_address(old.source).at(old.ref, old.path)
        candidate = Candidate(change.section, change.name, "", address)
        if old.marketplace:
            base = parse_address(old.marketplace).at(old.marketplace_ref, old.marketplace_path)
            listing = read_marketplace(self._fetcher.fetch(base), base).get(str(old.marketplace_entry.get("name")))
            if listing is None:
                raise UserError(f"its marketplace, {base.url}, no longer lists it.", _GONE_HINT)
            if change.section == "plugins":
                return replace(candidate, address=listing.address(), listing=listing)
            address = replace(listing.address(), path=old.path)
            candidate = replace(candidate, address=address, listing=listing)
        commit = self._fetcher.fetch(address)
        if change.section == "skills":
            is_there = bool(skill_file(commit, address.path))
        else:
            # A plugin that was installed with a marketplace's entry needs no manifest.
            is_there = commit.has_folder(address.path) and bool(old.marketplace_entry or read_plugin(commit, address))
        if is_there:
            return candidate
        others = discover(commit, replace(address, path=""))
        match [each for each in others if (each.section, each.name) == (change.section, change.name)]:
            case [Candidate(listing=listing) as moved] if listing:
                return replace(moved, address=listing.address())
            case [moved]:
                return replace(candidate, address=moved.address)
        return candidate

    def _stage_checked(self, change: FolderChange, candidate: Candidate) -> None:
        """Stage a version that the lock file does not give yet. Raises UserError if it is broken, or takes a name."""
        address = candidate.address
        listing = candidate.listing
        commit = self._fetcher.fetch(address)
        if change.section == "skills":
            if not (file := skill_file(commit, address.path)):
                raise _gone(address)
            if problem := read_skill(commit, address, file).problem:
                raise not_loadable(problem)
        self._stage(change, address, listing.entry if listing else {})
        assert change.new
        if change.section == "skills" and not self._project.force:
            self._check_names(change)
        if listing:
            base = listing.base
            change.new = replace(change.new, marketplace=base.url, marketplace_path=base.path, marketplace_ref=base.ref)
        if change.section == "plugins" and not any(map(change.contents.get, ("skills", "commands", "servers"))):
            reasons = change.missing + [f"Its {kind} are not supported." for kind in change.contents["not supported"]]
            raise UserError(" ".join(["it has no skill, command or server.", *reasons[:_MAX_REASONS]]))

    def _check_names(self, change: FolderChange) -> None:
        """Raise UserError if a staged skill, or one nested in it, would take the name of one of the project's."""
        folder = os.path.realpath(self._project.folder(change))
        installed = {self._project.root / SKILLS / name for name in self._lock.installed["skills"]}
        for name, _ in _skills_in(str(change.staged)):
            owners = self._skill_folders.get(name, [])
            # Installed skills often bundle an example skill of the same name, which is no conflict.
            others = [owner for owner in owners if installed.isdisjoint(Path(owner).parents)]
            if others and not any(is_inside(os.path.realpath(owner), folder) for owner in owners):
                message = f"the skill in {os.path.relpath(others[0], self._project.root)} has the same name."
                raise UserError(message, "Rename or remove that one, or use --force to install this one too.")

    @cached_property
    def _skill_folders(self) -> dict[str, list[str]]:
        """The folders of the project's skills, by their names."""
        folders: dict[str, list[str]] = {}
        for root in (SKILLS, *OTHER_CLIENTS_SKILLS):
            for name, folder in _skills_in(str(self._project.root / root)):
                folders.setdefault(name, []).append(folder)
        return folders

    def _stage(self, change: FolderChange, address: Address, entry: JsonObject) -> None:
        """Copy the files at `address` into the scratch folder, and describe them in `change`.

        `entry` is what a marketplace says of them.
        """
        if not is_portable(change.name):
            raise UserError("its name is not safe on every system.", "Remove it, and add it again.")
        if not address.path.isprintable():
            raise UserError("its path in the repository has a control character, or is not UTF-8.")
        commit = self._fetcher.fetch(address)
        if not commit.has_folder(address.path):
            raise _gone(address)
        change.staged = self._project.scratch / secrets.token_hex(6) / change.name
        change.staged.mkdir(parents=True)
        change.missing += export(commit, address.path, change.staged)
        if change.section == "plugins" and (entry.keys() - {"name"} or not read_plugin(commit, address)):
            entry = {"name": change.name} | entry
            text = json.dumps(entry, indent=2, sort_keys=True)
            (change.staged / ENTRY_FILE).write_bytes(f"{text}\n".encode())
        change.new_files = hash_files(change.staged) or {}
        folder_hash = combine_hashes(change.new_files)
        change.new = Installed(address.url, commit.id, folder_hash, address.path, address.ref, marketplace_entry=entry)
        if change.section == "skills":
            change.contents = skill_contents(change.new_files)
        else:
            change.contents = plugin_contents(change, change.staged, self._project.root)

    def _check_references(self, changes: list[FolderChange]) -> list[FolderChange]:
        """Report the files that installed skills name and that stayed behind in their repository."""
        for change in changes:
            if change.new and not change.error:
                commit = self._fetcher.fetch(parse_address(change.new.source).at(change.new.ref, ""))
                with change.recording_errors():
                    for path in dict.fromkeys(unmet_references(commit, change.new.path, self._project.folder(change))):
                        # A file of another skill is only a warning, because the user can add that skill too.
                        folders = accumulate(path.split("/"), posixpath.join)
                        is_skill = any(commit.get(f"{each}/SKILL.md") for each in folders)
                        problems = change.warnings if is_skill else change.missing
                        problems.append(f"it refers to {path}, which is not installed.")
        return changes


def _skills_in(root: str) -> Iterator[tuple[str, str]]:
    """Yield the listed name, in lower case, and the folder of each skill that the registry would load from `root`."""
    for _, skill in load_skills(Layout(root)):
        if not isinstance(skill, str):
            yield skill.tool.name.lower(), skill.folder


def _find_installed(lock: Lock, name: str) -> tuple[Section, str]:
    """Return the section and name of the lock's entry `name` or `skills/name`. Raises UserError."""
    entries = [(section, each) for section in SECTIONS for each in lock.installed[section]]
    found = [(section, each) for section, each in entries if posixpath.normpath(name) in (each, f"{section}/{each}")]
    if len(found) > 1:
        raise UserError(f"a skill and a plugin are both named {name}.", f"Write skills/{name} or plugins/{name}.")
    if not found:
        # A source that was given by mistake may have credentials.
        shown = "that name" if ":" in name else f'"{shorten(name)}"'
        hint = did_you_mean(name, (each for _, each in entries)) or "Only what `skillrack add` installed is listed."
        raise UserError(f"the lock file does not list {shown}.", hint)
    return found[0]


def _gone(address: Address) -> UserError:
    return UserError(f"it is not at {address.path or 'the root'} in {address.url}.", _GONE_HINT)
