"""`skillrack list`."""

from collections.abc import Iterator

from skillrack.cli import internals, listing, output
from skillrack.cli.options import START_HERE, Caller, Json, Setup
from skillrack.registry import Registry
from skillrack.view import View


async def command(setup: Setup, caller: Caller, as_json: Json = False) -> None:
    """List the skills, server tools and functions.

    CALL says whether a call runs at once or asks first.

    Examples:
      skillrack list
      skillrack list --profile observe --json
    """
    async with setup.open() as (registry, view):
        view = caller.within(view)
        tools = view.tools()
        if as_json:
            output.out_json([listing.tool_data(view, tool) for tool in tools])
        else:
            output.out_lines(listing.tool_table(view, tools, output.width()))
        notes = list(_left_out(registry, view))
        if not (setup.skill_folders or setup.config_files or setup.module):
            notes.append(f"No tools. {START_HERE}")
        elif not as_json and (output.on_terminal() or not tools):
            notes.insert(0, f"{listing.census(tools)}.")
        output.say_lines([(note, "dim")] for note in notes)


def _left_out(registry: Registry, view: View) -> Iterator[str]:
    """What someone would look for in the list, and find neither there nor in a diagnostic."""
    if others := sum(view.get(entry.name) is None for entry in internals.permitted(view)):
        yield f"Not listed: {output.plural(others, 'tool')} for another --role or --invoker."
    for server in registry.servers().values():
        if server.state == "starting":
            yield f'Not listed: server "{server.id}" is still starting. `skillrack doctor` waits for it.'
        elif server.state == "idle" and not server.tools:
            yield f'Not listed: server "{server.id}" has auto_start false. Show or call one of its tools to start it.'
