"""Shapes that once took minutes or gigabytes. The results are checked, and a regression would not finish."""

import json
import tracemalloc

from mcp_types import ImageContent

from hosts.replies import PICTURE, id_in, png, returning, texts
from skillrack import Context, Registry, Result, hosts, tool
from skillrack.hosts import Toolset

MIB = 1024 * 1024
NAMES = [f"p{number}" for number in range(30_000)]


async def output_of(value):
    async with Registry(tools=[returning(value)]) as registry:
        return await Toolset(registry).run("give", {})


async def store(view):
    return id_in((await Toolset(view).run("give", {})).text)


def with_schema(schema, description="Does it."):
    return tool(lambda **_: 1, name="act", description=description, input_schema={"type": "object", **schema})


async def test_media_past_the_limits_of_a_result_becomes_labels():
    many = await output_of([PICTURE] * 103)
    assert len(many.media) == 100
    assert many.text.count("[image: image/png]") == 3
    large = await output_of([ImageContent(data=png(padding=bytes(3 * MIB)), mime_type="image/png")] * 6)
    assert len(large.media) == 4


async def test_text_with_millions_of_items_is_not_parsed():
    result = Result("[" + "[]," * 3_000_000 + "1]", {"count": 1})
    tracemalloc.start()
    try:
        output = await output_of(result)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert output.text.endswith('{"count": 1}')
    assert peak < 100 * MIB


def test_large_data_is_still_not_repeated_after_its_text():
    data = [[number] for number in range(100_000)]
    assert Result(json.dumps(data, indent=1), {"result": data}).text == json.dumps(data, indent=1)


async def test_a_pattern_is_found_in_linear_time_and_at_its_offset():
    text = "\u0130" + "a" * 20_000_000 + "\nNeedle \u039f\u0394\u039f\u03a3"
    async with Registry(tools=[returning(text)]) as registry:
        id = await store(registry)
        patterns = ["A" * 999 + "b", "needle \u03bf\u03b4\u03bf\u03c3", "a" * 1001]
        calls = [("read_result", {"id": id, "pattern": pattern}) for pattern in patterns]
        missing, found, too_long = await texts("anthropic", registry, *calls)
        beyond = await registry.call("read_result", {"id": id, "pattern": "a", "offset": 10**30})
    assert missing.startswith("No line contains")
    assert found.startswith("[offset 20000002] Needle")
    assert "Invalid arguments" in too_long
    assert beyond.text.startswith("No line contains")


async def test_a_users_results_replace_only_that_users_own():
    async with Registry(tools=[returning("a" * (20 * MIB))]) as registry:
        ann, bob = (registry.view(context=Context(user_id=name)) for name in ("ann", "bob"))
        kept = await store(ann)
        flood = [await store(bob) for _ in range(14)]
        assert not (await ann.call("read_result", {"id": kept})).is_error
        gone = [(await bob.call("read_result", {"id": id})).is_error for id in flood]
    assert gone == [True] * 11 + [False] * 3


async def test_a_schema_whose_repair_would_multiply_is_left_out():
    schema = {"$defs": {"a": {"required": NAMES}}, "allOf": [{"$ref": "#/$defs/a"}] * 20}
    async with Registry(tools=[with_schema(schema)]) as registry:
        assert hosts.anthropic.tools(registry)[0]["name"] == "read_result"
        assert "200,000 names" in hosts.objections(registry.get("act"))[0].message


async def test_references_do_not_multiply_a_signature():
    schema = {"$defs": {"a": {"enum": NAMES}}, "properties": {name: {"$ref": "#/$defs/a"} for name in NAMES[:400]}}
    async with Registry(tools=[with_schema(schema)]) as registry:
        result = await registry.view(code=True).call("search_tools", {"query": "act"})
    assert result.text.startswith("async def act(")
    assert len(result.text) < MIB


async def test_only_the_start_of_a_huge_description_is_indexed():
    description = "zebra" + "\u0315\u0316" * 200_000 + " walrus"
    async with Registry(tools=[with_schema({}, description)]) as registry:
        assert len(registry.search("zebra")) == 1
        assert registry.search("walrus") == []
