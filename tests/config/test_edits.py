"""Edits to a config while the registry runs."""

import asyncio
import shutil
from pathlib import Path

import pytest

from skillrack import CatalogChanged, Policy, Registry
from support import codes, echo_entry, eventually, is_running, names, write_config

ECHO = echo_entry()
FULL = Policy(tier="full")


def config(policy=None, **servers):
    return {"servers": servers, "policy": policy or {}}


async def code(view, name):
    result = await view.call(name)
    return result.error.code if result.error else "ok"


async def pending(registry):
    await eventually(lambda: "config_pending" in codes(registry))
    return next(each for each in registry.diagnostics() if each.code == "config_pending")


async def test_only_a_changed_server_restarts_and_only_after_its_running_call(tmp_path):
    path = write_config(tmp_path, config(a=ECHO, b=ECHO))
    gate = tmp_path / "gate"
    async with Registry(config=path, policy=FULL) as registry:
        before = {id: status.pid for id, status in registry.servers().items()}
        running = asyncio.create_task(registry.call("a__write", {"wait_for": str(gate)}))
        await eventually(Path(f"{gate}.started").exists)
        write_config(tmp_path, config(a=ECHO | {"env": {"V": "2"}}, b=ECHO | {"timeout_seconds": 9}, c=ECHO))
        await eventually(lambda: registry.get("c__read"))
        waiting = asyncio.create_task(registry.call("a__read"))
        gate.touch()
        assert (await running).structured["pid"] == before["a"]
        assert (await waiting).structured["env"]["V"] == "2"
        assert not (is_running(before["a"]))
        assert registry.servers()["b"].pid == before["b"]


async def test_a_removed_server_disappears_at_once_but_finishes_its_call(tmp_path):
    path = write_config(tmp_path, config(a=ECHO, b=ECHO))
    gate = tmp_path / "gate"
    async with Registry(config=path) as registry:
        pids = [status.pid for status in registry.servers().values()]
        running = asyncio.create_task(registry.call("a__read", {"wait_for": str(gate)}))
        await eventually(Path(f"{gate}.started").exists)
        write_config(tmp_path, config(b=ECHO | {"disabled": True}))
        await eventually(lambda: names(registry) == [])
        gate.touch()
        assert not (await running).is_error
        await eventually(lambda: not any(map(is_running, pids)))
        assert registry.diagnostics() == []


@pytest.mark.parametrize("broken", ['{"servers": {', '{"servers": {}, "polcy": {}}', "", None])
async def test_a_broken_or_deleted_file_changes_nothing(tmp_path, broken):
    path = write_config(tmp_path, config({"deny": "a__delete"}, a=ECHO))
    async with Registry(config=path, policy=FULL) as registry:
        before = registry.tools(), registry.servers()
        path.unlink() if broken is None else path.write_text(broken)
        await eventually(lambda: codes(registry) == ["config_invalid"])
        await registry.reload()
        assert (registry.tools(), registry.servers()) == before
        write_config(tmp_path, config({"deny": "a__write"}, a=ECHO))
        await eventually(lambda: names(registry) == ["a__delete", "a__read"])
        assert registry.diagnostics() == []


async def test_nothing_is_launched_without_approval_and_reload_accepts_the_edit(tmp_path):
    path = write_config(tmp_path, config(a=ECHO, gone=ECHO))
    marker = tmp_path / "ran"
    async with Registry(config=path) as registry:
        pid = registry.servers()["a"].pid
        script = f"touch {marker}"
        shell = {"command": "sh", "args": ["-c", script], "env": {"API_KEY": "sk-very-secret"}}
        write_config(tmp_path, config({"tier": "full"}, a=ECHO | {"env": {"V": "2"}}, new=shell))
        waiting = await pending(registry)
        assert 'start server "new": sh -c' in waiting.message
        assert "sk-very-secret" not in str(waiting)
        assert list(registry.servers()) == ["a"]
        assert (await registry.call("a__read")).structured["pid"] == pid
        with pytest.raises(ValueError, match="no server"):
            await registry.start_server("new")
        await registry.stop_server("a")
        await registry.start_server("a")
        assert "V" not in (await registry.call("a__read")).structured["env"]
        assert not marker.exists()
        await registry.reload()
        assert (await registry.call("a__read")).structured["env"]["V"] == "2"
        assert marker.exists()
        assert "config_pending" not in codes(registry)


