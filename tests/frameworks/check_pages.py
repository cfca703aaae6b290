"""The pages for frameworks with no adapter, each with its framework's current release, against the scripted endpoint.

`make test-frameworks` runs this file. It installs gigabytes, so its name keeps it out of `make test`.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from uv import find_uv_bin

from hosts.endpoint import Endpoint, declared, objects
from hosts.replies import PICTURE, results
from servers.test_features import FEATURED
from support import REPO, TOOLS, notes_entry, write_config, write_skill
from support.manual import FRAMEWORK_PAGES, blocks

pytestmark = pytest.mark.timeout(1200)

# A page gets only these variables and the endpoint's, so it has none of the user's keys or settings.
NO_TELEMETRY = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "DO_NOT_TRACK": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
}
# LlamaIndex refuses a model that it does not know, and LiteLLM reads the provider from the name.
MODELS = {"google-adk": "gemini-3-pro", "llamaindex": "gpt-4o", "litellm": "openai/scripted"}
TEXT_ONLY = ("crewai", "litellm", "ollama")

# Frameworks add types, require optional fields, close objects, and take some names for their own parameters.
SCHEMA = {
    "type": "object",
    "properties": {
        "query": {"type": "string", "description": "Some words.", "minLength": 1},
        "limit": {"type": "integer", "description": "How many.", "default": 10},
        "order": {"type": "string", "description": "Which first.", "enum": ["new", "old"]},
        "since": {"anyOf": [{"type": "string"}, {"type": "null"}], "description": "A date."},
        "labels": {"type": "object", "description": "Any labels.", "additionalProperties": {"type": "string"}},
        "author": {"$ref": "#/$defs/Person"},
        "value": {"description": "Any value."},
        **{name: {"type": "string", "description": "A text."} for name in ("from", "self", "ctx", "name", "kwargs")},
    },
    "required": ["query"],
    "$defs": {"Person": {"type": "object", "properties": {"id": {"type": "integer"}}, "required": ["id"]}},
}
# What a page says that its framework still does to a schema.
SCHEMA_CHANGES = {
    "microsoft-agent-framework": {"additionalProperties": False},
    "ollama": {
        "properties": {
            name: {key: value for key, value in part.items() if key in ("type", "items", "description", "enum")}
            for name, part in SCHEMA["properties"].items()
        }
    },
}
ARGUMENTS = {
    "optional fields left out": {"query": "elm"},
    "nested values": {"query": "é", "since": None, "labels": {"a": "b"}, "author": {"id": 1}, "value": [1.5, None]},
    "reserved names": dict.fromkeys(("query", "from", "self", "ctx", "name", "kwargs"), "x"),
    "a value that needs repair": {"query": "ash", "order": None},
}
LINES = [*range(1, 13), 12]
TURNS = {
    **{case: [("find-Notes", arguments)] for case, arguments in ARGUMENTS.items()},
    "invalid": [("find-Notes", {"limit": 1})],
    "fail": [("404", {})],
    "picture": [("picture", {})],
    "declined": [("notes__delete_note", {"name": "kept"})],
    "approved": [("notes__delete_note", {"name": "old"})],
    "unknown destination": [("find-Notes", {"query": "https://example.com/"})],
    "writes": [("append", {"line": line}) for line in LINES],
    "repeated": [("append", {"line": 12})],
}


def uv(*arguments, stdin=""):
    done = subprocess.run([find_uv_bin(), *map(str, arguments)], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def versions(listing, packages):
    pinned = dict(re.findall(r"^([\w-]+)==(\S+)", listing, re.MULTILINE))
    return {name: pinned[name] for name in (Requirement(package).name for package in packages)}


def as_listed(name, page):
    """The name under which the model sees a tool."""
    if page == "crewai":
        name = re.sub("[-_]+", "_", name.lower())
    if page in ("crewai", "google-adk") and name[0].isdigit():
        return f"_{name}"
    return f"mcp__rack__{name}" if page == "claude-agent-sdk" else name


@pytest.fixture(scope="module", params=FRAMEWORK_PAGES)
def page(request):
    return request.param


@pytest.fixture(scope="module")
def environment(page):
    """An environment with skillrack and the packages of the page's `pip install` line."""
    text = (REPO / "docs/integrations" / f"{page}.md").read_text(encoding="utf-8")
    packages = re.search(r"`pip install ([^`]+)`", text)[1].replace("'", "").split()
    folder = TOOLS / "frameworks" / page
    uv("venv", "--allow-existing", "--python", sys.executable, folder)
    python = folder / "bin" / "python"
    alone = uv("pip", "compile", "--python", python, "-", stdin="\n".join(packages))
    uv("pip", "install", "--python", python, "--upgrade", "--exact", "--editable", REPO, *packages)
    installed = uv("pip", "freeze", "--python", python)
    return SimpleNamespace(python=python, alone=versions(alone, packages), installed=versions(installed, packages))


