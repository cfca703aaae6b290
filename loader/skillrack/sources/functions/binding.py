"""A Python function as a tool: its definition, the call, and its return value as a Result."""

import asyncio
import inspect
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import pydantic

from skillrack.backends.sandbox.execution import Completed
from skillrack.backends.sandbox.sandbox import Sandbox
from skillrack.backends.sandbox.setting import SandboxSetting
from skillrack.core.schema.cost import is_simple
from skillrack.core.schema.deadline import CheckTime, run_with_deadline
from skillrack.core.schema.references import References
from skillrack.core.schema.repair import repair_schema, without_invalid_numbers
from skillrack.core.schema.traversal import children, item_schema, well_formed
from skillrack.model.binding import Caller, Invocation, ToolArguments, ToolBinding
from skillrack.model.context import Context
from skillrack.model.result import Result, block_json, replace_result
from skillrack.model.tool import Identity, Tool, annotation_fields
from skillrack.sources.functions.arguments import FunctionArguments
from skillrack.sources.functions.decorator import Declaration, InvalidFunctionError, declaration, tool_name
from skillrack.sources.functions.signature import SchemaGenerator, Signature, union_members
from skillrack.support import jsondata, limits
from skillrack.support.errors import ToolError, invalid_arguments, unexpected_error
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import as_tuple, replace_surrogates
from skillrack.support.threads import ThreadPool

_ANNOTATIONS = {"read_only": "readOnlyHint", "idempotent": "idempotentHint", "destructive": "destructiveHint"}

# This many steps take pydantic about 0.1 s. A large value is also allowed the steps that its size explains.
_MAX_CONVERSION_STEPS = 1_000_000
_CONVERSION_STEPS_PER_CHECK = 20


class FunctionTool:
    """Makes `binding` for a function. Raises InvalidFunctionError if its parameters cannot be described."""

    def __init__(self, function: Callable[..., Any], sandbox: SandboxSetting, threads: ThreadPool) -> None:
        declared = declaration(function) or Declaration()
        options = declared.options
        name = self._name = tool_name(function)
        self._function = function
        self._sandbox = sandbox
        self._threads = threads
        self._is_async = inspect.iscoroutinefunction(function)
        self._validate = options.get("validate")
        try:
            self._signature = Signature(function, declared.namespace, options.get("input_schema"))
            schema = _usable_schema(self._signature.input_schema)
            self._returns = _ReturnType(self._signature.return_hint, options.get("output_schema"))
            meta = jsondata.copy(options.get("meta") or {})
        except (pydantic.PydanticUserError, NameError, ValueError) as error:
            reason = str(error).partition("\n")[0].partition(". Set ")[0].rstrip(".")
            hint = "" if isinstance(error, ValueError) else " Use hints that pydantic knows, or input_schema=."
            raise InvalidFunctionError(f'The tool "{name}" cannot be described: {reason}.{hint}') from error
        annotations = {key: options.get(option) for option, key in _ANNOTATIONS.items()}
        version = options.get("version")
        tool = Tool(
            name=Identity("python", "", name).preferred_name,
            title=options.get("title") or name,
            kind="python",
            description=options.get("description") or self._signature.description,
            input_schema=schema,
            output_schema=self._returns.schema,
            version=None if version is None else str(version),
            original_name=name,
            meta=meta,
            **annotation_fields({key: value for key, value in annotations.items() if value is not None}),
        )
        self.binding = ToolBinding(
            tool,
            self._run,
            revision=function,
            timeout=options.get("timeout") or limits.DEFAULT_TIMEOUT_SECONDS,
            convert_arguments=self._convert_arguments,
            roles=frozenset(as_tuple(options.get("roles") or ())),
            authorize=self._require_user if options.get("auth") == "user" else None,
        )

    def _require_user(self, context: Context) -> None:
        if context.user_id in (None, ""):
            raise ToolError("denied", f"{self._name} needs a signed-in user.", hint="Ask the user to sign in.")

    def _require_sandbox(self) -> Sandbox:
        if self._sandbox.current is None:
            advice = 'Pass Registry(sandbox=Sandbox(DIR)) or --sandbox DIR, or add "sandbox" to the config.'
            raise ToolError("unavailable", f"{self._name} needs a sandbox, and there is none.", developer_hint=advice)
        return self._sandbox.current

    @cached_property
    def _costly_schema(self) -> References | None:
        """The input schema, if pydantic converts the arguments and its work could multiply from level to level."""
        if self._signature.model is None:
            return None
        references = References(self.binding.tool.input_schema)
        return None if is_simple(references) else references

    async def _convert_arguments(self, arguments: JsonObject, caller: Caller) -> ToolArguments:
        if Sandbox in self._signature.injected.values():
            self._require_sandbox()
        try:
            if references := self._costly_schema:
                check = partial(_require_cheap_conversion, references, arguments)
                await run_with_deadline(check, self._threads.run)
            converted = FunctionArguments(arguments, self._signature)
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
        return converted

    async def _run(self, invocation: Invocation) -> Result:
        values = dict(invocation.arguments)
        for name, kind in self._signature.injected.items():
            if kind is Context:
                values[name] = invocation.context
            else:
                values[name] = self._sandbox.for_call(self._require_sandbox(), invocation.context, invocation.view)
        call = self._signature.bind(self._function, values)
        value = call() if self._is_async else await invocation.in_thread(_call_and_collect, call)
        if inspect.isawaitable(value):
            value = await value
        try:
            return self._returns.to_result(value)
        except jsondata.NotJsonError as error:
            raise ToolError("invalid_output", f"{self._name} ran, but its result {error.reason}.") from error


