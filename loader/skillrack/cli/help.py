"""Lays out `--help` as plain text, because doing it with rich would take longer than the rest of the run.

A parameter's `rich_help_panel` is the heading that it is listed under. Only its `metavar` and its `help` are shown, so
the help has to state the default and the possible values.
"""

from typing import Any

from typer.core import TyperCommand, TyperGroup

_MAX_NAME_WIDTH = 24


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
            sections["Arguments"].append((each.metavar, each.help))
        else:
            name = f"{', '.join(sorted(each.opts, key=len))} {each.metavar or ''}".rstrip()
            sections.setdefault(getattr(each, "rich_help_panel", None) or "Options", []).append((name, each.help))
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
