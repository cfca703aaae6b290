"""The options that commands share, and the registry and view that they describe."""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import typer

from skillrack.cli import modules, output
from skillrack.cli.status import Misuse
from skillrack.registry import Registry
from skillrack.sources.functions.decorator import DeclarationError
from skillrack.types.binding import Invoker
from skillrack.types.context import Context
from skillrack.types.policy import Policy, Tier
from skillrack.view import View

SKILLS = "skills"
CONFIG = "mcp_config.json"
TESTS = "skillrack-tests.yaml"
START_HERE = "Run `skillrack init`, or give --skills, --config or --module."

Skills = Annotated[
    list[str] | None,
    typer.Option("--skills", metavar="DIR", help=f"A folder of skills. Repeatable. Default: ./{SKILLS}"),
]
Configs = Annotated[
    list[str] | None,
    typer.Option("--config", metavar="FILE", help=f"A config of servers and policy. Repeatable. Default: ./{CONFIG}"),
]
Modules = Annotated[
    list[str] | None,
    typer.Option("--module", metavar="FILE_OR_MODULE", help="Python code whose @tool functions to add. Repeatable."),
]
Profile = Annotated[
    str | None, typer.Option("--profile", metavar="NAME", help='A profile of the config, or "observe" (read-only).')
]
TierOption = Annotated[
    Tier | None, typer.Option("--tier", help="What runs unasked. A stricter tier in the config still holds.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Opened(NamedTuple):
    registry: Registry
    view: View
    """The registry under `--profile`. Calls go through this."""


@dataclass(frozen=True)
class Caller:
    """The options that say who is calling."""

    user: Annotated[str | None, typer.Option("--user", metavar="ID", help="The caller's user id.")] = None
    role: Annotated[list[str] | None, typer.Option("--role", metavar="NAME", help="A role. Repeatable.")] = None
    invoker: Annotated[Invoker, typer.Option("--invoker", help="Whose skills to offer.")] = "model"

    def within(self, view: View) -> View:
        return view.view(context=Context(user_id=self.user, roles=self.role or ()), invoker=self.invoker)


@dataclass(frozen=True)
class Setup:
    """The common options, as they were typed."""

    skills: Skills = None
    config: Configs = None
    module: Modules = None
    profile: Profile = None
    tier: TierOption = None

    @property
    def skill_folders(self) -> list[str]:
        return self.skills or [SKILLS] * os.path.isdir(SKILLS)

    @property
    def config_files(self) -> list[str]:
        # A broken link counts, so that a policy which has gone missing is an error.
        return self.config or [CONFIG] * os.path.lexists(CONFIG)

    def require_something(self) -> None:
        """For a check, which must not pass by having been run in the wrong folder."""
        if not (self.skill_folders or self.config_files or self.module):
            raise Misuse(f"There is no ./{SKILLS} and no ./{CONFIG} here.", START_HERE)

    def registry(self, **more: Any) -> Registry:
        """Not yet open. `more` goes to `Registry`, and outranks the options; `watch` is off unless it says so."""
        for folder in self.skills or ():
            if not os.path.isdir(os.path.expanduser(folder)):
                raise Misuse(f"--skills {folder}: there is no such folder.", "Name the folder that holds the skills.")
        given: dict[str, Any] = {
            "skills": self.skill_folders,
            "config": self.config_files,
            "tools": modules.tools(self.module or ()),
            "policy": Policy(tier=self.tier),
            "watch": False,
        }
        return Registry(**given | more)

    @asynccontextmanager
    async def open(self, **more: Any) -> AsyncIterator[Opened]:
        """The open registry and its view, for an async command."""
        registry = self.registry(**more)
        try:
            with self._opening():
                await registry.open()
            yield Opened(registry, registry.view(profile=self.profile))
        finally:
            await registry.aclose()

    @contextmanager
    def open_sync(self, **more: Any) -> Iterator[Opened]:
        registry = self.registry(**more)
        try:
            with self._opening():
                registry.open_sync()
            yield Opened(registry, registry.view(profile=self.profile))
        finally:
            registry.close()

    @contextmanager
    def _opening(self) -> Iterator[None]:
        try:
            with output.spinner("Starting servers") if self.config_files else nullcontext():
                yield
        except DeclarationError as error:
            raise Misuse(f"--module: {error}") from None
