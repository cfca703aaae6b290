"""Where a skill departs from the Agent Skills specification. It works here, and a stricter host would refuse it."""

import os
import re
import unicodedata
from collections.abc import Iterator
from difflib import get_close_matches

import yaml
from frontmatter.default_handlers import SafeLoader

from skillrack.cli.doctor import some
from skillrack.cli.doctor.skill_file import SkillFile
from skillrack.types.diagnostic import Diagnostic
from skillrack.types.text import shorten

_IN_THE_SPECIFICATION = ("name", "description", "license", "compatibility", "metadata", "allowed-tools")
_OURS = ("arguments", "argument-hint", "template", "disable-model-invocation", "user-invocable", "title", "version")
_LONGEST = {"name": 64, "description": 1024, "compatibility": 500}
# One slip of a letter or two, and not "argument-hints" for "arguments".
_NEAR = 0.85
_BOUNDARY = re.compile(r"^-{3,}[ \t]*$", re.MULTILINE)


def check(file: SkillFile) -> Iterator[Diagnostic]:
    yield from _form(file)
    yield from _name(file)
    yield from _lengths(file)
    yield from _keys(file)


def _form(file: SkillFile) -> Iterator[Diagnostic]:
    if (name := os.path.basename(file.skill.path)) != "SKILL.md":
        message = f"the file is named {name}, and other hosts look for SKILL.md."
        yield file.finding("warning", "spec_file", message, "Rename it.", None)
    if not file.text.startswith("---"):
        what = "a byte order mark" if file.text[:1] == "\ufeff" else "empty space"
        message = f"{what} stands before the first ---, so other hosts find no frontmatter."
        yield file.finding("warning", "spec_file", message, "Remove it, and save as plain UTF-8.", 1)
    opening = file.head.find("---")
    header, first_line = _BOUNDARY.split(file.head[opening:])[1:2], file.head.count("\n", 0, opening) + 1
    if fault := header and _yaml_fault(header[0]):
        message, hint = (
            f"other hosts read the frontmatter as YAML: {fault[0]}.",
            "Put the value in double quotes, and write each key once.",
        )
        yield file.finding("warning", "spec_yaml", message, hint, first_line + fault[1])
    elif header and (line := _inline_collection(header[0])) is not None:
        message = "a list or mapping is written inline. That is YAML, but the specification's own validator refuses it."
        yield file.finding("info", "spec_yaml", message, "Put each item on a line of its own.", first_line + line)


def _yaml_fault(header: str) -> tuple[str, int] | None:
    """What a plain YAML reader makes of a header that was read as its author meant it, and on which line."""
    try:
        root = yaml.compose(header, SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        return getattr(error, "problem", None) or "it holds a control character", mark.line if mark else 0
    seen, lines = set(), header.splitlines()
    for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
        name, end = str(key.value), value.end_mark
        if name in seen:
            return f'"{shorten(name)}" stands twice', key.start_mark.line
        seen.add(name)
        if name in _LONGEST and not isinstance(value, yaml.ScalarNode):
            return f'"{name}" is a list or a mapping, and not text', key.start_mark.line
        if name == "description" and not value.style and re.match(r" +#\S", lines[end.line][end.column :]):
            return "the description is cut off at the #", end.line
    return None


def _inline_collection(header: str) -> int | None:
    events = yaml.parse(header, SafeLoader) if "[" in header or "{" in header else ()
    marks = (event.start_mark for event in events if getattr(event, "flow_style", False))
    return next((mark.line for mark in marks if mark), None)


def _name(file: SkillFile) -> Iterator[Diagnostic]:
    skill = file.skill
    name = unicodedata.normalize("NFKC", skill.tool.original_name)
    folder = unicodedata.normalize("NFKC", os.path.basename(skill.folder))
    proper = "-".join(re.findall(r"[^\W_]+", name.lower())) or "my-skill"
    if skill.tool.meta.get("name") in (None, ""):
        message, hint = "the skill has no name, which other hosts require.", f"Add name: {shorten(proper)}"
    elif name != proper:
        message = f'the name "{shorten(name)}" is not lowercase letters and digits, joined by single hyphens.'
        hint = f'Name the skill and its folder "{shorten(proper)}".'
    elif name != folder:
        message = f'the skill is named "{shorten(name)}", and its folder "{folder}".'
        hint = "Make the two the same, as other hosts require."
    else:
        return
    yield file.finding("warning", "spec_name", message, hint, file.line_of_key("name"))


def _lengths(file: SkillFile) -> Iterator[Diagnostic]:
    for key, longest in _LONGEST.items():
        value = file.skill.tool.meta.get(key)
        if isinstance(value, str) and len(value) > longest:
            message = f'"{key}" has {len(value):,} characters, and other hosts allow {longest:,}.'
            hint = "Shorten it. Details belong in the body."
            yield file.finding("warning", "spec_length", message, hint, file.line_of_key(key))


def _keys(file: SkillFile) -> Iterator[Diagnostic]:
    meta, known = file.skill.tool.meta, (*_IN_THE_SPECIFICATION, *_OURS)
    extra = [key for key in meta if key not in _IN_THE_SPECIFICATION]
    for key in extra:
        meant = [] if key in known else get_close_matches(key[:50].lower().replace("_", "-"), known, 1, _NEAR)
        if meant and meant[0] not in meta:
            message, hint = f'the key "{shorten(key)}" has no effect.', f'Did you mean "{meant[0]}"?'
            yield file.finding("warning", "skill_misspelt_key", message, hint, file.line_of_key(key))
    if extra:
        message = f"the specification does not have {some(extra)}, and a strict host refuses other keys."
        hint = "Nothing is wrong here. To publish the skill for such a host, do without them."
        yield file.finding("info", "spec_extra_key", message, hint, file.line_of_key(extra[0]))
