"""Many calls to servers that are killed at random. It exits with 1 unless every promise of the retry rule held.

    python benchmarks/soak.py [--calls 100000] [--servers 20] [--remote 4] [--tenants 20]

Calls go to local servers, to remote ones on loopback and to those that tenants add, directly and from programs.
Each server writes down every call before it answers, so what ran is known apart from what the registry said.
"""

import argparse
import asyncio
import gc
import json
import logging
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from skillrack import Policy, Registry, View

SERVER = str(Path(__file__).with_name("soak_server.py"))

CALLERS = 64
CALLS_BETWEEN_KILLS = 100
CANCELLED_SHARE = 0.01
PROGRAM_SHARE = 0.05
CALLS_BETWEEN_TENANT_CLOSINGS = 1000
HUNG_SECONDS = 60
SAMPLES = 10
# The pool of programs' workers grows and shrinks, so their descriptors are left out of the count.
DESCRIPTORS_PER_WORKER = 3
# Between the second sample and the last. The allocator alone moves by a megabyte or two.
FLAT_MIB = 5


def is_write(number):
    return number % 2 == 0


class RemoteServer:
    """The socket outlasts the process, so that no other program can take its port."""

    def __init__(self, name, journal):
        self.name = name
        self.socket = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}/"
        self.command = [sys.executable, "-S", SERVER, name, str(journal), str(self.socket.fileno())]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self.command, pass_fds=[self.socket.fileno()])

    def stop(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        self.stop()
        self.socket.close()


class Target(NamedTuple):
    view: View
    id: str
    answers_as: str


class Soak:
    def __init__(self, registry, remotes, tenants, calls, seed):
        self.registry = registry
        self.remotes = remotes
        self.tenants = [f"t{number}" for number in range(tenants)]
        self.targets = {id: Target(registry, id, id) for id in registry.servers()}
        self.chance = random.Random(seed)
        # Made at the start, so that it does not look like growth.
        self.outcomes = ["hung"] * calls
        self.kills = 0
        self.programs = 0
        self.samples = []

    async def run(self):
        for id in self.tenants:
            await self.replace_tenant(id)
        share = -(-len(self.outcomes) // SAMPLES)
        for first in range(0, len(self.outcomes), share):
            numbers = iter(range(first, min(first + share, len(self.outcomes))))
            await asyncio.gather(*(self.caller(numbers) for _ in range(CALLERS)))
            await self.sample()

    async def replace_tenant(self, id):
        """Close the tenant, with its calls running, and make a new one. All tenants give their server the same id."""
        if old := self.targets.pop(id, None):
            await old.view.aclose()
        remote = self.chance.choice(self.remotes)
        tenant = self.registry.tenant(id, allow_hosts=["127.0.0.1"])
        await tenant.add_server("own", {"url": remote.url + id})
        self.targets[id] = Target(tenant, "own", f"{remote.name}/{id}")

    async def caller(self, numbers):
        for number in numbers:
            if number % CALLS_BETWEEN_KILLS == CALLS_BETWEEN_KILLS - 1:
                self.kill()
            if number % CALLS_BETWEEN_TENANT_CLOSINGS == 0 and (ids := self.targets.keys() & self.tenants):
                await self.replace_tenant(self.chance.choice(sorted(ids)))
            target = self.chance.choice(list(self.targets.values()))
            cancelled = self.chance.random() < CANCELLED_SHARE
            try:
                async with asyncio.timeout(0 if cancelled else HUNG_SECONDS):
                    self.outcomes[number] = await self.call(target, number)
            except TimeoutError:
                self.outcomes[number] = "cancelled" if cancelled else "hung"

    async def call(self, target, number):
        name = f"{target.id}__{'write' if is_write(number) else 'read'}"
        expected = {"server": target.answers_as, "number": number}
        if self.chance.random() < PROGRAM_SHARE:
            program = {"code": f"await {name}(number={number}) == {expected!r}"}
            result = await target.view.view(code=True).call("run_code", program, timeout=2 * HUNG_SECONDS)
            self.programs += 1
            is_right = result.text.strip().lower() == "true"
        else:
            result = await target.view.call(name, {"number": number}, timeout=2 * HUNG_SECONDS)
            is_right = result.structured == expected
        return result.error.code if result.error else "answered" if is_right else "wrong"

    def kill(self):
        """Any server's process, also one that is still starting."""
        servers = []
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                servers += [child] * (SERVER in child.cmdline())
        with suppress(psutil.Error, IndexError):
            server = self.chance.choice(servers)
            server.kill()
            self.kills += 1
            for remote in self.remotes:
                if remote.process.pid == server.pid:
                    remote.restart()

    async def sample(self):
        """With every server up, so that samples can be compared."""
        # This ends the idle connections, whose number varies. One that has leaked keeps its descriptor.
        for remote in self.remotes:
            remote.restart()
        for view, id, _ in self.targets.values():
            async with asyncio.timeout(HUNG_SECONDS):
                while (await view.call(f"{id}__read", {"number": -1})).is_error:
                    # A server that was killed before its first listing has no tools until it is back.
                    await asyncio.sleep(0.01)
        gc.collect()
        me = psutil.Process()
        workers = len(me.children()) - len(self.registry.servers())
        descriptors = me.num_fds() - workers * DESCRIPTORS_PER_WORKER
        self.samples.append((me.memory_info().rss / 2**20, descriptors, threading.active_count(), workers))


def problems(soak, runs):
    calls = list(enumerate(soak.outcomes))
    (first_mib, first_fds, *_) = soak.samples[1]
    (last_mib, last_fds, *_) = soak.samples[-1]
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
        f"s{n}": {"command": sys.executable, "args": ["-S", SERVER, f"s{n}", str(journal)]}
        for n in range(options.servers)
    }
    began = time.monotonic()
    with ExitStack() as stack:
        remotes = [stack.enter_context(closing(RemoteServer(f"r{n}", journal))) for n in range(options.remote)]
        servers |= {remote.name: {"url": remote.url} for remote in remotes}
        async with Registry(config={"servers": servers}, policy=Policy(tier="full")) as registry:
            soak = Soak(registry, remotes, options.tenants if remotes else 0, options.calls, options.seed)
            await soak.run()
    seconds = time.monotonic() - began

    print(f"{options.calls:,} calls, {soak.programs:,} of them from programs, {soak.kills:,} kills, in {seconds:.0f} s")
    print(f"{options.servers} local servers, {options.remote} remote servers, {len(soak.tenants)} tenants")
    print("outcomes:", json.dumps(dict(Counter(soak.outcomes).most_common())))
    for label, values in zip(
        ("MiB", "descriptors", "threads", "workers"), zip(*soak.samples, strict=True), strict=True
    ):
        print(f"{label}:", *(round(value, 1) for value in values))
    found = problems(soak, Counter(map(int, journal.read_bytes().split())))
    for label, count in found.items():
        print(f"{label}: {count}")
    return int(any(found.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--servers", type=int, default=20)
    parser.add_argument("--remote", type=int, default=4)
    parser.add_argument("--tenants", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    # Each kill is an error in the log.
    logging.getLogger("skillrack").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        sys.exit(asyncio.run(main(parser.parse_args(), folder)))
