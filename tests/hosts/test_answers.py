import asyncio
import json

import anthropic as anthropic_sdk
import pytest
from google import genai
from mcp_types import AudioContent, BlobResourceContents, EmbeddedResource, ImageContent
from openai import OpenAI

from hosts.endpoint import REPLIES
from hosts.replies import PICTURE, results, returning, run, texts
from skillrack import Registry, Result, hosts, tool
from skillrack.hosts import anthropic, gemini, openai_chat, openai_responses
from support import DEADLINE, echo_entry, write_skill


@tool(read_only=True)
def add(a: int, b: int = 0):
    return a + b


@tool(destructive=True)
def wipe():
    raise AssertionError("It was not approved.")


def loop_with_openai_chat(url, view):
    messages = [{"role": "user", "content": "Go."}]
    with OpenAI(base_url=url, api_key="unused") as client:
        while True:
            reply = client.chat.completions.create(model="m", messages=messages, tools=openai_chat.tools(view))
            yield reply
            messages += [reply.choices[0].message, *openai_chat.run_sync(view, reply)]


def loop_with_openai_responses(url, view):
    items = [{"role": "user", "content": "Go."}]
    with OpenAI(base_url=url, api_key="unused") as client:
        while True:
            reply = client.responses.create(model="m", input=items, tools=openai_responses.tools(view))
            yield reply
            items += [*reply.output, *openai_responses.run_sync(view, reply)]


def loop_with_anthropic(url, view):
    messages = [{"role": "user", "content": "Go."}]
    with anthropic_sdk.Anthropic(base_url=url, api_key="unused") as client:
        while True:
            reply = client.messages.create(model="m", max_tokens=99, messages=messages, tools=anthropic.tools(view))
            yield reply
            messages += [{"role": "assistant", "content": reply.content}, *anthropic.run_sync(view, reply)]


def loop_with_gemini(url, view):
    contents = [{"role": "user", "parts": [{"text": "Go."}]}]
    with genai.Client(api_key="unused", vertexai=False, http_options={"base_url": url}) as client:
        while True:
            reply = client.models.generate_content(model="m", contents=contents, config={"tools": gemini.tools(view)})
            yield reply
            contents += [reply.candidates[0].content, *gemini.run_sync(view, reply)]


def test_a_complete_tool_loop_through_the_real_sdk(provider, endpoint):
    calls = [("add", {"a": 2, "b": 3}), ("ad", {}), ("add", {"a": "x"}), ("wipe", {}), ("give", {})]
    endpoint.script += [calls, "Done."]
    with Registry(tools=[add, wipe, returning(["Look.", PICTURE])], approve=lambda request: False) as registry:
        loop = globals()[f"loop_with_{provider}"](endpoint.url, registry)
        first = next(loop)
        last = next(loop)
        loop.close()
        adapter = getattr(hosts, provider)
        assert adapter.run_sync(registry, last) == []
        assert adapter.run_sync(registry, first.model_dump()) == adapter.run_sync(registry, first)
    ids, errors, answers = zip(*results(endpoint.requests[1]), strict=True)
    assert len(set(ids)) == len(calls)
    assert all(json.dumps(id) in first.model_dump_json() for id in ids)
    assert errors == (False, True, True, True, False)
    assert answers[0] == "5"
    assert "Did you mean add?" in answers[1]
    assert "Invalid arguments" in answers[2]
    assert "not approved" in answers[3]
    sent = json.dumps(endpoint.requests[1]).replace("-", "+").replace("_", "/")
    assert (PICTURE.data in sent) != ("[image: image/png]" in answers[4])
    assert (PICTURE.data in sent) == (provider != "openai_chat")


@pytest.mark.parametrize("provider", ["openai_chat", "openai_responses"])
async def test_broken_json_is_answered(provider):
    async with Registry(tools=[add, returning("given")]) as registry:
        answers = await texts(provider, registry, ("add", '{"a": 1, "b'), ("add", "[1]"), ("give", ""))
    assert "cut off" in answers[0]
    assert "not a JSON object" in answers[1]
    assert answers[2] == "given"


async def test_a_message_is_accepted_in_place_of_its_reply():
    async with Registry(tools=[add]) as registry:
        message = REPLIES["openai_chat"]([("add", {"a": 4})])["choices"][0]["message"]
        assert (await openai_chat.run(registry, message))[0]["content"] == "4"
        content = {"parts": [{"functionCall": {"name": "add", "args": {"a": 4}}}]}
        (answer,) = await gemini.run(registry, content)
        assert answer["parts"] == [{"function_response": {"name": "add", "response": {"output": "4"}}}]
        assert await gemini.run(registry, {"promptFeedback": {"blockReason": "SAFETY"}}) == []
        assert await gemini.run(registry, {"candidates": [{"finishReason": "SAFETY"}]}) == []


