import json
import os
import random
import subprocess
import sys

import jsonschema_rs
import pytest

from hosts.endpoint import REPLIES, declared, objects, rejections
from skillrack import Policy, Registry, hosts, tool
from support import echo_entry

TEXT = {"type": "string"}
NUMBER = {"type": "integer"}
DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}, "id": NUMBER}, "required": ["id"]}

# Each with arguments that fit it.
AWKWARD = {
    "bare": ({}, {}),
    "either": (
        {"oneOf": [{"properties": {key: TEXT, "n": NUMBER}, "required": [key, "n"]} for key in ("id", "url")]},
        {"url": "u", "n": 1},
    ),
    "both": ({"allOf": [{"$ref": "#/$defs/Node"}, {"properties": {"a": TEXT}}], "$defs": {"Node": NODE}}, {"id": 1}),
    "recursive": ({"$ref": "#/$defs/Node", "$defs": {"Node": NODE}}, {"id": 1, "next": {"id": 2}}),
    "lists": ({"properties": {"rows": {"type": "array", "items": {"type": "array"}}}}, {"rows": [[1, "a"]]}),
    "pair": ({"$schema": DRAFT_7, "properties": {"p": {"type": "array", "items": [TEXT, NUMBER]}}}, {"p": ["a", 1]}),
    "bound": ({"$schema": DRAFT_4, "properties": {"n": NUMBER | {"minimum": 0, "exclusiveMinimum": True}}}, {"n": 1}),
    "keys": (
        {"properties": {"$filter": TEXT, "top": NUMBER}, "required": ["$filter"], "additionalProperties": False},
        {"$filter": "x"},
    ),
    "lookaround": ({"properties": {"key": TEXT | {"pattern": "^(?!draft-)"}}}, {"key": "final"}),
    "siblings": (
        {"properties": {"n": {"$ref": "#/$defs/Node", "title": "N"}}, "$defs": {"Node": NODE}},
        {"n": {"id": 1}},
    ),
}
UNREPAIRABLE = {"anyOf": [{"properties": {"a": TEXT, "b": {"$ref": "#/anyOf/0/properties/a"}}}]}
KEYS = ["alpha", "beta", "c d", "$e"]


def make_tool(name, schema=None):
    return tool(lambda **given: [name, given], name=name, description="D.", input_schema=schema or {}, read_only=True)


def listed_schemas(provider, view):
    """Without the built-in that every listing has."""
    tools = getattr(hosts, provider).tools(view)
    assert rejections(provider, tools) == []
    schemas = dict(declared(provider, tools))
    del schemas["read_result"]
    return schemas


def answer(provider, view, name, arguments):
    return json.dumps(getattr(hosts, provider).run_sync(view, REPLIES[provider]([(name, arguments)])))


def test_a_schema_that_needs_no_repair_goes_out_as_it_is(provider, caplog):
    schema = {"type": "object", "properties": {"a": {"anyOf": [TEXT, NUMBER], "default": 1}}, "required": ["a"]}
    with Registry(tools=[make_tool("plain", schema)]) as registry:
        assert listed_schemas(provider, registry) == {"plain": schema}
        assert hosts.objections(registry.get("plain")) == []
    assert caplog.messages == []


def test_an_empty_view_offers_an_empty_list(provider):
    with Registry() as registry:
        assert getattr(hosts, provider).tools(registry) == []


def test_awkward_schemas_are_repaired_and_still_admit_their_arguments(provider):
    listed = [{"name": name, "inputSchema": schema} for name, (schema, _) in AWKWARD.items()]
    with Registry(config={"servers": {"s": echo_entry(listed)}}) as registry:
        before = json.dumps([each.input_schema for each in registry.tools()])
        schemas = listed_schemas(provider, registry)
        assert json.dumps([each.input_schema for each in registry.tools()]) == before
    for name, (_, arguments) in AWKWARD.items():
        assert jsonschema_rs.Draft202012Validator(schemas[f"s__{name}"], offline=True).is_valid(arguments), name
    assert schemas["s__either"]["properties"] == {"id": TEXT, "n": NUMBER, "url": TEXT}
    assert schemas["s__either"]["required"] == ["n"]
    assert schemas["s__both"]["required"] == schemas["s__recursive"]["required"] == ["id"]
    assert schemas["s__bound"]["properties"]["n"] == NUMBER | {"exclusiveMinimum": 0}
    assert "$filter" in json.dumps(schemas["s__keys"])


def test_a_call_is_checked_against_the_schema_as_it_was_written(provider):
    with Registry(tools=[make_tool("either", AWKWARD["either"][0])]) as registry:
        assert "Invalid arguments" in answer(provider, registry, "either", {"n": 1})


