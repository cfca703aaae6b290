import io
import json
import os
import subprocess
import sys

import pytest

from skillrack import Context, Policy, Registry, TerminalApprover, tool
from support.terminal import run_on_terminal

ASKING = """
from skillrack import Context, Registry, ask_in_terminal, tool
with Registry(tools=[tool(name="t")(lambda text: "ran")], approve=ask_in_terminal) as registry:
    views = [registry] * 6 + [registry.view(context=Context(user_id="other"))]
    for view in views:
        print(view.call_sync("t", {"text": "\\x1b[2J\\u202eevil\\x9b"}).text.splitlines()[0])
"""


def test_a_terminal_takes_only_answers_typed_after_the_question_and_shows_escapes_as_text():
    answers = [b"y\n", b"\n", b"n\n", b"use the other one\n", b"a\n", b"\x04"]
    done = run_on_terminal([sys.executable, "-c", ASKING], answers, typed_early=b"yes\nyes\nal")
    refused = "t was not run: it was not approved."
    reason = "t was not run. The user said: use the other one"
    assert done.stdout.splitlines() == ["ran", refused, refused, reason, "ran", "ran", refused]
    assert r"\u001b[2J\u202eevil\x9b" in done.stderr


def anything(description="Do anything."):
    return tool(name="t", description=description, input_schema={})(lambda **arguments: "ran")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state" / "answers.json"


@pytest.fixture
def runs(monkeypatch, file):
    """Whether a call runs in a new registry with a new approver, if the person would type `answer`."""

    def runs(arguments, answer="n", function=None, **view):
        monkeypatch.setattr(sys, "stdin", io.StringIO(f"{answer}\n"))
        with Registry(tools=[function or anything()], approve=TerminalApprover(remember=file)) as registry:
            return not registry.view(**view).call_sync("t", arguments).is_error

    return runs


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        ("Make it shorter", "t was not run. The user said: Make it shorter"),
        ("n", "t was not run: it was not approved.\nDo not retry the call unless the user asks you to."),
    ],
)
def test_only_a_refusal_without_a_reason_tells_the_model_not_to_retry(answer, text, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{answer}\n"))
    with Registry(tools=[anything()], approve=TerminalApprover()) as registry:
        assert registry.call_sync("t").text == text


def test_text_of_several_lines_is_shown_as_text_that_cannot_pass_for_a_field(runs, capsys):
    runs({"edits": [{"text": 'one\n"path": "harmless"\r'}]})
    assert '        | one\n        | "path": "harmless"\\r\n' in capsys.readouterr().err


def test_always_is_kept_in_a_private_file_for_that_user_tenant_and_definition(runs, file):
    ann = Context(user_id="ann", tenant="acme")
    assert runs({}, "always", context=ann)
    assert runs({"other": 1}, context=ann)
    assert not runs({}, context=Context(user_id="bob", tenant="acme"))
    assert not runs({}, context=Context(user_id="ann", tenant="globex"))
    assert not runs({}, function=anything("Do something else."), context=ann)
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("answer", "first", "covered", "not_covered"),
    [
        (
            "f",
            {"path": "/app/src/a.py", "content": "1"},
            [{"path": "/app/src/b/c.py", "content": "2"}],
            [{"path": "/app/a"}, {"path": "/app/src/../a"}, {"path": "/app/src/a", "outputPath": "/etc/a"}],
        ),
        ("f", {"path": "a.txt"}, [{"path": "b.txt"}], [{"path": "/etc/a"}, {"path": ".."}, {"path": ".env"}]),
        ("f", {"path": "~/{a,b}/c"}, [{"path": "~/{a,b}/d"}], [{"path": os.path.expanduser("~/{a,b}/d")}]),
        (
            "f",
            {"path": "/app/a", "edits": [{"file": "/app/b"}]},
            [{"path": "/app/c", "edits": [{"file": "/app/d"}, {"file": "/app/e"}]}],
            [
                {"path": "/app/a", "edits": [{"file": "/etc/b"}]},
                {"path": "/app/a", "edits": [{"file": "/app/b"}], "options": {"backup_dir": "/etc"}},
                {"path": "/app/a", "edits": [{"file": "/app/b"}], "to": "/etc/b"},
                {"path": "/app/a", "edits": [{"file": "/app/b"}], "also": {"/etc/b": "text"}},
                {"path": "/app/a", "edits": [{"file": "/app/b"}], "more": [{"file": "b"}, None]},
                {"path": "/app/a", "edits": [{"file": "/app/b"}], "moves": [["/app/a", "/etc/b"]]},
            ],
        ),
        ("f", {"path": "/a.txt"}, [{"path": "/b.txt"}], [{"path": "/etc/a"}]),
        ("f", {"path": "/a, b=*/c"}, [{"path": "/a, b=*/d"}], [{"path": "/a, b=x/d"}]),
        ("f", {"paths": ["/app/aa/x", "/app/ab/y"]}, [{"paths": ["/app/z"]}], [{"paths": ["/app/z", "/z"]}]),
        (
            "folder",
            {"repo_path": "/app", "files": ["a"]},
            [{"repo_path": "/app", "files": ["src/b", "c"]}],
            [{"repo_path": "/other", "files": ["a"]}],
        ),
        (
            "c",
            {"command": "rm *.o && make"},
            [{"command": "rm *.o && make", "timeout": 5}],
            [{"command": "rm a.o && make"}, {"command": "rm *.o && make", "cwd": "/"}],
        ),
        ("c", {"cmd": "git", "args": ["log"]}, [{"cmd": "git", "args": ["log"]}], [{"cmd": "git", "args": ["push"]}]),
        (
            "c",
            {"step": {"cmd": "git", "args": ["log"]}},
            [{"step": {"cmd": "git", "args": ["log"]}}],
            [{"step": {"cmd": "git", "args": ["push"]}}],
        ),
    ],
)
def test_the_narrower_always_covers_what_it_says_and_no_more(runs, answer, first, covered, not_covered):
    assert runs(first, answer)
    assert [each for each in [*covered, *not_covered] if runs(each)] == covered


