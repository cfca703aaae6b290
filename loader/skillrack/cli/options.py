"""The options that commands share, and the registry and view that they describe."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import typer

from skillrack.cli import indexing, logs, modules, output
from skillrack.cli.status import UsageError
from skillrack.registry import Registry
from skillrack.search.semantic.local import DEFAULT_MODEL
from skillrack.sources.functions.decorator import DeclarationError
from skillrack.types.binding import Invoker
from skillrack.types.context import Context
from skillrack.types.policy import Policy, Tier
from skillrack.view import View

SKILLS = "skills"
CONFIG = "mcp_config.json"
TESTS = "skillrack-tests.yaml"
GETTING_STARTED_HINT = "Run `skillrack init`, or give --skills, --config or --module."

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
    typer.Option(
        "--module", metavar="FILE_OR_MODULE", help="A Python file or module with @tool functions. Repeatable."
    ),
]
Profile = Annotated[
    str | None, typer.Option("--profile", metavar="NAME", help='A profile of the config, or "observe" (read-only).')
]
TierOption = Annotated[
    Tier | None, typer.Option("--tier", help="Which calls need approval. A stricter tier in the config still applies.")
]
SemanticFlag = Annotated[bool, typer.Option("--semantic", help="Search by meaning too, with a small local model.")]
EmbeddingModel = Annotated[
    str | None,
    typer.Option("--embedding-model", metavar="NAME_OR_DIR", help="Like --semantic, with this hub model or folder."),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ForceFlag = Annotated[bool, typer.Option("--force", help="Discard local edits.")]


class Opened(NamedTuple):
    registry: Registry
    view: View
    """The registry under `--profile`. Calls go through this."""


@dataclass(frozen=True)
class CallerOptions:
    """The options that say who is calling."""

    user: Annotated[str | None, typer.Option("--user", metavar="ID", help="The caller's user id.")] = None
    role: Annotated[list[str] | None, typer.Option("--role", metavar="NAME", help="A role. Repeatable.")] = None
    invoker: Annotated[
        Invoker, typer.Option("--invoker", help="Use the skills that a model, or a user, may invoke.")
    ] = "model"

    def apply(self, view: View) -> View:
        """`view` for this caller."""
        return view.view(context=Context(user_id=self.user, roles=self.role or ()), invoker=self.invoker)


@dataclass(frozen=True)
class Setup:
    """The common options, which say what to load and under which policy."""

    skills: Skills = None
    config: Configs = None
    module: Modules = None
    profile: Profile = None
    tier: TierOption = None
    semantic: SemanticFlag = False
    embedding_model: EmbeddingModel = None

    @property
    def skill_folders(self) -> list[str]:
        return self.skills or ([SKILLS] if os.path.isdir(SKILLS) else [])

    @property
    def config_files(self) -> list[str]:
        # A broken link counts, so that a missing policy is an error and not ignored.
        return self.config or ([CONFIG] if os.path.lexists(CONFIG) else [])

    @property
    def has_sources(self) -> bool:
        return bool(self.skill_folders or self.config_files or self.module)

    def require_sources(self) -> None:
        """Raise UsageError if there is nothing to load, so that a check cannot pass in the wrong folder."""
        if not self.has_sources:
            raise UsageError(f"There is no ./{SKILLS} and no ./{CONFIG} here.", GETTING_STARTED_HINT)

    @asynccontextmanager
    async def open(self, **overrides: Any) -> AsyncIterator[Opened]:
        """Open the registry for the block. `overrides` are arguments of `Registry`; `watch` is off by default."""
        model = self.embedding_model or (DEFAULT_MODEL if self.semantic else None)
        embedder = indexing.create_embedder(model) if model else None
        registry = self._registry({"embedder": embedder} | overrides)
        try:
            try:
                spinner = output.spinner("Starting servers") if self.config_files else nullcontext()
                with spinner, logs.without_duplicates():
                    await registry.open()
            except DeclarationError as error:
                raise UsageError(f"--module: {error}") from None
            if embedder:
                await indexing.wait_for_index(registry, embedder)
            yield Opened(registry, registry.view(profile=self.profile))
        finally:
            await registry.aclose()

    def _registry(self, overrides: dict[str, Any]) -> Registry:
        for folder in self.skills or ():
            if not os.path.isdir(os.path.expanduser(folder)):
                raise UsageError(
                    f"--skills {folder}: there is no such folder.", "Name the folder that holds the skills."
                )
        arguments: dict[str, Any] = {
            "skills": self.skill_folders,
            "config": self.config_files,
            "tools": modules.load_tools(self.module or ()),
            "policy": Policy(tier=self.tier),
            "watch": False,
        }
        return Registry(**arguments | overrides)
