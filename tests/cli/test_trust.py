"""Servers that were found by default start only once the person has trusted them."""

import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest

from support import echo_entry, eventually_sync, write_config
from support.plugins import claude_plugin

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
def before_command():
    return lambda: None


def install_plugin(folder, entry):
    claude_plugin(folder / "plugins/kit", {".mcp.json": {"mcpServers": {"s": entry}}}, skills=())
    installed = {"source": "https://example.com/kit", "commit": "0" * 40, "hash": "sha256:" + "0" * 64}
    write_config(folder, {"version": 1, "plugins": {"kit": installed}}, "skillrack.lock")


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


def test_a_named_config_and_a_static_check_need_no_trust(run, start, project):
    assert_not_asked(start, "doctor", "--static")
    assert [each["code"] for each in run("doctor", "--static", "--strict", "--json").json] == ["config_untrusted"]
    assert not (project / "started").exists()
    assert_not_asked(start, "list", "--config", "mcp_config.json")
    assert "s__read" in run("list", "--config", "mcp_config.json").out


@pytest.mark.parametrize("command", [*COMMANDS, "serve --http 0", "serve --skills .", "connect ws://127.0.0.1:1"])
def test_without_a_terminal_every_command_fails_and_says_how_to_go_on(run, project, command):
    done = run(*command.split(), status=1, stdin="y\n", env={"PLATOS_SECRET": "secret"})
    assert "`skillrack trust`" in done.err
    assert "--config" in done.err
    assert done.out == ""
    assert not (project / "started").exists()


def test_the_trust_command_shows_and_trusts_in_a_script_and_starts_nothing(run, project):
    assert "touch started; exec" in run("trust").err
    assert not (project / "started").exists()
    assert "nothing new" in run("trust").err
    assert "s__read" in run("list").out


def test_the_trust_command_asks_on_a_terminal_unless_it_has_yes(answer, start, project):
    answer("n\n", "trust", status=1)
    assert not trust_file().exists()
    assert_not_asked(start, "trust", "--yes")
    assert_not_asked(start)


def test_the_trust_command_fails_if_it_cannot_trust(run, project):
    trust_file().mkdir(parents=True)
    assert "is not remembered" in run("trust", status=1).err
    (project / "mcp_config.json").unlink()
    assert "There is no ./mcp_config.json" in run("trust", status=2).err


@pytest.mark.parametrize("command", ["list", "trust"])
def test_what_was_typed_before_the_question_does_not_answer_it(start, project, command):
    running = start(command)
    running.type("y\ny\n")
    running.wait_for(QUESTION)
    running.type("n\n")
    assert running.finish() == 1
    assert not trust_file().exists()


@pytest.mark.parametrize("is_plugin", [False, True])
def test_an_entry_that_appears_during_a_run_starts_only_once_it_is_trusted(run, start, tmp_path, is_plugin):
    write_config(tmp_path, {"servers": {}})
    write_config(tmp_path, {"version": 1}, "skillrack.lock")
    watch = start("watch", "--tier", "full", size=None)
    watch.wait_for("ready")
    entry = marking(str(tmp_path / "started"))
    install_plugin(tmp_path, entry) if is_plugin else write_config(tmp_path, {"servers": {"s": entry}})
    watch.wait_for("[config_untrusted]")
    assert not (tmp_path / "started").exists()
    run("trust")
    watch.wait_for("added   s__read")


def test_a_reload_accepts_no_untrusted_server_or_sandbox(run, start, project):
    run("trust")
    serve = start("serve", "--http", "0", size=None)
    eventually_sync((project / "started").exists)
    write_config(project, {"servers": {"s": marking("swapped")}, "sandbox": {"workspace": "work", "shell": True}})
    serve.process.send_signal(signal.SIGHUP)
    serve.wait_for("Reloaded.")
    assert 'server "s" was not started: its entry is not trusted.' in serve.text
    assert "the sandbox is not trusted." in serve.text
    assert not (project / "swapped").exists()


def test_an_edit_between_the_check_and_the_load_starts_nothing(run, module, tmp_path):
    write_config(tmp_path, {"servers": {}})
    write_config(tmp_path, {"servers": {"s": marking("started")}}, "next.json")
    options = module("import os\nos.replace('next.json', 'mcp_config.json')\n@tool\ndef one(): ...")
    assert "[config_untrusted]" in run("list", *options).err
    assert not (tmp_path / "started").exists()


def test_a_config_that_was_found_is_still_one_of_the_registrys_own_files(run, module, tmp_path):
    write_config(tmp_path, {"servers": {}, "policy": {"auto_approve": [f"save(path={tmp_path}/**)"]}})
    options = module("@tool(destructive=True)\ndef save(path: str): ...")
    run("call", "save", f"path={tmp_path}/notes.md", *options)
    assert "[approval_required]" in run("call", "save", f"path={tmp_path}/mcp_config.json", *options, status=1).err


def test_the_records_of_0_2_0_still_hold(run, tmp_path):
    local = {"command": "true", "args": ["a"], "cwd": "/", "env": {"API_TOKEN": "s3cr3t-number-1", "MODE": "x"}}
    remote = {"url": "http://127.0.0.1:1/mcp", "headers": {"X-Team": "a"}}
    sandbox = {"workspace": "/no/such/work", "network": True, "env": {"A": "b"}}
    write_config(tmp_path, {"servers": {"local": local, "remote": remote}, "sandbox": sandbox})
    digests = {
        'server "local"': "4c56ef4e82356b7ecd2dd2076c1b644c4645cddacd74af13ad7d92c7e041a1ea",
        'server "remote"': "3503854dd777de05a66fcf94822c6fa27c88be95b8c5a47c3df7062886b3cd74",
        "the sandbox": "85790c8947d8836c6d001cb8331933642b0d7dcff3669afe89112b6811f7e009",
    }
    records = [{"folder": str(tmp_path.resolve()), "entry": entry, "digest": each} for entry, each in digests.items()]
    write_config(trust_file().parent, {"version": 1, "trusted": records}, "trust.json")
    assert "nothing new" in run("trust").err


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


def test_a_warning_about_the_trust_file_follows_the_log_format(run, project):
    trust_file().parent.mkdir(parents=True, exist_ok=True)
    trust_file().write_text("{")
    lines = [json.loads(line) for line in run("serve", "--log-format", "json", status=1).err.splitlines()]
    assert [line["level"] for line in lines] == ["warning", "error"]
    assert "trusts nothing" in lines[0]["message"]


def test_an_installed_plugins_servers_are_asked_about_and_a_named_plugins_are_not(answer, start, tmp_path):
    install_plugin(tmp_path, marking("started"))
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
