"""One server's tools as the catalog has them. Building the next snapshot costs only what has changed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from skillrack.config.schema import ServerEntry
from skillrack.config.spec import ServerSpec
from skillrack.protocol.headers import ParamHeaders, find_param_headers
from skillrack.sources.mcp.definitions import to_tool
from skillrack.types.binding import ToolBinding
from skillrack.types.jsondata import JsonObject
from skillrack.types.names import Identity
from skillrack.types.tool import Tool

Bind = Callable[[Tool, ServerEntry], ToolBinding]


@dataclass(frozen=True)
class ServerTool:
    """A tool's binding, and what its definition says about how to call it."""

    binding: ToolBinding
    requires_task: bool

    @cached_property
    def param_headers(self) -> ParamHeaders:
        try:
            return find_param_headers(self.binding.tool.input_schema)
        except ValueError:
            # The tool is listed only because the session that listed it sends no such headers.
            return {}


@dataclass(frozen=True)
class ToolSnapshot:
    """Immutable, so that the next one can be built in a thread.

    Attributes:
        definitions: By the server's own names, including filtered ones. None before the first listing.
        tools: Those that the config's filters leave, by the same names.
        settings: Everything in the config that `tools` depends on.
    """

    definitions: dict[str, JsonObject] | None = None
    tools: dict[str, ServerTool] = field(default_factory=dict)
    settings: object = None

    def rebuild(self, definitions: dict[str, JsonObject], specs: Sequence[ServerSpec], bind: Bind) -> "ToolSnapshot":
        """Return the snapshot for `definitions`, under the restrictions of all `specs`. Unchanged bindings are kept."""
        entries = [spec.entry for spec in specs]
        restrictions = [(entry.tool_filter, entry.annotations) for entry in entries]
        settings = entries[0].timeout_seconds, bool(entries[0].user_headers), restrictions
        if definitions is self.definitions and settings == self.settings:
            return self
        known = self.definitions or {} if settings == self.settings else {}
        tools = {}
        for name, definition in definitions.items():
            previous = self.tools.get(name)
            if known.get(name) is definition:
                if previous:
                    tools[name] = previous
            elif tool := to_tool(specs[0].id, definition, entries):
                binding = bind(tool, entries[0])
                if previous and _equivalent(previous.binding, binding):
                    binding = previous.binding
                tools[name] = ServerTool(binding, definition.get("execution", {}).get("taskSupport") == "required")
        return ToolSnapshot(definitions, tools, settings)

    def changes_since(self, before: "ToolSnapshot") -> tuple[list[ToolBinding], list[Identity]]:
        """Return the bindings that are new or changed, and the identities of those that were removed."""
        changed = [
            tool.binding
            for name, tool in self.tools.items()
            if name not in before.tools or before.tools[name].binding is not tool.binding
        ]
        return changed, [before.tools[name].binding.identity for name in before.tools.keys() - self.tools.keys()]


def _equivalent(one: ToolBinding, other: ToolBinding) -> bool:
    return one.tool == other.tool and one.timeout == other.timeout and one.authorize == other.authorize
