"""The registry whose digests and audit log are stored in v0_1_0/. Run under 0.1.0, it wrote those files."""

import json
import sys
from pathlib import Path

from pydantic import BaseModel

from skillrack import Context, Policy, Registry, tool
from skillrack.middleware import AuditLog

ECHO_SERVER = Path(__file__).parents[1] / "support" / "echo_server.py"
CALLER = Context(user_id="ann", roles={"billing"}, agent_id="agent", thread_id="thread")
SERVER_TOOL = {
    "name": "files.move",
    "description": "Move a file.",
    "inputSchema": {"type": "object", "properties": {"path": {"type": "string"}, "size": {"type": "number"}}},
    "annotations": {"destructiveHint": True, "title": "Move"},
    "_meta": {"version": "3"},
}
CALLS = {
    "refund": {"order": {"id": 7, "note": "für Zoë"}, "force": True},
    "my_files__files_move": {"path": "a/b", "size": 1.5},
}


class Order(BaseModel):
    id: int
    note: str | None = None


@tool(destructive=True, version="2")
def refund(order: Order, tenant: str, force: bool = False) -> list[int]:
    """Refund an order.

    Args:
        order: The order to refund.
    """
    return [order.id]


def registry(audit_log):
    server = {"command": sys.executable, "args": ["-S", str(ECHO_SERVER), json.dumps([SERVER_TOOL])]}
    return Registry(
        tools=[refund],
        config={"servers": {"my files": server}},
        policy=Policy(hidden_arguments={"refund": "force"}, fixed_arguments={"refund": {"tenant": "acme"}}),
        middleware=[AuditLog(audit_log, arguments=True)],
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with registry(folder / "audit.jsonl") as opened:
        view = opened.view(context=CALLER)
        digests = {name: view.call_sync(name, arguments).error.details["digest"] for name, arguments in CALLS.items()}
    (folder / "digests.json").write_text(json.dumps(digests, indent=2) + "\n")
