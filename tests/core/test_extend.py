"""A host's own store and approver, through `skillrack.extend` alone."""

import asyncio
import runpy

import pytest

from skillrack import Context, Registry, tool
from skillrack.extend import MemoryStore, RememberedAnswers, suggest_rule
from skillrack.middleware import RateLimit
from support import REPO

ping = tool(name="ping", read_only=True)(lambda: "pong")


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    if request.param == "memory":
        return MemoryStore()
    return runpy.run_path(str(REPO / "examples/sqlite_store.py"))["SqliteStore"](tmp_path / "store.db")


async def test_registries_that_are_given_one_store_share_its_limits_also_after_one_closes(store):
    async def call():
        async with Registry(tools=[ping], middleware=[RateLimit("2/hour", concurrent=1)], store=store) as registry:
            return await registry.call("ping")

    assert [(await call()).text for _ in range(2)] == ["pong", "pong"]
    assert 3500 < (await call()).error.details["retry_after"] < 3601


async def test_a_store_replaces_values_redeems_a_nonce_once_and_frees_slots(store):
    await store.put("key", b"old", 60)
    await store.put("key", b"new", 60)
    await store.put("expired", b"old", 0)
    assert [await store.get(key) for key in ("key", "expired", "missing")] == [b"new", None, None]
    nonce = await store.issue_nonce(60)
    assert sorted(await asyncio.gather(*(store.redeem_nonce(nonce, 60) for _ in range(3)))) == [False, False, True]
    async with store.hold_slot("key", 1) as first, store.hold_slot("key", 1) as second:
        assert (first, second) == (True, False)
    async with store.hold_slot("key", 1) as third:
        assert third


@pytest.mark.parametrize("hangs", [False, True])
async def test_a_store_that_fails_makes_calls_unavailable_and_tells_only_the_log_why(hangs, caplog, monkeypatch):
    monkeypatch.setattr("skillrack.core.store._DEADLINE_SECONDS", 0.01)

    class Broken(MemoryStore):
        async def count_call(self, key, limit, seconds):
            if hangs:
                await asyncio.Event().wait()
            raise OSError("db.internal refused")

    async with Registry(tools=[ping], middleware=[RateLimit("9/hour")], store=Broken()) as registry:
        results = [await registry.call("ping") for _ in range(2)]
    assert [result.error.code for result in results] == ["unavailable"] * 2
    assert "db.internal" not in results[0].text
    assert caplog.messages == [f"The store cannot be used: {'TimeoutError' if hangs else 'db.internal refused'}"]


def test_an_object_that_is_no_store_is_refused_with_what_it_lacks():
    with pytest.raises(TypeError, match="dict lacks put, issue_nonce, redeem_nonce, count_call, hold_slot"):
        Registry(store={})
    with pytest.raises(TypeError, match=r"such as MemoryStore\(\)"):
        Registry(store=MemoryStore)


async def test_an_approver_of_the_hosts_own_can_offer_always(tmp_path):
    asked = []

    def approve(request):
        answers = RememberedAnswers(tmp_path / "answers.json")
        if not answers.covers(request):
            asked.append((request.context.user_id, request.arguments["path"]))
            with pytest.raises(ValueError, match="must start with the name of the tool"):
                answers.add(request, "other(path=/**)")
            answers.add(request, suggest_rule(request).rule)
        return True

    @tool
    def write(path: str) -> str:
        return path

    async with Registry(tools=[write], approve=approve) as registry:
        for user, path in [("ann", "/app/a"), ("ann", "/app/b"), ("ann", "/etc/c"), ("bob", "/app/a")]:
            assert (await registry.view(context=Context(user_id=user)).call("write", {"path": path})).text == path
    assert asked == [("ann", "/app/a"), ("ann", "/etc/c"), ("bob", "/app/a")]


@pytest.mark.parametrize("name", ["copy_file", "run_skill_script"])
async def test_an_answer_about_a_folder_does_not_cover_a_second_path_whatever_the_tool_is_called(name):
    answers = RememberedAnswers()
    asked = []

    def approve(request):
        if not answers.covers(request):
            asked.append(request.arguments["path"])
            answers.add(request, suggest_rule(request).rule)
        return True

    @tool(name=name)
    def copy(path: str, destination: str = "") -> str:
        return path

    async with Registry(tools=[copy], approve=approve) as registry:
        for arguments in ({"path": "/app/a"}, {"path": "/app/b"}, {"path": "/app/c", "destination": "/other/x"}):
            assert not (await registry.call(name, arguments)).is_error
    assert asked == ["/app/a", "/app/c"]
