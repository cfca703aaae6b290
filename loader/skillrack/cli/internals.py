"""All that the commands need of a registry and hosts do not. No other command reads a private name."""

from typing import TYPE_CHECKING, Any

from skillrack.catalog.snapshot import Entry
from skillrack.registry import Registry
from skillrack.types.result import Result, raw_content
from skillrack.types.tool import Tool
from skillrack.view import View, scope_of

if TYPE_CHECKING:
    from skillrack.sources.skills.skill import Skill
    from skillrack.sources.skills.source import SkillSource


def entries(view: View) -> tuple[Entry, ...]:
    """Every tool of the registry, whoever may see it."""
    return scope_of(view).state.catalog.snapshot.ordered


def permitted(view: View) -> list[Entry]:
    """What the view's policy lets some caller use, whatever role or invoker that takes."""
    policy = scope_of(view).policy
    return [
        entry
        for entry in entries(view)
        if policy.permits(entry) and (not entry.binding.is_meta_tool or view.get(entry.name))
    ]


def why_it_asks(view: View, name: str) -> str | None:
    """Why a call would need approval. None if it runs unasked."""
    policy = scope_of(view).find(name)
    return policy.approval_reason if policy else None


def skills_by_root(registry: Registry) -> dict[str, list["Skill"]]:
    """Each skill that could be read, an overridden one too."""
    source = _skill_source(registry)
    return {root.tree.root.path: list(root.skills.values()) for root in (source.roots if source else ())}


def skill_of(registry: Registry, tool: Tool) -> "Skill | None":
    source = _skill_source(registry) if tool.kind == "skill" else None
    return source.named(tool.original_name) if source else None


def _skill_source(registry: Registry) -> "SkillSource | None":
    from skillrack.sources.skills.source import SkillSource

    return scope_of(registry).state.source(SkillSource)


def content(result: Result) -> list[dict[str, Any]]:
    """`result.content` as JSON, without importing the types of blocks for plain text: that would double a run."""
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else part.model_dump(mode="json", by_alias=True, exclude_none=True)
        for part in raw_content(result)
    ]
