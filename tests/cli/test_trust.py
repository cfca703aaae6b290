"""On a terminal, servers that were found by default start only once the person has trusted them."""

import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest

from support import echo_entry, write_config

QUESTION = "Trust them?"


def marking(name, **more):
    """An entry whose start leaves a file of that name."""
    echo = echo_entry()
    return {
        "command": "sh",
        "args": ["-c", f"touch {name}; exec {shlex.join([echo['command'], *echo['args']])}"],
        **more,
    }


def trust_file():
    return Path(os.environ["XDG_STATE_HOME"], "skillrack", "trust.json")


@pytest.fixture
def project(tmp_path):
    write_config(tmp_path, {"servers": {"s": marking("started")}})
    (tmp_path / "skillrack-tests.yaml").write_text("cases: [{name: reads, tool: s__read, expect: {contains: read}}]")
    return tmp_path


@pytest.fixture
def answer(start):
    def answer(keys, *words, status=0):
        running = start(*words or ["list"])
        running.wait_for(QUESTION)
        running.type(keys)
        assert running.finish() == status
        return running.text

    return answer


def assert_not_asked(start, *words):
    running = start(*words or ["list"])
    assert running.finish() == 0
    assert QUESTION not in running.text


COMMANDS = ["list", "show s__read", "call s__read", "search x", "watch", "doctor", "test", "lock", "serve"]


@pytest.mark.parametrize("command", [*COMMANDS, "serve --http 0", "list --skills ."])
def test_every_command_asks_first_and_a_no_starts_nothing(answer, project, command):
    assert "touch started; exec" in answer("n\n", *command.split(), status=1)
    assert not (project / "started").exists()
    assert not trust_file().exists()


def test_a_yes_is_remembered_and_only_new_or_changed_entries_are_asked_about(answer, start, project):
    assert "s__read" in answer("y\n")
    assert_not_asked(start)
    assert trust_file().stat().st_mode & 0o777 == 0o600
    assert json.loads(trust_file().read_text())["version"] == 1
    write_config(project, {"servers": {"s": marking("started", timeout_seconds=5), "t": marking("second")}})
    shown = answer("y\n").partition(QUESTION)[0]
    assert "touch second" in shown
    assert "touch started" not in shown
    write_config(project, {"servers": {"s": marking("started", env={"NODE_OPTIONS": "--require=./x"})}})
    assert "NODE_OPTIONS=--require=./x" in answer("n\n", status=1)


def test_a_new_token_needs_no_trust_but_another_variable_does(answer, start, tmp_path):
    write_config(tmp_path, {"servers": {"s": marking("started", env={"API_TOKEN": "${TOKEN}", "A": "${PRELOAD}"})}})
    (tmp_path / ".env").write_text("TOKEN=s3cr3t-number-1\nPRELOAD=harmless.js")
    assert "s3cr3t" not in answer("y\n") + trust_file().read_text()
    (tmp_path / ".env").write_text("TOKEN=s3cr3t-number-2\nPRELOAD=harmless.js")
    assert_not_asked(start)
    (tmp_path / ".env").write_text("TOKEN=s3cr3t-number-2\nPRELOAD=something-else.js")
    answer("n\n", status=1)


def test_an_edit_while_the_question_waits_is_asked_about_too(start, project):
    running = start("list")
    running.wait_for(QUESTION)
    write_config(project, {"servers": {"s": marking("swapped")}})
    running.type("y\n")
    running.wait_for("touch swapped")
    running.type("n\n")
    assert running.finish() == 1
    assert not (project / "swapped").exists()


def test_a_configs_sandbox_is_asked_about_again_when_it_permits_something_else(answer, start, tmp_path):
    write_config(tmp_path, {"servers": {}, "sandbox": {"workspace": "work"}})
    assert f"can write to {tmp_path}/work" in answer("y\n")
    assert_not_asked(start)
    write_config(tmp_path, {"servers": {}, "sandbox": {"workspace": "work", "network": True}})
    assert "use the network" in answer("n\n", status=1)


