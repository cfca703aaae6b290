"""`skillrack login` to our own gateway, through a real provider and through stand-ins for those of companies."""

import asyncio
import socket
import time
from contextlib import asynccontextmanager

import pytest

from serve import providers, rig
from serve.cluster import nginx
from serve.providers import API, CLIENT
from servers.rig import BROWSER, registry_of, run_login
from skillrack import Registry
from support import codes, eventually
from support.logins import OFFLINE, oidc_gateway
from support.oidc_provider import OidcProvider

LOGIN = {"client_id": CLIENT, "grant": "authorization_code"}
ENTRA = LOGIN | {"assume_pkce_support": True, "resource": False}


@pytest.fixture
def login(tmp_path):
    async def run(entry, *options, browser=BROWSER):
        done = await run_login(tmp_path, entry, *options, browser=browser)
        return " ".join(done.stderr.split())

    return run


@asynccontextmanager
async def gateway(issuer, audience=None, **options):
    async with Registry(tools=rig.TOOLS) as registry, oidc_gateway(registry, issuer, audience, **options) as url:
        yield url


async def whoami(entry):
    async with registry_of(entry) as registry:
        return registry.servers()["s"].error or (await registry.call("s__whoami")).text


# For each provider, the gateway's options and the client's "auth" as the manual gives them.
SETUPS = {
    "Entra": (providers.Entra, {"audience": API, "scopes": [f"api://{API}/call", "offline_access"]}, ENTRA),
    "Cognito": (
        providers.Cognito,
        {"roles_claim": "cognito:groups", "scopes": "https://tools.example.com/call"},
        LOGIN | {"assume_pkce_support": True},
    ),
    "Cognito, no resource": (providers.Cognito, {"audience": CLIENT, "roles_claim": "cognito:groups"}, ENTRA),
    "Keycloak": (
        providers.Keycloak,
        {"audience": "tools.example.com", "roles_claim": "resource_access.tools.example.com.roles"},
        LOGIN,
    ),
    "Auth0": (
        providers.Auth0,
        {"audience": "https://api.example.com", "roles_claim": "https://example.com/roles"},
        LOGIN | {"audience": "https://api.example.com"},
    ),
    "Okta": (providers.Okta, {"audience": "api://default", "roles_claim": "groups", "scopes": "call"}, LOGIN),
    "Authentik": (
        providers.Authentik,
        {"audience": CLIENT, "roles_claim": "groups", "request_scopes": ["profile", "offline_access"]},
        LOGIN,
    ),
}


@pytest.mark.parametrize("name", SETUPS)
async def test_a_login_and_its_refresh_work_with_each_provider(login, name):
    kind, options, auth = SETUPS[name]
    with kind() as provider:
        async with gateway(provider.name.rstrip("/"), **options) as url:
            assert "Logged in" in await login({"url": url, "auth": auth})
            assert await whoami({"url": url, "auth": auth}) == "ann ['admin'] None"
    assert provider.grants == ["authorization_code", "refresh_token"]


async def test_each_refusal_at_entra_id_names_the_setting_that_gets_past_it(login):
    with providers.Entra() as provider:
        async with gateway(provider.name, API, scopes=f"api://{API}/call") as url:
            assert '"client_id"' in await login({"url": url})
            assert '"assume_pkce_support"' in await login({"url": url, "auth": LOGIN})
            output = await login({"url": url, "auth": LOGIN | {"assume_pkce_support": True}})
    assert "AADSTS9010010: The resource does not match the scopes. Trace ID: 1." in output
    assert '"resource"' in output


async def test_an_issuer_for_many_tenants_works_once_it_is_named(login):
    with providers.Entra() as provider:
        async with gateway(provider.name, API, scopes=f"api://{API}/call") as url:
            provider.metadata["issuer"] = f"{provider.url}/{{tenantid}}/v2.0"
            assert '"issuer"' in await login({"url": url, "auth": ENTRA})
            assert "Logged in" in await login({"url": url, "auth": ENTRA | {"issuer": provider.name}})


async def test_a_refused_refresh_gives_the_providers_reason_without_the_token(login):
    with providers.Keycloak() as provider:
        async with gateway(provider.name, "account") as url:
            await login({"url": url, "auth": LOGIN})
            provider.refusal = lambda form: ("invalid_grant", f"{form['refresh_token']} has expired\x1b[2J")
            error = await whoami({"url": url, "auth": LOGIN})
    assert "requires a login: *** has expired\\x1b[2J." in error


async def test_refused_client_credentials_keep_the_providers_reason_while_no_new_request_is_due():
    with providers.Okta() as provider:
        provider.refusal = lambda form: ("invalid_scope", "No such scope.")
        auth = {"client_id": CLIENT, "client_secret": "the-secret", "issuer": provider.name}
        async with gateway(provider.name) as url, registry_of({"url": url, "auth": auth}) as registry:
            await registry.reload()
            [diagnostic] = registry.diagnostics()
    assert diagnostic.message.endswith("'invalid_scope': No such scope.")
    assert '"scope"' in diagnostic.hint


