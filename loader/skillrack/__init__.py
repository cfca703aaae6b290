"""Skills, MCP servers and Python functions in one live registry, in which every call passes one checkpoint."""

from skillrack.core.view import View
from skillrack.model.call import ApprovalRequest, Call, Question
from skillrack.model.context import Context, current_context
from skillrack.model.diagnostic import Diagnostic
from skillrack.model.errors import ConfigError, ToolError
from skillrack.model.events import CallFinished, CatalogChanged, Event, ServerStateChanged, ServerStatus
from skillrack.model.policy import Policy
from skillrack.model.result import Result
from skillrack.model.tool import Tool
from skillrack.model.version import __version__
from skillrack.registry import Registry
from skillrack.sources.decorator import tool
from skillrack.sources.sandbox import Completed, Sandbox
from skillrack.terminal import ask_in_terminal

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
    "Policy",
    "Question",
    "Registry",
    "Result",
    "Sandbox",
    "ServerStateChanged",
    "ServerStatus",
    "Tool",
    "ToolError",
    "View",
    "__version__",
    "ask_in_terminal",
    "current_context",
    "tool",
]
