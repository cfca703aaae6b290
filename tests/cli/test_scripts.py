"""`--sandbox`, and what `doctor` says about scripts."""

import json
import sys
from contextlib import closing

from mcp import Client, StdioServerParameters

from scripts.registries import Index
from support import system_tool, write_config, write_skill


def write_kit(tmp_path, files):
    folder = write_skill(tmp_path / "skills", "kit").parent
    for name, text in files.items():
        (folder / name).write_text(text)


def test_the_sandbox_option_runs_a_script_with_its_packages(run, tmp_path):
    system_tool("bwrap")
    write_kit(tmp_path, {"run.py": "import lib; open('out', 'w').write(lib.VERSION)", "requirements.txt": "lib"})
    with closing(Index()) as index:
        index.wheel("lib")
        words = ("call", "run_skill_script", "skill=kit", "path=run.py", "--sandbox", "work", "--tier", "full")
        run(*words, env={"UV_DEFAULT_INDEX": f"{index.url}/simple"})
    assert (tmp_path / "work/out").read_text() == "1.0"


async def test_the_gateway_runs_scripts_with_the_sandbox_option(tmp_path):
    system_tool("bwrap")
    write_kit(tmp_path, {"run.sh": "echo served"})
    args = ["-m", "skillrack", "serve", "--sandbox", "work", "--tier", "full"]
    async with Client(StdioServerParameters(command=sys.executable, args=args, cwd=tmp_path)) as client:
        result = await client.call_tool("run_skill_script", {"skill": "kit", "path": "run.sh"})
    assert result.content[0].text == "served\n"


def test_doctor_names_the_imports_that_nothing_declares(run, tmp_path):
    header = '# /// script\n# dependencies = ["Pillow"]\n# ///\n'
    files = {
        "a.py": header + "import os, b, yaml, lxml.etree\nfrom PIL import Image\nfrom pypdf import PdfReader",
        "b.py": "def f():\n    import openpyxl\nfrom . import a",
        "c.js": "require('fs'); \nrequire('node:os')\nrequire('./d')\nimport x from 'docx'\nrequire('@acme/x/y')",
        "d.py": "not Python at all",
        "requirements.txt": "PyYAML",
        "package.json": json.dumps({"dependencies": {"docx": "9"}}),
    }
    write_kit(tmp_path, files)
    write_config(tmp_path, {"sandbox": {"workspace": "work", "packages": ["lxml"]}})
    (found,) = [each for each in run("doctor", "--json").json if "import" in each["code"]]
    assert found["message"] == 'the skill\'s scripts import "@acme/x", "openpyxl", "pypdf", which nothing declares.'
    assert found["line"] == 6


def test_doctor_reports_a_dependency_that_cannot_be_installed(run, tmp_path):
    write_kit(tmp_path, {"a.py": "", "requirements.txt": "-e ."})
    assert "skill_bad_dependency" in run("doctor", "--json", status=1).out
