"""Servers at a URL: transports, network errors, and reconnecting."""

import asyncio
import json
import logging
import socket
import subprocess
import sys
import time
from email.utils import formatdate
from pathlib import Path

import psutil
import pytest

from servers.rig import do, registry_of, state
from skillrack import Context
from support import codes, echo_entry, eventually, eventually_sync, names

MIB = 1 << 20
KINDS = {
    "old": {},
    "old-json": {"reply": "json"},
    "old-400": {"forgotten": 400},
    "new": {"era": "new"},
    "new-json": {"era": "new", "reply": "json"},
    "sse": {"reply": "sse"},
}


@pytest.fixture(params=KINDS)
def server(request, remote):
    return remote(**KINDS[request.param])


async def listening(server):
    """Until its stream is open, an old server's end can be noticed only at the next call."""
    if server.script.get("era") != "new" and server.script.get("reply") != "sse":
        await eventually(lambda: server.seen("stream"))


async def test_headers_and_the_protocol_version_go_with_every_call(server):
    async with registry_of(server.entry(headers={"X-Team": "blue"})) as registry:
        headers = (await registry.call("s__write")).structured["headers"]
        version = None if server.script.get("reply") == "sse" else registry.servers()["s"].protocol_version
    assert headers["x-team"] == "blue"
    assert headers.get("mcp-protocol-version") == version
    is_new = server.script.get("era") == "new"
    assert headers.get("mcp-method") == ("tools/call" if is_new else None)
    assert headers.get("mcp-name") == ("write" if is_new else None)


async def test_a_server_that_restarts_is_reconnected(server):
    async with registry_of(server.entry()) as registry:
        await listening(server)
        server.kill()
        await asyncio.to_thread(server.start)
        await eventually(lambda: server.got("tools/list")[-1]["pid"] == server.process.pid)
        assert (await registry.call("s__write", {"tag": 1})).structured["pid"] == server.process.pid
    assert server.tags() == [1]


async def test_calls_to_a_server_that_is_down_are_not_sent_and_work_when_it_is_back(server):
    async with registry_of(server.entry()) as registry:
        await listening(server)
        server.kill()
        await eventually(lambda: state(registry) == "restarting")
        result = await registry.call("s__write")
        assert result.error.code == "unavailable"
        assert "could not be reached" in result.text
        assert names(registry) == ["s__read", "s__write"]
        await asyncio.to_thread(server.start)
        await eventually(lambda: state(registry) == "ready")
        assert not (await registry.call("s__write")).is_error
        assert codes(registry) == []


async def test_a_write_ends_with_its_server_and_is_never_sent_again(server):
    async with registry_of(server.entry(timeout_seconds=3000)) as registry:
        result = await registry.call("s__write", do(["exit", 1], tag="first"))
        assert result.error.code == "transport"
        assert "outcome is unknown" in result.text
        server.kill()
        await asyncio.to_thread(server.start)
        await eventually(lambda: state(registry) == "ready")
        assert not (await registry.call("s__write", {"tag": "next"})).is_error
    assert server.tags() == ["first", "next"]


@pytest.mark.parametrize("kind", ["old", "old-400", "sse"])
async def test_writes_that_meet_a_forgotten_session_run_once_on_a_new_one(remote, kind):
    server = remote(**KINDS[kind])
    async with registry_of(server.entry()) as registry:
        await registry.call("s__write", do(["forget"], tag=-1))
        results = await asyncio.gather(*(registry.call("s__write", {"tag": n}) for n in range(10)))
        assert [result.text for result in results if result.is_error] == []
    assert sorted(server.tags()) == list(range(-1, 10))
    assert len(server.got("initialize")) == 2


