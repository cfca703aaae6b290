"""The options that commands share, and the registry and view that they describe."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from skillrack.cli import logs, modules, output
from skillrack.cli.help import option
from skillrack.core.search.semantic.local import DEFAULT_MODEL, LocalEmbedder
from skillrack.model.binding import Invoker
from skillrack.model.context import Context
from skillrack.model.policy import Policy, Tier
from skillrack.registry import Registry
from skillrack.sources.folders import (
    LOCK_NAME,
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
CONFIG = "mcp_config.json"
TESTS = "skillrack-tests.yaml"
GETTING_STARTED_HINT = "Run `skillrack init`, or give --skills, --config, --plugin or --module."

_source = partial(option, heading="What to load")
_policy = partial(option, heading="Policy")
_caller = partial(option, heading="Who calls")
_search = partial(option, heading="Search by meaning")

_SKILLS_HELP = (
    f"A folder of skills; the earlier wins. Default: ./{SKILLS}, and unless you give --config or --plugin, also"
    " ./.agents/skills and ./.claude/skills."
)
_CONFIG_HELP = f"A config of MCP servers and policy; the earlier wins. Default: ./{CONFIG}, once you trust it."
_PLUGIN_HELP = f"A plugin, or a folder of plugins. Default: those in {LOCK_NAME}, unless you name skills or a config."
_SANDBOX_HELP = "Let skills' scripts run in a sandbox, in this folder. Installs their packages."
_LOCK_HELP = f"The servers' pins (see `lock`). Default: ./{LOCK_NAME}. The lock beside each config applies too."
_TIER_HELP = (
    "Which calls need approval: ask (all that may change something; the default), auto (only those declared"
    " destructive) or full (none). A stricter tier in the config still applies."
)

Texts = list[str] | None
"""The values of a parameter that can be repeated."""
JsonFlag = Annotated[bool, option("--json", "Print JSON.")]


@dataclass(frozen=True)
class CallerOptions:
    """The options that say who is calling."""

    user: Annotated[str | None, _caller("--user ID", "The caller's user id. Default: none.")] = None
    role: Annotated[Texts, _caller("--role NAME", "A role of the caller.")] = None
    invoker: Annotated[Invoker, _caller("--invoker WHO", "Whose skills to use: model (default) or user.")] = "model"

    def apply(self, view: View) -> View:
        """`view` for this caller."""
        return view.view(context=Context(user_id=self.user, roles=self.role or ()), invoker=self.invoker)


@dataclass(frozen=True)
class SearchOptions:
    """The options of the commands that search for tools."""

    semantic: Annotated[bool, _search("--semantic", "Use a small local model too, which is downloaded once.")] = False
    model: Annotated[str | None, _search("--embedding-model NAME", "Use this Hugging Face model or folder.")] = None

    def embedder(self) -> LocalEmbedder | None:
        """Return the embedder, if search is by meaning too."""
        if not (self.semantic or self.model):
            return None
        embedder = LocalEmbedder(model := self.model or DEFAULT_MODEL)
        if embedder.needs_download():
            logs.announce(f"Downloading the embedding model {model}. This happens only once.")
        return embedder


@dataclass(frozen=True)
class Setup:
    """The common options, which say what to load and under which policy."""

    skills: Annotated[Texts, _source("--skills DIR", _SKILLS_HELP)] = None
    config: Annotated[Texts, _source("--config FILE", _CONFIG_HELP)] = None
    plugin: Annotated[Texts, _source("--plugin DIR", _PLUGIN_HELP)] = None
    module: Annotated[Texts, _source("--module FILE_OR_MODULE", "Import it, and add its @tool functions.")] = None
    sandbox: Annotated[str | None, _source("--sandbox DIR", _SANDBOX_HELP)] = None
    profile: Annotated[str | None, _policy("--profile NAME", "A profile of the config, or observe (read-only).")] = None
    tier: Annotated[Tier | None, _policy("--tier TIER", _TIER_HELP)] = None
    lock: Annotated[str | None, _policy("--lock FILE", _LOCK_HELP)] = None

    @property
    def names_no_source(self) -> bool:
        """Whether --skills, --config and --plugin are all absent.

        Other clients' skills and the installed plugins are then read too.
        """
        return not (self.skills or self.config or self.plugin)

    @property
    def skill_folders(self) -> list[str]:
        """The folders of `--skills`, or else the default ones that exist."""
        others = OTHER_CLIENTS_SKILLS if self.names_no_source else ()
        return self.skills or list(filter(os.path.isdir, [SKILLS, *map(SecondarySkillFolder, others)]))

    @cached_property
    def plugin_folders(self) -> list[str]:
        """The folders of `--plugin`, or else the installed ones. Raises ConfigError for a damaged lock file."""
        if not self.names_no_source or not os.path.exists(LOCK_NAME):
            return self.plugin or []
        from skillrack.sources.config.lockfile import installed_folder, read_lock

        lock = Path(LOCK_NAME)
        return [str(installed_folder(lock, "plugins", name)) for name in read_lock(lock).installed["plugins"]]

    @property
    def config_files(self) -> list[str]:
        """The files of `--config`, or else the default one if it exists."""
        # A broken link counts, so that a missing policy is an error and not ignored.
        return self.config or ([CONFIG] if os.path.lexists(CONFIG) else [])

    def found_origins(self) -> list["Origin"]:
        """Return the config and the plugins that no option names, whose servers therefore need trust."""
        return _origins([] if self.config else self.config_files, [] if self.plugin else self.plugin_folders)

    def load_config(self) -> "Config":
        """Read the configs and then the plugins' servers. An untrusted one is not usable. Raises ConfigError."""
        from skillrack.cli import trust
        from skillrack.sources.config.load import join, load

        origins = [*map(trust.guarded, self.found_origins()), *_origins(self.config or [], self.plugin or [])]
        return join(list(map(load, origins)))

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
        # While it downloads a model, the hub's client draws a progress bar, which a spinner would overwrite.
        embeds_at_once = (embedder := overrides.get("embedder")) and not embedder.needs_download()
        registry = self._registry(overrides)
        if before_opening:
            before_opening(registry.view(profile=self.profile))
        async with aclosing(registry):
            try:
                spinner = output.spinner("Starting servers" if self.has_configs else None)
                with spinner, logs.filter_diagnostics(logs.duplicate_filter()):
                    await registry.open()
            except InvalidFunctionError as error:
                raise ConfigError(f"--module: {error}") from None
            with output.spinner("Embedding the tools" if embeds_at_once else None):
                await registry.indexed()
            yield registry, registry.view(profile=self.profile)

    def _registry(self, overrides: dict[str, Any]) -> Registry:
        for name, folders, content in (("--skills", self.skills, "skills"), ("--plugin", self.plugin, "plugin")):
            for folder in folders or ():
                if not os.path.isdir(os.path.expanduser(folder)):
                    hint = f"Name the folder that holds the {content}."
                    raise ConfigError(f"{name} {folder}: there is no such folder.", hint)
        arguments: dict[str, Any] = {
            "skills": self.skill_folders,
            **self._server_sources(watch=overrides.get("watch", False)),
            # The registry adds the lock beside each config.
            "lock": self.lock or (LOCK_NAME if self.has_configs and os.path.lexists(LOCK_NAME) else None),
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
        if watch and self.names_no_source and os.path.exists(LOCK_NAME):
            # The registry then follows the lock file, so plugins that are installed or removed later apply too.
            plugins = [LockedPluginsWithoutServers("plugins")]
            found = _origins(self.config_files, [LockedPlugins("plugins")])
        if not found:
            return {"config": self.config, "plugins": plugins}
        from skillrack.cli import trust

        return {"config": list(map(trust.guarded, found)), "plugins": plugins}


def _origins(configs: list[str], plugins: list[str]) -> list["Origin"]:
    # The imports below are slow, and a run with only skills does not need them.
    if not (configs or plugins):
        return []
    from skillrack.sources.config.load import Origin
    from skillrack.sources.plugins.servers import plugin_origin

    return [*map(Origin.of, configs), *map(plugin_origin, plugins)]


def without(*members: str) -> frozenset[str]:
    """In `Annotated[Setup, without("tier")]`, name the options of the group that a command does not have."""
    return frozenset(members)
