"""Whose workspace a command gets, what is protected in it, and when the command ends."""

import asyncio
import json
import os
import random
import shlex
import subprocess
import uuid
from contextlib import asynccontextmanager

import psutil
import pytest

from skillrack import Completed, Context, Policy, Registry, Sandbox, ToolError, tool
from skillrack.backends.sandbox import protection
from support import DEADLINE, echo_entry, eventually, system_tool, write_skill
from support.plugins import write_files

FULL = Policy(tier="full")
ALICE = Context(user_id="alice")
PLACEHOLDER = "# The sandbox hides this file.\n"
READ_ALL = "find . -type f -exec cat {} + 2>/dev/null; true"


@tool
async def shell(command: str, sandbox: Sandbox):
    return await sandbox.run(["bash", "-c", command])


@pytest.fixture
def work(tmp_path):
    system_tool("bwrap")
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def write(folder, *names, text="SECRET"):
    write_files(folder, dict.fromkeys(names, text))


@asynccontextmanager
async def opened(work, deny=(), skills=(), config=(), **options):
    sandbox = Sandbox(work, shell=True, **options)
    policy = Policy(tier="full", deny=deny)
    async with Registry(tools=[shell], skills=skills, config=config, sandbox=sandbox, policy=policy, watch=False) as r:
        yield r


async def run(view, command, name="run_command"):
    """Return the output of a command that must at least start."""
    result = await view.call(name, {"command": f"echo -n started; {command}"})
    assert result.structured, result.text
    assert result.structured["stdout"].startswith("started"), result.text
    return result.structured["stdout"].removeprefix("started").replace(PLACEHOLDER, "")


# A workspace for each caller


@pytest.mark.parametrize("name", ["run_command", "shell"])
async def test_each_caller_sees_only_its_own_files(work, name):
    async with opened(work) as registry:
        acme = registry.tenant("acme")
        views = [registry, registry.view(context=ALICE), acme, acme.view(context=ALICE), registry.tenant("alice")]
        for number, view in enumerate(views):
            await run(view, f"echo {number} >> note", name)
        for number, view in enumerate(views):
            assert await run(view, f"cd {work}; {READ_ALL}", name) == f"{number}\n"
    folder = Sandbox(work).workspace_for(Context(user_id="alice", tenant="acme"))
    assert folder.parent == work / ".users"
    assert (folder / "note").read_text() == "3\n"


async def test_a_function_works_in_its_callers_workspace_with_any_sandbox(work, executor):
    outer = Sandbox(work)

    @tool
    async def copy(sandbox: Sandbox):
        (sandbox.workspace / "note").write_text("mine")
        return await outer.run(["cat", "note"])

    async with Registry(tools=[copy], sandbox=outer, policy=FULL) as registry:
        assert (await registry.view(context=ALICE).call("copy")).text == "mine"
    assert os.listdir(work) == [".users"]


async def test_a_shared_workspace_is_everyones_but_hides_earlier_private_ones(work, executor):
    write(Sandbox(work).workspace_for(ALICE), "note")
    write(work, "note", text="common")
    async with opened(work, shared=True) as registry:
        assert await run(registry.tenant("acme"), READ_ALL) == "common"
    assert Sandbox(work, shared=True).workspace_for(ALICE) == work


async def test_a_running_command_does_not_see_the_first_users_workspace(work, executor):
    async with opened(work) as registry:
        waiting = asyncio.create_task(run(registry, f"touch began; until [ -e go ]; do sleep .05; done; {READ_ALL}"))
        await eventually((work / "began").exists)
        await run(registry.view(context=ALICE), "echo SECRET > note")
        (work / "go").touch()
        assert await waiting == ""


