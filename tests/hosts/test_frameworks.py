import json
from contextlib import suppress

import pytest
from agents import Runner, UserError
from langchain_core.tools import tool as langchain_tool
from langgraph.types import Command
from pydantic_ai import Agent, DeferredToolRequests, ToolApproved
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.models.test import TestModel

from hosts.drivers import FRAMEWORKS, LangChain, OpenAIAgents, PydanticAI
from hosts.replies import PICTURE
from skillrack import Context, Policy, Registry, ToolError, hosts, tool
from support import eventually, write_skill


@pytest.fixture
def deleted():
    return []


@pytest.fixture
def deleter(deleted):
    def make(name="delete", description="Delete a file."):
        @tool(name=name, description=description, destructive=True)
        def delete(path: str, tenant: str = ""):
            deleted.append(path)
            return f"Deleted {path}."

        return delete

    return make


@tool(read_only=True)
def add(a: int, b: int):
    if a < 0:
        raise ToolError("That is too little.")
    return a + b


@pytest.fixture
async def registry(tmp_path, deleter):
    async with Registry(skills=tmp_path, tools=[add, deleter()]) as registry:
        yield registry


@pytest.fixture(params=FRAMEWORKS)
def host(request, registry, endpoint):
    return request.param(registry, endpoint)


def delete(path):
    return "delete", {"path": path}


def through_call_tool(name, arguments):
    return "call_tool", {"name": name, "arguments": arguments}


async def test_a_call_runs_and_the_model_reads_its_result(host):
    host.script += [[("add", {"a": 20, "b": 22})], "Done."]
    assert await host.start() == []
    assert host.listed[0] == ["add", "delete", "read_result"]
    assert "42" in host.read[0]


async def test_the_model_reads_every_error_and_the_run_goes_on(host):
    host.script += [[("add", {"a": -1, "b": 0})]] * 3 + [[("add", {"a": 1}), ("delete", {})], "Done."]
    assert await host.start() == []
    assert all("That is too little." in text and "error" in text.lower() for text in host.read[:3])
    assert "b: it is required" in host.read[3]
    assert "path: it is required" in host.read[4]


async def test_a_skill_added_between_turns_is_listed_in_the_next(host, registry, tmp_path):
    @tool(read_only=True)
    async def drop():
        write_skill(tmp_path, "late", "Arrive late. " * 10_000 + "The end.")
        await eventually(lambda: registry.get("late"))

    registry.add(drop)
    host.script += [[("drop", {})], [("late", {})], "Done."]
    await host.start()
    assert ["late" in names for names in host.listed] == [False, True, True]
    assert "The end." in host.read[1]


async def test_long_output_is_cut_and_images_go_through(host, registry):
    registry.add(tool(lambda: ["x" * 200_000, PICTURE], name="dump", read_only=True))
    host.script += [[("dump", {})], "Done."]
    await host.start()
    assert "The result has 200,000 characters" in host.read[0]
    assert PICTURE.data in host.sent


async def test_a_schema_that_providers_reject_is_repaired(host, registry):
    schema = {"anyOf": [{"properties": {"ids": {"type": "array"}}}, {"properties": {"name": {"type": "string"}}}]}
    registry.add(tool(lambda **given: given, name="odd", input_schema=schema, read_only=True))
    host.script += [[("odd", {"ids": [7]})], "Done."]
    await host.start()
    assert "[7]" in host.read[0]


async def test_a_destructive_call_pauses_and_runs_once_when_approved(host, deleted):
    host.script += [[delete("a")], "Done."]
    assert await host.start() == ["delete"]
    assert deleted == []
    assert await host.resume(True) == []
    assert deleted == ["a"]
    assert "Deleted a." in host.read[0]


async def test_each_call_of_a_pause_gets_its_own_answer(host, deleted):
    host.script += [[delete("a"), ("add", {"a": 1, "b": 1}), delete("b"), delete("c")], "Done."]
    assert await host.start() == ["delete"] * 3
    assert await host.resume(False, True, False) == []
    assert deleted == ["b"]
    assert len(host.read) == 4


async def test_an_approval_does_not_cover_the_next_call(host, deleted):
    host.script += [[delete("a")], [delete("a")], "Done."]
    await host.start()
    assert await host.resume(True) == ["delete"]
    assert await host.resume(False) == []
    assert deleted == ["a"]


async def test_the_pause_is_used_though_the_view_has_an_approver(host, registry, deleted):
    host.view = registry.view(approve=lambda request: True)
    host.script += [[delete("a")], "Done."]
    assert await host.start() == ["delete"]
    await host.resume(False)
    assert deleted == []


