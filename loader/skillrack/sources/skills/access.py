"""Which of a skill's files a caller may reach, and `read_skill_file` for local skills.

A caller gets the regular files of a skill that it can see and its plugin's shared files, and no dotfiles.
"""

import os
import threading
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePath
from typing import NamedTuple

from skillrack.model.binding import Caller, CatalogWriter, Invocation, ToolArguments, ToolLookup
from skillrack.model.result import Result
from skillrack.model.tool import Identity
from skillrack.sources import skill_files
from skillrack.sources.skill_files import SKILL_FILE, FileArguments, may_read_files, names_of, no_such_skill
from skillrack.sources.skills import body, invisible
from skillrack.sources.skills.folder import is_dotfile, is_kubernetes_folder
from skillrack.sources.skills.root import Root
from skillrack.sources.skills.skill import Skill
from skillrack.support import limits, system
from skillrack.support.errors import ToolError
from skillrack.support.files import is_inside, read_bounded, real_path_inside
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import shorten, similar_names

_MAX_PATH_LENGTH = 4096
# Checking a file takes several system calls, so only this many are compared with a name that was not found.
_MAX_FILES_COMPARED = 2_000
_PATH_HINT = "Call the skill to see its files, and give a path relative to its folder."


@dataclass(frozen=True)
class Access:
    """What one skill may read. All paths are real paths."""

    folder: str
    """The skill's folder."""
    root: str
    """The folder of its plugin, or the skill's folder if it has none."""
    excluded: tuple[str, ...]
    """The files and folders below `root` that are not for this skill."""
    env: dict[str, str]
    """Variables for its scripts."""
    found_at: str
    """The skill's folder as its instructions name it. Unlike the others, this path may lead through a symlink."""
    links: dict[str, str]
    """The real path of a folder that the instructions name through a symlink."""

    def excludes(self, path: str) -> bool:
        """Whether `path` is one of the excluded paths, or is below one."""
        folded = PurePath(_fold(path))
        return not self._folded.isdisjoint((folded, *folded.parents))

    @cached_property
    def _folded(self) -> set[PurePath]:
        # On macOS and Windows a file can also be opened under another letter case or Unicode form.
        return {PurePath(_fold(path)) for path in self.excluded}

    def readable(self, path: str | None = None) -> Iterator[str]:
        """Yield the fewest files and folders that make up `path`, or `root`, without the excluded paths. Blocks."""
        path = path or self.root
        if self.excludes(path):
            return
        if not any(is_inside(each, path) and os.path.lexists(each) for each in self.excluded):
            yield path
            return
        with os.scandir(path) as listing:
            # A sandbox would mount what a symlink leads to, wherever that is.
            children = [entry.path for entry in listing if entry.name[0] != "." and not entry.is_symlink()]
        for child in sorted(children):
            yield from self.readable(child)