def test_no_rule_is_offered_that_is_too_long_to_read(runs, capsys):
    assert runs({"command": "echo " * 3000}, "y")
    assert "[c]ommand" not in capsys.readouterr().err


def test_an_always_covers_an_ask_rule_only_if_it_was_given_to_that_rule(runs):
    policy = Policy(ask="t(path=**/.env)")
    assert runs({"path": "/app/a"}, "f", policy=policy)
    assert not runs({"path": "/app/.env"}, policy=policy)
    assert runs({"path": "/app/.env"}, "a", policy=policy)
    assert runs({"path": "/app/b/.env"}, policy=policy)


def test_a_person_can_edit_the_file_in_any_editor(runs, file):
    runs({"path": "/app/src/a"}, "f")
    file.write_text(file.read_text().replace("/app/src/**", "/app/**"), encoding="utf-8-sig", newline="\r\n")
    assert runs({"path": "/app/README.md"})


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace('"rule": "t"', '"rule": "t", "usr": "ann"'),
        lambda text: text.replace("[", '[{"rule": "t(.env)", "fingerprint": ""},'),
        lambda text: "[" * 100_000,
    ],
)
def test_a_damaged_file_approves_nothing_and_is_not_overwritten(runs, file, damage, caplog):
    runs({}, "a")
    file.write_text(damaged := damage(file.read_text()))
    assert not runs({})
    assert f"{file} approves nothing" in caplog.text
    assert runs({}, "a")
    assert file.read_text() == damaged


def test_a_file_that_anyone_can_write_approves_nothing(runs, file):
    runs({}, "a")
    file.chmod(0o666)
    assert not runs({})


ANSWERING = """
import sys
from skillrack import Registry, TerminalApprover, tool
with Registry(tools=[tool(name="t")(lambda path: 1)], approve=TerminalApprover(sys.argv[1])) as registry:
    for number in range(15):
        registry.call_sync("t", {"path": f"/{sys.argv[2]}/{number}/a"}).raise_for_error()
"""


def test_processes_that_share_the_file_lose_no_answer(file, tmp_path):
    (answers := tmp_path / "typed").write_text("f\n" * 15)
    processes = []
    for name in "abc":
        with answers.open() as stdin:
            command = [sys.executable, "-c", ANSWERING, file, name]
            processes.append(subprocess.Popen(command, stdin=stdin, stderr=subprocess.DEVNULL))
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert len(json.loads(file.read_text())["answers"]) == 45
