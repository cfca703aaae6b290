"""What one provider accepts, and a view's tools rewritten to fit. One rejected tool would fail the whole request."""

import json
import logging
import marshal
from bisect import insort
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from skillrack.core.schema.validator import Validator
from skillrack.core.search import compact
from skillrack.core.state import RegistryState
from skillrack.hosts import repairs
from skillrack.hosts.output import IMAGES
from skillrack.hosts.repairs import Repair
from skillrack.model.tool import READ_RESULT, Tool
from skillrack.support import jsondata
from skillrack.support.cache import LruCache
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import printable, replace_surrogates, shorten
from skillrack.view import View, scope_of

log = logging.getLogger("skillrack")

_MAX_CACHED_BYTES = 32_000_000
# An entry of the cache takes about this much memory besides its schema.
_ENTRY_BYTES = 500
# `read_result` needs the compact view too, because it reads a result of `search_tools` only in a view with that tool.
_COMPACT_NAMES = (compact.SEARCH_TOOLS.name, compact.CALL_TOOL.name, READ_RESULT.name)
_TOO_MANY_TOOLS = (
    "%s takes %s tools and this view needs %s, so the model gets the compact view: search_tools and call_tool. "
    "To choose what is listed beside them, pass view.view(compact=[patterns])."
)


class Incompatibility(NamedTuple):
    """Why a provider would reject a tool's definition.

    Attributes:
        message: What the provider would reject, and what its adapter does about it.
        left_out: True if no repair is possible, so that the adapter does not list the tool.
    """

    message: str
    left_out: bool


class Translation(NamedTuple):
    """A tool's schema as one provider accepts it."""

    schema: bytes
    """Marshalled, which loads twice as fast as JSON. Empty for a tool that is left out."""
    incompatibility: Incompatibility | None
    log_level: int


class ListedTool(NamedTuple):
    """A tool as one provider accepts it. Listings share it, and copy only the schema."""

    original: Tool
    name: str
    description: str
    schema: bytes

    def input_schema(self) -> JsonObject:
        """Return a fresh copy, which the caller may change."""
        copy: JsonObject = marshal.loads(self.schema)
        return copy


# Translations outlive a reload, so that a tool which has not changed is not repaired and warned about again.
_TRANSLATIONS: WeakKeyDictionary[RegistryState, LruCache[object, Translation]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class ProviderRules:
    """The limits of one provider's API on tools and results."""

    label: str
    repairs: tuple[Repair, ...]
    media_types: frozenset[str] = frozenset()
    scales_images: bool = False
    max_tools: int | None = None
    alias: Callable[[str], str] | None = None
    """Gives the name to list a tool under, for a provider that rejects some names."""

    def list_tools(self, view: View, reader: Tool | None = None, reader_name: str = "") -> list[ListedTool]:
        """Return a shared list of the view's tools, with `reader` (`read_result`) as `reader_name`."""
        count = len(view.tools()) + (reader is not None)
        if self.max_tools is not None and count > self.max_tools:
            warn = partial(log.warning, _TOO_MANY_TOOLS, self.label, self.max_tools, count)
            scope_of(view).cached(("warned of too many tools", self), warn)
            view = view.view(compact=())

        def build() -> list[ListedTool]:
            tools = list(view.tools())
            # Without other tools there can be no result to read.
            if reader and tools:
                insort(tools, replace(reader, name=reader_name), key=attrgetter("name"))
            return self.fit(view, tools)

        scope = scope_of(view)
        # What one conversation keeps must not get into a cache that views share.
        return build() if scope.kept_listing() else scope.cached(("listing", self, reader_name), build)

    def fit(self, view: View, tools: Iterable[Tool]) -> list[ListedTool]:
        """Return some of the view's tools as the provider accepts them, without those that cannot be repaired."""
        empty: LruCache[object, Translation] = LruCache(_MAX_CACHED_BYTES, lambda each: len(each.schema) + _ENTRY_BYTES)
        cache = _TRANSLATIONS.setdefault(scope_of(view).state, empty)
        by_name = {}
        for tool in tools:
            key = self, tool.name, sha256(json.dumps(tool.input_schema).encode()).digest()
            if (translation := cache.get(key)) is None:
                translation = cache.put(key, self.translate(tool))
                if translation.incompatibility:
                    log.log(translation.log_level, "%s", translation.incompatibility.message)
            if translation.schema:
                name = self.alias(tool.name) if self.alias else tool.name
                description = replace_surrogates(tool.description or tool.title)
                by_name[name] = ListedTool(tool, name, description, translation.schema)
        return list(by_name.values())

    def route(self, view: View, name: str) -> tuple[View, str]:
        """Return the view and the name under which a model's call runs."""
        if self.max_tools is not None and name in _COMPACT_NAMES:
            # Whatever the number of tools is now, it may have been past the limit when the model was asked.
            return view.view(compact=True), name
        if self.alias and (self.alias(name) != name or view.get(name) is None):
            return view, {self.alias(tool.name): tool.name for tool in view.tools()}.get(name, name)
        return view, name

    def translate(self, tool: Tool) -> Translation:
        try:
            schema = jsondata.copy(tool.input_schema)
            problems = {repair: problem for repair in self.repairs if (problem := repair(schema))}
            if problems:
                # A reference may have pointed into a part that a repair has moved.
                Validator(schema)
        # A valid schema may hold any value under a keyword that its own draft does not know.
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
            why = printable(shorten(str(error), 300))
            message = (
                f"{self.label} would reject {tool.name}, so it is left out: its schema cannot be repaired ({why})."
            )
            return Translation(b"", Incompatibility(message, left_out=True), logging.WARNING)
        changes = [f"{problem} (repaired)" for problem in problems.values()]
        if self.alias and (name := self.alias(tool.name)) != tool.name:
            changes.append(f"its name is not allowed (listed as {name})")
        level = logging.WARNING if problems.keys() - repairs.ROUTINE else logging.DEBUG
        message = f"{self.label} would reject {tool.name} as it is: {'; '.join(changes)}."
        # Going through JSON leaves only plain types, which marshal needs, and no part that two places share.
        packed = marshal.dumps(json.loads(json.dumps(schema)))
        return Translation(packed, Incompatibility(message, False) if changes else None, level)


_ALL_REPAIRS = (*repairs.OPENAI, repairs.property_keys, repairs.reference_siblings)
ANY_PROVIDER = ProviderRules("A model provider", _ALL_REPAIRS, IMAGES, scales_images=True)
"""For frameworks, which do not say which provider they will call. Anthropic has the lowest limits on images."""