@pytest.mark.parametrize("provider", ["openai_chat", "openai_responses"])
def test_a_lookaround_pattern_moves_to_the_description_and_is_still_enforced(provider):
    properties = {
        "ahead": TEXT | {"pattern": "^(?!draft-)"},
        "behind": {"type": "array", "items": TEXT | {"pattern": "(?<=a)b"}},
        "map": {"patternProperties": {"^(?!x)": TEXT}, "additionalProperties": False},
        "literal": TEXT | {"pattern": r"\(?=(?<name>a)"},
    }
    with Registry(tools=[make_tool("match", {"properties": properties})]) as registry:
        listed = listed_schemas(provider, registry)["match"]["properties"]
        assert "Invalid arguments" in answer(provider, registry, "match", {"ahead": "draft-1"})
    assert listed["ahead"] == TEXT | {"description": "It must match the regular expression ^(?!draft-)"}
    assert "pattern" not in listed["behind"]["items"]
    assert listed["map"]["patternProperties"] == {}
    assert "additionalProperties" not in listed["map"]
    assert listed["literal"] == properties["literal"]


def random_schema(rng, depth):
    if depth == 0:
        return dict(rng.choice([TEXT, NUMBER, {"type": "array"}, {"$ref": "#/$defs/N", "title": "T"}, {}]))
    keys = rng.sample(KEYS, rng.randrange(3))
    schema = {"properties": {key: random_schema(rng, depth - 1) for key in keys}} if keys else {}
    if rng.random() < 0.3:
        schema["required"] = keys[:1]
    for key in rng.sample(["anyOf", "oneOf", "allOf"], rng.randrange(3)):
        schema[key] = [random_schema(rng, depth - 1) for _ in range(rng.randint(1, 2))]
    return schema


def test_a_repair_loses_no_property_and_requires_no_optional_one(provider):
    rng = random.Random(6)
    schemas = {f"t{n}": random_schema(rng, 3) | {"$defs": {"N": NUMBER}} for n in range(100)}
    with Registry(tools=[make_tool(name, schema) for name, schema in schemas.items()]) as registry:
        repaired = listed_schemas(provider, registry)
    assert repaired.keys() == schemas.keys()
    for name, schema in schemas.items():
        assert jsonschema_rs.meta.is_valid(repaired[name])
        text = json.dumps(repaired[name])
        original = jsonschema_rs.validator_for(schema, offline=True)
        assert all(key in text for part in objects(schema) for key in part.get("properties", ()))
        for _ in range(30):
            arguments = {key: rng.choice(["x", 1, [], {}]) for key in rng.sample(KEYS, rng.randrange(4))}
            if original.is_valid(arguments):
                assert arguments.keys() >= set(repaired[name].get("required", ()))


def test_a_tool_that_cannot_be_repaired_is_left_out_alone_with_one_warning(provider, caplog):
    with Registry(tools=[make_tool("unrepairable", UNREPAIRABLE), make_tool("fine")]) as registry:
        assert list(listed_schemas(provider, registry)) == list(listed_schemas(provider, registry.view())) == ["fine"]
    (warning,) = caplog.messages
    assert "unrepairable, so it is left out" in warning


def test_a_warning_is_not_repeated_however_often_other_tools_change(caplog):
    with Registry(tools=[make_tool("unrepairable", UNREPAIRABLE)]) as registry:
        for n in range(1100):
            registry.add(make_tool("changing", {"description": str(n)}))
            registry.add(make_tool(f"temporary{n}"))
            assert hosts.anthropic.tools(registry)[0]["input_schema"]["description"] == str(n)
            registry.remove(f"temporary{n}")
    assert len(caplog.messages) == 1


def test_odd_schemas_harm_no_other_tool(provider):
    deep = TEXT
    for _ in range(45):
        deep = {"properties": {'"': deep}}
    malformed = {"$schema": DRAFT_7, "$defs": {"x": {"properties": 5, "enum": 5, "required": 5, "anyOf": 5, "$ref": 5}}}
    with Registry(tools=[make_tool("deep", deep), make_tool("malformed", malformed), make_tool("fine")]) as registry:
        tools = getattr(hosts, provider).tools(registry)
        assert {"deep", "fine"} <= dict(declared(provider, tools)).keys()
        assert len(json.dumps(tools)) < 5000
        assert registry.search("fine")[0].name == "fine"


def test_objections_name_each_provider_that_has_one():
    tools = [
        make_tool("keys", AWKWARD["keys"][0]),
        make_tool("unrepairable", UNREPAIRABLE),
        make_tool("1st", {"properties": {}}),
    ]
    with Registry(tools=tools) as registry:
        (keys,) = hosts.objections(registry.get("keys"))
        (first,) = hosts.objections(registry.get("1st"))
        assert [each.left_out for each in hosts.objections(registry.get("unrepairable"))] == [True] * 4
    assert keys.message.startswith("Anthropic")
    assert "$filter" in keys.message
    assert first.message.startswith("Gemini")
    assert not keys.left_out
    assert not first.left_out


