"""Variables are expanded, or the server fails with the cause."""

import json
import os
import random

import pytest

from config.helpers import ARGS, ECHO, read_config, read_entry, started_with
from skillrack.sources.config.load import Origin, load


@pytest.mark.parametrize(
    "written",
    [
        {"headers": {"Authorization": "Bearer $TOKEN"}},
        {"headers": {"Authorization": "Bearer ${input:token}"}},
        {"http_headers": {"Authorization": "Bearer {env:TOKEN}"}},
        {"headers": {"Authorization": "Bearer {file:token.txt}"}},
        {"bearer_token_env_var": "TOKEN"},
        {"env_http_headers": {"Authorization": "HEADER"}},
        {"auth": "${TOKEN}"},
    ],
)
def test_each_hosts_way_to_give_a_token_makes_a_header(tmp_path, monkeypatch, written):
    monkeypatch.setenv("TOKEN", "abc")
    monkeypatch.setenv("HEADER", "Bearer abc")
    (tmp_path / "token.txt").write_text("abc\n")
    assert read_entry(tmp_path, {"url": "http://127.0.0.1:9", **written})[0].headers == {"Authorization": "Bearer abc"}


@pytest.mark.parametrize("name", [".env", "more.env"])
def test_a_bad_line_of_an_env_file_is_reported_by_its_place_alone(tmp_path, caplog, name):
    (tmp_path / "more.env").touch()
    (tmp_path / name).write_text("A=1\n\nKEY='never closed\nB=2\n")
    config = read_config(tmp_path, {"servers": {"s": ECHO | {"envFile": "more.env"}}})
    assert [(each.source, each.line) for each in config.diagnostics] == [(str(tmp_path / name), 3)]
    assert config.servers["s"].usable
    assert "never" not in repr(config.diagnostics)
    assert not [record for record in caplog.records if record.name.startswith("dotenv")]


def test_variables_come_from_the_environment_and_then_from_dotenv(tmp_path, monkeypatch):
    monkeypatch.setenv("BOTH", "environment")
    monkeypatch.setenv("HOST_KEY", "not for servers")
    (tmp_path / ".env").write_text("\ufeffBOTH=file\r\nexport ONLY='pa$${x}s'\r\nSOME_ID=input\r\n")
    (tmp_path / "more.env").write_text("FROM_FILE=1\nA=overruled")
    env = {"A": "${BOTH}", "B": "${env:ONLY}", "C": "${NOPE:-${BOTH}}", "D": "${input:some-id}", "E": "$BOTH"}
    env |= {"F": "a $BOTH", "G": 8080, "H": None, "I": True, "J": "${NOPE:-}"}
    args = [*ARGS, '[{"name": "read", "annotations": {"readOnlyHint": true}}]', "echo $BOTH ${1} // /* ,]", "~/x", 5]
    args += ["${workspaceFolder}${/}${workspaceFolderBasename}", "${userHome}"]
    written = {"command": "${python}", "args": args, "env": env, "envFile": "more.env"}
    got = started_with(tmp_path, {"servers": {"s": written}})
    assert {key: got["env"].get(key) for key in [*env, "FROM_FILE", "HOST_KEY", "ONLY"]} == {
        "A": "environment",
        "B": "pa$${x}s",
        "C": "environment",
        "D": "input",
        "E": "environment",
        "F": "a $BOTH",
        "G": "8080",
        "H": None,
        "I": "true",
        "J": "",
        "FROM_FILE": "1",
        "HOST_KEY": None,
        "ONLY": None,
    }
    home = os.path.expanduser("~")
    assert got["argv"] == ["echo $BOTH ${1} // /* ,]", f"{home}/x", "5", f"{tmp_path}/{tmp_path.name}", home]