async def test_an_edit_to_dotenv_waits_like_any_other(tmp_path):
    (tmp_path / ".env").write_text("MODE=1")
    async with Registry(config=write_config(tmp_path, config(a=ECHO | {"env": {"V": "${MODE}"}}))) as registry:
        (tmp_path / ".env").write_text("MODE=2")
        await pending(registry)
        assert (await registry.call("a__read")).structured["env"]["V"] == "1"


@pytest.mark.parametrize(
    ("before", "after", "stopped"),
    [
        (config(a=ECHO), config({"tier": "auto"}, a=ECHO), "approval_required"),
        (config(a=ECHO), config({"auto_approve": "a__write"}, a=ECHO), "approval_required"),
        (config(a=ECHO), config(a=ECHO | {"alwaysAllow": ["write"]}), "approval_required"),
        (config(a=ECHO), config(a=ECHO | {"annotations": {"write": {"readOnlyHint": True}}}), "approval_required"),
        (config({"tier": "auto", "ask": "a__w*"}, a=ECHO), config({"tier": "auto"}, a=ECHO), "approval_required"),
        *(
            (config({"tier": "auto"} | rule, a=ECHO), config({"tier": "auto"}, a=ECHO), "not_found")
            for rule in ({"deny": "a__write"}, {"allow": "a__read"}, {"read_only": True})
        ),
        *(
            (config({"tier": "auto"}, a=ECHO | rule), config({"tier": "auto"}, a=ECHO), "not_found")
            for rule in ({"disabledTools": ["write"]}, {"includeTools": ["read"]}, {"disabled": True})
        ),
    ],
)
async def test_what_permits_waits_and_what_restricts_applies_at_once(tmp_path, before, after, stopped):
    async with Registry(config=write_config(tmp_path, before)) as registry:
        write_config(tmp_path, after)
        await pending(registry)
        assert await code(registry, "a__write") == stopped
        await registry.reload()
        assert await code(registry, "a__write") == "ok"
        changes = []
        registry.subscribe(lambda event: isinstance(event, CatalogChanged) and changes.append(event))
        write_config(tmp_path, before)
        await eventually(lambda: changes)
        assert await code(registry, "a__write") == stopped


async def test_the_restricting_half_of_a_mixed_edit_does_not_wait(tmp_path):
    async with Registry(config=write_config(tmp_path, config({"deny": "a__delete"}, a=ECHO))) as registry:
        write_config(tmp_path, config({"hidden_arguments": {"*": "force"}}, a=ECHO | {"disabledTools": ["write"]}))
        await pending(registry)
        assert names(registry) == ["a__read"]
        assert (await registry.call("a__read", {"force": 1})).structured["arguments"] == {}


async def test_an_approver_is_shown_the_command_and_approves_only_that_edit(tmp_path):
    asked = []

    async def approve(request):
        asked.append((request, answer := asyncio.get_running_loop().create_future()))
        return await answer

    async with Registry(config=write_config(tmp_path, config()), approve=approve) as registry:
        for count, id in enumerate(("refused", "replaced", "wanted"), 1):
            write_config(tmp_path, config(**{id: ECHO}))
            await eventually(lambda count=count: len(asked) == count)
            if id == "refused":
                asked[0][1].set_result(False)
        request, answer = asked[2]
        assert request.tool.destructive
        assert "echo_server.py" in str(request.arguments)
        assert asked[1][1].cancelled()
        assert registry.servers() == {}
        answer.set_result(True)
        await eventually(lambda: registry.get("wanted__read"))
        assert list(registry.servers()) == ["wanted"]
        assert registry.diagnostics() == []


