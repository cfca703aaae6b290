"""`skillrack doctor`: opens the registry, runs every check on it, and prints the report."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, get_args

import typer

from skillrack.cli import logs, lookup, output, tool_display, trust
from skillrack.cli.doctor import import_checks, policy_checks, server_checks, skill_checks, tool_checks
from skillrack.cli.options import JsonFlag, Setup
from skillrack.cli.output import Line, Span, Style, plural
from skillrack.cli.table import table
from skillrack.model.events import ServerStatus
from skillrack.model.tool import Tool
from skillrack.sources.config.load import Origin, join, load
from skillrack.sources.folders import PluginsWithoutServers
from skillrack.sources.plugins.servers import plugin_origin
from skillrack.support.errors import ConfigError, Diagnostic, Severity
from skillrack.view import scope_of

_SEVERITIES = get_args(Severity)
_STATE_STYLES: dict[str, Style] = {"ready": "green", "failed": "red"}
_SHOWN_IN_TABLES = ("server_start_time", "tool_prompt_share")
# More notes of one kind than this would push the rest off the screen.
_MAX_NOTES = 10


@dataclass(frozen=True)
class _DoctorReport:
    """All that `skillrack doctor` has found."""

    diagnostics: list[Diagnostic]
    """The most severe first."""
    servers: list[ServerStatus]
    shares: list[tool_checks.PromptShare]
    tools: list[Tool]
    config_is_unreadable: bool


async def doctor(
    setup: Annotated[Setup, "tier"],
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    static: Annotated[bool, typer.Option("--static", help="Start and contact no server. Needs no trust.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check skills, servers, tools and policy.

    Each problem is shown with its location, its code and how to fix it. The exit status is 1 if there is an error.
    With --static, servers' tools are not checked, but a --module is still imported. Tokens are estimated at four
    characters each.

    Examples:
      skillrack doctor
      skillrack doctor --static --strict --json

    With --json:
      An array, most severe first: severity, code, source, line, message, hint.
    """
    setup.require_sources()
    with logs.filter_diagnostics(lambda _: False):
        report = await _run_checks(setup, static=static)
    if as_json:
        output.out_json([asdict(each) for each in report.diagnostics])
    else:
        blocks = [*_tables(report), *_problems(report), [_summary(report, static)]]
        output.out_lines([line for block in filter(None, blocks) for line in (*block, [])][:-1])
    if report.config_is_unreadable:
        raise typer.Exit(output.USAGE_ERROR)
    if any(each.severity == "error" or (strict and each.severity == "warning") for each in report.diagnostics):
        raise typer.Exit(output.FAILED)