class SkillLookup:
    """All local skills and their files, whoever may see them. `SkillSource` keeps it up to date."""

    def __init__(self) -> None:
        self.roots: list[Root] = []
        self.last_called: dict[Identity, float] = {}
        """When each skill was last called, by the monotonic clock."""
        self._active: dict[str, Skill] = {}
        """By original name, the skills that are not overridden."""
        self._by_real_path: dict[str, list[Skill]] | None = None
        self._lock = threading.Lock()

    def named(self, name: str) -> Skill | None:
        """Return the skill that is in use under the original name `name`."""
        return self._active.get(name)

    def in_use(self) -> list[Skill]:
        """Return every skill with a folder that is not overridden."""
        return [skill for skill in list(self._active.values()) if skill.folder]

    def at(self, folder: str) -> Skill | None:
        """Return the skill in `folder`, even if it is overridden."""
        return next(filter(None, (root.skill_at(folder) for root in self.roots)), None)

    def at_real_path(self, folder: str) -> list[Skill]:
        """Return the skills whose folder has this real path. Symlinks can give one folder several. Blocks."""
        with self._lock:
            if self._by_real_path is None:
                self._by_real_path = {}
                for root in self.roots:
                    for each in root.tree.folders.values():
                        if skill := root.skill_at(each.path):
                            self._by_real_path.setdefault(each.real_path, []).append(skill)
            return self._by_real_path.get(folder, [])

    def files(self, skill: Skill, limit: int | None = None) -> list[str]:
        """Return the relative paths of the skill's readable files, without SKILL.md, up to `limit` of them."""
        return [] if skill.is_command else list(islice(self._readable_files(skill, skill.folder), limit))

    def access(self, skill: Skill) -> Access:
        """Return what the skill's files are, on disk. Blocks."""
        root = self._root_of(skill)
        if not skill.folder:
            raise ToolError("not_found", f"The skill {skill.tool.name} has no files.", hint="Call the skill itself.")
        if root is None:
            raise ToolError("not_found", f"The skill {skill.tool.name} has just changed.", hint="Try again.")
        top = skill.plugin.folder if skill.plugin else skill.folder
        real_top = os.path.realpath(top)
        own = os.path.realpath(skill.folder)
        # The skill's folder may have been replaced by a symlink since it was loaded.
        folder = own if is_inside(own, real_top) else real_top
        excluded = tuple(dict.fromkeys(map(os.path.realpath, root.layout.excluded(skill))))
        env = skill.plugin.variables if skill.plugin else {}
        return Access(folder, real_top, excluded, env, skill.folder, {} if top == real_top else {top: real_top})

    def _root_of(self, skill: Skill) -> Root | None:
        """Return the root that has the skill, or a later version of it."""
        for root in self.roots:
            if (own := root.skills.get(skill.path)) and own.plugin == skill.plugin:
                return root
        return None

    def _has_any_files(self) -> bool:
        """Whether any skill has bundled files, or any plugin shared ones."""
        # This runs after each edit, so the many skills that are alone in their folder are ruled out first.
        nonempty = {top.path for root in self.roots for top in root.tree.folders.values() if top.files or top.children}
        skills = self.in_use() if nonempty else ()
        if any(self.files(skill, 1) for skill in skills if skill.folder in nonempty):
            return True
        by_plugin = {skill.plugin: skill for skill in skills if skill.plugin}
        return any(any(self._readable_files(skill, plugin.folder)) for plugin, skill in by_plugin.items())

    def _readable_files(self, skill: Skill, top: str) -> Iterator[str]:
        """Yield the relative paths of the files that `skill` may read in `top`, its own folder or its plugin's."""
        root = self._root_of(skill)
        folder = root.tree.folders.get(top) if root else None
        if root is None or folder is None or not (folder.files or folder.children):
            return
        # Only a plugin's folder holds anything that is not for the skill.
        access = self.access(skill) if skill.plugin and skill.plugin.folder == top else None
        real_top = os.path.realpath(top)
        for path in root.bundled(folder):
            if (file := resolve(real_top, path)) and not (access and access.excludes(file)):
                yield path


class Location(NamedTuple):
    """One file of a skill."""

    access: Access
    """What the caller may read of the skill that owns the file."""
    file: str
    """Its real path."""
    skills: list[str]
    """The listed name of that skill, and then the other names under which the file can be reached."""
    paths: list[str]
    """Its path in that skill, and then the other ways to write its path."""


def resolve(folder: str, path: str) -> str | None:
    """Return the real path of `path` in the real path `folder`, or None if it leads outside or to a dotfile."""
    if "\0" in path or len(path) > _MAX_PATH_LENGTH:
        return None
    real_path = real_path_inside(folder, path)
    if real_path is None:
        return None
    given_parts = Path(os.path.relpath(os.path.join(folder, path), folder)).parts
    real_parts = Path(real_path).relative_to(folder).parts
    return None if any(part.startswith(".") for part in given_parts) or any(map(is_dotfile, real_parts)) else real_path


