"""Every way into a registry, behind one face.

Each is `async with interface(project) as (listed, call)`, for a folder with skills/ and mcp_config.json.
It may also have plugins/, and messages.json: a user's messages, with which the view is a compact conversation.
The gateway has no conversations, and is then only compact.
`await listed()` gives the tools as it offers them, and `await call(name, arguments)` the text of an answer or error.
A framework's adapter is driven through the methods that the framework calls, so the framework's own work is left out.
"""

import json
import socket
import subprocess
from contextlib import asynccontextmanager
from functools import partial
from importlib import import_module
from pathlib import Path

from clients import piped
from commands import SKILLRACK
from gateway import TOKEN, running, until_listening
from harness import HERE


def registry_of(project):
    from functions import echo, echo_sync, send

    from skillrack import Registry

    return Registry(
        skills=f"{project}/skills",
        config=f"{project}/mcp_config.json",
        plugins=plugins_of(project),
        tools=[echo, echo_sync, send],
    )


def view_of(registry, project):
    if not is_compact(project):
        return registry
    chat = registry.view(compact=True).conversation()
    for message in json.loads(Path(project, "messages.json").read_text()):
        chat.add_user_message(message)
    return chat


def is_compact(project):
    return Path(project, "messages.json").exists()


def serve_options(project):
    return [*options_of(project), *["--compact"] * is_compact(project)]


def plugins_of(project):
    return list(Path(project).glob("plugins"))


def options_of(project):
    return [
        f"--skills={project}/skills",
        f"--config={project}/mcp_config.json",
        f"--module={HERE / 'functions.py'}",
        *(f"--plugin={each}" for each in plugins_of(project)),
    ]


@asynccontextmanager
async def library(project, how):
    async def listed():
        return view.tools()

    async def call(name, arguments):
        return (view.call_sync(name, arguments) if how == "sync" else await view.call(name, arguments)).text

    registry = registry_of(project)
    if how == "async":
        await registry.open()
    else:
        registry.open_sync()
    try:
        view = view_of(registry, project)
        yield listed, call
    finally:
        await registry.aclose()


# By provider: a reply that makes one call, and the text in the message that answers it.
PROVIDERS = {
    "anthropic": (
        lambda name, arguments: {"content": [{"type": "tool_use", "id": "1", "name": name, "input": arguments}]},
        lambda message: message["content"][0]["content"],
    ),
    "gemini": (
        lambda name, arguments: {"parts": [{"functionCall": {"name": name, "args": arguments}}]},
        lambda message: "".join(message["parts"][0]["function_response"]["response"].values()),
    ),
    "openai_chat": (
        lambda name, arguments: {
            "tool_calls": [{"id": "1", "function": {"name": name, "arguments": json.dumps(arguments)}}]
        },
        lambda message: message["content"],
    ),
    "openai_responses": (
        lambda name, arguments: {
            "output": [{"type": "function_call", "call_id": "1", "name": name, "arguments": json.dumps(arguments)}]
        },
        lambda message: message["output"],
    ),
}


@asynccontextmanager
async def provider(project, module):
    async def listed():
        tools = adapter.tools(view)
        return tools[0].get("function_declarations", tools)

    async def call(name, arguments):
        [message] = await adapter.run(view, reply(name, arguments), max_chars=None)
        return text(message)

    adapter = import_module(f"skillrack.hosts.{module}")
    (reply, text) = PROVIDERS[module]
    async with registry_of(project) as registry:
        view = view_of(registry, project)
        yield listed, call


@asynccontextmanager
async def openai_agents(project):
    from skillrack.hosts.openai_agents import server

    async def call(name, arguments):
        # The SDK asks the adapter this before each call, through a method that is not public.
        await view.check(name, arguments)
        return (await adapter.call_tool(name, arguments)).content[0].text

    async with registry_of(project) as registry:
        view = view_of(registry, project)
        adapter = server(view, max_chars=None)
        yield adapter.list_tools, call


@asynccontextmanager
async def pydantic_ai(project):
    from pydantic_ai import RunContext, RunUsage, ToolFailed
    from pydantic_ai.models.test import TestModel

    from skillrack.hosts.pydantic_ai import toolset

    async def call(name, arguments):
        try:
            return await adapter.call_tool(name, arguments, run, None)
        except ToolFailed as error:
            return error.message

    run = RunContext(deps=None, model=TestModel(), usage=RunUsage())
    async with registry_of(project) as registry:
        adapter = toolset(view_of(registry, project), max_chars=None)
        yield partial(adapter.get_tools, run), call


@asynccontextmanager
async def langchain(project):
    from langchain.agents.middleware.types import ModelRequest, ModelResponse, ToolCallRequest

    from skillrack.hosts.langchain import middleware

    async def listed():
        async def model(request):
            offered.extend(request.tools)
            return ModelResponse([])

        offered = []
        await adapter.awrap_model_call(ModelRequest(model=None, messages=[]), model)
        return offered

    async def call(name, arguments):
        # The adapter does this in the model's step, which also lists the tools.
        await view.check(name, arguments)
        request = ToolCallRequest({"id": "1", "name": name, "args": arguments}, None, {"messages": []}, None)
        return (await adapter.awrap_tool_call(request, None)).content

    async with registry_of(project) as registry:
        view = view_of(registry, project)
        adapter = middleware(view, max_chars=None)
        yield listed, call


@asynccontextmanager
async def gateway_on_stdio(project):
    async with piped({"command": SKILLRACK, "args": ["serve", *serve_options(project)]}) as end:
        yield end.tools, end.call


@asynccontextmanager
async def remote(project):
    """A second registry, whose one server is the gateway on HTTP."""
    from skillrack import Registry

    async def listed():
        await registry.reload()
        return registry.tools()

    async def call(name, arguments):
        if is_compact(project) and name != "search_tools":
            name, arguments = "call_tool", {"name": name, "arguments": arguments}
        return (await registry.call(f"far__{name}", arguments)).text

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    entry = {"url": f"http://127.0.0.1:{port}/mcp", "headers": {"Authorization": f"Bearer {TOKEN}"}}
    entry["auto_approve"] = ["call_tool"] * is_compact(project)
    async with running([SKILLRACK, "serve", f"--http={port}", *serve_options(project)]) as process:
        await until_listening(process, port)
        async with Registry(config={"mcpServers": {"far": entry}}) as registry:
            yield listed, call


@asynccontextmanager
async def command_line(project):
    def run(*words, given=""):
        return subprocess.run([SKILLRACK, *words, *options_of(project)], input=given, capture_output=True, text=True)

    async def listed():
        return json.loads(run("list", "--json").stdout)

    async def call(name, arguments):
        if name == "search_tools":
            return run("search", "--json", arguments["queries"][0]).stdout
        ended = run("call", name, "--args=-", given=json.dumps(arguments))
        return ended.stderr if ended.returncode else ended.stdout.removesuffix("\n")

    yield listed, call


INTERFACES = {
    **{how: partial(library, how=how) for how in ("async", "sync", "another loop")},
    **{module: partial(provider, module=module) for module in PROVIDERS},
    **{each.__name__: each for each in (openai_agents, pydantic_ai, langchain)},
    "gateway on stdio": gateway_on_stdio,
    "gateway on HTTP, as a remote server": remote,
    "command line": command_line,
}
