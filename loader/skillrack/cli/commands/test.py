"""`skillrack test`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from skillrack.cli import internals, logs, output
from skillrack.cli.options import TESTS, Json, Setup
from skillrack.cli.status import MISUSED, Failure, Misuse
from skillrack.model.diagnostic import Diagnostic, Problem

if TYPE_CHECKING:
    from skillrack.cli.cases.case import Case


async def command(
    setup: Setup,
    files: Annotated[
        list[str] | None, typer.Argument(metavar="FILE", help=f"Files of cases. Default: ./{TESTS}")
    ] = None,
    only: Annotated[
        str, typer.Option("--only", "-k", metavar="TEXT", help="Run the cases with TEXT in their name or tool.")
    ] = "",
    coverage: Annotated[bool, typer.Option("--coverage", help="List the tools that no case calls.")] = False,
    junit: Annotated[str | None, typer.Option("--junit", metavar="FILE", help="Write JUnit XML there.")] = None,
    as_json: Json = False,
) -> None:
    """Run test cases through the checkpoint.

    The calls are real, and run in order. One that needs approval runs only if its case says approve: true.

    Examples:
      skillrack test
      skillrack test --coverage --junit report.xml
    """
    from skillrack.cli.cases import judge, report

    cases = [case for file in files or [TESTS] for case in _load(file)]
    chosen = [case for case in cases if any(only.casefold() in text.casefold() for text in (case.name, case.tool))]
    if not chosen:
        raise Misuse(f"--only {only}: no case has that in its name or tool.")
    setup.require_something()
    outcomes = []
    async with setup.open() as (_, view):
        for case in chosen:
            outcomes.append(await judge.run(view, case))
            if not as_json:
                output.out_lines(report.lines(outcomes[-1]))
        called = {case.tool for case in cases}
        uncalled = [entry.name for entry in internals.permitted(view) if entry.name not in called] if coverage else None
    if as_json:
        output.out_json(report.data(outcomes, uncalled))
    else:
        output.out_lines(report.summary(outcomes, uncalled, output.width()))
    if junit:
        _write(Path(junit), report.junit(outcomes))
    if any(outcome.faults for outcome in outcomes):
        raise Failure


def _load(file: str) -> list["Case"]:
    from skillrack.cli.cases.case import load

    try:
        return load(file)
    except Problem as problem:
        logs.tell(Diagnostic("error", problem.code, file, problem.message, problem.hint, problem.line))
        raise Failure(status=MISUSED) from None


def _write(path: Path, report: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(report)
    except OSError as error:
        raise Misuse(f"--junit {path} cannot be written: {error.strerror}.", "Name another file.") from None
