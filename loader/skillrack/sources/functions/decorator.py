"""`@tool`. It only notes its options; the schemas are made when a registry takes the function."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict, TypeVar, Unpack, cast, overload

from skillrack.types.text import did_you_mean

F = TypeVar("F", bound=Callable[..., Any])

_ATTRIBUTE = "__skillrack_tool__"


class DeclarationError(TypeError):
    """A function that cannot be a tool."""


class Options(TypedDict, total=False):
    name: str | None
    title: str | None
    description: str | None
    version: str | None
    input_schema: Mapping[str, Any] | None
    """A JSON Schema to use instead of the type hints."""
    validate: Callable[[dict[str, Any]], object] | None
    """Raises ValueError to refuse the arguments, before anyone is asked."""
    read_only: bool | None
    idempotent: bool | None
    destructive: bool | None
    roles: str | Iterable[str] | None
    """The caller needs one of them."""
    auth: str | None
    """With "user", the caller needs a user_id."""
    timeout: float | None
    meta: Mapping[str, Any] | None


@dataclass(frozen=True)
class Declaration:
    options: Options = field(default_factory=Options)
    namespace: Mapping[str, Any] = field(default_factory=dict)
    """The local names that hints written as strings may refer to."""


@overload
def tool(function: F, /, **options: Unpack[Options]) -> F: ...
@overload
def tool(**options: Unpack[Options]) -> Callable[[F], F]: ...
def tool(function: F | None = None, /, **options: Unpack[Options]) -> F | Callable[[F], F]:
    """Declare a sync or async function as a tool, bare or with options. It stays callable as it was."""
    for key in sorted(options.keys() - Options.__optional_keys__):
        raise TypeError(f'@tool has no option "{key}". {did_you_mean(key, Options.__optional_keys__) or ""}')
    if options.get("auth") not in (None, "user"):
        raise ValueError(f'auth is {options["auth"]!r}. Use "user", or leave it out.')
    caller = sys._getframe(1)
    local_names = {} if caller.f_locals is caller.f_globals else dict(caller.f_locals)

    def declare(function: F) -> F:
        if not callable(function):
            raise TypeError(f'@tool takes a function, not {function!r}. Give a name as @tool(name="...").')
        # A wrapper, so that one function can be declared twice, under different options.
        declared = _wrap(function)
        hints = " ".join(map(str, getattr(function, "__annotations__", {}).values())) if local_names else ""
        namespace = {name: value for name, value in local_names.items() if name in hints}
        setattr(declared, _ATTRIBUTE, Declaration(options, namespace))
        return cast(F, declared)

    return declare if function is None else declare(function)


def declaration(function: object) -> Declaration | None:
    found = getattr(function, _ATTRIBUTE, None)
    if found is None and isinstance(function, functools.partial):
        return declaration(function.func)
    return found if isinstance(found, Declaration) else None


def _wrap(function: Callable[..., Any]) -> Callable[..., Any]:
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await function(*args, **kwargs)

    def called(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    wrapper = awaited if inspect.iscoroutinefunction(function) else called
    # A partial or a callable object has no name of its own to hand down.
    wrapper.__name__ = name_of(function)
    return functools.wraps(function)(wrapper)


def name_of(function: object) -> str:
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)


def tool_name(function: object) -> str:
    declared = declaration(function)
    return (declared and declared.options.get("name")) or name_of(function)
