import pytest

from skillrack import Policy, Registry
from support import write_skill

OPTIONAL_X = "arguments: [x]"
EDITS = {
    "body": (("One", ""), ("Two", "")),
    "template": (("{{ 1 + 1 }} {{x}}", OPTIONAL_X), ("{{ 1 + 1 }} {{x}}", f"{OPTIONAL_X}\ntemplate: jinja")),
    "template without slots": (("{{ 1 + 1 }}", ""), ("{{ 1 + 1 }}", "template: jinja")),
    "declaring an argument": (("{{x}} $x", ""), ("{{x}} $x", OPTIONAL_X)),
    "default": (("$y", "arguments: {y: {default: a}}"), ("$y", "arguments: {y: {default: b}}")),
}


async def call_with_earlier_approval(root, before, after):
    """Return the results of the approved call before and after the edit."""
    write_skill(root, "demo", *before)
    async with Registry(skills=root, watch=False, policy=Policy(ask="kind:skill")) as registry:
        arguments = {"x": "X"} if "x" in registry.get("demo").input_schema["properties"] else {}
        digest = (await registry.check("demo", arguments)).digest
        first = await registry.call("demo", arguments, approved=digest)
        write_skill(root, "demo", *after)
        await registry.reload()
        return first, await registry.call("demo", arguments, approved=digest)


@pytest.mark.parametrize("edit", EDITS)
async def test_an_approval_does_not_survive_an_edit_that_changes_the_result(tmp_path, edit):
    first, second = await call_with_earlier_approval(tmp_path, *EDITS[edit])
    assert not first.is_error
    assert second.error.code == "approval_required"


async def test_an_approval_survives_an_edit_that_changes_nothing_for_a_call(tmp_path):
    _, second = await call_with_earlier_approval(tmp_path, ("One", ""), ("One\n\n", "license: MIT"))
    assert second.text == "One"
