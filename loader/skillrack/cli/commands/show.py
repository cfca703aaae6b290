"""`skillrack show`."""

import shlex
from typing import Annotated

import typer

from skillrack.cli import internals, listing, lookup, output
from skillrack.cli.logs import near_path
from skillrack.cli.options import Caller, Json, Setup
from skillrack.cli.output import Line, Span
from skillrack.cli.table import table
from skillrack.registry import Registry
from skillrack.schema.text_values import describe_type
from skillrack.types import jsondata
from skillrack.types.tool import Tool
from skillrack.view import View


async def command(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The tool, as `list` names it.")],
    setup: Setup,
    caller: Caller,
    as_json: Json = False,
) -> None:
    """Show what a tool does and takes.

    With --json, the whole definition, schemas included.

    Examples:
      skillrack show notes__write_note
      skillrack show summarize-url --json
    """
    async with setup.open(lazy=True) as (registry, view):
        view = caller.within(view)
        tool = await lookup.current(registry, view, name)
        if tool is None:
            raise lookup.missing(registry, view, name)
        if as_json:
            output.out_json(listing.tool_data(view, tool))
        else:
            heading: list[Line] = [[(tool.name, "bold")], *output.wrapped(tool.description), []]
            output.out_lines([*heading, *_facts(registry, view, tool), [], *_arguments(tool), [], _example(tool)])


def _facts(registry: Registry, view: View, tool: Tool) -> list[Line]:
    skill, reason = internals.skill_of(registry, tool), internals.why_it_asks(view, tool.name)
    declared = {"read-only": tool.read_only, "idempotent": tool.idempotent, "destructive": tool.destructive}
    declared["not destructive"] = tool.destructive is False and not tool.read_only
    facts = {
        "Kind": tool.kind,
        "File": near_path(skill.path) if skill else None,
        "Server": tool.server and f"{tool.server}, which calls it {tool.original_name}",
        "Version": tool.version,
        "Declared": ", ".join(word for word, holds in declared.items() if holds) or "nothing",
        "A call": f"asks first: {reason}" if reason else "runs unasked",
    }
    return table([[(label, "dim"), text] for label, text in facts.items() if text], None)


def _arguments(tool: Tool) -> list[Line]:
    schema = tool.input_schema
    lines: list[Line] = []
    for name, field in schema.get("properties", {}).items():
        details = field if isinstance(field, dict) else {}
        need: Span = ("required", "yellow") if name in schema.get("required", ()) else ("optional", "dim")
        if "default" in details:
            need = f"default {jsondata.readable(details['default'])}", "dim"
        lines.append(["  ", (name, "bold"), "  ", (describe_type(field, schema), "cyan"), "  ", need])
        lines += output.wrapped(str(details.get("description", "")), indent=6)
    return [[("Arguments", "dim")], *lines] if lines else [[("No arguments.", "dim")]]


def _example(tool: Tool) -> Line:
    schema = tool.input_schema
    names = schema.get("required") or list(schema.get("properties", ()))[:1]
    return [(shlex.join(["skillrack", "call", tool.name, *(f"{name}=..." for name in names)]), "cyan")]
