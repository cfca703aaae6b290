"""The file tools, what a command made, a conversation's packages, and what a model is told about the sandbox."""

import base64
import json
import os

import pytest

from skillrack import Context, Policy, Registry, Sandbox, ToolError, tool
from skillrack.extend import RememberedAnswers
from support import skill_text

QUIET = Policy(auto_approve=["run_command"])


@pytest.fixture
async def registry(kit):
    kit.workspace.mkdir()
    async with kit.registry(shell=True, files=True) as opened:
        yield opened


async def test_a_file_is_written_edited_and_read_in_parts(registry, kit):
    await registry.call("write_file", {"path": "a/b.txt", "content": "one\r\ntwö\r\nthree\r\n"})
    await registry.call("edit_file", {"path": "a/b.txt", "old": "one\ntwö", "new": "1\n2"})
    assert (kit.workspace / "a/b.txt").read_bytes() == b"1\r\n2\r\nthree\r\n"
    part = await registry.call("read_file", {"path": "a/b.txt", "offset": 2, "limit": 1})
    assert part.text == "2\r\n[The file goes on. Read more with offset=3.]"


@pytest.mark.parametrize(("old", "reason"), [("b", "does not occur"), ("aa", "more than once")])
async def test_an_edit_needs_exactly_one_occurrence(registry, kit, old, reason):
    (kit.workspace / "f").write_text("aaa")
    assert reason in (await registry.call("edit_file", {"path": "f", "old": old, "new": "x"})).text
    assert (kit.workspace / "f").read_text() == "aaa"


async def test_a_large_image_and_a_pdf_are_read_as_media(registry, kit):
    image = b"\x89PNG\r\n\x1a\n" + os.urandom(1_600_000)
    (kit.workspace / "plot.png").write_bytes(image)
    (kit.workspace / "page.pdf").write_text("%PDF-1.4")
    assert base64.b64decode((await registry.call("read_file", {"path": "plot.png"})).content[0].data) == image
    assert (await registry.call("read_file", {"path": "page.pdf"})).content[0].resource.mime_type == "application/pdf"


async def test_the_file_tools_reach_only_what_a_command_reaches(registry, kit, tmp_path):
    (tmp_path / "outside").write_text("secret")
    (kit.workspace / ".env").write_text("secret")
    (kit.workspace / "link").symlink_to(tmp_path / "outside")
    (kit.workspace / ".git").mkdir()
    for path in (".env", "link", "../outside"):
        assert "secret" not in (await registry.call("read_file", {"path": path})).text
    for path in (".env", "link", "../outside", ".git/config", "a\0"):
        assert (await registry.call("write_file", {"path": path, "content": "x"})).is_error
    kit.write({"notes.md": "Notes."})
    assert (await registry.call("read_file", {"path": str(kit.folder / "notes.md")})).text == "Notes."


async def test_rules_see_the_resolved_relative_path(kit):
    (kit.workspace / "src").mkdir(parents=True)
    (kit.workspace / "src/up").symlink_to(kit.workspace)
    policy = Policy(auto_approve=["write_file(path=src/**)"], deny=["read_file(path=key)"])
    async with kit.registry(policy, files=True) as registry:
        for path, decision in {f"{kit.workspace}/src/a": "allowed", "src/up/a": "approval_required"}.items():
            assert (await registry.call("write_file", {"path": path, "content": ""})).decision == decision
        (kit.workspace / "key").write_text("secret")
        (kit.workspace / "alias").symlink_to("key")
        assert (await registry.call("read_file", {"path": "alias"})).decision == "denied"
        assert "secret" not in (await registry.call("read_file", {"path": "/proc/self/cwd/key"})).text


async def test_a_function_keeps_its_name(kit):
    @tool
    def read_file() -> str:
        """Read."""
        return "mine"

    async with kit.registry(tools=[read_file], files=True) as registry:
        assert (await registry.call("read_file")).text == "mine"


async def test_a_result_lists_what_the_command_made(registry, kit):
    for name in ("same", "changed"):
        (kit.workspace / name).write_text("1")
    command = "echo 2 > changed; mkdir out .cache node_modules; touch out/new .cache/a node_modules/b; echo done"
    result = await registry.call("run_command", {"command": command})
    assert result.structured["files"] == ["changed", "out/new"]
    assert result.text == "done\n\n[Files created or changed: changed, out/new]"
    assert "changed: late]" in (await registry.call("run_command", {"command": "touch late; false"})).text


