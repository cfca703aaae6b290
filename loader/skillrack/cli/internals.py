"""All that the commands need of a registry and hosts do not. No other command reads a private name."""

from typing import TYPE_CHECKING, Any

from skillrack.core.catalog import Entry
from skillrack.core.view import View
from skillrack.model.result import Result, parts
from skillrack.model.tool import Tool
from skillrack.registry import Registry

if TYPE_CHECKING:
    from skillrack.sources.skills.skill import Skill


def entries(view: View) -> tuple[Entry, ...]:
    """Every tool of the registry, whoever may see it."""
    return view._window.hub.catalog.snapshot.ordered


def permitted(view: View) -> list[Entry]:
    """What the view's policy lets some caller use, whatever role or invoker that takes."""
    window = view._window
    rules = window.scope.rules(window.hub.rulebooks)
    return [
        entry for entry in entries(view) if rules.shows(entry) and (not entry.offer.conduit or view.get(entry.name))
    ]


def why_it_asks(view: View, name: str) -> str | None:
    """Why a call would need approval. None if it runs unasked."""
    ruling = view._window.find(name)
    return ruling.reason if ruling else None


def skills_by_root(registry: Registry) -> dict[str, list["Skill"]]:
    """Each skill that could be read, an overridden one too."""
    roots = registry._skills.roots if registry._skills else []
    return {root.tree.root.path: list(root.skills.values()) for root in roots}


def skill_of(registry: Registry, tool: Tool) -> "Skill | None":
    return registry._skills.named(tool.original_name) if registry._skills and tool.kind == "skill" else None


def content(result: Result) -> list[dict[str, Any]]:
    """`result.content` as JSON, without importing the types of blocks for plain text: that would double a run."""
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else part.model_dump(mode="json", by_alias=True, exclude_none=True)
        for part in parts(result)
    ]
