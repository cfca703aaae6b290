"""The tutorial, followed as a reader would, with the real git server and a scripted model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import REPO, python_tool, system_tool
from support.manual import follow


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "repository"
    git = (system_tool("git"), "-c", "user.name=Ann", "-c", "user.email=ann@example.com", "-c", "commit.gpgsign=false")
    subprocess.run([*git, "init", "--quiet", folder], check=True)
    subprocess.run([*git, "-C", folder, "commit", "--allow-empty", "--message", "Add the search page"], check=True)
    return folder


@pytest.fixture
def path_with_uvx(tmp_path):
    """This `uvx` runs the installed copy of the server, so that nothing is downloaded."""
    uvx = tmp_path / "uvx"
    uvx.write_text(f'#!/bin/sh\nshift\nexec "{python_tool("mcp-server-git")}" "$@"\n')
    uvx.chmod(0o755)
    return os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])


def test_the_tutorials_agent_reads_freely_and_saves_only_with_approval(repository, path_with_uvx, endpoint):
    endpoint.script += [
        [("weekly-update", {})],
        [("git__git_log", {})],
        [("git__git_commit", {"message": "Oops"})],
        [("save_update", {"text": "- This week we shipped the new search page."})],
        [("save_update", {"text": "- Search is live."})],
        "I saved the update.",
    ]

    follow(REPO / "docs/start/tutorial.md", repository, endpoint.env | {"PATH": path_with_uvx})

    assert (repository / "UPDATE.md").read_text() == "- Search is live."
    assert "repo_path" not in json.dumps(endpoint.requests[0]["tools"])
    skill, log, _, refusal, _ = [
        each["content"] for each in endpoint.requests[-1]["messages"] if each["role"] == "tool"
    ]
    assert "at most five bullets" in skill
    assert "Add the search page" in log
    assert refusal.endswith("The user said: Make it shorter")
    decisions = [json.loads(line)["decision"] for line in (repository / "audit.jsonl").read_text().splitlines()]
    assert decisions == ["allowed", "allowed", "refused", "denied", "approved"]