@pytest.mark.parametrize(
    ("status", "code", "message", "sessions"),
    [(404, -32002, "No such order", 2), (400, -32602, "session_id is required", 1)],
)
async def test_a_calls_own_error_never_makes_it_run_again(remote, status, code, message, sessions):
    server = remote()
    async with registry_of(server.entry()) as registry:
        result = await registry.call("s__write", do(["error_with_status", status, code, message], tag=1))
        assert not (await registry.call("s__write", {"tag": 2})).is_error
    assert result.error.message == message
    assert server.tags() == [1, 2]
    # After any 404 the protocol requires a new session.
    assert len(server.got("initialize")) == sessions


@pytest.mark.parametrize(("status", "message"), [(404, "Session not found"), (400, "No valid session ID provided")])
async def test_a_forgotten_session_may_be_told_under_the_calls_id(remote, gate, status, message):
    async with registry_of(remote().entry()) as registry:
        refusal = ["error_with_status", status, -32000, message]
        assert not (await registry.call("s__write", do(["once", gate, refusal]))).is_error


@pytest.mark.parametrize("failure", [["hang_up"], ["status", 502, "<html>"]], ids=str)
@pytest.mark.parametrize("era", ["old", "new"])
async def test_one_broken_request_follows_the_retry_rule_and_spares_the_others(remote, gate, tmp_path, era, failure):
    server = remote(era=era)
    async with registry_of(server.entry()) as registry:
        other = asyncio.create_task(registry.call("s__write", do(["wait", gate], tag="other")))
        await eventually(server.tags)
        assert not (await registry.call("s__read", do(["once", str(tmp_path / "once"), failure], tag="read"))).is_error
        assert (await registry.call("s__write", do(failure, tag="write"))).error.code == "transport"
        Path(gate).touch()
        assert not (await other).is_error
    assert server.tags() == ["other", "read", "read", "write"]


@pytest.mark.parametrize(
    ("status", "code"),
    [(401, "unavailable"), (400, "unavailable"), (403, "denied"), (413, "unavailable"), (429, "unavailable")],
)
async def test_a_refusal_names_its_status_and_the_servers_reason(remote, status, code):
    server = remote()
    async with registry_of(server.entry(headers={"Authorization": "Bearer the-token"})) as registry:
        result = await registry.call("s__read", do(["status", status, "Bad: {authorization}"], tag=1))
    assert result.error.code == code
    assert result.error.details == {"status": status}
    assert server.tags() == [1]
    assert f"HTTP {status}" in result.text
    assert ": Bad: ***." in result.text


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("<html><head><title>Blocked by &quot;Shield&quot;</title></head><body>…", ': Blocked by "Shield"'),
        ("<html><title>400 Bad Request</title></html>", ""),
        ("<html><body>A page without a title", ""),
        ('{{"errors": ["No such team"]}}', ': {"errors": ["No such team"]}'),
        ("Cannot POST /mcp?sig=key-in-the-url", ": Cannot POST /mcp?sig=***"),
        ("One\r\n\x1b[2Jline", ": One \\x1b[2Jline"),
        ("\0\1", ""),
        ("x" * 990 + "{authorization}" + "y" * 5000, ": " + "x" * 990 + "***yyyyyy…"),
    ],
    ids=["page", "plain page", "untitled page", "json", "url", "escapes", "binary", "long"],
)
async def test_a_reason_is_one_bounded_printable_line(remote, body, reason):
    entry = {"url": f"{remote().url}?sig=key-in-the-url", "headers": {"Authorization": "Bearer the-token"}}
    async with registry_of(entry) as registry:
        result = await registry.call("s__write", do(["status", 400, body]))
    assert result.error.message == f"The server answered HTTP 400 Bad Request{reason}."


