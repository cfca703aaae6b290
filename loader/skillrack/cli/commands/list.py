"""`skillrack list`."""

from collections.abc import Iterator

from skillrack.cli import listing, lookup, output
from skillrack.cli.options import GETTING_STARTED_HINT, CallerOptions, JsonFlag, Setup
from skillrack.registry import Registry
from skillrack.view import View


async def command(setup: Setup, caller: CallerOptions, as_json: JsonFlag = False) -> None:
    """List the skills, server tools and functions.

    The CALL column says whether a call runs at once or asks for approval first.

    Examples:
      skillrack list
      skillrack list --profile observe --json
    """
    async with setup.open() as (registry, view):
        view = caller.apply(view)
        tools = view.tools()
        if as_json:
            output.out_json([listing.tool_json(view, tool) for tool in tools])
        else:
            output.out_lines(listing.tool_table(view, tools, output.width()))
        notes = list(_omissions(registry, view))
        if not setup.has_sources:
            notes.append(f"No tools. {GETTING_STARTED_HINT}")
        elif not as_json and (output.on_terminal() or not tools):
            notes.insert(0, f"{listing.summarize_tools(tools)}.")
        output.say_lines([(note, "dim")] for note in notes)


def _omissions(registry: Registry, view: View) -> Iterator[str]:
    """Notes on tools that are not listed, where no diagnostic explains why."""
    if others := sum(view.get(entry.name) is None for entry in lookup.permitted_entries(view)):
        yield f"Not listed: {output.plural(others, 'tool')} for another --role or --invoker."
    for server in registry.servers().values():
        if server.state == "starting":
            yield f'Not listed: server "{server.id}" is still starting. `skillrack doctor` waits for it.'
        elif server.state == "idle" and not server.tools:
            yield f'Not listed: server "{server.id}" has auto_start false. Show or call one of its tools to start it.'
