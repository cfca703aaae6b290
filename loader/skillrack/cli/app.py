"""The table of commands. Runs one, and turns whatever stops it into a message and an exit status."""

import asyncio
import gc
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Annotated, Any, get_args

import typer
from typer.core import TyperGroup

from skillrack.cli import logs, output
from skillrack.cli.help import PlainHelp, option, write_help
from skillrack.support.errors import ConfigError, UserError
from skillrack.support.version import __version__

# Each command's heading in the help, its function in `cli.commands`, and its summary.
COMMANDS = {
    "init": ("Start", "init:init", "Write a first skill, config, server and test file."),
    "trust": ("Start", "trust:trust_folder", "Show and trust the servers that this folder would start."),
    "login": ("Start", "login:login", "Log in to a remote server with OAuth, in your browser."),
    "list": ("Inspect", "describe:list_tools", "List the skills, server tools and functions."),
    "show": ("Inspect", "describe:show", "Show a tool's arguments, or a server's instructions."),
    "search": ("Inspect", "describe:search", "Find tools as a model would, best match first."),
    "call": ("Inspect", "call:call", "Call a tool as a model would, under your policy."),
    "test": ("Inspect", "test:run_cases", "Run a file of test calls, and check their results."),
    "doctor": ("Inspect", "doctor:doctor", "Check skills, servers, tools and policy."),
    "watch": ("Inspect", "watch:watch", "Print changes and problems as files are saved."),
    "add": ("Install", "install:add", "Install skills or a plugin from git."),
    "update": ("Install", "install:update", "Update installed skills and plugins, and show what changed."),
    "remove": ("Install", "install:remove", "Delete installed skills or plugins."),
    "sync": ("Install", "install:sync", "Install exactly what skillrack.lock lists."),
    "lock": ("Install", "lock:lock", "Pin the servers' definitions in skillrack.lock."),
    "serve": ("Serve", "serve:serve", "Serve every skill, server and function as one MCP server."),
    "connect": ("Serve", "connect:connect", "Offer every skill, server and function to the Platos platform."),
}
# Containers run these commands, so their options can also come from variables.
_SERVICES = ("serve", "connect")
_VARIABLES_HELP = """

Environment variables:
  Each option has one, such as SKILLRACK_RATE_LIMIT for --rate-limit, or
  SKILLRACK_LAZY=true. Separate repeated values with commas. The command
  line overrides a variable."""
_SETTINGS: dict[str, Any] = {"rich_markup_mode": None, "context_settings": {"help_option_names": ["-h", "--help"]}}
_GC_THRESHOLD = 50_000


def main() -> None:
    """Run the command that `sys.argv` names, and exit with its status."""
    # At Python's default threshold, garbage collection takes a tenth of the gateway's time and of the start-up time.
    # The command owns its process, so it may change this global setting.
    gc.set_threshold(_GC_THRESHOLD)
    output.prepare()
    logs.install_handler()
    app = typer.Typer(cls=_LazyGroup, no_args_is_help=True, **_SETTINGS)
    app.callback()(_skillrack)
    for name, (_, _, summary) in COMMANDS.items():
        app.command(name, help=summary)(lambda: None)
    try:
        # On Windows, typer would otherwise expand wildcards and variables in a tool's arguments.
        typer.main.get_command(app)(prog_name="skillrack", windows_expand_args=False)
    except KeyboardInterrupt:
        sys.exit(output.INTERRUPTED)
    except UserError as error:
        logs.show_error(error)
        sys.exit(output.USAGE_ERROR if isinstance(error, ConfigError) else output.FAILED)


