"""The schema that a model is shown when some of a tool's fields are hidden. Calls are checked against the original."""

import logging
from collections.abc import Iterable
from itertools import count
from typing import Any

from skillrack.core.schema.fields import Field, Fields, casefold, drop_fields, fields_below, is_within
from skillrack.core.schema.references import References
from skillrack.core.schema.traversal import (
    DEFINITION_KEYWORDS,
    DEPENDENT_KEYWORDS,
    SAME_FIELD_KEYWORDS,
    SCHEMA_KEYWORDS,
    children,
    join_pointer,
    resolve_ref,
    split_pointer,
    subschemas,
)
from skillrack.core.schema.validator import Validator
from skillrack.support import jsondata, limits
from skillrack.support.jsondata import JsonObject

log = logging.getLogger("skillrack")

# Copies of definitions can multiply without end, so their depth and their total size are limited.
_MAX_COPY_DEPTH = 40
_MIN_COPY_BYTES = 1024

_IDENTIFIER_KEYWORDS = ("$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor")


def hide_fields(schema: JsonObject, fields: Iterable[Field]) -> JsonObject:
    """Return a valid copy of `schema` without `fields`. If none can be made, return a schema for any object."""
    try:
        original = _with_pointers(schema)
        shown: JsonObject = jsondata.copy(original)
        _Hider(original).hide(shown, tuple(dict.fromkeys(map(casefold, fields))))
        _rebuild_definitions(shown, original)
        if shown != schema:
            Validator(jsondata.copy(shown))
    except Exception as error:
        # The other tools must still be listed, and this one's hidden fields must not be.
        log.warning("A tool is listed without its arguments, as its hidden ones cannot be taken out: %s", error)
        return {"type": "object"}
    return shown


def _with_pointers(schema: JsonObject) -> JsonObject:
    """Return a copy whose references are all pointers from the root, so that any part of it can be copied elsewhere."""
    references = References(jsondata.sanitize(schema))
    if not any(map(references.targets, references.schemas)):
        return references.root
    for part in references.schemas:
        for keyword, target in references.targets(part).items():
            if keyword != "$ref" or resolve_ref(references.root, part[keyword]) is not target.schema:
                del part[keyword]
                part["$ref"] = join_pointer(target.path)
        for keyword in _IDENTIFIER_KEYWORDS if part is not references.root else ():
            part.pop(keyword, None)
    return references.root


def _copy_definition(schema: JsonObject) -> JsonObject:
    """Return a copy of `schema` without what only belongs at the root."""
    left_out = ("$schema", *DEFINITION_KEYWORDS, *_IDENTIFIER_KEYWORDS)
    return {keyword: jsondata.copy(value) for keyword, value in schema.items() if keyword not in left_out}


class _Hider:
    """Takes fields out of a copy of `root`."""

    def __init__(self, root: JsonObject) -> None:
        self._root = root
        self._bytes_left = limits.DEFINITION_BYTES

    def hide(self, schema: Any, fields: Fields, followed: tuple[str, ...] = (), depth: int = 0) -> None:
        if not isinstance(schema, dict) or not fields:
            return
        reference = schema.get("$ref")
        if isinstance(target := resolve_ref(self._root, reference), dict):
            del schema["$ref"]
            # The model sees "anything" for a definition inside itself, and past the limits.
            if reference not in followed and self._bytes_left >= 0 and depth <= _MAX_COPY_DEPTH:
                self._inline(schema, target)
            self.hide(schema, fields, (*followed, str(reference)), depth + 1)
            return
        self._drop_mentions(schema, fields)
        negated = jsondata.copy(schema.get("not"))
        for _, branch in children(schema, SAME_FIELD_KEYWORDS):
            self.hide(branch, fields, followed, depth + 1)
        # "Not with this field" would have become "not at all".
        if schema.get("not") != negated:
            del schema["not"]
        for name, member in schema.get("properties", {}).items():
            self.hide(member, fields_below(fields, name), (), depth + 1)
        # These may describe the parent of a nested field, under any name.
        nested = tuple(field[1:] for field in fields if len(field) > 1 and not _declares(schema, field[0]))
        for _, member in children(schema, ("patternProperties", "additionalProperties", "unevaluatedProperties")):
            self.hide(member, nested, (), depth + 1)

    def _inline(self, schema: JsonObject, target: JsonObject) -> None:
        """Other fields may share a definition, so this one gets a copy of its own."""
        own = _copy_definition(target)
        self._bytes_left -= max(len(jsondata.compact(own)), _MIN_COPY_BYTES)
        if own.keys() & schema.keys() <= {"title", "description", "default"}:
            schema.update(own | schema)
        else:
            schema.setdefault("allOf", []).append(own)

    def _drop_mentions(self, schema: JsonObject, fields: Fields) -> None:
        """Remove `fields` from each keyword that names properties or holds sample data."""
        drop_fields([schema.get(keyword) for keyword in ("default", "examples", "example", "const", "enum")], fields)
        lists = [schema.get("required")]
        for keyword in ("properties", "dependentRequired", *DEPENDENT_KEYWORDS):
            if isinstance(by_name := schema.get(keyword), dict):
                schema[keyword] = {name: held for name, held in by_name.items() if not is_within(fields, name)}
                lists += schema[keyword].values()
        if isinstance(names := schema.get("propertyNames"), dict):
            lists.append(names.get("enum"))
        for listed in lists:
            if isinstance(listed, list):
                listed[:] = [name for name in listed if not is_within(fields, name)]
        # Draft 4 does not allow an empty list.
        if schema.get("required") == [] and "draft-04" in self._root.get("$schema", ""):
            del schema["required"]
        if isinstance(tag := schema.get("discriminator"), dict) and is_within(fields, tag.get("propertyName")):
            del schema["discriminator"]


def _declares(schema: JsonObject, name: str) -> bool:
    return any(key.casefold() == name for key in schema.get("properties", ()))


def _rebuild_definitions(shown: JsonObject, original: JsonObject) -> None:
    """Keep only the definitions that are still used, since the others may show a hidden field.

    A reference into a definition, or to a schema that has been removed, gets a definition of its own.
    """
    for part in References(original).schemas:
        keys = split_pointer(part["$ref"]) if str(part.get("$ref")).startswith("#/") else []
        # Definitions can also be under an unknown keyword, such as OpenAPI's "components".
        if keys and keys[0] not in SCHEMA_KEYWORDS:
            shown.pop(keys[0], None)
    for part in subschemas(shown):
        for keyword in DEFINITION_KEYWORDS:
            part.pop(keyword, None)

    taken = original.get("$defs", {})
    new_names = (name for number in count(1) if (name := f"Shared{number}") not in taken)
    definitions: dict[str, JsonObject] = {}
    new_references: dict[str, str] = {}
    pending = [shown]
    for schema in pending:
        for part in subschemas(schema):
            reference = part.get("$ref", "")
            target = resolve_ref(original, reference)
            if target is None or resolve_ref(shown, reference) is not None:
                continue
            if reference not in new_references:
                keys = split_pointer(reference)
                keyword, name = (
                    keys if len(keys) == 2 and keys[0] in DEFINITION_KEYWORDS else ("$defs", next(new_names))
                )
                definition = _copy_definition(target) if isinstance(target, dict) else target
                definitions.setdefault(keyword, {})[name] = definition
                new_references[reference] = join_pointer((keyword, name))
                pending.append(definition)
            part["$ref"] = new_references[reference]
    shown.update(definitions)
