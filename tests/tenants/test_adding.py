"""Servers and skills that the host adds to a running registry."""

import asyncio

import pytest

from skillrack import CatalogChanged, ConfigError, Context, Policy, Registry
from support import codes, echo_entry, eventually, is_running, names, skill_text, write_config, write_skill

ECHO = echo_entry([{"name": "read", "annotations": {"readOnlyHint": True}}, {"name": "write"}])


async def test_a_server_is_added_to_a_registry_without_a_config_and_removed():
    async with Registry() as registry:
        status = await registry.add_server("a", ECHO)
        assert status.state == "ready"
        assert names(registry) == ["a__read", "a__write"]
        assert (await registry.call("a__read")).structured["pid"] == status.pid
        await registry.remove_server("a")
        assert names(registry) == []
        assert registry.servers() == {}
        assert not is_running(status.pid)


async def test_servers_are_added_at_once_and_stop_with_the_registry():
    async with Registry() as registry:
        statuses = await asyncio.gather(*(registry.add_server(id, ECHO) for id in "abc"))
        assert sorted(registry.servers()) == ["a", "b", "c"]
    assert [status.pid for status in statuses if is_running(status.pid)] == []
    async with registry:
        assert registry.servers() == {}


def test_a_registry_on_its_own_thread_takes_them_from_any_loop():
    with Registry() as registry:
        asyncio.run(registry.add_server("a", ECHO))
        registry.add_skill(skill_text("note"))
        assert names(registry) == ["a__read", "a__write", "note"]


async def test_adding_an_id_again_replaces_the_server(monkeypatch):
    monkeypatch.setenv("COLOUR", "red")
    async with Registry() as registry:
        await registry.add_server("a", ECHO)
        await registry.add_server("a", ECHO | {"env": {"PAINT": "${COLOUR}"}})
        assert (await registry.call("a__read")).structured["env"]["PAINT"] == "red"


async def test_a_server_that_does_not_start_stays_with_its_diagnostic():
    async with Registry() as registry:
        assert (await registry.add_server("a", {"command": "no-such-program"})).state == "failed"
        assert len(registry.diagnostics()) == 1
        await registry.remove_server("a")
        assert registry.diagnostics() == []


@pytest.mark.parametrize("entry", [{}, "text", None, {"command": "x", "args": "y"}, {"url": "${NOT_SET_ANYWHERE}"}])
async def test_an_entry_that_is_not_valid_raises_and_adds_nothing(entry):
    async with Registry() as registry:
        with pytest.raises(ConfigError):
            await registry.add_server("a", entry)
        assert registry.servers() == {}


async def test_a_server_of_the_config_is_neither_replaced_nor_removed():
    async with Registry(config={"servers": {"a": ECHO}}) as registry:
        with pytest.raises(ConfigError, match="already has a server"):
            await registry.add_server("a", ECHO)
        with pytest.raises(ValueError, match="Edit the config"):
            await registry.remove_server("a")


async def test_edits_and_reloads_leave_what_was_added_alone(tmp_path):
    async with Registry(config=write_config(tmp_path, {"servers": {"old": ECHO}})) as registry:
        pid = (await registry.add_server("a", ECHO)).pid
        registry.add_skill(skill_text("note"))
        write_config(tmp_path, {"servers": {"new": ECHO}})
        await eventually(lambda: "config_pending" in codes(registry))
        assert names(registry) == ["a__read", "a__write", "note"]
        await registry.reload()
        assert names(registry) == ["a__read", "a__write", "new__read", "new__write", "note"]
        assert registry.servers()["a"].pid == pid


async def test_adding_a_server_does_not_accept_an_edit_that_waits(tmp_path):
    async with Registry(config=write_config(tmp_path, {"servers": {}})) as registry:
        write_config(tmp_path, {"servers": {"new": ECHO}, "policy": {"deny": "*__write"}})
        await eventually(lambda: "config_pending" in codes(registry))
        await registry.add_server("a", ECHO)
        assert names(registry) == ["a__read"]
        assert codes(registry) == ["config_pending"]


