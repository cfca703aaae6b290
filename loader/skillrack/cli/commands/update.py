"""`skillrack update`."""

from typing import Annotated

import typer

from skillrack.cli.options import ForceFlag, JsonFlag


def command(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="Installed skills or plugins. Default: all.")
    ] = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Update installed skills and plugins, and show what changed.

    Each follows the branch or tag that it was installed from.

    Examples:
      skillrack update
      skillrack update pdf
    """
    from skillrack.cli import installing

    with installing.installer(force=force) as installer:
        installing.show_changes(installer.update(names or ()), as_json=as_json)