async def test_a_server_error_and_a_challenge_give_their_reason_too(remote):
    challenge = ["header", "WWW-Authenticate", 'Bearer error="invalid_token", error_description="It has expired"']
    async with registry_of(remote().entry()) as registry:
        assert "No database" in (await registry.call("s__write", do(["status", 500, "No database"]))).text
        assert "It has expired" in (await registry.call("s__write", do(challenge, ["status", 401]))).text


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        (
            "application/json",
            '{{"jsonrpc":"2.0","id":null,"error":{{"code":-32000,"message":"No quota: {authorization}"}}}}',
        ),
        ("application/json", '{{"error":"slow_down","error_description":"No quota: {authorization}"}}'),
        ("application/problem+json", '{{"detail":"No quota: {authorization}."}}'),
        ("text/plain; charset=utf-8", "No quota: {authorization}\n"),
    ],
    ids=["json-rpc", "oauth", "problem", "text"],
)
async def test_a_refusal_gives_the_servers_reason_without_secrets(remote, content_type, body):
    async with registry_of(remote().entry(headers={"Authorization": "Bearer the-token"})) as registry:
        result = await registry.call("s__read", do(["header", "Content-Type", content_type], ["status", 429, body]))
    assert result.error.message == "The server answered HTTP 429 Too Many Requests: No quota: ***."


@pytest.mark.parametrize("status", [429, 503])
async def test_no_call_is_sent_until_retry_after_has_passed(remote, status):
    server = remote()
    async with registry_of(server.entry()) as registry:
        began = time.monotonic()
        refused = await registry.call("s__read", do(["header", "Retry-After", "2"], ["status", status], tag=1))
        assert refused.error.details == {"status": status, "retry_after": 2}
        assert "Try again in 2 s" in refused.text

        while (result := await registry.call("s__write", {"tag": 2})).is_error:
            assert result.error.code == "unavailable"
            assert 0 < result.error.details["retry_after"] <= 2
            await asyncio.sleep(0.05)
        assert time.monotonic() - began >= 2
    assert server.tags() == [1, 2]


@pytest.mark.parametrize(
    ("value", "seconds"),
    [("0", 0), ("1.5", 2), ("9" * 400, 3600), (formatdate(0, usegmt=True), 0), ("soon", None), ("nan", None)],
    ids=["zero", "fraction", "huge", "past", "word", "nan"],
)
async def test_retry_after_is_read_within_bounds(remote, value, seconds):
    async with registry_of(remote().entry()) as registry:
        result = await registry.call("s__read", do(["header", "Retry-After", value], ["status", 429]))
    assert result.error.details.get("retry_after") == seconds


async def test_retry_after_for_the_notification_stream_delays_that_stream_and_no_call(remote):
    server = remote(stream_retry_after=2)
    async with registry_of(server.entry()) as registry:
        await eventually(lambda: len(server.seen("stream_refused")) == 2)
        assert not (await registry.call("s__write")).is_error
    first, second, *_ = (line["stream_refused"] for line in server.seen("stream_refused"))
    assert second - first > 1.5


async def test_retry_after_may_be_a_date(remote):
    async with registry_of(remote().entry()) as registry:
        date = formatdate(time.time() + 600, usegmt=True)
        result = await registry.call("s__read", do(["header", "Retry-After", date], ["status", 429]))
    assert result.error.details["retry_after"] == pytest.approx(600, abs=30)


async def test_a_broken_response_stream_is_resumed(remote):
    server = remote()
    async with registry_of(server.entry()) as registry:
        assert (await registry.call("s__write", do(["continue_on_get"], tag=1))).structured["tag"] == 1
    assert server.tags() == [1]


async def test_a_write_whose_stream_cannot_be_resumed_is_not_sent_again(remote):
    server = remote()
    async with registry_of(server.entry()) as registry:
        result = await registry.call("s__write", do(["continue_on_get"], ["forget_events"], tag=1))
    assert result.error.code == "transport"
    assert server.tags() == [1]


async def test_a_write_avoids_a_socket_that_was_closed_while_the_host_blocked_the_loop(remote, gate):
    server = remote(reply="json")
    async with registry_of(server.entry()) as registry:
        await registry.call("s__write", do(["close_idle_socket", gate]))
        Path(gate).touch()
        eventually_sync(lambda: server.seen("closed_idle"))
        # With several idle sockets, one of these calls gets the closed one.
        results = await asyncio.gather(*(registry.call("s__write") for _ in range(5)))
    assert [result.text for result in results if result.is_error] == []


