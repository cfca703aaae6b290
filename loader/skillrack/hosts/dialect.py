"""What one provider takes, and a view's tools rewritten to fit. One bad tool would fail the whole request."""

import logging
import marshal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from skillrack.hosts import repairs
from skillrack.hosts.repairs import Repair, Schema
from skillrack.schema.validator import Validator
from skillrack.search import compact
from skillrack.types import jsondata, limits
from skillrack.types.text import printable, replace_surrogates, shorten
from skillrack.types.tool import Tool
from skillrack.view import View

log = logging.getLogger("skillrack")

# How many translations are kept beyond twice the longest listing.
_SPARE_TRANSLATIONS = 1024
# These lose nothing and are needed often, so they are not worth a warning.
_QUIET = (repairs.root_type, repairs.root_properties, repairs.array_items, repairs.reference_siblings)

IMAGES = dict.fromkeys(("image/png", "image/jpeg", "image/gif", "image/webp"), 20 * limits.MIB)
PDF = {"application/pdf": 20 * limits.MIB}


class Definition(NamedTuple):
    tool: Tool
    name: str
    description: str
    schema: Schema
    """The caller's own copy."""


class Objection(NamedTuple):
    message: str
    """What a provider would reject, and what its adapter does about that."""
    left_out: bool
    """No repair fits, so the adapter does not offer the tool."""


class Translation(NamedTuple):
    name: str
    schema: bytes | None
    """Marshalled, which is the quickest way to a fresh copy. None for a tool that is left out."""
    objection: Objection | None = None
    level: int = logging.DEBUG


class _Memory:
    """Translations by the tool's id, as equal tools may differ in their bytes. Holding a tool keeps its id its own."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Tool, Translation]] = {}
        self._longest = 0

    def translations(self, tools: Sequence[Tool], translate: Callable[[Tool], Translation]) -> list[Translation]:
        self._longest = max(self._longest, len(tools))
        if len(self._known) > 2 * self._longest + _SPARE_TRANSLATIONS:
            self._known = {id(tool): kept for tool in tools if (kept := self._known.get(id(tool)))}
        known = self._known
        for tool in tools:
            if id(tool) not in known:
                known[id(tool)] = tool, (translation := translate(tool))
                if translation.objection:
                    log.log(translation.level, "%s", translation.objection.message)
        return [known[id(tool)][1] for tool in tools]


@dataclass(frozen=True, eq=False)
class Dialect:
    label: str
    repairs: tuple[Repair, ...]
    media: Mapping[str, int] = field(default_factory=dict)
    """The media types that a result may hold, each with its longest base64 text."""
    most_tools: int | None = None
    alias: Callable[[str], str] | None = None
    """The provider's name for a tool, where it refuses some."""
    _memory: _Memory = field(default_factory=_Memory, init=False)

    def definitions(self, view: View) -> list[Definition]:
        tools = view.tools()
        if self.most_tools is not None and len(tools) > self.most_tools:
            _warn_of_cap(self, id(tools[0]), tools[0], len(tools))
            tools = view.view(compact=()).tools()
        found = {}
        for tool, (name, schema, _, _) in zip(tools, self._memory.translations(tools, self.translate), strict=True):
            if schema is not None:
                found[name] = Definition(
                    tool, name, replace_surrogates(tool.description or tool.title), marshal.loads(schema)
                )
        return list(found.values())

    def route(self, view: View, name: str) -> tuple[View, str]:
        """The view and the name under which a model's call runs."""
        if self.most_tools is not None and name in (compact.SEARCH_TOOLS.name, compact.CALL_TOOL.name):
            # Whatever the count is now: it may have been past the cap when the model was asked.
            return view.view(compact=True), name
        if self.alias and (self.alias(name) != name or view.get(name) is None):
            return view, {self.alias(tool.name): tool.name for tool in view.tools()}.get(name, name)
        return view, name

    def translate(self, tool: Tool) -> Translation:
        name = self.alias(tool.name) if self.alias else tool.name
        try:
            schema = jsondata.copy(tool.input_schema)
            faults = {repair: fault for repair in self.repairs if (fault := repair(schema))}
            if faults:
                # A reference may have pointed into a part that has moved.
                Validator(schema)
        # A schema is valid with anything at all under keywords that its own draft does not know.
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            why = printable(shorten(str(error), 300))
            message = f"{self.label} would reject {tool.name}, so it is left out: its schema is past repair ({why})."
            return Translation(name, None, Objection(message, left_out=True), logging.WARNING)
        said = [f"{fault} (repaired)" for fault in faults.values()]
        if name != tool.name:
            said.append(f"its name is not allowed (offered as {name})")
        if not said:
            return Translation(name, marshal.dumps(schema))
        level = logging.WARNING if faults.keys() - _QUIET else logging.DEBUG
        message = f"{self.label} would reject {tool.name} as it is: {'; '.join(said)}."
        return Translation(name, marshal.dumps(schema), Objection(message, left_out=False), level)


@lru_cache(maxsize=64)
def _warn_of_cap(dialect: Dialect, _id: int, _first: Tool, count: int) -> None:
    """Remembered, so said once for each listing."""
    log.warning(
        "%s takes %s tools and this view lists %s, so the model gets the compact view: search_tools and call_tool. "
        "To choose what is listed beside them, pass view.view(compact=[patterns]).",
        dialect.label,
        dialect.most_tools,
        count,
    )


COMMON_REPAIRS = (repairs.old_draft, repairs.root_branches, repairs.root_type)
OPENAI_REPAIRS = (*COMMON_REPAIRS, repairs.root_properties, repairs.array_items)

ANY_PROVIDER = Dialect("A model provider", (*OPENAI_REPAIRS, repairs.property_keys), IMAGES)
"""For frameworks, which do not say whose model they will ask."""
