"""Measure skillrack beside its peers, and print Markdown. benchmarks/README.md has the method."""

import argparse
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import chart
import report
from harness import HERE, PEERS_PYTHON, TOOLS

GROUPS = {
    "peers": [
        "calls",
        "remote",
        "startup",
        "skills",
        "search",
        "context",
        "gateway",
        "proxy",
        "commands",
        "scripts",
        "guard",
    ],
    "wide": ["scale", "tenants", "logins", "matrix", "features", "assistant"],
}
# The slowest round takes under a minute on a quiet machine.
HUNG_SECONDS = 600
OFFLINE = {
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "FASTMCP_SHOW_SERVER_BANNER": "false",
    "FASTMCP_TELEMETRY_MODE": "off",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}


def main():
    known = defaultdict(list)
    for group, modules in GROUPS.items():
        for benchmark in (each for name in modules for each in importlib.import_module(name).BENCHMARKS):
            known[group].append(benchmark)
            known[benchmark.name].append(benchmark)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(known)} (default: peers)")
    parser.add_argument("--rounds", type=int, help="runs of each contender, instead of each benchmark's own number")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the headline ratios, as SVG")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    if not PEERS_PYTHON.exists():
        parser.error("the peers are not installed: run `make bench`")

    os.environ.update(OFFLINE, PATH=f"{TOOLS / 'node22' / 'bin'}{os.pathsep}{os.environ['PATH']}")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    load = os.getloadavg()[0]
    outcomes = [run(benchmark, options.rounds) for name in options.names or ["peers"] for benchmark in known[name]]
    print(report.tables(outcomes), report.setting(load), sep="\n\n")
    if options.chart:
        options.chart.write_text(chart.svg(outcomes), encoding="utf-8")
    return 1 if any(outcome.failed for outcome in outcomes) else 0


def run(benchmark, rounds):
    began = time.monotonic()
    outcome = report.Outcome(benchmark, defaultdict(lambda: defaultdict(list)), [])
    with tempfile.TemporaryDirectory(prefix="skillrack-bench-") as scratch:
        os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
        folder = Path(scratch, "inputs")
        folder.mkdir()
        inputs = benchmark.prepare(folder)
        contenders = benchmark.contenders
        for number in range(rounds or benchmark.rounds):
            # Each round starts with the next contender, so that none always follows the same one.
            first = number % len(contenders)
            for contender in contenders[first:] + contenders[:first]:
                if contender in outcome.failed or (contender.rounds and number >= contender.rounds):
                    continue
                try:
                    figures = measure(contender, inputs, Path(scratch))
                except RuntimeError as error:
                    print(f"{benchmark.name}: {contender.label} failed:\n{error}", file=sys.stderr)
                    outcome.failed.append(contender)
                else:
                    for key, value in figures.items():
                        outcome.samples[key][contender].append(value)
    print(f"{benchmark.name}: {time.monotonic() - began:.0f} s", file=sys.stderr)
    return outcome


def measure(contender, inputs, scratch):
    answer, log = scratch / "answer.json", scratch / "log.txt"
    answer.unlink(missing_ok=True)
    job = {
        "module": contender.measure.__module__,
        "function": contender.measure.__name__,
        "arguments": inputs | contender.options,
        "answer": str(answer),
    }
    with log.open("w") as output:
        worker = subprocess.Popen(
            [PEERS_PYTHON if contender.role == "peer" else sys.executable, HERE / "worker.py"],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=scratch,
            env=os.environ | {"BENCHMARK_SPAWNED": repr(time.monotonic())},
            start_new_session=True,
        )
        try:
            worker.communicate(json.dumps(job).encode(), timeout=HUNG_SECONDS)
        except subprocess.TimeoutExpired:
            raise RuntimeError(f"It did not end in {HUNG_SECONDS} s.") from None
        finally:
            if worker.poll() is None:
                os.killpg(worker.pid, signal.SIGKILL)
                worker.wait()
    if worker.returncode:
        raise RuntimeError(log.read_text(errors="replace")[-3000:])
    return json.loads(answer.read_text())


if __name__ == "__main__":
    sys.exit(main())
