"""Samples in, Markdown out. Goals are judged here, on the medians."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

from harness import PEERS_PYTHON, Benchmark, Standing

SCALES = {"seconds": [(1, "s"), (1e-3, "ms"), (1e-6, "µs")], "bytes": [(1e6, "MB"), (1e3, "KB"), (1, "B")]}
TIMES = "\N{MULTIPLICATION SIGN}"


class Outcome(NamedTuple):
    benchmark: Benchmark
    samples: dict
    """By figure key, then by contender: one value a round."""
    failed: list


def tables(outcomes):
    head = ["Work", "skillrack", "Best peer", "Lead", "Floor", "Goal", "Verdict", "Other peers"]
    rows = [_compared(outcome, figure) for outcome in outcomes for figure in outcome.benchmark.figures]
    return _table(head, rows)


def setting(load):
    """The hardware and versions."""
    cpus = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpus.read_text() if cpus.exists() else "")
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"Medians, ± half the range of the rounds. {model[1] if model else platform.machine()}, "
        f"{os.cpu_count()} cores, {memory:.0f} GiB, {platform.system()}, load {load:.1f} at the start. "
        f"Python {platform.python_version()}; {_versions(sys.executable, 'skillrack', 'mcp')}. "
        f"Peers: {_versions(PEERS_PYTHON, 'mcp', 'fastmcp', 'openai-agents')}."
    )


def _compared(outcome, figure):
    sign = -1 if figure.unit == "per second" else 1
    ranked = sorted(outcome.samples[figure.key].items(), key=lambda item: sign * median(item[1]))
    ours, peers, floors = ([item for item in ranked if item[0].role == role] for role in ("ours", "peer", "floor"))

    def ratio(worse, better):
        return (median(worse[0][1]) / median(better[0][1])) ** sign if worse and better else None

    def labelled(items):
        return "; ".join(f"{contender.label}: {_spread(values, figure.unit)}" for contender, values in items)

    standing = Standing(median(ours[0][1]) if ours else None, ratio(peers, ours), ratio(ours, floors))
    return [
        figure.title,
        _spread(ours[0][1], figure.unit) if ours else "",
        labelled(peers[:1]),
        f"{_digits(standing.lead)}{TIMES}" if standing.lead else "",
        labelled(floors),
        *_judged(outcome, figure, standing),
        labelled(peers[1:]),
    ]


def _judged(outcome, figure, standing):
    """The goal's cell and the verdict's."""
    goals, verdicts = [], []
    for part, limit in figure.goals:
        wording = {"ours": f"under {_amount(limit, figure.unit)}", "lead": f"lead {limit:g}{TIMES}"}
        goals.append(wording.get(part, f"at most {limit:g}{TIMES} the floor"))
        value = getattr(standing, part)
        if value is None:
            verdicts.append("**not measured**")
        else:
            verdicts.append("met" if (value >= limit if part == "lead" else value <= limit) else "**missed**")
    # With the best peer missing, a lead would flatter us.
    if outcome.failed:
        verdicts = [f"**failed: {', '.join(contender.label for contender in outcome.failed)}**"]
    return "; ".join(goals), "; ".join(verdicts)


def _spread(values, unit):
    middle, width = median(values), max(values) - min(values)
    return _amount(middle, unit) + (f" ±{width / 2 / abs(middle):.0%}" if width and middle else "")


def _amount(value, unit):
    if unit == "share":
        return f"{_digits(value * 100)}%"
    if unit == "per second":
        return f"{_digits(value)}/s"
    size, name = next((scale for scale in SCALES[unit] if abs(value) >= scale[0]), SCALES[unit][-1])
    return f"{_digits(value / size)} {name}"


def _digits(value):
    return f"{float(f'{value:.3g}'):,g}"


def _table(head, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def _versions(python, *packages):
    code = f"from importlib.metadata import version; print(*(p + ' ' + version(p) for p in {packages}), sep=', ')"
    return subprocess.check_output([python, "-c", code], text=True).strip()