async def _run_checks(setup: Setup, *, static: bool) -> _DoctorReport:
    """Run every check. With `static`, no server is started or contacted."""
    found: list[Diagnostic] = []
    files = {}
    for path in setup.config_files:
        try:
            files[path] = load(Origin.of(path))
        except ConfigError as error:
            found.append(error.diagnostic())
    config = join([*files.values(), *(load(plugin_origin(each)) for each in setup.plugin_folders)])
    unreadable = bool(found)
    if static and not unreadable:
        for record, (source, _) in trust.untrusted(setup.found_origins()).items():
            message = f"{record.entry} is not trusted yet, so other commands ask first, or fail without a terminal."
            found.append(Diagnostic("info", trust.UNTRUSTED, source, message, trust.HINT))
    # No server starts while a policy that might restrict it cannot be read.
    static = static or unreadable
    policies_only: dict[str, Any] = {
        "config": [{"policy": each.policy, "profiles": each.profiles} for each in files.values()],
        "plugins": list(map(PluginsWithoutServers, setup.plugin_folders)),
    }
    options = replace(setup, profile=None) if unreadable else setup
    async with options.open(**policies_only if static else {}) as (registry, view):
        # Opening the registry does not wait for slow servers, so each is waited for here, up to its startup timeout.
        if slow := [id for id, status in registry.servers().items() if status.state == "starting"]:
            with output.spinner(f"Waiting for {', '.join(slow)}"):
                await asyncio.gather(*map(registry.start_server, slow))
        statuses = registry.servers()
        found += (*config.diagnostics, *registry.diagnostics(), *skill_checks.check(registry))
        found += import_checks.check(registry, config.sandbox.packages if config.sandbox else ())
        entries = scope_of(view).snapshot.ordered
        origins = {entry.name: tool_checks.origin_of(entry.tool, registry, config.servers) for entry in entries}
        permitted = lookup.permitted_entries(view)
        shares = tool_checks.prompt_shares(permitted, view, origins)
        found += tool_checks.check(entries, origins)
        found += (share.diagnostic() for share in shares)
        for id, spec in config.servers.items():
            if reason := lookup.left_out_reason(registry, view, id):
                message = f": its resources, prompts and skills are left out, because {reason}."
                found.append(spec.diagnostic("info", "server_resources_left_out", message, lookup.KEEP_RESOURCES_HINT))
    for spec in config.servers.values():
        found += server_checks.check(spec, statuses.get(spec.id))
    unlisted = [id for id in config.servers if id not in statuses or statuses[id].state != "ready"]
    known_tools = policy_checks.KnownTools(entries, config.servers, unlisted)
    for path, file in files.items():
        found += (each for spec in file.servers.values() for each in server_checks.check_secrets(spec))
        found += () if unreadable else policy_checks.check(path, file, known_tools)
    unique = filter(logs.duplicate_filter(), found)
    ordered = sorted(unique, key=lambda each: (_SEVERITIES.index(each.severity), each.source, each.line or 0))
    return _DoctorReport(ordered, list(statuses.values()), shares, [entry.tool for entry in permitted], unreadable)


def _tables(report: _DoctorReport) -> list[list[Line]]:
    servers: list[list[Span]] = []
    for server in report.servers:
        seconds = "" if server.startup_seconds is None else f"{server.startup_seconds:.2f} s"
        state: Span = (server.state, _STATE_STYLES.get(server.state, "dim"))
        servers.append([(server.id, "bold"), state, str(server.tools), seconds])
    shares: list[list[Span]] = [
        [(each.origin.label, "bold"), f"{each.tools:,}", f"~{each.tokens:,}", f"{each.fraction:.0%}"]
        for each in report.shares
    ]
    return [
        table(servers, output.width(), ("SERVER", "STATE", "TOOLS", "STARTED IN")),
        table(shares, output.width(), ("SOURCE", "TOOLS", "TOKENS", "SHARE")),
    ]


def _problems(report: _DoctorReport) -> Iterator[list[Line]]:
    """Yield a block for each problem. The most severe come last, so that they stay visible on a terminal."""
    counts: Counter[str] = Counter()
    for each in sorted(report.diagnostics, key=lambda each: -_SEVERITIES.index(each.severity)):
        counts[each.code] += each.severity == "info"
        if each.severity != "info" or (each.code not in _SHOWN_IN_TABLES and counts[each.code] <= _MAX_NOTES):
            yield logs.diagnostic_lines(each, output.width())
        elif each.code not in _SHOWN_IN_TABLES and counts[each.code] == _MAX_NOTES + 1:
            yield [[(f"There are more of [{each.code}]. Use --json to see all of them.", "dim")]]


def _summary(report: _DoctorReport, static: bool) -> Line:
    counts: Counter[str] = Counter(each.severity for each in report.diagnostics)
    found = " and ".join(plural(counts[severity], severity) for severity in ("error", "warning") if counts[severity])
    totals: Span = (f"{found}.", "red" if counts["error"] else "yellow") if found else ("No problems.", "green")
    unstarted = " No server was started." if static or report.config_is_unreadable else ""
    return [totals, f" {tool_display.summarize_tools(report.tools)}.{unstarted}"]
