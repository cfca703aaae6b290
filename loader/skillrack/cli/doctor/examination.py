"""Opens the registry and runs every check on it."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, get_args

from skillrack.cli import internals, output
from skillrack.cli.doctor import policy, servers, skill_bodies, skill_spec, tools, written_secrets
from skillrack.cli.doctor.skill_file import SkillFile
from skillrack.cli.options import Setup
from skillrack.config.load import Origin, join, load
from skillrack.registry import Registry
from skillrack.types.diagnostic import Diagnostic, Severity
from skillrack.types.errors import ConfigError
from skillrack.types.events import ServerStatus
from skillrack.types.tool import Tool


@dataclass(frozen=True)
class Findings:
    diagnostics: list[Diagnostic]
    """Worst first."""
    servers: list[ServerStatus]
    shares: list[tools.Share]
    tools: list[Tool]
    config_is_unreadable: bool


async def examine(setup: Setup, *, static: bool) -> Findings:
    found: list[Diagnostic] = []
    files = {}
    for path in setup.config_files:
        try:
            files[path] = load(Origin.of(path))
        except ConfigError as error:
            found.append(error.diagnostic())
    config, unreadable = join(list(files.values())), bool(found)
    # No server starts while a policy that might govern it cannot be read.
    static = static or unreadable
    rules_alone: dict[str, Any] = {
        "config": [{"policy": each.policy, "profiles": each.profiles} for each in files.values()]
    }
    opening = replace(setup, profile=None) if unreadable else setup
    async with opening.open(**rules_alone if static else {}) as (registry, view):
        await _wait_for_slow_servers(registry)
        statuses = registry.servers()
        found += (*config.diagnostics, *registry.diagnostics(), *_skills(registry))
        entries = internals.entries(view)
        sources = tools.Sources(registry, config.servers)
        permitted = internals.permitted(view)
        shares = tools.shares(permitted, view, sources)
        found += tools.check(entries, sources)
        found += (share.diagnostic() for share in shares)
    for spec in config.servers.values():
        found += servers.check(spec, statuses.get(spec.id))
    unlisted = [id for id in config.servers if id not in statuses or statuses[id].state != "ready"]
    catalog = policy.Catalog(entries, config.servers, unlisted)
    for path, file in files.items():
        found += (each for spec in file.servers.values() for each in written_secrets.check(spec))
        found += () if unreadable else policy.check(path, file, catalog)
    ranks = get_args(Severity)
    ordered = sorted(dict.fromkeys(found), key=lambda each: (ranks.index(each.severity), each.source, each.line or 0))
    return Findings(ordered, list(statuses.values()), shares, [entry.tool for entry in permitted], unreadable)


async def _wait_for_slow_servers(registry: Registry) -> None:
    """Opening gives up on them, but each has a startup timeout of its own."""
    if slow := [id for id, status in registry.servers().items() if status.state == "starting"]:
        with output.spinner(f"Waiting for {', '.join(slow)}"):
            await asyncio.gather(*map(registry.start_server, slow))


def _skills(registry: Registry) -> Iterator[Diagnostic]:
    for skills in internals.skills_by_root(registry).values():
        for skill in skills:
            if file := SkillFile.read(skill):
                yield from skill_spec.check(file)
                # A template can be just shallow enough to load, and too deep to walk from here.
                with suppress(RecursionError):
                    yield from skill_bodies.check(file)
