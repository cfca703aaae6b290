"""An approver that asks on the terminal."""

import json
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from skillrack.core.policy.approval import display_name
from skillrack.core.policy.remembered import RememberedAnswers
from skillrack.core.policy.suggestions import suggest_rule
from skillrack.model.call import ApprovalRequest
from skillrack.support import system
from skillrack.support.errors import ToolError
from skillrack.support.text import printable

# A terminal in canonical mode holds no longer line.
_MAX_LINE_BYTES = 4096

_one_at_a_time = threading.Lock()


class TerminalApprover:
    """An approver that shows each call on stderr, and reads the answer from stdin.

    The answers are yes, no, always for this tool and, where the call has such an argument, always for this folder,
    script or command. Any other answer is a refusal, whose words the model reads. An "always" holds for one user, and
    for the tool as it is defined now and where it runs now. It never covers a destination that is new.

    Args:
        remember: A JSON file in which to keep the "always" answers. Without it they last until the process exits.
            Keep it where no agent can write.
    """

    def __init__(self, remember: str | os.PathLike[str] | None = None) -> None:
        self._answers = RememberedAnswers(remember)

    def __call__(self, request: ApprovalRequest) -> bool:
        """Return whether the call may run. Raises ToolError with the person's words, if they give a reason."""
        if self._answers.covers(request):
            return True
        with _one_at_a_time:
            # The answer to a call that was ahead of this one may cover it.
            return self._answers.covers(request) or self._ask(request)

    def _ask(self, request: ApprovalRequest) -> bool:
        lines = ["", *(f"New destination: {display_name(each)}" for each in request.destinations)]
        lines += [request.reason, request.tool.name, *_format_fields(request.arguments, "  ")]
        if request.destinations:
            lines.append('A yes allows them for this conversation. After an "always", other destinations still ask.')
        choices = "[y]es, [n]o, [a]lways this tool"
        always = dict.fromkeys(("a", "always"), request.tool.name)
        if suggestion := suggest_rule(request):
            subject = suggestion.subject
            choices += f", always this [{subject[0]}]{subject[1:]}"
            always |= dict.fromkeys((subject[0], subject), suggestion.rule)
            lines.append(f"This {subject} means {suggestion.rule}")
        lines.append(f"Run it? {choices}, or say why not: ")
        words = ask_line("\n".join(lines))
        answer = words.lower()
        if answer in always:
            if path := self._answers.add(request, always[answer]):
                print(printable(f"Saved in {path}"), file=sys.stderr)
            return True
        if answer in ("", "n", "no", "y", "yes"):
            return answer.startswith("y")
        # The words may ask for another attempt, so no hint tells the model not to retry.
        raise ToolError("denied", f"{request.tool.name} was not run. The user said: {words}")


ask_in_terminal = TerminalApprover()
"""A TerminalApprover whose "always" answers last until the process exits."""


def _format_fields(value: dict[str, Any] | list[Any], indent: str) -> Iterator[str]:
    """Text of several lines is shown as such, each after a bar, so that it cannot pass for another field."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        label = f"{indent}{json.dumps(key, ensure_ascii=False)}:" if isinstance(key, str) else f"{indent}-"
        if isinstance(item, str) and "\n" in item:
            yield label
            yield from (f"{indent}  | {line}" for line in item.split("\n"))
        elif item and isinstance(item, dict | list):
            yield label
            yield from _format_fields(item, indent + "  ")
        else:
            yield f"{label} {json.dumps(item, ensure_ascii=False)}"


def ask_line(question: str) -> str:
    """Show `question` on stderr, and return the next line of stdin, or "" at its end."""
    is_terminal = sys.stdin is not None and system.is_terminal(sys.stdin)
    if is_terminal:
        # What a person typed before they saw the question is no answer to it.
        system.discard_typed_input(sys.stdin.fileno())
    print(printable(question), end="", file=sys.stderr, flush=True)
    if is_terminal:
        # A thread that holds the lock of sys.stdin at Ctrl-C would make the interpreter abort on exit.
        # Unlike `os.read`, a raw file gives UTF-8 on a Windows console too.
        with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as keyboard:
            return keyboard.read(_MAX_LINE_BYTES).decode(errors="replace").strip()
    return sys.stdin.readline().strip() if sys.stdin else ""
