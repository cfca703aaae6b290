"""Skills, MCP servers and Python functions in one live registry, in which every call passes one checkpoint."""

from importlib import import_module
from typing import TYPE_CHECKING

from skillrack.types.collector import collector_paused

if TYPE_CHECKING:
    from skillrack.registry import Registry
    from skillrack.sandbox.execution import Completed
    from skillrack.sandbox.sandbox import Sandbox
    from skillrack.search.semantic.local import LocalEmbedder
    from skillrack.sources.functions.decorator import tool
    from skillrack.tenant import Tenant
    from skillrack.terminal import TerminalApprover, ask_in_terminal
    from skillrack.types.call import ApprovalRequest, Call, Question
    from skillrack.types.context import Context, current_context
    from skillrack.types.diagnostic import Diagnostic
    from skillrack.types.errors import ConfigError, ToolError
    from skillrack.types.events import CallFinished, CatalogChanged, Event, ServerStateChanged, ServerStatus
    from skillrack.types.policy import Policy
    from skillrack.types.result import Result
    from skillrack.types.tool import Tool
    from skillrack.types.version import __version__
    from skillrack.view import View

__all__ = [
    "ApprovalRequest",
    "Call",
    "CallFinished",
    "CatalogChanged",
    "Completed",
    "ConfigError",
    "Context",
    "Diagnostic",
    "Event",
    "LocalEmbedder",
    "Policy",
    "Question",
    "Registry",
    "Result",
    "Sandbox",
    "ServerStateChanged",
    "ServerStatus",
    "Tenant",
    "TerminalApprover",
    "Tool",
    "ToolError",
    "View",
    "__version__",
    "ask_in_terminal",
    "current_context",
    "tool",
]

_NAMES_BY_MODULE = {
    "registry": ("Registry",),
    "sandbox.execution": ("Completed",),
    "sandbox.sandbox": ("Sandbox",),
    "search.semantic.local": ("LocalEmbedder",),
    "sources.functions.decorator": ("tool",),
    "tenant": ("Tenant",),
    "terminal": ("TerminalApprover", "ask_in_terminal"),
    "types.call": ("ApprovalRequest", "Call", "Question"),
    "types.context": ("Context", "current_context"),
    "types.diagnostic": ("Diagnostic",),
    "types.errors": ("ConfigError", "ToolError"),
    "types.events": ("CallFinished", "CatalogChanged", "Event", "ServerStateChanged", "ServerStatus"),
    "types.policy": ("Policy",),
    "types.result": ("Result",),
    "types.tool": ("Tool",),
    "types.version": ("__version__",),
    "view": ("View",),
}

# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Imported at first use, so that a program or a command pays only for the parts that it needs.
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                with collector_paused():
                    value = globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
