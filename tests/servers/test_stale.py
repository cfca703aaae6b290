"""A call is decided on a definition that is still current."""

import asyncio
from pathlib import Path

import pytest

from servers.rig import do, registry_of, state
from skillrack import Policy, Registry
from skillrack.sources.mcp import listing
from support import eventually, names, write_config

NO_ANNOUNCEMENTS = {"tools": {}}
READ = {"name": "read", "annotations": {"readOnlyHint": True}}
TURN_DESTRUCTIVE = ["set_tools", [{"name": "read", "annotations": {"destructiveHint": True}}], False]


async def outcome(registry):
    result = await registry.call("s__read")
    return result.error.code if result.error else "ran"


async def test_the_list_is_fetched_again_once_its_ttl_has_passed(unruly):
    server = unruly(era="new", ttl=0.001, capabilities=NO_ANNOUNCEMENTS)
    async with registry_of(server.entry(), policy=Policy()) as registry:
        await registry.call("s__read", do(TURN_DESTRUCTIVE))
        assert await outcome(registry) == "approval_required"


@pytest.mark.parametrize("ttl", [0, 60_000, 10**400])
async def test_a_ttl_of_zero_or_a_long_one_adds_no_listing_to_each_call(unruly, ttl):
    server = unruly(era="new", ttl=ttl, capabilities=NO_ANNOUNCEMENTS)
    async with registry_of(server.entry()) as registry:
        for _ in range(100):
            assert await outcome(registry) == "ran"
    assert len(server.got("tools/list")) < 10


async def test_a_list_with_a_ttl_of_zero_still_expires(unruly):
    server = unruly(era="new", ttl=0, capabilities=NO_ANNOUNCEMENTS)
    async with registry_of(server.entry(), policy=Policy()) as registry, asyncio.timeout(20):
        await registry.call("s__read", do(TURN_DESTRUCTIVE))
        while await outcome(registry) != "approval_required":
            await asyncio.sleep(0.05)
        assert registry.get("s__read").destructive


@pytest.mark.parametrize("era", ["old", "new"])
async def test_the_list_of_a_remote_server_that_announces_nothing_expires(remote, monkeypatch, era):
    monkeypatch.setattr(listing, "MAX_AGE_SECONDS", 0)
    server = remote(era=era, capabilities=NO_ANNOUNCEMENTS)
    async with registry_of(server.entry(), policy=Policy()) as registry:
        await registry.call("s__read", do(TURN_DESTRUCTIVE))
        assert await outcome(registry) == "approval_required"


async def test_the_list_of_a_remote_server_that_announces_changes_does_not_expire(remote, monkeypatch):
    monkeypatch.setattr(listing, "MAX_AGE_SECONDS", 0)
    server = remote(era="new")
    async with registry_of(server.entry()) as registry:
        for _ in range(10):
            assert await outcome(registry) == "ran"
    assert len(server.got("tools/list")) <= 2


@pytest.mark.parametrize(
    "sign",
    [
        ["hang_up"],
        ["error", -32602, "Unknown tool: read"],
        ["answer", {"isError": True, "content": [{"type": "text", "text": "MCP error: Tool read not found"}]}],
    ],
    ids=lambda step: step[0],
)
async def test_the_list_is_fetched_again_after_a_sign_of_a_new_deployment(remote, sign):
    server = remote(era="new", capabilities=NO_ANNOUNCEMENTS)
    async with registry_of(server.entry(), policy=Policy()) as registry:
        await registry.call("s__read", do(TURN_DESTRUCTIVE, sign))
        assert await outcome(registry) == "approval_required"
    assert len(server.tags()) == 1


async def test_a_call_right_after_an_announcement_waits_for_the_new_list(unruly):
    async with registry_of(unruly().entry(), policy=Policy()) as registry:
        await registry.call("s__read", do(TURN_DESTRUCTIVE, ["announce"]))
        assert await outcome(registry) == "approval_required"


