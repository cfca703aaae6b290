"""`skillrack login`."""

from typing import Annotated

from skillrack.cli import output
from skillrack.cli.help import argument, option
from skillrack.cli.options import CONFIG, Setup, Texts, without
from skillrack.sources.config.spec import ServerSpec
from skillrack.sources.mcp.transports.http.network import ConnectionPool
from skillrack.sources.mcp.transports.http.oauth import OAuth
from skillrack.sources.mcp.transports.http.oauth_client import OAuthClient
from skillrack.support.errors import ConfigError, DiagnosticError, ToolError, UserError
from skillrack.support.text import did_you_mean
from skillrack.support.threads import ThreadPool


async def login(
    server: Annotated[str, argument("SERVER", "A remote server of the config or of a plugin.")],
    setup: Annotated[Setup, without("skills", "module", "sandbox", "profile", "tier", "lock")],
    scope: Annotated[Texts, option("--scope SCOPE", "Ask for this scope as well.")] = None,
    forget: Annotated[bool, option("--forget", "Revoke and delete the stored login instead.")] = False,
) -> None:
    """Log in to a remote server with OAuth, in your browser.

    The tokens are stored for you alone, and refreshed as needed. A program that is running picks them up.

    Examples:
      skillrack login linear
      skillrack login linear --scope issues:write
      skillrack login linear --forget
    """
    spec = _find(server, setup)
    oauth = OAuth(OAuthClient(spec, ConnectionPool(ThreadPool())))
    try:
        if forget:
            await oauth.logout()
        else:
            await oauth.login(" ".join(scope or ()).split())
    except DiagnosticError as problem:
        raise ConfigError(spec.masker.text(f'server "{server}": {problem.message}'), problem.hint) from None
    except ToolError as error:
        hint = error.developer_hint or error.hint
        raise UserError(spec.masker.text(f'server "{server}": {error.message}'), hint) from None
    output.say(f'Logged {"out of" if forget else "in to"} server "{server}".')


def _find(id: str, setup: Setup) -> ServerSpec:
    if not setup.has_configs:
        raise ConfigError(f"There is no {CONFIG} here.", "Name the config with --config.")
    # Logging in sends the entry's client secret, which may be any of the user's variables.
    setup.require_trust()
    servers = setup.load_config().servers
    if id not in servers:
        remote = ", ".join(each.id for each in servers.values() if each.entry.url) or "none"
        raise ConfigError(f'There is no server "{id}".', did_you_mean(id, servers) or f"Remote servers: {remote}.")
    if not (spec := servers[id]).usable:
        raise ConfigError(f'server "{id}": {spec.problem or "it is disabled."}', f"Fix its entry in {spec.source}.")
    if spec.entry.url is None:
        raise ConfigError(f'server "{id}" is not a remote server.', 'Give a local server its keys in "env".')
    return spec
