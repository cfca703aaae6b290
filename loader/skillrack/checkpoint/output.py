"""Checking a successful result against the tool's output schema."""

from functools import partial
from typing import Any

from skillrack.catalog.snapshot import Entry
from skillrack.runtime.threads import ThreadPool
from skillrack.schema.deadline import WorkLimitError, run_with_deadline
from skillrack.schema.validator import Validator
from skillrack.types import jsondata
from skillrack.types.errors import ToolError
from skillrack.types.result import Result, replace_result


async def check_output(entry: Entry, result: Result, threads: ThreadPool) -> Result:
    """Return `result`, with the error `invalid_output` if it does not fit. Its content stays, as the tool has run."""
    data = result.structured
    if data is not None and not jsondata.is_strict(data):
        if jsondata.too_deep(data):
            error = ToolError("invalid_output", f"{entry.name} ran, but its result {jsondata.TOO_DEEP}.")
            return replace_result(result, error=error, structured=None)
        data = jsondata.sanitize(data)
        result = replace_result(result, structured=data)
    validator = entry.output_validator
    if validator is None or validator.is_plainly_valid(data):
        return result
    fields = await _find_errors(validator, data, threads)
    if not fields:
        return result
    listed = "it has no structured data" if data is None else "; ".join(f"{k}: {v}" for k, v in fields.items())
    message = f"{entry.name} ran, but its result does not fit its output schema: {listed}."
    hint = "This is a bug in the tool. Tell its author."
    return replace_result(result, error=ToolError("invalid_output", message, {"fields": fields}, hint))


async def _find_errors(validator: Validator, data: Any, threads: ThreadPool) -> dict[str, str]:
    try:
        errors = await run_with_deadline(partial(validator.errors, data), threads.run)
    except WorkLimitError as error:
        return {"result": f"it {error}"}
    return {path or "result": message for path, message in errors}
