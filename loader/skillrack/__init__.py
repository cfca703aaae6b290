"""Skills, MCP servers and Python functions in one live registry, in which every call passes one checkpoint."""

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
