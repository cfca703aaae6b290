"""The built-in `read_skill_file`, which reads the files of local skills and of servers' skills alike."""

import base64
import posixpath
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any, Protocol
from urllib.parse import quote

from skillrack.model.binding import BuiltinPart, Caller, Invocation, Invoker, ToolArguments, ToolBinding, ToolLookup
from skillrack.model.context import Context, user_key
from skillrack.model.result import Result
from skillrack.model.tool import Identity, builtin_tool
from skillrack.support import jsondata, limits
from skillrack.support.errors import ToolError
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import shorten

SKILL_FILE = "SKILL.md"
READER = Identity("builtin", "", "read_skill_file")
FILE_PARAMETERS = {
    "skill": {"type": "string", "description": "The skill's name."},
    "path": {"type": "string", "description": "Relative to the skill's folder."},
}

_IMAGES = {".png": "image/png", ".jpg": "image/jpeg", ".jpeg": "image/jpeg", ".gif": "image/gif", ".webp": "image/webp"}

_INVOCATION_SECONDS = 24 * 3600
_INVOCATION_FORMAT = 1


class FileArguments(ToolArguments):
    """The arguments of a call that names a file of a skill.

    Args:
        sent: The arguments as JSON.
        values: The arguments that the binding's `run` takes.
        skills: The listed name of the skill that owns the file, followed by its other names.
        paths: The file's path in that skill, followed by its other paths.
    """

    def __init__(self, sent: JsonObject, values: dict[str, Any], skills: list[str], paths: list[str]) -> None:
        super().__init__(sent, values)
        self._skills = skills
        self._paths = paths

    def canonical(self) -> JsonObject:
        return self.sent | {"skill": self._skills[0], "path": self._paths[0]}

    def other_spellings(self) -> list[JsonObject]:
        # A restricting rule matches a list if it matches any item.
        return [self.sent, self.sent | {"skill": self._skills, "path": self._paths}]


class LocalReader(Protocol):
    """Handles the calls of `read_skill_file` that do not name a server's skill."""

    async def convert_arguments(self, arguments: JsonObject, caller: Caller) -> ToolArguments: ...

    async def run(self, invocation: Invocation) -> Result: ...


def reader(local: LocalReader | None = None) -> ToolBinding:
    """Return the built-in."""
    description = "Read a file that comes with a skill, such as a reference or a template."
    return ToolBinding(
        builtin_tool(READER.name, description, FILE_PARAMETERS, [*FILE_PARAMETERS], readOnlyHint=True),
        partial(_run, local),
        convert_arguments=partial(_convert_arguments, local),
        # Where only servers' skills need it, one of the host's functions may already have its name.
        yields_name=local is None,
        builtin=BuiltinPart(is_meta_tool=True),
    )


def names_of(view: ToolLookup, skill: Identity) -> list[str]:
    """Return the name under which a skill is listed, and then those from which that name was made."""
    listed = view.name_of(skill) or view.as_user().name_of(skill) or skill.preferred_name
    return [listed, skill.preferred_name, skill.qualified_name, skill.unsanitized_name]


def no_such_skill(name: str) -> ToolError:
    """Return the error for a skill that does not exist for the caller."""
    return ToolError("not_found", f"There is no skill {shorten(name)!r}.", hint="Use the name of a listed skill.")


def is_media(path: str) -> bool:
    """Whether a file of this name is an image or a PDF."""
    return PurePath(path).suffix.lower() in (*_IMAGES, ".pdf")


