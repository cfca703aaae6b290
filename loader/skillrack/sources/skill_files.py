"""The built-in `read_skill_file`, which reads the files of local skills and of servers' skills alike."""

import base64
import posixpath
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import PurePath
from urllib.parse import quote

from skillrack.types.binding import Invocation, ToolBinding
from skillrack.types.errors import ToolError
from skillrack.types.names import Identity
from skillrack.types.result import Result
from skillrack.types.text import shorten
from skillrack.types.tool import builtin_tool

SKILL_FILE = "SKILL.md"
READER = Identity("builtin", "", "read_skill_file")
FILE_PARAMETERS = {
    "skill": {"type": "string", "description": "The skill's name."},
    "path": {"type": "string", "description": "Relative to the skill's folder."},
}

_IMAGES = {".png": "image/png", ".jpg": "image/jpeg", ".jpeg": "image/jpeg", ".gif": "image/gif", ".webp": "image/webp"}

_ReadLocal = Callable[[Invocation], Awaitable[Result]]


def reader(read_local: _ReadLocal | None = None) -> ToolBinding:
    """Return the built-in. `read_local` runs the calls that do not name a server's skill."""
    description = "Read a file that comes with a skill, such as a reference or a template."
    tool = builtin_tool(READER.name, description, FILE_PARAMETERS, [*FILE_PARAMETERS], readOnlyHint=True)
    # Where only servers' skills need it, a function of the host's may already have its name.
    return ToolBinding(tool, partial(_run, read_local), is_meta_tool=True, yields_name=read_local is None)


def no_such_skill(name: str) -> ToolError:
    """Return the error for a skill that does not exist for the caller."""
    return ToolError("not_found", f"There is no skill {shorten(name)!r}.", hint="Use the name of a listed skill.")


def text_or_media(raw: bytes, path: str, uri: str) -> Result | str:
    """Return a file's text, or the result for an image or another binary file."""
    if mime_type := _IMAGES.get(PurePath(path).suffix.lower()):
        from mcp_types import ImageContent

        return Result([ImageContent(data=base64.b64encode(raw).decode(), mime_type=mime_type)])
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        import mimetypes

        from mcp_types import BlobResourceContents, EmbeddedResource

        blob = base64.b64encode(raw).decode()
        contents = BlobResourceContents(uri=uri, blob=blob, mime_type=mimetypes.guess_type(path)[0])
        return Result([EmbeddedResource(resource=contents)])


async def _run(read_local: _ReadLocal | None, invocation: Invocation) -> Result:
    view = invocation.view
    name = invocation.arguments["skill"]
    skill = view.binding_of(name) or view.as_user().binding_of(name)
    if skill is None or skill.remote_files is None:
        if read_local is None:
            raise no_such_skill(name)
        return await read_local(invocation)
    if not (view.has(skill.identity) or await view.was_invoked(skill.identity)):
        raise no_such_skill(name)
    path = posixpath.normpath(invocation.arguments["path"])
    if path == SKILL_FILE:
        raise ToolError("denied", "SKILL.md is not one of the bundled files.", hint="Call the skill itself.")
    raw = await skill.remote_files.read(invocation, path)
    content = text_or_media(raw, path, f"skill://{name}/{quote(path)}")
    return Result(content) if isinstance(content, str) else content
