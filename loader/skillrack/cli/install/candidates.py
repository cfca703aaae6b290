"""Finds the skills, plugins and marketplace entries in a commit, and picks those that the user asked for."""

import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from skillrack.cli import logs
from skillrack.cli.install.address import Address, join_path, parse_address
from skillrack.cli.install.git import Commit
from skillrack.cli.install.staging import is_portable
from skillrack.model.tool import MAX_NAME_LENGTH
from skillrack.sources.config.document import lookup, lookup_object
from skillrack.sources.config.lockfile import SECTIONS, Section
from skillrack.sources.plugins import package
from skillrack.sources.skills import skill
from skillrack.sources.skills.folder import is_ignored_folder, is_skill_file
from skillrack.support import limits
from skillrack.support.errors import DiagnosticError, UserError
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import did_you_mean, shorten

# Each candidate is parsed to learn its name, so the number and the size of candidates are limited.
MAX_CANDIDATES = 20_000
MAX_PARSED_BYTES = 256 * limits.MIB
_MANIFESTS = (*package.CLIENT_MANIFESTS, package.AGENT_MANIFEST)
# The folder of one agent's copy is named after that agent, or starts with a dot.
_AGENT_FOLDER = re.compile(r"/(?:\.|(?:claude|codex|copilot|cursor|gemini|kiro|opencode|windsurf)(?:-code|-cli)?/)")
_PREFERRED_COPIES = ("agents/", "claude")


@dataclass(frozen=True)
class PluginListing:
    """A plugin as its marketplace lists it."""

    entry: JsonObject
    """Its name and its components."""
    description: str
    source: Any
    base: Address
    """Where the marketplace is, and where a relative source starts."""

    def address(self) -> Address:
        """Return where the plugin's files are. Raises UserError if they are not in a git repository."""
        match self.source:
            case str(path):
                return self.base.at(self.base.ref, join_path(self.base.path, path))
            case {"source": "github", "repo": str(url)} | {"source": "url" | "git-subdir", "url": str(url)}:
                address = parse_address(url)
                if address.is_local:
                    raise UserError("its marketplace points to a folder on this computer.")
                ref = _text_field(self.source, "sha") or _text_field(self.source, "ref") or address.ref
                return address.at(ref, _text_field(self.source, "path") or address.path)
        hint = "Download it yourself, and load it with `skillrack list --plugin DIR`."
        raise UserError("its marketplace gives a source that is not a git repository.", hint)


def read_marketplace(commit: Commit, address: Address) -> dict[str, PluginListing]:
    """Return the entries of the marketplace in the address's folder, by current and former name. Raises UserError."""
    file = next((name for name in package.MARKETPLACE_FILES if commit.get(posixpath.join(address.path, name))), None)
    if file is None:
        return {}
    data = _read_json(commit, address.path, file)
    entries = lookup(data, "plugins")
    if not isinstance(entries, list):
        raise UserError(f'{file} is not JSON with a list of "plugins".')
    listings = {}
    for entry in entries:
        if name := _text_field(entry, "name"):
            paths = package.source_paths(data, entry.get("source"))
            source = _existing_path(commit, address, paths) if paths else entry.get("source")
            kept = {key: entry[key] for key in ("name", *package.COMPONENT_KEYS) if entry.get(key)}
            listings[name] = PluginListing(kept, _text_field(entry, "description"), source, address)
    for old, new in lookup_object(data, "renames").items():
        if isinstance(new, str) and new in listings:
            listings.setdefault(old, listings[new])
    return listings


def _existing_path(commit: Commit, address: Address, paths: list[str]) -> str:
    """Return the first of `paths` that is a folder. If none is, installing the entry reports the first."""
    for path in paths:
        with suppress(UserError):
            if commit.has_folder(join_path(address.path, path)):
                return path
    return paths[0]


def _read_json(commit: Commit, folder: str, name: str) -> Any:
    """Return the data in a JSON file, or None if the file is missing or damaged."""
    with suppress(ValueError, RecursionError):
        return json.loads(commit.read(folder, name, limits.CONFIG_BYTES) or "null")


def _text_field(data: Any, key: str) -> str:
    """Return `data[key]` if `data` is an object and that is text, and otherwise the empty text."""
    value = lookup(data, key)
    return value if isinstance(value, str) else ""


@dataclass(frozen=True)
class Candidate:
    """A skill or plugin that can be installed."""

    section: Section
    name: str
    """The name of its folder once it is installed."""
    description: str
    address: Address
    listing: PluginListing | None = None
    """Set if a marketplace lists it. Until `expand_listing`, only the listing says where the files are."""
    problem: str | None = None
    """Why the registry would not load this skill."""
    is_internal: bool = False
    """Its authors marked it as not meant for others, so it is installed only by name."""
    plugin: "Candidate | None" = None
    """The plugin that this skill is part of."""
    has_servers: bool = False


