"""`skillrack doctor`: opens the registry, runs every check on it, and prints the report."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import Annotated, Any, get_args

import typer

from skillrack.cli import logs, lookup, output, tool_display, trust
from skillrack.cli.doctor import import_checks, policy_checks, server_checks, skill_checks, tool_checks
from skillrack.cli.help import option
from skillrack.cli.options import JsonFlag, Setup, without
from skillrack.cli.output import Line, Span, Style, plural
from skillrack.cli.table import table
from skillrack.core.policy.misspellings import UNMATCHED
from skillrack.model.events import ServerStatus
from skillrack.model.tool import Tool
from skillrack.registry import Registry
from skillrack.sources.config.load import File, Origin, join, load
from skillrack.sources.folders import PluginsWithoutServers
from skillrack.sources.plugins.servers import plugin_origin
from skillrack.support.errors import ConfigError, Diagnostic, Severity

_SEVERITIES = get_args(Severity)
_STATE_STYLES: dict[str, Style] = {"ready": "green", "failed": "red"}
_SHOWN_IN_TABLES = ("server_start_time", "tool_prompt_share")
# More notes of one kind than this would push the rest off the screen.
_MAX_NOTES = 10


async def doctor(
    setup: Annotated[Setup, without("tier")],
    strict: Annotated[bool, option("--strict", "Fail on warnings too.")] = False,
    static: Annotated[bool, option("--static", "Start and contact no server. Needs no trust.")] = False,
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
    files, found = _load_configs(setup)
    if unreadable := bool(found):
        # No server starts while a policy that might restrict it cannot be read. That file may hold the profile.
        static = True
        setup = replace(setup, profile=None)
    elif static:
        found += _untrusted(setup)
    config = join([*files.values(), *(load(plugin_origin(each)) for each in setup.plugin_folders)])
    policies_only: dict[str, Any] = {
        "config": [{"policy": each.policy, "profiles": each.profiles} for each in files.values()],
        "plugins": list(map(PluginsWithoutServers, setup.plugin_folders)),
    }
    with logs.filter_diagnostics(lambda _: False):
        async with setup.open(**policies_only if static else {}) as (registry, view):
            statuses = await _started_servers(registry)
            origins = tool_checks.origins(view, config.servers)
            shares = tool_checks.prompt_shares(view, origins)
            tools = [entry.tool for entry in lookup.permitted_entries(view)]
            found += (*config.diagnostics, *(share.diagnostic() for share in shares))
            # The checks of the policy report these too, with their lines.
            found += (each for each in registry.diagnostics() if each.code != UNMATCHED)
            found += skill_checks.check(view)
            found += import_checks.check(view, config.sandbox.packages if config.sandbox else ())
            found += tool_checks.check(view, origins)
            found += server_checks.check(view, config, statuses)
            if not unreadable:
                found += policy_checks.check(view, files, config.servers, statuses)
    unique = filter(logs.duplicate_filter(), found)
    found = sorted(unique, key=lambda each: (_SEVERITIES.index(each.severity), each.source, each.line or 0))
    if as_json:
        output.out_json([asdict(each) for each in found])
    else:
        blocks = [*_tables(statuses.values(), shares), *_problems(found), [_summary(found, tools, static)]]
        output.out_lines([line for block in filter(None, blocks) for line in (*block, [])][:-1])
    if any(each.severity == "error" or (strict and each.severity == "warning") for each in found):
        raise typer.Exit(output.USAGE_ERROR if unreadable else output.FAILED)


def _load_configs(setup: Setup) -> tuple[dict[str, File], list[Diagnostic]]:
    """Return the configs that load, by their paths, and an error for each that does not."""
    files = {}
    errors = []
    for path in setup.config_files:
        try:
            files[path] = load(Origin.of(path))
        except ConfigError as error:
            errors.append(error.diagnostic())
    return files, errors


def _untrusted(setup: Setup) -> Iterator[Diagnostic]:
    for record, (source, _) in trust.untrusted(setup.found_origins()).items():
        message = f"{record.entry} is not trusted yet, so other commands ask first, or fail without a terminal."
        yield Diagnostic("info", trust.UNTRUSTED, source, message, trust.HINT)


async def _started_servers(registry: Registry) -> dict[str, ServerStatus]:
    """Opening a registry does not wait for slow servers, so this waits for each, up to its startup timeout."""
    if slow := [id for id, status in registry.servers().items() if status.state == "starting"]:
        with output.spinner(f"Waiting for {', '.join(slow)}. With --static, no server is started."):
            await asyncio.gather(*map(registry.start_server, slow))
    return registry.servers()


def _tables(servers: Iterable[ServerStatus], shares: list[tool_checks.PromptShare]) -> Iterator[list[Line]]:
    rows: list[list[Span]] = []
    for server in servers:
        seconds = "" if server.startup_seconds is None else f"{server.startup_seconds:.2f} s"
        state: Span = (server.state, _STATE_STYLES.get(server.state, "dim"))
        rows.append([(server.id, "bold"), state, str(server.tools), seconds])
    yield table(rows, output.width(), ("SERVER", "STATE", "TOOLS", "STARTED IN"))
    rows = [[(s.origin.label, "bold"), f"{s.tools:,}", f"~{s.tokens:,}", f"{s.fraction:.0%}"] for s in shares]
    yield table(rows, output.width(), ("SOURCE", "TOOLS", "TOKENS", "SHARE"))


def _problems(found: list[Diagnostic]) -> Iterator[list[Line]]:
    """Yield a block for each problem. The most severe come last, so that they stay visible on a terminal."""
    notes: Counter[str] = Counter()
    listed = (each for each in found if each.code not in _SHOWN_IN_TABLES)
    for each in sorted(listed, key=lambda each: -_SEVERITIES.index(each.severity)):
        notes[each.code] += each.severity == "info"
        if each.severity != "info" or notes[each.code] <= _MAX_NOTES:
            yield logs.diagnostic_lines(each, output.width())
        elif notes[each.code] == _MAX_NOTES + 1:
            yield [[(f"There are more of [{each.code}]. Use --json to see all of them.", "dim")]]


def _summary(found: list[Diagnostic], tools: list[Tool], static: bool) -> Line:
    counts: Counter[str] = Counter(each.severity for each in found)
    text = " and ".join(plural(counts[severity], severity) for severity in ("error", "warning") if counts[severity])
    totals: Span = (f"{text}.", "red" if counts["error"] else "yellow") if text else ("No problems.", "green")
    return [totals, f" {tool_display.summarize_tools(tools)}.", " No server was started." if static else ""]
