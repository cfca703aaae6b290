"""Calls of a reply that was refused, filtered, cut off or still being streamed do not run."""

from typing import get_args

import pydantic_ai
import pytest
from anthropic.types.beta import BetaStopReason
from google.genai.types import FinishReason, GenerateContentResponse
from openai.types.chat import ChatCompletionChunk
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from hosts.drivers import LangChain, OpenAIAgents, PydanticAI
from hosts.endpoint import REPLIES
from hosts.replies import results
from skillrack import Registry, hosts, tool

CALLS = [("write", {"name": "first"}), ("write", {"name": "last"})]
ALL = ["first", "last"]
ALL_BUT_THE_LAST = ["first"]
NONE = []


@pytest.fixture
def runs():
    return []


@pytest.fixture
async def registry(runs):
    @tool(idempotent=True, destructive=False)
    def write(name: str = "default"):
        runs.append(name)
        return "Written."

    @tool(destructive=True)
    def delete():
        runs.append("deleted")

    async with Registry(tools=[write, delete]) as registry:
        yield registry


@pytest.fixture
def check(registry, runs):
    """Run a reply, and check that the expected calls ran and that each other one got a reason."""

    async def check(provider, reply, expected):
        answers = results(await getattr(hosts, provider).run(registry, reply))
        assert runs == expected
        reasons = [text for _, is_error, text in answers if is_error and "was not run" in text]
        assert len(reasons) == len(CALLS) - len(expected)

    return check


@pytest.mark.parametrize("reason", [*get_args(BetaStopReason), "a_future_reason", None])
async def test_every_stop_reason_of_anthropic(check, reason):
    expected = dict.fromkeys(("end_turn", "stop_sequence", "tool_use", "pause_turn", "compaction"), ALL)
    expected |= dict.fromkeys(("max_tokens", "model_context_window_exceeded"), ALL_BUT_THE_LAST)
    await check("anthropic", REPLIES["anthropic"](CALLS) | {"stop_reason": reason}, expected.get(reason, NONE))


@pytest.mark.parametrize(("reason", "expected"), [("refusal", NONE), ("max_tokens", ALL)])
async def test_anthropic_calls_that_text_follows(check, reason, expected):
    reply = REPLIES["anthropic"](CALLS) | {"stop_reason": reason}
    reply["content"].append({"type": "text", "text": "Next I"})
    await check("anthropic", reply, expected)


@pytest.mark.parametrize("reason", FinishReason)
async def test_every_finish_reason_of_gemini(check, reason):
    expected = {"STOP": ALL, "FINISH_REASON_UNSPECIFIED": ALL}
    expected |= dict.fromkeys(("MAX_TOKENS", "CONTINUATION"), ALL_BUT_THE_LAST)
    reply = REPLIES["gemini"](CALLS)
    reply["candidates"][0]["finishReason"] = reason.value
    await check("gemini", GenerateContentResponse.model_validate(reply), expected.get(reason.value, NONE))


async def test_a_gemini_candidate_keeps_its_finish_reason(check):
    await check("gemini", REPLIES["gemini"](CALLS)["candidates"][0] | {"finishReason": "SAFETY"}, NONE)


@pytest.mark.parametrize("fragment", [{"willContinue": True}, {"partialArgs": [{"jsonPath": "$.name"}]}])
async def test_a_fragment_of_a_gemini_call(check, fragment):
    content = REPLIES["gemini"](CALLS)["candidates"][0]["content"]
    content["parts"][-1]["functionCall"] |= fragment
    await check("gemini", content, ALL_BUT_THE_LAST)


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("stop", ALL),
        ("eos_token", ALL),
        (None, ALL),
        ("length", ALL_BUT_THE_LAST),
        ("content_filter", NONE),
        ("content_filter: OTHER", NONE),
        ("error", NONE),
    ],
)
async def test_finish_reasons_of_chat_completions(check, reason, expected):
    reply = REPLIES["openai_chat"](CALLS)
    reply["choices"][0]["finish_reason"] = reason
    await check("openai_chat", reply, expected)


async def test_a_chat_message_with_a_refusal(check):
    await check("openai_chat", REPLIES["openai_chat"](CALLS)["choices"][0]["message"] | {"refusal": "No."}, NONE)


