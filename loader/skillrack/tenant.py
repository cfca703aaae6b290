"""A view that has functions, servers and skills of its own, which no other view sees and the registry does not trust.

A tenant makes its sources at first use, so one that has added nothing costs about a kilobyte.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from skillrack.backends.sandbox.setting import SandboxSetting
from skillrack.core.policy.address_guard import AddressGuard
from skillrack.core.scope import Scope
from skillrack.core.state import TenantState
from skillrack.model.context import Context
from skillrack.model.events import Event, ServerStatus
from skillrack.model.tool import Tool
from skillrack.sources.base import SourceContext
from skillrack.sources.functions.source import FunctionSource
from skillrack.sources.functions.wrappers import Function
from skillrack.support import jsondata, limits
from skillrack.support.errors import ConfigError, Diagnostic, require_type
from skillrack.support.loop import run_on
from skillrack.support.text import as_tuple, did_you_mean, replace_surrogates, shorten
from skillrack.view import EditableView

if TYPE_CHECKING:
    from skillrack.sources.config.restrictions import ClientRules
    from skillrack.sources.config.spec import ServerSpec
    from skillrack.sources.mcp.source import ServerSource
    from skillrack.sources.skills.skill import Skill
    from skillrack.sources.skills.source import SkillSource

MAX_SERVERS = 50
MAX_SKILLS = 1_000
# A skill is parsed in the caller's thread, which may be that of the loop that serves all tenants.
MAX_SKILL_BYTES = 512 * limits.KIB
MAX_TOTAL_SKILL_BYTES = 32 * limits.MIB


class Tenant(EditableView):
    """One customer's or team's view: the registry's tools and its own. Get it from `registry.tenant(id)`.

    It has the registry's `add_server`, `remove_server`, `add_skill`, `remove_skill` and `set_tools`, for its own tools.

    Attributes:
        id: The tenant's id, which is also `Context.tenant` in each of its calls.
    """

    def __init__(
        self, id: str, registry: Scope, sandbox: SandboxSetting, guard: AddressGuard, tenants: Tenants
    ) -> None:
        self.id = id
        self._own = TenantState(id, registry.state)
        super().__init__(replace(registry, context=Context(tenant=id), elicit=None, tenant=self._own))
        self._sandbox = sandbox
        self._guard = guard
        self._tenants = tenants
        self._closed = False
        self._specs: dict[str, ServerSpec] = {}
        self._server_source: ServerSource | None = None
        self._skill_source: SkillSource | None = None
        self._function_source: FunctionSource | None = None
        self._lock = threading.RLock()
        self._syncing = asyncio.Lock()

    def servers(self) -> dict[str, ServerStatus]:
        """Return the status of each of the tenant's own servers, by id."""
        return self._server_source.statuses() if self._server_source else {}

    def diagnostics(self) -> list[Diagnostic]:
        """Return the current problems of the tenant's own servers and skills, the most severe first."""
        found = self._own.catalog.diagnostics()
        for entry in self._own.catalog.snapshot.ordered:
            if entry.tool.kind != "builtin" and self._scope.is_reserved(entry.name):
                message = f"{entry.name} is left out, because that name belongs to the host."
                hint = "Give the server another id." if entry.tool.server else "Give it another name."
                found.append(Diagnostic("warning", "name_reserved", self._source, message, hint))
        return sorted(found, key=lambda each: ("error", "warning", "info").index(each.severity))

    def subscribe(self, callback: Callable[[Event], Any]) -> Callable[[], None]:
        """Have `callback` called with each Event of this tenant, and with the registry's CatalogChanged events.

        Returns:
            The function that unsubscribes.
        """
        return self._scope.subscribe(callback)

    async def sync(
        self, *, servers: Mapping[str, Mapping[str, Any]] | None = None, skills: Iterable[str] | None = None
    ) -> None:
        """Make the tenant have exactly these servers and skills. What has not changed is not touched.

        It returns once each new or changed server has listed its tools or failed.

        Args:
            servers: The entry of each server, by id. None leaves the servers as they are.
            skills: The text of each SKILL.md. None leaves the skills as they are.

        Raises:
            ConfigError: An entry or a skill is not valid, or there are too many. Then nothing has changed.
        """
        require_type("servers", servers, Mapping)
        entries = None if servers is None else dict(servers)
        texts = None if skills is None else as_tuple(skills)
        await self._on_loop(lambda: self._sync(entries, texts))

    async def aclose(self) -> None:
        """Remove the tenant's tools, and end its commands and server calls. Its id then gives a new, empty tenant."""
        self._closed = True
        self._tenants.forget(self)
        await self._clear()

    @property
    def _source(self) -> str:
        return f'tenant "{shorten(self.id)}"'

    def _require_running(self) -> None:
        super()._require_running()
        if self._closed:
            raise RuntimeError(f"The {self._source} is closed. registry.tenant(id) gives a new one.")

    def _source_context(self) -> SourceContext:
        return SourceContext(self._own.catalog, self._scope.state.runner, self._sandbox, self._scope.state)

    def _set_tools(self, group: str, functions: list[Function]) -> None:
        with self._lock:
            self._require_running()
            self._function_source = self._function_source or FunctionSource().attach(self._source_context())
            self._function_source.set_group(group, functions)

    async def _sync(self, entries: dict[str, Mapping[str, Any]] | None, texts: Sequence[str] | None) -> None:
        threads = self._scope.state.runner.threads
        # Without the lock, an earlier state that takes longer to read could replace a later one.
        async with self._syncing:
            specs = None if entries is None else await threads.run(self._read_entries, entries)
            if texts is not None:
                await threads.run(self._sync_skills, texts)
            if specs is not None:
                changed = [id for id, spec in specs.items() if spec is not self._specs.get(id)]
                removed = self._specs.keys() - specs.keys()
                if changed or removed:
                    source = self._set_servers(specs)
                    await asyncio.gather(*map(source.wait_opened, changed), *map(source.wait_stopped, removed))

    # Servers

    async def _add_server(self, id: str, entry: Mapping[str, Any]) -> ServerStatus:
        spec = await self._scope.state.runner.threads.run(self._read_entry, id, entry)
        self._check_server_count(len({*self._specs, id}))
        return await self._set_servers(self._specs | {id: spec}).wait_opened(id)

    def _check_server_count(self, count: int) -> None:
        if count > MAX_SERVERS:
            raise ConfigError(f"a tenant is limited to {MAX_SERVERS} servers.", "Remove one first.", self._source)

    def _set_servers(self, specs: dict[str, ServerSpec]) -> ServerSource:
        from skillrack.sources.mcp.source import ServerSource

        self._require_running()
        # A question that belongs to no call is declined, and not put to the host.
        source = self._server_source = self._server_source or ServerSource(self._source_context(), None, lazy=False)
        self._specs = specs
        credentials = [value for spec in specs.values() for value in spec.credential_masker.values]
        self._own.catalog.set_credentials(self, credentials)
        self._configure_servers()
        return source

    def _configure_servers(self) -> None:
        if self._server_source:
            from skillrack.sources.config.load import restrict

            rules = self._tenants.client_rules
            self._server_source.configure({id: (restrict(spec, rules),) for id, spec in self._specs.items()})

    def _read_entries(self, entries: Mapping[str, Mapping[str, Any]]) -> dict[str, ServerSpec]:
        """Return the spec of each entry. One that has not changed keeps its spec, and so its connection."""
        self._check_server_count(len(entries))
        kept = {id: spec for id, spec in self._specs.items() if spec.raw_entry == entries.get(id)}
        return {id: kept.get(id) or self._read_entry(id, entry) for id, entry in entries.items()}

    def _read_entry(self, id: str, entry: Mapping[str, Any]) -> ServerSpec:
        """This method runs in a thread, because the first imports would stall the loop."""
        from skillrack.sources.config import tenant_entry

        require_type("id", id, str)
        import_module("skillrack.sources.mcp.source")
        return replace(tenant_entry.read(id, entry, self._source, self._guard), raw_entry=jsondata.copy(dict(entry)))

    async def _remove_server(self, id: str) -> None:
        if id not in self._specs:
            hint = did_you_mean(id, self._specs) or "See servers()."
            raise ValueError(f'The {self._source} has no server "{id}". {hint}')
        await self._set_servers({other: spec for other, spec in self._specs.items() if other != id}).wait_stopped(id)

    # Skills

    def _add_skill(self, text: str) -> Tool:
        skill = self._read_skill(text)
        with self._lock:
            self._require_running()
            source = self._skills()
            self._check_skill_limits((source.added | {skill.tool.original_name: skill}).values())
            source.update([skill])
            return self._tool_of(skill.identity)

    def _sync_skills(self, texts: Sequence[str]) -> None:
        self._require_skills_loaded()
        with self._lock:
            known = {skill.file_hash: skill for skill in self._skills().added.values()}
        wanted: dict[str, Skill] = {}
        # One text past the limit is enough for the refusal below.
        for text in list(dict.fromkeys(texts))[: MAX_SKILLS + 1]:
            require_type("a skill's text", text, str)
            skill = known.get(hash(replace_surrogates(text).encode())) or self._read_skill(text)
            if wanted.setdefault(name := skill.tool.original_name, skill) is not skill:
                raise ConfigError(f'two skills are named "{shorten(name)}".', "Rename or remove one.", self._source)
        self._check_skill_limits(wanted.values())
        with self._lock:
            self._require_running()
            source = self._skills()
            changed = [skill for name, skill in wanted.items() if skill is not source.added.get(name)]
            source.update(changed, [name for name in source.added if name not in wanted])

    def _read_skill(self, text: str) -> Skill:
        from skillrack.sources.skills.skill import read_text

        skill = read_text(text, self._source, MAX_SKILL_BYTES)
        if skill.is_jinja:
            # Jinja's sandbox has had escapes, and the processes that render are the host's and few.
            message = "a tenant's skill cannot be a Jinja template."
            raise ConfigError(message, 'Remove "template", and write each argument as {{name}}.', self._source)
        return skill

    def _check_skill_limits(self, skills: Collection[Skill]) -> None:
        if len(skills) > MAX_SKILLS or sum(len(each.content) for each in skills) > MAX_TOTAL_SKILL_BYTES:
            limit = f"{MAX_SKILLS:,} skills of {limits.format_size(MAX_TOTAL_SKILL_BYTES)} in all"
            raise ConfigError(f"a tenant is limited to {limit}.", "Remove one first.", self._source)

    def _skills(self) -> SkillSource:
        from skillrack.sources.skills.source import SkillSource

        with self._lock:
            self._skill_source = self._skill_source or SkillSource((), self._source_context())
            return self._skill_source

    # Closing

    async def _clear(self) -> None:
        with self._lock:
            if self._skill_source:
                self._skill_source.update(removed=list(self._skill_source.added))
            if self._function_source:
                self._function_source.clear()
            self._skill_source = self._function_source = None
        await self._sandbox.stop_commands(self.id)
        if self._server_source and not (loop := self._scope.state.runner.loop).is_closed():
            await run_on(loop, self._close_servers())

    async def _close_servers(self) -> None:
        source = self._server_source
        self._server_source = None
        self._specs = {}
        if source:
            source.configure({})
            await source.aclose()


