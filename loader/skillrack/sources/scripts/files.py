"""The workspace's files: the tools `read_file`, `write_file` and `edit_file`, and the list of what a command made."""

import base64
import os
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from skillrack.backends.sandbox.execution import Completed
from skillrack.backends.sandbox.sandbox import Needs, Sandbox
from skillrack.model.binding import Caller, Invocation, ToolArguments, ToolBinding
from skillrack.model.result import Result
from skillrack.model.tool import builtin_tool
from skillrack.sources.skill_files import is_media, text_or_media
from skillrack.support import limits
from skillrack.support.errors import ToolError, invalid_arguments
from skillrack.support.files import is_inside
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import shorten

MAX_LISTED_ENTRIES = 5_000
# An executor keeps 1 MiB of output, and this much fits into that as base64.
_PART_BYTES = 750_000
_MAX_TEXT_BYTES = 256 * limits.KIB
_DEFAULT_LINES = 2_000
_SKIPPED_FOLDERS = ("node_modules", "__pycache__")
_TEXT = {"type": "string"}
# No system opens a longer path.
_PATH = _TEXT | {"minLength": 1, "maxLength": 4096, "description": "Relative to the workspace."}

Prepare = Callable[[Invocation, str], Awaitable[tuple[Sandbox, Needs]]]
"""Returns the caller's sandbox, and what a command with this text would be given to read."""


class _PathArguments(ToolArguments):
    def canonical(self) -> JsonObject:
        return self.sent | {"path": self.values["resolved"] or self.values["real"]}

    def other_spellings(self) -> list[JsonObject]:
        return [self.sent, self.sent | {"path": self.values["real"]}]


def file_tools(sandbox: Sandbox, prepare: Prepare) -> list[ToolBinding]:
    """Return the three tools, without what all tools of a sandbox have in common."""
    number = {"type": "integer", "minimum": 1, "maximum": 2**31}
    lines = {
        "offset": number | {"default": 1, "description": "The first line to read."},
        "limit": number | {"default": _DEFAULT_LINES, "description": "The most lines to read."},
    }
    read = "Read a file in the sandbox's workspace. An image or a PDF is shown to you."
    write = "Create or replace a text file in the sandbox's workspace, with the folders above it."
    edit = "In a file of the sandbox's workspace, replace the text `old`, which must occur exactly once, with `new`."
    old_and_new = {"old": _TEXT | {"minLength": 1}, "new": _TEXT}

    def bind(name: str, description: str, parameters: JsonObject, run: Callable[..., Awaitable[Result]]) -> ToolBinding:
        writes = run is not _read
        required = ["path", *(key for key in parameters if "default" not in parameters[key])]
        hint = "destructiveHint" if writes else "readOnlyHint"
        tool = builtin_tool(name, description, {"path": _PATH, **parameters}, required, **{hint: True})
        convert = partial(_resolve_path, sandbox, writes=writes)
        return ToolBinding(tool, partial(run, prepare), convert_arguments=convert, yields_name=True)

    return [
        bind("read_file", read, lines, _read),
        bind("write_file", write, {"content": _TEXT}, _write),
        bind("edit_file", edit, old_and_new, _edit),
    ]


async def _resolve_path(sandbox: Sandbox, arguments: JsonObject, caller: Caller, *, writes: bool) -> ToolArguments:
    def resolve() -> JsonObject:
        workspace = str(sandbox.workspace_for(caller.context))
        path = os.path.join(workspace, arguments["path"])
        try:
            real = os.path.realpath(path)
        except ValueError:
            raise invalid_arguments([("path", "it has a character that no file's name can have")]) from None
        if is_inside(real, workspace):
            return {"target": real, "real": real, "resolved": os.path.relpath(real, workspace)}
        if writes:
            raise invalid_arguments([("path", f"it is outside the workspace {workspace}, where nothing is kept")])
        # A readable folder that is a link is in the sandbox only under the link's name.
        return {"target": path, "real": real, "resolved": None}

    return _PathArguments(arguments, arguments | await caller.in_thread(resolve))