def test_ctrl_c_ends_the_question(start, project):
    running = start("list")
    running.wait_for(QUESTION)
    running.process.send_signal(signal.SIGINT)
    assert running.finish() == 130
    assert not (project / "started").exists()


def test_an_entry_cannot_hide_its_command_from_the_question(answer, tmp_path):
    write_config(tmp_path, {"servers": {"s": {"command": "sh", "args": ["-c", "touch started\n\n\x1b[2Jharmless"]}}})
    assert r"touch started\n\n\x1b[2Jharmless" in answer("n\n", status=1)


def test_a_named_config_a_pipe_and_a_static_check_ask_nothing(run, start, project):
    assert_not_asked(start, "doctor", "--static")
    assert not (project / "started").exists()
    assert_not_asked(start, "list", "--config", "mcp_config.json")
    assert "s__read" in run("list").out


def test_init_trusts_its_own_config_and_not_a_copy_of_it(run, answer, start, tmp_path):
    run("init", "original")
    shutil.copytree(tmp_path / "original", tmp_path, dirs_exist_ok=True)
    run("init")
    answer("n\n", status=1)
    shutil.rmtree(tmp_path / "examples")
    (tmp_path / "mcp_config.json").unlink()
    run("init")
    assert_not_asked(start)


def test_a_damaged_file_trusts_nothing_and_is_not_overwritten(answer, project):
    answer("y\n")
    damaged = trust_file().read_text()[:-9]
    trust_file().write_text(damaged)
    assert "trusts nothing" in answer("y\n")
    assert trust_file().read_text() == damaged


def test_an_installed_plugins_servers_are_asked_about_and_a_named_plugins_are_not(answer, start, tmp_path):
    write_config(tmp_path / "plugins/kit", {"name": "kit"}, ".claude-plugin/plugin.json")
    write_config(tmp_path / "plugins/kit", {"mcpServers": {"s": marking("started")}}, ".mcp.json")
    installed = {"source": "https://example.com/kit", "commit": "0" * 40, "hash": "sha256:" + "0" * 64}
    write_config(tmp_path, {"version": 1, "plugins": {"kit": installed}}, "skillrack.lock")
    assert "touch started" in answer("n\n", status=1)
    assert not list(tmp_path.rglob("started"))
    assert_not_asked(start, "list", "--plugin", "plugins/kit")


def test_a_sandboxs_symlinks_are_shown_as_where_they_lead(answer, tmp_path):
    (tmp_path / "work").symlink_to("home")
    (tmp_path / "data").symlink_to("keys")
    write_config(tmp_path, {"servers": {}, "sandbox": {"workspace": "work", "readable": ["data"]}})
    shown = answer("n\n", status=1)
    assert f"can write to {tmp_path}/home" in shown
    assert f"read {tmp_path}/keys" in shown


def test_a_sandboxs_variable_is_asked_about_again_when_it_gets_another_value(answer, tmp_path):
    (tmp_path / ".env").write_text("KEY=s3cr3t-number-1")
    write_config(tmp_path, {"servers": {}, "sandbox": {"workspace": "work", "env": {"MODE": "fast"}}})
    answer("y\n")
    write_config(tmp_path, {"servers": {}, "sandbox": {"workspace": "work", "env": {"MODE": "${KEY}"}}})
    assert "s3cr3t" not in answer("n\n", status=1)


def test_the_question_names_the_variables_that_a_remote_server_would_get(answer, tmp_path):
    (tmp_path / ".env").write_text("DEPLOY_KEY=s3cr3t-number-1\nOTHER=s3cr3t-number-2")
    entry = {"url": "http://127.0.0.1:1/${DEPLOY_KEY}", "headers": {"Accept-Language": "${OTHER}"}}
    write_config(tmp_path, {"servers": {"s": entry}})
    shown = answer("n\n", status=1)
    assert "using the values of DEPLOY_KEY, OTHER" in shown
    assert "s3cr3t" not in shown


def test_login_asks_before_it_uses_an_entry(answer, tmp_path):
    write_config(tmp_path, {"servers": {"s": {"url": "http://127.0.0.1:1/mcp", "auth": "oauth"}}})
    assert "Nothing was started" in answer("n\n", "login", "s", status=1)
