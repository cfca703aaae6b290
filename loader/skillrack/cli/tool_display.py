"""Describes tools as tables and as JSON, with whether each tool's calls need approval."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Literal, NamedTuple

from skillrack.cli import output
from skillrack.cli.output import Span, plural
from skillrack.cli.table import table
from skillrack.model.tool import Kind, Tool
from skillrack.support import jsondata
from skillrack.support.jsondata import JsonObject
from skillrack.view import View, scope_of

_KIND_NOUNS: dict[Kind, str] = {
    "skill": "skill",
    "prompt": "prompt",
    "mcp": "server tool",
    "python": "function",
    "builtin": "built-in",
}
_OUTCOMES: dict[str, Span] = {"runs": ("runs", "green"), "asks": ("asks", "yellow"), "depends": ("depends", "yellow")}
RULE_LABELS = {"deny": "Denied if", "ask": "Asks if", "auto_approve": "Runs if"}


class ApprovalSummary(NamedTuple):
    """When the calls of one tool need approval."""

    reason: str | None
    """Why a call that matches no rule needs approval, or None if it does not."""
    rules: dict[str, list[str]]
    """The rules that can change a call's outcome, under the keys of RULE_LABELS that have any."""

    @property
    def outcome(self) -> Literal["runs", "asks", "depends"]:
        """Whether a call that is not denied runs at once or asks, or that depends on its arguments."""
        if self.rules.keys() - {"deny"}:
            return "depends"
        return "asks" if self.reason else "runs"


def approval_of(view: View, name: str) -> ApprovalSummary:
    """Return what the view's policy says about calls of the tool."""
    policy = scope_of(view).find(name)
    if policy is None:
        return ApprovalSummary(None, {})
    always_asks = policy.verdict.approval_reason and not policy.approving_rules
    found = {
        "deny": policy.deny_rules,
        "ask": () if always_asks else policy.ask_rules,
        "auto_approve": [rule for rules in policy.approving_rules for rule in rules],
    }
    rules = {key: list(dict.fromkeys(rule.text for rule in each)) for key, each in found.items()}
    return ApprovalSummary(policy.verdict.approval_reason, {key: texts for key, texts in rules.items() if texts})


def tool_json(view: View, tool: Tool) -> JsonObject:
    """The tool's fields, `needs_approval` for a call that matches no rule on arguments, and those `rules`."""
    data = {each.name: getattr(tool, each.name) for each in fields(Tool)}
    approval = approval_of(view, tool.name)
    return data | {"needs_approval": approval.reason is not None, "rules": approval.rules}


def print_tools(view: View, tools: Iterable[Tool], *, as_json: bool) -> None:
    """Print the table or the JSON of `list` and `search`."""
    if as_json:
        output.out_json([tool_json(view, tool) for tool in tools])
        return
    rows: list[list[Span]] = [
        [(tool.name, "bold"), tool.kind, _OUTCOMES[approval_of(view, tool.name).outcome], tool.description]
        for tool in tools
    ]
    output.out_lines(table(rows, output.width(), ("NAME", "KIND", "CALL", "DESCRIPTION")))


def listed_size(tool: Tool) -> int:
    """The characters of the tool's definition in a request to a model."""
    definition = {"name": tool.name, "description": tool.description, "input_schema": tool.input_schema}
    return len(jsondata.compact(definition))


def summarize_tools(tools: Sequence[Tool]) -> str:
    """The number of tools of each kind, such as "3 tools: 1 skill, 2 server tools"."""
    counts = Counter(tool.kind for tool in tools)
    kinds = ", ".join(plural(counts[kind], noun) for kind, noun in _KIND_NOUNS.items() if kind in counts)
    return f"{plural(len(tools), 'tool')}: {kinds}" if len(counts) > 1 else kinds or "No tools"
