"""The pages in docs/integrations and examples/chat.py, run in a new project against the scripted endpoint."""

import json
import os
import subprocess
import sys

import pytest

from servers.test_features import FEATURED
from support import REPO, notes_entry, write_config, write_skill
from support.manual import FRAMEWORK_PAGES, blocks, follow

PAGES = REPO / "docs" / "integrations"
MODELS = [
    "anthropic",
    "gemini",
    "openai-chat",
    "openai-responses",
    "openai-agents",
    "pydantic-ai",
    "langchain",
    "your-framework",
]
DELETING = [[("notes__delete_note", {"name": "old"})], "The note is gone."]

WORKERS = """
import os, threading
import app
from starlette.testclient import TestClient

for _ in range(2):
    assert threading.active_count() == 1
    if (pid := os.fork()) == 0:
        app.post_worker_init(None)
        print("wsgi", *app.wsgi_app({}, lambda status, headers: None), flush=True)
        app.worker_exit(None, None)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
with TestClient(app.asgi_app) as client:
    print("asgi", client.get("/").text)
"""


@pytest.fixture
def note(tmp_path):
    write_skill(tmp_path / "skills", "greet", "Greet {{person}} warmly.")
    write_config(tmp_path, {"servers": {"notes": notes_entry(tmp_path)}})
    (tmp_path / "old.md").write_text("Stale.")
    return tmp_path / "old.md"


def python(folder, *arguments, env=None, typed=""):
    command = [sys.executable, *arguments]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | (env or {}), input=typed, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_page_with_code_is_run_here_or_by_make_test_frameworks():
    with_code = {page.stem for page in PAGES.glob("*.md") if blocks(page)}
    assert with_code == {*MODELS, "jupyter", "pre-fork", *FRAMEWORK_PAGES}


@pytest.mark.parametrize("name", MODELS)
def test_an_adapters_page_runs_a_loop_with_an_approval(name, tmp_path, note, endpoint):
    endpoint.script += DELETING
    follow(PAGES / f"{name}.md", tmp_path, endpoint.env)
    assert not note.exists()


@pytest.mark.parametrize(("name", "search"), [("anthropic", "search_tools"), ("openai-responses", "tool_search")])
def test_the_same_loop_runs_with_deferred_loading(name, search, tmp_path, note, endpoint):
    page = tmp_path / "page.md"
    page.write_text((PAGES / f"{name}.md").read_text().replace("conversation()", "conversation(defer=True)"))
    endpoint.script += [[(search, {"query": "delete a note"})], *DELETING]
    follow(page, tmp_path, endpoint.env)
    assert not note.exists()
    assert "defer_loading" in json.dumps(endpoint.requests[-1])


@pytest.mark.parametrize("name", [*MODELS, "chat.py"])
def test_a_servers_instructions_reach_the_model(name, tmp_path, note, endpoint):
    write_config(tmp_path, {"servers": {"s": FEATURED}})
    endpoint.script += ["All done."]
    if name == "chat.py":
        python(tmp_path, REPO / "examples" / name, env=endpoint.env, typed="/s__review a.py\n")
        assert endpoint.requests[0]["messages"][-1]["content"].startswith("Review a.py")
    else:
        python(tmp_path, "-c", blocks(PAGES / f"{name}.md")[0], env=endpoint.env)
    assert "Use one with care." in json.dumps(endpoint.requests[0])


def test_the_notebook_page_runs_while_an_event_loop_does(tmp_path, note):
    (code,) = blocks(PAGES / "jupyter.md")
    kernel = f"import asyncio\nasync def cell(): exec({code!r}, {{}})\nasyncio.run(cell())"
    assert python(tmp_path, "-c", kernel) == "42\n"


def test_the_pre_fork_page_serves_from_each_worker(tmp_path, note):
    follow(PAGES / "pre-fork.md", tmp_path)
    assert python(tmp_path, "-c", WORKERS).splitlines() == ["wsgi b'old'", "wsgi b'old'", "asgi old"]


def test_the_chat_example_runs_slash_commands_asks_and_survives_a_failed_request(tmp_path, note, endpoint):
    chat = REPO / "examples" / "chat.py"
    write_skill(tmp_path / "skills", "ship", "Ship it.", header="disable-model-invocation: true")
    endpoint.script += ["Hello\x1b[2J Ada.", "Shipped.", *DELETING, *DELETING]
    typed = ["/", "/greet Ada", "/ship now", "", "Tidy up.", "n", "Do tidy up.", "y", "Past the script."]
    shown = python(tmp_path, chat, env=endpoint.env, typed="\n".join(typed) + "\n")
    assert all(text in shown for text in ("/greet  A skill.", "/ship", "Hello[2J Ada.", "The request failed"))
    sent = [request["messages"][-1]["content"] for request in endpoint.requests]
    assert sent[:3] == ["Greet Ada warmly.", "Ship it.\n\nARGUMENTS: now", "Tidy up."]
    assert "not approved" in sent[3]
    assert sent[5] == 'Deleted "old".'
    assert '"ship"' not in json.dumps(endpoint.requests[0]["tools"])
    assert len(chat.read_text().splitlines()) < 60
