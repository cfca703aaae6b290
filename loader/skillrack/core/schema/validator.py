"""Validation that never fetches a reference, never repeats a value in a message, and takes bounded time.

jsonschema-rs gives every verdict. It cannot be interrupted, so it runs in the host only where `cost` predicts that the
work is short, and otherwise in a worker process, which runs `check_in_worker`.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import jsonschema_rs
from jsonschema_rs import ValidationErrorKind as Kind

from skillrack.core.schema.cost import MAX_HOST_STEPS, Cost
from skillrack.core.schema.problems import BacktrackLimitError, Checked, Options, check
from skillrack.core.schema.references import References
from skillrack.core.schema.traversal import REFERENCE_KEYWORDS, children, format_path
from skillrack.support import jsondata, limits
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import shorten

if TYPE_CHECKING:
    # A worker imports this module, and starts sooner without asyncio.
    from skillrack.support.workers import WorkerPool

# Enough for an ordinary pattern on a short text, and over in microseconds.
_HOST_BACKTRACKS = 1_000
_WORKER_BACKTRACKS = 1_000_000


class _TooManyStepsError(Exception):
    pass


class Validator:
    """A compiled schema.

    Raises:
        ValueError: The schema is not valid. The text says why.
    """

    def __init__(self, schema: Mapping[str, Any], backtracks: int = _HOST_BACKTRACKS) -> None:
        root = dict(schema)
        self._text = jsondata.compact(root)
        self._root = _apply_nullable(root) if '"nullable":true' in self._text else root
        if any(keyword in self._text for keyword in REFERENCE_KEYWORDS):
            self._references.require_short_chains()
        self._backtracks = backtracks
        self._compiled = _compile(self._root, backtracks)

    @cached_property
    def passes_quick_check(self) -> Callable[[Any], bool]:
        """A function that never takes long, and is only true of valid values. If it is false, check the value."""
        if self._cost.is_linear:
            return self._compiled.is_valid
        return lambda value: self._cost.has_quick_verdict(value) and self._compiled.is_valid(value)

    async def check(self, value: Any, options: Options, workers: "WorkerPool", owner: Hashable) -> Checked:
        """Return `value` with its repairs and errors. Passing a limit is an error."""
        if checked := self._check_in_host(value, options):
            return checked
        answer = await workers.run(owner, schema=self._text, value=value, options=options)
        if "error" in answer:
            return Checked(value, [("", f"it could not be checked: {answer['error']}")])
        return Checked(answer.get("value", value), [(path, message) for path, message in answer["errors"]])

    def _check_in_host(self, value: Any, options: Options) -> Checked | None:
        """Return None as soon as the check could take long."""
        steps = 0.0

        def find_errors(value: Any) -> list[jsonschema_rs.ValidationError] | None:
            nonlocal steps
            if self.passes_quick_check(value):
                return None
            steps += self._cost.steps(value)
            if steps > MAX_HOST_STEPS:
                raise _TooManyStepsError
            return self._find_errors(value)

        with suppress(_TooManyStepsError, BacktrackLimitError, RecursionError):
            checked = check(find_errors, self._references, value, options)
            return None if self._may_be_undecided(checked) else checked
        return None

    def check_without_limit(self, value: Any, options: Options) -> Checked:
        """Return the outcome for `value`, however long that takes. Raises BacktrackLimitError."""
        checked = check(self._find_errors, self._for_errors[1], value, options)
        if self._may_be_undecided(checked):
            for pattern in self._cost.backtracking_patterns:
                _require_verdicts(_compile({"pattern": pattern}, self._backtracks), checked.value)
        return checked

    def _may_be_undecided(self, checked: Checked) -> bool:
        """Return whether a value has passed with a hidden field missing, and a pattern may have given up on it.

        jsonschema-rs reports such a pattern only if the value has no other error, and the missing field is one.
        """
        return bool(
            not checked.errors and self._cost.backtracking_patterns and not self._compiled.is_valid(checked.value)
        )

    def _find_errors(self, value: Any) -> list[jsonschema_rs.ValidationError] | None:
        return None if self._compiled.is_valid(value) else list(self._for_errors[0].iter_errors(value))

    @cached_property
    def _references(self) -> References:
        return References(self._root)

    @cached_property
    def _cost(self) -> Cost:
        return Cost(self._references)

    @cached_property
    def _for_errors(self) -> tuple[jsonschema_rs.Validator, References]:
        """The form of the schema whose errors are listed."""
        # Drafts 4 and 6 have no `if`.
        if self._cost.may_multiply and not re.search("/draft-0[46]/", self._text):
            with suppress(ValueError):
                root = _with_tags_first(self._root)
                return _compile(root, self._backtracks), References(root)
        return self._compiled, self._references


def check_in_worker(schema: str, value: Any, options: list[Any]) -> JsonObject:
    """Return the `errors` of `value`, and the `value` itself if it was repaired, or else one `error`."""
    hidden, *others = options
    try:
        checked = _worker_validator(schema).check_without_limit(value, Options(tuple(map(tuple, hidden)), *others))
    except BacktrackLimitError:
        reason = f"it needs more than the limit of {_WORKER_BACKTRACKS:,} backtracking steps to match a pattern"
    except MemoryError:
        reason = f"it needs more than the limit of {limits.format_size(limits.VALIDATION_MEMORY)} of memory"
    except RecursionError:
        reason = "it is nested too deeply for this schema"
    else:
        return {"errors": checked.errors} | ({} if checked.value is value else {"value": checked.value})
    return {"error": reason}


@lru_cache(maxsize=16)
def _worker_validator(schema: str) -> Validator:
    return Validator(json.loads(schema), _WORKER_BACKTRACKS)


def _compile(schema: JsonObject, backtracks: int) -> jsonschema_rs.Validator:
    # A pattern that passes this limit neither matches nor fails to, so `not` cannot turn it into a pass.
    patterns = jsonschema_rs.FancyRegexOptions(backtrack_limit=backtracks)
    try:
        # With a mask, no message repeats the value, which may be a secret.
        return jsonschema_rs.validator_for(
            schema, offline=True, validate_formats=False, mask="it", pattern_options=patterns
        )
    except jsonschema_rs.ValidationError as error:
        where = format_path(tuple(error.instance_path))
        raise ValueError(shorten(f"at {where}, {error.message}" if where else error.message, 300)) from None


def _require_verdicts(pattern: jsonschema_rs.Validator, value: Any) -> None:
    """Raise BacktrackLimitError if `pattern` gives up on any text or key in `value`."""
    if isinstance(value, dict | list):
        for member in [*value, *value.values()] if isinstance(value, dict) else value:
            _require_verdicts(pattern, member)
    elif any(isinstance(error.kind, Kind.BacktrackLimitExceeded) for error in pattern.iter_errors(value)):
        raise BacktrackLimitError


def _with_tags_first(root: JsonObject) -> JsonObject:
    """Return an equivalent schema in which a branch of a union is not entered if a tag, such as `op`, rules it out.

    jsonschema-rs lists all errors of every branch, which in a recursive union multiplies the work at each level.
    """
    references = References(jsondata.sanitize(root))
    for schema in references.schemas:
        for keyword in ("anyOf", "oneOf"):
            if not isinstance(schema.get(keyword), list):
                continue
            choices = [_choices_by_property(references, branch) for branch in schema[keyword]]
            counts = Counter(name for each in choices for name in each)
            for index, each in enumerate(choices):
                tags = {"properties": {name: held for name, held in each.items() if counts[name] > 1}}
                schema[keyword][index] = {"if": tags, "then": schema[keyword][index], "else": tags}
        if isinstance(schema.get("$ref"), str):
            schema["$ref"] = re.sub(r"/(anyOf|oneOf)/\d+", r"\g<0>/then", schema["$ref"])
    return references.root


def _choices_by_property(references: References, branch: Any) -> JsonObject:
    """Return the `const` or `enum` of each property of `branch` that has one."""

    def resolve(schema: Any) -> JsonObject:
        target = references.targets(schema).get("$ref")
        schema = target.schema if target else schema
        # In draft 7, the keywords beside a reference have no effect.
        return schema if isinstance(schema, dict) and "$ref" not in schema else {}

    return {
        str(path[1]): {keyword: resolve(schema)[keyword]}
        for path, schema in children(resolve(branch), ["properties"])
        for keyword in ("enum", "const")
        if keyword in resolve(schema)
    }


def _apply_nullable(root: JsonObject) -> JsonObject:
    """Return a copy in which OpenAPI's `nullable: true` takes effect. JSON Schema alone would ignore it."""
    references = References(jsondata.sanitize(root))
    # Branches cannot be moved while a pointer leads through one.
    pointers = " ".join(str(schema.get("$ref")) for schema in references.schemas)
    movable = ["$ref", "const", "allOf", "anyOf", "oneOf"]
    has_pinned_branches = any(f"/{keyword}/" in pointers for keyword in movable)
    for schema in references.schemas:
        if schema.get("nullable") is not True:
            continue
        types = schema.get("type")
        if isinstance(types, str | list) and "null" not in types:
            schema["type"] = [types, "null"] if isinstance(types, str) else [*types, "null"]
        if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
            schema["enum"].append(None)
        if not has_pinned_branches and (moved := {name: schema.pop(name) for name in movable if name in schema}):
            schema["anyOf"] = [moved, {"type": "null"}]
    return references.root
