"""Predicting the work of jsonschema-rs, which holds the GIL and cannot be interrupted. In doubt, it is a lot."""

import math
import re
import time
from functools import cached_property
from itertools import islice
from typing import Any

import jsonschema_rs

from skillrack.core.schema.references import References
from skillrack.core.schema.traversal import (
    DEPENDENT_KEYWORDS,
    ITEM_KEYWORDS,
    PROPERTY_KEYWORDS,
    SAME_VALUE_KEYWORDS,
    children,
    well_formed,
)
from skillrack.support import jsondata
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import shorten

# A step is the work of reporting one error, some microseconds. Few values fail more than a small part of their checks.
MAX_HOST_STEPS = 15_000
_COPIED_VALUES_PER_STEP = 20
_COPIED_TEXT_PER_STEP = 5_000
_COPIED_SCHEMA_PER_STEP = 100
# With this many checks for each value, validation costs about as much as parsing the value did.
_MAX_CHEAP_CHECKS = 50
_MAX_EXPANDED_SCHEMAS = 300
# The prediction runs in the host too, so it gives up after visiting this many schemas.
_MAX_VISITED_SCHEMAS = 100_000
_MAX_SHORT_CHARS = 2_000
_APPLYING_KEYWORDS = (*SAME_VALUE_KEYWORDS, *PROPERTY_KEYWORDS, *ITEM_KEYWORDS, "propertyNames")
# Each entry of these is tried for every object.
_SCANNED_KEYWORDS = ("patternProperties", "dependentRequired", *DEPENDENT_KEYWORDS)
# An error or a repair holds a copy of these.
_COPIED_KEYWORDS = ("enum", "const", "not", "pattern", "default", "required", "dependentRequired", "dependencies")
# Each of these checks the schemas beside it again, so the work doubles wherever they nest.
_UNEVALUATED_KEYWORDS = frozenset(("unevaluatedProperties", "unevaluatedItems"))
_MAX_UNEVALUATED = 3

# Lookaround, backreferences, word boundaries, possessive quantifiers, and special groups such as atomic ones.
_BACKTRACKING = re.compile(r"\(\?(<?[=!]|[>(~&R\d]|P[=>])|\(\*|\\[1-9kgbBGKRZ<>]|(?<!\\)[*+?}]\+")
_LARGE_COUNTS = re.compile(r"[{,]\d{3}|\)\{\d*,?\d\d|\)\{\d.*\)\{\d")
_MAX_CHEAP_PATTERN_CHARS = 500
_MAX_REPETITIONS = 1_000

# An ordinary pattern compiles in microseconds, and one such as \p{L}{200} in about 30 ms.
_MAX_COMPILE_SECONDS = 0.5
# One pattern cannot be interrupted, so its length is limited. Ignoring case costs up to 0.2 ms for each character.
_MAX_PATTERN_CHARS = 50_000
_MAX_CASELESS_PATTERN_CHARS = 2_000
_IGNORES_CASE = re.compile(r"\(\?[a-hj-zA-Z\s]*+i")


