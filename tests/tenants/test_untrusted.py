"""What a tenant adds gets nothing of the host's."""

import os
import socket
import subprocess
from pathlib import Path

import pytest
from mcp import Client

from servers.rig import BROWSER, LOGIN_COMMAND, ROBOT, do
from skillrack import ConfigError, Context, Policy, Registry
from skillrack.sources.mcp.protocol import trace
from support import eventually, names, skill_text, write_config

URL = {"url": "https://mcp.example.com/mcp"}


def files_of_the_host():
    return [path for path in Path(os.environ["XDG_CACHE_HOME"]).parent.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "more",
    [
        *({key: "x"} for key in ("command", "cmd", "cwd", "env_file", "envFile", "bearer_token_env_var", "unknown")),
        *({key: ["write"]} for key in ("auto_approve", "autoApprove", "alwaysAllow", "args", "env_vars")),
        *({key: {"A": "B"}} for key in ("env", "env_http_headers", "oauth", "sandbox")),
        {"trust": True},
        {"required": True},
        {"transport": "stdio"},
        {"user_headers": {"Authorization": "Bearer ${context:token}"}},
        {"annotations": {"write": {"readOnlyHint": True}}},
        {"auth": "oauth"},
        {"auth": "OAuth"},
        {"auth": {"client_id": "x", "grant": "authorization_code"}},
        {"auth": {"CLIENT_ID": "x"}},
        {"auth": {"scope": "x"}},
        {"client_certificate": {"cert": "/etc/ssl/host.pem"}},
        {"headers": {"Host": "internal"}},
        {"headers": {"A": "b\r\nHost: internal"}},
        {"headers": {"A": "x" * 70_000}},
        {"headers": {"A": object()}},
        {"idle_timeout_seconds": 301},
        {"timeout_seconds": 1e9},
        {"url": "file:///etc/passwd"},
        {"url": None},
    ],
    ids=lambda more: str(more).partition(" at 0x")[0][:50],
)
async def test_an_entry_with_something_that_is_not_allowed_raises(acme, network, more):
    with pytest.raises(ConfigError, match='tenant "acme": server "crm" was not added'):
        await acme.add_server("crm", URL | more)
    assert acme.servers() == {}
    assert network.dialled == []


@pytest.mark.parametrize("id", ["", " ", "a\nb", "x" * 65])
async def test_an_id_that_is_not_valid_raises(acme, id):
    with pytest.raises(ConfigError, match="id is not valid"):
        await acme.add_server(id, URL)


async def test_a_client_of_the_hosts_is_refused(acme):
    with pytest.raises(ConfigError, match="not an object"):
        await acme.add_server("crm", Client("http://127.0.0.1:1/mcp"))


async def test_null_does_not_lift_the_idle_timeout(acme, remote):
    await acme.add_server("crm", remote().entry(idle_timeout_seconds=None))
    await eventually(lambda: acme.servers()["crm"].state == "idle")


async def test_text_in_an_entry_stays_text(acme, remote, monkeypatch, tmp_path):
    monkeypatch.setenv("HOST_SECRET", "the host's secret")
    (tmp_path / "key").write_text("the host's key")
    texts = ["${HOST_SECRET}", "{env:HOST_SECRET}", "Bearer $HOST_SECRET", f"{{file:{tmp_path}/key}}", "$${x}", "${"]
    texts += ["${context:token}", "${userHome}", "~/x"]
    headers = {f"x-{number}": text for number, text in enumerate(texts)}
    await acme.add_server("crm", remote().entry(headers=headers))
    result = await acme.view(context=Context(token="the user's token")).call("crm__read")
    assert {name: result.structured["headers"][name] for name in headers} == headers


async def test_the_hosts_login_for_the_same_url_is_not_used(acme, remote, tmp_path):
    server = remote(oauth={})
    config = write_config(tmp_path, {"servers": {"crm": server.entry()}})
    command = [*LOGIN_COMMAND, "crm", "--config", config]
    subprocess.run(command, env=os.environ | {"BROWSER": BROWSER}, check=True, capture_output=True)
    async with Registry(config=config) as host:
        assert host.servers()["crm"].state == "ready"
    assert (await acme.add_server("crm", server.entry())).state == "failed"
    assert "skillrack login" not in str(acme.diagnostics()[0])


async def test_client_credentials_work_and_nothing_is_written_to_the_hosts_folders(acme, remote):
    assert (await acme.add_server("crm", remote(oauth={}).entry(auth=ROBOT))).state == "ready"
    assert not (await acme.call("crm__write")).is_error
    assert files_of_the_host() == []