async def test_one_users_slow_calls_leave_room_for_anothers(remote, gate):
    server = remote()
    async with registry_of(server.entry()) as registry:
        greedy = registry.view(context=Context(user_id="greedy"))
        slow = [asyncio.create_task(greedy.call("s__write", do(["wait", gate]))) for _ in range(120)]
        await eventually(lambda: len(server.tags()) == 100)
        assert not (await registry.view(context=Context(user_id="other")).call("s__write")).is_error
        assert len(server.tags()) == 101
        Path(gate).touch()
        assert not any(result.is_error for result in await asyncio.gather(*slow))


async def test_calls_that_expire_while_they_wait_for_room_are_not_sent_and_hold_up_no_other(remote, gate):
    server = remote()
    async with registry_of(server.entry()) as registry:
        slow = [asyncio.create_task(registry.call("s__write", do(["wait", gate], tag="slow"))) for _ in range(100)]
        await eventually(lambda: len(server.tags()) == 100)
        expiring = [asyncio.create_task(registry.call("s__write", {"tag": "expired"}, timeout=0.1)) for _ in range(3)]
        patient = asyncio.create_task(registry.call("s__write", {"tag": "patient"}))
        assert {result.error.code for result in await asyncio.gather(*expiring)} == {"timeout"}
        Path(gate).touch()
        assert not any(result.is_error for result in await asyncio.gather(patient, *slow))
    assert server.tags()[100:] == ["patient"]


@pytest.mark.parametrize("kind", ["old", "old-json", "sse"])
async def test_a_response_may_come_in_a_batch(remote, kind):
    notification = '{"jsonrpc":"2.0","method":"notifications/message","params":{}}'
    response = '{"jsonrpc":"2.0","id":ID,"result":{"content":[{"type":"text","text":"ran"}]}}'
    async with registry_of(remote(**KINDS[kind]).entry()) as registry:
        assert (await registry.call("s__read", do(["raw", f"[{notification},{response}]"]))).text == "ran"


@pytest.mark.parametrize("kind", ["old", "old-json"])
async def test_an_error_with_a_null_id_belongs_to_its_request(remote, kind):
    raw = '{"jsonrpc":"2.0","id":null,"error":{"code":-32600,"message":"Too odd"}}'
    async with registry_of(remote(**KINDS[kind]).entry()) as registry:
        assert (await registry.call("s__write", do(["raw", raw]))).error.message == "Too odd"


async def test_an_sse_server_cannot_have_our_messages_sent_to_another_origin(remote):
    elsewhere = remote()
    server = remote(reply="sse", post_to=elsewhere.url.removesuffix("/mcp"))
    async with registry_of(server.entry(transport="sse")) as registry:
        assert "another origin" in registry.servers()["s"].error
    assert elsewhere.seen("method") == []


@pytest.mark.parametrize(
    "reaction", [["status", 400], ["status", 403], ["status", 404], ["status", 500], ["hang_up"]], ids=str
)
async def test_an_old_server_works_however_it_takes_a_discovery_request(remote, reaction):
    async with registry_of(remote(on={"server/discover": [reaction]}).entry()) as registry:
        assert not (await registry.call("s__write")).is_error


async def test_a_rejected_token_is_reported_although_the_fallback_fails_in_another_way(remote):
    server = remote(era="new", on={"server/discover": [["status", 401]]})
    async with registry_of(server.entry(headers={"Authorization": "Bearer expired"})) as registry:
        assert "did not accept the Authorization header" in registry.servers()["s"].error


async def test_a_change_before_an_old_servers_stream_is_open_is_caught_up_on(remote, gate):
    server = remote(stream_after=gate)
    async with registry_of(server.entry()) as registry:
        await registry.call("s__write", do(["set_tools", [{"name": "missed"}], False]))
        Path(gate).touch()
        await eventually(lambda: names(registry) == ["s__missed"])


