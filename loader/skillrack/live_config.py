"""Applies the config, and edits to it.

An agent that can write files must not gain a shell through the config. So a watched edit removes, disables and
restricts at once, while what it launches or permits waits for approval.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from skillrack.config import changes
from skillrack.config.files import ConfigFiles
from skillrack.config.load import Config, Origin
from skillrack.core import approval
from skillrack.core.hub import Hub
from skillrack.model.call import ApprovalRequest, Approver
from skillrack.model.context import Context
from skillrack.model.diagnostic import Diagnostic
from skillrack.model.errors import ToolError
from skillrack.model.jsondata import digest
from skillrack.model.names import Identity
from skillrack.model.tool import builtin
from skillrack.sources.servers.source import ServerSource


class LiveConfig:
    """Made in a thread, as that reads the files; used on the home loop."""

    def __init__(
        self, origins: Sequence[Origin], hub: Hub, servers: ServerSource, approve: Approver | None, *, trusted: bool
    ) -> None:
        """With `trusted`, edits apply unasked. Raises ConfigError."""
        self.servers = servers
        self._hub, self._approve, self._trusted = hub, approve, trusted
        self._source = ", ".join(origin.source for origin in origins if origin.path)
        self._asking: asyncio.Task[None] | None = None
        self.files = ConfigFiles(origins, hub, lambda: hub.home.post(self._edited))
        self._accepted = self._latest = self.files.config

    def open(self) -> None:
        self._accept(self._accepted, quietly=True)

    async def reload(self) -> None:
        if config := await self._hub.home.workers.run(self.files.reload):
            self._accept(config)
        self.servers.refresh()
        # The files may have been edited again while they were read.
        self._edited()

    def _accept(self, config: Config, *, quietly: bool = False) -> None:
        if self._hub.closed:
            return
        self._stop_asking()
        self._accepted = self._latest = config
        self.files.accepted = config.files
        self._hub.set_rulebooks((config.rulebook,), quietly=quietly)
        self._hub.report(self, config.diagnostics)
        self.servers.configure({id: (server,) for id, server in config.servers.items()})

    def _edited(self) -> None:
        new = self.files.config
        if new == self._latest or self._hub.closed:
            return
        grants = changes.grants(self._accepted, new, in_full=False)
        if not grants or self._trusted:
            self._accept(new)
            return
        self._stop_asking()
        self._latest = new
        if self._approve:
            shown = changes.grants(self._accepted, new, in_full=True)
            self._asking = self._hub.home.spawn(self._ask(self._approve, new, shown))
        # What the edit removes or disables is gone for good, even if the rest of it is never approved.
        kept = {
            id: self._accepted.servers[id] if server.usable else server
            for id, server in new.servers.items()
            if id in self._accepted.servers or not server.usable
        }
        kept |= {id: replace(old, disabled=True) for id, old in kept.items() if changes.confines(old, new.servers[id])}
        self._accepted = replace(self._accepted, servers=kept)
        self._hub.set_rulebooks((self._accepted.rulebook, new.rulebook))
        self.servers.configure({id: (server, new.servers[id]) for id, server in kept.items()})
        message = "an edit waits for approval. It would:" + "".join(f"\n- {grant}" for grant in grants)
        hint = "If the edit is yours, call registry.reload() or restart the host."
        self._hub.report(self, [*new.diagnostics, Diagnostic("warning", "config_pending", self._source, message, hint)])

    async def _ask(self, approve: Approver, config: Config, grants: list[str]) -> None:
        # The changes are part of the definition, so that an "always" for one edit does not cover the next.
        launches = sorted(server.launch for server in config.servers.values())
        description = f"Apply an edit to {self._source} that would: {'; '.join(grants)}."
        tool = replace(builtin("apply_config", description, {}, [], destructiveHint=True), version=digest(launches))
        arguments, context = {"config": self._source, "changes": grants}, Context()
        signed = approval.digest(Identity("builtin", "", tool.name), tool, arguments, context)
        reason = f"{self._source} was edited, and the edit launches or permits something new."
        try:
            await approval.obtain(
                approve, ApprovalRequest(tool, arguments, context, reason, signed), self._hub.home.workers
            )
        except ToolError:
            return
        self._asking = None
        self._accept(config)

    def _stop_asking(self) -> None:
        if self._asking:
            self._asking.cancel()
            self._asking = None