async def test_a_list_of_files_says_when_it_is_incomplete(registry):
    result = await registry.call("run_command", {"command": "mkdir d; cd d; seq 5001 | xargs touch"})
    assert result.structured["files_complete"] is False
    assert "and 4,988 more. The workspace is large" in result.text


async def test_a_command_has_its_own_timeout_up_to_the_sandboxes(kit):
    async with kit.registry(shell=True, timeout=0.5) as registry:
        assert "after 0.5 s" in registry.get("run_command").description
        for asked, given in ((0.1, 0.1), (900, 0.5)):
            result = await registry.call("run_command", {"command": "sleep 60", "timeout": asked})
            assert result.error.details["seconds"] == given


async def test_a_result_says_that_a_background_process_was_killed(registry):
    assert "were killed" in (await registry.call("run_command", {"command": "(sleep 60 &)"})).text
    assert (await registry.call("run_command", {"command": "echo a & wait"})).text == "a\n"


async def test_a_conversation_keeps_approved_packages_and_does_not_ask_again(kit, index):
    index.wheel("alpha", "1.0")
    asked = []
    async with kit.registry(QUIET, lambda request: not asked.append(request.reason), shell=True) as registry:
        chat = registry.conversation()
        await chat.call("run_command", {"command": "true", "packages": ["alpha==1.0"]})
        assert (await chat.call("run_command", {"command": "true", "packages": ["absent"]})).is_error
        chat = registry.conversation(json.loads(json.dumps(chat.state())))
        for packages in ([], ["alpha"]):
            result = await chat.call("run_command", {"command": "python3 -c 'import alpha'", "packages": packages})
            assert (result.error, result.decision) == (None, "allowed")
        assert (await registry.conversation().call("run_command", {"command": "python3 -c 'import alpha'"})).is_error
    assert asked == ["run_command needs approval: no auto_approve rule names its packages."] * 2


async def test_a_call_whose_packages_conflict_with_kept_ones_runs_without_those(kit, index):
    index.wheel("alpha", "1.0")
    index.wheel("beta", "1.0", requires=["alpha>=2"])
    index.wheel("alpha", "2.0")
    async with kit.registry(QUIET, lambda request: True, shell=True) as registry:
        chat = registry.conversation()
        await chat.call("run_command", {"command": "true", "packages": ["alpha==1.0"]})
        result = await chat.call("run_command", {"command": "python3 -c 'import beta'", "packages": ["beta"]})
    assert result.error is None


async def test_a_command_that_may_have_run_is_not_repeated_without_the_kept_packages(kit, index):
    index.wheel("alpha", "1.0")
    jobs = []

    class LosesItsConnection:
        async def run(self, job):
            jobs.append(job)
            raise ToolError("unavailable", "The connection broke.")

    async with kit.registry(QUIET, lambda request: True, shell=True, executor=LosesItsConnection()) as registry:
        chat = registry.conversation()
        await chat.call("run_command", {"command": "first", "packages": ["alpha"]})
        await chat.call("run_command", {"command": "second"})
    assert [job.argv[-1] for job in jobs] == ["first", "second"]


async def test_the_sandboxes_own_packages_need_no_approval(kit):
    async with kit.registry(QUIET, shell=True, packages=["alpha>=1"]) as registry:
        assert await registry.check("run_command", {"command": "true", "packages": ["Alpha"]}) is None


async def test_always_this_tool_covers_the_packages_of_its_call_and_no_others(kit):
    answers = RememberedAnswers()
    async with kit.registry(Policy(), shell=True) as registry:

        async def request(command, *packages):
            return (await registry.call("run_command", {"command": command, "packages": [*packages]})).error.request

        answers.add(await request("true", "alpha"))
        assert answers.covers(await request("ls", "alpha"))
        assert answers.covers(await request("ls"))
        assert not answers.covers(await request("ls", "alpha", "beta"))


