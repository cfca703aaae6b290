"""Creates, reloads and closes the sources of a registry. A kind of source that is not used is never imported."""

from __future__ import annotations

import asyncio
import os
import threading
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from skillrack.programs.source import ProgramSource
from skillrack.results import reader
from skillrack.runtime.extras import requires_extra
from skillrack.runtime.watcher.watcher import Watcher
from skillrack.scope import Scope
from skillrack.search import compact
from skillrack.search.ranker import Embedder
from skillrack.sources.base import Source, SourceContext
from skillrack.sources.functions.source import FunctionSource
from skillrack.sources.scripts.source import ScriptSource
from skillrack.store.factory import connect_store
from skillrack.tenant import Tenants
from skillrack.types.collector import collector_paused

if TYPE_CHECKING:
    from skillrack.live_config import LiveConfig
    from skillrack.sources.mcp.source import ServerSource
    from skillrack.sources.skills.layout import Layout
    from skillrack.sources.skills.source import SkillSource


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """The arguments of `Registry` that decide which sources it has."""

    skill_roots: list[str]
    plugin_folders: list[str]
    configs: list[Any]
    lock_path: str | os.PathLike[str] | None
    watch: bool
    lazy: bool
    trusts_edits: bool
    """Whether an edit to the config needs no approval."""
    store_url: str | None
    embedder: Embedder | None


class SourceManager:
    """Its async methods run on the registry's loop. `functions` and `tenants` last from one opening to the next."""

    def __init__(self, scope: Scope, options: SourceOptions, functions: FunctionSource, tenants: Tenants) -> None:
        self.servers: ServerSource | None = None
        self._scope = scope
        self._state = scope.state
        self._options = options
        self._functions = functions
        self._tenants = tenants
        self._skills_lock = threading.Lock()

    async def open(self) -> None:
        """Create and load every source. The caller must call `aclose`, also if this raises."""
        state = self._state
        options = self._options
        threads = state.runner.threads
        self.servers = None
        self._watcher = Watcher(state.catalog)
        watch = self._watcher.add if options.watch else lambda _: None
        self._context = SourceContext(state.catalog, state.runner, watch)
        if options.store_url is not None:
            state.store = await threads.run(connect_store, options.store_url, threads)
        state.catalog.update([*compact.bindings(), reader.binding(state.store)])
        # Sources are created in a thread, because importing them would stall the host's loop.
        # The servers come first, so that they start while the rest loads.
        if options.configs or options.plugin_folders or options.lock_path is not None:
            for source in await threads.run(self._server_sources):
                await self._add_source(source)
        for source in await threads.run(self._local_sources):
            await self._add_source(source)
        for source in state.sources:
            await source.wait_ready()
        if options.embedder is not None:
            await self._add_source(await threads.run(self._indexer, options.embedder))

    async def reload(self) -> None:
        """See `Registry.reload`."""
        for source in self._state.sources:
            await source.load()
        for source in self._state.sources:
            await source.wait_ready()

    async def aclose(self) -> None:
        """Close every source and the store, and cancel the tasks that are left."""
        runner = self._state.runner
        await asyncio.gather(runner.threads.run(self.stop_watching), *(each.aclose() for each in self._state.sources))
        await self._state.store.aclose()
        await runner.cancel_tasks()

    def stop_watching(self) -> None:
        """End the threads that watch files. Blocks."""
        self._watcher.close()

    async def live_config(self) -> LiveConfig:
        """A registry without a config gets an empty one at first use."""
        await asyncio.shield(asyncio.wrap_future(self._state.opening))
        if self.servers is None:
            await self._state.runner.threads.run(import_module, "skillrack.live_config")
        from skillrack.live_config import LiveConfig

        # Another call may have added them while this one was importing.
        if self.servers is None:
            for source in self._server_sources():
                await self._add_source(source)
        if self._state.closed:
            raise RuntimeError("The registry is closed.")
        config = self._state.source(LiveConfig)
        assert config
        return config

    def skills(self) -> SkillSource:
        """A registry without folders of skills gets an empty source at first use. Any thread may call it."""
        from skillrack.sources.skills.source import SkillSource

        with self._skills_lock:
            if (skills := self._state.source(SkillSource)) is None:
                skills = SkillSource((), self._context, self._state.sandbox)
                self._state.sources.append(skills)
            return skills

    async def _add_source(self, source: Source) -> None:
        if not self._state.closed:
            self._state.sources.append(source)
            await source.load()

    def _server_sources(self) -> list[Source]:
        with collector_paused():
            from skillrack.live_config import LiveConfig
            from skillrack.sources.mcp.source import ServerSource

        context = self._context
        options = self._options
        elicit = self._scope.elicit
        ask = partial(context.runner.threads.call, elicit) if elicit else None
        self.servers = ServerSource(context, ask, lazy=options.lazy)
        configs = list(options.configs)
        if options.plugin_folders:
            from skillrack.plugins.servers import plugin_origin

            # After the configs, whose servers win when two have the same id.
            configs += map(plugin_origin, options.plugin_folders)
        if options.lock_path is not None:
            from skillrack.config.lock_origin import lock_origin

            configs.append(lock_origin(options.lock_path))
        config = LiveConfig(
            configs, context, self._state, self.servers, self._scope.approve, trusted=options.trusts_edits
        )
        return [config, self.servers]

    def _local_sources(self) -> list[Source]:
        context = self._context
        options = self._options
        sandbox = self._state.sandbox
        sources: list[Source] = [self._functions.attach(context), ProgramSource(context), self._tenants]
        folders: list[str | Layout] = list(options.skill_roots)
        if options.plugin_folders:
            from skillrack.plugins.layout import PluginLayout

            folders += map(PluginLayout, options.plugin_folders)
        skills = None
        if folders or sandbox.current:
            from skillrack.sources.skills.source import SkillSource

            skills = SkillSource(folders, context, sandbox)
            sources.append(skills)
        return [*sources, ScriptSource(sandbox, skills, context)]

    def _indexer(self, embedder: Embedder) -> Source:
        with requires_extra("semantic", "Search by meaning"):
            from skillrack.search.semantic.indexer import Indexer

        state = self._state
        indexer = Indexer(embedder, state.catalog, state.runner, state.catalog_subscribers)
        state.set_indexer(indexer)
        return indexer
