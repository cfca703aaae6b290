import pytest

from skillrack import Policy, Sandbox
from support import skill_text, system_tool, write_skill
from support.plugins import claude_plugin, write_files

PRIVATE = [
    *(".mcp.json", ".claude-plugin/plugin.json", "conf/servers.json", "hooks/hooks.json", "commands/go.md"),
    *("skills/other/SKILL.md", "skills/other/notes.md", "skills/broken/SKILL.md"),
]


@pytest.fixture
def plugin(tmp_path):
    files = {name: "{}" for name in PRIVATE if "plugin.json" not in name} | {
        "commands/go.md": "Run ${CLAUDE_PLUGIN_ROOT}/scripts/list.sh.",
        "skills/other/SKILL.md": skill_text("other"),
        "skills/greet/own.md": "Own.",
        "skills/common/style.md": "Style.",
        "docs/guide.md": "Guide.",
        "scripts/list.sh": 'cd "$CLAUDE_PLUGIN_ROOT" && find . -type f -size +0 | sort',
    }
    folder = claude_plugin(tmp_path / "kit", files, mcpServers="./conf/servers.json")
    write_files(tmp_path, {"secret.txt": "Secret."})
    return folder


def read(registry, path, skill="kit__greet"):
    return registry.call_sync("read_skill_file", {"skill": skill, "path": str(path)})


@pytest.mark.parametrize("header", ["", "template: jinja"])
def test_the_plugins_folder_is_filled_in(tmp_path, load, header):
    write_skill(claude_plugin(tmp_path) / "skills", "greet", "${CLAUDE_PLUGIN_ROOT}/a $CLAUDE_PLUGIN_ROOT/b", header)
    assert load(tmp_path).call_sync("kit__greet").text.startswith(f"{tmp_path}/a {tmp_path}/b\n")


def test_a_skill_reads_shared_files_by_any_usual_path(plugin, load):
    registry = load(plugin)
    for path in (
        "docs/guide.md",
        "../../docs/guide.md",
        "${CLAUDE_PLUGIN_ROOT}/docs/guide.md",
        plugin / "docs/guide.md",
    ):
        assert read(registry, path).text == "Guide."
    assert read(registry, "own.md").text == "Own."
    assert read(registry, "../common/style.md").text == "Style."
    assert read(registry, "absent.md").error.code == "not_found"


def test_the_reader_is_listed_for_shared_files_alone(tmp_path, load):
    assert read(load(claude_plugin(tmp_path, {"docs/guide.md": "Guide."})), "docs/guide.md").text == "Guide."


@pytest.mark.parametrize("name", [*PRIVATE, "../secret.txt"])
def test_a_skill_reads_no_config_command_or_other_skill(plugin, load, name):
    (plugin / "docs/link").symlink_to(plugin / name)
    (plugin / "skills/greet/link").symlink_to(plugin / name)
    registry = load(plugin)
    for path in (name, f"../../{name}", plugin / name, "docs/link", "link"):
        assert read(registry, path).error.code in ("denied", "not_found")


def test_a_command_opens_the_shared_files_once_it_is_invoked(plugin, load):
    registry = load(plugin)
    assert read(registry, "docs/guide.md", "kit__go").error.code == "not_found"
    assert 'read_skill_file(skill="kit__go")' in registry.expand_sync("/kit__go").text
    assert read(registry, "docs/guide.md", "kit__go").text == "Guide."
    assert read(registry, "commands/go.md", "kit__go").error.code == "denied"
    assert read(registry, "skills/greet/own.md", "kit__go").error.code == "denied"


def test_a_plugin_at_the_top_of_a_marketplace_does_not_read_the_others(tmp_path, load):
    entries = [{"name": "top", "source": "./"}, {"name": "inner", "source": "./inner"}]
    write_files(
        tmp_path, {".claude-plugin/marketplace.json": {"plugins": entries}, "inner/mcp.json": "{}", "a.md": "A."}
    )
    write_skill(tmp_path / "skills", "greet")
    registry = load(tmp_path)
    assert read(registry, "a.md", "top__greet").text == "A."
    assert read(registry, "inner/mcp.json", "top__greet").error.code == "denied"


def test_a_plugin_that_is_one_skill_does_not_list_its_commands(tmp_path, load):
    files = {"SKILL.md": skill_text("solo"), "notes.md": "Notes.", "commands/go.md": "Go.", "mcp.json": "{}"}
    registry = load(claude_plugin(tmp_path, files, skills=()))
    assert registry.call_sync("kit__solo").text.endswith("read_skill_file:\n- notes.md")
    assert read(registry, "commands/go.md", "kit__solo").error.code == "denied"
    assert read(registry, "SKILL.md", "kit__solo").text == skill_text("solo")


def test_a_shared_script_runs_and_sees_only_what_the_skill_may_read(plugin, load, tmp_path):
    system_tool("bwrap")
    (tmp_path / "work").mkdir()
    registry = load(plugin, sandbox=Sandbox(tmp_path / "work"), policy=Policy(tier="full"))
    result = registry.call_sync("run_skill_script", {"skill": "kit__greet", "path": "scripts/list.sh"})
    seen = {line.removeprefix("./") for line in result.text.splitlines() if line.startswith("./")}
    shared = {"docs/guide.md", "scripts/list.sh", "skills/common/style.md"}
    assert seen == {*shared, "skills/greet/SKILL.md", "skills/greet/own.md"}
