"""`skillrack connect`: the registry's tools on the Platos platform."""

import os
from typing import Annotated

import typer

from skillrack.cli import logs, serving
from skillrack.cli.options import SearchSetup
from skillrack.cli.serving import ServiceOptions
from skillrack.model.context import Context
from skillrack.serve.platos.link import PlatosLink
from skillrack.serve.platos.platform import Platform
from skillrack.support.errors import ConfigError

_SECRET_VARIABLE = "PLATOS_SECRET"


async def connect(
    setup: SearchSetup,
    service: ServiceOptions,
    url: Annotated[str, typer.Argument(metavar="URL", envvar="PLATOS_URL", help="The address. Default: $PLATOS_URL.")],
    role: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A role that every call has. Repeatable.")
    ] = None,
) -> None:
    """Offer every skill, server and function to the Platos platform.

    Platos runs agents that call your tools. This opens a WebSocket to it, with the secret in PLATOS_SECRET, and
    reconnects when the connection is lost.

    Examples:
      skillrack connect https://platos.example.com
      skillrack connect https://platos.example.com --audit audit.jsonl

    Environment variables:
      Each option has one, such as SKILLRACK_RATE_LIMIT for --rate-limit, or
      SKILLRACK_LAZY=true. Separate repeated values with commas. The command
      line overrides a variable.
    """

    if not (secret := os.environ.get(_SECRET_VARIABLE)):
        raise ConfigError(f"{_SECRET_VARIABLE} is not set.", "Export the secret that the platform has issued.")
    try:
        platform = Platform(url, secret)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    setup.require_sources()
    stop = serving.stop_signal()
    async with serving.opening_in_background(setup, service, stop) as served:
        view = served.view(context=Context(roles=role))
        link = PlatosLink(
            view, platform, lambda: logs.announce(f"Connected to {platform}. Tools: {len(view.tools())}.")
        )
        await link.run(stop, serving.DRAIN_SECONDS)
