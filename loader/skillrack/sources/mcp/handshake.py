"""Finding out which era of the protocol a server speaks, and what it offers."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from skillrack.sources.mcp.protocol import errors, versions
from skillrack.sources.mcp.protocol.errors import RpcError
from skillrack.sources.mcp.protocol.versions import HANDSHAKE_VERSIONS, MODERN_VERSION, SKILLS_EXTENSION
from skillrack.sources.mcp.transport_base import (
    ConnectionLostError,
    NotSentError,
    Transport,
    asks_to_wait,
    refuses_credentials,
)
from skillrack.support.errors import DiagnosticError, ToolError
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import shorten
from skillrack.support.version import __version__

_CLIENT_INFO = {"name": "skillrack", "version": __version__}
_CAPABILITIES: JsonObject = {"elicitation": {"form": {}, "url": {}}}
ENVELOPE = versions.envelope(_CLIENT_INFO, _CAPABILITIES | {"extensions": {"io.modelcontextprotocol/tasks": {}}})

_INPUT_POLL_SECONDS = 0.05


class LateDiscoveryError(ConnectionLostError):
    """A server of both eras answered the probe after it was sent `initialize`, which ties it to the older era."""


@dataclass(frozen=True)
class ServerInfo:
    """What a server said of itself in `initialize` or `server/discover`."""

    protocol_version: str
    result: JsonObject
    """The result of that request, with the "capabilities" and the "instructions"."""
    modern: bool
    """Whether requests carry the envelope. An older server may echo any version in `initialize`."""

    def declares(self, feature: str, flag: str | None = None) -> bool:
        """Whether it has a capability, or "skills" for that extension, and within it `flag` is true."""
        declared = self.result.get("capabilities")
        for key in ("extensions", SKILLS_EXTENSION) if feature == "skills" else (feature,):
            declared = declared.get(key) if isinstance(declared, dict) else None
        return isinstance(declared, dict) and (flag is None or declared.get(flag) is True)


@dataclass
class Handshake:
    """One attempt to agree on a protocol version. The modern era is preferred.

    For a local server, `has_read_input` says whether it has read all that was sent to it.
    """

    _transport: Transport
    _has_read_input: Callable[[], bool] | None
    _access_error: ToolError | None = None

    async def run(self, probe_seconds: float | None) -> ServerInfo:
        """Probe with `server/discover`, unless `probe_seconds` is None, and fall back to `initialize`.

        Some older servers ignore a method that they do not know, so the fallback starts after `probe_seconds`.

        Raises:
            DiagnosticError: There is no version in common.
            RpcError, ToolError, ConnectionLostError: As `Transport.request` does.
        """
        if probe_seconds is None:
            return await self._initialize_or_discover()
        probe = asyncio.ensure_future(self._discover())
        try:
            # The probe's time begins once the server has read it, so a slow start does not count.
            while self._has_read_input:
                await asyncio.wait([probe], timeout=_INPUT_POLL_SECONDS)
                if probe.done() or self._has_read_input():
                    break
            await asyncio.wait([probe], timeout=probe_seconds)
            if probe.done():
                return probe.result() or await self._initialize_or_discover()
            info = await self._initialize_or_discover()
            if info.modern or not probe.done() or probe.exception():
                return info
            if probe.result() and self._has_read_input:
                raise LateDiscoveryError("it answered server/discover late")
            return probe.result() or info
        finally:
            probe.cancel()

    async def _discover(self, *, retry: bool = True) -> ServerInfo | None:
        """Returns None for a server that needs `initialize`."""
        try:
            result = await self._transport.request("server/discover", {"_meta": ENVELOPE})
        except RpcError as error:
            if error.code in (errors.HEADER_MISMATCH, errors.MISSING_CLIENT_CAPABILITY):
                raise
            if error.code == errors.UNSUPPORTED_VERSION:
                supported = error.data.get("supported") if isinstance(error.data, dict) else None
                if retry and isinstance(supported, list) and MODERN_VERSION in supported:
                    return await self._discover(retry=False)
                _require_handshake_version(supported)
            return None
        except ToolError as error:
            if asks_to_wait(error):
                raise
            # Some older servers refuse only this method, so `initialize` is still worth a try.
            # A failed OAuth flow has a reason, and no status.
            if refuses_credentials(error) or "reason" in error.details:
                self._access_error = error
            return None
        except ConnectionLostError as error:
            # Over HTTP an older server may fail this one request in any way, and still be there.
            if isinstance(error, NotSentError) or self._transport.closed.done():
                raise
            return None
        supported = result.get("supportedVersions")
        if not isinstance(supported, list):
            return None
        if MODERN_VERSION in supported:
            return ServerInfo(MODERN_VERSION, result, modern=True)
        _require_handshake_version(supported)
        return None

    async def _initialize_or_discover(self) -> ServerInfo:
        params = {"protocolVersion": HANDSHAKE_VERSIONS[-1], "capabilities": _CAPABILITIES, "clientInfo": _CLIENT_INFO}
        try:
            result = await self._transport.request("initialize", params)
        except (RpcError, ToolError) as error:
            if self._access_error:
                raise self._access_error from None
            # The probe may have been skipped or lost, and the server may speak only the modern era.
            if isinstance(error, RpcError) and (info := await self._discover()):
                return info
            raise
        version = result.get("protocolVersion")
        # Any version is accepted: tools work alike in all of them, and early servers name one from before the first.
        if not isinstance(version, str):
            raise DiagnosticError("server_start_failed", "its response to initialize names no protocol version.")
        return ServerInfo(shorten(version), result, modern=False)


def _require_handshake_version(supported: Any) -> None:
    named = supported if isinstance(supported, list) else []
    if not any(version in named for version in HANDSHAKE_VERSIONS):
        theirs = shorten(", ".join(map(str, named))) or "none"
        message = f"it does not support protocol version {MODERN_VERSION} or an earlier one (it names {theirs})."
        raise DiagnosticError("server_start_failed", message, "Upgrade skillrack, or use an older server.")
