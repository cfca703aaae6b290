"""What a view for each request and a long policy cost, over 10,000 tools."""

import time
from statistics import median

import corpus
from harness import Benchmark, Contender, Figure, cost, under, verify

SIZE = 10_000


def long_policy():
    """100 patterns, most of which match some of the tools."""
    from skillrack import Policy

    verbs = corpus.Prose.verbs
    nouns = corpus.Prose.nouns
    return Policy(
        allow=["kind:python", *(f"*__{verb}_*" for verb in verbs[1:])],
        deny=[f"*__delete_{noun}_*" for noun in nouns],
        ask=[f"*_{noun}_b*" for noun in nouns],
    )


async def measure(server):
    from functions import echo

    from skillrack import Context, Registry

    async def make_view(number):
        registry.view(policy=policy, context=Context(user_id=f"user {number}", roles={"support"}))

    # Of the cheapest call there is, so that a few microseconds show.
    async def call_cost(view):
        async def step(number):
            verify((await view.call("echo", {"text": "hi"})).text == "hi", number)

        return (await cost(step, 0.02)).cpu

    def first_look_up(view):
        began = time.process_time()
        found = sum(view.get(name) is not None for name in names)
        return (time.process_time() - began) / len(names), found

    policy = long_policy()
    async with Registry(config={"mcpServers": {"big": server}}, tools=[echo]) as registry:
        names = [each.name for each in registry.tools()]
        ruled = registry.view(policy=policy)
        (plain, everything) = first_look_up(registry)
        (decided, allowed) = first_look_up(ruled)
        verify(SIZE / 2 < allowed < SIZE < everything, (allowed, everything))
        return {
            "view": (await cost(make_view, 0.2)).cpu,
            "policy": median([await call_cost(ruled) - await call_cost(registry) for _ in range(15)]),
            "first": decided - plain,
        }


async def measure_rules():
    from skillrack import Policy, Registry, tool

    @tool(destructive=True)
    async def write(path: str, text: str) -> str:
        return text

    async def call_cost(view):
        async def step(number):
            result = await view.call("write", {"path": f"/srv/project-30/src/{number}.py", "text": "Hello, world"})
            verify(result.decision == "allowed", result)

        return (await cost(step, 0.02)).cpu

    policy = Policy(
        deny=[f"*(*=**/secret-{number}.*)" for number in range(33)],
        ask=[f"write(path=/etc/service-{number}/**)" for number in range(33)],
        auto_approve=[f"write(path=/srv/project-{number}/**)" for number in range(34)],
    )
    async with Registry(tools=[write]) as registry:
        ruled = registry.view(policy=policy)
        plain = registry.view(policy=Policy(tier="full"))
        return {"rules": median([await call_cost(ruled) - await call_cost(plain) for _ in range(15)])}


BENCHMARKS = [
    Benchmark(
        "views",
        [
            Figure("view", "Make a context and a view, 10,000 tools", (under(20e-6),)),
            Figure("policy", "What 100 patterns add to a call, 10,000 tools", (under(10e-6),)),
            Figure("first", "The same, at a tool's first call", (under(10e-6),)),
        ],
        [Contender("ours", "skillrack", measure)],
        lambda folder: {"server": corpus.server_of(folder, SIZE)},
        rounds=3,
    ),
    Benchmark(
        "rules",
        [Figure("rules", "What 100 rules on arguments add to a call", (under(10e-6),))],
        [Contender("ours", "skillrack", measure_rules)],
        rounds=3,
    ),
]
