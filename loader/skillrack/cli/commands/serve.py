"""`skillrack serve`: the registry as one MCP server, on stdio or HTTP."""

import asyncio
import os
import secrets
import socket
from dataclasses import dataclass, replace
from functools import partial
from ipaddress import ip_address
from typing import TYPE_CHECKING, Annotated

from skillrack.cli import logs, output, serving
from skillrack.cli.help import option
from skillrack.cli.options import Setup, Texts
from skillrack.cli.serving import ServiceOptions
from skillrack.support import system
from skillrack.support.errors import ConfigError, UserError
from skillrack.view import scope_of

if TYPE_CHECKING:
    from skillrack.serve.guard import Authenticate

_TOKEN_VARIABLE = "SKILLRACK_TOKEN"
_SECRET_VARIABLE = "SKILLRACK_SECRET"
# After the client has disconnected, the gateway has this long to answer what was piped in.
_DISCONNECT_SECONDS = 5

_http = partial(option, heading="HTTP")
_oidc = partial(option, heading="Logins on HTTP (OpenID Connect)")


@dataclass(frozen=True)
class HttpOptions:
    """The options that only `serve --http` has."""

    allow_host: Annotated[Texts, _http("--allow-host NAME", "A host name that clients use, besides localhost.")] = None
    allow_origin: Annotated[Texts, _http("--allow-origin URL", "A web origin whose pages may call.")] = None
    issuer: Annotated[str | None, _oidc("--oidc-issuer URL", "Accept this issuer's JWTs, and no others.")] = None
    audience: Annotated[Texts, _oidc("--oidc-audience AUD", "The tokens' audience: usually the URL of /mcp.")] = None
    scopes: Annotated[Texts, _oidc("--oidc-scope NAME", "A scope that tokens need.")] = None
    request_scopes: Annotated[Texts, _oidc("--oidc-request-scope NAME", "A scope that clients request instead.")] = None
    public_url: Annotated[str | None, _oidc("--public-url URL", "The URL of /mcp, if that is not the audience.")] = None
    roles_claim: Annotated[str | None, _oidc("--roles-claim NAME", "The claim with the roles. Default: roles.")] = None

    def authenticator(self) -> tuple["Authenticate", str | None]:
        """Return the `authenticate` function, and its token if that had to be made up. Raises ConfigError."""
        if replace(self, allow_host=None, allow_origin=None) == HttpOptions():
            from skillrack.serve import bearer

            given = os.environ.get(_TOKEN_VARIABLE, "").strip()
            token = given or secrets.token_urlsafe(32)
            return bearer(token), None if given else token
        if self.issuer is None or self.audience is None:
            raise ConfigError("An issuer's tokens cannot be checked.", "Give both --oidc-issuer and --oidc-audience.")
        from skillrack.serve import oidc

        try:
            authenticate = oidc(
                self.issuer,
                self.audience,
                self.roles_claim or "roles",
                scopes=self.scopes or (),
                request_scopes=self.request_scopes or (),
                public_url=self.public_url,
            )
        except ValueError as error:
            raise ConfigError(str(error)) from None
        return authenticate, None


async def serve(
    options: HttpOptions,
    setup: Setup,
    service: ServiceOptions,
    http: Annotated[str | None, _http("--http [HOST:]PORT", "Serve HTTP, without TLS. Default: on 127.0.0.1.")] = None,
) -> None:
    """Serve every skill, server and function as one MCP server.

    It speaks MCP on stdio, or with --http at /mcp, beside plain JSON at /tools. An HTTP client needs a JWT from
    --oidc-issuer, or else the bearer token in SKILLRACK_TOKEN. Without either, a fresh token is printed. Replicas need
    the same SKILLRACK_SECRET, of 32 characters or more.

    Examples:
      skillrack serve --compact
      skillrack serve --http 8000 --profile observe
    """
    _refuse_recursion(setup)
    # The question needs stdin, which the protocol takes later.
    setup.require_trust()
    if http is not None:
        await _serve_http(setup, service, options, http)
    elif options != HttpOptions():
        raise ConfigError("The options for HTTP clients have no meaning on stdio.", "Add --http PORT.")
    else:
        await _serve_stdio(setup, service)


