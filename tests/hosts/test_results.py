"""What a model gets of a result's structured data and media."""

import base64
import io
import json
import random
import sys

import pytest
from mcp_types import BlobResourceContents, EmbeddedResource, ImageContent
from PIL import Image

from hosts.drivers import FRAMEWORKS, LangChain, PydanticAI, ScriptedModel
from hosts.endpoint import REPLIES
from hosts.replies import PICTURE, png, returning, run, texts
from skillrack import Policy, Registry, Result, ToolError, hosts, tool
from support import echo_entry, node_tool


def jpeg(width, height):
    """The headers of a JPEG, as base64."""
    metadata = b"\xff\xe0\0\x10JFIF\0" + bytes(9)
    frame = b"\xff\xc0\0\x0b\x08" + height.to_bytes(2) + width.to_bytes(2) + b"\x01\x01\x11\0"
    return base64.b64encode(b"\xff\xd8" + metadata + frame).decode()


def image(data, mime_type="image/png"):
    return ImageContent(data=data, mime_type=mime_type)


@pytest.mark.parametrize(
    ("content", "data"),
    [
        (["5"], {"result": 5}),
        (["5"], {"result": "5"}),
        (["true"], {"result": True}),
        (["a", "1"], {"result": ["a", "1"]}),
        (['{"id": 1}', '{"id": 2}'], {"result": [{"id": 1}, {"id": 2}]}),
        (['{\n  "b": "\\u00e9",\n  "a": 1.0\n}'], {"a": 1, "b": "é"}),
        (["Line one.\nLine two.\n"], {"content": "Line one.\nLine two.\n"}),
        (["Deleted."], {"success": True, "message": "Deleted."}),
        (["out\n\n[stderr]\nerr\n"], {"returncode": 0, "stdout": "out\n", "stderr": "err\n"}),
    ],
)
def test_data_that_the_text_carries_is_not_repeated(content, data):
    assert Result(content, data).text == "\n".join(content)


@pytest.mark.parametrize(
    ("text", "data"),
    [
        ("Found 2.", {"names": ["ash", "elm"]}),
        ("Found 2.", {"ids": [2]}),
        ("Found 2.", {"id": 2}),
        ("The total is 42.", {"total": 42}),
        ('{"a": [1], "b": 2}', {"a": [1]}),
        ("The total is 42.5", {"total": 42}),
        ("All done.", {"grade": "A"}),
        ("Checked.", {"success": False}),
        ("Searched.", {"matches": []}),
        ("ash and elm", {"ages": {"ash": None}}),
        ('{"a": 1}', {"a": 1, "next_page": "p2"}),
        ("Counted.", 0),
    ],
)
async def test_data_that_the_text_lacks_follows_it(provider, text, data):
    result = Result(text, data)
    assert result.text == f"{text}\n{json.dumps(data)}"
    async with Registry(tools=[returning(result)]) as registry:
        assert await texts(provider, registry, ("give", {})) == [result.text]


def random_data(rng, words, depth):
    kind = rng.randrange(4 if depth else 2)
    if kind < 2:
        words.append(f"word{len(words)}x" if kind else 1000 + len(words))
        return words[-1]
    items = [random_data(rng, words, depth - 1) for _ in range(rng.randint(1, 3))]
    return items if kind == 2 else {f"key{n}": item for n, item in enumerate(items)}


def test_every_value_of_the_data_is_in_the_text_and_json_is_never_repeated():
    rng = random.Random(14)
    for _ in range(500):
        words = []
        data = random_data(rng, words, 3)
        summary = " ".join(map(str, rng.sample(words, rng.randint(0, len(words)))))
        assert all(str(word) in Result(summary, data).text for word in words)
        as_json = json.dumps(data, indent=rng.choice([None, 2]))
        assert Result(as_json, rng.choice([data, {"result": data}])).text == as_json


def test_a_long_value_that_is_almost_base64_is_read_in_linear_time():
    assert Result(structured=["\n" * 1_000_000 + "!"]).text.endswith('!"]')


