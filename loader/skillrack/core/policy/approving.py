"""Rules of `auto_approve`, and of remembered answers. They err against matching.

A rule approves a call if, for each of its conditions, the glob matches every spelling of every value of the field.
"""

import os
import re
from collections.abc import Callable, Iterable, Set
from functools import lru_cache
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

from skillrack.core.policy import globs, paths, urls
from skillrack.core.schema.deadline import CheckTime
from skillrack.model.call import PathContext
from skillrack.model.rules import AMBIGUOUS_PATH_FIELD, Condition, Rule, escape_glob, field_name
from skillrack.support import system
from skillrack.support.files import is_inside
from skillrack.support.jsondata import JsonObject

# No wildcard matches a control character. So whatever a rule must spell out is replaced by one, in values and globs.
_PARENT = "\x00"
_LEADING_DOT = "\x01"
# This prefix marks the normalized form of a value, which must match the normalized glob: "./**" is not "**".
_NORMALIZED = "\x02"
_MARKS = re.compile(f"[{_PARENT}{_LEADING_DOT}{_NORMALIZED}{urls.USER_SEPARATOR}]")
_CONTROL_CHARACTERS = r"\x00-\x08\x0a-\x1f\x85\u2028\u2029"
_SHELL_OPERATORS = ";&|`$()<>"
_NOT_IN_URLS = "|`<>"

# Some tools take spaces and quotes off the start of a path.
_DOTTED_NAME = re.compile(r"""(?:\A[\s"']*|(?<=[/\\]))\.[^/\\]*""")
_FILE_URL = "file://"


def approves(
    rules: Iterable[Rule],
    arguments: JsonObject,
    context: PathContext,
    explicit: Set[str] = frozenset(),
    check_time: CheckTime = lambda: None,
) -> bool:
    """Whether one of `rules` approves the call. Only a rule that names all of the fields in `explicit` can."""

    def holds(condition: Condition, literal: bool) -> bool:
        found = _given(arguments, tuple(condition.field.split(".")))
        return bool(found) and all(matches(condition, each, literal) for each in found)

    def matches(condition: Condition, value: Any, literal: bool) -> bool:
        check_time()
        if isinstance(value, str):
            return _matches_text(condition, value, context, literal)
        if (as_json := globs.json_form(condition.value)) and as_json == globs.json_text(value):
            return True
        if isinstance(value, list):
            return bool(value) and all(matches(condition, item, literal) for item in value)
        return isinstance(value, int | float) and _matches_text(condition, globs.json_text(value), context, literal)

    return any(
        explicit <= {condition.field for condition in rule.conditions}
        and all(holds(condition, rule.literal) for condition in rule.conditions)
        for rule in rules
    )


def _given(value: Any, path: tuple[str, ...]) -> list[Any]:
    """Return the values at `path` in any spelling, or none unless every item on the way has the field."""
    if isinstance(value, dict) and path[0] in value:
        name = path[0].casefold()
        children = [child for key, child in value.items() if key.partition(".")[0].casefold() == name]
        path = path[1:]
        if not path:
            return children
    elif isinstance(value, list):
        children = value
    else:
        return []
    found = [_given(child, path) for child in children]
    return [each for group in found for each in group] if all(found) else []


def _matches_text(condition: Condition, text: str, context: PathContext, literal: bool) -> bool:
    glob = condition.value
    if len(text) > globs.MAX_VALUE_LENGTH or _MARKS.search(text):
        return False
    if glob.startswith(_FILE_URL) and text.startswith(_FILE_URL) and not re.search(r"[?#\t]|\$\(", text):
        return _matches_path(unquote(glob[len(_FILE_URL) :]), unquote(text[len(_FILE_URL) :]), "", context)
    if condition.is_url:
        glob = urls.canonical_glob(glob, lenient=False)
        spellings = [] if "$(" in text or glob.startswith(_FILE_URL) else urls.exact_spellings(text)
        # `/**` covers no folder itself, but it should cover a site's first page. An empty fragment changes no URL.
        spellings += [f"{each}#" for each in spellings if each.endswith("/")]
        return any(_matches(glob, each, _NOT_IN_URLS, _mark_parents) for each in spellings)
    if not condition.is_path:
        return _matches(glob, text, _SHELL_OPERATORS, _mark_parents)
    may_be_command = AMBIGUOUS_PATH_FIELD.fullmatch(field_name(condition.field)) and "/" not in glob
    excluded = _SHELL_OPERATORS if may_be_command else ""
    return any(
        _matches_path(each, text, excluded, context) for each in {glob, glob if literal else paths.expand_home(glob)}
    )


