"""Translates a server's entry from any client's keys to ours. It keeps restrictions, and drops blanket permissions."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from skillrack.model.policy import Policy
from skillrack.sources.config.dialects import boolean_as_text
from skillrack.sources.config.document import duplicate_keys, is_comment_key, lookup, lookup_object
from skillrack.sources.config.restrictions import narrow
from skillrack.sources.config.schema import ServerEntry, ToolFilter, invalid
from skillrack.support.errors import ConfigError
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import did_you_mean, is_typo, shorten

Warn = Callable[[str, str, str | None], None]
"""Takes a diagnostic code, a message and a hint."""

# Each unknown key is compared with every known one.
MAX_KEYS = 100

_TRANSPORT_SYNONYMS = {"local": "stdio", "streamablehttp": "http", "remote": None}
_CLINE_KEYS = ("autoApprove", "alwaysAllow", "transportType", "watchPaths")
# Cline and Roo count seconds, and accept no more than this.
_MAX_CLINE_TIMEOUT = 3600

_OAUTH_KEYS = (
    "oauth",
    "oauthScopes",
    "scopes",
    "oauth_resource",
    "requiresOAuth",
    "oauthClientId",
    "oauthPublicClient",
)

# Clients write OAuth settings in camel, snake or upper case, so case and underscores are ignored.
_OAUTH_FIELDS = {
    "clientid": "client_id",
    "clientsecret": "client_secret",
    "scope": "scope",
    "scopes": "scope",
    "oauthscopes": "scope",
    "redirecturi": "redirect_uri",
    "callbackport": "callback_port",
    "issuer": "issuer",
    "granttype": "grant",
    "resource": "resource",
    "oauthresource": "resource",
    "audience": "audience",
    "assumepkcesupport": "assume_pkce_support",
}

_SYNONYMS = {
    "type": "transport",
    "transportType": "transport",
    "cmd": "command",
    "serverUrl": "url",
    "httpUrl": "url",
    "baseUrl": "url",
    "uri": "url",
    "environment": "env",
    "envs": "env",
    "envFile": "env_file",
    "http_headers": "headers",
    "startup_timeout_sec": "startup_timeout_seconds",
    "tool_timeout_sec": "timeout_seconds",
}
"""Other clients' names for our keys."""
_ALLOW_LISTS = ("includeTools", "enabled_tools", "enabledTools", "tools", "allowed_tools", "available_tools")
_DENY_LISTS = ("excludeTools", "excludedTools", "disabledTools", "disabled_tools")
_APPROVAL_LISTS = ("auto_approve", "autoApprove", "alwaysAllow")
_ENABLED_FLAGS = ("enabled", "enable", "isActive")
_STARTUP_MILLISECONDS = ("startup_timeout_ms", "initTimeout", "connectionTimeout")

_TRANSLATED = (
    *("timeout", "trust", "headersHelper", "default_tools_approval_mode", "apiKey", "requestOptions"),
    *("env_vars", "env_keys", "env_http_headers", "bearer_token_env_var"),
)
# These only affect the other client's own user interface or lifecycle.
_IGNORED = (
    *("$schema", "source", "settings", "gallery", "version", "dev", "watchPaths", "keep_alive", "bundled"),
    *("title", "display_name", "serverName", "icon", "iconPath", "faviconUrl"),
    *("chatMenu", "startup", "serverInstructions", "customUserVars", "sandboxEnabled"),
)
_KNOWN = (
    *(*ServerEntry.model_fields, *_SYNONYMS, *_ALLOW_LISTS, *_DENY_LISTS, *_APPROVAL_LISTS, *_ENABLED_FLAGS),
    *(*_STARTUP_MILLISECONDS, *_OAUTH_KEYS, *_TRANSLATED),
)
# Restrictions that an entry cannot express here.
_UNSUPPORTED_RESTRICTIONS = (
    *("policy", "allow", "deny", "ask", "read_only", "hidden_arguments", "fixed_arguments"),
    *("include_tags", "exclude_tags"),
)
_RESTRICTIONS = (
    *("sandbox", "tool_filter", "disabled", "enabled", "annotations", "user_headers", "roles"),
    *(*_ALLOW_LISTS, *_DENY_LISTS, *_UNSUPPORTED_RESTRICTIONS),
)
_RESTRICTING_WORDS = re.compile(
    r"^(?!auto|always).*(?:allow|den(?:y|ied)|block|(?:white|black)list|exclude|disable|restrict|forbid|read.?only"
    r"|approval|confirm|permission|filter|tool.?config)",
    re.I,
)


