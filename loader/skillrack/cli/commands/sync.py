"""`skillrack sync`."""

from skillrack.cli.options import ForceFlag, JsonFlag


def command(force: ForceFlag = False, as_json: JsonFlag = False) -> None:
    """Install exactly what skillrack.lock lists.

    Run it after a clone or a pull. The lock file is not changed.

    Examples:
      skillrack sync
    """
    from skillrack.cli import installing

    with installing.installer(force=force) as installer:
        installing.show_changes(installer.sync(), as_json=as_json)