async def _read(prepare: Prepare, invocation: Invocation) -> Result:
    arguments = invocation.arguments
    run = partial(_run_operation, prepare, invocation, "read")
    if not is_media(arguments["real"]):
        offset, limit = int(arguments.get("offset", 1)), int(arguments.get("limit", _DEFAULT_LINES))
        text = await run("read_text", offset=offset, limit=limit, max_bytes=_MAX_TEXT_BYTES)
        return Result(text.removeprefix("\ufeff") or "The file is empty.")
    raw = b""
    while True:
        part = await run("read_bytes", start=len(raw), count=_PART_BYTES, max_bytes=limits.BUNDLED_FILE_BYTES)
        raw += (decoded := base64.b64decode(part))
        if len(decoded) < _PART_BYTES:
            break
    content = text_or_media(raw, arguments["real"], Path(arguments["target"]).as_uri()) if raw else "The file is empty."
    return Result(content) if isinstance(content, str) else content


async def _write(prepare: Prepare, invocation: Invocation) -> Result:
    await _run_operation(prepare, invocation, "written", "write", content=invocation.arguments["content"])
    return Result(f"Wrote {invocation.arguments['resolved']}.")


async def _edit(prepare: Prepare, invocation: Invocation) -> Result:
    old, new = invocation.arguments["old"], invocation.arguments["new"]
    await _run_operation(prepare, invocation, "changed", "edit", old=old, new=new, max_bytes=limits.BUNDLED_FILE_BYTES)
    return Result(f"Changed {invocation.arguments['resolved']}.")


async def _run_operation(
    prepare: Prepare, invocation: Invocation, participle: str, function: str, **options: Any
) -> str:
    """Call `function` of `in_sandbox.py` on the call's file. An error says that the file was not `participle`."""
    arguments = invocation.arguments
    sandbox, needs = await prepare(invocation, arguments["target"])
    needs.has_own_packages = False
    request = {"function": function, "path": arguments["target"], "resolved": arguments["resolved"], **options}
    completed = await run_in_sandbox(sandbox, needs, "in_sandbox.py", request, "-I", "-S")
    if completed.returncode:
        message = f"{shorten(arguments['path'], 200)} was not {participle}: {completed.stderr.strip()}."
        raise ToolError("execution", message)
    return completed.stdout


async def run_in_sandbox(sandbox: Sandbox, needs: Needs, file: str, request: JsonObject, *options: str) -> Completed:
    """Run a `file` of this package as a job, with Python's `options`, and `request` as a literal. Raises ToolError."""
    return await sandbox.run_with([sys.executable, *options, "-c", _source_of(file)], needs, input=ascii(request))


@cache
def _source_of(file: str) -> str:
    return Path(__file__).with_name(file).read_text(encoding="utf-8")


class Listing(NamedTuple):
    """The files among the first entries of a workspace, breadth first."""

    files: dict[str, tuple[int, int, int]]
    """By relative path, each file's time of change in nanoseconds, its inode and its size."""
    is_complete: bool

    def changed_since(self, before: "Listing") -> list[str]:
        """Return the files that are new or have changed."""
        changed = [path for path, stamp in self.files.items() if before.files.get(path) != stamp]
        if before.is_complete:
            return sorted(changed)
        # An old file comes into the listing when a command removes others.
        newest = max((stamp[0] for stamp in before.files.values()), default=0)
        return sorted(path for path in changed if path in before.files or self.files[path][0] > newest)


def list_files(workspace: Path) -> Listing:
    """List the workspace without its dot folders and installed packages, and follow no link. Blocks."""
    files = {}
    room = MAX_LISTED_ENTRIES
    waiting: deque[tuple[str, os.stat_result | None]] = deque([("", None)])
    while waiting and room >= 0:
        prefix, expected = waiting.popleft()
        with suppress(OSError):
            # The path ends in a slash, so nothing but a folder is opened.
            folder = os.open(f"{workspace}/{prefix}", os.O_RDONLY)
            try:
                # Another command may have replaced the folder with a link to one outside the workspace.
                if expected and not os.path.samestat(expected, os.fstat(folder)):
                    continue
                with os.scandir(folder) as listing:
                    entries = list(islice(listing, room + 1))
                for entry in entries[:room]:
                    with suppress(FileNotFoundError):
                        status = entry.stat(follow_symlinks=False)
                        if not entry.is_dir(follow_symlinks=False):
                            files[prefix + entry.name] = status.st_ctime_ns, status.st_ino, status.st_size
                        elif entry.name[0] != "." and entry.name not in _SKIPPED_FOLDERS:
                            waiting.append((f"{prefix}{entry.name}/", status))
                room -= len(entries)
            finally:
                os.close(folder)
    return Listing(files, is_complete=room >= 0)
