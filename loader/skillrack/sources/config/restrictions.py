"""Applies the restrictions that other clients keep outside a server's entry. `client_settings` reads them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import product
from typing import Literal
from urllib.parse import urlsplit

from skillrack.core.policy import urls
from skillrack.core.policy.patterns import name_test
from skillrack.model.policy import is_exact
from skillrack.model.tool import sanitize, strip_server_prefix
from skillrack.sources.config.schema import ToolFilter
from skillrack.sources.config.spec import ServerSpec
from skillrack.support.errors import ConfigError

Effect = Literal["allow", "deny", "ask", "deny_writes", "ask_writes", "allow_only", "exception"]
"""Those that end in `_writes` spare read-only tools. `allow_only` removes the tools that match no pattern.
`exception` is an allow rule after a deny rule.
"""

# Intersecting two allow lists is quadratic in their wildcards. Ignoring the rest only allows fewer tools.
_MAX_WILDCARDS = 100
# Each pattern is matched against each server. Real files have a few dozen patterns of a few words.
MAX_RULE_MATCHING = 5_000_000
_TYPICAL_SERVER_COUNT = 20
_TYPICAL_ID_LENGTH = 32
# Each is compiled on the registry's loop, and tried on every tool.
MAX_PATTERNS = 2_000
_URL_GLOB = re.compile(r"[^:]*://[^/]*(?P<path>/.*)?", re.DOTALL)


@dataclass(frozen=True)
class ToolRule:
    """A rule on tools, as another client names them. Only * and ? are wildcards."""

    effect: Effect
    patterns: tuple[str, ...]
    prefix: str
    """What that client puts before a tool's name, with {} for the server's name."""

    @cached_property
    def matches(self) -> Callable[[str], object]:
        """Tests a tool's name with its prefix."""
        return name_test(list(map(_escape, self.patterns)))

    def tool_globs(self, server: ServerSpec) -> list[str]:
        """Return the patterns as globs on one server's own tool names."""
        names = _server_names(server.id, server.plugin)
        if self.effect == "allow_only":
            # An allow list goes by the exact id, so that it cannot let in a similar one.
            names = [name for name in names if name == server.id or name != sanitize(server.id)]
        prefixes = dict.fromkeys(map(self.prefix.format, names))
        return [glob for pattern in self.patterns for prefix in prefixes for glob in _remainders(pattern, prefix)]

    def naming(self, server: str) -> "ToolRule":
        """Return the rule with only the patterns that spell out this server's id."""
        prefixes = tuple(map(self.prefix.format, _server_names(server, None))) if self.prefix else ()
        return replace(self, patterns=tuple(pattern for pattern in self.patterns if pattern.startswith(prefixes)))


@dataclass(frozen=True)
class ServerRule:
    """A list of servers that may not start, or of the only ones that may."""

    effect: Literal["deny", "allow_only"]
    names: tuple[str, ...] = ()
    commands: tuple[tuple[str, ...], ...] = ()
    urls: tuple[str, ...] = ()
    hostnames: tuple[str, ...] = ()

    def naming(self, server: str) -> "ServerRule":
        """Return the rule without the names that only match this server's id by a wildcard."""
        return replace(self, names=(server,) if server in self.names else ())

    def disables(self, server: ServerSpec) -> bool:
        """Whether the rule stops this server from starting."""
        entry = server.entry
        names = _server_names(server.id, server.plugin) if self.effect == "deny" else [server.id]
        by_name = any(name in self.names or _matches(name, self.names) for name in names)
        by_command = any((each.command, *each.args) in self.commands for each in (entry, server.template))
        url = entry.url or ""
        by_url = bool(url) and (
            any(_matches_url(url, glob) for glob in self.urls) or _matches(urlsplit(url).hostname or "", self.hostnames)
        )
        if self.effect == "deny":
            return by_name or by_command or by_url
        # Anyone can give a server an allowed name, so a list of commands or addresses takes precedence.
        if entry.command and self.commands:
            return not by_command
        if entry.url and (self.urls or self.hostnames):
            return not (by_url and urls.exact_spellings(url))
        # A broken entry has no command or address to compare, and should keep its diagnostic.
        return not by_name and not (server.problem and (self.commands or self.urls))


Rule = ToolRule | ServerRule