class _LazyGroup(TyperGroup):
    """Holds a placeholder for each command, and imports only the one that is run or completed."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for name, (heading, _, summary) in COMMANDS.items():
            sections.setdefault(heading, []).append((name.ljust(max(map(len, COMMANDS))), summary))
        write_help(self, ctx, formatter, sections)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        first = args[0] if args else ""
        if first == "help":
            args = [*args[1:2], "--help"]
        elif first.startswith("-") and not any(first in each.opts for each in self.get_params(ctx)):
            name = next((each for each in args if each in COMMANDS), None)
            if name:
                ctx.fail(f"Options go after the command: skillrack {name} {first.partition('=')[0]} ...")
        return super().parse_args(ctx, args)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if (name := args[0]) in COMMANDS:
            command = pkgutil.resolve_name(f"skillrack.cli.commands.{COMMANDS[name][1]}")
            app = typer.Typer(add_completion=False, **_SETTINGS)
            text = f"{inspect.getdoc(command)}{_VARIABLES_HELP if name in _SERVICES else ''}"
            app.command(name, cls=PlainHelp, help=text)(_typer_command(command))
            self.add_command(built := typer.main.get_command(app))
            if name in _SERVICES:
                built.context_settings = {**built.context_settings, "default_map": _from_environment(built.params)}
        return super().resolve_command(ctx, args)


def _from_environment(options: list[Any]) -> dict[str, str | list[str]]:
    """Return the value of each option that has a variable, such as SKILLRACK_RATE_LIMIT for --rate-limit."""
    values: dict[str, str | list[str]] = {}
    for each in options:
        variable = "SKILLRACK_" + each.opts[0].removeprefix("--").replace("-", "_").upper()
        if text := os.environ.get(variable, "").strip():
            # A path may contain a space, and a URL or a scope a colon.
            is_path = each.metavar in ("DIR", "FILE", "FILE_OR_MODULE")
            items = re.split(f"[,{os.pathsep}]" if is_path else r"[,\s]", text)
            values[each.name] = [item.strip() for item in items if item.strip()] if each.multiple else text
    return values


def _print_version(wanted: bool) -> None:
    if wanted:
        output.out(f"skillrack {__version__}")
        raise typer.Exit


def _skillrack(
    _: Annotated[bool, option("--version", "Show the version and exit.", callback=_print_version)] = False,
) -> None:
    """skillrack gives an AI agent its tools (MCP servers, skills and Python functions), and asks you before a risky
    call runs.

    Options go after the command. `skillrack help COMMAND` lists them. The manual is in the docs folder of skillrack's
    repository.

    Examples:
      skillrack init
      skillrack list
      skillrack call notes__list_notes

    Output:
      Data goes to stdout. Warnings, questions and what a Python tool prints go
      to stderr. Set NO_COLOR to turn colour off.

    Exit status:
      0    Success. A broken skill or server fails only `doctor`, and the calls
           that need it.
      1    A call, a check or a test failed, or the config is not trusted.
      2    Wrong usage, or a config, module or test file that cannot be read.
      130  Ctrl-C.
      141  The output's pipe was closed.
    """


def _typer_command(command: Callable[..., Any]) -> Callable[..., None]:
    """Wrap `command` for typer: make it sync, and expand each group of options into separate parameters."""
    own = inspect.signature(command, eval_str=True).parameters
    groups: dict[str, Any] = {}
    members: dict[str, dict[str, inspect.Parameter]] = {}
    for name, each in own.items():
        group, *metadata = get_args(each.annotation) or [each.annotation]
        if isinstance(group, type) and is_dataclass(group):
            left_out = set().union(*metadata)
            groups[name] = group
            members[name] = {key: p for key, p in inspect.signature(group).parameters.items() if key not in left_out}

    def run(**given: Any) -> None:
        try:
            os.getcwd()
        except FileNotFoundError:
            raise ConfigError("The working folder has been deleted.", "Change to one that exists.") from None
        for name, group in groups.items():
            given[name] = group(**{member: given.pop(member) for member in members[name]})
        if inspect.iscoroutine(result := command(**given)):
            asyncio.run(result)

    parameters = [each for each in own.values() if each.name not in groups]
    parameters += [each for group in members.values() for each in group.values()]
    signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
    run.__dict__["__signature__"] = signature
    return run
