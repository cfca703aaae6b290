"""Many calls to servers that are killed at random. It exits with 1 unless every promise of the retry rule held.

    python benchmarks/soak.py [--calls 100000] [--servers 20]

Each server writes down every call before it answers, so what ran is known apart from what the registry said.
"""

import argparse
import asyncio
import gc
import json
import logging
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from skillrack import Policy, Registry

SERVER = r"""
import json, os, sys
name, journal = sys.argv[1], os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND)
TOOLS = [{"name": n, "inputSchema": {}, "annotations": {"readOnlyHint": n == "read"}} for n in ("read", "write")]
FIXED = {"initialize": {"protocolVersion": "2025-11-25"}, "tools/list": {"tools": TOOLS}}
rest = b""
while data := os.read(0, 65536):
    *lines, rest = (rest + data).split(b"\n")
    # Backwards, so that answers come out of order.
    for request in map(json.loads, reversed(lines)):
        result = FIXED.get(request["method"], {})
        if request["method"] == "tools/call":
            number = request["params"]["arguments"]["number"]
            os.write(journal, b"%d\n" % number)
            result = {"structuredContent": {"server": name, "number": number}}
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""

CALLERS = 64
CALLS_BETWEEN_KILLS = 100
CANCELLED_SHARE = 0.01
HUNG_SECONDS = 60
SAMPLES = 10
# Between the second sample and the last. The allocator alone moves by a megabyte or two.
FLAT_MIB = 5


def is_write(number):
    return number % 2 == 0


class Soak:
    def __init__(self, registry, calls, seed):
        self.registry = registry
        self.ids = list(registry.servers())
        self.chance = random.Random(seed)
        # Made at the start, so that it does not look like growth.
        self.outcomes = ["hung"] * calls
        self.kills = 0
        self.samples = []

    async def run(self):
        share = -(-len(self.outcomes) // SAMPLES)
        for first in range(0, len(self.outcomes), share):
            numbers = iter(range(first, min(first + share, len(self.outcomes))))
            await asyncio.gather(*(self.caller(numbers) for _ in range(CALLERS)))
            await self.sample()

    async def caller(self, numbers):
        for number in numbers:
            if number % CALLS_BETWEEN_KILLS == CALLS_BETWEEN_KILLS - 1:
                self.kill()
            server = self.chance.choice(self.ids)
            name = f"{server}__{'write' if is_write(number) else 'read'}"
            cancelled = self.chance.random() < CANCELLED_SHARE
            try:
                async with asyncio.timeout(0 if cancelled else HUNG_SECONDS):
                    result = await self.registry.call(name, {"number": number}, timeout=2 * HUNG_SECONDS)
            except TimeoutError:
                self.outcomes[number] = "cancelled" if cancelled else "hung"
                continue
            right = result.structured == {"server": server, "number": number}
            self.outcomes[number] = result.error.code if result.error else "answered" if right else "wrong"

    def kill(self):
        """Any server's process, also one that is still starting."""
        servers = []
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                servers += [child] * (SERVER in child.cmdline())
        with suppress(psutil.Error, IndexError):
            self.chance.choice(servers).kill()
            self.kills += 1

    async def sample(self):
        """With every server up, so that samples can be compared."""
        for id in self.ids:
            while (await self.registry.call(f"{id}__read", {"number": -1})).is_error:
                pass
        gc.collect()
        me = psutil.Process()
        self.samples.append((me.memory_info().rss / 2**20, me.num_fds(), threading.active_count()))


def problems(soak, runs):
    calls = list(enumerate(soak.outcomes))
    (first_mib, first_fds, _) = soak.samples[1]
    (last_mib, last_fds, _) = soak.samples[-1]
    return {
        "calls that hung": soak.outcomes.count("hung"),
        "answers given to the wrong call": soak.outcomes.count("wrong"),
        "writes run twice": sum(is_write(n) and runs[n] > 1 for n, _ in calls),
        "reads run three times": sum(runs[n] > 2 for n, _ in calls),
        "calls answered but never run": sum(outcome == "answered" and not runs[n] for n, outcome in calls),
        'writes run though "not sent"': sum(is_write(n) and each == "unavailable" and runs[n] for n, each in calls),
        "descriptors gained": max(last_fds - first_fds, 0),
        f"MiB gained beyond {FLAT_MIB}": max(round(last_mib - first_mib - FLAT_MIB), 0),
        "processes left": len(psutil.Process().children(recursive=True)),
    }


async def main(options, folder):
    (journal := Path(folder, "journal")).touch()
    servers = {
        f"s{n}": {"command": sys.executable, "args": ["-S", "-c", SERVER, f"s{n}", str(journal)]}
        for n in range(options.servers)
    }
    began = time.monotonic()
    async with Registry(config={"servers": servers}, policy=Policy(tier="full")) as registry:
        soak = Soak(registry, options.calls, options.seed)
        await soak.run()
    seconds = time.monotonic() - began

    print(f"{options.calls:,} calls to {options.servers} servers, {soak.kills:,} kills, in {seconds:.0f} s")
    print("outcomes:", json.dumps(dict(Counter(soak.outcomes).most_common())))
    for label, values in zip(("MiB", "descriptors", "threads"), zip(*soak.samples, strict=True), strict=True):
        print(f"{label}:", *(round(value, 1) for value in values))
    found = problems(soak, Counter(map(int, journal.read_bytes().split())))
    for label, count in found.items():
        print(f"{label}: {count}")
    return int(any(found.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--servers", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    # Each kill is an error in the log.
    logging.getLogger("skillrack").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        sys.exit(asyncio.run(main(parser.parse_args(), folder)))