async def test_nan_and_infinity_reach_a_model_by_name(provider):
    async def supply(call, proceed):
        return Result(structured={"values": [float("nan"), float("-inf"), 1.5]})

    async with Registry(tools=[returning(1)], middleware=[supply]) as registry:
        assert await texts(provider, registry, ("give", {})) == ['{"values": ["NaN", "-Infinity", 1.5]}']


@pytest.mark.parametrize(
    "result",
    [
        Result([PICTURE], {"content": [PICTURE.model_dump(by_alias=True)]}),
        Result([PICTURE], {"png": PICTURE.data, "title": "Home"}),
        Result([PICTURE, json.dumps({"png": PICTURE.data})]),
        Result("Rendered.", {"url": f"data:image/png;base64,{PICTURE.data}"}),
        Result(structured={"file": {"mimeType": "application/zip", "blob": "UEsD" + PICTURE.data}}),
        {"pages": [PICTURE.data]},
    ],
    ids=["repeated block", "field", "text", "data URL", "declared type", "function's data"],
)
async def test_media_data_is_never_sent_as_text(provider, result):
    async with Registry(tools=[returning(result)]) as registry:
        (text,) = await texts(provider, registry, ("give", {}))
    assert PICTURE.data not in text


async def test_base64_inside_a_text_file_stays(provider):
    page = f'<img src="data:image/png;base64,{PICTURE.data}">'
    async with Registry(tools=[returning(Result(page, {"content": page}))]) as registry:
        assert await texts(provider, registry, ("give", {})) == [page]


async def test_the_filesystem_server_sends_each_file_once(tmp_path):
    data = png(padding=bytes(100_000))
    for name in ("shot.png", "archive.bin"):
        (tmp_path / name).write_bytes(base64.b64decode(data))
    (tmp_path / "sound.wav").write_bytes(b"RIFF\0\0\0\0WAVE" + bytes(100_000))
    (tmp_path / "note.txt").write_text("Hello.\n")
    entry = {"command": node_tool("mcp-server-filesystem"), "args": [str(tmp_path)]}
    async with Registry(config={"servers": {"files": entry}}) as registry:

        async def read(tool_name, name):
            (message,) = await run("anthropic", registry, (f"files__{tool_name}", {"path": str(tmp_path / name)}))
            return message["content"][0]["content"]

        (block,) = await read("read_media_file", "shot.png")
        assert block["source"]["data"] == data
        assert await read("read_media_file", "sound.wav") == "[audio: audio/wav]"
        assert len(json.dumps(await read("read_media_file", "archive.bin"))) < len(data) + 500
        assert await read("read_text_file", "note.txt") == "Hello.\n"


@pytest.mark.parametrize(
    ("block", "sent_as"),
    [
        (image(jpeg(1, 1), "image/png"), "image/jpeg"),
        (image(png(), "application/octet-stream"), "image/png"),
        (image(base64.encodebytes(base64.b64decode(png())).decode().rstrip("=\n")), "image/png"),
        (image(base64.urlsafe_b64encode(base64.b64decode(png(padding=b"\xff" * 9))).decode()), "image/png"),
        (EmbeddedResource(resource=BlobResourceContents(uri="file:///a", blob=png())), "image/png"),
        (image(png(padding=bytes(4_000_000))), "image/png"),
        (image(jpeg(1280, 9000)), None),
        (image(png(8001, 8000)), None),
        (image(base64.b64encode(b"<html>404</html>").decode()), None),
        (image(png() + "!"), None),
    ],
    ids=[
        "jpeg",
        "unlabelled",
        "wrapped",
        "URL",
        "blob",
        "large",
        "headers alone",
        "too many pixels",
        "html",
        "damaged",
    ],
)
async def test_an_image_is_sent_as_what_its_bytes_are_or_not_at_all(block, sent_as):
    async with Registry(tools=[returning(block)]) as registry:
        (message,) = await run("anthropic", registry, ("give", {}))
    content = message["content"][0]["content"]
    if sent_as:
        assert content[0]["source"]["media_type"] == sent_as
        base64.b64decode(content[0]["source"]["data"], validate=True)
    else:
        assert content == "[image: image/png]"


