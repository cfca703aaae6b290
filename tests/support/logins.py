"""An MCP server that takes the tokens of an OidcProvider, and lists other tools for its administrators."""

from contextlib import asynccontextmanager

from serve import rig
from skillrack import Context, Registry, tool
from skillrack.serve import oidc

# With these options of `oidc`, a login at an OidcProvider gets a refresh token.
OFFLINE = {"scopes": "tools", "request_scopes": ["tools", "offline_access"]}


@tool(read_only=True)
def whoami(context: Context) -> str:
    """Name the account."""
    return context.user_id


@tool(destructive=True, roles="admin")
def purge() -> str:
    """Delete the archive."""
    return "Purged."


@asynccontextmanager
async def oidc_gateway(registry, issuer, audience=None, **options):
    """The address of /mcp, which is also the audience unless one is given."""

    # The default audience is known only once the gateway has its port.
    async def authenticate(request):
        return await check_token(request)

    async with rig.gateway(registry, authenticate=authenticate) as url:
        check_token = oidc(issuer, audience or f"{url}/mcp", **options)
        yield f"{url}/mcp"


@asynccontextmanager
async def protected_server(provider):
    """The entry of that server."""
    registry = Registry(tools=[whoami, purge], approve=lambda _: True)
    async with registry, oidc_gateway(registry, provider.url, **OFFLINE) as url:
        yield {"url": url, "auth": {"per_user": True}}


async def log_in(provider, view, account, server="s"):
    return await view.finish_login(await callback(provider, view, account, server))


async def callback(provider, view, account, server="s"):
    return provider.authorize(await view.begin_login(server, redirect_uri="http://127.0.0.1:8000/back"), account)
