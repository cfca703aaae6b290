"""From what a caller sent to arguments that fit the tool, or to an error that says how to mend them."""

import json
from collections.abc import Mapping
from typing import Any

from skillrack.policy.compiled import ToolPolicy
from skillrack.schema.validator import format_path
from skillrack.types import jsondata, limits
from skillrack.types.errors import ToolError, invalid_arguments

Arguments = Mapping[str, Any] | str | None

_SEND_AN_OBJECT = 'Send one JSON object, such as {"name": "value"}.'


def parse_arguments(arguments: Arguments) -> dict[str, Any]:
    """A private copy, as plain JSON."""
    try:
        value = _parse(arguments) if isinstance(arguments, str) else arguments
        if value is None:
            return {}
        if type(value) is not dict and not isinstance(value, Mapping):
            raise ToolError("invalid_arguments", "The arguments are not a JSON object.", hint=_SEND_AN_OBJECT)
        copied: dict[str, Any] = jsondata.copy(value)
    except jsondata.NotJsonError as error:
        raise invalid_arguments([(format_path(tuple(error.path)), f"it {error.reason}")]) from None
    return copied


def _parse(text: str) -> Any:
    if len(text) > limits.MESSAGE_BYTES:
        raise jsondata.NotJsonError(f"is larger than the limit of {limits.format_size(limits.MESSAGE_BYTES)}")
    try:
        return json.loads(text) if text.strip() else None
    except RecursionError:
        raise jsondata.NotJsonError(jsondata.TOO_DEEP) from None
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        what = "they are cut off" if cut else f"{error.msg} at line {error.lineno}, column {error.colno}"
        raise ToolError(
            "invalid_arguments", f"The arguments are not valid JSON: {what}.", hint=_SEND_AN_OBJECT
        ) from None
    except ValueError:
        raise jsondata.NotJsonError("holds a number with too many digits") from None


def validate(policy: ToolPolicy, arguments: dict[str, Any]) -> None:
    checker, overrides = policy.entry.input_validator, policy.overrides
    if checker.is_valid(arguments):
        return
    # The model cannot supply a hidden field, so whether it may be left out is for the tool to say.
    ignore = (lambda path: overrides.hides(path) and not overrides.fixes(path)) if overrides else None
    faults = checker.errors(arguments, suggest=policy.tool.input_schema.get("properties", ()), ignore=ignore)
    if fields := [(format_path(path), what) for path, what in faults]:
        raise hide_field_errors(policy, invalid_arguments(fields))


def hide_field_errors(policy: ToolPolicy, error: ToolError) -> ToolError:
    """A fault in a field that the model cannot see is the host's to mend, and the model is not told of the field."""
    fields = error.details.get("fields", ()) if error.code == "invalid_arguments" else ()
    paths = (tuple(part for part in field.split(".") if not part.isdigit()) for field in fields)
    if policy.overrides and any(map(policy.overrides.hides, paths)):
        hint = "The host must check hidden_arguments and fixed_arguments against the tool's schema."
        return ToolError("denied", "What the host's policy hides or sets does not fit this tool.", hint=hint)
    return error