async def locate(skills: SkillLookup, arguments: JsonObject, caller: Caller) -> Location:
    """Find the file that the `arguments` `skill` and `path` name.

    Raises:
        ToolError: `not_found` if the caller has no such skill or file, `denied` if it may not read the file.
    """
    skill = await _find_skill(skills, arguments["skill"], caller)
    return await caller.in_thread(_locate_file, skills, caller.view, skill, arguments["path"])


async def locate_again(skills: SkillLookup, invocation: Invocation) -> Location:
    """Check that the caller still gets the argument `file`, which is what `locate` found before the decision."""
    location = await locate(skills, invocation.arguments, invocation)
    if location.file != invocation.arguments["file"]:
        raise ToolError("not_found", "The skill's files have just changed.", hint="Try again.")
    return location


async def _find_skill(skills: SkillLookup, name: str, caller: Caller) -> Skill:
    tool = caller.view.get(name) or caller.view.as_user().get(name)
    if tool and tool.kind == "skill" and tool.server:
        raise ToolError("denied", f"The skill {name} comes from a server, so its scripts are never run.")
    skill = skills.named(tool.original_name if tool and tool.kind == "skill" else name)
    if skill is None or not await may_read_files(caller, skill.identity):
        raise no_such_skill(name)
    return skill


def _locate_file(skills: SkillLookup, view: ToolLookup, skill: Skill, path: str) -> Location:
    name = names_of(view, skill.identity)[0]
    access = skills.access(skill)
    if not view.has(skill.identity):
        access = replace(access, excluded=(*access.excluded, os.path.realpath(skill.path)))
    path = system.with_slashes(path).removeprefix(system.with_slashes(skill.folder + os.sep))
    file = _resolve_in(skill, access, path)
    if file is None:
        raise ToolError("denied", f"{shorten(path)!r} is outside the skill {name}, or is a dotfile.", hint=_PATH_HINT)
    if access.excludes(file):
        raise ToolError("denied", f"{shorten(path)!r} is not one of the bundled files of {name}.", hint=_PATH_HINT)
    if not os.path.isfile(file):
        raise _no_such_file(skills, skill, name, path)
    file = _as_stored(access.root, file)
    is_own = is_inside(file, access.folder)
    parts = Path(file).relative_to(access.folder if is_own else access.root).parts
    # The folders of Kubernetes have other names after each update.
    parts = tuple(part for part in parts if not is_kubernetes_folder(part))
    for depth in range(1, len(parts)) if is_own else ():
        # A skill inside this one's folder is a separate skill, which may be hidden from the caller, or overridden.
        if nested := skills.at(os.path.join(skill.folder, *parts[:depth])):
            owner = skills.named(nested.tool.original_name)
            if not (owner and view.has(owner.identity) and _is_same_path(owner.folder, nested.folder)):
                raise _no_such_file(skills, skill, name, path)
            return _locate_file(skills, view, owner, "/".join(parts[depth:]))
    if _is_same_path(file, skill.path) and not view.has(skill.identity, without_approval=True):
        raise ToolError("denied", "These instructions need approval.", hint="Call the skill itself.")
    paths = ["/".join(parts)]
    if not is_own:
        paths += [f"{body.PLUGIN_ROOT}/{paths[0]}", os.path.relpath(file, access.folder)]
    paths.append(os.path.normpath(os.path.join(skill.folder, os.path.relpath(file, access.folder))))
    # A skill's own file hides a shared one at the same path, and then the shared one needs a longer spelling.
    canonical = next((each for each in paths if _resolve_in(skill, access, each) == file), path)
    names = [each for owner in _owners(skills, skill, access, file) for each in names_of(view, owner.identity)]
    return Location(access, file, list(dict.fromkeys(names)), [canonical, *paths, file])


def _owners(skills: SkillLookup, skill: Skill, access: Access, file: str) -> Iterator[Skill]:
    """Yield `skill`, and the others that have the same file through a symlink or as a shared file of their plugin."""
    yield skill
    for folder in map(str, Path(file).parents):
        if is_inside(folder, access.folder):
            yield from skills.at_real_path(folder)
    if skill.plugin and (access.folder == access.root or not is_inside(file, access.folder)):
        yield from (other for other in skills.in_use() if other.plugin == skill.plugin)


