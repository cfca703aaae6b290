"""Where a skill's body and its arguments or files do not agree. A template is only ever parsed here, never compiled."""

import os
import re
from collections.abc import Iterator
from urllib.parse import unquote

from jinja2 import nodes
from markdown_it import MarkdownIt

from skillrack.cli.doctor import some
from skillrack.cli.doctor.skill_file import SkillFile
from skillrack.sources.skills import body
from skillrack.sources.skills.jinja import ENVIRONMENT
from skillrack.types.diagnostic import Diagnostic
from skillrack.types.text import did_you_mean, shorten

_JINJA_GIVES = frozenset({"loop", "caller", "varargs", "kwargs", "self", *ENVIRONMENT.globals})
_SPACED = re.compile(r"\{\{ *([a-z][a-z0-9_]*) *\}\}")
_STATEMENT = re.compile(r"\{%-? *(?:if|for) ")
_LINK = re.compile(r"\]\( *<?([^\s()<>]{1,500})|^ *\[[^\]\n]{1,200}\]: +(\S{1,500})", re.MULTILINE)
# A path of the skill's own: no address, no absolute path, no placeholder, and not a bare word such as "url".
_OWN_PATH = re.compile(r"(?![/~])(?=.*(?:/|\.\w+$))[^:{}$<>*…]+")
_MOST_NAMES = 20
_MARKDOWN = MarkdownIt()


def check(file: SkillFile) -> Iterator[Diagnostic]:
    skill = file.skill
    declared = list(skill.tool.input_schema["properties"]) if skill.tool.meta.get("arguments") is not None else []
    used = {slot.name for slot in skill.slots} | ({body.FREE_TEXT} if skill.appends_free_text else set())
    if skill.is_jinja:
        tree = ENVIRONMENT.parse(skill.text)
        used |= {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
        yield from _template(file, tree)
    else:
        yield from _placeholders(file, declared)
    if unused := [name for name in declared if name not in used]:
        message = f"the body never uses {some(unused)}, so what a caller passes is lost."
        hint = f"Write {{{{{shorten(unused[0])}}}}} where it belongs, or remove the argument."
        yield file.finding("warning", "skill_unused_argument", message, hint, file.line_of_key("arguments"))
    yield from _links(file)


def _template(file: SkillFile, tree: nodes.Template) -> Iterator[Diagnostic]:
    above = file.line_in_body() - 1
    arguments = file.skill.tool.input_schema["properties"]
    # Scopes are not followed: a name that is set or tested anywhere counts as known.
    known = {*_JINJA_GIVES, *arguments, *(macro.name for macro in tree.find_all(nodes.Macro))}
    known |= {node.name for node in tree.find_all(nodes.Name) if node.ctx != "load"}
    for guard in tree.find_all((nodes.Test, nodes.Filter)):
        assert isinstance(guard, nodes.Test | nodes.Filter)
        if guard.name in ("defined", "undefined", "default", "d") and isinstance(guard.node, nodes.Name):
            known.add(guard.node.name)
        elif isinstance(guard, nodes.Test) and guard.name not in ENVIRONMENT.tests:
            message = f'the template uses the test "{guard.name}", which Jinja does not have.'
            hint = did_you_mean(guard.name, ENVIRONMENT.tests) or "Use one of Jinja's own tests."
            yield file.finding("error", "skill_bad_template", message, hint, above + guard.lineno)
    for node in tree.find_all((nodes.Include, nodes.Extends, nodes.Import, nodes.FromImport)):
        message, hint = "a template cannot include or import another file.", "Link to the file, or paste it in."
        yield file.finding("error", "skill_bad_template", message, hint, above + node.lineno)
        return
    unknown = {node.name: node.lineno for node in reversed(list(tree.find_all(nodes.Name))) if node.name not in known}
    for name, line in sorted(unknown.items())[:_MOST_NAMES]:
        message = f'the template reads "{shorten(name)}", which is no argument, so a call that reaches it fails.'
        hint = did_you_mean(name, arguments) or "Declare it under arguments:."
        yield file.finding("error", "skill_unknown_name", message, hint, above + line)


def _placeholders(file: SkillFile, declared: list[str]) -> Iterator[Diagnostic]:
    """Braces that look as if they were meant to be filled in, and come out as written."""
    skill, meta = file.skill, file.skill.tool.meta
    if did_you_mean(str(meta.get("template", "")), ["jinja"]) or (declared and _STATEMENT.search(skill.text)):
        message, line = (
            "the body is not rendered as Jinja.",
            file.line_of_key("template" if "template" in meta else "arguments"),
        )
        yield file.finding("warning", "skill_not_jinja", message, "If it is meant to be, add template: jinja.", line)
        return
    if "{{" not in skill.text:
        return
    tight = _SPACED.sub(r"{{\1}}", skill.text)
    left = {slot.name: slot.start for slot in reversed(body.undeclared_slots(tight))}
    for name in sorted(left.keys() - skill.tool.input_schema["properties"].keys())[:_MOST_NAMES]:
        line = file.line_in_body() + tight.count("\n", 0, left[name])
        message = f'"{shorten(name)}" in braces is no argument, and comes out as written.'
        if meta.get("arguments") is not None:
            hint = did_you_mean(name, declared) or "If it is meant as one, declare it under arguments:."
            yield file.finding("warning", "skill_unknown_name", message, hint, line)
        else:
            hint = f"If it is meant as one, write it without spaces: {{{{{shorten(name)}}}}}."
            yield file.finding("info", "skill_unknown_name", message, hint, line)


def _links(file: SkillFile) -> Iterator[Diagnostic]:
    text, folder = file.skill.text, file.skill.folder
    # The parser is slow, so it is only asked whether a link that looks broken really is one, and not code.
    if not any(_missing(folder, inline or defined) for inline, defined in _LINK.findall(text)):
        return
    lines: dict[str, int] = {}
    for block in _MARKDOWN.parse(text):
        for token in block.children or ():
            if path := _missing(folder, str(token.attrGet("href") or token.attrGet("src") or "")):
                lines.setdefault(path, block.map[0] if block.map else 0)
    if lines:
        message, line = f"the body links to {some(lines)}, which the skill lacks.", min(lines.values())
        hint = "Add the file, or mend the link. Paths start at the skill's folder."
        yield file.finding("warning", "skill_missing_file", message, hint, file.line_in_body() + line)


def _missing(folder: str, target: str) -> str | None:
    path = unquote(re.split(r"[#?]", target)[0])
    path = path.removeprefix(f"{body.FOLDER}/").removeprefix("{baseDir}/")
    return path if _OWN_PATH.fullmatch(path) and not os.path.exists(os.path.join(folder, path)) else None
