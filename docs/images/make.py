"""Makes the pictures in this folder from real runs on a terminal: `.venv/bin/python docs/images/make.py`."""

import io
import json
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

HERE = Path(__file__).resolve().parent
COLUMNS = 96
# Rich's own template fetches a web font. This one uses the reader's, and draws nothing but the text.
TEMPLATE = """\
<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{ font: {char_height}px Menlo, Consolas, "DejaVu Sans Mono", monospace; white-space: pre; }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g>
</svg>
"""


def on_terminal(command: str, folder: Path) -> str:
    parent_fd, child_fd = pty.openpty()
    env = {
        "PATH": os.environ["PATH"],
        "TERM": "xterm",
        "COLUMNS": str(COLUMNS),
        "XDG_CACHE_HOME": str(folder / "cache"),
        "XDG_STATE_HOME": str(folder / "state"),
    }
    argv = [sys.executable, "-m", *shlex.split(command)]
    printed = b""
    with subprocess.Popen(argv, cwd=folder, env=env, stdin=child_fd, stdout=child_fd, stderr=child_fd):
        os.close(child_fd)
        with suppress(OSError):  # Raised when the terminal is closed.
            while chunk := os.read(parent_fd, 65536):
                printed += chunk
                if re.search(rb"Run it\?.*: \Z", printed):
                    os.write(parent_fd, b"n\n")
    os.close(parent_fd)
    # The spinner erases its line when it is done.
    return printed.decode().rpartition("\x1b[2K")[2].replace("\r\n", "\n")


def picture(name: str, folder: Path, *commands: str) -> None:
    console = Console(file=io.StringIO(), record=True, width=COLUMNS)
    for number, command in enumerate(commands):
        console.print(Text.assemble("\n" if number else "", ("$ ", "green"), (command, "bold")))
        console.print(Text.from_ansi(on_terminal(command, folder).rstrip("\n")))
    svg = console.export_svg(title="", theme=MONOKAI, code_format=TEMPLATE, unique_id="t")
    (HERE / name).write_text(re.sub(r"\n\s+", "\n", svg), encoding="utf-8")


def add_mistakes(folder: Path) -> None:
    path = folder / "mcp_config.json"
    config = json.loads(path.read_text())
    config["servers"]["github"] = {"command": "github-mcp-server", "env": {"GITHUB_TOKEN": "${GITHUB_TOKEN}"}}
    config["policy"] = {"deny": ["notes__delete_notes"]}
    path.write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch)
        on_terminal("skillrack init", project)
        shutil.copytree(HERE.parents[1] / "skills", project / "skills", dirs_exist_ok=True)
        write = 'skillrack call notes__write_note name=todo text="Buy milk"'
        delete = "skillrack call notes__delete_note name=todo"
        picture("list.svg", project, "skillrack list", write, delete)
        for skill in ("commit-message", "review-code", "write-postmortem"):
            shutil.rmtree(project / "skills" / skill)
        add_mistakes(project)
        picture("doctor.svg", project, "skillrack doctor")
