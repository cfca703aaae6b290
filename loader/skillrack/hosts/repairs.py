"""Rewrites of valid schemas that a provider rejects. The checkpoint still validates against the original.

Each one changes a private copy in place, and gives the fault that it mended, or None.
"""

import re
from collections.abc import Callable
from typing import Any

from skillrack.schema.validator import repair_schema, resolve_ref, subschemas
from skillrack.types import jsondata

Schema = dict[str, Any]
Repair = Callable[[Schema], str | None]

_NOT_AT_ROOT = ("$ref", "allOf", "anyOf", "oneOf", "not", "enum", "const")
_PLAIN_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


def root_branches(schema: Schema) -> str | None:
    found = [key for key in _NOT_AT_ROOT if key in schema]
    if not found:
        return None
    variants, required = _Fields(schema).of(schema)
    choices = [branch.get("required") for key in ("anyOf", "oneOf") for branch in _branches(schema, key)]
    for key in found:
        del schema[key]
    schema["properties"] = {
        name: jsondata.copy(each[0] if len(each) == 1 else {"anyOf": each})
        for name, each in ((name, list(distinct.values())) for name, distinct in variants.items())
    }
    if required:
        schema["required"] = list(required)
    if choices and all(choices):
        _remark(schema, f"Give one of these sets of arguments: {jsondata.readable(choices)}.")
    return f"its schema has {' and '.join(found)} at the root"


class _Fields:
    """The properties that a schema's branches name, and those that are required whichever branch is taken."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._variants: dict[str, dict[str, Any]] = {}
        # By id, so that references neither loop nor multiply the work.
        self._required: dict[int, dict[str, None]] = {}

    def of(self, schema: Schema) -> tuple[dict[str, dict[str, Any]], dict[str, None]]:
        return self._variants, self._visit(schema)

    def _visit(self, schema: Any) -> dict[str, None]:
        if not isinstance(schema, dict):
            return {}
        if id(schema) in self._required:
            return self._required[id(schema)]
        required = self._required[id(schema)] = dict.fromkeys(schema.get("required", ()))
        for name, field in schema.get("properties", {}).items():
            self._variants.setdefault(name, {}).setdefault(jsondata.compact(field), field)
        for part in (*_branches(schema, "allOf"), self._referent(schema.get("$ref"))):
            required.update(self._visit(part))
        for key in ("anyOf", "oneOf"):
            if each := [self._visit(branch) for branch in _branches(schema, key)]:
                required.update({name: None for name in each[0] if all(name in other for other in each)})
        return required

    def _referent(self, reference: str | None) -> Any:
        if reference is None:
            return None
        if (found := resolve_ref(self._root, reference)) is None:
            raise ValueError("a reference at its root is not a pointer into the schema")
        return found


def root_type(schema: Schema) -> str | None:
    if schema.get("type") == "object":
        return None
    schema["type"] = "object"
    return 'the type of its schema is not just "object"'


def root_properties(schema: Schema) -> str | None:
    if "properties" in schema:
        return None
    schema["properties"] = {}
    return "its schema has no properties"


def old_draft(schema: Schema) -> str | None:
    """Providers read every schema as draft 2020-12, whatever it says of itself."""
    tuples = [part for part in subschemas(schema) if isinstance(part.get("items"), list)]
    flags = ("exclusiveMinimum", "exclusiveMaximum")
    if not tuples and not any(isinstance(part.get(flag), bool) for part in subschemas(schema) for flag in flags):
        return None
    for part in tuples:
        part["prefixItems"], part["items"] = part["items"], part.pop("additionalItems", {})
    schema.pop("$schema", None)
    mended = dict(repair_schema(schema))
    schema.clear()
    schema.update(mended)
    return "its schema uses keywords of an older draft"


def array_items(schema: Schema) -> str | None:
    bare = [part for part in subschemas(schema) if "items" not in part and "array" in _types(part)]
    for part in bare:
        part["items"] = {}
    return "an array has no items" if bare else None


def reference_siblings(schema: Schema) -> str | None:
    crowded = [part for part in subschemas(schema) if "$ref" in part and len(part) > 1]
    for part in crowded:
        part.setdefault("allOf" if "anyOf" in part else "anyOf", []).append({"$ref": part.pop("$ref")})
    return "a $ref has other keywords beside it" if crowded else None


def property_keys(schema: Schema) -> str | None:
    """Such a property moves into the description. A model still sends it under its own name."""
    first = None
    # Lazily, so that what has moved is not visited: text quoted within quoted text would double at each level.
    for part in subschemas(schema):
        properties = part.get("properties", {})
        if not (moved := {key: properties.pop(key) for key in list(properties) if not _PLAIN_KEY.fullmatch(key)}):
            continue
        first = next(iter(moved)) if first is None else first
        _remark(part, f"It also takes these properties: {jsondata.readable(moved)}.")
        if needed := [key for key in part.get("required", ()) if key in moved]:
            part["required"] = [key for key in part["required"] if key not in moved]
            _remark(part, f"Required: {jsondata.readable(needed)}.")
        part.pop("additionalProperties", None)
    return None if first is None else f"the property name {first[:80]!r} is not allowed"


def _branches(schema: Schema, key: str) -> list[Schema]:
    return [branch if isinstance(branch, dict) else {} for branch in schema.get(key, ())]


def _types(schema: Schema) -> list[Any]:
    kind = schema.get("type")
    return kind if isinstance(kind, list) else [kind]


def _remark(schema: Schema, text: str) -> None:
    schema["description"] = f"{schema.get('description', '')} {text}".lstrip()
