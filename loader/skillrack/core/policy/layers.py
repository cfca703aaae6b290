"""The layers of policy that apply to a view: the host's code, the config files, and each view's profile and policy."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from skillrack.core.catalog import Entry
from skillrack.core.policy.patterns import matcher
from skillrack.model.policy import ConfigPolicy, Policy
from skillrack.model.rules import Rule, parse_rule
from skillrack.model.tool import strip_server_prefix
from skillrack.support.errors import ConfigError
from skillrack.support.text import did_you_mean

BUILT_IN_PROFILES: Mapping[str, Policy] = {"observe": Policy(read_only=True)}

ViewPolicies = tuple[Policy | str, ...]
"""The registry's policy, then the profile names and policies of the nested views, outermost first."""


class Layer(NamedTuple):
    policy: Policy
    server_auto_approve: Mapping[str, tuple[str, ...]] = {}
    """The `auto_approve` of each server's entry, by id."""
    from_view: bool = False
    """The host gave it to a view, and so may have meant a tenant's own tools."""

    def approving_rules(self, entry: Entry) -> tuple[Rule, ...]:
        if not entry.binding.server.auto_approvable or (entry.from_tenant and not self.from_view):
            return ()
        rules = _by_tool(self.policy.auto_approve).get(entry.name, [])
        kind, server, name = entry.identity
        if kind == "mcp" and (texts := self.server_auto_approve.get(server)):
            return *rules, *_by_tool(texts, server).get(strip_server_prefix(server, name), [])
        return tuple(rules)

    def matches(self, patterns: Iterable[str], entry: Entry) -> bool:
        """Whether patterns of this layer that permit something apply to the tool. A tenant's must be named exactly."""
        if entry.from_tenant:
            return self.from_view and entry.name in patterns
        return matcher(tuple(patterns)).matches_final_name(entry)


@lru_cache(maxsize=1024)
def _by_tool(texts: tuple[str, ...], server: str = "") -> Mapping[str, list[Rule]]:
    rules: dict[str, list[Rule]] = {}
    for rule in map(parse_rule, texts):
        rules.setdefault(strip_server_prefix(server, rule.tools) if server else rule.tools, []).append(rule)
    return rules


def layers(policies: ViewPolicies, config: ConfigPolicy) -> Iterator[Layer]:
    """Outermost first. The config files come directly after the registry's own policy."""
    for index, policy in enumerate(policies):
        if isinstance(policy, Policy):
            yield Layer(policy, from_view=index > 0)
        else:
            yield from (Layer(profiles[policy]) for profiles in _profile_tables(config) if policy in profiles)
        if index == 0:
            yield from (Layer(file.policy, file.auto_approve) for file in config)


def require_profile(name: str, configs: tuple[ConfigPolicy, ...]) -> None:
    known = {profile for config in configs for profiles in _profile_tables(config) for profile in profiles}
    if name not in known:
        hint = did_you_mean(name, known) or 'Define it under "profiles" in the config.'
        raise ConfigError(f'there is no profile "{name}".', f"{hint} The profiles are: {', '.join(sorted(known))}.")


def _profile_tables(config: ConfigPolicy) -> tuple[Mapping[str, Policy], ...]:
    return BUILT_IN_PROFILES, *(file.profiles for file in config)
