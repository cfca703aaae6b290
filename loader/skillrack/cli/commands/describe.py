"""`skillrack list`, `search` and `show`, which describe tools and call none."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Annotated, get_args

from skillrack.cli import lookup, output, tool_display
from skillrack.cli.help import argument, option
from skillrack.cli.logs import display_path
from skillrack.cli.options import GETTING_STARTED_HINT, CallerOptions, JsonFlag, SearchOptions, Setup
from skillrack.cli.output import Line, Span
from skillrack.cli.table import table
from skillrack.cli.tool_display import RULE_LABELS, ApprovalSummary, approval_of, listed_size
from skillrack.core.schema.text_values import describe_type
from skillrack.model.rules import parse_rule
from skillrack.model.tool import SearchKind, Tool, resource_reader
from skillrack.registry import Registry
from skillrack.support import jsondata
from skillrack.view import View, scope_of


async def list_tools(setup: Setup, caller: CallerOptions, as_json: JsonFlag = False) -> None:
    """List the skills, server tools and functions.

    It starts the servers, and refreshes the cache of their tools. The CALL column says whether a call runs at once,
    asks for approval, or depends on the rules on arguments, which follow the table.

    Examples:
      skillrack list
      skillrack list --profile observe --json

    With --json:
      An array of tools. Each has the fields of skillrack.Tool, its rules on
      arguments as rules, and needs_approval for a call that matches no rule.
    """
    async with setup.open() as (registry, view):
        view = caller.apply(view)
        tools = view.tools()
        tool_display.print_tools(view, tools, as_json=as_json)
        notes = [*(() if as_json else _rules(view, tools)), *_omissions(registry, view)]
        if tools and not as_json:
            full, compact = (sum(map(listed_size, each)) for each in (tools, view.view(compact=True).tools()))
            alternative = f", or {compact:,} in a compact view" if compact < full else ""
            notes.insert(0, f"A model gets {full:,} characters of definitions{alternative}.")
        if not setup.has_sources:
            notes.append(f"No tools. {GETTING_STARTED_HINT}")
        elif not as_json and (output.on_terminal() or not tools):
            plugins = ", ".join(sorted({p.name for root in lookup.skill_roots(view) for p in root.layout.plugins}))
            notes.insert(0, f"{tool_display.summarize_tools(tools)}.{f' Plugins: {plugins}.' if plugins else ''}")
        output.say_lines([(note, "dim")] for note in notes)


async def search(
    words: Annotated[list[str], argument("QUERY...", "What the tool should do.")],
    setup: Setup,
    by_meaning: SearchOptions,
    caller: CallerOptions,
    limit: Annotated[int, option("--limit N", "Show at most N tools. Default: 5.", min=1)] = 5,
    kind: Annotated[SearchKind | None, option("--kind KIND", f"One of: {', '.join(get_args(SearchKind))}.")] = None,
    server: Annotated[str | None, option("--server ID", "Only this server's tools.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Find tools as a model would, best match first.

    It starts only the servers whose tools are not cached. --json prints the same fields as `list`.

    Examples:
      skillrack search save a note
      skillrack search "web page" --limit 1 --json
    """
    async with setup.open(lazy=True, embedder=by_meaning.embedder()) as (_, view):
        view = caller.apply(view)
        found = view.search(" ".join(words), limit, kind=kind, server=server)
        tool_display.print_tools(view, found, as_json=as_json)
        if not (found or as_json):
            output.say("No tool matches. Try other words, or `skillrack list`.")


def _rules(view: View, tools: Sequence[Tool]) -> Iterator[str]:
    """Each rule on arguments that applies to a listed tool, once."""
    approvals = {tool.name: approval_of(view, tool.name) for tool in tools}
    for key, label in RULE_LABELS.items():
        names: dict[str, list[str]] = {}
        for name, approval in approvals.items():
            for rule in approval.rules.get(key, ()):
                names.setdefault(rule, []).append(name)
        for rule, matched in names.items():
            subject = matched[0] if len(matched) == 1 else output.plural(len(matched), "tool")
            yield f"{label} {rule}" + ("" if parse_rule(rule).tools == subject else f", for {subject}")


