"""A server on the SDK itself, which checks what the new era asks of a client. As a program it prints its port."""

import socket
from typing import Annotated

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp_types import ToolAnnotations
from pydantic import BaseModel, Field


class Name(BaseModel):
    name: str


def ask_name() -> Elicit[Name]:
    return Elicit("Who are you?", Name)


def build():
    server = MCPServer("sdk", log_level="CRITICAL")
    seen = []

    @server.tool(annotations=ToolAnnotations(read_only_hint=True))
    def add(a: int, b: int) -> int:
        return a + b

    @server.tool()
    def locate(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
        return region

    @server.tool()
    def greet(who: Annotated[Name, Resolve(ask_name)]) -> str:
        return f"Hello, {who.name}."

    @server.tool()
    async def stall(context: Context) -> None:
        await context.report_progress(1, 2, "half")
        try:
            await anyio.sleep_forever()
        finally:
            seen.append("cancelled")

    @server.tool()
    async def wait_until_cancelled() -> str:
        while not seen:
            await anyio.sleep(0.005)
        return seen.pop()

    @server.tool()
    async def grow(context: Context) -> None:
        server.add_tool(lambda: "new", name="grown")
        await context.notify_tools_changed()

    return server


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(build().streamable_http_app(), log_level="critical")).run([listener])