def _refuse_recursion(setup: Setup) -> None:
    """Stop before anything starts: a gateway that only skipped its own entry would run every other server twice."""
    from skillrack.sources.mcp.launch import CHAIN, is_running_inside

    if CHAIN not in os.environ:
        return
    for spec in setup.load_config().servers.values():
        if is_running_inside(spec):
            message = f'{spec.source}: the server "{spec.id}" is this gateway, which would start itself for ever.'
            raise ConfigError(message, "Give the gateway a config of its own with --config, without this entry.")


async def _serve_stdio(setup: Setup, service: ServiceOptions) -> None:
    from skillrack.serve.pipes import Pipes

    # The pipes are taken first, so that not even a module's import can write to the client.
    pipes = Pipes()

    async def open_and_serve() -> None:
        async with setup.open(**service.registry_arguments()) as (_, view):
            from skillrack.serve.stdio import StdioServer

            await StdioServer(service.apply(view), pipes).serve(serving.stop_signal(), serving.DRAIN_SECONDS)

    task = asyncio.create_task(open_and_serve())
    pipes.closed.add_done_callback(lambda _: asyncio.get_running_loop().call_later(_DISCONNECT_SECONDS, task.cancel))
    try:
        await task
    except asyncio.CancelledError:
        # If the client is still there, this is Ctrl-C.
        if not pipes.closed.done():
            raise


async def _serve_http(setup: Setup, service: ServiceOptions, options: HttpOptions, address: str) -> None:
    from skillrack.serve import create_app, uvicorn_server

    hostname, port = _parse_address(address)
    authenticate, fresh_token = options.authenticator()
    if fresh_token and service.log_format == "json":
        raise ConfigError("A fresh token would be written to the log.", f"Set {_TOKEN_VARIABLE}, or use --oidc-issuer.")
    # uvicorn raises the signal again when it is done, which must not end the process before its servers.
    stop = serving.stop_signal()
    with _listen(hostname, port) as listener:
        async with serving.opening_in_background(setup, service, stop) as view:
            if service.store and not scope_of(view).state.secret:
                logs.warn(f"{_SECRET_VARIABLE} is not set, so no other replica accepts our approvals.")
            try:
                app = create_app(
                    view,
                    authenticate=authenticate,
                    allowed_hosts=[hostname, *(options.allow_host or ())],
                    allowed_origins=options.allow_origin or (),
                )
            except ValueError as error:
                raise ConfigError(f"{_SECRET_VARIABLE}: {error}") from None
            _announce(hostname, listener, fresh_token)
            await uvicorn_server.serve(app, listener, stop, serving.DRAIN_SECONDS)


def _parse_address(address: str) -> tuple[str, int]:
    hostname, _, port = address.rpartition(":")
    is_port = port.isdecimal() and len(port) <= 5 and int(port) < 2**16
    if not is_port or (":" in hostname and not hostname.startswith("[")):
        raise ConfigError(f"--http {address}: this is not an address.", "Write 8000, 0.0.0.0:8000 or [::1]:8000.")
    return hostname or "127.0.0.1", int(port)


def _listen(hostname: str, port: int) -> socket.socket:
    """Open the port before the registry, so that a port in use is reported before any server starts."""
    bound = socket.socket(socket.AF_INET6 if hostname.startswith("[") else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        # On Windows this option would let two processes listen on one port.
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, not system.IS_WINDOWS)
        bound.bind((hostname.strip("[]"), port))
        bound.listen()
    except OSError as error:
        bound.close()
        message = f"cannot listen on {hostname}:{port}: {error.strerror}."
        raise UserError(message, "Choose another with --http.") from None
    return bound


def _announce(hostname: str, listener: socket.socket, fresh_token: str | None) -> None:
    address, port, *_ = listener.getsockname()
    if not ip_address(address).is_loopback:
        logs.warn("other machines can connect, and HTTP is not encrypted. Put TLS in front.")
    if fresh_token:
        output.say("Token: ", (fresh_token, "bold"), (f" (set {_TOKEN_VARIABLE} to choose your own)", "dim"))
    logs.announce("Serving MCP at ", (f"http://{hostname}:{port}/mcp", "bold"), " and plain JSON at /tools")
