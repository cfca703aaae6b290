"""Finds the subcommands, runs one, and turns whatever stops it into a message and an exit status."""

import asyncio
import importlib
import inspect
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from skillrack.cli import commands, logs, output
from skillrack.cli.options import Setup
from skillrack.cli.status import MISUSED, Failure
from skillrack.model.errors import ConfigError
from skillrack.model.version import __version__

# As a new user meets them. Any other follows.
_ORDER = ("init", "list", "show", "call", "search", "watch", "doctor", "test", "login", "serve")


def main() -> None:
    output.prepare()
    logs.show()
    try:
        typer.main.get_command(_app())(prog_name="skillrack")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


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
    """`command` as typer needs it: sync, and with the common options in place of its `Setup`."""
    own = inspect.signature(command, eval_str=True).parameters
    slot = next((name for name, parameter in own.items() if parameter.annotation is Setup), None)
    common = inspect.signature(Setup).parameters if slot else {}

    def run(**given: Any) -> None:
        try:
            if slot:
                given[slot] = Setup(**{name: given.pop(name) for name in common})
            if inspect.iscoroutine(outcome := command(**given)):
                asyncio.run(outcome)
        except ConfigError as error:
            logs.tell(error.diagnostic())
            raise typer.Exit(MISUSED) from None
        except Failure as failure:
            if failure.message:
                output.say_error(failure.message, failure.hint)
            raise typer.Exit(failure.status) from None

    parameters = [each for each in own.values() if each.name != slot] + list(common.values())
    signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
    run.__dict__["__signature__"] = signature
    return run
