"""Nothing crosses tenants, whatever they do. Each text that a tenant adds has its mark, which no other may see."""

import asyncio
import random
import re

import pytest

from servers.rig import do
from skillrack import CallFinished, Context, Policy, Registry, tool
from skillrack.hosts import anthropic
from support import names, skill_text

MARKS = ("zebra", "walrus", "quokka")
ANN = Context(user_id="ann")


@tool(destructive=True)
def erase() -> str:
    """Erase something of the host's."""
    return "erased"


@tool(read_only=True)
def report(context: Context) -> str:
    """A result that is long enough to be stored."""
    return f"{context.tenant} " * 1000


class Customer:
    """One tenant, what it should have, and the operations. Most names are also in use by the other tenants."""

    def __init__(self, registry, mark, server, rng):
        self.registry = registry
        self.mark = mark
        self.server = server
        self.rng = rng
        self.events = []
        self.digests = []
        self.result_ids = []
        self.open()

    def open(self):
        self.tenant = self.registry.tenant(self.mark, allow_hosts=["127.0.0.1"])
        self.tenant.subscribe(self.events.append)
        self.view = self.tenant.view(context=ANN)
        self.skills = set()
        self.servers = {}

    def expected(self):
        working = [id for id, works in self.servers.items() if works]
        return sorted(
            ["erase", "report", *self.skills, *(f"{id}__{name}" for id in working for name in ("read", self.mark))]
        )

    async def add_skill(self):
        name = self.rng.choice(["note", "plan", "erase", f"{self.mark}_note"])
        header = f"arguments:\n  {self.mark}: {{type: string, required: false}}"
        self.tenant.add_skill(skill_text(name, f"Ask the {self.mark}.", header, f"Notes on the {self.mark}."))
        self.skills |= {name} - {"erase"}

    async def remove_skill(self):
        for name in self.rng.sample(sorted(self.skills), min(len(self.skills), 1)):
            self.tenant.remove_skill(name)
            self.skills.remove(name)

    async def add_server(self):
        id = self.rng.choice(["crm", f"{self.mark}_crm"])
        await self.tenant.add_server(id, self.server.entry())
        self.servers[id] = True

    async def add_broken_server(self):
        id = f"{self.mark}_broken"
        await self.tenant.add_server(id, {"url": f"https://{self.mark}.example.test/"})
        self.servers[id] = False

    async def remove_server(self):
        for id in self.rng.sample(sorted(self.servers), min(len(self.servers), 1)):
            await self.tenant.remove_server(id)
            del self.servers[id]

    async def start_over(self):
        await self.tenant.aclose()
        self.open()

    async def ask_for_approval(self):
        self.digests.append((await self.view.check("erase")).digest)

    async def store_a_result(self):
        reply = {"content": [{"type": "tool_use", "id": "1", "name": "report", "input": {}}]}
        messages = await anthropic.run(self.view, reply, max_chars=1000)
        self.result_ids.append(re.search(r'read_result\(id="(\w+)"', str(messages))[1])
        assert self.mark in (await self.view.call("read_result", {"id": self.result_ids[-1]})).text

    async def observe(self):
        """All that this tenant can find out, as text."""
        compact = self.view.view(compact=True)
        seen = [self.view.tools(), compact.tools(), anthropic.tools(self.view), self.view.instructions()]
        seen += [self.tenant.servers(), self.tenant.diagnostics(), self.events]
        seen += [self.view.search(f"{mark} notes", 20) for mark in MARKS]
        seen.append((await compact.call("search_tools", {"query": "notes read"})).text)
        seen += [(await self.view.call(f"{mark}_nota")).error.details for mark in MARKS]
        seen += [(await self.view.call(name, do())).text for name in ("note", "plan", "crm__read")]
        # Its own guesses are in its events.
        return re.sub(r"\w+_nota", "", repr(seen))


OPERATIONS = [
    *[Customer.add_skill] * 4,
    *[Customer.add_server] * 2,
    *(Customer.remove_skill, Customer.add_broken_server, Customer.remove_server, Customer.start_over),
    *(Customer.ask_for_approval, Customer.store_a_result, Customer.store_a_result),
]


@pytest.mark.parametrize("seed", range(3))
async def test_nothing_crosses_tenants(remote, seed):
    rng = random.Random(seed)
    async with Registry(tools=[erase, report], policy=Policy(tier="auto")) as registry:
        customers = []
        for mark in MARKS:
            server = remote(tools=[{"name": "read", "description": f"Read the {mark}."}, {"name": mark}])
            customers.append(Customer(registry, mark, server, rng))
        for _ in range(30):
            await asyncio.gather(*(rng.choice(OPERATIONS)(each) for each in rng.sample(customers, 2)))
            assert names(registry) == ["erase", "report"]
            assert registry.diagnostics() == []
            for customer in customers:
                await check(customer, [each for each in customers if each is not customer])
        assert any(customer.result_ids for customer in customers)
        assert any(customer.digests for customer in customers)


async def check(customer, others):
    assert names(customer.view) == customer.expected()
    assert sorted(customer.tenant.servers()) == sorted(customer.servers)
    calls = [len(other.server.tags()) for other in others]
    seen = await customer.observe()
    assert [len(other.server.tags()) for other in others] == calls
    assert {event.context.tenant for event in customer.events if isinstance(event, CallFinished)} == {customer.mark}
    customer.events.clear()
    for digest in customer.digests[-1:]:
        assert (await customer.view.call("erase", approved=digest)).decision == "approved"
    for other in others:
        assert other.mark not in seen
        for digest in other.digests[-1:]:
            assert (await customer.view.call("erase", approved=digest)).error.code == "approval_required"
        for id in other.result_ids[-1:]:
            assert (await customer.view.call("read_result", {"id": id})).error.code == "not_found"
