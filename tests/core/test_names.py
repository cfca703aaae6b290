import random
import re

import pytest

from skillrack import Policy, Registry, tool
from support import echo_entry, names, write_skill


def function(name):
    return tool(name=name, read_only=True, input_schema={})(lambda: name)


def server(*tool_names):
    return echo_entry([{"name": name, "annotations": {"readOnlyHint": True}} for name in tool_names])


def by_identity(registry):
    return {(each.kind, each.server, each.original_name): each.name for each in registry.tools()}


async def test_a_servers_tool_is_joined_sanitized_and_cut_and_is_called_by_its_own_name():
    raw = ["plain", "my srv:prefixed", "a.b/c", "x" * 80]
    async with Registry(config={"servers": {"my srv": server(*raw)}}) as registry:
        expected = ["my_srv__plain", "my_srv__prefixed", "my_srv__a_b_c", "my_srv__" + "x" * 56]
        assert [(await registry.call(name)).structured["tool"] for name in expected] == raw


async def test_in_a_collision_the_unchanged_name_of_the_first_kind_keeps_it(tmp_path):
    write_skill(tmp_path, "s__a_b")
    servers = {"s": server("a_b", "a.b", "t__x"), "s__t": server("x")}
    async with Registry(skills=tmp_path, config={"servers": servers}, watch=False) as registry:
        named = by_identity(registry)
        assert named.pop(("mcp", "s", "a_b")) == "s__a_b"
        assert all(re.fullmatch(r"s__(a_b|t__x)_[0-9a-f]{8}", name) for name in named.values())
        assert len(set(named.values())) == 4
        registry.add(function("s__a_b"))
        assert registry.get("s__a_b").kind == "python"
        registry.remove("s__a_b")
        assert registry.get("s__a_b").original_name == "a_b"


@pytest.mark.parametrize("pattern", ["s__a.b", "s__a_b", "s__a_?", "*" + "x" * 70 + "_end"])
async def test_no_cut_or_hash_lets_a_tool_evade_a_restriction(pattern):
    raw = "a.b" if pattern.startswith("s") else "x" * 70 + ".end"
    config = {"servers": {"s": server(raw, "a/b")}}
    async with Registry(config=config, policy=Policy(deny=pattern)) as registry:
        assert raw not in [each.original_name for each in registry.tools()]
        assert registry.servers()["s"].tools == 2


@pytest.mark.parametrize("seed", range(20))
def test_any_raw_names_give_distinct_valid_names_whatever_their_order(seed):
    rng = random.Random(seed)
    raw = {rng.choice(["", "x" * 62]) + "".join(rng.choices("a_. é\n", k=rng.randint(1, 4))) for _ in range(40)}
    with Registry(tools=map(function, raw)) as registry:
        # Also the names that were made up for others, as raw names of their own.
        raw |= set(rng.sample(names(registry), 8))
    functions = [function(name) for name in sorted(raw)]
    with Registry(tools=functions) as at_once, Registry() as one_by_one:
        passing = [function(name) for name in ("a_", "a!", "x" * 70) if name not in raw]
        for each in rng.sample(functions + passing, len(functions + passing)):
            one_by_one.add(each)
        for each in passing:
            one_by_one.remove(next(t.name for t in one_by_one.tools() if t.original_name == each()))
        assert by_identity(at_once) == by_identity(one_by_one)
        assert len(names(at_once)) == len(raw)
        assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names(at_once))
        assert all(one_by_one.call_sync(each.name).text == each.original_name for each in one_by_one.tools())
