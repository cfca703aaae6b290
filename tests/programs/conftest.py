import asyncio

import pytest

from skillrack import Policy, Registry, ToolError, tool


@pytest.fixture
def events():
    """What the tools below did, in order."""
    return []


@pytest.fixture
def tools(events):
    @tool(read_only=True)
    def echo(value=None):
        return value

    @tool(read_only=True)
    async def meet(count: int):
        """Returns only once `count` calls of it run at the same time."""
        events.append("meet")
        while events.count("meet") < count:
            await asyncio.sleep(0)

    @tool
    async def write(name: str):
        events.append(f"begin {name}")
        await asyncio.sleep(0.01)
        if name == "bad":
            raise ToolError("The disk is full.")
        events.append(f"end {name}")
        return {"saved": name}

    @tool(destructive=True)
    def delete(name: str):
        events.append(f"delete {name}")
        return "Deleted."

    @tool
    async def hang():
        events.append("hanging")
        try:
            await asyncio.Event().wait()
        finally:
            events.append("cancelled")

    return [echo, meet, write, delete, hang]


@pytest.fixture
async def registry(tools):
    async with Registry(tools=tools, policy=Policy(tier="auto")) as registry:
        yield registry


@pytest.fixture
def view(registry):
    return registry.view(code=True)
