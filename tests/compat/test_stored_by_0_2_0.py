"""Release 0.2.0 wrote the files in v0_2_0/.

- answers.json: CALLER answered "always" for the server's tool in approvals.py.
- project/: `init`, `add` of a skill and of a plugin, and `lock` of that server.
- state/: `login` to LOGIN_URL, and a call to it with client credentials.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from compat.approvals import CALLER, CALLS, SERVER_TOOL
from servers.conftest import remote  # noqa: F401
from servers.proxy_variables import use_proxy
from skillrack import Registry, Sandbox
from skillrack.extend import RememberedAnswers
from support import NOTES_SERVER, codes, echo_entry, names, write_skill

STORED = Path(__file__).with_name("v0_2_0")
NAME = "my_files__files_move"
LOGIN_URL = "http://127.0.0.1:34775/mcp"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "none")
    monkeypatch.chdir(shutil.copytree(STORED / "project", tmp_path / "project"))


@pytest.fixture
def server(remote, tmp_path, monkeypatch):  # noqa: F811
    """A server that knows the stored refresh token. A login belongs to its URL, so it plays the proxy for LOGIN_URL."""
    state = shutil.copytree(STORED / "state", Path(os.environ["XDG_STATE_HOME"], "skillrack"))
    # Git does not keep permissions.
    for path in state.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    [database] = state.rglob("*.sqlite3")
    issued = re.findall(r"refresh-[0-9a-f]{16}", database.read_text("latin-1"))
    server = remote(oauth={"issued": issued, "moved": str(tmp_path / "moved")})
    use_proxy(monkeypatch, http_proxy=server.url.removesuffix("/mcp"))
    return server


def run(*words):
    done = subprocess.run([sys.executable, "-m", "skillrack", *words, "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_the_config_and_the_test_cases_of_init_still_pass(project):
    Path("examples").mkdir()
    shutil.copy(NOTES_SERVER, "examples")
    assert run("test", "--config", "mcp_config.json")["passed"] == 5


@pytest.mark.parametrize(
    ("change", "listed", "problems"), [({}, [NAME], []), ({"description": "Delete a file."}, [], ["tool_changed"])]
)
async def test_a_pin_still_accepts_only_its_definition(project, change, listed, problems):
    config = {"servers": {"my files": echo_entry([SERVER_TOOL | change])}}
    async with Registry(config=config, lock="skillrack.lock") as registry:
        assert names(registry) == listed
        assert codes(registry) == problems


def test_what_was_installed_has_no_local_edits_and_a_rewritten_lock_keeps_the_rest(project):
    stored = json.loads(Path("skillrack.lock").read_text())
    assert {each["name"]: each["action"] for each in run("sync")} == {"pdf": "unchanged", "kit": "unchanged"}
    run("remove", "kit")
    rewritten = json.loads(Path("skillrack.lock").read_text())
    assert rewritten["skills"] == stored["skills"]
    assert rewritten["servers"] == stored["servers"]


async def test_a_login_is_refreshed_without_a_new_one(server):
    async with Registry(config={"servers": {"s": {"url": LOGIN_URL, "auth": "oauth"}}}) as registry:
        assert not (await registry.call("s__read")).is_error
    assert [line["grant"] for line in server.seen("grant")] == ["refresh_token"]


async def test_a_clients_secret_still_goes_only_to_the_remembered_issuer(server):
    Path(server.script["oauth"]["moved"]).touch()
    entry = {"url": LOGIN_URL, "auth": {"client_id": "robot", "client_secret": "s3cret-of-the-robot"}}
    async with Registry(config={"servers": {"s": entry}}) as registry:
        assert not (await registry.call("s__read")).is_error
    assert {line["path"] for line in server.seen("grant")} == {"/token"}


async def test_an_always_still_covers_its_call_and_is_bound_to_where_it_is_first_used(tmp_path):
    path = Path(shutil.copyfile(STORED / "answers.json", tmp_path / "answers.json"))
    [stored] = json.loads(path.read_text())["answers"]

    async def decision(database):
        config = {"servers": {"my files": echo_entry([SERVER_TOOL], env={"DATABASE": database})}}
        async with Registry(config=config, approve=RememberedAnswers(path).covers) as registry:
            return (await registry.view(context=CALLER).call(NAME, CALLS[NAME])).decision

    assert await decision("staging") == "approved"
    [bound] = json.loads(path.read_text())["answers"]
    assert bound["fingerprint"].startswith(stored["fingerprint"] + ".")
    assert await decision("production") == "denied"
    assert await decision("staging") == "approved"


async def test_an_always_for_a_sandboxes_tool_still_covers_it_and_nothing_new(tmp_path):
    """sandbox_answers.json has an "always" for each of the two tools, from a sandbox without network."""
    answers = RememberedAnswers(shutil.copyfile(STORED / "sandbox_answers.json", tmp_path / "answers.json"))
    (write_skill(tmp_path / "skills", "kit").parent / "run.py").touch()

    async def is_covered(name, arguments, network=False):
        sandbox = Sandbox(tmp_path / "work", network, shell=True, install=True, timeout=7)
        async with Registry(skills=tmp_path / "skills", sandbox=sandbox) as registry:
            return answers.covers((await registry.call(name, arguments)).error.request)

    assert await is_covered("run_skill_script", {"skill": "kit", "path": "run.py"})
    assert await is_covered("run_command", {"command": "ls", "timeout": 1})
    assert not await is_covered("run_command", {"command": "ls", "packages": ["six"]})
    assert not await is_covered("run_command", {"command": "ls"}, network=["example.com"])