@pytest.mark.parametrize("plant", ["ln -s loot .users", "echo kept > .users", "mkdir .users; ln -s ../loot {own}"])
async def test_what_a_command_put_in_place_of_the_users_folder_is_not_followed(work, plant):
    own = Sandbox(work.parent / "other").workspace_for(ALICE).name
    await Sandbox(work, shared=True).run(["sh", "-c", "mkdir loot; " + plant.format(own=f".users/{own}")])
    async with opened(work) as registry:
        assert await run(registry.view(context=ALICE), "echo SECRET > note; cat note") == "SECRET\n"
        assert await run(registry, READ_ALL) == ("kept\n" if "kept" in plant else "")


@pytest.mark.parametrize("readable", [".", "work", "alias"])
async def test_a_readable_folder_around_the_workspace_shows_no_secret(work, readable):
    (work.parent / "alias").symlink_to(work)
    write(Sandbox(work).workspace_for(Context(user_id="bob")), "note")
    write(work, "app/.env")
    write(work, "app/main", text="public")
    async with opened(work, readable=[work.parent / readable]) as registry:
        for view in (registry, registry.view(context=ALICE)):
            assert await run(view, f"cd {work.parent / readable}; {READ_ALL}") == "public"


async def test_a_user_reads_the_skills_in_the_sandboxs_folder_but_no_link_that_a_command_made(work, executor):
    write(write_skill(work / "skills", "kit").parent, "run.sh", text="pwd")
    write(work.parent, "outside/key")
    async with opened(work, skills=work / "skills", readable=[work / "data"]) as registry:
        await run(registry, "ln -s ../outside data")
        alice = registry.view(context=ALICE)
        assert await run(alice, f"cat {work}/data/key") == ""
        result = await alice.call("run_skill_script", {"skill": "kit", "path": "run.sh"})
    assert result.text == f"{Sandbox(work).workspace_for(ALICE)}\n"


# Read-only paths


def attempts(path):
    return f"echo x >> {path}; ln {path} hard && echo x >> hard; mv {path} moved; rm -f {path}; echo x > {path}"


@pytest.mark.parametrize("kind", ["folder", "file", "link"])
async def test_the_repository_can_be_read_but_not_changed_or_replaced(work, kind, executor):
    write(work, ".git/config" if kind == "folder" else "store/repo/config", text="original")
    if kind == "file":
        write(work, ".git", text="gitdir: store/repo\n")
    elif kind == "link":
        (work / ".git").symlink_to("store/repo")
    config = "store/repo/config" if kind == "file" else ".git/config"
    before = (work / ".git").lstat()
    async with opened(work) as registry:
        if (kind, executor) == ("link", "sandbox-runtime"):
            assert "cannot protect the link" in (await registry.call("run_command", {"command": "rm .git"})).text
            return
        assert (
            await run(registry, f"{attempts(config)}; rm -rf .git; mv -T .git a; mv store b; cat {config}")
            == "original"
        )
    assert os.path.samestat(before, (work / ".git").lstat())
    assert (work / config).read_text() == "original"


async def test_the_registrys_own_files_and_the_folders_and_links_to_them_stay(work):
    write(work, "etc/real/config.json", text="{}")
    (work / "conf").symlink_to("etc/real")
    skill = write_skill(work / "vendor", "kit")
    (work / "agent/skills").mkdir(parents=True)
    (work / "agent/skills/kit").symlink_to(skill.parent)
    text = skill.read_text()
    async with opened(work, config=work / "conf/config.json", skills=work / "agent/skills") as registry:
        await run(registry, f"{attempts('conf/config.json')}; {attempts(skill)}; mkdir agent/skills/new")
        await run(registry, "for each in etc/real etc conf agent vendor; do mv -T $each $each.old; done; rm conf")
    assert (work / "conf/config.json").read_text() == "{}"
    assert (work / "agent/skills/kit/SKILL.md").read_text() == text
    assert os.listdir(work / "agent/skills") == ["kit"]


