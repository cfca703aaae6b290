"""The few commands that nobody means. The sandbox is the guard; this only stops them before they ruin its workspace."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise

_SHELLS = ("sh", "bash", "dash", "zsh")
_PREFIXES = ("sudo", "env", "exec", "nohup", "then", "do")
_NEVER = re.compile(r"mkfs(\.\w+)?|shutdown|reboot|halt|poweroff")
_EVERYTHING = ("/", "/*", "~", "~/", "$HOME", "$HOME/")
_DISK = r"/dev/(?:[shv]d[a-z]|nvme|mmcblk)"
_IN_A_SCRIPT = re.compile(rf">[ \t]*+{_DISK}|:\(\) ?\{{ ?: ?\| ?: ?&")


def is_denied(argv: Sequence[str]) -> bool:
    program, *arguments = argv
    if os.path.basename(program) not in _SHELLS:
        return _is_ruinous_command(argv)
    scripts = [script for flag, script in pairwise(arguments) if re.fullmatch(r"-\w*c", flag)]
    return any(map(_is_ruinous_script, scripts))


def _is_ruinous_script(script: str) -> bool:
    commands = ([word.strip("\"'") for word in line.split()] for line in re.split(r"[;&|()`\n]+", script))
    return bool(_IN_A_SCRIPT.search(script)) or any(map(_is_ruinous_command, commands))


def _is_ruinous_command(words: Sequence[str]) -> bool:
    program = next((os.path.basename(word) for word in words if word not in _PREFIXES), "")
    if program in ("rm", "chmod", "chown"):
        return any(word in _EVERYTHING for word in words)
    if program == "dd":
        return any(re.match(f"of={_DISK}", word) for word in words)
    return bool(_NEVER.fullmatch(program))
