"""The address guard. The fixture `network` replaces the resolver, and keeps every socket on loopback."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from ipaddress import ip_address

import pytest

from servers.proxy_variables import use_proxy
from servers.rig import ROBOT, do
from skillrack import ConfigError, Registry
from skillrack.core.policy.address_guard import is_public
from support import eventually, write_certificate

NAME = "mcp.example.test"
PUBLIC = "93.184.216.34"
NOT_PUBLIC = [
    *("0.0.0.0", "0.1.2.3", "10.0.0.1", "100.64.0.1", "100.100.100.200", "127.0.0.1", "127.9.9.9", "168.63.129.16"),
    *("169.254.169.254", "172.16.0.1", "192.0.0.192", "192.0.2.1", "192.88.99.1", "192.168.1.1", "198.18.0.1"),
    *("224.0.0.1", "240.0.0.1", "255.255.255.255"),
    *("::", "::1", "::127.0.0.1", "::ffff:127.0.0.1", "::ffff:0:10.0.0.1", "64:ff9b::10.0.0.1", "64:ff9b:1::1"),
    *("2001::1", "2001:db8::1", "2002:7f00:1::", "fc00::1", "fd00:ec2::254", "fe80::1", "fec0::1", "ff02::1"),
]


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    return write_certificate(tmp_path_factory.mktemp("tls"), f"DNS:{NAME}")


@pytest.fixture
def server(remote, pem, monkeypatch, network):
    """A TLS server on loopback, whose name has a public address."""
    monkeypatch.setenv("SSL_CERT_FILE", pem)
    network.names[NAME] = [PUBLIC]
    server = remote(pem=pem)
    server.url = f"https://{NAME}:{server.script['port']}/mcp"
    return server


@pytest.fixture
def tenant(registry):
    return registry.tenant("strict")


@asynccontextmanager
async def listening(handle):
    async def serve(reader, writer):
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            await handle((await reader.readuntil(b"\r\n\r\n")).decode().split()[1], reader, writer)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as listener:
        yield listener.sockets[0].getsockname()[1]


@pytest.fixture
async def tunnels(monkeypatch, server):
    """What a proxy was asked to connect to. It always connects to `server`."""
    asked = []

    async def copy(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def tunnel(target, reader, writer):
        asked.append(target.rpartition(":")[0])
        (upstream_reader, upstream_writer) = await asyncio.open_connection("127.0.0.1", server.script["port"])
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy(reader, upstream_writer), copy(upstream_reader, writer))

    async with listening(tunnel) as port:
        use_proxy(monkeypatch, HTTPS_PROXY=f"http://127.0.0.1:{port}")
        yield asked


@pytest.mark.parametrize("address", NOT_PUBLIC)
def test_an_address_is_not_public(address):
    assert not is_public(ip_address(address))


@pytest.mark.parametrize("address", [PUBLIC, "172.32.0.1", "2606:4700::1", f"::ffff:{PUBLIC}", f"64:ff9b::{PUBLIC}"])
def test_an_address_is_public(address):
    assert is_public(ip_address(address))


@pytest.mark.parametrize(
    "url",
    [
        *(
            f"https://{host}/"
            for host in ("127.0.0.1", "127.1", "2130706433", "0x7f000001", "0177.0.0.1", "0", "[::1]")
        ),
        *(f"https://{host}/" for host in ("[::ffff:7f00:1]", "localhost", "LOCALHOST.", "a.localhost")),
        f"https://{NAME}@127.0.0.1/",
        f"http://{NAME}/",
    ],
)
async def test_a_url_that_can_never_be_allowed_raises(tenant, network, url):
    with pytest.raises(ConfigError, match="allow_hosts"):
        await tenant.add_server("crm", {"url": url})
    assert network.dialled == []


@pytest.mark.parametrize("host", ["127\N{IDEOGRAPHIC FULL STOP}0.0.1", "\N{CIRCLED DIGIT ONE}27.0.0.1", "127.0.0.1."])
async def test_another_spelling_of_loopback_is_not_connected_to(tenant, network, host):
    assert (await tenant.add_server("crm", {"url": f"https://{host}/"})).state == "failed"
    assert network.dialled == []


async def test_a_public_server_is_reached_at_the_address_that_was_checked(tenant, server, network):
    await tenant.add_server("crm", server.entry())
    result = await tenant.call("crm__read")
    assert result.structured["headers"]["host"] == f"{NAME}:{server.script['port']}"
    assert set(network.dialled) == {PUBLIC}


async def test_the_certificate_is_checked_against_the_name(tenant, server, network):
    network.names["other.example.test"] = [PUBLIC]
    status = await tenant.add_server("crm", {"url": server.url.replace("mcp.", "other.")})
    assert "Hostname mismatch" in status.error


@pytest.mark.parametrize("addresses", [["127.0.0.1"], [PUBLIC, "127.0.0.1"], ["::ffff:127.0.0.1"], []])
async def test_a_name_with_an_address_that_is_not_public_is_refused_like_an_unknown_one(
    tenant, server, network, addresses
):
    network.names[NAME] = addresses
    status = await tenant.add_server("crm", server.entry())
    assert "was not found, or its address is not public" in status.error
    assert network.dialled == []


async def test_a_name_that_resolves_differently_later_is_refused_then(tenant, server, network):
    await tenant.add_server("crm", server.entry(idle_timeout_seconds=0.05))
    await tenant.call("crm__write", {"tag": "first"})
    await eventually(lambda: tenant.servers()["crm"].state == "idle")
    network.names[NAME] = ["127.0.0.1"]
    assert (await tenant.call("crm__write", {"tag": "second"})).error.code == "unavailable"
    assert server.tags() == ["first"]
    assert set(network.dialled) == {PUBLIC}


async def test_a_name_that_changes_between_the_check_and_the_connection_gains_nothing(tenant, server, network):
    answers = iter([[PUBLIC]])
    network.names[NAME] = lambda: next(answers, ["127.0.0.1"])
    await tenant.add_server("crm", server.entry())
    assert network.dialled == [PUBLIC]


async def test_a_proxy_is_given_the_address_that_was_checked(tunnels, tenant, server):
    await tenant.add_server("crm", server.entry())
    assert not (await tenant.call("crm__read")).is_error
    assert set(tunnels) == {PUBLIC}
    await tenant.aclose()


async def test_a_proxy_is_not_asked_for_a_name_that_is_not_public(tunnels, tenant, server, network):
    network.names[NAME] = ["127.0.0.1"]
    assert (await tenant.add_server("crm", server.entry())).state == "failed"
    assert network.dialled == []


async def test_an_error_does_not_name_the_proxy(tenant, server, monkeypatch, unused_tcp_port):
    use_proxy(monkeypatch, HTTPS_PROXY=f"http://127.0.0.1:{unused_tcp_port}")
    status = await tenant.add_server("crm", server.entry())
    assert "the proxy made no connection" in status.error
    assert "127.0.0.1" not in status.error


async def test_a_redirect_to_an_internal_server_is_not_followed(tenant, server, remote, network):
    await tenant.add_server("crm", server.entry())
    assert (await tenant.call("crm__write", do(["redirect", remote().url]))).error.code == "unavailable"
    assert set(network.dialled) == {PUBLIC}


@pytest.mark.parametrize("internal", ["resource_metadata", "issuer", "token_endpoint", "redirect"])
@pytest.mark.parametrize("is_allowed", [False, True])
async def test_oauth_endpoints_are_checked_too(registry, internal, is_allowed):
    """The server is on an allowed port, and names one endpoint on another port."""
    reached = []

    async def note(path, reader, writer):
        reached.append(path)

    async def answer(path, reader, writer):
        own = f"http://127.0.0.1:{port}"
        base = dict.fromkeys(["resource_metadata", "issuer", "token_endpoint"], own) | {internal: inside}
        head = "200 OK"
        body = {"resource": f"{own}/mcp", "authorization_servers": [base["issuer"]]}
        if path == "/mcp":
            head = f'401 No\r\nWWW-Authenticate: Bearer resource_metadata="{base["resource_metadata"]}/resource"'
        elif "protected-resource" in path and internal == "resource_metadata":
            head = "404 No"
        elif "authorization-server" in path and internal == "redirect":
            head = f"307 Moved\r\nLocation: {inside}{path}"
        elif "authorization-server" in path:
            body = {"issuer": own, "token_endpoint": f"{base['token_endpoint']}/token"}
            body |= {"authorization_endpoint": f"{own}/authorize", "response_types_supported": ["code"]}
        text = json.dumps(body)
        headers = f"Content-Type: application/json\r\nContent-Length: {len(text)}\r\nConnection: close"
        writer.write(f"HTTP/1.1 {head}\r\n{headers}\r\n\r\n{text}".encode())
        await reader.read()

    async with listening(note) as inside_port, listening(answer) as port:
        inside = f"http://127.0.0.1:{inside_port}"
        tenant = registry.tenant("a", allow_hosts="127.0.0.1" if is_allowed else f"127.0.0.1:{port}")
        await tenant.add_server("crm", {"url": f"http://127.0.0.1:{port}/mcp", "auth": ROBOT})
        await tenant.aclose()
    # The SDK follows no redirect at all.
    assert bool(reached) == (is_allowed and internal != "redirect")


async def test_allowed_hosts_belong_to_one_tenant_and_can_be_replaced(registry, acme, remote, network):
    server = remote()
    with pytest.raises(ConfigError):
        await registry.tenant("other").add_server("crm", server.entry())
    await acme.add_server("crm", server.entry())
    registry.tenant("acme", allow_hosts=["MCP.internal"])
    assert (await acme.call("crm__write")).error.code == "unavailable"
    network.names["mcp.internal"] = ["127.0.0.1"]
    assert (await acme.add_server("crm", {"url": server.url.replace("127.0.0.1", "mcp.internal")})).state == "ready"


@pytest.mark.parametrize("host", ["", "*", "*.internal", "https://a", "a/b", "10.0.0.0/8", "a:x", "user@a", None])
def test_an_allowed_host_that_is_malformed_raises(host):
    with pytest.raises(ValueError, match="allow_hosts"):
        Registry().tenant("acme", allow_hosts=[host])