async def test_no_folder_above_a_protected_file_can_be_moved(work, executor):
    write(work, "etc/app/config.json", text="{}")
    write(work, "a/b/.env")
    async with opened(work, config=work / "etc/app/config.json") as registry:
        moves = "for each in etc/app etc a/b a; do mv -T $each $each.old; done"
        assert (
            await run(registry, f"{attempts('etc/app/config.json')}; {attempts('a/b/.env')}; {moves}; {READ_ALL}")
            == "{}"
        )
    assert (work / "etc/app/config.json").read_text() == "{}"
    assert (work / "a/b/.env").read_text() == "SECRET"


async def test_a_user_reads_neither_another_users_files_nor_the_sandboxs_folder(work, executor):
    other = Sandbox(work).workspace_for(Context(user_id="bob"))
    write(other, "note")
    write(work, "note")
    async with opened(work) as registry:
        command = f"echo own > note; cat note {other}/note {work}/note; echo x > {other}/note"
        assert await run(registry.view(context=ALICE), command) == "own\n"
    assert (other / "note").read_text() == "SECRET"


async def test_a_workspace_that_is_the_skills_folder_stays_writable_around_the_skills(work, executor):
    skill = write_skill(work, "kit")
    async with opened(work, skills=work) as registry:
        assert await run(registry, f"echo ok > note; cat note; rm {skill}") == "ok\n"
    assert skill.exists()


async def test_writable_lifts_the_protection_of_the_named_paths_only(work):
    write(work, ".git/config", ".git/refs/main", ".env", "app/.env", text="old")
    async with opened(work, writable=[".git/refs", work / ".env", "app", ".users"]) as registry:
        await run(registry, "for each in .git/config .git/refs/main .env app/.env .users/x; do echo new > $each; done")
    changed = {str(path.relative_to(work)) for path in work.rglob("*") if path.is_file() and path.read_text() != "old"}
    assert changed == {".git/refs/main", ".env"}


# Hidden paths


async def test_env_files_are_hidden_at_any_depth_but_not_examples_or_folders(work):
    write(work, ".env", ".env.local", "a/b/.ENV.production", "node_modules/x/.env", ".git/.env", "vars/real")
    write(work, ".envrc", "a/.envrc.local", "deploy/prod.env", "redist.env")
    (work / "a/.env").symlink_to("../vars/real")
    write(work, ".env.example", "a/.env.local.sample", "b/.env/pyvenv.cfg", ".git/HEAD", text="x")
    write(work, "example.env", "app-sample.env", "app.env.ts", ".environment", text="y")
    async with opened(work) as registry:
        assert sorted(await run(registry, READ_ALL)) == list("xxxxyyyy")
        await run(registry, "rm a/.env; mv vars moved; ln -s ../.git/HEAD b/.env.link")
        assert sorted(await run(registry, READ_ALL)) == list("xxxxyyyy")


@pytest.mark.parametrize("glob", ["**/*.pem", "*.PEM", "keys/**", "keys/", "{work}/keys/*", "~/work/keys/**"])
@pytest.mark.parametrize("option", ["deny", "hidden"])
async def test_a_glob_hides_what_it_names(work, monkeypatch, glob, option):
    monkeypatch.setenv("HOME", str(work.parent))
    write(work, "keys/a.pem")
    write(work, "note", text="public")
    glob = glob.format(work=work)
    async with opened(work, **{option: [f"*(*={glob})" if option == "deny" else glob]}) as registry:
        assert await run(registry, READ_ALL) == "public"


async def test_a_views_deny_rule_hides_files_from_that_view_also_in_skills_and_readable_folders(work, executor):
    skill = write_skill(work.parent / "skills", "kit").parent
    write(work.parent, "work/a.pem", "skills/kit/b.pem", "data/keys/c")
    command = f"cat a.pe? {skill}/b.pe? {work.parent}/data/k*/c"
    async with opened(work, skills=skill.parent, readable=[work.parent / "data"]) as registry:
        view = registry.view(policy=Policy(deny=["*(*=*.pem)", f"*(*={work.parent}/data/keys/**)"]))
        assert await run(view, command) == await run(view, command, "shell") == ""
        assert await run(registry, command) == "SECRET" * 3


