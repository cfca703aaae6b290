"""JSON Schema checks that never fetch a reference and never echo a value."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any
from urllib.parse import unquote

import jsonschema_rs
from jsonschema_rs import ValidationErrorKind as Kinds

from skillrack.types import jsondata
from skillrack.types.text import did_you_mean, shorten

Path = tuple[str | int, ...]

# More faults than this tell a model nothing new, and each costs time.
_MOST_FAULTS = 20

_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "contains", "propertyNames")
_HOLD_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
BRANCH_KEYWORDS = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
"""The keywords whose schemas describe the same value as the schema that holds them."""


class Validator:
    """A compiled schema. Raises ValueError, with the reason, for one that is not valid."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        try:
            self._validator = jsonschema_rs.validator_for(dict(schema), offline=True, validate_formats=False, mask="it")
        except jsonschema_rs.ValidationError as error:
            where = format_path(tuple(error.instance_path))
            raise ValueError(shorten(f"at {where}, {error.message}" if where else error.message, 300)) from None
        self.is_valid = self._validator.is_valid

    def errors(
        self, value: Any, suggest: Iterable[str] = (), ignore: Callable[[Path], bool] | None = None
    ) -> Iterator[tuple[Path, str]]:
        """Each field at fault, with what is wrong. An unknown one is answered with the nearest in `suggest`."""
        faults = self._faults(self._validator.iter_errors(value), suggest)
        return islice((fault for fault in faults if not (ignore and ignore(fault[0]))), _MOST_FAULTS)

    def _faults(
        self, errors: Iterable[jsonschema_rs.ValidationError], suggest: Iterable[str]
    ) -> Iterator[tuple[Path, str]]:
        for error in errors:
            path, kind = tuple(error.instance_path), error.kind
            if isinstance(kind, Kinds.Required):
                yield (*path, kind.property), "it is required"
            elif isinstance(kind, Kinds.AdditionalProperties):
                for name in kind.unexpected:
                    guess = None if path else did_you_mean(name, suggest)
                    yield (*path, name), f"there is no such field. {guess}" if guess else "there is no such field"
            elif isinstance(kind, Kinds.Enum):
                yield path, shorten(f"it is not one of {jsondata.readable(kind.options)}", 500)
            elif isinstance(kind, Kinds.AnyOf | Kinds.OneOfNotValid) and kind.context:
                # The branch of the value's own type is the one that the caller meant.
                meant = [
                    branch
                    for branch in kind.context
                    if not any(each.kind.name == "type" and tuple(each.instance_path) == path for each in branch)
                ]
                yield from self._faults(sorted(meant or kind.context, key=len)[0], suggest)
            else:
                yield path, shorten(error.message, 300)


def format_path(path: Path) -> str:
    return shorten(".".join(map(str, path)))


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """`schema` and every schema in it, but not data such as defaults that only looks like one."""
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for key in (*_HOLD_SCHEMAS, *BRANCH_KEYWORDS):
            if key in schema:
                yield from subschemas(schema[key])
        for key in _HOLD_SCHEMAS_BY_NAME:
            if isinstance(schema.get(key), dict):
                yield from subschemas(list(schema[key].values()))


def split_pointer(reference: str) -> list[str]:
    return [unquote(part).replace("~1", "/").replace("~0", "~") for part in reference.split("/")[1:]]


def resolve_ref(root: dict[str, Any], reference: Any) -> Any:
    """What a `$ref` within `root` leads to, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node: Any = root
    for key in split_pointer(reference):
        if isinstance(node, list) and key.isdigit() and int(key) < len(node):
            node = node[int(key)]
        else:
            node = node.get(key) if isinstance(node, dict) else None
    return node


def repair_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """`schema`, mended where it is only written in another dialect. Raises ValueError for one that is not valid."""
    if jsondata.too_deep(schema):
        raise ValueError(f"it {jsondata.TOO_DEEP}")
    if _compiles(schema):
        return schema
    mended: dict[str, Any] = jsondata.copy(schema)
    mended.pop("$schema", None)
    for part in subschemas(mended):
        # Draft 4 and OpenAPI 3.0 mark a bound as exclusive with a flag beside it.
        for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(part.get(flag), bool) and part.pop(flag) and bound in part:
                part[flag] = part.pop(bound)
        if isinstance(part.get("pattern"), str) and _is_foreign(part["pattern"]):
            del part["pattern"]
    Validator(mended)
    return mended


def _compiles(schema: dict[str, Any]) -> bool:
    try:
        Validator(schema)
    except ValueError:
        return False
    return True


def _is_foreign(pattern: str) -> bool:
    """Whether this is a regular expression of a looser dialect, which the tool itself is left to enforce."""
    try:
        re.compile(re.sub(r"(\\[wds])-", r"\1\\-", pattern))
    except (re.error, RecursionError, OverflowError):
        return False
    return not _compiles({"pattern": pattern})
