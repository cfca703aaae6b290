"""However a system lets a file's path be written, rules and a skill's file rules see that file."""

import os
import random
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from skillrack import Policy, Registry, tool
from skillrack.extend import suggest_rule
from support import write_config, write_skill
from support.plugins import write_files

save = tool(name="save")(lambda path="", name="": "Saved.")
MACOS_DATA = "/System/Volumes/Data"
SECRETS = [".env", "private keys/server key.pem", ".git/config", "mcp_config.json"]


@pytest.fixture
def app(tmp_path, monkeypatch):
    (tmp_path / "app/src").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "app")
    return tmp_path / "app"


def short_name(path):
    if sys.platform != "win32":
        return path.name
    import ctypes

    buffer = ctypes.create_unicode_buffer(1000)
    ctypes.windll.kernel32.GetShortPathNameW(str(path), buffer, len(buffer))
    return Path(buffer.value).name


def spellings(folder, relative, count=40):
    """Random ways to write a path, of which those are kept that do open the file on this system."""
    generator = random.Random(relative)
    choose = generator.choice
    file = folder / relative
    found = {relative, str(file)}
    for _ in range(count):
        drive = folder.drive
        start = choose(["", "./", drive, f"{folder}/", f"{folder}/".removeprefix(drive), f"{folder}/".swapcase()])
        start = choose([start] * 4 + [f"//?/{folder}/", f"//./{folder}/", f"/??/{folder}/", f"{MACOS_DATA}{folder}/"])
        names = []
        for depth, name in enumerate(Path(relative).parts, 1):
            short = short_name(folder.joinpath(*Path(relative).parts[:depth]))
            names.append(choose(["", "", "./", "x/../"]) + choose([name, name, name.upper(), name.title(), short]))
        text = start + choose(["/", "/", "//", "./"]).join(names) + choose(["", "", ".", " ", ". .", "::$DATA"])
        for each in (text, text.replace("/", "\\")):
            with suppress(OSError):
                if Path(each).exists() and os.path.samefile(each, file):
                    found.add(each)
    return sorted(found)


def decisions(registry, paths, field="path"):
    return {path: registry.call_sync("save", {field: str(path)}).decision for path in paths}


def create(app, relative):
    write_files(app, {relative: "{}"})


@pytest.mark.parametrize("field", ["path", "name"])
@pytest.mark.parametrize("secret", SECRETS)
def test_no_spelling_gets_past_a_deny_rule(app, secret, field):
    create(app, secret)
    paths = spellings(app, secret)
    for glob in (f"**/{secret}", app / secret):
        with Registry(tools=[save], policy=Policy("full", deny=f"*(*={glob})")) as registry:
            assert decisions(registry, paths, field) == dict.fromkeys(paths, "denied")
            assert set(decisions(registry, [app / "src/a.py", "src/a.py"], field).values()) == {"allowed"}


@pytest.mark.parametrize("secret", [".env", ".git/config", "mcp_config.json"])
def test_no_spelling_lets_a_wildcard_approve_a_hidden_file_or_the_config(app, secret):
    create(app, secret)
    paths = spellings(app, secret)
    policy = Policy(auto_approve=[f"save(path={app / '**'})", "save(path=**)"])
    with Registry(tools=[save], policy=policy, config=write_config(app, {"servers": {}})) as registry:
        assert decisions(registry, paths) == dict.fromkeys(paths, "approval_required")
        assert set(decisions(registry, [app / "src/a.py", "src/a.py"]).values()) == {"allowed"}


@pytest.mark.parametrize("secret", ["SKILL.md", ".env", "private keys/server key.pem"])
def test_no_spelling_gets_past_a_skills_file_rules(app, monkeypatch, secret):
    folder = write_skill(app / "skills", "one").parent
    for name in (".env", "private keys/server key.pem", "docs/notes.md"):
        create(folder, name)
    monkeypatch.chdir(folder)
    policy = Policy(ask="one", deny="read_skill_file(path=private keys/**)")
    with Registry(skills=app / "skills", policy=policy, watch=False) as registry:

        def can_read(path):
            return not registry.call_sync("read_skill_file", {"skill": "one", "path": str(path)}).is_error

        assert [path for path in spellings(folder, secret) if can_read(path)] == []
        assert all(map(can_read, ["docs/notes.md", Path("docs/notes.md"), folder / "docs/notes.md"]))


