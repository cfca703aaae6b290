"""Other people's servers, and our example."""

import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from servers.rig import registry_of, state
from support import codes, eventually, eventually_sync, names, node_tool, notes_entry, python_tool, system_tool


async def test_the_notes_example(tmp_path):
    async with registry_of(notes_entry(tmp_path)) as registry:
        await registry.call("s__write_note", {"name": "todo", "text": "Milk"})
        assert (await registry.call("s__read_note", {"name": "todo"})).text == "Milk"
        assert (await registry.call("s__read_note", {"name": "nope"})).error.code == "execution"
        assert registry.get("s__delete_note").destructive
        assert codes(registry) == []


async def test_servers_on_the_first_sdk(tmp_path):
    subprocess.run([system_tool("git"), "init", "-q", tmp_path], check=True)
    (tmp_path / "new.txt").touch()
    servers = {name: {"command": python_tool(f"mcp-server-{name}")} for name in ("time", "git")}
    async with registry_of(servers) as registry:
        assert codes(registry) == []
        assert '"timezone": "UTC"' in (await registry.call("time__get_current_time", {"timezone": "UTC"})).text
        assert (await registry.call("time__get_current_time", {"timezone": "Nowhere"})).is_error
        assert "new.txt" in (await registry.call("git__git_status", {"repo_path": str(tmp_path)})).text


async def test_the_filesystem_server(tmp_path):
    async with registry_of({"command": node_tool("mcp-server-filesystem"), "args": [str(tmp_path)]}) as registry:
        path = str(tmp_path / "note.txt")
        assert not (await registry.call("s__write_file", {"path": path, "content": "héllo"})).is_error
        assert (await registry.call("s__read_text_file", {"path": path})).structured == {"content": "héllo"}
        assert registry.get("s__read_text_file").read_only
        assert codes(registry) == []


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def everything(transport, port):
    if transport == "stdio":
        yield {"command": node_tool("mcp-server-everything")}
        return

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    argv = [node_tool("mcp-server-everything"), transport]
    env = os.environ | {"PORT": str(port)}
    with subprocess.Popen(argv, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            eventually_sync(listens)
            yield {"url": f"http://127.0.0.1:{port}/{'sse' if transport == 'sse' else 'mcp'}"}
        finally:
            process.kill()


@pytest.mark.parametrize("transport", ["stdio", "streamableHttp", "sse"])
async def test_the_everything_server(transport):
    reports = []
    with everything(transport, free_port()) as entry:
        async with registry_of(entry, elicit=lambda question: {"name": "Ada"}) as registry:
            assert (await registry.call("s__echo", {"message": "hi"})).text == "Echo: hi"
            assert "image" in [block.type for block in (await registry.call("s__get-tiny-image")).content]
            assert "humidity" in (await registry.call("s__get-structured-content", {"location": "Chicago"})).structured

            work = {"duration": 0.2, "steps": 2}
            await registry.call(
                "s__trigger-long-running-operation", work, on_progress=lambda *each: reports.append(each)
            )
            assert reports[0] == (1, 2, None)

            # It adds this tool after the handshake.
            await eventually(lambda: "s__trigger-elicitation-request" in names(registry))
            assert "Ada" in (await registry.call("s__trigger-elicitation-request")).text
            assert codes(registry) == []


@pytest.mark.parametrize("transport", ["stdio", "streamableHttp"])
async def test_the_everything_servers_task_runs_and_asks_its_question(transport):
    reports = []
    with everything(transport, free_port()) as entry:
        async with registry_of(entry, elicit=lambda question: {"interpretation": "snake"}) as registry:
            await eventually(lambda: "s__simulate-research-query" in names(registry))
            result = await registry.call(
                "s__simulate-research-query",
                {"topic": "python", "ambiguous": True},
                on_progress=lambda *each: reports.append(each),
            )
    assert not result.is_error
    assert "python (snake)" in result.text
    assert len(reports) > 1


@pytest.mark.parametrize("transport", ["streamableHttp", "sse"])
def test_the_everything_server_is_reconnected_after_a_restart(transport):
    port = free_port()
    with ExitStack() as stack:
        with everything(transport, port) as entry:
            registry = stack.enter_context(registry_of(entry))
        with everything(transport, port):
            eventually_sync(lambda: state(registry) == "ready")
            assert registry.call_sync("s__echo", {"message": "again"}).text == "Echo: again"
