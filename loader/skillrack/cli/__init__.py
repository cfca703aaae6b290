"""The `skillrack` command. Data goes to stdout, and everything else to stderr."""

from skillrack.cli.app import main

__all__ = ["main"]
