"""The events that `Registry.subscribe` delivers, and the status of a server."""

from dataclasses import dataclass
from typing import Literal

from skillrack.model.context import Context
from skillrack.model.result import Decision
from skillrack.support.errors import ToolError

ServerState = Literal["idle", "starting", "ready", "restarting", "failed", "stopped", "disabled"]


@dataclass(frozen=True, slots=True)
class ServerStatus:
    """The state of one server.

    Attributes:
        id: Its key in the config.
        name: Its name for people; the id unless the config gives one.
        state: An `idle` server starts at its next call, and a `stopped` one waits for `start_server`.
        tools: How many tools it has in the registry.
        pid: The process of a local server, while it runs.
        protocol_version: The MCP version in use, while it is connected.
        startup_seconds: How long its latest start took.
        error: Why it last failed, until it is ready again.
        required: Whether its entry has `"required": true`.
        instructions: What it tells a model about its use. `view.instructions()` puts them into a system prompt.
    """

    id: str
    name: str
    state: ServerState
    tools: int = 0
    pid: int | None = None
    protocol_version: str | None = None
    startup_seconds: float | None = None
    error: str | None = None
    required: bool = False
    instructions: str | None = None


@dataclass(frozen=True, slots=True)
class CatalogChanged:
    """The names of tools that were added, changed or removed. All are empty if only the config's policy changed."""

    added: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class ServerStateChanged:
    """The server with the id `server` has entered `state`. `error` says why, if it failed."""

    server: str
    state: ServerState
    error: str | None = None


@dataclass(frozen=True, slots=True)
class CallFinished:
    """A call has ended, whether it ran or was refused. Its arguments and output are left out, as they may be secret.

    Attributes:
        name: The tool's name.
        context: The caller, with the call's execution id.
        decision: As in `Result.decision`.
        error: Why it failed, or None.
        duration: Seconds.
    """

    name: str
    context: Context
    decision: Decision
    error: ToolError | None
    duration: float


Event = CatalogChanged | ServerStateChanged | CallFinished
"""What `subscribe` delivers: CallFinished in the caller's task, and the others on the registry's loop."""
