"""docs/reference/diagnostics.md has each code that the source can give, and no other."""

import ast
import re
from functools import cache

from support import REPO

SOURCE = REPO / "loader" / "skillrack"
SNAKE_CASE = re.compile(r"[a-z]+(_[a-z0-9]+)+")
# These speak other programs' formats, with words such as "tool_call", and report no diagnostics.
OTHER_FORMATS = (SOURCE / "hosts", SOURCE / "serve" / "platos")
# Keys of configs and of the command line's JSON that look like codes.
NOT_CODES = {"server_instructions", "tool_filter", "tool_permissions", "tool_timeout_sec"}


@cache
def source_nodes():
    paths = [path for path in SOURCE.rglob("*.py") if not any(map(path.is_relative_to, OTHER_FORMATS))]
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]


def strings(nodes):
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def calls(function_pattern):
    for node in source_nodes():
        if isinstance(node, ast.Call) and re.search(function_pattern, ast.unparse(node.func)):
            yield node


def documented_codes():
    """The codes of diagnostics and those of errors, from the rows that have a cause and a fix."""
    sections = (REPO / "docs/reference/diagnostics.md").read_text(encoding="utf-8").split("\n## Errors of a call\n")
    return [sorted(re.findall(r"^\| `(\w+)` \| \S.* \| \S.* \|$", section, re.MULTILINE)) for section in sections]


def test_the_page_has_each_diagnostic_code_once():
    """A code may travel through any variable or table, so every string that starts like a known code counts as one."""
    documented, _ = documented_codes()
    passed_directly = strings(argument for call in calls("(?i)diagnostic") for argument in call.args)
    prefixes = {code.partition("_")[0] for code in (*documented, *filter(SNAKE_CASE.fullmatch, passed_directly))}
    candidates = filter(SNAKE_CASE.fullmatch, strings(source_nodes()) - NOT_CODES)
    assert documented == sorted(text for text in candidates if text.partition("_")[0] in prefixes)


def test_the_page_has_each_error_code_once():
    _, documented = documented_codes()
    first_arguments = [call.args[0] for call in calls(r"\b(Tool|LoginRequired)Error$") if call.args]
    # A subclass passes its code to the base class.
    for node in source_nodes():
        if isinstance(node, ast.ClassDef) and "ToolError" in map(ast.unparse, node.bases):
            initializers = (each for each in ast.walk(node) if isinstance(each, ast.Call) and each.args)
            first_arguments += [each.args[0] for each in initializers if ast.unparse(each.func) == "super().__init__"]
    assert documented == sorted(strings(first_arguments))