async def test_an_edit_cannot_take_over_an_added_id_or_start_behind_it(tmp_path):
    async with Registry(config=write_config(tmp_path, {"servers": {}})) as registry:
        await registry.add_server("a", ECHO)
        write_config(tmp_path, {"servers": {"a": echo_entry(auto_approve=["write"])}})
        await eventually(lambda: "config_pending" in codes(registry))
        await registry.remove_server("a")
        assert registry.servers() == {}
        await registry.add_server("a", ECHO)
        await registry.reload()
        assert names(registry) == ["a__read", "a__write"]
        assert (await registry.call("a__write")).error.code == "approval_required"
        assert codes(registry) == ["server_overridden"]


async def test_the_policy_of_the_config_applies_to_what_is_added():
    async with Registry(config={"servers": {}, "policy": {"deny": ["*__write", "secret"]}}) as registry:
        await registry.add_server("a", ECHO)
        registry.add_skill(skill_text("secret"))
        assert names(registry) == ["a__read"]


async def test_the_rules_of_another_host_apply_to_an_added_server_until_their_removal_is_accepted(tmp_path):
    async with Registry(config=write_config(tmp_path, {"permissions": {"deny": ["mcp__a__write"]}})) as registry:
        await registry.add_server("a", ECHO)
        assert names(registry) == ["a__read"]
        write_config(tmp_path, {"permissions": {"deny": []}})
        await eventually(lambda: "config_pending" in codes(registry))
        assert names(registry) == ["a__read"]


async def test_an_added_entry_keeps_its_own_approvals_and_roles():
    async with Registry() as registry:
        await registry.add_server("a", ECHO | {"auto_approve": ["write"], "roles": "admin"})
        assert names(registry) == []
        assert (await registry.view(context=Context(roles="admin")).call("a__write")).decision == "allowed"


async def test_a_skill_is_added_replaced_and_removed_with_an_event_each():
    async with Registry() as registry:
        events = []
        registry.subscribe(events.append)
        assert registry.add_skill(skill_text("my note", "Old.")).name == "my_note"
        registry.add_skill(skill_text("my note", "Greet {{who}} from ${CLAUDE_SKILL_DIR}."))
        assert (await registry.call("my_note", {"who": "Ann"})).text == "Greet Ann from ${CLAUDE_SKILL_DIR}."
        registry.remove_skill("my_note")
        await eventually(lambda: CatalogChanged(removed=("my_note",)) in events)
        assert CatalogChanged(added=("my_note",)) in events
        assert CatalogChanged(changed=("my_note",)) in events
        with pytest.raises(KeyError):
            registry.remove_skill("my note")


async def test_the_host_may_add_a_jinja_skill():
    async with Registry() as registry:
        registry.add_skill(skill_text("loud", "{{ who | upper }}", "template: jinja\narguments: [who]"))
        assert (await registry.call("loud", {"who": "ann"})).text == "ANN"


async def test_an_added_skill_overrides_one_in_a_folder_and_has_none_of_its_files(tmp_path):
    write_skill(tmp_path, "note", "From the folder.").with_name("data.txt").write_text("data")
    write_skill(tmp_path, "other").with_name("data.txt").write_text("data")
    async with Registry(skills=tmp_path) as registry:
        registry.add_skill(skill_text("note", "From text."))
        await registry.reload()
        assert (await registry.call("note")).text == "From text."
        assert codes(registry) == ["skill_overridden"]
        assert (await registry.call("read_skill_file", {"skill": "note", "path": "data.txt"})).error.code == "not_found"
        with pytest.raises(KeyError):
            registry.remove_skill("other")
        registry.remove_skill("note")
        assert (await registry.call("note")).text.startswith("From the folder.")
        assert codes(registry) == []


@pytest.mark.parametrize(
    "text", ["", "No frontmatter.", "---\ndescription: No name.\n---\nDo it.", "---\nname: a\n---\n"]
)
async def test_a_skill_that_is_not_valid_raises(text):
    async with Registry(policy=Policy()) as registry:
        with pytest.raises(ConfigError):
            registry.add_skill(text)
        assert names(registry) == []


async def test_nothing_is_added_unless_the_registry_is_open():
    registry = Registry()
    with pytest.raises(RuntimeError, match="not open"):
        registry.add_skill(skill_text("note"))
    async with registry:
        pass
    with pytest.raises(RuntimeError, match="closed"):
        await registry.add_server("a", ECHO)
