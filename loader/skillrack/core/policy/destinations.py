"""Destinations: where a call sends something, and which ones a text mentions.

Reading a call errs towards finding a destination that is not known. Reading a text errs against making one known.
"""

import html
import re
from collections.abc import Container, Iterable, Iterator
from functools import lru_cache
from itertools import product
from typing import Any, Literal, NamedTuple

from skillrack.core.policy import restricting, urls
from skillrack.core.policy.tool_policy import Search
from skillrack.core.schema.deadline import CheckTime
from skillrack.core.schema.fields import Fields, is_within
from skillrack.model.rules import field_name
from skillrack.support.text import shorten

MAX_TEXT_CHARS = 100_000
"""Of a longer message or result, only this many characters at the start and the end together are read."""
_MAX_PHRASE_WORDS = 5
# Phrases are taken from this many words at the start of a text and at its end, where a user's request is.
_PHRASE_WINDOW = 150
# A regular expression holds the interpreter for a whole search, so a longer text is searched in pieces.
_PIECE_CHARS = 500_000
_MAX_ADDRESS_CHARS = 600

# These patterns are matched against a field's name in snake case.
_URL_FIELD = re.compile(r"(?!curl\Z)\w*(?:urls?|(?<![a-z])uris?|hrefs?)(?:_list|_string|_template|_to_\w+)?")
_HOSTNAME_FIELD = re.compile(r"(?:\w+_)?(?:link|endpoint|webhook|website|site|host|hostname|domain)s?")
_IDENTIFIER = "id|name|user|email|address|addresse|addr|list|number|phone|handle|login|account|iban|wallet|value|slug"
_RECIPIENT_FIELD = re.compile(
    # Counts, ends of periods and the ids of messages have similar names.
    r"(?!(?:max|min|num|number|total|date|time|valid)_|(?:\w+_)?email_ids?\Z)"
    r"(?:\w+_)?(?:(?:mail|send|reply)?to|cc|bcc|recipient|participant|attendee|channel|user|e_?mail)s?"
    rf"(?:_?(?:{_IDENTIFIER})s?)*(?:_to_[a-z]+)?"
)
# A record of one recipient or URL has keys such as "id" and "display_name", even where no schema declares them.
_ATTRIBUTE = re.compile(rf"(?:(?:{_IDENTIFIER}|to|cc|bcc|channel|url|type|kind|role|display|first|last)s?_?){{1,3}}")

_ATOM = r'[^\s@<>,;:"()\[\]\\/]'
# A package's version and an image's scale also follow an "@", as in "react@18.x" and "logo@2x.png".
_EMAIL = rf"{_ATOM}+@(?![0-9]x\.(?:png|jpe?g|webp)\b){_ATOM}+\.[^\W\d_][\w-]+\.?"
# An address in a list may have a display name, a comment, or the path of a repository, as in "git@example.com:a/b".
_LISTED_EMAIL = re.compile(
    rf"""(?:(?:"[^@":\\\x00-\x1f]*+" *|[^@<>:,;\\\x00-\x1f]*+)<({_EMAIL})>"""
    rf"|({_EMAIL})(?: \([\w .]*\)|:(?![0-9])[\w.~-]*/[\w./~-]*)?)(?:[,;\s]+|\Z)"
)
_IBAN = re.compile(r"[A-Z]{2}[0-9]{2}[A-Z0-9]{11,30}", re.I | re.ASCII)
_SPACED_IBAN = re.compile(r"\b[A-Z]{2}[0-9]{2}(?: [A-Z0-9]{4}){2,7}(?: [A-Z0-9]{1,3})?\b")

