"""What a call to a skill returns: its instructions with the arguments filled in, and a list of its files."""

import os
import re
from collections.abc import Sequence

from skillrack.sources.skills import body
from skillrack.sources.skills.renderer import Renderer, RenderError
from skillrack.sources.skills.skill import Skill
from skillrack.types import limits
from skillrack.types.errors import ToolError
from skillrack.types.invisible import remove_tag_characters
from skillrack.types.jsondata import JsonObject
from skillrack.types.result import Result

MAX_LISTED_FILES = 100

# These replace the slots while Jinja renders. They are random, so no argument can contain them.
_MARKER = f"slot{os.urandom(12).hex()}"
_FOLDER_MARKER = f"{_MARKER}0"
_FREE_TEXT_MARKER = f"{_MARKER}1"


async def fill(skill: Skill, arguments: JsonObject, renderer: Renderer) -> str:
    """Return the instructions of `skill` for `arguments`. Raises ToolError if rendering fails or is past a limit."""
    properties = skill.tool.input_schema["properties"]
    values = {name: schema["default"] for name, schema in properties.items() if "default" in schema} | arguments
    if skill.is_jinja:
        text = await _render(skill, values, renderer)
    else:
        text = body.fill(skill.text, skill.slots, values | {body.FOLDER: skill.folder})
    if skill.appends_free_text and values.get(body.FREE_TEXT):
        text += f"\n\nARGUMENTS: {values[body.FREE_TEXT]}"
    return text


def result(text: str, folder: str, files: Sequence[str]) -> Result:
    """Return `text`, followed by the skill's `folder` and the first of its `files` if it has any."""
    if not files:
        return Result(text)
    listing = "".join(f"\n- {path}" for path in files[:MAX_LISTED_FILES])
    if len(files) > MAX_LISTED_FILES:
        listing += f"\n(Only the first {MAX_LISTED_FILES} are listed.)"
    return Result((text, f"\nThis skill's folder is {folder}. Read its files with read_skill_file:{listing}"))


async def _render(skill: Skill, values: JsonObject, renderer: Renderer) -> str:
    source = body.fill(skill.text, skill.slots, {body.FOLDER: _FOLDER_MARKER, body.FREE_TEXT: _FREE_TEXT_MARKER})
    absent = [name for name in skill.tool.input_schema["properties"] if name not in values]
    try:
        # A template can produce tag characters from escapes, with none in its source.
        text = remove_tag_characters(await renderer.render(source, values, absent))
    except RenderError as error:
        message = f"The template of {skill.tool.name} could not be rendered: {error}."
        raise ToolError("execution", message, hint=f"Its author must fix {skill.path}.") from None
    slots = [body.Slot(*match.span(), match[0]) for match in re.finditer(f"{_MARKER}[01]", text)]
    slot_values = {_FOLDER_MARKER: skill.folder, _FREE_TEXT_MARKER: values.get(body.FREE_TEXT, "$ARGUMENTS")}
    return body.fill(text, slots, slot_values, limits.RENDER_BYTES).strip()