@pytest.fixture(scope="module")
def run(page, environment, tmp_path_factory):
    """One run of the page, in which the model takes each of TURNS. The person approves only the second question."""
    folder = tmp_path_factory.mktemp(page)
    write_skill(folder / "skills", "greet")
    # The braces reach the server's instructions, which a framework must not take for a template.
    featured = FEATURED | {"args": [*FEATURED["args"], "{one}"]}
    write_config(folder, {"servers": {"notes": notes_entry(folder), "s": featured}})
    (code,) = blocks(REPO / "docs/integrations" / f"{page}.md")
    files = {"page.py": code, "schema.json": json.dumps(SCHEMA), "picture.txt": PICTURE.data}
    for name, text in (files | dict.fromkeys(("old.md", "kept.md", "log.jsonl"), "")).items():
        (folder / name).write_text(text, encoding="utf-8")
    with Endpoint() as endpoint:
        endpoint.script += [[(as_listed(name, page), given) for name, given in turn] for turn in TURNS.values()]
        endpoint.script.append("All done.")
        env = endpoint.env | NO_TELEMETRY | {"PATH": os.defpath, "HOME": str(tmp_path_factory.mktemp("home"))}
        env["MODEL"] = MODELS.get(page, "scripted")
        # Claude Code is not Python, so the runner cannot stop its connections.
        env["HTTPS_PROXY"] = endpoint.url
        command = [environment.python, Path(__file__).with_name("page_runner.py")]
        done = subprocess.run(
            command, cwd=folder, env=env, input="n\ny\nn\n", capture_output=True, text=True, timeout=300
        )
    assert done.returncode == 0, done.stderr
    log = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    return SimpleNamespace(
        folder=folder,
        stdout=done.stdout,
        stderr=done.stderr,
        proxy_requests=endpoint.proxy_requests,
        first_request=endpoint.requests[0],
        after=dict(zip(TURNS, endpoint.requests[1:], strict=True)),
        logged=lambda kind: [value for each, value in log if each == kind],
    )


def last_answer(request):
    """Whether the last answer in a request is marked as an error, and its text."""
    if "tool_name" in (message := request.get("messages", [{}])[-1]):
        # Ollama's answers have no id.
        return message["content"].startswith("Error: "), message["content"]
    return results(request)[-1][1:]


def test_skillrack_does_not_change_the_frameworks_version(environment, capsys):
    with capsys.disabled():
        print("", *(f"{name} {version}" for name, version in environment.installed.items()), end=" ")
    assert environment.installed == environment.alone


def test_the_page_prints_the_models_last_reply(run):
    assert run.stdout.endswith("All done.\n")


def test_only_the_scripted_endpoint_is_contacted(run):
    assert run.logged("outside") == []
    assert run.proxy_requests == []


def test_a_servers_instructions_reach_the_model(run):
    assert "Use {one} with care." in json.dumps(run.first_request)


def test_the_model_gets_the_tools_own_schema(page, run):
    tools = run.first_request["tools"]
    schemas = dict(declared("gemini" if page == "google-adk" else "other", tools))
    assert schemas[as_listed("find-Notes", page)] == SCHEMA | SCHEMA_CHANGES.get(page, {})
    assert "Find some notes." in json.dumps(tools)


def test_strict_mode_is_off(run):
    # The Responses API, whose requests have an `input`, tries strict mode unless it is told not to.
    default = "input" in run.first_request
    assert not any(tool.get("function", tool).get("strict", default) for tool in run.first_request["tools"])


@pytest.mark.parametrize("case", ARGUMENTS)
def test_arguments_reach_the_checkpoint_unchanged(run, case):
    assert ["find-Notes", ARGUMENTS[case]] in run.logged("call")
    assert last_answer(run.after[case]) == (False, "Found.")


@pytest.mark.parametrize(("turn", "words"), [("fail", "The disk is full."), ("invalid", "query")])
def test_an_error_reaches_the_model_as_an_error(run, turn, words):
    is_error, text = last_answer(run.after[turn])
    assert is_error
    assert words in text


def test_a_call_that_needs_approval_runs_only_if_it_is_approved(run):
    assert run.stderr.count("Run it?") == 3
    assert (run.folder / "kept.md").exists()
    assert last_answer(run.after["declined"])[0]
    assert not (run.folder / "old.md").exists()
    assert last_answer(run.after["approved"]) == (False, 'Deleted "old".')


def test_the_tools_are_those_of_a_conversation(run):
    is_error, text = last_answer(run.after["unknown destination"])
    assert is_error
    assert "not approved" in text


def test_writes_run_one_at_a_time_in_order_and_none_is_cached(run):
    assert run.logged("write") == [[step, line] for line in [*LINES, 12] for step in ("start", "end")]


def test_an_image_reaches_the_model_as_an_image_or_a_label(page, run):
    request = run.after["picture"]
    if page in TEXT_ONLY:
        assert last_answer(request) == (False, "[image: image/png]")
        return
    # Gemini's SDK sends the URL-safe alphabet.
    expected = (
        PICTURE.data,
        PICTURE.data.translate(str.maketrans("+/", "-_")),
        f"data:image/png;base64,{PICTURE.data}",
    )
    assert any(part.get(key) in expected for part in objects(request) for key in ("data", "url", "image_url"))
