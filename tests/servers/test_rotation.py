"""A new value behind an unchanged reference in a remote server's headers applies without approval."""

import asyncio
from pathlib import Path

import pytest

from servers.rig import do, state
from skillrack import Registry
from support import DEADLINE, codes, echo_entry, eventually, write_config

OLD = "old-token-value"
NEW = "new-token-value"
FROM_FILE = {"Authorization": "Bearer {file:secret/token}"}
FROM_VARIABLE = {"Authorization": "Bearer ${ROTATED_TOKEN}"}


def mount(folder, token):
    """Replace the secret as Kubernetes does, by renaming a link to a folder."""
    secret = folder / "secret"
    (secret / token).mkdir(parents=True)
    (secret / token / "token").write_text(token)
    (secret / "..new").symlink_to(token)
    (secret / "..new").rename(secret / "..data")
    if not (secret / "token").is_symlink():
        (secret / "token").symlink_to("..data/token")


def set_variable(folder, token):
    (folder / ".env").write_text(f"ROTATED_TOKEN={token}\n")


async def until_accepted(registry):
    async with asyncio.timeout(DEADLINE):
        while (await registry.call("s__read")).is_error:
            assert "config_pending" not in codes(registry)
            await asyncio.sleep(0.02)


@pytest.mark.parametrize(("headers", "rotate"), [(FROM_FILE, mount), (FROM_VARIABLE, set_variable)])
async def test_a_rotated_secret_is_used(remote, tmp_path, headers, rotate):
    rotate(tmp_path, OLD)
    config = write_config(tmp_path, {"servers": {"s": remote(tokens=[NEW]).entry(headers=headers)}})
    async with Registry(config=config) as registry:
        assert (await registry.call("s__read")).is_error
        rotate(tmp_path, NEW)
        await until_accepted(registry)
        assert NEW not in (await registry.call("s__read", {"tag": NEW})).text


async def test_a_secret_may_be_missing_for_a_moment(remote, tmp_path):
    (token := tmp_path / "secret/token").parent.mkdir()
    token.write_text(OLD)
    config = write_config(tmp_path, {"servers": {"s": remote(tokens=[NEW]).entry(headers=FROM_FILE)}})
    async with Registry(config=config) as registry:
        token.unlink()
        await eventually(lambda: state(registry) == "failed")
        token.write_text(NEW)
        await until_accepted(registry)


async def test_a_slow_call_with_the_old_secret_delays_no_other(remote, tmp_path, gate):
    server = remote(tokens=[OLD, NEW])
    mount(tmp_path, OLD)
    async with Registry(config=write_config(tmp_path, {"servers": {"s": server.entry(headers=FROM_FILE)}})) as registry:
        slow = asyncio.create_task(registry.call("s__read", do(["wait", gate])))
        await eventually(lambda: server.got("tools/call"))
        mount(tmp_path, NEW)
        await eventually(lambda: len(server.got("initialize")) == 2)
        assert not (await registry.call("s__read")).is_error
        assert not slow.done()
        Path(gate).touch()
        assert not (await slow).is_error


async def test_a_secret_rotates_while_another_edit_waits_for_approval(remote, tmp_path):
    server = remote(tokens=[NEW])
    servers = {"s": server.entry(headers=FROM_FILE)}
    mount(tmp_path, OLD)
    async with Registry(config=write_config(tmp_path, {"servers": servers})) as registry:
        write_config(tmp_path, {"servers": servers | {"added": echo_entry()}})
        await eventually(lambda: "config_pending" in codes(registry))
        mount(tmp_path, NEW)
        await eventually(lambda: len(server.got("initialize")) == 2)
        assert not (await registry.call("s__read")).is_error
        assert "added" not in registry.servers()


@pytest.mark.parametrize("change", ["reference", "literal", "url", "input", "local"])
async def test_any_other_change_waits_for_approval(remote, tmp_path, change):
    url = remote().url

    def write(version):
        (tmp_path / ".env").write_text(f"KEY1=value-1\nKEY2=value-2\nKEY=value-{version}\n")
        entry = {
            "reference": {"url": url, "headers": {"X-Key": f"${{KEY{version}}}"}},
            "literal": {"url": url, "headers": {"X-Key": f"value-{version}"}},
            "url": {"url": url + "?key=${KEY}", "headers": {"X-Key": "${KEY}"}},
            "input": {"url": url, "headers": {"X-Key": "${input:api}"}},
            "local": echo_entry(env={"KEY": "${KEY}"}),
        }[change]
        inputs = [{"id": "api", "type": "promptString", "default": f"${{KEY{version}}}"}]
        return write_config(tmp_path, {"servers": {"s": entry}, "inputs": inputs})

    async with Registry(config=write(1)) as registry:
        assert state(registry) == "ready"
        write(2)
        await eventually(lambda: "config_pending" in codes(registry))
