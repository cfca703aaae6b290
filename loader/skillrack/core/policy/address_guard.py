"""Which addresses untrusted parties may reach. A name leads them only to public ones, unless the host lists others.

A tenant's servers may be at any such https URL. A sandbox's commands reach only the entries of its `network`.
"""

import re
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import SplitResult, urlsplit

from skillrack.core.policy.urls import canonical_hostname
from skillrack.support.text import shorten

MAX_ALLOWED_HOSTS = 1_000
# A sandbox hands over its listeners in one message, in which Linux takes 253 descriptors.
_MAX_LOOPBACK_PORTS = 250

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# `is_global` accepts these in some versions of Python, or in all.
_NOT_PUBLIC = tuple(
    map(
        ip_network,
        (
            "168.63.129.16/32",  # Azure's services for the virtual machine itself.
            "192.0.0.0/24",  # IETF protocol assignments.
            "192.88.99.0/24",  # 6to4 relays.
            "224.0.0.0/4",  # Multicast.
            "2001::/23",  # IETF protocol assignments, among them Teredo.
            "2002::/16",  # 6to4, which can embed any IPv4 address.
            "3fff::/20",  # Documentation.
        ),
    )
)

_LOCALHOST = ("127.0.0.1", "::1")
_WEB_PORTS = (80, 443)
_ENTRY = re.compile(r"(?P<wildcard>\*\.)?(?P<hostname>[\w-][\w.-]{0,253}|\[[0-9A-Fa-f:.]+\])(?::(?P<port>[0-9]{1,5}))?")

_Address = IPv4Address | IPv6Address
_HostAndPort = tuple[str, int | None]


class AddressRefusedError(Exception):
    """The message is a clause that says why. It never has an address that a name resolved to."""


class AddressGuard:
    """The rule for one tenant, which all of its servers share."""

    def __init__(self) -> None:
        self._allowed: frozenset[_HostAndPort] = frozenset()

    def allow(self, hosts: Sequence[str]) -> None:
        """Replace the hostnames, each with an optional port, that the rule does not apply to. Raises ValueError."""
        if len(hosts) > MAX_ALLOWED_HOSTS:
            raise ValueError(f"allow_hosts is past the limit of {MAX_ALLOWED_HOSTS:,} hostnames.")
        self._allowed = frozenset(map(_parse_allowed, hosts))

    def is_allowed(self, hostname: str, port: int | None) -> bool:
        """Whether the hostname is exempt from the rule."""
        return not self._allowed.isdisjoint([(_normalize(hostname), None), (_normalize(hostname), port)])


class AllowList:
    """The network hosts that a sandbox may reach. `entries` are from `parse_network`."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = frozenset(map(_split_entry, entries))

    def covers(self, entry: str) -> bool:
        """Whether all that `entry`, from `parse_network`, permits is permitted already."""
        return self._has(*_split_entry(entry))

    def loopback_ports(self) -> list[int]:
        """Return the listed ports of the machine's own loopback interface."""
        return sorted({port for hostname, port in self._entries if _is_loopback(hostname)})

    def addresses(self, hostname: str, port: int) -> list[str]:
        """Return where a connection may lead. This blocks to resolve a listed name. Raises AddressRefusedError."""
        hostname = _normalize(hostname)
        if hostname == "localhost":
            listed = (each for each, _ in self._entries if each != "localhost" and _is_loopback(each))
            if found := [each for each in sorted({*_LOCALHOST, *listed}) if self._has(each, port)]:
                return found
        if not self._has(hostname, port):
            raise AddressRefusedError('it is not listed in the sandbox\'s option "network"')
        if _literal_address(hostname):
            return [hostname]
        if found := [str(each) for each in _resolve(hostname) if is_public(each) or self._has(str(each), port)]:
            return found
        raise AddressRefusedError('the name was not found, or its address is private and not in the option "network"')

    def _has(self, hostname: str, port: int) -> bool:
        names = [hostname, *(f"*{hostname[dot.start() :]}" for dot in re.finditer(r"\.", hostname))]
        names += ["localhost"] if hostname in _LOCALHOST else []
        return any((name, port) in self._entries for name in names)


def parse_network(entries: Iterable[str]) -> tuple[str, ...]:
    """Return the entries of a sandbox's `network` in one spelling, each as `hostname:port`. Raises ValueError."""
    network = tuple(dict.fromkeys(parsed for entry in entries for parsed in _parse_entry(entry)))
    if len(AllowList(network).loopback_ports()) > _MAX_LOOPBACK_PORTS:
        raise ValueError(f"network is past the limit of {_MAX_LOOPBACK_PORTS} loopback ports. List fewer.")
    return network


