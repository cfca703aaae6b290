"""What many tests share."""

import asyncio
import ctypes
import functools
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

REPO = Path(__file__).parents[2]
TOOLS = REPO / ".tools"
NOTES_SERVER = REPO / "examples" / "notes_server.py"
# Generous, as it is only ever waited out by a test that fails.
DEADLINE = 30
IS_WINE = sys.platform == "win32" and hasattr(ctypes.windll.ntdll, "wine_get_version")


async def eventually(condition, seconds=DEADLINE):
    """The first true value of `condition()`."""
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, f"still false after {seconds} s"
        await asyncio.sleep(0.005)
    return value


def eventually_sync(condition, seconds=DEADLINE):
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, f"still false after {seconds} s"
        time.sleep(0.005)
    return value


def names(view):
    return [tool.name for tool in view.tools()]


def codes(registry):
    return [diagnostic.code for diagnostic in registry.diagnostics()]


def skill_text(name, body="Do it.", header="", description="A skill."):
    return f"---\nname: {name}\ndescription: {description}\n{header}{chr(10) if header else ''}---\n{body}\n"


def write_skill(root, name, body="Do it.", header="", description="A skill.", folder=None):
    """Return the path of the SKILL.md."""
    path = Path(root) / (folder or name) / "SKILL.md"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(skill_text(name, body, header, description), encoding="utf-8")
    return path


def write_config(folder, config, name="mcp_config.json"):
    path = Path(folder) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(config if isinstance(config, str) else json.dumps(config, indent=2), encoding="utf-8")
    return path


def notes_entry(folder, **more):
    return {"command": sys.executable, "args": [str(NOTES_SERVER)], "env": {"NOTES_DIR": str(folder)}, **more}


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def python_tool(name):
    """A program from tests/tools/requirements.txt."""
    return _installed(TOOLS / "python" / "bin" / name, "run `make tools`")


@functools.cache
def node_version():
    """The major version."""
    output = subprocess.run([system_tool("node"), "--version"], capture_output=True, text=True, check=True).stdout
    return int(output.removeprefix("v").partition(".")[0])


def node_package(name, min_version=20):
    """The folder of a package from tests/tools/package.json."""
    if node_version() < min_version:
        pytest.skip(f"{name} needs Node {min_version} or later, and this is Node {node_version()}")
    return _installed(TOOLS / "node" / "node_modules" / name, "run `make tools`, with npm installed")


def node_tool(name, min_version=20):
    """A program from tests/tools/package.json."""
    return node_package(f".bin/{name}", min_version)


def system_tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def _installed(path, hint):
    if not path.exists():
        pytest.skip(f"{path.name} is not installed: {hint}")
    return str(path)


def write_certificate(folder, alt_name):
    """Return the path of a file with a key and its self-signed certificate, for a name such as "DNS:api.test"."""
    path = str(Path(folder) / "server.pem")
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", path]
    subject = ["-subj", "/CN=test", "-addext", f"subjectAltName={alt_name}"]
    command = [system_tool("openssl"), "req", "-x509", *key, *subject, "-out", path]
    subprocess.run(command, check=True, capture_output=True)
    return path


def echo_entry(tools=None, **more):
    """An entry for echo_server.py. By default its tools are read, write and delete, declared as such."""
    args = ["-S", str(Path(__file__).with_name("echo_server.py")), *([] if tools is None else [json.dumps(tools)])]
    return {"command": sys.executable, "args": args, **more}


def without_pth_notice(output):
    """Remove the line with which Python 3.15 reports that an editable install's folder is not in the sandbox."""
    return re.sub(r"(?m)^In \S+\.pth: \S+ does not exist; skipping sys\.path append\n", "", output)
