"""The server scenarios that the official conformance suite requires for each protocol version."""

import json
import re
from dataclasses import replace
from itertools import count

import pytest
from mcp import Client
from mcp.server.mcpserver import MCPServer
from mcp_types import AudioContent, EmbeddedResource, ImageContent, TextResourceContents

from serve import functions, rig
from servers import featured
from skillrack import Context, Registry, Result, ToolError, tool
from support import node_tool, write_skill

# The gateway offers no logging, sampling or roots, which are deprecated.
NOT_SUPPORTED = {
    "2025-11-25": {"logging-set-level", "tools-call-with-logging", "tools-call-sampling"},
    "2026-07-28": {
        f"input-required-result-{name}"
        for name in ("basic-sampling", "basic-list-roots", "multiple-input-requests", "capability-check")
    },
}
# These two checks of `server-stateless` need a tool that requires sampling.
SAMPLING_CHECKS = {"sep-2575-server-rejects-undeclared-capability", "sep-2575-missing-capability-http-400"}

IMAGE = ImageContent(data=functions.PIXEL, mime_type="image/png")
RESOURCE = EmbeddedResource(resource=TextResourceContents(uri="test://text", mime_type="text/plain", text="Embedded."))
RESULTS = {
    "test_simple_text": ["Text."],
    "test_logging_tool": ["Text."],
    "with_header": ["Text."],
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
SCHEMAS = {
    "json_schema_2020_12_tool": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$defs": {"address": {"$anchor": "addressDef", "type": "object", "properties": {"street": {"type": "string"}}}},
        "properties": {"address": {"$ref": "#/$defs/address"}, "phone": {"type": "string"}},
        "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["address"]}]}],
        "if": {"required": ["phone"]},
        "then": {"maxProperties": 2},
        "else": {"required": ["address"]},
        "additionalProperties": False,
    },
    "with_header": {"properties": {"region": {"type": "string", "x-mcp-header": "Region"}}},
}
# The keys of the questions that each of these asks, one in each round.
ROUNDS = {
    "test_input_required_result_elicitation": ["user_name"],
    "test_input_required_result_request_state": ["confirm"],
    "test_input_required_result_multi_round": ["step1", "step2"],
    "test_input_required_result_tampered_state": ["confirm"],
    "test_input_required_result_prompt": ["context"],
    "test_streaming_elicitation": ["confirm"],
}


def fixture_tool(name):
    @tool(name=name, description="A fixture.", read_only=True, input_schema=SCHEMAS.get(name, {}))
    async def fixture(**arguments):
        if name not in RESULTS:
            raise ToolError("This tool fails on purpose.")
        return Result(RESULTS[name])

    return fixture


def resource_server():
    """The suite reads these by the server's own URIs."""
    server = MCPServer("resources", log_level="CRITICAL")
    for name in ("static-text", "watched-resource"):
        server.resource(f"test://{name}", name=name, description="A fixture.")(lambda: "Text.")
    server.resource("test://static-binary", name="binary", description="A fixture.", mime_type="image/png")(
        lambda: b"1"
    )
    server.resource("test://template/{id}/data", name="data")(lambda id: f"Data for {id}")
    return server


async def use_the_suites_names(call, proceed):
    """A server's tools have a prefix and a skill returns only text, which the suite does not allow for."""
    if call.name == "test_tool_with_progress":
        return await proceed(replace(call, name="up__count"))
    if call.name in FORMS:
        form = {"message": "Please.", "requestedSchema": {"type": "object", "properties": FORMS[call.name]}}
        return await proceed(replace(call, name="up__ask", arguments={"questions": [form]}))
    if call.name in ROUNDS:
        return await proceed(replace(call, name="modern__ask", arguments={"keys": ROUNDS[call.name]}))
    result = await proceed()
    return Result([ATTACHMENTS[call.name], *result.content]) if call.name in ATTACHMENTS else result


@pytest.fixture
async def url(tmp_path):
    skills = tmp_path / "skills"
    for name in ("test_simple_prompt", "test_prompt_with_image", "test_input_required_result_prompt", "a-resource"):
        write_skill(skills, name)
    write_skill(skills, "test_prompt_with_arguments", "{{arg1}} and {{arg2}}")
    write_skill(skills, "test_prompt_with_embedded_resource", "Read {{resourceUri}}.", "arguments: [resourceUri]")
    numbers = count()

    def trigger(name):
        @tool(name=name, description="Changes the lists of tools and of prompts.", read_only=True)
        def add_skill() -> None:
            write_skill(skills, f"new-{next(numbers)}")

        return add_skill

    names = {*RESULTS, *FORMS, *SCHEMAS, *ROUNDS, "test_error_handling", "test_tool_with_progress"}
    tools = [fixture_tool(name) for name in names - {"test_input_required_result_prompt"}]
    tools += [trigger("test_trigger_tool_change"), trigger("test_trigger_prompt_change")]
    config = {"mcpServers": {"up": rig.UPSTREAM, "modern": rig.MODERN_UPSTREAM, "files": Client(resource_server())}}
    async with (
        Registry(skills=skills, config=config, tools=tools, middleware=[use_the_suites_names]) as registry,
        # The suite cannot send a token.
        rig.gateway(registry, authenticate=lambda request: Context()) as address,
    ):
        yield f"{address}/mcp"


@pytest.mark.parametrize(("version", "required_count"), [("2025-11-25", 30), ("2026-07-28", 37)])
async def test_only_the_scenarios_of_unsupported_features_fail(url, tmp_path, version, required_count):
    conformance = node_tool("conformance", min_version=22)
    results = tmp_path / "results"
    await rig.output_of(conformance, "server", "--url", url, "--requirements", version, "-o", results, cwd=tmp_path)

    problems = {}
    for file in results.glob("*/checks.json"):
        scenario = re.fullmatch(r"server-(.+)-\d{4}-\d\d-\d\dT.+", file.parent.name)[1]
        # Tasks are an optional extension.
        if not scenario.startswith("tasks-"):
            checks = [check for check in json.loads(file.read_text()) if check["id"] not in SAMPLING_CHECKS]
            problems[scenario] = [check for check in checks if check["status"] in ("FAILURE", "WARNING")]
    assert len(problems) >= required_count
    assert {name: found for name, found in problems.items() if found and name not in NOT_SUPPORTED[version]} == {}
    assert [name for name in NOT_SUPPORTED[version] if not problems[name]] == []


@pytest.mark.parametrize("name", ["enumeration", "manifest"])
async def test_a_servers_skills_pass_the_scenarios_of_the_extension(tmp_path, name):
    conformance = node_tool("conformance", min_version=22)
    async with (
        Registry(config={"servers": {"s": Client(featured.build())}}) as registry,
        rig.gateway(registry, authenticate=lambda request: Context()) as address,
    ):
        options = ["--url", f"{address}/mcp", "--scenario", f"sep-2640-skills-{name}", "-o", tmp_path / "results"]
        await rig.output_of(conformance, "server", *options, cwd=tmp_path)
    [report] = tmp_path.rglob("checks.json")
    checks = json.loads(report.read_text())
    assert [check for check in checks if check["status"] in ("FAILURE", "WARNING")] == []
    assert any(check["status"] == "SUCCESS" for check in checks)
