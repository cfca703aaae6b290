"""The secret values in a server's entry.

Errors, diagnostics and logs have every value masked that may be secret. A false positive in a successful result would
corrupt data, so there only credentials are: values in a well-known token format, or whose name and shape both say so.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from skillrack.sources.config.schema import ClientCredentials, ServerEntry

SECRET_NAME = re.compile(r"key|token|secret|pass|pwd|auth|cred|cookie|session|signature|dsn|(?:^|_)pat(?:$|_)", re.I)
# A name does not always reveal a secret, so any long value counts. Masking short ones would make messages unreadable.
_MIN_UNNAMED_LENGTH = 8
_WHOLE_ASSIGNMENT = re.compile(r"([^ =]+)=(.*)", re.DOTALL)
_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.I)

# A shorter value is too likely to occur in ordinary data.
MIN_CREDENTIAL_LENGTH = 8
# From this length on, a run of only letters or only digits is not an ordinary word or number.
_MIN_UNIFORM_LENGTH = 16
_CREDENTIAL_NAME = re.compile(
    r"(?:token|secret|password|passwd|passphrase|(?:^|_)(?:pass|pwd|pat|bearer|jwt)|authorization"
    r"|(?:api|access|secret|private|license|subscription|signing|encryption|master|auth)_?key)$"
)
# These also name ordinary settings, as in SORT_KEY and AUTH=oauth2.
_AMBIGUOUS_NAME = re.compile(
    r"(?:^|_)(?:(?:api)?keys?|tokens?|secrets?|password|auth|cred(?:ential)?s?|cookie|session|sig(?:nature)?)(?:_|$)"
)
_SETTING_NAME = re.compile(
    r"(?:^|_)(?:public|publishable)_"
    r"|(?:^|_)(?:id|name|file|path|dir|folder|ur[il]|endpoint|host|address|arn|region|user|username|email|account"
    r"|tenant|domain|issuer|audience|scopes?|type|mode|method|header|prefix|var|version|fingerprint)$"
)
_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[^A-Za-z0-9]+")
KNOWN_FORMAT = re.compile(
    r"(?<![\w-])(?:gh[pousr]_|github_pat_|glpat-|sk-|[sr]k_(?:live|test)_|xox[abprs]-|AKIA|AIza|hf_|ntn_|eyJ)[\w.-]{16,}"
)
# The address of a webhook ends in its only credential.
_WEBHOOK_TOKEN = re.compile(r"(?:://hooks\.[\w.-]++|/webhooks?)/(?:[\w-]++/){0,5}+([\w-]{16,})")
_PRIVATE_KEY = re.compile(r"PRIVATE KEY-----([^-]+)-----END")
_RANDOM_RUN = re.compile(r"[A-Za-z0-9+/]{16,}|[0-9a-fA-F-]{32,}")
_LOCATION = re.compile(r"^(?:~?/|\.\.?[/\\]|[A-Za-z]:[/\\]|\w+://)|\.(?:json|pem|key|txt|ya?ml|toml|env|p12|pickle)$")
_BASE64 = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)[A-Za-z0-9+/=]{40,}")
_PLACEHOLDER = re.compile(r"\$\{|^<.*>$|^(?:not|no)[-_ ](?:needed|required|used|set|key)", re.I)
_AUTH_SCHEME = re.compile(r"^(?:Bearer|Basic|Token|Bot|ApiKey) +", re.I)
_BEARER = re.compile(r"\bBearer +([\w.~+/=-]+)")
_URL_USER = re.compile(r"://([^\s:/@]*+)(?::([^\s/@]*+))?@")
# NAME=value in a flag, query, cookie or connection string, and "name": "value" in JSON or a header.
# Matches overlap, as in --env=TOKEN=value, so a value ends after a few equals signs to keep the cost linear.
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?=([\w-]++)(?:=|["']?: |":)\s*+["']?((?:Basic |Token )?(?:[^\s"'&;=]*+=?){1,4}+))"""
)


def secrets(entry: ServerEntry, variables: Mapping[str, str]) -> Iterator[str]:
    """Yield the possible secrets of a resolved entry, given the variables that were expanded in it."""
    for secret in _values(entry, variables):
        yield secret
        if "\n" in secret:
            yield from (line for line in secret.splitlines() if len(line) >= _MIN_UNNAMED_LENGTH)


