"""What a view's layers mean for each tool. Every layer applies, so a new one can never undo another's restriction."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from skillrack.catalog.snapshot import Entry, Snapshot
from skillrack.policy.layers import ViewPolicies, layers, require_profile
from skillrack.policy.overrides import ArgumentOverrides, Field, FixedArgument, hide_fields
from skillrack.policy.patterns import Matcher, matcher
from skillrack.types.policy import ConfigPolicy, Tier, is_exact
from skillrack.types.tool import Tool

# Cache sizes. A cache is emptied when it is full.
_MAX_TOOL_POLICIES = 50_000
_MAX_VARIANTS = 8
_MAX_LISTINGS = 256

HiddenFields = tuple[tuple[Matcher, Field], ...]
"""Each hidden or fixed field, after the matcher for its tools."""


@dataclass(frozen=True, slots=True)
class ToolPolicy:
    """What holds for one tool that a view may use."""

    entry: Entry
    tool: Tool
    """Without its hidden and fixed arguments."""
    approval_reason: str | None = None
    """Why every call needs approval, as a clause; None if not."""
    overrides: ArgumentOverrides | None = None

    def runs_same_call_as(self, other: "ToolPolicy") -> bool:
        """Whether a call that was prepared under `other` would be the same call now."""
        return self.entry.binding.behaves_like(other.entry.binding) and self.overrides == other.overrides


class SnapshotCache:
    """What views have derived from one snapshot under one policy, by their roles and settings."""

    __slots__ = ("listings", "search_masks")

    def __init__(self) -> None:
        self.listings: dict[Hashable, tuple[Tool, ...]] = {}
        self.search_masks: dict[Hashable, bytes] = {}


class CompiledPolicy:
    """A view's layers under one state of the config. Raises ConfigError for a profile that does not exist.

    While an edit waits for approval there are two `configs`, the accepted one first, and the stricter outcome holds.
    """

    def __init__(self, policies: ViewPolicies, configs: tuple[ConfigPolicy, ...]) -> None:
        for profile in policies:
            if isinstance(profile, str):
                require_profile(profile, configs)
        self.configs = configs
        self._stacks = [list(layers(policies, config)) for config in configs]
        every = [layer.policy for stack in self._stacks for layer in stack]
        self._read_only = any(policy.read_only for policy in every)
        self._allow = [matcher(policy.allow) for policy in every if policy.allow is not None]
        self._deny = [matcher(policy.deny) for policy in every if policy.deny]
        self._ask = [matcher(policy.ask) for policy in every if policy.ask]
        self._fixed = [
            (matcher((pattern,)), FixedArgument(_field(path), value, by_name=is_exact(pattern), pending=index > 0))
            for index, stack in enumerate(self._stacks)
            for policy, _ in stack
            for pattern, values in policy.fixed_arguments.items()
            for path, value in values.items()
        ]
        self.hidden_fields: HiddenFields = tuple(
            dict.fromkeys(
                (matcher((pattern,)), _field(path))
                for policy in every
                for pattern, paths in (*policy.hidden_arguments.items(), *policy.fixed_arguments.items())
                for path in paths
            )
        )
        self._tool_policies: dict[str, ToolPolicy] = {}
        self._caches: WeakKeyDictionary[Snapshot, SnapshotCache] = WeakKeyDictionary()

    def cache(self, snapshot: Snapshot) -> SnapshotCache:
        cache = self._caches.get(snapshot)
        if cache is None or len(cache.listings) + len(cache.search_masks) > _MAX_LISTINGS:
            cache = self._caches[snapshot] = SnapshotCache()
        return cache

    def permits(self, entry: Entry) -> bool:
        """Whether the tool exists under this policy."""
        # Loops rather than any() and all(), whose generators would double the cost of a listing.
        for deny in self._deny:
            if deny.matches_any_name(entry):
                return False
        if entry.binding.is_meta_tool:
            return True
        for allow in self._allow:
            if not allow.matches_final_name(entry):
                return False
        return entry.tool.read_only or not self._read_only

    def visible_tool(self, entry: Entry) -> Tool:
        """The tool without its hidden and fixed arguments."""
        if not self.hidden_fields or not (fields := self._hidden_fields_of(entry)):
            return entry.tool
        tool = entry.variants.get(fields)
        if tool is None:
            if len(entry.variants) >= _MAX_VARIANTS:
                entry.variants.clear()
            tool = replace(entry.tool, input_schema=hide_fields(entry.tool.input_schema, fields))
            entry.variants[fields] = tool
        return tool

    def for_tool(self, entry: Entry) -> ToolPolicy | None:
        """None if the policy does not permit the tool."""
        cached = self._tool_policies.get(entry.name)
        if cached and cached.entry is entry:
            return cached
        if not self.permits(entry):
            return None
        overrides = self._overrides(entry)
        reason = self._approval_reason(entry)
        # An edit that chooses a tool's arguments does more than restrict it.
        if overrides and overrides.is_pending:
            reason = "an edit to the config that has not been approved sets its arguments"
        if len(self._tool_policies) >= _MAX_TOOL_POLICIES:
            self._tool_policies.clear()
        policy = self._tool_policies[entry.name] = ToolPolicy(entry, self.visible_tool(entry), reason, overrides)
        return policy

    def _hidden_fields_of(self, entry: Entry) -> tuple[Field, ...]:
        return tuple([field for tools, field in self.hidden_fields if tools.matches_any_name(entry)])

    def _overrides(self, entry: Entry) -> ArgumentOverrides | None:
        if not self.hidden_fields or not (hidden := self._hidden_fields_of(entry)):
            return None
        fixed = [argument for tools, argument in self._fixed if tools.matches_any_name(entry)]
        return ArgumentOverrides(entry.tool.input_schema, list(hidden), fixed)

    def _approval_reason(self, entry: Entry) -> str | None:
        if any(ask.matches_any_name(entry) for ask in self._ask):
            return "the policy asks before it runs"
        for stack in self._stacks:
            # A stated tier is lifted only by its own layer's auto_approve, and the default tier by any layer's.
            stated = [(layer.policy.tier, [layer]) for layer in stack if layer.policy.tier]
            for tier, approving in stated or [("ask", stack)]:
                reason = _tier_reason(tier, entry.tool)
                if reason and not any(layer.auto_approves(entry) for layer in approving):
                    return reason
        return None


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


def _field(path: str) -> Field:
    return tuple(path.split("."))


def _tier_reason(tier: Tier, tool: Tool) -> str | None:
    if tier == "full":
        return None
    if tool.destructive:
        return "it is declared destructive"
    # Idempotent alone is not enough: MCP reads an absent destructiveHint as true, and deleting is idempotent.
    if tier == "auto" or tool.read_only or (tool.idempotent and tool.destructive is False):
        return None
    return "it is not declared read-only"
