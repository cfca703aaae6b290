"""The options that commands share, and the registry and view that they describe."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from skillrack.cli import logs, modules, output
from skillrack.core.search.semantic.local import DEFAULT_MODEL, LocalEmbedder
from skillrack.model.binding import Invoker
from skillrack.model.context import Context
from skillrack.model.policy import Policy, Tier
from skillrack.registry import Registry
from skillrack.sources.folders import (
    LockedPlugins,
    LockedPluginsWithoutServers,
    PluginsWithoutServers,
    SecondarySkillFolder,
)
from skillrack.sources.functions.decorator import InvalidFunctionError
from skillrack.support.errors import ConfigError
from skillrack.view import View

if TYPE_CHECKING:
    from skillrack.sources.config.load import Config, Origin

SKILLS = "skills"
OTHER_CLIENTS_SKILLS = (".agents/skills", ".claude/skills")
LOCK = "skillrack.lock"
CONFIG = "mcp_config.json"
TESTS = "skillrack-tests.yaml"
GETTING_STARTED_HINT = "Run `skillrack init`, or give --skills, --config, --plugin or --module."

_source = partial(typer.Option, rich_help_panel="What to load")
_policy = partial(typer.Option, rich_help_panel="Policy")
_caller = partial(typer.Option, rich_help_panel="Who calls")
_search = partial(typer.Option, rich_help_panel="Search by meaning")

_SKILLS_HELP = (
    f"A folder of skills. Repeatable; the earlier wins. Default: ./{SKILLS}, and unless you give --config or --plugin,"
    " also ./.agents/skills and ./.claude/skills."
)
_CONFIG_HELP = (
    f"A config of MCP servers and policy. Repeatable; the earlier wins. Default: ./{CONFIG}, once you trust it."
)
_PLUGIN_HELP = (
    f"A plugin, or a folder of plugins. Repeatable. Default: those in {LOCK}, unless you name skills or a config."
)
_LOCK_HELP = f"The servers' pins (see `lock`). Default: ./{LOCK}. The lock beside each config applies too."
_TIER_HELP = (
    "Which calls need approval: ask (all that may change something; the default), auto (only those declared"
    " destructive) or full (none). A stricter tier in the config still applies."
)
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class CallerOptions:
    """The options that say who is calling."""

    user: Annotated[str | None, _caller(metavar="ID", help="The caller's user id. Default: none.")] = None
    role: Annotated[list[str] | None, _caller(metavar="NAME", help="A role of the caller. Repeatable.")] = None
    invoker: Annotated[
        Invoker, _caller(metavar="WHO", help="model (the default), or user for the skills and prompts meant for users.")
    ] = "model"

    def apply(self, view: View) -> View:
        """`view` for this caller."""
        return view.view(context=Context(user_id=self.user, roles=self.role or ()), invoker=self.invoker)


@dataclass(frozen=True)
class Setup:
    """The common options, which say what to load and under which policy."""

    skills: Annotated[list[str] | None, _source(metavar="DIR", help=_SKILLS_HELP)] = None
    config: Annotated[list[str] | None, _source(metavar="FILE", help=_CONFIG_HELP)] = None
    plugin: Annotated[list[str] | None, _source(metavar="DIR", help=_PLUGIN_HELP)] = None
    module: Annotated[
        list[str] | None,
        _source(metavar="FILE_OR_MODULE", help="Add the @tool functions of tools.py or app.tools. Repeatable."),
    ] = None
    sandbox: Annotated[
        str | None,
        _source(metavar="DIR", help="Let skills' scripts run in a sandbox, in this folder. Installs their packages."),
    ] = None
    profile: Annotated[
        str | None, _policy(metavar="NAME", help="A profile of the config, or observe (only read-only tools).")
    ] = None
    tier: Annotated[Tier | None, _policy("--tier", metavar="TIER", help=_TIER_HELP)] = None
    lock: Annotated[str | None, _policy(metavar="FILE", help=_LOCK_HELP)] = None

    @property
    def model_name(self) -> str | None:
        """The embedding model, if search is by meaning too."""
        return None

    @property
    def names_no_source(self) -> bool:
        """Whether other clients' skills and the installed plugins are read too."""
        return not (self.skills or self.config or self.plugin)

    @property
    def skill_folders(self) -> list[str]:
        """The folders of `--skills`, or else the default ones that exist."""
        others = OTHER_CLIENTS_SKILLS if self.names_no_source else ()
        return self.skills or list(filter(os.path.isdir, [SKILLS, *map(SecondarySkillFolder, others)]))

    @property
    def plugin_folders(self) -> list[str]:
        """The folders of `--plugin`, or else the installed ones. Raises ConfigError for a damaged lock file."""
        if not self.names_no_source or not os.path.exists(LOCK):
            return self.plugin or []
        from skillrack.sources.config.lockfile import installed_folder, read_lock

        lock = Path(LOCK)
        return [str(installed_folder(lock, "plugins", name)) for name in read_lock(lock).installed["plugins"]]

    @property
    def config_files(self) -> list[str]:
        """The files of `--config`, or else the default one if it exists."""
        # A broken link counts, so that a missing policy is an error and not ignored.
        return self.config or ([CONFIG] if os.path.lexists(CONFIG) else [])

    def named_origins(self) -> list["Origin"]:
        """The configs of `--config`, followed by those that hold the servers of `--plugin`."""
        return _origins(self.config or [], self.plugin or [])

    def found_origins(self) -> list["Origin"]:
        """The same for what no option names, and what therefore needs trust."""
        return _origins([] if self.config else self.config_files, [] if self.plugin else self.plugin_folders)

    def load_config(self) -> "Config":
        """Read the configs and the plugins' servers, without opening a registry. Raises ConfigError."""
        from skillrack.sources.config.load import join, load

        return join([load(origin) for origin in (*self.found_origins(), *self.named_origins())])

    @property
    def has_configs(self) -> bool:
        """Whether there is a config or a plugin, either of which may have servers."""
        return bool(self.config_files or self.plugin_folders)

    @property
    def has_sources(self) -> bool:
        """Whether there is anything to load."""
        return bool(self.skill_folders or self.has_configs or self.module)

    def require_sources(self) -> None:
        """Raise ConfigError if there is nothing to load, so that a check cannot pass in the wrong folder."""
        if not self.has_sources:
            raise ConfigError(f"There is no ./{SKILLS} and no ./{CONFIG} here.", GETTING_STARTED_HINT)

    def require_trust(self) -> None:
        """Raise UserError if a file that no option names has an untrusted entry. On a terminal, ask first."""
        if origins := self.found_origins():
            from skillrack.cli import trust

            trust.require_trust(origins)

    @asynccontextmanager
    async def open(
        self, before_opening: Callable[[View], None] | None = None, **overrides: Any
    ) -> AsyncIterator[tuple[Registry, View]]:
        """Open the registry for the block, and yield it with its view under `--profile`, which calls go through.

        `overrides` are arguments of `Registry`; `watch` is off by default. `before_opening` gets the view at once,
        for a server that takes requests while the registry opens.
        """
        # A command that passes configs of its own starts no servers.
        if "config" not in overrides:
            self.require_trust()
        model = self.model_name
        embedder = LocalEmbedder(model) if model else None
        if downloads := embedder and embedder.needs_download():
            logs.announce(f"Downloading the embedding model {model}. This happens only once.")
        registry = self._registry({"embedder": embedder} | overrides)
        if before_opening:
            before_opening(registry.view(profile=self.profile))
        async with aclosing(registry):
            try:
                spinner = output.spinner("Starting servers") if self.has_configs else nullcontext()
                with spinner, logs.filter_diagnostics(logs.duplicate_filter()):
                    await registry.open()
            except InvalidFunctionError as error:
                raise ConfigError(f"--module: {error}") from None
            # On a terminal the hub's client draws a progress bar, which a spinner would overwrite.
            with output.spinner("Embedding the tools") if embedder and not downloads else nullcontext():
                await registry.indexed()
            yield registry, registry.view(profile=self.profile)

    def _registry(self, overrides: dict[str, Any]) -> Registry:
        for option, folders, content in (("--skills", self.skills, "skills"), ("--plugin", self.plugin, "plugin")):
            for folder in folders or ():
                if not os.path.isdir(os.path.expanduser(folder)):
                    hint = f"Name the folder that holds the {content}."
                    raise ConfigError(f"{option} {folder}: there is no such folder.", hint)
        arguments: dict[str, Any] = {
            "skills": self.skill_folders,
            **self._server_sources(watch=overrides.get("watch", False)),
            # The registry adds the lock beside each config.
            "lock": self.lock or (LOCK if self.has_configs and os.path.lexists(LOCK) else None),
            "tools": modules.load_tools(self.module or ()),
            "policy": Policy(tier=self.tier),
            "watch": False,
        }
        if self.sandbox:
            from skillrack.backends.sandbox.sandbox import Sandbox

            arguments["sandbox"] = Sandbox(self.sandbox, install=True)
        return Registry(**arguments | overrides)

    def _server_sources(self, *, watch: bool) -> dict[str, Any]:
        """Return `config` and `plugins` for the registry, which checks what was found for trust at every load."""
        plugins = self.plugin or list(map(PluginsWithoutServers, self.plugin_folders))
        found = self.found_origins()
        if watch and self.names_no_source and os.path.exists(LOCK):
            # The registry then follows the lock file, so plugins that are installed or removed later apply too.
            plugins = [LockedPluginsWithoutServers("plugins")]
            found = _origins(self.config_files, [LockedPlugins("plugins")])
        if not found:
            return {"config": self.config, "plugins": plugins}
        from skillrack.cli import trust

        return {"config": list(map(trust.guarded, found)), "plugins": plugins}


@dataclass(frozen=True)
class SearchSetup(Setup):
    """The common options of the commands that search for tools."""

    semantic: Annotated[
        bool, _search("--semantic", help="Search by meaning too, with a small local model that is downloaded once.")
    ] = False
    embedding_model: Annotated[
        str | None, _search(metavar="NAME_OR_DIR", help="Like --semantic, with this Hugging Face model or folder.")
    ] = None

    @property
    def model_name(self) -> str | None:
        """The embedding model, if search is by meaning too."""
        return self.embedding_model or (DEFAULT_MODEL if self.semantic else None)


def _origins(configs: list[str], plugins: list[str]) -> list["Origin"]:
    # A run on skills alone does not wait for these imports.
    if not (configs or plugins):
        return []
    from skillrack.sources.config.load import Origin
    from skillrack.sources.plugins.servers import plugin_origin

    return [*map(Origin.of, configs), *map(plugin_origin, plugins)]
