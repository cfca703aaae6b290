"""`skillrack call`."""

import sys
from typing import Annotated, Any

import typer

from skillrack.checkpoint import arguments as given_arguments
from skillrack.cli import internals, lookup, output
from skillrack.cli.options import Caller, Json, Setup
from skillrack.cli.status import Failure, Misuse
from skillrack.policy import approval
from skillrack.registry import Registry
from skillrack.schema import text_values
from skillrack.terminal import ask_in_terminal
from skillrack.types import limits
from skillrack.types.errors import ToolError
from skillrack.types.result import Result
from skillrack.types.text import shorten


async def command(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The tool, as `list` names it.")],
    setup: Setup,
    caller: Caller,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Arguments, typed by the tool's schema.")
    ] = None,
    args: Annotated[
        str | None, typer.Option("--args", metavar="JSON", help="Arguments as one JSON object, or - for stdin.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Approve the call, if it needs approval.")] = False,
    timeout: Annotated[
        float | None, typer.Option("--timeout", metavar="SECONDS", help="Instead of the tool's own.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Call a tool through the checkpoint.

    A call that needs approval asks on a terminal, and fails elsewhere. Repeat a key for a list, and write
    outer.inner for a field of an object.

    Examples:
      skillrack call summarize-url url=https://example.com
      skillrack call notes__write_note name=todo text="Buy milk"
      skillrack call notes__delete_note --args '{"name": "todo"}' --yes
    """
    if timeout is not None and not 0 < timeout < float("inf"):
        raise Misuse(f"--timeout is {timeout:g}.", "Give a number of seconds above 0.")
    pairs = _split_pairs(words or [])
    arguments = _read(args)
    approve = (lambda _: True) if yes else ask_in_terminal if output.can_ask() else None
    async with setup.open(lazy=True) as (registry, view):
        view = caller.within(view).view(approve=approve)
        if tool := await lookup.current(registry, view, name):
            try:
                arguments = text_values.parse_pairs(pairs, tool.input_schema, arguments)
            except text_values.ConflictingArgumentsError as error:
                raise Misuse(str(error)) from None
        result = await view.call(name, arguments, timeout=timeout, on_progress=_progress)
        if as_json:
            output.out_json(_data(result))
        elif result.error is None:
            output.out_text(result.text)
        if result.error and as_json:
            raise Failure
        if result.error:
            raise _failure(result.error, name, registry) if tool else lookup.missing(registry, view, name)


def _failure(error: ToolError, name: str, registry: Registry) -> Failure:
    """The checkpoint's hints are written for a model. These say what to type."""
    message, hint = error.message, error.hint
    if error.code == "approval_required":
        hint = "Add --yes to approve it. You are asked only where stdin is a terminal."
    elif error.code == "invalid_arguments":
        hint = f"`skillrack show {name}` says what it takes."
    elif error.hint == approval.DO_NOT_RETRY:
        hint = None
    elif any(server.error and server.error in message for server in registry.servers().values()):
        message, hint = f"{name} was not called: its server failed, as shown above.", None
    first, newline, rest = message.partition("\n")
    return Failure(f"{first} [{error.code}]{newline}{rest}", hint)


def _split_pairs(words: list[str]) -> list[tuple[str, str]]:
    pairs = []
    for number, word in enumerate(words, 1):
        key, equals, text = word.partition("=")
        if not equals or not key:
            hint = 'Write key=value, with quotes around a value that has spaces: text="two words".'
            raise Misuse(f"Argument {number}, {shorten(word, 40)!r}, is not key=value.", hint)
        pairs.append((key, text))
    return pairs


def _read(args: str | None) -> dict[str, Any]:
    try:
        if args == "-":
            args = sys.stdin.buffer.read(limits.MESSAGE_BYTES + 1).decode("utf-8-sig")
        return given_arguments.parse_arguments(args)
    except UnicodeDecodeError:
        raise Misuse("--args: the input is not UTF-8 text.", "Save it as UTF-8.") from None
    except ToolError as error:
        raise Misuse(f"--args: {error.message}", """Put it in single quotes: --args '{"name": "value"}'.""") from None


async def _progress(progress: float, total: float | None, message: str | None) -> None:
    if sys.stderr.isatty():
        output.say((f"{progress:g}{f'/{total:g}' if total else ''} {message or ''}", "dim"))


def _data(result: Result) -> dict[str, Any]:
    error = result.error
    return {
        "is_error": result.is_error,
        "text": result.text,
        "structured": result.structured,
        "content": internals.content(result),
        "error": error and {"code": error.code, "message": error.message, "details": error.details, "hint": error.hint},
        "duration": result.duration,
    }
