"""The registry: its arguments, its public methods, and opening and closing it from any thread or loop."""

from __future__ import annotations

import asyncio
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, Self

from skillrack.backends.memory import MemoryStore
from skillrack.backends.sandbox.setting import SandboxSetting
from skillrack.core.policy.compiled import PolicyStack
from skillrack.core.policy.misspellings import misspelled_restrictions
from skillrack.core.scope import Scope
from skillrack.core.search.ranker import Embedder, ToolSearch
from skillrack.core.state import RegistryState
from skillrack.core.store import require_store
from skillrack.model.call import Approver, Elicit, Middleware
from skillrack.model.context import Context
from skillrack.model.events import CatalogChanged, Event, ServerStatus
from skillrack.model.policy import Policy
from skillrack.model.store import Store
from skillrack.model.tool import Tool
from skillrack.sources.folders import absolute_folders
from skillrack.sources.functions.source import FunctionSource
from skillrack.sources.functions.wrappers import Function
from skillrack.sources.manager import SourceManager, SourceOptions
from skillrack.support import system
from skillrack.support.errors import Diagnostic, require_function, require_type, requires_extra
from skillrack.support.loop import LoopRunner, run_on
from skillrack.tenant import Tenant, Tenants
from skillrack.view import EditableView

if TYPE_CHECKING:
    from skillrack.backends.sandbox.sandbox import Sandbox
    from skillrack.core.search.semantic.indexer import Indexer
    from skillrack.sources.mcp.source import ServerSource
    from skillrack.sources.skills.source import SkillSource

Location = str | os.PathLike[str]
ConfigSource = Location | Mapping[str, Any]