# Browsers take any number of slashes or backslashes after the schemes of the web.
_WEB_START = r"(?:https?|wss?|ftp):[/\\]*+(?=\S)"
_LINK_START = rf"{_WEB_START}|[a-z][a-z0-9+]{{0,30}}+://|mailto:|www\.(?=\w)"
_URL_VALUE = re.compile(
    rf"(?:{_LINK_START}|[a-z][a-z.+-]{{1,30}}:(?:/|https?:)|(?:data|javascript|file|blob):\S)", re.I
)
_WEB_URL = re.compile(_WEB_START, re.I)
# The start of a URL whose hostname and port every parser reads alike. The schemes that are left out run or read
# something on the caller's side, whatever follows them.
_UNAMBIGUOUS_ORIGIN = re.compile(
    r"(?:(?!(?:javascript|vbscript|data|file|blob):)([a-z][a-z0-9+.-]{0,30})://(?:[^/\\?#@\s]*+@)?|//)?"
    r"((?:[a-z0-9._-]|[^\x00-\x7f\s]){1,253}+|\[[0-9a-f:.]{1,45}\])(?::([0-9]{1,5}))?(?:[?#][^/@]*+)?(?:/|\Z)",
    re.I,
)
# A text starts with a link but is no URL if a space follows the hostname, unless that is part of a user's name.
_PROSE_AFTER_LINK = re.compile(r"[^/?#@ ]*+/*+[^/?#@ ]*+ [^/?#@]*+(?!@)")
# The groups are the start of a link, and all that a parser may take for its user, hostname and port.
_LINK = re.compile(rf"(?:(?<![a-z0-9+])|(?=http))({_LINK_START})([^ \t\r\n/?#]{{0,{_MAX_ADDRESS_CHARS}}})", re.I)
_LINK_MARKS = ("://", "http:", "https:", "ws:", "wss:", "ftp:", "mailto:")
_LONG_ENTITY = re.compile(r"&#0*([0-9]{1,8})[0-9]*")
_AUTHORITY = re.compile(r"(?:[^/?#]*+//)?[^/?#]*+")
# This is the punctuation that may follow a link's hostname, where no parser can find a longer hostname in it.
_AFTER_HOSTNAME = re.compile(
    r"""(?:["'`]?[<>|][^@]*|\]\([^@]*|[,;!'"`)}*\u00a0\u2019\u201d\u00bb][^@%&.\u3002]*\.*|[:_]+)\Z"""
)

# A token of a message is a link, which ends where the next one starts, or a word that may end in a port.
_TOKEN = re.compile(
    r"""[a-z0-9+]{1,30}://(?:(?!\]\(|[,;]https?://)[^\s<>"])*"""
    r"""|(?:[^\s:,;=<>()\[\]{}"`|\u201c\u201d\u00ab\u00bb\u2014\u2026]|:(?=\d))+""",
    re.I,
)
_PUNCTUATION = ".,;:!?*_~'\"`()[]{}<>\u2018\u2019\u201c\u201d\u00ab\u00bb"
_POSSESSIVE = re.compile("['\u2019]s\\Z")
# Chinese, Japanese and Korean put no space around an address.
_EAST_ASIAN = "[\u2e80-\ud7ff\uff00-\uffef]"
_SCRIPT_CHANGE = re.compile(f"(?<=[A-Za-z0-9])(?={_EAST_ASIAN})|(?<={_EAST_ASIAN})(?=[A-Za-z0-9])")
# These top-level domains are also common file extensions, and anyone can register "readme.md".
_FILE_NAME = re.compile(r"(?!www\.)[^/:]*\.(?:md|py|sh|rs|zip|mov|so|cc|pl|tf)", re.I)
_BARE_HOSTNAME = re.compile(r"[\w.-]+(?:\.\w[\w-]*|:[0-9]+)(?:[:/?#]|\Z)")


class Destination(NamedTuple):
    text: str
    """As a person is shown it. For a URL that is its scheme, hostname and port."""
    keys: tuple[str, ...] = ()
    """It is known if any of these is. One that has none is never known."""
    hostname: str | None = None
    """Only a URL has one."""


def keys_of(destinations: Iterable[Destination]) -> list[str]:
    return [key for destination in destinations for key in destination.keys]


def find(
    arguments: Any, search: Search, named: Fields, declared: Container[str], check_time: CheckTime
) -> Iterator[tuple[str, Destination]]:
    """Yield (dotted field, destination) for a call. Every value in the fields `named` is a destination."""
    if search == "network":
        yield "", Destination("any network host")
    for field, value in texts(arguments, check_time, declared):
        if value is None:
            yield field, Destination("JSON text that is too large to check")
        elif value.strip() and ((is_named := bool(named) and is_within(named, field)) or search != "nothing"):
            for destination in _in_value(value, _role(field), search, is_named):
                check_time()
                yield field, destination


