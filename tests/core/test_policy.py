import json
import random

import pytest
from pydantic import BaseModel, Field

from skillrack import ConfigError, Context, Policy, Registry, TerminalApprover, ToolError, tool
from support import echo_entry, eventually, names, write_skill


async def outcome(view, name, arguments=None):
    result = await view.call(name, arguments)
    return result.error.code if result.error else "ok"


@pytest.fixture
async def registry(tmp_path):
    write_skill(tmp_path, "guide")
    tools = [tool(name="ping", read_only=True)(lambda: 1), tool(name="ban", roles=["admin", "mod"])(lambda: 1)]
    config = {"servers": {"git hub": echo_entry()}, "profiles": {"docs": {"allow": "kind:skill"}}}
    async with Registry(skills=tmp_path, config=config, tools=tools, watch=False) as registry:
        yield registry


GITHUB = ["git_hub__delete", "git_hub__read", "git_hub__write"]


@pytest.mark.parametrize(
    ("options", "visible"),
    [
        ({}, [*GITHUB, "guide", "ping"]),
        ({"context": Context(roles={"mod"})}, ["ban", *GITHUB, "guide", "ping"]),
        ({"context": Context(roles="administrator")}, [*GITHUB, "guide", "ping"]),
        ({"policy": Policy(deny="server:git hub")}, ["guide", "ping"]),
        ({"policy": Policy(deny="server:git_hub")}, ["guide", "ping"]),
        ({"policy": Policy(deny=["kind:mcp", "p?ng"])}, ["guide"]),
        ({"policy": Policy(allow=["git_*", "ban"], deny="*__[dw]*")}, ["git_hub__read"]),
        ({"policy": Policy(allow=[])}, []),
        ({"profile": "observe"}, ["git_hub__read", "guide", "ping"]),
        ({"profile": "docs", "policy": Policy(allow="*")}, ["guide"]),
    ],
)
async def test_a_tool_that_a_view_may_not_use_does_not_exist_on_any_path(registry, options, visible):
    view = registry.view(**options).view(policy=Policy(tier="full"))
    compact = view.view(compact=True)
    assert names(view) == visible
    for name in {"ban", *GITHUB, "guide", "ping"} - set(visible):
        assert view.get(name) is None
        assert await view.check(name) is None
        assert await outcome(view, name) == await outcome(compact, "call_tool", {"name": name}) == "not_found"
        assert name not in [each.name for each in view.search(name, limit=50)]
        assert name not in (await view.call(name[:-1])).error.details["near"]
        assert f'"{name}"' not in (await compact.call("search_tools", {"query": name})).text
        assert f" {name}" not in compact.get("search_tools").description


async def test_an_unknown_profile_or_key_is_refused(registry):
    with pytest.raises(ConfigError, match='Did you mean "observe"'):
        registry.view(profile="obsevre")
    with pytest.raises(ConfigError, match='Did you mean "deny"'):
        Policy(denny="*")
    with pytest.raises(TypeError, match="Policy"):
        registry.view(policy={"deny": "*"})


async def test_a_view_made_before_the_opening_is_live_afterwards():
    registry = Registry(tools=[tool(name="ping", read_only=True)(lambda: 1)])
    view = registry.view(profile="observe")
    unknown = registry.view(profile="nope")
    async with registry:
        registry.add(tool(name="pong", read_only=True)(lambda: 1))
        assert names(view) == ["ping", "pong"]
        with pytest.raises(ConfigError):
            await unknown.call("ping")


WRITE = "git_hub__write"


@pytest.mark.parametrize(
    ("layers", "runs"),
    [
        ([Policy(tier="auto")], True),
        ([Policy(tier="ask"), Policy(tier="full")], False),
        ([Policy(tier="full"), Policy(tier="ask")], False),
        ([Policy(auto_approve=WRITE)], True),
        ([Policy(tier="ask", auto_approve=WRITE), Policy(tier="auto")], True),
        ([Policy(tier="ask"), Policy(auto_approve=WRITE)], False),
        ([Policy(auto_approve=WRITE), Policy(tier="ask")], False),
        ([Policy(tier="full", ask="server:git*", auto_approve=WRITE)], False),
    ],
)
async def test_the_strictest_stated_tier_wins_and_auto_approve_lifts_only_its_own(registry, layers, runs):
    view = registry
    for layer in layers:
        view = view.view(policy=layer)
    assert await outcome(view, WRITE) == ("ok" if runs else "approval_required")


