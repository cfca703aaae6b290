"""Prints each command's help as Markdown. `make docs` includes the output in cli.md."""

import os
import subprocess
import sys

from skillrack.cli.app import COMMANDS

for words in [[], *([name] for name in COMMANDS)]:
    command = ["skillrack", *words]
    env = os.environ | {"COLUMNS": "80"}
    text = subprocess.check_output([sys.executable, "-m", *command, "--help"], env=env, text=True)
    print(f"## {' '.join(command)}\n\n```text\n{text}```\n")
