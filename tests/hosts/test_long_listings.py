"""A long listing is plain, fresh data, as a short one is."""

import json
from enum import StrEnum

import anthropic
import openai
import pytest
import yaml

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
    for item in list(dict(value.items()).values() if isinstance(value, dict) else value):
        if isinstance(item, dict | list):
            clear(item)
    value.clear()


def test_the_list_is_plain_data_that_the_caller_may_change(registry, provider):
    adapter = getattr(hosts, provider)
    earlier = adapter.tools(registry)
    before = json.dumps(earlier)
    tools = adapter.tools(registry)
    assert yaml.safe_load(yaml.safe_dump(tools[-1])) == earlier[-1]
    clear(tools)
    assert json.dumps(earlier) == before
    assert json.dumps(adapter.tools(registry)) == before


def test_a_schema_with_an_enums_keys_and_a_shared_part_is_listed_as_plain_data(provider):
    text = {"type": "string"}
    schema = {"type": "object", "properties": dict.fromkeys(StrEnum("Field", ["a", "b"]), text)}
    with Registry(tools=[tool(lambda **given: given, name="give", input_schema=schema)]) as registry:
        properties = getattr(hosts, provider).tools(registry)[0][SCHEMA_KEYS[provider]]["properties"]
    assert [type(key) for key in properties] == [str, str]
    properties["a"].clear()
    assert properties["b"] == text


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


async def test_the_agents_sdk_gets_its_own_tools(registry):
    server = hosts.openai_agents.server(registry)
    clear((await server.list_tools())[-1].input_schema)
    assert (await server.list_tools())[-1].input_schema == SCHEMA


@pytest.mark.parametrize("driver", [LangChain, OpenAIAgents])
async def test_a_framework_lists_and_calls_many_tools(driver, endpoint):
    async with Registry(tools=[make_tool(f"t{number:03}") for number in range(COUNT)]) as registry:
        host = driver(registry, endpoint)
        host.script += [[("t007", {"a": "x"})], "Done."]
        await host.start()
    assert len(host.listed[-1]) == COUNT + 1
    assert "t007" in host.read[0]
