import pytest

from skillrack import Policy, tool
from support import codes, names, skill_text, write_skill
from support.plugins import SCHEMAS, agent_plugin, claude_plugin, user_names, write_files


@pytest.mark.parametrize("write", [agent_plugin, claude_plugin])
def test_skills_are_named_after_the_plugin_and_are_one_level_deep(tmp_path, load, write):
    write(tmp_path)
    write_skill(tmp_path / "skills" / "group", "deep")
    write_skill(tmp_path / "examples", "sample")
    registry = load(tmp_path)
    assert user_names(registry) == ["kit__greet"]
    assert registry.call_sync("kit__greet").text == "Do it."
    assert codes(registry) == []


def test_commands_need_no_frontmatter_and_are_for_users_only(tmp_path, load):
    files = {
        "commands/fix.md": "# Fix an issue\n\nFix $ARGUMENTS[0].",
        "commands/git/push.md": "---\ndescription: Push.\nname: other\ndisable-model-invocation: false\n---\nPush.",
        "commands/README.md": "About these commands.",
    }
    registry = load(claude_plugin(tmp_path, files, skills=()))
    assert names(registry) == []
    assert user_names(registry) == ["kit__fix", "kit__git__push"]
    assert registry.view(invoker="user").get("kit__fix").description == "Fix an issue"
    assert registry.expand_sync("/kit__fix 12").text == "# Fix an issue\n\nFix 12."
    assert registry.expand_sync("/kit:git:push now").text == "Push.\n\nARGUMENTS: now"
    assert registry.expand_sync("/fix").error.details["near"] == ["kit__fix"]


def test_an_empty_command_is_reported(tmp_path, load):
    registry = load(claude_plugin(tmp_path, {"commands/go.md": "\n"}))
    assert user_names(registry) == ["kit__greet"]
    assert codes(registry) == ["skill_no_description"]


def test_a_skill_wins_over_a_command_of_its_name(tmp_path, load):
    registry = load(claude_plugin(tmp_path, {"commands/greet.md": "The command."}))
    assert registry.expand_sync("/kit__greet").text == "Do it."
    assert codes(registry) == ["skill_overridden"]


def test_a_folder_of_plugins_loads_each_despite_a_broken_one(tmp_path, load):
    agent_plugin(tmp_path / "a", name="first")
    claude_plugin(tmp_path / "skills", name="second")
    write_files(tmp_path / "third", {"commands/go.md": "Go."})
    claude_plugin(tmp_path / "broken", {".claude-plugin/plugin.json": "{"})
    claude_plugin(tmp_path / ".staging", name="hidden")
    registry = load(tmp_path)
    assert user_names(registry) == ["first__greet", "second__greet", "third__go"]
    assert codes(registry) == ["plugin_invalid"]


def test_a_marketplace_gives_its_local_plugins(tmp_path, load):
    entries = [
        {"name": "docs", "source": "./", "skills": ["./skills/pdf"]},
        {"name": "art", "source": "./", "skills": ["./skills/draw"]},
        {"name": "listed", "source": "kit"},
        {"name": "remote", "source": {"source": "github", "repo": "a/b"}},
        {"name": "outside", "source": "../../outside"},
    ]
    market = tmp_path / "market"
    write_files(market, {".claude-plugin/marketplace.json": {"metadata": {"pluginRoot": "./all"}, "plugins": entries}})
    for name in ("pdf", "draw", "unlisted"):
        write_skill(market / "skills", name)
    (market / "all").mkdir()
    claude_plugin(market / "all" / "kit")
    claude_plugin(tmp_path / "outside", name="outside")
    registry = load(market)
    assert user_names(registry) == ["art__draw", "docs__pdf", "kit__greet"]
    assert codes(registry) == ["plugin_invalid", "plugin_not_supported"]


