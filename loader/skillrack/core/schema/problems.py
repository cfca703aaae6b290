"""Turning the errors of jsonschema-rs into messages, and into the three repairs of arguments.

1. Text where the field takes none is read as JSON, or as a value in Python's spelling.
2. `null`, also as text, for an optional field that does not accept it is left out. For a read-only tool, so is `""`.
3. A required field that is missing gets its default, if that fits.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from jsonschema_rs import ValidationError
from jsonschema_rs import ValidationErrorKind as Kind

from skillrack.core.schema.fields import Fields, drop_fields, fields_below
from skillrack.core.schema.references import References
from skillrack.core.schema.traversal import (
    DIRECT_KEYWORDS,
    ITEM_KEYWORDS,
    MAP_KEYWORDS,
    PROPERTY_KEYWORDS,
    TYPE_NAMES,
    Path,
    format_path,
    member,
    reachable,
)
from skillrack.support import jsondata
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import did_you_mean, shorten

# More problems than this tell a model nothing new.
MAX_PROBLEMS = 20
# A repair can bring up more errors, in decoded text or under a condition that it makes true.
_MAX_ROUNDS = 10

_UNKNOWN_FIELD = "there is no such field"
_REQUIRED = "it is required"
_NO_REPAIR = object()
_LEAVE_OUT = object()


class BacktrackLimitError(Exception):
    """A pattern has given up, so the value has no verdict."""


class Options(NamedTuple):
    """How to check one value."""

    hidden: Fields = ()
    """The fields that may be missing although the schema requires them. No repair brings one in."""
    repair: bool = False
    read_only: bool = False
    """Whether the tool is read-only. For another tool, `""` may be meant to clear a value."""
    suggest: Sequence[str] = ()
    """The names to suggest for an unknown field at the top level."""


class Checked(NamedTuple):
    """The outcome of a check."""

    value: Any
    """The value with its repairs. It is the very object that was given if there are none."""
    errors: list[tuple[str, str]]
    """The first fields that do not fit, each as a dotted path with what is wrong."""


class _Problem(NamedTuple):
    path: Path
    message: str
    repair: Any = _NO_REPAIR
    """The new value, or _LEAVE_OUT."""
    is_other_type: bool = False
    is_other_tag: bool = False


def check(
    find_errors: Callable[[Any], list[ValidationError] | None], references: References, value: Any, options: Options
) -> Checked:
    """Repair a copy of `value` as far as `options` allow, and say what is still wrong with it.

    Args:
        find_errors: Returns the errors of a value, or None if it is valid.
        references: The index of the schema that those errors refer to.
        value: Plain JSON data. It is not changed.
        options: How to check it.

    Raises:
        BacktrackLimitError: A pattern has given up.
    """
    reader = _ErrorReader(references, options)
    for round_number in range(_MAX_ROUNDS + 1):
        if (errors := find_errors(value)) is None:
            return Checked(value, [])
        # A refusal stands even if no field can be named for it.
        problems = reader.problems(errors) if errors else [_Problem((), "it does not fit the schema")]
        repairs = reader.repairs(problems)
        if not repairs or round_number == _MAX_ROUNDS:
            break
        if jsondata.too_deep(repaired := _with_repairs(value, repairs)):
            return Checked(value, [("", f"it {jsondata.TOO_DEEP}")])
        value = repaired
    return Checked(value, [_describe(problem, options.suggest) for problem in problems[:MAX_PROBLEMS]])


def _with_repairs(value: Any, repairs: dict[Path, Any]) -> Any:
    value = jsondata.copy(value)
    for path, repair in repairs.items():
        parent = reduce(getitem, path[:-1], value)
        if repair is _LEAVE_OUT:
            del parent[path[-1]]
        else:
            parent[path[-1]] = repair
    return value


def _describe(problem: _Problem, suggest: Iterable[str]) -> tuple[str, str]:
    message = shorten(problem.message, 500)
    if message == _UNKNOWN_FIELD and len(problem.path) == 1 and (guess := did_you_mean(str(problem.path[0]), suggest)):
        message = f"{message}. {guess}"
    return format_path(problem.path), message


class _ErrorReader:
    """Reads the errors of one value, in each round of its repairs."""

    def __init__(self, references: References, options: Options) -> None:
        self._references = references
        self._options = options
        self._empty_values = (None, "") if options.read_only else (None,)
        self._defaulted: set[Path] = set()
        """The fields that have been given their default, so that no field gets it twice."""
        self._decoded: dict[tuple[Path, str], Any] = {}
        """Each branch of a union asks for the value of the same text, which may be long."""
        self._python_chars = 0

    def problems(self, errors: list[ValidationError]) -> list[_Problem]:
        return [problem for error in errors for problem in self._read(error)]

    def repairs(self, problems: list[_Problem]) -> dict[Path, Any]:
        """Return the changes for the next round. A default that has turned out not to fit is taken back first."""
        unfit = [each.path[:end] for each in problems for end in range(len(each.path) + (each.message != _REQUIRED))]
        if taken_back := sorted(self._defaulted.intersection(unfit), key=len, reverse=True):
            return dict.fromkeys(taken_back, _LEAVE_OUT)
        repairable = [each for each in problems if each.repair is not _NO_REPAIR]
        self._defaulted.update(each.path for each in repairable if each.message == _REQUIRED)
        return {each.path: each.repair for each in repairable}

    def _read(self, error: ValidationError) -> Iterator[_Problem]:
        path = tuple(error.instance_path)
        match error.kind:
            case Kind.BacktrackLimitExceeded():
                raise BacktrackLimitError
            case Kind.AnyOf(context) | Kind.OneOfNotValid(context) if context:
                branches = [self.problems(branch) for branch in context]
                if isinstance(error.instance, str):
                    # A field that takes any text at all keeps the text that it got.
                    branches = [each for each in branches if not any(p.is_other_type for p in each)] or branches
                yield from min(branches, key=lambda branch: _distance(branch, len(path)))
            case Kind.Required(name):
                if () not in self._hidden((*path, name)):
                    yield _Problem((*path, name), _REQUIRED, self._default(error, (*path, name)))
            case Kind.AdditionalProperties(names) | Kind.UnevaluatedProperties(names):
                yield from (_Problem((*path, name), _UNKNOWN_FIELD) for name in names)
            case Kind.PropertyNames(inner):
                yield _Problem((*path, str(inner.instance)), f"its name does not fit: {inner.message}")
            case _:
                yield self._read_assertion(error, path)

    def _read_assertion(self, error: ValidationError, path: Path) -> _Problem:
        message = error.message
        types = None
        choices = None
        is_tag = False
        match error.kind:
            case Kind.Type():
                types = error.kind.types
            case Kind.Constant(choice):
                choices = [choice]
                is_tag = True
            case Kind.Enum():
                choices = error.kind.options
                # The `else` is the one that `_with_tags_first` adds to a branch.
                is_tag = len(choices) == 1 or error.evaluation_path[-4:-3] == ["else"]
                message = f"it is not one of {jsondata.readable(choices)}"
            case Kind.Contains():
                message = "none of its items fits the schema under contains"
            case Kind.FalseSchema():
                types = []
                message = _UNKNOWN_FIELD if path and isinstance(path[-1], str) else "it is not allowed"
        value = error.instance
        is_other_type = types is not None or (choices is not None and type(value) not in map(type, choices))
        repair = _NO_REPAIR
        if self._options.repair and path:
            if isinstance(value, str) and is_other_type:
                decoded = self._decode(value, path)
                repair = decoded if _fits(decoded, types, choices) else _NO_REPAIR
                value = None if decoded is None else value
            if repair is _NO_REPAIR and value in self._empty_values and self._is_optional(error, path):
                repair = _LEAVE_OUT
        return _Problem(path, message, repair, is_other_type, is_tag)

    def _hidden(self, path: Path) -> Fields:
        return reduce(fields_below, (key for key in path if isinstance(key, str)), self._options.hidden)

    def _decode(self, text: str, path: Path) -> Any:
        """Return the value that `text` spells, or _NO_REPAIR."""
        if (path, text) not in self._decoded:
            value = _parse(text)
            if value is _NO_REPAIR and self._python_chars + len(text) <= jsondata.MAX_PYTHON_CHARS:
                self._python_chars += len(text)
                value = _parse(jsondata.from_python(text))
            drop_fields(value, self._hidden(path))
            self._decoded[path, text] = value
        return self._decoded[path, text]

    def _is_optional(self, error: ValidationError, path: Path) -> bool:
        """Return whether the field of `error` is a declared property that nothing requires."""
        parts = self._parts(self._schemas_at(error, len(path) - 1))
        is_declared = any(path[-1] in part.get("properties", ()) for part in parts)
        return is_declared and not any(path[-1] in part.get("required", ()) for part in parts)

    def _default(self, error: ValidationError, path: Path) -> Any:
        if self._options.repair and path not in self._defaulted and error.evaluation_path[-1] == "required":
            holders = self._parts(self._schemas_at(error, len(path) - 1))
            for part in self._parts([holder.get("properties", {}).get(path[-1]) for holder in holders]):
                if "default" in part:
                    default = jsondata.sanitize(part["default"])
                    drop_fields(default, self._hidden(path))
                    return default
        return _NO_REPAIR

    def _schemas_at(self, error: ValidationError, depth: int) -> list[Any]:
        """Return the schemas that led to `error`, and that apply to the value at `depth` of its instance path."""
        schema: Any = self._references.root
        found = [] if depth else [schema]
        steps = iter(error.evaluation_path)
        for keyword in map(str, steps):
            target = self._references.targets(schema).get(keyword)
            schema = target.schema if target else member(schema, keyword)
            if keyword in MAP_KEYWORDS or (keyword in DIRECT_KEYWORDS and isinstance(schema, list)):
                schema = member(schema, str(next(steps, "")))
            depth -= keyword in PROPERTY_KEYWORDS or keyword in ITEM_KEYWORDS
            if depth == 0:
                found.append(schema)
        return found

    def _parts(self, schemas: list[Any]) -> list[JsonObject]:
        """Return `schemas` with those that they include through a reference or `allOf`."""
        return reachable(schemas, lambda schema: self._references.applied(schema, ["allOf"]))


def _parse(value: Any) -> Any:
    try:
        while isinstance(value, str):
            value = jsondata.parse(value, strict=False)
    except ValueError:
        return _NO_REPAIR
    return value


def _fits(value: Any, types: list[str] | None, choices: list[Any] | None) -> bool:
    if choices is not None:
        return value in choices
    kind = int if isinstance(value, float) and value.is_integer() else type(value)
    return any(name in (types or ()) for name in TYPE_NAMES.get(kind, ()))


def _distance(problems: list[_Problem], depth: int) -> tuple[int, ...]:
    """Return a sort key for the branches of a union at `depth`, by which the one that the caller meant comes first."""
    left = [each for each in problems if each.repair is _NO_REPAIR]
    return (
        any(each.is_other_type and len(each.path) == depth for each in left),
        sum(each.is_other_tag and len(each.path) == depth + 1 for each in left),
        sum(len(each.path) <= depth + 1 for each in left),
        len(left),
        len({each.path for each in problems if each.repair is _LEAVE_OUT or each.message == _REQUIRED}),
        len(problems),
    )
