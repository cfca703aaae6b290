"""`skillrack doctor`."""

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from skillrack.cli import listing, logs, output
from skillrack.cli.options import Json, Setup
from skillrack.cli.output import Line, Span, plural
from skillrack.cli.status import MISUSED, Failure
from skillrack.cli.table import table

if TYPE_CHECKING:
    from skillrack.cli.doctor.examination import Findings

_IN_TABLES = ("server_start_time", "tool_prompt_share")
# Beyond this many, notes of one kind only push the errors off the screen.
_MOST_NOTES = 10


async def command(
    setup: Setup,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    static: Annotated[bool, typer.Option("--static", help="Start no server.")] = False,
    as_json: Json = False,
) -> None:
    """Check skills, servers, tools and policy.

    Each finding has a place, a code and a cure. The exit status is 1 if there is an error.

    Examples:
      skillrack doctor
      skillrack doctor --static --strict --json
    """
    from skillrack.cli.doctor.examination import examine

    setup.require_something()
    with logs.without_diagnostics():
        findings = await examine(setup, static=static)
    if as_json:
        output.out_json([asdict(each) for each in findings.diagnostics])
    else:
        blocks = [*_tables(findings), *_problems(findings), [_verdict(findings, static)]]
        output.out_lines([line for block in filter(None, blocks) for line in (*block, [])][:-1])
    if findings.config_is_unreadable:
        raise Failure(status=MISUSED)
    if any(each.severity == "error" or (strict and each.severity == "warning") for each in findings.diagnostics):
        raise Failure


def _tables(findings: "Findings") -> list[list[Line]]:
    rows: list[list[Span]] = [
        [(each.source.label, "bold"), f"{each.tools:,}", f"~{each.tokens:,}", f"{each.fraction:.0%}"]
        for each in findings.shares
    ]
    width = output.width()
    return [listing.server_table(findings.servers, width), table(rows, width, ("SOURCE", "TOOLS", "TOKENS", "SHARE"))]


def _problems(findings: "Findings") -> list[list[Line]]:
    """The worst come last, where a terminal leaves them in sight."""
    blocks: list[list[Line]] = []
    notes: Counter[str] = Counter()
    for each in findings.diagnostics:
        if each.severity == "info" and each.code not in _IN_TABLES:
            notes[each.code] += 1
            blocks += [logs.lines(each, output.width())] if notes[each.code] <= _MOST_NOTES else []
    for code, count in notes.items():
        if count > _MOST_NOTES:
            blocks.append([[(f"{count - _MOST_NOTES:,} more of [{code}]. --json has them all.", "dim")]])
    for severity in ("warning", "error"):
        blocks += [logs.lines(each, output.width()) for each in findings.diagnostics if each.severity == severity]
    return blocks


def _verdict(findings: "Findings", static: bool) -> Line:
    counts: Counter[str] = Counter(each.severity for each in findings.diagnostics)
    found = " and ".join(plural(counts[severity], severity) for severity in ("error", "warning") if counts[severity])
    verdict: Span = (f"{found}.", "red" if counts["error"] else "yellow") if found else ("No problems.", "green")
    unstarted = " No server was started." if static or findings.config_is_unreadable else ""
    return [verdict, f" {listing.census(findings.tools)}.{unstarted}"]
