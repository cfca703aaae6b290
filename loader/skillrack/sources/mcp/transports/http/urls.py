"""The URLs that we request, and the rule for when a server may send us to another one."""

from urllib.parse import quote, urljoin, urlsplit

from yarl import URL

_URL_PUNCTUATION = "%/:?@!$&'()*+,;=[]"


def parse(text: str, base: URL | None = None) -> URL:
    """Return an absolute URL without user name, password and fragment.

    Percent-escapes stay as they are written, since a signature may cover them.

    Raises:
        ValueError: `text` is not a valid URL.
    """
    text = urljoin(str(base), text) if base else text
    parts = urlsplit(text)
    target = f"{parts.path or '/'}?{parts.query}" if parts.query else parts.path or "/"
    return URL(f"{URL(text).origin()}{quote(target, safe=_URL_PUNCTUATION)}", encoded=True)


def is_same_origin(url: URL, other: URL) -> bool:
    """Whether `other` may get the headers meant for `url`. An upgrade to https on the default ports counts."""
    is_upgrade = (url.scheme, url.port, other.scheme, other.port) == ("http", 80, "https", 443)
    return url.raw_host == other.raw_host and (is_upgrade or (url.scheme, url.port) == (other.scheme, other.port))
