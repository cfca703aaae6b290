"""Finding the schemas inside a schema. These functions also accept a schema that is not valid."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any
from urllib.parse import quote, unquote

from skillrack.support.jsondata import JsonObject
from skillrack.support.text import shorten

Path = tuple[str | int, ...]
"""The keys and indexes that lead to a place in JSON data."""

BRANCH_KEYWORDS = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
"""The keywords whose schemas describe the same value as the schema that holds them."""
DEPENDENT_KEYWORDS = ("dependentSchemas", "dependencies")
"""The keywords that map a property's name to a schema for the object that has the property."""
PROPERTY_KEYWORDS = ("properties", "patternProperties", "additionalProperties", "unevaluatedProperties")
ITEM_KEYWORDS = ("items", "prefixItems", "additionalItems", "contains", "unevaluatedItems")
DEFINITION_KEYWORDS = ("$defs", "definitions")
REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")
SAME_VALUE_KEYWORDS = (*BRANCH_KEYWORDS, *DEPENDENT_KEYWORDS)
SAME_FIELD_KEYWORDS = (*SAME_VALUE_KEYWORDS, *ITEM_KEYWORDS)
"""A policy's field leads through lists, so the schemas of a list's items describe the same field."""

DIRECT_KEYWORDS = frozenset(
    (*BRANCH_KEYWORDS, *ITEM_KEYWORDS, "additionalProperties", "unevaluatedProperties", "propertyNames")
)
"""The keywords that hold a schema or a list of schemas."""
MAP_KEYWORDS = frozenset(("properties", "patternProperties", *DEPENDENT_KEYWORDS, *DEFINITION_KEYWORDS))
"""The keywords that hold schemas by name."""
SCHEMA_KEYWORDS = DIRECT_KEYWORDS | MAP_KEYWORDS

_KEYWORD_TYPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys((*MAP_KEYWORDS, "dependentRequired"), dict),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems", "required", "enum"), list),
    "type": (str, list),
    "items": (dict, list, bool),
    "pattern": str,
}
TYPE_NAMES: dict[type, tuple[str, ...]] = {
    dict: ("object",),
    list: ("array",),
    str: ("string",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    type(None): ("null",),
}


def well_formed(schema: JsonObject) -> JsonObject:
    """Return `schema` without the keywords whose value has the wrong JSON type.

    Even a valid schema can have them: in another draft's keywords, and where a reference leads into an unknown keyword.
    """
    return {name: value for name, value in schema.items() if isinstance(value, _KEYWORD_TYPES.get(name, object))}


def children(schema: JsonObject, keywords: Iterable[str] | None = None) -> Iterator[tuple[Path, JsonObject]]:
    """Yield each schema directly inside `schema`, after its path. `keywords` limits where to look."""
    for keyword in list(schema) if keywords is None else keywords:
        held = schema.get(keyword)
        members: Iterable[tuple[str | int, Any]] = ()
        if isinstance(held, dict):
            if keyword in DIRECT_KEYWORDS:
                yield (keyword,), held
            elif keyword in MAP_KEYWORDS:
                members = list(held.items())
        elif isinstance(held, list) and keyword in DIRECT_KEYWORDS:
            members = enumerate(held)
        for key, member in members:
            if isinstance(member, dict):
                yield (keyword, key), member


def subschemas(schema: Any) -> Iterator[JsonObject]:
    """Yield `schema` and every schema in it, but not data such as defaults that only looks like one.

    A caller may change a schema that it has just received, and the traversal then follows the changed one.
    """
    if isinstance(schema, dict):
        yield schema
        # Most schemas hold no others, and this test is much quicker than finding that out.
        if not SCHEMA_KEYWORDS.isdisjoint(schema):
            for _, child in children(schema):
                yield from subschemas(child)


def property_names(schemas: Iterable[JsonObject]) -> frozenset[str]:
    """Return the names of the properties that `schemas` themselves declare."""
    return frozenset(name for schema in schemas for name in well_formed(schema).get("properties", ()))


def reachable(
    schemas: Iterable[Any], successors: Callable[[JsonObject], Iterable[Any]], *, depth_first: bool = False
) -> list[JsonObject]:
    """Return `schemas` and all their successors, well-formed and each once: nearest first, unless `depth_first`."""
    found: dict[int, JsonObject] = {}
    pending = deque(schemas)
    while pending:
        schema = pending.popleft()
        if isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = well_formed(schema)
            if depth_first:
                pending.extendleft(reversed(list(successors(schema))))
            else:
                pending.extend(successors(schema))
    return list(found.values())


def item_schema(array: JsonObject, index: int) -> Any:
    """Return the schema that `array` has for its item at `index`, or None."""
    prefix = array.get("prefixItems", [])
    rest = array.get("items")
    if isinstance(rest, list):  # A tuple, as older drafts write it.
        prefix = rest
        rest = array.get("additionalItems")
    return prefix[index] if isinstance(prefix, list) and index < len(prefix) else rest


def split_pointer(reference: str) -> list[str]:
    """Return the keys of a reference such as `#/$defs/Name`."""
    return [part.replace("~1", "/").replace("~0", "~") for part in unquote(reference).split("/")[1:]]


def join_pointer(path: Path) -> str:
    """Return the reference to `path` from the root."""
    return "#" + "".join("/" + quote(str(key).replace("~", "~0").replace("/", "~1"), safe="$") for key in path)


def resolve_ref(root: JsonObject, reference: Any) -> Any:
    """Return what a JSON pointer such as `#/$defs/Name` leads to in `root`, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    return reduce(member, split_pointer(reference), root)


def member(node: Any, key: str) -> Any:
    """Return the property or the item of `node` that one key of a JSON pointer names, or None."""
    if isinstance(node, list) and key.isdecimal() and int(key) < len(node):
        return node[int(key)]
    return node.get(key) if isinstance(node, dict) else None


def format_path(path: Path) -> str:
    """Return `path` as a message shows it, such as `items.0.name`."""
    return shorten(".".join(map(str, path)))
