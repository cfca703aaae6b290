"""What tools cost a conversation, priced with the provider's cache: python benchmarks/cache.py [FOLDER]

FOLDER has the tools.jsonl and model_queries.jsonl that recall.py describes. Without it, they are generated.
benchmarks/README.md has the method.
"""

import argparse
import asyncio
import json
import logging
import os
import random
import subprocess
import sys
from itertools import pairwise, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

import corpus
from harness import HERE, PEERS_PYTHON, verify

sys.path.append(str(HERE.parent / "tests" / "hosts"))
from endpoint import OFFLINE_ENV, Endpoint, anthropic_reply, prompt_blocks, request_rejections

TURNS = 30
EDIT_TURNS = (8, 15, 23)
RESUME_TURNS = (11, 20)
RESULTS = 5
READ_PRICE, WRITE_PRICE = 0.1, 1.25

QUESTION, RESULT, ANSWER = (corpus.Prose(4).sentence(words) for words in (30, 300, 60))


# Each turn calls this tool, which every contender lists, so that the messages differ only in their searches.
def work():
    """Do the work."""
    return RESULT


def read_data(folder):
    """Return the tools, and pairs of a query and the server that it is after."""
    from recall import rows

    if folder is None:
        tools = [tool | {"server": f"server{number % 70}"} for number, tool in enumerate(corpus.tools(527))]
        servers = {tool["name"]: tool["server"] for tool in tools}
        return tools, [(query, servers[name]) for query, name in corpus.queries(tools, TURNS)]
    tasks = [task for task in rows(folder / "model_queries.jsonl") if task["gold"] and task["queries"]]
    chosen = random.Random(30).sample(tasks, TURNS)
    return rows(folder / "tools.jsonl"), [(task["queries"][0], task["gold"][0].rpartition("/")[0]) for task in chosen]


def edited(tools, searches):
    """The catalog at first, and after a server is added, one that was searched for is removed, and one is updated."""
    removed, updated, *_, added = dict.fromkeys(server for _, server in searches)
    without = [tool for tool in tools if tool["server"] != removed]
    changed = [t | {"description": f"{t['description']} (v2)"} if t["server"] == updated else t for t in without]
    return [[tool for tool in tools if tool["server"] != added], tools, without, changed]


def edits_before(turn):
    return sum(turn >= each for each in EDIT_TURNS)


def replies(query, search_arguments):
    search = [[("search_tools", search_arguments)]] if query else []
    return [*search, [("work", {})], ANSWER]


async def converse(queries, begin_turn, list_tools, answer):
    """Run the script in the format of Anthropic's API, and return its requests."""
    messages, requests = [], []
    for turn, query in enumerate(queries):
        await begin_turn(turn)
        messages.append({"role": "user", "content": QUESTION})
        for reply in map(anthropic_reply, replies(query, {"query": query})):
            requests.append({"tools": await list_tools(), "messages": list(messages)})
            messages += [{"role": "assistant", "content": reply["content"]}, *await answer(reply)]
    verify(not (problems := request_rejections("anthropic", requests[-1])), problems)
    return requests


def price(requests):
    """Return the price of all requests, and the part that is for writing again what had been cached."""
    total = lost = 0
    prompts = ([json.dumps(block, ensure_ascii=False) for block in prompt_blocks(each)] for each in requests)
    for before, after in pairwise([[], *prompts]):
        kept = sum(len(old) for old, _ in takewhile(lambda pair: pair[0] == pair[1], zip(before, after, strict=False)))
        size = sum(map(len, after))
        total += kept * READ_PRICE + (size - kept) * WRITE_PRICE
        lost += (min(size, sum(map(len, before))) - kept) * (WRITE_PRICE - READ_PRICE)
    return total, lost


class Servers:
    """Gives a registry the servers of one of the catalogs."""

    def __init__(self, registry, catalogs, folder):
        from recall import config

        self.registry = registry
        self.entries = []
        self.running = {}
        for number, tools in enumerate(catalogs):
            Path(folder, str(number)).mkdir()
            entries = config(tools, Path(folder, str(number)))["servers"]
            self.entries.append({id: (entry, Path(entry["args"][-1]).read_text()) for id, entry in entries.items()})

    async def use(self, number):
        wanted = self.entries[number]
        for id in self.running.keys() - wanted.keys():
            await self.registry.remove_server(id)
        for id, (entry, tools) in wanted.items():
            if self.running.get(id) != tools:
                await self.registry.add_server(id, entry)
        self.running = {id: tools for id, (_, tools) in wanted.items()}


async def skillrack(servers, queries, view, *, conversation=True, defer=False):
    from skillrack.hosts import anthropic

    chat = view.conversation(defer=defer) if conversation else view

    async def begin_turn(turn):
        nonlocal chat
        await servers.use(edits_before(turn))
        if conversation and turn in RESUME_TURNS:
            chat = view.conversation(json.loads(json.dumps(chat.state())))

    async def list_tools():
        return anthropic.tools(chat)

    async def answer(reply):
        answers = await anthropic.run(chat, reply)
        verify(not any(result["is_error"] for each in answers for result in each["content"]), answers)
        return answers

    return price(await converse(queries, begin_turn, list_tools, answer))