async def test_a_relative_glob_is_not_about_the_folders_above_the_workspace(work):
    write(work, "note", text="public")
    write(work, "work/key")
    async with opened(work, hidden=["work/**"]) as registry:
        assert await run(registry, READ_ALL) == "public"


@pytest.mark.parametrize("glob", ["", "*.{pem,key}"])
def test_a_glob_that_would_match_nothing_is_an_error(tmp_path, glob):
    with pytest.raises(ValueError, match="not a glob"):
        Sandbox(tmp_path, hidden=[glob])


async def test_instructions_that_need_approval_are_hidden_behind_links_too(work):
    skill = work.parent / "skills/pay"
    write(skill, "..1/SKILL.md", text="---\nname: pay\ndescription: Pay.\n---\nSECRET")
    (skill / "..data").symlink_to("..1")
    (skill / "SKILL.md").symlink_to("..data/SKILL.md")
    async with opened(work, skills=skill.parent) as registry:
        assert "SECRET" in await run(registry, f"cd {skill}; {READ_ALL}")
        assert await run(registry.view(policy=Policy(ask=["pay"])), f"cd {skill}; {READ_ALL}") == ""


async def test_a_file_can_be_renamed_into_a_folder_that_has_a_hidden_file(work, executor):
    write(work, "a/b/.env", "note")
    assert await Sandbox(work).run(["python", "-c", "import os; os.rename('note', 'a/b/note')"]) == Completed(0, "", "")


STEPS = [
    "mv a z",
    "mv a/keys a/other",
    "mkdir -p n; mv a n/",
    "ln a/keys/k hard; ln .env hard2",
    "ln -s a/keys/k soft",
    "cp -a a copy",
    "rm -rf a .env",
    "chmod 111 a a/keys",
    "chmod -R 644 .",
    "chmod 0 .",
    "rmdir .users; ln -s . .users",
    "ln -s . .git",
    "ln -s vars .git; rm .env.linked",
    "ln -s .users .git",
    "ln -s ../outside .git",
    "ln -s .git .git",
    "mkfifo .git .env.pipe",
    "ln -s /bin/bash .env.shell; ln -s . .env.all",
    "mkdir -p d; touch d/.env.{1..30}",
    "touch a/.env.{1..30}",
    "mkdir -p f{1..30}; for each in f*; do touch $each/.env; done",
    "mkdir -p many; touch many/{1..3000}",
    "mkdir -p $(printf 'deep/%.0s' {1..900})",
    r"mkdir $'\xff\n x'; touch $'\xff\n x/.env'",
]


@pytest.mark.parametrize("seed", range(6))
async def test_no_sequence_of_commands_exposes_a_secret_or_stops_later_commands(work, monkeypatch, seed):
    monkeypatch.setattr(protection, "_MAX_PROTECTED", 20)
    monkeypatch.setattr(protection, "_MAX_ENTRIES", 2000)
    write(work, ".env", "a/keys/k", "a/x/.env", "../outside/key", "vars/real")
    (work / ".env.linked").symlink_to("vars/real")
    write(Sandbox(work).workspace_for(ALICE), "note")
    async with opened(work, hidden=["a/keys/*"], timeout=DEADLINE) as registry:
        for step in random.Random(seed).sample(STEPS, 12):
            await run(registry, step)
            assert "SECRET" not in await run(registry, f"cat .git/key .git/*/note a/keys/k; {READ_ALL}"), step
        assert await run(registry.view(context=ALICE), "cat note") == "SECRET"
    # The tree may be too deep for Python to remove.
    await (await asyncio.create_subprocess_exec("rm", "-rf", work / "deep")).wait()


