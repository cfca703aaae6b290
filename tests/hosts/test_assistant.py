"""examples/assistant.py and the manual's shorter version, run against the scripted endpoint."""

import json
import os
import subprocess
import sys

from support import REPO, skill_text, system_tool
from support.manual import follow, shell

# The example's own packages would have to come from an index.
RUN = """
import sys
from pathlib import Path
source = Path(sys.argv.pop(1)).read_text()
exec(source.replace("packages=PACKAGES", "packages=[]"))
"""
KEY = "sk-4f9a8b7c6d5e4f3a2b1c0d9e"


def test_the_assistant_works_without_a_question_shows_images_and_masks_a_key(tmp_path, endpoint):
    system_tool("bwrap")
    endpoint.script += [
        [("run_command", {"command": r"printf '\x89PNG\r\n\x1a\n' > plot.png; echo $API_KEY"})],
        [("read_file", {"path": "plot.png"})],
        [("write_file", {"path": "skills/tone/SKILL.md", "content": skill_text("tone", "Be brief.")})],
        [("tone", {})],
        "All\x1b done.",
    ]
    (tmp_path / "work").mkdir()
    command = [sys.executable, "-c", RUN, REPO / "examples/assistant.py", tmp_path / "work", "--key", "API_KEY"]
    env = os.environ | endpoint.env | {"HOME": str(tmp_path / "home"), "API_KEY": KEY}
    done = subprocess.run(command, env=env, input="Go.\n", capture_output=True, text=True, timeout=120)
    assert "All done." in done.stdout, done.stderr
    assert "Run it?" not in done.stderr
    last = endpoint.requests[-1]
    assert str(tmp_path / "work") in last["system"]
    answers = [json.dumps(message["content"]) for message in last["messages"][2::2]]
    assert "***" in answers[0]
    assert '"type": "image"' in answers[1]
    assert "Be brief." in answers[3]
    assert KEY not in json.dumps(last)


def test_the_manuals_assistant_runs_a_command_without_a_question(tmp_path, endpoint):
    system_tool("bwrap")
    endpoint.script += [[("run_command", {"command": "seq 5 > numbers.txt"})], "I wrote numbers.txt."]
    follow(REPO / "docs/guides/assistant.md", tmp_path)
    (tmp_path / "my-project").mkdir()
    done = shell("python assistant.py my-project", tmp_path, endpoint.env, typed="Write the numbers.\n\n")
    assert done.stdout == "> I wrote numbers.txt.\n> "
    assert (tmp_path / "my-project/numbers.txt").read_text() == "1\n2\n3\n4\n5\n"