async def test_the_hosts_tool_cache_is_not_read(remote):
    server = remote()
    async with Registry(config={"servers": {"crm": server.entry()}}):
        assert files_of_the_host()
    server.kill()
    async with Registry(lazy=True) as registry:
        acme = registry.tenant("acme", allow_hosts=["127.0.0.1"])
        assert (await acme.add_server("crm", server.entry())).state == "failed"
        assert names(acme) == []


async def test_only_a_view_that_names_its_tool_fixes_a_value_or_approves(remote):
    server = remote()
    rules = {"fixed_arguments": {"*": {"a": "secret"}, "crm__write": {"b": "secret"}}, "auto_approve": ["crm__write"]}
    config = {"servers": {}, "policy": rules, "profiles": {"p": rules}}
    async with Registry(config=config, policy=Policy(**rules)) as registry:
        acme = registry.tenant("acme", allow_hosts=["127.0.0.1"])
        await acme.add_server("crm", server.entry())
        assert (await acme.view(profile="p").check("crm__write")).arguments == {}
        own = Policy(fixed_arguments={"*": {"c": "secret"}, "crm__write": {"tag": "own"}}, auto_approve="crm__write")
        assert (await acme.view(policy=own).call("crm__write", do(["record_params"]))).decision == "allowed"
        assert server.params("tools/call")[0]["arguments"] == do(["record_params"], tag="own")


async def test_its_server_gets_no_trace_context(registry, acme, remote):
    server = remote()
    await registry.add_server("hosts", server.entry())
    await acme.add_server("crm", server.entry())
    with trace.continued({"baggage": "plan=secret"}):
        for name in ("hosts__read", "crm__read"):
            await acme.call(name, do(["record_params"]))
    assert ["baggage" in params["_meta"] for params in server.params("tools/call")] == [True, False]


@pytest.mark.parametrize("era", ["old", "new"])
async def test_its_server_asks_only_an_elicit_that_its_view_was_given(remote, era):
    async def answer(name, view):
        return (await view.call(name, do(["ask", "Who?"]))).structured["answer"]

    server = remote(era=era)
    async with Registry(config={"servers": {"hosts": server.entry()}}, elicit=lambda _: {"name": "host"}) as registry:
        acme = registry.tenant("acme", allow_hosts=["127.0.0.1"])
        await acme.add_server("crm", server.entry())
        assert "host" in str(await answer("hosts__read", acme))
        assert "decline" in str(await answer("crm__read", acme))
        assert "user" in str(await answer("crm__read", acme.view(elicit=lambda _: {"name": "user"})))


async def test_users_of_the_same_name_in_two_tenants_share_no_session_of_the_hosts_server(registry, remote):
    server = remote()
    await registry.add_server("hosts", server.entry(user_headers={"X-User": "${context:user_id}"}))
    views = [registry.tenant(id).view(context=Context(user_id="ann")) for id in ("acme", "other")]
    sessions = {(await view.call("hosts__read")).structured["headers"]["mcp-session-id"] for view in views}
    assert len(sessions) == 2


async def test_a_reference_in_its_schemas_is_never_fetched(acme, remote, tmp_path):
    (tmp_path / "schema.json").write_text('{"const": "the host\'s secret"}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for target in (f"http://127.0.0.1:{listener.getsockname()[1]}/", (tmp_path / "schema.json").as_uri()):
            schema = {"type": "object", "properties": {"a": {"$ref": target}}}
            await acme.add_server("crm", remote(tools=[{"name": "t", "inputSchema": schema}]).entry())
            assert "secret" not in (await acme.call("crm__t", {"a": 1})).text
        with pytest.raises(BlockingIOError):
            listener.accept()


async def test_a_jinja_skill_is_refused(acme):
    with pytest.raises(ConfigError, match="Jinja"):
        acme.add_skill(skill_text("loud", "{{ 1 + 1 }}", "template: jinja"))


async def test_a_skill_learns_no_path_or_variable_and_reads_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "skills/files").mkdir(parents=True)
    (tmp_path / "skills/files/SKILL.md").write_text(skill_text("files"))
    (tmp_path / "skills/files/data.txt").write_text("data")
    body = "${CLAUDE_SKILL_DIR} ${CLAUDE_PLUGIN_ROOT} ${HOME} !`id`"
    async with Registry(skills="skills") as registry:
        acme = registry.tenant("acme/../skills/files")
        acme.add_skill(skill_text("note", body))
        assert (await acme.call("note")).text == body
        for path in ("data.txt", "skills/files/data.txt"):
            assert (await acme.call("read_skill_file", {"skill": "note", "path": path})).error.code == "not_found"