async def test_past_the_limit_the_fullest_folder_is_hidden_and_the_rest_stays_in_use(work, caplog):
    write(work, ".env", "src/.env")
    async with opened(work) as registry:
        await run(registry, "mkdir src/gen; touch src/gen/.env.{1..1001}")
        assert await run(registry, f"ls -A src/gen; echo ok > src/note; {READ_ALL}") == "ok\n"
        assert "src/gen" in caplog.text
        await run(registry, "touch .env.{1..1001}")
        assert await run(registry, f"echo again >> src/note; touch lost && echo lost; {READ_ALL}") == "ok\nagain\n"


async def test_a_user_who_removes_its_own_permissions_can_go_on(work):
    async with opened(work) as registry:
        for view in (registry.tenant("acme"), registry):
            await run(view, "chmod -R 0 .")
            assert (
                await run(registry.tenant("acme"), "echo ok > note; chmod u+rw note; echo ok > note; cat note")
                == "ok\n"
            )


async def test_a_long_running_process_has_the_same_protections(work):
    write(work, ".env", "repo/config")
    (work / ".git").symlink_to("repo")
    sandbox = Sandbox(work)
    argv = await sandbox.command(["sh", "-c", "cat .env; rm .git repo/config; mkdir .users/x; echo ran"])
    process = await asyncio.create_subprocess_exec(*argv, env=sandbox.environment({}), stdout=asyncio.subprocess.PIPE)
    assert (await process.communicate())[0] == f"{PLACEHOLDER}ran\n".encode()
    assert (work / ".git/config").exists()
    assert os.listdir(work / ".users") == []


async def test_the_executor_is_told_all_protections(tmp_path):
    class Recorder:
        async def run(self, job):
            self.job = job
            return Completed(0, "", "")

    write(tmp_path, "repo/config", "app/.env")
    (tmp_path / ".git").symlink_to("repo")
    await Sandbox(tmp_path, executor=(recorder := Recorder())).run(["true"])
    assert str(tmp_path / "repo") in recorder.job.readable
    assert set(recorder.job.hidden) == {str(tmp_path / ".users"), str(tmp_path / "app/.env")}
    assert set(recorder.job.immovable) == {str(tmp_path / ".git"), str(tmp_path / "app")}


# In a config


@pytest.mark.parametrize("edit", [{"hidden": []}, {"writable": ["key"]}, {"shared": True}])
async def test_an_edit_that_lifts_a_protection_waits_for_approval(work, edit):
    write(work, "key")
    config = work.parent / "config.json"
    settings = {"workspace": "work", "shell": True, "hidden": [] if "shared" in edit else ["key"]}
    config.write_text(json.dumps({"servers": {}, "sandbox": settings}))
    async with Registry(config=config, policy=Policy(auto_approve=["run_command"])) as registry:
        view = registry.view(context=ALICE) if "shared" in edit else registry
        config.write_text(json.dumps({"servers": {}, "sandbox": settings | edit}))
        await eventually(registry.diagnostics)
        assert await run(view, READ_ALL) == ""
        await registry.reload()
        assert await run(view, READ_ALL) == "SECRET"


async def test_a_sandboxed_server_has_the_same_protections(work, executor):
    write(work, ".env", "a.pem", "b.key")
    write(work, ".env.own", text="own")
    entry = echo_entry(sandbox={"workspace": ".", "hidden": ["*.key"], "writable": [".env.own"]})
    line = f"cat .env* *.pem *.key > seen; rm config.json; exec {shlex.join([entry['command'], *entry['args']])}"
    entry["sandbox"]["readable"] = entry["args"][1:]
    entry |= {"command": "sh", "args": ["-c", line]}
    (work / "config.json").write_text(json.dumps({"servers": {"s": entry}, "policy": {"deny": ["*(*=*.pem)"]}}))
    async with Registry(config=work / "config.json", watch=False) as registry:
        assert not (await registry.call("s__read")).is_error, registry.diagnostics()
    assert (work / "seen").read_text().replace(PLACEHOLDER, "") == "own"
    assert (work / "config.json").exists()


# Closing