def random_policy(rng, tools):
    def patterns():
        return rng.sample([*tools, "a*", "*1", "?[02]", "kind:python", "kind:skill"], rng.choice([0, 0, 1, 2]))

    return Policy(
        tier=rng.choice([None, None, "ask", "auto", "full"]),
        read_only=rng.random() < 0.1,
        allow=[*patterns(), "b*"] if rng.random() < 0.2 else None,
        deny=patterns() if rng.random() < 0.5 else (),
        ask=patterns(),
        auto_approve=rng.sample(tools, 3),
    )


@pytest.mark.parametrize("seed", range(10))
async def test_adding_a_layer_never_reveals_a_tool_or_runs_what_a_stated_rule_stopped(seed):
    rng = random.Random(seed)
    tools = [f"{letter}{digit}" for letter in "abc" for digit in range(4)]
    hints = ("read_only", "idempotent", "destructive")
    functions = [tool(name=n, **{h: rng.choice([None, None, True, False]) for h in hints})(lambda: 1) for n in tools]
    compared = 0
    async with Registry(tools=functions) as registry:
        for _ in range(15):
            view = registry
            layers = []
            for _ in range(4):
                # The default tier may give way to a stated one. Under "full", only stated rules stop a call.
                stated = view if any(layer.tier for layer in layers) else view.view(policy=Policy(tier="full"))
                stopped = {name for name in tools if await outcome(stated, name) != "ok"}
                layers.append(random_policy(rng, tools))
                narrower = view.view(policy=layers[-1])
                assert set(names(narrower)) <= set(names(view))
                assert [name for name in stopped if await outcome(narrower, name) == "ok"] == []
                view = narrower
                compared = compared + len(stopped)
    assert compared > 50


OPTIONS = {"type": "object", "properties": {"Force": {"type": "boolean"}, "depth": {}}, "required": ["Force"]}
SCHEMA = {
    "type": "object",
    "properties": {
        "force": {"type": "boolean"},
        "Tenant": {"type": "string"},
        "options": {"anyOf": [{"$ref": "#/$defs/Options"}, {"type": "null"}], "default": {"Force": False}},
        "batch": {"type": "array", "items": {"$ref": "#/$defs/Options"}},
    },
    "required": ["force", "Tenant"],
    "$defs": {"Options": OPTIONS},
}


def governed(policy, **more):
    entry = echo_entry([{"name": "t", "inputSchema": SCHEMA, "annotations": {"readOnlyHint": True}}])
    return Registry(config={"servers": {"s": entry}}, policy=policy, **more)


async def test_hidden_and_fixed_arguments_leave_the_schema_and_cannot_be_set():
    policy = Policy(
        hidden_arguments={"server:s": ["FORCE", "options.force", "batch.force"]},
        fixed_arguments={"s__*": {"tenant": lambda context: context.metadata["org"], "options.region": "eu"}},
    )
    async with governed(policy) as registry:
        view = registry.view(context=Context(metadata={"org": "acme"}))
        view = view.view(policy=Policy(fixed_arguments={"s__t": {"tenant": "other"}}))
        shown = json.dumps(view.get("s__t").input_schema).lower()
        assert "force" not in shown
        assert "tenant" not in shown
        assert shown.count("depth") == 2
        sent = {"force": True, "Force": True, "tenant": "x", "TENANT": "x", "options.force": True}
        sent |= {"options": {"fOrce": True, "depth": 1, "Region": "us"}, "batch": [{"force": True, "depth": 2}]}
        forwarded = {"options": {"depth": 1, "region": "eu"}, "batch": [{"depth": 2}], "Tenant": "acme"}
        assert (await view.call("s__t", sent)).structured["arguments"] == forwarded


