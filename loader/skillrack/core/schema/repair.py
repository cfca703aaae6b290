"""Repairing harmless errors in a schema, so that its tool can be used.

A tool's schema is part of stored approval digests and pins, so the result for a given schema must never change.
"""

import re
from contextlib import suppress
from typing import Any

from skillrack.core.schema.cost import can_compile, require_quick_compilation
from skillrack.core.schema.references import References
from skillrack.core.schema.traversal import DIRECT_KEYWORDS, MAP_KEYWORDS, resolve_ref, subschemas
from skillrack.core.schema.validator import Validator
from skillrack.support import jsondata
from skillrack.support.jsondata import JsonObject

_TYPES = {name: name for name in ("string", "integer", "number", "boolean", "array", "object", "null")} | {
    "str": "string",
    "int": "integer",
    "long": "integer",
    "float": "number",
    "double": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
    "none": "null",
}
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COUNT_KEYWORDS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_ANNOTATION_TYPES = {
    **dict.fromkeys(("title", "description", "format", "$comment", "contentEncoding", "contentMediaType"), str),
    **dict.fromkeys(("deprecated", "readOnly", "writeOnly"), bool),
    "examples": list,
}


def repair_schema(schema: JsonObject) -> JsonObject:
    """Return `schema` itself if it is valid, or else a copy with its harmless errors repaired.

    Raises:
        ValueError: The schema has another error, or passes a limit. The text says which.
    """
    schema = without_invalid_numbers(schema)
    require_quick_compilation(schema)
    with suppress(ValueError):
        Validator(schema)
        return schema
    repaired: JsonObject = jsondata.copy(schema)
    repaired.pop("$schema", None)
    # The second stage changes more than the first, and so would alter stored digests if it ran without need.
    for part in subschemas(repaired):
        _repair_exclusive_bounds(part)
        if _is_python_pattern(part.get("pattern")) and not can_compile(part["pattern"]):
            del part["pattern"]
    with suppress(ValueError):
        Validator(repaired)
        return repaired
    parts = References(repaired).schemas
    # A schema comes before its properties, whose `required: true` it has to see.
    for part in parts:
        _repair_exclusive_bounds(part)
        _repair_patterns(part)
        _repair_empty_keywords(part)
        _repair_misplaced_keywords(part)
        _repair_required(part)
        _repair_tuple(part)
        _repair_type(part)
        _repair_values(part)
    for part in parts:
        _repair_reference(part, repaired)
    Validator(repaired)
    return repaired


def without_invalid_numbers(schema: JsonObject) -> JsonObject:
    """Return `schema`, or a copy that is valid JSON. A keyword such as `maximum: 1e999` is left out, not made null.

    Raises:
        ValueError: The schema is nested too deeply.
    """
    if jsondata.is_strict(schema):
        return schema
    if jsondata.too_deep(schema):
        raise ValueError(f"it {jsondata.TOO_DEEP}")
    clean: JsonObject = jsondata.sanitize(schema)
    for before, after in zip(References(schema).schemas, References(clean).schemas, strict=False):
        for keyword, value in before.items():
            if isinstance(value, float) and after.get(keyword, value) is None:
                del after[keyword]
    return clean


def _repair_exclusive_bounds(schema: JsonObject) -> None:
    """Draft 4 and OpenAPI 3.0 mark a bound as exclusive with a flag beside it."""
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)


def _repair_patterns(schema: JsonObject) -> None:
    """A regular expression in another dialect is left to the tool to enforce."""
    if isinstance(schema.get("pattern"), str) and not can_compile(schema["pattern"]):
        del schema["pattern"]
    by_pattern = schema.get("patternProperties")
    for pattern in list(by_pattern) if isinstance(by_pattern, dict) else ():
        if not can_compile(pattern):
            del schema["patternProperties"][pattern]
            # The properties that the pattern matched must not become additional ones.
            schema.pop("additionalProperties", None)


def _is_python_pattern(pattern: Any) -> bool:
    try:
        # Unlike most dialects, Python refuses a hyphen after a class, as in [\w-.].
        re.compile(re.sub(r"(\\[wds])-", r"\1\\-", pattern))
    except (re.error, TypeError, RecursionError, OverflowError):
        return False
    return True