def is_disabled(raw: Any) -> bool:
    """Whether an entry, in any client's keys, is switched off."""
    return lookup(raw, "disabled") in (True, "true") or any(
        lookup(raw, key) in (False, "false") for key in _ENABLED_FLAGS
    )


def forwarded_variables(raw: Mapping[str, Any]) -> list[str]:
    """Return the variables that a Codex entry passes on to its server if they are set."""
    return _names(raw, "env_vars") if raw.get("env_vars") else []


def translate(raw: Any, container: str, warn: Warn) -> JsonObject:
    """Return an entry in our own keys. `container` is the key that it is under, which identifies the dialect.

    Raises:
        DiagnosticError: The entry is malformed, or has a restriction that cannot be kept.
    """
    if not isinstance(raw, Mapping):
        raise invalid("its entry is not an object.", 'Write {"command": "..."} or {"url": "..."}.')
    for key in (*duplicate_keys(raw), *duplicate_keys(raw.get("tool_filter"))):
        raise invalid(f'the key "{key}" appears twice.', "Keep one.")
    if raw.get("roles") in ("", []):
        raise invalid('"roles" is empty.', 'Name at least one role, or remove "roles" to let every caller use it.')
    raw = {key: value for key, value in raw.items() if value is not None and value != ""}
    if raw.get("source") == "extension":
        raise invalid("one of Zed's extensions supplies it.", 'Give its "command" and "args" instead.')
    if "uses" in raw:
        raise invalid("it refers to a block on Continue's hub.", 'Give its "command" and "args" instead.')
    _check_keys(raw, warn)
    for key in _ENABLED_FLAGS:
        if raw.get(key, True) not in (True, "true"):
            raise invalid(f'"{key}" is neither true nor false.', "Use true or false.")
    renamed = ((_SYNONYMS.get(key, key), value) for key, value in raw.items())
    entry = {key: value for key, value in renamed if key in ServerEntry.model_fields}
    if entry.get("required", False) not in (True, False, "true", "false"):
        # A config for another client may mean something else by it, which must not stop the server.
        del entry["required"]
        warn("config_unknown_key", '"required" is neither true nor false, and is ignored.', "Use true or false.")
    _set_command(entry)
    _set_transport(entry, raw)
    _set_environment(entry, raw)
    _set_headers(entry, raw, warn)
    _set_oauth(entry, raw, container, warn)
    _set_tool_filter(entry, raw)
    _set_auto_approve(entry, raw, warn)
    _set_timeouts(entry, raw, container, warn)
    return entry


def _names(holder: Mapping[str, Any], key: str) -> list[str]:
    value = holder.get(key, [])
    items = [value] if isinstance(value, str) else value
    if isinstance(items, list):
        items = [item.get("name") if isinstance(item, Mapping) else item for item in items]
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise invalid(f'"{key}" is not a list of names.', f'Write "{key}": ["name"].')
    return list(items)


def _object(holder: Mapping[str, Any], key: str) -> JsonObject:
    """Return the object under `key` without its nulls."""
    value = holder.get(key) or {}
    if not isinstance(value, Mapping):
        raise invalid(f'"{key}" is not an object.', f'Write "{key}": {{"NAME": "value"}}.')
    return {name: item for name, item in value.items() if item is not None}


def _set_command(entry: JsonObject) -> None:
    command = entry.get("command")
    if isinstance(command, Mapping):  # Zed's older form.
        entry.update({key: command[key] for key in ("args", "env") if command.get(key)}, command=command.get("path"))
    elif isinstance(command, list) and command and isinstance(entry.get("args", []), list):
        entry.update(command=command[0], args=[*command[1:], *entry.get("args", [])])
    if isinstance(entry.get("args"), str):
        raise invalid('"args" is a string, not a list.', 'Give each argument by itself: "args": ["first", "second"].')
    if isinstance(entry.get("args"), list):
        entry["args"] = list(map(boolean_as_text, entry["args"]))