def _matches_path(glob: str, path: str, excluded: str, context: PathContext) -> bool:
    """Whether the glob covers both `path` and the file that it leads to, and spells out any of the registry's own."""
    # Where the tool runs on another machine, a backslash may be part of a name.
    if context.working_folder is not None:
        glob, path = system.with_slashes(glob), system.with_slashes(path)
    if len(path) > paths.MAX_PATH_LENGTH or not _matches(glob, path, excluded, _mark_dots):
        return False
    if system.misleading_parts(path) > system.misleading_parts(glob):
        return False
    # Some tools take spaces and quotes off a path.
    return all(
        _matches_target(glob, each, real, excluded, context)
        for each in {path, path.strip().strip("\"'")}
        for real in paths.resolve(each, context) or [each]
    )


def _matches_target(glob: str, path: str, real: str, excluded: str, context: PathContext) -> bool:
    folder = real_folder = paths.fixed_part(glob)
    if context.working_folder is not None:
        real_folder = paths.resolve_rule_folder(folder, context.working_folder)
        spellings = [system.with_slashes(real)]
        if is_inside(real, real_folder):
            spellings.append(folder + "/".join(PurePath(real).relative_to(real_folder).parts))
        # A path that is what it says has been tested already, as sent.
        is_direct = real == os.path.normpath(paths.absolute(path, context.working_folder))
        if not is_direct and not any(_matches(glob, each, excluded, _mark_dots) for each in spellings):
            return False
    if "*" not in glob or real == real_folder:
        return True
    own_files = {own for each in {path, real} for own in paths.own_files_at(each, context)}
    names = glob.split("/")
    return all(os.path.basename(own) in names or is_inside(real_folder, own) for own in own_files)


def _matches(glob: str, text: str, excluded: str, mark: Callable[[str], str]) -> bool:
    """Whether the glob matches `text`, both as it is and normalized. No wildcard matches one of `excluded`."""
    marked = mark(text)
    # A tool that decodes or folds the text must not find a ".." or a hidden name in it that the rule did not see.
    if len(_MARKS.findall(mark(paths.fold(unquote(unquote(text)))))) > len(_MARKS.findall(marked)):
        return False
    test = _compile(glob, excluded, mark)
    normalized = paths.normalize(text)
    return test(marked) and (normalized == text or test(_NORMALIZED + mark(normalized)))


@lru_cache(maxsize=10_000)
def _compile(glob: str, excluded: str, mark: Callable[[str], str]) -> Callable[[str], bool]:
    forms = [mark(glob), _NORMALIZED + mark(paths.normalize(glob))]
    if as_json := globs.json_form(glob):
        forms.append(mark(escape_glob(as_json)))
    banned = _CONTROL_CHARACTERS + excluded
    return globs.compile_globs(forms, star=rf"[^/\\{banned}]*", double_star=f"[^{banned}]*", contents=f"/[^{banned}]*")


def _mark_parents(text: str) -> str:
    return text.replace("..", _PARENT)


def _mark_dots(path: str) -> str:
    """Mark each `..`, and the dot at the start of any other name but `.`."""

    def mark(name: re.Match[str]) -> str:
        return {".": ".", "..": _PARENT}.get(name[0]) or name[0].replace(".", _LEADING_DOT, 1)

    return _DOTTED_NAME.sub(mark, path)
