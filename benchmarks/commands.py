"""The command line, as whole processes."""

import os
import subprocess
import sys
import time
from pathlib import Path

import corpus
from harness import Benchmark, Contender, Figure, under, verify

SKILLRACK = str(Path(sys.executable).with_name("skillrack"))


def timed(argv, expected):
    began = time.perf_counter()
    ended = subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    elapsed = time.perf_counter() - began
    verify(ended.returncode == 0 and expected in ended.stdout, ended)
    return elapsed


def skillrack(root):
    name = max(os.listdir(root))
    return {
        "help": timed([SKILLRACK, "--help"], "serve"),
        "list": timed([SKILLRACK, "list", "--skills", root], name),
        "call": timed([SKILLRACK, "call", name, "--skills", root], f"# {name}"),
    }


def python(root):
    return dict.fromkeys(("help", "list", "call"), timed([sys.executable, "-c", "print(1)"], "1"))


BENCHMARKS = [
    Benchmark(
        "commands",
        [
            Figure("help", "`skillrack --help`", (under(0.35),)),
            Figure("list", "`skillrack list`, 100 skills", (under(0.35),)),
            Figure("call", "`skillrack call`, 100 skills", (under(0.35),)),
        ],
        [Contender("ours", "skillrack", skillrack), Contender("floor", "Python's start", python)],
        lambda folder: {"root": corpus.write_skills(folder, 100)},
        rounds=9,
    )
]
