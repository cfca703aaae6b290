"""Reads the restrictions that other clients keep outside a server's entry. Permissions are never read.

Every reader runs on every file, because a restriction must hold whichever client's keys are beside it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from skillrack.sources.config.dialects import current_projects, is_entry
from skillrack.sources.config.document import Document, lookup, lookup_object
from skillrack.sources.config.restrictions import Effect, Rule, ServerRule, ToolRule, restricts
from skillrack.support.errors import ConfigError, Diagnostic

_EFFECTS: dict[str, Effect] = {"allow": "allow", "ask": "ask", "confirm": "ask", "ask_user": "ask"}
# Any other mode asks about every call, as "prompt" does.
_CODEX_MODES: dict[str, Effect] = {"auto": "allow", "approve": "allow", "writes": "ask_writes"}
_GOOSE_MODES: dict[str, Effect] = {"approve": "ask", "smart_approve": "ask_writes"}
_CLAUDE_ALLOW_RULE = re.compile(r"mcp__(?:(?!__)[^*?(])++(?:__[^(]*)?")
_NO_SERVERS = ServerRule("allow_only")
_READ_ONLY = ToolRule("deny_writes", ("*",), "")


def read_rules(document: Document, diagnostics: list[Diagnostic]) -> list[Rule]:
    """Return a file's restrictions, and report those that cannot be kept. Raises ConfigError for a malformed one."""
    # In a file with servers at its top level, a server may have any of the names that are read here.
    data = {key: value for key, value in document.data.items() if not is_entry(value)}
    rules: list[Rule] = []
    try:
        for reader in (_opencode, _zed, _kiro, _gemini, _claude, _codex, _goose, _vs_code, _librechat):
            rules += reader(data)
        for _, project in current_projects(document):
            rules += _claude(project)
    except ConfigError as error:
        raise document.error(error.message, error.hint) from None
    for key in _unsupported_keys(data):
        message = f'"{key}" may restrict servers or tools in another client, and has no effect here.'
        diagnostics.append(document.warning("config_not_honoured", message, 'State the restriction in a "policy".'))
    return list(filter(restricts, rules))


def _unsupported_keys(data: Mapping[str, Any]) -> Iterator[str]:
    # These are the hooks of Claude Code and of Gemini CLI that can stop a call.
    yield from (f"hooks.{event}" for event in ("PreToolUse", "BeforeTool") if lookup(data, "hooks", event))
    if data.get("chat.mcp.access") == "registry":
        yield "chat.mcp.access"
    if any(lookup(plugin, "mcp_servers") for plugin in lookup_object(data, "plugins").values()):
        yield "plugins.*.mcp_servers"


def _list(data: Any, *keys: str) -> list[Any]:
    value = lookup(data, *keys)
    # A mapping here is something else with the same name, such as one of opencode's servers.
    if value is None or isinstance(value, Mapping):
        return []
    if not isinstance(value, list | tuple):
        raise ConfigError(f'"{".".join(keys)}" is not a list.', f'Write "{keys[-1]}": ["name"].')
    return list(value)


def _names(data: Any, *keys: str) -> tuple[str, ...]:
    return tuple(map(str, _list(data, *keys)))


def _objects(value: Any) -> list[Mapping[str, Any]]:
    """Return the objects in a list whose key other clients use for something else."""
    return [item for item in value if isinstance(item, Mapping)] if isinstance(value, list) else []


def _effect(word: Any) -> Effect:
    """A word that is not known denies, since it may be a misspelled "deny"."""
    return _EFFECTS.get(str(word), "deny")


def _opencode(data: Mapping[str, Any]) -> Iterator[Rule]:
    agent = str(data.get("default_agent") or "build")
    has_denied = False
    for settings in (data, *(lookup_object(data, key, agent) for key in ("mode", "agent", "agents"))):
        for action, resource, word in _opencode_permissions(settings):
            # A rule for all tools on certain paths or commands is meant for opencode's built-in tools.
            if action == "*" and resource != "*":
                continue
            effect = _effect(word)
            yield ToolRule(effect, (action,), "{}_")
            if has_denied and effect != "deny":
                yield ToolRule("exception", (action,), "{}_")
            has_denied = has_denied or effect == "deny"


