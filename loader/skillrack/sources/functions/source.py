"""The functions of a registry. Unlike other sources it outlives an opening, as functions can be added at any time."""

import threading
from collections.abc import Collection, Iterable
from dataclasses import replace

from skillrack.model.binding import CatalogWriter, Source, ToolBinding
from skillrack.model.tool import Identity
from skillrack.sources.base import SourceContext
from skillrack.sources.functions.decorator import tool_name
from skillrack.sources.functions.wrappers import Function
from skillrack.support.errors import Diagnostic
from skillrack.support.text import did_you_mean, remove_tag_characters


class FunctionSource(Source):
    """The source of Python tools. Raises ValueError if two of `functions` have the same name."""

    def __init__(self, functions: Iterable[Function] = ()) -> None:
        self._context: SourceContext | None = None
        self._published = False
        self._lock = threading.Lock()
        self._functions = _by_name(functions)
        self._groups: dict[str, str] = {}
        """The group of each function that came from `set_group`, by the function's name."""

    def attach(self, context: SourceContext) -> "FunctionSource":
        """Publish to a newly opened registry from now on."""
        self._context = context
        self._published = False
        return self

    async def load(self) -> None:
        if self._context and not self._published:
            self._published = True
            await self._context.runner.threads.run(self._publish_all)

    async def aclose(self) -> None:
        self._context = None

    def add(self, function: Function) -> None:
        """Add a function, in place of an earlier one of its name. Raises TypeError if it cannot be a tool."""
        with self._lock:
            self._change(_by_name([function]))

    def remove(self, name: str) -> None:
        """Remove the function of this name. Raises KeyError if there is none."""
        with self._lock:
            if name not in self._functions:
                raise KeyError(f"There is no Python tool {name!r}. {did_you_mean(name, self._functions) or ''}".strip())
            self._change({}, [name])

    def set_group(self, group: str, functions: Iterable[Function]) -> None:
        """Replace the functions of `group`. After an error, nothing has changed."""
        new = _by_name(functions)
        with self._lock:
            for name in new:
                if name in self._functions and (owner := self._groups.get(name)) != group:
                    place = "outside any group" if owner is None else f'in the group "{owner}"'
                    raise ValueError(f'A tool "{name}" already exists {place}. Remove it, or rename this one.')
            self._change(new, [name for name, owner in self._groups.items() if owner == group and name not in new])
            self._groups |= dict.fromkeys(new, group)

    def clear(self) -> None:
        """Remove every function."""
        with self._lock:
            self._change({}, list(self._functions))

    def _publish_all(self) -> None:
        with self._lock:
            self._publish(self._functions.values(), ())

    def _change(self, functions: dict[str, Function], removed: Collection[str] = ()) -> None:
        self._publish([each for name, each in functions.items() if self._functions.get(name) != each], removed)
        for name in removed:
            del self._functions[name]
        for name in (*removed, *functions):
            self._groups.pop(name, None)
        self._functions |= functions

    def _publish(self, functions: Collection[Function], removed: Collection[str]) -> None:
        if (functions or removed) and (context := self._context):
            # Imported here because it imports pydantic, which a host without functions need not wait for.
            from skillrack.sources.functions.binding import FunctionTool

            bindings = [FunctionTool(each, context.sandbox, context.runner.threads).binding for each in functions]
            identities = [Identity("python", "", name) for name in removed]
            context.writer.update([_without_tag_characters(each, context.writer) for each in bindings], identities)
            for identity in identities:
                context.writer.report(identity)


def _without_tag_characters(binding: ToolBinding, writer: CatalogWriter) -> ToolBinding:
    """A function may come from a library, or take its description from elsewhere."""
    tool = binding.tool
    visible = {key: getattr(tool, key) for key in ("title", "description", "input_schema", "output_schema")}
    cleaned = remove_tag_characters(visible)
    if cleaned is visible:
        writer.report(binding.identity)
        return binding
    message = f'The tool "{tool.name}" had invisible Unicode tag characters, which were removed.'
    hint = "Check where its description and schema come from: they can hide instructions."
    writer.report(binding.identity, [Diagnostic("warning", "function_invisible_text", "", message, hint)])
    return replace(binding, tool=replace(tool, **cleaned))


def _by_name(functions: Iterable[Function]) -> dict[str, Function]:
    named: dict[str, Function] = {}
    for function in functions:
        if not callable(function):
            raise TypeError(f"A tool is a function, not {type(function).__name__}. Decorate one with @tool.")
        name = tool_name(function)
        if named.setdefault(name, function) != function:
            raise ValueError(f'Two tools are named "{name}". Give one another name with @tool(name=...).')
    return named
