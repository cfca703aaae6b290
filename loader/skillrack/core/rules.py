"""What the layers of policy mean for a tool. Every layer applies, so a new one can never undo what another states."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from skillrack.core.catalog import Entry, Snapshot
from skillrack.core.concealment import Concealment, Fixed
from skillrack.core.patterns import matcher
from skillrack.model.errors import ConfigError
from skillrack.model.names import bare
from skillrack.model.policy import Policy, Rulebook, Tier, is_exact
from skillrack.model.text import did_you_mean
from skillrack.model.tool import Tool

BUILT_IN_PROFILES: Mapping[str, Policy] = {"observe": Policy(read_only=True)}

# Views for requests come and go; these bound what they leave behind.
_MOST_CHILDREN = 256
_MOST_RULINGS = 50_000


class Layer(NamedTuple):
    policy: Policy
    approved_by_server: frozenset[tuple[str, str]] = frozenset()

    def approves(self, entry: Entry) -> bool:
        _, server, name = entry.identity
        return entry.name in self.policy.auto_approve or (server, bare(server, name)) in self.approved_by_server


@dataclass(frozen=True, slots=True)
class Ruling:
    """What holds for one tool that the layers let be seen."""

    entry: Entry
    tool: Tool
    """Without its hidden and fixed arguments."""
    reason: str | None
    """Why a call must be approved; None if it runs unasked."""
    concealment: Concealment | None

    def stands_for(self, earlier: "Ruling") -> bool:
        """Whether a call that was admitted under `earlier` is still the same call."""
        old, new = earlier.entry, self.entry
        same_tool = (old.identity, old.tool, old.offer.revision) == (new.identity, new.tool, new.offer.revision)
        return same_tool and self.concealment == earlier.concealment


class Rules:
    """One stack of layers under one state of the config."""

    def __init__(self, steps: tuple[Policy | str, ...], rulebooks: tuple[Rulebook, ...]) -> None:
        self.rulebooks = rulebooks
        self._stacks = [list(_layers(steps, rulebook)) for rulebook in rulebooks]
        policies = [layer.policy for stack in self._stacks for layer in stack]
        self._read_only = any(policy.read_only for policy in policies)
        self._allow = [matcher(policy.allow) for policy in policies if policy.allow is not None]
        self._deny = [matcher(policy.deny) for policy in policies if policy.deny]
        self._ask = [matcher(policy.ask) for policy in policies if policy.ask]
        self._hidden = [(matcher((key,)), paths) for p in policies for key, paths in p.hidden_arguments.items()]
        self._fixed = [
            (matcher((key,)), Fixed(tuple(path.split(".")), value, by_name=is_exact(key), pending=number > 0))
            for number, stack in enumerate(self._stacks)
            for policy, _ in stack
            for key, values in policy.fixed_arguments.items()
            for path, value in values.items()
        ]
        self._rulings: dict[str, Ruling] = {}
        self._listed: tuple[Snapshot | None, dict[Any, tuple[Tool, ...]]] = None, {}

    def ruling(self, entry: Entry) -> Ruling | None:
        ruling = self._rulings.get(entry.name)
        if ruling and ruling.entry is entry:
            return ruling
        if not self.shows(entry):
            return None
        concealment = self._concealment(entry)
        tool = entry.tool
        if concealment:
            tool = replace(tool, input_schema=concealment.schema(tool.input_schema))
        if len(self._rulings) >= _MOST_RULINGS:
            self._rulings.clear()
        reason = self._reason(entry)
        # To choose a tool's arguments is more than to restrict it.
        if concealment and concealment.is_pending:
            reason = "an edit to the config that has not been approved sets its arguments"
        ruling = self._rulings[entry.name] = Ruling(entry, tool, reason, concealment)
        return ruling

    def shows(self, entry: Entry) -> bool:
        for deny in self._deny:
            if deny.catches(entry):
                return False
        if entry.offer.conduit:
            return True
        if self._read_only and not entry.tool.read_only:
            return False
        for allow in self._allow:  # noqa: SIM110 - a generator would double the cost of a listing
            if not allow.admits(entry):
                return False
        return True

    def shown(self, entry: Entry) -> Tool | None:
        """Like `ruling`, but cheaper: a listing needs no decisions."""
        if self._hidden or self._fixed:
            ruling = self.ruling(entry)
            return ruling.tool if ruling else None
        return entry.tool if self.shows(entry) else None

    def listings(self, snapshot: Snapshot) -> dict[Any, tuple[Tool, ...]]:
        """Where views keep what they have listed from `snapshot`."""
        listed = self._listed
        if listed[0] is not snapshot or len(listed[1]) > _MOST_CHILDREN:
            listed = self._listed = snapshot, {}
        return listed[1]

    def _concealment(self, entry: Entry) -> Concealment | None:
        hidden = [tuple(path.split(".")) for key, paths in self._hidden if key.catches(entry) for path in paths]
        fixed = [value for key, value in self._fixed if key.catches(entry)]
        return Concealment(entry.tool.input_schema, hidden, fixed) if hidden or fixed else None

    def _reason(self, entry: Entry) -> str | None:
        if any(ask.catches(entry) for ask in self._ask):
            return "the policy asks before it runs"
        for stack in self._stacks:
            stated = [(layer.policy.tier, [layer]) for layer in stack if layer.policy.tier]
            for tier, lifters in stated or [("ask", stack)]:
                if (reason := _asks(tier, entry.tool)) and not any(layer.approves(entry) for layer in lifters):
                    return reason
        return None


def _asks(tier: Tier, tool: Tool) -> str | None:
    if tier == "full":
        return None
    if tool.destructive:
        return "it is declared destructive"
    # Idempotent alone is not enough: MCP reads an absent destructiveHint as true, and deleting is idempotent.
    if tier == "auto" or tool.read_only or (tool.idempotent and tool.destructive is False):
        return None
    return "it is not declared read-only"


def _layers(steps: tuple[Policy | str, ...], rulebook: Rulebook) -> Iterator[Layer]:
    """Outermost first: the host's code, the files, then each view's profile and policy."""
    for index, step in enumerate(steps):
        if isinstance(step, Policy):
            yield Layer(step)
        else:
            books = (BUILT_IN_PROFILES, *(file.profiles for file in rulebook))
            yield from (Layer(profiles[step]) for profiles in books if step in profiles)
        if index == 0:
            yield from (Layer(file.policy, file.auto_approve) for file in rulebook)


class Scope:
    """The policies and profiles of a view. Views with the same ones share a scope, and so share its rulings."""

    def __init__(self, steps: tuple[Policy | str, ...]) -> None:
        self._steps = steps
        self._children: dict[tuple[int, str | None], Scope] = {}
        self._rules: Rules | None = None

    def narrowed(self, policy: Policy | None, profile: str | None) -> "Scope":
        # The child holds the policy, so its id is not used again while the key stands.
        key = id(policy), profile
        child = self._children.get(key)
        if child is None:
            if len(self._children) >= _MOST_CHILDREN:
                self._children.clear()
            steps = (step for step in (profile, policy) if step is not None)
            child = self._children[key] = Scope((*self._steps, *steps))
        return child

    def rules(self, rulebooks: tuple[Rulebook, ...]) -> Rules:
        rules = self._rules
        if rules is None or rules.rulebooks is not rulebooks:
            for step in self._steps:
                if isinstance(step, str):
                    require_profile(step, rulebooks)
            rules = self._rules = Rules(self._steps, rulebooks)
        return rules


def require_profile(name: str, rulebooks: tuple[Rulebook, ...]) -> None:
    known = {*BUILT_IN_PROFILES, *(profile for files in rulebooks for file in files for profile in file.profiles)}
    if name not in known:
        hint = did_you_mean(name, known) or 'Define it under "profiles" in the config.'
        raise ConfigError(f'there is no profile "{name}".', f"{hint} The profiles are: {', '.join(sorted(known))}.")
