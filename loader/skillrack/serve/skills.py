"""The Skills extension: each skill is a folder of resources under `skill://<name>/`, with a manifest of digests."""

import asyncio
import base64
import logging
import re
from collections.abc import Mapping
from typing import NamedTuple, TypeVar
from urllib.parse import quote, unquote

from skillrack.core.catalog import Entry
from skillrack.core.checkpoint.pipeline import CallPipeline
from skillrack.core.policy.tool_policy import ToolPolicy
from skillrack.model.binding import BuiltinPart, Caller, Invocation, SkillPart, ToolArguments, ToolBinding
from skillrack.model.result import Result
from skillrack.model.tool import Tool, builtin_tool
from skillrack.serve.request import ClientRequest
from skillrack.sources.mcp.protocol.errors import METHOD_NOT_FOUND, RpcError
from skillrack.sources.skill_files import FILE_PARAMETERS, READER, SKILL_FILE
from skillrack.support import limits
from skillrack.support.cache import LruCache
from skillrack.support.errors import ToolError, sdk_problem
from skillrack.support.files import read_bounded
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import remove_tag_characters
from skillrack.support.watcher import stamps
from skillrack.view import View, scope_of

T = TypeVar("T")
log = logging.getLogger("skillrack")

# The extension allows fewer names than the registry does.
_SKILL_NAME = re.compile(r"(?=.{1,64}$)[a-z0-9]+(-[a-z0-9]+)*")

_MAX_MANIFESTS = 100_000

_SCHEME = "skill://"
MARKDOWN = "text/markdown"
_NOT_FOUND = "There is no resource with this URI. Use one that skills/list names."

_READER = builtin_tool(
    READER.name, "Read a file of a skill for an MCP client.", FILE_PARAMETERS, [*FILE_PARAMETERS], readOnlyHint=True
)


class _ServedSkill(NamedTuple):
    """A skill that a view has, and may read without approval."""

    tool: Tool
    part: SkillPart
    has_bundled_files: bool

    @property
    def folder(self) -> str:
        """What comes before a file's path in its URI. For a server's skill that is the name in its frontmatter."""
        return f"{remote.frontmatter['name']}/" if (remote := self.part.remote_files) else ""

    @property
    def extension_name(self) -> str:
        """The skill's name in the extension, which is the last folder in its URI."""
        return self.folder.removesuffix("/") or self.tool.name

    def uri(self, path: str = SKILL_FILE) -> str:
        return f"{_SCHEME}{quote(self.tool.name)}/{quote(self.folder + path)}"

    def permitted(self, files: Mapping[str, T]) -> Mapping[str, T]:
        return files if self.has_bundled_files else {SKILL_FILE: files[SKILL_FILE]}

    def local_files(self) -> Mapping[str, str]:
        """Map the path in the skill of each permitted file to its path on disk. Blocks."""
        return self.permitted(self.part.list_files()) if self.part.list_files else {}


class ManifestCache:
    """Files are read when a manifest is asked for, and again only after they have changed."""

    def __init__(self) -> None:
        self._cache: LruCache[tuple[str, ...], tuple[object, JsonObject | None]] = LruCache(_MAX_MANIFESTS)

    def get(self, skill: _ServedSkill) -> JsonObject | None:
        """Return None if the skill breaks the extension's stricter rules. Blocks."""
        if remote := skill.part.remote_files:
            # A server's skill keeps the frontmatter and the digests that the server gave.
            listed = [file | {"uri": skill.uri(path)} for path, file in skill.permitted(remote.files).items()]
            return {"uri": skill.uri(), "frontmatter": remote.frontmatter, "resources": listed}
        files = skill.local_files()
        # Views differ in which skill has this name, and in whether they may read its bundled files.
        key = skill.tool.name, *files.values()
        current = {path: stamps.current(path_on_disk) for path, path_on_disk in files.items()}
        cached = self._cache.get(key)
        if cached and cached[0] == current:
            return cached[1]
        try:
            manifest = _build_manifest(skill, files)
        except (OSError, ValueError) as error:
            log.warning('The skill "%s" is left out of the Skills extension: %s.', key[0], str(error).rstrip("."))
            manifest = None
        self._cache.put(key, ({path: stamps.to_keep(stamp) for path, stamp in current.items()}, manifest))
        return manifest


