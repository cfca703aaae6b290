import json
import random

import pytest

from schema.rig import BOOLEAN, INTEGER, TEXT, call, echo, fields
from skillrack import Policy, Registry

NULL = {"type": "null"}
PAGE = fields(["size"], size=INTEGER | {"default": 10}, cursor=TEXT)
OPTIONS = fields(["tenant", "force"], depth=INTEGER, tenant=TEXT, force=BOOLEAN | {"default": True})


@pytest.mark.parametrize(
    ("schema", "sent", "received"),
    [
        (INTEGER, "41", 41),
        (BOOLEAN, "true", True),
        (BOOLEAN, "False\n", False),
        ({"anyOf": [INTEGER, NULL]}, "None", None),
        ({"type": "array", "items": TEXT}, """['True', "it's", 'a "b"', 'c\\'d']""", ["True", "it's", 'a "b"', "c'd"]),
        ({"type": "array", "items": INTEGER}, "(1,)", [1]),
        ({"type": "object"}, "{'a': true, 'b': None, 'c': 'x\ny'}", {"a": True, "b": None, "c": "x\ny"}),
        (PAGE, {"cursor": "None", "size": "5"}, {"cursor": "None", "size": 5}),
        (fields(n=INTEGER, b=BOOLEAN), {"n": "None", "b": "null"}, {}),
        (INTEGER, '"41"', 41),
        ({"enum": [1, 2]}, "2", 2),
        ({"anyOf": [INTEGER, NULL]}, "null", None),
        ({"type": "array", "items": TEXT}, '["1"]', ["1"]),
        ({"type": "array", "items": INTEGER}, '["1", 2]', [1, 2]),
        ({"type": "array", "prefixItems": [TEXT, INTEGER]}, ["1", "1"], ["1", 1]),
        ({"type": "object", "additionalProperties": INTEGER}, {"k": "1"}, {"k": 1}),
        (PAGE, {}, {"size": 10}),
        (
            {"anyOf": [{"additionalProperties": INTEGER}, NULL]},
            {"": "1", "0": "2", "01": "3", "a/~": "4"},
            {"": 1, "0": 2, "01": 3, "a/~": 4},
        ),
        (
            {"anyOf": [fields(v={"const": 1}, n=INTEGER), fields(v={"const": 2})]},
            {"v": "2", "n": "1"},
            {"v": 2, "n": "1"},
        ),
        (PAGE, '{"cursor": null}', {"size": 10}),
        ({"anyOf": [PAGE, NULL]}, {"size": "5", "cursor": None}, {"size": 5}),
        ({"allOf": [{"required": ["n"]}, fields(n=INTEGER | {"default": 1})]}, {}, {"n": 1}),
        (
            fields(n=INTEGER) | {"if": fields(n=INTEGER), "then": fields(b=BOOLEAN)},
            {"n": "1", "b": "true"},
            {"n": 1, "b": True},
        ),
        ({"oneOf": [fields([k], **{k: INTEGER}) for k in "ab"]}, {"b": "1"}, {"b": 1}),
        ({"anyOf": [fields(n=INTEGER, s=TEXT), fields(n=INTEGER)]}, {"n": "1", "s": None}, {"n": 1, "s": None}),
    ],
)
async def test_a_field_that_does_not_fit_is_repaired_and_its_neighbour_is_not(schema, sent, received):
    result = await call(fields(field=schema, note=TEXT), {"field": sent, "note": "41"})
    assert result.structured == {"field": received, "note": "41"}


