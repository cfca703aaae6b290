"""The source of skills: it decides which skill has each name, and publishes those to the catalog."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from skillrack.model.binding import Invocation, SkillPart, Source, ToolBinding
from skillrack.model.result import Result
from skillrack.sources.base import SourceContext
from skillrack.sources.skill_files import SKILL_FILE, record_invocation
from skillrack.sources.skills import instructions
from skillrack.sources.skills.access import FileReader, SkillLookup
from skillrack.sources.skills.root import Layout, Root
from skillrack.sources.skills.skill import Skill
from skillrack.support.errors import Diagnostic


class SkillSource(SkillLookup, Source):
    """The skills in `folders`, with `read_skill_file`. While there is no sandbox, a skill with scripts says so."""

    def __init__(self, folders: Sequence[str | Layout], context: SourceContext) -> None:
        super().__init__()
        layouts = [Layout(folder) if isinstance(folder, str) else folder for folder in folders]
        self.roots = [Root(layout, context.writer, self._lock, self._publish) for layout in layouts]
        self.added: dict[str, Skill] = {}
        """By original name, the skills that were given as text. They override those in the folders."""
        self._context = context
        self._renderer = instructions.create_renderer(context.runner)
        self._reader_is_listed = False
        self._reader = FileReader(self, context.writer)

    async def load(self) -> None:
        """Read every folder, and start watching it."""
        self._reader.clear_diagnostics()
        for root in self.roots:
            await self._context.runner.threads.run(root.load)
            self._context.watch(root)

    async def aclose(self) -> None:
        """Stop the processes that render templates."""
        await self._renderer.close()

    def update(self, skills: Sequence[Skill] = (), removed: Sequence[str] = ()) -> None:
        """Add, replace and remove skills that are given as text, as one change. Raises KeyError for an unknown name."""
        by_name = {skill.tool.original_name: skill for skill in skills}
        with self._lock:
            for name in removed:
                if not self.added.pop(name, None):
                    raise KeyError(f"No skill {name!r} was added with add_skill.")
            self.added |= by_name
            self._publish({*removed, *by_name})

    def _publish(self, names: set[str]) -> None:
        """Put the first skill of each of these names in use, and report the others."""
        self._by_real_path = None
        candidates = {name: [(-1, self.added[name])] for name in names if name in self.added}
        for index, root in enumerate(self.roots):
            for skill in root.skills.values():
                if skill.tool.original_name in names:
                    candidates.setdefault(skill.tool.original_name, []).append((index, skill))
        bindings = []
        for name, named in candidates.items():
            (_, skill), *others = sorted(named, key=_precedence) if len(named) > 1 else named
            if others or name in self._active or not skill.folder:
                self._context.writer.report((self, name), _problems(skill, (other for _, other in others)))
            self._active[name] = skill
            bindings.append(self._binding(skill))
        removed = []
        for name in names - candidates.keys():
            self._context.writer.report((self, name))
            removed.append(self._active.pop(name).identity)
        needs_reader = self._has_any_files()
        if needs_reader and not self._reader_is_listed:
            bindings.append(self._reader.binding)
        elif self._reader_is_listed and not needs_reader:
            removed.append(self._reader.binding.identity)
        self._reader_is_listed = needs_reader
        self._context.writer.update(bindings, removed)

    def _binding(self, skill: Skill) -> ToolBinding:
        root = self._root_of(skill)
        return ToolBinding(
            skill.tool,
            partial(self._run, skill),
            revision=skill.path,
            content=skill.content,
            hidden_from=skill.hidden_from,
            skill=SkillPart(
                list_files=None if skill.is_command or not skill.folder else partial(self._real_paths, skill),
                uses_command_text=skill.uses_command_text,
            ),
            yields_name=bool(root and root.layout.yields_names),
        )

    def _real_paths(self, skill: Skill) -> dict[str, str]:
        paths = {path: os.path.realpath(os.path.join(skill.folder, path)) for path in self.files(skill)}
        return {SKILL_FILE: os.path.realpath(skill.path), **paths}

    async def _run(self, skill: Skill, invocation: Invocation) -> Result:
        text = await instructions.fill(skill, invocation.arguments, self._renderer)
        await record_invocation(invocation, skill.identity, skill.hidden_from)
        if skill.folder:
            self.last_called[skill.identity] = time.monotonic()
        files = self.files(skill, instructions.MAX_LISTED_FILES + 1)
        has_sandbox = self._context.sandbox.current is not None
        return instructions.result(text, skill, invocation.view, files, has_sandbox=has_sandbox)


def _problems(active: Skill, others: Iterable[Skill]) -> Iterator[Diagnostic]:
    """Yield the warnings of a skill that was given as text, and one for each skill that `active` overrides."""
    name = active.tool.original_name
    for warning in () if active.folder else active.warnings:
        yield replace(warning.diagnostic(active.path), message=f'skill "{name}": {warning.message}')
    for other in others:
        # The same file under two paths, through a symlink or roots that overlap, is not a conflict.
        if os.path.realpath(other.path) != os.path.realpath(active.path):
            message = f'the skill "{name}" is overridden by {active.path}.'
            is_copy = other.tool == active.tool and other.content == active.content
            hint = "It is an exact copy, and can be removed." if is_copy else "Rename one of them to use both."
            yield Diagnostic("warning", "skill_overridden", other.path, message, hint)


def _precedence(candidate: tuple[int, Skill]) -> tuple[int, bool, int, list[str]]:
    """An added skill comes first, then the earlier root, a skill before a command, the nearer folder, the name."""
    root_index, skill = candidate
    parts = skill.path.split(os.sep)
    return root_index, skill.is_command, len(parts), parts
