"""Publishes the tools that need a sandbox, for as long as the registry has one, and tells a model where they work."""

from __future__ import annotations

import os
import shutil
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from skillrack.model.binding import Caller, Source
from skillrack.model.context import Context, user_key
from skillrack.model.tool import Identity
from skillrack.sources.base import SourceContext
from skillrack.support.errors import ToolError
from skillrack.support.files import is_inside
from skillrack.support.text import shorten

if TYPE_CHECKING:
    from skillrack.backends.sandbox.sandbox import Sandbox
    from skillrack.sources.skills.root import Root
    from skillrack.sources.skills.source import SkillSource

# Published skills often call these, and a machine may not have them.
_PROGRAMS = ("git", "curl", "node", "uv", "soffice", "pdftoppm", "pandoc", "ffmpeg", "chromium")
_MAX_LIST_CHARS = 1_000
_WHAT_IS_KEPT = "That is their working folder, and only files there are kept and reach the user. /tmp is not kept."


class ScriptSource(Source):
    """`run_skill_script` for `skills`, and the tools that the sandbox's `shell` and `files` add."""

    def __init__(self, skills: SkillSource | None, context: SourceContext) -> None:
        self._setting = context.sandbox
        self._skills = skills
        self._writer = context.writer
        self._published: set[Identity] = set()

    async def load(self) -> None:
        """Publish the tools now, and again whenever the sandbox changes."""
        self._setting.is_closed = False
        self._setting.on_change = self._publish
        self._publish()

    async def aclose(self) -> None:
        """Stop following the sandbox, and end its running commands."""
        self._setting.on_change = None
        self._setting.is_closed = True
        await self._setting.stop_commands()

    def _publish(self) -> None:
        bindings = []
        if sandbox := self._setting.current:
            # This import keeps the sandbox and the skills' parsers out of the start of a registry without them.
            from skillrack.sources.scripts.tools import SandboxTools, about_network

            workspace = SandboxWorkspace(sandbox, self._skills, about_network(sandbox))
            bindings = list(SandboxTools(self._skills, sandbox, self._setting, workspace).bindings())
        identities = {binding.identity for binding in bindings}
        self._writer.update(bindings, self._published - identities)
        self._published = identities


class SandboxWorkspace:
    """The `Workspace` of the tools of one sandbox."""

    def __init__(self, sandbox: Sandbox, skills: SkillSource | None, about_network: str) -> None:
        self._sandbox = sandbox
        self._about_network = about_network
        roots = skills.roots if skills else ()
        self._writable_roots = [root for root in roots if not root.layout.plugins and self._is_writable(root)]

    def instructions(self, context: Context) -> str:
        """The text depends on nothing that a command can change, so that a provider's cache holds."""
        sandbox = self._sandbox
        lines = []
        with suppress(ToolError):
            lines.append(f"Commands and scripts run in a sandbox. Its workspace is {sandbox.workspace_for(context)}.")
        lines += [_WHAT_IS_KEPT, *self._installed(), self._about_network]
        if sandbox.shell:
            lines.append("If the workspace has a .venv, run its programs by their paths.")
            lines += [] if str(sandbox.workspace / ".git") in sandbox.writable else ["Commands cannot change .git."]
        if sandbox.install:
            lines.append("To get other packages, list all that the job needs in one call's `packages`.")
        if sandbox.env:
            lines.append(f"These variables are set: {shorten(', '.join(sandbox.env), _MAX_LIST_CHARS)}.")
            lines.append("Results show a secret value as ***.")
        if roots := self._roots(context):
            lines.append(
                f"To add a skill, write {roots[0].tree.root.path}/<name>/SKILL.md, with `name` and `description` in "
                "its YAML frontmatter. You can then call it at once."
            )
        return "\n".join(lines)

    def skill_error(self, name: str, context: Context) -> str | None:
        """A skill that does not load has no name but that of its folder."""
        errors = self._errors(context)
        return next((errors[path] for path in errors if os.path.basename(os.path.dirname(path)) == name), None)

    async def load_skills(self, caller: Caller) -> list[str]:
        """The watcher would load them too late for the model's next call."""
        return await caller.in_thread(self._load_skills, caller.context) if self._roots(caller.context) else []

    def _load_skills(self, context: Context) -> list[str]:
        known = self._errors(context)
        for root in self._roots(context):
            if root.stale():
                root.load()
        errors = self._errors(context).items()
        return [f"{path} did not load: {error}" for path, error in errors if known.get(path) != error]

    def _errors(self, context: Context) -> dict[str, str]:
        return {path: error for root in self._roots(context) for path, error in root.errors.copy().items()}

    def _roots(self, context: Context) -> list[Root]:
        """`writable` applies only to a caller who gets the sandbox's folder itself."""
        return self._writable_roots if self._sandbox.shared or not any(user_key(context)) else []

    def _is_writable(self, root: Root) -> bool:
        folder = os.path.realpath(root.tree.root.path)
        is_listed_as_writable = any(is_inside(folder, path) for path in self._sandbox.writable)
        return is_listed_as_writable and is_inside(folder, str(self._sandbox.workspace))

    def _installed(self) -> list[str]:
        sandbox = self._sandbox
        # Another executor may run commands on a machine with other programs.
        is_local = type(sandbox.executor).__module__.startswith("skillrack.")
        search_path = sandbox.environment({})["PATH"]
        found = {name: path for name in _PROGRAMS if is_local and (path := shutil.which(name, path=search_path))}
        names = [f"Python {sys.version_info.major}.{sys.version_info.minor}", *found, *sandbox.packages]
        lines = [f"Among what is installed: {shorten(', '.join(names), _MAX_LIST_CHARS)}."]
        if "chromium" in found:
            lines.append(f'If you add the package playwright, launch it with executable_path="{found["chromium"]}".')
        return lines
