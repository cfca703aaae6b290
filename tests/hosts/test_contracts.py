"""What the adapters rely on beyond the frameworks' public APIs. Check these before raising an upper bound."""

import agents
from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool as langchain_tool

from hosts.drivers import LangChain, OpenAIAgents, ScriptedModel
from hosts.replies import returning
from skillrack import Registry
from skillrack.hosts.langgraph_errors import is_unknown_tool_error


async def test_openai_agents_asks_the_private_hook_with_the_arguments_and_obeys_it(endpoint):
    asked = []

    async def needs_approval(agent, tool_name, run, arguments, call_id):
        asked.append({"agent": agent.name, "tool": tool_name, "arguments": arguments, "id": call_id})
        return True

    async with Registry(tools=[returning(1)]) as registry:
        host = OpenAIAgents(registry, endpoint)
        agent = host.agent()
        agent.mcp_servers[0].needs_approval = needs_approval
        host.script += [[("give", {"n": 1})]]
        (waiting,) = (await agents.Runner.run(agent, "Go.", run_config=host.config)).interruptions
    assert asked == [{"agent": "agent", "tool": "give", "arguments": {"n": 1}, "id": waiting.call_id}]


async def test_langgraphs_answer_to_an_unknown_tool_is_recognised():
    driver = LangChain(view=None, script=[[("missing", {}), ("known", {})], "Done."])
    known = langchain_tool("known", description="A tool.")(lambda: "Error: it failed.")
    state = await create_agent(ScriptedModel(driver=driver), [known]).ainvoke({"messages": [("user", "Go.")]})
    answers = {message.name: message for message in state["messages"] if isinstance(message, ToolMessage)}
    assert is_unknown_tool_error(answers["missing"], "missing")
    assert not is_unknown_tool_error(answers["known"], "known")
