"""What a view's policy means for one tool, and for each call of it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from skillrack.core.catalog import Entry
from skillrack.core.policy.approving import approves
from skillrack.core.policy.layers import Layer
from skillrack.core.policy.overrides import ArgumentOverrides
from skillrack.core.policy.patterns import matcher
from skillrack.core.policy.restricting import Defaults, RestrictedValues, schema_defaults
from skillrack.core.schema.deadline import CheckTime
from skillrack.core.schema.fields import Fields, casefold
from skillrack.model.binding import ToolArguments
from skillrack.model.call import PathContext
from skillrack.model.policy import Policy
from skillrack.model.rules import Rule
from skillrack.model.tool import Tool

Search = Literal["nothing", "resources", "urls", "everything", "network"]
"""Which values of a call count as destinations. With "network", any call may reach any host."""


class Verdict(NamedTuple):
    """What the policy says about one call."""

    denying_rule: str | None = None
    approval_reason: str | None = None
    """Why the call needs approval, as a clause; None if it does not."""
    asking_rule: str | None = None
    destinations: tuple[str, ...] = ()
    """Those that the conversation does not know."""

    @classmethod
    def asked_by(cls, rule: str) -> "Verdict":
        return cls(approval_reason=f'the policy asks before it runs (rule "{rule}")', asking_rule=rule)


class ToolGuard(NamedTuple):
    """What the guard against injected instructions does about one tool."""

    trusted: bool
    may_store: bool
    """Whether a trusted tool may later return what this one is given."""
    policy_trusts_any: bool
    search: Search = "nothing"
    fields: Fields = ()
    """The values of these fields are destinations too."""
    rules: tuple[Rule, ...] = ()
    """The approving rules whose conditions may make a destination known."""


@dataclass(frozen=True)
class ToolPolicy:
    """What holds for one tool that a view may use."""

    entry: Entry
    tool: Tool
    """Without its hidden and fixed arguments."""
    verdict: Verdict = field(default_factory=Verdict)
    """The verdict on a call that no rule with conditions matches."""
    overrides: ArgumentOverrides | None = None
    deny_rules: tuple[Rule, ...] = ()
    ask_rules: tuple[Rule, ...] = ()
    approving_rules: tuple[tuple[Rule, ...], ...] = ()
    """The rules for each tier that asks. A call needs no approval if those of every tier approve it."""
    stacks: Sequence[Sequence[Layer]] = ((),)
    """The layers under the accepted config and, while an edit waits for approval, under that too."""

    @cached_property
    def guard(self) -> ToolGuard:
        """Only a conversation needs it, so it is made at first use. Of two stacks, the stricter outcome holds."""
        entry = self.entry
        layers = [layer for stack in self.stacks for layer in stack]
        # A meta tool returns what other tools or the model have written, and stores nothing.
        is_meta_tool = entry.binding.builtin.is_meta_tool
        trusted = not is_meta_tool and self._each_stack_matches(lambda policy: policy.trusted)
        may_store = not (is_meta_tool or entry.tool.read_only)
        guard = ToolGuard(trusted, may_store, any(layer.policy.trusted for layer in layers))
        if all({layer.policy.tier for layer in stack} - {None} == {"full"} for stack in self.stacks):
            return guard
        search = "nothing" if self._each_stack_matches(lambda policy: policy.destinations) else _default_search(entry)
        fields = [
            casefold(tuple(path.split(".")))
            for layer in layers
            for pattern, paths in layer.policy.destinations.items()
            if matcher((pattern,)).matches_any_name(entry)
            for path in paths
        ]
        rules = [{rule for layer in stack for rule in layer.approving_rules(entry)} for stack in self.stacks]
        return guard._replace(search=search, fields=tuple(fields), rules=tuple(set.intersection(*rules)))

    def _each_stack_matches(self, patterns: Callable[[Policy], Iterable[str]]) -> bool:
        return all(any(layer.matches(patterns(layer.policy), self.entry) for layer in stack) for stack in self.stacks)

    @property
    def reads_arguments(self) -> bool:
        """Whether the verdict on a call depends on its arguments."""
        return bool(self.deny_rules or self.ask_rules or self.approving_rules)

    def judge(self, arguments: ToolArguments, paths: PathContext, check_time: CheckTime = lambda: None) -> Verdict:
        """Return the verdict on one call. `check_time` is called between steps, and raises when the time is up."""
        effective = arguments.effective()
        spellings = [effective, *(each for each in arguments.other_spellings() if each != effective)]
        values = RestrictedValues(spellings, self._defaults, paths, check_time)
        if rule := values.first_match(self.deny_rules):
            return Verdict(denying_rule=rule.text)
        if rule := values.first_match(self.ask_rules):
            return Verdict.asked_by(rule.text)
        if not self.approving_rules:
            return self.verdict
        explicit = set(
            filter(effective.get, self.entry.binding.builtin.explicit_arguments - arguments.already_approved)
        )
        if all(approves(rules, effective, paths, explicit, check_time) for rules in self.approving_rules):
            return Verdict()
        if explicit and all(approves(rules, effective, paths, set(), check_time) for rules in self.approving_rules):
            return Verdict(approval_reason=f"no auto_approve rule names its {' and '.join(sorted(explicit))}")
        reason = f"{self.verdict.approval_reason}, and no auto_approve rule matches these arguments"
        return Verdict(approval_reason=reason)

    def runs_same_call_as(self, other: "ToolPolicy") -> bool:
        """Whether a call that was prepared under `other` would be the same call now."""
        return self.entry.binding.behaves_like(other.entry.binding) and self.overrides == other.overrides

    @cached_property
    def _defaults(self) -> Defaults:
        return schema_defaults(self.entry.tool.input_schema)


def _default_search(entry: Entry) -> Search:
    tool = entry.tool
    if entry.binding.builtin.has_whole_network:
        return "network"
    if tool.kind in ("skill", "builtin") or (tool.annotations.get("openWorldHint") is False and not entry.from_tenant):
        return "nothing"
    if entry.binding.server.is_resource_reader:
        return "resources"
    return "urls" if tool.read_only else "everything"
