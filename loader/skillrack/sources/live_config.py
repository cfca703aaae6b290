"""Applies the config's servers and policy and the lock file's pins, and later edits to them.

An agent that can write files must not gain a shell through the config. So a watched edit removes, disables and
restricts at once, while what it launches or permits waits for approval.
"""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from skillrack.core.catalog import Entry
from skillrack.core.policy.approval import ask_approver, build_request
from skillrack.core.policy.tool_policy import ToolPolicy, Verdict
from skillrack.model.binding import ToolArguments
from skillrack.model.call import Approver, PathContext
from skillrack.model.context import Context
from skillrack.model.events import ServerStatus
from skillrack.model.rules import escape_glob
from skillrack.model.tool import builtin_tool
from skillrack.sources.base import SourceContext
from skillrack.sources.config import changes, sandbox
from skillrack.sources.config.files import ConfigFiles
from skillrack.sources.config.load import Config, File, Origin, load, with_added
from skillrack.sources.config.restrictions import ClientRules
from skillrack.sources.config.schema import SandboxSettings
from skillrack.sources.config.spec import ServerSpec
from skillrack.sources.mcp.source import ServerSource
from skillrack.support.errors import ConfigError, Diagnostic, ToolError
from skillrack.support.jsondata import digest

if TYPE_CHECKING:
    from skillrack.backends.sandbox.sandbox import Sandbox

_ADDED = "add_server()"
"""The source that messages name for a server from `add_server`."""

RestrictTenants = Callable[[Sequence[ClientRules]], None]
"""Puts the tenants' servers under other clients' rules."""


