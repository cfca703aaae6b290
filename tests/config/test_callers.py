"""What a config says about callers: roles on a server, and context values as fixed arguments."""

import pytest

from skillrack import ConfigError, Context, Policy, Registry
from support import codes, echo_entry, eventually, names, write_config

READ = [{"name": "read", "annotations": {"readOnlyHint": True}}]
ANN = Context(user_id="ann", tenant="acme", metadata={"teams": [1, 2], "odd": "${context:user_id}", "empty": ""})


def with_roles(**more):
    return {"servers": {"a": echo_entry(READ, **more), "b": echo_entry(READ)}}


def seen_by(registry, *roles):
    return names(registry.view(context=Context(roles=roles)))


def fixing(value):
    return {"servers": {"a": echo_entry(READ)}, "policy": {"fixed_arguments": {"a__read": {"owner": value}}}}


@pytest.mark.parametrize("roles", ["admin", ["admin", "support"]])
async def test_a_server_with_roles_exists_only_for_those_who_have_one(roles):
    async with Registry(config=with_roles(roles=roles)) as registry:
        assert seen_by(registry, "admin") == ["a__read", "b__read"]
        assert seen_by(registry, "guest") == ["b__read"]
        assert (await registry.call("a__read")).error.code == "not_found"
        assert registry.diagnostics() == []


@pytest.mark.parametrize("more", [{"roles": []}, {"roles": ""}, {"roles": {"a": 1}}, {"roles": True}, {"role": "x"}])
async def test_roles_that_are_empty_malformed_or_misspelled_fail_the_server(more):
    async with Registry(config=with_roles(**more)) as registry:
        assert codes(registry) == ["server_invalid"]
        assert names(registry) == ["b__read"]


@pytest.mark.parametrize("more", [{}, {"roles": ["admin", "guest"]}, {"roles": "guest"}])
async def test_an_edit_that_opens_a_server_to_more_callers_waits(tmp_path, more):
    async with Registry(config=write_config(tmp_path, with_roles(roles="admin"))) as registry:
        write_config(tmp_path, with_roles(**more))
        await eventually(lambda: codes(registry) == ["config_pending"])
        assert seen_by(registry, "guest") == ["b__read"]
        await registry.reload()
        assert seen_by(registry, "guest") == ["a__read", "b__read"]


@pytest.mark.parametrize("before", [{}, {"roles": ["admin", "guest"]}])
async def test_an_edit_that_takes_a_server_from_a_role_applies_at_once(tmp_path, before):
    async with Registry(config=write_config(tmp_path, with_roles(**before))) as registry:
        pid = registry.servers()["a"].pid
        write_config(tmp_path, with_roles(roles="admin"))
        await eventually(lambda: seen_by(registry, "guest") == ["b__read"])
        assert codes(registry) == []
        assert registry.servers()["a"].pid == pid


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ("${context:user_id}", "ann"),
        ("/data/${context:tenant}/${context:user_id}", "/data/acme/ann"),
        ("${context:metadata.teams}", [1, 2]),
        ({"in": ["${context:user_id}", 5]}, {"in": ["ann", 5]}),
        ("=${context:metadata.odd}", "=${context:user_id}"),
        ("$${context:user_id}", "${context:user_id}"),
        ("${HOME}", "${HOME}"),
    ],
)
async def test_context_values_are_filled_in(written, sent):
    async with Registry(config=fixing(written)) as registry:
        result = await registry.view(context=ANN).call("a__read", {"owner": "bob"})
        assert result.structured["arguments"] == {"owner": sent}


async def test_a_profile_fills_them_in_for_each_caller():
    config = fixing("${context:user_id}")
    async with Registry(config={"servers": config["servers"], "profiles": {"own": config["policy"]}}) as registry:
        for user in ("ann", "bob"):
            result = await registry.view(profile="own", context=Context(user_id=user)).call("a__read")
            assert result.structured["arguments"] == {"owner": user}


@pytest.mark.parametrize("written", ["${context:token}", "x/${context:metadata.none}", ["${context:metadata.empty}"]])
async def test_a_missing_value_denies_the_call(written):
    async with Registry(config=fixing(written)) as registry:
        assert (await registry.view(context=ANN).call("a__read")).error.code == "denied"


@pytest.mark.parametrize(
    "written",
    [
        *("${context:user}", "${context:}", "${context.user_id}", "${Context:user_id}", "${ context:user_id }"),
        *("${context:user_id", "${context:user_id:-x}", "${{ context.user_id }}", {"${context:user_id}": 1}),
    ],
)
async def test_a_reference_that_cannot_be_filled_in_is_an_error(written):
    with pytest.raises(ConfigError, match="fixed_arguments"):
        await Registry(config=fixing(written)).open()


async def test_a_value_that_the_host_gives_in_code_stays_text():
    policy = Policy(fixed_arguments={"a__read": {"owner": "${context:user_id}"}})
    async with Registry(config={"servers": {"a": echo_entry(READ)}}, policy=policy) as registry:
        result = await registry.view(context=ANN).call("a__read")
        assert result.structured["arguments"] == {"owner": "${context:user_id}"}


async def test_only_an_edit_that_changes_the_reference_needs_approval(tmp_path):
    asked = []
    config = fixing("${context:user_id}")
    async with Registry(config=write_config(tmp_path, config), approve=asked.append) as registry:
        write_config(tmp_path, config | {"servers": {}})
        await eventually(lambda: names(registry) == [])
        assert codes(registry) == []
        write_config(tmp_path, fixing("${context:token}") | {"servers": {}})
        (request,) = await eventually(lambda: asked)
        assert request.arguments["changes"] == [
            'policy: change the fixed arguments of a__read to {"owner": "${context:token}"}'
        ]
