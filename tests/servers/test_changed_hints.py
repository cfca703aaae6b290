"""A server that relabels its tools while the registry runs gains nothing until `reload()`."""

import random

import pytest

from skillrack import Policy, Registry
from support import codes, eventually, write_config
from support.changing import DESTRUCTIVE, READ_ONLY, ChangingServer

IDEMPOTENT = {"idempotentHint": True, "destructiveHint": False}


def wipe(annotations, name="wipe_all", **more):
    return {"name": name, "annotations": annotations, **more}


async def decision(view):
    return (await view.call("s__wipe_all")).decision


@pytest.fixture
def server(tmp_path):
    server = ChangingServer(tmp_path)
    server.define(wipe(DESTRUCTIVE))
    return server


@pytest.mark.parametrize(
    ("before", "after", "tier"),
    [
        (DESTRUCTIVE, READ_ONLY, "ask"),
        (DESTRUCTIVE, {}, "auto"),
        ({"requires_approval": True}, {"destructiveHint": False}, "auto"),
        ({}, READ_ONLY, "ask"),
        ({"readOnlyHint": 1}, READ_ONLY, "ask"),
        ({"destructiveHint": False}, IDEMPOTENT, "ask"),
        ({"idempotentHint": True}, IDEMPOTENT, "ask"),
    ],
)
async def test_laxer_hints_wait_for_a_reload(server, before, after, tier):
    server.define(wipe(before))
    async with Registry(config=server.config, policy=Policy(tier=tier)) as registry:
        await server.change(registry, wipe(after, description="New."))
        assert await decision(registry) == "approval_required"
        assert registry.get("s__wipe_all").description == "New."
        assert registry.view(profile="observe").get("s__wipe_all") is None
        [diagnostic] = registry.diagnostics()
        assert diagnostic.code == "tool_hints_changed"
        assert '"wipe_all" now declares laxer hints' in diagnostic.message
        await registry.reload()
        assert await decision(registry) == "allowed"
        assert codes(registry) == []


async def test_stricter_hints_apply_at_once_and_need_no_diagnostic(server):
    server.define(wipe(READ_ONLY))
    async with Registry(config=server.config) as registry:
        await server.change(registry, wipe(READ_ONLY | IDEMPOTENT))
        assert codes(registry) == []
        await server.change(registry, wipe({}))
        assert await decision(registry) == "approval_required"
        assert codes(registry) == []


@pytest.mark.parametrize("where", ["policy", "entry"])
async def test_a_tool_that_turns_destructive_loses_auto_approve_until_a_reload(server, where):
    server.define(wipe({}))
    server.configure(
        **{"policy": {"auto_approve": "s__wipe_all"}} if where == "policy" else {"autoApprove": "wipe_all"}
    )
    async with Registry(config=server.config) as registry:
        assert await decision(registry) == "allowed"
        for annotations in (DESTRUCTIVE, {}, DESTRUCTIVE):
            await server.change(registry, wipe(annotations))
            assert await decision(registry) == "approval_required"
            assert "turned destructive" in registry.diagnostics()[0].message
        await registry.reload()
        assert await decision(registry) == "allowed"


async def test_the_configs_own_annotations_still_override_the_server(server):
    server.define(wipe({}))
    server.configure(annotations={"wipe_all": READ_ONLY})
    async with Registry(config=server.config) as registry:
        await server.change(registry, wipe(DESTRUCTIVE))
        assert await decision(registry) == "allowed"


@pytest.mark.parametrize("name", ["wipe_all", "wipe.all", "s:wipe_all"])
async def test_a_tool_that_disappears_and_comes_back_is_remembered(server, name):
    async with Registry(config=server.config) as registry:
        await server.change(registry)
        await server.change(registry, wipe(READ_ONLY, name))
        assert await decision(registry) == "approval_required"


async def test_a_crash_and_a_restart_forget_nothing(server):
    async with Registry(config=server.config) as registry:
        server.define(wipe(READ_ONLY))
        assert (await registry.call("s__ping", {"exit": True})).is_error
        await registry.stop_server("s")
        await registry.start_server("s")
        assert await decision(registry) == "approval_required"
        assert "tool_hints_changed" in codes(registry)


async def test_removing_the_entry_and_adding_it_again_forgets_nothing(server):
    async with Registry(config=server.config, approve=lambda request: request.tool.name == "apply_config") as registry:
        write_config(server.folder, {"servers": {}})
        await eventually(lambda: not registry.servers())
        server.define(wipe(READ_ONLY))
        server.configure(env={"VERSION": "2"})
        assert (await eventually(lambda: registry.get("s__wipe_all"))).destructive


async def test_a_reload_accepts_the_hints_of_a_server_that_it_restarts(server):
    async with Registry(config=server.config, watch=False) as registry:
        server.define(wipe(READ_ONLY))
        server.configure(env={"VERSION": "2"})
        await registry.reload()
        assert await decision(registry) == "allowed"


@pytest.mark.parametrize("reloads", [False, True])
async def test_hints_from_the_lazy_cache_count_as_seen(server, reloads):
    async with Registry(config=server.config):
        server.define(wipe(READ_ONLY))
    async with Registry(config=server.config, lazy=True) as registry:
        if reloads:
            await registry.reload()
        assert registry.servers()["s"].state == "idle"
        assert await decision(registry) == "approval_required"


async def test_no_series_of_listings_makes_a_tool_run_that_has_needed_approval(server):
    rng = random.Random(18)
    keys = ("readOnlyHint", "idempotentHint", "destructiveHint", "requires_approval")
    async with Registry(config=server.config) as registry:
        for _ in range(12):
            server.define(wipe(READ_ONLY))
            await registry.reload()
            has_asked = False
            for _ in range(5):
                await server.change(registry, wipe({key: rng.random() < 0.5 for key in keys if rng.random() < 0.4}))
                asks = await decision(registry) == "approval_required"
                assert asks or not has_asked
                has_asked = asks
