"""Tools as a model and its provider meet them."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from skillrack.catalog.snapshot import Entry
from skillrack.cli import internals
from skillrack.cli.doctor import some
from skillrack.cli.output import plural
from skillrack.config.spec import ServerSpec
from skillrack.hosts import objections
from skillrack.registry import Registry
from skillrack.types import jsondata
from skillrack.types.diagnostic import Diagnostic, Severity
from skillrack.types.names import strip_server_prefix
from skillrack.types.tool import Tool
from skillrack.view import View

# A rule of thumb for English and JSON. Each provider counts in its own way.
_CHARACTERS_A_TOKEN = 4
_READS = frozenset({"get", "list", "read", "search", "find", "show", "describe"})
_DESTROYS = frozenset({"delete", "remove", "drop", "destroy", "purge", "reset", "kill", "truncate", "clear"})
_MAY_WRITE = frozenset({"and", "or", "create", "update", "set", "write", "replace"})


class Source(NamedTuple):
    label: str
    file: str
    line: int | None = None


class Sources:
    """Where each tool comes from."""

    def __init__(self, registry: Registry, servers: Mapping[str, ServerSpec]) -> None:
        self._registry, self._servers = registry, servers
        self._roots = {
            skill.path: root for root, skills in internals.skills_by_root(registry).items() for skill in skills
        }

    def of(self, tool: Tool) -> Source:
        if tool.server:
            spec = self._servers[tool.server]
            return Source(f'server "{spec.id}"', spec.source, spec.line)
        if skill := internals.skill_of(self._registry, tool):
            root = self._roots[skill.path]
            return Source(f"skills in {os.path.basename(root)}/", root)
        return Source("functions", "--module") if tool.kind == "python" else Source("built-ins", "skillrack")

    def finding(self, tool: Tool, severity: Severity, code: str, message: str, hint: str) -> Diagnostic:
        skill, source = internals.skill_of(self._registry, tool), self.of(tool)
        return Diagnostic(severity, code, skill.path if skill else source.file, message, hint, source.line)


class Share(NamedTuple):
    source: Source
    tools: int
    tokens: int
    fraction: float

    def diagnostic(self) -> Diagnostic:
        size = f"{plural(self.tools, 'tool')}, about {self.tokens:,} tokens, {self.fraction:.0%} of the prompt's tools"
        hint = 'To save some, use "tool_filter", a profile or a compact view.'
        source = self.source
        return Diagnostic("info", "tool_prompt_share", source.file, f"{source.label}: {size}.", hint, source.line)


def shares(permitted: Sequence[Entry], view: View, sources: Sources) -> list[Share]:
    """Largest first."""
    counts: Counter[Source] = Counter()
    sizes: Counter[Source] = Counter()
    for entry in permitted:
        if "model" not in entry.binding.hidden_from:
            tool, source = view.get(entry.name) or entry.tool, sources.of(entry.tool)
            counts[source] += 1
            sizes[source] += len(jsondata.compact([tool.name, tool.description, tool.input_schema]))
    total = sizes.total()
    return [Share(each, counts[each], size // _CHARACTERS_A_TOKEN, size / total) for each, size in sizes.most_common()]


def check(entries: Sequence[Entry], sources: Sources) -> Iterator[Diagnostic]:
    by_source: dict[Source, list[Tool]] = {}
    for entry in entries:
        if entry.tool.kind == "builtin":
            continue
        by_source.setdefault(sources.of(entry.tool), []).append(entry.tool)
        yield from _name(entry, sources)
        yield from _providers(entry.tool, sources)
    for tools in by_source.values():
        if silent := [tool.name for tool in tools if not tool.description.strip()]:
            message = f"a model has no description to choose {some(silent)} by."
            hint = "Ask the server's author to add one." if tools[0].server else "Give the function a docstring."
            yield sources.finding(tools[0], "warning", "tool_no_description", message, hint)
        yield from _undeclared(tools, sources)


def _name(entry: Entry, sources: Sources) -> Iterator[Diagnostic]:
    identity = entry.identity
    if entry.name != identity.preferred_name:
        message = f'"{identity.qualified_name}" is listed as {entry.name}, as another tool would be named {identity.preferred_name} too.'
        hint = "Rename one of the two, or their server. Until then a model must choose by the descriptions."
        yield sources.finding(entry.tool, "warning", "tool_name_collision", message, hint)
    elif entry.name != identity.unsanitized_name:
        message = f"{some([identity.unsanitized_name])} is listed as {entry.name}: providers allow 64 letters, digits, _ and -."
        yield sources.finding(entry.tool, "info", "tool_renamed", message, "Use the listed name in calls and policies.")


def _providers(tool: Tool, sources: Sources) -> Iterator[Diagnostic]:
    found = objections(tool)
    message = "\n".join(each.message for each in found)
    if any(each.left_out for each in found):
        hint = "Simplify its input schema, or use it with other providers only."
        yield sources.finding(tool, "warning", "tool_rejected", message, hint)
    elif found:
        hint = "Offer it through skillrack.hosts, which makes these repairs."
        yield sources.finding(tool, "info", "tool_repaired", message, hint)


def _undeclared(tools: list[Tool], sources: Sources) -> Iterator[Diagnostic]:
    tools = [tool for tool in tools if tool.destructive is None and "readOnlyHint" not in tool.annotations]
    if not tools:
        return
    message = f'the tier "ask" asks before each call of {some(tool.name for tool in tools)}, as nothing is declared.'
    hint = "Declare what is true, such as @tool(read_only=True)."
    if server := tools[0].server:
        names = [strip_server_prefix(server, tool.original_name) for tool in tools]
        rows = ",\n".join(f"  {jsondata.readable(name)}: {jsondata.readable(_guess(server, name))}" for name in names)
        hint = f'These are guesses from the names alone. Check each, then paste into the entry of "{server}":\n'
        hint += f'"annotations": {{\n{rows}\n}}'
    yield sources.finding(tools[0], "info", "tool_undeclared", message, hint)


def _guess(server: str, name: str) -> dict[str, bool]:
    """When in doubt, a tool goes on being asked about."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z0-9]+|[A-Z]+", name)]
    if _DESTROYS.intersection(words):
        return {"destructiveHint": True}
    verb = next((word for word in words if word != server.lower()), "")
    return {"readOnlyHint": verb in _READS and _MAY_WRITE.isdisjoint(words)}
