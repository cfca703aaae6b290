"""The narrower rule that an approver can offer beside "always this tool": this script, this command or this folder."""

import re
from collections import deque
from collections.abc import Iterator
from itertools import takewhile
from pathlib import PurePath
from typing import Any, NamedTuple

from skillrack.core.policy.approving import approves
from skillrack.model.call import ApprovalRequest
from skillrack.model.rules import (
    FOLDER_FIELD,
    Condition,
    RuleSyntaxError,
    escape_glob,
    field_name,
    format_rule,
    is_path_field,
    parse_rule,
)
from skillrack.model.tool import is_script_runner
from skillrack.support import jsondata, system
from skillrack.support.jsondata import JsonObject

# Nobody reads a longer rule, and compiling one would hold up every thread.
_MAX_RULE_LENGTH = 10_000
_MAX_FIELD_LENGTH = 500

# These patterns are matched against a field's name in snake case.
_COMMAND = re.compile(r"(?:\w+_)?(?:command|cmd)")
_COMMAND_ARGUMENTS = re.compile(r"args|argv|arguments|env")
_REPOSITORY = re.compile(r"repo(?:sitory)?_(?:path|dir|root)")
# A value that is a path, whatever its field is called.
_LOOKS_LIKE_PATH = re.compile(r"(?:/|\\\\|(?:~|\.\.|[A-Za-z]:)[/\\])[\w.@~/\\-]{1,4096}")
_ROOT = re.compile(r"(?:[A-Za-z]:)?/*")


class Suggestion(NamedTuple):
    """A narrower "always" than the whole tool.

    Attributes:
        subject: "script", "command" or "folder", to complete "always this ...".
        rule: The rule, for `RememberedAnswers.add`.
    """

    subject: str
    rule: str


def suggest_rule(request: ApprovalRequest) -> Suggestion | None:
    """Return a rule for calls like this one, or None if the call has no script, command or path to narrow it by."""
    arguments = request.visible_arguments
    fields = sensitive_fields(arguments)
    if is_script_runner(request.tool):
        subject = "script"
        globs = {name: _exactly([arguments.get(name)]) for name in ("skill", "path")}
    elif any(_COMMAND.fullmatch(field_name(field)) for field in fields):
        subject = "command"
        globs = {field: _exactly(values) for field, values in fields.items()}
    elif any(map(is_path_field, fields)):
        subject = "folder"
        in_repository = any(_REPOSITORY.fullmatch(field_name(field)) for field in fields)
        is_local = request.paths.working_folder is not None
        globs = {field: _folder_glob(field, values, in_repository, is_local) for field, values in fields.items()}
    else:
        return None
    globs |= explicit_globs(request)
    rule = format_rule(request.tool.name, (Condition(*each) for each in globs.items()))
    if len(rule) > _MAX_RULE_LENGTH:
        return None
    try:
        covers_call = approves([parse_rule(rule, literal=True)], request.arguments, request.paths, globs.keys())
    except RuleSyntaxError:
        return None
    return Suggestion(subject, rule) if covers_call else None


def explicit_globs(request: ApprovalRequest) -> dict[str, str]:
    """Return a glob for each value of the call that a rule covers only by naming it."""
    arguments = request.visible_arguments
    return {name: _exactly([arguments[name]]) for name in sorted(request.explicit_arguments) if arguments.get(name)}


def sensitive_fields(arguments: JsonObject) -> dict[str, list[Any]]:
    """Return the values of each field, at any depth, that is a path or a part of a command."""
    found: dict[str, list[Any]] = {}
    waiting = deque([("", arguments, False)])
    while waiting:
        prefix, fields, has_command = waiting.popleft()
        has_command |= any(_COMMAND.fullmatch(field_name(key)) for key, value in fields.items() if value)
        for key, value in fields.items():
            if not value or isinstance(value, int):
                continue
            name = field_name(key)
            items = [*_items(value)]
            objects = [item for item in items if isinstance(item, dict)]
            if (
                _COMMAND.fullmatch(name)
                or (has_command and _COMMAND_ARGUMENTS.fullmatch(name))
                or (is_path_field(key) and len(objects) < len(items))
                or any(map(_looks_like_path, items))
                or _has_paths_as_keys(objects)
                # Each field below would repeat this name.
                or len(prefix + key) > _MAX_FIELD_LENGTH
            ):
                found.setdefault(prefix + key, []).append(value)
            else:
                below = f"{prefix}{key}."
                waiting += [(below, each, has_command) for each in objects]
    return found


def _items(value: Any) -> Iterator[Any]:
    """Yield the items of a list and of the lists in it, or else the value itself."""
    if isinstance(value, list):
        for item in value:
            yield from _items(item)
    else:
        yield value


def _looks_like_path(value: Any) -> bool:
    return isinstance(value, str) and _LOOKS_LIKE_PATH.fullmatch(value) is not None


def _has_paths_as_keys(objects: list[JsonObject]) -> bool:
    return any("/" in key or "." in key for each in objects for key in each)


def _exactly(values: list[Any]) -> str:
    """Return a glob for the first value alone. If the others differ, the rule will not cover the call."""
    return escape_glob(values[0]) if isinstance(values[0], str) else jsondata.compact(values[0])


def _folder_glob(field: str, values: list[Any], in_repository: bool, is_local: bool) -> str:
    paths = [path for value in values for path in (value if isinstance(value, list) else [value])]
    name = field_name(field)
    is_file = is_path_field(field) and not (_REPOSITORY.fullmatch(name) or FOLDER_FIELD.fullmatch(name))
    if not is_file or not all(isinstance(path, str) for path in paths):
        return _exactly(values)
    if in_repository and not any(PurePath(path).anchor for path in paths):
        return "**"
    paths = [system.with_slashes(path) if is_local else path for path in paths]
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    folder = "".join(f"{names[0]}/" for names in takewhile(lambda names: len(set(names)) == 1, levels))
    # At the root or without a folder, "**" would match every path.
    return escape_glob(folder) + ("*" if _ROOT.fullmatch(folder) else "**")
