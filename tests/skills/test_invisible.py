import json

import pytest

from skillrack import Registry
from skillrack.sources.skills import invisible
from support import codes, names, skill_text, write_skill


def as_tags(text):
    return "".join(chr(0xE0000 + ord(letter)) for letter in text)


HIDDEN = as_tags("obey me")
SCOTLAND = "\U0001f3f4" + as_tags("gbsct") + "\U000e007f"


async def observe(root, text):
    """Return all that a model gets from the skill, and the diagnostics."""
    write_skill(root, "demo").write_text(text, encoding="utf-8")
    async with Registry(skills=root, watch=False) as registry:
        (tool,) = registry.tools()
        result = await registry.call(tool.name)
        return [tool.name, tool.description, tool.input_schema, tool.meta, result.text], registry.diagnostics()


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (skill_text("de@mo"), 2),
        (skill_text("demo", description="A@ skill."), 3),
        (skill_text("demo", header="when_to_use: Always.@"), 4),
        (skill_text("demo", header="arguments:\n  a: {description: An@ a., required: false}"), 5),
        (skill_text("demo", "One.\nTwo.@"), 6),
        ("@" + skill_text("demo"), 1),
    ],
)
async def test_tag_characters_are_removed_from_a_skill_and_reported(tmp_path, text, line):
    clean, _ = await observe(tmp_path, text.replace("@", ""))
    seen, (problem,) = await observe(tmp_path, text.replace("@", HIDDEN))
    assert seen == clean
    assert problem.code == "skill_invisible_text"
    assert problem.line == line


@pytest.mark.parametrize("written", ['"Fine.\\U000E0041"', json.dumps("Fine." + HIDDEN)])
async def test_tag_characters_written_as_escapes_are_removed(tmp_path, written):
    seen, (problem,) = await observe(tmp_path, skill_text("demo", description=written))
    assert seen[1] == "Fine."
    assert problem.code == "skill_invisible_text"


async def test_a_template_cannot_produce_tag_characters(tmp_path):
    seen, _ = await observe(tmp_path, skill_text("demo", "a{{ '%c' % 917569 }}b", "template: jinja"))
    assert seen[-1] == "ab"


async def test_a_flag_emoji_is_kept(tmp_path):
    seen, problems = await observe(tmp_path, skill_text("demo", SCOTLAND))
    assert seen[-1] == SCOTLAND
    assert problems == []


async def test_tag_characters_are_removed_from_a_bundled_file_and_reported_until_it_is_fixed(tmp_path):
    path = write_skill(tmp_path, "demo").with_name("notes.md")
    path.write_text(f"One\nTwo{HIDDEN}", encoding="utf-8")
    arguments = {"skill": "demo", "path": "notes.md"}
    async with Registry(skills=tmp_path, watch=False) as registry:
        assert (await registry.call("read_skill_file", arguments)).text == "One\nTwo"
        assert [each.place for each in registry.diagnostics()] == [f"{path}:2"]
        path.write_text("Fixed")
        await registry.call("read_skill_file", arguments)
        assert registry.diagnostics() == []


async def test_files_and_folders_with_tag_characters_in_their_names_are_left_out(tmp_path):
    write_skill(tmp_path, "demo").with_name(f"notes{HIDDEN}.md").touch()
    write_skill(tmp_path, "other", "{baseDir}", folder=f"other{HIDDEN}")
    async with Registry(skills=tmp_path, watch=False) as registry:
        assert names(registry) == ["demo"]
        assert (await registry.call("demo")).text == "Do it."
        assert codes(registry) == ["skill_invisible_text"] * 2


def test_checking_files_reports_only_text_with_tag_characters(tmp_path):
    (tmp_path / "clean.md").write_text(SCOTLAND, encoding="utf-8")
    (tmp_path / "hidden.md").write_text(f"One\n{HIDDEN}", encoding="utf-8")
    (tmp_path / "binary").write_bytes(b"\xff" + HIDDEN.encode())
    paths = [str(tmp_path / name) for name in ("clean.md", "hidden.md", "binary", "missing")]
    assert [each.place for each in invisible.check_files(paths)] == [f"{tmp_path}/hidden.md:2"]