def test_the_root_of_a_schema_is_plainly_an_object(provider):
    with Registry(tools=[make_tool("nullable", {"type": ["object", "null"], "properties": {}})]) as registry:
        assert listed_schemas(provider, registry) == {"nullable": {"type": "object", "properties": {}}}


def test_a_description_can_always_be_sent_as_utf8(provider):
    with Registry(tools=[tool(lambda: 1, name="cut", description="Café \ud83d")]) as registry:
        assert '"Café ?"' in json.dumps(getattr(hosts, provider).tools(registry), ensure_ascii=False)


def test_changing_the_list_changes_nothing_else(provider):
    with Registry(tools=[make_tool("lists", AWKWARD["lists"][0])]) as registry:
        tools = getattr(hosts, provider).tools(registry)
        before = json.dumps([tools, registry.get("lists").input_schema])
        for part in list(objects(tools)):
            part.clear()
        assert json.dumps([getattr(hosts, provider).tools(registry), registry.get("lists").input_schema]) == before


def test_the_list_follows_the_registry_and_the_view(provider):
    with Registry(tools=[make_tool("a", {"properties": {"x": {"default": 1}, "y": TEXT}})]) as registry:
        assert list(listed_schemas(provider, registry)["a"]["properties"]) == ["x", "y"]
        hiding = registry.view(policy=Policy(hidden_arguments={"a": "y"}))
        assert list(listed_schemas(provider, hiding)["a"]["properties"]) == ["x"]
        registry.add(make_tool("a", {"properties": {"x": {"default": True}, "y": TEXT}}))
        assert listed_schemas(provider, registry)["a"]["properties"]["x"]["default"] is True


def test_names_that_gemini_refuses_reach_their_own_tools():
    names = ["-x", "1", "_1", "__1", "_a", "9" * 63, "9" * 64, "9" * 63 + "8"]
    with Registry(tools=[make_tool(name) for name in names]) as registry:
        aliases = list(listed_schemas("gemini", registry))
        for name, alias in zip(sorted(names), aliases, strict=True):
            (message,) = hosts.gemini.run_sync(registry, REPLIES["gemini"]([(alias, {})]))
            response = message["parts"][0]["function_response"]
            assert response["name"] == alias
            assert json.loads(response["response"]["output"])[0] == name


@pytest.mark.parametrize(("provider", "cap"), [("openai_chat", 128), ("gemini", 512)])
def test_past_the_tool_limit_the_adapter_turns_compact(provider, cap, caplog):
    with Registry(tools=[make_tool(f"t{n}") for n in range(cap - 1)]) as registry:
        assert len(listed_schemas(provider, registry)) == cap - 1
        registry.add(make_tool("zebra"))
        for view in (registry, registry):
            assert list(listed_schemas(provider, view)) == ["call_tool", "search_tools"]
        (warning,) = caplog.messages
        assert f"takes {cap} tools" in warning
        assert list(listed_schemas(provider, registry.view(compact="*"))) == ["call_tool", "search_tools"]
        assert "input_schema" in answer(provider, registry, "search_tools", {"query": "zebra"})
        registry.remove("t0")
        assert "77}]" in answer(provider, registry, "call_tool", {"name": "zebra", "arguments": {"k": 77}})
        denying = registry.view(policy=Policy(deny="zebra"))
        assert "There is no tool" in answer(provider, denying, "call_tool", {"name": "zebra"})


LISTING = """
import json, sys
from skillrack import Registry, hosts
with Registry(config=json.loads(sys.argv[1])) as registry:
    print(json.dumps([getattr(hosts, name).tools(registry) for name in sys.argv[2:]]))
"""


def test_every_process_gives_the_same_bytes():
    listed = [{"name": name, "inputSchema": schema} for name, (schema, _) in AWKWARD.items()]
    command = [sys.executable, "-c", LISTING, json.dumps({"servers": {"1s": echo_entry(listed)}}), *REPLIES]
    first, second = (subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12")
    assert first == second
    assert b"1s__either" in first


def test_the_providers_import_no_sdk_or_framework():
    code = (
        "import sys; from skillrack.hosts import anthropic, gemini, openai_chat, openai_responses; print(*sys.modules)"
    )
    loaded = {
        name.partition(".")[0] for name in subprocess.check_output([sys.executable, "-c", code], text=True).split()
    }
    assert not loaded & {"anthropic", "openai", "google", "agents", "pydantic_ai", "langchain", "langgraph", "mcp"}
