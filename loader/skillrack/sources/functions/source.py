"""The functions of a registry. Unlike other sources it outlives an opening, as functions can be added at any time."""

import threading
from collections.abc import Iterable
from dataclasses import replace

from skillrack.sandbox.setting import SandboxSetting
from skillrack.sources.base import Source, SourceContext
from skillrack.sources.functions.decorator import tool_name
from skillrack.sources.functions.wrappers import Function
from skillrack.types.binding import CatalogWriter, ToolBinding
from skillrack.types.diagnostic import Diagnostic
from skillrack.types.invisible import remove_tag_characters
from skillrack.types.names import Identity
from skillrack.types.text import did_you_mean


class FunctionSource(Source):
    """The source of Python tools. Raises ValueError if two of `functions` have the same name."""

    def __init__(self, functions: Iterable[Function], sandbox: SandboxSetting) -> None:
        self._sandbox = sandbox
        self._context: SourceContext | None = None
        self._published = False
        self._lock = threading.Lock()
        self._functions: dict[str, Function] = {}
        for function in functions:
            name = _name(function)
            if self._functions.setdefault(name, function) != function:
                raise ValueError(f'Two tools are named "{name}". Give one another name with @tool(name=...).')

    def attach(self, context: SourceContext) -> "FunctionSource":
        """Publish to a newly opened registry from now on."""
        self._context = context
        self._published = False
        return self

    async def load(self) -> None:
        """See `Source.load`."""
        if self._context and not self._published:
            self._published = True
            await self._context.runner.threads.run(self._publish_all)

    async def aclose(self) -> None:
        """See `Source.aclose`."""
        self._context = None

    def add(self, function: Function) -> None:
        """Add a function, in place of an earlier one of its name. Raises TypeError if it cannot be a tool."""
        name = _name(function)
        with self._lock:
            self._publish([function])
            self._functions[name] = function

    def remove(self, name: str) -> None:
        """Remove the function of this name. Raises KeyError if there is none."""
        with self._lock:
            if name not in self._functions:
                raise KeyError(f"There is no Python tool {name!r}. {did_you_mean(name, self._functions) or ''}".strip())
            del self._functions[name]
            if context := self._context:
                identity = Identity("python", "", name)
                context.writer.update(removed=[identity])
                context.writer.report(identity)

    def _publish_all(self) -> None:
        with self._lock:
            self._publish(list(self._functions.values()))

    def _publish(self, functions: list[Function]) -> None:
        if functions and (context := self._context):
            # Imported here because it imports pydantic, which a host without functions need not wait for.
            from skillrack.sources.functions.binding import bind

            bindings = [bind(function, self._sandbox, context.runner.threads) for function in functions]
            context.writer.update([_without_tag_characters(binding, context.writer) for binding in bindings])


def _without_tag_characters(binding: ToolBinding, writer: CatalogWriter) -> ToolBinding:
    """A function may come from a library, or take its description from elsewhere."""
    tool = binding.tool
    visible = {"title": tool.title, "description": tool.description, "input_schema": tool.input_schema}
    cleaned = remove_tag_characters(visible)
    if cleaned is visible:
        writer.report(binding.identity)
        return binding
    message = f'The tool "{tool.name}" had invisible Unicode tag characters, which were removed.'
    hint = "Check where its description and schema come from: they can hide instructions."
    writer.report(binding.identity, [Diagnostic("warning", "function_invisible_text", "", message, hint)])
    return replace(binding, tool=replace(tool, **cleaned))


def _name(function: Function) -> str:
    if not callable(function):
        raise TypeError(f"A tool is a function, not {type(function).__name__}. Decorate one with @tool.")
    return tool_name(function)