@pytest.mark.parametrize(("model", "has_parts"), [("gemini-2.5-flash", False), ("gemini-3-pro", True), (None, True)])
async def test_gemini_2_gets_a_label_for_media(model, has_parts):
    async with Registry(tools=[returning(PICTURE)]) as registry:
        (message,) = await hosts.gemini.run(registry, REPLIES["gemini"]([("give", {})]) | {"modelVersion": model})
    response = message["parts"][0]["function_response"]
    assert ("parts" in response) == has_parts
    assert has_parts or response["response"] == {"output": "[image: image/png]"}


@pytest.mark.parametrize("framework", FRAMEWORKS)
async def test_a_framework_gets_a_screenshot_scaled_down(framework, endpoint):
    async with Registry(tools=[returning(image(png(2500, 100)))]) as registry:
        host = framework(registry, endpoint)
        host.script += [[("give", {})], "Done."]
        await host.start()
    assert png(2000, 80)[:32] in host.sent
    assert "Multiply its coordinates by 1.25." in host.sent


def encoded(picture, format, **options):
    picture.save(file := io.BytesIO(), format, **options)
    return base64.b64encode(file.getvalue()).decode()


async def sent_to_anthropic(*blocks):
    async with Registry(tools=[returning(Result(blocks))]) as registry:
        (message,) = await run("anthropic", registry, ("give", {}))
    return message["content"][0]["content"]


def opened(block):
    return Image.open(io.BytesIO(base64.b64decode(block["source"]["data"])))


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        ("PNG", "RGBA", {}),
        ("JPEG", "CMYK", {}),
        ("GIF", "P", {}),
        ("WEBP", "RGB", {}),
        ("WEBP", "RGBA", {}),
        ("WEBP", "RGB", {"lossless": True}),
    ],
)
async def test_only_an_image_past_2000_pixels_is_scaled_down(format, mode, options):
    fitting, tall = (encoded(Image.new(mode, (30, height)), format, **options) for height in (2000, 3000))
    first, second, _ = await sent_to_anthropic(image(fitting), image(tall))
    assert first["source"]["data"] == fitting
    assert opened(second).size == (20, 2000)
    assert second["source"]["media_type"] == opened(second).get_format_mimetype()


async def test_a_photo_past_5_mib_becomes_a_jpeg():
    noise = Image.frombytes("RGB", (1200, 1200), random.Random(1).randbytes(1200 * 1200 * 3))
    (block,) = await sent_to_anthropic(image(encoded(noise, "PNG", compress_level=0)))
    assert (opened(block).format, opened(block).size) == ("JPEG", (1200, 1200))


async def test_a_16_bit_image_keeps_its_brightness_when_it_is_scaled():
    block, _ = await sent_to_anthropic(image(encoded(Image.new("I;16", (2500, 10), 100 * 257), "PNG")))
    assert opened(block).convert("L").getpixel((0, 0)) == 100


async def test_without_pillow_the_label_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert 'extra "images"' in await sent_to_anthropic(image(png(2001, 1)))


def blob(data, mime_type):
    resource = {"uri": "a://b", "mimeType": mime_type, "blob": base64.b64encode(data).decode()}
    return {"type": "resource", "resource": resource}


@pytest.mark.parametrize(
    ("data", "mime_type", "text"),
    [
        ("\ufeffZürich,7".encode(), "text/csv; charset=utf-8", "Zürich,7"),
        (b"{}", "application/ld+json", "{}"),
        (b"a: 1", "application/x-yaml", "a: 1"),
        (b"print(1)", "application/octet-stream", "print(1)"),
        (b"\0\1", "application/octet-stream", None),
        (b"\xff", "text/plain", None),
        (b"PK", "application/zip", None),
    ],
)
async def test_a_blob_is_read_if_it_is_text(provider, data, mime_type, text):
    async with Registry(tools=[returning(EmbeddedResource.model_validate(blob(data, mime_type)))]) as registry:
        assert await texts(provider, registry, ("give", {})) == [text or f"[file: a://b, {mime_type}]"]


