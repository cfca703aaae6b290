"""Each kind of call through each interface, in a small catalog and a large one, and with large messages."""

import json
import time
from functools import partial
from operator import eq

import corpus
from harness import FLAT, LINEAR, Figure, Sweep, sized, typical, verify
from interfaces import INTERFACES

CATALOGS = (10, 1000, 10_000)
MESSAGES = (2000, 2_000_000, 20_000_000)

# By kind: the tool, its arguments, and the answer.
CALLS = {
    "async function": ("echo", {"text": "hi"}, "hi"),
    "sync function": ("echo_sync", {"text": "hi"}, "hi"),
    "skill": ("plain", {"text": "hi"}, "Say hi."),
    "Jinja skill": ("templated", {"text": "hi"}, "Say HI."),
    "stdio tool": ("big__echo", {"text": "hi"}, "hi"),
}
BY_CATALOG = [*CALLS, "invalid arguments", "first listing", "next listing"]
BY_MESSAGE = ["result", "arguments"]


def write_project(folder, size):
    """Half skills and half one server's tools."""
    root = corpus.write_skills(folder / "skills", size // 2)
    corpus.write_skill(root, "plain", "description: Plain.\narguments: [text]", "Say {{text}}.")
    corpus.write_skill(
        root, "templated", "description: Jinja.\narguments: [text]\ntemplate: jinja", "Say {{ text | upper }}."
    )
    (folder / "mcp_config.json").write_text(json.dumps({"mcpServers": {"big": corpus.server_of(folder, size // 2)}}))
    return str(folder)


async def by_catalog(interface, size, projects):
    def is_whole(tools):
        # Past their caps these two get the compact view, with read_result.
        return len(tools) > size or (len(tools) == 3 and interface in ("openai_chat", "gemini"))

    async with INTERFACES[interface](projects[str(size)]) as (listed, call):
        began = time.perf_counter()
        verify(is_whole(await listed()), "the first listing")
        figures = {"first listing": time.perf_counter() - began, "next listing": await typical(listed, is_whole)}
        for kind, (name, arguments, answer) in CALLS.items():
            figures[kind] = await typical(partial(call, name, arguments), partial(eq, answer))
        invalid = partial(call, "big__echo", {"text": 5})
        figures["invalid arguments"] = await typical(invalid, lambda answer: 'not of type "string"' in answer)
    return {f"{interface} {key}": value for key, value in figures.items()}


async def by_message(interface, size, project):
    text = "x" * size
    async with INTERFACES[interface](project) as (_, call):
        return {
            f"{interface} result": await typical(partial(call, "big__fill", {"size": size}), partial(eq, text)),
            f"{interface} arguments": await typical(
                partial(call, "big__count", {"text": text}), partial(eq, str(size))
            ),
        }


def grid(name, title, columns, sizes, measure, prepare):
    # A whole process loads the catalog, and a listing holds it.
    def goals(interface, column):
        is_flat = measure is not by_message and interface != "command line" and "listing" not in column
        return (FLAT if is_flat else LINEAR,)

    return Sweep(
        name,
        [Figure(f"{row} {each}", row, goals(row, each), column=each) for row in INTERFACES for each in columns],
        [contender for row in INTERFACES for contender in sized(sizes, measure, interface=row)],
        prepare,
        title=title,
    )


BENCHMARKS = [
    grid(
        "interfaces",
        "Skills and tools",
        BY_CATALOG,
        CATALOGS,
        by_catalog,
        lambda folder: {"projects": {size: write_project(folder / str(size), size) for size in CATALOGS}},
    ),
    grid(
        "messages",
        "Bytes of text",
        BY_MESSAGE,
        MESSAGES,
        by_message,
        lambda folder: {"project": write_project(folder, 10)},
    ),
]
