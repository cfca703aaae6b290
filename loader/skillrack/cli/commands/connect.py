"""`skillrack connect`: the registry's tools on the Platos platform."""

import os
from typing import Annotated

from skillrack.cli import logs, serving
from skillrack.cli.help import argument, option
from skillrack.cli.options import Setup, Texts
from skillrack.cli.serving import ServiceOptions
from skillrack.model.context import Context
from skillrack.serve.platos.link import PlatosLink
from skillrack.serve.platos.platform import Platform
from skillrack.support.errors import ConfigError

_SECRET_VARIABLE = "PLATOS_SECRET"


async def connect(
    setup: Setup,
    service: ServiceOptions,
    url: Annotated[str, argument("URL", "The address. Default: $PLATOS_URL.", envvar="PLATOS_URL")],
    role: Annotated[Texts, option("--role NAME", "A role that every call has.")] = None,
) -> None:
    """Offer every skill, server and function to the Platos platform.

    Platos runs agents that call your tools. This opens a WebSocket to it, with the secret in PLATOS_SECRET, and
    reconnects when the connection is lost.

    Examples:
      skillrack connect https://platos.example.com
      skillrack connect https://platos.example.com --audit audit.jsonl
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
