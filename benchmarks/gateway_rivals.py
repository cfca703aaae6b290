"""What gateway.py measures beside `skillrack serve`: `gateway_rivals.py sdk|fastmcp CONFIG [PORT]`.

On HTTP both answer in plain JSON and log nothing, which is their fastest setting.
"""

import asyncio
import json
import sys
from pathlib import Path


async def sdk(entry, port):
    """The SDK's low-level server, which answers by itself."""
    import uvicorn
    from mcp.server import Server
    from mcp.server.stdio import stdio_server
    from mcp_types import CallToolResult, ListToolsResult, TextContent, Tool

    schema = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}

    async def list_tools(context, params):
        return ListToolsResult(tools=[Tool(name="echo", input_schema=schema)])

    async def call_tool(context, params):
        return CallToolResult(content=[TextContent(text=params.arguments["text"])])

    server = Server("bare", on_list_tools=list_tools, on_call_tool=call_tool, get_tool_input_schema=lambda _: schema)
    if port:
        app = server.streamable_http_app(json_response=True)
        await uvicorn.Server(uvicorn.Config(app, port=port, log_level="error", timeout_keep_alive=120)).serve()
    else:
        async with stdio_server() as streams:
            await server.run(*streams, server.create_initialization_options())


async def fastmcp(entry, port):
    """Given a connected client, the proxy keeps one session for all requests. By default it opens one for each."""
    from fastmcp import Client
    from fastmcp.client.transports import StdioTransport
    from fastmcp.server import create_proxy

    async with Client(StdioTransport(**entry), mode="legacy") as client:
        proxy = create_proxy(client)
        if port:
            quiet = {"access_log": False, "timeout_keep_alive": 120}
            await proxy.run_async("http", port=port, json_response=True, log_level="ERROR", uvicorn_config=quiet)
        else:
            await proxy.run_async("stdio", log_level="ERROR")


if __name__ == "__main__":
    which, config, *port = sys.argv[1:]
    [entry] = json.loads(Path(config).read_text())["mcpServers"].values()
    asyncio.run({"sdk": sdk, "fastmcp": fastmcp}[which](entry, int(port[0]) if port else None))
