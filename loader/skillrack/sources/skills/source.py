"""All skills of all roots: which one holds a name, and what a call returns."""

import os
import re
import threading
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice

from skillrack.runtime.loop import run_on
from skillrack.sandbox.sandbox import Sandbox
from skillrack.sources.base import Source, SourceContext
from skillrack.sources.skills import body, bundled
from skillrack.sources.skills.renderer import Renderer, RenderError
from skillrack.sources.skills.root import Changes, Root
from skillrack.sources.skills.skill import Skill
from skillrack.types import limits
from skillrack.types.binding import Invocation, ToolBinding
from skillrack.types.diagnostic import Diagnostic
from skillrack.types.errors import ToolError
from skillrack.types.names import Identity
from skillrack.types.result import Result

_LISTED_FILES = 100
# Stands in for a slot while Jinja renders. No argument can hold it, as none can know it.
_MARK = f"slot{os.urandom(12).hex()}"


class SkillSource(Source):
    def __init__(self, paths: Sequence[str], context: SourceContext, sandbox: Sandbox | None) -> None:
        lock = threading.Lock()
        writer = context.writer
        self.roots = [Root(path, writer, lock, self._changed) for path in paths]
        self._writer = writer
        self._runner = context.runner
        self._watch = context.watch
        self._renderer = Renderer()
        self._claims: dict[str, dict[tuple[int, int, tuple[str, ...]], Skill]] = {}
        self._winners: dict[str, tuple[Root, Skill]] = {}
        self._reader = bundled.reader(self)
        self._reader_is_listed = False
        if sandbox:
            writer.update([bundled.script_runner(self, sandbox)])

    async def load(self) -> None:
        for root in self.roots:
            await self._runner.threads.run(root.load)
            self._watch(root)

    async def aclose(self) -> None:
        await self._renderer.close()

    def named(self, name: str) -> Skill | None:
        winner = self._winners.get(name)
        return winner[1] if winner else None

    def at(self, folder: str) -> Skill | None:
        return next(filter(None, (root.skills.get(folder) for root in self.roots)), None)

    def _changed(self, root: Root, changes: Changes) -> None:
        names = set()
        for old, new in changes:
            if old:
                del self._claims[old.tool.original_name][self._rank(root, old)]
                names.add(old.tool.original_name)
            if new:
                self._claims.setdefault(new.tool.original_name, {})[self._rank(root, new)] = new
                names.add(new.tool.original_name)
        offers, withdrawn = [], []
        for name in names:
            if offer := self._settle(name):
                offers.append(offer)
            else:
                withdrawn.append(Identity("skill", "", name))
        needed = any(self._files(*winner, 1) for winner in self._winners.values())
        if needed and not self._reader_is_listed:
            offers.append(self._reader)
        elif self._reader_is_listed and not needed:
            withdrawn.append(self._reader.identity)
        self._reader_is_listed = needed
        self._writer.update(offers, withdrawn)

    def _rank(self, root: Root, skill: Skill) -> tuple[int, int, tuple[str, ...]]:
        """The earlier root first; within one, the folder that is nearer to it, then by name."""
        parts = tuple(skill.path.split(os.sep)[:-1])
        return self.roots.index(root), len(parts), parts

    def _settle(self, name: str) -> ToolBinding | None:
        claims = sorted(self._claims[name].items())
        if not claims:
            del self._claims[name]
            self._winners.pop(name, None)
            self._writer.report((self, name))
            return None
        (rank, skill), *losers = claims
        root = self.roots[rank[0]]
        if losers or name in self._winners:
            self._writer.report((self, name), _overridden(skill, (loser for _, loser in losers)))
        self._winners[name] = root, skill
        run, files = partial(self._run, root, skill), partial(self._all_files, root, skill)
        return ToolBinding(skill.tool, run, skill.path, skill.utf8, list_files=files, hidden_from=skill.hidden_from)

    def _all_files(self, root: Root, skill: Skill) -> dict[str, str]:
        paths = {path: os.path.realpath(os.path.join(skill.folder, path)) for path in self._files(root, skill, None)}
        return {"SKILL.md": os.path.realpath(skill.path), **paths}

    def _files(self, root: Root, skill: Skill, most: int | None) -> list[str]:
        folder = root.tree.folders.get(skill.folder)
        if not folder or not (folder.files or folder.children):
            return []
        return list(islice((path for path in root.bundled(folder) if bundled.is_readable(skill, path)), most))

    async def _run(self, root: Root, skill: Skill, invocation: Invocation) -> Result:
        properties = skill.tool.input_schema["properties"]
        values = {name: schema["default"] for name, schema in properties.items() if "default" in schema}
        values |= invocation.arguments
        if skill.is_jinja:
            text = await self._render(skill, values)
        else:
            text = body.fill(skill.text, skill.slots, values | {body.FOLDER: skill.folder})
        if skill.appends_free_text and values.get(body.FREE_TEXT):
            text += f"\n\nARGUMENTS: {values[body.FREE_TEXT]}"
        if not (files := self._files(root, skill, _LISTED_FILES + 1)):
            return Result(text)
        listed = "".join(f"\n- {path}" for path in files[:_LISTED_FILES])
        more = f"\n(Only the first {_LISTED_FILES} are listed.)" if len(files) > _LISTED_FILES else ""
        return Result(
            (text, f"\nThis skill's folder is {skill.folder}. Read its files with read_skill_file:{listed}{more}")
        )

    async def _render(self, skill: Skill, values: dict[str, object]) -> str:
        source = body.fill(skill.text, skill.slots, {body.FOLDER: f"{_MARK}0", body.FREE_TEXT: f"{_MARK}1"})
        absent = [name for name in skill.tool.input_schema["properties"] if name not in values]
        try:
            text = await run_on(self._runner.loop, self._renderer.render(source, values, absent))
        except RenderError as error:
            message = f"The template of {skill.tool.name} could not be rendered: {error}."
            raise ToolError("execution", message, hint=f"Its author must mend {skill.path}.") from None
        slots = [body.Slot(*match.span(), match[0]) for match in re.finditer(f"{_MARK}[01]", text)]
        filling = {f"{_MARK}0": skill.folder, f"{_MARK}1": values.get(body.FREE_TEXT, "$ARGUMENTS")}
        return body.fill(text, slots, filling, limits.RENDER_BYTES).strip()


def _overridden(winner: Skill, losers: Iterable[Skill]) -> Iterable[Diagnostic]:
    for loser in losers:
        # The same file under two paths, by a symlink or by roots that overlap, is no conflict.
        if os.path.realpath(loser.path) != os.path.realpath(winner.path):
            message = f'the skill "{winner.tool.original_name}" is overridden by {winner.path}.'
            is_copy = (loser.tool, loser.utf8) == (winner.tool, winner.utf8)
            hint = "It is an exact copy, and can be removed." if is_copy else "Rename one of them to use both."
            yield Diagnostic("warning", "skill_overridden", loser.path, message, hint)