async def fastmcp(listings, queries):
    from fastmcp import FastMCP
    from fastmcp.server.transforms.search import BM25SearchTransform
    from fastmcp.tools import Tool

    def build(listing):
        tools = [Tool(name=t["name"], description=t["description"], parameters=t["input_schema"]) for t in listing]
        search = BM25SearchTransform(max_results=RESULTS, always_visible=["work"])
        return FastMCP("cache", tools=[work, *tools], transforms=[search], dereference_schemas=False)

    apps = list(map(build, listings))
    app = None

    async def begin_turn(turn):
        nonlocal app
        app = apps[edits_before(turn)]

    async def list_tools():
        tools = await app.list_tools()
        return [{"name": t.name, "description": t.description, "input_schema": t.parameters} for t in tools]

    async def answer(reply):
        call = reply["content"][0]
        if call["type"] != "tool_use":
            return []
        text = "".join(block.text for block in (await app.call_tool(call["name"], call["input"])).content)
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": text, "is_error": False}
        return [{"role": "user", "content": [result]}]

    return price(await converse(queries, begin_turn, list_tools, answer))


def fastmcp_in_its_environment(listings, queries):
    program = "import asyncio, cache, json, sys; print(list(asyncio.run(cache.fastmcp(*json.load(sys.stdin)))))"
    given = json.dumps([listings, queries])
    return json.loads(subprocess.check_output([PEERS_PYTHON, "-c", program], input=given, text=True, cwd=HERE))


async def pydantic_ai(listings, queries):
    from pydantic_ai import Agent, Tool
    from pydantic_ai.capabilities import ToolSearch
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.toolsets import FunctionToolset

    def build(listing):
        tools = [Tool.from_schema(work, t["name"], t["description"], t["input_schema"]) for t in listing]
        search = ToolSearch(strategy="keywords", max_results=RESULTS)
        return Agent(model, tools=[work], toolsets=[FunctionToolset(tools).defer_loading()], capabilities=[search])

    with Endpoint() as endpoint:
        model = AnthropicModel("claude-sonnet-4-6", provider=AnthropicProvider(base_url=endpoint.url, api_key="unused"))
        agents = list(map(build, listings))
        history = None
        for turn, query in enumerate(queries):
            endpoint.script += replies(query, {"queries": [query]})
            history = (await agents[edits_before(turn)].run(QUESTION, message_history=history)).all_messages()
    verify("tool_reference" in json.dumps(endpoint.requests[-1]["messages"]), "its search loaded no tool")
    return price(endpoint.requests)


def report(title, costs, full, floor):
    """Print each price without `floor`, which is what the messages cost with no other tool and no search."""
    print(f"\n{title}\n\n| Contender | Cost | Of that, lost cache | Share of the full list |\n|---|---|---|---|")
    for label, (total, lost) in {"The full list": full, **costs}.items():
        cost = total - floor
        print(f"| {label} | {cost / 1000:,.0f} | {lost / 1000:,.0f} | {cost / (full[0] - floor):.1%} |")
    peer = min(costs[label][0] for label in ("FastMCP", "Pydantic AI")) - floor
    for label in ("A compact conversation", "defer=True"):
        for goal, other, limit in (("the full list", full[0] - floor, 0.05), ("the best peer", peer, 0.5)):
            share = (costs[label][0] - floor) / other
            print(f"{label}: {share:.1%} of {goal}, against {limit:.0%}: {'met' if share <= limit else '**missed**'}")


async def main(folder):
    from skillrack import Policy, Registry, tool
    from skillrack.hosts import anthropic

    tools, searches = read_data(folder)
    async with Registry(tools=[tool(work)], policy=Policy(tier="auto"), watch=False) as registry:
        with TemporaryDirectory() as scratch:
            servers = Servers(registry, edited(tools, searches), scratch)
            # The peers get the definitions as the adapter has repaired them, so that the endpoint accepts theirs too.
            listings = []
            for number in range(len(EDIT_TURNS) + 1):
                await servers.use(number)
                listings.append([each for each in anthropic.tools(registry) if "__" in each["name"]])
            print(f"{len(listings[1])} of {len(tools)} tools. Costs are in thousands of characters at the full price.")
            full = await skillrack(servers, [None] * TURNS, registry)
            floor, _ = await skillrack(servers, [None] * TURNS, registry.view(policy=Policy(allow="work")))
            compact = registry.view(compact=["work"])
            for step in (1, 5):
                queries = [None if turn % step else query for turn, (query, _) in enumerate(searches)]
                costs = {
                    "A compact view": await skillrack(servers, queries, compact, conversation=False),
                    "A compact conversation": await skillrack(servers, queries, compact),
                    "defer=True": await skillrack(servers, queries, compact, defer=True),
                    "FastMCP": fastmcp_in_its_environment(listings, queries),
                    "Pydantic AI": await pydantic_ai(listings, queries),
                }
                report(f"{TURNS // step} searches in {TURNS} turns", costs, full, floor)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    options = parser.parse_args()
    if not PEERS_PYTHON.exists():
        parser.error("the peers are not installed: run `make bench`")
    os.environ.update(OFFLINE_ENV, FASTMCP_CHECK_FOR_UPDATES="off", FASTMCP_TELEMETRY_MODE="off")
    logging.getLogger("skillrack").setLevel(logging.CRITICAL)
    asyncio.run(main(options.folder))