def test_always_this_folder_covers_that_folder(app):
    with Registry(tools=[save]) as registry:
        asked = []
        view = registry.view(approve=asked.append)
        for path in (app / "src/a.py", Path(app.anchor, "a.py")):
            view.call_sync("save", {"path": str(path)})
    rules = [suggest_rule(request).rule for request in asked]
    assert rules == [f"save(path={app.as_posix()}/src/**)", f"save(path={app.drive}/*)"]


@pytest.mark.windows
def test_an_approving_rule_covers_the_usual_spellings_of_a_windows_path(app):
    usual = [rf"{app}\src\a.py", f"{app.as_posix()}/src/new/a.py", rf"\\?\{app}\src\a.py"]
    usual.append(usual[0][0].lower() + usual[0][1:])
    misleading = [rf"{app}\src\{name}" for name in ("a.exe:b.py", r"new.\a.py", "NUL.py", r"..\a.py")]
    misleading += [rf"Y:{str(app)[2:]}\src\a.py", rf"\\.\{app}\src\..\..\a.py"]
    for glob in (rf"{app}\src\**\*.py", f"{app.as_posix()}/src/**/*.py"):
        with Registry(tools=[save], policy=Policy(auto_approve=f"save(path={glob})")) as registry:
            assert decisions(registry, usual) == dict.fromkeys(usual, "allowed")
            assert decisions(registry, misleading) == dict.fromkeys(misleading, "approval_required")


@pytest.mark.windows
def test_a_deny_rule_knows_the_other_names_of_a_drive_and_of_a_new_file(app):
    letter, rest = app.drive[0], app.as_posix()[2:]
    paths = [f"/{letter}{rest}/new", f"/mnt/{letter.lower()}{rest}/new", (app / "new").as_uri(), "new.", "new::$DATA"]
    with Registry(tools=[save], policy=Policy("full", deny=rf"save(path={app}\new)")) as registry:
        assert decisions(registry, paths) == dict.fromkeys(paths, "denied")
        assert set(decisions(registry, [f"Y:{rest}/new", "newer"]).values()) == {"allowed"}


@pytest.mark.windows
def test_a_network_path_is_decided_by_its_text_and_never_opened(app, monkeypatch):
    create(write_skill(app / "skills", "one").parent, "notes.md")
    opened = []

    def local_only(function):
        return lambda path, **options: opened.append(path) if "nas" in Path(path).drive else function(path, **options)

    for name in ("realpath", "lexists", "exists", "isfile"):
        monkeypatch.setattr(os.path, name, local_only(getattr(os.path, name)))
    policy = Policy(deny=[r"*(*=\\nas\all\hr\**)", rf"*(*={app}\new)"], auto_approve=r"save(path=\\nas\all\docs\**)")
    expected = {
        r"\\nas\all\docs\a.md": "allowed",
        r"\\?\UNC\nas\all\docs\a.md": "allowed",
        r"\\nas\all\other\a.md": "approval_required",
        r"\\NAS\all\HR.\a.md": "denied",
        r"\??\UNC\nas\all\hr\a.md": "denied",
        r"\\nas\all\docs\GIT~1\config": "denied",
        rf"\\nas\{app.drive[0]}${str(app)[2:]}\new": "denied",
    }
    with Registry(tools=[save], skills="skills", policy=policy) as registry:
        assert decisions(registry, expected) == expected
        assert registry.call_sync("read_skill_file", {"skill": "one", "path": r"\\nas\all\a"}).error.code == "denied"
    assert opened == []