def is_running(mark):
    return any(mark in " ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))


async def start(view, folder, name="run_command"):
    mark = uuid.uuid4().hex
    call = asyncio.create_task(view.call(name, {"command": f"touch {mark}; sleep 600; true"}))
    await eventually((folder / mark).exists)
    return call, mark


@pytest.mark.parametrize("name", ["run_command", "shell"])
@pytest.mark.parametrize("is_sync", [False, True])
async def test_closing_the_registry_ends_its_commands(work, name, is_sync):
    registry = Registry(tools=[shell], sandbox=Sandbox(work, shell=True), policy=FULL)
    registry.open_sync() if is_sync else await registry.open()
    call, mark = await start(registry, work, name)
    await (asyncio.to_thread(registry.close) if is_sync else registry.aclose())
    await eventually(lambda: not is_running(mark))
    assert (await asyncio.wait_for(call, DEADLINE)).error.code == "unavailable"
    async with registry:
        assert await run(registry, "echo again", name) == "again\n"


async def test_closing_a_tenant_ends_only_its_commands(work, executor):
    async with opened(work) as registry:
        call, mark = await start(registry.tenant("acme"), Sandbox(work).workspace_for(Context(tenant="acme")))
        other, other_mark = await start(registry, work)
        await registry.tenant("acme").aclose()
        assert (await asyncio.wait_for(call, DEADLINE)).error.code == "unavailable"
        await eventually(lambda: not is_running(mark))
        assert is_running(other_mark)
        assert await run(registry.tenant("acme"), "echo again") == "again\n"
    assert (await other).is_error


async def test_a_function_cannot_start_a_command_after_the_registry_has_closed(work):
    kept = []

    @tool
    def keep(sandbox: Sandbox):
        kept.append(sandbox)

    async with Registry(tools=[keep], sandbox=Sandbox(work), policy=FULL) as registry:
        await registry.call("keep")
    with pytest.raises(ToolError, match="closed"):
        await kept[0].run(["touch", "ran"])
    assert not (work / "ran").exists()


# A real project


async def test_ordinary_commands_work_beside_hidden_files_and_git_ignores_the_users(work):
    git = [system_tool("git"), "-C", work]
    write(work, ".env.test", "code.py")
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "add", "code.py", ".env.test"], check=True)
    write(work, ".env.test", text="NEWER")
    async with opened(work) as registry:
        await run(registry.view(context=ALICE), "echo mine > note")
        command = "git diff && grep -r SECRET . && cp -r . /tmp/copy && cat /tmp/copy/.env.test"
        result = await registry.call("run_command", {"command": command})
    assert not result.is_error, result.text
    assert result.text.endswith(PLACEHOLDER)
    assert "NEWER" not in result.text
    assert subprocess.check_output([*git, "ls-files", "--others", "--exclude-standard"]) == b""


async def test_the_files_that_entries_read_secrets_from_are_hidden(work):
    write(work, "prod.vars", "keys/a{1,2}*.txt", "added.vars", "lifted.vars", "local.vars", "me.pem", text="A=SECRET\n")
    write(work, "keys/a{1,2}b.txt", text="open")
    (work / ".env").symlink_to("local.vars")
    (work / "key").symlink_to("keys/a{1,2}*.txt")
    entry = {"command": "true", "auto_start": False}
    servers = {
        "one": entry | {"envFile": "prod.vars", "env": {"KEY": "{file:key}"}},
        "two": entry | {"envFile": "lifted.vars"},
        "tls": {"url": "https://127.0.0.1/mcp", "auto_start": False, "client_certificate": {"cert": "me.pem"}},
    }
    (work / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    async with opened(work, config=work / "mcp.json", writable=["lifted.vars"]) as registry:
        await registry.add_server("three", entry | {"envFile": str(work / "added.vars")})
        assert await run(registry, "cat .env local.vars prod.vars added.vars me.pem key keys/*") == "open"
        assert await run(registry, "cat lifted.vars") == "A=SECRET\n"
