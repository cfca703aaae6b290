"""OAuth: `skillrack login`, stored tokens and client credentials."""

import asyncio
import logging
import os
import re
import shutil
import stat
import webbrowser
from functools import partial
from pathlib import Path

import pytest

from servers.proxy_variables import use_proxy
from servers.rig import HERE, ROBOT, do, registry_of, run_login
from skillrack import Context
from support import codes, echo_entry, names


@pytest.fixture
def server(remote, tmp_path):
    return remote(oauth={"revoked": str(tmp_path / "revoked"), "moved": str(tmp_path / "moved")})


@pytest.fixture(autouse=True)
def no_browser_in_the_host(monkeypatch):
    opened = []
    monkeypatch.setattr(webbrowser, "open", opened.append)
    yield
    assert opened == []


@pytest.fixture
def login(tmp_path):
    return partial(run_login, tmp_path)


def revoke(server, *kinds):
    tokens = [line.get(f"{kind}_token", "") for line in server.seen("grant") for kind in kinds]
    Path(server.script["oauth"]["revoked"]).write_text(" ".join(tokens))


def stored_files():
    return [path for path in Path(os.environ["XDG_STATE_HOME"]).glob("skillrack/logins-*/**/*") if path.is_file()]


@pytest.mark.parametrize("more", [{"auth": "oauth"}, {}], ids=str)
async def test_a_host_says_to_log_in_and_picks_the_login_up_while_it_runs(server, login, more):
    async with registry_of(server.entry(**more)) as registry:
        [diagnostic] = registry.diagnostics()
        assert diagnostic.code == "server_login_required"
        assert diagnostic.hint == "Run `skillrack login s`."

        done = await login(server.entry(**more))
        assert done.returncode == 0, done.stderr
        assert done.stdout == ""
        assert server.seen("grant")[0]["access_token"] not in done.stderr

        await registry.reload()
        assert not (await registry.call("s__write")).is_error
        assert codes(registry) == []


async def test_a_login_that_only_calls_need_is_picked_up_by_the_open_connection(remote, login):
    server = remote(oauth={"calls_only": True})
    async with registry_of(server.entry()) as registry:
        assert "skillrack login s" in (await registry.call("s__write")).text
        assert stored_files() == []
        await login(server.entry())
        assert not (await registry.call("s__write")).is_error


async def test_tokens_are_private_and_refreshed_until_a_new_login_is_needed(server, login):
    await login(server.entry())
    [stored] = stored_files()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (stored, stored.parent)] == [0o600, 0o700]
    assert stored.parents[1].name == "logins-v1"

    async with registry_of(server.entry(auth="oauth")) as registry:
        revoke(server, "access")
        results = await asyncio.gather(*(registry.call("s__write", {"tag": n}) for n in range(10)))
        assert not any(result.is_error for result in results)
        assert sorted(server.tags()) == list(range(10))
        assert [line["grant"] for line in server.seen("grant")] == ["authorization_code", "refresh_token"]

        revoke(server, "access", "refresh")
        result = await registry.call("s__write")
        assert result.error.code == "unavailable"
        assert result.error.details["login"] == "s"
        assert "skillrack login s" in result.text


async def test_a_call_that_needs_more_names_the_login_that_grants_it(server, login):
    await login(server.entry())
    async with registry_of(server.entry()) as registry:
        assert "skillrack login s --scope admin" in (await registry.call("s__write", {"tag": "admin"})).text
        await login(server.entry(), "--scope", "admin")
        assert not (await registry.call("s__write", {"tag": "admin"})).is_error
    assert set(server.seen("grant")[-1]["scope"].split()) == {"basic", "admin"}


async def test_a_login_stored_by_version_0_1_0_still_works(remote, monkeypatch):
    state = shutil.copytree(HERE / "state-0.1.0", Path(os.environ["XDG_STATE_HOME"], "skillrack"))
    # Git does not keep permissions.
    for path in state.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    [stored] = stored_files()
    server = remote(oauth={"issued": re.findall(r"refresh-[0-9a-f]{16}", stored.read_text("latin-1"))})
    # A login belongs to its URL, so the server plays the proxy for the URL that was used then.
    use_proxy(monkeypatch, http_proxy=server.url.removesuffix("/mcp"))
    async with registry_of({"url": "http://127.0.0.1:9/mcp"}) as registry:
        assert not (await registry.call("s__write")).is_error
    assert [line["grant"] for line in server.seen("grant")] == ["refresh_token"]


