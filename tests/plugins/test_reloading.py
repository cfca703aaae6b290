import shutil

import pytest

from skillrack import CatalogChanged, Registry
from support import codes, echo_entry, eventually, write_skill
from support.plugins import claude_plugin, user_names, write_files

ALL = ("kit__a", "kit__b", "kit__go")


def write_kit(folder, body="Old."):
    claude_plugin(folder, {"commands/go.md": body}, skills=())
    for name in "ab":
        write_skill(folder / "skills", name, body)
    return folder


@pytest.fixture
def plugins(tmp_path):
    (tmp_path / "plugins").mkdir()
    return tmp_path / "plugins"


def record(registry):
    events = []
    registry.subscribe(lambda event: isinstance(event, CatalogChanged) and events.append(event))
    return events


async def test_copying_editing_replacing_and_removing_are_one_event_each(tmp_path, plugins):
    def replace():
        write_kit(tmp_path / "new", "Replaced.")
        (plugins / "kit").rename(tmp_path / "old")
        (tmp_path / "new").rename(plugins / "kit")

    steps = [
        (lambda: shutil.copytree(write_kit(tmp_path / "source"), plugins / "kit"), CatalogChanged(added=ALL)),
        (lambda: write_kit(plugins / "kit", "Edited."), CatalogChanged(changed=ALL)),
        (replace, CatalogChanged(changed=ALL)),
        (lambda: shutil.rmtree(plugins / "kit"), CatalogChanged(removed=ALL)),
    ]
    async with Registry(plugins=plugins) as registry:
        events = record(registry)
        for change, expected in steps:
            change()
            assert await eventually(lambda: events) == [expected]
            events.clear()


async def test_a_new_name_applies_and_a_broken_manifest_keeps_the_last_good_one(plugins):
    folder = claude_plugin(plugins / "kit")
    async with Registry(plugins=plugins) as registry:
        write_files(folder, {".claude-plugin/plugin.json": {"name": "new"}})
        await eventually(lambda: user_names(registry) == ["new__greet"])
        write_files(folder, {".claude-plugin/plugin.json": "{", "commands/go.md": "Go."})
        await eventually(lambda: codes(registry) == ["plugin_invalid"])
        await eventually(lambda: user_names(registry) == ["new__go", "new__greet"])


async def test_a_folder_that_appears_later_is_loaded(tmp_path):
    async with Registry(plugins=tmp_path / "later") as registry:
        claude_plugin(tmp_path / "later")
        await eventually(lambda: user_names(registry) == ["kit__greet"] and not codes(registry))


async def test_a_server_that_appears_or_changes_waits_for_approval(plugins):
    async with Registry(plugins=plugins) as registry:
        folder = claude_plugin(plugins / "kit", {".mcp.json": {"api": echo_entry()}})
        await eventually(lambda: "config_pending" in codes(registry) and registry.get("kit__greet"))
        assert registry.servers() == {}
        await registry.reload()
        pid = (await registry.call("api__read")).structured["pid"]

        write_files(folder, {".mcp.json": {"api": echo_entry(env={"A": "1"})}})
        await eventually(lambda: "config_pending" in codes(registry))
        assert (await registry.call("api__read")).structured["pid"] == pid

        write_files(folder, {".mcp.json": "{"})
        await eventually(lambda: "plugin_invalid" in codes(registry))
        assert (await registry.call("api__read")).structured["pid"] == pid

        shutil.rmtree(folder)
        await eventually(lambda: not registry.servers() and not registry.tools())


async def test_the_approver_is_shown_the_new_server(plugins):
    requests = []
    async with Registry(plugins=plugins, approve=lambda request: not requests.append(request)) as registry:
        claude_plugin(plugins / "kit", {".mcp.json": {"api": echo_entry()}})
        await eventually(lambda: registry.get("api__read"))
    assert "echo_server.py" in requests[0].arguments["changes"][0]


async def test_reload_reads_everything_without_a_watcher(plugins):
    async with Registry(plugins=plugins, watch=False) as registry:
        write_kit(plugins / "kit")
        await registry.reload()
        assert user_names(registry) == list(ALL)
