"""The TypeScript SDK's clients, and the official conformance suite."""

import asyncio
import json
import re
from dataclasses import replace

import pytest
from mcp_types import AudioContent, EmbeddedResource, ImageContent, TextResourceContents

from serve import functions, rig
from skillrack import Context, Registry, Result, ToolError, tool
from support import TOOLS, node_tool, system_tool, write_skill

# The registry carries no logging or sampling, and no resources but skills; streams cannot be resumed.
LEFT_OUT = {
    "logging-set-level",
    "tools-call-with-logging",
    "tools-call-sampling",
    "resources-read-text",
    "resources-read-binary",
    "resources-templates-read",
    "resources-subscribe",
    "resources-unsubscribe",
    "server-sse-polling",
}

IMAGE = ImageContent(data=functions.PIXEL, mime_type="image/png")
RESOURCE = EmbeddedResource(resource=TextResourceContents(uri="test://text", mime_type="text/plain", text="Embedded."))
RESULTS = {
    "test_simple_text": ["Text."],
    "test_image_content": [IMAGE],
    "test_audio_content": [AudioContent(data="UklGRg==", mime_type="audio/wav")],
    "test_embedded_resource": [RESOURCE],
    "test_multiple_content_types": ["Text.", IMAGE, RESOURCE],
}
ATTACHMENTS = {"test_prompt_with_image": IMAGE, "test_prompt_with_embedded_resource": RESOURCE}
CHOICES = [{"const": f"value{number}", "title": f"Choice {number}"} for number in (1, 2, 3)]
OPTIONS = {"type": "string", "enum": ["option1", "option2", "option3"]}
FORMS = {
    "test_elicitation": {"username": {"type": "string"}, "email": {"type": "string"}},
    "test_elicitation_sep1034_defaults": {
        "name": {"type": "string", "default": "John Doe"},
        "age": {"type": "integer", "default": 30},
        "score": {"type": "number", "default": 95.5},
        "status": {"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        "verified": {"type": "boolean", "default": True},
    },
    "test_elicitation_sep1330_enums": {
        "untitledSingle": OPTIONS,
        "titledSingle": {"type": "string", "oneOf": CHOICES},
        "legacyEnum": {"type": "string", "enum": ["opt1", "opt2", "opt3"], "enumNames": ["One", "Two", "Three"]},
        "untitledMulti": {"type": "array", "items": OPTIONS},
        "titledMulti": {"type": "array", "items": {"anyOf": CHOICES}},
    },
}
SCHEMA_2020 = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "$defs": {"address": {"type": "object", "properties": {"street": {"type": "string"}}}},
    "properties": {"address": {"$ref": "#/$defs/address"}},
    "additionalProperties": False,
}


async def output_of(*command, **options):
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE, **options)
    try:
        return (await process.communicate())[0].decode()
    finally:
        if process.returncode is None:
            process.kill()


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize(("sdk", "mode"), [("1", "legacy"), ("2", "auto")])
async def test_a_typescript_client_lists_calls_and_answers(url, folder, transport, sdk, mode):
    node_tool("conformance")
    job = {
        "modules": str(TOOLS / "node"),
        "sdk": sdk,
        "mode": mode,
        "runs": str(folder / "runs"),
        "form": rig.NAME_FORM,
    }
    if transport == "http":
        job |= {"url": f"{url}/mcp", "token": "bob"}
    else:
        job |= {"command": rig.SKILLRACK, "args": rig.SERVE[1:], "cwd": str(folder)}
    seen = json.loads(await output_of(system_tool("node"), rig.HERE / "client.mjs", json.dumps(job)))
    points = [{"x": 1, "y": 2}]
    assert seen.get("version") == (rig.MODERN if sdk == "2" else None)
    assert {"greet", "echo__read", "add"} <= set(seen["tools"])
    assert seen["points"] == (points if sdk == "2" else {"result": points})
    assert (seen["picture"], seen["failure"], seen["prompt"]) == ("image", "None are left.", "Say hello to Al.")
    assert json.loads(seen["answers"]) == [{"action": "accept", "content": {"name": "Ann"}}]
    assert (seen["approved"], len(seen["questions"])) == ("appended", 2)


def fixture_tool(name, schema=None):
    @tool(name=name, description="A fixture.", read_only=True, input_schema=schema or {})
    async def fixture(**arguments):
        if name not in RESULTS:
            raise ToolError("This tool fails on purpose.")
        return Result(RESULTS[name])

    return fixture


async def under_the_suites_names(call, proceed):
    """A server's tools have a prefix and a skill gives only text, which the suite does not allow for."""
    if call.name == "test_tool_with_progress":
        return await proceed(replace(call, name="up__count"))
    if call.name in FORMS:
        form = {"message": "Please.", "requestedSchema": {"type": "object", "properties": FORMS[call.name]}}
        return await proceed(replace(call, name="up__ask", arguments={"questions": [form]}))
    result = await proceed()
    return Result([ATTACHMENTS[call.name], *result.content]) if call.name in ATTACHMENTS else result


async def test_the_conformance_suite_passes(tmp_path):
    conformance, skills = node_tool("conformance"), tmp_path / "skills"
    write_skill(skills, "test_simple_prompt")
    write_skill(skills, "test_prompt_with_arguments", "{{arg1}} and {{arg2}}")
    write_skill(skills, "test_prompt_with_embedded_resource", "Read {{resourceUri}}.", "arguments: [resourceUri]")
    write_skill(skills, "test_prompt_with_image")
    tools = [fixture_tool(name) for name in (*RESULTS, *FORMS, "test_error_handling", "test_tool_with_progress")]
    tools.append(fixture_tool("json_schema_2020_12_tool", SCHEMA_2020))
    config = {"mcpServers": {"up": rig.UPSTREAM}}
    async with (
        Registry(skills=skills, config=config, tools=tools, middleware=[under_the_suites_names]) as registry,
        # The suite cannot send a token.
        rig.gateway(registry, authenticate=lambda request: Context()) as url,
    ):
        said = await output_of(conformance, "server", "--url", f"{url}/mcp", "--suite", "all", cwd=tmp_path)
    outcomes = re.findall(r"^\S+ ([\w-]+): (\d+) passed, (\d+) failed", said, re.MULTILINE)
    passed = {name for name, good, bad in outcomes if good != "0" and bad == "0"}
    assert len(outcomes) == 32, said
    assert {name for name, *_ in outcomes} - passed == LEFT_OUT, said