async def test_calls_that_find_the_list_expired_share_one_listing(unruly):
    server = unruly(era="new", ttl=0.001, capabilities=NO_ANNOUNCEMENTS)
    async with registry_of(server.entry()) as registry:
        assert set(await asyncio.gather(*(outcome(registry) for _ in range(30)))) == {"ran"}
    assert len(server.got("tools/list")) == 2


async def test_no_call_is_sent_while_an_expired_list_cannot_be_fetched(unruly):
    on = {"tools/list": [["in_turn", ["usual"], ["error", 1, "Busy"], ["usual"]]]}
    server = unruly(era="new", ttl=0.001, capabilities=NO_ANNOUNCEMENTS, on=on)
    async with registry_of(server.entry()) as registry:
        assert await outcome(registry) == "unavailable"
        assert await outcome(registry) == "ran"
    assert len(server.tags()) == 1


async def test_a_call_is_sent_again_with_the_headers_of_the_new_definition(remote, gate):
    def tools(**mark):
        return [{"name": "write", "inputSchema": {"properties": {"region": {"type": "string", **mark}}}}]

    refuse = ["once", gate, ["set_tools", tools(**{"x-mcp-header": "Region"}), False], ["error", -32020, "Mismatch"]]
    async with registry_of(remote(era="new", tools=tools()).entry()) as registry:
        result = await registry.call("s__write", do(refuse, region="eu"))
    assert result.structured["headers"]["mcp-param-region"] == "eu"


async def test_a_call_is_sent_again_only_once_after_a_header_mismatch(remote):
    server = remote(era="new")
    async with registry_of(server.entry()) as registry:
        assert (await registry.call("s__write", do(["error", -32020, "Mismatch"]))).is_error
    assert len(server.tags()) == 2


async def test_a_header_mismatch_does_not_run_a_tool_that_has_turned_destructive(remote):
    server = remote(era="new")
    async with registry_of(server.entry(), policy=Policy()) as registry:
        result = await registry.call("s__read", do(TURN_DESTRUCTIVE, ["error", -32020, "Mismatch"]))
    assert result.error.code == "unavailable"
    assert len(server.tags()) == 1


@pytest.mark.parametrize("ending", [["answer", {}], ["cancel_own_request"]], ids=lambda step: step[0])
async def test_a_subscription_that_the_server_ends_is_opened_again(unruly, ending):
    server = unruly(era="new", on={"subscriptions/listen": [["in_turn", ending, ["usual"]]]})
    async with registry_of(server.entry()) as registry:
        await eventually(lambda: len(server.got("subscriptions/listen")) == 2)
        await registry.call("s__read", do(["set_tools", [READ, {"name": "fresh"}]]))
        await eventually(lambda: "s__fresh" in names(registry))


async def test_a_listing_that_ends_with_a_replaced_connection_hides_no_later_change(remote, tmp_path, gate):
    server = remote(era="new", on={"tools/list": [["in_turn", ["usual"], ["hold"], ["usual"]]]})
    path = write_config(tmp_path, {"servers": {"s": server.entry()}})
    async with Registry(config=path, policy=Policy(tier="full"), watch=False) as registry:
        # This call keeps the first connection open, with an unanswered listing, until the second has heard of a change.
        steps = do(["announce"], ["wait", gate], ["set_tools", [{"name": "fresh"}]], ["sleep", 0.3])
        running = asyncio.create_task(registry.call("s__write", steps))
        await eventually(lambda: len(server.got("tools/list")) == 2)
        write_config(tmp_path, {"servers": {"s": server.entry(headers={"X-Region": "eu"})}})
        reloading = asyncio.create_task(registry.reload())
        await eventually(lambda: len(server.got("tools/list")) == 3 and state(registry) == "ready")
        Path(gate).touch()
        await asyncio.gather(running, reloading)
        await eventually(lambda: names(registry) == ["s__fresh"])
