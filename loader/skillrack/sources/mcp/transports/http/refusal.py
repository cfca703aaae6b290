"""A response with which a server refuses a request: its status, its reason, and the error that it becomes."""

import html
import re
import time
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from http.client import responses as STATUS_PHRASES
from math import ceil
from typing import Any

import aiohttp
from yarl import URL

from skillrack.sources.mcp.protocol.errors import INVALID_PARAMS, RpcError
from skillrack.sources.mcp.transport_base import ConnectionLostError
from skillrack.sources.mcp.transports.http.network import read_start
from skillrack.sources.mcp.transports.http.proxies import proxy_hint
from skillrack.support import limits
from skillrack.support.errors import ToolError
from skillrack.support.jsondata import LENIENT_DECODER, JsonObject
from skillrack.support.text import Masker, printable, shorten

# A mistaken header must not take a server out of service for days.
MAX_RETRY_AFTER_SECONDS = 3600
_MAX_BODY_BYTES = 64 * limits.KIB
_MAX_REASON_LENGTH = 1000
_MIN_KEY_LENGTH = 8
# A server that has lost a session should answer 404. Those built on the TypeScript SDK mostly answer 400 with this.
_UNKNOWN_SESSION = re.compile(r"session[ _-]?id|server not initialized", re.IGNORECASE)
_TITLE = re.compile(r"<title>([^<]*+)<", re.IGNORECASE)
_CHALLENGE_DESCRIPTION = re.compile(r'error_description="((?:[^"\\]|\\.)*+)"')


@dataclass(frozen=True)
class Refusal:
    """A response whose status is not 2xx, or that is not the event stream which we asked for."""

    url: URL
    status: int
    challenge: str
    """The WWW-Authenticate header."""
    retry_after: int | None
    """The seconds to wait before the next request."""
    text: str
    """The start of the body."""
    data: Any
    """The body as JSON, or None."""
    masker: Masker

    @classmethod
    async def read(cls, response: aiohttp.ClientResponse, masker: Masker) -> "Refusal":
        """Read the start of the body, and release the response."""
        try:
            body = await read_start(response, _MAX_BODY_BYTES)
        except ConnectionLostError:
            body = b""
        text = body.decode(errors="replace")
        wait = _parse_retry_after(response.headers.get("Retry-After", "")) if response.status in (429, 503) else None
        challenge = ", ".join(response.headers.getall("WWW-Authenticate", ()))
        return cls(response.url, response.status, challenge, wait, text, _parse_json(text), masker)

    @property
    def reason(self) -> str:
        """The server's own explanation as `quoted` returns it, or an empty string if it adds nothing to the status."""
        described = _CHALLENGE_DESCRIPTION.search(self.challenge)
        reason = described[1] if described else reason_in(self.text)
        if reason.strip().removeprefix(f"{self.status} ").lower() == STATUS_PHRASES.get(self.status, "").lower():
            return ""
        return quoted(reason, self.masker, self.url)

    @property
    def is_unknown_session(self) -> bool:
        """For a request that named a session: whether the server says that it has no such session."""
        if self.status == 400:
            return bool(_UNKNOWN_SESSION.search(self.text)) and not self.is_error_of_the_call
        return self.status == 404

    @property
    def is_error_of_the_call(self) -> bool:
        """Some servers give a tool's own error a matching status. That call may have run, and must not be resent."""
        match self.data:
            case {"jsonrpc": "2.0", "id": int(), "error": dict(error)}:
                is_about_the_session = "session" in self.text.lower() or _UNKNOWN_SESSION.search(self.text)
                return error.get("code") == INVALID_PARAMS or not is_about_the_session
        return False

    def error(self) -> ToolError | RpcError | ConnectionLostError:
        """The error for the request that was refused."""
        if self.status not in (403, 429) and self.retry_after is None:
            match self.data:
                case {"jsonrpc": "2.0", "error": dict(error)}:
                    return RpcError.from_json(error)
            # A proxy answers 5xx both for a server that is down and for one that failed during the call.
            if self.status >= 500:
                return ConnectionLostError(f"it answered {self._summary()}", self._hint())
        return self.tool_error("The server answered", self.retry_after)

    def tool_error(self, opening: str, retry_after: int | None) -> ToolError:
        """An error whose message is `opening`, the status and the server's reason."""
        message = f"{opening} {self._summary()}."
        details: JsonObject = {"status": self.status}
        if retry_after is not None:
            details["retry_after"] = retry_after
            return ToolError("unavailable", message, details, f"Try again in {retry_after} s.")
        code = "denied" if self.status == 403 else "unavailable"
        hint = "Try again later." if self.status == 429 else None
        return ToolError(code, message, details, hint, developer_hint=None if hint else self._hint())

    def _summary(self) -> str:
        return f"HTTP {self.status} {STATUS_PHRASES.get(self.status, '')}".strip() + self.reason

    def _hint(self) -> str | None:
        # A proxy can answer in the server's place only where the request is not encrypted.
        if self.url.scheme == "http":
            if hint := proxy_hint(self.url):
                return hint
        elif "certificate" in self.reason.lower():
            return 'Check its "client_certificate".'
        return "Check what its credentials permit." if self.status == 403 else None


def reason_in(body: str) -> str:
    """Return the message in an error's JSON, the title of an error page, or else the whole text."""
    match _parse_json(body):
        case (
            {"error": {"message": str(reason)}}
            | {"error_description": str(reason)}
            | {"errorSummary": str(reason)}
            | {"message": str(reason)}
            | {"detail": str(reason)}
            | {"error": str(reason)}
        ):
            return reason
    if body.lstrip().startswith("<"):
        return html.unescape(title[1]) if (title := _TITLE.search(body)) else ""
    return "" if "\0" in body or body.strip() in ("{}", "null") else body


def quoted(reason: str, masker: Masker, url: URL) -> str:
    """Return a colon and a server's `reason` as one printable line, to end a sentence with. No reason gives ""."""
    # An error often repeats the server's `url`, and any long part of that may be a key.
    parts = [*url.parts, *url.query.keys(), *url.query.values()]
    masker = masker.plus(part for part in parts if len(part) >= _MIN_KEY_LENGTH)
    # Masking comes first, since it would miss a secret that has been cut or escaped.
    words = shorten(masker.text(reason).strip(), _MAX_REASON_LENGTH).split()
    return f": {shorten(printable(' '.join(words)), _MAX_REASON_LENGTH).removesuffix('.')}" if words else ""


def _parse_json(text: str) -> Any:
    try:
        return LENIENT_DECODER.decode(text)
    except (ValueError, RecursionError):
        return None


def _parse_retry_after(value: str) -> int | None:
    """Return the seconds to wait. The header holds a number of seconds or a date."""
    try:
        date = parsedate_tz(value)
        seconds = mktime_tz(date) - time.time() if date else float(value)
        return ceil(min(max(seconds, 0), MAX_RETRY_AFTER_SECONDS))
    except (ValueError, OverflowError):
        return None