def _no_such_file(skills: SkillLookup, skill: Skill, name: str, path: str) -> ToolError:
    files = [SKILL_FILE, *skills.files(skill, _MAX_FILES_COMPARED)]
    similar = similar_names(path, (each for each in files if each != path))
    hint = f"Did you mean {' or '.join(map(repr, similar))}?" if similar else _PATH_HINT
    return ToolError("not_found", f"The skill {name} has no file {shorten(path)!r}.", hint=hint)


def _is_same_path(first: str, second: str) -> bool:
    return bool(first) and os.path.realpath(first) == os.path.realpath(second)


def _as_stored(folder: str, file: str) -> str:
    """Return `file`, which is below `folder`, with its names as they are on disk. macOS also accepts other ones."""
    for part in Path(file).relative_to(folder).parts:
        try:
            names = os.listdir(folder)
        except OSError as error:
            raise ToolError("execution", f"The skill's files cannot be listed: {error.strerror}.") from None
        stored = part if part in names else next((name for name in names if _fold(name) == _fold(part)), part)
        folder = os.path.join(folder, stored)
    return folder


def _fold(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()


def _resolve_in(skill: Skill, access: Access, path: str) -> str | None:
    """Like `resolve`, for a path that is relative to a skill's folder or else to its plugin's."""
    if skill.plugin is None:
        return resolve(access.folder, path)
    for prefix in (system.with_slashes(skill.plugin.folder + os.sep), f"{body.PLUGIN_ROOT}/"):
        if path.startswith(prefix):
            return resolve(access.root, path.removeprefix(prefix))
    from_skill = resolve(access.folder, path) or resolve(access.root, os.path.join(access.folder, path))
    from_plugin = resolve(access.root, path)
    return next((file for file in (from_skill, from_plugin) if file and os.path.exists(file)), from_skill)


class FileReader:
    """`read_skill_file` for `skills`. It reports to `writer` each file from which it removes tag characters."""

    def __init__(self, skills: SkillLookup, writer: CatalogWriter) -> None:
        self._skills = skills
        self._writer = writer
        self._reported: set[str] = set()
        self.binding = skill_files.reader(self)

    def clear_diagnostics(self) -> None:
        """Remove the reports. Bundled files are not watched, so a report otherwise lasts until the next read."""
        while self._reported:
            self._writer.report((self, self._reported.pop()))

    async def convert_arguments(self, arguments: JsonObject, caller: Caller) -> ToolArguments:
        """Find the file. An error about its path waits for `run`, so that a denied call learns no file's name."""
        skill = await _find_skill(self._skills, arguments["skill"], caller)
        try:
            found = await caller.in_thread(_locate_file, self._skills, caller.view, skill, arguments["path"])
        except ToolError:
            names = names_of(caller.view, skill.identity)
            return FileArguments(arguments, {**arguments, "file": None}, names, [arguments["path"]])
        return FileArguments(arguments, {**arguments, "file": found.file}, found.skills, found.paths)

    async def run(self, invocation: Invocation) -> Result:
        """Read the file."""
        location = await locate_again(self._skills, invocation)
        return await invocation.in_thread(self._read, location.file)

    def _read(self, path: str) -> Result:
        try:
            raw, _ = read_bounded(path, limits.BUNDLED_FILE_BYTES)
        except OSError as error:
            raise ToolError("execution", f"{os.path.basename(path)} cannot be read: {error.strerror}.") from None
        content = skill_files.text_or_media(raw, path, Path(path).as_uri())
        if isinstance(content, Result):
            return content
        text, warning = invisible.remove_tags(content)
        if warning or path in self._reported:
            self._reported.add(path)
            self._writer.report((self, path), [warning.diagnostic(path)] if warning else [])
        return Result(text)
