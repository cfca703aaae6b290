"""A server's instructions, resources, prompts and skills on the command line."""

import pytest

from servers.test_features import FEATURED
from support import write_config


@pytest.fixture
def configure(tmp_path):
    return lambda policy=None, **keys: write_config(
        tmp_path, {"servers": {"s": FEATURED | keys}, "policy": policy or {}}
    )


def test_they_are_listed_shown_and_called(run, configure):
    configure()
    listed = run("list")
    assert "s__read_resource" in listed.out
    assert "s__pdf" in listed.out
    assert "Not listed: 1 prompt. Add --invoker user." in listed.err
    assert "`skillrack show s`" in listed.err
    kinds = {each["name"]: each["kind"] for each in run("list", "--invoker", "user", "--json").json}
    assert kinds["s__review"] == "prompt"
    assert "Review some code." in run("list", "--invoker", "user").out

    assert "Use one with care." in run("show", "s").out
    assert run("show", "s", "--json").json["instructions"] == "Use one with care."
    assert "skillrack call s__review code=... --invoker user" in run("show", "s__review", "--invoker", "user").out
    assert "This prompt is for users only" in run("show", "s__review", status=1).err

    assert run("call", "s__read_resource", "uri=notes://today").out == "Milk from one\n"
    assert run("call", "s__review", "code=a.py", "--invoker", "user").out == "Review a.py for one.\nI will be kind.\n"
    assert run("call", "read_skill_file", "skill=s__pdf", "path=references/guide.md").out == "Use a pen.\n"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"policy": {"deny": ["s__grow"]}}, "because the policy restricts s__grow"),
        ({"tool_filter": {"deny": ["grow"]}}, 'because its "tool_filter" excludes "grow"'),
        ({"resources": False}, 'because its entry has "resources": false'),
    ],
)
def test_doctor_and_show_say_why_they_are_left_out(run, configure, settings, reason):
    configure(**settings)
    doctor = run("doctor")
    assert reason in " ".join(doctor.out.split())
    assert reason in run("show", "s__link").out
    assert reason in run("show", "s__read_resource", status=1).err


def test_doctor_accepts_a_filter_that_names_a_prompt(run, configure):
    configure(tool_filter={"deny": ["review"]})
    assert "matches none" not in run("doctor").out
