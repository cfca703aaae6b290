"""Puts what one server lists into the catalog, under its pins, its earlier hints and the restrictions of its entry.

A binding stays the same object while nothing that it was made from changes, so the catalog gets only the differences.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from skillrack.model.binding import ServerPart, ToolBinding
from skillrack.model.tool import Identity, resource_reader
from skillrack.sources.config.schema import ServerEntry
from skillrack.sources.config.spec import ServerSpec
from skillrack.sources.mcp import feature_bindings, hints, listing
from skillrack.sources.mcp.connections import user_values
from skillrack.sources.mcp.definitions import Definitions, Listed
from skillrack.sources.mcp.hints import HintHistory, KeptHints
from skillrack.sources.mcp.lists import ServerLists
from skillrack.sources.mcp.pin_filter import PinFilter
from skillrack.sources.mcp.requester import Requester
from skillrack.sources.mcp.tool_calls import ServerTool, ToolCaller
from skillrack.sources.mcp.tools import passes_filter, to_tool
from skillrack.support.errors import DiagnosticError
from skillrack.support.text import shorten


class _Settings(NamedTuple):
    """All that a binding takes from the config. It is one immutable value, because a thread reads it."""

    entries: tuple[ServerEntry, ...]
    """The versions of the server's entry whose restrictions apply. The first one runs."""
    requester: Requester


