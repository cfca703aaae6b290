"""Listings that are too long to copy for each request."""

import copy
import json
import pickle

import anthropic
import openai
import pydantic
import pytest

from hosts.drivers import LangChain, OpenAIAgents
from skillrack import Policy, Registry, hosts, tool

COUNT = 520
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"enum": [1, 2]}}, "required": ["a"]}
SCHEMA_KEYS = {"anthropic": "input_schema", "openai_responses": "parameters"}


def make_tool(name, description="D."):
    return tool(lambda **given: name, name=name, description=description, input_schema=SCHEMA, read_only=True)


@pytest.fixture
def registry():
    with Registry(tools=[make_tool(f"t{number:03}") for number in range(COUNT)]) as registry:
        yield registry


@pytest.fixture(params=SCHEMA_KEYS)
def provider(request):
    return request.param


def clear(value):
    for item in list(value.values() if isinstance(value, dict) else value):
        if isinstance(item, dict | list):
            clear(item)
    value.clear()


@pytest.mark.parametrize(
    "take",
    [
        lambda tool, key: tool[key],
        lambda tool, key: tool.get(key),
        lambda tool, key: tool.setdefault(key, {}),
        lambda tool, key: tool.pop(key),
        lambda tool, key: tool.copy()[key],
        lambda tool, key: {**tool}[key],
        lambda tool, key: (tool | {"more": 1})[key],
        lambda tool, key: next(value for value in tool.values() if isinstance(value, dict)),
        lambda tool, key: copy.copy(tool)[key],
        lambda tool, key: copy.deepcopy(dict(tool.items()))[key],
        lambda tool, key: pickle.loads(pickle.dumps(dict(tool.items())))[key],
    ],
)
def test_a_schema_that_is_taken_from_its_tool_is_the_callers_own(registry, provider, take):
    adapter = getattr(hosts, provider)
    earlier = adapter.tools(registry)
    before = json.dumps(earlier)
    schema = take(adapter.tools(registry)[-1], SCHEMA_KEYS[provider])
    assert schema == SCHEMA
    clear(schema)
    assert json.dumps(earlier) == before
    assert json.dumps(adapter.tools(registry)) == before


def test_copies_of_the_list_are_plain_data(registry, provider):
    tools = getattr(hosts, provider).tools(registry)
    for copied in (copy.deepcopy(tools), pickle.loads(pickle.dumps(tools))):
        assert copied == tools
        assert type(copied[-1]) is dict
        clear(copied)


def test_a_shared_schema_refuses_a_change_and_says_what_to_do(registry):
    schema = dict(hosts.anthropic.tools(registry)[-1].items())["input_schema"]
    for change in (schema.clear, schema["required"].clear, lambda: schema["properties"]["a"].update(title="A")):
        with pytest.raises(TypeError, match="deepcopy"):
            change()
    assert hosts.anthropic.tools(registry)[-1]["input_schema"] == SCHEMA


def test_changes_reach_the_provider_through_its_sdk(registry, provider, endpoint):
    tools = getattr(hosts, provider).tools(registry)
    expected = json.loads(json.dumps(tools))
    for each in (tools, expected):
        each[-1]["cache_control"] = {"type": "ephemeral"}
        each[-2][SCHEMA_KEYS[provider]]["required"].append("b")
    endpoint.script.append("Done.")
    if provider == "anthropic":
        with anthropic.Anthropic(base_url=endpoint.url, api_key="unused") as client:
            client.messages.create(model="m", max_tokens=9, messages=[{"role": "user", "content": "Go."}], tools=tools)
    else:
        with openai.OpenAI(base_url=endpoint.url, api_key="unused") as client:
            client.responses.create(model="m", input="Go.", tools=tools)
    assert endpoint.requests[-1]["tools"] == expected


def test_the_list_follows_the_registry_and_the_view(registry):
    def descriptions(view):
        return {each["name"]: each["description"] for each in hosts.anthropic.tools(view)}

    assert descriptions(registry)["t000"] == "D."
    assert "t000" not in descriptions(registry.view(policy=Policy(deny=["t000"])))
    registry.remove("t000")
    registry.add(make_tool("t000", "New."))
    assert descriptions(registry)["t000"] == "New."


async def test_the_agents_sdk_cannot_change_a_shared_tool(registry):
    listed = (await hosts.openai_agents.server(registry).list_tools())[-1]
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        listed.description = "Changed."
    with pytest.raises(TypeError, match="deepcopy"):
        listed.input_schema["title"] = "Changed."


@pytest.mark.parametrize("driver", [LangChain, OpenAIAgents])
async def test_a_framework_lists_and_calls_shared_tools(driver, endpoint):
    async with Registry(tools=[make_tool(f"t{number:03}") for number in range(COUNT)]) as registry:
        host = driver(registry, endpoint)
        host.script += [[("t007", {"a": "x"})], "Done."]
        await host.start()
    assert len(host.listed[-1]) == COUNT + 1
    assert "t007" in host.read[0]