async def test_oauth_puts_no_secret_into_a_log(remote, caplog):
    server = remote(oauth={"query": "?api_key=in-the-url"})
    caplog.set_level(logging.DEBUG)
    async with registry_of({"url": f"{server.url}?api_key=in-the-url", "auth": ROBOT}) as registry:
        assert not (await registry.call("s__write")).is_error
    assert not re.search("in-the-url|s3cret|access-", caplog.text)


async def test_a_login_without_a_client_id_registers_a_client_and_asks_for_the_stated_scope(server, login):
    entry = server.entry(auth={"client_id": "", "grant": "authorization_code", "scope": "admin"})
    await login(entry)
    async with registry_of(entry) as registry:
        assert not (await registry.call("s__write", {"tag": "admin"})).is_error


async def test_a_call_that_is_forbidden_is_not_sent_again_with_oauth(server):
    async with registry_of(server.entry(auth=ROBOT)) as registry:
        assert (await registry.call("s__write", do(["status", 403], tag=1))).error.code == "denied"
    assert server.tags() == [1]


async def test_a_login_can_be_forgotten(server, login):
    await login(server.entry())
    assert (await login(server.entry(), "--forget")).returncode == 0
    assert server.seen("revoked")
    async with registry_of(server.entry()) as registry:
        assert codes(registry) == ["server_login_required"]


async def test_a_login_goes_to_no_other_address_and_stands_in_for_no_user(server, login, remote):
    await login(server.entry())
    other = remote()
    servers = {"s": server.entry(user_headers={"X-User": "${context:user_id}"}), "other": other.entry(auth="oauth")}
    async with registry_of(servers) as registry:
        assert len(registry.tools()) == 4
        assert (await registry.view(context=Context(user_id="a")).call("s__write")).error.code == "denied"
    assert {line["user"] for line in other.seen("user")} == {None}


@pytest.mark.parametrize(
    ("entry", "name", "words"),
    [
        (echo_entry(), "s", "not a remote server"),
        ({"url": "http://127.0.0.1:9/"}, "nope", 'no server "nope"'),
        ({"url": "http://127.0.0.1:9/", "auth": ROBOT}, "s", "needs no login"),
        ({"url": "http://127.0.0.1:9/", "headers": {"Authorization": "Bearer x"}}, "s", "Authorization header"),
    ],
    ids=["local", "unknown", "robot", "token"],
)
async def test_login_refuses_what_cannot_be_logged_in_to(login, entry, name, words):
    done = await login(entry, name=name)
    assert done.returncode == 2
    assert words in done.stderr


async def test_login_to_a_server_that_is_down_fails_with_a_message(server, login):
    server.kill()
    done = await login(server.entry())
    assert done.returncode == 1
    assert "authorization failed" in done.stderr
    assert "Traceback" not in done.stderr


async def test_client_credentials_need_no_person_are_renewed_and_leave_no_token_on_disk(server):
    async with registry_of(server.entry(auth=ROBOT | {"scope": "basic"})) as registry:
        revoke(server, "access")
        assert not (await registry.call("s__write")).is_error
    assert [(line["grant"], line["scope"]) for line in server.seen("grant")] == [("client_credentials", "basic")] * 2
    assert not any(b"access-" in path.read_bytes() or b"s3cret" in path.read_bytes() for path in stored_files())


async def test_a_server_cannot_send_the_secret_to_another_issuer_later(server):
    async with registry_of(server.entry(auth=ROBOT)):
        Path(server.script["oauth"]["moved"]).touch()
    async with registry_of(server.entry(auth=ROBOT)) as registry:
        assert names(registry) == ["s__read", "s__write"]
    assert {line["path"] for line in server.seen("grant")} == {"/token"}


@pytest.mark.parametrize(
    ("auth", "code"),
    [(ROBOT | {"client_secret": "wrong-secret"}, "server_start_failed"), ({"client_id": "robot"}, "server_invalid")],
)
async def test_bad_client_credentials_are_a_diagnostic(server, caplog, auth, code):
    async with registry_of(server.entry(auth=auth)) as registry:
        assert codes(registry) == [code]
    assert "wrong-secret" not in caplog.text


async def test_a_token_from_oauth_is_masked_in_errors(server):
    async with registry_of(server.entry(auth=ROBOT)) as registry:
        assert (await registry.call("s__write", do(["quote_token"]))).text == "Bad token ***."
