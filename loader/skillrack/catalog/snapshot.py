"""The catalog at one moment. A snapshot never changes, so readers need no lock."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property

from skillrack.schema.validator import Validator
from skillrack.types.binding import ToolBinding
from skillrack.types.names import Identity, sanitize
from skillrack.types.tool import Tool


class Entry:
    """A binding under its final name, with what is derived from it on demand."""

    def __init__(self, name: str, identity: Identity, binding: ToolBinding, *, trusted: bool = True) -> None:
        self.name = name
        self.identity = identity
        self.binding = binding
        self.trusted = trusted
        """False for what a tenant has added."""
        self.tool = binding.tool if binding.tool.name == name else replace(binding.tool, name=name)

    @cached_property
    def aliases(self) -> tuple[str, ...]:
        """Every name by which a restriction matches, the final one first, so that renaming never evades one."""
        unsanitized = self.identity.unsanitized_name
        return tuple(dict.fromkeys((self.name, self.identity.qualified_name, unsanitized, sanitize(unsanitized))))

    @cached_property
    def input_validator(self) -> Validator:
        return Validator(self.tool.input_schema)

    @cached_property
    def output_validator(self) -> Validator | None:
        return None if self.tool.output_schema is None else Validator(self.tool.output_schema)

    @cached_property
    def variants(self) -> dict[Hashable, Tool]:
        """A cache of the tool with arguments hidden, by the hidden fields. All policies share it."""
        return {}


class Snapshot:
    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.entries = entries

    @cached_property
    def ordered(self) -> tuple[Entry, ...]:
        """Sorted by name."""
        return tuple(map(self.entries.__getitem__, sorted(self.entries)))

    @cached_property
    def server_tools(self) -> Mapping[str, list[Entry]]:
        """By server id, the tools that the server itself lists."""
        by_server: dict[str, list[Entry]] = {}
        for entry in self.entries.values():
            if entry.identity.kind == "mcp":
                by_server.setdefault(entry.identity.server, []).append(entry)
        return by_server