def text_or_media(raw: bytes, path: str, uri: str) -> Result | str:
    """Return a file's text, or the result for an image or another binary file."""
    if mime_type := _IMAGES.get(PurePath(path).suffix.lower()):
        from mcp_types import ImageContent

        return Result([ImageContent(data=base64.b64encode(raw).decode(), mime_type=mime_type)])
    # Some PDFs are valid UTF-8.
    if not raw.startswith(b"%PDF-"):
        with suppress(UnicodeDecodeError):
            return raw.decode("utf-8-sig")
    import mimetypes

    from mcp_types import BlobResourceContents, EmbeddedResource

    blob = base64.b64encode(raw).decode()
    contents = BlobResourceContents(uri=uri, blob=blob, mime_type=mimetypes.guess_type(path)[0])
    return Result([EmbeddedResource(resource=contents)])


async def _convert_arguments(local: LocalReader | None, arguments: JsonObject, caller: Caller) -> ToolArguments:
    view = caller.view
    name = arguments["skill"]
    skill = view.binding_of(name) or view.as_user().binding_of(name)
    if skill is None or skill.skill.remote_files is None:
        if local is None:
            raise no_such_skill(name)
        return await local.convert_arguments(arguments, caller)
    skill, path = _remote_owner(view, skill, posixpath.normpath(arguments["path"]))
    if not await may_read_files(caller, skill.identity):
        raise no_such_skill(name)
    names = names_of(view, skill.identity)
    return FileArguments(arguments, {**arguments, "remote": (skill, names[0], path)}, names, [path])


def _remote_owner(view: ToolLookup, skill: ToolBinding, path: str) -> tuple[ToolBinding, str]:
    """Return the innermost listed skill that has the file at `path` of a server's skill, and the file's path in it."""
    uri = _remote_uri(skill, path)
    parts = path.split("/", limits.FOLDER_DEPTH) if uri else []
    top = _remote_uri(skill, SKILL_FILE).removeprefix("skill://").removesuffix(SKILL_FILE)
    for depth in reversed(range(1, len(parts))):
        inner_path = "/".join(parts[depth:])
        # A server's skill has the name of its folder, or the folder's whole path if that name is not unique.
        for name in (parts[depth - 1], top + "/".join(parts[:depth])):
            listed = names_of(view, skill.identity._replace(name=name))[0]
            inner = view.binding_of(listed) or view.as_user().binding_of(listed)
            if inner and inner.tool.server == skill.tool.server and _remote_uri(inner, inner_path) == uri:
                return inner, inner_path
    return skill, path


def _remote_uri(skill: ToolBinding, path: str) -> str:
    remote = skill.skill.remote_files
    return str(remote.files[path]["uri"]) if remote and path in remote.files else ""


async def _run(local: LocalReader | None, invocation: Invocation) -> Result:
    if local and "remote" not in invocation.arguments:
        return await local.run(invocation)
    skill, name, path = invocation.arguments["remote"]
    if path == SKILL_FILE:
        raise ToolError("denied", "SKILL.md is not one of the bundled files.", hint="Call the skill itself.")
    raw = await skill.skill.remote_files.read(invocation, path)
    content = text_or_media(raw, path, f"skill://{name}/{quote(path)}")
    return Result(content) if isinstance(content, str) else content


async def may_read_files(caller: Caller, skill: Identity) -> bool:
    """Whether the caller has the skill, or its user has invoked it in this thread within the last day."""
    if caller.view.has(skill):
        return True
    if not caller.view.as_user().has(skill):
        return False
    return await caller.store.get(_invocation_key(caller.context, skill)) is not None


async def record_invocation(invocation: Invocation, skill: Identity, hidden_from: frozenset[Invoker]) -> None:
    """Let the model read the files of a skill that only a user can invoke, since its instructions refer to them."""
    if "model" in hidden_from:
        # While the store is down the user still gets the instructions, and only the files are refused.
        with suppress(ToolError):
            await invocation.store.put(_invocation_key(invocation.context, skill), b"1", _INVOCATION_SECONDS)


def _invocation_key(context: Context, skill: Identity) -> str:
    thread = None if context.thread_id is None else str(context.thread_id)
    return jsondata.digest(["invoked_skill", _INVOCATION_FORMAT, skill, *user_key(context), thread])
