"""Step 1: find the tool, and make the arguments final and valid. Nothing is asked and no tool runs."""

import asyncio
from collections.abc import Awaitable, Iterator
from typing import Any

from skillrack.core.checkpoint.parse import words_of_name
from skillrack.core.checkpoint.request import CallRequest, PreparedCall
from skillrack.core.policy.tool_policy import ToolPolicy
from skillrack.core.schema.problems import Checked, Options
from skillrack.model.binding import ToolArguments
from skillrack.model.context import CURRENT_CONTEXT
from skillrack.support.errors import ToolError, closed_error, invalid_arguments, mask_error
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import Masker, shorten, similar_names


async def prepare(request: CallRequest, name: str, arguments: dict[str, Any]) -> PreparedCall:
    """Return the call with its final arguments. `arguments` may be changed. Raises ToolError."""
    policy = request.find(name) or await list_and_find(request, name)
    ensure_ready = policy and policy.entry.binding.server.ensure_ready
    if ensure_ready and not request.dry_run and not request.parse_error and (becoming_ready := ensure_ready()):
        await _wait_until_ready(becoming_ready, name, request.timeout)
        # The call is decided on the live definition, which may differ from the cached one.
        policy = request.find(name) or await list_and_find(request, name)
    if policy is None:
        raise _not_found(request, name)
    binding = policy.entry.binding
    if binding.authorize:
        binding.authorize(request.context)
    if request.parse_error:
        raise request.parse_error
    fixed_values = policy.overrides.fixed_values(request.context) if policy.overrides else []
    try:
        if not _finalize_if_valid(policy, arguments, fixed_values):
            arguments = await _finalize_with_repairs(policy, arguments, fixed_values, request)
        if not binding.convert_arguments:
            return PreparedCall(request, policy, ToolArguments(arguments), fixed_values)
        token = CURRENT_CONTEXT.set(request.context)
        try:
            return PreparedCall(request, policy, await binding.convert_arguments(arguments, request), fixed_values)
        finally:
            CURRENT_CONTEXT.reset(token)
    except ToolError as error:
        fields = error.details.get("fields", ()) if error.code == "invalid_arguments" else ()
        # Only the host can fix a field that the model cannot see.
        if policy.overrides and any(map(policy.overrides.hides, fields)):
            message = "What the host's policy hides or sets does not fit this tool."
            advice = "Check hidden_arguments and fixed_arguments against the tool's schema."
            raise ToolError("denied", message, developer_hint=advice) from error.__cause__
        if fixed_values:
            raise mask_error(error, fixed_value_masker(fixed_values)) from error.__cause__
        raise


async def repair(request: CallRequest) -> JsonObject:
    """Return the arguments with their repairs alone, for middleware."""
    arguments = request.arguments
    try:
        policy = request.find(request.name) or await list_and_find(request, request.name)
        if policy and not request.parse_error and not policy.entry.input_validator.passes_quick_check(arguments):
            arguments = (await _check_with_repairs(policy, arguments, request)).value
    except ToolError:
        pass  # `prepare` reports it, after the middleware.
    return arguments


def fixed_value_masker(values: list[Any]) -> Masker:
    """Return a masker for each string and number in the fixed values."""
    return Masker(_scalars(values), shortest=1)


def _scalars(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _scalars(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


async def list_and_find(request: CallRequest, name: str) -> ToolPolicy | None:
    """List the caller's own tools of the server that may have `name`, and look for it. Raises ToolError."""
    if request.scope.user_sources and not request.scope.state.closed:
        await _wait_until_ready(request.scope.update_user_tools(name), name, request.timeout)
    return request.find(name)


def _not_found(request: CallRequest, name: str) -> ToolError:
    if request.scope.state.closed:
        return closed_error()
    if (workspace := request.scope.workspace()) and (reason := workspace.skill_error(name, request.context)):
        message = f"The skill {name} did not load: {reason}"
        return ToolError("not_found", message, {"near": []}, "Fix it, and call it again.")
    known = [tool.name for tool in request.scope.callable_tools()]
    names = similar_names(name, known) or [word for word in dict.fromkeys(words_of_name(name)) if word in known][:3]
    hint = f"Did you mean {' or '.join(names)}?" if names else "Use one of the tools that are listed."
    return ToolError("not_found", f"There is no tool {shorten(name)!r}.", {"near": names}, hint)


async def _wait_until_ready(becoming_ready: Awaitable[None], name: str, timeout: float | None) -> None:
    try:
        await asyncio.wait_for(becoming_ready, timeout)
    except TimeoutError:
        message = f"{name} timed out after {timeout:g} s, while its server was starting. It was not run."
        raise ToolError("timeout", message, hint="Retry in a moment.") from None


def _finalize_if_valid(policy: ToolPolicy, arguments: JsonObject, fixed_values: list[Any]) -> bool:
    """Drop the hidden arguments and set the fixed ones, in place. Return True if that is all that they need."""
    if overrides := policy.overrides:
        # Setting a nested field replaces a parent that was sent as text, so then the repairs have to come first.
        if overrides.fixes_nested_field:
            return False
        overrides.apply(arguments, fixed_values)
    return policy.entry.input_validator.passes_quick_check(arguments)


async def _finalize_with_repairs(
    policy: ToolPolicy, arguments: JsonObject, fixed_values: list[Any], request: CallRequest
) -> JsonObject:
    """Repair `arguments`, drop the hidden ones, set the fixed ones, and validate. Raises `invalid_arguments`."""
    overrides = policy.overrides
    checked = await _check_with_repairs(policy, overrides.visible(arguments) if overrides else arguments, request)
    final: JsonObject = checked.value
    if overrides:
        overrides.apply(final, fixed_values)
        options = Options(overrides.unset_fields, suggest=list(policy.tool.input_schema.get("properties", ())))
        checked = await request.check(policy.entry.input_validator, final, options)
    if checked.errors:
        raise invalid_arguments(checked.errors)
    return final


async def _check_with_repairs(policy: ToolPolicy, arguments: JsonObject, request: CallRequest) -> Checked:
    hidden = policy.overrides.fields if policy.overrides else ()
    names = list(policy.tool.input_schema.get("properties", ()))
    options = Options(hidden, repair=True, read_only=policy.tool.read_only, suggest=names)
    return await request.check(policy.entry.input_validator, arguments, options)
