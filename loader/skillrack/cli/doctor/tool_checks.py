"""Checks tools' names, descriptions, schemas and annotations, and estimates their share of the prompt."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from skillrack.cli import lookup
from skillrack.cli.doctor import quote_names
from skillrack.cli.output import plural
from skillrack.cli.tool_display import listed_size
from skillrack.core.catalog import Entry
from skillrack.hosts import objections
from skillrack.model.tool import Tool, strip_server_prefix
from skillrack.sources.config.spec import ServerSpec
from skillrack.support import jsondata
from skillrack.support.errors import Diagnostic, Severity
from skillrack.view import View, scope_of

# A rule of thumb for English and JSON. Each provider counts in its own way.
_CHARACTERS_PER_TOKEN = 4
_READ_VERBS = frozenset({"get", "list", "read", "search", "find", "show", "describe"})
_DESTRUCTIVE_VERBS = frozenset({"delete", "remove", "drop", "destroy", "purge", "reset", "kill", "truncate", "clear"})
_WRITE_WORDS = frozenset({"and", "or", "create", "update", "set", "write", "replace"})


@dataclass(frozen=True)
class ToolOrigin:
    """A server, plugin or folder of tools, and where it is declared."""

    label: str
    file: str
    line: int | None = None
    skill_file: str | None = field(default=None, compare=False)

    def diagnostic(self, severity: Severity, code: str, message: str, hint: str) -> Diagnostic:
        """Return a diagnostic at the place where the tool is declared."""
        return Diagnostic(severity, code, self.skill_file or self.file, message, hint, self.line)


def origins(view: View, servers: Mapping[str, ServerSpec]) -> dict[str, ToolOrigin]:
    """Return where each tool of the registry comes from, by its name."""
    return {entry.name: _origin(entry.tool, view, servers) for entry in scope_of(view).snapshot.ordered}


def _origin(tool: Tool, view: View, servers: Mapping[str, ServerSpec]) -> ToolOrigin:
    if tool.server:
        spec = servers[tool.server]
        return ToolOrigin(f'server "{spec.id}"', spec.source, spec.line)
    if skill := lookup.find_skill(view, tool):
        if skill.plugin:
            return ToolOrigin(f'plugin "{skill.plugin.name}"', skill.plugin.folder, None, skill.path)
        root = next(root.tree.root.path for root in lookup.skill_roots(view) if skill.path in root.skills)
        return ToolOrigin(f"skills in {os.path.basename(root)}/", root, None, skill.path)
    return ToolOrigin("functions", "--module") if tool.kind == "python" else ToolOrigin("built-ins", "skillrack")


class PromptShare(NamedTuple):
    """The size of one origin's tool definitions in a prompt."""

    origin: ToolOrigin
    tools: int
    tokens: int
    fraction: float

    def diagnostic(self) -> Diagnostic:
        """Return it as a note, for `--json`."""
        size = f"{plural(self.tools, 'tool')}, about {self.tokens:,} tokens, {self.fraction:.0%} of the prompt's tools"
        hint = 'To use fewer tokens, use "tool_filter", a profile or a compact view.'
        origin = self.origin
        return Diagnostic("info", "tool_prompt_share", origin.file, f"{origin.label}: {size}.", hint, origin.line)


def prompt_shares(view: View, origins: Mapping[str, ToolOrigin]) -> list[PromptShare]:
    """How much of the tool definitions in a prompt comes from each origin, largest first."""
    counts: Counter[ToolOrigin] = Counter()
    sizes: Counter[ToolOrigin] = Counter()
    for entry in lookup.permitted_entries(view):
        if "model" not in entry.binding.hidden_from:
            counts[origins[entry.name]] += 1
            sizes[origins[entry.name]] += listed_size(view.get(entry.name) or entry.tool)
    total = sizes.total()
    return [
        PromptShare(each, counts[each], size // _CHARACTERS_PER_TOKEN, size / total)
        for each, size in sizes.most_common()
    ]


def check(view: View, origins: Mapping[str, ToolOrigin]) -> Iterator[Diagnostic]:
    """Yield the problems with the tools' names, descriptions, schemas and annotations."""
    by_origin: dict[ToolOrigin, list[Tool]] = {}
    for entry in scope_of(view).snapshot.ordered:
        origin = origins[entry.name]
        if entry.tool.kind != "builtin":
            yield from _check_name(entry, origin)
        # The other checks are about what a model chooses from.
        if entry.tool.kind not in ("builtin", "prompt"):
            by_origin.setdefault(origin, []).append(entry.tool)
            yield from _check_providers(entry.tool, origin)
    for origin, tools in by_origin.items():
        if undescribed := [tool.name for tool in tools if not tool.description.strip()]:
            message = f"there is no description for {quote_names(undescribed)}, and a model needs one to choose a tool."
            hint = "Ask the server's author to add one." if tools[0].server else "Give the function a docstring."
            yield origin.diagnostic("warning", "tool_no_description", message, hint)
        yield from _check_annotations(tools, origin)


def _check_name(entry: Entry, origin: ToolOrigin) -> Iterator[Diagnostic]:
    identity = entry.identity
    if entry.name != identity.preferred_name:
        message = (
            f'"{identity.qualified_name}" is listed as {entry.name}, '
            f"because another tool would also be named {identity.preferred_name}."
        )
        hint = "Rename one of the two, or their server. Until then a model must choose by the descriptions."
        yield origin.diagnostic("warning", "tool_name_collision", message, hint)
    elif entry.name != identity.unsanitized_name:
        original = quote_names([identity.unsanitized_name])
        message = f"{original} is listed as {entry.name}: providers allow 64 letters, digits, _ and -."
        yield origin.diagnostic("info", "tool_renamed", message, "Use the listed name in calls and policies.")


def _check_providers(tool: Tool, origin: ToolOrigin) -> Iterator[Diagnostic]:
    found = objections(tool)
    message = "\n".join(each.message for each in found)
    if any(each.left_out for each in found):
        hint = "Simplify its input schema, or use it with other providers only."
        yield origin.diagnostic("warning", "tool_rejected", message, hint)
    elif found:
        hint = "Pass it to a provider through skillrack.hosts, which makes these repairs."
        yield origin.diagnostic("info", "tool_repaired", message, hint)


def _check_annotations(tools: list[Tool], origin: ToolOrigin) -> Iterator[Diagnostic]:
    tools = [tool for tool in tools if tool.destructive is None and "readOnlyHint" not in tool.annotations]
    if not tools:
        return
    listed = quote_names(tool.name for tool in tools)
    message = f'there are no annotations for {listed}, so each call needs approval under the tier "ask".'
    hint = "Declare what the function does, for example with @tool(read_only=True)."
    if server := tools[0].server:
        names = [strip_server_prefix(server, tool.original_name) for tool in tools]
        rows = ",\n".join(
            f"  {jsondata.readable(name)}: {jsondata.readable(_guess_annotations(server, name))}" for name in names
        )
        hint = f'These are guesses from the names alone. Check each, then paste into the entry of "{server}":\n'
        hint += f'"annotations": {{\n{rows}\n}}'
    yield origin.diagnostic("info", "tool_undeclared", message, hint)


def _guess_annotations(server: str, name: str) -> dict[str, bool]:
    """Guess from the tool's name. When in doubt, the tool still needs approval."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z0-9]+|[A-Z]+", name)]
    if _DESTRUCTIVE_VERBS.intersection(words):
        return {"destructiveHint": True}
    verb = next((word for word in words if word != server.lower()), "")
    return {"readOnlyHint": verb in _READ_VERBS and _WRITE_WORDS.isdisjoint(words)}
