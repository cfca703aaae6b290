import os
import re
import signal
import subprocess
import sys

import pytest

from skillrack import __version__
from skillrack.cli.app import COMMANDS
from support import REPO, echo_entry, eventually_sync, is_running, write_config, write_skill

HOSTILE = r'"[bold]x[/bold] \e]0;title\a \e[2J \u202e end"'


def sections(text):
    """The first word of each row, by heading."""
    found = re.findall(r"^(\w.*):\n((?:  .*\n)+)", text, re.MULTILINE)
    return {heading: re.findall(r"^  (?:-\w, )?(\S+)", rows, re.MULTILINE) for heading, rows in found}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_the_summary_and_an_example_in_plain_words(run, command):
    text = run(command, "--help").out
    assert COMMANDS[command][2] in text
    assert f"skillrack {command}" in text.partition("Examples:")[2]
    assert re.findall(r"\{[A-Z]|<\w|\[x>|\[default|\[required|\[\[|None|checkpoint", text) == []
    assert max(map(len, text.splitlines())) <= 80


def test_the_overview_groups_the_commands(run):
    text = run("--help").out
    found = sections(text)
    assert [name for heading in ("Start", "Inspect", "Install", "Serve") for name in found[heading]] == list(COMMANDS)
    assert [summary for _, _, summary in COMMANDS.values() if summary not in text] == []
    assert found["Exit status"] == ["0", "1", "2", "130", "141"]
    assert "docs folder" in " ".join(text.split())


def test_a_command_offers_only_the_options_that_it_uses_in_groups(run):
    found = sections(run("lock", "--help").out)
    assert found["Options"] == ["--check", "--yes", "--json", "--help"]
    assert found["What to load"] == ["--config", "--plugin"]
    assert found["Policy"] == ["--lock"]
    assert "No such option" in run("list", "--semantic", status=2).err


def test_the_generated_reference_has_the_help_of_every_command(run):
    page = subprocess.check_output([sys.executable, REPO / "docs/reference/make_cli.py"], text=True)
    assert re.findall(r"^## skillrack (\w+)$", page, re.MULTILINE) == list(COMMANDS)
    assert f"## skillrack lock\n\n```text\n{run('lock', '--help').out}```" in page


def test_help_is_also_a_command(run):
    assert run("help").out == run("--help").out
    assert run("help", "call").out == run("call", "--help").out


def test_an_option_before_the_command_is_told_where_it_goes(run):
    assert "Options go after the command: skillrack list --config" in run("--config", "x", "list", status=2).err


@pytest.mark.parametrize(
    ("config", "options", "hint"),
    [
        ({"policy": {"allow": ["other"]}}, [], "`policy.allow` in mcp_config.json does not list it"),
        ({"policy": {"deny": ["sa*"]}}, [], "`policy.deny` in mcp_config.json lists it"),
        ({"profiles": {"p": {"read_only": True}}}, ["--profile", "p"], "`profiles.p.read_only` in mcp_config.json"),
        ({}, ["--profile", "observe"], "--profile observe allows only read-only tools"),
    ],
)
def test_the_setting_that_hides_a_tool_is_named(run, module, tmp_path, config, options, hint):
    write_config(tmp_path, {"servers": {}, **config})
    assert hint in run("show", "save", *module("@tool\ndef save(): ..."), *options, status=1).err


def test_version(run):
    assert run("--version").out == f"skillrack {__version__}\n"


def test_a_misspelled_command_gets_a_suggestion(run):
    assert "Did you mean 'doctor'" in run("docter", status=2).err


