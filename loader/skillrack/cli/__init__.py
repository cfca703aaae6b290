"""The `skillrack` command. Data goes to stdout, and everything else to stderr."""

import gc

# Starting creates many objects and hardly any garbage. At Python's default, collecting takes a tenth of a command.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def main() -> None:
    """Run the command that `sys.argv` names, and exit with its status."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    from skillrack.cli import app

    app.main()
