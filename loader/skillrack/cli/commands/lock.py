"""`skillrack lock`."""

from typing import Annotated

import typer

from skillrack.cli import output
from skillrack.cli.options import JsonFlag, Setup
from skillrack.cli.status import CommandError


async def command(
    setup: Setup,
    check: Annotated[bool, typer.Option("--check", help="Write nothing, and exit with 1 if anything differs.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Accept the changes without a question.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Pin the servers' definitions in skillrack.lock.

    It starts every server, and shows how its tools, prompts, skills and instructions differ from those that were
    pinned. On a terminal it asks before it changes a server's pins. From then on, what a pinned server adds or changes
    is left out until you run this again.

    Examples:
      skillrack lock
      skillrack lock --check
    """
    from skillrack.cli import pinning

    setup.require_sources()
    path = setup.lock_path
    drifts, failed = await pinning.find_drift(setup, path)
    if as_json:
        output.out_json([drift.as_json() for drift in drifts])
    else:
        output.out_lines(line for drift in drifts for line in drift.lines())
    servers = output.plural(len(drifts), "server")
    if drifts and check:
        hint = "If you expect the changes, run `skillrack lock` and commit the file."
        raise CommandError(f"{path} is out of date for {servers}.", hint)
    # Pinning a server for the first time only restricts it.
    must_ask = not yes and output.is_interactive() and any(drift.pinned is not None for drift in drifts)
    if must_ask and not output.confirm("Accept these changes?"):
        raise CommandError(f"{path} was not changed.")
    if drifts:
        pinning.save(path, drifts)
        output.say(f"Updated {servers} in {path}.")
    if failed:
        names = ", ".join(f'"{id}"' for id in failed)
        message = f"{output.plural(len(failed), 'server')} could not be listed: {names}. Any pins stay as they were."
        raise CommandError(message, "Fix or disable each, and run this again.")
    if not drifts:
        output.say(f"{path} is up to date." if path.exists() else "There are no servers to pin.")
