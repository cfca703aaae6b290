import json
import shutil
import signal
import termios

import pytest

from support import echo_entry, eventually_sync, write_config, write_skill


def test_a_pipe_gets_a_line_for_each_change(start, tmp_path):
    skills = tmp_path / "skills"
    write_skill(skills, "first")
    watch = start("watch", size=None)
    watch.wait_for("ready   1 skill")
    write_skill(skills, "second")
    watch.wait_for("added   second")
    write_skill(skills, "second", description="")
    watch.wait_for("error   skills/second/SKILL.md: the skill has no description")
    write_skill(skills, "second", "Do it better.")
    watch.wait_for("mended  skills/second/SKILL.md")
    watch.wait_for("changed second")
    shutil.rmtree(skills / "first")
    watch.wait_for("removed first")
    watch.process.send_signal(signal.SIGINT)
    assert watch.finish() == 130
    assert "\x1b" not in watch.raw


def test_json_lines_report_servers_the_policy_and_a_skills_folder_created_later(start, tmp_path):
    write_config(tmp_path, {"servers": {"echo": echo_entry()}})
    watch = start("watch", "--json", size=None)
    watch.wait_for('"tools"')
    write_config(tmp_path, {"servers": {"echo": echo_entry()}, "policy": {"deny": "echo__delete"}})
    watch.wait_for('"removed", "tool": "echo__delete"')
    write_skill(tmp_path / "skills", "late")
    watch.wait_for('"late"')
    watch.process.terminate()
    assert watch.finish() == 0
    events = [json.loads(line)["event"] for line in watch.text.splitlines()]
    assert events == ["server", "ready", "policy", "removed", "added"]


def test_the_screen_follows_saves_and_starts_a_new_server_only_on_a_key(start, tmp_path):
    write_config(tmp_path, {"servers": {}})
    write_skill(tmp_path / "skills", "first")
    watch = start("watch")
    watch.wait_for("No problems. 1 skill")
    write_skill(tmp_path / "skills", "second", description=r'"[red]x \e]0;title\a"')
    watch.wait_for(r"[red]x \x1b]0;title")
    write_config(tmp_path, {"servers": {"echo": echo_entry()}})
    watch.wait_for("press r")
    assert "echo__read" not in watch.text
    watch.type("r")
    eventually_sync(lambda: "No problems. 5 tools" in watch.screen and "echo__read" in watch.screen)
    watch.type("q")
    assert watch.finish() == 0
    assert "\x1b[?1049l" in watch.raw
    assert termios.tcgetattr(watch.fd)[3] & termios.ECHO


def test_a_small_screen_puts_problems_before_tools(start, tmp_path):
    for number in range(30):
        write_skill(tmp_path / "skills", f"skill-{number}")
    write_skill(tmp_path / "skills", "zzz", description="")
    watch = start("watch", size=(12, 50))
    eventually_sync(lambda: "q quits" in watch.screen)
    assert "skills/zzz/SKILL.md" in watch.screen
    assert "arrows scroll" in watch.screen
    assert len(watch.screen.splitlines()) <= 12


@pytest.fixture
def long_screen(start, tmp_path):
    """42 lines (a blank one, the heading and 40 skills), of which 10 are visible."""
    write_config(tmp_path, {"servers": {}})
    for number in range(40):
        write_skill(tmp_path / "skills", f"skill-{number:02}")
    watch = start("watch", size=(12, 100))
    watch.wait_for("1-10 of 42")
    return watch


def test_the_screen_scrolls_and_stops_at_both_ends(long_screen):
    steps = [
        ("\x1b[A\x1b[B\x1b[Bj", "4-13", "skill-10"),
        ("\x1b[6~", "14-23", "skill-20"),
        ("\x1b[F\x1b[B", "33-42", "skill-39"),
        ("\x1b[5~k", "22-31", "skill-19"),
        ("\x1b[H", "1-10", "skill-00"),
    ]
    for keys, position, skill in steps:
        long_screen.type(keys)
        eventually_sync(lambda position=position: f"\n{position} of 42" in long_screen.screen)
        assert skill in long_screen.screen


def test_a_list_that_shrinks_stays_in_sight(long_screen, tmp_path):
    long_screen.type("G")
    long_screen.wait_for("33-42 of 42")
    for number in range(1, 40):
        shutil.rmtree(tmp_path / f"skills/skill-{number:02}")
    eventually_sync(lambda: "1 skill." in long_screen.screen and "skill-00" in long_screen.screen)


def test_an_edit_that_needs_approval_scrolls_into_sight(long_screen, tmp_path):
    long_screen.type("G")
    long_screen.wait_for("33-42 of 42")
    write_config(tmp_path, {"servers": {"echo": echo_entry()}})
    eventually_sync(lambda: "press r" in long_screen.screen)


def test_a_function_key_is_not_taken_for_the_letter_that_ends_its_sequence(long_screen):
    f2 = "\x1bOQ"
    long_screen.type(f2 + "j")
    long_screen.wait_for("2-11 of 42")
    long_screen.type("j")
    long_screen.wait_for("3-12 of 42")