def test_the_shell_completes_commands_and_options(run):
    def complete(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return run(env={"_SKILLRACK_COMPLETE": "complete_bash", **words}).out.split()

    assert complete("skillrack doc") == ["doctor"]
    assert complete("skillrack list --pro") == ["--profile"]


@pytest.mark.parametrize("words", [["--help"], ["list"], ["call", "one", "--json"]])
def test_a_run_on_skills_alone_does_not_import_the_slow_libraries(run, tmp_path, words):
    write_skill(tmp_path / "skills", "one")
    imported = set(re.findall(r"\| +(\w+)", run(*words, env={"PYTHONPROFILEIMPORTTIME": "1"}).err))
    assert "typer" in imported
    assert not imported & {"mcp", "mcp_types", "rich", "jinja2", "watchdog", "starlette", "markdown_it"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--config", "gone.json"], "gone.json: the config file does not exist"),
        (["--skills", "gone"], "--skills gone: there is no such folder"),
        (["--profile", "observ"], 'Did you mean "observe"?'),
        (["--tier", "ful"], "'ask', 'auto'"),
        (["--module", "gone.py"], "--module gone.py: there is no such file"),
        (["--module", "gone.tools"], "No module named 'gone'"),
    ],
)
def test_a_wrong_option_is_named(run, words, message):
    done = run("list", *words, status=2)
    assert message in done.err
    assert done.out == ""


def test_a_default_config_that_is_a_broken_link_is_not_ignored(run, tmp_path):
    (tmp_path / "mcp_config.json").symlink_to("gone.json")
    assert "does not exist" in run("list", status=2).err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def broken(:", "tools.py:2: SyntaxError"),
        ("x = 1\nx / 0", "tools.py:3: ZeroDivisionError"),
        ("raise SystemExit(0)", "tools.py:2: SystemExit"),
        ("def plain(): ...", "no @tool function"),
        ("class Odd: ...\n@tool\ndef odd(x: Odd): ...", '"odd" cannot be described'),
        ("@tool(name='a')\ndef one(): ...\n@tool(name='a')\ndef two(): ...", 'two tools are named "a"'),
    ],
)
def test_a_module_that_cannot_be_used_says_why(run, module, source, message):
    assert message in run("list", *module(source), status=2).err