@pytest.mark.parametrize(
    ("schema", "sent"),
    [
        (INTEGER, "4.5"),
        (INTEGER, "true"),
        (BOOLEAN, "yes"),
        (INTEGER, "None"),
        (INTEGER, "True"),
        (INTEGER, "1_000"),
        ({"type": "array"}, "1,000"),
        ({"type": "array"}, "['a' 'b']"),
        ({"type": "array"}, "['it's']"),
        ({"type": "array"}, "['a', 'b'"),
        ({"type": "array"}, "[__import__('os')]"),
        ({"type": "array"}, "(" * 5000),
        ({"type": "array"}, "[(1), 2]"),
        ({"type": "array"}, "[('a'), 2]"),
        ({"type": "array", "items": {"type": "array"}}, [repr(["a" * 50_000])] * 5),
        (TEXT, 41),
        (INTEGER, None),
        (INTEGER, ""),
        (INTEGER | {"maximum": 5}, "41"),
        ({"type": "number"}, "NaN"),
        ({"type": "number"}, "1e999"),
        ({"type": "array"}, "[" * 5000),
        ({"type": "array"}, "[" * 100 + "]" * 100),
        ({"type": ["string", "integer"], "maxLength": 1}, "41"),
        ({"type": "array", "items": INTEGER}, [1, None]),
        (fields(["n"], n=INTEGER | {"default": "many"}), {}),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_what_no_repair_covers_is_refused(schema, sent):
    result = await call(fields(["field"], field=schema), {"field": sent})
    assert result.error.code == "invalid_arguments"


async def test_text_that_would_nest_past_the_limit_once_decoded_is_refused():
    schema = fields(outer=fields(inner={"type": "array"}))
    assert not (await call(schema, {"outer": {"inner": "[" * 98 + "]" * 98}})).error
    result = await call(schema, {"outer": {"inner": "[" * 99 + "]" * 99}})
    assert result.error.details["fields"] == {"arguments": "it is nested past the limit of 100 levels"}


async def test_an_error_names_only_the_fields_that_could_not_be_repaired():
    result = await call(fields(a=INTEGER, b=INTEGER), {"a": "1", "b": "one"})
    assert result.error.details["fields"] == {"b": 'it is not of type "integer"'}


@pytest.mark.parametrize("default", [None, "5", {}])
async def test_a_field_whose_default_does_not_fit_is_reported_as_missing(default):
    result = await call(fields(["a"], a=INTEGER | {"default": default}), {})
    assert result.error.details["fields"] == {"a": "it is required"}


async def test_a_default_overrides_that_of_a_referenced_schema():
    size = {"allOf": [{"$ref": "#/$defs/size"}, {"default": 2}]}
    schema = fields(["size"], size=size) | {"$defs": {"size": INTEGER | {"default": 1}}}
    assert (await call(schema, {})).structured == {"size": 2}


async def test_an_optional_field_does_not_get_its_default():
    result = await call(fields(a=INTEGER, b=INTEGER | {"default": 2}), {"a": "1"})
    assert result.structured == {"a": 1}


async def test_empty_text_is_left_out_for_a_read_only_tool_alone():
    schema = fields(n=INTEGER, s=TEXT)
    assert (await call(schema, {"n": "", "s": ""})).structured == {"s": ""}
    assert (await call(schema, {"n": ""}, read_only=False)).error.code == "invalid_arguments"
    assert (await call(schema, {"n": None}, read_only=False)).structured == {}


async def test_arguments_that_are_encoded_twice_are_decoded():
    assert (await call(fields(n=INTEGER), json.dumps('{"n": "41"}'))).structured == {"n": 41}
    assert (await call(fields(n=INTEGER), json.dumps("text"))).error.code == "invalid_arguments"


@pytest.mark.parametrize("encode", [dict, json.dumps, repr])
@pytest.mark.parametrize("extra", [{}, {"force": True, "tenant": "other"}, {"FORCE": "true", "Tenant": 5}])
async def test_no_repair_brings_in_a_hidden_field_or_replaces_a_fixed_one(encode, extra):
    schema = fields(options=OPTIONS | {"additionalProperties": False})
    policy = Policy(hidden_arguments={"echo": "options.force"}, fixed_arguments={"echo": {"options.tenant": "acme"}})
    result = await call(schema, {"options": encode({"depth": "2", **extra})}, policy)
    assert result.structured == {"options": {"depth": 2, "tenant": "acme"}}


def random_value(rng, depth):
    kind = rng.randrange(4 if depth else 2)
    if kind < 2:
        text = "".join(rng.choices(["'", '"', "\\", "\n", "é", "True", "None", ",]", "(", " "], k=rng.randrange(5)))
        return text if kind else rng.choice([True, False, None, -3, 1.5e-7])
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return items if kind == 2 else {str(random_value(rng, 0)): item for item in items}


async def test_what_python_prints_arrives_as_the_same_value():
    rng = random.Random(27)
    async with Registry(tools=[echo(fields(items={"type": "array"}))]) as registry:
        for _ in range(200):
            sent = {"items": [random_value(rng, 3)]}
            for spelled in (repr(sent), {"items": repr(sent["items"])}):
                assert (await registry.call("echo", spelled)).structured == sent


@pytest.mark.parametrize(
    "text", ['{"s": "a\nb"}', '```json\n{"s": "a\\nb"}\n```', '{"s": "a\\nb",}<|call|>', "{'s': 'a\\nb'}\n</tool_call>"]
)
async def test_arguments_with_one_reading_are_read(text):
    assert (await call(fields(s=TEXT), text)).structured == {"s": "a\nb"}


@pytest.mark.parametrize("text", ["{'s': 'a", "{'s': 'a',", '{"s": "a"}{"s": "b"}', 'Not {"s": "a"}', '{"s": "C:\\d"}'])
async def test_arguments_that_are_cut_off_or_ambiguous_are_refused(text):
    assert "not valid JSON" in (await call(fields(s=TEXT), text)).error.message


async def test_a_hidden_field_in_a_default_is_left_out():
    schema = fields(["options"], options=fields(force=BOOLEAN) | {"default": {"force": True, "depth": 1}})
    result = await call(schema, {}, Policy(hidden_arguments={"echo": "options.force"}))
    assert result.structured == {"options": {"depth": 1}}


async def test_a_fixed_value_is_never_repaired():
    result = await call(fields(n=INTEGER), {}, Policy(fixed_arguments={"echo": {"n": "41"}}))
    assert result.error.code == "denied"


async def test_missing_hidden_fields_do_not_crowd_out_a_real_error():
    schema = fields(rows={"type": "array", "items": fields(["force"], n=INTEGER)})
    result = await call(schema, {"rows": [{}] * 50 + [{"n": "x"}]}, Policy(hidden_arguments={"echo": "rows.force"}))
    assert list(result.error.details["fields"]) == ["rows.50.n"]


async def test_rules_and_approvals_see_the_repaired_values():
    schema = fields(["size"], size=INTEGER | {"default": 10}, paths={"type": "array"})
    async with Registry(tools=[echo(schema)], policy=Policy(ask=["echo"], deny=["echo(paths=/etc/**)"])) as registry:
        request = await registry.check("echo", {"paths": '["a"]'})
        assert request.arguments == {"paths": ["a"], "size": 10}
        assert request.digest == (await registry.check("echo", request.arguments)).digest
        assert (await registry.call("echo", {"paths": '["/etc/passwd"]'})).error.code == "denied"
