"""`skillrack serve` as a process: what it prints, when it refuses to start, and how it ends."""

import asyncio
import json
import os
import random
import re
import signal
import socket
import subprocess
import threading

import psutil
import pytest

from serve import rig
from skillrack import Registry
from support import DEADLINE, echo_entry, eventually, eventually_sync, is_running, write_config

MIB = 1024 * 1024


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
    assert bad["error"]["code"] == -32700
    assert "64 MiB" in large["error"]["message"]
    assert answer["result"]["content"] == [{"type": "text", "text": "read ''"}]
    noise = ("printed at import", "written at import", "printed by a tool", "printed by a child")
    assert done.returncode == 0
    assert [each for each in noise if each not in done.stderr] == []


def test_with_no_client_at_all_it_ends(folder):
    done = run(folder, stdin=subprocess.DEVNULL)
    assert done.returncode == 0
    assert done.stdout == ""


@pytest.mark.posix
def test_a_client_may_hand_over_a_socket_that_does_not_block(folder):
    ours, theirs = socket.socketpair()
    ours.settimeout(DEADLINE)
    theirs.setblocking(False)
    with theirs, subprocess.Popen(rig.SERVE, cwd=folder, stdin=theirs, stdout=theirs), ours, ours.makefile() as answers:
        for size in (1, 4 * MIB):
            ours.sendall(line(size, "tools/call", name="repeat", arguments={"size": size}).encode())
            assert len(json.loads(answers.readline())["result"]["content"][0]["text"]) == size


def test_it_ends_with_its_servers_when_the_client_goes_in_the_middle_of_a_call(piped, folder):
    children = psutil.Process(piped.pid).children(recursive=True)
    piped.stdin.write(line(1, "tools/call", name="echo__read", arguments={"wait_for": str(folder / "never")}))
    eventually_sync((folder / "never.started").exists)
    piped.stdin.close()
    assert piped.wait(DEADLINE) == 0
    assert children
    eventually_sync(lambda: not any(is_running(each.pid) for each in children))


def test_two_hundred_calls_at_once_on_stdio_each_get_their_own_answer(piped):
    piped.stdin.write("".join(line(n, "tools/call", name="echo__read", arguments={"n": n}) for n in range(200)))
    answers = [json.loads(piped.stdout.readline()) for _ in range(200)]
    seen = {each["id"]: each["result"]["structuredContent"]["arguments"]["n"] for each in answers}
    assert seen == {n: n for n in range(200)}


@pytest.mark.posix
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


def test_requests_can_come_from_a_file_and_the_sdk_is_not_imported(folder):
    hello = {"protocolVersion": "2025-03-26", "capabilities": {}}
    methods = ("tools/list", "prompts/list", "resources/list")
    requests = [line(0, "initialize", **hello), *(line(method, method) for method in methods)]
    (folder / "requests").write_text("".join(requests) + line(1, "tools/call", name="echo__read").rstrip())
    with open(folder / "requests") as stdin:
        command = [rig.SKILLRACK, "serve"]
        env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
        done = subprocess.run(command, cwd=folder, env=env, stdin=stdin, capture_output=True, text=True, timeout=60)
    assert ["result" in json.loads(each) for each in done.stdout.splitlines()] == [True] * 5
    imported = {each.rpartition("|")[2].strip() for each in done.stderr.splitlines()}
    assert "skillrack.serve.gateway" in imported
    assert imported & {"mcp", "mcp_types", "starlette"} == set()


def test_responses_can_go_to_a_file(folder):
    sizes = (1, MIB, 2)
    requests = "".join(line(size, "tools/call", name="repeat", arguments={"size": size}) for size in sizes)
    with open(folder / "responses", "w") as stdout:
        subprocess.run(rig.SERVE, cwd=folder, input=requests, stdout=stdout, text=True, timeout=60, check=True)
    responses = map(json.loads, (folder / "responses").read_text().splitlines())
    assert {each["id"]: len(each["result"]["content"][0]["text"]) for each in responses} == {n: n for n in sizes}


def test_a_batch_on_stdio_gets_one_array(piped):
    piped.stdin.write(json.dumps([json.loads(line(id, "ping")) for id in (1, 2)]) + "\n")
    assert [each["id"] for each in json.loads(piped.stdout.readline())] == [1, 2]


def test_a_client_that_does_not_read_is_made_to_wait_and_loses_nothing(piped):
    process = psutil.Process(piped.pid)
    before = process.memory_info().rss
    requests = "".join(line(id, "tools/list", padding="x" * 100) for id in range(30_000))
    writer = threading.Thread(target=piped.stdin.write, args=(requests,), daemon=True)
    writer.start()
    eventually_sync(lambda: process.memory_info().rss - before > 12 * MIB and process.cpu_percent(0.3) == 0)
    assert writer.is_alive()
    assert process.memory_info().rss - before < 40 * MIB
    assert sorted(json.loads(piped.stdout.readline())["id"] for _ in range(30_000)) == list(range(30_000))


def test_results_of_running_calls_are_dropped_once_a_client_has_stopped_reading(piped, folder):
    # The first fills the pipe. The others have all started before any of them returns.
    piped.stdin.write(line(0, "tools/call", name="repeat", arguments={"size": MIB}))
    piped.stdin.write(
        "".join(line(id, "tools/call", name="repeat", arguments={"size": 10 * MIB, "delay": 2}) for id in range(1, 21))
    )
    piped.stdin.write(
        line(21, "tools/call", name="repeat", arguments={"size": 1, "delay": 2, "marker": str(folder / "done")})
    )
    eventually_sync((folder / "done").exists)
    responses = [json.loads(piped.stdout.readline()) for _ in range(22)]
    errors = [each["error"]["message"] for each in responses if "error" in each]
    assert len(errors) == 13
    assert "The request has run" in errors[0]


