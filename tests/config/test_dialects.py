import json
import os
import sys

import pytest

from skillrack import ConfigError, Registry
from skillrack.config.load import Origin, load
from support import codes, echo_entry, names, write_config

ECHO = echo_entry()
COMMAND, ARGS = ECHO["command"], ECHO["args"]
ALL = ["s__delete", "s__read", "s__write"]


def opened(path, **more):
    return Registry(config=path, watch=False, **more)


def seen(tmp_path, config, name="mcp_config.json"):
    """What the server `s` was started with."""
    with opened(write_config(tmp_path, config, name)) as registry:
        assert registry.diagnostics() == []
        return registry.call_sync("s__read").structured


def entry(tmp_path, written, container="mcpServers"):
    """A remote entry as it is read. Nothing is contacted."""
    file = load(Origin.of(write_config(tmp_path, {container: {"s": written}})))
    return file.servers["s"].entry, [each.code for each in file.diagnostics]


@pytest.mark.parametrize(
    "config",
    [
        {"version": 1, "servers": {"s": {"id": "s", "name": "S", "transport": "stdio", **ECHO}}},
        {"version": 1, "servers": [{"id": "s", **ECHO}]},
        {"mcpServers": {"s": ECHO}, "globalShortcut": "x", "preferences": {}},
        {"mcpServers": {"s": {**ECHO, "url": "", "env": None, "disabled": False, "autoApprove": []}}},
        {"inputs": [], "servers": {"s": {"type": "stdio", **ECHO}}},
        {"editor.tabSize": 2, "mcp": {"servers": {"s": ECHO}}},
        {"context_servers": {"s": ECHO}, "profiles": {"Talk": {"buffer_font_size": 20}}},
        {"mcpServers": {"s": ECHO | {"cwd": "${CLAUDE_PLUGIN_ROOT}", "tools": [{"name": "read"}], "oauth": False}}},
        {"mcp.servers": {"s": ECHO}},
        {"context_servers": {"s": {"source": "custom", "enabled": True, **ECHO}}},
        {"context_servers": {"s": {"command": {"path": COMMAND, "args": ARGS}, "settings": {}}}},
        {"$schema": "x", "mcp": {"s": {"type": "local", "command": [COMMAND, *ARGS], "environment": {"A": "b"}}}},
        {"mcpServers": {"s": {"type": "local", "tools": ["*"], **ECHO}}},
        {"s": {"transport": "stdio", **ECHO}},
        f'model = "m"\nprofile = "a"\n[profiles.a]\nmodel = "n"\n'
        f'[mcp_servers.s]\ncommand = "{COMMAND}"\nargs = {json.dumps(ARGS)}',
        f'// A comment, with "quotes\n{{"mcpServers": /* , */ {{"s": {json.dumps(ECHO)}, // last\n }},}}',
        "\ufeff" + json.dumps({"mcpServers": {"s": ECHO}}, indent=1).replace("\n", "\r\n"),
    ],
)
def test_each_hosts_file_starts_its_server(tmp_path, config):
    assert seen(tmp_path, config)["tool"] == "read"


