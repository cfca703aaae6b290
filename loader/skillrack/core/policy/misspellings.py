"""Finds a `deny` or `ask` rule that misspells a tool's name, and so restricts nothing.

A rule may name a tool that is added later, so only a certain mistake is reported. `skillrack doctor` reports the rest.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from skillrack.core.catalog import Entry
from skillrack.model.policy import Policy, is_exact
from skillrack.model.rules import parse_rule
from skillrack.support.errors import Diagnostic

UNMATCHED = "policy_unmatched"


def misspelled_restrictions(policies: Iterable[Policy], entries: Sequence[Entry]) -> Iterator[Diagnostic]:
    """Yield a warning for each name that lacks only a server's prefix, or has another letter case or punctuation."""
    patterns = {parse_rule(text).tools for policy in policies for text in (*policy.deny, *policy.ask)}
    unknown = set(filter(is_exact, patterns)).difference(entry.name for entry in entries)
    if not unknown:
        return
    meant = {_letters(name): entry.name for entry in entries for name in (entry.name, entry.identity.name)}
    for name in sorted(unknown.difference(*(entry.aliases for entry in entries))):
        if tool := meant.get(_letters(name)):
            message = f'The policy restricts "{name}", which matches no tool.'
            yield Diagnostic("warning", UNMATCHED, "", message, f'Did you mean "{tool}"?')


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
