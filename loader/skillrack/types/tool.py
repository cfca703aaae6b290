"""One tool, as a model and a host see it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["builtin", "python", "mcp", "skill"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Tool:
    """A tool's definition. The schemas and `meta` are shared between callers: copy one before you change it."""

    name: str
    """Unique in the registry, and valid for model providers."""
    title: str
    kind: Kind
    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None = None
    version: str | None = None
    server: str | None = None
    """The id of the server that offers it."""
    original_name: str
    """The name as its server, skill file or function spelt it."""
    read_only: bool = False
    idempotent: bool = False
    destructive: bool | None = None
    """None where the tool does not say."""
    meta: dict[str, Any] = field(default_factory=dict)
    """A skill's frontmatter or a server tool's `_meta`; always fit for JSON."""
    annotations: dict[str, Any] = field(default_factory=dict)
    """The MCP annotations that the three flags come from."""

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
