import asyncio
import base64
import json

import anthropic as anthropic_sdk
import pytest
from google import genai
from mcp_types import AudioContent, BlobResourceContents, EmbeddedResource, ImageContent
from openai import OpenAI

from hosts.endpoint import REPLIES, either, objects
from skillrack import Registry, Result, hosts, tool
from skillrack.hosts import anthropic, gemini, openai_chat, openai_responses
from support import DEADLINE, echo_entry, write_skill

# Base64 with both of the characters that its two alphabets differ in.
PICTURE = ImageContent(data=base64.b64encode(b"\x89PNG\xfb\xff\xfe\xfb\xef\xbe").decode(), mime_type="image/png")


@tool(read_only=True)
def add(a: int, b: int = 0):
    return a + b


@tool(destructive=True)
def wipe():
    raise AssertionError("It was not approved.")


def giving(value):
    return tool(lambda: value, name="give", read_only=True)


@pytest.fixture(params=REPLIES)
def provider(request):
    return request.param


def results(messages):
    """Each answer's id, whether it is marked as an error, and its text, whatever the provider."""
    found = []
    for part in objects(messages):
        if response := either(part, "function_response"):
            ((key, text),) = response["response"].items()
            found.append((response["id"], key == "error", text))
        elif "tool_use_id" in part:
            found.append((part["tool_use_id"], part["is_error"], text_of(part["content"])))
        elif "tool_call_id" in part or part.get("type") == "function_call_output":
            text = text_of(part.get("output", part.get("content")))
            found.append((part.get("call_id", part.get("tool_call_id")), text.startswith("Error: "), text))
    return found


def text_of(content):
    return content if isinstance(content, str) else "\n".join(block["text"] for block in content if "text" in block)


async def run(provider, view, *calls, **options):
    return await getattr(hosts, provider).run(view, REPLIES[provider](calls), **options)


async def texts(provider, view, *calls, **options):
    return [text for _, _, text in results(await run(provider, view, *calls, **options))]


def talk_to_openai_chat(url, view):
    messages = [{"role": "user", "content": "Go."}]
    with OpenAI(base_url=url, api_key="unused") as client:
        while True:
            reply = client.chat.completions.create(model="m", messages=messages, tools=openai_chat.tools(view))
            yield reply
            messages += [reply.choices[0].message, *openai_chat.run_sync(view, reply)]


def talk_to_openai_responses(url, view):
    items = [{"role": "user", "content": "Go."}]
    with OpenAI(base_url=url, api_key="unused") as client:
        while True:
            reply = client.responses.create(model="m", input=items, tools=openai_responses.tools(view))
            yield reply
            items += [*reply.output, *openai_responses.run_sync(view, reply)]


def talk_to_anthropic(url, view):
    messages = [{"role": "user", "content": "Go."}]
    with anthropic_sdk.Anthropic(base_url=url, api_key="unused") as client:
        while True:
            reply = client.messages.create(model="m", max_tokens=99, messages=messages, tools=anthropic.tools(view))
            yield reply
            messages += [{"role": "assistant", "content": reply.content}, *anthropic.run_sync(view, reply)]


def talk_to_gemini(url, view):
    contents = [{"role": "user", "parts": [{"text": "Go."}]}]
    with genai.Client(api_key="unused", vertexai=False, http_options={"base_url": url}) as client:
        while True:
            reply = client.models.generate_content(model="m", contents=contents, config={"tools": gemini.tools(view)})
            yield reply
            contents += [reply.candidates[0].content, *gemini.run_sync(view, reply)]


def test_a_whole_tool_loop_through_the_real_sdk(provider, endpoint):
    calls = [("add", {"a": 2, "b": 3}), ("ad", {}), ("add", {"a": "x"}), ("wipe", {}), ("give", {})]
    endpoint.script += [calls, "Done."]
    with Registry(tools=[add, wipe, giving(["Look.", PICTURE])], approve=lambda request: False) as registry:
        talk = globals()[f"talk_to_{provider}"](endpoint.url, registry)
        first, last = next(talk), next(talk)
        talk.close()
        adapter = getattr(hosts, provider)
        assert adapter.run_sync(registry, last) == []
        assert adapter.run_sync(registry, first.model_dump()) == adapter.run_sync(registry, first)
    ids, errors, said = zip(*results(endpoint.requests[1]), strict=True)
    assert len(set(ids)) == len(calls)
    assert all(json.dumps(id) in first.model_dump_json() for id in ids)
    assert errors == (False, True, True, True, False)
    assert said[0] == "5"
    assert "Did you mean add?" in said[1]
    assert "Invalid arguments" in said[2]
    assert "not approved" in said[3]
    sent = json.dumps(endpoint.requests[1]).replace("-", "+").replace("_", "/")
    assert (PICTURE.data in sent) != ("[image: image/png]" in said[4])
    assert (PICTURE.data in sent) == (provider != "openai_chat")


@pytest.mark.parametrize("provider", ["openai_chat", "openai_responses"])
async def test_broken_json_is_answered(provider):
    async with Registry(tools=[add, giving("given")]) as registry:
        said = await texts(provider, registry, ("add", '{"a": 1, "b'), ("add", "[1]"), ("give", ""))
    assert "cut off" in said[0]
    assert "not a JSON object" in said[1]
    assert said[2] == "given"


@pytest.mark.parametrize("provider", ["anthropic", "openai_chat", "openai_responses"])
async def test_a_call_that_the_token_limit_stopped_does_not_run_though_it_parses(provider):
    reply = REPLIES[provider]([("add", {"a": 1}), ("give", {} if provider == "anthropic" else "")])
    if provider == "anthropic":
        reply["stop_reason"] = "max_tokens"
    elif provider == "openai_chat":
        reply["choices"][0]["finish_reason"] = "length"
    else:
        reply["output"][-1]["status"] = "incomplete"
    async with Registry(tools=[add, giving("given")]) as registry:
        whole, cut = results(await getattr(hosts, provider).run(registry, reply))
    assert whole[2] == "1"
    assert "cut off" in cut[2]


async def test_a_message_will_do_for_its_reply():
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
    seen, both = [], asyncio.Barrier(2)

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
    async with Registry(skills=tmp_path, tools=[giving("x" * 150_000)], watch=False) as registry:
        calls = [("give", {}), ("long", {}), ("call_tool", {"name": "long"})]
        cut, *skills = await texts(provider, registry.view(compact=True), *calls)
        assert cut.startswith("x" * 100_000 + "\n[Cut off: 100,000 of 150,000")
        assert skills == ["y" * 150_000] * 2
        assert (await texts(provider, registry, calls[0], max_chars=3))[0].startswith("xxx\n[Cut off")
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
async def test_what_a_provider_would_refuse_is_told_in_words(provider, value, text):
    async with Registry(tools=[giving(value)]) as registry:
        assert await texts(provider, registry, ("give", {})) == [text]


async def test_an_image_too_large_for_anthropic_is_named():
    async with Registry(tools=[giving(ImageContent(data="AAAA" * 2_000_000, mime_type="image/png"))]) as registry:
        assert await texts("anthropic", registry, ("give", {})) == ["[image: image/png]"]


async def test_a_pdf_goes_through_where_it_can(provider):
    contents = BlobResourceContents(uri="file:///a.pdf", mime_type="application/pdf", blob="JVBERi0x")
    async with Registry(tools=[giving(EmbeddedResource(resource=contents))]) as registry:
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