@pytest.mark.parametrize(
    ("data", "text"),
    [("aXMgaXQgcmVhbGx5IHNvPz8_", "is it really so???"), ("aGVsbG8=d29ybGQ=", "[file: a://b, text/plain]")],
    ids=["URL-safe", "encoded in pieces"],
)
def test_a_part_of_a_blob_never_passes_for_the_whole(data, text):
    resource = BlobResourceContents(uri="a://b", mime_type="text/plain", blob=data)
    assert Result([EmbeddedResource(resource=resource)]).text == text


async def test_a_servers_own_short_credential_is_masked_in_a_blob():
    block = blob(b"The key is q7Zk9xW2m.", "text/plain")
    answer = {"content": [block], "structuredContent": {"file": block["resource"]["blob"]}}
    async with Registry(config={"servers": {"s": echo_entry() | {"env": {"API_KEY": "q7Zk9xW2m"}}}}) as registry:
        text = (await registry.call("s__read", {"answer": answer})).text
    assert text.startswith("The key is ***.")
    assert block["resource"]["blob"] not in text


def model_with(**fields):
    return type("Model", (ScriptedModel,), {"__annotations__": dict.fromkeys(fields, object), **fields})


@pytest.mark.parametrize(
    ("fields", "metadata", "gets_image"),
    [
        ({}, {"stop_reason": "tool_use"}, True),
        ({}, {"finish_reason": "tool_calls"}, False),
        ({"profile": {"image_tool_message": False}}, {}, False),
        ({"use_responses_api": True}, {}, True),
        ({"use_responses_api": False}, {"object": "response"}, False),
        ({"use_responses_api": None}, {"object": "response"}, True),
        ({"use_responses_api": None}, {"finish_reason": "stop"}, False),
    ],
)
async def test_langchain_sends_no_image_in_a_chat_completions_tool_message(fields, metadata, gets_image):
    async with Registry(tools=[returning(["Look.", PICTURE])]) as registry:
        script = [[("give", {})], "Done."]
        host = LangChain(registry, script=script, response_metadata=metadata, model_class=model_with(**fields))
        await host.start()
    assert PICTURE.data in host.sent if gets_image else json.loads(host.read[0]) == "Look.\n[image: image/png]"
    assert PICTURE.data in str(host.state["messages"])


async def test_pydantic_ai_leaves_an_open_object_open(endpoint):
    schema = {"type": "object", "properties": {"labels": {"type": "object", "properties": {}}}, "required": ["labels"]}
    async with Registry(tools=[tool(lambda labels: 1, name="tag", input_schema=schema, read_only=True)]) as registry:
        host = PydanticAI(registry, endpoint)
        host.script += ["Done."]
        await host.start()
    _, sent = endpoint.requests[0]["tools"]
    assert not sent["function"].get("strict")
    assert '"additionalProperties": false' not in json.dumps(sent)


async def test_an_invalid_output_keeps_the_content_without_fixed_values(provider):
    error = ToolError("invalid_output", "It does not fit.")
    invalid = Result(["Made order 7 for very-secret.", PICTURE], {"cost": "high"}, error)
    order = tool(lambda tenant: invalid, name="order", read_only=True)
    async with Registry(tools=[order], policy=Policy(fixed_arguments={"order": {"tenant": "very-secret"}})) as registry:
        (text,) = await texts(provider, registry, ("order", {}))
    assert text.endswith(
        'It does not fit.\nThe tool returned:\nMade order 7 for ***.\n[image: image/png]\n{"cost": "high"}'
    )


async def test_a_servers_summary_is_followed_by_its_data(provider):
    answer = {"content": [{"type": "text", "text": "Found 1."}], "structuredContent": {"names": ["elm"]}}
    async with Registry(config={"servers": {"s": echo_entry()}}) as registry:
        assert await texts(provider, registry, ("s__read", {"answer": answer})) == ['Found 1.\n{"names": ["elm"]}']
