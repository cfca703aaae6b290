"""Follows a page of the manual as a reader would: saves its files, runs its code and commands, and compares the output.

| In the page | What happens |
|---|---|
| A block after a paragraph that ends in "as `path`:" | It is saved as that file. |
| A block after a paragraph that ends in "to `path`:" | It is appended to that file. |
| Any other `python` block | It runs by itself, as a file. |
| A `console` block | Each `$` line runs in a shell, and must print what follows it. `…` stands for any text. |
| A block after `<!-- not run: why -->` | A `python` block is only compiled, and any other is left out. |

What follows a question on its line is typed as the answer.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

# These pages in docs/integrations each need an environment of their own, so only `make test-frameworks` runs them.
FRAMEWORK_PAGES = (
    "google-adk",
    "strands",
    "crewai",
    "llamaindex",
    "microsoft-agent-framework",
    "claude-agent-sdk",
    "litellm",
    "ollama",
)
BLOCK = re.compile(r"([^\n]*)\n\n?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FILE = re.compile(r"\b(as|to)\s+`([\w./-]*[./][\w./-]+)`:$")
ANSWER = re.compile(r"^(.*(?:say why not:|\[y/N\]:?) )(.+)$", re.MULTILINE)


def blocks(page, language="python"):
    return [code for _, each, code in BLOCK.findall(page.read_text(encoding="utf-8")) if each == language]


def shell(command, folder, env=None, typed=""):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1", "COLUMNS": "120"} | (env or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, shell=True, cwd=folder, env=env, input=typed, text=True, timeout=120, **pipes)


def check_console(session, folder, env):
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", session, re.MULTILINE):
        typed = "".join(f"{answer}\n" for _, answer in ANSWER.findall(shown))
        printed = shell(command, folder, env, typed).stdout
        parts = (re.escape(part.strip()) for part in " ".join(ANSWER.sub(r"\1", shown).split()).split("…"))
        assert re.fullmatch(".*".join(parts), " ".join(printed.split())), f"`{command}` printed:\n{printed}"


def follow(page, folder, env=None):
    for before, language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            compile(code, page.name, "exec")
        if before.startswith("<!-- not run:"):
            continue
        if named := FILE.search(before):
            path = folder / named[2]
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("w" if named[1] == "as" else "a", encoding="utf-8") as file:
                file.write(code)
        elif language == "python":
            (folder / "block.py").write_text(code, encoding="utf-8")
            done = shell("python block.py", folder, env)
            assert done.returncode == 0, f"{code}\n{done.stdout}"
        elif language == "console":
            check_console(code, folder, env)
