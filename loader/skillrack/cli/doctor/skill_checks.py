"""Checks each skill against the Agent Skills specification, and its body against its arguments and files.

A skill that works here may be refused by a stricter client. A template is only parsed here, never compiled.
"""

import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from urllib.parse import unquote

import yaml
from jinja2 import nodes
from markdown_it import MarkdownIt

from skillrack.cli import lookup
from skillrack.cli.doctor import quote_names
from skillrack.model.words import FREE_TEXT
from skillrack.sources.skills import body, invisible
from skillrack.sources.skills.jinja import ENVIRONMENT
from skillrack.sources.skills.skill import Skill
from skillrack.support import limits
from skillrack.support.errors import Diagnostic, Severity
from skillrack.support.files import read_bounded
from skillrack.support.text import did_you_mean, remove_tag_characters, shorten
from skillrack.view import View, scope_of

_SPEC_KEYS = ("name", "description", "license", "compatibility", "metadata", "allowed-tools")
_INVOCATION_KEYS = ("arguments", "argument-hint", "template", "disable-model-invocation", "user-invocable")
_KNOWN_KEYS = (*_SPEC_KEYS, *_INVOCATION_KEYS, "title", "version")
_MAX_LENGTHS = {"name": 64, "description": 1024, "compatibility": 500}
# Matches a typo of a letter or two, but not "argument-hints" for "arguments".
_TYPO_SIMILARITY = 0.85
_BOUNDARY = re.compile(r"^-{3,}[ \t]*$", re.MULTILINE)
_JINJA_BUILTINS = frozenset({"loop", "caller", "varargs", "kwargs", "self", *ENVIRONMENT.globals})
_SPACED = re.compile(r"\{\{ *([a-z][a-z0-9_]*) *\}\}")
_STATEMENT = re.compile(r"\{%-? *(?:if|for) ")
# The path of a bundled file: not a URL, an absolute path, a placeholder or a bare word such as "url".
_BUNDLED_PATH = re.compile(r"(?![/~])(?=.*(?:/|\.\w+$))[^:{}$<>*…]+")
_MAX_NAMES = 20
_MARKDOWN = MarkdownIt()
_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class _SkillFile:
    """A loaded skill, and the text of its file."""

    skill: Skill
    text: str
    """With its byte order mark, if it has one, and like `skill.text` without tag characters."""

    @cached_property
    def head(self) -> str:
        """Everything before the body."""
        return self.text[: self.text.rfind(self.skill.text)] if self.skill.text else self.text

    def line_of_key(self, key: str) -> int | None:
        """Return the line of a top-level key of the frontmatter, or None if it is not there."""
        found = re.search(rf"""^["']?{re.escape(key)}["']?\s*:""", self.head, re.MULTILINE)
        return self.head.count("\n", 0, found.start()) + 1 if found else None

    @property
    def body_line(self) -> int:
        """The line on which the body starts."""
        return self.head.count("\n") + 1

    def diagnostic(self, severity: Severity, code: str, message: str, hint: str, line: int | None) -> Diagnostic:
        """Return a diagnostic about this file."""
        return Diagnostic(severity, code, self.skill.path, message, hint, line)


def check(view: View) -> Iterator[Diagnostic]:
    """Yield the problems of every skill, including the overridden ones."""
    for entry in scope_of(view).snapshot.ordered:
        if list_files := entry.binding.skill.list_files:
            # SKILL.md is checked when it is loaded.
            yield from invisible.check_files(path for name, path in list_files().items() if name != "SKILL.md")
    for skill in (skill for root in lookup.skill_roots(view) for skill in root.skills.values()):
        # The file may be gone, and a template can be just shallow enough to load, but too deep to traverse here.
        with suppress(OSError, RecursionError):
            text = read_bounded(skill.path, limits.SKILL_BYTES)[0].decode(errors="replace")
            file = _SkillFile(skill, re.sub(r"\r\n?", "\n", remove_tag_characters(text)))
            for check_part in () if skill.is_command else (_check_format, _check_yaml, _check_name, _check_keys):
                yield from check_part(file)
            yield from _check_body(file)


def _check_format(file: _SkillFile) -> Iterator[Diagnostic]:
    if (name := os.path.basename(file.skill.path)) != "SKILL.md":
        message = f"the file is named {name}, and other clients look for SKILL.md."
        yield file.diagnostic("warning", "spec_file", message, "Rename it.", None)
    if not file.text.startswith("---"):
        what = "a byte order mark" if file.text[:1] == "\ufeff" else "whitespace"
        message = f"{what} comes before the first ---, so other clients find no frontmatter."
        yield file.diagnostic("warning", "spec_file", message, "Remove it, and save as plain UTF-8.", 1)