async def test_a_key_in_the_resource_is_masked_in_the_providers_reason():
    with providers.Okta() as provider:
        provider.refusal = lambda form: ("invalid_target", f"No resource {form['resource']}")
        url = f"{provider.url}/key-in-the-path/mcp"
        auth = {"client_id": CLIENT, "client_secret": "the-secret", "issuer": provider.name}
        assert (await whoami({"url": url, "auth": auth})).endswith(f"No resource {provider.url}/***/mcp.")


async def test_a_token_that_the_gateway_refuses_gives_the_gateways_reason(login):
    with providers.Auth0() as provider:
        async with gateway(provider.name, "https://api.example.com") as url:
            await login({"url": url, "auth": LOGIN})
            error = await whoami({"url": url, "auth": LOGIN})
    assert "It is for another audience" in error
    assert "the audience https://api.example.com" in error


async def test_a_login_outlasts_a_resource_that_is_added_to_the_entry(login):
    with providers.Keycloak() as provider:
        async with gateway(provider.name, "account") as url:
            await login({"url": url, "auth": LOGIN})
            assert await whoami({"url": url, "auth": LOGIN, "oauth_resource": "api://other"}) == "ann [] None"


# The real provider


async def test_a_login_at_a_real_provider_is_refreshed_until_it_is_revoked(login):
    with OidcProvider(lifetime=2) as provider:
        async with gateway(provider.url, **OFFLINE) as url:
            assert "Logged in" in await login({"url": url}, browser=provider.browser("ann"))
            for count in (1, 2):
                async with asyncio.timeout(30):
                    while len(provider.events("refresh_token")) < count:
                        assert await whoami({"url": url}) == "ann ['admin'] None"
                        await asyncio.sleep(0.2)
            assert provider.events("refused") == []

            provider.revoke("ann")
            expiry = time.time() + 2
            await eventually(lambda: time.time() > expiry)
            assert "requires a login: grant request is invalid" in await whoami({"url": url})


async def test_people_log_in_and_out_at_a_real_provider_that_forgets_its_clients(login):
    with OidcProvider() as provider:
        async with gateway(provider.url, **OFFLINE) as url:
            assert "eve may not use this application" in await login({"url": url}, browser=provider.browser("eve"))
            await login({"url": url}, browser=provider.browser("ann"))
            provider.forget_clients()
            await login({"url": url}, browser=provider.browser("bob"))
            assert await whoami({"url": url}) == "bob [] None"

            await login({"url": url}, "--forget")
            assert provider.events("revoked")
            async with registry_of({"url": url}) as registry:
                assert codes(registry) == ["server_login_required"]


async def test_a_real_provider_gives_a_client_an_access_token_and_its_id_token_is_refused(login):
    client = {"client_id": CLIENT, "client_secret": "the-secret"}
    grants = {"grant_types": ["authorization_code", "client_credentials"], "application_type": "native"}
    with OidcProvider(clients=[client | grants | {"redirect_uris": ["http://127.0.0.1/back"]}]) as provider:
        async with gateway(provider.url) as url:
            assert await whoami({"url": url, "auth": client}) == f"{CLIENT} [] None"
            auth = client | LOGIN | {"scope": "openid tools", "redirect_uri": "http://127.0.0.1:0/back"}
            await login({"url": url, "auth": auth}, browser=provider.browser("ann"))
        [tokens] = provider.events("authorization_code")
        async with gateway(provider.url) as url:
            headers = {"Authorization": f"Bearer {tokens['id_token']}"}
            assert "The token is not valid" in await whoami({"url": url, "headers": headers})


@pytest.mark.parametrize("option", ["--oidc-audience", "--public-url"])
async def test_a_login_works_behind_nginx_with_its_defaults_and_a_path(login, tmp_path, option):
    """By default nginx replaces Host with the gateway's own address, and sends no other trace of the public one."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}/team/mcp"
    # With --public-url, the audience is a name that the client asks for.
    options = [option, url] + (["--oidc-audience", "api://tools"] if option == "--public-url" else [])
    entry = {"url": url, "auth": {"resource": "api://tools"} if option == "--public-url" else "oauth"}
    with (
        OidcProvider() as provider,
        rig.Command(tmp_path, "--oidc-issuer", f"{provider.url}/", "--oidc-scope", "tools", *options) as command,
    ):
        temporary = "".join(
            f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        server = f"server {{ listen 127.0.0.1:{port}; location /team/ {{ proxy_pass {command.url}/; }} }}"
        config = f"daemon off; pid nginx.pid; events {{}} http {{ access_log off; {temporary} {server} }}"
        with nginx(tmp_path, config, port):
            assert "Logged in" in await login(entry, browser=provider.browser("ann"))
            assert await whoami(entry) == "ann ['admin'] None"
