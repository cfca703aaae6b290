"""Wires the sources to the core, and owns their lifetime. A source that is not given is never imported."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from skillrack.core import compact
from skillrack.core.hub import Hub
from skillrack.core.rules import Scope
from skillrack.core.view import View, expect
from skillrack.core.window import Socket, Window
from skillrack.model.call import Approver, Elicit, Middleware
from skillrack.model.context import Context
from skillrack.model.diagnostic import Diagnostic
from skillrack.model.events import Event, ServerStatus
from skillrack.model.names import Identity
from skillrack.model.policy import Policy
from skillrack.model.text import did_you_mean
from skillrack.runtime.home import Home, run_on
from skillrack.sources.decorator import tool_name
from skillrack.sources.sandbox import Sandbox

if TYPE_CHECKING:
    from skillrack.live_config import LiveConfig
    from skillrack.sources.servers.source import ServerSource
    from skillrack.sources.skills.source import SkillSource
    from skillrack.watch.watcher import Subject, Watcher

T = TypeVar("T")
Function = Callable[..., Any]
Location = str | os.PathLike[str]
ConfigSource = Location | Mapping[str, Any]


class Registry(View):
    """Skills, MCP servers and Python functions in one live catalog. It loads only what it is given, and is a view.

    Open it with `async with` or `with`. Opening raises ConfigError for a config that is missing or does not parse, or
    whose policy is not valid. A bad skill or server is only a diagnostic.
    """

    def __init__(
        self,
        *,
        skills: Location | Iterable[Location] | None = (),
        config: ConfigSource | Iterable[ConfigSource] | None = None,
        tools: Iterable[Function] = (),
        policy: Policy | None = None,
        approve: Approver | None = None,
        elicit: Elicit | None = None,
        middleware: Iterable[Middleware] = (),
        sandbox: Sandbox | None = None,
        watch: bool = True,
        lazy: bool = False,
    ) -> None:
        expect("policy", policy, Policy)
        expect("sandbox", sandbox, Sandbox)
        self._policy = policy or Policy()
        super().__init__(Window(Socket(), Scope((self._policy,)), Context(), approve, elicit, None, "model"))
        self._roots = list(dict.fromkeys(os.path.abspath(os.path.expanduser(root)) for root in _several(skills)))
        self._configs = _several(config)
        self._middleware = tuple(_several(middleware))
        self._sandbox, self._watch, self._lazy = sandbox, watch, lazy
        self._functions: dict[str, Function] = {}
        self._functions_lock = threading.Lock()
        for function in _several(tools):
            name = _name(function)
            if self._functions.setdefault(name, function) != function:
                raise ValueError(f'Two tools are named "{name}". Give one another name with @tool(name=...).')
        self._skills: SkillSource | None = None
        self._config: LiveConfig | None = None
        self._watcher: Watcher | None = None
        self._closing: asyncio.Task[None] | None = None

    # Lifetime

    async def open(self) -> Self:
        """Load everything, with the running loop as the registry's home."""
        self._require_closed()
        await self._open(Home())
        return self

    def open_sync(self) -> Self:
        """Load everything, with a private thread as the registry's home."""
        self._require_closed()
        home = Home.in_thread()
        try:
            home.run_sync(self._open(home), "`async with`")
        except BaseException:
            self.close()
            home.leave()
            raise
        return self

    async def aclose(self) -> None:
        """Stop every server, thread and watch. From any task, and any number of times."""
        if hub := self._to_close():
            await run_on(hub.home.loop, self._close(hub))
            hub.home.leave()

    def close(self) -> None:
        if hub := self._to_close():
            hub.home.run_sync(self._close(hub), "`await registry.aclose()`")
            hub.home.leave()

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
        """Add a function, or replace the one of the same name."""
        name, hub = _name(tool), self._window.socket.hub
        with self._functions_lock:
            if hub and not hub.closed:
                self._offer(hub, [tool])
            self._functions[name] = tool

    def remove(self, name: str) -> None:
        """Remove a function, by its own name or its name in the registry. Raises KeyError if there is none."""
        hub = self._window.socket.hub
        with self._functions_lock:
            entry = hub.catalog.snapshot.entries.get(name) if hub else None
            if entry and entry.tool.kind == "python":
                name = entry.identity.name
            if name not in self._functions:
                raise KeyError(f"There is no Python tool {name!r}. {did_you_mean(name, self._functions) or ''}".strip())
            del self._functions[name]
            if hub:
                hub.update(withdrawn=[Identity("python", "", name)])

    # State and control

    def subscribe(self, callback: Callable[[Event], Any]) -> Callable[[], None]:
        """Have `callback`, sync or async, called with each event. Gives the function that unsubscribes."""
        return self._window.socket.subscribers.add(callback)

    def servers(self) -> dict[str, ServerStatus]:
        """Each server's state, by id."""
        return self._config.servers.statuses() if self._config else {}

    def diagnostics(self) -> list[Diagnostic]:
        """The current problems, worst first. A mended one disappears."""
        return self._window.hub.diagnostics()

    async def reload(self) -> None:
        """Read the skills and the config again now. This also accepts an edit that waits for approval."""
        await self._at_home(self._reload)

    async def start_server(self, id: str) -> ServerStatus:
        """Returns when the server is ready, or has failed to start."""
        return await self._at_home(lambda: self._servers(id).start(id))

    async def stop_server(self, id: str) -> ServerStatus:
        """Stop a server once its running calls end. Its tools stay listed, but `unavailable` until it is started."""
        return await self._at_home(lambda: self._servers(id).stop(id))

    async def _at_home(self, action: Callable[[], Coroutine[Any, Any, T]]) -> T:
        hub = self._window.hub
        hub.require_home()
        if hub.closed:
            raise RuntimeError("The registry is closed.")
        return await run_on(hub.home.loop, action())

    def _servers(self, id: str) -> ServerSource:
        if self._config is None:
            raise ValueError(f'There is no server "{id}": the registry has no config.')
        return self._config.servers

    async def _open(self, home: Home) -> None:
        hub = self._window.socket.hub = Hub(home, self._window.socket.subscribers, self._middleware)
        self._skills = self._config = self._watcher = self._closing = None
        try:
            hub.update(compact.offers())
            # In threads, imports too, so that the host's loop goes on. The servers boot while the rest loads.
            if self._configs:
                self._config = await home.workers.run(self._load_config, hub)
                self._config.open()
            await home.workers.run(self._load_local, hub)
            if self._watch and not hub.closed:
                self._start_watching(hub)
            if self._config:
                await self._config.servers.settled()
        except BaseException:
            await self._close(hub)
            home.workers.close()
            raise

    def _load_config(self, hub: Hub) -> LiveConfig:
        from skillrack.config.load import Origin
        from skillrack.live_config import LiveConfig
        from skillrack.sources.servers.source import ServerSource

        elicit = self._window.elicit
        servers = ServerSource(
            hub, hub.home, partial(hub.home.workers.call, elicit) if elicit else None, lazy=self._lazy
        )
        origins = [Origin.of(each) for each in self._configs]
        return LiveConfig(origins, hub, servers, self._window.approve, trusted=self._policy.tier == "full")

    def _load_local(self, hub: Hub) -> None:
        with self._functions_lock:
            self._offer(hub, self._functions.values())
        if self._roots or self._sandbox:
            from skillrack.sources.skills.source import SkillSource

            self._skills = SkillSource(self._roots, hub, hub.home, self._sandbox)
            self._skills.load()

    def _offer(self, hub: Hub, functions: Iterable[Function]) -> None:
        if functions := list(functions):
            from skillrack.sources.functions import offer

            hub.update([offer(function, self._sandbox, hub.home.workers) for function in functions])

    def _start_watching(self, hub: Hub) -> None:
        subjects: list[Subject] = list(self._skills.roots) if self._skills else []
        if self._config and self._config.files.folders():
            subjects.append(self._config.files)
        if subjects:
            from skillrack.watch.watcher import Watcher

            self._watcher = Watcher(subjects, hub)
            self._watcher.start()

    async def _reload(self) -> None:
        if self._config:
            await self._config.reload()
        if self._skills:
            await self._window.hub.home.workers.run(self._skills.load)
        if self._config:
            await self._config.servers.settled()

    def _require_closed(self) -> None:
        if self._to_close():
            raise RuntimeError("The registry is already open, or has not finished closing.")

    def _to_close(self) -> Hub | None:
        """The hub, if closing has work to do at home. A forked child never stops its parent's servers."""
        hub = self._window.socket.hub
        if hub is None or hub.home.forked or (self._closing and self._closing.done()):
            return None
        if not hub.home.loop.is_closed():
            return hub
        # The servers ended with the loop's tasks, and only threads are left.
        hub.closed = True
        if self._watcher:
            self._watcher.close()
        hub.home.leave()
        return None

    async def _close(self, hub: Hub) -> None:
        # One task does the work, so a second closer waits for it and a cancelled one does not cut it short.
        if self._closing is None:
            hub.closed = True
            self._closing = asyncio.create_task(self._shut_down(hub))
        await asyncio.shield(self._closing)

    async def _shut_down(self, hub: Hub) -> None:
        await asyncio.gather(
            *([hub.home.workers.run(self._watcher.close)] if self._watcher else []),
            *([self._config.servers.close()] if self._config else []),
            *([self._skills.close()] if self._skills else []),
        )
        await hub.home.end_tasks()


def _several(given: Any) -> list[Any]:
    if given is None:
        return []
    return [given] if isinstance(given, str | os.PathLike | Mapping) or callable(given) else list(given)


def _name(function: Function) -> str:
    if not callable(function):
        raise TypeError(f"A tool is a function, not {type(function).__name__}. Decorate one with @tool.")
    return tool_name(function)