def _opencode_permissions(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield the action, resource and effect of each rule, in the forms of versions 1 and 2."""
    for action, is_enabled in lookup_object(settings, "tools").items():
        if isinstance(is_enabled, bool):
            yield str(action), "*", "allow" if is_enabled else "deny"
    permission = settings.get("permission") or {}
    for action, value in permission.items() if isinstance(permission, Mapping) else [("*", permission)]:
        for resource, word in value.items() if isinstance(value, Mapping) else [("*", value)]:
            yield str(action), resource, word
    if isinstance(settings.get("permissions"), list):
        for rule in settings["permissions"]:
            if lookup(rule, "action"):
                yield str(rule["action"]), rule.get("resource", "*"), rule.get("effect")


def _zed(data: Mapping[str, Any]) -> Iterator[Rule]:
    if data.get("disable_ai") is True:
        yield _NO_SERVERS
    for key in ("agent", "assistant"):
        yield from _zed_profile(lookup_object(data, key))
        yield from _zed_permissions(lookup_object(data, key, "tool_permissions"))


def _zed_profile(agent: Mapping[str, Any]) -> Iterator[Rule]:
    name = str(agent.get("default_profile") or "write")
    profile = lookup_object(agent, "profiles", name)
    switches = {
        f"{server}:{tool}": is_enabled is True
        for server, preset in lookup_object(profile, "context_servers").items()
        for tool, is_enabled in lookup_object(preset, "tools").items()
    }
    yield ToolRule("deny", tuple(tool for tool, is_enabled in switches.items() if not is_enabled), "{}:")
    # Only Zed's default profile enables all servers without saying so.
    if profile.get("enable_all_context_servers", name == "write") is not True:
        yield ToolRule("allow_only", tuple(tool for tool, is_enabled in switches.items() if is_enabled), "{}:")


def _zed_permissions(permissions: Mapping[str, Any]) -> Iterator[Rule]:
    tools = lookup_object(permissions, "tools")
    overridden = tuple(str(tool) for tool in tools if lookup(tools, tool, "default"))
    for tool, settings in tools.items():
        yield ToolRule(_effect(lookup(settings, "default") or "allow"), (str(tool),), "mcp:{}:")
        # These are patterns on a call's input, which cannot be kept, so they apply to every call.
        if lookup(settings, "always_deny"):
            yield ToolRule("deny", (str(tool),), "mcp:{}:")
        if lookup(settings, "always_confirm"):
            yield ToolRule("ask", (str(tool),), "mcp:{}:")
    default = _effect(permissions.get("default", "allow"))
    if default == "deny":
        yield ToolRule("allow_only", overridden, "mcp:{}:")
    else:
        yield ToolRule(default, ("*",), "")


def _kiro(data: Mapping[str, Any]) -> Iterator[Rule]:
    """Read the rules of Kiro and Amazon Q, whose agents have only the tools that they list."""
    tools: Any = data.get("tools")
    if isinstance(tools, str):
        tools = re.split(r"[,\s]+", tools)
    is_name_list = isinstance(tools, list) and all(isinstance(tool, str) for tool in tools)
    if is_name_list and ("mcpServers" in data or any(tool.startswith("@") for tool in tools)):
        yield ToolRule("allow_only", _kiro_patterns(tools), "{}/")
    yield ToolRule("deny", _kiro_patterns(_names(data, "excludedTools")), "{}/")
    # An agent has its rules under "permissions", and permissions.yaml has them at the top.
    for rule in (*_list(data, "permissions", "rules"), *_objects(data.get("rules"))):
        if lookup(rule, "capability") in ("mcp", "all"):
            matches = [f"@{match.removeprefix('@')}" for match in _names(rule, "match") or ("*",)]
            yield ToolRule(_effect(rule.get("effect")), _kiro_patterns(matches), "{}/")


def _kiro_patterns(tools: Sequence[str]) -> tuple[str, ...]:
    patterns = []
    for tool in tools:
        if tool in ("*", "@mcp"):
            patterns.append("*")
        elif "/" in tool:
            patterns.append(tool.removeprefix("@"))
        elif tool.startswith("@"):
            patterns.append(f"{tool[1:]}/*")
    return tuple(patterns)


def _gemini(data: Mapping[str, Any]) -> Iterator[Rule]:
    lists = [(data.get("mcp"), "allowed", "excluded"), (data, "allowMCPServers", "excludeMCPServers")]
    for holder, allowed, denied in lists:
        if not isinstance(lookup(holder, allowed), Mapping | None):
            yield ServerRule("allow_only", _names(holder, allowed))
        yield ServerRule("deny", _names(holder, denied))
    if lookup(data, "admin", "mcp", "enabled") is False:
        yield _NO_SERVERS
    if lookup(data, "general", "defaultApprovalMode") == "plan":
        yield _READ_ONLY
    excluded = (*_names(data, "excludeTools"), *_names(data, "tools", "exclude"))
    rules: list[tuple[Effect, Sequence[str]]] = [("deny", excluded)]
    # A policy file has a [[rule]] for each decision.
    for rule in _objects(data.get("rule")):
        names = rule.get("toolName") or "*"
        tools = list(map(str, names if isinstance(names, list) else [names]))
        effect = _effect(rule.get("decision"))
        if server := rule.get("mcpName"):
            yield ToolRule(effect, tuple(f"{server}/{tool}" for tool in tools), "{}/")
        elif not rule.keys() & {"commandPrefix", "commandRegex"}:
            rules.append((effect, tools))
    # Gemini CLI's versions name a tool in three ways.
    for (effect, patterns), prefix in product(rules, ("", "{}__", "mcp_{}_")):
        yield ToolRule(effect, tuple(map(_without_arguments, patterns)), prefix)


def _claude(data: Mapping[str, Any]) -> Iterator[Rule]:
    """Read the rules of Claude Code, and of the clients that have adopted its "permissions"."""
    for key in ("disabledMcpServers", "disabledMcpjsonServers", "disabledServers"):
        yield ServerRule("deny", _names(data, key))
    yield from _server_matchers(data, "allowedMcpServers", "deniedMcpServers")
    denied = (*_names(data, "permissions", "deny"), *_names(data, "disallowedTools"))
    yield ToolRule("deny", _claude_patterns(denied), "mcp__{}__")
    mode = lookup(data, "permissions", "defaultMode") or data.get("defaultMode")
    asked = _claude_patterns(_names(data, "permissions", "ask"))
    yield ToolRule("deny" if mode == "dontAsk" else "ask", asked, "mcp__{}__")
    if mode == "plan":
        yield _READ_ONLY
    elif mode == "dontAsk":
        # This mode denies whatever would be asked about. Claude Code skips any other form of allow rule.
        allowed = tuple(filter(_CLAUDE_ALLOW_RULE.fullmatch, _names(data, "permissions", "allow")))
        yield ToolRule("allow_only", _claude_patterns(allowed), "mcp__{}__")


def _server_matchers(data: Mapping[str, Any], allowed: str, denied: str) -> Iterator[ServerRule]:
    """Read the lists of servers by name, command or URL, which Claude Code and VS Code have."""
    if data.get(allowed) is not None:
        yield ServerRule("allow_only", *_matcher_fields(_list(data, allowed)))
    yield ServerRule("deny", *_matcher_fields(_list(data, denied)))


def _matcher_fields(items: list[Any]) -> tuple[tuple[str, ...], tuple[tuple[str, ...], ...], tuple[str, ...]]:
    names = [item if isinstance(item, str) else lookup(item, "serverName") for item in items]
    commands = [_names(item, "serverCommand") for item in items]
    urls = [lookup(item, "serverUrl") for item in items]
    if not all(map(any, zip(names, commands, urls, strict=True))):
        raise ConfigError("a list of servers has an unknown item.", "Use serverName, serverCommand or serverUrl.")
    return tuple(map(str, filter(None, names))), tuple(filter(None, commands)), tuple(map(str, filter(None, urls)))


def _claude_patterns(rules: tuple[str, ...]) -> tuple[str, ...]:
    patterns = []
    for rule in map(_without_arguments, rules):
        if rule.startswith(("mcp_", "*")):
            # A rule without a tool's name covers the server.
            patterns += [rule, f"{rule}__*"] if rule.count("__") == 1 else [rule]
    return tuple(patterns)


def _without_arguments(rule: str) -> str:
    """A condition on arguments cannot be kept, so the rule applies to every call of the tool."""
    return rule.partition("(")[0].strip()


def _codex(data: Mapping[str, Any]) -> Iterator[Rule]:
    for server, entry in lookup_object(data, "mcp_servers").items():
        modes = [("*", lookup(entry, "default_tools_approval_mode"))]
        modes += [(tool, lookup(settings, "approval_mode")) for tool, settings in lookup_object(entry, "tools").items()]
        for tool, mode in modes:
            yield ToolRule(_CODEX_MODES.get(str(mode or "auto"), "ask"), (f"{server}/{tool}",), "{}/")


def _goose(data: Mapping[str, Any]) -> Iterator[Rule]:
    mode = str(data.get("GOOSE_MODE"))
    if mode == "chat":
        yield _NO_SERVERS
    yield ToolRule(_GOOSE_MODES.get(mode, "allow"), ("*",), "")
    yield ToolRule("deny", _names(data, "user", "never_allow"), "{}__")
    yield ToolRule("ask", _names(data, "user", "ask_before"), "{}__")


def _vs_code(data: Mapping[str, Any]) -> Iterator[Rule]:
    if data.get("chat.mcp.access") in ("none", False) or data.get("chat.mcp.enabled") is False:
        yield _NO_SERVERS
    yield from _server_matchers(data, "chat.mcp.allowedServers", "chat.mcp.deniedServers")
    eligible = lookup_object(data, "chat.tools.eligibleForAutoApproval")
    for prefix in ("", "{}/"):
        yield ToolRule("ask", tuple(str(tool) for tool, value in eligible.items() if value is False), prefix)


def _librechat(data: Mapping[str, Any]) -> Iterator[Rule]:
    # The list does not apply to local servers, which the wildcard name lets through.
    if domains := _names(data, "mcpSettings", "allowedDomains"):
        patterns = [re.sub(r"^\w+://|(?::\d+)?(?:/.*)?$", "", domain.lower()) for domain in domains]
        yield ServerRule("allow_only", ("*",), hostnames=(*patterns, *(each.removeprefix("*.") for each in patterns)))
