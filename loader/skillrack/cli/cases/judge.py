"""Running one case, and saying how its result differs from what it expects."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import unified_diff
from itertools import islice
from typing import Any

from skillrack.cli.cases.case import Case
from skillrack.types import jsondata
from skillrack.types.result import Result
from skillrack.types.text import shorten
from skillrack.view import View

_SHOWN_LINES = 40
_SHOWN_CHARACTERS = 300
# Comparing takes time by the square of the length, and only the start of a diff is shown.
_COMPARED_LINES = 300
_CONTEXT_LINES = 3


@dataclass(frozen=True)
class Outcome:
    case: Case
    duration: float
    ran: bool
    """The checkpoint let the call through, so `duration` is the tool's."""
    faults: list[str]
    """The lines of an explanation. Empty means that the case passed."""


async def run(view: View, case: Case) -> Outcome:
    caller = view.view(context=case.context, invoker=case.invoker, approve=(lambda _: True) if case.approve else None)
    result = await caller.call(case.tool, case.arguments, timeout=case.timeout)
    faults = [shorten(line, _SHOWN_CHARACTERS) for line in _faults(case.expect, result)]
    return Outcome(case, result.duration, result.decision in ("allowed", "approved"), faults)


def _faults(expect: dict[str, Any], result: Result) -> Iterator[str]:
    code, wanted = result.error.code if result.error else None, expect.get("error")
    if code != wanted:
        expected, got = (f"the error {each}" if each else "success" for each in (wanted, code))
        yield f"Expected {expected}, and got {got}:"
        if result.error and code == "approval_required":
            yield from (f"  {result.error.message}", "  To let it run, add approve: true to the case.")
        else:
            yield from _quoted(result.text)
        return
    text = result.text.replace("\r\n", "\n")
    if "text" in expect and text.strip() != expect["text"].strip():
        yield "The text differs:"
        yield from _diff(expect["text"].strip(), text.strip())
    if lacking := [part for part in expect.get("contains", ()) if part.rstrip("\n") not in text]:
        yield f"The text lacks {', '.join(map(jsondata.readable, lacking))}:"
        yield from _quoted(text)
    for key in ("data", "includes"):
        if key in expect:
            yield from _data_faults(expect[key], result, whole=key == "data")


def _data_faults(expected: Any, result: Result, *, whole: bool) -> Iterator[str]:
    try:
        got = result.error.details if result.error else result.structured
        got = jsondata.copy(json.loads(result.text) if got is None else got)
    except (ValueError, RecursionError):
        yield "The result has no data, and its text is not JSON:"
        yield from _quoted(result.text)
        return
    got = got if whole else _trimmed(got, expected)
    if not _same(expected, got):
        yield "The data differs:"
        yield from _diff(*(json.dumps(each, indent=2, sort_keys=True, ensure_ascii=False) for each in (expected, got)))


def _trimmed(got: Any, expected: Any) -> Any:
    """Without the keys that `expected` does not speak of, at any depth."""
    if isinstance(got, dict) and isinstance(expected, dict):
        return {key: _trimmed(value, expected[key]) for key, value in got.items() if key in expected}
    if isinstance(got, list) and isinstance(expected, list):
        return [*map(_trimmed, got, expected), *got[len(expected) :]]
    return got


def _same(one: Any, other: Any) -> bool:
    """Like ==, but true is not 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(value, other[key]) for key, value in one.items())
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def _diff(expected: str, got: str) -> Iterator[str]:
    old, new = expected.split("\n"), got.split("\n")
    first = next((n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
    window = slice(start := max(first - _CONTEXT_LINES, 0), start + _COMPARED_LINES)
    lines = unified_diff(old[window], new[window], "expected", "got", n=_CONTEXT_LINES, lineterm="")
    return _at_most(line for line in lines if not line.startswith("@@"))


def _quoted(text: str) -> Iterator[str]:
    return _at_most(f"  {line}" for line in text.splitlines() or ["(no text)"])


def _at_most(lines: Iterator[str]) -> Iterator[str]:
    yield from islice(lines, _SHOWN_LINES)
    if next(lines, None) is not None:
        yield "  …"