class _SkillFileReader:
    """Reads files for one view, each as a call of `read_skill_file` through the middleware and the checkpoint.

    The built-in of that name prepares a file for a model, and exists only while some skill has bundled files. This
    reader serves SKILL.md too, and returns the bytes that a manifest's digests cover.
    """

    def __init__(self, view: View) -> None:
        self._view = view
        binding = ToolBinding(
            _READER, self._run, convert_arguments=self._convert, builtin=BuiltinPart(is_meta_tool=True)
        )
        entry = Entry(_READER.name, binding.identity, binding)
        # Only rules on arguments apply here. `_served` applies the rest of the policy, from which SKILL.md is exempt.
        full = scope_of(view).policy.for_tool(entry) or ToolPolicy(entry, _READER)
        self._policy = ToolPolicy(entry, _READER, deny_rules=full.deny_rules, ask_rules=full.ask_rules)
        self._may_refuse = bool(full.deny_rules or full.ask_rules or scope_of(view).state.middleware)
        """Whether a rule or middleware could refuse a file of a served skill."""

    async def read(self, uri: str, *, dry_run: bool = False) -> Result:
        name, path = _split_uri(uri)
        skill = _served(self._view, name)
        arguments = {"skill": name, "path": path.removeprefix(skill.folder) if skill else path}
        scope = scope_of(self._view)
        return await CallPipeline(scope, _READER.name, arguments, dry_run=dry_run, unlisted=self._policy).run()

    async def permitted_part(self, manifest: JsonObject) -> JsonObject | None:
        """Return the manifest without the files whose reads would be refused, or None if SKILL.md is one of them."""
        if not self._may_refuse:
            return manifest
        # Dry runs may never suspend, and a listing has thousands of them.
        await asyncio.sleep(0)
        readable = []
        for resource in manifest["resources"]:
            error = (await self.read(resource["uri"], dry_run=True)).error
            if error is None or error.code == "dry_run":
                readable.append(resource)
        has_skill_file = any(resource["uri"] == manifest["uri"] for resource in readable)
        return manifest | {"resources": readable} if has_skill_file else None

    async def _convert(self, arguments: JsonObject, caller: Caller) -> ToolArguments:
        """The built-in knows a file's other names, such as the target of a link, which rules must see too."""
        builtin = scope_of(self._view).binding_of(_READER.name)
        convert = builtin.convert_arguments if builtin and builtin.tool.kind == "builtin" else None
        if convert and arguments["path"] != SKILL_FILE and (self._policy.deny_rules or self._policy.ask_rules):
            return await convert(arguments, caller)
        return ToolArguments(arguments)

    async def _run(self, invocation: Invocation) -> Result:
        name = invocation.arguments["skill"]
        path = invocation.arguments["path"]
        if skill := _served(self._view, name):
            if (remote := skill.part.remote_files) and path in skill.permitted(remote.files):
                return _as_result(await remote.read(invocation, path), skill.uri(path))
            try:
                # The path is only ever looked up, so that it cannot lead out of the skill.
                if path_on_disk := (await invocation.in_thread(skill.local_files)).get(path):
                    return _as_result(await invocation.in_thread(_read_bytes, path_on_disk), skill.uri(path))
            except OSError as error:
                raise ToolError(f"{path} of the skill {name} cannot be read: {error.strerror}.") from None
        raise ToolError("not_found", _NOT_FOUND)


async def list_skills(manifests: ManifestCache, request: ClientRequest) -> JsonObject:
    reader = _SkillFileReader(request.view)
    found = await asyncio.to_thread(lambda: list(map(manifests.get, _listed_skills(request.view))))
    permitted = [await reader.permitted_part(manifest) for manifest in found if manifest]
    return {"skills": list(filter(None, permitted))}


