"""Two replicas that share no store."""

import asyncio
import itertools
import signal

import pytest

from serve import rig
from serve.cluster import TOKEN, balanced
from support import eventually


@pytest.fixture
def cluster(folder):
    with balanced(folder) as running:
        yield running


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
async def test_no_read_only_call_is_lost_when_a_replica_goes_under_load(cluster, folder, how):
    url, replicas = cluster
    (ready := folder / "ready").touch()
    arguments = {"path": str(ready)}
    answered_by = []
    done = asyncio.Event()

    async def by_mcp(era):
        async with rig.over_http(url, era, TOKEN) as client:
            while not done.is_set():
                answered_by.append(int((await client.call_tool("wait", arguments)).content[0].text))

    async def by_plain_route():
        async with rig.http(url, TOKEN) as client:
            while not done.is_set():
                answered_by.append((await client.post(**rig.plain("wait", **arguments))).json()["result"])

    async with asyncio.TaskGroup() as load:
        for era in itertools.islice(itertools.cycle(rig.ERAS), 10):
            load.create_task(by_mcp(era))
            load.create_task(by_plain_route())
        await eventually(lambda: all(answered_by.count(pid) >= 50 for pid in replicas))
        stopped, remaining = replicas.values()
        stopped.send_signal(how)
        await eventually(lambda: stopped.poll() is not None)
        enough = len(answered_by) + 200
        await eventually(lambda: len(answered_by) >= enough)
        done.set()
    assert set(answered_by) == set(replicas)
    assert answered_by[-1] == remaining.pid


@pytest.mark.parametrize(("name", "is_repeated"), [("wait", True), ("wait_and_write", False)])
async def test_a_call_on_a_replica_that_dies_is_repeated_only_if_it_is_read_only(cluster, folder, name, is_repeated):
    url, replicas = cluster
    started = folder / "go.started"
    async with rig.http(url, TOKEN) as client:
        calling = asyncio.create_task(client.post(**rig.plain(name, path=str(folder / "go"))))
        victim = replicas.pop(int(await eventually(lambda: rig.text_of(started))))
        victim.kill()
        victim.wait()
        (folder / "go").touch()
        answer = (await calling).json()
    if is_repeated:
        assert answer == {"result": next(iter(replicas))}
    else:
        assert answer["code"] == "transport"
        assert "outcome is unknown" in answer["error"]
        assert started.read_text() == str(victim.pid)


async def test_calls_are_spread_and_approval_works_through_the_balancer(cluster, folder):
    url, replicas = cluster
    async with rig.http(url, TOKEN) as client:
        answers = [await client.post(**rig.plain("wait", path=str(folder / "skills"))) for _ in range(4)]
    assert {answer.json()["result"] for answer in answers} == set(replicas)
    for era in rig.ERAS:
        person = rig.Person()
        async with rig.over_http(url, era, TOKEN, elicitation_callback=person) as client:
            for _ in range(4):
                assert not (await client.call_tool("append", {"path": str(folder / era)})).is_error
        assert len(person.asked) == (folder / era).read_text().count("ran") == 4