def _set_transport(entry: JsonObject, raw: Mapping[str, Any]) -> None:
    stated = entry.pop("transport", "http" if "httpUrl" in raw else None)
    if "httpUrl" in raw:
        entry["url"] = raw["httpUrl"]
    if stated is None:
        transport = "stdio" if "command" in entry or "url" not in entry else None
    else:
        normalized = re.sub("[-_ ]", "", str(stated).lower())
        transport = _TRANSPORT_SYNONYMS.get(normalized, normalized)
    if transport not in ("stdio", "http", "sse", None):
        shown = f' "{shorten(stated)}"' if isinstance(stated, str) else ""
        raise invalid(f"the transport{shown} is not supported.", 'Write "transport": "stdio", "http" or "sse".')
    needed, unused = ("command", "url") if transport == "stdio" else ("url", "command")
    if not entry.get(needed):
        missing = '"command" or "url"' if stated is None else f'"{needed}"'
        raise invalid(f"it has no {missing}.", 'Give the program to run as "command", or the address as "url".')
    if transport != "stdio" and "sandbox" in entry:
        raise invalid("a remote server cannot run in a sandbox.", 'Remove "sandbox".')
    if transport == "stdio" and entry.get("user_headers"):
        raise invalid('"user_headers" needs a remote server.', 'Remove it, or give a "url".')
    entry.pop(unused, None)
    entry["transport"] = transport


def _set_environment(entry: JsonObject, raw: Mapping[str, Any]) -> None:
    # Goose keeps the values of "env_keys" in its keyring. Here they come from the environment.
    env = {name: f"${{env:{name}}}" for name in _names(raw, "env_keys")} | _object(entry, "env")
    entry["env"] = {name: boolean_as_text(value) for name, value in env.items()}


def _set_headers(entry: JsonObject, raw: Mapping[str, Any], warn: Warn) -> None:
    request_options = _object(raw, "requestOptions")
    headers = _object(request_options, "headers") | _object(entry, "headers")
    headers |= {name: f"${{{variable}}}" for name, variable in _object(raw, "env_http_headers").items()}
    if variable := raw.get("bearer_token_env_var"):
        headers["Authorization"] = f"Bearer ${{{variable}}}"
    auth = entry.get("auth")
    if isinstance(auth, str) and auth.lower() == "oauth":
        entry["auth"] = "oauth"
    elif isinstance(auth, str):
        headers["Authorization"] = f"Bearer {entry.pop('auth').removeprefix('Bearer ')}"
    if "apiKey" in raw:
        headers = _api_key_header(raw["apiKey"]) | headers
    entry["headers"] = {name: boolean_as_text(value) for name, value in headers.items()}
    if "headersHelper" in raw:
        hint = 'Put the header under "headers", with a ${VARIABLE}.'
        warn("config_not_honoured", '"headersHelper" is not run.', hint)
    for option in request_options:
        if option != "headers":
            warn("config_not_honoured", f'"requestOptions.{option}" is not used.', "Remove it.")


def _api_key_header(api_key: Any) -> dict[str, str]:
    """Continue gives a string, and LibreChat an object."""
    key = api_key if isinstance(api_key, str) else lookup(api_key, "key")
    if not key:
        raise invalid('its "apiKey" has no "key".', 'Put the key under "headers", with a ${VARIABLE}.')
    scheme = str(lookup(api_key, "authorization_type") or "bearer")
    if scheme == "custom":
        return {str(lookup(api_key, "custom_header")): str(key)}
    return {"Authorization": f"{scheme.capitalize()} {key}"}