async def test_changes_are_still_heard_of_after_a_proxy_has_reset_the_stream_again_and_again(remote):
    server = remote()
    async with registry_of(server.entry()) as registry:
        for streams in (1, 2, 3):
            await eventually(lambda streams=streams: len(server.seen("stream")) == streams)
            await registry.call("s__write", do(["reset_streams"]))
        await registry.call("s__write", do(["set_tools", [{"name": "later"}]]))
        await eventually(lambda: names(registry) == ["s__later"])


async def test_credentials_in_the_address_are_sent(remote):
    server = remote()
    async with registry_of({"url": server.url.replace("//", "//ada:love%6Cace@")}) as registry:
        assert (await registry.call("s__read", do(["quote_token"]))).text == "Bad token ***."
    assert server.got("tools/call")[0]["user"] == "Basic YWRhOmxvdmVsYWNl"


async def test_a_stated_transport_is_the_only_one_tried(remote):
    server = remote(reply="sse")
    async with registry_of({"s": server.entry(transport="sse"), "wrong": server.entry(transport="http")}) as registry:
        assert names(registry) == ["s__read", "s__write"]
        assert "HTTP 405" in registry.servers()["wrong"].error


async def test_an_address_where_nothing_answers_is_a_diagnostic():
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as mute:
        closed.bind(("127.0.0.1", 0))
        closed_url, mute_url = (f"http://127.0.0.1:{each.getsockname()[1]}/" for each in (closed, mute))
        servers = {
            "closed": {"url": closed_url},
            "closed_sse": {"url": closed_url, "transport": "sse"},
            "mute": {"url": mute_url, "startup_timeout_seconds": 1},
            "mute_sse": {"url": mute_url, "transport": "sse", "startup_timeout_seconds": 1},
        }
        async with registry_of(servers) as registry:
            errors = [status.error for status in registry.servers().values()]
    assert all("could not be reached" in error for error in errors[:2])
    assert all("no answer in 1 s" in error for error in errors[2:])


async def test_a_redirect_is_followed_within_the_origin_alone(remote):
    server = remote()
    elsewhere = remote(era="new")
    async with registry_of({"url": server.url.replace("/mcp", "/moved"), "headers": {"X-Key": "key"}}) as registry:
        assert not (await registry.call("s__write")).is_error
        assert "not followed" in (await registry.call("s__write", do(["redirect", elsewhere.url]))).text
    assert server.got("notifications/initialized")
    assert elsewhere.seen("method") == []


@pytest.mark.parametrize("kind", ["old", "new-json", "sse"])
async def test_a_large_result_arrives_and_one_past_the_limit_is_refused(remote, kind):
    async with registry_of(remote(**KINDS[kind]).entry()) as registry:
        assert len((await registry.call("s__write", do(["large", 20]))).text) == 20 * MIB
        result = await registry.call("s__write", do(["large", 65]))
        # Over SSE it comes on the stream that all calls share.
        assert result.error.code == ("transport" if kind == "sse" else "invalid_output")
        assert "64 MiB" in result.text
        assert not (await registry.call("s__write")).is_error


async def test_the_limit_holds_for_requests_and_after_decompression(remote):
    async with registry_of(remote().entry()) as registry:
        assert len((await registry.call("s__write", do(["compressed", 1]))).text) == MIB
        assert (await registry.call("s__write", do(["compressed", 65]))).error.code == "invalid_output"
        assert (await registry.call("s__write", {"fill": "x" * 65 * MIB})).error.code == "invalid_arguments"


@pytest.mark.parametrize("kind", ["old", "old-json", "sse"])
async def test_bad_text_in_an_answer_is_replaced(remote, kind):
    raw = '{"jsonrpc":"2.0","id":ID,"result":{"content":[{"type":"text","text":"a\\ud83d b\xff"}]}}'
    async with registry_of(remote(**KINDS[kind]).entry()) as registry:
        assert (await registry.call("s__read", do(["raw", raw]))).text == "a\ufffd b\ufffd"


