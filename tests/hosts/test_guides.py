"""The tutorial and the page on testing, followed as a reader would."""

import json
import subprocess
import sys

from support import REPO, python_tool, system_tool, write_config, write_skill
from support.docs import blocks, run_page

TUTORIAL = REPO / "docs" / "tutorial.md"
TESTING = REPO / "docs" / "testing.md"


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def create_tutorial_project(folder):
    """Nothing is downloaded: the server is the installed copy, and the skill is a small one of the same shape."""
    git = (system_tool("git"), "-c", "user.name=Ann", "-c", "user.email=ann@example.com", "-c", "commit.gpgsign=false")
    (folder / ".env").write_text("KEY=value")
    run(folder, *git, "init")
    run(folder, *git, "add", "--force", ".env")
    run(folder, *git, "commit", "--message", "Add the search page")

    skill = write_skill(folder / "skills", "internal-comms", "Follow guide.md.")
    skill.with_name("guide.md").write_text("Progress, plans, problems.")

    config = json.loads(blocks(TUTORIAL, "json")[0])
    entry = config["servers"]["git"]
    entry["command"] = python_tool(entry["args"].pop(0))
    write_config(folder, config)


def test_the_tutorials_agent_reads_freely_and_saves_only_with_approval(tmp_path, endpoint):
    create_tutorial_project(tmp_path)
    endpoint.script += [
        [("internal-comms", {})],
        [("read_skill_file", {"skill": "internal-comms", "path": "guide.md"})],
        [("git__git_log", {})],
        [("git__git_show", {"revision": "HEAD:.env"})],
        [("git__git_commit", {"message": "Oops"})],
        [("save_update", {"text": "A long update."})],
        [("save_update", {"text": "Short."})],
        "Done.",
    ]

    printed = run_page(TUTORIAL, tmp_path, endpoint.env, answers="Make it shorter\ny\n")

    assert printed.endswith("Done.\n")
    assert (tmp_path / "UPDATE.md").read_text() == "Short."
    assert "repo_path" not in json.dumps(endpoint.requests[0]["tools"])
    conversation = json.dumps(endpoint.requests[-1]["messages"])
    assert "Progress, plans, problems." in conversation
    assert "Add the search page" in conversation
    assert "Make it shorter" in conversation
    decisions = [json.loads(line)["decision"] for line in (tmp_path / "audit.jsonl").read_text().splitlines()]
    assert decisions == ["allowed", "allowed", "allowed", "denied", "refused", "denied", "approved"]


def test_the_tests_on_the_testing_page_pass(tmp_path):
    source = "\n".join(blocks(TESTING))
    (tmp_path / "test_agent.py").write_text(source, encoding="utf-8")
    run(tmp_path, sys.executable, "-m", "skillrack", "init")
    assert f"{source.count('def test_')} passed" in run(tmp_path, sys.executable, "-m", "pytest", "-q")
