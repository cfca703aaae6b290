"""The package as users get it, in an environment that holds only what it declares. pip must reach its index."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

from support import REPO, system_tool

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
FUNCTION = "from skillrack import tool\n@tool(read_only=True)\ndef add(a: int, b: int) -> int:\n    return a + b\n"


def sh(folder, *words, env=None):
    done = subprocess.run(words, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    sh(source, *PIP, "wheel", "--no-deps", "--wheel-dir", source.parent, ".")
    return next(source.parent.glob("skillrack-*.whl"))


def git_url(source):
    git = [system_tool("git"), "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=0"]
    for step in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Test"]):
        sh(source, *git, *step)
    return f"git+{source.as_uri()}"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("package", [wheel, git_url])
def test_a_clean_install_can_init_list_and_call_each_kind(tmp_path, package):
    source = tmp_path / "source"
    home = tmp_path / "venv"
    project = tmp_path / "project"
    shutil.copytree(REPO, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests", "docs", "benchmarks"))
    venv.create(home, symlinks=True)
    sh(tmp_path, *PIP, "--python", home / "bin/python", "install", "--no-compile", package(source))
    shutil.rmtree(source)
    project.mkdir()
    (project / "tools.py").write_text(FUNCTION)
    env = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}

    def skillrack(*words):
        return sh(project, home / "bin/skillrack", *words, env=env)

    skillrack("init")
    assert {"summarize-url", "notes__write_note"} <= set(skillrack("list").split())
    assert "Given the URL: https://example.com" in skillrack("call", "summarize-url", "url=https://example.com")
    assert skillrack("call", "notes__write_note", "name=todo", "text=milk") == 'Saved "todo".\n'
    assert skillrack("call", "add", "a=2", "b=3", "--module", "tools.py") == "5\n"
    assert "No problems" in skillrack("doctor", "--static")
