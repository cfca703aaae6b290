"""Rules, resources, prompts, plugins, large results, programs and embeddings, at three sizes."""

import json
import re
import zlib
from functools import partial

import corpus
from harness import FLAT, HERE, LINEAR, Figure, Sweep, sized, trivial_server, typical
from interfaces import INTERFACES, PROVIDERS, registry_of
from matrix import grid
from scale import Figures, timed

SIZES = (10, 500, 5000)
# By feature: the tool, its arguments, and a part of the answer.
CALLS = {
    "rules on other tools": ("echo", {"text": "hi"}, "hi"),
    "a resource": ("notes__read_resource", {"uri": "note://1"}, "A note."),
    "a plugin's skill": ("kit0__review", {}, "Review it."),
}
PROGRAM = "print(sum([len(await echo(text='x' * n)) for n in range({count})]))"


def write_project(folder, size):
    """`size` resources and prompts, and a tenth as many plugins. A config may have 2,000 rules, so it gets a fifth."""
    corpus.write_skills(folder / "skills", 1)
    for number in range(size // 10):
        corpus.write_skill(folder / f"plugins/kit{number}/skills", "review", "description: Reviews.", "Review it.")
    notes = trivial_server() | {"args": ["-S", str(HERE / "feature_server.py"), str(size)], "resources": True}
    policy = {"deny": [f"archive{number}__*(path=/srv/{number}/**)" for number in range(size // 5)]}
    (folder / "mcp_config.json").write_text(json.dumps({"mcpServers": {"notes": notes}, "policy": policy}))
    return str(folder)


def write_projects(folder):
    return {"projects": {size: write_project(folder / str(size), size) for size in SIZES}, "folder": str(folder)}


async def by_feature(interface, size, projects, folder):
    async with INTERFACES[interface](projects[str(size)]) as (_, call):
        return {
            f"{interface} {feature}": await typical(
                partial(call, name, arguments), lambda text, part=part: part in text
            )
            for feature, (name, arguments, part) in CALLS.items()
        }


async def plugins_and_prompts(size, projects, folder):
    figures = Figures()
    registry = registry_of(projects[str(size)])
    async with figures.timing("open"):
        await registry.open()
    try:
        figures["prompt"] = await typical(lambda: registry.expand("/notes__prompt1"), lambda it: it.text == "prompt1")
        await figures.call("resources", registry, "notes__read_resource", {}, lambda it: "note://1" in it.text)
        async with figures.timing("reload"):
            await registry.reload()
    finally:
        await registry.aclose()
    return figures


async def rules_and_results(size, projects, folder):
    from functions import echo

    from skillrack import Policy, Registry, hosts

    reply, text_of = PROVIDERS["anthropic"]

    async def run(name, arguments):
        [message] = await hosts.anthropic.run(registry, reply(name, arguments))
        return text_of(message)

    figures = Figures()
    async with Registry(tools=[echo]) as registry:
        ruled = registry.view(policy=Policy(deny=[f"echo(text=/srv/{number}/**)" for number in range(size)]))
        async with figures.timing("compile"):
            await ruled.call("echo", {"text": "first"})
        await figures.call("rules", ruled, "echo", {"text": "/home/ada"}, lambda result: result.text == "/home/ada")

        lines = "".join(f"{number:099}\n" for number in range(size * 40)) + "The end."
        async with figures.timing("store"):
            [id] = set(re.findall(r'read_result\(id="(.+?)"', await run("echo", {"text": lines})))
        page = partial(run, "read_result", {"id": id, "offset": len(lines) - 100})
        figures["page"] = await typical(page, lambda text: "The end." in text)
        find = partial(run, "read_result", {"id": id, "pattern": "The end"})
        figures["find"] = await typical(find, lambda text: "The end." in text)

        count = max(size // 25, 1)
        program = {"code": PROGRAM.format(count=count)}
        total = str(sum(range(count)))
        await figures.call("program", registry.view(code=True), "run_code", program, lambda it: total in it.text)
    return {key: value for key, value in figures.items() if key != "collection"}


def embed(texts):
    """It costs next to nothing, so that the figures are the registry's own."""
    vectors = [[0.0] * 384 for _ in texts]
    for vector, text in zip(vectors, texts, strict=True):
        for word in re.findall("[a-z]+", text.lower()):
            vector[zlib.crc32(word.encode()) % len(vector)] = 1.0
    return vectors


async def embeddings(size, projects, folder):
    from skillrack import Registry

    figures = Figures()
    [(query, wanted)] = corpus.queries(corpus.tools(size), 1)
    async with Registry(config={"mcpServers": {"big": corpus.server_of(folder, size)}}, embedder=embed) as registry:
        async with figures.timing("embed"):
            await registry.indexed()
        compact = registry.view(compact=True)
        registry.search(query)
        await figures.call("search", compact, "search_tools", {"query": query}, lambda result: wanted in result.text)
    return figures


BENCHMARKS = [
    Sweep(
        "scale-features",
        [
            *timed("open", "Open with N resources and prompts, N/5 rules and N/10 plugins", LINEAR),
            *timed("reload", "`reload()` of those", LINEAR),
            Figure("prompt", "A prompt as a slash command", (FLAT,)),
            Figure("resources", "A page of resources", (FLAT,)),
            Figure("compile", "The first call under N rules on its own arguments", (LINEAR,)),
            Figure("rules", "The next", (LINEAR,)),
            Figure("store", "Store a result of N times 4 KB", (LINEAR,)),
            Figure("page", "Read a page of it", (LINEAR,)),
            Figure("find", "Find a line in it", (LINEAR,)),
            Figure("program", "A program that makes N/25 calls", (LINEAR,)),
            *timed("embed", "Index N tools by meaning, without the model's time", LINEAR),
            Figure("search", "A search by meaning", (LINEAR,)),
        ],
        [each for measure in (plugins_and_prompts, rules_and_results, embeddings) for each in sized(SIZES, measure)],
        write_projects,
        title="N",
    ),
    grid("features", "Resources and prompts (rules: a fifth)", list(CALLS), SIZES, by_feature, write_projects),
]
