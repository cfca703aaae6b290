"""Creates, reloads and closes the sources of a registry. A kind of source that is not used is never imported."""

from __future__ import annotations

import asyncio
import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skillrack.backends.sandbox.setting import SandboxSetting
from skillrack.core import results
from skillrack.core.scope import Scope
from skillrack.core.search import compact
from skillrack.model.binding import Source
from skillrack.sources.base import SourceContext
from skillrack.sources.folders import LOCK_NAME
from skillrack.sources.functions.source import FunctionSource
from skillrack.sources.programs.source import ProgramSource
from skillrack.sources.scripts.source import ScriptSource
from skillrack.support.watcher.watcher import Watcher

if TYPE_CHECKING:
    from skillrack.sources.live_config import LiveConfig, RestrictTenants
    from skillrack.sources.mcp.source import ServerSource
    from skillrack.sources.skills.root import Layout
    from skillrack.sources.skills.source import SkillSource

# A command can fill the workspace with such files.
_MAX_ENV_FILES = 20


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """The arguments of `Registry` that decide which sources it has."""

    skill_roots: list[str]
    plugin_folders: list[str]
    configs: list[Any]
    lock_path: str | os.PathLike[str] | None
    """The lock that the host names."""
    finds_locks: bool
    """Whether the lock beside each config applies."""
    watch: bool
    lazy: bool
    accepts_edits: bool
    """Whether an edit to the config needs no approval."""
    sandbox: SandboxSetting

    @property
    def config_paths(self) -> list[str]:
        return [os.path.expanduser(each) for each in self.configs if isinstance(each, str | os.PathLike)]

    def beside_configs(self, name: str) -> list[str]:
        return [os.path.join(os.path.dirname(each), name) for each in self.config_paths]

    def own_files(self) -> tuple[str, ...]:
        """Return the paths whose contents decide what the registry runs and permits. Not all of them need exist."""
        configs = [*self.config_paths, *self.beside_configs(LOCK_NAME), *self.beside_configs(".env")]
        given = [*configs, *self.skill_roots, *self.plugin_folders, *filter(None, [self.lock_path])]
        paths = [os.path.abspath(os.path.expanduser(each)) for each in given]
        return tuple(dict.fromkeys([*paths, *map(os.path.realpath, paths)]))


