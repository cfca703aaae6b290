import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError, replace

import pytest

from skillrack import Context, Registry, current_context, tool
from support import DEADLINE


async def test_a_tool_that_needs_a_user_is_denied_without_one():
    async with Registry(tools=[tool(name="me", auth="user", read_only=True)(lambda: current_context().user_id)]) as r:
        assert (await r.call("me")).error.code == "denied"
        assert (await r.view(context=Context(user_id="u1")).view().call("me")).text == "u1"


def test_a_context_is_frozen_and_never_prints_its_token():
    context = Context(user_id="u1", roles=["a"], token="sk-secret")
    assert "sk-secret" not in f"{context} {context!r}"
    assert replace(context, user_id="u2").token == "sk-secret"
    assert context.roles == frozenset("a")
    with pytest.raises(FrozenInstanceError):
        context.user_id = "root"


async def test_a_nested_call_knows_its_parent_and_does_not_inherit_its_user():
    seen = []

    @tool(read_only=True)
    async def inner(context: Context):
        seen.append(context)

    @tool(read_only=True)
    def outer(context: Context):
        registry.call_sync("inner")
        seen.append(current_context())

    async with Registry(tools=[inner, outer]) as registry:
        await registry.view(context=Context(user_id="u1")).call("outer")
    child, parent = seen
    assert child.parent_execution_id == parent.execution_id
    assert parent.parent_execution_id is None
    assert child.execution_id not in (None, parent.execution_id)
    assert parent.user_id == "u1"
    assert child.user_id is None
    assert current_context() is None


CALLERS = 1000


async def test_nothing_leaks_between_a_thousand_tasks():
    everyone = asyncio.Barrier(CALLERS)
    in_threads = threading.Barrier(CALLERS)

    @tool(read_only=True)
    async def later(context: Context):
        await everyone.wait()
        return [context.user_id, current_context().user_id]

    @tool(read_only=True)
    def blocking(context: Context):
        in_threads.wait(60)
        return [context.user_id, current_context().user_id]

    async with Registry(tools=[later, blocking]) as registry:
        views = [registry.view(context=Context(user_id=str(number))) for number in range(CALLERS)]
        for name in ("later", "blocking"):
            results = await asyncio.gather(*(view.call(name) for view in views))
            assert [result.structured for result in results] == [[str(number)] * 2 for number in range(CALLERS)]


def test_nothing_leaks_between_a_thousand_threads():
    everyone = asyncio.Barrier(CALLERS)

    @tool(read_only=True)
    async def who():
        await everyone.wait()
        return current_context().user_id

    with Registry(tools=[who]) as registry, ThreadPoolExecutor(CALLERS) as pool:
        users = list(map(str, range(CALLERS)))
        assert list(pool.map(lambda u: registry.view(context=Context(user_id=u)).call_sync("who").text, users)) == users


async def test_a_sync_tool_that_hangs_leaves_a_bounded_number_of_threads_and_harms_no_other():
    release = threading.Event()
    hang = tool(name="hang", read_only=True)(lambda: release.wait(DEADLINE))
    async with Registry(tools=[hang, tool(name="ping", read_only=True)(lambda: "pong")]) as registry:
        threads = threading.active_count()
        errors = [(await registry.call("hang", timeout=0.001)).error.code for _ in range(150)]
        assert errors == ["timeout"] * 100 + ["unavailable"] * 50
        assert threading.active_count() <= threads + 100
        assert (await registry.call("ping")).text == "pong"
        release.set()
        async with asyncio.timeout(DEADLINE):
            while (await registry.call("hang")).is_error:
                await asyncio.sleep(0)
