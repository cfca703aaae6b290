"""An MCP server for releases, with a rule of its own: only a release that has been signed off is deployed."""

import json

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ToolAnnotations
from pydantic import BaseModel

server = MCPServer("releases", log_level="ERROR")
signed_off: set[str] = set()
deployed: list[str] = []


class Receipt(BaseModel):
    release: str
    number: int
    forced: bool


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def status() -> dict[str, list[str]]:
    """Show which releases are signed off, and which have been deployed."""
    return {"signed_off": sorted(signed_off), "deployed": deployed}


@server.tool(annotations=ToolAnnotations(idempotent_hint=True, destructive_hint=False))
def sign_off(release: str) -> str:
    """Sign a release off."""
    signed_off.add(release)
    return f"{release} is signed off."


@server.tool(annotations=ToolAnnotations(destructive_hint=True))
def deploy(release: str, force: bool = False) -> Receipt:
    """Deploy a release."""
    if release not in signed_off and not force:
        raise ToolError(json.dumps({"reason": "not_signed_off", "release": release}))
    deployed.append(release)
    return Receipt(release=release, number=len(deployed), forced=force)


if __name__ == "__main__":
    server.run()