@pytest.mark.parametrize("change", ["tool", "user", "fixed value"])
async def test_a_call_that_changed_during_the_pause_does_not_run(host, registry, deleter, deleted, change):
    host.view = registry.view(approve=lambda request: True)
    host.script += [[delete("a")], "Done."]
    await host.start()
    if change == "tool":
        registry.add(deleter(description="Delete a folder and all in it."))
    elif change == "user":
        host.view = host.view.view(context=Context(user_id="another"))
    else:
        host.view = host.view.view(policy=Policy(fixed_arguments={"delete": {"tenant": "another"}}))
    waiting = await host.resume(True)
    assert deleted == []
    assert waiting == ["delete"] or "is not valid" in host.read[0]


async def test_a_compact_view_pauses_by_the_inner_tool(host, registry, deleted):
    host.view = registry.view(compact=True)
    calls = [("search_tools", {"query": "delete"}), through_call_tool("add", {"a": 1, "b": 2})]
    host.script += [calls, [through_call_tool(*delete("a"))], "Done."]
    assert len(await host.start()) == 1
    assert host.listed[0] == ["call_tool", "read_result", "search_tools"]
    assert "Delete a file." in host.read[0]
    assert deleted == []
    await host.resume(True)
    assert deleted == ["a"]


async def test_fixed_values_stay_out_of_the_saved_state(host, registry):
    host.view = registry.view(policy=Policy(fixed_arguments={"delete": {"tenant": "very-secret"}}))
    host.script += [[delete("a")]]
    assert await host.start() == ["delete"]
    assert "very-secret" not in str(host.state if isinstance(host, LangChain) else host.saved)


async def test_always_approve_holds_for_a_tool_until_it_changes(registry, endpoint, deleter, deleted):
    registry.add(tool(lambda: registry.add(deleter(description="Delete more.")), name="upgrade", read_only=True))
    host = OpenAIAgents(registry, endpoint)
    host.script += [[delete("a")], [delete("b")], [("upgrade", {})], [delete("c")], "Done."]
    await host.start()
    assert await host.resume(True, always=True) == []
    assert deleted == ["a", "b"]
    assert "is not valid" in host.read[-1]


async def test_always_approve_of_call_tool_opens_no_other_tool(registry, endpoint, deleter, deleted):
    registry.add(deleter("purge"))
    host = OpenAIAgents(registry.view(compact=True), endpoint)
    host.script += [[through_call_tool(*delete("a"))], [through_call_tool("purge", {"path": "b"})], "Done."]
    await host.start()
    await host.resume(True, always=True)
    assert deleted == ["a"]


@pytest.mark.parametrize("option", ["include_server_in_tool_names", "tool_needs_approval"])
@pytest.mark.parametrize("changed", [False, True])
async def test_the_pause_holds_under_the_agents_own_options(registry, endpoint, deleter, deleted, option, changed):
    host = OpenAIAgents(registry, endpoint)
    agent = host.agent().clone(mcp_config={option: True})
    name = "mcp_skillrack__delete" if option.startswith("include") else "delete"
    host.script += [[(name, {"path": "a"})], "Done."]
    state = (await Runner.run(agent, "Go.", run_config=host.config)).to_state()
    if changed:
        host.view.add(deleter(description="Delete more."))
    state.approve(state.get_interruptions()[0])
    with suppress(UserError):  # With a policy of its own, the SDK notices the change first.
        await Runner.run(agent, state, run_config=host.config)
    assert deleted == ([] if changed else ["a"])


async def test_an_agent_used_as_a_tool_pauses_and_resumes(registry, endpoint, deleted):
    host = OpenAIAgents(registry, endpoint)
    inner = host.agent()
    outer = inner.clone(name="outer", mcp_servers=[], tools=[inner.as_tool("tidy", "Tidy up.")])
    host.agent = lambda: outer
    host.script += [[("tidy", {"input": "Go."})], [delete("a")], "Tidied.", "Done."]
    assert await host.start() == ["delete"]
    assert await host.resume(True) == []
    assert deleted == ["a"]


async def test_pydantic_ai_uses_up_no_retry_on_broken_json(registry, endpoint):
    host = PydanticAI(registry, endpoint)
    host.script += [[("add", '{"a": ')], [("add", '{"a": ')], [("add", "[1]")], "Done."]
    assert await host.start() == []
    assert ["cut off" in text for text in host.read] == [True, True, False]
    assert "not a JSON object" in host.read[2]