async def test_what_is_not_a_reply_is_refused(provider):
    async with Registry() as registry:
        with pytest.raises(TypeError, match="Pass the"):
            await getattr(hosts, provider).run(registry, iter(["a stream"]))


@pytest.mark.parametrize("compact", [False, True])
async def test_reads_run_together_and_writes_wait_their_turn(provider, compact):
    seen = []
    both = asyncio.Barrier(2)

    @tool(read_only=True)
    async def read(n: int):
        await asyncio.wait_for(both.wait(), DEADLINE)
        seen.append("read")
        return n

    @tool(idempotent=True, destructive=False)
    async def write(n: int):
        seen.append(f"begin {n}")
        for _ in range(10):
            await asyncio.sleep(0)
        seen.append(f"end {n}")
        return n

    calls = [(name, {"n": n}) for n, name in enumerate(["read", "read", "write", "write", "read", "read"])]
    if compact:
        calls = [("call_tool", {"name": name, "arguments": arguments}) for name, arguments in calls]
    async with Registry(tools=[read, write]) as registry:
        assert await texts(provider, registry.view(compact=compact), *calls) == list("012345")
    assert seen == ["read", "read", "begin 2", "end 2", "begin 3", "end 3", "read", "read"]


async def test_long_output_is_cut_but_never_a_skill(provider, tmp_path):
    write_skill(tmp_path, "long", "y" * 150_000)
    async with Registry(skills=tmp_path, tools=[returning("x" * 150_000)], watch=False) as registry:
        calls = [("give", {}), ("long", {}), ("call_tool", {"name": "long"})]
        cut, *skills = await texts(provider, registry.view(compact=True), *calls)
        assert "The result has 150,000 characters" in cut
        assert skills == ["y" * 150_000] * 2
        assert (await texts(provider, registry, calls[0], max_chars=3))[0].startswith("x\n[Cut from")
        assert await texts(provider, registry, calls[0], max_chars=None) == ["x" * 150_000]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("", "(no output)"),
        (Result(structured={"$ref": "#"}), '{"$ref": "#"}'),
        (AudioContent(data="AAAA", mime_type="audio/wav"), "[audio: audio/wav]"),
        (ImageContent(data="AAAA", mime_type="image/tiff"), "[image: image/tiff]"),
        (ImageContent(data="not base64!", mime_type="image/png"), "[image: image/png]"),
        (Result("half \ud83d"), "half ?"),
    ],
    ids=["nothing", "data", "audio", "tiff", "damaged", "surrogate"],
)
async def test_what_a_provider_would_refuse_is_replaced_by_text(provider, value, text):
    async with Registry(tools=[returning(value)]) as registry:
        assert await texts(provider, registry, ("give", {})) == [text]


async def test_a_pdf_goes_through_where_it_can(provider):
    contents = BlobResourceContents(uri="file:///a.pdf", mime_type="application/pdf", blob="JVBERi0x")
    async with Registry(tools=[returning(EmbeddedResource(resource=contents))]) as registry:
        sent = json.dumps(await run(provider, registry, ("give", {})))
    assert ("a.pdf, application/pdf]" if provider == "openai_chat" else contents.blob) in sent


async def test_a_servers_error_is_marked(provider):
    failure = {"isError": True, "content": [{"type": "text", "text": "No disk."}, PICTURE.model_dump(by_alias=True)]}
    async with Registry(config={"servers": {"s": echo_entry()}}) as registry:
        ((_, is_error, text),) = results(await run(provider, registry, ("s__read", {"answer": failure})))
    assert is_error
    assert "No disk." in text
    assert text.count("[image: image/png]") == 1


def test_a_closed_registry_still_answers_every_call(provider):
    with Registry(tools=[add]) as registry:
        pass
    messages = getattr(hosts, provider).run_sync(registry, REPLIES[provider]([("add", {"a": 1})] * 2))
    assert [is_error and "closed" in text for _, is_error, text in results(messages)] == [True, True]


async def test_run_sync_on_the_registrys_own_loop_says_what_to_do():
    async with Registry() as registry:
        with pytest.raises(RuntimeError, match=r"await run\("):
            anthropic.run_sync(registry, REPLIES["anthropic"]("Done."))


@pytest.mark.parametrize("function", [None, {"name": None}, {"name": ["add"]}])
async def test_a_chat_call_without_a_proper_name_is_answered(function):
    message = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
    async with Registry() as registry:
        (answer,) = await hosts.openai_chat.run(registry, message)
    assert answer["tool_call_id"] == "1"
    assert answer["content"].startswith("Error: There is no tool")


async def test_gemini_content_without_parts_made_no_calls():
    async with Registry() as registry:
        assert await hosts.gemini.run(registry, {"role": "model"}) == []