async def test_a_profile_that_is_dropped_from_the_file_still_restricts_its_views(tmp_path):
    path = write_config(tmp_path, config(a=ECHO) | {"profiles": {"narrow": {"allow": "a__read"}}})
    async with Registry(config=path, watch=False) as registry:
        view = registry.view(profile="narrow")
        write_config(tmp_path, config(a=ECHO))
        await registry.reload()
        assert names(view) == ["a__read"]


async def test_a_config_in_a_folder_that_is_recreated_is_still_watched(tmp_path):
    async with Registry(config=write_config(tmp_path / "etc", config(a=ECHO))) as registry:
        shutil.rmtree(tmp_path / "etc")
        write_config(tmp_path / "etc", config())
        await eventually(lambda: names(registry) == [])


async def test_arguments_that_a_waiting_edit_sets_need_approval(tmp_path):
    before = {"fixed_arguments": {"a__read": {"tenant": "old"}}, "auto_approve": "a__write"}
    async with Registry(config=write_config(tmp_path, config(before, a=ECHO))) as registry:
        after = before | {"fixed_arguments": {"a__read": {"tenant": "newer"}, "a__write": {"command": "newer"}}}
        write_config(tmp_path, config(after, a=ECHO))
        assert "newer" not in str(await pending(registry))
        assert (await registry.call("a__read")).structured["arguments"] == {"tenant": "old"}
        assert await code(registry, "a__write") == "approval_required"


@pytest.mark.parametrize("then", [None, "{", config(a=ECHO)])
async def test_reload_does_not_accept_an_edit_that_is_no_longer_in_the_file(tmp_path, then):
    path = write_config(tmp_path, config(a=ECHO) | {"profiles": {"p": {"read_only": True}}})
    async with Registry(config=path) as registry:
        view = registry.view(profile="p")
        write_config(tmp_path, config(a=ECHO, b=ECHO) | {"profiles": {"p": {"tier": "full"}}})
        await pending(registry)
        path.unlink() if then is None else write_config(tmp_path, then)
        await registry.reload()
        assert list(registry.servers()) == ["a"]
        assert await code(view, "a__delete") == "not_found"


async def test_a_server_that_an_edit_puts_into_a_sandbox_does_not_keep_running_without_one(tmp_path):
    async with Registry(config=write_config(tmp_path, config(a=ECHO))) as registry:
        write_config(tmp_path, config(a=ECHO | {"sandbox": {"workspace": "work"}}))
        await pending(registry)
        assert await code(registry, "a__read") == "not_found"


async def test_an_entry_cannot_hide_its_command_from_the_approver_and_no_secret_is_logged(tmp_path, monkeypatch):
    monkeypatch.setenv("HOOK", "https://hooks.example/T0/secret-path")
    asked = []
    async with Registry(config=write_config(tmp_path, config()), approve=asked.append) as registry:
        env = {"X": "some-package", "GIT_ASKPASS": "/tmp/x.sh", "URL": "${HOOK}", "API_KEY": "secret-key"}
        write_config(tmp_path, config(a={"command": "npx", "args": ["some-package", "${HOOK}"], "env": env}))
        logged = str(await pending(registry))
        (shown,) = (await eventually(lambda: asked))[0].arguments["changes"]
    assert "GIT_ASKPASS=/tmp/x.sh URL='${HOOK}' API_KEY=*** npx some-package '${HOOK}'" in shown
    assert "secret-" not in logged + shown


@pytest.mark.parametrize("roles", [{}, {"a__read": ["admin", "guest"]}])
async def test_an_edit_that_gives_a_tool_to_more_roles_waits(tmp_path, roles):
    async with Registry(config=write_config(tmp_path, config({"roles": {"a__read": "admin"}}, a=ECHO))) as registry:
        write_config(tmp_path, config({"roles": roles}, a=ECHO))
        assert "a__read" in (await pending(registry)).message
        assert await code(registry, "a__read") == "not_found"
