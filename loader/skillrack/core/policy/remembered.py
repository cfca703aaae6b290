"""An approver's "always" answers, in memory and optionally in a file that several processes share."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from skillrack.core.catalog import server_prefix
from skillrack.core.policy.approval import LOCATION_SEPARATOR
from skillrack.core.policy.approving import approves
from skillrack.core.policy.suggestions import explicit_globs, sensitive_fields
from skillrack.model.call import ApprovalRequest
from skillrack.model.context import user_key
from skillrack.model.rules import Condition, format_rule, parse_rule
from skillrack.model.tool import is_script_runner
from skillrack.support.state_file import StateFile, StateFileError

log = logging.getLogger("skillrack")

ANSWER_FILES: set[str] = set()
"""Every file of answers that this process uses. No wildcard in a rule approves a write to one."""


class _Answer(NamedTuple):
    """One record of the file, whose keys are the names of these fields."""

    rule: str
    """In the syntax of `auto_approve`."""
    fingerprint: str
    user: str | None = None
    tenant: str | None = None
    despite: str | None = None
    """The `ask` rule that the person was shown. An answer does not cover a call that another `ask` rule matches."""

    @classmethod
    def for_request(cls, request: ApprovalRequest, rule: str) -> "_Answer":
        user = user_key(request.context)
        return cls(rule, request.fingerprint, user.user_id, user.tenant, request.rule)

    @property
    def record(self) -> dict[str, str]:
        return {key: value for key, value in self._asdict().items() if value is not None}

    def covers(self, request: ApprovalRequest) -> bool:
        same = _Answer.for_request(request, self.rule)._replace(despite=request.rule or self.despite)
        rule = parse_rule(self.rule, literal=True)
        if same != self or rule.tools != request.tool.name:
            return False
        explicit = {name for name in request.explicit_arguments if request.arguments.get(name)}
        # An answer about one folder must not cover a call that names a second path in a field that was absent then.
        if any(each.field not in explicit for each in rule.conditions) and not is_script_runner(request.tool):
            explicit |= sensitive_fields(request.visible_arguments).keys()
        return approves([rule], request.arguments, request.paths, explicit)


class RememberedAnswers:
    """An approver's "always" answers. Each holds for one user, and for the tool as it was defined and where it ran.

    Args:
        path: A JSON file in which to keep the answers. Without it they last until the process exits. A file that
            cannot be used approves nothing, and is left as it is for its owner to fix.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._file = None if path is None else StateFile(Path(path).expanduser().resolve(), "answers", _parse_answer)
        self._in_memory: list[_Answer] = []
        self._bound: dict[_Answer, _Answer] = {}
        """What `_bind` has made of answers in the file, which still holds if that cannot be written."""
        self._reported: str | None = None
        if self._file:
            ANSWER_FILES.add(str(self._file.path))

    def covers(self, request: ApprovalRequest) -> bool:
        """Return whether an earlier answer approves this call. None does if the call has a destination that is new."""
        if request.destinations:
            return False
        return any(answer.covers(request) for answer in (*self._in_memory, *self._bind(self._stored(), request)))

    def add(self, request: ApprovalRequest, rule: str | None = None) -> Path | None:
        """Remember an "always".

        Args:
            request: The request that the person has answered.
            rule: Which calls it covers, in the syntax of `auto_approve`, such as the `rule` that `suggest_rule`
                gives. By default it covers every call of the tool, with no packages or with those of this call.

        Returns:
            The file in which the answer was saved, or None if it is kept in memory.

        Raises:
            ValueError: The rule is malformed, or is about another tool.
        """
        answer = _Answer.for_request(request, rule or request.tool.name)
        if parse_rule(answer.rule, literal=True).tools != request.tool.name:
            raise ValueError(f'The rule "{rule}" must start with the name of the tool, "{request.tool.name}".')
        answers = [answer]
        if answer.rule == request.tool.name and (globs := explicit_globs(request)):
            answers.append(answer._replace(rule=format_rule(answer.rule, (Condition(*each) for each in globs.items()))))
        if self._file:
            try:
                self._file.add([each.record for each in answers])
                return self._file.path
            except StateFileError as error:
                log.warning("The answer holds only until exit: %s cannot be used: %s.", self._file.path, error)
        self._in_memory += answers
        return None

    def _bind(self, answers: list[_Answer], request: ApprovalRequest) -> list[_Answer]:
        """Bind the answers of 0.2.0, which do not say where their tool ran, to where it runs at their first use."""
        _, separator, location = request.fingerprint.partition(LOCATION_SEPARATOR)
        prefix = request.tool.server and server_prefix(request.tool.server)
        new = {}
        for answer in answers if separator else ():
            if separator not in answer.fingerprint and answer not in self._bound:
                bound = answer._replace(fingerprint=answer.fingerprint + separator + location)
                # All tools of a server run in one place, whereas each script has its own files.
                if answer.rule.startswith(prefix) if prefix else bound.covers(request):
                    new[answer] = bound
        if self._file and new:
            self._bound |= new
            with suppress(StateFileError):
                self._file.add([each.record for each in new.values()], replacing=new.keys())
        return [self._bound.get(answer, answer) for answer in answers]

    def _stored(self) -> list[_Answer]:
        if self._file is None:
            return []
        try:
            answers = self._file.read()
        except StateFileError as error:
            if str(error) != self._reported:
                log.warning("%s approves nothing: %s. Fix the file, or delete it.", self._file.path, error)
            self._reported = str(error)
            return []
        self._reported = None
        return answers


def _parse_answer(number: int, data: Any) -> _Answer:
    try:
        answer = _Answer(**data)
    except TypeError:
        answer = None
    if answer is None or not isinstance(answer.rule, str) or not all(isinstance(each, str | None) for each in answer):
        raise ValueError(f'answer {number} needs "rule" and "fingerprint", and may have "user", "tenant" and "despite"')
    try:
        parse_rule(answer.rule, literal=True)
    except ValueError as error:
        raise ValueError(f"the rule of answer {number} is malformed. {error}") from None
    return answer
