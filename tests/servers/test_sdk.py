"""A server on the SDK itself: at a URL, and behind an `mcp.Client` that the host built."""

from types import SimpleNamespace

import psutil
import pytest
from mcp import Client, StdioServerParameters

from servers import sdk_server
from servers.rig import HERE, call_and_cancel, do, registry_of, spawn, state
from support import codes, eventually, is_running, names, notes_entry


@pytest.fixture(scope="module")
def url():
    process, port = spawn(HERE / "sdk_server.py")
    yield f"http://127.0.0.1:{port}/mcp"
    process.kill()
    process.wait()


@pytest.fixture(params=["url", "client", "old client", "client in process"])
def entry(request, url):
    return {
        "url": {"url": url},
        "client": Client(url),
        "old client": Client(url, mode="legacy"),
        "client in process": Client(sdk_server.build()),
    }[request.param]


async def test_calls_header_parameters_and_questions_work(entry):
    async with registry_of(entry, elicit=lambda question: {"name": "Ada"}) as registry:
        assert (await registry.call("s__add", {"a": 2, "b": 3})).structured == {"result": 5}
        assert (await registry.call("s__locate", {"region": "Zürich 1"})).text == "Zürich 1"
        assert (await registry.call("s__greet")).text == "Hello, Ada."
        assert (await registry.call("s__add", {"a": "two"})).error.code == "invalid_arguments"


async def test_progress_and_cancellation_get_through(entry):
    reports = []
    async with registry_of(entry) as registry:
        await call_and_cancel(registry, "s__stall", {}, lambda: reports, on_progress=lambda *each: reports.append(each))
        assert reports == [(1, 2, "half")]
        assert (await registry.call("s__wait_until_cancelled")).text == "cancelled"


async def test_changed_tools_are_followed_at_a_url(url):
    async with registry_of({"url": url}) as registry:
        assert registry.servers()["s"].protocol_version == "2026-07-28"
        await registry.call("s__grow")
        await eventually(lambda: "s__grown" in names(registry))


async def test_an_entered_client_is_used_and_left_open():
    async with Client(sdk_server.build()) as client:
        async with registry_of(client) as registry:
            await registry.call("s__grow")
            await eventually(lambda: "s__grown" in names(registry))
        assert (await client.call_tool("add", {"a": 1, "b": 1})).structured_content == {"result": 2}


async def test_a_client_that_the_host_has_closed_is_not_opened_again():
    async with Client(sdk_server.build()) as client:
        registry = await registry_of(client).open()
    result = await registry.call("s__add", {"a": 1, "b": 1})
    await registry.aclose()
    assert result.error.code == "unavailable"
    assert "the host has closed its client" in result.text


async def test_a_client_that_is_not_entered_is_restarted_and_closed(tmp_path):
    def children():
        return [each.pid for each in psutil.Process().children() if each.environ().get("NOTES_DIR") == str(tmp_path)]

    async with registry_of(Client(StdioServerParameters(**notes_entry(tmp_path)))) as registry:
        [first] = children()
        psutil.Process(first).kill()
        await eventually(lambda: not psutil.pid_exists(first))
        assert not (await registry.call("s__list_notes")).is_error
        [second] = children()
    assert not is_running(second)


async def test_an_old_servers_changed_tools_are_followed_through_a_client(remote):
    server = remote()
    async with registry_of(Client(server.url)) as registry:
        await registry.call("s__write", do(["set_tools", [{"name": "fresh"}]]))
        await eventually(lambda: names(registry) == ["s__fresh"])


async def test_a_client_that_cannot_connect_or_is_of_another_kind_is_a_diagnostic(remote):
    (server := remote()).kill()
    servers = {"down": Client(server.url), "other": SimpleNamespace(call_tool=print, list_tools=print)}
    async with registry_of(servers) as registry:
        assert sorted(codes(registry)) == ["server_invalid", "server_start_failed"]
        assert state(registry, "down") == "failed"


def test_a_client_works_from_sync_code():
    with registry_of(Client(sdk_server.build())) as registry:
        assert registry.call_sync("s__add", {"a": 2, "b": 2}).text == "4"
