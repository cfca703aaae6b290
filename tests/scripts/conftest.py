import os
from contextlib import closing
from pathlib import Path

import pytest

from scripts.registries import Index
from skillrack import Policy, Registry, Sandbox
from support import system_tool, write_skill


@pytest.fixture(autouse=True)
def index(monkeypatch):
    """The host's own index. Every test has it, so that none can reach a real one."""
    for name in list(os.environ):
        if name.upper().startswith(("UV_", "PIP_", "NPM_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    with closing(Index()) as index:
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"{index.url}/simple")
        monkeypatch.setenv("npm_config_registry", index.url)
        yield index


@pytest.fixture
def elsewhere():
    """A second server, which nothing may contact."""
    with closing(Index()) as other:
        yield other


@pytest.fixture
def cache():
    return Path(os.environ["XDG_CACHE_HOME"], "skillrack/environments/v1")


class Kit:
    """One skill, and a way to run its scripts."""

    def __init__(self, base):
        self.skills = base / "skills"
        self.workspace = base / "work"
        self.folder = write_skill(self.skills, "kit").parent

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)

    def registry(self, policy=None, approve=None, tools=(), **options):
        sandbox = Sandbox(self.workspace, **{"install": True, **options})
        policy = policy or Policy(tier="full")
        return Registry(skills=self.skills, sandbox=sandbox, policy=policy, approve=approve, tools=tools, watch=False)

    async def run(self, source, *packages, path="run.py", on_progress=None, options=None):
        self.write({path: source})
        async with self.registry(**options or {}) as registry:
            arguments = {"skill": "kit", "path": path, "packages": list(packages)}
            return await registry.call("run_skill_script", arguments, on_progress=on_progress)

    async def output(self, *args, **options):
        return (await self.run(*args, **options)).raise_for_error().structured["stdout"].strip()


@pytest.fixture
def kit(tmp_path):
    system_tool("bwrap")
    return Kit(tmp_path)


@pytest.fixture(params=["first on PATH", "last on PATH"])
def npm(request, monkeypatch):
    """A machine may have two versions, and npm 10 and 11 differ in how they fetch."""
    system_tool("npm")
    if request.param == "last on PATH":
        folders = [folder for folder in os.get_exec_path() if os.path.exists(f"{folder}/npm")]
        monkeypatch.setenv("PATH", f"{folders[-1]}{os.pathsep}{os.environ['PATH']}")
