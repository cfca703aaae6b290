"""Step 1: find the tool, and make the arguments final and valid. Nothing is asked and no tool runs."""

import asyncio
from collections.abc import Awaitable, Iterator
from typing import Any, NoReturn

from skillrack.checkpoint.arguments import finalize_if_valid, finalize_with_repairs, hide_field_errors
from skillrack.checkpoint.request import CallRequest, PreparedCall
from skillrack.policy.tool_policy import ToolPolicy
from skillrack.types.context import CURRENT_CONTEXT, Context
from skillrack.types.errors import ToolError, mask_error
from skillrack.types.text import Masker, shorten, similar_names


async def prepare(request: CallRequest, name: str, arguments: dict[str, Any]) -> PreparedCall:
    """Return the call with its final arguments. `arguments` may be changed. Raises ToolError."""
    policy = request.find(name) or _raise_not_found(request, name)
    ensure_ready = policy.entry.binding.ensure_ready
    if ensure_ready and not request.dry_run and not request.parse_error and (becoming_ready := ensure_ready()):
        await _wait_until_ready(becoming_ready, name, request.timeout)
        # The call is decided on the live definition, which may differ from the cached one.
        policy = request.find(name) or _raise_not_found(request, name)
    binding = policy.entry.binding
    if binding.authorize:
        binding.authorize(request.context)
    if request.parse_error:
        raise request.parse_error
    fixed_values = policy.overrides.fixed_values(request.context) if policy.overrides else []
    try:
        if not finalize_if_valid(policy, arguments, fixed_values):
            arguments = await finalize_with_repairs(policy, arguments, fixed_values, request.scope.state.runner.threads)
        converted = await _convert(policy, arguments, request.context) if binding.convert_arguments else arguments
    except ToolError as error:
        if fixed_values:
            raise mask_error(error, fixed_value_masker(fixed_values)) from error.__cause__
        raise
    return PreparedCall(request, policy, arguments, converted, fixed_values)


def fixed_value_masker(values: list[Any]) -> Masker:
    """Return a masker for each string and number in the fixed values."""
    return Masker(_scalars(values), shortest=1)


def _scalars(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _scalars(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _raise_not_found(request: CallRequest, name: str) -> NoReturn:
    if request.scope.state.closed:
        raise ToolError("unavailable", "The registry is closed.")
    names = similar_names(name, (tool.name for tool in request.scope.callable_tools()))
    hint = f"Did you mean {' or '.join(names)}?" if names else "Use one of the tools that are listed."
    raise ToolError("not_found", f"There is no tool {shorten(name)!r}.", {"near": names}, hint)


async def _wait_until_ready(becoming_ready: Awaitable[None], name: str, timeout: float | None) -> None:
    try:
        await asyncio.wait_for(becoming_ready, timeout)
    except TimeoutError:
        message = f"{name} timed out after {timeout:g} s, while its server was starting. It was not run."
        raise ToolError("timeout", message, hint="Retry in a moment.") from None


async def _convert(policy: ToolPolicy, arguments: dict[str, Any], context: Context) -> dict[str, Any]:
    convert_arguments = policy.entry.binding.convert_arguments
    assert convert_arguments
    token = CURRENT_CONTEXT.set(context)
    try:
        return await convert_arguments(arguments)
    except ToolError as error:
        raise hide_field_errors(policy, error) from error.__cause__
    finally:
        CURRENT_CONTEXT.reset(token)
