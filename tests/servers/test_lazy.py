"""Servers that run only when they are wanted: the cache, `auto_start`, idling, and manual control."""

import asyncio
import os
import random
import stat
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from servers.rig import do, registry_of, state
from skillrack import Policy, Registry
from support import codes, eventually, is_running, names, write_config

BOTH = ["s__read", "s__write"]


async def warm(entry):
    async with registry_of(entry):
        [file] = Path(os.environ["XDG_CACHE_HOME"]).rglob("*.json")
    return file


async def test_twenty_first_calls_at_once_start_one_process(unruly):
    server = unruly()
    await warm(server.entry())
    async with registry_of(server.entry(), lazy=True) as registry:
        assert names(registry) == BOTH
        assert state(registry) == "idle"
        assert len(server.pids()) == 1
        results = await asyncio.gather(*(registry.call("s__write") for _ in range(20)))
    assert [{result.structured["pid"] for result in results}] == [{pid} for pid in server.pids()[1:]]


async def test_a_remote_server_is_not_contacted_until_it_is_called(remote):
    server = remote()
    await warm(server.entry())
    async with registry_of(server.entry(), lazy=True) as registry:
        assert names(registry) == BOTH
        assert len(server.got("initialize")) == 1
        assert not (await registry.call("s__write")).is_error


async def test_the_cache_follows_a_change_of_the_running_server(unruly):
    server = unruly()
    async with registry_of(server.entry()) as registry:
        await registry.call("s__write", do(["set_tools", [{"name": "fresh"}]]))
        await registry.reload()
    async with registry_of(server.entry(), lazy=True) as registry:
        assert names(registry) == ["s__fresh"]
        assert state(registry) == "idle"


async def test_the_cache_is_private_and_holds_no_secret(unruly):
    file = await warm(unruly().entry(env={"API_KEY": "hunter2-hunter2"}))
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
    assert "hunter2" not in f"{file}{file.read_text()}"


DAMAGE = {
    "missing": Path.unlink,
    "cut short": lambda file: file.write_text(file.read_text()[:40]),
    "altered": lambda file: file.write_text(file.read_text().replace("write", "wrote")),
    "another shape": lambda file: file.write_text("[]"),
    "a day old": lambda file: os.utime(file, (time.time() - 25 * 3600,) * 2),
}


@pytest.mark.parametrize("how", DAMAGE)
async def test_a_damaged_or_old_entry_is_a_miss(unruly, how):
    server = unruly()
    DAMAGE[how](await warm(server.entry()))
    async with registry_of(server.entry(), lazy=True) as registry:
        assert names(registry) == BOTH
        assert state(registry) == "ready"
        assert codes(registry) == []


async def test_a_changed_entry_is_a_miss_but_a_changed_filter_is_not(unruly):
    server = unruly()
    await warm(server.entry())
    async with registry_of(server.entry(tool_filter={"deny": ["write"]}), lazy=True) as registry:
        assert names(registry) == ["s__read"]
        assert state(registry) == "idle"
    async with registry_of(server.entry(env={"A": "b"}), lazy=True) as registry:
        assert state(registry) == "ready"


async def test_a_cache_that_cannot_be_written_costs_nothing_else(unruly):
    Path(os.environ["XDG_CACHE_HOME"]).write_text("a file where the folder should be")
    async with registry_of(unruly().entry(), lazy=True) as registry:
        assert names(registry) == BOTH
        assert codes(registry) == []


async def test_a_call_is_decided_on_the_live_definition_and_not_the_cached_one(unruly, gate):
    server = unruly(start=[["unless", gate, ["set_tools", [{"name": "read"}], False]]])
    Path(gate).touch()
    await warm(server.entry())
    Path(gate).unlink()
    async with registry_of(server.entry(), lazy=True, policy=Policy()) as registry:
        assert registry.get("s__read").read_only
        assert (await registry.call("s__read")).error.code == "approval_required"
        assert names(registry) == ["s__read"]
        assert server.tags() == []


async def test_a_call_that_times_out_while_its_server_starts_is_never_sent(unruly, gate):
    server = unruly(start=[["wait", gate]])
    Path(gate).touch()
    await warm(server.entry())
    Path(gate).unlink()
    async with registry_of(server.entry(), lazy=True) as registry:
        assert (await registry.call("s__write", {"tag": "expired"}, timeout=0.1)).error.code == "timeout"
        Path(gate).touch()
        await registry.call("s__write", {"tag": "next"})
    assert server.tags() == ["next"]
    assert len(server.pids()) == 2


