"""What a call to a skill returns: its instructions with the arguments filled in, and a list of its files."""

import logging
import os
import posixpath
import re
from collections.abc import Sequence

from skillrack.model.binding import ToolLookup
from skillrack.model.result import Result
from skillrack.model.tool import SCRIPT_RUNNER
from skillrack.model.words import FREE_TEXT, appended_text, join_words, split_words
from skillrack.sources.skill_files import READER
from skillrack.sources.skills import body
from skillrack.sources.skills.interpreters import INTERPRETERS
from skillrack.sources.skills.skill import Skill
from skillrack.support import limits
from skillrack.support.errors import ToolError
from skillrack.support.jsondata import JsonObject
from skillrack.support.loop import LoopRunner
from skillrack.support.text import remove_tag_characters
from skillrack.support.workers import WorkerPool

log = logging.getLogger("skillrack")

MAX_LISTED_FILES = 100
# Scripts read these files, and a model has no use for dozens of their names.
_SCHEMA_SUFFIXES = (".xsd", ".dtd", ".rng")
_MAX_LISTED_SCHEMAS = 5

_NO_SANDBOX = "\nThere is no sandbox, so these scripts cannot be run."
_SANDBOX_ADVICE = (
    'To run its scripts, pass Registry(sandbox=Sandbox(DIR)) or --sandbox DIR, or set "sandbox" in a config.'
)
# With a number after it, this replaces a slot while Jinja renders. It is random, so no argument can contain it.
_MARKER = f"slot{os.urandom(12).hex()}"


def create_renderer(runner: LoopRunner) -> WorkerPool:
    """Return the processes that render Jinja."""
    module = "skillrack.sources.skills.jinja"
    return WorkerPool(runner, module, "render", seconds=limits.RENDER_SECONDS, memory=limits.RENDER_MEMORY)


async def fill(skill: Skill, arguments: JsonObject, renderer: WorkerPool) -> str:
    """Return the instructions of `skill` for `arguments`. Raises ToolError if rendering fails or is past a limit."""
    properties = skill.tool.input_schema["properties"]
    values = {name: schema["default"] for name, schema in properties.items() if "default" in schema} | arguments
    words, unplaced = _words(skill, values.get(FREE_TEXT) or "")
    variables = skill.plugin.variables if skill.plugin else {}
    slot_values = values | words | {f"${{{name}}}": value for name, value in variables.items()}
    if skill.folder:
        slot_values[body.FOLDER] = skill.folder
    if skill.is_jinja:
        text = await _render(skill, values, slot_values, renderer)
    else:
        text = body.fill(skill.text, skill.slots, slot_values)
    return f"{text}\n\n{appended_text(unplaced)}" if skill.appends_free_text and unplaced else text


def result(text: str, skill: Skill, view: ToolLookup, files: Sequence[str], *, has_sandbox: bool) -> Result:
    """Return `text`, followed by the first of the skill's `files`, and by the tools of `view` that read or run them."""
    name = view.name_of(skill.identity) or skill.tool.name
    reader = view.name_of(READER)
    # A model is not shown a user-only skill, so it does not know the name.
    if reader and "model" in skill.hidden_from:
        reader += f'(skill="{name}")'
    parts = [text]
    if skill.plugin and (b"../" in skill.content or any(slot.name == body.PLUGIN_ROOT for slot in skill.slots)):
        how = f" Read its shared files with {reader}." if reader else ""
        parts.append(f"\nThis plugin's folder is {skill.plugin.folder}.{how}")
    if files:
        listing = "".join(f"\n- {path}" for path in _without_schemas(files[:MAX_LISTED_FILES]))
        if len(files) > MAX_LISTED_FILES:
            listing += f"\n(Only the first {MAX_LISTED_FILES} are listed.)"
        heading = f"Read its files with {reader}" if reader else "Its files are"
        parts.append(f"\nThis skill's folder is {skill.folder}. {heading}:{listing}")
    has_scripts = any(os.path.splitext(path)[1] in INTERPRETERS for path in files)
    if has_scripts and (runner := view.name_of(SCRIPT_RUNNER)):
        parts.append(
            f'\nRun its scripts with {runner}(skill="{name}", path=..., args=[...]). The working folder is the '
            "sandbox's workspace, so a command needs a script's full path."
        )
    elif has_scripts and not has_sandbox:
        parts.append(_NO_SANDBOX)
        log.info("%s: %s", name, _SANDBOX_ADVICE)
    return Result(parts)


def _without_schemas(files: Sequence[str]) -> Sequence[str]:
    schemas = [path for path in files if path.endswith(_SCHEMA_SUFFIXES)]
    if len(schemas) <= _MAX_LISTED_SCHEMAS:
        return files
    summary = f"{posixpath.commonpath(schemas) or '.'}/ ({len(schemas)} schema files)"
    return [*(path for path in files if path not in schemas), summary]


def _words(skill: Skill, free_text: object) -> tuple[dict[str, str], str]:
    """Return the value of each `$ARGUMENTS[n]` in the body, and the free text without those words."""
    names = {slot.name for slot in skill.slots if slot.name.startswith(body.WORD_PREFIX)}
    if not names:
        return {}, str(free_text)
    first_words, rest = split_words(str(free_text))
    words = {f"{body.WORD_PREFIX}{index}]": word for index, word in enumerate(first_words)}
    placed = {name: words.pop(name).text for name in names if name in words}
    return placed, join_words(words.values(), rest)


async def _render(skill: Skill, values: JsonObject, slot_values: JsonObject, renderer: WorkerPool) -> str:
    template = skill.text
    written = {slot.name: template[slot.start : slot.end] for slot in skill.slots}
    markers = {name: f"{_MARKER}{number}n" for number, name in enumerate(written)}
    source = body.fill(template, skill.slots, markers)
    absent = [name for name in skill.tool.input_schema["properties"] if name not in values]
    answer = await renderer.run(skill.path, source=source, values=values, absent=absent)
    if "error" in answer:
        message = f"The template of {skill.tool.name} could not be rendered: {answer['error']}."
        raise ToolError("execution", message, developer_hint=f"Fix the template in {skill.path}.")
    # A template can produce tag characters from escapes, with none in its source.
    text = remove_tag_characters(answer["text"])
    slots = [body.Slot(*match.span(), match[0]) for match in re.finditer(rf"{_MARKER}\d+n", text)]
    marker_values = {marker: slot_values.get(name, written[name]) for name, marker in markers.items()}
    return body.fill(text, slots, marker_values).strip()