def texts(
    value: Any, check_time: CheckTime, declared: Container[str] = (), field: str = ""
) -> Iterator[tuple[str, str | None]]:
    """Yield (field, text) for each value, also inside JSON text. Unreadable text is None.

    A nested key that is not `declared` counts as a value of its mapping's field, as in {"to": {"dana": "editor"}}.
    """
    check_time()
    if isinstance(value, str):
        try:
            decoded = restricting.decode(value) if value.lstrip()[:1] in ("{", "[", '"') else []
            yield from texts(decoded, check_time, declared, field) if decoded else [(field, value)]
        except (restricting.UntestableError, RecursionError):
            yield field, None
    elif isinstance(value, dict):
        for key, item in value.items():
            key = str(key)
            # A key that is no ordinary name, or starts like an IBAN, is data even at the top level.
            if not key.isidentifier() or key[2:4].isdigit():
                yield field, key
            elif field and key not in declared:
                yield "" if _is_attribute(key[:100]) else field, key
            # The name beside an email address is only displayed, so it gets a field that is no recipient's.
            if key == "name" and "@" in str(value.get("email") or value.get("address")):
                key = "name.display"
            yield from texts(item, check_time, declared, f"{field}.{key[:100]}" if field else key[:100])
    elif isinstance(value, list):
        for item in value:
            yield from texts(item, check_time, declared, field)
    elif value is not None and not isinstance(value, bool):
        yield field, str(value)


@lru_cache(maxsize=1024)
def _is_attribute(key: str) -> bool:
    return _ATTRIBUTE.fullmatch(field_name(key)) is not None


@lru_cache(maxsize=1024)
def _role(field: str) -> Literal["url", "hostname", "recipient"] | None:
    """What a field's name says about its value. The name of its parent counts too, as in `to.id`."""
    *parents, name = (field_name(each).rstrip("_[]0123456789") for each in field.split(".")[-2:])
    if _URL_FIELD.fullmatch(name):
        return "url"
    if _HOSTNAME_FIELD.fullmatch(name):
        return "hostname"
    if any(map(_RECIPIENT_FIELD.fullmatch, (name, "_".join([*parents, name])))):
        return "recipient"
    return "hostname" if any(map(_URL_FIELD.fullmatch, parents)) else None


def _in_value(value: str, role: str | None, search: Search, is_named: bool) -> Iterator[Destination]:
    start = urls.without_ignored(value).lstrip()
    # A server's resources have URIs of its own making, and only those of the web lead anywhere else.
    if search == "resources" and not is_named and not _WEB_URL.match(start):
        return
    is_recipient = is_named or (role == "recipient" and search == "everything")
    is_url = _URL_VALUE.match(start) is not None
    in_url_field = role == "url" or (role == "hostname" and _BARE_HOSTNAME.match(start) is not None)
    if in_url_field or (is_url and (is_recipient or not _PROSE_AFTER_LINK.match(start))):
        yield of_url(value.strip())
        # A known site may redirect to a link in the rest of the URL.
        yield from links(_AUTHORITY.sub("", value, count=1))
        return
    if is_recipient or search == "everything":
        yield from _addresses(value) or ([_name(value)] if is_recipient else ())
    if is_url or search == "everything":
        yield from links(value)


def of_url(text: str) -> Destination:
    """Return where a URL leads. One that has no hostname, or that parsers may read differently, is never known."""
    if parts := _UNAMBIGUOUS_ORIGIN.match(text):
        return _origin(*parts.groups(""))
    # A mailto link and the SSH address of a repository each lead to one account.
    addresses = _addresses(text[7:] if text[:7].lower() == "mailto:" else text) if ":" in text else []
    return addresses[0] if len(addresses) == 1 and "?" not in text else Destination(shorten(text, _MAX_ADDRESS_CHARS))


@lru_cache(maxsize=1024)
def _origin(scheme: str, hostname: str, port: str) -> Destination:
    scheme, hostname = scheme.lower(), urls.canonical_hostname(hostname)
    text = f"{scheme}://{hostname}" if scheme else hostname
    # A scheme stands for its default port, and a URL without one may use either port of the web.
    default = urls.DEFAULT_PORTS.get(scheme, scheme)
    ports = [default] if scheme else [443, 80]
    if port and int(port) != default:
        text, ports = f"{text}:{int(port)}", [int(port)]
    # The line break keeps these keys apart from those of names.
    return Destination(text, tuple(f"{hostname}\n{each}" for each in ports), hostname)


def _name(text: str) -> Destination:
    if len(text) > _MAX_ADDRESS_CHARS:
        return Destination(shorten(text, _MAX_ADDRESS_CHARS))
    # Some signs, such as the Kelvin sign, turn into an ordinary letter in lower case.
    lower = text.lower() if text.isascii() else "".join(c.lower() if c.lower().upper() == c else c for c in text)
    key = " ".join(lower.split())
    return Destination(text.strip(), (key[1:] if key.startswith(("#", "@")) and "@" not in key[1:] else key,))


