"""With the Python SDK's client. A gateway on stdio is slow to start, so each such test covers several features."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest
from mcp.shared.exceptions import MCPError
from mcp_types import PromptReference

from serve import functions, rig
from skillrack import Policy, Registry, Result, tool
from support import DEADLINE, echo_entry, eventually, write_config, write_skill


async def test_tools_and_their_results_arrive_intact(connect, era):
    def wrapped(value):
        return {"result": value} if era == "legacy" else value

    async with connect() as client:
        assert client.protocol_version == ("2025-11-25" if era == "legacy" else era)
        tools = {each.name: each for each in (await client.list_tools()).tools}
        assert {"greet", "echo__read", "add"} <= set(tools)
        assert "audit" not in tools
        assert tools["add"].title == "Add two numbers"
        assert tools["add"].meta == {"component": "Sum"}
        assert tools["echo__read"].annotations.read_only_hint is True
        assert tools["echo__delete"].annotations.destructive_hint is True
        assert tools["origin"].output_schema["required"] == ["x", "y"]
        assert "tenant" not in tools["append"].input_schema["properties"]

        # The client holds each of these against the tool's output schema.
        assert (await client.call_tool("origin")).structured_content == {"x": 0, "y": 0}
        assert (await client.call_tool("points")).structured_content == wrapped([{"x": 1, "y": 2}])
        total = await client.call_tool("add", {"a": 2, "b": 3})
        assert total.structured_content == wrapped(5)
        assert total.content[0].text == "5"
        [image] = (await client.call_tool("picture")).content
        assert image.data == functions.PIXEL
        assert image.mime_type == "image/png"
        assert (await client.call_tool("greet", {"name": "Zoë"})).content[0].text == "Say hello to Zoë."

        failed = await client.call_tool("fail")
        assert failed.is_error is True
        assert failed.content[0].text == "None are left."
        assert failed.meta["skillrack/error"] == {"code": "out_of_stock", "details": {"left": 0}}
        with pytest.raises(MCPError, match="Did you mean add") as unknown:
            await client.call_tool("addd")
        assert unknown.value.code == -32602
        assert unknown.value.data["near"][0] == "add"


async def test_progress_questions_approval_and_cancellation_pass_through(connect, tmp_path):
    person = rig.Person(content={"name": "Ann"})
    reports = []

    async def note(*report):
        reports.append(report[:2])

    async with connect(elicitation_callback=person) as client:
        await client.call_tool("up__count", progress_callback=note)
        await eventually(lambda: reports == [(0, 100), (50, 100), (100, 100)])

        reports.clear()
        questions = [rig.NAME_FORM, {"mode": "url", "message": "Sign in.", "url": "https://example.com/in"}]
        asked = await client.call_tool("up__ask", {"questions": questions}, progress_callback=note)
        assert json.loads(asked.content[0].text) == [
            {"action": "accept", "content": {"name": "Ann"}},
            {"action": "accept"},
        ]
        assert person.asked[0].requested_schema == rig.NAME_FORM["requestedSchema"]
        assert person.asked[1].url == "https://example.com/in"
        await eventually(lambda: reports == [(100, 100)])

        runs = tmp_path / "runs"
        assert not (await client.call_tool("append", {"path": str(runs)})).is_error
        assert runs.read_text() == "ran acme-secret\n"
        shown = person.asked[-1].message
        assert all(part in shown for part in ("append", "destructive", str(runs)))
        assert "acme-secret" not in shown
        for person.action in ("decline", "cancel"):
            refused = await client.call_tool("append", {"path": str(runs)})
            assert refused.meta["skillrack/error"]["code"] == "denied"
        assert runs.read_text() == "ran acme-secret\n"

        marker = tmp_path / "marker"
        hanging = asyncio.create_task(client.call_tool("up__hang", {"marker": str(marker)}))
        await eventually(lambda: rig.text_of(marker) == "started")
        hanging.cancel()
        await eventually(lambda: rig.text_of(marker) == "cancelled")
        assert not (await client.call_tool("origin")).is_error


async def test_a_client_hears_when_skills_and_servers_change(connect, era, folder):
    heard = set()

    async def hear(message):
        heard.add(getattr(message, "method", None))

    async def listen(subscription):
        kinds = {"ToolsListChanged": "tools", "PromptsListChanged": "prompts"}
        async for event in subscription:
            heard.add(f"notifications/{kinds[type(event).__name__]}/list_changed")

    async with connect(message_handler=hear) as client, AsyncExitStack() as stack:
        assert client.server_capabilities.tools.list_changed
        if era != "legacy":
            listening = client.listen(tools_list_changed=True, prompts_list_changed=True)
            stack.callback(asyncio.create_task(listen(await stack.enter_async_context(listening))).cancel)
        # An older client opens its stream in the background, so the first edit may come too soon for it.
        async with asyncio.timeout(DEADLINE):
            for number in range(1000):
                write_skill(folder / "skills", f"new-{number}")
                while f"new-{number}" not in [each.name for each in (await client.list_prompts()).prompts]:
                    await asyncio.sleep(0.01)
                if {"notifications/tools/list_changed", "notifications/prompts/list_changed"} <= heard:
                    break

        write_config(folder, {"mcpServers": {"up": rig.UPSTREAM}})
        async with asyncio.timeout(DEADLINE):
            heard.clear()
            await eventually(lambda: "notifications/tools/list_changed" in heard)
            while "echo__read" in [each.name for each in (await client.list_tools()).tools]:
                await asyncio.sleep(0.01)


async def test_a_change_that_the_caller_cannot_see_causes_no_notification(url, registry, folder):
    @tool(roles=["admin"])
    def hidden(): ...

    wanted = {"toolsListChanged": True, "promptsListChanged": True}
    request = rig.modern("subscriptions/listen", notifications=wanted)
    async with rig.http(url) as client, client.stream("POST", **request) as response:
        methods = (json.loads(line[5:])["method"] async for line in response.aiter_lines() if line.startswith("data:"))
        assert await anext(methods) == "notifications/subscriptions/acknowledged"
        registry.add(hidden)
        write_skill(folder / "skills", "deploy", header="disable-model-invocation: true")
        assert await anext(methods) == "notifications/prompts/list_changed"
        write_skill(folder / "skills", "greet", "Wave to {{name}}.")
        assert await anext(methods) == "notifications/tools/list_changed"


async def test_a_compact_gateway_lists_two_tools_and_reaches_all(folder):
    person = rig.Person()
    async with rig.over_stdio(folder, "legacy", "--compact", elicitation_callback=person) as client:
        assert [each.name for each in (await client.list_tools()).tools] == ["call_tool", "search_tools"]
        assert '"add"' in (await client.call_tool("search_tools", {"query": "add"})).content[0].text
        inner = {"name": "append", "arguments": {"path": str(folder / "runs")}}
        assert (await client.call_tool("call_tool", inner)).content[0].text == "appended"
        assert person.asked[0].message.startswith("append needs approval")
        assert [each.name for each in (await client.list_prompts()).prompts] == ["greet"]
        assert "Did you mean add" in (await client.call_tool("call_tool", {"name": "addd"})).content[0].text


async def test_skills_are_prompts_with_typed_arguments(tmp_path, era):
    header = "arguments:\n  env: {enum: [prod, preview, dev], description: Where}\n  count: {type: integer, default: 1}"
    write_skill(tmp_path, "deploy", "Deploy {{count}} to {{env}}.", f"disable-model-invocation: true\n{header}")
    write_skill(tmp_path, "lore", header="user-invocable: false")
    async with (
        Registry(skills=tmp_path, tools=[functions.add]) as registry,
        rig.gateway(registry) as url,
        rig.over_http(url, era) as client,
    ):
        assert [each.name for each in (await client.list_tools()).tools] == ["add", "lore"]
        with pytest.raises(MCPError, match="There is no tool"):
            await client.call_tool("deploy", {"env": "prod"})
        [prompt] = (await client.list_prompts()).prompts
        described = [(each.name, each.required, each.description) for each in prompt.arguments]
        assert described == [("env", True, "Where"), ("count", False, None)]
        for count, expected in (("3", 3), ("", 1)):
            [message] = (await client.get_prompt("deploy", {"env": "prod", "count": count})).messages
            assert message.role == "user"
            assert message.content.text == f"Deploy {expected} to prod."
        offered = await client.complete(PromptReference(name="deploy"), {"name": "env", "value": "pr"})
        assert offered.completion.values == ["prod", "preview"]
        with pytest.raises(MCPError, match="count"):
            await client.get_prompt("deploy", {"env": "prod", "count": "many"})
        for name in ("lore", "add"):
            with pytest.raises(MCPError, match="There is no prompt"):
                await client.get_prompt(name)


async def test_a_prompt_under_an_ask_pattern_needs_approval(registry, era):
    person = rig.Person()
    async with (
        rig.gateway(registry.view(policy=Policy(ask="greet"))) as url,
        rig.over_http(url, era, elicitation_callback=person) as client,
    ):
        assert (await client.get_prompt("greet", {"name": "Al"})).messages[0].content.text == "Say hello to Al."
        person.action = "decline"
        with pytest.raises(MCPError, match="declined"):
            await client.get_prompt("greet")


async def test_odd_definitions_and_results_cost_no_other_tool(era):
    odd = [
        {"name": "hints", "annotations": {"readOnlyHint": "sure", "title": 5, "requires_approval": True}},
        {"name": "nothing", "outputSchema": {"type": ["integer", "null"]}, "annotations": {"readOnlyHint": True}},
    ]

    @tool(read_only=True)
    def unwritable():
        return Result(structured={"value": object()})

    async with (
        Registry(config={"mcpServers": {"odd": echo_entry(odd)}}, tools=[unwritable]) as registry,
        rig.gateway(registry) as url,
        rig.over_http(url, era) as client,
    ):
        hints, *_ = (await client.list_tools()).tools
        assert hints.annotations.read_only_hint is None
        assert hints.annotations.destructive_hint is True
        failed = await client.call_tool("unwritable")
        assert failed.is_error is True
        assert failed.meta["skillrack/error"]["code"] == "invalid_output"
        assert not (await client.call_tool("odd__nothing", {"answer": {"structuredContent": None}})).is_error


async def test_two_hundred_clients_at_once_each_get_their_own_answers(url):
    async def one(client, number):
        handshake = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "c", "version": "1"}}
        greeted = await client.post(
            "/mcp", json={"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": handshake}
        )
        call = {"name": "echo__read", "arguments": {"number": number}}
        session = {"Mcp-Session-Id": greeted.headers["mcp-session-id"]}
        old = {
            "url": "/mcp",
            "headers": session,
            "json": {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call},
        }
        answers = [await client.post(**request) for request in (old, rig.modern("tools/call", **call))]
        return [answer.json()["result"]["structuredContent"]["arguments"]["number"] for answer in answers]

    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(rig.http(url, verify=False)) for _ in range(200)]
        assert await asyncio.gather(*map(one, clients, range(200))) == [[number] * 2 for number in range(200)]