def _check_yaml(file: _SkillFile) -> Iterator[Diagnostic]:
    opening = file.head.find("---")
    header = "".join(_BOUNDARY.split(file.head[opening:])[1:2])
    first_line = file.head.count("\n", 0, opening) + 1
    if problem := _yaml_problem(header):
        reason, offset = problem
        message = f"other clients read the frontmatter as strict YAML: {reason}."
        hint = "Put the value in double quotes, and write each key once."
        yield file.diagnostic("warning", "spec_yaml", message, hint, first_line + offset)
        return
    inline = (event.start_mark for event in yaml.parse(header, _YAML_LOADER) if getattr(event, "flow_style", False))
    if mark := next(inline, None):
        message = "a list or mapping is written inline. It works here, but the Agent Skills validator refuses it."
        yield file.diagnostic("info", "spec_yaml", message, "Put each item on its own line.", first_line + mark.line)


def _yaml_problem(header: str) -> tuple[str, int] | None:
    """Why a strict YAML parser would reject or misread a header that ours accepts, and on which line."""
    try:
        root = yaml.compose(header, _YAML_LOADER)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        return getattr(error, "problem", None) or "it contains a control character", mark.line if mark else 0
    seen = set()
    lines = header.splitlines()
    for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
        name = str(key.value)
        end = value.end_mark
        if name in seen:
            return f'"{shorten(name)}" is a duplicate key', key.start_mark.line
        seen.add(name)
        if name in _MAX_LENGTHS and not isinstance(value, yaml.ScalarNode):
            return f'"{name}" is a list or a mapping, and not text', key.start_mark.line
        if name == "description" and not value.style and re.match(r" +#\S", lines[end.line][end.column :]):
            return "the description is cut off at the #", end.line
    return None


def _check_name(file: _SkillFile) -> Iterator[Diagnostic]:
    skill = file.skill
    prefix = f"{skill.plugin.name}__" if skill.plugin else ""
    name = unicodedata.normalize("NFKC", skill.tool.original_name.removeprefix(prefix))
    folder = unicodedata.normalize("NFKC", os.path.basename(skill.folder))
    valid_name = "-".join(re.findall(r"[^\W_]+", name.lower())) or "my-skill"
    if skill.tool.meta.get("name") in (None, ""):
        message = "the skill has no name, which other clients require."
        hint = f"Add name: {shorten(valid_name)}"
    elif name != valid_name:
        message = f'the name "{shorten(name)}" is not lowercase letters and digits, joined by single hyphens.'
        hint = f'Name the skill and its folder "{shorten(valid_name)}".'
    elif name != folder:
        message = f'the skill is named "{shorten(name)}", but its folder is named "{folder}".'
        hint = "Make the two the same, as other clients require."
    else:
        return
    yield file.diagnostic("warning", "spec_name", message, hint, file.line_of_key("name"))


def _check_keys(file: _SkillFile) -> Iterator[Diagnostic]:
    meta = file.skill.tool.meta
    for key, max_length in _MAX_LENGTHS.items():
        if isinstance(value := meta.get(key), str) and len(value) > max_length:
            message = f'"{key}" has {len(value):,} characters, and other clients allow {max_length:,}.'
            hint = "Shorten it. Details belong in the body."
            yield file.diagnostic("warning", "spec_length", message, hint, file.line_of_key(key))
    extra = [key for key in meta if key not in _SPEC_KEYS]
    for key in extra:
        meant = get_close_matches(key[:50].lower().replace("_", "-"), _KNOWN_KEYS, 1, _TYPO_SIMILARITY)
        if meant and meant[0] not in meta:
            message = f'the key "{shorten(key)}" has no effect.'
            hint = f'Did you mean "{meant[0]}"?'
            yield file.diagnostic("warning", "skill_misspelt_key", message, hint, file.line_of_key(key))
    if extra:
        message = f"the Agent Skills specification lacks {quote_names(extra)}, and strict clients refuse other keys."
        hint = "The skill works here. To publish it for such a client, remove these keys."
        yield file.diagnostic("info", "spec_extra_key", message, hint, file.line_of_key(extra[0]))


