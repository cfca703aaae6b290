"""The time to run a skill's script that prints one line, from the call to its result."""

import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from statistics import median

from harness import Benchmark, Contender, Figure, near_floor, verify

RUNS = 40
PACKAGE = "greeting"
SCRIPTS = {"plain": "print('hello')", "packages": f"import {PACKAGE}; print({PACKAGE}.TEXT)"}


def prepare(folder):
    """Write a skill with a dotfile to hide, and a wheel for its script to depend on."""
    skill = folder / "skills/kit"
    skill.mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nname: kit\ndescription: Has scripts.\n---\nRun them.\n")
    (skill / ".env").write_text("KEY=1")
    (skill / "plain.py").write_text(SCRIPTS["plain"])
    (skill / "packages.py").write_text(f'# /// script\n# dependencies = ["{PACKAGE}"]\n# ///\n{SCRIPTS["packages"]}')
    info = f"{PACKAGE}-1.dist-info"
    with zipfile.ZipFile(folder / f"{PACKAGE}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{PACKAGE}.py", "TEXT = 'hello'")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: 1\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return {"folder": str(folder)}


async def skillrack(folder):
    from skillrack import Policy, Registry, Sandbox

    os.environ.update(XDG_CACHE_HOME=f"{folder}/cache", UV_FIND_LINKS=folder, UV_OFFLINE="1")
    sandbox = Sandbox(f"{folder}/work", install=True)
    times = {key: [] for key in SCRIPTS}
    async with Registry(skills=f"{folder}/skills", sandbox=sandbox, policy=Policy(tier="full")) as registry:
        for key in [*SCRIPTS] * RUNS:
            began = time.perf_counter()
            result = await registry.call("run_skill_script", {"skill": "kit", "path": f"{key}.py"})
            times[key].append(time.perf_counter() - began)
            verify(result.raise_for_error().structured["stdout"] == "hello\n", result)
    return {key: median(each) for key, each in times.items()}


def bubblewrap(folder):
    script = str(Path(folder, "skills/kit/plain.py"))
    options = ["--unshare-all", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
    times = []
    for _ in range(RUNS):
        began = time.perf_counter()
        ended = subprocess.run(["bwrap", *options, sys.executable, script], capture_output=True, text=True)
        times.append(time.perf_counter() - began)
        verify(ended.stdout == "hello\n", ended)
    return dict.fromkeys(SCRIPTS, median(times))


BENCHMARKS = [
    Benchmark(
        "scripts",
        [
            Figure("plain", "A script with no packages", (near_floor(1.5),)),
            Figure("packages", "A script whose packages are cached", (near_floor(1.5),)),
        ],
        [Contender("ours", "skillrack", skillrack), Contender("floor", "Python under bubblewrap", bubblewrap)],
        prepare,
    )
]