def _values(entry: ServerEntry, variables: Mapping[str, str]) -> Iterator[str]:
    for name, value in (*entry.env.items(), *variables.items()):
        is_path = os.path.isabs(value) and os.path.exists(value.split(os.pathsep)[0])
        if not is_path and (SECRET_NAME.search(name) or len(value) >= _MIN_UNNAMED_LENGTH):
            yield value
    for name, value in entry.headers.items():
        if name.lower() not in ("accept", "content-type", "user-agent"):
            yield from (value, value.rpartition(" ")[2])
    if isinstance(entry.auth, ClientCredentials):
        yield from filter(None, (entry.auth.client_secret, entry.auth.private_key))
    if entry.client_certificate and entry.client_certificate.passphrase:
        yield entry.client_certificate.passphrase
    # One string may contain an entire command line, for a shell or by mistake.
    words = [word.strip("\"'") for text in (entry.command or "", *entry.args) for word in text.split()]
    named = [*flags(entry.args), *flags(words)]
    for text in (entry.command or "", entry.url or "", *entry.args, *entry.env.values()):
        named += embedded_values(text)
    # A secret may contain the characters at which `embedded_values` ends a value, so the rest of the word counts too.
    named += [(match[1], match[2]) for each in (*entry.args, *words) if (match := _WHOLE_ASSIGNMENT.match(each))]
    named += [("token", word) for previous, word in pairwise(words) if previous == "Bearer"]
    yield from (value.strip("\"'") for name, value in named if SECRET_NAME.search(name))
    for url in filter(_URL.match, (entry.url or "", *words, *entry.env.values())):
        yield from _url_secrets(url)


def _url_secrets(url: str) -> Iterator[str]:
    try:
        parts = urlsplit(url)
    except ValueError:
        yield url
        return
    if password := parts.password or parts.username:
        yield from (password, unquote(password))
    query = parse_qsl(parts.query)
    yield from (value for name, value in query if SECRET_NAME.search(name) or len(value) >= 2 * _MIN_UNNAMED_LENGTH)


def credentials(entry: ServerEntry, variables: Mapping[str, str]) -> set[str]:
    """Return the credentials of a resolved entry, given the variables that were expanded in it."""
    client = {key: getattr(entry.auth, key, None) for key in ("client_secret", "private_key")}
    texts = (entry.command, entry.url, list(entry.args), *entry.user_headers.values())
    return credentials_in([entry.env, entry.headers, variables, client, *texts])


def credentials_in(data: Any) -> set[str]:
    """Return the credentials in plain data: variables by name, or entries as they are written, valid or not."""
    named: list[tuple[str, str]] = []
    waiting: list[tuple[str, Any]] = [("", data)]
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, str):
            named.append((name, value))
        elif isinstance(value, Mapping):
            waiting += [(str(key), item) for key, item in value.items()]
        elif isinstance(value, list):
            named += flags([item for item in value if isinstance(item, str)])
            waiting += [("", item) for item in value]
    found: set[str] = set()
    for text in [value for _, value in named]:
        named += embedded_values(text)
        found.update(filter(_looks_random, _WEBHOOK_TOKEN.findall(text) + KNOWN_FORMAT.findall(text)))
        for body in _PRIVATE_KEY.findall(text):
            found.update(line for line in body.replace("\\n", "\n").split() if len(line) >= _MIN_UNIFORM_LENGTH)
    values = [(_snake_case(name), _AUTH_SCHEME.sub("", value.strip())) for name, value in named]
    # In development setups the password is often also the user or database name, which results are full of.
    settings = {value for name, value in values if _is_setting(name) and not _looks_random(value)}
    return found | {value for name, value in values if _is_credential(name, value) and value not in settings}


def flags(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each flag of a command line with the word after it."""
    for flag, value in pairwise(words):
        if flag.startswith("-") and "=" not in flag and not value.startswith("-"):
            yield flag, value.strip("\"'")


def embedded_values(text: str) -> Iterator[tuple[str, str]]:
    """Yield the named values inside a command line, URL, connection string or JSON text."""
    yield from flags(text.split())
    for name, value in _ASSIGNMENT.findall(text):
        yield name, value
        yield name, unquote(value)
    for token in _BEARER.findall(text):
        yield "token", token
    for user, password in _URL_USER.findall(text):
        yield "user" if password else "key", user
        yield "password", password
        yield "password", unquote(password)


def _snake_case(name: str) -> str:
    return _WORD_BOUNDARY.sub("_", name).strip("_").lower()


def _is_setting(name: str) -> bool:
    return bool(_SETTING_NAME.search(name)) or name.endswith(("db", "database"))


def _is_credential(name: str, value: str) -> bool:
    if len(value) < MIN_CREDENTIAL_LENGTH or _is_setting(name) or _PLACEHOLDER.search(value):
        return False
    # A base64 key may start with a slash.
    if _LOCATION.search(value) and not _BASE64.fullmatch(value):
        return False
    if _CREDENTIAL_NAME.search(name):
        return len(value) >= _MIN_UNIFORM_LENGTH or not (value.isalpha() or value.isdigit())
    return bool(_AMBIGUOUS_NAME.search(name)) and _looks_random(value)


def _looks_random(value: str) -> bool:
    return any(re.search(r"\d", run) and re.search("[A-Za-z]", run) for run in _RANDOM_RUN.findall(value))
