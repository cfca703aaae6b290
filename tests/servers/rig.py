"""Sets up the unruly server, and reads what it saw."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

from skillrack import Policy, Registry
from support import DEADLINE, eventually, write_config

HERE = Path(__file__).parent
LOGIN_COMMAND = [sys.executable, "-c", "from skillrack.cli.app import main; main()", "login"]
BROWSER = f"'{sys.executable}' '{HERE / 'browser.py'}' %s"
ROBOT = {"client_id": "robot", "client_secret": "s3cret-of-the-robot"}


def registry_of(servers=None, /, **options):
    """A registry under the tier `full`. A single entry becomes the server "s"."""
    servers = {"s": servers} if not isinstance(servers, dict) or {"command", "url"} & servers.keys() else servers
    return Registry(config={"servers": servers}, **{"policy": Policy(tier="full")} | options)


def do(*steps, **arguments):
    return {"do": list(steps), **arguments}


def state(registry, id="s"):
    return registry.servers()[id].state


async def call_and_cancel(registry, name, arguments, when, **options):
    call = asyncio.create_task(registry.call(name, arguments, **options))
    await eventually(when)
    call.cancel()
    await asyncio.wait([call], timeout=DEADLINE)
    assert call.cancelled()


async def run_login(folder, entry, *options, name="s", browser=BROWSER):
    """Write a config with `entry` as the server "s", and run `skillrack login` for the server `name`."""
    write_config(folder, {"servers": {"s": entry}})
    command = [*LOGIN_COMMAND, name, "--config", "mcp_config.json", *options]
    env = os.environ | {"BROWSER": browser}
    return await asyncio.to_thread(
        subprocess.run, command, cwd=folder, env=env, input="", capture_output=True, text=True, timeout=120
    )


def spawn(*argv):
    """A server that prints its port, and that port."""
    process = subprocess.Popen([sys.executable, *map(str, argv)], stdout=subprocess.PIPE)
    with process.stdout:
        return process, int(process.stdout.readline())


class Unruly:
    def __init__(self, journal, script):
        self.journal = journal
        self.script = {"journal": str(journal), **script}
        journal.touch()

    def entry(self, **more):
        return {"command": sys.executable, "args": ["-S", str(HERE / "unruly.py"), json.dumps(self.script)], **more}

    def seen(self, key):
        """The journal's lines that have this key."""
        lines = map(json.loads, self.journal.read_text().split("\n")[:-1])
        return [line for line in lines if key in line]

    def got(self, method):
        return [line for line in self.seen("method") if line["method"] == method]

    def params(self, method):
        """What the step `record_params` saw."""
        return [line["params"] for line in self.seen("params") if line["of"] == method]

    def tags(self):
        return [line.get("tag") for line in self.got("tools/call")]

    def pids(self):
        return [line["pid"] for line in self.seen("started")]

    def all_pids(self):
        return self.pids() + [line["child"] for line in self.seen("child")]


class UnrulyHttp(Unruly):
    def start(self):
        self.process, self.script["port"] = spawn("-S", HERE / "unruly_http.py", json.dumps(self.script))
        self.url = f"http://127.0.0.1:{self.script['port']}/mcp"
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def entry(self, **more):
        return {"url": self.url, **more}