def _repair_empty_keywords(schema: JsonObject) -> None:
    """Go writes null for whatever is empty, and PHP writes an empty object as `[]`."""
    for keyword, value in list(schema.items()):
        if value is None and keyword not in ("const", "default"):
            del schema[keyword]
        elif value == [] and keyword in MAP_KEYWORDS:
            schema[keyword] = {}
        elif (value == [] and (keyword in DIRECT_KEYWORDS or keyword in ("type", "dependentRequired"))) or (
            value == "" and keyword in ("type", *_NUMBER_KEYWORDS, *_COUNT_KEYWORDS)
        ):
            del schema[keyword]
        elif isinstance(value, str) and value in _TYPES and keyword in ("items", "additionalProperties"):
            schema[keyword] = {"type": _TYPES[value]}
        elif isinstance(value, dict) and keyword in MAP_KEYWORDS:
            for name, member in value.items():
                if member is None or member == []:
                    value[name] = {}
                elif isinstance(member, str) and member in _TYPES:
                    value[name] = {"type": _TYPES[member]}


def _repair_misplaced_keywords(schema: JsonObject) -> None:
    """Hand-written schemas have the list of required properties among the properties."""
    properties = schema.get("properties")
    if isinstance(properties, dict) and isinstance(properties.get("required"), list) and not schema.get("required"):
        schema["required"] = properties.pop("required")


def _repair_required(schema: JsonObject) -> None:
    """Draft 3 marks a property as required with a flag on the property."""
    required = schema.get("required", [])
    if isinstance(required, bool) or required == {}:
        required = []
    elif isinstance(required, str):
        required = [required]
    if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
        return
    properties = schema.get("properties")
    for name, member in properties.items() if isinstance(properties, dict) else ():
        if isinstance(member, dict) and member.get("required") is True:
            required.append(name)
    if required:
        schema["required"] = list(dict.fromkeys(required))
    else:
        schema.pop("required", None)


def _repair_tuple(schema: JsonObject) -> None:
    """Before 2020, a list under `items` described a tuple."""
    if isinstance(schema.get("items"), list):
        schema.setdefault("prefixItems", schema.pop("items"))
        if "additionalItems" in schema:
            schema["items"] = schema.pop("additionalItems")


def _repair_reference(schema: JsonObject, root: JsonObject) -> None:
    """Follow a tuple that was repaired, and definitions that a generator has put under the other draft's keyword."""
    reference = schema.get("$ref")
    if isinstance(reference, str) and resolve_ref(root, reference) is None:
        reference = re.sub(r"/items(?=/\d)", "/prefixItems", reference)
        renamed = (re.sub(r"^#/(definitions|\$defs)/", f"#/{name}/", reference) for name in ("$defs", "definitions"))
        schema["$ref"] = next(
            (each for each in (reference, *renamed) if resolve_ref(root, each) is not None), reference
        )


def _repair_type(schema: JsonObject) -> None:
    """Hand-written schemas use the type names of their language, and Gemini's are in capitals."""
    stated = schema.get("type")
    names = [str(name).lower() for name in (stated if isinstance(stated, list) else [stated])]
    if "any" in names:
        del schema["type"]
    elif stated is not None and all(name in _TYPES for name in names):
        types = list(dict.fromkeys(_TYPES[name] for name in names))
        schema["type"] = types if isinstance(stated, list) else types[0]


def _repair_values(schema: JsonObject) -> None:
    """Read numbers and booleans that are written as text, and drop what is of the wrong form but restricts nothing."""
    for keyword in (*_NUMBER_KEYWORDS, *_COUNT_KEYWORDS, "uniqueItems", "additionalProperties"):
        value: Any = schema.get(keyword)
        if isinstance(value, str):
            with suppress(ValueError):
                value = schema[keyword] = jsondata.parse(value)
        # Some generators write -1 for "no limit".
        if keyword in _COUNT_KEYWORDS and isinstance(value, int) and value < 0:
            del schema[keyword]
    if schema.get("multipleOf") == 0:
        del schema["multipleOf"]
    for keyword, expected in _ANNOTATION_TYPES.items():
        if keyword in schema and not isinstance(schema[keyword], expected):
            del schema[keyword]
    schema.pop("$schema", None)
    # Before 2019, an `$id` could be a fragment, and some generators give each property its pointer as one.
    identifier = schema.get("$id")
    if isinstance(identifier, str) and identifier.startswith("#"):
        del schema["$id"]
        if re.fullmatch(r"#[A-Za-z_][\w.-]*", identifier, re.ASCII):
            schema["$anchor"] = identifier[1:]