class Registry(EditableView):
    """Skills, MCP servers and Python functions as one live list of tools. It loads only what it is given.

    Open it with `async with` or `with`. A skill or server that is not valid becomes a diagnostic, not an exception.
    After it is closed, calls fail as `unavailable`, and it can be opened again.

    Args:
        skills: A folder of skills, or several.
        config: The path of a config file, a mapping of the same form, or several.
        plugins: The folder of a plugin, a folder of plugins, or several.
        lock: The path of a lock file that applies besides the one beside each config, or False for no lock at all.
            What a pinned server has added or changed is left out.
        tools: Functions, with or without `@tool`.
        policy: The outermost layer of policy.
        approve: A sync or async function that takes an ApprovalRequest, and returns True to run the call.
        elicit: A sync or async function that answers a server's Question. Without it, questions are declined.
        middleware: Functions `async (call, proceed) -> Result`, outermost first.
        sandbox: Where skills' scripts, and functions that take a Sandbox, run commands. It replaces the config's.
        watch: Whether to follow edits to the skills, the plugins, the config and the lock file.
        lazy: Whether to list servers' tools from a cache, and start each server at its first call.
        store: Where replicas share approvals, rate limits and large results: the address of a Redis or Valkey server,
            or a `skillrack.extend.Store`. By default they are kept in memory.
        secret: At least 32 characters that encrypt users' logins in a shared store. The default is SKILLRACK_SECRET.
        embedder: A function that takes a list of texts and returns one vector for each, such as a LocalEmbedder. With
            it, search also matches by meaning. It is called from several threads.

    Raises:
        ValueError: Two functions have the same name.
    """

    def __init__(
        self,
        *,
        skills: Location | Iterable[Location] | None = (),
        config: ConfigSource | Iterable[ConfigSource] | None = None,
        plugins: Location | Iterable[Location] | None = (),
        lock: Location | bool | None = None,
        tools: Iterable[Function] = (),
        policy: Policy | None = None,
        approve: Approver | None = None,
        elicit: Elicit | None = None,
        middleware: Iterable[Middleware] = (),
        sandbox: Sandbox | None = None,
        watch: bool = True,
        lazy: bool = False,
        store: str | Store | None = None,
        secret: str | None = None,
        embedder: Embedder | None = None,
    ) -> None:
        require_type("policy", policy, Policy)
        require_type("secret", secret, str)
        require_function("approve", approve)
        require_function("elicit", elicit)
        if store is not None and not isinstance(store, str):
            require_store(store)
        if sandbox is not None:
            from skillrack.backends.sandbox.sandbox import Sandbox

            require_type("sandbox", sandbox, Sandbox)
        if embedder is not None and (not callable(embedder) or inspect.iscoroutinefunction(embedder)):
            raise TypeError("embedder must be a function that is not async, such as LocalEmbedder().")
        policy = policy or Policy()
        self._state = RegistryState(tuple(_as_list(middleware)), elicit, secret or os.environ.get("SKILLRACK_SECRET"))
        super().__init__(Scope(self._state, PolicyStack((policy,)), Context(), approve, elicit))
        self._policy = policy
        self._store = store
        self._embedder = embedder
        self._indexer: Indexer | None = None
        self._functions = FunctionSource(_as_list(tools))
        options = SourceOptions(
            skill_roots=absolute_folders(_as_list(skills)),
            plugin_folders=absolute_folders(_as_list(plugins)),
            configs=_as_list(config),
            lock_path=None if isinstance(lock, bool) else lock,
            finds_locks=lock is not False,
            watch=watch,
            lazy=lazy,
            accepts_edits=policy.tier == "full",
            sandbox=SandboxSetting(sandbox, self._scope),
        )
        self._state.own_files = options.own_files()
        self._tenants = Tenants(self._scope, options.sandbox)
        self._sources = SourceManager(self._scope, options, self._functions, self._tenants.restrict)
        self._resources = AsyncExitStack()
        """Closes the store's connections and the indexer, after the sources."""
        self._closing: asyncio.Task[None] | None = None

    # Lifetime

    async def open(self) -> Self:
        """Load everything, and return the registry. Servers and events use the running loop from now on.

        Raises:
            ConfigError: A config or the lock file is missing or does not parse, or a policy is not valid.
            RuntimeError: The registry is already open.
        """
        self._require_closed()
        runner = LoopRunner() if system.can_start_processes(asyncio.get_running_loop()) else LoopRunner.in_thread()
        try:
            await run_on(runner.loop, self._open(runner))
        except BaseException:
            await self.aclose()
            runner.close()
            raise
        return self

    def open_sync(self) -> Self:
        """Like `open`, for code that is not async. The registry gets a loop on a thread of its own."""
        self._require_closed()
        runner = LoopRunner.in_thread()
        try:
            runner.run_sync(self._open(runner), "`async with`")
        except BaseException:
            self.close()
            runner.close()
            raise
        return self

    async def aclose(self) -> None:
        """Stop every server, thread and file watch. It can be called from any task, and more than once."""
        if runner := self._runner_to_close():
            await run_on(runner.loop, self._close())
            runner.close()

    def close(self) -> None:
        """Like `aclose`, for code that is not async."""
        if runner := self._runner_to_close():
            runner.run_sync(self._close(), "`await registry.aclose()`")
            runner.close()

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __enter__(self) -> Self:
        return self.open_sync()

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Python tools

    def add(self, tool: Function) -> None:
        """Add a function as a tool, or replace the one of the same name.

        Raises:
            TypeError: No schema can be made from the function's signature.
        """
        self._functions.add(tool)

    def remove(self, name: str) -> None:
        """Remove a function, by its own name or by its name in the registry.

        Raises:
            KeyError: There is no such function.
        """
        entry = self._state.catalog.snapshot.entries.get(name) if self._state.was_opened else None
        self._functions.remove(entry.identity.name if entry and entry.tool.kind == "python" else name)

    def _set_tools(self, group: str, functions: list[Function]) -> None:
        self._functions.set_group(group, functions)

    # Tenants

    def tenant(self, id: str, *, allow_hosts: str | Iterable[str] = ()) -> Tenant:
        """Return the view of one customer or team, to which it can add servers and skills of its own.

        Args:
            id: The same id gives the same tenant, until that is closed.
            allow_hosts: Hosts, as `host` or `host:port`, at which its servers may be although they are not public
                or use http. If any are given, they replace those that the tenant had.

        Raises:
            ValueError: The id is empty, or an item of `allow_hosts` is not a host.
        """
        return self._tenants.get(id, allow_hosts)

    # State and control

    def subscribe(self, callback: Callable[[Event], Any]) -> Callable[[], None]:
        """Have `callback`, which may be async and must not block, called with each Event.

        Returns:
            The function that unsubscribes.
        """
        return self._state.subscribers.add(callback)

    def servers(self) -> dict[str, ServerStatus]:
        """Return the status of each server, by id."""
        return self._sources.servers.statuses() if self._sources.servers else {}

    def diagnostics(self) -> list[Diagnostic]:
        """Return the current problems, the most severe first. Each is also logged once, on the logger `skillrack`."""
        self._state.require_opened()
        return self._state.catalog.diagnostics()

    async def reload(self) -> None:
        """Read the skills and the config again, and list servers' tools again.

        This accepts a pending edit to the config or the lock file, and the hints that servers declare now.
        """
        await self._on_loop(self._reload)

    async def _reload(self) -> None:
        await self._sources.reload()
        self._check_policies()
        if self._indexer:
            self._indexer.restart()

    async def indexed(self) -> None:
        """Wait until the embedder, if there is one, has embedded the current tools or has failed with a diagnostic."""
        self._state.require_opened()
        if indexer := self._indexer:
            await self._on_loop(indexer.wait)

    async def start_server(self, id: str) -> ServerStatus:
        """Start a server, and return its status once it is ready or has failed to start.

        Raises:
            ValueError: There is no server with this id.
        """
        return await self._on_loop(lambda: self._require_servers(id).start(id))

    async def stop_server(self, id: str) -> ServerStatus:
        """Stop a server once its running calls end, and return its status. Its tools stay listed, but `unavailable`.

        Raises:
            ValueError: There is no server with this id.
        """
        return await self._on_loop(lambda: self._require_servers(id).stop(id))

    def _require_servers(self, id: str) -> ServerSource:
        if self._sources.servers is None:
            raise ValueError(f'There is no server "{id}": the registry has no config.')
        return self._sources.servers

    # Servers and skills that are added while it runs

    async def _add_server(self, id: str, entry: Mapping[str, Any]) -> ServerStatus:
        return await (await self._sources.live_config()).add_server(id, entry)

    async def _remove_server(self, id: str) -> None:
        await (await self._sources.live_config()).remove_server(id)

    def _add_skill(self, text: str) -> Tool:
        from skillrack.sources.skills.skill import read_text

        skill = read_text(text, "add_skill()")
        self._skills().update([skill])
        return self._tool_of(skill.identity)

    def _skills(self) -> SkillSource:
        return self._sources.skills()

    # Opening and closing

    async def _open(self, runner: LoopRunner) -> None:
        state = self._state
        state.open(runner, MemoryStore() if self._store is None or isinstance(self._store, str) else self._store)
        self._closing = None
        self._sources.attach()
        try:
            if isinstance(self._store, str):
                state.store.backend = await runner.threads.run(self._connect_store, self._store)
            await self._sources.open()
            self._check_policies()
            self._resources.callback(state.catalog_subscribers.add(self._check_policies))
            if self._embedder is not None:
                indexer = await runner.threads.run(self._new_indexer, self._embedder)
                if not state.closed:
                    self._indexer = indexer
                    state.search = ToolSearch(indexer.new_ranker)
                    self._resources.push_async_callback(indexer.aclose)
                    indexer.restart()
        except BaseException:
            await self._close()
            raise
        finally:
            self._state.opening.set_result(None)

    def _check_policies(self, event: Event | None = None) -> None:
        # An event that names no tool stands for an edit to a config's policy.
        if event in (None, CatalogChanged()):
            policies = [self._policy, *(file.policy for file in self._state.config_policies[-1])]
            catalog = self._state.catalog
            catalog.report(self, misspelled_restrictions(policies, catalog.snapshot.ordered))

    def _connect_store(self, url: str) -> Store:
        with requires_extra("redis", "A shared store"):
            from skillrack.backends.redis import RedisStore

        store = RedisStore(url, self._state.runner.threads)
        self._resources.callback(store.close)
        return store

    def _new_indexer(self, embedder: Embedder) -> Indexer:
        with requires_extra("semantic", "Search by meaning"):
            from skillrack.core.search.semantic.indexer import Indexer

        return Indexer(embedder, self._state.catalog, self._state.runner, self._state.catalog_subscribers)

    def _require_closed(self) -> None:
        if self._runner_to_close():
            raise RuntimeError("The registry is already open, or has not finished closing.")

    def _runner_to_close(self) -> LoopRunner | None:
        """The runner, if closing still has work to do on its loop. A forked child never stops its parent's servers."""
        state = self._state
        if not state.was_opened or state.runner.forked or (self._closing and self._closing.done()):
            return None
        if not state.runner.loop.is_closed():
            return state.runner
        # The servers ended with the loop's tasks, and only threads are left.
        state.closed = True
        self._sources.stop_watching()
        state.runner.close()
        return None

    async def _close(self) -> None:
        # One task does the work, so that a second caller waits for it and a cancelled caller does not interrupt it.
        if self._closing is None:
            self._state.closed = True
            self._closing = asyncio.create_task(self._release_everything())
        await asyncio.shield(self._closing)

    async def _release_everything(self) -> None:
        await asyncio.gather(self._sources.aclose(), self._tenants.aclose(), self._state.schema_workers.close())
        await self._resources.aclose()
        await self._state.runner.cancel_tasks()


def _as_list(given: Any) -> list[Any]:
    if given is None:
        return []
    return [given] if isinstance(given, str | os.PathLike | Mapping) or callable(given) else list(given)