def test_a_manifest_adds_paths_but_none_outside_the_plugin(tmp_path, load):
    files = {"extra/one.md": "One.", "more/two.md": "Two.", "lib/solo/SKILL.md": skill_text("solo")}
    manifest = {"name": "kit", "commands": ["./extra/one.md", "./more", "../other"], "skills": "./lib/solo"}
    plugin = claude_plugin(tmp_path / "kit", files | {".claude-plugin/plugin.json": manifest})
    write_files(tmp_path, {"other/secret.md": "Secret."})
    registry = load(plugin)
    assert user_names(registry) == ["kit__greet", "kit__one", "kit__solo", "kit__two"]
    assert codes(registry) == ["plugin_bad_path"]


@pytest.mark.parametrize("write", [agent_plugin, claude_plugin])
@pytest.mark.parametrize("link", ["skills/out", "skills/out/SKILL.md", "commands", "commands/out.md"])
def test_no_symlink_leads_out_of_a_plugin(tmp_path, load, write, link):
    plugin = write(tmp_path / "kit")
    outside = write_files(tmp_path / "outside", {"SKILL.md": skill_text("out"), "out.md": "Out."})
    (plugin / link).parent.mkdir(exist_ok=True)
    (plugin / link).symlink_to(outside / "SKILL.md" if link.endswith(".md") else outside)
    registry = load(plugin)
    assert user_names(registry) == ["kit__greet"]
    assert codes(registry) == ["plugin_bad_path"]


def test_hooks_and_agents_are_reported(tmp_path, load):
    registry = load(claude_plugin(tmp_path, {"hooks/hooks.json": {}, "agents/helper.md": "Help."}))
    (diagnostic,) = registry.diagnostics()
    assert diagnostic.code == "plugin_not_supported"
    assert "hooks, agents" in diagnostic.message
    assert user_names(registry) == ["kit__greet"]


@pytest.mark.parametrize(
    "manifest",
    [
        {"$schema": None},
        {"$schema": f"{SCHEMAS.replace('1.0.0', '2.0.0')}/plugin.schema.json"},
        *({"name": name} for name in ("Kit", "-a", "a-", "a--b", "a..b", "", "a" * 65, "a\n", 7)),
        {"version": 1},
        {"keywords": "a"},
        {"author": "Ann"},
        {"author": {"phone": "1"}},
        {"description": None},
    ],
)
def test_an_invalid_agent_plugin_is_rejected(tmp_path, load, manifest):
    registry = load(agent_plugin(tmp_path, {"api": {"type": "stdio", "command": "true"}}, **manifest))
    assert user_names(registry) == []
    assert registry.servers() == {}
    assert codes(registry) == ["plugin_invalid"]


@pytest.mark.parametrize("manifest", [{"skills": "./other"}, {"extensions": []}])
def test_an_unknown_key_of_an_agent_plugin_is_ignored(tmp_path, load, manifest):
    write_skill(tmp_path / "other", "other")
    registry = load(agent_plugin(tmp_path, name="a.b", **manifest))
    assert user_names(registry) == ["a_b__greet"]
    assert codes(registry) == ["plugin_unknown_key"]


def test_a_plugin_takes_no_name_from_another_tool(tmp_path, load):
    @tool(name="kit__other", read_only=True)
    def function() -> str:
        return "The function."

    write_skill(tmp_path / "own", "kit..greet", "My own.")
    registry = load(
        claude_plugin(tmp_path / "kit", skills=("greet", "other")), skills=tmp_path / "own", tools=[function]
    )
    assert registry.call_sync("kit__greet").text == "My own."
    assert registry.call_sync("kit__other").text == "The function."
    assert len(user_names(registry)) == 4
    assert user_names(registry.view(policy=Policy(deny="kit__*"))) == []


def test_a_missing_folder_or_one_of_plain_skills_is_reported(tmp_path, load):
    write_skill(tmp_path / "plain", "greet")
    assert codes(load([tmp_path / "absent", tmp_path / "plain"])) == ["plugin_missing", "plugin_missing"]


def test_a_command_can_be_typed_with_the_dot_in_its_plugins_name(tmp_path, load):
    write_files(tmp_path, {".claude-plugin/plugin.json": {"name": "my.kit"}, "commands/fix.md": "Fix it."})
    assert load(tmp_path).expand_sync("/my.kit:fix").text == "Fix it."