async def test_hiding_a_field_in_one_place_leaves_a_shared_definition_intact():
    async with governed(Policy(hidden_arguments={"s__t": "options.force"})) as registry:
        schema = registry.get("s__t").input_schema
        assert "Force" not in json.dumps(schema["properties"]["options"])
        assert schema["properties"]["batch"] == SCHEMA["properties"]["batch"]
        assert schema["$defs"] == SCHEMA["$defs"]


@pytest.mark.parametrize("value", [lambda context: context.user_id, lambda context: 1 / 0, 123456])
async def test_a_fixed_value_that_is_missing_or_does_not_fit_denies(value):
    async with governed(Policy(fixed_arguments={"s__t": {"tenant": value}})) as registry:
        result = await registry.call("s__t", {"force": True, "Tenant": "mine"})
        assert result.error.code == "denied"
        assert "123456" not in result.text


async def test_no_error_shows_a_fixed_value_and_an_approver_sees_it():
    class Scope(BaseModel):
        tenant: str

    @tool(read_only=True)
    def fail(scope: Scope):
        raise ToolError("gone", f"{scope.tenant} is closed", {"who": scope.tenant}, f"Open {scope.tenant}.")

    policy = Policy(fixed_arguments={"*": {"scope.tenant": "acme-42"}})
    async with Registry(tools=[fail, tool(name="other", read_only=True)(lambda: 1)], policy=policy) as registry:
        result = await registry.call("fail")
        assert result.text == "*** is closed\nOpen ***."
        assert result.error.details == {"who": "***"}
        request = await registry.view(policy=Policy(ask="fail")).check("fail")
        assert request.arguments == {"scope": {"tenant": "acme-42"}}
        assert await outcome(registry, "other") == "ok"


async def test_a_typo_in_a_fixed_field_of_a_named_tool_does_not_leave_it_to_the_model():
    query = tool(name="query", read_only=True)(lambda tenant: tenant)
    async with Registry(tools=[query], policy=Policy(fixed_arguments={"query": {"tenent": "acme"}})) as registry:
        assert await outcome(registry, "query", {"tenant": "other"}) == "denied"


async def test_hidden_fields_that_are_required_do_not_crowd_out_other_errors():
    async with governed(Policy(hidden_arguments={"s__t": ["force", "batch.force"]})) as registry:
        result = await registry.call("s__t", {"batch": [{}] * 50, "Tenant": 5})
        assert list(result.error.details["fields"]) == ["Tenant"]


async def test_a_hidden_field_cannot_be_set_by_its_python_name_and_is_never_asked_for():
    class Options(BaseModel, populate_by_name=True):
        skip_checks: bool = Field(False, alias="skipChecks")

    @tool(read_only=True)
    def build(options: Options):
        return options.skip_checks

    policy = Policy(hidden_arguments={"*": ["options.skipChecks", "force"]})
    async with Registry(tools=[build, tool(name="t", read_only=True)(lambda force: 1)], policy=policy) as registry:
        assert (await registry.call("build", {"options": {"skip_checks": True}})).structured is False
        result = await registry.call("t")
        assert result.error.code == "denied"
        assert "force" not in result.text


@pytest.mark.parametrize(("levels", "fan_out"), [(90, 1), (60, 2)])
async def test_references_without_end_do_not_break_a_view_that_hides_a_field(levels, fan_out):
    chain = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * fan_out} for n in range(levels)}
    schema = {"$ref": "#/$defs/d0", "$defs": chain | {f"d{levels}": OPTIONS}}
    policy = Policy(hidden_arguments={"*": "force"}, fixed_arguments={"*": {"tenant": "acme"}})
    async with Registry(tools=[tool(input_schema=schema)(lambda: 1)], policy=policy) as registry:
        shown = json.dumps(registry.tools()[0].input_schema)
        assert "Force" not in shown
        assert len(shown) < 100_000


@pytest.mark.parametrize("value", ["t42", 7, "münchen-key", "a\\b c"])
async def test_a_fixed_value_is_masked_in_any_form_and_never_in_a_digest(value):
    def fail(tenant):
        raise ToolError(f"{tenant} {tenant!r} {json.dumps(tenant)}")

    async with Registry(tools=[fail], policy=Policy(fixed_arguments={"fail": {"tenant": value}})) as registry:
        digest = (await registry.call("fail")).error.details["digest"]
        assert set((await registry.call("fail", approved=digest)).text) <= set("*'\" ")


