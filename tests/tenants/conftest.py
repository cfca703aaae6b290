import socket
from ipaddress import ip_address

import pytest

from servers.conftest import no_stray_errors, remote  # noqa: F401
from servers.proxy_variables import use_proxy
from skillrack import Policy, Registry, tool


class Network:
    """Stands in for DNS and the internet, so that nothing leaves loopback even if the guard fails.

    `names` maps a name to its addresses, or to a function that returns them. `dialled` has each address that a socket
    was told to connect to. One that is not loopback is connected to the same port on loopback instead.
    """

    def __init__(self):
        self.names = {}
        self.dialled = []

    def resolve(self, host, port, *arguments, **options):
        try:
            addresses = [str(ip_address(host))]
        except ValueError:
            if host not in self.names:
                raise socket.gaierror(socket.EAI_NONAME, "Name or service not known") from None
            addresses = self.names[host]() if callable(self.names[host]) else self.names[host]
        return [
            (socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port or 0))
            for address in addresses
        ]


@pytest.fixture(autouse=True)
def network(monkeypatch):
    network = Network()
    connect = socket.socket.connect

    def connect_on_loopback(self, address):
        if self.family == socket.AF_UNIX:
            return connect(self, address)
        network.dialled.append(address[0])
        return connect(self, ("127.0.0.1" if self.family == socket.AF_INET else "::1", address[1]))

    use_proxy(monkeypatch)
    monkeypatch.setattr(socket, "getaddrinfo", network.resolve)
    monkeypatch.setattr(socket.socket, "connect", connect_on_loopback)
    return network


@tool(read_only=True)
def shared(text: str = "") -> str:
    """A tool of the host's."""
    return f"host {text}"


@pytest.fixture
async def registry():
    async with Registry(tools=[shared], policy=Policy(tier="full")) as registry:
        yield registry


@pytest.fixture
def acme(registry):
    return registry.tenant("acme", allow_hosts=["127.0.0.1"])
