"""`skillrack show`."""

import shlex
from typing import Annotated

import typer

from skillrack.cli import listing, lookup, output
from skillrack.cli.logs import display_path
from skillrack.cli.options import CallerOptions, JsonFlag, Setup
from skillrack.cli.output import Line, Span
from skillrack.cli.rules import RULE_LABELS, Approval, approval_of
from skillrack.cli.table import table
from skillrack.registry import Registry
from skillrack.schema.text_values import describe_type
from skillrack.types import jsondata
from skillrack.types.tool import Tool
from skillrack.view import View


async def command(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The tool, as `list` names it.")],
    setup: Setup,
    caller: CallerOptions,
    as_json: JsonFlag = False,
) -> None:
    """Show a tool's description and arguments.

    With --json, print the full definition, including schemas.

    Examples:
      skillrack show notes__write_note
      skillrack show summarize-url --json
    """
    async with setup.open(lazy=True) as (registry, view):
        view = lookup.view_for(caller.apply(view), name)
        tool = await lookup.find_tool(registry, view, name)
        if tool is None:
            raise lookup.not_found_error(registry, view, name)
        if as_json:
            output.out_json(listing.tool_json(view, tool))
        else:
            heading: list[Line] = [[(tool.name, "bold")], *output.wrap_text(tool.description), []]
            output.out_lines(
                [*heading, *_details(registry, view, tool), [], *_arguments(tool), [], _example(tool, caller)]
            )


def _details(registry: Registry, view: View, tool: Tool) -> list[Line]:
    skill = lookup.find_skill(registry, tool)
    approval = approval_of(view, tool.name)
    declared = {"read-only": tool.read_only, "idempotent": tool.idempotent, "destructive": tool.destructive}
    declared["not destructive"] = tool.destructive is False and not tool.read_only
    rows = {
        "Kind": tool.kind,
        "Plugin": skill.plugin.name if skill and skill.plugin else None,
        "File": display_path(skill.path) if skill else None,
        "Server": tool.server and f"{tool.server}, which calls it {tool.original_name}",
        "Version": tool.version,
        "Declared": ", ".join(word for word, is_set in declared.items() if is_set) or "nothing",
        "Approval": _describe(approval),
    }
    rules = [(RULE_LABELS[key], rule) for key, texts in approval.rules.items() for rule in texts]
    return table([[(label, "dim"), text] for label, text in (*rows.items(), *rules) if text], None)


def _describe(approval: Approval) -> str:
    otherwise = f"needed: {approval.reason}" if approval.reason else "not needed"
    return f"depends on the arguments; if no rule matches, {otherwise}" if approval.outcome == "depends" else otherwise


def _arguments(tool: Tool) -> list[Line]:
    schema = tool.input_schema
    lines: list[Line] = []
    for name, field in schema.get("properties", {}).items():
        details = field if isinstance(field, dict) else {}
        need: Span = ("required", "yellow") if name in schema.get("required", ()) else ("optional", "dim")
        if "default" in details:
            need = f"default {jsondata.readable(details['default'])}", "dim"
        lines.append(["  ", (name, "bold"), "  ", (describe_type(field, schema), "cyan"), "  ", need])
        lines += output.wrap_text(str(details.get("description", "")), indent=6)
    return [[("Arguments", "dim")], *lines] if lines else [[("No arguments.", "dim")]]


def _example(tool: Tool, caller: CallerOptions) -> Line:
    schema = tool.input_schema
    names = schema.get("required") or list(schema.get("properties", ()))[:1]
    options = ["--invoker", "user"] if caller.invoker == "user" else []
    return [(shlex.join(["skillrack", "call", tool.name, *(f"{name}=..." for name in names), *options]), "cyan")]
