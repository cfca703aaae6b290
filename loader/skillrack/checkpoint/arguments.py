"""From what a caller sent to arguments that fit the tool, or to an error that says how to fix them."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from skillrack.policy.tool_policy import ToolPolicy
from skillrack.runtime.threads import ThreadPool
from skillrack.schema.argument_repair import repair_arguments
from skillrack.schema.deadline import Deadline, WorkLimitError, run_with_deadline
from skillrack.schema.traversal import format_path
from skillrack.types import jsondata, limits
from skillrack.types.errors import ToolError, invalid_arguments
from skillrack.types.jsondata import JsonObject

Arguments = Mapping[str, Any] | str | None

_SEND_AN_OBJECT = 'Send one JSON object, such as {"name": "value"}.'


def parse_arguments(arguments: Arguments) -> JsonObject:
    """Return a private copy of a mapping, or of an object in JSON text, as plain JSON. Raises `invalid_arguments`."""
    if arguments is None:
        return {}
    try:
        value = _parse(arguments) if isinstance(arguments, str) else arguments
        if type(value) is not dict and not isinstance(value, Mapping):
            raise ToolError("invalid_arguments", "The arguments are not a JSON object.", hint=_SEND_AN_OBJECT)
        copied: JsonObject = jsondata.copy(value) if value is arguments else dict(value)
    except jsondata.NotJsonError as error:
        raise _not_json(error) from None
    return copied


def _parse(text: str) -> Any:
    if len(text) > limits.MESSAGE_BYTES:
        raise jsondata.NotJsonError(f"is larger than the limit of {limits.format_size(limits.MESSAGE_BYTES)}")
    try:
        value = jsondata.parse(text) if text.strip() else None
    except json.JSONDecodeError as error:
        is_cut_off = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        what = "they are cut off" if is_cut_off else f"{error.msg} at line {error.lineno}, column {error.colno}"
        raise ToolError(
            "invalid_arguments", f"The arguments are not valid JSON: {what}.", hint=_SEND_AN_OBJECT
        ) from None
    # Some models encode the object twice.
    if isinstance(value, str) and value.lstrip().startswith("{"):
        return _parse(value)
    return {} if value is None else value


def _not_json(error: jsondata.NotJsonError) -> ToolError:
    return invalid_arguments([(format_path(tuple(error.path)), f"it {error.reason}")])


def finalize_if_valid(policy: ToolPolicy, arguments: JsonObject, fixed_values: list[Any]) -> bool:
    """Drop the hidden arguments and set the fixed ones, in place. Return True if that is all that they need."""
    if overrides := policy.overrides:
        # Setting a nested field replaces a parent that was sent as text, so then the repairs have to come first.
        if overrides.fixes_nested_field:
            return False
        overrides.apply(arguments, fixed_values)
    return policy.entry.input_validator.is_plainly_valid(arguments)


async def finalize_with_repairs(
    policy: ToolPolicy, arguments: JsonObject, fixed_values: list[Any], threads: ThreadPool
) -> JsonObject:
    """Repair `arguments`, drop the hidden ones, set the fixed ones, and validate. `arguments` may be changed.

    Returns:
        The arguments that are decided on, and that the tool gets.

    Raises:
        ToolError: `invalid_arguments`, or `denied` if it is a hidden or fixed field that does not fit.
    """
    try:
        return await run_with_deadline(partial(_repair_and_validate, policy, arguments, fixed_values), threads.run)
    except jsondata.NotJsonError as error:
        raise _not_json(error) from None
    except WorkLimitError as error:
        raise invalid_arguments([("", f"it {error}")]) from error.__cause__


def _repair_and_validate(
    policy: ToolPolicy, arguments: JsonObject, fixed_values: list[Any], deadline: Deadline
) -> JsonObject:
    validator = policy.entry.input_validator
    overrides = policy.overrides
    final = repair_arguments(
        validator.compiled,
        overrides.visible(arguments) if overrides else arguments,
        deadline,
        hidden=overrides.fields if overrides else (),
        read_only=policy.tool.read_only,
    )
    if overrides:
        overrides.apply(final, fixed_values)
    names = policy.tool.input_schema.get("properties", ())
    if errors := validator.errors(final, deadline, suggest=names, optional=overrides.unset_fields if overrides else ()):
        raise hide_field_errors(policy, invalid_arguments(errors))
    return final


def hide_field_errors(policy: ToolPolicy, error: ToolError) -> ToolError:
    """Return `error`, or `denied` if it names a field that the model cannot see, which only the host can fix."""
    fields = error.details.get("fields", ()) if error.code == "invalid_arguments" else ()
    if policy.overrides and any(map(policy.overrides.hides, fields)):
        hint = "The host must check hidden_arguments and fixed_arguments against the tool's schema."
        return ToolError("denied", "What the host's policy hides or sets does not fit this tool.", hint=hint)
    return error