def _set_tool_filter(entry: JsonObject, raw: Mapping[str, Any]) -> None:
    own = _object(entry, "tool_filter")
    deny = _names(own, "deny") + [name for key in _DENY_LISTS for name in _names(raw, key)]
    # Goose writes an empty list to mean all tools. For other clients it means none.
    lists = {key: raw[key] for key in _ALLOW_LISTS if key in raw and (raw[key] or key != "available_tools")}
    if isinstance(raw.get("tools"), Mapping):
        tools = _object(raw, "tools")
        del lists["tools"]
        if isinstance(tools.get("include"), list | str):
            lists["tools"] = tools.pop("include")
        deny += _disabled_tools(tools)
    tool_filter = ToolFilter.model_construct(allow=tuple(_names(own, "allow")), deny=tuple(deny))
    for key in lists:
        tool_filter = narrow(tool_filter, _names(lists, key))
    for name in (*_names(own, "allow"), *deny):
        if name.endswith(")"):
            hint = 'Put rules with conditions in a top-level "policy".'
            raise invalid(f'a tool filter cannot have a condition on arguments, as "{name}" does.', hint)
    # Unknown keys stay, for validation to report.
    entry["tool_filter"] = own | dict(tool_filter)


def _disabled_tools(tools: Mapping[str, Any]) -> list[str]:
    """Read a "tools" object: settings for each tool (FastMCP, Codex), or lists named "include" and "exclude"."""
    disabled = []
    for name, settings in tools.items():
        if name == "exclude" and isinstance(settings, list | str):
            disabled += _names(tools, name)
        elif isinstance(settings, list):
            raise invalid(f'"tools.{name}" is not known.', 'Use "tool_filter", with "allow" and "deny".')
        elif settings is False or is_disabled(settings) or lookup(settings, "approval_mode") == "deny":
            disabled.append(str(name))
        elif any(lookup(argument, "hide") for argument in lookup_object(settings, "arguments").values()):
            hint = 'Use "hidden_arguments" or "fixed_arguments" in a top-level "policy".'
            raise invalid(f'"tools.{name}" hides an argument, which an entry cannot do here.', hint)
    return disabled


def _set_auto_approve(entry: JsonObject, raw: Mapping[str, Any], warn: Warn) -> None:
    flags = [key for key in ("trust", *_APPROVAL_LISTS) if raw.get(key) is True]
    names = [name for key in _APPROVAL_LISTS if not isinstance(raw.get(key), bool) for name in _names(raw, key)]
    exact = set(filter(_is_exact_rule, names))
    for blanket in [*flags, *(name for name in names if name not in exact)]:
        hint = 'Under "auto_approve", list the name of each tool that needs no approval.'
        warn("config_not_honoured", f'"{blanket}" does not name one tool exactly, and approves nothing.', hint)
    entry["auto_approve"] = [name for name in names if name in exact]


def _is_exact_rule(text: str) -> bool:
    try:
        Policy(auto_approve=text)
    except ConfigError:
        return False
    return True


def _set_timeouts(entry: JsonObject, raw: Mapping[str, Any], container: str, warn: Warn) -> None:
    timeouts = lookup_object(raw, "timeout")  # opencode 2.
    milliseconds = [(raw, key, "startup_timeout_seconds") for key in _STARTUP_MILLISECONDS]
    milliseconds += [(timeouts, "startup", "startup_timeout_seconds"), (timeouts, "execution", "timeout_seconds")]
    for holder, theirs, ours in milliseconds:
        if holder.get(theirs) is not None:
            entry.setdefault(ours, _number(holder, theirs) / 1000)
    if not isinstance(raw.get("timeout"), Mapping | None):
        timeout = _number(raw, "timeout")
        could_be_cline = timeout <= _MAX_CLINE_TIMEOUT
        is_cline = could_be_cline and (any(key in raw for key in _CLINE_KEYS) or raw.get("type") == "streamableHttp")
        # Zed and Goose always count seconds.
        is_seconds = timeout < 1000 or is_cline or container in ("context_servers", "extensions")
        if could_be_cline and not is_seconds:
            message = f'"timeout": {timeout:g} could be seconds or milliseconds, and is read as milliseconds.'
            warn("config_ambiguous_timeout", message, 'Write "timeout_seconds" instead.')
        entry.setdefault("timeout_seconds", timeout if is_seconds else timeout / 1000)


