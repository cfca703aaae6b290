import json

import pytest

from skillrack.cli import values
from skillrack.cli.status import Misuse
from support import echo_entry, write_config, write_skill

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
WIPE = "@tool(destructive=True)\ndef wipe(): return 'wiped'"


def typed(field, *words):
    arguments = {}
    options = {"type": "object", "properties": {"force": {"type": "boolean"}, "tag": STRING}}
    values.assign(arguments, values.pairs(words), {"properties": {"x": field, "a.b": INTEGER}, "$defs": {"O": options}})
    return arguments


@pytest.mark.parametrize(
    ("field", "text", "value"),
    [
        (STRING, "007", "007"),
        (STRING, "true", "true"),
        (STRING, '{"a": 1}', '{"a": 1}'),
        (STRING, '"quoted"', '"quoted"'),
        (STRING, "a=b", "a=b"),
        (STRING, "", ""),
        (INTEGER, "-5", -5),
        (INTEGER, "007", 7),
        (INTEGER, "-007", -7),
        (INTEGER, "+5", 5),
        (INTEGER, "five", "five"),
        ({"type": "number"}, ".5", 0.5),
        ({"type": "number"}, "-01.5", -1.5),
        ({"type": "number"}, "1e999", "1e999"),
        (STRING, "+5", "+5"),
        ({"type": "number"}, "1.50", 1.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "False", False),
        ({"type": "boolean"}, "1", True),
        ({"type": "boolean"}, "maybe", "maybe"),
        ({"type": ["integer", "null"]}, "null", None),
        ({"anyOf": [STRING, {"type": "null"}]}, "null", "null"),
        ({"anyOf": [STRING, {"type": "number"}]}, "1.10", "1.10"),
        ({"anyOf": [{"enum": ["auto"]}, INTEGER]}, "5", 5),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"type": "array", "items": STRING}, "5", ["5"]),
        ({"type": "array", "items": INTEGER}, "[1, 2]", [1, 2]),
        ({"type": "array", "items": STRING}, "[a, b]", "[a, b]"),
        ({"$ref": "#/$defs/O"}, '{"force": true}', {"force": True}),
        ({"$ref": "#/properties/x"}, "5", 5),
        ({}, "1.10", "1.10"),
        (True, "[1]", [1]),
    ],
)
def test_a_value_is_typed_by_its_schema(field, text, value):
    assert json.dumps(typed(field, f"x={text}")) == json.dumps({"x": value})


def test_dots_lead_into_objects_unless_they_are_part_of_a_name():
    got = typed({"anyOf": [{"$ref": "#/$defs/O"}, {"type": "null"}]}, "x.force=yes", "x.tag=1", "a.b=2")
    assert got == {"x": {"force": True, "tag": "1"}, "a.b": 2}


def test_the_key_of_a_map_keeps_its_dots_where_its_values_are_no_objects():
    labels = {"type": "object", "additionalProperties": STRING}
    assert typed(labels, "x.app.example.io/tier=1") == {"x": {"app.example.io/tier": "1"}}
    assert typed({"additionalProperties": labels}, "x.a.b.c=1") == {"x": {"a": {"b.c": "1"}}}


def test_a_field_is_typed_by_the_pattern_that_it_matches():
    field = {"patternProperties": {"^id_": STRING}, "additionalProperties": INTEGER}
    assert typed(field, "x.id_a=1", "x.other=01") == {"x": {"id_a": "1", "other": 1}}


@pytest.mark.parametrize(("first", "rest"), [("prefixItems", "items"), ("items", "additionalItems")])
def test_each_place_of_a_tuple_has_its_own_type(first, rest):
    field = {"type": "array", first: [STRING, INTEGER], rest: {"type": "boolean"}}
    assert json.dumps(typed(field, "x=1", "x=1", "x=1")) == '{"x": ["1", 1, true]}'


@pytest.mark.parametrize("words", [["x=1", "x=2"], ["x=1", "x.y=2"], ["x"], ["=1"]])
def test_words_that_contradict_each_other_or_are_no_pairs_are_refused(words):
    with pytest.raises(Misuse):
        typed(INTEGER, *words)


def test_pairs_are_laid_over_args_from_stdin(run, module):
    options = module("@tool(read_only=True)\ndef pack(a: int, b: list[float], c: str): return [a, b, c]")
    done = run("call", "pack", "b=1", "b=2.5", "c=3", "--args", "-", *options, stdin='\ufeff{"a": 1, "c": "old"}')
    assert done.json == [1, [1.0, 2.5], "3"]


@pytest.mark.parametrize(
    ("words", "said"),
    [(["--args", '{"a": '], "cut off"), (["--args", "[1]"], "not a JSON object"), (["--timeout", "0"], "above 0")],
)
def test_wrong_usage_is_refused_before_anything_opens(run, words, said):
    assert said in run("call", "any", *words, status=2).err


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


def test_neither_yes_nor_tier_gets_round_the_config(run, tmp_path):
    write_config(tmp_path, {"servers": {"echo": echo_entry()}, "policy": {"tier": "ask", "deny": "echo__delete"}})
    assert "hides it" in run("call", "echo__delete", "--yes", status=1).err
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
    assert (done.out, done.err) == ("0\n", "child\nleaving\n")


def test_a_tool_that_raises_shows_its_author_the_traceback_once(run, module):
    options = module("@tool(read_only=True)\ndef boom(): raise KeyError('the reason')")
    assert run("call", "boom", *options, status=1, traceback=True).err.count("KeyError: 'the reason'") == 1


def test_a_stuck_tool_times_out_and_the_command_ends(run, module):
    options = module("import threading\n@tool(read_only=True)\ndef stuck(): threading.Event().wait()")
    assert "[timeout]" in run("call", "stuck", "--timeout", "0.05", *options, status=1).err


def test_a_pipe_gets_text_whole_but_for_control_characters(run, module):
    options = module("@tool(read_only=True)\ndef text(): return 'a\\xa0\\u200db\\r\\n\\x1b[2J'")
    assert run("call", "text", *options).out == "a\xa0\u200db\r\n\\x1b[2J\n"
    assert run("call", "text", "--json", *options).json["text"].endswith("\x1b[2J")


def logged_server(name):
    """It notes each start, and takes its tools from a file."""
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
    for cache, said in (({}, "[unavailable]"), ({"XDG_CACHE_HOME": str(tmp_path / "cold")}, "has listed no tools")):
        err = run("call", "s__read", status=1, env=cache).err
        assert (err.count("no database"), said in err) == (1, True), err
