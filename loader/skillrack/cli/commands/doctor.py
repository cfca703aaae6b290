"""`skillrack doctor`."""

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from skillrack.cli import listing, logs, output
from skillrack.cli.options import JsonFlag, Setup
from skillrack.cli.output import Line, Span, plural
from skillrack.cli.status import USAGE_ERROR, CommandError
from skillrack.cli.table import table

if TYPE_CHECKING:
    from skillrack.cli.doctor.run import Report

_SHOWN_IN_TABLES = ("server_start_time", "tool_prompt_share")
# More notes of one kind than this would push the rest off the screen.
_MAX_NOTES = 10


async def command(
    setup: Setup,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    static: Annotated[bool, typer.Option("--static", help="Start no server.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check skills, servers, tools and policy.

    Each problem is shown with its location, its code and how to fix it.
    The exit status is 1 if there is an error.

    Examples:
      skillrack doctor
      skillrack doctor --static --strict --json
    """
    from skillrack.cli.doctor.run import run_checks

    setup.require_sources()
    with logs.without_diagnostics():
        report = await run_checks(setup, static=static)
    if as_json:
        output.out_json([asdict(each) for each in report.diagnostics])
    else:
        blocks = [*_tables(report), *_problems(report), [_summary(report, static)]]
        output.out_lines([line for block in filter(None, blocks) for line in (*block, [])][:-1])
    if report.config_is_unreadable:
        raise CommandError(status=USAGE_ERROR)
    if any(each.severity == "error" or (strict and each.severity == "warning") for each in report.diagnostics):
        raise CommandError


def _tables(report: "Report") -> list[list[Line]]:
    rows: list[list[Span]] = [
        [(each.origin.label, "bold"), f"{each.tools:,}", f"~{each.tokens:,}", f"{each.fraction:.0%}"]
        for each in report.shares
    ]
    width = output.width()
    return [listing.server_table(report.servers, width), table(rows, width, ("SOURCE", "TOOLS", "TOKENS", "SHARE"))]


def _problems(report: "Report") -> list[list[Line]]:
    """The most severe come last, so that they stay visible on a terminal."""
    blocks: list[list[Line]] = []
    notes: Counter[str] = Counter()
    for each in report.diagnostics:
        if each.severity == "info" and each.code not in _SHOWN_IN_TABLES:
            notes[each.code] += 1
            blocks += [logs.diagnostic_lines(each, output.width())] if notes[each.code] <= _MAX_NOTES else []
    for code, count in notes.items():
        if count > _MAX_NOTES:
            blocks.append([[(f"{count - _MAX_NOTES:,} more of [{code}]. Use --json to see all of them.", "dim")]])
    for severity in ("warning", "error"):
        blocks += [
            logs.diagnostic_lines(each, output.width()) for each in report.diagnostics if each.severity == severity
        ]
    return blocks


def _summary(report: "Report", static: bool) -> Line:
    counts: Counter[str] = Counter(each.severity for each in report.diagnostics)
    found = " and ".join(plural(counts[severity], severity) for severity in ("error", "warning") if counts[severity])
    totals: Span = (f"{found}.", "red" if counts["error"] else "yellow") if found else ("No problems.", "green")
    unstarted = " No server was started." if static or report.config_is_unreadable else ""
    return [totals, f" {listing.summarize_tools(report.tools)}.{unstarted}"]
