"""An approver that asks on the terminal."""

import json
import os
import sys
import threading

from skillrack.types.call import ApprovalRequest
from skillrack.types.text import printable

_one_at_a_time = threading.Lock()
_always: set[tuple[str, str | None]] = set()


def ask_in_terminal(request: ApprovalRequest) -> bool:
    """Show the call and ask: yes, no, or always. Always holds for this tool as now defined, user and process."""
    tool = request.tool
    key = request.fingerprint, request.context.user_id
    with _one_at_a_time:
        if key in _always:
            return True
        arguments = json.dumps(request.arguments, indent=2, ensure_ascii=False)
        print(printable(f"\n{request.reason}\n{tool.name} {arguments}"), file=sys.stderr)
        answer = None
        while answer not in ("", "n", "no", "y", "yes", "a", "always"):
            print("Run it? [y]es, [n]o, [a]lways: ", end="", file=sys.stderr, flush=True)
            answer = _read_line().strip().lower()
        if answer.startswith("a"):
            _always.add(key)
        return answer.startswith(("y", "a"))


def _read_line() -> str:
    if sys.stdin is None:
        return ""
    if sys.stdin.isatty():
        # Not through sys.stdin: a thread that holds its lock at Ctrl-C makes the interpreter abort on exit.
        return os.read(sys.stdin.fileno(), 1024).decode(errors="replace")
    try:
        return input()
    except EOFError:
        return ""