class Cost:
    """What it takes to check values against one schema."""

    def __init__(self, references: References) -> None:
        self._references = references
        self._groups = _groups(references)
        self.may_multiply = self._groups is None
        """Whether the work may grow exponentially with the depth of a value."""
        patterns = {pattern for schema in references.schemas for pattern in _patterns(schema)}
        self.backtracking_patterns = list(filter(_BACKTRACKING.search, patterns))
        self._is_unbounded = self.may_multiply or any(map(_repeats_often, self.backtracking_patterns))
        self._has_few_checks = not self._is_unbounded and _has_few_checks(references)
        self._has_costly_keyword = any(map(_has_costly_keyword, references.schemas))
        self.is_linear = self._has_few_checks and not self._has_costly_keyword
        """Whether the verdict on any value is quick."""

    def has_quick_verdict(self, value: Any) -> bool:
        """Return whether it takes little longer to decide on `value`, without listing errors, than to read it."""
        return self._is_short(value) if self._has_few_checks else self.steps(value) <= MAX_HOST_STEPS

    def steps(self, value: Any) -> float:
        """Return the most steps that listing the errors of `value` takes, or infinity if they are too many."""
        steps = 0.0
        pending = [(value, 1)]
        for each, depth in pending:
            members = each.values() if isinstance(each, dict) else each if isinstance(each, list) else ()
            chars = len(each) if isinstance(each, str) else sum(map(len, each)) if isinstance(each, dict) else 0
            # The errors of each value around this one hold a copy of it.
            copies = depth * (1 / _COPIED_VALUES_PER_STEP + chars / _COPIED_TEXT_PER_STEP)
            steps += self._steps_per_value * (1 + copies)
            if max(steps, len(pending) + len(members)) > MAX_HOST_STEPS:
                return math.inf
            pending += [(member, depth + 1) for member in members]
        return steps if self._is_short(value) else math.inf

    def _is_short(self, value: Any) -> bool:
        """Return whether the part of `value` that a costly keyword may apply to is short."""
        if not self._has_costly_keyword:
            return True
        if isinstance(value, dict):
            value = {name: member for name, member in value.items() if name not in self._cheap_properties}
        return len(jsondata.compact(value)) <= _MAX_SHORT_CHARS

    @cached_property
    def _steps_per_value(self) -> float:
        if self._is_unbounded or not self._groups:
            return math.inf
        steps = {id(schema): _count_steps(well_formed(schema)) for schema in self._references.schemas}
        return max(sum(steps[id(schema)] for schema in group) for group in self._groups)

    @cached_property
    def _cheap_properties(self) -> set[str]:
        """The properties at the top level to which no costly keyword applies, so that their values may be long."""
        root = self._references.root

        def is_cheap(schema: JsonObject) -> bool:
            applied = _expand(self._references, schema, _APPLYING_KEYWORDS)
            return applied is not None and not any(map(_has_costly_keyword, applied))

        if "$ref" in root or not is_cheap(root | {"properties": {}}):
            return set()
        properties = islice(children(root, ["properties"]), _MAX_VISITED_SCHEMAS // _MAX_EXPANDED_SCHEMAS)
        return {str(path[1]) for path, schema in properties if is_cheap(schema)}


def is_simple(references: References) -> bool:
    """Return whether the number of checks for each part of a value stays small."""
    return _groups(references) is not None and _has_few_checks(references)


def _has_few_checks(references: References) -> bool:
    checks = {id(schema): _count_checks(well_formed(schema)) for schema in references.schemas}
    for schema in references.schemas:
        parts = _expand(references, schema, SAME_VALUE_KEYWORDS)
        if parts is None or sum(checks[id(part)] for part in parts) > _MAX_CHEAP_CHECKS:
            return False
    return True


def _groups(references: References) -> list[list[JsonObject]] | None:
    """For each schema, return all that it may apply to any one value, with repetitions. None means too many."""
    groups = []
    visited = 0
    for schema in references.schemas:
        # The target of a dynamic reference depends on the value, so its checks cannot be counted.
        if "$dynamicRef" in schema or "$recursiveRef" in schema:
            return None
        group = _expand(references, schema, SAME_VALUE_KEYWORDS)
        if group and _visits_members_twice(group):
            # Repeated visits multiply from level to level, so they are only harmless above few levels.
            group = _expand(references, schema, _APPLYING_KEYWORDS)
        if group is None or sum(not _UNEVALUATED_KEYWORDS.isdisjoint(each) for each in group) > _MAX_UNEVALUATED:
            return None
        groups.append(group)
        visited += len(group)
        if visited > _MAX_VISITED_SCHEMAS:
            return None
    return groups


def _expand(references: References, schema: JsonObject, keywords: tuple[str, ...]) -> list[JsonObject] | None:
    """Return `schema` and all that it applies through `keywords`, with repetitions, or None if there are too many."""
    found = [schema]
    for each in found:
        found += islice(references.applied(each, keywords), _MAX_EXPANDED_SCHEMAS)
        if len(found) > _MAX_EXPANDED_SCHEMAS:
            return None
    return found


def _visits_members_twice(group: list[JsonObject]) -> bool:
    """Return whether more than one schema may apply to the same property or item of a value."""
    if any(keyword in each for each in group for keyword in ("patternProperties", "contains", *_UNEVALUATED_KEYWORDS)):
        return True
    return any(
        sum(any(keyword in each for keyword in keywords) for each in group) > 1
        for keywords in (PROPERTY_KEYWORDS, ITEM_KEYWORDS)
    )


def _count_checks(schema: JsonObject) -> int:
    options = schema.get("enum", ())
    # Only an enum of strings is looked up in a hash table.
    compared = 0 if all(isinstance(option, str) for option in options) else len(options)
    return 1 + compared + sum(len(schema[keyword]) for keyword in _SCANNED_KEYWORDS if keyword in schema)


def _count_steps(schema: JsonObject) -> float:
    copied = jsondata.compact([schema[keyword] for keyword in _COPIED_KEYWORDS if keyword in schema])
    return _count_checks(schema) + len(schema.get("required", ())) + len(copied) / _COPIED_SCHEMA_PER_STEP


def _has_costly_keyword(schema: JsonObject) -> bool:
    """Return whether a keyword of `schema` may take much longer than reading the value."""
    if schema.get("uniqueItems") or not _UNEVALUATED_KEYWORDS.isdisjoint(schema):
        return True
    return any(
        len(pattern) > _MAX_CHEAP_PATTERN_CHARS or _BACKTRACKING.search(pattern) or _LARGE_COUNTS.search(pattern)
        for pattern in _patterns(schema)
    )


def _repeats_often(pattern: str) -> bool:
    """Return whether `pattern` may run for long without backtracking, which the limit on backtracking cannot stop."""
    counts = (max(1.0, float(count)) for count in re.findall(r"\)\{(\d+)", pattern))
    return math.prod(counts) > _MAX_REPETITIONS


def _patterns(schema: JsonObject) -> list[str]:
    if "pattern" not in schema and "patternProperties" not in schema:
        return []
    schema = well_formed(schema)
    return [schema.get("pattern", ""), *schema.get("patternProperties", ())]


def require_quick_compilation(schema: JsonObject) -> None:
    """Compile the patterns of `schema` one at a time, and raise ValueError as soon as they pass a limit."""
    if '"pattern' not in jsondata.compact(schema):
        return
    patterns = {pattern for part in References(schema).schemas for pattern in _patterns(part)}
    start = time.thread_time()
    for pattern in patterns:
        limit = _MAX_CASELESS_PATTERN_CHARS if _IGNORES_CASE.search(pattern) else _MAX_PATTERN_CHARS
        if len(pattern) > limit:
            raise ValueError(f'the pattern "{shorten(pattern, 40)}" is longer than the limit of {limit:,} characters')
        if time.thread_time() - start > _MAX_COMPILE_SECONDS:
            raise ValueError(f"its patterns take longer to compile than the limit of {_MAX_COMPILE_SECONDS:g} s")
        # Only the time counts here, because `repair_schema` deals with a pattern that does not compile.
        can_compile(pattern)


def can_compile(pattern: str) -> bool:
    """Return whether jsonschema-rs can compile `pattern`."""
    try:
        jsonschema_rs.validator_for({"pattern": pattern})
    except ValueError:
        return False
    return True