class LiveConfig:
    """Its methods run on the registry's loop."""

    def __init__(
        self,
        configs: Sequence[Any],
        context: SourceContext,
        servers: ServerSource,
        approve: Approver | None,
        restrict_tenants: RestrictTenants,
        *,
        accepts_edits: bool,
    ) -> None:
        """Read the files, which blocks and may raise ConfigError. With `accepts_edits`, edits need no approval."""
        origins = [Origin.of(config) for config in configs]
        self._context = context
        self._state = context.state
        self._servers = servers
        self._approve = approve
        self._restrict_tenants = restrict_tenants
        self._accepts_edits = accepts_edits
        self._origins = origins
        self._files = ConfigFiles(origins, context.writer, lambda: context.runner.call_soon(self._on_edit))
        self._accepted = self._latest = self._files.config
        self._last_usable: dict[str, ServerSpec] = {}
        """The accepted remote servers, as they were before their entry or a secret last failed to load."""
        self._added: dict[str, ServerSpec] = {}
        self._pending: list[Diagnostic] = []
        """Says what the edit in `_latest` would do, while it waits for approval."""
        self._approval: asyncio.Task[None] | None = None
        self._sandbox: SandboxSettings | None = None
        self._loaded = False
        self._closed = False

    async def load(self) -> None:
        if not self._loaded:
            self._accept(self._accepted)
            self._loaded = True
            if self._files.folders():
                self._context.watch(self._files)
            return
        if config := await self._context.runner.threads.run(self._files.reload):
            self._accept(config)
        # The files may have been edited again while they were read.
        self._on_edit()

    def close(self) -> None:
        self._closed = True

    async def add_server(self, id: str, entry: Mapping[str, Any]) -> ServerStatus:
        """Add a server, or replace an added one, and return its status once it is ready or has failed."""
        file = await self._context.runner.threads.run(_read_added, id, entry)
        if self._closed:
            raise RuntimeError("The registry is closed.")
        if id not in self._added and (existing := self._accepted.servers.get(id)):
            raise ConfigError(f'{existing.source} already has a server "{id}".', "Use another id.", _ADDED)
        self._hide_secret_files([file])
        server = self._added[id] = file.servers[id]
        self._context.writer.set_credentials((self, id), server.credential_masker.values)
        self._apply(id)
        return await self._servers.wait_opened(id)

    async def remove_server(self, id: str) -> None:
        """Remove an added server, and return once it has stopped."""
        if self._added.pop(id, None) is None:
            hint = "Edit the config, or use stop_server." if id in self._accepted.servers else "See servers()."
            raise ValueError(f'No server "{id}" was added with add_server. {hint}')
        self._context.writer.set_credentials((self, id), ())
        self._apply(id)
        await self._servers.wait_stopped(id)

    def _hide_secret_files(self, files: Sequence[File]) -> None:
        """Keep the files from sandboxes. One that is no longer named stays hidden, since it still holds its secret."""
        globs = [escape_glob(os.path.abspath(path)) for file in files for path in file.secret_files]
        self._state.secret_globs = tuple(dict.fromkeys([*self._state.secret_globs, *globs]))

    def _apply(self, only: str | None = None) -> None:
        """Put the accepted config and the added servers in force, under the restrictions of an edit that waits.

        If `only` one server has changed, the others are not visited, so that adding many servers stays fast.
        """
        versions = [self._accepted, self._latest] if self._pending else [self._accepted]
        configs = [with_added(config, self._added) for config in versions]
        self._hide_secret_files(self._latest.files)
        self._state.set_config_policies(tuple(config.policy for config in configs), notify=self._loaded)
        self._state.reserve_names(configs[-1].servers)
        self._set_sandbox(self._accepted.sandbox)
        self._context.writer.report(self, [*configs[-1].diagnostics, *self._pending])
        self._servers.pin([each for config in configs for each in config.pins if each])

        def specs(id: str) -> list[ServerSpec]:
            found = [config.servers[id] for config in configs] if id in configs[0].servers else []
            # A server's first spec is the one that runs, so an edit that disables an added server applies at once.
            return sorted(found, key=lambda spec: spec.usable)

        if only is None:
            self._servers.configure({id: specs(id) for id in configs[0].servers})
        else:
            self._servers.update({only: specs(only)})
        self._restrict_tenants([each for config in versions for each in config.client_rules if each.rules])

    def _grants(self, new: Config, *, for_approver: bool) -> list[str]:
        """Say what `new` would launch or permit, both with and without the servers from `add_server`.

        An added server hides a config's server of the same id, which starts once the added one is removed.
        """
        pairs = [(self._accepted, new)]
        if self._added:
            pairs.append((with_added(self._accepted, self._added), with_added(new, self._added)))
        return list(dict.fromkeys(line for pair in pairs for line in changes.grants(*pair, for_approver=for_approver)))

    def _accept(self, config: Config) -> None:
        if self._closed:
            return
        self._cancel_approval()
        self._accepted = self._latest = config
        self._last_usable = {
            id: server if server.usable else self._last_usable[id]
            for id, server in config.servers.items()
            if (server.usable and server.entry.url) or (server.problem and id in self._last_usable)
        }
        self._files.accepted = config.files
        self._state.own_files = tuple(dict.fromkeys([*self._state.own_files, *self._files.named_files]))
        self._pending = []
        self._apply()

    def _on_edit(self) -> None:
        new = self._files.config
        if new == self._latest or self._closed:
            return
        self._restore_servers(new)
        if self._context.sandbox.is_own:
            # The config's sandbox has no effect, so an edit to it permits nothing.
            self._accepted = replace(self._accepted, sandbox=new.sandbox)
        grants = self._grants(new, for_approver=False)
        if not grants or self._accepts_edits:
            self._accept(new)
            return
        self._cancel_approval()
        self._latest = new
        paths = self._edited_paths(new)
        if self._approve:
            shown = self._grants(new, for_approver=True)
            self._approval = self._context.runner.spawn(self._ask(self._approve, new, paths, shown))
        self._accept_removals(new)
        message = "an edit waits for approval. It would:" + "".join(f"\n- {grant}" for grant in grants)
        hint = "If the edit is yours, call registry.reload() or restart the host."
        self._pending = [Diagnostic("warning", "config_pending", paths, message, hint)]
        self._apply()

    def _restore_servers(self, new: Config) -> None:
        """Accept a server again without approval, if it failed only while a secret's file was being replaced."""
        restored = {
            id: self._last_usable[id]
            for id, failed in self._accepted.servers.items()
            if failed.problem and id in self._last_usable and id in new.servers
            if failed.raw_entry == self._last_usable[id].raw_entry == new.servers[id].raw_entry
            if changes.with_rotated_headers(self._last_usable[id], new.servers[id]).launch_digest
            == new.servers[id].launch_digest
        }
        self._accepted = replace(self._accepted, servers=self._accepted.servers | restored)

    def _edited_paths(self, new: Config) -> str:
        versions = zip(self._origins, self._accepted.files, new.files, strict=True)
        edited = [origin for origin, before, after in versions if before != after]
        return ", ".join(origin.source for origin in edited or self._origins if origin.path)

    def _accept_removals(self, new: Config) -> None:
        """What an edit removes or disables stays so, even if the rest of it is never approved."""
        kept = {
            id: changes.with_rotated_headers(self._accepted.servers[id], server) if server.usable else server
            for id, server in new.servers.items()
            if id in self._accepted.servers or not server.usable
        }
        kept |= {
            id: replace(old, disabled=True) for id, old in kept.items() if changes.adds_isolation(old, new.servers[id])
        }
        self._accepted = replace(
            self._accepted, servers=kept, sandbox=sandbox.intersection(self._accepted.sandbox, new.sandbox)
        )

    def _set_sandbox(self, settings: SandboxSettings | None) -> None:
        if settings != self._sandbox or not self._loaded:
            self._sandbox = settings
            self._context.sandbox.configure(_new_sandbox(settings) if settings else None)

    async def _ask(self, approve: Approver, config: Config, paths: str, grants: list[str]) -> None:
        # The changes are part of the definition, so that an "always" for one edit does not cover the next.
        description = f"Apply an edit to {paths} that would: {'; '.join(grants)}."
        launches = sorted(server.launch_digest for server in config.servers.values())
        version = digest([*launches, config.sandbox.env] if config.sandbox else launches)
        tool = replace(builtin_tool("apply_config", description, {}, [], destructiveHint=True), version=version)
        policy = ToolPolicy(Entry.stand_in(tool), tool)
        reason = f"{paths} was edited, and the edit launches or permits something new."
        arguments = ToolArguments({"config": paths, "changes": grants})
        request = replace(await build_request(policy, arguments, Context(), Verdict(), PathContext()), reason=reason)
        try:
            await ask_approver(approve, request, self._context.runner.threads)
        except ToolError:
            return
        self._approval = None
        self._accept(config)

    def _cancel_approval(self) -> None:
        if self._approval:
            self._approval.cancel()
            self._approval = None


def _read_added(id: str, entry: Mapping[str, Any]) -> File:
    """Return a config with the entry given to `add_server`. Blocks. Raises ConfigError if the entry is not valid."""
    file = load(Origin(_ADDED, data={"mcpServers": {id: entry}}))
    server = file.servers.get(id)
    if server is None:
        raise ConfigError(f'"{id}" cannot be the id of a server.', "Choose another.", _ADDED)
    for problem in server.diagnostics:
        if problem.severity == "error":
            raise ConfigError(problem.message, problem.hint, _ADDED)
    return file


def _new_sandbox(settings: SandboxSettings) -> "Sandbox":
    # The sandbox is imported only now, because most configs have none.
    from skillrack.backends.sandbox.sandbox import Sandbox

    return Sandbox(**settings.model_dump())
