"""Which of a skill's files a caller may reach: regular files inside a skill that it can see, and no dotfiles."""

import os
from pathlib import Path
from typing import NamedTuple, Protocol

from skillrack.sources.skills.folder import is_inside
from skillrack.sources.skills.skill import Skill
from skillrack.types.binding import ToolLookup
from skillrack.types.errors import ToolError
from skillrack.types.names import Identity
from skillrack.types.text import shorten, similar_names

_MAX_PATH_LENGTH = 4096
# Checking a file takes several system calls, so only this many are compared with a name that was not found.
_MAX_FILES_COMPARED = 2_000
_MAX_SUGGESTIONS = 3
_PATH_HINT = "Call the skill to see its files, and give a path relative to its folder."


class SkillLookup(Protocol):
    """All skills, whoever may see them. See `SkillSource` for the methods."""

    def named(self, name: str) -> Skill | None: ...

    def at(self, folder: str) -> Skill | None: ...

    def files(self, skill: Skill, limit: int | None = None) -> list[str]: ...


class Location(NamedTuple):
    """The real paths of a skill's folder and of a file in it."""

    folder: str
    file: str


def resolve(folder: str, path: str) -> str | None:
    """Return the real path of `path` in the real path `folder`, or None if it leads outside or to a dotfile."""
    if "\0" in path or len(path) > _MAX_PATH_LENGTH:
        return None
    real_path = os.path.realpath(os.path.join(folder, path))
    if not is_inside(real_path, folder):
        return None
    given_parts = Path(os.path.relpath(os.path.join(folder, path), folder)).parts
    # Kubernetes links each file into a folder whose name starts with two dots.
    real_parts = [part for part in Path(real_path).relative_to(folder).parts if not part.startswith("..")]
    return None if any(part.startswith(".") for part in (*given_parts, *real_parts)) else real_path


def locate(skills: SkillLookup, view: ToolLookup, name: str, path: str) -> Location:
    """Find the file `path` of the skill `name` for a caller with `view`. Blocks.

    Raises:
        ToolError: `not_found` if the caller has no such skill or file, `denied` if it may not read the file.
    """
    tool = view.get(name)
    skill = skills.named(tool.original_name if tool and tool.kind == "skill" else name)
    if skill is None or not _is_visible(skill, view):
        raise ToolError("not_found", f"There is no skill {shorten(name)!r}.", hint="Use the name of a listed skill.")
    folder = os.path.realpath(skill.folder)
    path = path.removeprefix(skill.folder + os.sep)
    file = resolve(folder, path)
    if file is None:
        raise ToolError("denied", f"{shorten(path)!r} is outside the skill {name}, or is a dotfile.", hint=_PATH_HINT)
    # A skill inside this one's folder is a separate skill, and may be hidden from the caller.
    parents = Path(file).relative_to(folder).parents[:-1]
    owners = [skill, *filter(None, (skills.at(os.path.join(skill.folder, parent)) for parent in parents))]
    if not os.path.isfile(file) or not all(_is_visible(owner, view) for owner in owners):
        similar = _similar_files(path, ["SKILL.md", *skills.files(skill, _MAX_FILES_COMPARED)])
        hint = f"Did you mean {' or '.join(map(repr, similar))}?" if similar else _PATH_HINT
        raise ToolError("not_found", f"The skill {name} has no file {shorten(path)!r}.", hint=hint)
    for owner in owners:
        if file == os.path.realpath(owner.path) and not _is_visible(owner, view, without_approval=True):
            raise ToolError("denied", "These instructions need approval.", hint="Call the skill itself.")
    return Location(folder, file)


def _is_visible(skill: Skill, view: ToolLookup, *, without_approval: bool = False) -> bool:
    return view.has(Identity("skill", "", skill.tool.original_name), without_approval=without_approval)


def _similar_files(path: str, files: list[str]) -> list[str]:
    """Prefer files that differ only in case or folder, then in their extension, to those with a similar spelling."""
    files = [file for file in files if file != path]
    wanted = Path(path.casefold())
    same_name = [file for file in files if Path(file.casefold()).name == wanted.name]
    same_name.sort(key=lambda file: Path(file.casefold()) != wanted)
    same_stem = [file for file in files if Path(file.casefold()).stem == wanted.stem]
    return (same_name or same_stem or similar_names(path, files))[:_MAX_SUGGESTIONS]
