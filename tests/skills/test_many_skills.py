"""A folder with thousands of skills."""

from skillrack import Policy, Registry

COUNT = 2_050
EDITED = "---\ndescription: New.\n---\nNew text."


def write(root, name, text="---\ndescription: D.\narguments: [who]\n---\nGrüße an {{who}}."):
    (root / name).mkdir(parents=True, exist_ok=True)
    (root / name / "SKILL.md").write_text(text, encoding="utf-8")


async def test_each_skill_has_its_text_its_digest_and_its_last_good_version(tmp_path):
    names = [f"s{number}" for number in range(COUNT)]
    for name in names:
        write(tmp_path / "many", name)
    async with Registry(skills=tmp_path / "many", watch=False) as registry:
        write(tmp_path / "many", "s0", EDITED)
        await registry.reload()
        digest = (await registry.view(policy=Policy(ask=["*"])).check("s0", {})).digest
        for name in names:
            write(tmp_path / "many", name, "Broken.")
        await registry.reload()
        assert (await registry.call("s0")).text == "New text."
        assert {(await registry.call(name, {"who": "Ada"})).text for name in names[1:]} == {"Grüße an Ada."}

    write(tmp_path / "one", "s0", EDITED)
    async with Registry(skills=tmp_path / "one", policy=Policy(ask=["*"])) as registry:
        assert (await registry.check("s0", {})).digest == digest
