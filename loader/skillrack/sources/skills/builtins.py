"""The built-in tool that reads a skill's bundled files: `read_skill_file`."""

import base64
import os
from pathlib import Path

from skillrack.runtime.files import read_bounded
from skillrack.sources.skills import invisible
from skillrack.sources.skills.bundled import SkillLookup, locate
from skillrack.types import limits
from skillrack.types.binding import CatalogWriter, Invocation, ToolBinding
from skillrack.types.errors import ToolError
from skillrack.types.result import Result
from skillrack.types.tool import builtin_tool

FILE_PARAMETERS = {
    "skill": {"type": "string", "description": "The skill's name."},
    "path": {"type": "string", "description": "Relative to the skill's folder."},
}
_IMAGES = {".png": "image/png", ".jpg": "image/jpeg", ".jpeg": "image/jpeg", ".gif": "image/gif", ".webp": "image/webp"}
# A skill that came as an archive has often lost its scripts' executable bits.
INTERPRETERS = {
    ".py": "python3",
    ".sh": "bash",
    ".js": "node",
    ".mjs": "node",
    ".cjs": "node",
    ".rb": "ruby",
    ".pl": "perl",
}


class FileReader:
    """`read_skill_file` for `skills`. It reports to `writer` each file from which it removes tag characters."""

    def __init__(self, skills: SkillLookup, writer: CatalogWriter) -> None:
        self._skills = skills
        self._writer = writer
        self._reported: set[str] = set()
        description = "Read a file that comes with a skill, such as a reference or a template."
        tool = builtin_tool("read_skill_file", description, FILE_PARAMETERS, [*FILE_PARAMETERS], readOnlyHint=True)
        self.binding = ToolBinding(tool, self._run, is_meta_tool=True)

    def clear_diagnostics(self) -> None:
        """Remove the reports. Bundled files are not watched, so a report otherwise lasts until the next read."""
        while self._reported:
            self._writer.report((self, self._reported.pop()))

    async def _run(self, invocation: Invocation) -> Result:
        location = await locate(self._skills, invocation)
        return await invocation.in_thread(self._read, location.file)

    def _read(self, path: str) -> Result:
        try:
            raw, _ = read_bounded(path, limits.BUNDLED_FILE_BYTES)
        except OSError as error:
            raise ToolError("execution", f"{os.path.basename(path)} cannot be read: {error.strerror}.") from None
        if mime_type := _IMAGES.get(Path(path).suffix.lower()):
            return _image(raw, mime_type)
        try:
            text, warning = invisible.remove_tags(raw.decode("utf-8-sig"))
        except UnicodeDecodeError:
            return _blob(raw, path)
        if warning or path in self._reported:
            self._reported.add(path)
            self._writer.report((self, path), [invisible.diagnostic(path, warning)] if warning else [])
        return Result(text)


def _image(raw: bytes, mime_type: str) -> Result:
    from mcp_types import ImageContent

    return Result([ImageContent(data=base64.b64encode(raw).decode(), mime_type=mime_type)])


def _blob(raw: bytes, path: str) -> Result:
    import mimetypes

    from mcp_types import BlobResourceContents, EmbeddedResource

    blob = base64.b64encode(raw).decode()
    contents = BlobResourceContents(uri=Path(path).as_uri(), blob=blob, mime_type=mimetypes.guess_type(path)[0])
    return Result([EmbeddedResource(resource=contents)])
