"""Secrets that stand in the config itself. A finding names the field, and never the value."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from skillrack.config.schema import ServerEntry
from skillrack.config.secrets import SECRET_NAME, secrets
from skillrack.config.spec import ServerSpec
from skillrack.types import limits
from skillrack.types.diagnostic import Diagnostic

# Masking may err towards hiding. A warning that is often wrong gets ignored, so these narrow what counts.
_ABOUT_A_SECRET = re.compile(r"(file|path|dir|url|uri|endpoint|var|vars|id|name|mode|type|method|timeout)$", re.I)
_NO_VALUE = re.compile(r"\$\{|^\$\w+$|\{(env|file):|^[<~]|^\.{0,2}/|^(?i:your)[-_ ]|^\w+://|\s")
_PASSWORD = re.compile(r"pass|pwd|secret", re.I)
_WELL_KNOWN = re.compile(
    r"\b(gh[pousr]_|github_pat_|glpat-|sk-|sk_live_|xox[abp]-|AKIA|AIza)[\w-]{16}|PRIVATE KEY-----"
)
_SHORTEST, _LONG = 6, 20


def check(spec: ServerSpec) -> Iterator[Diagnostic]:
    for field in dict.fromkeys(_fields(spec.written, ())):
        hint = "Write ${NAME} there, and put NAME=... in .env beside the config. If the file was shared, renew it."
        yield spec.diagnostic("warning", "server_secret_in_file", f': "{field}" seems to hold a secret.', hint)


def _fields(value: Any, path: tuple[str, ...]) -> Iterator[str]:
    """The entry is walked as written, so that every host's spelling of it is covered."""
    if isinstance(value, Mapping):
        for key, item in value.items() if len(path) < limits.DATA_DEPTH else ():
            yield from _fields(item, (*path, key))
    elif path and _holds_one(path[-1], value):
        yield ".".join(path)


def _holds_one(key: str, value: Any) -> bool:
    texts = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
    if any(map(_WELL_KNOWN.search, texts)):
        return True
    if isinstance(value, str) and SECRET_NAME.search(key) and not _ABOUT_A_SECRET.search(key):
        credential = re.sub(r"^(Bearer|Basic|Token) +", "", value, flags=re.I)
        if _is_literal(credential) and (_PASSWORD.search(key) or _looks_random(credential)):
            return True
    # Flags such as --api-key, and what an address holds. A whole command line may stand in one text, as after `sh -c`.
    words = [word.strip("\"'") for text in texts for word in text.split()]
    inside = secrets(ServerEntry.model_construct(args=(*texts, "", *words), env={}, headers={}), {})
    whole = " ".join(texts)
    return any(_is_literal(each) and each in whole and (_looks_random(each) or f":{each}@" in whole) for each in inside)


def _is_literal(text: str) -> bool:
    return len(text) >= _SHORTEST and not _NO_VALUE.search(text) and not os.path.exists(text)


def _looks_random(text: str) -> bool:
    return not text.isdigit() and (len(text) >= _LONG or any(map(str.isdigit, text)))
