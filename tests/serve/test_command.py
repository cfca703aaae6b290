"""`skillrack serve` as a process: what it prints, when it refuses to start, and how it ends."""

import asyncio
import json
import re
import signal
import socket
import subprocess

import psutil
import pytest

from serve import rig
from skillrack import Registry
from support import DEADLINE, echo_entry, eventually, eventually_sync, is_running, write_config


def line(id, method, **params):
    return json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params}) + "\n"


def run(folder, *arguments, **options):
    return subprocess.run([*rig.SERVE, *arguments], cwd=folder, capture_output=True, text=True, timeout=60, **options)


@pytest.fixture
def piped(folder):
    """A gateway on stdio that has answered once."""
    with subprocess.Popen(
        rig.SERVE, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
    ) as it:
        try:
            it.stdin.write(line(0, "ping"))
            assert json.loads(it.stdout.readline())["result"] == {}
            yield it
        finally:
            it.kill()


def test_nothing_but_messages_reaches_stdout_and_bad_lines_cost_no_other(folder):
    too_long = "x" * (64 * 1024 * 1024 + 1)
    done = run(folder, input=f"\nnot json\n{too_long}\n" + line(1, "tools/call", name="noisy"))
    bad, large, answer = map(json.loads, done.stdout.splitlines())
    assert (bad["error"]["code"], "64 MiB" in large["error"]["message"]) == (-32700, True)
    assert answer["result"]["content"] == [{"type": "text", "text": "read ''"}]
    noise = ("printed at import", "written at import", "printed by a tool", "printed by a child")
    assert (done.returncode, [each for each in noise if each not in done.stderr]) == (0, [])


def test_with_no_client_at_all_it_ends(folder):
    done = run(folder, stdin=subprocess.DEVNULL)
    assert (done.returncode, done.stdout) == (0, "")


def test_it_ends_with_its_servers_when_the_client_goes_in_the_middle_of_a_call(piped, folder):
    family = psutil.Process(piped.pid).children(recursive=True)
    piped.stdin.write(line(1, "tools/call", name="echo__read", arguments={"wait_for": str(folder / "never")}))
    eventually_sync((folder / "never.started").exists)
    piped.stdin.close()
    assert piped.wait(DEADLINE) == 0
    assert family
    eventually_sync(lambda: not any(is_running(each.pid) for each in family))


def test_two_hundred_calls_at_once_on_stdio_each_get_their_own_answer(piped):
    piped.stdin.write("".join(line(n, "tools/call", name="echo__read", arguments={"n": n}) for n in range(200)))
    answers = [json.loads(piped.stdout.readline()) for _ in range(200)]
    seen = {each["id"]: each["result"]["structuredContent"]["arguments"]["n"] for each in answers}
    assert seen == {n: n for n in range(200)}


def test_sigterm_on_stdio_lets_a_running_call_finish_and_starts_no_other(piped, folder):
    piped.stdin.write(line("slow", "tools/call", name="echo__read", arguments={"wait_for": str(folder / "go")}))
    eventually_sync((folder / "go.started").exists)
    piped.send_signal(signal.SIGTERM)

    def is_stopping():
        piped.stdin.write(line(1, "ping"))
        return "stopping" in piped.stdout.readline()

    eventually_sync(is_stopping)
    (folder / "go").touch()
    assert json.loads(piped.stdout.readline())["result"]["isError"] is False
    assert piped.wait(DEADLINE) == 0


async def test_a_config_that_lists_the_gateway_itself_is_refused(tmp_path):
    itself = {"command": rig.SKILLRACK, "args": ["serve", "--config", str(tmp_path / "mcp_config.json")]}
    config = write_config(tmp_path, {"mcpServers": {"itself": itself, "echo": echo_entry([{"name": "one"}])}})
    async with Registry(config=config) as registry:
        [problem] = registry.diagnostics()
        assert 'the server "itself" is this gateway' in problem.message
        assert "a config of its own" in problem.message
    async with rig.over_stdio(tmp_path, "legacy") as client:
        assert [each.name for each in (await client.list_tools()).tools if "__" in each.name] == ["echo__one"]


async def test_a_gateway_can_be_a_server_of_another_registry(folder):
    inner = {"command": rig.SKILLRACK, "args": rig.SERVE[1:], "cwd": str(folder)}
    async with Registry(config={"mcpServers": {"inner": inner}}, elicit=lambda question: {"name": "Ann"}) as registry:
        assert (await registry.call("inner__add", {"a": 1, "b": 2})).structured == 3
        assert "Ann" in (await registry.call("inner__up__ask", {"questions": [rig.NAME_FORM]})).text


async def test_http_is_on_loopback_with_a_fresh_token_and_sigterm_lets_calls_finish(folder):
    with rig.Command(folder, "--profile", "observe", SKILLRACK_TOKEN="") as command:
        url, process = command.url, psutil.Process(command.process.pid)
        assert [each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"] == ["127.0.0.1"]
        family = process.children(recursive=True)
        async with rig.http(url, "") as stranger:
            assert (await stranger.get("/tools")).status_code == 401
        async with (
            rig.http(url, re.search(r"Token: (\S{32,})", command.said)[1]) as client,
            client.stream("GET", "/mcp", headers={"Accept": "text/event-stream"}) as standing,
        ):
            assert "append" not in (await client.get("/tools")).text
            slow = asyncio.create_task(client.post(**rig.plain("echo__read", wait_for=str(folder / "go"))))
            await eventually((folder / "go.started").exists)
            command.process.terminate()
            await standing.aread()
            await eventually(lambda: all(each.status != "LISTEN" for each in process.net_connections()))
            (folder / "go").touch()
            assert "error" not in (await slow).json()
        await eventually(lambda: command.process.poll() is not None)
        assert (command.process.returncode, "Traceback" in command.said) == (0, False)
        assert not any(is_running(each.pid) for each in family)


def test_wrong_usage_is_explained(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = run(folder, "--http", str(taken.getsockname()[1]))
    assert (busy.returncode, "cannot listen on 127.0.0.1" in busy.stderr) == (1, True)
    (folder / "broken.json").write_text("{")
    for arguments, why in [
        (["--http", "localhost"], "not an address"),
        (["--allow-host", "example.com"], "Add --http"),
        (["--config", "broken.json"], "broken.json"),
    ]:
        done = run(folder, *arguments, stdin=subprocess.DEVNULL)
        assert (done.returncode, done.stdout, why in done.stderr) == (2, "", True), done.stderr
