"""One server entry, from any host's keys to ours. Restrictions are always kept; blanket permissions never are."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from skillrack.config.document import repeated
from skillrack.config.schema import ServerEntry
from skillrack.types.diagnostic import DiagnosticError
from skillrack.types.policy import is_exact
from skillrack.types.text import did_you_mean, is_typo

Warn = Callable[[str, str, str | None], None]
"""Takes a code, a message and a hint."""

_SYNONYMS = {
    "type": "transport",
    "transportType": "transport",
    "serverUrl": "url",
    "httpUrl": "url",
    "baseUrl": "url",
    "environment": "env",
    "envFile": "env_file",
    "http_headers": "headers",
    "startup_timeout_sec": "startup_timeout_seconds",
    "tool_timeout_sec": "timeout_seconds",
}
_TRANSPORTS = {
    "stdio": "stdio",
    "local": "stdio",
    "http": "http",
    "streamablehttp": "http",
    "sse": "sse",
    "remote": None,
}
_ALLOW = ("includeTools", "enabled_tools", "tools")
_DENY = ("excludeTools", "disabledTools", "disabled_tools")
_APPROVE = ("auto_approve", "autoApprove", "alwaysAllow")
_OTHERS = (
    "enabled",
    "timeout",
    "trust",
    "headersHelper",
    "env_vars",
    "env_http_headers",
    "bearer_token_env_var",
    "oauth",
    "oauth_resource",
    "startup_timeout_ms",
    "default_tools_approval_mode",
)
# Only the other host's own screens use these.
_IGNORED = (
    "source",
    "settings",
    "gallery",
    "version",
    "dev",
    "icon",
    "watchPaths",
    "keep_alive",
    "required",
    "$schema",
)
_KNOWN = (*ServerEntry.model_fields, *_SYNONYMS, *_ALLOW, *_DENY, *_APPROVE, *_OTHERS)
# Each is a restriction that cannot be kept here, so ignoring it would let through what it was meant to stop.
_UNKEPT = (
    "policy",
    "allow",
    "deny",
    "ask",
    "read_only",
    "hidden_arguments",
    "fixed_arguments",
    "include_tags",
    "exclude_tags",
)
_RESTRICTIONS = ("sandbox", "tool_filter", "disabled", "annotations", "user_headers", *_ALLOW, *_DENY, *_UNKEPT)
_CLINE_KEYS = ("autoApprove", "alwaysAllow", "transportType", "watchPaths")


def is_disabled(raw: Any) -> bool:
    return isinstance(raw, Mapping) and (
        raw.get("disabled") in (True, "true") or raw.get("enabled") in (False, "false")
    )


def translate(raw: Any, container: str, warn: Warn) -> dict[str, Any]:
    if not isinstance(raw, Mapping):
        raise _invalid("its entry is not an object.", 'Write {"command": "..."} or {"url": "..."}.')
    for key in repeated(raw):
        raise _invalid(f'the key "{key}" stands twice.', "Keep one.")
    given = {key: value for key, value in raw.items() if value is not None and value != ""}
    entry: dict[str, Any] = {}
    for key, value in given.items():
        if key in _UNKEPT:
            raise _invalid(
                f'"{key}" has no effect in a server\'s entry.', 'Use "tool_filter", or a top-level "policy".'
            )
        if (own := _SYNONYMS.get(key, key)) in ServerEntry.model_fields:
            entry[own] = value
        elif key not in _KNOWN and key not in _IGNORED and not str(key).startswith(("_", "//")):
            _unknown(str(key), warn)
    if given.get("enabled", True) not in (True, "true"):
        raise _invalid('"enabled" is neither true nor false.', "Use true or false.")
    if "headersHelper" in given:
        warn(
            "config_not_honoured", '"headersHelper" is not run.', 'Put the header under "headers", with a ${VARIABLE}.'
        )
    if given.get("source") == "extension":
        raise _invalid("one of Zed's extensions supplies it.", 'Give its "command" and "args" instead.')
    if given.get("oauth") or given.get("oauth_resource"):
        entry.setdefault("auth", "oauth")
    if isinstance(given.get("startup_timeout_ms"), int) and given["startup_timeout_ms"] < 10**9:
        entry.setdefault("startup_timeout_seconds", given["startup_timeout_ms"] / 1000)
    _command(entry)
    _transport(entry, given)
    _environment(entry, given)
    _filters(entry, given)
    _approvals(entry, given, warn)
    if "timeout" in given:
        entry.setdefault("timeout_seconds", _timeout(given, container, warn))
    return entry


def _unknown(key: str, warn: Warn) -> None:
    message, hint = f'the key "{key}" is not known.', did_you_mean(key, _KNOWN) or "Remove it."
    # Starting without a restriction that was only misspelt would let through what it was meant to stop.
    if is_typo(key, _RESTRICTIONS):
        raise _invalid(message, hint)
    warn("config_unknown_key", message, hint)


def _invalid(message: str, hint: str) -> DiagnosticError:
    return DiagnosticError("server_invalid", message, hint)


def _list(given: Mapping[str, Any], key: str) -> list[str]:
    value = given.get(key, [])
    items = [value] if isinstance(value, str) else value
    if isinstance(items, list):
        items = [item.get("name") if isinstance(item, Mapping) else item for item in items]
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise _invalid(f'"{key}" is not a list of names.', f'Write "{key}": ["name"].')
    return list(items)


def _mapping(given: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = given.get(key, {})
    if not isinstance(value, Mapping):
        raise _invalid(f'"{key}" is not an object.', f'Write "{key}": {{"NAME": "value"}}.')
    return dict(value)


def _command(entry: dict[str, Any]) -> None:
    command = entry.get("command")
    if isinstance(command, Mapping):  # Zed's older form.
        entry.update({key: command[key] for key in ("args", "env") if command.get(key)}, command=command.get("path"))
    elif isinstance(command, list) and command and isinstance(entry.get("args", []), list):
        entry.update(command=command[0], args=[*command[1:], *entry.get("args", [])])
    if isinstance(entry.get("args"), str):
        raise _invalid('"args" is one text.', 'Give each argument by itself: "args": ["first", "second"].')
    if isinstance(entry.get("args"), list):
        entry["args"] = [_text(argument) for argument in entry["args"]]


def _text(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else value


def _transport(entry: dict[str, Any], given: Mapping[str, Any]) -> None:
    stated = entry.pop("transport", "http" if "httpUrl" in given else None)
    if "httpUrl" in given:
        entry["url"] = given["httpUrl"]
    if stated is None:
        transport = "stdio" if "command" in entry or "url" not in entry else None
    elif (spelt := re.sub("[-_ ]", "", str(stated).lower())) in _TRANSPORTS:
        transport = _TRANSPORTS[spelt]
    else:
        raise _invalid(f'the transport "{stated}" is not supported.', "Use stdio, http or sse.")
    needed, unused = ("command", "url") if transport == "stdio" else ("url", "command")
    if not entry.get(needed):
        what = '"command" or "url"' if stated is None else f'"{needed}"'
        raise _invalid(f"it has no {what}.", 'Give the program to run as "command", or the address as "url".')
    if transport != "stdio" and "sandbox" in entry:
        raise _invalid("a remote server cannot run in a sandbox.", 'Remove "sandbox".')
    if transport == "stdio" and entry.get("user_headers"):
        raise _invalid('"user_headers" needs a remote server.', 'Remove it, or give a "url".')
    entry.pop(unused, None)
    entry["transport"] = transport


def _environment(entry: dict[str, Any], given: Mapping[str, Any]) -> None:
    entry["env"] = {name: _text(value) for name, value in _mapping(entry, "env").items() if value is not None}
    headers = {name: _text(value) for name, value in _mapping(entry, "headers").items() if value is not None}
    headers |= {name: f"${{{variable}}}" for name, variable in _mapping(given, "env_http_headers").items()}
    if variable := given.get("bearer_token_env_var"):
        headers["Authorization"] = f"Bearer ${{{variable}}}"
    if isinstance(entry.get("auth"), str) and entry["auth"].lower() != "oauth":
        headers["Authorization"] = f"Bearer {entry.pop('auth').removeprefix('Bearer ')}"
    elif isinstance(entry.get("auth"), str):
        entry["auth"] = "oauth"
    entry["headers"] = headers


def forwarded_variables(raw: Mapping[str, Any]) -> list[str]:
    """Codex names variables to pass on where they are set."""
    return _list(raw, "env_vars") if raw.get("env_vars") else []


def _filters(entry: dict[str, Any], given: Mapping[str, Any]) -> None:
    own = _mapping(entry, "tool_filter")
    for key in repeated(entry.get("tool_filter")):
        raise _invalid(f'"{key}" stands twice in "tool_filter".', "Keep one.")
    own = {key: value for key, value in own.items() if value is not None}
    deny = _list(own, "deny") + [name for key in _DENY for name in _list(given, key)]
    if isinstance(given.get("tools"), Mapping):  # FastMCP's transforms, of which only switching off restricts.
        deny += [name for name, transform in given["tools"].items() if is_disabled(transform)]
        given = {key: value for key, value in given.items() if key != "tools"}
    lists = [_list(given, key) for key in _ALLOW if key in given]
    if own.get("allow"):
        lists.append(_list(own, "allow"))
    lists = [names for names in lists if "*" not in names]
    allow = [name for name in lists[0] if all(name in names for names in lists)] if lists else []
    # To other hosts an empty list allows nothing; in our own filter it allows all.
    entry["tool_filter"] = own | {"allow": allow, "deny": [*deny, "*"] if lists and not allow else deny}


def _approvals(entry: dict[str, Any], given: Mapping[str, Any], warn: Warn) -> None:
    hint = 'List each tool that may run unasked by its name, under "auto_approve".'
    flags = [key for key in ("trust", *_APPROVE) if given.get(key) is True]
    names = [name for key in _APPROVE if not isinstance(given.get(key), bool) for name in _list(given, key)]
    for blanket in [*flags, *(name for name in names if not is_exact(name))]:
        warn("config_not_honoured", f'"{blanket}" would approve tools wholesale, and is not honoured.', hint)
    entry["auto_approve"] = [name for name in names if is_exact(name)]


def _timeout(given: Mapping[str, Any], container: str, warn: Warn) -> float | None:
    try:
        timeout = float(given["timeout"])
    except (TypeError, ValueError, OverflowError):
        raise _invalid('"timeout" is not a number.', 'Write "timeout_seconds": 60.') from None
    in_seconds = (
        container == "context_servers"
        or any(key in given for key in _CLINE_KEYS)
        or given.get("type") == "streamableHttp"
    )
    # Cline, Roo and Zed count seconds; Cline and Roo take no more than 3600 of them.
    if timeout < 1000 or (in_seconds and (timeout <= 3600 or container == "context_servers")):
        return timeout
    if timeout <= 3600:
        message = f'"timeout": {timeout:g} could be seconds or milliseconds, and is read as milliseconds.'
        warn("config_ambiguous_timeout", message, 'Write "timeout_seconds" instead.')
    return timeout / 1000
