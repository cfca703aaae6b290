"""What a view's layers mean for each tool. Every layer applies, so a new one can never undo another's restriction."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from skillrack.core.catalog import Entry
from skillrack.core.policy.layers import Layer, ViewPolicies, layers, require_profile
from skillrack.core.policy.overrides import ArgumentOverrides, FixedArgument
from skillrack.core.policy.patterns import Matcher, matcher
from skillrack.core.policy.tool_policy import ToolPolicy, Verdict
from skillrack.core.schema.fields import Field
from skillrack.core.schema.hiding import hide_fields
from skillrack.model.policy import ConfigPolicy, ImportedRules, Tier, is_exact
from skillrack.model.rules import ANY_FIELD, Rule, parse_rule
from skillrack.model.tool import Tool
from skillrack.support.cache import LruCache

_MAX_TOOL_POLICIES = 50_000


class _Restrictions:
    """The patterns of `deny` or of `ask`, from all layers and from other clients' files."""

    def __init__(self, effect: str, texts: Iterable[str], imported: list[ImportedRules]) -> None:
        self._effect = effect
        self._imported = imported
        rules = [parse_rule(text) for text in dict.fromkeys(texts)]
        self._patterns = tuple(rule.tools for rule in rules if not rule.conditions)
        self._any_pattern = matcher(self._patterns)
        self._conditional = [rule for rule in rules if rule.conditions]

    def paths_for_all_tools(self) -> tuple[str, ...]:
        """Return the glob of each rule of the form `*(*=GLOB)` that is not about a URL."""
        only = (rule.conditions[0] for rule in self._conditional if rule.tools == "*" and len(rule.conditions) == 1)
        return tuple(condition.value for condition in only if condition.field == ANY_FIELD and not condition.is_url)

    def pattern_for(self, entry: Entry, *, with_writes: bool = True) -> str | None:
        """Return the first pattern without conditions that matches the tool.

        `with_writes` includes the rules of other clients that spare read-only tools.
        """
        if self._patterns and self._any_pattern.matches_any_name(entry):
            return next(pattern for pattern in self._patterns if matcher((pattern,)).matches_any_name(entry))
        if self._imported and (server := entry.identity.server):
            writes = with_writes and entry.tool.kind == "mcp" and not entry.tool.read_only
            effects = [self._effect, f"{self._effect}_writes"] if writes else [self._effect]
            for rules, effect in product(self._imported, effects):
                if pattern := rules(effect, server, entry.identity.name, from_tenant=entry.from_tenant):
                    return pattern
        return None

    def rules_for(self, entry: Entry) -> tuple[Rule, ...]:
        """Return the rules with conditions that are about the tool."""
        return tuple(rule for rule in self._conditional if matcher((rule.tools,)).matches_any_name(entry))


class _OverrideRule(NamedTuple):
    """One field of `hidden_arguments` or `fixed_arguments`."""

    tools: Matcher
    field: Field
    fixed: FixedArgument | None = None
    for_tenants: bool = True