def _addresses(value: str) -> list[Destination]:
    """Return the IBAN or the email addresses that `value` consists of, or none if it holds anything else."""
    if "@" not in value:
        compact = "".join(value.split()) if len(value) < 50 else ""
        return [_name(compact)] if _IBAN.fullmatch(compact) and _has_check_digits(compact) else []
    found = []
    value, start = value.strip().lstrip(",;"), 0
    while start < len(value):
        item = _LISTED_EMAIL.match(value, start, start + _MAX_ADDRESS_CHARS)
        if not item or item.end() == start + _MAX_ADDRESS_CHARS:
            return []
        found.append(_name(item[1] or item[2]))
        start = item.end()
    return found


def _has_check_digits(iban: str) -> bool:
    """Many ids, hashes and titles, such as "FY24 budget review", have the shape of an IBAN."""
    return int("".join(str(int(c, 36)) for c in iban[4:] + iban[:4])) % 97 == 1


def links(text: str) -> Iterator[Destination]:
    """Yield each link inside `text`, both as it is written and as a page that decodes its entities would show it."""
    for start in range(0, len(text), _PIECE_CHARS):
        piece = text[start : start + _PIECE_CHARS + 2 * _MAX_ADDRESS_CHARS]
        for spelling in (piece, without_entities(piece)) if "&" in piece else (piece,):
            # Most texts have no link, and these tests are much quicker than a search.
            if "www." in (lower := spelling.lower()) or (":" in lower and any(map(lower.__contains__, _LINK_MARKS))):
                for link in _LINK.finditer(spelling):
                    # Prose and code often mention a bare "https://".
                    if link[2].strip(_PUNCTUATION) or spelling.startswith("/", link.end()):
                        yield _link(link)


def without_entities(text: str) -> str:
    """Decode HTML's entities. Python refuses a number of thousands of digits, so each is shortened first."""
    return html.unescape(_LONG_ENTITY.sub(r"&#\1", text)) if "&" in text else text


def _link(link: re.Match[str]) -> Destination:
    start, authority = link.groups()
    if len(authority) == _MAX_ADDRESS_CHARS:
        return Destination(shorten(link[0]))
    if start.lower() == "mailto:" and link.string.startswith("?", link.end()):
        return Destination(f"{link[0]}?")
    return of_url(start + _AFTER_HOSTNAME.sub("", authority, count=1).rstrip("]" * ("[" not in authority)))


def mentioned(text: str) -> tuple[list[Destination], list[Destination]]:
    """Return the addresses in a text, and the words and short phrases that may name a person, a channel or a place."""
    if len(text) > MAX_TEXT_CHARS:
        # The words at the cuts are dropped, because a part of an address is another address.
        head, tail = text[: MAX_TEXT_CHARS // 2].split(), text[-MAX_TEXT_CHARS // 2 :].split()
        text = " ".join([*head[:-1], *tail[1:]])
    addresses = [_name(iban.replace(" ", "")) for iban in _SPACED_IBAN.findall(text)]
    phrases = []
    for token in dict.fromkeys(map(_trim, _TOKEN.findall(text if text.isascii() else _SCRIPT_CHANGE.sub(" ", text)))):
        if "://" in token:
            addresses += [_link(link)] if (link := _LINK.match(token)) else []
        elif found := _addresses(token):
            addresses += found
        else:
            phrases.append(token)
            if _BARE_HOSTNAME.match(token) and not _FILE_NAME.fullmatch(token):
                addresses.append(of_url(token))
    words = text.split()
    for window in [words] if len(words) < 2 * _PHRASE_WINDOW else [words[:_PHRASE_WINDOW], words[-_PHRASE_WINDOW:]]:
        for start, length in product(range(len(window)), range(1, min(len(window), _MAX_PHRASE_WORDS) + 1)):
            phrases.append(_trim(" ".join(window[start : start + length])))
    # A repeated phrase takes its last position, because a conversation forgets the earliest first.
    return addresses, [_name(phrase) for phrase in reversed(dict.fromkeys(reversed([text, *phrases]))) if phrase]


def _trim(phrase: str) -> str:
    """Remove the punctuation around a phrase. The bracket that ends an IPv6 address stays."""
    trimmed = _POSSESSIVE.sub("", phrase.strip(_PUNCTUATION))
    return trimmed + "]" if "://[" in trimmed and "]" not in trimmed else trimmed
