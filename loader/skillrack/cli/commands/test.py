"""`skillrack test`."""

from pathlib import Path
from typing import Annotated

import typer

from skillrack.cli import logs, lookup, output
from skillrack.cli.cases import report, runner
from skillrack.cli.cases.case import Case, load
from skillrack.cli.help import argument, option
from skillrack.cli.options import TESTS, JsonFlag, Setup, Texts
from skillrack.support.errors import ConfigError, Diagnostic, DiagnosticError
from skillrack.support.text import did_you_mean, shorten
from skillrack.view import View, scope_of


async def run_cases(
    setup: Setup,
    files: Annotated[Texts, argument("FILE...", f"Files of cases. Default: ./{TESTS}.")] = None,
    only: Annotated[str, option("--only -k TEXT", "Run the cases with TEXT in their name or tool.")] = "",
    coverage: Annotated[bool, option("--coverage", "List the tools that no case calls.")] = False,
    junit: Annotated[str | None, option("--junit FILE", "Also write JUnit XML there.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a file of test calls, and check their results.

    The calls are real, and run in order under your policy. One that needs approval runs only if its case says
    approve: true. The exit status is 1 if a case fails. `skillrack init` writes an example file.

    The file is YAML, with a list under `cases`. An unknown, repeated or empty key stops the run before any call. An
    unquoted value is text unless it is true, false, null or a JSON number.

    Keys of a case:
      tool, expect     Required.
      name, arguments  The name defaults to the tool's.
      context          user_id, tenant, roles, token, agent_id, thread_id and
                       metadata.
      approve          true approves this call.
      invoker          model or user.
      timeout          In seconds.

    Keys of expect:
      text      The whole text, ignoring outer whitespace and line endings.
      contains  A part of the text, or a list of parts.
      data      The structured result, else the text as JSON. For an error, its
                details.
      includes  Like data, but objects may have more keys, at any depth.
      error     The code of the error. Without this key, the call must succeed.

    Examples:
      skillrack test
      skillrack test --coverage --junit report.xml

    With --json:
      passed, failed, cases, tools (with p50 and p95 in seconds), and with
      --coverage, uncalled.
    """
    cases = [case for file in files or [TESTS] for case in _load(file)]
    chosen = [case for case in cases if any(only.casefold() in text.casefold() for text in (case.name, case.tool))]
    if not chosen:
        raise ConfigError(f"--only {only}: no case has that in its name or tool.")
    setup.require_sources()
    outcomes = []
    async with setup.open() as (registry, view):
        for case in chosen:
            case_view, _ = await lookup.find_tool(registry, view, case.tool)
            outcomes.append(await runner.run(case_view, case))
            if not as_json:
                output.out_lines(report.lines(outcomes[-1]))
            if not outcomes[-1].failure_lines and case.expect.get("error") == "not_found":
                _warn_if_unknown_tool(case, view)
        called = {case.tool for case in cases}
        uncalled = [e.name for e in lookup.permitted_entries(view) if e.name not in called] if coverage else None
    if as_json:
        output.out_json(report.data(outcomes, uncalled))
    else:
        output.out_lines(report.summary(outcomes, uncalled, output.width()))
    if junit:
        try:
            Path(junit).parent.mkdir(parents=True, exist_ok=True)
            Path(junit).write_bytes(report.junit(outcomes))
        except OSError as error:
            raise ConfigError(f"--junit {junit} cannot be written: {error.strerror}.", "Name another file.") from None
    if any(outcome.failure_lines for outcome in outcomes):
        raise typer.Exit(output.FAILED)


def _load(file: str) -> list[Case]:
    try:
        return load(file)
    except DiagnosticError as error:
        logs.show_diagnostic(error.diagnostic(file, "error"))
        raise typer.Exit(output.USAGE_ERROR) from None


def _warn_if_unknown_tool(case: Case, view: View) -> None:
    """A case that checks that a tool is hidden also passes if the name is misspelled or its server is down."""
    names = scope_of(view).snapshot.entries
    if case.tool not in names:
        message = f"no source has {shorten(case.tool)}, so this case would pass under any policy."
        hint = did_you_mean(case.tool, names) or 'That is expected if "tool_filter" excludes it.'
        logs.show_diagnostic(Diagnostic("warning", "tests_unknown_tool", case.file, message, hint, case.line))