def test_a_module_is_found_by_name_or_path_and_imports_its_siblings(run, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/sibling.py").write_text("ANSWER = 42")
    source = "from skillrack import tool\nimport {} as n\n@tool(read_only=True)\ndef ask(): return n.ANSWER"
    (tmp_path / "app/tools.py").write_text(source.format("app.sibling"))
    # Named like a module that is already imported.
    (tmp_path / "app/json.py").write_text(source.format("sibling"))
    assert run("call", "ask", "--module", "app.tools").out == "42\n"
    assert run("call", "ask", "--module", "app/json.py", "--json").json["structured"] == 42


def test_a_diagnostic_is_shown_once_even_if_a_module_sets_up_logging(run, module, tmp_path):
    write_skill(tmp_path / "skills", "bad", description="")
    done = run("list", "--json", *module("import logging\nlogging.basicConfig()\n@tool\ndef fine(): ..."))
    assert done.err.count("skills/bad/SKILL.md: the skill has no description") == 1
    assert [each["name"] for each in done.json] == ["fine"]


@pytest.mark.parametrize("command", ["list", "doctor", "watch"])
@pytest.mark.parametrize("second", ["skills/group", "link"])
def test_a_problem_is_shown_once_however_many_paths_lead_to_its_file(start, tmp_path, command, second):
    write_skill(tmp_path / "skills/group", "bad", description="")
    write_skill(tmp_path / "skills/group", "worse", description="")
    (tmp_path / "link").symlink_to("skills")
    running = start(command, "--skills", "skills", "--skills", second, size=None)
    if command == "watch":
        running.wait_for("ready")
        running.process.terminate()
    running.finish()
    assert running.text.count("bad/SKILL.md") == 1
    assert running.text.count("worse/SKILL.md") == 1


@pytest.mark.parametrize("words", [["list"], ["show", "odd"], ["search", "odd"], ["call", "odd"], ["doctor"]])
def test_a_skills_text_stays_text_on_a_terminal(start, tmp_path, words):
    body = "[bold]x[/bold] \x1b]0;title\a \x1b[2J \u202e end"
    write_skill(tmp_path / "skills", "odd", body, header=f"{HOSTILE}: 1", description=HOSTILE)
    command = start(*words)
    assert command.finish() == 0
    assert r"[bold]x[/bold] \x1b]0;title\x07 \x1b[2J \u202e end" in " ".join(command.text.split())
    assert not re.search("\x1b]|\x1b\\[2J|\u202e", command.raw)


def test_a_servers_stderr_stays_text(start, tmp_path):
    crash = {"command": sys.executable, "args": ["-S", "-c", r"exit_ = __import__('sys').exit('[red]\x1b]0;gone\a')"]}
    write_config(tmp_path, {"servers": {"crash": crash}})
    command = start("list", "--config", "mcp_config.json")
    assert command.finish() == 0
    assert "[red]" in command.text
    assert "\x1b]" not in command.raw


@pytest.mark.parametrize(("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)])
def test_colour_is_for_terminals_that_want_it(start, tmp_path, env, coloured):
    write_skill(tmp_path / "skills", "one")
    command = start("list", env=env)
    assert command.finish() == 0
    assert ("\x1b[" in command.raw) == coloured


def test_text_that_the_output_cannot_encode_is_escaped(run, tmp_path):
    write_skill(tmp_path / "skills", "one", description="日本")
    assert r"\u65e5\u672c" in run("list", env={"PYTHONIOENCODING": "ascii"}).out


def test_a_closed_pipe_ends_the_command_quietly(run, tmp_path):
    write_skill(tmp_path / "skills", "one")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed:
        assert run("list", stdout=closed, status=141).err == ""


def test_closed_stdin_and_stderr_do_not_stop_a_call(tmp_path):
    write_skill(tmp_path / "skills", "one")
    write_skill(tmp_path / "skills", "bad", description="")
    line = ["sh", "-c", '"$0" -m skillrack call one --args - <&- 2>&-', sys.executable]
    assert subprocess.run(line, cwd=tmp_path, capture_output=True, check=True).stdout == b"Do it.\n"


def test_output_that_cannot_be_written_is_an_error(run, tmp_path):
    path = write_skill(tmp_path / "skills", "one")
    with path.open() as read_only:
        assert "The output cannot be written" in run("list", stdout=read_only, status=1).err


def test_ctrl_c_while_a_server_starts_stops_the_server(start, tmp_path):
    source = "import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(600)"
    write_config(tmp_path, {"servers": {"slow": {"command": sys.executable, "args": ["-S", "-c", source]}}})
    command = start("list", "--config", "mcp_config.json")
    command.wait_for("Starting servers")
    pid = int(eventually_sync(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    command.process.send_signal(signal.SIGINT)
    assert command.finish() == 130
    assert command.raw.rfind("\x1b[?25h") > command.raw.rfind("\x1b[?25l"), "the cursor is left hidden"
    eventually_sync(lambda: not is_running(pid))


def test_ctrl_c_at_the_question_runs_nothing(start, tmp_path):
    write_config(tmp_path, {"servers": {"echo": echo_entry()}})
    command = start("call", "--config", "mcp_config.json", "echo__delete", f"wait_for={tmp_path / 'call'}")
    command.wait_for("Run it?")
    command.process.send_signal(signal.SIGINT)
    assert command.finish() == 130
    assert not (tmp_path / "call.started").exists()


def test_the_demo_needs_no_input_and_leaves_nothing_behind(tmp_path):
    def files():
        return {path: path.read_bytes() for path in (REPO / "skills").rglob("*") if path.is_file()}

    before = files()
    demo = [sys.executable, REPO / "examples/demo.py"]
    out = subprocess.run(
        demo, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True
    ).stdout
    for shown in ("notes__read_note", "Given the URL: https://example.com", "approval_required", "language"):
        assert shown in out
    assert files() == before
    assert list(tmp_path.iterdir()) == []


def test_a_working_folder_that_is_gone_is_wrong_usage(tmp_path):
    (tmp_path / "gone").mkdir()
    command = ["sh", "-c", 'cd gone && rmdir ../gone && exec "$0" -m skillrack doctor', sys.executable]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("error: The working folder has been deleted.")