def test_claude_codes_file_gives_the_servers_of_the_project_at_hand(tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    projects = {str(project): {"mcpServers": {"s": ECHO}}, "/another": {"mcpServers": {"t": ECHO}}}
    with opened(write_config(tmp_path, {"projects": projects}, ".claude.json")) as registry:
        assert (names(registry), codes(registry)) == (ALL, ["config_other_project"])
        assert registry.call_sync("s__read").structured["cwd"] == str(project)


@pytest.mark.parametrize(
    ("written", "transport"),
    [
        ({"url": "URL"}, None),
        ({"serverUrl": "URL"}, None),
        ({"type": "remote", "url": "URL"}, None),
        ({"httpUrl": "URL"}, "http"),
        *(({"type": kind, "url": "URL"}, "http") for kind in ("http", "streamable-http", "streamableHttp")),
        ({"transport": "streamable_http", "url": "URL"}, "http"),
        ({"transportType": "sse", "url": "URL"}, "sse"),
    ],
)
def test_each_hosts_remote_entry_is_read(tmp_path, written, transport):
    read, problems = entry(tmp_path, {k: v.replace("URL", "http://127.0.0.1:9/mcp") for k, v in written.items()})
    assert (read.url, read.transport, problems) == ("http://127.0.0.1:9/mcp", transport, [])


@pytest.mark.parametrize(
    "written",
    [
        {"headers": {"Authorization": "Bearer $TOKEN"}},
        {"headers": {"Authorization": "Bearer ${input:token}"}},
        {"http_headers": {"Authorization": "Bearer {env:TOKEN}"}},
        {"headers": {"Authorization": "Bearer {file:token.txt}"}},
        {"bearer_token_env_var": "TOKEN"},
        {"env_http_headers": {"Authorization": "WHOLE"}},
        {"auth": "${TOKEN}"},
    ],
)
def test_each_hosts_way_to_give_a_token_makes_a_header(tmp_path, monkeypatch, written):
    monkeypatch.setenv("TOKEN", "abc")
    monkeypatch.setenv("WHOLE", "Bearer abc")
    (tmp_path / "token.txt").write_text("abc\n")
    assert entry(tmp_path, {"url": "http://127.0.0.1:9", **written})[0].headers == {"Authorization": "Bearer abc"}


@pytest.mark.parametrize(
    ("written", "container", "seconds", "problems"),
    [
        ({"timeout": 30}, "mcpServers", 30, []),
        ({"timeout": 30000}, "mcpServers", 30, []),
        ({"timeout": 1800}, "mcpServers", 1.8, ["config_ambiguous_timeout"]),
        ({"timeout": 1800, "alwaysAllow": []}, "mcpServers", 1800, []),
        ({"timeout": 1800}, "context_servers", 1800, []),
        ({"tool_timeout_sec": 1800}, "mcp_servers", 1800, []),
    ],
)
def test_timeouts_are_read_in_the_hosts_unit(tmp_path, written, container, seconds, problems):
    read, found = entry(tmp_path, ECHO | written, container)
    assert (read.timeout_seconds, found) == (seconds, problems)


@pytest.mark.parametrize(
    ("written", "left"),
    [
        ({"disabled": True}, []),
        ({"enabled": False, "env": {"A": "${UNSET_VARIABLE}"}}, []),
        ({"tool_filter": {"allow": [], "deny": ["del*"]}}, ["read", "write"]),
        ({"tool_filter": {"allow": ["read", "write"], "deny": ["write"]}}, ["read"]),
        *(({key: ["write"]}, ["delete", "read"]) for key in ("disabledTools", "excludeTools", "disabled_tools")),
        *(({key: ["write"]}, ["write"]) for key in ("includeTools", "enabled_tools", "tools")),
        ({"tools": []}, []),
        ({"tools": {"write": {"enabled": False}}}, ["delete", "read"]),
    ],
)
def test_every_hosts_restriction_is_kept(tmp_path, written, left):
    with opened(write_config(tmp_path, {"mcpServers": {"s": ECHO | written}})) as registry:
        assert (names(registry), registry.diagnostics()) == ([f"s__{name}" for name in left], [])


@pytest.mark.parametrize("lists", [{"allowed": ["s"]}, {"excluded": ["t"]}])
def test_geminis_lists_of_servers_are_kept(tmp_path, lists):
    with opened(write_config(tmp_path, {"mcp": lists, "mcpServers": {"s": ECHO, "t": ECHO}})) as registry:
        assert (names(registry), registry.servers()["t"].state) == (ALL, "disabled")


@pytest.mark.parametrize(
    ("written", "runs"),
    [
        *(({key: ["write"]}, True) for key in ("auto_approve", "autoApprove", "alwaysAllow")),
        *((each, False) for each in ({"trust": True}, {"autoApprove": ["*"]}, {"headersHelper": "touch ran"})),
    ],
)
def test_only_exact_permissions_are_honoured(tmp_path, written, runs):
    with opened(write_config(tmp_path, {"mcpServers": {"s": ECHO | written}})) as registry:
        assert [registry.call_sync(name).is_error for name in ("s__write", "s__delete")] == [not runs, True]
        assert codes(registry) == ([] if runs else ["config_not_honoured"])


def test_variables_come_from_the_environment_and_then_from_dotenv(tmp_path, monkeypatch):
    monkeypatch.setenv("BOTH", "environment")
    monkeypatch.setenv("HOST_KEY", "not for servers")
    (tmp_path / ".env").write_text("\ufeffBOTH=file\r\nexport ONLY='pa$${x}s'\r\nSOME_ID=input\r\n")
    (tmp_path / "more.env").write_text("FROM_FILE=1\nA=overruled")
    env = {"A": "${BOTH}", "B": "${env:ONLY}", "C": "${NOPE:-${BOTH}}", "D": "${input:some-id}", "E": "$BOTH"}
    env |= {"F": "a $BOTH", "G": 8080, "H": None, "I": True, "J": "${NOPE:-}"}
    args = [*ARGS, '[{"name": "read", "annotations": {"readOnlyHint": true}}]', "echo $BOTH ${1} // /* ,]", "~/x", 5]
    args += ["${workspaceFolder}${/}${workspaceFolderBasename}", "${userHome}"]
    written = {"command": "${python}", "args": args, "env": env, "envFile": "more.env"}
    got = seen(tmp_path, {"servers": {"s": written}})
    assert {key: got["env"].get(key) for key in [*env, "FROM_FILE", "HOST_KEY", "ONLY"]} == {
        "A": "environment",
        "B": "pa$${x}s",
        "C": "environment",
        "D": "input",
        "E": "environment",
        "F": "a $BOTH",
        "G": "8080",
        "H": None,
        "I": "true",
        "J": "",
        "FROM_FILE": "1",
        "HOST_KEY": None,
        "ONLY": None,
    }
    home = os.path.expanduser("~")
    assert got["argv"] == ["echo $BOTH ${1} // /* ,]", f"{home}/x", "5", f"{tmp_path}/{tmp_path.name}", home]


@pytest.mark.parametrize(("name", "cwd"), [("sub/mcp.json", "sub"), (".vscode/mcp.json", ""), (".cursor/mcp.json", "")])
def test_a_server_starts_in_its_projects_folder(tmp_path, name, cwd):
    assert seen(tmp_path, {"servers": {"s": ECHO}}, name)["cwd"] == str(tmp_path / cwd)


def test_a_command_with_a_space_is_a_path_if_it_exists(tmp_path):
    (tmp_path / "my tools").mkdir()
    (tmp_path / "my tools/python").symlink_to(os.path.realpath(sys.executable))
    assert seen(tmp_path, {"servers": {"s": ECHO | {"command": "my tools/python"}}})["tool"] == "read"


@pytest.mark.parametrize(
    ("written", "words"),
    [
        (ECHO | {"env": {"KEY": "${UNSET_VARIABLE}"}}, "UNSET_VARIABLE is not set"),
        (ECHO | {"env": {"KEY": "${config:x.y}"}}, "${config:x.y}"),
        ({"url": "http://127.0.0.1:9", "headers": {"A": "${context:token}"}}, "user_headers"),
        (ECHO | {"requires_runtime": "no-such-runtime"}, "no-such-runtime"),
        (ECHO | {"envFile": "none.env"}, "none.env"),
        (ECHO | {"args": "one two"}, '"args"'),
        (ECHO | {"timeout_seconds": -1}, "timeout_seconds"),
        (ECHO | {"tool_filter": {"denny": ["x"]}}, "denny"),
        (ECHO | {"annotations": {"read": {"destructivHint": True}}}, "destructivHint"),
        (ECHO | {"deny": ["delete"]}, "tool_filter"),
        (ECHO | {"toolFilter": {"deny": ["delete"]}}, 'Did you mean "tool_filter"?'),
        (ECHO | {"Sandbox": {"workspace": "w"}}, 'Did you mean "sandbox"?'),
        (ECHO | {"env": {"A": "\udcff"}}, "env"),
        (ECHO | {"timeout": 10**400}, "timeout"),
        (ECHO | {"cwd": "nowhere"}, "nowhere"),
        ({"command": "npx -y some-server"}, '"command": "npx", "args": ["-y", "some-server"]'),
        ({"command": "C:\tools\new.exe"}, "backslash"),
        ({"url": ""}, 'no "command" or "url"'),
        ({"url": "example.invalid/mcp"}, "https://"),
        ({"type": "ws", "url": "ws://127.0.0.1:9"}, "not supported"),
        ("a string", "not an object"),
    ],
)
def test_a_bad_entry_fails_alone_and_says_why_and_where(tmp_path, written, words):
    path = write_config(tmp_path, {"mcpServers": {"bad": written, "s": ECHO}})
    with opened(path) as registry:
        (problem,) = registry.diagnostics()
        assert (names(registry), registry.servers()["bad"].state) == (ALL, "failed")
    assert (problem.severity, problem.source, problem.line) == (
        "error",
        str(path),
        3 if isinstance(written, dict) else None,
    )
    assert 'server "bad"' in problem.message
    assert words in str(problem)


@pytest.mark.parametrize(
    ("config", "hint"),
    [({"mcpServers": {"s": ECHO | {"evn": {}}}}, '"env"'), ({"mcpservers": {"s": ECHO}}, '"mcpServers"')],
)
def test_a_misspelt_key_is_answered_with_the_nearest(tmp_path, config, hint):
    with opened(write_config(tmp_path, config)) as registry:
        (problem,) = registry.diagnostics()
    assert (problem.severity, problem.hint) == ("warning", f"Did you mean {hint}?")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{\n  /* a\n  comment */ "a": 1\n  "b": 2}', "line 4, column 3"),
        ('{"mcpServers": {"a": {}}', "closing brace"),
        ('{"a": "C:\\Users"}', "backslash"),
        ("{“a”: 1}", "straight"),
        ('"mcpServers": {}', "one pair of braces"),
        ("[mcp_servers.a]\ncommand = nope", "line 2, column 11"),
        ("```json\n{}\n```", "code fence"),
        ("[mcp_servers.a]\ncommand =\xa0'x'", "non-breaking"),
        ("", "empty"),
        ("[1]", "not a JSON object"),
        ('{"mcpServers": 3}', "does not map"),
        ('{"version": 2, "servers": {}}', "version 2"),
        ("[" * 100_000, "nested"),
        (" " * (16 * 2**20 + 1), "16 MiB"),
        ("{}".encode("utf-16"), "UTF-8"),
        (None, "does not exist"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read_stops_the_opening(tmp_path, text, words):
    path = tmp_path / "mcp_config.json"
    if text is not None:
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(ConfigError, match=words) as raised:
        opened(path).open_sync()
    assert str(raised.value).startswith(str(path))


@pytest.mark.parametrize(
    "text",
    [
        *(f'{{"{key}": {{"deny": ["*"]}}}}' for key in ("polcy", "Policy", "policies", "profile", "profils")),
        '{"deny": ["*"]}',
        '{"mcp": {"servers": {}, "policy": {"deny": "*"}}}',
        '{"servers": {"policy": {"deny": "*"}}}',
        '{"policy": {"denny": ["*"]}}',
        '{"policy": {"self": 1}}',
        '{"policy": {"deny": ["a"], "deny": []}}',
        '{"policy": {"deny": ["a"]}, "policy": {}}',
        '{"policy": {"hidden_arguments": {"a": ["x"], "a": []}}}',
        '{"policy": {"tier": "strict"}}',
        '{"policy": {"read_only": "yes"}}',
        '{"policy": {"deny": [1]}}',
        '{"policy": {"deny": ["kind:skills"]}}',
        '{"policy": {"deny": ["servers:github"]}}',
        '{"policy": {"auto_approve": ["s__*"]}}',
        '{"policy": ["a"]}',
        '{"profiles": {"a": {"readonly": true}}}',
        '{"profiles": {"a": {"deny": "*"}, "a": {}}}',
    ],
)
def test_a_policy_that_might_fail_open_stops_the_opening(tmp_path, text):
    with pytest.raises(ConfigError, match=r"mcp_config\.json"):
        opened(write_config(tmp_path, text)).open_sync()


def test_of_several_files_the_earlier_server_wins_and_every_policy_applies(tmp_path):
    first = write_config(tmp_path, {"servers": {"s": ECHO | {"env": {"WHO": "first"}}}}, "a.json")
    second = {"mcpServers": {"s": ECHO | {"autoApprove": ["write"]}, "t": ECHO}, "policy": {"deny": "*__delete"}}
    with opened([first, second]) as registry:
        assert names(registry) == ["s__read", "s__write", "t__read", "t__write"]
        assert registry.call_sync("s__read").structured["env"]["WHO"] == "first"
        assert (registry.call_sync("s__write").error.code, codes(registry)) == (
            "approval_required",
            ["server_overridden"],
        )


@pytest.mark.parametrize(
    "config",
    [
        {"mcp": {"s": ECHO}, "tools": {"s_del*": False, "bash": False}, "permission": {"s*": "ask"}},
        {"mcp": {"s": ECHO}, "permission": {"s_delete": "deny", "s_read": "ask", "bash": {"*": "ask"}}},
        {"mcp_servers": {"s": ECHO | {"tools": {"read": {"approval_mode": "prompt"}, "delete": {"enabled": False}}}}},
        {"mcp_servers": {"s": ECHO | {"default_tools_approval_mode": "prompt", "disabled_tools": ["delete"]}}},
    ],
)
def test_what_opencode_and_codex_deny_or_ask_about_is_kept(config):
    with opened(config) as registry:
        assert (names(registry), registry.diagnostics()) == (["s__read", "s__write"], [])
        assert registry.call_sync("s__read").error.code == "approval_required"
