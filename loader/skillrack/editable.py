"""What the registry and a tenant have in common: servers and skills can be added to them while they run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from skillrack.catalog.catalog import Catalog
from skillrack.runtime.loop import run_on
from skillrack.types.errors import require_type
from skillrack.types.events import ServerStatus
from skillrack.types.names import Identity
from skillrack.types.tool import Tool
from skillrack.view import View

if TYPE_CHECKING:
    from skillrack.sources.skills.source import SkillSource

T = TypeVar("T")


class EditableView(View, ABC):
    """What is added lasts until it is removed or the registry closes. Until it is open, these raise RuntimeError."""

    async def add_server(self, id: str, entry: Mapping[str, Any]) -> ServerStatus:
        """Add a server, or replace the one that was added under this id.

        Args:
            id: The server's id, which its tools' names start with.
            entry: Its entry, as in a config. A tenant's has only some of the keys, and no variables.

        Returns:
            Its status, once its tools are listed or it has failed to start. A server that failed stays added.

        Raises:
            ConfigError: The entry is not valid or not allowed, a config has this id, or a tenant is at its limit.
        """
        require_type("id", id, str)
        return await self._on_loop(lambda: self._add_server(id, entry))

    async def remove_server(self, id: str) -> None:
        """Remove a server's tools at once, and return when its running calls have ended and it has stopped.

        Raises:
            ValueError: No server was added under this id.
        """
        await self._on_loop(lambda: self._remove_server(id))

    def add_skill(self, text: str) -> Tool:
        """Add a skill, or replace the one that was added under its name.

        Args:
            text: The text of a SKILL.md, with a `name` in its frontmatter. The skill has no bundled files.

        Returns:
            The skill as a tool.

        Raises:
            ConfigError: The text is not a valid skill or is not allowed, or a tenant is at its limit.
        """
        require_type("text", text, str)
        self._require_skills_loaded()
        return self._add_skill(text)

    def remove_skill(self, name: str) -> None:
        """Remove a skill, by its own name or by its name as a tool.

        Raises:
            KeyError: No skill was added under this name.
        """
        self._require_skills_loaded()
        entry = self._own_catalog.snapshot.entries.get(name)
        if entry and entry.tool.kind == "skill" and not entry.tool.server:
            name = entry.identity.name
        self._skills().remove(name)

    @abstractmethod
    async def _add_server(self, id: str, entry: Mapping[str, Any]) -> ServerStatus: ...

    @abstractmethod
    async def _remove_server(self, id: str) -> None: ...

    @abstractmethod
    def _add_skill(self, text: str) -> Tool: ...

    @abstractmethod
    def _skills(self) -> SkillSource:
        """The source that has the added skills. It is made at first use."""

    @property
    def _own_catalog(self) -> Catalog:
        return (self._scope.tenant or self._scope.state).catalog

    def _tool_of(self, identity: Identity) -> Tool:
        entry = self._own_catalog.find(identity)
        if entry is None:
            raise RuntimeError(f"Another thread has just removed {identity.name}.")
        return entry.tool

    def _require_running(self) -> None:
        self._scope.state.require_loop()
        if self._scope.state.closed:
            raise RuntimeError("The registry is closed.")

    def _require_skills_loaded(self) -> None:
        self._require_running()
        if self._scope.state.is_opening:
            raise RuntimeError("The registry is still opening. Wait until `open` has returned.")

    async def _on_loop(self, action: Callable[[], Coroutine[Any, Any, T]]) -> T:
        self._require_running()
        return await run_on(self._scope.state.runner.loop, action())