@dataclass(frozen=True)
class ClientRules:
    """One file's rules, with the servers that they cover: all but `other_servers`, which a rule has to name."""

    rules: tuple[Rule, ...] = ()
    other_servers: frozenset[str] = frozenset()
    """The servers of other configs, if the file has servers of its own."""
    plugins: Mapping[str, str] = field(default_factory=dict)
    """The name of each server's plugin, by id."""

    def __call__(self, effect: str, server: str, tool: str, *, from_tenant: bool) -> str | None:
        """Return the first pattern with this effect that matches a server's tool."""
        rules = [rule for rule in self.rules if isinstance(rule, ToolRule) and rule.effect == effect]
        if not rules:
            return None
        servers = _server_names(server, None if from_tenant else self.plugins.get(server))
        tool = strip_server_prefix(server, tool)
        for rule, server_name, tool_name in product(rules, servers, sorted({tool, sanitize(tool)})):
            if rule.matches(name := rule.prefix.format(server_name) + tool_name):
                patterns = (rule.naming(server) if server in self.other_servers and not from_tenant else rule).patterns
                for pattern in patterns:
                    if fnmatchcase(name, _escape(pattern)):
                        return pattern
        return None

    def restrict(self, server: ServerSpec) -> ServerSpec:
        """Return the server, disabled or with a narrower tool filter where the rules say so."""
        rules: Iterable[Rule] = self.rules
        if server.id in self.other_servers and not server.from_tenant:
            rules = (rule.naming(server.id) for rule in rules if rule.effect == "deny")
        for rule in rules:
            if isinstance(rule, ServerRule):
                if rule.disables(server):
                    return replace(server, disabled=True, problem=None)
            elif rule.effect == "allow_only":
                tool_filter = narrow(server.entry.tool_filter, list(map(_escape, rule.tool_globs(server))))
                server = replace(server, entry=server.entry.model_copy(update={"tool_filter": tool_filter}))
        return server

    def ignored_exceptions(self, server: ServerSpec) -> list[str]:
        """Return the tools that the server's client would allow again after denying them. Here a deny always wins."""
        exceptions = [rule for rule in self.rules if isinstance(rule, ToolRule) and rule.effect == "exception"]
        globs = dict.fromkeys(glob for rule in exceptions for glob in rule.tool_globs(server))
        return [glob for glob in globs if self("deny", server.id, glob, from_tenant=False)]

    def grants(self, new: "ClientRules", servers: set[str]) -> Iterator[str]:
        """Yield a line for each restriction that `new` may lack, for the present `servers` or for any added later."""
        for rule in self.rules:
            similar = [each for each in new.rules if type(each) is type(rule) and each.effect == rule.effect]
            if rule.effect == "allow_only":
                if not any(_is_narrower(each, rule) for each in similar):
                    yield "allow more servers or tools than a list did"
            elif rule.effect != "exception" and (dropped := _items(rule).difference(*map(_items, similar))):
                # A list of servers is not shown, because a command or a URL in it may contain a key.
                items = {str(item) for _, item in dropped} if isinstance(rule, ToolRule) else {"some servers"}
                verb = "denying" if rule.effect.startswith("deny") else "asking about"
                yield f"stop {verb} {', '.join(sorted(items))}"
        if self.rules:
            exempted = sorted(servers & (new.other_servers - self.other_servers))
            yield from (f'stop applying the rules of a file to server "{id}"' for id in exempted)


def restricts(rule: Rule) -> bool:
    """Whether a rule is neither a permission nor a restriction on nothing."""
    return rule.effect == "allow_only" or (rule.effect != "allow" and bool(_items(rule)))


def merge(rules: Iterable[Rule]) -> tuple[Rule, ...]:
    """Return the same restrictions with one rule on tools for each effect and prefix, which is quicker to match."""
    kept: list[Rule] = []
    patterns: dict[tuple[Effect, str], list[str]] = {}
    for rule in rules:
        if isinstance(rule, ToolRule) and rule.effect != "allow_only":
            patterns.setdefault((rule.effect, rule.prefix), []).extend(rule.patterns)
        else:
            kept.append(rule)
    return *kept, *(ToolRule(effect, tuple(each), prefix) for (effect, prefix), each in patterns.items())


def only_for(server: ServerSpec, rules: Iterable[Rule]) -> Iterator[Rule]:
    """Yield rules that deny or ask about the same tools of this server as `rules`, and about no other server's."""
    for rule in rules:
        if isinstance(rule, ToolRule) and rule.effect != "allow_only" and (globs := rule.tool_globs(server)):
            yield ToolRule(rule.effect, tuple(f"{server.id}/{glob}" for glob in globs), "{}/")


