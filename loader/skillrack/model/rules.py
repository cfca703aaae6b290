"""The syntax of a rule: a pattern of tools that may end in conditions, as in `files__write_file(path=/app/**)`."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from skillrack.support import jsondata
from skillrack.support.text import shorten

ANY_FIELD = "*"
LITERAL_STAR = "[*]"

_SEGMENT = r"[\w$@-]+"
_FIELD = rf"(?:{_SEGMENT}\.)*(?:{_SEGMENT}|\*)"
_FIELD_AND_EQUALS = re.compile(rf"\s*({_FIELD})\s*=(?!=)\s*")
_NEXT_CONDITION = re.compile(rf",(?=\s*{_FIELD}\s*[!~<>]?=)|\Z")
_QUOTED = re.compile(r"""("(?:[^"\\]|\\.)*"|'[^']*')\s*(?=,|\Z)""", re.DOTALL)
_NEEDS_NO_QUOTES = re.compile(r"""[^\s"'=,](?:[^,]*[^\s,])?""")
# A server's id may end in a remark, as in "server:GitHub (work)".
_SERVER_WITH_REMARK = re.compile(r"server:[^(]* \([^=]*\)")
_SCHEME = re.compile(r"[A-Za-z*][A-Za-z0-9+.*-]*://")
_ALTERNATIVES = re.compile(r'\{[^{}",]*,[^{}"]*\}')

# These patterns are matched against a field's name in snake case.
FOLDER_FIELD = re.compile(r"(?:\w+_)?(?:cwd|workdir|dirs?|dirname|director(?:y|ies)|folders?|root)")
FILE_FIELD = re.compile(r"(?:\w+_)?(?:paths?|pathnames?|files?|file_?names?|filepaths?)")
AMBIGUOUS_PATH_FIELD = re.compile(r"source|src|destination|dest|dst|target|output")
"""Names that often hold a path, and sometimes something else, such as a target of `make`."""
_PATH_FIELD = re.compile("|".join(each.pattern for each in (FOLDER_FIELD, FILE_FIELD, AMBIGUOUS_PATH_FIELD)))


class Condition(NamedTuple):
    field: str
    """A name, a dotted path, or `*`."""
    value: str
    """A glob."""

    @property
    def is_url(self) -> bool:
        return _SCHEME.match(self.value) is not None

    @property
    def is_path(self) -> bool:
        return not self.is_url and is_path_field(self.field)


class Rule(NamedTuple):
    text: str
    """As it was written."""
    tools: str
    conditions: tuple[Condition, ...]
    literal: bool = False
    """Whether `~`, `$HOME` and braces stand for themselves, as in a rule that was made from a call's arguments."""


class RuleSyntaxError(ValueError):
    """A malformed rule. The message says how to write it."""


@lru_cache(maxsize=4096)
def parse_rule(text: str, *, literal: bool = False) -> Rule:
    tools, parenthesis, rest = text.partition("(")
    # A server or a tool may have parentheses in the middle of its name, but nobody means "=" or an open one as a name.
    is_name = ")" in rest and not rest.endswith(")") and "=" not in rest
    if not parenthesis or is_name or _SERVER_WITH_REMARK.fullmatch(text):
        return Rule(text, text, ())
    tools = tools.rstrip()
    if not rest.endswith(")"):
        raise RuleSyntaxError(f'Its conditions must end the rule, with a ")": write "{tools}(FIELD=VALUE)".')
    if not tools:
        raise RuleSyntaxError(f'Start it with a tool, or with * for all: "*({shorten(rest)}".')
    conditions = tuple(_conditions(tools, rest[:-1]))
    for condition in () if literal else conditions:
        is_location = condition.is_path or condition.is_url or condition.field.endswith(ANY_FIELD)
        if is_location and (braces := _ALTERNATIVES.search(condition.value)):
            raise RuleSyntaxError(f"A rule has no alternatives such as {shorten(braces[0])}: write one rule for each.")
        if is_location and condition.value.startswith("!"):
            raise RuleSyntaxError('A rule has no "!" for "except": name what may run in auto_approve.')
    return Rule(text, tools, conditions, literal)


def field_name(field: str) -> str:
    """Return the last name of a dotted field, in snake case."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", field.rpartition(".")[2][:100]).lower()


def is_path_field(field: str) -> bool:
    """Whether the field's name says that it holds a path."""
    return _PATH_FIELD.fullmatch(field_name(field)) is not None


def _conditions(tools: str, text: str) -> Iterable[Condition]:
    position = 0
    while position <= len(text):
        start = _FIELD_AND_EQUALS.match(text, position)
        if start is None:
            rest = text[position:].strip()
            value = rest if rest and "=" not in rest else "VALUE"
            raise RuleSyntaxError(f'A condition is FIELD=VALUE: write "{tools}(FIELD={shorten(value)})".')
        if quoted := _QUOTED.match(text, start.end()):
            value = _unquote(quoted[1])
            end = quoted.end()
        else:
            separator = _NEXT_CONDITION.search(text, start.end())
            assert separator
            end = separator.start()
            value = text[start.end() : end].strip()
            if not value or value.endswith(","):
                raise RuleSyntaxError(f'Give "{start[1]}" a value, in double quotes if it is empty or ends in a comma.')
        yield Condition(start[1], value)
        position = end + 1


def _unquote(text: str) -> str:
    try:
        return text[1:-1] if text[0] == "'" else str(json.loads(text))
    except ValueError:
        raise RuleSyntaxError("A value in double quotes is a JSON string: write each backslash twice.") from None


def format_rule(tool: str, conditions: Iterable[Condition]) -> str:
    """The text that `parse_rule` reads back."""
    written = [
        f"{field}={value if value.isprintable() and _NEEDS_NO_QUOTES.fullmatch(value) else jsondata.readable(value)}"
        for field, value in conditions
    ]
    return f"{tool}({', '.join(written)})" if written else tool


def escape_glob(text: str) -> str:
    return text.replace("*", LITERAL_STAR)
