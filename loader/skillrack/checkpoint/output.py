"""Checking a successful result against the tool's output schema."""

from skillrack.catalog.snapshot import Entry
from skillrack.schema.validator import format_path
from skillrack.types import jsondata
from skillrack.types.errors import ToolError
from skillrack.types.result import Result


def check_output(entry: Entry, result: Result) -> Result:
    """Raises `invalid_output`."""
    data = result.structured
    if data is not None and jsondata.too_deep(data):
        raise ToolError("invalid_output", f"{entry.name} ran, but its result {jsondata.TOO_DEEP}.")
    validator = entry.output_validator
    if validator is None or validator.is_valid(data):
        return result
    fields = {format_path(path) or "result": problem for path, problem in validator.errors(data)}
    listed = "it has no structured data" if data is None else "; ".join(f"{k}: {v}" for k, v in fields.items())
    message = f"{entry.name} ran, but its result does not fit its output schema: {listed}."
    raise ToolError("invalid_output", message, {"fields": fields}, "This is a bug in the tool. Tell its author.")
