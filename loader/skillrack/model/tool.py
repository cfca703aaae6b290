"""One tool, as a model and a host see it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

Kind = Literal["builtin", "python", "mcp", "skill", "prompt"]
COMMAND_KINDS: tuple[Kind, ...] = ("skill", "prompt")
"""The kinds whose result is instructions for a model. A user can run them as slash commands."""
SearchKind = Literal["tool", Kind]
"""What a search can be limited to. "tool" is every kind but skills and prompts."""
SEARCH_KINDS = get_args(SearchKind)


@dataclass(frozen=True, slots=True, kw_only=True)
class Tool:
    """A tool's definition. The schemas and `meta` are shared between callers: copy one before you change it.

    Attributes:
        name: Unique in the registry, and valid for model providers.
        title: A name for people.
        kind: "python", "mcp", "skill", "prompt" (a server's) or "builtin".
        description: What a model chooses the tool by.
        input_schema: The JSON Schema of its arguments, without those that the view's policy hides or fixes.
        output_schema: The JSON Schema of its structured result, if it has one.
        version: Its version, if it states one.
        server: The id of its MCP server.
        original_name: The name that its server, skill file or function gave it.
        read_only: Whether it declares that it changes nothing.
        idempotent: Whether it declares that repeating a call has no further effect.
        destructive: Whether it declares that it may destroy data; None if it does not say.
        meta: A skill's frontmatter or a server tool's `_meta`, as JSON data.
        annotations: The MCP annotations that the three flags come from.
        icons: The MCP icons of a server's tool or prompt.
    """

    name: str
    title: str
    kind: Kind
    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None = None
    version: str | None = None
    server: str | None = None
    original_name: str
    read_only: bool = False
    idempotent: bool = False
    destructive: bool | None = None
    meta: dict[str, Any] = field(default_factory=dict)
    annotations: dict[str, Any] = field(default_factory=dict)
    icons: tuple[dict[str, Any], ...] = ()

    def __hash__(self) -> int:
        return hash(self.name)


def annotation_fields(annotations: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a Tool that follow from its annotations. Only a real `true` or `false` loosens anything."""
    destructive = None
    if annotations.get("destructiveHint") or annotations.get("requires_approval"):
        destructive = True
    elif annotations.get("destructiveHint") is False or annotations.get("readOnlyHint") is True:
        destructive = False
    return {
        "read_only": annotations.get("readOnlyHint") is True and not destructive,
        "idempotent": annotations.get("idempotentHint") is True,
        "destructive": destructive,
        "annotations": dict(annotations),
    }


def builtin_tool(name: str, description: str, parameters: dict[str, Any], required: list[str], **hints: bool) -> Tool:
    return Tool(
        name=name,
        title=name.replace("_", " ").capitalize(),
        kind="builtin",
        description=description,
        input_schema=object_schema(parameters, required),
        original_name=name,
        **annotation_fields(hints),
    )


def object_schema(parameters: dict[str, Any], required: list[str]) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": "object", "properties": parameters, "additionalProperties": False}
    return schema | {"required": required} if required else schema


MAX_NAME_LENGTH = 64
_INVALID = re.compile(r"[^A-Za-z0-9_-]")


class Identity(NamedTuple):
    """Identifies a tool, whatever name the catalog gives it. `server` is empty for a tool that has none."""

    kind: Kind | Literal["resources"]
    """The tool's kind. A server's resource reader has its own, as the server may have a tool of the same name."""
    server: str
    name: str

    @property
    def qualified_name(self) -> str:
        return f"{self.server}__{self.name}" if self.server else self.name

    @property
    def unsanitized_name(self) -> str:
        return f"{self.server}__{strip_server_prefix(self.server, self.name)}" if self.server else self.name

    @property
    def preferred_name(self) -> str:
        """The name that the tool gets unless that collides. It is valid for every model provider."""
        return sanitize(self.unsanitized_name)[:MAX_NAME_LENGTH] or "_"


READ_RESULT = Identity("builtin", "", "read_result")
SCRIPT_RUNNER = Identity("builtin", "", "run_skill_script")


def is_script_runner(tool: Tool) -> bool:
    """Whether this is the built-in `run_skill_script`, and not a function or a server's tool of the same name."""
    return tool.kind == SCRIPT_RUNNER.kind and tool.original_name == SCRIPT_RUNNER.name


def resource_reader(server: str) -> Identity:
    """The identity of `<server>__read_resource`."""
    return Identity("resources", server, "read_resource")


def strip_server_prefix(server: str, name: str) -> str:
    return name.removeprefix(f"{server}:")


def sanitize(name: str) -> str:
    return _INVALID.sub("_", name)


def listed_server(server: str) -> str:
    """A server's id as a model is told it."""
    return sanitize(server)[:MAX_NAME_LENGTH]


def server_spellings(tool: Tool) -> set[str]:
    """The case-folded names by which a search finds the tool's server."""
    return {tool.server.casefold(), listed_server(tool.server).casefold()} if tool.server else set()
