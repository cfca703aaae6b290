"""Skills through the Skills extension: each a folder of resources under `skill://<name>/`, with a manifest of digests.

Files are read when they are asked for, and only their digests are kept.
"""

import asyncio
import base64
import logging
import mimetypes
from urllib.parse import unquote

from mcp.extensions.skills.catalog import SkillCatalog
from mcp.extensions.skills.server import Skills
from mcp.extensions.skills.types import (
    MAX_RESOURCES_PER_SKILL,
    MAX_TOTAL_SIZE,
    GetSkillRequestParams,
    GetSkillResult,
    ListSkillsResult,
    Skill,
    is_skill_name,
)
from mcp.server import ServerRequestContext
from mcp.shared.exceptions import MCPError
from mcp_types import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    BlobResourceContents,
    ListResourcesResult,
    ReadResourceRequestParams,
    ReadResourceResult,
    Resource,
    TextResourceContents,
)

from skillrack.runtime.files import read_bounded
from skillrack.runtime.watcher import stamps
from skillrack.serve import prompts
from skillrack.serve.exchange import Exchange
from skillrack.types import limits
from skillrack.types.text import shorten
from skillrack.types.tool import Tool
from skillrack.view import View, scope_of

log = logging.getLogger("skillrack")

_SCHEME = "skill://"
_SKILL_FILE = "SKILL.md"
_MOST_MANIFESTS = 100_000


def extension() -> Skills:
    manifests = _Manifests()

    async def listing(context: ServerRequestContext[Exchange], _: object) -> ListSkillsResult:
        view = context.lifespan_context.view
        found = await asyncio.to_thread(lambda: [manifests.of(view, skill.name) for skill in _skills(view)])
        return ListSkillsResult(skills=list(filter(None, found)))

    async def get(context: ServerRequestContext[Exchange], params: GetSkillRequestParams) -> GetSkillResult:
        skill = await asyncio.to_thread(manifests.of, context.lifespan_context.view, _split(params.uri)[0])
        if skill is None or skill.uri != params.uri:
            raise _unknown(params.uri)
        return GetSkillResult(skill=skill)

    return Skills(list_skills=listing, get_skill=get)


async def resources(context: ServerRequestContext[Exchange], _: object) -> ListResourcesResult:
    """Each skill's SKILL.md. Its other files are named in its manifest."""
    view = context.lifespan_context.view
    served = await asyncio.to_thread(lambda: [skill for skill in _skills(view) if skill_files(view, skill.name)])
    return ListResourcesResult(
        resources=[
            Resource(
                uri=f"{_SCHEME}{skill.name}/{_SKILL_FILE}",
                name=skill.name,
                description=skill.description,
                mime_type="text/markdown",
            )
            for skill in served
        ]
    )


async def read(context: ServerRequestContext[Exchange], params: ReadResourceRequestParams) -> ReadResourceResult:
    return ReadResourceResult(contents=[await asyncio.to_thread(_read, context.lifespan_context.view, params.uri)])


def skill_files(view: View, name: str) -> dict[str, str]:
    """The files of a skill that this view may read unasked: each one's path in the skill, and on disk. Blocks."""
    skill, reader = scope_of(view).find(name), scope_of(view).find("read_skill_file")
    if skill is None or skill.approval_reason or skill.entry.binding.list_files is None:
        return {}
    files = skill.entry.binding.list_files()
    # Reading them this way passes no checkpoint, so any rule on the reader keeps them back.
    is_free = reader and reader.tool.kind == "builtin" and not reader.approval_reason and not reader.overrides
    return files if is_free else {"SKILL.md": files["SKILL.md"]}


def _skills(view: View) -> list[Tool]:
    return [skill for skill in prompts.skills(view.view(compact=False)) if is_skill_name(skill.name)]


def _split(uri: str) -> tuple[str, str]:
    if not uri.startswith(_SCHEME):
        raise _unknown(uri)
    name, _, path = unquote(uri.removeprefix(_SCHEME)).partition("/")
    return name, path


def _unknown(uri: str) -> MCPError:
    return MCPError(INVALID_PARAMS, f"There is no resource {shorten(uri)!r}. Use one that skills/list names.")


def _read(view: View, uri: str) -> TextResourceContents | BlobResourceContents:
    name, path = _split(uri)
    # Only ever looked up, so that no path can lead out of the skill.
    if (real := skill_files(view, name).get(path)) is None:
        raise _unknown(uri)
    try:
        raw, _ = read_bounded(real, limits.BUNDLED_FILE_BYTES)
    except OSError as error:
        raise MCPError(INTERNAL_ERROR, f"{uri} cannot be read: {error.strerror}.") from None
    mime_type = "text/markdown" if path.endswith(".md") else mimetypes.guess_type(path)[0]
    try:
        return TextResourceContents(uri=uri, mime_type=mime_type, text=raw.decode())
    except UnicodeDecodeError:
        return BlobResourceContents(uri=uri, mime_type=mime_type, blob=base64.b64encode(raw).decode())


class _Manifests:
    def __init__(self) -> None:
        self._known: dict[tuple[str, bool], tuple[object, Skill | None]] = {}

    def of(self, view: View, name: str) -> Skill | None:
        """None for a skill that the view lacks, or that breaks the extension's rules, which are stricter than ours."""
        if not (files := skill_files(view, name)):
            return None
        # Views differ in whether they may read the bundled files.
        key = name, len(files) > 1
        state = {path: stamps.current(real) for path, real in files.items()}
        if (known := self._known.get(key)) and known[0] == state:
            return known[1]
        try:
            skill = _manifest(name, files)
        except (OSError, ValueError) as error:
            log.warning('The skill "%s" is left out of the Skills extension: %s.', name, str(error).rstrip("."))
            skill = None
        if len(self._known) >= _MOST_MANIFESTS:
            self._known.clear()
        self._known[key] = {path: stamps.to_keep(stamp) for path, stamp in state.items()}, skill
        return skill


def _manifest(name: str, files: dict[str, str]) -> Skill:
    if len(files) > MAX_RESOURCES_PER_SKILL:
        raise ValueError(f"it is past the limit of {MAX_RESOURCES_PER_SKILL} files")
    contents, size = {}, 0
    for path, real in files.items():
        raw = contents[f"{name}/{path}"] = read_bounded(real, limits.BUNDLED_FILE_BYTES)[0]
        if (size := size + len(raw)) > MAX_TOTAL_SIZE:
            raise ValueError(f"it is larger than the limit of {limits.format_size(MAX_TOTAL_SIZE)}")
    return SkillCatalog(contents).skills[f"{_SCHEME}{name}/{_SKILL_FILE}"]
