"""A Python function, as a tool."""

import asyncio
import inspect
import json
import sys
from collections.abc import Callable
from typing import Any

import pydantic

from skillrack.runtime.threads import ThreadPool
from skillrack.sandbox.sandbox import Completed, Sandbox
from skillrack.schema.validator import repair_schema
from skillrack.sources.functions.decorator import Declaration, DeclarationError, declaration, tool_name
from skillrack.sources.functions.signature import Signature
from skillrack.types import jsondata, limits
from skillrack.types.binding import Invocation, ToolBinding
from skillrack.types.context import Context
from skillrack.types.errors import ToolError, unexpected_error
from skillrack.types.names import Identity
from skillrack.types.result import Result, replace_result
from skillrack.types.text import as_tuple, replace_surrogates
from skillrack.types.tool import Tool, annotation_fields

_HINTS = {"read_only": "readOnlyHint", "idempotent": "idempotentHint", "destructive": "destructiveHint"}


def bind(function: Callable[..., Any], sandbox: Sandbox | None, threads: ThreadPool) -> ToolBinding:
    """Raises DeclarationError for a function whose parameters cannot be described."""
    return _Function(function, sandbox, threads).binding


class _Function:
    def __init__(self, function: Callable[..., Any], sandbox: Sandbox | None, threads: ThreadPool) -> None:
        found = declaration(function) or Declaration()
        options, name = found.options, tool_name(function)
        self._function, self._sandbox, self._threads, self._name = function, sandbox, threads, name
        self._is_async = inspect.iscoroutinefunction(function)
        self._validate = options.get("validate")
        own_schema = options.get("input_schema")
        try:
            self._signature = Signature(function, found.namespace, own_schema is not None)
            schema = self._signature.input_schema() if own_schema is None else {"type": "object", **own_schema}
            schema, meta = repair_schema(jsondata.copy(schema)), jsondata.copy(options.get("meta") or {})
        except (pydantic.PydanticUserError, NameError, ValueError) as error:
            reason = str(error).partition("\n")[0].partition(". Set ")[0]
            cure = "" if isinstance(error, ValueError) else " Use hints that pydantic knows, or input_schema=."
            raise DeclarationError(f'The tool "{name}" cannot be described: {reason}.{cure}') from error
        hints = {hint: options.get(option) for option, hint in _HINTS.items()}
        version = options.get("version")
        tool = Tool(
            name=Identity("python", "", name).preferred_name,
            title=options.get("title") or name,
            kind="python",
            description=options.get("description") or self._signature.description,
            input_schema=schema,
            output_schema=self._signature.output_schema(),
            version=None if version is None else str(version),
            original_name=name,
            meta=meta,
            **annotation_fields({hint: value for hint, value in hints.items() if value is not None}),
        )
        self.binding = ToolBinding(
            tool,
            self._run,
            revision=function,
            timeout=options.get("timeout") or limits.DEFAULT_TIMEOUT_SECONDS,
            convert_arguments=self._prepare,
            roles=frozenset(as_tuple(options.get("roles") or ())),
            authorize=self._require_user if options.get("auth") == "user" else None,
        )

    def _require_user(self, context: Context) -> None:
        if context.user_id in (None, ""):
            raise ToolError("denied", f"{self._name} needs a signed-in user.", hint="Ask the user to sign in.")

    async def _prepare(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if self._sandbox is None and Sandbox in self._signature.injected.values():
            hint = "The host must give Registry(sandbox=Sandbox(workspace))."
            raise ToolError("unavailable", f"{self._name} needs a sandbox, and there is none.", hint=hint)
        try:
            values = self._signature.convert(arguments)
            if self._validate:
                await asyncio.wait_for(
                    self._threads.call(self._validate, jsondata.copy(arguments)), self.binding.timeout
                )
        except ToolError:
            raise
        except ValueError as error:
            raise ToolError("invalid_arguments", f"Invalid arguments: {error}") from error
        except Exception as error:
            raise unexpected_error(self._name, error) from error
        return values

    async def _run(self, invocation: Invocation) -> Result:
        values = invocation.arguments
        for name, kind in self._signature.injected.items():
            values[name] = invocation.context if kind is Context else self._sandbox
        call = self._signature.bind(self._function, values)
        value = call() if self._is_async else await invocation.in_thread(_to_the_end, call)
        if inspect.isawaitable(value):
            value = await value
        try:
            if (result := _as_it_is(value)) is not None:
                return result
            data = self._signature.data(value)
        except jsondata.NotJsonError as error:
            raise ToolError("invalid_output", f"{self._name} ran, but its result {error.reason}.") from error
        text = jsondata.readable(data)
        return Result(text, data) if (clean := replace_surrogates(text)) == text else Result(clean, json.loads(clean))


def _to_the_end(call: Callable[[], Any]) -> Any:
    """A generator's body would otherwise run later, on the loop."""
    value = call()
    return list(value) if inspect.isgenerator(value) else value


def _as_it_is(value: Any) -> Result | None:
    """The Result for what is not data."""
    if isinstance(value, str):
        return Result(replace_surrogates(value))
    if isinstance(value, Result):
        return (
            value if value.structured is None else replace_result(value, structured=jsondata.convert(value.structured))
        )
    if isinstance(value, Completed):
        return value.as_result()
    # A tool that returns content blocks has imported their types.
    if block := getattr(sys.modules.get("mcp_types"), "ContentBlock", None):
        items = value if isinstance(value, list | tuple) else [value]
        if all(isinstance(item, block | str) for item in items) and not all(isinstance(item, str) for item in items):
            return Result(items)
    return None