def load_argument(tmp_path, monkeypatch, text, **more):
    monkeypatch.setenv("SET", "value")
    monkeypatch.setenv("EMPTY", "")
    return read_config(tmp_path, {"servers": {"s": {"command": "server", "args": [text]}}, **more})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${SET:?needed} ${SET?} ${EMPTY?}.", "value value ."),
        ("${SET-x} ${NOPE-x} ${EMPTY-x}.", "value x ."),
        ("${SET:-x} ${NOPE:-x} ${EMPTY:-x} ${NOPE:=x}", "value x x x"),
        ("${SET:+x} ${EMPTY+x} ${EMPTY:+x}${NOPE+x}.", "x x ."),
        ("${NOPE:-${NOPE:-${NOPE-a${SET}b}}}", "avalueb"),
        ("${SET:-${NOPE}}", "value"),
        ('${NOPE:-{"a": {"b": 1}}}', '{"a": {"b": 1}}'),
        ("${env:NOPE:-x} ${input:nope:-x}", "x x"),
        ("$${SET} $${NOPE:-${SET}} $${", "${SET} ${NOPE:-value} ${"),
        ("${NOPE:-$${SET}}", "${SET}"),
        ("$$ $SET ${1:-x} ${@} {{NAME}}", "$$ $SET ${1:-x} ${@} {{NAME}}"),
        ("${{ secrets.SET }}", "value"),
    ],
)
def test_an_expression_is_expanded(tmp_path, monkeypatch, text, expected):
    assert load_argument(tmp_path, monkeypatch, text).servers["s"].entry.args == (expected,)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("${NOPE:?get one from the console}", "NOPE is not set: get one from the console."),
        ("${EMPTY:?}", "EMPTY is empty."),
        ("${NOPE:-${NOPE:-${OTHER}}}", "OTHER is not set"),
        ("${api-key}", "could be one name"),
        ("${API-KEY}", "could be one name"),
        ("${SET", "no closing brace"),
        *((text, "write $${") for text in ("${SET%.txt}", "${SET/a/b}", "${#SET}", "${ SET }", "${{ github.ref }}")),
        ("${NOPE:hunter2}", "${NOPE:...}"),
        ("${NOPE:-" * 30 + "}" * 30, "limit of 20 levels"),
        ("${SET}" * 200_000, "limit of 1 MiB"),
        ("{file:a\0b}", "cannot be read"),
    ],
    ids=lambda value: value[:30].replace("\0", ""),
)
def test_an_expression_that_cannot_be_expanded_fails_the_server(tmp_path, monkeypatch, text, words):
    config = load_argument(tmp_path, monkeypatch, text)
    assert not config.servers["s"].usable
    assert words in str(config.diagnostics[0])


def test_any_text_can_be_escaped(tmp_path, monkeypatch):
    generator = random.Random(1)
    texts = ["".join(generator.choices(["$", "{", "}", "${", "SET", ":-", " "], k=8)) for _ in range(500)]
    entry, _ = read_entry(tmp_path, {"command": "server", "args": [text.replace("${", "$${") for text in texts]})
    assert list(entry.args) == texts


@pytest.mark.parametrize(
    ("id", "default", "expected"),
    [("port", 8080, "8080"), ("set", "default", "value"), ("a.b", "${SET}/data", "value/data")],
)
def test_an_input_takes_its_default_unless_its_variable_is_set(tmp_path, monkeypatch, id, default, expected):
    config = load_argument(tmp_path, monkeypatch, f"${{input:{id}}}", inputs=[{"id": id, "default": default}])
    assert config.servers["s"].entry.args == (expected,)


@pytest.mark.parametrize("default", ["", None, "${input:loop}${input:loop}"])
def test_an_input_without_a_usable_default_fails_the_server(tmp_path, monkeypatch, default):
    config = load_argument(tmp_path, monkeypatch, "${input:loop}", inputs=[{"id": "loop", "default": default}])
    assert not config.servers["s"].usable


def test_a_gemini_extension_finds_its_own_folder(tmp_path):
    config = {"name": "kit", "mcpServers": {"s": ECHO | {"env": {"DATA": "${extensionPath}${/}data"}}}}
    assert started_with(tmp_path, config, "kit/gemini-extension.json")["env"]["DATA"] == str(tmp_path / "kit/data")


@pytest.mark.parametrize(("folder", "expected", "warnings"), [(".gemini", "value/x", 1), (".cursor", "$SET/x", 0)])
def test_only_gemini_has_bare_variables_in_any_text(tmp_path, monkeypatch, folder, expected, warnings):
    monkeypatch.setenv("SET", "value")
    path = tmp_path / folder / "settings.json"
    path.parent.mkdir()
    path.write_text(json.dumps({"mcpServers": {"s": {"command": "x", "args": ["$SET/x", "$NOPE/$each $1"]}}}))
    server = load(Origin.of(path)).servers["s"]
    assert server.entry.args == (expected, "$NOPE/$each $1")
    assert ["$NOPE is not set" in each.message for each in server.diagnostics] == [True] * warnings