def check_size(rules: Sequence[Rule], ids: Iterable[str], source: str) -> None:
    """Raise ConfigError if matching a file's rules against its servers and their tools would take too long."""
    check_wildcards((each for rule in rules if isinstance(rule, ToolRule) for each in rule.patterns), source)
    # A long id counts as several servers. A file without servers is matched against those of other files.
    server_count = max(sum(1 + len(id) // _TYPICAL_ID_LENGTH for id in ids), _TYPICAL_SERVER_COUNT)
    if rules and len(repr(rules)) * server_count > MAX_RULE_MATCHING:
        message = f"the length of its rules times the number of its servers is past the limit of {MAX_RULE_MATCHING:,}."
        raise ConfigError(message, "Use wildcards, or each server's own list of tools.", source)


def check_wildcards(patterns: Iterable[str], source: str = "") -> None:
    """Raise ConfigError if there are too many patterns that cannot be looked up by name."""
    if sum(not is_exact(pattern) or "(" in pattern for pattern in patterns) > MAX_PATTERNS:
        message = f"it has more than the limit of {MAX_PATTERNS:,} rules with wildcards or conditions."
        raise ConfigError(message, "Name tools exactly, or use fewer and wider patterns.", source)


def narrow(tool_filter: ToolFilter, allowed: Sequence[str]) -> ToolFilter:
    """Return a filter that passes only the tools which pass `tool_filter` and match a glob in `allowed`."""
    if "*" in allowed:
        return tool_filter
    current = tool_filter.allow or ("*",)
    allow = tuple(dict.fromkeys([*_covered(allowed, current), *_covered(current, allowed)]))
    # In our own filter an empty allow list means all tools.
    return ToolFilter(allow=allow, deny=tool_filter.deny if allow else (*tool_filter.deny, "*"))


def _covered(globs: Sequence[str], others: Sequence[str]) -> list[str]:
    """Return the globs that are known to match nothing beyond `others`."""
    same = set(others)
    wildcards = [other for other in others if not is_exact(other)][:_MAX_WILDCARDS]
    return [glob for glob in globs if "*" in same or glob in same or (is_exact(glob) and _matches(glob, wildcards))]


def _server_names(id: str, plugin: str | None) -> list[str]:
    """Clients sanitize names too, and Claude Code puts a plugin's name before those of its servers."""
    names = [id, f"plugin:{plugin}:{id}"] if plugin else [id]
    return list(dict.fromkeys([*names, *map(sanitize, names)]))


def _items(rule: Rule) -> set[tuple[str, object]]:
    """Return all that a rule lists, each after the way in which it is matched."""
    if isinstance(rule, ToolRule):
        return {(rule.prefix, pattern) for pattern in rule.patterns}
    return {(key, item) for key in ("names", "commands", "urls", "hostnames") for item in getattr(rule, key)}


def _is_narrower(new: Rule, old: Rule) -> bool:
    """Without its last command or URL, a list of servers would let them in by name."""
    kinds = [{kind for kind, _ in _items(rule)} for rule in (new, old)]
    return _items(new) <= _items(old) and (kinds[0] == kinds[1] or not kinds[0])


def _escape(pattern: str) -> str:
    return pattern.replace("[", "[[]")


def _matches_url(url: str, glob: str) -> bool:
    """Origin and path are compared apart, so that no wildcard in a hostname matches a path or a user's name."""
    if not (parts := _URL_GLOB.fullmatch(glob)):
        return fnmatchcase(url, glob)
    wanted = _escape(urls.canonical_glob(glob if parts["path"] else f"{glob}/*", lenient=True)).split("/", 3)
    return any(all(map(fnmatchcase, each.split("/", 3), wanted)) for each in urls.possible_spellings(url))


def _matches(text: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(text, glob) for glob in globs)


def _remainders(pattern: str, prefix: str) -> list[str]:
    """Return globs for what may follow `prefix` in a name that matches `pattern`.

    After the prefix "git_", the pattern "*_push" leaves "*_push" and "push".
    """
    pattern = re.sub(r"\*+", "*", pattern)
    positions = {0}
    for character in prefix:
        stars = {index for index in positions if pattern.startswith("*", index)}
        candidates = positions | {index + 1 for index in stars}
        positions = stars | {index + 1 for index in candidates if pattern.startswith((character, "?"), index)}
        if not positions:
            break
    return [pattern[index:] for index in sorted(positions) if index < len(pattern)]
