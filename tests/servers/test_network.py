"""Certificates and proxies for servers at a URL."""

import subprocess
import tracemalloc

import psutil
import pytest

from servers.proxy_variables import use_proxy
from servers.rig import ROBOT, do, registry_of, state
from skillrack import Context, Registry
from support import eventually, system_tool, write_certificate, write_config


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    return write_certificate(tmp_path_factory.mktemp("tls"), "IP:127.0.0.1")


@pytest.fixture
def https_url(remote, pem, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", pem)
    return remote(pem=pem).url.replace("http:", "https:")


def address(server):
    return f"127.0.0.1:{server.script['port']}"


async def start_error(entry):
    async with registry_of(entry) as registry:
        return registry.servers()["s"].error


async def start_hint(entry):
    async with registry_of(entry) as registry:
        return registry.diagnostics()[0].hint


async def test_a_certificate_is_trusted_through_ssl_cert_file(https_url):
    async with registry_of({"url": https_url}) as registry:
        assert not (await registry.call("s__write")).is_error


async def test_a_certificate_from_an_unknown_authority_is_refused(https_url, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    assert "its certificate was not accepted: self" in await start_error({"url": https_url})


async def test_a_certificate_for_another_name_is_refused(https_url):
    assert "Hostname mismatch" in await start_error({"url": https_url.replace("127.0.0.1", "localhost")})


async def test_a_missing_certificate_file_is_named(https_url, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
    assert "SSL_CERT_FILE" in await start_error({"url": https_url})


@pytest.mark.parametrize("more", [{}, {"auth": ROBOT}], ids=["plain", "oauth"])
async def test_an_unknown_authority_names_ssl_cert_file(https_url, monkeypatch, more):
    monkeypatch.delenv("SSL_CERT_FILE")
    assert "SSL_CERT_FILE" in await start_hint({"url": https_url, **more})


@pytest.fixture
def certificate(tmp_path):
    """A client's certificate, whose key is encrypted."""
    paths = {"cert": str(tmp_path / "client.pem"), "key": str(tmp_path / "client.key")}
    key = [
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-passout",
        "pass:open-sesame",
        "-keyout",
        paths["key"],
    ]
    command = [system_tool("openssl"), "req", "-x509", *key, "-subj", "/CN=client", "-out", paths["cert"]]
    subprocess.run(command, check=True, capture_output=True)
    return paths | {"passphrase": "open-sesame"}


@pytest.mark.parametrize("tls_1_2", [False, True])
async def test_a_client_certificate_is_presented_or_asked_for(remote, pem, certificate, monkeypatch, tls_1_2):
    monkeypatch.setenv("SSL_CERT_FILE", pem)
    url = remote(pem=pem, client_pem=certificate["cert"], tls_1_2=tls_1_2).url.replace("http:", "https:")
    assert await start_error({"url": url, "client_certificate": certificate}) is None
    assert '"client_certificate"' in await start_hint({"url": url})


async def test_a_client_certificate_is_found_beside_the_config_and_goes_with_its_entry(
    remote, pem, certificate, monkeypatch, tmp_path
):
    monkeypatch.setenv("SSL_CERT_FILE", pem)
    monkeypatch.setenv("PASSPHRASE", certificate["passphrase"])
    entry = {"url": remote(pem=pem, client_pem=certificate["cert"]).url.replace("http:", "https:")}
    written = {"cert": "client.pem", "key": "client.key", "passphrase": "${PASSPHRASE}"}
    config = write_config(tmp_path, {"servers": {"s": entry | {"client_certificate": written}}})
    async with Registry(config=config, watch=False) as registry:
        assert state(registry) == "ready"
        write_config(tmp_path, {"servers": {"s": entry}})
        await registry.reload()
        assert state(registry) != "ready"


async def test_only_an_issuer_that_the_entry_names_gets_the_client_certificate(remote, pem, certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", pem)
    issuer = f"https://{address(remote(pem=pem, client_pem=certificate['cert']))}"
    entry = remote(oauth={"issuer": issuer}).entry(client_certificate=certificate)
    assert '"client_certificate"' in await start_hint(entry | {"auth": ROBOT})
    assert "publishes no authorization server" in await start_error(entry | {"auth": ROBOT | {"issuer": issuer}})


@pytest.mark.parametrize("change", [{"cert": "missing.pem"}, {"key": None}, {"passphrase": None}], ids=str)
async def test_a_client_certificate_that_cannot_be_loaded_is_reported(https_url, certificate, change):
    error = await start_error({"url": https_url, "client_certificate": certificate | change})
    assert '"client_certificate" cannot be loaded' in error


@pytest.mark.parametrize("more", [{}, {"auth": ROBOT}], ids=["plain", "oauth"])
@pytest.mark.parametrize("proxy", ["refuses", "is down", "is socks"])
async def test_a_failure_at_a_proxy_names_its_variable_and_no_proxy(remote, monkeypatch, proxy, more):
    server = remote(refuse_all=502)
    if proxy == "is down":
        server.kill()
    use_proxy(monkeypatch, ALL_PROXY=f"{'socks5' if proxy == 'is socks' else 'http'}://{address(server)}")
    hint = await start_hint(remote().entry(**more))
    assert hint == "Check the proxy in ALL_PROXY, or add 127.0.0.1 to NO_PROXY to connect directly."


async def test_a_user_with_an_event_stream_over_tls_does_not_keep_its_last_response(remote, pem, monkeypatch):
    """asyncio's TLS buffer takes 256 KiB for each stream, and each response here is 1 MiB."""

    async def call_as(user):
        result = await registry.view(context=Context(user_id=user)).call("s__write", do(["large", 1]))
        assert len(result.text) == 1 << 20

    monkeypatch.setenv("SSL_CERT_FILE", pem)
    url = remote(pem=pem, reply="sse").url.replace("http:", "https:")
    entry = {"url": url, "transport": "sse", "user_headers": {"X-User": "${context:user_id}"}}
    async with registry_of(entry) as registry:
        await call_as("first")
        tracemalloc.start()
        try:
            for number in range(30):
                await call_as(str(number))
            # The last response is still being released.
            await registry.view(context=Context(user_id="first")).call("s__read")
            allocated, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert allocated / 30 < 400_000


async def test_closing_does_not_leave_a_tls_socket_to_a_server_that_is_not_reading(remote, pem, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", pem)
    server = remote(pem=pem)
    async with registry_of({"url": server.url.replace("http:", "https:")}):
        await eventually(lambda: server.seen("stream"))
    assert [each for each in psutil.Process().net_connections() if each.raddr[1:] == (server.script["port"],)] == []


async def test_https_is_tunnelled_and_the_proxy_gets_only_its_own_credentials(https_url, remote, monkeypatch):
    proxy = remote()
    use_proxy(monkeypatch, HTTPS_PROXY=f"http://ada:lovelace@{address(proxy)}")
    async with registry_of({"url": https_url, "headers": {"X-Key": "for-the-server"}}) as registry:
        result = await registry.call("s__write")
    assert "proxy-authorization" not in result.structured["headers"]
    assert proxy.seen("tunnel")[0]["headers"]["Proxy-Authorization"] == "Basic YWRhOmxvdmVsYWNl"
    assert "for-the-server" not in proxy.journal.read_text()


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "all_proxy"])
async def test_oauth_requests_use_the_proxy_too(remote, monkeypatch, variable):
    server = remote(oauth={})
    proxy = remote(oauth={})
    use_proxy(monkeypatch, **{variable: address(proxy)})
    async with registry_of(server.entry(auth=ROBOT)) as registry:
        assert not (await registry.call("s__write")).is_error
    assert f"http://{address(server)}/token" in [line["proxied"] for line in proxy.seen("proxied")]
    assert server.seen("method") + server.seen("grant") == []


@pytest.mark.parametrize(
    ("host", "no_proxy", "is_direct"),
    [
        ("127.0.0.1", "*", True),
        ("127.0.0.1", "example.test, 127.0.0.1", True),
        ("127.0.0.1", "127.0.0.0/8", True),
        ("127.0.0.1", "127.0.0.1:{port}", True),
        ("localhost", "LOCALHOST", True),
        ("127.0.0.1", "127.0.0.1:1,::1,10.0.0.0/8,", False),
        ("localhost", "host,.localhost", False),
    ],
)
async def test_no_proxy_names_what_is_reached_directly(remote, monkeypatch, host, no_proxy, is_direct):
    server = remote()
    proxy = remote()
    use_proxy(monkeypatch, HTTP_PROXY=address(proxy), NO_PROXY=no_proxy.format_map(server.script))
    async with registry_of({"url": server.url.replace("127.0.0.1", host)}) as registry:
        await registry.call("s__write", {"tag": 1})
    assert (server if is_direct else proxy).tags() == [1]


async def test_a_socks_proxy_is_reported_and_not_bypassed(remote, monkeypatch):
    server = remote()
    use_proxy(monkeypatch, ALL_PROXY=f"socks5://ada:lovelace@{address(remote())}")
    error = await start_error(server.entry())
    assert "not an http:// or https:// address" in error
    assert "lovelace" not in error
    assert server.seen("method") == []


async def test_the_path_and_query_are_sent_as_they_are_written(remote, monkeypatch):
    server = remote()
    use_proxy(monkeypatch, HTTP_PROXY=address(server))
    url = f"{server.url}/a%3Ab%2Fc?signature=x%2By%3D&flag"
    assert await start_error({"url": url}) is None
    assert server.seen("proxied")[0]["proxied"] == url
