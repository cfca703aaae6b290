"""`skillrack init`."""

import json
import os
import re
import shlex
from pathlib import Path
from typing import Annotated

from skillrack.cli import logs, output, trust
from skillrack.cli.help import argument
from skillrack.cli.options import CONFIG, TESTS, JsonFlag
from skillrack.sources.config.schema import json_schema
from skillrack.support.errors import UserError

_SKILL = "skills/summarize-url/SKILL.md"
_SERVER = "examples/notes_server.py"
_GITIGNORE = ".gitignore"
# A line that ignores .env, or that says on purpose not to.
_ENV_RULE = re.compile(rb"^(?:\xef\xbb\xbf)?!?(?:/|\*\*/|\*)?\.env\*? *\r?$", re.MULTILINE)
_SCHEMA = "mcp_config.schema.json"

_SKILL_CASES = """\
# `skillrack test` runs these in order, under the config's policy.
cases:
  - name: the skill takes a URL
    tool: summarize-url
    arguments: {url: "https://example.com"}
    expect:
      contains: "Given the URL: https://example.com"
"""
_SERVER_CASES = """
  - name: a note is saved
    tool: notes__write_note
    arguments: {name: skillrack-test, text: Buy milk}
    expect:
      contains: Saved

  - name: it reads back
    tool: notes__read_note
    arguments: {name: skillrack-test}
    expect:
      text: Buy milk

  - name: deleting it is stopped without approval
    tool: notes__delete_note
    arguments: {name: skillrack-test}
    expect:
      error: approval_required

  - name: and runs with approval
    tool: notes__delete_note
    arguments: {name: skillrack-test}
    approve: true
    expect:
      data: {result: Deleted "skillrack-test".}
"""


def init(
    folder: Annotated[str, argument("FOLDER", "Created if it is missing. Default: the current folder.")] = ".",
    as_json: JsonFlag = False,
) -> None:
    """Write a first skill, config, server and test file.

    Existing files are never overwritten. .env, which holds secrets, is added to .gitignore.

    Examples:
      skillrack init
      skillrack init my-agent

    With --json:
      An array of path and written.
    """
    root = Path(os.path.expanduser(folder))
    try:
        written = {name: _create(root / name, text) for name, text in _files(root).items()}
        had_gitignore = os.path.lexists(root / _GITIGNORE)
        written[_GITIGNORE] = _ignore_env(root / _GITIGNORE)
    except OSError as error:
        message = f"{error.filename or root} cannot be written: {error.strerror}."
        raise UserError(message, "Name a folder that you may write to.") from None
    # Only files that this command wrote are trusted, because somebody else may have written the others.
    if written[CONFIG] and written[_SERVER]:
        try:
            trust.trust_config(root / CONFIG)
        except UserError as error:
            logs.warn(error.message)
    if as_json:
        output.out_json([{"path": str(root / name), "written": is_new} for name, is_new in written.items()])
        return
    for name, is_new in written.items():
        verb = "added .env to " if name == _GITIGNORE and had_gitignore else "wrote "
        output.out((verb, "green") if is_new else ("kept  ", "yellow"), str(root / name))
    steps = ["skillrack list", "skillrack call summarize-url url=https://example.com", "skillrack test"]
    if root != Path():
        steps.insert(0, f"cd {shlex.quote(str(root))}")
    output.say_lines([[], ["Next:"], *([f"  {step}"] for step in steps)])


def _files(root: Path) -> dict[str, str]:
    config = _starter("mcp_config.example.json").replace("{", f'{{\n  "$schema": "./{_SCHEMA}",', 1)
    files = {_SKILL: _starter(_SKILL), CONFIG: config, _SCHEMA: json.dumps(json_schema(), indent=2) + "\n"}
    # The user's own config does not start the example server, so its cases would fail.
    if (root / CONFIG).is_file() and _SERVER.encode() not in (root / CONFIG).read_bytes():
        return files | {TESTS: _SKILL_CASES}
    return files | {_SERVER: _starter(_SERVER), TESTS: _SKILL_CASES + _SERVER_CASES}


def _starter(name: str) -> str:
    """Read a starter file: from the copy in the wheel, or in an editable install from the repository."""
    cli = Path(__file__).parents[1]
    folder = cli / "starter" if (cli / "starter").is_dir() else cli.parents[2]
    return (folder / name).read_text(encoding="utf-8")


def _ignore_env(path: Path) -> bool:
    """Append `.env` to the .gitignore at `path`, and return whether that was needed."""
    if path.is_symlink():
        logs.warn(f"{path} is a symlink, which git does not read. Make sure that .env is never committed.")
        return False
    text = path.read_bytes() if path.exists() else b""
    if _ENV_RULE.search(text):
        return False
    newline = b"\r\n" if b"\r\n" in text else b"\n"
    with path.open("ab") as file:
        file.write((newline if text and not text.endswith(b"\n") else b"") + b".env" + newline)
    return True


def _create(path: Path, text: str) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        return False
    return True