class CompiledPolicy:
    """A view's layers under one state of the config. Raises ConfigError for a profile that does not exist.

    While an edit waits for approval there are two `configs`, the accepted one first, and the stricter outcome holds.
    """

    def __init__(self, policies: ViewPolicies, configs: tuple[ConfigPolicy, ...]) -> None:
        for profile in policies:
            if isinstance(profile, str):
                require_profile(profile, configs)
        self.configs = configs
        self._stacks = stacks = [list(layers(policies, config)) for config in configs]
        every = [layer.policy for stack in stacks for layer in stack]
        self._tiers = [tier for stack in stacks for tier in _tiers(stack)]
        self._read_only = any(policy.read_only for policy in every)
        self._allow = [matcher(policy.allow) for policy in every if policy.allow is not None]
        imported = [file.imported for config in configs for file in config if file.imported]
        self._deny = _Restrictions("deny", (text for policy in every for text in policy.deny), imported)
        self.denied_paths = self._deny.paths_for_all_tools()
        self._ask = _Restrictions("ask", (text for policy in every for text in policy.ask), imported)
        self.required_roles = [(matcher((each,)), roles) for policy in every for each, roles in policy.roles.items()]
        server_roles = {each for config in configs for file in config for each in file.server_roles}
        self.required_roles += [(matcher((f"server:{id}",)), roles) for id, roles in server_roles]
        self._overrides = [rule for stack in stacks for rule in _override_rules(stack, pending=stack is not stacks[0])]
        self.hidden_fields = frozenset((rule.tools, rule.field) for rule in self._overrides)
        """Views for which this is equal show each tool with the same arguments."""
        self._tool_policies: LruCache[str, ToolPolicy] = LruCache(_MAX_TOOL_POLICIES)

    def permits(self, entry: Entry) -> bool:
        """Whether the tool exists under this policy."""
        if self._deny.pattern_for(entry):
            return False
        if entry.binding.builtin.is_meta_tool:
            return True
        is_allowed = all(allow.matches_final_name(entry) for allow in self._allow)
        return is_allowed and (entry.tool.read_only or not self._read_only)

    def restricts(self, entry: Entry) -> bool:
        """Whether `deny`, `ask` or `fixed_arguments` applies to the tool."""
        is_fixed = any(rule.fixed for rule in self._overrides_for(entry))
        lists = (self._deny, self._ask)
        return is_fixed or any(each.pattern_for(entry, with_writes=False) or each.rules_for(entry) for each in lists)

    def visible_tool(self, entry: Entry) -> Tool:
        """The tool without its hidden and fixed arguments."""
        if not self._overrides or not (fields := tuple(rule.field for rule in self._overrides_for(entry))):
            return entry.tool
        tool = entry.tool
        return entry.variants.get_or_build(
            fields, lambda: replace(tool, input_schema=hide_fields(tool.input_schema, fields))
        )

    def for_tool(self, entry: Entry) -> ToolPolicy | None:
        """None if the policy does not permit the tool."""
        cached = self._tool_policies.get(entry.name)
        if cached and cached.entry is entry:
            return cached
        if not self.permits(entry):
            return None
        overrides = None
        if rules := self._overrides_for(entry):
            fixed = [rule.fixed for rule in rules if rule.fixed]
            overrides = ArgumentOverrides(entry.tool.input_schema, [rule.field for rule in rules], fixed)
        verdict, approving = self._verdict(entry, overrides)
        deny, ask = self._deny.rules_for(entry), self._ask.rules_for(entry)
        policy = ToolPolicy(entry, self.visible_tool(entry), verdict, overrides, deny, ask, approving, self._stacks)
        # Tenants reuse one another's names, and a closed tenant must leave nothing behind.
        if not entry.from_tenant:
            self._tool_policies.put(entry.name, policy)
        return policy

    def _overrides_for(self, entry: Entry) -> list[_OverrideRule]:
        rules = [rule for rule in self._overrides if rule.for_tenants] if entry.from_tenant else self._overrides
        return [rule for rule in rules if rule.tools.matches_any_name(entry)]

    def _verdict(
        self, entry: Entry, overrides: ArgumentOverrides | None
    ) -> tuple[Verdict, tuple[tuple[Rule, ...], ...]]:
        """Return whether calls of this tool need approval, and the rules that lift the tiers for some calls."""
        if pattern := self._ask.pattern_for(entry):
            return Verdict.asked_by(pattern), ()
        # An edit that chooses a tool's arguments does more than restrict it.
        if overrides and overrides.is_pending:
            return Verdict(approval_reason="an edit to the config that has not been approved sets its arguments"), ()
        reason = None
        lifting = []
        for tier, approving in () if entry.binding.builtin.exempt_from_tiers else self._tiers:
            if (asks := _tier_reason(tier, entry.tool)) is None:
                continue
            rules = tuple(rule for layer in approving for rule in layer.approving_rules(entry))
            if not rules:
                return Verdict(approval_reason=asks), ()
            if entry.binding.builtin.explicit_arguments or all(rule.conditions for rule in rules):
                reason = asks
                lifting.append(rules)
        return Verdict(approval_reason=reason), tuple(lifting)


class PolicyStack:
    """A view's own policies, compiled again whenever the config changes. Views with equal policies share one."""

    def __init__(self, policies: ViewPolicies) -> None:
        self.policies = policies
        self._compiled: CompiledPolicy | None = None

    def compile(self, configs: tuple[ConfigPolicy, ...]) -> CompiledPolicy:
        compiled = self._compiled
        if compiled is None or compiled.configs is not configs:
            compiled = self._compiled = CompiledPolicy(self.policies, configs)
        return compiled


def _override_rules(stack: list[Layer], *, pending: bool) -> Iterator[_OverrideRule]:
    for layer in stack:
        for pattern, paths in layer.policy.hidden_arguments.items():
            yield from (_OverrideRule(matcher((pattern,)), tuple(path.split("."))) for path in paths)
        for pattern, values in layer.policy.fixed_arguments.items():
            for path, value in values.items():
                fixed = FixedArgument(tuple(path.split(".")), value, by_name=is_exact(pattern), pending=pending)
                # The value may be a secret of the host's, so a tenant's tool gets it only if a view names that tool.
                yield _OverrideRule(matcher((pattern,)), fixed.field, fixed, layer.from_view and fixed.by_name)


def _tiers(stack: list[Layer]) -> list[tuple[Tier, list[Layer]]]:
    """Each tier that applies, with the layers whose auto_approve lifts it: its own, or any for the default tier."""
    return [(layer.policy.tier, [layer]) for layer in stack if layer.policy.tier] or [("ask", stack)]


def _tier_reason(tier: Tier, tool: Tool) -> str | None:
    if tier == "full":
        return None
    if tool.destructive:
        return "it is declared destructive"
    # Idempotent alone is not enough: MCP reads an absent destructiveHint as true, and deleting is idempotent.
    if tier == "auto" or tool.read_only or (tool.idempotent and tool.destructive is False):
        return None
    return "it is not declared read-only"