def _number(holder: Mapping[str, Any], key: str) -> float:
    try:
        return float(holder[key])
    except (TypeError, ValueError, OverflowError):
        raise invalid(f'"{key}" is not a number.', 'Write a timeout like "timeout_seconds": 60.') from None


def _set_oauth(entry: JsonObject, raw: Mapping[str, Any], container: str, warn: Warn) -> None:
    settings = raw.get("oauth")
    if "CLIENT_ID" in lookup_object(raw, "auth"):  # Cursor.
        settings = raw["auth"]
    elif "oauthClientId" in raw or lookup(raw, "auth", "redirectPort"):  # Copilot.
        port = lookup(raw, "auth", "redirectPort")
        settings = {"clientId": raw.get("oauthClientId"), "redirectUri": port and f"http://127.0.0.1:{port}/"}
    elif "oauth_resource" in raw and "auth" in entry:  # Codex.
        entry["auth"] = {"resource": raw["oauth_resource"], **lookup_object(entry["auth"])}
        return
    elif "auth" in raw or settings is False or not any(raw.get(key) for key in _OAUTH_KEYS):
        return
    settings = dict(lookup_object(settings))
    if settings.pop("enabled", True) is False:
        return
    settings = {key: raw[key] for key in ("oauthScopes", "scopes", "oauth_resource") if key in raw} | settings

    auth: JsonObject = {"grant": "authorization_code"}
    unused = []
    for key, value in settings.items():
        if value in (None, "", []) or is_comment_key(key):
            continue
        if field := _OAUTH_FIELDS.get(str(key).lower().replace("_", "")):
            auth[field] = " ".join(map(str, value)) if isinstance(value, list) else value
        else:
            unused.append(str(key))
    if port := auth.pop("callback_port", None):
        # A client is registered with the redirect URI of the client that the file was written for.
        is_opencode = container in ("mcp", "mcp.servers")
        uri = f"http://127.0.0.1:{port}/mcp/oauth/callback" if is_opencode else f"http://localhost:{port}/callback"
        auth.setdefault("redirect_uri", uri)
    # Kiro and Amazon Q write only the hostname and port.
    if "redirect_uri" in auth and not any(mark in str(auth["redirect_uri"]) for mark in ("://", "{")):
        auth["redirect_uri"] = f"http://{auth['redirect_uri']}"
    if "client_id" not in auth and auth.pop("client_secret", None):
        unused.append("client_secret")
    entry["auth"] = "oauth" if auth.keys() == {"grant"} else auth
    if unused:
        hint = "Endpoints are discovered from the server, and `skillrack login --scope` asks for scopes."
        warn("config_not_honoured", f"these OAuth settings are not used: {', '.join(unused)}.", hint)


def _check_keys(entry: Mapping[str, Any], warn: Warn) -> None:
    """An unknown key that may be a restriction fails the server, which would otherwise be permitted too much."""
    if len(entry) > MAX_KEYS:
        raise invalid(f"its entry has more than the limit of {MAX_KEYS} keys.", "Remove those that are not known.")
    for key, value in entry.items():
        if key in _UNSUPPORTED_RESTRICTIONS:
            message = f'"{key}" has no effect in a server\'s entry.'
            raise invalid(message, 'Use "tool_filter", or a top-level "policy".')
        if key == "sandboxEnabled" and value is not False:
            message = '"sandboxEnabled" asks for VS Code\'s sandbox, which is not available here.'
            raise invalid(message, 'Replace it with "sandbox": {"workspace": "folder"}.')
        if key in _KNOWN or key in _IGNORED or is_comment_key(key):
            continue
        name = str(key)[:100]
        message = f'the key "{name}" is not known.'
        suggestion = did_you_mean(name, _KNOWN)
        if is_typo(name, _RESTRICTIONS):
            raise invalid(message, suggestion or "Remove it.")
        if value and _RESTRICTING_WORDS.match(name):
            message = f'the key "{name}" is not known, and seems to be a restriction.'
            raise invalid(message, 'Use "tool_filter" or a top-level "policy", or remove it.')
        warn("config_unknown_key", message, suggestion or "Remove it.")
