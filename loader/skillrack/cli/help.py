"""Declares parameters, and lays out `--help` as plain text, because rich would take longer than the rest of the run.

Only a parameter's usage and its help are shown, so the help has to state the default and the possible values.
"""

from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

_MAX_NAME_WIDTH = 24


def option(usage: str, help: str, heading: str = "Options", **settings: Any) -> Any:
    """Declare an option that is listed under `heading`. `usage` has its names and its value: "--only -k TEXT"."""
    names = usage.split()
    value = None if names[-1].startswith("-") else names.pop()
    return typer.Option(*names, metavar=value, help=help, rich_help_panel=heading, **settings)


def argument(name: str, help: str, **settings: Any) -> Any:
    """Declare a positional argument."""
    return typer.Argument(metavar=name, help=help, **settings)


class PlainHelp(TyperCommand):
    """A command whose help is its docstring. A paragraph with indented lines follows the options, as it is written."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Return what follows the command's name in the usage line."""
        arguments = [each for each in self.params if each.param_type_name == "argument"]
        return ["[OPTIONS]", *(str(each.metavar) if each.required else f"[{each.metavar}]" for each in arguments)]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Write the help."""
        write_help(self, ctx, formatter, {})


def write_help(
    command: TyperCommand | TyperGroup, ctx: Any, formatter: Any, sections: dict[str, list[tuple[str, str]]]
) -> None:
    """Write the help of `command`. `sections` maps headings to rows, which come before those of the parameters."""
    sections = {**sections, "Arguments": [], "Options": []}
    parameters: list[Any] = command.get_params(ctx)
    for each in parameters:
        if each.param_type_name == "argument":
            # With click 8.5, an older typer loses an argument's help.
            sections["Arguments"].append((each.metavar, each.help or ""))
        else:
            name = f"{', '.join(sorted(each.opts, key=len))} {each.metavar or ''}".rstrip()
            text = f"{each.help} Repeatable." if each.multiple else each.help
            sections.setdefault(getattr(each, "rich_help_panel", None) or "Options", []).append((name, text))
    paragraphs = (command.help or "").split("\n\n")
    command.format_usage(ctx, formatter)
    formatter.write_paragraph()
    with formatter.indentation():
        formatter.write_text("\n\n".join(each for each in paragraphs if "\n " not in each))
    for heading, rows in sections.items():
        if rows:
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=_MAX_NAME_WIDTH)
    formatter.write("".join(f"\n{each}\n" for each in paragraphs if "\n " in each))
