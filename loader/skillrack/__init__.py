"""Gives an AI agent its tools (MCP servers, skills and Python functions), and asks before a risky call runs."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from skillrack.backends.sandbox.execution import Completed
    from skillrack.backends.sandbox.sandbox import Sandbox
    from skillrack.core.search.semantic.local import LocalEmbedder
    from skillrack.model.call import Approval, ApprovalRequest, Call, Question
    from skillrack.model.context import Context, current_context
    from skillrack.model.events import CallFinished, CatalogChanged, Event, ServerStateChanged, ServerStatus
    from skillrack.model.policy import Policy
    from skillrack.model.result import Result
    from skillrack.model.tool import Tool
    from skillrack.registry import Registry
    from skillrack.sources.functions.decorator import tool
    from skillrack.support.errors import ConfigError, Diagnostic, ToolError
    from skillrack.support.version import __version__
    from skillrack.tenant import Tenant
    from skillrack.terminal import TerminalApprover, ask_in_terminal
    from skillrack.view import Conversation, View

__all__ = [
    "Approval",
    "ApprovalRequest",
    "Call",
    "CallFinished",
    "CatalogChanged",
    "Completed",
    "ConfigError",
    "Context",
    "Conversation",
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
    "backends.sandbox.execution": ("Completed",),
    "backends.sandbox.sandbox": ("Sandbox",),
    "core.search.semantic.local": ("LocalEmbedder",),
    "model.call": ("Approval", "ApprovalRequest", "Call", "Question"),
    "model.context": ("Context", "current_context"),
    "model.events": ("CallFinished", "CatalogChanged", "Event", "ServerStateChanged", "ServerStatus"),
    "model.policy": ("Policy",),
    "model.result": ("Result",),
    "model.tool": ("Tool",),
    "registry": ("Registry",),
    "sources.functions.decorator": ("tool",),
    "support.errors": ("ConfigError", "Diagnostic", "ToolError"),
    "support.version": ("__version__",),
    "tenant": ("Tenant",),
    "terminal": ("TerminalApprover", "ask_in_terminal"),
    "view": ("Conversation", "View"),
}

# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Imported at first use, so that a program or a command pays only for the parts that it needs.
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                value = globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