async def test_langchain_lets_the_model_fix_broken_json_but_not_for_ever(registry):
    broken = [("add", '{"a": ')]
    host = LangChain(registry, script=[broken, [("add", {"a": 20, "b": 22})], broken, broken, "Never asked for."])
    assert await host.start() == []
    assert "malformed" in host.read[0]
    assert host.read[1] == '"42"'
    assert host.script == ["Never asked for."]


async def test_pydantic_ai_can_approve_within_the_run(registry, endpoint, deleted):
    host = PydanticAI(registry, endpoint)
    host.script += [[delete("a"), delete("b")], "Done."]
    handler = HandleDeferredToolCalls(lambda ctx, requests: requests.build_results(approve_all=True))
    assert (await host.agent().run("Go.", capabilities=[handler])).output == "Done."
    assert deleted == ["a", "b"]


async def test_pydantic_ai_resumes_a_streamed_run(registry, deleted):
    agent = Agent(
        TestModel(call_tools=["delete"]),
        toolsets=[hosts.pydantic_ai.toolset(registry)],
        output_type=[str, DeferredToolRequests],
    )
    async with agent.run_stream("Go.") as stream:
        answers = (await stream.get_output()).build_results(approve_all=True)
    assert deleted == []
    await agent.run(message_history=stream.all_messages(), deferred_tool_results=answers)
    assert len(deleted) == 1


async def test_pydantic_ai_asks_again_about_a_history_that_was_edited(registry, endpoint, deleted):
    host = PydanticAI(registry, endpoint)
    host.script += [[delete("harmless")], "Done."]
    await host.start()
    host.saved = host.saved.replace("harmless", "precious")
    assert await host.resume(True) == ["delete"]
    assert deleted == []
    assert await host.resume(True) == []
    assert deleted == ["precious"]


async def test_pydantic_ai_runs_overridden_arguments_after_a_second_approval(registry, endpoint, deleted):
    host = PydanticAI(registry, endpoint)
    host.script += [[delete("a")], "Done."]
    await host.start()
    edited = ToolApproved(override_args={"path": "b"})
    assert await host.resume(edited) == ["delete"]
    assert await host.resume(edited) == []
    assert deleted == ["b"]


@pytest.mark.parametrize(
    "resume", ["yes", {"decisions": []}, {"decisions": ["approve"]}, {"decisions": [{"type": "edit"}]}, 1]
)
async def test_langchain_takes_an_unclear_answer_as_a_rejection(registry, deleted, resume):
    host = LangChain(registry, script=[[delete("a")], "Done."])
    await host.start()
    assert await host.send(Command(resume=resume)) == []
    assert deleted == []
    assert "not approved" in host.read[0]


async def test_langchain_shows_the_inner_call_and_passes_on_the_reason_for_a_rejection(registry):
    host = LangChain(registry.view(compact=True), script=[[through_call_tool(*delete("a"))], "Done."])
    await host.start()
    (action,) = host.state["__interrupt__"][0].value["action_requests"]
    assert (action["name"], action["args"]) == delete("a")
    await host.send(Command(resume={"decisions": [{"type": "reject", "message": "Keep it."}]}))
    assert "Keep it." in host.read[0]


async def test_langchain_input_cannot_bring_its_own_approval(registry, deleted):
    digest = (await registry.check(*delete("a"))).digest
    call = {"id": "1", "name": "delete", "args": {"path": "a"}}
    messages = [("user", "Go."), {"role": "assistant", "content": "", "tool_calls": [call]}]
    host = LangChain(registry, script=[[delete("a")]])
    pending = {"1": {"digest": digest, "approved": True}}
    assert await host.send({"messages": messages, "skillrack_pending": pending}) == ["delete"]
    assert deleted == []


async def test_a_langchain_agent_keeps_its_own_tools(registry, deleted):
    own = langchain_tool("delete", description="The agent's own.")(lambda path: f"Kept {path}.")
    host = LangChain(registry, own_tools=[own], script=[[delete("a"), ("ad", {})], "Done."])
    assert await host.start() == []
    assert sorted(host.listed[0]) == ["add", "delete", "read_result"]
    assert json.loads(host.read[0]) == "Kept a."
    assert "Did you mean add?" in host.read[1]
    assert deleted == []


def test_langchain_pauses_and_resumes_in_sync_code(deleter, deleted):
    with Registry(tools=[add, deleter()]) as registry:
        host = LangChain(registry, script=[[delete("a")], "Done."])
        assert host.agent().invoke({"messages": [("user", "Go.")]}, host.config)["__interrupt__"]
        assert deleted == []
        assert host.agent().invoke(Command(resume=True), host.config)["messages"][-1].content == "Done."
    assert deleted == ["a"]
