"""The scenarios behind saved_by_0_1.json. To make that file, run this module from tests/ with skillrack 0.1.0:

python -m hosts.saved_states > hosts/saved_by_0_1.json
"""

import asyncio
import datetime
import json
import os
from itertools import count
from typing import Annotated

from pydantic import BaseModel, Field

from hosts import endpoint
from hosts.drivers import LangChain, OpenAIAgents, PydanticAI
from skillrack import Context, Registry, tool
from support import echo_entry

TOOLS = ["archive", "s__delete"]
FRAMEWORKS = [OpenAIAgents, PydanticAI, LangChain]
USER = Context(user_id="ada")


class Filter(BaseModel):
    before: datetime.date | None = None


@tool(destructive=True, version="1")
def archive(
    path: str, context: Context, only: Filter | None = None, depth: Annotated[int, Field(le=9)] = 1, **labels: str
) -> list[str]:
    """Archive a folder.

    Args:
        path: Which one.
    """
    return [path]


def make_registry():
    return Registry(tools=[archive], config={"servers": {"s": echo_entry()}})


async def save_all():
    # Apart from the ids that the tests will use when they resume.
    endpoint.IDS = count(1_000_000)
    states = {}
    async with make_registry() as registry:
        for name in TOOLS:
            for framework in FRAMEWORKS:
                with endpoint.Endpoint() as model:
                    host = framework(registry.view(context=USER), model)
                    host.script += [[(name, {"path": "first"})]]
                    assert await host.start() == [name]
                    states[f"{framework.__name__} {name}"] = host.saved
                    if framework is OpenAIAgents:
                        state = await host.load_state(host.agent())
                        state.approve(state.get_interruptions()[0], always_approve=True)
                        states[f"always {name}"] = state.to_string()
    return states


if __name__ == "__main__":
    os.environ.update(endpoint.OFFLINE_ENV)
    print(json.dumps(asyncio.run(save_all()), indent=1))