async def test_the_error_for_a_missing_module_lists_all_that_are_missing(registry, kit):
    kit.write({"helper.py": "import gamma_x"})
    source = "import os, alpha_x\nimport helper\ntry:\n import optional_x\nexcept ImportError: pass\nimport beta_x.y"
    assert 'packages=["alpha-x", "beta-x", "gamma-x"]' in (await kit.run(source)).text
    inline = await registry.call("run_command", {"command": "python3 -c 'import alpha_x; from beta_x import y'"})
    assert 'packages=["alpha-x", "beta-x"]' in inline.text


async def test_instructions_describe_the_sandbox_to_a_view_that_can_use_it(kit):
    async with kit.registry(shell=True, packages=["alpha"], network=["api.example.com"]) as registry:
        for fact in (str(kit.workspace), "alpha", "api.example.com"):
            assert fact in registry.instructions()
        assert "SKILL.md" not in registry.instructions()
        assert registry.view(policy=Policy(deny=["run_*"])).instructions() == ""


async def test_a_saved_skill_can_be_called_at_once_or_gives_the_reason(kit):
    sandbox = Sandbox(kit.skills.parent, files=True, writable=["skills"])
    async with Registry(skills=kit.skills, sandbox=sandbox, policy=Policy(tier="full"), watch=False) as registry:
        assert f"{kit.skills}/<name>/SKILL.md" in registry.instructions()
        saved = await registry.call("write_file", {"path": "skills/new/SKILL.md", "content": "---\nname: [\n"})
        assert "did not load" in saved.text
        assert "frontmatter" in (await registry.call("new")).text
        assert "did not load" not in (await registry.view(context=Context(user_id="bo")).call("new")).text
        await registry.call("write_file", {"path": "skills/new/SKILL.md", "content": skill_text("new", "Be brief.")})
        assert (await registry.call("new")).text == "Be brief."


async def test_the_packages_that_a_writable_skill_declares_need_approval(kit, index):
    kit.write({"run.py": '# /// script\n# dependencies = ["alpha"]\n# ///\nimport alpha'})
    sandbox = Sandbox(kit.skills.parent, install=True, writable=["skills"])
    call = {"skill": "kit", "path": "run.py"}
    async with Registry(skills=kit.skills, sandbox=sandbox, policy=Policy(auto_approve="run_skill_script")) as registry:
        assert 'packages=["alpha"]' in (await registry.call("run_skill_script", call)).text
        assert (await registry.call("run_skill_script", call | {"packages": ["alpha"]})).decision == "approval_required"


@pytest.mark.parametrize("text", ["'), 1) or ('", '"""\\', "\x00\n\u2028\U0001f600"])
async def test_a_files_name_and_content_stay_text(registry, kit, text):
    name = text.replace("\x00", "")
    await registry.call("write_file", {"path": name, "content": text})
    assert (kit.workspace / name).read_bytes() == text.encode()


async def test_a_footer_says_how_to_run_scripts_and_counts_schema_files(kit):
    kit.write({"run.py": "", **{f"schemas/{number}/a.xsd": "" for number in range(30)}})
    async with kit.registry() as registry:
        text = (await registry.call("kit")).text
    assert "- run.py\n- schemas/ (30 schema files)" in text
    assert 'run_skill_script(skill="kit"' in text


@pytest.mark.parametrize("command", [False, True])
@pytest.mark.parametrize("denied", ["run_skill_script", "read_skill_file"])
async def test_a_footer_names_only_the_tools_that_the_caller_has(kit, denied, command):
    kit.write({"run.py": ""})
    async with kit.registry(Policy(deny=denied)) as registry:
        text = (await (registry.expand("/kit") if command else registry.call("kit"))).text
    assert "- run.py" in text
    assert "no sandbox" not in text
    assert {name for name in ("run_skill_script", "read_skill_file") if name not in text} == {denied}


@pytest.mark.parametrize("is_denied", [False, True])
async def test_the_hint_about_uv_names_the_script_runner_only_if_the_caller_has_it(kit, is_denied):
    async with kit.registry(Policy(tier="full", deny=["run_skill_script"] * is_denied), shell=True) as registry:
        result = await registry.call("run_command", {"command": "echo 'uv: command not found'; exit 127"})
    assert ("run_skill_script" in result.error.hint) is not is_denied
