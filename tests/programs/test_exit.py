"""The interpreter aborts if it shuts down while one of Monty's threads is still in Python code."""

import subprocess
import sys

import pytest

pytest.importorskip("pydantic_monty", reason="the extra `code` is not installed")

HOST = """
import asyncio, os, threading, time
from skillrack import Registry

class SlowLoop(asyncio.SelectorEventLoop):
    # As on a busy machine, the thread that wakes the loop is the last to get its turn.
    def call_soon_threadsafe(self, *args, **kwargs):
        if threading.get_ident() in {thread.ident for thread in threading.enumerate() if thread.name.startswith(OURS)}:
            return super().call_soon_threadsafe(*args, **kwargs)
        os.write(1, b"<")
        handle = super().call_soon_threadsafe(*args, **kwargs)
        time.sleep(0.3)
        os.write(1, b">")
        return handle

OURS = ("MainThread", "skillrack")

async def main():
    async with Registry() as registry:
        assert (await registry.view(code=True).call("run_code", {"code": "1 + 1"})).text == "2"

with asyncio.Runner(loop_factory=SlowLoop) as runner:
    runner.run(main())
"""


def test_a_host_that_ran_a_program_exits_after_montys_threads_have_left_python():
    ended = subprocess.run([sys.executable, "-c", HOST], capture_output=True, text=True, timeout=60)
    assert ended.returncode == 0, ended.stderr
    assert "<" in ended.stdout
    assert ended.stdout.count(">") == ended.stdout.count("<")
