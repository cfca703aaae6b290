"""`skillrack remove`."""

from typing import Annotated

import typer

from skillrack.cli.options import ForceFlag, JsonFlag


def command(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="Installed skills or plugins.")],
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete installed skills or plugins.

    Only what skillrack.lock lists can be removed.

    Examples:
      skillrack remove pdf
    """
    from skillrack.cli import installing

    with installing.installer(force=force) as installer:
        installing.show_changes(installer.remove(names), as_json=as_json)
