"""Edits to a config's rules on arguments while the registry runs."""

import pytest

from skillrack import Registry
from support import codes, echo_entry, eventually, write_config

SECRET = {"path": "/app/secret"}


def write(folder, policy):
    return write_config(folder, {"servers": {"a": echo_entry()}, "policy": policy})


async def decision(registry, name):
    return (await registry.call(name, SECRET)).decision


@pytest.mark.parametrize(
    ("name", "before", "after", "stopped"),
    [
        ("a__read", {"deny": "*(path=/app/**)"}, {}, "denied"),
        ("a__read", {"deny": "*(path=/app/**)"}, {"deny": "*(path=/app/other)"}, "denied"),
        ("a__read", {"deny": "*(path=/app/**)"}, {"deny": "*(path=/app/**, force=true)"}, "denied"),
        ("a__read", {"ask": "a__read(path=/app/**)"}, {}, "approval_required"),
        ("a__read", {"ask": "a__read"}, {"ask": "a__read(path=/etc/**)"}, "approval_required"),
        ("a__write", {}, {"auto_approve": "a__write(path=/app/**)"}, "approval_required"),
        (
            "a__write",
            {"auto_approve": "a__write(path=/app/src/**)"},
            {"auto_approve": "a__write(path=/app/**)"},
            "approval_required",
        ),
    ],
)
async def test_dropping_or_changing_a_restriction_and_adding_an_approval_wait(tmp_path, name, before, after, stopped):
    async with Registry(config=write(tmp_path, before)) as registry:
        write(tmp_path, after)
        await eventually(lambda: codes(registry) == ["config_pending"])
        assert await decision(registry, name) == stopped
        await registry.reload()
        assert await decision(registry, name) == "allowed"


@pytest.mark.parametrize(
    ("after", "stopped"),
    [({}, "approval_required"), ({"auto_approve": "a__write(path=/app/**)", "deny": "*(*=**/secret)"}, "denied")],
)
async def test_adding_a_restriction_and_dropping_an_approval_apply_at_once(tmp_path, after, stopped):
    async with Registry(config=write(tmp_path, {"auto_approve": "a__write(path=/app/**)"})) as registry:
        events = []
        registry.subscribe(events.append)
        write(tmp_path, after)
        await eventually(lambda: events)
        assert await decision(registry, "a__write") == stopped
        assert codes(registry) == []
