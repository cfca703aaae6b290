"""`skillrack call`."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from skillrack.cli import lookup, output
from skillrack.cli.help import argument, option
from skillrack.cli.options import CallerOptions, JsonFlag, Setup, Texts
from skillrack.core.checkpoint.parse import parse_arguments
from skillrack.core.policy import approval
from skillrack.core.policy.remembered import RememberedAnswers
from skillrack.core.schema import text_values
from skillrack.model.result import Result, block_json, raw_content
from skillrack.model.tool import sanitize
from skillrack.registry import Registry
from skillrack.support import jsondata, limits, system
from skillrack.support.errors import ConfigError, ToolError, UserError
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import shorten
from skillrack.support.user_folders import user_state_folder
from skillrack.terminal import TerminalApprover


async def call(
    name: Annotated[str, argument("NAME", "The tool, as `list` names it.")],
    setup: Setup,
    caller: CallerOptions,
    words: Annotated[Texts, argument("KEY=VALUE...", "The arguments. They override --args.")] = None,
    args: Annotated[str | None, option("--args JSON", "Arguments as one JSON object, or - for stdin.")] = None,
    yes: Annotated[bool, option("--yes -y", "Approve the call, if it needs approval.")] = False,
    timeout: Annotated[float | None, option("--timeout SECONDS", "Replaces the tool's own timeout.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Call a tool as a model would, under your policy.

    If the call needs approval, you are asked on a terminal; without one it fails. An answer of "always" is remembered
    for this project. Only the tool's own server is started. The exit status is 1 if the call fails.

    Writing arguments:
      id=007               Typed by the tool's schema: text or the number 7.
      force=true           A boolean. Also yes, on, 1 and their opposites.
      tag=a tag=b          A list. Also tag='["a", "b"]'.
      options.force=true   A field of an object, or an entry of a map.

    Examples:
      skillrack call summarize-url url=https://example.com
      skillrack call notes__write_note name=todo text="Buy milk"
      skillrack call notes__delete_note --args '{"name": "todo"}' --yes
      skillrack call run_code code='await notes__list_notes()'

    With --json:
      is_error, text, structured, content, duration, and error (with code,
      message, details and hint).
    """
    if timeout is not None and not 0 < timeout < float("inf"):
        raise ConfigError(f"--timeout is {timeout:g}.", "Give a number of seconds above 0.")
    pairs = _split_pairs(words or [])
    arguments = _read_args(args)
    answers = _answers_file(setup)
    approve = (lambda _: True) if yes else TerminalApprover(answers) if output.is_interactive() else None
    async with setup.open(lazy=True) as (registry, view):
        view, tool = await lookup.find_tool(registry, caller.apply(view).view(approve=approve), name)
        if tool:
            try:
                arguments = text_values.parse_pairs(pairs, tool.input_schema, arguments)
            except text_values.ConflictingArgumentsError as error:
                raise ConfigError(str(error)) from None
        make_call = partial(view.call, name, arguments, timeout=timeout, on_progress=_show_progress)
        result = await make_call()
        # Without a terminal there is no approver, so that a call which no answer covers is `approval_required`.
        refusal = result.error
        if isinstance(refusal, approval.ApprovalRequiredError) and RememberedAnswers(answers).covers(refusal.request):
            result = await make_call(approved=refusal.request.digest)
        if as_json:
            output.out_json(_result_json(result))
            raise typer.Exit(output.FAILED if result.error else 0)
        if result.error and not tool:
            raise lookup.not_found(setup, registry, view, name)
        if result.error:
            raise _command_error(result.error, name, registry)
        output.out_text(result.text)


def _answers_file(setup: Setup) -> Path:
    """Return the file of remembered answers. It is outside the project, where an agent that edits that cannot write.

    Two configs may give one name to different servers, such as a test and a production database, so each has its own.
    """
    named = [*setup.config_files, *(setup.plugin or ()), *(setup.module or ())]
    sources = [os.path.realpath(os.path.expanduser(each)) for each in named]
    name = f"{sanitize(Path.cwd().name)[:40]}-{jsondata.digest([os.getcwd(), sources])[:16]}.json"
    return user_state_folder() / "answers" / name


def _command_error(error: ToolError, name: str, registry: Registry) -> UserError:
    """The checkpoint's hints are written for a model. This replaces them with hints for the command line."""
    message = error.message
    hint = None if error.hint == approval.DO_NOT_RETRY else error.hint
    if error.code == "invalid_arguments":
        hint = f"Run `skillrack show {name}` to see its arguments."
    elif any(server.error and server.error in message for server in registry.servers().values()):
        message = f"{name} was not called: its server failed, as shown above."
        hint = None
    # The checkpoint's advice on approval is for a host's code.
    if isinstance(error, approval.ApprovalRequiredError):
        hint = "Add --yes to approve it. You are asked only if stdin is a terminal."
    else:
        hint = error.developer_hint or hint
    first, newline, rest = message.partition("\n")
    return UserError(f"{first} [{error.code}]{newline}{rest}", hint)


def _split_pairs(words: list[str]) -> list[tuple[str, str]]:
    pairs = []
    for number, word in enumerate(words, 1):
        key, equals, text = word.partition("=")
        if not equals or not key:
            hint = 'Write key=value, with quotes around a value that has spaces: text="two words".'
            raise ConfigError(f"Argument {number}, {shorten(word, 40)!r}, is not key=value.", hint)
        pairs.append((key, text))
    return pairs


def _read_args(args: str | None) -> JsonObject:
    try:
        if args == "-":
            args = sys.stdin.buffer.read(limits.MESSAGE_BYTES + 1).decode("utf-8-sig")
        return parse_arguments(args)
    except UnicodeDecodeError:
        raise ConfigError("--args: the input is not UTF-8 text.", "Save it as UTF-8.") from None
    except ToolError as error:
        hint = """Put it in single quotes: --args '{"name": "value"}'."""
        raise ConfigError(f"--args: {error.message}", hint) from None


async def _show_progress(progress: float, total: float | None, message: str | None) -> None:
    if system.is_terminal(sys.stderr):
        output.say((f"{progress:g}{f'/{total:g}' if total else ''} {message or ''}", "dim"))


def _result_json(result: Result) -> JsonObject:
    error = result.error
    hint = error and (error.developer_hint or error.hint)
    return {
        "is_error": result.is_error,
        "text": result.text,
        "structured": result.structured,
        # `result.content` imports the SDK, which would double the time of a run.
        "content": list(map(block_json, raw_content(result))),
        "error": error and {"code": error.code, "message": error.message, "details": error.details, "hint": hint},
        "duration": result.duration,
    }
