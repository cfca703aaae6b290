"""Each contender's fastest documented way to hold several stdio servers.

Each is `async with client(servers) as (names, call)`. `servers` maps ids to config entries, `names` are the tools that
it listed, and `await call(name, arguments)` gives the text of an answer that is not an error.
"""

import asyncio
import itertools
import json
from contextlib import AsyncExitStack, asynccontextmanager

from harness import Contender, verify


@asynccontextmanager
async def skillrack(servers):
    from skillrack import Registry

    async def call(name, arguments):
        return text_of(await registry.call(name, arguments))

    async with Registry(config={"mcpServers": servers}) as registry:
        yield [tool.name for tool in registry.tools()], call


@asynccontextmanager
async def sdk(servers):
    from mcp import ClientSession, ClientSessionGroup, StdioServerParameters, stdio_client

    # connect_to_server would start one server at a time, so each has a task here and joins with its own session.
    async def hold(entry, joined):
        async with stdio_client(StdioServerParameters(**entry)) as streams, ClientSession(*streams) as session:
            await group.connect_with_session((await session.initialize()).server_info, session)
            joined.set()
            await done.wait()

    async def call(name, arguments):
        return text_of(await group.call_tool(name, arguments))

    done = asyncio.Event()
    joins = [asyncio.Event() for _ in servers]
    async with (
        ClientSessionGroup(component_name_hook=lambda name, server: f"{server.name}_{name}") as group,
        asyncio.TaskGroup() as tasks,
    ):
        for entry, joined in zip(servers.values(), joins, strict=True):
            tasks.create_task(hold(entry, joined))
        for joined in joins:
            await joined.wait()
        yield list(group.tools), call
        done.set()


@asynccontextmanager
async def fastmcp(servers):
    from fastmcp import ClientGroup

    async def call(name, arguments):
        # call_tool would also parse the result into Python objects.
        return text_of(await group.call_tool_mcp(name, arguments))

    # Every server here is of the handshake era, so "legacy" spares it a probe.
    async with ClientGroup.from_config({"mcpServers": servers}, default_mode="legacy") as group:
        yield [tool.name for tool in await group.list_tools()], call


@asynccontextmanager
async def openai_agents(servers):
    from agents.mcp import MCPServerManager, MCPServerStdio

    async def call(name, arguments):
        server, tool = routes[name]
        return text_of(await server.call_tool(tool, arguments))

    held = [
        MCPServerStdio(entry, name=id, cache_tools_list=True, client_session_timeout_seconds=60)
        for id, entry in servers.items()
    ]
    async with MCPServerManager(held, connect_in_parallel=True, strict=True, connect_timeout_seconds=60):
        listings = zip(held, await asyncio.gather(*(server.list_tools() for server in held)), strict=True)
        routes = {f"{server.name}_{tool.name}": (server, tool.name) for server, tools in listings for tool in tools}
        yield list(routes), call


@asynccontextmanager
async def pipe(servers):
    """The floor: JSON lines on asyncio, with no types, checks or timeouts."""

    async def join(id, entry):
        end = await held.enter_async_context(piped(entry))
        routes.update({f"{id}_{tool['name']}": (end, tool["name"]) for tool in await end.tools()})

    async def call(name, arguments):
        end, tool = routes[name]
        return await end.call(tool, arguments)

    routes = {}
    async with AsyncExitStack() as held:
        await asyncio.gather(*itertools.starmap(join, servers.items()))
        yield list(routes), call


@asynccontextmanager
async def piped(entry):
    """A Pipe to one server, after the handshake."""
    loop = asyncio.get_running_loop()
    transport, end = await loop.subprocess_exec(Pipe, entry["command"], *entry["args"], stderr=None)
    try:
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "pipe", "version": "1"}}
        await end.ask("initialize", hello)
        end.send(method="notifications/initialized")
        yield end
    finally:
        transport.get_pipe_transport(0).close()
        await asyncio.wait([end.gone], timeout=5)
        transport.close()


class Pipe(asyncio.SubprocessProtocol):
    def connection_made(self, transport):
        self.pid = transport.get_pid()
        self.gone = asyncio.Future()
        self._stdin = transport.get_pipe_transport(0)
        self._ids = itertools.count()
        self._waiting = {}
        self._chunks = []
        # A pipe holds no more, and asyncio's own 256 KiB makes malloc map new memory for every read.
        transport.get_pipe_transport(1).max_size = 65536

    async def tools(self, **params):
        page = await self.ask("tools/list", params)
        return page["tools"] + (await self.tools(cursor=page["nextCursor"]) if page.get("nextCursor") else [])

    async def call(self, name, arguments):
        block = (await self.ask("tools/call", {"name": name, "arguments": arguments}))["content"][0]
        return block.get("resource", block)["text"]

    def send(self, **message):
        self._stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def ask(self, method, params):
        id = next(self._ids)
        answer = self._waiting[id] = asyncio.Future()
        self.send(id=id, method=method, params=params)
        return answer

    def pipe_data_received(self, fd, data):
        self._chunks.append(data)
        if b"\n" in data:
            *lines, rest = b"".join(self._chunks).split(b"\n")
            self._chunks = [rest]
            for message in map(json.loads, lines):
                if "error" in message:
                    self._waiting.pop(message["id"]).set_exception(RuntimeError(message["error"]))
                elif "result" in message:
                    self._waiting.pop(message["id"]).set_result(message["result"])

    def connection_lost(self, error):
        self.gone.set_result(None)
        for answer in self._waiting.values():
            answer.set_exception(ConnectionError("The server ended."))


def text_of(result):
    verify(not result.is_error, result)
    return result.content[0].text


CLIENTS = {each.__name__: each for each in (skillrack, sdk, fastmcp, openai_agents, pipe)}


def contenders(measure, floor="bare pipe"):
    """Everyone, with `measure(client=...)` getting a key of CLIENTS."""
    return [
        Contender("ours", "skillrack", measure, client="skillrack"),
        Contender("peer", "SDK", measure, client="sdk"),
        Contender("peer", "FastMCP", measure, client="fastmcp"),
        Contender("peer", "OpenAI Agents", measure, client="openai_agents"),
        Contender("floor", floor, measure, client="pipe"),
    ]
