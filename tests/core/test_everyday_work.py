"""An ordinary piece of work on real servers: browse, edit, run a skill's script, and commit."""

import asyncio
import io
import json
import subprocess
import sys

import pytest

from skillrack import Policy, Registry, Sandbox, TerminalApprover
from support import REPO, node_tool, python_tool, system_tool, write_skill
from support.manual import blocks


@pytest.fixture
def app(tmp_path):
    app = tmp_path.resolve() / "app"
    (app / "src").mkdir(parents=True)
    (app / "src/main.py").write_text("print('v0')\n")
    (app / ".env").write_text("TOKEN=secret\n")
    (app / ".gitignore").write_text(".env\n")
    for words in (["init", "-q"], ["config", "user.name", "Ann"], ["config", "user.email", "ann@example.com"]):
        git(app, *words)
    git(app, "add", ".")
    git(app, "commit", "-qm", "Start")
    scripts = write_skill(tmp_path / "skills", "check").parent / "scripts"
    scripts.mkdir()
    (scripts / "check.py").write_text("import sys\nprint('checked', sys.argv[1:])\n")
    return app


def git(app, *words):
    return subprocess.run([system_tool("git"), "-C", app, *words], check=True, capture_output=True, text=True).stdout


def registry_for(app, entries=None, **options):
    system_tool("bwrap")
    servers = {
        # The server itself would write outside the project, so only the policy can stop that.
        "files": {"command": node_tool("mcp-server-filesystem"), "args": [str(app.parent)]},
        "git": {"command": python_tool("mcp-server-git")},
    }
    servers = {id: (entries or {}).get(id, {}) | {"args": []} | entry for id, entry in servers.items()}
    return Registry(skills=app.parent / "skills", config={"servers": servers}, sandbox=Sandbox(app), **options)


def work(app, number):
    """The calls that take the project from the version `number - 1` to `number`."""
    main = f"{app}/src/main.py"
    module = f"{app}/src/part{number}.py"
    repository = {"repo_path": str(app)}
    script = {"skill": "check", "path": "scripts/check.py"}

    def edit(path, old, new):
        return "files__edit_file", {"path": path, "edits": [{"oldText": old, "newText": new}]}

    return [
        ("files__list_directory", {"path": str(app)}),
        ("files__search_files", {"path": str(app), "pattern": "**/*.py"}),
        ("files__read_text_file", {"path": main}),
        ("files__write_file", {"path": module, "content": "def greet():\n    pass\n"}),
        edit(main, f"v{number - 1}", f"v{number}"),
        edit(module, "pass", "return 'Helo'"),
        ("check", {}),
        ("run_skill_script", script | {"args": ["--help"]}),
        ("run_skill_script", script | {"args": ["src"]}),
        edit(module, "Helo", "Hello"),
        ("files__write_file", {"path": f"{app}/src/NOTES.md", "content": f"Version {number}\n"}),
        ("run_skill_script", script | {"args": ["src"]}),
        ("git__git_status", repository),
        ("git__git_diff_unstaged", repository),
        ("git__git_add", repository | {"files": ["src"]}),
        ("git__git_commit", repository | {"message": f"Version {number}"}),
        ("git__git_log", repository),
    ]


def do_work(registry, app, number):
    for name, arguments in work(app, number):
        registry.call_sync(name, arguments).raise_for_error()
    assert git(app, "log", "-1", "--format=%s").strip() == f"Version {number}"
    assert "'Hello'" in git(app, "show", f"HEAD:src/part{number}.py")


def assert_the_rest_is_stopped(view, app):
    outside = app.parent / "outside.txt"
    for path in (outside, f"{app}/src/../../outside.txt"):
        assert view.call_sync("files__write_file", {"path": str(path), "content": "x"}).decision == "denied"
    assert not outside.exists()
    assert view.call_sync("files__read_text_file", {"path": f"{app}/.env"}).decision == "denied"
    assert view.call_sync("files__read_multiple_files", {"paths": [f"{app}/src/../.env"]}).decision == "denied"
    assert view.call_sync("git__git_reset", {"repo_path": str(app)}).decision == "denied"


def test_with_the_manuals_policy_only_the_commit_asks(app):
    written = json.loads(blocks(REPO / "docs/guides/policy.md", "json")[-1].replace("/app", str(app)))
    asked = []

    def approve(request):
        asked.append(request.tool.name)
        return True

    with registry_for(app, written["servers"], policy=Policy(**written["policy"]), approve=approve) as registry:
        do_work(registry, app, 1)
        assert asked == ["git__git_commit"]
        refusing = registry.view(approve=lambda request: False)
        assert_the_rest_is_stopped(refusing, app)
        (app / "src/link").symlink_to("../.gitignore")
        # Each tool that is not read-only gets every field that it may have, with a value outside src.
        outside = {"path": f"{app}/new", "content": "", "edits": [], "source": f"{app}/src/main.py", "files": ["."]}
        outside |= {"destination": f"{app}/new", "repo_path": str(app), "message": "m", "branch_name": "new"}
        calls = [
            (each.name, {name: outside[name] for name in each.input_schema["required"]})
            for each in registry.tools()
            if each.server and not each.read_only
        ]
        calls += [("files__write_file", {"path": f"{app}/src/{name}", "content": ""}) for name in ("link", ".git/x")]
        calls += [("files__read_text_file", {"path": f"{app}/.env.local"})]
        assert len(calls) >= 12
        assert {refusing.call_sync(*call).decision for call in calls} == {"denied"}


def test_one_narrow_answer_for_each_kind_of_call_is_enough_also_for_the_next_run(app, tmp_path, monkeypatch, capsys):
    options = {"policy": Policy(deny="*(*=**/.env)")}
    with registry_for(app, approve=TerminalApprover(tmp_path / "answers.json"), **options) as registry:
        calls = [asyncio.run(registry.check(name, arguments)) for name, arguments in work(app, 1)]
        asking = [call.tool.name for call in calls if call]
        assert len(calls) == 17
        assert len(asking) >= 9
        kinds = dict.fromkeys(asking)
        typed = "".join("script\n" if name == "run_skill_script" else "folder\n" for name in kinds)
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        do_work(registry, app, 1)
        assert capsys.readouterr().err.count("Run it?") == len(kinds)
    # Nothing more is typed, so any question is a refusal.
    with registry_for(app, approve=TerminalApprover(tmp_path / "answers.json"), **options) as registry:
        do_work(registry, app, 2)
        assert "Run it?" not in capsys.readouterr().err
        assert_the_rest_is_stopped(registry, app)