@pytest.mark.parametrize(("fixed", "echoed"), [(48213977, 48213977), (48213977, 48213977.0), (250.0, 250)])
async def test_a_fixed_number_is_masked_in_an_errors_details(fixed, echoed):
    def fail(account):
        raise ToolError("closed", "Closed.", {"accounts": [echoed], "retries": 3})

    async with Registry(tools=[fail], policy=Policy("full", fixed_arguments={"fail": {"account": fixed}})) as registry:
        assert (await registry.call("fail")).error.details == {"accounts": ["***"], "retries": 3}


async def test_equal_policies_share_their_listing_and_json_values_are_not_confused():
    async with Registry(tools=[tool(name="t", read_only=True)(lambda value: repr(value))]) as registry:
        one, another, true = (registry.view(policy=Policy(fixed_arguments={"t": {"value": v}})) for v in (1, 1, True))
        assert one.tools() is another.tools()
        assert [(await view.call("t")).text for view in (one, true)] == ["1", "True"]


async def test_views_with_different_fixed_values_share_their_schemas():
    async with Registry(tools=[tool(name="t")(lambda tenant, query: 1)]) as registry:
        first, second = (registry.view(policy=Policy(fixed_arguments={"*": {"tenant": name}})) for name in "ab")
        assert first.tools()[0] is second.tools()[0]


async def test_a_policys_roles_hide_tools_from_callers_without_one_and_every_layer_applies(registry):
    view = registry.view(policy=Policy(roles={"server:git hub": ["dev", "ops"]}))
    narrower = view.view(policy=Policy(roles={"*__delete": "ops"}))
    assert names(view) == ["guide", "ping"]
    assert await outcome(view, "git_hub__read") == "not_found"
    assert view.search("git_hub__read") == []
    assert names(narrower.view(context=Context(roles="dev"))) == ["git_hub__read", "git_hub__write", "guide", "ping"]
    assert names(narrower.view(context=Context(roles="ops"))) == [*GITHUB, "guide", "ping"]


@pytest.mark.parametrize("key", ["deny", "ask"])
@pytest.mark.parametrize(
    ("rule", "meant"),
    [
        ("write", "git_hub__write"),
        ("git_hub_write(text=a)", "git_hub__write"),
        ("LogDone", "log_done"),
        ("log_done", None),
        ("git hub__write", None),
        ("git_hub__writes", None),
        ("write*", None),
    ],
)
async def test_a_restriction_that_surely_misspells_a_tool_is_reported(key, rule, meant):
    options = {"config": {"servers": {"git hub": echo_entry()}}, "tools": [tool(name="log_done")(lambda: 1)]}
    async with Registry(**options, policy=Policy(**{key: rule})) as registry:
        hints = [each.hint for each in registry.diagnostics() if each.code == "policy_unmatched"]
    assert hints == ([f'Did you mean "{meant}"?'] if meant else [])


async def test_the_report_of_a_misspelled_restriction_follows_edits(tmp_path):
    path = tmp_path / "mcp_config.json"
    path.write_text(json.dumps({"policy": {"deny": ["logdone"]}}))
    async with Registry(config=path, tools=[tool(name="log_done")(lambda: 1)]) as registry:
        assert "policy_unmatched" in [each.code for each in registry.diagnostics()]
        path.write_text(json.dumps({"policy": {"deny": ["log_done"]}}))
        await eventually(lambda: "policy_unmatched" not in [each.code for each in registry.diagnostics()])


@pytest.mark.parametrize("hook", ["approve", "elicit"])
@pytest.mark.parametrize(("value", "message"), [(True, "must be a function"), (TerminalApprover, "Pass an instance")])
def test_a_hook_that_cannot_work_is_refused_at_once(hook, value, message):
    for make in (Registry, Registry().view):
        with pytest.raises(TypeError, match=message):
            make(**{hook: value})
