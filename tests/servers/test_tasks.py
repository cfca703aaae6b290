"""Calls that a server runs as tasks: under the extension (new) and under 2025-11-25 (old)."""

import pytest

from servers.rig import do, registry_of
from skillrack import Context
from support import eventually

DONE = {"content": [{"type": "text", "text": "done"}]}
TOOLS = [{"name": "job", "execution": {"taskSupport": "required"}}, {"name": "plain"}]
TIMES = {"createdAt": "2026-01-01T00:00:00Z", "lastUpdatedAt": "2026-01-01T00:00:00Z", "ttl": None}


def task(status, **more):
    return {"taskId": "t1", "status": status, "pollInterval": 1, "pollIntervalMs": 1, **TIMES, **more}


def script(era, *polls, result=(["answer", DONE],)):
    """Each of `polls` is a task, or another step."""
    created = {"resultType": "task"} | task("working") if era == "new" else {"task": task("working")}
    steps = [["answer", each] if isinstance(each, dict) else each for each in polls]
    on = {
        "tools/call": [["record_params"], ["answer", created]],
        "tasks/get": [["in_turn", *steps]],
        "tasks/result": list(result),
        "tasks/update": [["record_params"], ["answer", {}]],
        "tasks/cancel": [["record_params"], ["answer", {}]],
    }
    return {"era": era, "tools": TOOLS, "on": on}


@pytest.fixture(params=["old", "new"])
def era(request):
    return request.param


async def test_a_task_is_polled_and_each_new_status_is_progress(unruly, era):
    half = task("working", statusMessage="half")
    server = unruly(**script(era, half, half, task("completed", result=DONE)))
    reports = []
    async with registry_of(server.entry()) as registry:
        result = await registry.call("s__job", on_progress=lambda *report: reports.append(report))
    assert result.text == "done"
    assert reports == [(1, None, "working"), (2, None, "half")]


async def test_each_era_asks_for_a_task_in_its_own_way(unruly, era):
    server = unruly(**script(era, task("completed", result=DONE)))
    async with registry_of(server.entry()) as registry:
        await registry.call("s__job")
    [params] = server.params("tools/call")
    assert ("task" in params) == (era == "old")
    assert ("io.modelcontextprotocol/tasks" in str(params["_meta"])) == (era == "new")


async def test_a_task_that_times_out_is_cancelled(unruly, era):
    server = unruly(**script(era, task("working")))
    async with registry_of(server.entry()) as registry:
        assert (await registry.call("s__job", timeout=0.5)).error.code == "timeout"
        [params] = await eventually(lambda: server.params("tasks/cancel"))
    assert params["taskId"] == "t1"
    assert server.got("notifications/cancelled") == []


@pytest.mark.parametrize("status", ["failed", "cancelled"])
async def test_a_task_that_ends_without_a_result_gives_its_reason(unruly, era, status):
    server = unruly(**script(era, task(status, statusMessage="disk full"), result=[["error", -32603, "No result"]]))
    async with registry_of(server.entry()) as registry:
        result = await registry.call("s__job")
    assert result.error.code == "execution"
    assert "disk full" in result.text


async def test_a_failed_tasks_error_is_the_calls_error(unruly):
    server = unruly(**script("new", task("failed", error={"code": -32602, "message": "No such city"})))
    async with registry_of(server.entry()) as registry:
        assert (await registry.call("s__job")).error.code == "invalid_arguments"


async def test_a_question_that_every_poll_repeats_is_asked_once(unruly):
    question = {"method": "elicitation/create", "params": {"message": "Who?", "requestedSchema": {}}}
    waiting = task("input_required", inputRequests={"who": question})
    server = unruly(**script("new", waiting, waiting, task("completed", result=DONE)))
    async with registry_of(server.entry(), elicit=lambda _: {"name": "Ada"}) as registry:
        assert (await registry.call("s__job")).text == "done"
    [update] = server.params("tasks/update")
    assert update["inputResponses"] == {"who": {"action": "accept", "content": {"name": "Ada"}}}


async def test_an_old_tasks_question_reaches_its_own_user_on_a_shared_connection(unruly):
    related = {"_meta": {"io.modelcontextprotocol/related-task": {"taskId": "t1"}}}
    result = [["ask", "Who?", "elicitation/create", related], ["answer", DONE]]
    server = unruly(**script("old", task("input_required"), result=result))
    asked = []
    async with registry_of(server.entry(), elicit=lambda question: asked.append(question.context.user_id)) as registry:
        await registry.view(context=Context(user_id="bob")).call("s__plain", do())
        assert (await registry.view(context=Context(user_id="ann")).call("s__job")).text == "done"
    assert asked == ["ann"]


async def test_one_broken_poll_does_not_lose_the_result(remote):
    server = remote(**script("new", ["hang_up"], task("completed", result=DONE)))
    async with registry_of(server.entry()) as registry:
        assert (await registry.call("s__job")).text == "done"
    assert len(server.tags()) == 1


async def test_a_task_is_not_started_again_after_its_server_died(unruly, era):
    server = unruly(**script(era, ["exit", 1]))
    async with registry_of(server.entry()) as registry:
        assert (await registry.call("s__job")).error.code == "transport"
    assert len(server.tags()) == 1


async def test_an_unknown_result_type_is_an_error(unruly):
    async with registry_of(unruly(era="new").entry()) as registry:
        result = await registry.call("s__write", do(["answer", {"resultType": "deferred", **DONE}]))
    assert result.error.code == "invalid_output"
    assert "deferred" in result.text