def discover(commit: Commit, address: Address) -> list[Candidate]:
    """Return the plugins and then the skills at or below the address's folder.

    Raises:
        UserError: There is no such folder, or it is past a limit.
    """
    if not commit.has_folder(address.path):
        raise UserError(f"{address.url} has no folder {address.path}.", "Leave out the path to see what it has.")
    paths = [posixpath.join(address.path, path) for path in commit.below(address.path) if _may_mark_candidate(path)]
    sizes = (entry.size for entry in map(commit.get, paths) if entry)
    if len(paths) > MAX_CANDIDATES or sum(sizes) > MAX_PARSED_BYTES:
        size = limits.format_size(MAX_PARSED_BYTES)
        message = f"{address.url} is past the limit of {MAX_CANDIDATES:,} skills and plugins, or of {size} for them."
        raise UserError(message, "Add the path of a folder to the source.")
    plugins: dict[str, Candidate] = {}
    skill_files: dict[str, str] = {}
    for path in paths:
        folder, name = posixpath.split(path)
        if manifest := _manifest_name(path):
            folder = path.removesuffix(manifest).rstrip("/")
            if plugin := read_plugin(commit, replace(address, path=folder)):
                plugins[folder] = plugin
        elif (entry := commit.get(path)) and entry.is_file:
            skill_files.setdefault(folder, name)
    skills = [
        replace(
            read_skill(commit, replace(address, path=folder), name),
            plugin=next((plugins[each] for each in (folder, *_parents(folder)) if each in plugins), None),
        )
        for folder, name in skill_files.items()
        # A SKILL.md inside a skill is one of its files, unless the outer one is a plugin's root.
        if not any(each in skill_files and each not in plugins for each in _parents(folder))
    ]
    listed = []
    try:
        for listing in read_marketplace(commit, address).values():
            listed.append(
                Candidate("plugins", _folder_name(listing.entry["name"]), listing.description, address, listing)
            )
            with suppress(UserError):
                if (target := listing.address()).url == address.url:
                    plugins.pop(target.path, None)
    except UserError as error:
        logs.warn(f"the marketplace is ignored: {error.message}")
    return _without_copies(commit, [*listed, *plugins.values(), *skills])


def read_skill(commit: Commit, address: Address, file_name: str) -> Candidate:
    """Return the skill in the address's folder, parsed as the registry would."""
    unparsed = Candidate("skills", _folder_name(_last_name(address)), "", address)
    raw = commit.read(address.path, file_name, limits.SKILL_BYTES)
    if raw is None:
        return replace(unparsed, problem=f"{file_name} is past the limit of {limits.format_size(limits.SKILL_BYTES)}.")
    try:
        tool = skill.read(raw, f"{unparsed.name}/{file_name}").tool
    except DiagnosticError as error:
        return replace(unparsed, problem=error.message)
    except Exception as error:
        # Whatever a parser raises for one skill must not hide the others.
        return replace(unparsed, problem=f"the skill cannot be parsed: {type(error).__name__}.")
    metadata = tool.meta.get("metadata")
    is_internal = isinstance(metadata, dict) and metadata.get("internal") is True
    return Candidate("skills", _folder_name(tool.original_name), tool.description, address, is_internal=is_internal)


def expand_listing(commit: Commit, candidate: Candidate, listing: PluginListing) -> list[Candidate]:
    """Return what a marketplace's entry installs, given the commit of its files. Raises UserError.

    An entry that only picks skills, from a folder with no other component, stands for those skills.
    """
    address = listing.address()
    if not commit.has_folder(address.path):
        raise UserError(f"its marketplace points to {address.path}, which is not a folder in {address.url}.")
    plugin = [replace(candidate, address=address)]
    others = (posixpath.join(address.path, name) for name in ("commands", package.CLAUDE_SERVERS))
    if listing.entry.keys() != {"name", "skills"} or read_plugin(commit, address) or any(map(commit.get, others)):
        return plugin
    paths = dict.fromkeys(join_path(address.path, str(path)) for path in package.as_list(listing.entry["skills"]))
    # Installing the entry as a plugin gives the user a warning about each path that is not a folder.
    if not all(map(commit.has_folder, paths)):
        return plugin
    found = (each for path in paths for each in discover(commit, replace(address, path=path)))
    return [replace(each, listing=listing) for each in found if each.section == "skills"] or plugin


def public_candidates(candidates: list[Candidate]) -> list[Candidate]:
    """Return the candidates that are offered without being named."""
    return [each for each in candidates if not each.is_internal] or candidates