class SourceManager:
    """Its async methods run on the registry's loop. `functions` lasts from one opening to the next."""

    def __init__(
        self, scope: Scope, options: SourceOptions, functions: FunctionSource, restrict_tenants: RestrictTenants
    ) -> None:
        self.servers: ServerSource | None = None
        self._config: LiveConfig | None = None
        self._scope = scope
        self._state = scope.state
        self._options = options
        self._functions = functions
        self._restrict_tenants = restrict_tenants
        self._skills_lock = threading.Lock()

    def attach(self) -> None:
        """Start a new opening of the registry. The caller must call `aclose` afterwards, also if `open` raises."""
        state = self._state
        self.servers = self._config = None
        self._watcher = Watcher(state.catalog.report)
        self._context = SourceContext(state.catalog, state.runner, self._options.sandbox, state)
        if self._options.watch:
            self._context = self._context._replace(watch=self._watcher.add)

    async def open(self) -> None:
        """Create and load every source."""
        state = self._state
        options = self._options
        threads = state.runner.threads
        state.catalog.update([*compact.bindings(), results.binding()])
        # Sources are created in a thread, because importing them would stall the host's loop.
        # The servers come first, so that they start while the rest loads.
        if options.configs or options.plugin_folders or options.lock_path is not None:
            await self._add_servers(*await threads.run(self._read_config))
        for source in await threads.run(self._local_sources):
            await self._add_source(source)
        for source in state.sources:
            await source.wait_ready()

    async def reload(self) -> None:
        """Read the config and every source again."""
        if self._config:
            await self._config.load()
        await self._state.runner.threads.run(self._mask_sandbox_credentials)
        for source in self._state.sources:
            await source.load()
        for source in self._state.sources:
            await source.wait_ready()

    async def aclose(self) -> None:
        """Close every source."""
        if self._config:
            self._config.close()
        threads = self._state.runner.threads
        await asyncio.gather(threads.run(self.stop_watching), *(each.aclose() for each in self._state.sources))

    def stop_watching(self) -> None:
        """End the threads that watch files. Blocks."""
        self._watcher.close()

    async def live_config(self) -> LiveConfig:
        """Return the registry's config. A registry without one gets an empty one at first use."""
        await asyncio.shield(asyncio.wrap_future(self._state.opening))
        if self._config is None:
            config, servers = await self._state.runner.threads.run(self._read_config)
            # Another call may have added the config while this one was reading.
            if self._config is None:
                await self._add_servers(config, servers)
        if self._config is None or self._state.closed:
            raise RuntimeError("The registry is closed.")
        return self._config

    def skills(self) -> SkillSource:
        """Return the source of skills. A registry without folders gets an empty one at first use, in any thread."""
        from skillrack.sources.skills.source import SkillSource

        with self._skills_lock:
            if (skills := self._state.source(SkillSource)) is None:
                skills = SkillSource((), self._context)
                self._state.sources.append(skills)
            return skills

    async def _add_servers(self, config: LiveConfig, servers: ServerSource) -> None:
        if not self._state.closed:
            self._config, self.servers = config, servers
            await config.load()
            await self._add_source(servers)

    async def _add_source(self, source: Source) -> None:
        if not self._state.closed:
            self._state.sources.append(source)
            await source.load()

    def _read_config(self) -> tuple[LiveConfig, ServerSource]:
        from skillrack.sources.config.files import lock_origins
        from skillrack.sources.live_config import LiveConfig
        from skillrack.sources.mcp.source import ServerSource

        context = self._context
        options = self._options
        elicit = self._scope.elicit
        ask = partial(context.runner.threads.call, elicit) if elicit else None
        servers = ServerSource(context, ask, lazy=options.lazy)
        configs = list(options.configs)
        if options.plugin_folders:
            from skillrack.sources.plugins.servers import plugin_origin

            # After the configs, whose servers win when two have the same id.
            configs += map(plugin_origin, options.plugin_folders)
        configs += lock_origins(options.beside_configs(LOCK_NAME) if options.finds_locks else [], options.lock_path)
        hooks = self._scope.approve, self._restrict_tenants
        return LiveConfig(configs, context, servers, *hooks, accepts_edits=options.accepts_edits), servers

    def _local_sources(self) -> list[Source]:
        context = self._context
        options = self._options
        self._mask_sandbox_credentials()
        sources: list[Source] = [self._functions.attach(context), ProgramSource(context)]
        folders: list[str | Layout] = list(options.skill_roots)
        if options.plugin_folders:
            from skillrack.sources.plugins.layout import PluginLayout

            folders += map(PluginLayout, options.plugin_folders)
        skills = None
        if folders or context.sandbox.current:
            from skillrack.sources.skills.source import SkillSource

            skills = SkillSource(folders, context)
            sources.append(skills)
        return [*sources, ScriptSource(skills, context)]

    def _mask_sandbox_credentials(self) -> None:
        """The sandbox hides its workspace's .env files only from commands, and a server such as git can show them."""
        if (sandbox := self._context.sandbox.current) is None:
            return
        from skillrack.backends.sandbox.protection import is_env_file

        files: list[Path] = []
        with suppress(OSError), os.scandir(sandbox.workspace) as entries:
            files += map(Path, islice(filter(is_env_file, entries), _MAX_ENV_FILES))
        if files or sandbox.env:
            from skillrack.sources.config.secrets import credentials_in
            from skillrack.sources.config.variables import read_dotenv

            variables = [sandbox.env, *(read_dotenv(file, []) for file in files)]
            self._context.writer.set_credentials(self, credentials_in(variables))
