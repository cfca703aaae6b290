import json
import random
import shutil

import pytest

from skillrack import Registry
from support import eventually, skill_text
from support.plugins import SCHEMAS, claude_plugin, write_files

ODD = [None, True, 7, "", "./", "..", "/", "a\0b", "\ud800", "./skills", [], [None], ["./", {}], {}, {"a": 1}, {"": {}}]
KEYS = ["name", "source", "skills", "commands", "mcpServers", "hooks", "agents", "author", "extensions", "metadata"]


def odd_object(rng):
    return {key: rng.choice(ODD) for key in rng.sample(KEYS, rng.randrange(4))}


@pytest.mark.parametrize("seed", range(5))
def test_no_manifest_stops_the_other_plugins(tmp_path, load, seed):
    rng = random.Random(seed)
    for number in range(30):
        agent = {"$schema": f"{SCHEMAS}/plugin.schema.json", "name": "odd"}
        servers = {"$schema": f"{SCHEMAS}/mcp.schema.json", "mcpServers": odd_object(rng)}
        entries = [rng.choice(ODD), {"name": "odd", "source": "./"} | odd_object(rng)]
        files = [
            {".claude-plugin/plugin.json": odd_object(rng), ".mcp.json": rng.choice([odd_object(rng), *ODD])},
            {"plugin.json": agent | odd_object(rng), "mcp.json": servers},
            {".claude-plugin/marketplace.json": {"plugins": entries} | odd_object(rng)},
        ][number % 3]
        write_files(tmp_path / str(number), {name: json.dumps(data) for name, data in files.items()})
        write_files(tmp_path / str(number), {"skills/a/SKILL.md": skill_text("a"), "commands/b.md": "B."})
    claude_plugin(tmp_path / "good")
    registry = load(sorted(tmp_path.iterdir()))
    assert registry.call_sync("kit__greet").text == "Do it."
    assert all(server.state != "ready" for server in registry.servers().values())


@pytest.mark.parametrize("seed", range(3))
async def test_a_watching_registry_ends_up_like_a_new_one(tmp_path, seed):
    rng = random.Random(seed)

    def state(registry):
        return [(tool.name, tool.description) for tool in registry.view(invoker="user").tools()]

    async with Registry(plugins=tmp_path) as watching:
        for _ in range(4):
            for step in range(rng.randrange(1, 12)):
                folder = tmp_path / rng.choice("abc")
                name = rng.choice("xyz")
                action = rng.randrange(6)
                if action == 0:
                    shutil.rmtree(
                        rng.choice([folder, folder / "commands", folder / "skills" / name]), ignore_errors=True
                    )
                elif action == 1 and folder.exists() and not (target := tmp_path / rng.choice("abc")).exists():
                    folder.rename(target)
                elif action == 2:
                    write_files(folder, {".claude-plugin/plugin.json": {"name": f"p{rng.randrange(3)}"}})
                elif action == 3:
                    write_files(folder, {f"commands/{name}.md": f"Step {step}."})
                else:
                    write_files(folder, {f"skills/{name}/SKILL.md": skill_text(name, description=f"Step {step}.")})
            async with Registry(plugins=tmp_path, watch=False) as new:
                expected = state(new)
            await eventually(lambda expected=expected: state(watching) == expected)
