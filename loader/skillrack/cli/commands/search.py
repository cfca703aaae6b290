"""`skillrack search`."""

from typing import Annotated

import typer

from skillrack.cli import listing, output
from skillrack.cli.options import CallerOptions, JsonFlag, Setup


async def command(
    words: Annotated[list[str], typer.Argument(metavar="QUERY", help="What the tool should do.")],
    setup: Setup,
    caller: CallerOptions,
    limit: Annotated[int, typer.Option("--limit", min=1, metavar="N", help="The maximum number of tools to show.")] = 5,
    as_json: JsonFlag = False,
) -> None:
    """Find tools as a model would, best match first.

    Examples:
      skillrack search save a note
      skillrack search "web page" --limit 1 --json
    """
    async with setup.open(lazy=True) as (_, view):
        view = caller.apply(view)
        found = view.search(" ".join(words), limit)
        if as_json:
            output.out_json([listing.tool_json(view, tool) for tool in found])
        elif found:
            output.out_lines(listing.tool_table(view, found, output.width()))
        else:
            output.say("No tool matches. Try other words, or `skillrack list`.")