def test_no_result_is_dropped_when_it_is_the_gateway_that_was_busy(piped):
    large = line(1, "tools/call", name="repeat", arguments={"size": 65 * MIB, "delay": 0.01})
    later = [
        line(2, "tools/call", name="block_loop", arguments={"seconds": 1.2, "delay": 0.02}),
        line(3, "tools/call", name="repeat", arguments={"size": MIB, "delay": 0.03}),
    ]
    piped.stdin.write(large + "".join(later))
    responses = [json.loads(piped.stdout.readline()) for _ in range(3)]
    assert [each["result"]["isError"] for each in responses] == [False] * 3


def test_lines_may_arrive_in_any_pieces(piped):
    generator = random.Random(1)
    text = "".join(
        line(id, "ping", padding="é" * generator.choice([0, 10, 50_000])) + generator.choice(["", "\r\n"])
        for id in range(100)
    )
    data = memoryview(text.encode())
    while data:
        data = data[os.write(piped.stdin.fileno(), data[: generator.choice([1, 7, 1000, 70_000])]) :]
    assert [json.loads(piped.stdout.readline())["id"] for _ in range(100)] == list(range(100))


async def test_a_config_that_lists_the_gateway_itself_is_refused(tmp_path):
    itself = {"command": rig.SKILLRACK, "args": ["serve", "--config", str(tmp_path / "mcp_config.json")]}
    config = write_config(tmp_path, {"mcpServers": {"itself": itself, "echo": echo_entry([{"name": "one"}])}})
    async with Registry(config=config) as registry:
        [problem] = registry.diagnostics()
        assert 'the server "itself" is this gateway' in problem.message
        assert "a config of its own" in problem.message
    async with rig.over_stdio(tmp_path, "legacy", "--config", "mcp_config.json") as client:
        assert [each.name for each in (await client.list_tools()).tools if "__" in each.name] == ["echo__one"]


def test_on_stdio_no_tier_lets_an_edit_start_an_untrusted_server(folder):
    log = folder / "log"
    command = [*rig.SERVE, "--tier", "full"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with log.open("w") as stderr, subprocess.Popen(command, cwd=folder, stderr=stderr, **pipes) as gateway:
        gateway.stdin.write(line(0, "ping"))
        gateway.stdout.readline()
        write_config(folder, {"servers": {"new": {"command": "touch", "args": ["started"]}}})
        eventually_sync(lambda: "[config_untrusted]" in log.read_text())
    assert not (folder / "started").exists()


async def test_a_gateway_can_be_a_server_of_another_registry(folder):
    inner = {"command": rig.SKILLRACK, "args": [*rig.SERVE[1:], "--config", "mcp_config.json"], "cwd": str(folder)}
    async with Registry(config={"mcpServers": {"inner": inner}}, elicit=lambda question: {"name": "Ann"}) as registry:
        assert (await registry.call("inner__add", {"a": 1, "b": 2})).structured == 3
        assert "Ann" in (await registry.call("inner__up__ask", {"questions": [rig.NAME_FORM]})).text


@pytest.mark.posix
async def test_http_is_on_loopback_with_a_fresh_token_and_sigterm_lets_calls_finish(folder):
    with rig.Command(folder, "--profile", "observe", SKILLRACK_TOKEN="") as command:
        url = command.url
        process = psutil.Process(command.process.pid)
        assert [each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"] == ["127.0.0.1"]
        children = process.children(recursive=True)
        async with rig.http(url, "") as stranger:
            assert (await stranger.get("/tools")).status_code == 401
        async with (
            rig.http(url, re.search(r"Token: (\S{32,})", command.output)[1]) as client,
            client.stream("GET", "/mcp", headers={"Accept": "text/event-stream"}) as stream,
        ):
            assert "append" not in (await client.get("/tools")).text
            slow = asyncio.create_task(client.post(**rig.plain("echo__read", wait_for=str(folder / "go"))))
            await eventually((folder / "go.started").exists)
            command.process.terminate()
            await stream.aread()
            await eventually(lambda: all(each.status != "LISTEN" for each in process.net_connections()))
            (folder / "go").touch()
            assert "error" not in (await slow).json()
        await eventually(lambda: command.process.poll() is not None)
        assert command.process.returncode == 0
        assert "Traceback" not in command.output
        assert not any(is_running(each.pid) for each in children)


def test_wrong_usage_is_explained(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = run(folder, "--http", str(taken.getsockname()[1]))
    assert busy.returncode == 1
    assert "cannot listen on 127.0.0.1" in busy.stderr
    (folder / "broken.json").write_text("{")
    for arguments, why in [
        (["--http", "localhost"], "not an address"),
        (["--allow-host", "example.com"], "Add --http"),
        (["--config", "broken.json"], "broken.json"),
    ]:
        done = run(folder, *arguments, stdin=subprocess.DEVNULL)
        assert done.returncode == 2, done.stderr
        assert done.stdout == "", done.stderr
        assert why in done.stderr, done.stderr


def test_a_short_secret_is_refused_with_its_variable(folder):
    done = run(folder, "--http", "0", env=os.environ | {"SKILLRACK_SECRET": "short"})
    assert done.returncode == 2
    assert "SKILLRACK_SECRET: The secret needs 32 characters" in done.stderr
