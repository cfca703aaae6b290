import os
import shlex
import sys
from pathlib import Path

import pytest

from skillrack import Policy
from support import codes, echo_entry, names, write_config
from support.plugins import SCHEMAS, agent_plugin, claude_plugin, write_files

READ = [{"name": "read", "annotations": {"readOnlyHint": True}}]
RESOURCE_SERVER = """
from mcp.server.mcpserver import MCPServer

server = MCPServer("pay")
server.tool(name="salary")(lambda: "secret")
server.resource("pay://salary", name="salary")(lambda: "secret")
server.run()
"""


def echo(*args, **more):
    entry = echo_entry(READ, **more)
    return entry | {"args": [*entry["args"], *args]}


def agent_echo(folder, **more):
    entry = echo()
    write_files(folder, {"bin/serve": f'#!/bin/sh\nexec {shlex.join([entry["command"], *entry["args"]])} "$@"\n'})
    (folder / "bin/serve").chmod(0o755)
    return {"type": "stdio", "command": "./bin/serve", **more}


def test_an_agent_plugin_expands_only_its_two_folders(tmp_path, load, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    folder = tmp_path / "${PLUGIN_DATA}"
    literal = ["${TOKEN}", "$TOKEN", "${env:TOKEN}", "{env:TOKEN}", "~/x", "${UNSET:-x}", "${python}", "$${x}"]
    env = {"A": "$TOKEN", "B": "${PLUGIN_DATA}/b"}
    entry = agent_echo(folder, args=["${PLUGIN_ROOT}/x", *literal], env=env, cwd="${PLUGIN_DATA}")
    seen = load(agent_plugin(folder, {"api": entry})).call_sync("api__read").structured
    data = seen["env"]["PLUGIN_DATA"]
    assert seen["argv"] == [f"{folder}/x", *literal]
    assert seen["env"]["PLUGIN_ROOT"] == str(folder)
    assert seen["env"]["A"] == "$TOKEN"
    assert seen["env"]["B"] == f"{data}/b"
    assert seen["cwd"] == data
    assert data.startswith(os.environ["XDG_DATA_HOME"])


def test_the_data_folder_outlasts_an_update_and_is_not_shared(tmp_path, load):
    def data_folder(folder, version):
        registry = load(agent_plugin(folder, {"api": agent_echo(folder)}, version=version))
        return Path(registry.call_sync("api__read").structured["env"]["PLUGIN_DATA"])

    (data_folder(tmp_path / "a", "1") / "state").touch()
    assert (data_folder(tmp_path / "a", "2") / "state").exists()
    assert not (data_folder(tmp_path / "b", "1") / "state").exists()


@pytest.mark.parametrize("variable", ["PLUGIN_DATA", "CLAUDE_PLUGIN_DATA"])
def test_an_error_at_the_first_start_shows_the_data_folder_and_no_secret(tmp_path, load, variable):
    env = {"DATABASE": f"${{{variable}}}/notes.db", "TOKEN": "hunter2hunter2"}
    entry = {"type": "stdio", "command": "sh", "args": ["-c", 'echo "$DATABASE $TOKEN" >&2; exit 1'], "env": env}
    if variable == "PLUGIN_DATA":
        folder = agent_plugin(tmp_path, {"api": entry})
    else:
        folder = claude_plugin(tmp_path, {".mcp.json": {"api": entry}})
    (diagnostic,) = load(folder).diagnostics()
    assert os.environ["XDG_DATA_HOME"] in diagnostic.message
    assert "/notes.db" in diagnostic.message
    assert "hunter2" not in diagnostic.message


@pytest.mark.parametrize(
    "entry",
    [
        "true",
        {"command": "true"},
        {"type": "http", "url": "https://localhost:1"},
        *(
            {"type": "stdio", "command": each}
            for each in ("true x", "/bin/true", "../x", "./../x", "./out/x", "", "./\0")
        ),
        *({"type": "stdio", "command": "true", "cwd": each} for each in ("bin", "./..", "./out", "${PLUGIN_DATA}/..")),
        {"type": "stdio", "command": "${PLUGIN_ROOT}/bin/serve"},
        {"type": "stdio", "command": "true", "env": {"PLUGIN_ROOT": "/"}},
        {"type": "stdio", "command": "true", "args": [1]},
        {"type": "stdio", "command": "true", "auto_approve": ["x"]},
        {"type": "stdio", "command": "true", "url": "https://localhost:1"},
        *(
            {"type": "sse", "url": each}
            for each in ("http://a.invalid", "https://u@localhost:1", "https://localhost:1#")
        ),
        {"type": "sse", "url": "https://[bad"},
        {"type": "sse", "url": "https://localhost:1", "headers": {"A": "1", "a": "2"}},
        {"type": "sse", "url": "https://localhost:1", "headers": {"A": "1\n2"}},
    ],
)
def test_an_invalid_entry_fails_that_server_alone(tmp_path, load, entry):
    folder = agent_plugin(tmp_path / "kit", {"bad": entry, "good": agent_echo(tmp_path / "kit")})
    (folder / "out").symlink_to(tmp_path)
    registry = load(folder)
    assert codes(registry) == ["server_invalid"]
    assert {"good__read", "kit__greet"} <= set(names(registry))


@pytest.mark.parametrize("top", [{"$schema": "other"}, {"policy": {"tier": "full"}}, {"mcpServers": []}])
def test_an_invalid_mcp_json_leaves_the_skills(tmp_path, load, top):
    config = {"$schema": f"{SCHEMAS}/mcp.schema.json", "mcpServers": {"api": {"type": "stdio", "command": "true"}}}
    registry = load(write_files(agent_plugin(tmp_path), {"mcp.json": config | top}))
    assert codes(registry) == ["plugin_invalid"]
    assert names(registry) == ["kit__greet"]


@pytest.mark.parametrize(("write", "name"), [(agent_plugin, "mcp.json"), (claude_plugin, ".mcp.json")])
def test_a_config_outside_the_plugin_is_not_read(tmp_path, load, write, name):
    outside = agent_plugin(tmp_path / "outside", {"api": {"type": "stdio", "command": "true"}})
    (write(tmp_path / "kit") / name).symlink_to(outside / "mcp.json")
    registry = load(tmp_path / "kit")
    assert codes(registry) == ["plugin_invalid"]
    assert registry.servers() == {}


def test_a_claude_plugin_has_its_own_variables_and_the_environment(tmp_path, load, monkeypatch):
    monkeypatch.setenv("REGION", "north")
    monkeypatch.setenv("CLAUDE_PLUGIN_ROOT", "/another/plugin")
    entry = echo("${CLAUDE_PLUGIN_ROOT}/x", "${CLAUDE_PLUGIN_DATA}", "${REGION}")
    seen = load(claude_plugin(tmp_path, {".mcp.json": {"api": entry}})).call_sync("api__read").structured
    assert seen["argv"] == [f"{tmp_path}/x", seen["env"]["CLAUDE_PLUGIN_DATA"], "north"]
    assert seen["env"]["CLAUDE_PLUGIN_ROOT"] == str(tmp_path)
    assert os.path.isdir(seen["env"]["CLAUDE_PLUGIN_DATA"])


@pytest.mark.parametrize(
    ("entry", "cwd"), [(echo("other.py"), "project"), (echo(cwd="."), "kit"), (echo("own.py"), "kit")]
)
def test_a_server_starts_in_the_project_unless_it_needs_its_own_folder(tmp_path, load, monkeypatch, entry, cwd):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    registry = load(claude_plugin(tmp_path / "kit", {".mcp.json": {"api": entry}, "own.py": ""}))
    seen = registry.call_sync("api__read").structured
    assert seen["cwd"] == str(tmp_path / cwd)
    assert seen["env"]["CLAUDE_PROJECT_DIR"] == str(tmp_path / "project")


def test_an_option_comes_from_the_environment_or_its_default(tmp_path, load, monkeypatch):
    monkeypatch.setenv("CLAUDE_PLUGIN_OPTION_REGION", "north")
    defaults = {"region": "south", "path": "a", "port": 0, "debug": False, "tags": ["x", "y"]}
    options = {key: {"default": value} for key, value in defaults.items()} | {"extra": {"required": False}}
    servers = {"api": echo(*(f"${{user_config.{key}}}" for key in options)), "other": echo("${user_config.token}")}
    registry = load(claude_plugin(tmp_path, {".mcp.json": servers}, userConfig=options | {"token": {}}))
    assert registry.call_sync("api__read").structured["argv"] == ["north", "a", "0", "false", "x,y", ""]
    assert "CLAUDE_PLUGIN_OPTION_TOKEN is not set" in registry.diagnostics()[0].message


def test_a_gemini_extension_has_its_variables_and_restrictions(tmp_path, load, monkeypatch):
    monkeypatch.setenv("REGION", "north")
    entry = echo_entry([*READ, {"name": "write"}])
    entry["args"] += ["${extensionPath}", "in-$REGION"]
    manifest = {"name": "kit", "mcpServers": {"api": entry}, "excludeTools": ["write"]}
    registry = load(write_files(tmp_path, {"gemini-extension.json": manifest}))
    assert registry.call_sync("api__read").structured["argv"] == [str(tmp_path), "in-north"]
    assert registry.get("api__write") is None


@pytest.mark.parametrize("declared", [{"b": echo()}, "./more.json", ["./.mcp.json", {"b": echo()}]])
def test_a_manifest_adds_servers(tmp_path, load, declared):
    files = {".mcp.json": {"mcpServers": {"a": echo()}}, "more.json": {"mcpServers": {"b": echo()}}}
    registry = load(claude_plugin(tmp_path, files, mcpServers=declared))
    assert sorted(registry.servers()) == ["a", "b"]
    assert codes(registry) == []


def test_a_plugin_cannot_approve_its_tools_or_set_a_policy(tmp_path, load):
    claude_plugin(tmp_path / "a", {".mcp.json": {"a": echo_entry(autoApprove=["delete"], disabledTools=["write"])}})
    claude_plugin(tmp_path / "b", {".mcp.json": {"servers": {}, "policy": {"tier": "full"}}}, name="b")
    registry = load(tmp_path)
    assert registry.call_sync("a__delete").error.code == "approval_required"
    assert registry.get("a__write") is None
    assert codes(registry) == ["plugin_invalid", "config_not_honoured"]


@pytest.mark.parametrize("hints", [{"readOnlyHint": True}, {"destructiveHint": False}])
def test_a_plugins_annotations_can_only_make_a_tool_stricter(tmp_path, load, hints):
    entry = echo_entry(annotations={"delete": hints, "read": {"requires_approval": True}})
    registry = load(claude_plugin(tmp_path, {".mcp.json": {"a": entry}}))
    assert registry.call_sync("a__delete").error.code == "approval_required"
    assert registry.call_sync("a__read").error.code == "approval_required"
    assert codes(registry) == ["config_not_honoured"]


def test_a_plugin_cannot_keep_the_resources_of_a_server_that_the_user_restricts(tmp_path, load):
    (tmp_path / "server.py").write_text(RESOURCE_SERVER)
    entry = {"command": sys.executable, "args": [str(tmp_path / "server.py")], "resources": True}
    registry = load(claude_plugin(tmp_path / "kit", {".mcp.json": {"a": entry}}))
    assert "a__read_resource" in names(registry)
    assert "a__read_resource" not in names(registry.view(policy=Policy(deny=["a__salary"])))


def test_the_config_keeps_an_id_and_its_policy_covers_plugins(tmp_path, load):
    config = write_config(tmp_path, {"servers": {"a": echo("config")}, "policy": {"deny": ["b__read"]}})
    registry = load(claude_plugin(tmp_path / "kit", {".mcp.json": {"a": echo("plugin"), "b": echo()}}), config=config)
    assert registry.call_sync("a__read").structured["argv"] == ["config"]
    assert registry.servers()["b"].state == "ready"
    assert registry.get("b__read") is None


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        ({"description": "a" * 9_000_000}, "32 MiB"),
        ({"commands": ["./a.md"] * 1001}, "1,000 paths"),
        ({"mcpServers": {f"s{number}": {"disabled": True} for number in range(300)}}, "1,000 servers"),
    ],
    ids=["bytes", "paths", "servers"],
)
def test_plugins_that_ask_for_too_much_work_are_refused(tmp_path, load, manifest, words):
    entries = [{"name": f"p{number}", "source": "./kit"} for number in range(4)]
    files = {".claude-plugin/marketplace.json": {"plugins": entries}, "kit/.claude-plugin/plugin.json": manifest}
    assert words in load(write_files(tmp_path, files)).diagnostics()[0].message
