"""The built-ins that reach a skill's files: regular files inside a skill that the caller sees, and no dotfiles."""

import base64
import os
from pathlib import Path
from typing import Protocol

from skillrack.runtime.files import read_bounded
from skillrack.sandbox.sandbox import Sandbox
from skillrack.sources.skills.skill import Skill
from skillrack.sources.skills.tree import is_inside
from skillrack.types import limits
from skillrack.types.binding import Invocation, ToolBinding
from skillrack.types.errors import ToolError
from skillrack.types.names import Identity
from skillrack.types.result import Result
from skillrack.types.text import shorten
from skillrack.types.tool import builtin_tool

_SKILL = {"type": "string", "description": "The skill's name."}
_PATH = {"type": "string", "description": "Relative to the skill's folder."}
_LONGEST_PATH = 4096
_IMAGES = {".png": "image/png", ".jpg": "image/jpeg", ".jpeg": "image/jpeg", ".gif": "image/gif", ".webp": "image/webp"}
# A skill that came as an archive has often lost its scripts' executable bits.
_INTERPRETERS = {".py": "python3", ".sh": "bash", ".js": "node", ".mjs": "node", ".rb": "ruby", ".pl": "perl"}


class Skills(Protocol):
    def named(self, name: str) -> Skill | None: ...

    def at(self, folder: str) -> Skill | None: ...


def reader(skills: Skills) -> ToolBinding:
    async def run(invocation: Invocation) -> Result:
        return await invocation.in_thread(lambda: _read(_locate(skills, invocation)[1]))

    description = "Read a file that comes with a skill, such as a reference or a template."
    tool = builtin_tool(
        "read_skill_file", description, {"skill": _SKILL, "path": _PATH}, ["skill", "path"], readOnlyHint=True
    )
    return ToolBinding(tool, run, is_meta_tool=True)


def script_runner(skills: Skills, sandbox: Sandbox) -> ToolBinding:
    async def run(invocation: Invocation) -> Result:
        folder, script = await invocation.in_thread(_locate, skills, invocation)
        interpreter = _INTERPRETERS.get(Path(script).suffix)
        argv = [*([interpreter] if interpreter else []), script, *invocation.arguments.get("args", ())]
        return (await sandbox.run(argv, readable=[folder])).as_result()

    description = "Run a script that comes with a skill, in a sandbox whose workspace is the working folder."
    parameters = {"skill": _SKILL, "path": _PATH, "args": {"type": "array", "items": {"type": "string"}, "default": []}}
    return ToolBinding(
        builtin_tool("run_skill_script", description, parameters, ["skill", "path"], destructiveHint=True), run
    )


def is_readable(skill: Skill, path: str) -> bool:
    return _resolve(os.path.realpath(skill.folder), path) is not None


def _resolve(folder: str, path: str) -> str | None:
    if "\0" in path or len(path) > _LONGEST_PATH:
        return None
    real = os.path.realpath(os.path.join(folder, path))
    if not is_inside(real, folder):
        return None
    asked = Path(os.path.relpath(os.path.join(folder, path), folder)).parts
    # Kubernetes links each file into a folder whose name starts with two dots.
    behind = [part for part in Path(real).relative_to(folder).parts if not part.startswith("..")]
    return None if any(part.startswith(".") for part in (*asked, *behind)) else real


def _locate(skills: Skills, invocation: Invocation) -> tuple[str, str]:
    """The skill's real folder and the real file."""
    name, path = invocation.arguments["skill"], invocation.arguments["path"]
    tool = invocation.view.get(name)
    skill = skills.named(tool.original_name if tool and tool.kind == "skill" else name)
    if skill is None or not _is_seen(skill, invocation):
        raise ToolError("not_found", f"There is no skill {shorten(name)!r}.", hint="Use the name of a listed skill.")
    folder = os.path.realpath(skill.folder)
    real = _resolve(folder, path.removeprefix(skill.folder + os.sep))
    hint = "Call the skill to see its files, and give a path relative to its folder."
    if real is None:
        raise ToolError("denied", f"{shorten(path)!r} is outside the skill {name}, or is a dotfile.", hint=hint)
    missing = ToolError("not_found", f"The skill {name} has no file {shorten(path)!r}.", hint=hint)
    if not os.path.isfile(real):
        raise missing
    # A skill inside this one's folder is a skill of its own, and may be hidden from the caller.
    inner = (skills.at(os.path.join(skill.folder, parent)) for parent in Path(real).relative_to(folder).parents[:-1])
    for owner in (skill, *filter(None, inner)):
        if not _is_seen(owner, invocation):
            raise missing
        if real == os.path.realpath(owner.path) and not _is_seen(owner, invocation, without_approval=True):
            raise ToolError("denied", "These instructions need approval.", hint="Call the skill itself.")
    return folder, real


def _is_seen(skill: Skill, invocation: Invocation, *, without_approval: bool = False) -> bool:
    return invocation.view.has(Identity("skill", "", skill.tool.original_name), without_approval=without_approval)


def _read(path: str) -> Result:
    name = os.path.basename(path)
    try:
        raw, _ = read_bounded(path, limits.BUNDLED_FILE_BYTES)
    except OSError as error:
        raise ToolError("execution", f"{name} cannot be read: {error.strerror}.") from None
    if mime_type := _IMAGES.get(Path(path).suffix.lower()):
        from mcp_types import ImageContent

        return Result([ImageContent(data=base64.b64encode(raw).decode(), mime_type=mime_type)])
    try:
        return Result(raw.decode("utf-8-sig"))
    except UnicodeDecodeError:
        import mimetypes

        from mcp_types import BlobResourceContents, EmbeddedResource

        blob = base64.b64encode(raw).decode()
        contents = BlobResourceContents(uri=Path(path).as_uri(), blob=blob, mime_type=mimetypes.guess_type(path)[0])
        return Result([EmbeddedResource(resource=contents)])