class Tenants:
    """A registry's tenants, by id. They outlast its closing, but what they have added does not."""

    def __init__(self, registry: Scope, sandbox: SandboxSetting) -> None:
        self._registry = registry
        self._sandbox = sandbox
        self._tenants: dict[str, tuple[Tenant, AddressGuard]] = {}
        self._lock = threading.Lock()
        self.client_rules: Sequence[ClientRules] = []

    def get(self, id: str, allow_hosts: str | Iterable[str]) -> Tenant:
        """Return the tenant of this id, which is made at first use."""
        if not isinstance(id, str):
            raise TypeError(f"A tenant's id must be a str, not {type(id).__name__}.")
        if not id:
            raise ValueError("A tenant's id is empty.")
        with self._lock:
            if id not in self._tenants:
                guard = AddressGuard()
                self._tenants[id] = Tenant(id, self._registry, self._sandbox, guard, self), guard
            tenant, guard = self._tenants[id]
        if hosts := as_tuple(allow_hosts):
            guard.allow(hosts)
        return tenant

    def restrict(self, client_rules: Sequence[ClientRules]) -> None:
        """Put every tenant's servers under these rules of other clients. It runs on the registry's loop."""
        if client_rules != self.client_rules:
            self.client_rules = client_rules
            for tenant in self._all():
                tenant._configure_servers()

    async def aclose(self) -> None:
        await asyncio.gather(*(tenant._clear() for tenant in self._all()))

    def _all(self) -> list[Tenant]:
        with self._lock:
            return [tenant for tenant, _ in self._tenants.values()]

    def forget(self, tenant: Tenant) -> None:
        with self._lock:
            if tenant.id in self._tenants and self._tenants[tenant.id][0] is tenant:
                del self._tenants[tenant.id]
