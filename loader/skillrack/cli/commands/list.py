"""`skillrack list`."""

from skillrack.cli import output
from skillrack.cli.options import Json, Setup


async def command(setup: Setup, as_json: Json = False) -> None:
    """List the skills, server tools and functions.

    Examples:
      skillrack list
      skillrack list --profile observe --json
    """
    async with setup.open() as (_, view):
        tools = view.tools()
    if as_json:
        from dataclasses import asdict

        output.out_json([asdict(tool) for tool in tools])
    else:
        output.out_lines([tool.name] for tool in tools)
