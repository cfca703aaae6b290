"""What to say when a server will not start or has stopped: to the host, and to the calls that waited for it."""

from dataclasses import dataclass
from typing import Any

from skillrack.config.spec import ServerSpec
from skillrack.protocol.errors import RpcError
from skillrack.sources.mcp.connection import ConnectionLostError, LoginRequiredError
from skillrack.types.diagnostic import Diagnostic, DiagnosticError
from skillrack.types.errors import ToolError


@dataclass(frozen=True)
class Failure:
    diagnostic: Diagnostic
    code: str
    details: dict[str, Any]

    @classmethod
    def of(cls, spec: ServerSpec, error: BaseException, stderr: str, *, started: bool) -> "Failure":
        code = "server_crashed" if started else "server_start_failed"
        hint: str | None = "Run its command by hand to see more."
        if spec.entry.command is None:
            hint = "Check its address, and that it is up."
        if isinstance(error, DiagnosticError):
            code, reason, hint = error.code, error.message, error.hint or hint
        elif isinstance(error, ToolError):
            reason, hint = error.message[:1].lower() + error.message[1:], error.hint or hint
            code = "server_login_required" if isinstance(error, LoginRequiredError) else code
        elif isinstance(error, TimeoutError):
            code, reason = "server_start_timeout", f"it gave no answer in {spec.entry.startup_timeout_seconds:g} s"
            hint = 'Check that it is an MCP server. If it is only slow, raise "startup_timeout_seconds".'
        elif isinstance(error, RpcError):
            reason = f"it answered with the error {error}"
        elif isinstance(error, ConnectionLostError):
            reason = str(error)
        else:
            reason = f"{type(error).__name__}: {error}"
        message = f"{'stopped' if started else 'was not started'}: {reason.rstrip('.')}."
        if stderr:
            message += " Its stderr ends:" + "".join(f"\n| {line}" for line in stderr.split("\n"))
        diagnostic = spec.diagnostic("error", code, message, hint)
        if isinstance(error, ToolError):
            return cls(diagnostic, "denied" if error.code == "denied" else "unavailable", error.details)
        return cls(diagnostic, "unavailable", {})

    def refusal(self) -> ToolError:
        message = f"The call was not sent: {self.diagnostic.message}"
        return ToolError(self.code, message, self.details, self.diagnostic.hint)
