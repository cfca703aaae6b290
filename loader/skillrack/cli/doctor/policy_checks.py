"""Finds policy rules and conditions that match nothing, such as a misspelled `deny`, which would forbid nothing."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from skillrack.core.catalog import Entry
from skillrack.core.policy.approving import approves
from skillrack.core.policy.misspellings import UNMATCHED
from skillrack.core.policy.paths import expand_home
from skillrack.core.policy.patterns import matcher, name_test
from skillrack.core.policy.restricting import RestrictedValues
from skillrack.core.schema.hiding import hide_fields
from skillrack.core.schema.traversal import property_names, subschemas
from skillrack.model.call import PathContext
from skillrack.model.events import ServerStatus
from skillrack.model.policy import Policy
from skillrack.model.rules import ANY_FIELD, Condition, Rule, parse_rule
from skillrack.model.tool import sanitize
from skillrack.sources.config.document import lookup
from skillrack.sources.config.load import File
from skillrack.support import limits
from skillrack.support.errors import Diagnostic
from skillrack.support.files import read_bounded
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import did_you_mean, shorten
from skillrack.view import View, scope_of

# These built-ins come and go with the host's code and the skills, so a rule for one is not reported.
_BUILT_IN = ("read_skill_file", "run_skill_script", "run_command")
# A variable, or alternatives in braces. A rule on a command may look for a variable on purpose, inside its text.
_IN_LOCATION = re.compile(r"\$\{[^{}]*\}|\$[A-Z_]{2,}")
_IN_OTHER_VALUE = re.compile(r"^\$\{[^{}]*\}|\{[\w./*-]+(?:, ?[\w./*-]+)+\}")
_NUMBER_GLOB = re.compile(r"[\d*.eE+-]+")
_REMOVE_HINT = "Remove it. If it is for the host's own functions, give --module."


def check(
    view: View, files: Mapping[str, File], servers: Collection[str], statuses: Mapping[str, ServerStatus]
) -> Iterator[Diagnostic]:
    """Yield a warning for each rule that matches nothing, in the policy and profiles of the configs in `files`."""
    unlisted = [id for id in servers if id not in statuses or statuses[id].state != "ready"]
    for path, file in files.items():
        layers = [("policy", "the policy", file.policy)]
        layers += [(name, f'the profile "{name}"', each) for name, each in file.profiles.items()]
        lines = _lines_of_strings(path)
        for key, label, layer in layers:
            start = min(lines.get(key, [0]))
            for text, message, hint in _unmatched(layer, scope_of(view).snapshot.ordered, servers, unlisted):
                line = next((line for line in lines.get(text, ()) if line >= start), None)
                yield Diagnostic("warning", UNMATCHED, path, f"in {label}, {message}", hint, line)


def condition_problems(rule: Rule, schemas: Sequence[JsonObject], *, restricts: bool) -> Iterator[tuple[str, str]]:
    """Yield why a condition cannot hold for the tools with `schemas`, and a hint. Empty `schemas` are not known."""
    for condition in rule.conditions:
        field = condition.field.removesuffix(f".{ANY_FIELD}")
        # An approving rule needs the exact letter case.
        names = set(field.split("."))
        candidates = [each for each in schemas if restricts or names <= property_names(subschemas(each))]
        candidates = [each for each in candidates if _has_field(each, field)]
        syntax = _IN_LOCATION if condition.is_path or condition.is_url else _IN_OTHER_VALUE
        if found := syntax.search(expand_home(condition.value)):
            hint = "Write the value itself, and one rule for each. Only a leading ~ or $HOME is expanded."
            yield f'"{shorten(found[0])}" is not expanded in a rule, and matches only that text', hint
        elif schemas and field != ANY_FIELD and not candidates:
            yield f'no tool that it matches has "{shorten(field)}"', _suggest_field(field, schemas)
        elif candidates:
            fields = (lookup(each, "properties", condition.field) for each in candidates)
            if not any(_may_hold(condition, each, restricts) for each in fields):
                reason = f'"{shorten(field)}" never has such a value'
                yield reason, "Run `skillrack show` to see its type. A rule cannot compare numbers."


def _may_hold(condition: Condition, schema: Any, restricts: bool) -> bool:
    """Whether a value that `schema` allows may meet the condition. Only choices, booleans and numbers are judged."""
    match schema:
        case {"anyOf": list(options)}:
            return any(_may_hold(condition, option, restricts) for option in options)
        case {"enum": list(values)}:
            pass
        case {"type": "boolean"}:
            values = [True, False]
        case {"type": "null"}:
            values = [None]
        case {"type": "integer" | "number"}:
            return bool(_NUMBER_GLOB.fullmatch(condition.value))
        case _:
            return True
    rules = [Rule("", "*", (condition,))]
    calls = [{condition.field: value} for value in values]
    if restricts:
        return RestrictedValues(calls, {}, PathContext(), lambda: None).first_match(rules) is not None
    return any(approves(rules, call, PathContext()) for call in calls)


def _suggest_field(field: str, schemas: Sequence[JsonObject]) -> str:
    suggestion = did_you_mean(field, (name for schema in schemas for name in schema.get("properties", ())))
    return suggestion or "Run `skillrack show` to see a tool's arguments."


def _lines_of_strings(path: str) -> dict[str, list[int]]:
    lines: dict[str, list[int]] = {}
    with suppress(OSError):
        raw, _ = read_bounded(os.path.expanduser(path), limits.CONFIG_BYTES)
        for number, line in enumerate(raw.splitlines(), 1):
            for text in re.findall(r'"([^"]*)"', line.decode(errors="replace")):
                lines.setdefault(text, []).append(number)
    return lines


def _unmatched(
    layer: Policy, entries: Sequence[Entry], servers: Collection[str], unlisted: list[str]
) -> Iterator[tuple[str, str, str]]:
    """Yield each pattern or field name that matches nothing, with a message and a hint."""
    overrides = {"hidden_arguments": layer.hidden_arguments, "fixed_arguments": layer.fixed_arguments}
    overrides["destinations"] = layer.destinations
    lists = {"allow": layer.allow or (), "auto_approve": layer.auto_approve, "deny": layer.deny, "ask": layer.ask}
    names = [*(entry.name for entry in entries), *(f"server:{id}" for id in servers)]
    for key, texts in (*lists.items(), ("roles", layer.roles), ("trusted", layer.trusted), *overrides.items()):
        restricts = key not in ("allow", "auto_approve", "trusted")
        for text in texts:
            rule = parse_rule(text)
            pattern = matcher((rule.tools,))
            # A rule that restricts goes by any of a tool's names, as it does in a call.
            matches = pattern.matches_any_name if restricts else pattern.matches_final_name
            is_open = _may_match_later(rule.tools, servers, unlisted)
            schemas = [] if is_open else [entry.tool.input_schema for entry in filter(matches, entries)]
            for reason, hint in condition_problems(rule, schemas, restricts=restricts):
                yield text, f'"{key}" contains "{shorten(text)}", but {reason}.', hint
            if not (schemas or is_open or any(map(name_test([rule.tools]), _BUILT_IN))):
                hint = did_you_mean(rule.tools, names) or _REMOVE_HINT
                yield text, f'"{key}" contains "{shorten(text)}", which matches no tool.', hint
            for field in overrides[key][text] if schemas and key in overrides else ():
                if not any(_has_field(schema, field) for schema in schemas):
                    message = f'"{key}" names "{shorten(field)}", which is not an argument of "{shorten(text)}".'
                    yield field, message, _suggest_field(field, schemas)


def _may_match_later(pattern: str, servers: Collection[str], unlisted: list[str]) -> bool:
    """Whether the pattern could match a tool that is not known yet, such as one of the `unlisted` servers."""
    if pattern.startswith("kind:"):
        return pattern != "kind:mcp" or bool(unlisted) or not servers
    if pattern.startswith("server:"):
        return any(map(name_test([pattern.removeprefix("server:")]), unlisted))
    start = re.split(r"[*?\[]", pattern)[0]
    has_wildcard = start != pattern
    prefixes = (f"{alias}__" for id in unlisted for alias in (id, sanitize(id)))
    return any(start.startswith(prefix) or (has_wildcard and prefix.startswith(start)) for prefix in prefixes)


def _has_field(schema: JsonObject, field: str) -> bool:
    """Whether hiding the field changes the schema. This uses the same matching as a real call."""
    return hide_fields(schema, [tuple(field.split("."))]) != hide_fields(schema, [])
