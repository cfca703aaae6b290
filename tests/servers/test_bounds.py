"""A server cannot make the host work, keep data or wait without a bound."""

import asyncio
import json
import random

import pytest

from servers.rig import ROBOT, do, registry_of, state
from skillrack.sources.mcp import supervisor
from skillrack.sources.mcp.protocol import jsonrpc
from skillrack.sources.mcp.transports.http import streamable
from support import codes, eventually, names


@pytest.fixture
async def acme():
    async with registry_of({}) as registry:
        yield registry.tenant("acme", allow_hosts=["127.0.0.1"])


def values(count):
    return ["repeated", '{"structuredContent":{"a":[', "1,", count, "1]}}"]


@pytest.mark.parametrize("noise", ["", 'Loading "x... '])
async def test_too_many_values_fail_that_call_alone(unruly, noise):
    async with registry_of(unruly().entry()) as registry:
        result = await registry.call("s__read", do(["stdout", noise], values(2_000_000)))
        assert (result.error.code, "2,000,000 values" in result.text) == ("invalid_output", True)
        assert not (await registry.call("s__read", do(values(200_000)))).is_error


@pytest.mark.parametrize("reply", ["json", "events"])
async def test_a_tenants_server_has_lower_limits(acme, remote, reply):
    await acme.add_server("s", remote(reply=reply).entry())
    assert "100,000 values" in (await acme.call("s__read", do(values(100_000)))).error.message
    assert "8 MiB" in (await acme.call("s__read", do(["large", 9]))).error.message
    assert "8 MiB" in (await acme.call("s__read", do(["compressed", 9]))).error.message
    text = ["repeated", '{"content":[{"type":"text","text":"', r"{\"a\":[1,2]}\\", 100_000, '"}]}']
    assert (await acme.call("s__read", do(text))).text == '{"a":[1,2]}\\' * 100_000


def test_values_are_counted_whatever_the_strings_hold():
    chance = random.Random(1)
    for _ in range(500):
        items = ["".join(chance.choices('\\",[{a', k=chance.randrange(8))) for _ in range(chance.randrange(2, 30))]
        data = json.dumps(items).encode()
        assert jsonrpc.has_more_values(data, len(items) - 1)
        assert not jsonrpc.has_more_values(data, len(items))


def test_only_lone_surrogates_are_replaced():
    chance = random.Random(1)
    for _ in range(500):
        text = '"' + "".join(chance.choices([r"\ud83d", r"\uDE00", "\\\\", "ud83d", "a"], k=6)) + '"'
        expected = "".join("\ufffd" if "\ud800" <= each <= "\udfff" else each for each in json.loads(text))
        assert json.loads(jsonrpc.repair_unicode(text.encode())) == expected


async def test_blocks_are_limited_unless_they_are_plain_text(unruly):
    async with registry_of(unruly().entry()) as registry:
        empty = await registry.call("s__read", do(["repeated", '{"content":[', "{},", 2_000, "{}]}"]))
        assert (empty.error.code, "2,000 blocks" in empty.text) == ("invalid_output", True)
        plain = '{"type":"text","text":"a"}'
        texts = await registry.call("s__read", do(["repeated", '{"content":[', f"{plain},", 9_999, f"{plain}]}}"]))
        assert texts.text.count("a") == 10_000


async def test_a_batch_is_limited(remote):
    batch = json.dumps([{"jsonrpc": "2.0", "method": "other"}] * 1_001)
    async with registry_of(remote().entry()) as registry:
        assert "1,000 messages" in (await registry.call("s__read", do(["raw", batch]))).error.message


async def test_one_call_asks_a_limited_number_of_questions_of_a_limited_size(unruly):
    asked = []
    question = {"method": "elicitation/create", "params": {"message": "Who?"}}
    at_once = {"resultType": "input_required", "inputRequests": dict.fromkeys(map(str, range(101)), question)}
    async with registry_of(
        {"old": unruly().entry(), "new": unruly(era="new").entry()}, elicit=asked.append
    ) as registry:
        assert "100 questions" in (await registry.call("new__read", do(["answer", at_once]))).error.message
        large = await registry.call("old__read", do(["ask", "x" * 1_000_000]))
        assert (large.structured["answer"], asked) == ({"action": "decline"}, [])
        assert not (await registry.call("old__read", do(["many", 120, ["ask", "Who?"]]))).is_error
    assert len(asked) == 100