def _omissions(registry: Registry, view: View) -> Iterator[str]:
    """Notes on tools that are not listed, where no diagnostic explains why."""
    left_out = {id: lookup.left_out_note(view, id) for id in registry.servers()}
    others = [
        entry
        for entry in lookup.permitted_entries(view)
        if view.get(entry.name) is None
        and not (entry.binding.server.needs_unrestricted_tools and left_out[entry.identity.server])
    ]
    prompts = sum(entry.tool.kind == "prompt" for entry in others)
    if len(others) > prompts:
        yield f"Not listed: {output.plural(len(others) - prompts, 'tool')} for another --role or --invoker."
    if prompts:
        yield f"Not listed: {output.plural(prompts, 'prompt')}. Add --invoker user."
    for server in registry.servers().values():
        if note := left_out[server.id]:
            yield note
        if server.instructions:
            yield f'Server "{server.id}" has instructions: `skillrack show {server.id}`.'
        if server.state == "starting":
            yield f'Not listed: server "{server.id}" is still starting. `skillrack doctor` waits for it.'
        elif server.state == "idle" and not server.tools:
            yield f'Not listed: server "{server.id}" has auto_start false. Show or call one of its tools to start it.'


async def show(
    name: Annotated[str, argument("NAME", "The tool, as `list` names it, or a server.")],
    setup: Setup,
    caller: CallerOptions,
    as_json: JsonFlag = False,
) -> None:
    """Show a tool's arguments, or a server's instructions.

    It also shows where a tool comes from, and when its calls need approval. --json prints the whole definition.

    Examples:
      skillrack show notes__write_note
      skillrack show summarize-url --json
      skillrack show notes
    """
    async with setup.open(lazy=True) as (registry, view):
        view, tool = await lookup.find_tool(registry, caller.apply(view), name)
        if tool is None and name in registry.servers():
            await _show_server(registry, view, name, as_json=as_json)
        elif tool is None:
            raise lookup.not_found(setup, registry, view, name)
        elif as_json:
            output.out_json(tool_display.tool_json(view, tool))
        else:
            output.out_lines([[(tool.name, "bold")], *output.wrap_text(tool.description), []])
            output.out_lines([*_details(view, tool), [], *_arguments(tool), [], _example(tool, caller)])


async def _show_server(registry: Registry, view: View, id: str, *, as_json: bool) -> None:
    with output.spinner(f"Starting {id}"):
        status = await registry.start_server(id)
    reason = lookup.left_out_reason(view, id)
    own = {tool.name: tool for tool in (*view.tools(), *view.view(invoker="user").tools()) if tool.server == id}
    if as_json:
        output.out_json(asdict(status) | {"names": sorted(own), "resources_left_out": reason})
        return
    rows = {
        "State": status.state,
        "Protocol": status.protocol_version,
        "Offers": tool_display.summarize_tools(list(own.values())),
        "Resources": _left_out(reason) or scope_of(view).name_of(resource_reader(id)),
    }
    output.out_lines([[(id, "bold")], *_labelled(rows.items()), []])
    output.out(("Instructions" if status.instructions else "No instructions.", "dim"))
    if status.instructions:
        output.out_text(status.instructions)


def _labelled(rows: Iterable[tuple[str, str | None]]) -> list[Line]:
    return table([[(label, "dim"), text] for label, text in rows if text], None)


def _left_out(reason: str | None) -> str | None:
    return reason and f"left out, with the server's prompts and skills, because {reason}"


def _details(view: View, tool: Tool) -> list[Line]:
    skill = lookup.find_skill(view, tool)
    approval = approval_of(view, tool.name)
    is_servers_own = tool.server and tool.name != scope_of(view).name_of(resource_reader(tool.server))
    declared = {"read-only": tool.read_only, "idempotent": tool.idempotent, "destructive": tool.destructive}
    declared["not destructive"] = tool.destructive is False and not tool.read_only
    rows = {
        "Kind": tool.kind,
        "Plugin": skill.plugin.name if skill and skill.plugin else None,
        "File": display_path(skill.path) if skill else None,
        "Server": f"{tool.server}, which calls it {tool.original_name}" if is_servers_own else tool.server,
        "Resources": tool.server and _left_out(lookup.left_out_reason(view, tool.server)),
        "Version": tool.version,
        "Declared": ", ".join(word for word, is_set in declared.items() if is_set) or "nothing",
        "Approval": _describe(approval),
    }
    rules = [(RULE_LABELS[key], rule) for key, texts in approval.rules.items() for rule in texts]
    return _labelled([*rows.items(), *rules])


def _describe(approval: ApprovalSummary) -> str:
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
