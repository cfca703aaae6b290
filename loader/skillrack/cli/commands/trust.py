"""`skillrack trust`."""

from typing import Annotated

from skillrack.cli import output, trust
from skillrack.cli.help import option
from skillrack.cli.options import CONFIG, Setup
from skillrack.support.errors import ConfigError


def trust_folder(
    yes: Annotated[bool, option("--yes -y", "Trust them without a question.")] = False,
) -> None:
    """Show and trust the servers that this folder would start.

    A config starts programs, so commands use ./mcp_config.json and the installed plugins only after you have trusted
    their servers and the sandbox. A file that you name with --config or --plugin needs no trust. This command asks
    on a terminal, and starts nothing.

    Examples:
      skillrack trust
    """
    if not (origins := Setup().found_origins()):
        raise ConfigError(f"There is no ./{CONFIG} and no installed plugin here.", "Change to the project's folder.")
    if entries := trust.untrusted(origins):
        trust.show(entries, ask=output.is_interactive() and not yes)
        trust.save(entries)
    output.say("Trusted." if entries else "There is nothing new to trust.")