def select(
    candidates: list[Candidate], skills: Sequence[str], plugins: Sequence[str], *, all_skills: bool
) -> list[Candidate]:
    """Return the candidates to install, or none if the user has to choose. Raises UserError for a wrong name."""
    if not candidates:
        raise UserError("the source has no skill or plugin.", "A skill is a folder with a SKILL.md.")
    public = public_candidates(candidates)
    chosen = [_find(candidates, name, SECTIONS) for name in skills]
    chosen += [_find(candidates, name, ["plugins"]) for name in plugins]
    if all_skills:
        chosen += [each for each in public if each.section == "skills"]
    if chosen:
        return chosen
    # A plugin's skills come with it, and a marketplace's only entry may be in another repository.
    outermost = [each for each in public if not each.plugin]
    return outermost if len(outermost) == 1 and not all_skills else []


def read_plugin(commit: Commit, address: Address) -> Candidate | None:
    """Return the plugin whose manifest is in the address's folder, if any. It is validated when it is installed."""
    names = {
        name
        for name in (*_MANIFESTS, package.CLAUDE_SERVERS, package.AGENT_SERVERS)
        if commit.get(posixpath.join(address.path, name))
    }
    manifest = _read_json(commit, address.path, package.AGENT_MANIFEST)
    if not package.is_agent_manifest(manifest):
        if name := next((each for each in package.CLIENT_MANIFESTS if each in names), None):
            manifest = _read_json(commit, address.path, name)
        elif not package.is_copilot_manifest(manifest):
            return None
    has_servers = bool(lookup(manifest, "mcpServers") or names.difference(_MANIFESTS))
    name = _folder_name(_text_field(manifest, "name") or _last_name(address))
    return Candidate("plugins", name, _text_field(manifest, "description"), address, has_servers=has_servers)


def as_plugin(commit: Commit, address: Address) -> Candidate:
    """Return the address's folder as one plugin, with or without a manifest."""
    return read_plugin(commit, address) or Candidate("plugins", _folder_name(_last_name(address)), "", address)


def skill_file(commit: Commit, folder: str) -> str | None:
    """Return the name of the file that makes `folder` a skill, if it has one."""
    return next((path for path in commit.below(folder) if is_skill_file(path)), None)


def _manifest_name(path: str) -> str | None:
    return next((name for name in _MANIFESTS if f"/{path}".endswith(f"/{name}")), None)


def _may_mark_candidate(path: str) -> bool:
    *folders, name = path.split("/")
    return bool(is_skill_file(name) or _manifest_name(path)) and not any(map(is_ignored_folder, folders))


def _parents(folder: str) -> Iterator[str]:
    while folder:
        folder = folder.rpartition("/")[0]
        yield folder


def _last_name(address: Address) -> str:
    return re.split(r"[/\\:]", address.path or address.url.removesuffix(".git").rstrip("/"))[-1]


def _folder_name(name: str) -> str:
    name = re.sub(r"[^\w.-]+", "-", name).lstrip(".-")[: MAX_NAME_LENGTH - 2].rstrip(".-") or "unnamed"
    name = name if is_portable(name) else f"_{name}"
    # The loader would skip a folder with a name such as "notes.bak".
    return f"{name}_" if is_ignored_folder(name) else name


def _without_copies(commit: Commit, candidates: list[Candidate]) -> list[Candidate]:
    """Repositories repeat a skill for each agent, as in `.claude/skills`. The most general copy stands for all."""

    def rank(candidate: Candidate) -> tuple[bool, bool, list[bool]]:
        folder = f"/{posixpath.dirname(candidate.address.path)}/"
        is_copy = bool(_AGENT_FOLDER.search(folder))
        return not candidate.listing, is_copy, [is_copy and name not in folder for name in _PREFERRED_COPIES]

    best: dict[tuple[Section, str], Candidate] = {}
    unique: dict[tuple[Section, str, str], Candidate] = {}
    for each in sorted(candidates, key=rank):
        first = best.setdefault((each.section, each.name), each)
        entry = commit.get(each.address.path)
        # If two candidates differ and neither is one agent's copy, both stay, and the user chooses.
        if each is first or (entry and rank(each) == rank(first) and not rank(each)[1]):
            unique.setdefault((each.section, each.name, entry.id if entry else ""), each)
    return sorted(unique.values(), key=lambda each: each.section)


def _find(candidates: list[Candidate], name: str, sections: Sequence[Section]) -> Candidate:
    for section in sections:
        among = [each for each in candidates if each.section == section]
        found = [each for each in among if each.name.casefold() == name.casefold()] or [
            each for each in among if not each.listing and f"/{each.address.path}".endswith(f"/{name.strip('/')}")
        ]
        if len(found) > 1:
            paths = ", ".join(each.address.path for each in found)
            raise UserError(f'several {section} match "{name}": {shorten(paths, 500)}.', "Give the path as the name.")
        if found:
            return found[0]
    hint = did_you_mean(name, (each.name for each in candidates if each.section in sections))
    message = f'the source has no {sections[0].removesuffix("s")} "{shorten(name)}".'
    raise UserError(message, hint or "Use --list to see what it has.")
