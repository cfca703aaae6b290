"""A host to be interrupted, killed or forked. It takes a config, and `sync` or `async`. A line on stdin forks it."""

import asyncio
import json
import os
import sys

from skillrack import Registry

config = json.loads(sys.argv[1])
style = sys.argv[2]


def say(*words):
    print(*words, flush=True)


async def in_a_loop():
    async with Registry(config=config):
        say("open")
        await asyncio.Event().wait()


if style == "async":
    asyncio.run(in_a_loop())
elif style == "forgetful":
    Registry(config=config).open_sync()
else:
    with Registry(config=config) as registry:
        say("open")
        for line in iter(sys.stdin.readline, ""):
            if (child := os.fork()) and line == "leave\n":
                os.waitpid(child, 0)
                say(registry.call_sync("s__read").structured["pid"])
            elif not child and line == "leave\n":
                # Through the `with` block, as a worker that ends does.
                sys.exit()
            elif not child:
                say(os.getpid())
                sys.stdin.read()
                os._exit(0)