def _check_body(file: _SkillFile) -> Iterator[Diagnostic]:
    """Yield the problems with a skill's placeholders, template and links."""
    skill = file.skill
    declared = list(skill.tool.input_schema["properties"]) if skill.tool.meta.get("arguments") is not None else []
    used = {slot.name for slot in skill.slots} | ({FREE_TEXT} if skill.appends_free_text else set())
    if skill.is_jinja:
        tree = ENVIRONMENT.parse(skill.text)
        used |= {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
        yield from _check_template(file, tree)
    else:
        yield from _check_placeholders(file, declared)
    if unused := [name for name in declared if name not in used]:
        message = f"the body never uses {quote_names(unused)}, so what a caller passes is lost."
        hint = f"Write {{{{{shorten(unused[0])}}}}} where it belongs, or remove the argument."
        yield file.diagnostic("warning", "skill_unused_argument", message, hint, file.line_of_key("arguments"))
    yield from _check_links(file)


def _check_template(file: _SkillFile, tree: nodes.Template) -> Iterator[Diagnostic]:
    line_offset = file.body_line - 1
    arguments = file.skill.tool.input_schema["properties"]
    # Scopes are not followed: a name that is set or tested anywhere counts as known.
    known = {*_JINJA_BUILTINS, *arguments, *(macro.name for macro in tree.find_all(nodes.Macro))}
    known |= {node.name for node in tree.find_all(nodes.Name) if node.ctx != "load"}
    for guard in tree.find_all((nodes.Test, nodes.Filter)):
        assert isinstance(guard, nodes.Test | nodes.Filter)
        if guard.name in ("defined", "undefined", "default", "d") and isinstance(guard.node, nodes.Name):
            known.add(guard.node.name)
        elif isinstance(guard, nodes.Test) and guard.name not in ENVIRONMENT.tests:
            message = f'the template uses the test "{guard.name}", which Jinja does not have.'
            hint = did_you_mean(guard.name, ENVIRONMENT.tests) or "Use one of Jinja's own tests."
            yield file.diagnostic("error", "skill_bad_template", message, hint, line_offset + guard.lineno)
    for node in tree.find_all((nodes.Include, nodes.Extends, nodes.Import, nodes.FromImport)):
        message = "a template cannot include or import another file."
        hint = "Link to the file, or paste it in."
        yield file.diagnostic("error", "skill_bad_template", message, hint, line_offset + node.lineno)
        return
    unknown = {node.name: node.lineno for node in reversed(list(tree.find_all(nodes.Name))) if node.name not in known}
    for name, line in sorted(unknown.items())[:_MAX_NAMES]:
        message = f'the template reads "{shorten(name)}", which is not an argument, so a call that reaches it fails.'
        hint = did_you_mean(name, arguments) or "Declare it under arguments:."
        yield file.diagnostic("error", "skill_unknown_name", message, hint, line_offset + line)


def _check_placeholders(file: _SkillFile, declared: list[str]) -> Iterator[Diagnostic]:
    """Find braces that look like placeholders but are not replaced."""
    skill = file.skill
    meta = skill.tool.meta
    if did_you_mean(str(meta.get("template", "")), ["jinja"]) or (declared and _STATEMENT.search(skill.text)):
        message = "the body is not rendered as Jinja."
        line = file.line_of_key("template" if "template" in meta else "arguments")
        yield file.diagnostic("warning", "skill_not_jinja", message, "If it is meant to be, add template: jinja.", line)
        return
    unspaced = _SPACED.sub(r"{{\1}}", skill.text)
    unfilled = {slot.name: slot.start for slot in reversed(body.undeclared_slots(unspaced))}
    for name in sorted(unfilled.keys() - skill.tool.input_schema["properties"].keys())[:_MAX_NAMES]:
        line = file.body_line + unspaced.count("\n", 0, unfilled[name])
        message = f'"{shorten(name)}" in braces is not an argument, so it is not replaced.'
        if meta.get("arguments") is not None:
            hint = did_you_mean(name, declared) or "If it is meant as one, declare it under arguments:."
            yield file.diagnostic("warning", "skill_unknown_name", message, hint, line)
        else:
            hint = f"If it is meant as one, write it without spaces: {{{{{shorten(name)}}}}}."
            yield file.diagnostic("info", "skill_unknown_name", message, hint, line)


def _check_links(file: _SkillFile) -> Iterator[Diagnostic]:
    folder = os.path.dirname(file.skill.path)
    lines: dict[str, int] = {}
    for block in _MARKDOWN.parse(file.skill.text if "]" in file.skill.text else ""):
        for token in block.children or ():
            if path := _missing_path(folder, str(token.attrGet("href") or token.attrGet("src") or "")):
                lines.setdefault(path, block.map[0] if block.map else 0)
    if lines:
        message = f"the body links to {quote_names(lines)}, which the skill does not have."
        hint = "Add the file, or fix the link. Paths start at the skill's folder."
        yield file.diagnostic("warning", "skill_missing_file", message, hint, file.body_line + min(lines.values()))


def _missing_path(folder: str, target: str) -> str | None:
    path = unquote(re.split(r"[#?]", target)[0])
    path = path.removeprefix(f"{body.FOLDER}/").removeprefix("{baseDir}/")
    return path if _BUNDLED_PATH.fullmatch(path) and not os.path.exists(os.path.join(folder, path)) else None
