"""What an assistant does in a compact conversation with a sandbox, through each interface."""

import json
from functools import partial

import corpus
from harness import typical
from interfaces import INTERFACES
from matrix import grid

SIZES = (10, 1000, 10_000)
# By kind: the tool, its arguments, and a part of the answer.
CALLS = {
    "a known address": ("send", {"to": "dana@example.com", "text": "See https://example.com/report"}, "Sent."),
    "repaired arguments": ("big__fill", {"size": "3"}, "xxx"),
    "read_file": ("read_file", {"path": "0/1.txt"}, "Note 1."),
    "write_file": ("write_file", {"path": "new.txt", "content": "New."}, "new.txt"),
    "a command": ("run_command", {"command": "cat 0/1.txt"}, "Note 1."),
}


def write_project(folder, size):
    """`size` tools, messages of the user, and files in the workspace."""
    corpus.write_skills(folder / "skills", 1)
    for number in range(size):
        file = folder / f"work/{number // 20}/{number}.txt"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"Note {number}.")
    config = {
        "servers": {"big": corpus.server_of(folder, size)},
        "sandbox": {"workspace": "work", "shell": True, "files": True, "shared": True},
        "policy": {"tier": "auto", "auto_approve": ["write_file", "run_command"]},
    }
    (folder / "mcp_config.json").write_text(json.dumps(config))
    messages = [f"Mail p{number}@example.com about https://s{number}.example" for number in range(size)]
    (folder / "messages.json").write_text(json.dumps([*messages, "Mail dana@example.com about https://example.com"]))
    return str(folder)


async def measure(interface, size, projects):
    queries, wanted = zip(*corpus.queries(corpus.tools(size), 3), strict=True)
    calls = CALLS | {"three queries": ("search_tools", {"queries": list(queries)}, wanted[0])}
    async with INTERFACES[interface](projects[str(size)]) as (_, call):
        # The first search builds the index, which `scale-tools` measures.
        await call("search_tools", {"queries": ["first"]})
        return {
            f"{interface} {kind}": await typical(partial(call, name, arguments), lambda text, part=part: part in text)
            for kind, (name, arguments, part) in calls.items()
        }


BENCHMARKS = [
    grid(
        "assistant",
        "Tools, messages and files",
        [*CALLS, "three queries"],
        SIZES,
        measure,
        lambda folder: {"projects": {size: write_project(folder / str(size), size) for size in SIZES}},
    )
]
