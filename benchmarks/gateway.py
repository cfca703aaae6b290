"""A call through a gateway to a trivial stdio server, beside an SDK server that answers by itself.

The clients here write JSON straight to the pipe or socket, so that the time is the gateway's. Two more figures show
the same calls as the SDK's client sees them.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from harness import HERE, Benchmark, Contender, Figure, cost, faster, near_floor, trivial_server, verify

OLD = "2025-11-25"
NEW = "2026-07-28"
CLIENTS = 200
TOKEN = "benchmark"
HELLO = {"protocolVersion": OLD, "capabilities": {}, "clientInfo": {"name": "benchmark", "version": "1"}}
ENVELOPE = {"io.modelcontextprotocol/protocolVersion": NEW, "io.modelcontextprotocol/clientCapabilities": {}}


def command(which, config, port=None):
    if which == "skillrack":
        program = Path(sys.executable).with_name("skillrack")
        return [str(program), "serve", "--config", config, *(["--http", str(port)] if port else [])]
    return [sys.executable, str(HERE / "gateway_rivals.py"), which, config, *([str(port)] if port else [])]


@asynccontextmanager
async def running(argv):
    environment = os.environ | {"SKILLRACK_TOKEN": TOKEN}
    process = await asyncio.create_subprocess_exec(
        *argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
    )
    try:
        yield process
    finally:
        process.terminate()
        await process.wait()


def encoded(id, method, params):
    return json.dumps({"jsonrpc": "2.0", "method": method, "params": params} | ({"id": id} if id else {})).encode()


def over_pipes(process):
    async def send(id, method, params):
        process.stdin.write(encoded(id, method, params) + b"\n")
        while id:
            if (answer := json.loads(await process.stdout.readline())).get("id") == id:
                return answer
        return None

    return send


@asynccontextmanager
async def over_http(port, era):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    fixed = (
        f"POST /mcp HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nAuthorization: Bearer {TOKEN}\r\n"
        "Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n"
        f"Mcp-Protocol-Version: {era}\r\n"
    )

    async def send(id, method, params):
        nonlocal fixed
        body = encoded(id, method, params)
        routing = f"Mcp-Method: {method}\r\nMcp-Name: {params.get('name', '-')}\r\n" if era == NEW else ""
        writer.write(f"{fixed}{routing}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        verify(status.split()[1] in ("200", "202"), status)
        headers = dict(line.split(": ", 1) for line in lines)
        if method == "initialize":
            fixed += f"Mcp-Session-Id: {headers['mcp-session-id']}\r\n"
        return json.loads(await reader.readexactly(int(headers["content-length"])) or "null")

    try:
        yield send
    finally:
        writer.close()


async def greeted(send, era):
    """Gives a step that calls echo and checks the answer."""
    envelope = {"_meta": ENVELOPE} if era == NEW else {}
    if era == OLD:
        await send("hello", "initialize", HELLO)
        await send(None, "notifications/initialized", {})
    name = echo_in(tool["name"] for tool in (await send("list", "tools/list", envelope))["result"]["tools"])

    async def step(number):
        answer = await send(number, "tools/call", {"name": name, "arguments": {"text": str(number)}} | envelope)
        verify("result" in answer and answer["result"]["content"][0]["text"] == str(number), answer)

    return step


def echo_in(names):
    [name] = (name for name in names if name.endswith("echo"))
    return name


async def by_sdk_client(server):
    from mcp import Client

    async with Client(server, mode="legacy") as client:
        name = echo_in(tool.name for tool in (await client.list_tools()).tools)

        async def step(number):
            result = await client.call_tool(name, {"text": str(number)})
            verify(result.content[0].text == str(number), result)

        return (await cost(step)).wall


async def on_stdio(which, config):
    from mcp import StdioServerParameters

    figures = {}
    argv = command(which, config)
    for era in (OLD, NEW):
        began = time.perf_counter()
        async with running(argv) as process:
            step = await greeted(over_pipes(process), era)
            figures["start"] = time.perf_counter() - began
            figures[f"stdio {era}"] = (await cost(step)).wall
    launch = StdioServerParameters(command=argv[0], args=argv[1:], env=dict(os.environ))
    return figures | {"stdio sdk": await by_sdk_client(launch)}


async def on_http(which, config):
    import httpx2
    from mcp.client.streamable_http import streamable_http_client

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    figures = {}
    async with running(command(which, config, port)) as process, AsyncExitStack() as stack:
        await until_listening(process, port)

        async def client(era):
            return await greeted(await stack.enter_async_context(over_http(port, era)), era)

        for era in (OLD, NEW):
            figures[f"http {era}"] = (await cost(await client(era))).wall
        async with httpx2.AsyncClient(headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False) as session:
            transport = streamable_http_client(f"http://127.0.0.1:{port}/mcp", http_client=session)
            figures["http sdk"] = await by_sdk_client(transport)
        idle = await asyncio.gather(*(client((OLD, NEW)[number % 2]) for number in range(CLIENTS)))

        async def on_any(number):
            step = idle.pop()
            await step(number)
            idle.append(step)

        figures["crowd"] = 1 / (await cost(on_any, 2, at_once=CLIENTS)).wall
    return figures


async def until_listening(process, port):
    while True:
        verify(process.returncode is None, "the server has ended")
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        await asyncio.sleep(0.02)


async def measure(which, config):
    return await on_stdio(which, config) | await on_http(which, config)


def prepare(folder):
    config = folder / "gateway.json"
    config.write_text(json.dumps({"mcpServers": {"trivial": trivial_server()}}))
    return {"config": str(config)}


GOALS = (faster(2), near_floor(1.5))
BENCHMARKS = [
    Benchmark(
        "gateway",
        [
            Figure(f"stdio {OLD}", "Gateway: one call on stdio, 2025 protocol", GOALS),
            Figure(f"stdio {NEW}", "Gateway: one call on stdio, 2026 protocol", GOALS),
            Figure(f"http {OLD}", "Gateway: one call on HTTP, 2025 protocol", GOALS),
            Figure(f"http {NEW}", "Gateway: one call on HTTP, 2026 protocol", GOALS),
            Figure("crowd", f"Gateway: calls a second, {CLIENTS} HTTP clients, no error", (faster(2),), "per second"),
            Figure("stdio sdk", "Gateway: one call on stdio, with the SDK's client"),
            Figure("http sdk", "Gateway: one call on HTTP, with the SDK's client"),
            Figure("start", "Gateway: from its start to the list of tools", (faster(2),)),
        ],
        [
            Contender("ours", "skillrack", measure, which="skillrack"),
            Contender("peer", "FastMCP proxy", measure, which="fastmcp"),
            Contender("floor", "SDK server, no gateway", measure, which="sdk"),
        ],
        prepare,
        rounds=3,
    )
]