async def test_a_long_progress_message_or_error_is_not_kept_whole(unruly):
    reports = []
    failing = unruly(on={"initialize": [["error", -32000, "x" * 50_000]]})
    async with registry_of({"s": unruly().entry(), "failing": failing.entry()}) as registry:
        steps = do(["progress", 1, 2, "x" * 50_000])
        await registry.call("s__read", steps, on_progress=lambda *report: reports.append(report))
        assert len(registry.servers()["failing"].error) < 3_000
    assert len(reports[0][2]) == 10_000


async def test_a_tool_too_large_to_remember_gets_no_permissive_hints(unruly):
    tools = [{"name": "read", "annotations": {"readOnlyHint": True, "padding": "x" * 4_000}}]
    async with registry_of(unruly(tools=tools).entry()) as registry:
        assert not registry.get("s__read").read_only


async def test_the_values_of_all_pages_count_together(acme, remote):
    page = ["repeated", '{"nextCursor":"ID","tools":[[', "1,", 90_000, "1]]}"]
    status = await acme.add_server("s", remote(on={"tools/list": [page]}).entry())
    assert "250,000 values" in status.error


async def test_a_flood_of_requests_takes_a_limited_number_of_sockets(acme, remote, gate):
    server = remote(hold_responses=gate)
    await acme.add_server("s", server.entry())
    assert not (await acme.call("s__read", do(["pings", 1_000]))).is_error
    await eventually(lambda: len(server.seen("held")) >= 90)
    assert not (await acme.call("s__read")).is_error
    assert len(server.seen("held")) <= 100


@pytest.mark.parametrize("failure", [["status", 403], ["status", 500], ["hang_up"], ["error", -32000, "No."]])
async def test_a_tenants_server_that_keeps_failing_is_left_alone_until_it_is_needed(acme, remote, monkeypatch, failure):
    monkeypatch.setattr(supervisor, "_FIRST_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(supervisor, "_ON_DEMAND_SECONDS", 0.01)
    monkeypatch.setattr(supervisor, "_MAX_FAILURES", 3)
    server = remote(on={"tools/list": [failure]})
    await acme.add_server("s", server.entry())
    await eventually(lambda: len(server.got("tools/list")) == 3)
    await asyncio.sleep(0.3)
    assert (len(server.got("tools/list")), state(acme)) == (3, "failed")


async def test_a_request_for_the_stream_that_drips_is_made_again(remote, monkeypatch):
    monkeypatch.setattr(streamable, "_OPEN_STREAM_SECONDS", 0.2)
    server = remote(drip={"GET /mcp": 1})
    async with registry_of(server.entry()):
        await eventually(lambda: server.seen("stream"))
    assert len(server.seen("dripped")) == 1


@pytest.mark.parametrize("path", ["GET /.well-known/oauth-protected-resource/mcp", "POST /token"])
async def test_an_authorization_server_that_drips_fails_one_start(remote, path):
    entry = remote(oauth={}, drip={path: 1}).entry(auth=ROBOT, startup_timeout_seconds=3)
    async with registry_of(entry) as registry:
        assert codes(registry) == ["server_start_timeout"]
        await eventually(lambda: names(registry), seconds=90)


async def test_advice_for_the_developer_does_not_reach_the_model(remote):
    async with registry_of(remote().entry(headers={"Authorization": "Bearer expired"})) as registry:
        results = [await registry.call("s__read", do(["status", status])) for status in (401, 403)]
        await registry.stop_server("s")
        results.append(await registry.call("s__read"))
    assert [(result.error.hint, bool(result.error.developer_hint)) for result in results] == [(None, True)] * 3
