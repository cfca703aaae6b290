import json
import shutil
import signal
import termios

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


def test_json_lines_tell_of_servers_of_the_policy_and_of_a_skills_folder_made_later(start, tmp_path):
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
    eventually_sync(lambda: "r reloads" in watch.screen)
    assert "skills/zzz/SKILL.md" in watch.screen
    assert "more than fits" in watch.screen
    assert len(watch.screen.splitlines()) <= 12
