"""An approver's "always" answers, in memory and optionally in a file that several processes share."""

import json
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

from skillrack.policy.rules import approving_rules
from skillrack.policy.suggestions import sensitive_fields
from skillrack.runtime.files import read_bounded, write_private
from skillrack.types import limits
from skillrack.types.call import ApprovalRequest
from skillrack.types.rules import parse_rule

log = logging.getLogger("skillrack")

FORMAT_VERSION = 1
_LOCK_SECONDS = 10


class Answer(NamedTuple):
    rule: str
    """In the syntax of `auto_approve`."""
    fingerprint: str
    user: str | None = None
    tenant: str | None = None
    despite: str | None = None
    """The `ask` rule that the person was shown. An answer does not cover a call that another `ask` rule matches."""

    @classmethod
    def to(cls, request: ApprovalRequest, rule: str) -> "Answer":
        user = request.context.user_id
        return cls(rule, request.fingerprint, None if user is None else str(user), request.context.tenant, request.rule)

    def covers(self, request: ApprovalRequest) -> bool:
        same = Answer.to(request, self.rule)._replace(despite=request.rule or self.despite)
        rule = parse_rule(self.rule)
        if same != self or rule.tools != request.tool.name:
            return False
        # An answer about one folder must not cover a call that names a second path in a field that was absent then.
        explicit = request.explicit_arguments | (
            sensitive_fields(request.visible_arguments) if rule.conditions else set()
        )
        return approving_rules((rule,)).approve(request.arguments, explicit)


class RememberedAnswers:
    """A file that cannot be used approves nothing, and is left as it is for its owner to fix."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._path = None if path is None else Path(path).expanduser().resolve()
        self._in_memory: list[Answer] = []

    def cover(self, request: ApprovalRequest) -> bool:
        answers = list(self._in_memory)
        if self._path:
            try:
                answers += _read(self._path)
            except (OSError, ValueError) as error:
                log.warning("%s approves nothing: %s. Fix the file, or delete it.", self._path, _reason(error))
        return any(answer.covers(request) for answer in answers)

    def add(self, answer: Answer) -> None:
        if self._path:
            try:
                _append(self._path, answer)
                return
            except (OSError, ValueError) as error:
                log.warning("The answer holds only until exit: %s cannot be used: %s.", self._path, _reason(error))
        self._in_memory.append(answer)


def _reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).rstrip(".")


def _read(path: Path) -> list[Answer]:
    try:
        raw, status = read_bounded(path, limits.CONFIG_BYTES)
    except FileNotFoundError:
        return []
    if os.name == "posix" and (status.st_mode & 0o002 or status.st_uid != os.geteuid()):
        raise ValueError("another user can write to it")
    try:
        data = json.loads(raw) if raw.strip() else {"version": FORMAT_VERSION, "answers": []}
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    match data:
        case {"version": int(version), "answers": list(answers)} if version == FORMAT_VERSION:
            return [_parse_answer(number, answer) for number, answer in enumerate(answers, 1)]
    raise ValueError(f'it is not of the form {{"version": {FORMAT_VERSION}, "answers": [...]}}')


def _parse_answer(number: int, data: Any) -> Answer:
    try:
        answer = Answer(**data)
    except TypeError:
        answer = None
    if answer is None or not isinstance(answer.rule, str) or not all(isinstance(each, str | None) for each in answer):
        raise ValueError(f'answer {number} needs "rule" and "fingerprint", and may have "user", "tenant" and "despite"')
    try:
        parse_rule(answer.rule)
    except ValueError as error:
        raise ValueError(f"the rule of answer {number} is malformed. {error}") from None
    return answer


def _append(path: Path, answer: Answer) -> None:
    from filelock import FileLock

    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(f"{path}.lock", timeout=_LOCK_SECONDS, mode=0o600):
        answers = dict.fromkeys([*_read(path), answer])
        written = [{key: value for key, value in each._asdict().items() if value is not None} for each in answers]
        write_private(
            path, json.dumps({"version": FORMAT_VERSION, "answers": written}, indent=2, ensure_ascii=False) + "\n"
        )