def _usable_schema(schema: Mapping[str, Any]) -> JsonObject:
    """Return a private copy of `schema` with its harmless errors repaired. Raises ValueError for any other error."""
    return repair_schema(jsondata.copy(without_invalid_numbers(dict(schema))))


def _call_and_collect(call: Callable[[], Any]) -> Any:
    """Call a sync function, and collect a generator here, because its body would otherwise run later on the loop."""
    value = call()
    return list(value) if inspect.isgenerator(value) else value


def _require_cheap_conversion(references: References, value: Any, check_time: CheckTime) -> None:
    """Raise `invalid_arguments` if pydantic would take long to convert `value` to the types that the schema describes.

    pydantic converts a value once for each member of a union, so its work multiplies with each level of a recursive
    one. A union with a discriminator, which it writes as `oneOf`, is the exception.
    """
    steps_by_check: dict[tuple[int, int], int] = {}
    allowed = _MAX_CONVERSION_STEPS

    def checks(schema: JsonObject, value: Any) -> Iterator[tuple[Any, Any]]:
        yield from ((target.schema, value) for target in references.targets(schema).values())
        yield from ((branch, value) for _, branch in children(schema, ("anyOf", "allOf")))
        if isinstance(value, dict):
            properties = well_formed(schema).get("properties", {})
            for key, item in value.items():
                yield properties.get(key, schema.get("additionalProperties")), item
        elif isinstance(value, list):
            for index, item in enumerate(value):
                yield item_schema(schema, index), item

    def count_steps(schema: Any, value: Any) -> int:
        nonlocal allowed
        if not isinstance(schema, dict) or not isinstance(value, dict | list):
            return 1
        key = (id(schema), id(value))
        if key not in steps_by_check:
            check_time()
            # A cycle of references finds this entry, and ends there.
            steps_by_check[key] = 1
            steps = 0
            for _, branch in children(schema, ("oneOf",)):
                steps = max(steps, count_steps(branch, value))
            for check in checks(schema, value):
                steps += count_steps(*check)
                allowed += _CONVERSION_STEPS_PER_CHECK
            steps_by_check[key] += steps
        return steps_by_check[key]

    if count_steps(references.root, value) > allowed:
        problem = (
            f"it nests a union so deeply that converting it would pass the limit of {_MAX_CONVERSION_STEPS:,} steps. "
            "Nest it less deeply, or have the tool's author give the union a discriminator"
        )
        raise invalid_arguments([("", problem)])


class _ReturnType:
    """A function's output schema, and how its results are serialized. `own_schema` replaces the schema of the hint."""

    def __init__(self, hint: Any, own_schema: Mapping[str, Any] | None) -> None:
        self._adapter: pydantic.TypeAdapter[Any] | None = None
        self.schema: JsonObject | None = None
        """None for text, content blocks, a Result, and anything that pydantic cannot describe."""
        if _is_data(hint):
            with suppress(pydantic.PydanticUserError):
                adapter = pydantic.TypeAdapter(hint)
                self.schema = adapter.json_schema(mode="serialization", schema_generator=SchemaGenerator)
                self._adapter = adapter
        if own_schema is not None:
            try:
                self.schema = _usable_schema(own_schema)
            except ValueError as error:
                raise ValueError(f"its output_schema is not valid: {error}") from error

    def to_result(self, value: Any) -> Result:
        """Raises NotJsonError for a value that cannot be written as JSON."""
        if isinstance(value, str):
            # A hint such as a Literal or a string enum has an output schema, which needs data to check.
            text = replace_surrogates(str.__str__(value))
            return Result(text, None if self.schema is None else text)
        if isinstance(value, Completed):
            return value.as_result()
        if isinstance(value, Result):
            data = value.structured
            return value if data is None else replace_result(value, structured=jsondata.convert(data))
        if (blocks := _as_blocks(value)) is not None:
            return Result(blocks)
        data = self._serialize(value)
        return Result(replace_surrogates(jsondata.readable(data)), data)

    def _serialize(self, value: Any) -> Any:
        """Serialize by the hint if there is one, which leaves out the additional fields of a subclass."""
        if self._adapter is None:
            return jsondata.convert(value)
        dump = partial(self._adapter.dump_python, value, by_alias=True, warnings=False)
        try:
            return jsondata.restore_numbers(dump(mode="json"), dump)
        except ValueError:
            return jsondata.convert(value)


# In mcp 1.x, `mcp.types` has classes of its own, whose fields have other names.
_BLOCK_MODULES = ("mcp_types", "mcp.types")


def _is_data(hint: Any) -> bool:
    members = union_members(hint)
    nested = [each for member in members for each in (member, *typing.get_args(member))]
    if any(each is Result or getattr(each, "__module__", "").startswith(_BLOCK_MODULES) for each in nested):
        return False
    return hint is not type(None) and not any(member in (Any, str, object, bytes) for member in members)


def _as_blocks(value: Any) -> list[Any] | None:
    # A tool that returns content blocks has imported their types.
    imported = sys.modules.keys() & _BLOCK_MODULES
    if not imported:
        return None
    block_types = tuple(getattr(sys.modules[name], "ContentBlock", ()) for name in imported)
    items = value if isinstance(value, list | tuple) else [value]
    has_a_block = any(isinstance(item, block_types) for item in items)
    if not has_a_block or not all(isinstance(item, (str, block_types)) for item in items):
        return None
    from mcp_types import ContentBlock

    from skillrack.sources.mcp.results import parse_blocks

    return [item if isinstance(item, ContentBlock) else parse_blocks([block_json(item)])[0] for item in items]
