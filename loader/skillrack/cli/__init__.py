"""The `skillrack` command. Data goes to stdout, and the rest to stderr."""

from skillrack.cli.app import main

__all__ = ["main"]
