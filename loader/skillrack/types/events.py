"""What `registry.subscribe` delivers."""

from dataclasses import dataclass
from typing import Literal

from skillrack.types.context import Context
from skillrack.types.errors import ToolError
from skillrack.types.result import Decision

ServerState = Literal["idle", "starting", "ready", "restarting", "failed", "stopped", "disabled"]


@dataclass(frozen=True, slots=True)
class ServerStatus:
    """One server, now. An `idle` one starts at its next call; a `stopped` one waits for `start_server`."""

    id: str
    name: str
    state: ServerState
    tools: int = 0
    pid: int | None = None
    protocol_version: str | None = None
    startup_seconds: float | None = None
    error: str | None = None


@dataclass(frozen=True, slots=True)
class CatalogChanged:
    """Tools came, changed or went. All three are empty when only the config's policy changed."""

    added: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class ServerStateChanged:
    server: str
    state: ServerState
    error: str | None = None


@dataclass(frozen=True, slots=True)
class CallFinished:
    """A call passed the checkpoint or was stopped there. Arguments and output stay out, as they may be secret."""

    name: str
    context: Context
    decision: Decision
    error: ToolError | None
    duration: float


Event = CatalogChanged | ServerStateChanged | CallFinished