class Publisher:
    """For the registry's loop only, except that any thread may call `prepare` and read the attributes.

    Attributes:
        instructions: The server's instructions as the catalog has them.
        features_left_out: Why the server's entry leaves out its features, as a clause, if it has any and does so.
    """

    def __init__(self, lists: ServerLists) -> None:
        self._lists = lists
        self._connections = lists.connections
        self._context = lists.connections.context
        spec = lists.connections.spec
        self._server_id = spec.id
        self.pin_filter = PinFilter(lists.connections)
        self.caller = ToolCaller(lists)
        self.instructions: str | None = None
        self.features_left_out: str | None = None
        history = HintHistory(spec.id, listing.max_items(from_tenant=spec.from_tenant))
        self._hint_history = self._context.hint_histories.setdefault(spec.id, history)
        self._settings = _Settings((), Requester(lists))
        self._kept_hints: dict[str, KeptHints] = {}
        self._prepared: dict[str, ServerTool] = {}
        self._features: dict[Identity, tuple[object, ToolBinding]] = {}
        """For each identity, the inputs of its binding and the binding."""
        self._published: dict[ToolBinding, None] = {}

    def configure(self, specs: Sequence[ServerSpec]) -> None:
        """Use the restrictions of all `specs`, and the connections' present location, from the next `publish` on."""
        requester = self._settings.requester
        if requester.location != self._connections.location:
            requester = Requester(self._lists)
        # Equal settings stay the same object, which makes comparing them for each tool cheap.
        if (settings := _Settings(tuple(spec.entry for spec in specs), requester)) != self._settings:
            self._settings = settings

    def prepare(self, definitions: Definitions) -> None:
        """Build the bindings for a later `publish`, which for a long list would otherwise stall the loop."""
        self._prepared = self._build_tools(definitions)

    def publish(self, with_tools: bool) -> None:
        """Bring the catalog up to date. Without `with_tools`, the tools are taken to be unchanged."""
        # Nothing is published before the tools are known, because a restricted tool leaves the features out.
        listed = Listed() if self._lists.listed.tools is None else self._lists.listed
        if with_tools:
            admitted = self.pin_filter.admit("tools", listed.tools or {})
            self._kept_hints = self._hint_history.record(admitted)
            self.caller.tools = self._prepared = self._build_tools(admitted)
        self._settings.requester.use(listed)
        asks_for_resources = all(entry.resources for entry in self._settings.entries)
        listed = self.pin_filter.admit_features(listed, resources_exempt=asks_for_resources)
        self._features = dict(self._build_features(listed))
        features = [binding for _, binding in self._features.values()]
        has_files = any(each.skill.remote_files and len(each.skill.remote_files.files) > 1 for each in features)
        self._context.require_skill_file_reader(self, required=has_files)

        before = self._published
        self._published = dict.fromkeys([*(tool.binding for tool in self.caller.tools.values()), *features])
        outdated = (binding.identity for binding in before if binding not in self._published)
        self._context.writer.update((binding for binding in self._published if binding not in before), outdated)
        if listed.instructions != self.instructions:
            self.instructions = listed.instructions
            self._context.writer.set_instructions(self._server_id, listed.instructions)

    def problems(self) -> list[DiagnosticError]:
        """Return what the pins leave out, and which tools keep their earlier hints."""
        kept = {name: each for name, each in self._kept_hints.items() if name in self.caller.tools}
        return [*self.pin_filter.problems(), *hints.problems(kept)]

    def _common_fields(self, settings: _Settings, feature: str | None = None) -> dict[str, Any]:
        """Return the timeout, authorization, readiness check and location that each binding of the server has."""
        ensure_ready = partial(self._lists.ensure_current, feature) if feature else self._lists.ensure_current
        entry = settings.entries[0]
        digest, folder = settings.requester.location
        return {
            "timeout": entry.timeout_seconds,
            "authorize": partial(user_values, self._connections.spec) if entry.user_headers else None,
            "server": ServerPart(ensure_ready, location=digest, working_folder=folder),
        }

    def _build_tools(self, definitions: Definitions) -> dict[str, ServerTool]:
        settings = self._settings
        common = self._common_fields(settings)
        run = self.caller.run
        tools = {}
        for name, definition in definitions.items():
            kept = self._kept_hints.get(name)
            inputs = definition, kept, settings
            if (known := self._prepared.get(name)) and known.inputs == inputs:
                tools[name] = known
                continue
            hinted = definition | {"annotations": kept.annotations} if kept else definition
            if tool := to_tool(self._server_id, hinted, settings.entries):
                binding = ToolBinding(tool, partial(run, tool, settings.requester.location), **common)
                # `tool.destructive` is checked too, because the config's annotations override the server's.
                if kept and kept.turned_destructive and tool.destructive:
                    binding = binding.with_server(auto_approvable=False)
                requires_task = definition.get("execution", {}).get("taskSupport") == "required"
                tools[name] = ServerTool(binding, requires_task, inputs)
        return tools

    def _build_features(self, listed: Listed) -> Iterator[tuple[Identity, tuple[object, ToolBinding]]]:
        id = self._server_id
        entries, requester = self._settings
        found: dict[Identity, Any] = {Identity("prompt", id, name): each for name, each in listed.prompts.items()}
        found |= {Identity("skill", id, name): each for name, each in listed.skills.items()}
        if listed.has_resources:
            found[resource_reader(id)] = self._lists.resources_revision
        tools = listed.tools or {}
        reasons = (self._reason_to_leave_out(entry, tools) for entry in entries if found)
        self.features_left_out = next(filter(None, reasons), None)
        if not found or self.features_left_out:
            return
        unpinned = tuple(filter(None, (to_tool(id, tools[key], entries) for key in self.pin_filter.left_out["tools"])))
        for identity, definition in found.items():
            inputs = definition, unpinned, self._settings
            if identity in self._features and self._features[identity][0] == inputs:
                yield identity, self._features[identity]
            elif all(entry.resources or passes_filter(id, identity.name, entry) for entry in entries):
                # The resource reader waits for the list of skills, because it must know which files belong to them.
                common = self._common_fields(self._settings, "prompts" if identity.kind == "prompt" else "skills")
                binding = replace(feature_bindings.bind(identity, definition, requester), yields_name=True, **common)
                binding = binding.with_server(
                    features=requester,
                    is_resource_reader=identity.kind == "resources",
                    needs_unrestricted_tools=not all(entry.resources for entry in entries),
                    left_out_tools=unpinned,
                )
                yield identity, (inputs, binding)

    def _reason_to_leave_out(self, entry: ServerEntry, tools: Definitions) -> str | None:
        """A filtered tool leaves the features out, because a resource may expose the data that the filter guards."""
        if entry.resources is not None:
            return None if entry.resources else 'its entry has "resources": false'
        filtered = (name for name in tools if not passes_filter(self._server_id, name, entry))
        return next((f'its "tool_filter" excludes "{shorten(name)}"' for name in filtered), None)
