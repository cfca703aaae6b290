"""Finds the subcommands, runs one, and turns whatever stops it into a message and an exit status."""

import asyncio
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from skillrack.cli import commands, logs, output
from skillrack.cli.options import Caller, Setup
from skillrack.cli.status import INTERRUPTED, MISUSED, Failure, Misuse
from skillrack.types.errors import ConfigError
from skillrack.types.version import __version__

# As a new user meets them. Any other follows.
_ORDER = ("init", "list", "show", "call", "search", "watch", "doctor", "test", "login", "serve")


def main() -> None:
    output.prepare()
    logs.show()
    try:
        typer.main.get_command(_app())(prog_name="skillrack")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Failure as failure:
        if failure.message:
            output.say_error(failure.message, failure.hint)
        sys.exit(failure.status)
    except ConfigError as error:
        logs.tell(error.diagnostic())
        sys.exit(MISUSED)


def _app() -> typer.Typer:
    # Plain help: laying it out with rich would take longer than all the rest of the run.
    app = typer.Typer(
        rich_markup_mode=None, no_args_is_help=True, context_settings={"help_option_names": ["-h", "--help"]}
    )
    app.callback(**_help(_skillrack))(_skillrack)
    files = sorted(os.listdir(commands.__path__[0]))
    found = [file.removesuffix(".py") for file in files if file.endswith(".py") and not file.startswith("_")]
    for name in sorted(found, key=lambda name: (*_ORDER, name).index(name)):
        if command := getattr(importlib.import_module(f"{commands.__name__}.{name}"), "command", None):
            app.command(name, **_help(command))(_wrapped(command))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        output.out(f"skillrack {__version__}")
        raise typer.Exit


def _skillrack(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Skills, MCP servers and Python functions in one live registry, behind one checkpoint.

    Examples:
      skillrack init
      skillrack list
      skillrack call notes__list_notes
    """


def _help(command: Callable[..., Any]) -> dict[str, Any]:
    text, heading, examples = (inspect.getdoc(command) or "").partition("\n\nExamples:")
    # The mark keeps a paragraph from being rewrapped.
    return {"help": text, "epilog": f"\b\nExamples:{examples}" if heading else None}


def _wrapped(command: Callable[..., Any]) -> Callable[..., None]:
    """`command` as typer needs it: sync, and with each group of options spelt out."""
    own = inspect.signature(command, eval_str=True).parameters
    groups = {name: each.annotation for name, each in own.items() if each.annotation in (Setup, Caller)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def run(**given: Any) -> None:
        try:
            os.getcwd()
        except FileNotFoundError:
            raise Misuse("The working folder has been deleted.", "Change to one that exists.") from None
        for name, group in groups.items():
            given[name] = group(**{member: given.pop(member) for member in members[name]})
        try:
            if inspect.iscoroutine(outcome := command(**given)):
                asyncio.run(outcome)
        except KeyboardInterrupt:
            if sys.stderr.isatty():
                output.say()  # The shell's prompt would follow the ^C on its line.
            raise

    parameters = [each for each in own.values() if each.name not in groups]
    parameters += [each for group in members.values() for each in group.values()]
    signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
    run.__dict__["__signature__"] = signature
    return run