@pytest.mark.parametrize("kind", ["old", "old-json"])
async def test_an_answer_that_is_no_message_is_invalid_output(remote, kind):
    async with registry_of(remote(**KINDS[kind]).entry()) as registry:
        assert (await registry.call("s__read", do(["raw", "<html>"]))).error.code == "invalid_output"


async def test_calls_that_are_cancelled_leave_no_socket_open(remote):
    server = remote()
    async with registry_of(server.entry()) as registry:
        calls = [asyncio.create_task(registry.call("s__write", do(["hold"]))) for _ in range(110)]
        await eventually(lambda: len(server.tags()) == 100)
        for call in reversed(calls):
            call.cancel()
        await eventually(lambda: len(server.seen("disconnected")) == 100)
        assert not (await registry.call("s__write", {"tag": "next"})).is_error
    # The ten that were waiting their turn were never written.
    assert len(server.tags()) == 101


async def test_a_tool_with_a_header_parameter_that_is_not_valid_is_left_out(remote):
    def tool(name, header):
        return {"name": name, "inputSchema": {"properties": {"a": {"type": "string", "x-mcp-header": header}}}}

    async with registry_of(remote(era="new", tools=[tool("good", "A"), tool("bad", "A\r\nB")]).entry()) as registry:
        assert names(registry) == ["s__good"]
        assert codes(registry) == ["server_bad_tool"]
        headers = (await registry.call("s__good", {"a": "x\r\nEvil: 1"})).structured["headers"]
    assert headers["mcp-param-a"].startswith("=?base64?")
    assert "evil" not in headers


async def test_closing_ends_the_session_and_leaves_no_socket(server):
    def sockets():
        return [each for each in psutil.Process().net_connections() if each.raddr[1:] == (server.script["port"],)]

    async with registry_of(server.entry()) as registry:
        running = asyncio.create_task(registry.call("s__write", do(["wait", "/never"])))
        await eventually(server.tags)
        assert sockets()
    assert (await running).error.code == "transport"
    await eventually(lambda: not sockets())
    has_session = "era" not in server.script and server.script.get("reply") != "sse"
    await eventually(lambda: len(server.seen("deleted")) == has_session)


async def test_no_secret_reaches_a_log_at_any_level(server, caplog):
    caplog.set_level(logging.DEBUG)
    entry = {"url": f"{server.url}?api_key=in-the-url", "headers": {"Authorization": "Bearer in-a-header"}}
    async with registry_of(entry) as registry:
        assert (await registry.call("s__read", do(["quote_token"]))).text == "Bad token ***."
        await registry.call("s__write", do(["exit", 1]))
        await eventually(registry.diagnostics)
    assert 'server "s"' in caplog.text
    assert "in-the-url" not in caplog.text
    assert "in-a-header" not in caplog.text


WHO_IMPORTS = """
import asyncio, json, sys, threading
from skillrack import Registry

def note(event, arguments):
    if event == "import" and arguments[0] in ("mcp", "aiohttp"):
        print(arguments[0], threading.current_thread().name)

async def main():
    async with Registry(config={"servers": {"s": json.loads(sys.argv[1])}}) as registry:
        (await registry.call("s__read")).raise_for_error()

sys.addaudithook(note)
asyncio.run(main())
"""


def test_aiohttp_is_imported_only_for_a_url_and_the_sdk_only_for_oauth_and_both_off_the_loop(remote):
    def importers(entry):
        command = [sys.executable, "-c", WHO_IMPORTS, json.dumps(entry)]
        return subprocess.check_output(command, text=True).splitlines()

    assert importers(echo_entry()) == []
    assert importers(remote().entry()) == ["aiohttp skillrack-worker"]
    assert importers(remote().entry(auth="oauth")) == ["aiohttp skillrack-worker", "mcp skillrack-worker"]
