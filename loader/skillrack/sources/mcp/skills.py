"""A server's skills (the Skills extension). A file is fetched when needed, and used only if its digest matches."""

import base64
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any
from urllib.parse import unquote

from skillrack.model.binding import Invocation, SkillPart, ToolBinding
from skillrack.model.result import Result
from skillrack.model.tool import Identity, object_schema
from skillrack.sources import skill_files
from skillrack.sources.mcp.definitions import skill_folder
from skillrack.sources.mcp.protocol import metadata
from skillrack.sources.mcp.requester import Requester
from skillrack.sources.mcp.tools import read_only_tool
from skillrack.sources.skill_files import SKILL_FILE
from skillrack.sources.skills import header
from skillrack.sources.skills.skill import hidden_from
from skillrack.support import jsondata
from skillrack.support.errors import DiagnosticError, ToolError
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import Masker, did_you_mean, remove_tag_characters, shorten
from skillrack.support.yaml import json_scalar


@dataclass(eq=False)
class RemoteSkill:
    """One skill of a server, and the `RemoteFiles` of its binding."""

    _identity: Identity
    _entry: JsonObject
    _requester: Requester

    def __post_init__(self) -> None:
        self.frontmatter: JsonObject = self._entry["frontmatter"]
        folder = skill_folder(self._entry)
        self.files = {unquote(file["uri"].removeprefix(folder)): file for file in self._entry["resources"]}

    def binding(self) -> ToolBinding:
        """Return the skill's binding. Its fingerprint covers the digests, and so the text."""
        texts = self.frontmatter["name"], self.frontmatter["description"]
        tool = read_only_tool(self._identity, *texts, object_schema({}, []), idempotentHint=True)
        # A server must not be able to grant tools in a host or client that reads this key.
        tool = replace(tool, meta={key: value for key, value in self.frontmatter.items() if key != "allowed-tools"})
        digests = sorted((file["uri"], file["digest"]) for file in self.files.values())
        return ToolBinding(
            tool,
            self._run,
            content=jsondata.compact(digests).encode(),
            hidden_from=hidden_from(self.frontmatter, []),
            skill=SkillPart(remote_files=self),
        )

    async def read(self, invocation: Invocation, path: str) -> bytes:
        raw, credentials = await self._fetch(invocation, path)
        try:
            return str(remove_tag_characters(credentials.text(raw.decode()))).encode()
        except UnicodeDecodeError:
            return raw

    async def _run(self, invocation: Invocation) -> Result:
        text = (await self.read(invocation, SKILL_FILE)).decode("utf-8-sig", errors="replace")
        try:
            frontmatter, body = await invocation.in_thread(header.split, text.replace("\r\n", "\n").lstrip())
        except DiagnosticError:
            raise await self._mismatch("SKILL.md has no valid frontmatter") from None
        if not _same_frontmatter(frontmatter, self.frontmatter):
            raise await self._mismatch("the frontmatter of SKILL.md is not the one that was listed")
        await skill_files.record_invocation(invocation, self._identity, hidden_from(self.frontmatter, []))
        origin = f'\nThis skill comes from the server "{self._identity.server}".'
        reader = invocation.view.name_of(skill_files.READER)
        if reader and (others := [path for path in self.files if path != SKILL_FILE]):
            name = invocation.view.name_of(self._identity)
            origin += f' Its scripts cannot be run. Read its files with {reader}(skill="{name}"):'
            origin += "".join(f"\n- {path}" for path in others)
        return Result([body, origin])

    async def _fetch(self, invocation: Invocation, path: str) -> tuple[bytes, Masker]:
        file = self.files.get(path)
        if file is None:
            hint = did_you_mean(path, self.files) or "Call the skill to see its files."
            raise ToolError("not_found", f"The skill has no file {shorten(path)!r}.", hint=hint)
        response, masker = await self._requester.request_unmasked(invocation, "resources/read", {"uri": file["uri"]})
        raw = _bytes_of(response)
        if raw is None or len(raw) != file["size"] or f"sha256:{sha256(raw).hexdigest()}" != file["digest"]:
            raise await self._mismatch(f"{path} does not have the size and digest that were listed")
        return raw, masker

    async def _mismatch(self, reason: str) -> ToolError:
        await self._requester.list_skills_again()
        message = f'The skill "{self._identity.name}" of server "{self._identity.server}" was not used: {reason}.'
        return ToolError("invalid_output", message, hint="It may have just changed. Call the skill once more.")


def _bytes_of(response: JsonObject) -> bytes | None:
    match metadata.objects(response.get("contents")):
        case [{"text": str(text)}]:
            return text.encode()
        case [{"blob": str(blob)}]:
            with suppress(ValueError):
                return base64.b64decode(blob)
    return None


def _same_frontmatter(parsed: Any, listed: Any) -> bool:
    """Compare parsed with listed frontmatter. Our parser keeps `1.10` as text, where a server's may make a number."""
    if isinstance(parsed, dict) and isinstance(listed, dict):
        return parsed.keys() == listed.keys() and all(_same_frontmatter(parsed[key], listed[key]) for key in parsed)
    if isinstance(parsed, list) and isinstance(listed, list):
        return len(parsed) == len(listed) and all(map(_same_frontmatter, parsed, listed))
    if isinstance(parsed, str) and isinstance(listed, str):
        # Parsers differ on the line break at the end of a block scalar that closes the frontmatter.
        return parsed.rstrip("\n") == listed.rstrip("\n")
    return bool(listed == (json_scalar(parsed) if isinstance(parsed, str) else parsed))
