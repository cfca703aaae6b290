"""docs/diagnostics.md has each code that the source can give, and no other."""

import ast
import re

from support import REPO

SOURCE = REPO / "loader" / "skillrack"
# What is called with a code.
DIAGNOSTICS = ("DiagnosticError", "Diagnostic", "diagnostic", "finding", "warn")
CODE = re.compile(r"(skills?|spec|config|server|watch|tool|tests|policy)_[a-z0-9_]+")


def texts(node):
    return {each.value for each in ast.walk(node) if isinstance(each, ast.Constant) and isinstance(each.value, str)}


def codes_in_source():
    diagnostics, errors = set(), set()
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Assign) and re.search(r"\bcode\b", ast.unparse(node.targets[0]), re.IGNORECASE):
                diagnostics |= set(filter(CODE.fullmatch, texts(node.value)))
            elif isinstance(node, ast.Tuple) and len(node.elts) == 2 and any(" " in t for t in texts(node.elts[1])):
                # A code and its message.
                diagnostics |= set(filter(CODE.fullmatch, texts(node.elts[0])))
            elif isinstance(node, ast.Call):
                called = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
                given = [each.value for each in node.args[:3] if isinstance(each, ast.Constant)]
                words = {each for each in given if re.fullmatch(r"[a-z0-9_]+", str(each))} - {
                    "error",
                    "warning",
                    "info",
                }
                if called in DIAGNOSTICS:
                    diagnostics |= words
                elif called == "ToolError" or (called == "__init__" and words & {"approval_required"}):
                    errors |= words
    return diagnostics, errors


def test_the_page_has_every_code_once_with_a_cause_and_a_fix():
    parts = (REPO / "docs/diagnostics.md").read_text(encoding="utf-8").split("\n## Errors of a call\n")
    for part, codes in zip(parts, codes_in_source(), strict=True):
        assert sorted(re.findall(r"^\| `(\w+)` \| \S.* \| \S.* \|$", part, re.MULTILINE)) == sorted(codes)
