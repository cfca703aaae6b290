import json

import pytest

from support import echo_entry, write_config, write_skill

STRING = {"type": "string"}
WIPE = "@tool(destructive=True)\ndef wipe(): return 'wiped'"


@pytest.mark.parametrize(
    ("words", "message"), [(["n=1", "n=2"], "given 2 times"), (["n"], "not key=value"), (["=1"], "not key=value")]
)
def test_malformed_or_conflicting_pairs_are_usage_errors(run, module, words, message):
    options = module("@tool(read_only=True)\ndef count(n: int): return n")
    assert message in run("call", "count", *words, *options, status=2).err


def test_pairs_override_args_from_stdin(run, module):
    options = module("@tool(read_only=True)\ndef pack(a: int, b: list[float], c: str): return [a, b, c]")
    done = run("call", "pack", "b=1", "b=2.5", "c=3", "--args", "-", *options, stdin='\ufeff{"a": 1, "c": "old"}')
    assert done.json == [1, [1.0, 2.5], "3"]


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--args", '{"a": '], "cut off"), (["--args", "[1]"], "not a JSON object"), (["--timeout", "0"], "above 0")],
)
def test_wrong_usage_is_refused_before_anything_opens(run, words, message):
    assert message in run("call", "any", *words, status=2).err


def test_invalid_arguments_are_named_field_by_field(run, tmp_path):
    write_skill(tmp_path / "skills", "page", "{{url}}")
    done = run("call", "page", "ulr=x", status=1)
    assert "ulr: there is no such field" in done.err
    assert done.out == ""


def test_piped_input_cannot_approve_and_yes_can(run, module):
    assert "Add --yes" in run("call", "wipe", *module(WIPE), stdin="y\n", status=1).err
    assert run("call", "wipe", *module(WIPE), "--json", status=1).json["error"]["code"] == "approval_required"
    assert run("call", "wipe", *module(WIPE), "--yes").out == "wiped\n"


@pytest.mark.parametrize(("answer", "status"), [("y\n", 0), ("n\n", 1), ("\x04", 1)])
def test_a_terminal_is_asked(start, module, answer, status):
    command = start("call", "wipe", *module(WIPE))
    command.wait_for("Run it?")
    command.type(answer)
    assert command.finish() == status
    assert ("wiped" in command.text) == (status == 0)


def test_neither_yes_nor_tier_bypasses_the_config(run, tmp_path):
    write_config(tmp_path, {"servers": {"echo": echo_entry()}, "policy": {"tier": "ask", "deny": "echo__delete"}})
    assert "It exists, but `policy." in run("call", "echo__delete", "--yes", status=1).err
    assert "approval_required" in run("call", "echo__write", "--tier", "full", status=1).err


def test_the_caller_is_stated_by_options(run, module):
    options = module("@tool(read_only=True, roles='admin')\ndef who(context: Context): return context.user_id")
    assert "add --role admin" in run("call", "who", *options, status=1).err
    assert run("call", "who", "--role", "admin", "--user", "u1", *options).out == "u1\n"


def test_a_tools_own_prints_stay_out_of_the_data(run, module):
    options = module("print('loading')\n@tool(read_only=True)\ndef noisy():\n    print('working')\n    return 'done'")
    done = run("call", "noisy", "--json", *options)
    assert done.json["content"] == [{"type": "text", "text": "done"}]
    assert done.err == "loading\nworking\n"


def test_what_a_tools_child_process_or_exit_handler_prints_stays_out_of_the_data(run, module):
    options = module("""
        import atexit, os
        atexit.register(print, "leaving")
        @tool(read_only=True)
        def noisy(): return os.system("echo child")
    """)
    done = run("call", "noisy", *options)
    assert done.out == "0\n"
    assert done.err == "child\nleaving\n"


def test_a_tool_that_raises_shows_its_author_the_traceback_once(run, module):
    options = module("@tool(read_only=True)\ndef boom(): raise KeyError('the reason')")
    assert run("call", "boom", *options, status=1, traceback=True).err.count("KeyError: 'the reason'") == 1


def test_a_stuck_tool_times_out_and_the_command_ends(run, module):
    options = module("import threading\n@tool(read_only=True)\ndef stuck(): threading.Event().wait()")
    assert "[timeout]" in run("call", "stuck", "--timeout", "0.05", *options, status=1).err


def test_a_pipe_gets_text_unchanged_except_for_control_characters(run, module):
    options = module("@tool(read_only=True)\ndef text(): return 'a\\xa0\\u200db\\r\\n\\x1b[2J'")
    assert run("call", "text", *options).out == "a\xa0\u200db\r\n\\x1b[2J\n"
    assert run("call", "text", "--json", *options).json["text"].endswith("\x1b[2J")


def test_an_argument_is_not_expanded_and_output_is_utf_8(run, module):
    options = module("@tool(read_only=True)\ndef echo(text: str): return text")
    assert run("call", "echo", "text=日本 %PATH% $PATH", *options).out == "日本 %PATH% $PATH\n"


def logged_server(name):
    """It records each start, and takes its tools from a file."""
    entry = echo_entry()
    script = f'echo {name} >> starts; exec "$@" "$(cat tools.json)"'
    return {"command": "sh", "args": ["-c", script, "sh", entry["command"], *entry["args"]]}


def test_call_starts_only_its_own_server_and_is_not_misled_by_the_cache(run, tmp_path):
    write_config(tmp_path, {"servers": {name: logged_server(name) for name in ("one", "two")}})
    (tmp_path / "tools.json").write_text('[{"name": "old"}]')
    run("list")
    (tmp_path / "starts").unlink()
    (tmp_path / "tools.json").write_text(json.dumps([{"name": "new", "inputSchema": {"properties": {"n": STRING}}}]))
    assert run("call", "one__new", "n=5", "--yes").json["arguments"] == {"n": "5"}
    assert (tmp_path / "starts").read_text() == "one\n"


def test_a_server_that_fails_is_explained_once_with_a_warm_cache_or_a_cold_one(run, tmp_path):
    (tmp_path / "server.py").write_text(f"exec(open({echo_entry()['args'][1]!r}).read())")
    write_config(tmp_path, {"servers": {"s": {"command": "${python}", "args": ["-S", "server.py"]}}})
    run("list")
    (tmp_path / "server.py").write_text("raise SystemExit('no database')")
    for cache, message in (({}, "[unavailable]"), ({"XDG_CACHE_HOME": str(tmp_path / "cold")}, "has listed no tools")):
        err = run("call", "s__read", status=1, env=cache).err
        assert err.count("no database") == 1
        assert message in err


@pytest.mark.parametrize(
    "config",
    [
        {"servers": {"s": echo_entry()}, "policy": {"roles": {"s__read": "admin"}}},
        {"servers": {"s": echo_entry() | {"roles": "admin"}}},
    ],
)
def test_a_role_that_the_config_requires_is_named(run, tmp_path, config):
    write_config(tmp_path, config)
    assert "add --role admin" in run("call", "s__read", status=1).err
