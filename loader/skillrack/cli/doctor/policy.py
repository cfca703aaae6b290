"""Finds policy rules that match nothing, such as a misspelled `deny`, which would silently forbid nothing."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import count

from skillrack.catalog.snapshot import Entry
from skillrack.config.load import File
from skillrack.config.spec import ServerSpec
from skillrack.policy.overrides import hide_fields
from skillrack.policy.patterns import Globs, matcher
from skillrack.runtime.files import read_bounded
from skillrack.types import limits
from skillrack.types.diagnostic import Diagnostic
from skillrack.types.jsondata import JsonObject
from skillrack.types.names import sanitize
from skillrack.types.policy import Policy, is_exact
from skillrack.types.text import did_you_mean, shorten

# These come and go with the host's code and the skills, so a rule for one is not reported.
_BUILT_IN = ("read_skill_file", "run_skill_script")
_MAX_SUGGESTIONS = 20


class KnownTools:
    """The tools that a pattern may match, and the servers whose tools are not known."""

    def __init__(self, entries: Sequence[Entry], servers: Mapping[str, ServerSpec], unlisted: list[str]) -> None:
        self._entries = entries
        self._servers = servers
        self._prefixes = [f"{alias}__" for id in unlisted for alias in (id, sanitize(id))]
        self._suggestions = count()
        self._by_alias: dict[str, list[Entry]] = {}
        for entry in entries:
            for alias in entry.aliases:
                self._by_alias.setdefault(alias, []).append(entry)

    def matches(self, pattern: str, *, restricts: bool) -> Iterator[Entry]:
        candidates = self._by_alias.get(pattern, ()) if is_exact(pattern) else self._entries
        rule = matcher((pattern,))
        return filter(rule.matches_any_name if restricts else rule.matches_final_name, candidates)

    def may_match_later(self, pattern: str) -> bool:
        """Whether the pattern could match a tool that is not known yet."""
        if pattern.startswith("kind:"):
            return True
        if pattern.startswith("server:"):
            ids = Globs([pattern.removeprefix("server:")])
            return any(f"{id}__" in self._prefixes and ids.match(id) for id in self._servers)
        start = re.split(r"[*?\[]", pattern)[0]
        has_wildcard = start != pattern
        return any(start.startswith(prefix) or (has_wildcard and prefix.startswith(start)) for prefix in self._prefixes)

    def suggest(self, pattern: str) -> str | None:
        if next(self._suggestions) >= _MAX_SUGGESTIONS:
            return None
        if pattern.startswith("server:"):
            return did_you_mean(pattern, (f"server:{id}" for id in self._servers))
        return did_you_mean(pattern, (entry.name for entry in self._entries))


def check(path: str, file: File, known: KnownTools) -> Iterator[Diagnostic]:
    layers = [("policy", "the policy", file.policy)]
    layers += [(name, f'the profile "{name}"', each) for name, each in file.profiles.items()]
    lines = cache(partial(_lines_of_strings, path))
    for key, label, layer in layers:
        for text, message, hint in _unmatched(layer, known):
            start = min(lines().get(key, [0]))
            line = next((line for line in lines().get(text, ()) if line >= start), None)
            yield Diagnostic("warning", "policy_unmatched", path, f"in {label}, {message}", hint, line)


def _lines_of_strings(path: str) -> dict[str, list[int]]:
    lines: dict[str, list[int]] = {}
    with suppress(OSError):
        raw, _ = read_bounded(os.path.expanduser(path), limits.CONFIG_BYTES)
        for number, line in enumerate(raw.splitlines(), 1):
            for text in re.findall(r'"([^"]*)"', line.decode(errors="replace")):
                lines.setdefault(text, []).append(number)
    return lines


def _unmatched(layer: Policy, known: KnownTools) -> Iterator[tuple[str, str, str]]:
    """Each pattern or field name that matches nothing, with a message and a hint."""
    overrides = {"hidden_arguments": layer.hidden_arguments, "fixed_arguments": layer.fixed_arguments}
    lists = {"allow": layer.allow or (), "auto_approve": layer.auto_approve, "deny": layer.deny, "ask": layer.ask}
    for key, patterns in (*lists.items(), *overrides.items()):
        for pattern in patterns:
            matches = known.matches(pattern, restricts=key not in ("allow", "auto_approve"))
            if not (any(matches) or known.may_match_later(pattern) or any(map(Globs([pattern]).match, _BUILT_IN))):
                hint = known.suggest(pattern) or "Remove it. If it is for the host's own functions, give --module."
                yield pattern, f'"{key}" contains "{shorten(pattern)}", which matches no tool.', hint
    for key, fields in overrides.items():
        for pattern, paths in fields.items():
            schemas = [entry.tool.input_schema for entry in known.matches(pattern, restricts=True)]
            for path in paths if schemas and not known.may_match_later(pattern) else ():
                if not any(_has_field(schema, path) for schema in schemas):
                    suggestion = did_you_mean(
                        path, (name for schema in schemas for name in schema.get("properties", ()))
                    )
                    message = f'"{key}" names "{shorten(path)}", which is not an argument of "{shorten(pattern)}".'
                    yield path, message, suggestion or "Run `skillrack show` to see a tool's arguments."


def _has_field(schema: JsonObject, path: str) -> bool:
    """Whether hiding the field changes the schema. This uses the same matching as a real call."""
    return hide_fields(schema, [tuple(path.split("."))]) != hide_fields(schema, [])
