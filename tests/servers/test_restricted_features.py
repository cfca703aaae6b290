"""A server with a restricted tool keeps its resources, prompts and skills from the caller."""

import random

import pytest

from servers.rig import registry_of
from servers.test_features import ALL, SKILLS, answers, lists, skill_entry, user_names
from skillrack import Context, Policy, Registry
from support import codes, eventually, write_config

TOOLS = [{"name": "read", "annotations": {"readOnlyHint": True}}, {"name": "write"}, {"name": "get.secret"}]
FEATURES = {"s__hi", "s__pdf", "s__read_resource"}
PATTERNS = ["s__write", "s__get.secret", "s__get_secret", "*read", "s__*", "*", "server:s", "kind:mcp", "other__*"]
GLOBS = ["read", "write", "get.*", "*", "r*", "absent"]


@pytest.fixture
def server(unruly):
    on = lists(**answers(skills_list={"skills": [skill_entry("")]}, resources_read={"contents": [{"text": "Secret"}]}))
    return unruly(capabilities=ALL | SKILLS, tools=TOOLS, on=on)


def features(view):
    return FEATURES.intersection(user_names(view))


@pytest.mark.parametrize(
    "policy",
    [
        Policy(deny="s__write"),
        Policy(deny="s__read(path=/etc/**)"),
        Policy(ask="s__write"),
        Policy(roles={"s__write": ["admin"]}),
        Policy(fixed_arguments={"s__read": {"owner": "ann"}}),
    ],
)
async def test_a_restricted_tool_hides_them_unless_the_entry_keeps_them(server, policy):
    async with registry_of(server.entry(), policy=policy) as registry:
        assert features(registry) == set()
        assert (await registry.call("s__read_resource", {"uri": "a://b"})).error.code == "not_found"
        assert (await registry.expand("/s__hi")).error.code == "not_found"
    async with registry_of(server.entry(resources=True), policy=policy) as registry:
        assert features(registry) == FEATURES


async def test_what_does_not_restrict_a_tool_leaves_them(server):
    async with registry_of(server.entry(tool_filter={"deny": ["absent"]})) as registry:
        assert features(registry.view(policy=Policy(read_only=True, deny="other__*"))) == FEATURES
        assert features(registry.view(policy=Policy(allow="s__read_resource"))) == {"s__read_resource"}
        admin = registry.view(policy=Policy(roles={"s__write": ["admin"]}), context=Context(roles="admin"))
        assert features(admin) == FEATURES


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"resources": False}, set()),
        ({"tool_filter": {"deny": ["write"]}}, set()),
        ({"tool_filter": {"allow": ["read", "write", "get.secret"]}}, set()),
        ({"tool_filter": {"deny": ["read_resource"]}}, {"s__hi", "s__pdf"}),
        ({"tool_filter": {"deny": ["*"]}, "resources": True}, FEATURES),
    ],
)
async def test_the_entrys_own_keys(server, keys, expected):
    async with registry_of(server.entry(**keys)) as registry:
        assert features(registry) == expected


async def test_an_edit_that_turns_them_on_waits_for_approval_and_one_that_turns_them_off_does_not(server, tmp_path):
    def write(**keys):
        return write_config(tmp_path, {"servers": {"s": server.entry(**keys)}})

    async with Registry(config=write()) as registry:
        write(resources=False)
        await eventually(lambda: not features(registry))
        write(resources=True)
        await eventually(lambda: codes(registry))
        assert "expose the resources, prompts and skills" in str(registry.diagnostics()[0])
        assert features(registry) == set()
        await registry.reload()
        assert features(registry) == FEATURES
    assert len(server.pids()) == 1


@pytest.mark.parametrize("seed", range(10))
async def test_no_policy_reveals_through_them_what_it_hides_or_asks_about(server, seed):
    chance = random.Random(seed)

    def some(choices):
        return chance.sample(choices, chance.choice([0, 0, 0, 1, 2]))

    tool_filter = {"allow": some(GLOBS), "deny": some(GLOBS)} if seed % 2 else {}
    fixed = {"owner": "ann"}
    shown = 0
    async with registry_of(server.entry(tool_filter=tool_filter)) as registry:
        for _ in range(40):
            view = registry
            for _ in range(chance.randint(0, 2)):
                pinned = dict.fromkeys(some(PATTERNS), fixed)
                view = view.view(policy=Policy(deny=some(PATTERNS), ask=some(PATTERNS), fixed_arguments=pinned))
            # Judged by what calls do, and not by the code that applies the rule.
            arguments = {"do": [["record_params"]]}
            results = [await view.call(name, arguments) for name in ("s__read", "s__write", "s__get_secret")]
            sent = server.params("tools/call")[-3:]
            if any(result.error for result in results) or any("owner" in each["arguments"] for each in sent):
                assert features(view) == set()
                assert (await view.call("s__read_resource", {"uri": "a://b"})).error.code == "not_found"
                assert not FEATURES.intersection(tool.name for tool in view.search("s resource hi pdf", 20))
            elif features(view):
                shown += 1
    assert shown or tool_filter


async def test_a_restriction_still_counts_when_a_pin_leaves_its_tool_out(server, tmp_path):
    lock = write_config(tmp_path, {"version": 1, "servers": {"s": {"tools": {}, "resources": True}}}, "skillrack.lock")
    async with registry_of(server.entry(), lock=lock) as registry:
        assert user_names(registry) == ["s__read_resource"]
        assert user_names(registry.view(policy=Policy(deny="s__write"))) == []