async def test_without_auto_start_a_server_waits_for_start_server_and_later_for_a_call(unruly):
    server = unruly()
    async with registry_of(server.entry(auto_start=False)) as registry:
        assert names(registry) == []
        assert codes(registry) == ["server_not_started"]
        assert server.pids() == []
        assert (await registry.start_server("s")).state == "ready"
        assert names(registry) == BOTH
        assert codes(registry) == []
    async with registry_of(server.entry(auto_start=False)) as registry:
        assert names(registry) == BOTH
        assert codes(registry) == []
        assert len(server.pids()) == 1
        assert not (await registry.call("s__write")).is_error


async def test_an_idle_server_stops_but_never_under_a_call(unruly):
    server = unruly()
    async with registry_of(server.entry(idle_timeout_seconds=0.05)) as registry:
        assert not (await registry.call("s__write", do(["work", 0.3]))).is_error
        await eventually(lambda: state(registry) == "idle")
        assert names(registry) == BOTH
        assert codes(registry) == []
        assert not any(map(is_running, server.pids()))
        assert not (await registry.call("s__write")).is_error


async def test_calls_that_race_the_idle_timeout_all_run_once(unruly):
    server = unruly()
    async with registry_of(server.entry(idle_timeout_seconds=1e-6)) as registry:
        for turns in range(15):
            assert not (await registry.call("s__write", {"tag": turns})).is_error
            for _ in range(turns):
                await asyncio.sleep(0)
    assert server.tags() == list(range(15))


async def test_stopping_lets_running_calls_end_and_takes_no_new_ones(unruly, gate):
    server = unruly()
    async with registry_of(server.entry()) as registry:
        running = asyncio.create_task(registry.call("s__write", do(["wait", gate])))
        await eventually(server.tags)
        stopping = asyncio.create_task(registry.stop_server("s"))
        await eventually(lambda: state(registry) == "stopped")
        refused = await registry.call("s__read")
        assert refused.error.code == "unavailable"
        assert "start_server" in refused.error.developer_hint
        assert names(registry) == BOTH
        Path(gate).touch()
        assert not (await running).is_error
        assert (await stopping).state == "stopped"
        assert not is_running(server.pids()[0])

        await registry.reload()
        assert state(registry) == "stopped"
        await registry.start_server("s")
        assert not (await registry.call("s__read")).is_error
        with pytest.raises(ValueError, match='no server "nope"'):
            await registry.start_server("nope")


async def test_starts_stops_edits_and_calls_in_any_order_leave_one_process_at_most(unruly, tmp_path):
    server = unruly()
    rng = random.Random(4)

    async def edit():
        entry = rng.choice([None, server.entry(), server.entry(env={"A": "b"}), server.entry(auto_start=False)])
        write_config(tmp_path, {"servers": {"s": entry} if entry else {}})
        await registry.reload()

    async def act(tag):
        action = rng.choice([edit, *(partial(each, "s") for each in (registry.start_server, registry.stop_server))])
        for _ in range(rng.randrange(20)):
            await asyncio.sleep(0)
        with suppress(ValueError):
            await asyncio.gather(action(), registry.call("s__write", {"tag": tag}))
        assert sum(map(is_running, reversed(server.pids()))) <= 1

    path = write_config(tmp_path, {"servers": {"s": server.entry()}})
    async with Registry(config=path, policy=Policy(tier="full"), watch=False) as registry:
        for round in range(25):
            await asyncio.gather(*(act(f"{round}.{n}") for n in range(4)))
        write_config(tmp_path, {"servers": {}})
        await registry.reload()
        await eventually(lambda: not any(map(is_running, server.pids())))
        assert names(registry) == []
        assert codes(registry) == []
    assert len(set(server.tags())) == len(server.tags()) > 0


async def test_an_edited_server_restarts_after_its_running_call_and_the_others_never(unruly, tmp_path, gate):
    edited = unruly()
    other = unruly()
    path = write_config(tmp_path, {"servers": {"s": edited.entry(), "other": other.entry()}})
    async with Registry(config=path, policy=Policy(tier="full"), watch=False) as registry:
        running = asyncio.create_task(registry.call("s__write", do(["wait", gate])))
        await eventually(edited.tags)
        write_config(
            tmp_path, {"servers": {"s": edited.entry(env={"A": "b"}), "other": other.entry(timeout_seconds=9)}}
        )
        reloading = asyncio.create_task(registry.reload())
        await eventually(lambda: state(registry) == "starting")
        waiting = asyncio.create_task(registry.call("s__write"))
        assert len(edited.pids()) == 1
        Path(gate).touch()
        assert [(await call).structured["pid"] for call in (running, waiting)] == edited.pids()
        await reloading
    assert len(other.pids()) == 1
