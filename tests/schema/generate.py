"""Seeded generators of schemas, of arguments that mostly fit them, and of the mistakes that models make."""

import json

NAMES = ["a", "b", "secret", "options", "tenant"]
SCALARS = [None, True, False, 0, 1, 1.0, 2.5, 41, "", "x", "xy", "41", "true"]
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
DRAFTS = [None, None, DRAFT_7, "https://json-schema.org/draft/2019-09/schema"]
LEAVES = [
    {},
    {"type": "string"},
    {"type": "string", "minLength": 1, "default": "x"},
    {"type": "string", "pattern": "^(?!xy)x"},
    {"type": "integer"},
    {"type": "integer", "minimum": 1, "default": 41},
    {"type": ["number", "null"]},
    {"type": "boolean"},
    {"enum": [1, "x", None]},
    {"const": 41},
]


def random_schema(rng):
    """An input schema with references (by pointer and anchor, some recursive), unions and rare keywords."""
    draft = rng.choice(DRAFTS)
    references = ["#", "#/$defs/One", "#/$defs/Two", "#/properties/secret", "#/$defs/One/properties/a"]
    if draft != DRAFT_7:
        references.append("#two")
    root = _object(rng, 2, references, always=["secret"])
    root["$defs"] = {
        "One": _object(rng, 1, references, always=["a"]),
        "Two": _object(rng, 1, references) | {"$anchor": "two"},
    }
    # A reference that leads only to itself has no defined meaning.
    root["properties"]["secret"] = dict(rng.choice(LEAVES))
    root["$defs"]["One"]["properties"]["a"] = _schema(rng, 1, references[:3])
    if draft == DRAFT_7 and rng.random() < 0.5:
        one, other = rng.sample(NAMES, 2)
        root["dependencies"] = {one: rng.choice([[other], {"required": [other]}])}
    return root | {"$schema": draft} if draft else root


def _object(rng, depth, references, always=()):
    names = dict.fromkeys([*always, *rng.sample(NAMES, rng.randint(1, 3))])
    schema = {"type": "object", "properties": {name: _schema(rng, depth, references) for name in names}}
    schema["required"] = [name for name in names if rng.random() < 0.3]
    one, other = rng.sample(NAMES, 2)
    rare = {
        "additionalProperties": rng.choice([False, {"type": "integer"}]),
        "unevaluatedProperties": False,
        "patternProperties": {"^t": {"type": "string"}},
        "propertyNames": {"maxLength": 6},
        "dependentRequired": {one: [other]},
        "dependentSchemas": {one: {"properties": {other: {"type": "integer"}}}},
        "anyOf": [{"required": [one]}, {"properties": {other: {"type": "integer"}}}],
        "not": {"required": [one, other]},
        "examples": [{one: 1, "options": {other: 1}}],
    }
    schema |= {keyword: value for keyword, value in rare.items() if rng.random() < 0.1}
    if rng.random() < 0.1:
        schema |= {"if": {"required": [one]}, "then": {"properties": {other: {"type": "boolean"}}}}
    return schema


def _schema(rng, depth, references):
    kind = rng.choice(["leaf", "leaf", "reference", *(["object", "object", "array", "union"] if depth else [])])
    if kind == "leaf":
        return dict(rng.choice(LEAVES))
    if kind == "reference":
        return {"$ref": rng.choice(references)} | rng.choice([{}, {}, {"description": "Shared."}, {"type": "object"}])
    if kind == "object":
        return _object(rng, depth - 1, references)
    first, second = (_schema(rng, depth - 1, references) for _ in range(2))
    if kind == "union":
        return {rng.choice(["anyOf", "anyOf", "oneOf", "allOf"]): [first, second]}
    shapes = [
        {"items": first},
        {"items": first, "uniqueItems": True},
        {"prefixItems": [first], "items": second},
        {"prefixItems": [first], "unevaluatedItems": False},
        {"contains": first, "maxContains": 1},
    ]
    return {"type": "array"} | rng.choice(shapes)


def random_arguments(rng, root):
    return _value(rng, root, root, 4)


def _value(rng, schema, root, depth):
    if depth < 0 or (schema is not root and rng.random() < 0.03):
        return rng.choice(SCALARS)
    if "$ref" in schema:
        target = root
        for key in schema["$ref"].replace("#two", "#/$defs/Two").split("/")[1:]:
            target = target[key]
        return _value(rng, target, root, depth - 1)
    if "properties" in schema:
        chosen = [name for name in schema["properties"] if name in schema["required"] or rng.random() < 0.5]
        return {name: _value(rng, schema["properties"][name], root, depth - 1) for name in chosen}
    if branches := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return _value(rng, rng.choice(branches), root, depth)
    if schema.get("type") == "array":
        item = schema.get("prefixItems", [schema.get("items", schema.get("contains"))])[0]
        return [_value(rng, item, root, depth - 1) for _ in range(rng.randint(0, 2))]
    if "const" in schema:
        return schema["const"]
    by_type = {"string": ["x", "41", "true"], "integer": [1, 41], "boolean": [True, False], "None": SCALARS}
    return rng.choice(schema.get("enum") or by_type.get(str(schema.get("type")), [None, 2.5]))


def garble(rng, arguments):
    """A copy with some values as JSON text, as null, as empty text, or left out, and with `secret` added."""
    garbled = {name: _garble_value(rng, value) for name, value in arguments.items() if rng.random() > 0.1}
    return garbled | {rng.choice(["secret", "SECRET"]): "from the model"} if rng.random() < 0.2 else garbled


def _garble_value(rng, value):
    if isinstance(value, dict):
        value = garble(rng, value)
    elif isinstance(value, list):
        value = [_garble_value(rng, item) for item in value]
    return rng.choice([value, value, value, value, json.dumps(value), json.dumps(value), None, ""])