async def test_a_fragment_of_a_chat_stream(registry, runs):
    call = {"index": 0, "id": "1", "type": "function", "function": {"name": "write", "arguments": ""}}
    choice = {"index": 0, "delta": {"role": "assistant", "tool_calls": [call]}}
    chunk = ChatCompletionChunk(id="c", object="chat.completion.chunk", created=1, model="m", choices=[choice])
    for fragment in (chunk, chunk.choices[0], chunk.model_dump()):
        with pytest.raises(TypeError, match="chunk of a stream"):
            await hosts.openai_chat.run(registry, fragment)
    for delta in (chunk.choices[0].delta, choice["delta"]):
        (answer,) = await hosts.openai_chat.run(registry, delta)
        assert "still being streamed" in answer["content"]
    assert runs == []
    await hosts.openai_chat.run(registry, {"message": choice["delta"], "finish_reason": "tool_calls"})
    assert runs == ["default"]


@pytest.mark.parametrize(
    ("status", "reason", "last_item", "expected"),
    [
        ("completed", None, "completed", ALL),
        ("completed", None, "incomplete", ALL_BUT_THE_LAST),
        (None, None, "in_progress", ALL_BUT_THE_LAST),
        ("incomplete", "max_output_tokens", "completed", ALL),
        ("incomplete", "max_output_tokens", None, ALL_BUT_THE_LAST),
        ("incomplete", "content_filter", "completed", NONE),
        *((status, None, "completed", NONE) for status in ("failed", "cancelled", "in_progress", "queued")),
    ],
)
async def test_statuses_of_responses(check, status, reason, last_item, expected):
    reply = REPLIES["openai_responses"](CALLS) | {"status": status, "incomplete_details": {"reason": reason}}
    reply["output"][-1]["status"] = last_item
    await check("openai_responses", reply, expected)


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"finish_reason": "tool_calls"}, ALL),
        ({"finish_reason": "length"}, ALL_BUT_THE_LAST),
        ({"done_reason": "length"}, ALL_BUT_THE_LAST),
        ({"finish_reason": "SAFETY"}, NONE),
        ({"stop_reason": "server_timeout"}, NONE),
        ({"stopReason": "guardrail_intervened"}, NONE),
        ({"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}, NONE),
    ],
)
async def test_langchain(registry, runs, metadata, expected):
    host = LangChain(registry, script=[CALLS, "Done."], response_metadata=metadata)
    await host.start()
    assert sorted(runs) == expected
    assert sum("was not run" in text for text in host.read) == len(CALLS) - len(expected)


async def test_langchain_does_not_pause_for_a_call_that_cannot_run(registry):
    host = LangChain(registry, script=[[("delete", {})], "Done."], response_metadata={"stop_reason": "refusal"})
    assert await host.start() == []
    assert "refusal" in host.read[0]


@pytest.mark.parametrize(("reason", "expected"), [("length", ALL_BUT_THE_LAST), ("content_filter", NONE)])
async def test_pydantic_ai_over_chat_completions(registry, runs, endpoint, reason, expected):
    def stop_early(reply):
        if endpoint.script:
            reply["choices"][0]["finish_reason"] = reason

    endpoint.edit_reply = stop_early
    host = PydanticAI(registry, endpoint)
    host.script += [CALLS, "Done."]
    await host.start()
    assert runs == expected
    assert "was not run" in host.read[-1]


async def test_pydantic_ai_with_a_reason_that_only_the_provider_has(registry, runs):
    details = {"finish_reason": "server_timeout"}
    replies = [ModelResponse([ToolCallPart("write", {})], provider_details=details), ModelResponse([TextPart("Done.")])]
    model = FunctionModel(lambda messages, info: replies.pop(0))
    result = await pydantic_ai.Agent(model, toolsets=[hosts.pydantic_ai.toolset(registry)]).run("Go.")
    assert runs == []
    assert b"was not run" in result.all_messages_json()


async def test_openai_agents_with_an_incomplete_call(registry, runs, endpoint):
    endpoint.edit_reply = lambda reply: endpoint.script and reply["output"][-1].update(status="incomplete")
    host = OpenAIAgents(registry, endpoint)
    host.script += [CALLS, "Done."]
    await host.start()
    assert runs == ALL_BUT_THE_LAST
    assert "cut off" in host.read[-1]