async def get_skill(manifests: ManifestCache, request: ClientRequest) -> JsonObject:
    """The manifest repeats the frontmatter, so this counts as a read of SKILL.md."""
    uri = request.param("uri", str)
    if is_skill_uri(uri):
        await read_file(request, uri)
        skill = _served(request.view, _split_uri(uri)[0])
        manifest = await asyncio.to_thread(manifests.get, skill) if skill and skill.uri() == uri else None
        if manifest and (permitted := await _SkillFileReader(request.view).permitted_part(manifest)):
            return {"skill": permitted}
    raise request.resource_error(uri, ToolError("not_found", _NOT_FOUND))


async def read_file(request: ClientRequest, uri: str) -> Result:
    """Raises RpcError."""
    result = await _SkillFileReader(request.view).read(uri)
    if result.error:
        raise request.resource_error(uri, result.error)
    return result


def resources(view: View) -> list[JsonObject]:
    """List each skill's SKILL.md. Its manifest names its other files."""
    return [
        {"uri": skill.uri(), "name": skill.extension_name, "description": skill.tool.description, "mimeType": MARKDOWN}
        for skill in _listed_skills(view)
    ]


def skills_in(view: View) -> list[Tool]:
    """The view's skills, also those that a compact view does not list."""
    return [tool for tool in scope_of(view).callable_tools() if tool.kind == "skill"]


def is_skill_uri(uri: str) -> bool:
    return uri.startswith(_SCHEME)


def _split_uri(uri: str) -> tuple[str, str]:
    """Return the skill's name, and the rest of the URI's path."""
    name, _, path = unquote(uri.removeprefix(_SCHEME)).partition("/")
    return name, path


def _listed_skills(view: View) -> list[_ServedSkill]:
    served = (_served(view, tool.name) for tool in skills_in(view))
    return [skill for skill in served if skill and _SKILL_NAME.fullmatch(skill.extension_name)]


def _served(view: View, name: str) -> _ServedSkill | None:
    scope = scope_of(view)
    found = scope.find(name)
    if found is None or found.verdict.approval_reason:
        return None
    # Clients fetch bundled files in the background, where nobody is asked. So they are withheld unless
    # the built-in runs without approval, on the arguments that it is given.
    reader = scope.find(_READER.name)
    may_read = reader and reader.tool.kind == "builtin" and not reader.verdict.approval_reason and not reader.overrides
    part = found.entry.binding.skill
    return _ServedSkill(found.tool, part, bool(may_read)) if part.list_files or part.remote_files else None


def _build_manifest(skill: _ServedSkill, files: Mapping[str, str]) -> JsonObject:
    if problem := sdk_problem("the Skills extension"):
        raise RpcError(METHOD_NOT_FOUND, " ".join(problem))
    # A client compares the frontmatter with its own reading of the file, so ours, which is lenient, would not do.
    from mcp.extensions.skills.catalog import SkillCatalog
    from mcp.extensions.skills.types import MAX_RESOURCES_PER_SKILL, MAX_TOTAL_SIZE

    if len(files) > MAX_RESOURCES_PER_SKILL:
        raise ValueError(f"it exceeds the limit of {MAX_RESOURCES_PER_SKILL} files")
    contents = {}
    size = 0
    for path, path_on_disk in files.items():
        raw = contents[f"{skill.tool.name}/{path}"] = _read_bytes(path_on_disk)
        size += len(raw)
        if size > MAX_TOTAL_SIZE:
            raise ValueError(f"it exceeds the limit of {limits.format_size(MAX_TOTAL_SIZE)}")
    return SkillCatalog(contents).skills[skill.uri()].model_dump(mode="json", exclude={"meta"})


def _read_bytes(path_on_disk: str) -> bytes:
    """Return a file as it is served: unchanged, unless it is text with invisible tag characters. Raises OSError."""
    raw, _ = read_bounded(path_on_disk, limits.BUNDLED_FILE_BYTES)
    try:
        text: str = remove_tag_characters(raw.decode())
    except UnicodeDecodeError:
        return raw
    return text.encode()


def _as_result(raw: bytes, uri: str) -> Result:
    try:
        return Result(raw.decode())
    except UnicodeDecodeError:
        from mcp_types import BlobResourceContents, EmbeddedResource

        contents = BlobResourceContents(uri=uri, blob=base64.b64encode(raw).decode())
        return Result([EmbeddedResource(resource=contents)])