def check_url(scheme: str, hostname: str) -> None:
    """Raise AddressRefusedError if the rule refuses a URL whatever its hostname resolves to."""
    if scheme != "https":
        raise AddressRefusedError("a tenant's server must use https")
    address = _literal_address(hostname)
    if (address and not is_public(address)) or _normalize(hostname).rpartition(".")[2] == "localhost":
        raise AddressRefusedError(f"{hostname} is not a public address")


def public_addresses(hostname: str) -> list[str]:
    """Resolve `hostname`, which blocks, and return its addresses, IPv4 first.

    Raises:
        AddressRefusedError: It has no address, or one that is not public.
    """
    addresses = _resolve(hostname)
    # Both cases get one message, so that a tenant cannot find out which internal names exist.
    if not addresses or not all(map(is_public, addresses)):
        raise AddressRefusedError(f"the name {hostname} was not found, or its address is not public")
    return list(map(str, addresses))


def is_public(address: _Address) -> bool:
    """Whether this is the address of a single machine on the internet."""
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            return is_public(IPv4Address(address.packed[-4:]))
        if address not in _GLOBAL_UNICAST or address.scope_id:
            return False
    return address.is_global and not any(address in network for network in _NOT_PUBLIC)


def is_secure(url: SplitResult) -> bool:
    """Whether a URL is https, or http on this machine."""
    is_local = url.hostname == "localhost"
    with suppress(ValueError):
        is_local = ip_address(url.hostname or "").is_loopback
    return bool(url.hostname) and (url.scheme == "https" or (url.scheme == "http" and is_local))


def _resolve(hostname: str) -> list[_Address]:
    addresses: set[_Address] = set()
    with suppress(OSError, UnicodeError):
        addresses = {ip_address(found[4][0]) for found in socket.getaddrinfo(hostname, None, type=socket.SOCK_STREAM)}
    # The order is fixed, so that the next request finds the open socket although the resolver rotates its answers.
    return sorted(addresses, key=lambda each: (each.version, int(each)))


def _is_loopback(hostname: str) -> bool:
    address = _literal_address(hostname)
    return address.is_loopback if address else hostname == "localhost"


def _literal_address(hostname: str) -> _Address | None:
    with suppress(ValueError):
        return ip_address(hostname)
    # Resolvers also read forms such as 127.1, 0x7f000001 and 2130706433.
    with suppress(OSError, ValueError):
        return IPv4Address(socket.inet_aton(hostname))
    return None


def _normalize(hostname: str) -> str:
    with suppress(ValueError):
        return str(ip_address(hostname))
    return hostname.lower().removesuffix(".")


def _parse_allowed(text: str) -> _HostAndPort:
    with suppress(ValueError):
        return str(ip_address(str(text))), None
    with suppress(ValueError):
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.netloc == text and text.isascii() and not set(text) & set("*@ "):
            return _normalize(parts.hostname), parts.port
    hint = 'Write a hostname like "mcp.internal" or "10.0.0.5:8443".'
    raise ValueError(f"allow_hosts contains {shorten(repr(text))}. {hint}")


def _parse_entry(text: str) -> list[str]:
    # The message leaves out a user's name and password.
    problem = f"network contains {shorten(text.rpartition('@')[2])!r}"
    invalid = ValueError(f'{problem}. Write a hostname, as in "api.example.com" or "*.example.org:443"')
    if not (parts := _ENTRY.fullmatch(text.strip())) or not 0 < int(parts["port"] or 1) < 2**16:
        raise invalid
    hostname = canonical_hostname(parts["hostname"])
    address = _literal_address(hostname.strip("[]"))
    # A number such as 8080 is an IPv4 address too, but never the one that was meant.
    is_misread = isinstance(address, IPv4Address) and str(address) not in text
    if address and (is_misread or address.is_unspecified or parts["wildcard"]):
        raise invalid
    if not address and (not hostname.isascii() or "[" in hostname):
        raise invalid
    if not parts["port"] and _is_loopback(hostname.strip("[]")):
        raise ValueError(f'{problem}, which needs a port, as in "{hostname}:8080"')
    ports = [int(parts["port"])] if parts["port"] else _WEB_PORTS
    return [f"{parts['wildcard'] or ''}{hostname}:{port}" for port in ports]


def _split_entry(entry: str) -> tuple[str, int]:
    hostname, _, port = entry.rpartition(":")
    return hostname.strip("[]"), int(port)
